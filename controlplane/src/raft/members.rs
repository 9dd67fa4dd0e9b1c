//! Who is in a group: forming it, following the map as replicas join, leave or are replaced, and handing the lead over.
//!
//! The map says what is wanted, and the leader brings it about. It tells the MGS of a step only once that is committed,
//! so a member runs for as long as its vote can count.

use std::collections::BTreeSet;
use std::time::Duration;

use futures_util::future::try_join_all;
use openraft::async_runtime::WatchReceiver;
use openraft::{ChangeMembers, RaftMetrics};
use sheen_lnet::Lane;
use sheen_proto::map::{Chain, ClusterMap, DeviceId, Phase};
use sheen_proto::mgs::{self, Reshape};
use sheen_proto::{ReplicaIndex, Result, Target};
use tokio::time::{sleep, sleep_until, timeout};

use super::group::Group;
use super::host::Host;
use super::network::Hello;
use super::types::{Types, failed, member_id, replica_of};

/// How long a change of members gets before the map is looked at again.
const PATIENCE: Duration = Duration::from_secs(5);
/// How long a leader that is stopping waits for its heir to stand.
const HAND_OVER_PATIENCE: Duration = Duration::from_millis(500);
const RETRY: Duration = Duration::from_millis(50);
const STAGGER: Duration = Duration::from_millis(120);

type Members = BTreeSet<u64>;

enum Step {
    Voters(Members),
    HandOver(u64),
}

/// The last entry that the leader knows `member` to have.
pub(super) fn matched(now: &RaftMetrics<Types>, member: u64) -> Option<u64> {
    now.replication.as_ref()?.get(&member).copied()?.map(|last| last.index)
}

fn phase_of(chain: &Chain, member: u64) -> Phase {
    chain.get(replica_of(member)).map_or(Phase::Leaving, |place| place.phase)
}

/// The members as the map would have them, but for those that have never been started.
fn wanted(chain: &Chain, now: &RaftMetrics<Types>) -> Members {
    let staying = chain.iter().filter(|(_, place)| match place.phase {
        Phase::Joining { .. } => !place.nids.is_empty(),
        Phase::Settled => true,
        Phase::Leaving => false,
    });
    let founder = |replica| now.membership_config.voter_ids().find(|voter| replica_of(*voter) == replica);
    staying
        .filter_map(|(replica, place)| {
            place.volume.map(|volume| member_id(replica, volume)).or_else(|| founder(replica))
        })
        .collect()
}

/// What the leader can do now. A member that has the entry `goal` is alive and has caught up, and a majority of the
/// next voters must be. The leader never takes its own vote away: its heir does.
fn next_step(chain: &Chain, now: &RaftMetrics<Types>, goal: u64) -> Option<Step> {
    let is_ready = |member: &u64| *member == now.id || matched(now, *member) >= Some(goal);
    let voters: Members = now.membership_config.voter_ids().collect();
    let new: Members = wanted(chain, now).difference(&voters).copied().filter(is_ready).collect();
    let stays = |old: &u64| {
        phase_of(chain, *old) != Phase::Leaving && new.iter().all(|new| replica_of(*new) != replica_of(*old))
    };
    let next: Members =
        voters.iter().filter(|old| **old == now.id || stays(old)).chain(&new).copied().collect();
    if next != voters && 2 * next.iter().copied().filter(is_ready).count() > next.len() {
        return Some(Step::Voters(next));
    }
    let heir = voters.into_iter().find(|other| phase_of(chain, *other) == Phase::Settled && is_ready(other));
    heir.filter(|_| phase_of(chain, now.id) == Phase::Leaving).map(Step::HandOver)
}

impl<S> Host<S> {
    /// Replica 0 forms the group, once all the others have said that they are in none.
    pub(super) async fn join(&self) -> Result<()> {
        let Group { raft, device, .. } = &self.group;
        let known = raft.is_initialized().await.map_err(failed)?;
        if known && !self.had_rivals {
            raft.trigger().elect(false).await.map_err(failed)?;
        }
        sleep_until(self.votes_from).await;
        raft.runtime_config().elect(true);
        // When all members start together, this spares the wait for a leader that is not there.
        if self.had_rivals {
            sleep(STAGGER * (1 + u32::from(device.replica.0))).await;
            if self.heard.get().is_none() && self.group.metrics.borrow_watched().state.is_follower() {
                raft.trigger().elect(true).await.map_err(failed)?;
            }
        }
        let forms = device.replica.0 == 0 && device.replicas != DeviceId::LATECOMER;
        while forms && !raft.is_initialized().await.map_err(failed)? {
            let hello = async |replica: u8| {
                let blank: Option<u64> = self.network(replica.into()).call(Hello).await.map_err(drop)?;
                blank.filter(|member| replica_of(*member) == ReplicaIndex(replica)).ok_or(())
            };
            match timeout(PATIENCE, try_join_all((1..device.replicas).map(hello))).await {
                Ok(Ok(others)) => drop(
                    raft.initialize(others.into_iter().chain([*raft.node_id()]).collect::<BTreeSet<_>>())
                        .await,
                ),
                _ => sleep(RETRY).await,
            }
        }
        Ok(())
    }

    fn has_work(&self, map: &ClusterMap) -> bool {
        let Some(chain) = map.targets.get(&self.group.device.target) else { return false };
        let now = self.group.metrics.borrow_watched();
        let wanted = wanted(chain, &now);
        let members = &now.membership_config;
        members.get_joint_config().as_slice() != std::slice::from_ref(&wanted)
            || members.nodes().count() != wanted.len()
            || wanted.iter().any(|member| phase_of(chain, *member) != Phase::Settled)
            || chain.iter().any(|(_, place)| place.phase == Phase::Leaving)
    }

    /// The leader's part.
    pub(super) async fn follow_map(&self) -> Result<()> {
        loop {
            self.node.cluster.map_where(|map| self.has_work(map)).await;
            let _ = timeout(PATIENCE, self.take_step()).await;
            sleep(RETRY).await;
        }
    }

    async fn take_step(&self) -> Option<()> {
        let Group { raft, metrics, device, .. } = &self.group;
        // An older map could have it give a vote to a member that has been forgotten, and has stopped.
        let map = self.node.cluster.current_map().await;
        let chain = map.targets.get(&device.target).filter(|_| self.has_work(&map))?;
        // From here on the members are committed, and no later leader has changed them since the map was read.
        let goal = raft.write_blank().await.ok()?.log_id.index;
        let now = metrics.borrow_watched().clone();
        let members = &now.membership_config;
        let wanted = wanted(chain, &now);
        if let [old, new] = &members.get_joint_config()[..] {
            let voters = if new.contains(&now.id) { new } else { old };
            return raft.change_membership(voters.clone(), false).await.ok().map(drop);
        }
        let done = chain.iter().find_map(|(replica, place)| match place.phase {
            Phase::Joining { .. } => {
                let member = member_id(replica, place.volume?);
                members.voter_ids().any(|voter| voter == member).then_some((replica, Reshape::Promote))
            }
            Phase::Settled => None,
            Phase::Leaving => members
                .nodes()
                .all(|(member, ())| replica_of(*member) != replica)
                .then_some((replica, Reshape::Forget)),
        });
        if let Some((replica, change)) = done {
            let request = mgs::ChangeChain { target: device.target, version: chain.version, replica, change };
            return self.node.cluster.call(Target::Mgt, Lane::Urgent, &request).await.ok();
        }
        let strays: Members = raft.learner_ids().filter(|member| !wanted.contains(member)).collect();
        if !strays.is_empty() {
            return raft.change_membership(ChangeMembers::RemoveNodes(strays), false).await.ok().map(drop);
        }
        for new in wanted.into_iter().filter(|new| members.nodes().all(|(member, ())| member != new)) {
            raft.add_learner(new, (), false).await.ok()?;
        }
        let waiter = raft.wait(None);
        let now = tokio::select! {
            biased;
            _ = self.node.cluster.map_where(|map| map.targets.get(&device.target) != Some(chain)) => return None,
            now = waiter.metrics(|now| next_step(chain, now, goal).is_some(), "caught up") => now.ok()?,
        };
        match next_step(chain, &now, goal)? {
            Step::Voters(voters) => raft.change_membership(voters, false).await.ok().map(drop),
            Step::HandOver(heir) => raft.trigger().transfer_leader(heir).await.ok(),
        }
    }

    /// Spares the others the wait for an election, if this member leads.
    pub(super) async fn resign(&self) {
        let raft = &self.group.raft;
        let now = self.group.metrics.borrow_watched().clone();
        let acked = |member: &u64| now.heartbeat.as_ref().and_then(|all| all.get(member).copied().flatten());
        let others = now.membership_config.voter_ids().filter(|member| *member != now.id);
        let Some(heir) = others
            .max_by_key(|member| (matched(&now, *member), acked(member)))
            .filter(|_| now.state.is_leader())
        else {
            return;
        };
        let _ = raft.trigger().transfer_leader(heir).await;
        let _ = raft
            .wait(Some(HAND_OVER_PATIENCE))
            .metrics(|later| later.current_term > now.current_term, "handed over")
            .await;
    }
}
