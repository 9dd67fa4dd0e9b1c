//! What an operator asks of the MGS.

use std::time::Duration;

use futures_util::future::join_all;
use sheen_lnet::Lane;
use sheen_proto::map::Phase;
use sheen_proto::status::{Condition, Health};
use sheen_proto::{Call, Error, ReplicaIndex, Result, Target, mgs};
use tokio::time::timeout;

use crate::Cluster;

/// Longer than a failover and the end of a lease together.
const PATIENCE: Duration = Duration::from_secs(15);

impl Cluster {
    /// Sends the request that `order` makes of a new nonce.
    pub async fn order<C: Call<Family = mgs::Request>>(
        &self,
        order: impl FnOnce(u128) -> C,
    ) -> Result<C::Reply> {
        self.order_taking(Duration::ZERO, order).await
    }

    /// As [`Cluster::order`], for one that takes the MGS up to this much `work`.
    pub(super) async fn order_taking<C: Call<Family = mgs::Request>>(
        &self,
        work: Duration,
        order: impl FnOnce(u128) -> C,
    ) -> Result<C::Reply> {
        let request = order(self.router.env.random());
        let answer = timeout(PATIENCE + work, self.call(Target::Mgt, Lane::Normal, &request)).await;
        answer.unwrap_or_else(|_| Err(Error::Io("the MGS does not answer; it may yet carry this out".into())))
    }

    /// The health of one of the settled replicas but `without`, if enough of them are in sync to serve `target`. A group
    /// needs a majority of `votes`.
    pub async fn check_others(&self, target: Target, without: ReplicaIndex, votes: usize) -> Result<Health> {
        let map = self.map();
        let others = map.targets.get(&target).into_iter().flat_map(|chain| chain.settled());
        let asked: Vec<_> = others
            .filter(|(other, _)| *other != without)
            .map(|(other, _)| self.replica_health(target, other))
            .collect();
        let mut sound: Vec<_> = join_all(asked)
            .await
            .into_iter()
            .flatten()
            .filter(|health| health.condition == Condition::InSync)
            .collect();
        let needed = if let Target::Ost(_) = target { 1 } else { votes / 2 + 1 };
        let found = sound.len();
        sound.pop().filter(|_| found >= needed).ok_or_else(|| {
            Error::invalid(format!(
                "that takes {needed} of the other replicas to be up and in sync, and {found} are"
            ))
        })
    }

    /// Has a replica leave, if the others can do without it now. It returns before it has left.
    pub async fn remove_replica(&self, target: Target, replica: ReplicaIndex) -> Result<()> {
        let map = self.refresh().await;
        if let Some(chain) = map.targets.get(&target)
            && chain.get(replica).is_some_and(|place| place.phase == Phase::Settled)
            && let others @ 1.. = chain.settled().count() - 1
        {
            self.check_others(target, replica, others).await?;
        }
        self.order(|nonce| mgs::Remove { nonce, target, replica }).await
    }
}
