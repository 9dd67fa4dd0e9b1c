//! A cut between two machines can leave a leader with its majority, but without a target that it needs. It then hands
//! over to a member that reaches that target.

use std::convert::Infallible;
use std::time::Duration;

use futures_util::future::select_ok;
use openraft::async_runtime::WatchReceiver;
use sheen_proto::Target;
use tokio::time::sleep;

use super::members::matched;
use super::network::Message;
use super::replica_of;
use super::server::Host;

const INTERVAL: Duration = Duration::from_secs(1);
/// An heir that takes longer than this to store an entry is not fit to lead.
const PATIENCE: Duration = Duration::from_secs(2);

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
                    let _ = self.group.raft.trigger().transfer_leader(heir).await;
                }
            }
        }
    }

    /// A member that reaches `target` and is up to date, if this one does not reach it.
    async fn better_placed(&self, target: Target) -> Option<u64> {
        let (raft, now) = (&self.group.raft, self.group.metrics.borrow_watched().clone());
        let ask = async |member| {
            let reaches = self.network(member).call(Message::Reaches(target)).await;
            if let Ok(true) = reaches { Ok(member) } else { Err(()) }
        };
        let others = now.membership_config.voter_ids().filter(|member| *member != now.id);
        let questions: Vec<_> = others.map(|member| Box::pin(ask(member))).collect();
        if questions.is_empty() {
            return None;
        }
        let heir = select_ok(questions).await.ok()?.0;
        // This comes second, so that a target which has just returned is no reason to move.
        self.node.cluster.health(target).await.err()?;
        let goal = raft.write_blank().await.ok()?.log_id.index;
        let waiter = raft.wait(Some(PATIENCE));
        waiter.metrics(|now| matched(now, heir) >= Some(goal), "caught up").await.ok().map(|_| heir)
    }
}
