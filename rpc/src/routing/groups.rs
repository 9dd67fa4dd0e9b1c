//! Following a Raft group: who leads it and, for the MGT, who is in it.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use sheen_lnet::Lane;
use sheen_proto::map::Chain;
use sheen_proto::{ReplicaIndex, Target, replica};
use tokio::time::sleep;

use crate::routing::route::{Destination, LONGEST_PAUSE, Router};

/// How long an endpoint gets to name the MGT's members.
const PATIENCE: Duration = Duration::from_secs(1);

impl Router {
    pub(crate) async fn watch_group(self: Arc<Self>, target: Target) {
        tokio::select! {
            biased;
            never = self.watch_endpoints(target) => match never {},
            never = self.search_mgs(), if target == Target::Mgt => match never {},
        }
    }

    async fn watch_endpoints(&self, target: Target) -> Infallible {
        let mut views = self.view.subscribe();
        loop {
            let endpoints = self.view.borrow().endpoints(target);
            if endpoints.len() < 2 {
                self.view.send_if_modified(|view| view.leaders.remove(&target).is_some());
            }
            let watches: Vec<_> =
                endpoints.iter().map(|endpoint| self.watch_endpoint(target, *endpoint)).collect();
            tokio::select! {
                biased;
                () = async { drop(views.wait_for(|view| view.endpoints(target) != endpoints).await) } => {}
                _ = join_all(watches), if endpoints.len() > 1 => {}
            }
        }
    }

    /// Keeps a request at `endpoint` that its member answers when it becomes the leader.
    async fn watch_endpoint(&self, target: Target, endpoint: ReplicaIndex) -> Infallible {
        loop {
            let known = self.view.borrow().leaders.get(&target).map_or(0, |(term, _)| *term);
            let to = Destination::replica(target, endpoint, Lane::Urgent);
            let request = replica::AwaitLead { known };
            match self.attempt(to, &request, &mut None, self.relocation(target, endpoint)).await {
                Ok(Ok(term)) => self.view.send_modify(|view| {
                    let leader = view.leaders.entry(target).or_default();
                    *leader = (*leader).max((term, endpoint));
                }),
                _ => sleep(LONGEST_PAUSE / 2).await,
            }
        }
    }

    /// Completes once `replica` is served at other NIDs than now.
    async fn relocation(&self, target: Target, replica: ReplicaIndex) {
        let nids = self.view.borrow().nids(target, replica);
        let _ = self.view.subscribe().wait_for(|view| view.nids(target, replica) != nids).await;
    }

    /// Only the leader hands out the map, and it may be a member that this process has never heard of.
    async fn search_mgs(&self) -> Infallible {
        loop {
            self.missed_mgs.notified().await;
            let endpoints = self.view.borrow().endpoints(Target::Mgt);
            let ask = |endpoint| async move {
                let to = Destination::replica(Target::Mgt, endpoint, Lane::Urgent);
                if let Ok(Ok(members)) = self.attempt(to, &replica::Members, &mut None, sleep(PATIENCE)).await
                {
                    self.suggest_mgs(members);
                }
            };
            join_all(endpoints.into_iter().map(ask).collect::<Vec<_>>()).await;
            sleep(LONGEST_PAUSE).await;
        }
    }

    pub(crate) fn suggest_mgs(&self, members: Chain) {
        self.view.send_if_modified(|view| {
            (members.version > view.mgt.version).then(|| view.set_mgt(members)).is_some()
        });
    }
}
