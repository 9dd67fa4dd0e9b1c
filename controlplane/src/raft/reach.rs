//! A cut between two machines can leave a leader with its majority, but without a target that it needs. It then hands
//! over to a member that reaches that target.

use std::convert::Infallible;
use std::time::Duration;

use futures_util::future::{select_ok, try_join_all};
use openraft::async_runtime::WatchReceiver;
use sheen_proto::Target;
use tokio::time::{Instant, sleep};

use super::host::Host;
use super::members::matched;
use super::network::Reaches;
use super::types::replica_of;

const INTERVAL: Duration = Duration::from_secs(1);
/// An heir that takes longer than this to store an entry is not fit to lead.
const PATIENCE: Duration = Duration::from_secs(2);
/// For this long a member that has handed over is no heir, unless it reaches what it had lost.
const REMEMBERED: Duration = Duration::from_secs(300);

impl<S> Host<S> {
    /// The leader's part.
    pub(super) async fn stay_in_reach(&self) -> Infallible {
        let device = self.group.device;
        loop {
            sleep(INTERVAL).await;
            if self.group.is_alone() {
                continue;
            }
            // One at a time, since each question about an absent target holds a credit for seconds.
            for target in self.node.cluster.take_missed().into_iter().filter(|it| *it != device.target) {
                if let Some(heir) = self.better_placed(target).await {
                    let replica = replica_of(heir).0;
                    tracing::warn!(
                        "{device} cannot reach {target}, and hands over to replica {replica}, which can"
                    );
                    self.lost.set(Some((target, Instant::now())));
                    let _ = self.group.raft.trigger().transfer_leader(heir).await;
                }
            }
        }
    }

    /// Whether this member would lead better than one that is cut off from `target`.
    pub(super) async fn reaches(&self, target: Target) -> bool {
        // With two cuts, the lead would otherwise go back and forth.
        let lost = self.lost.get().filter(|(_, when)| when.elapsed() < REMEMBERED).map(|(lost, _)| lost);
        try_join_all(lost.into_iter().chain([target]).map(|target| self.node.cluster.health(target)))
            .await
            .is_ok()
    }

    /// A member that reaches `target` and is up to date, if this one does not reach it.
    async fn better_placed(&self, target: Target) -> Option<u64> {
        let raft = &self.group.raft;
        let now = self.group.metrics.borrow_watched().clone();
        let catches_up = async |member, goal| {
            raft.wait(Some(PATIENCE)).metrics(|now| matched(now, member) >= goal, "caught up").await.is_ok()
        };
        let ask = async |member| {
            let is_fit = catches_up(member, now.last_log_index).await
                && matches!(self.network(member).call(Reaches { target }).await, Ok(true));
            is_fit.then_some(member).ok_or(())
        };
        let others = now.membership_config.voter_ids().filter(|member| *member != now.id);
        let questions: Vec<_> = others.map(|member| Box::pin(ask(member))).collect();
        if questions.is_empty() {
            return None;
        }
        let heir = select_ok(questions).await.ok()?.0;
        // This comes second, so that a target which has just returned is no reason to move.
        self.node.cluster.health(target).await.err()?;
        // A hung device shows only with a new entry. Its member is then passed over the next time.
        let goal = raft.write_blank().await.ok()?.log_id.index;
        catches_up(heir, Some(goal)).await.then_some(heir)
    }
}
