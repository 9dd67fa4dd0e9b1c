//! Asking targets how they are. Nothing here waits long for one that is away.

use std::time::Duration;

use sheen_lnet::Lane;
use sheen_proto::map::Phase;
use sheen_proto::status::{Condition, Health, Role};
use sheen_proto::{Call, Error, ReplicaIndex, Result, Target, replica};
use tokio::time::{Instant, sleep, timeout};

use crate::Cluster;

/// How long a health check waits, for each NID.
const PATIENCE: Duration = Duration::from_secs(3);
/// How long it waits for a target with several replicas to fail over.
const FAILOVER: Duration = Duration::from_secs(4);

impl Cluster {
    pub(crate) async fn ask_within<C: Call<Family = replica::Request>>(
        &self,
        target: Target,
        replica: ReplicaIndex,
        lane: Lane,
        request: &C,
        patience: Duration,
    ) -> Result<C::Reply> {
        match timeout(patience, self.ask(target, replica, lane, request, &mut None, std::future::pending()))
            .await
        {
            Ok(answer) => answer.unwrap_or_else(|failure| Err(Error::Io(failure.to_string()))),
            Err(_) => Err(Error::Io(format!("{target} did not answer in time"))),
        }
    }

    /// Asks one replica, once. It counts as in sync only once the map has it as settled.
    pub async fn replica_health(&self, target: Target, replica: ReplicaIndex) -> Result<Health> {
        let patience = PATIENCE * self.nids(target, replica).len().clamp(1, 3).try_into().expect("at most 3");
        let mut health = self.ask_within(target, replica, Lane::Urgent, &replica::Health, patience).await?;
        let phase = self.map().targets.get(&target).and_then(|chain| Some(chain.get(replica)?.phase));
        health.condition = match (phase, health.condition) {
            (Some(Phase::Leaving), _) => Condition::Waiting("it is leaving".into()),
            (Some(Phase::Joining { .. }), Condition::InSync) => Condition::resyncing(1, 1),
            (_, own) => own,
        };
        Ok(health)
    }

    /// Asks the head or the leader.
    pub async fn health(&self, target: Target) -> Result<Health> {
        if self.replicas(target).len() < 2 {
            return self.replica_health(target, self.replicas(target).next().unwrap_or_default()).await;
        }
        self.watch(target);
        let deadline = Instant::now() + FAILOVER;
        let mut outcome = Err(Error::Io(format!("{target} has no leader")));
        for turn in (0..).take_while(|_| Instant::now() < deadline) {
            let front = self.router.front(target, turn);
            tokio::select! {
                biased;
                // It is ready at once while a chain has no replica in sync.
                () = self.router.departure(target, front) => {}
                answer = self.replica_health(target, front) => match answer {
                    Ok(health) if matches!(health.role, Role::Leader | Role::Head) => return Ok(health),
                    Ok(_) => {}
                    failure => outcome = failure,
                },
            }
            sleep(Duration::from_millis(50)).await;
        }
        outcome
    }
}
