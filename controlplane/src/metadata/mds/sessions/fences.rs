//! Keeping a session that has lost its leases from changing any object.
//!
//! It may still have writes on their way. So each OST is told to refuse its identity, and whoever needs a file that may
//! have been written waits for the OSTs of that file to have done so, or for the session's capabilities to expire.

use std::rc::Rc;
use std::time::Duration;

use futures_util::future::join_all;
use sheen_lnet::Lane;
use sheen_proto::{OstIndex, Result, SessionId, Target, capability, oss};
use tokio::time::{sleep, timeout};

use crate::metadata::mds::service::Service;
use crate::metadata::mdt::Command;

/// How far the servers' clocks may differ.
const CLOCK_SKEW: Duration = Duration::from_secs(30);

impl Service {
    /// Fences `identity` in the background, and then commits `done`.
    pub(crate) fn fence(self: &Rc<Self>, identity: SessionId, done: Command) {
        // An OST that is new to the last leader may be in a layout before it is in this member's map.
        let service = self.clone();
        self.fences.begin();
        self.node.env.spawn_local(async move {
            let osts: Vec<_> = service.node.cluster.refresh().await.osts().collect();
            service.fences.list(identity, &osts);
            service.progress.notify_waiters();
            join_all(osts.iter().map(|ost| service.fence_on(*ost, identity))).await;
            let _ = service.propose(done).await;
        });
    }

    async fn fence_on(&self, ost: OstIndex, identity: SessionId) {
        let request = oss::Fence { session: identity };
        let insist = async {
            while let Err(error) = self.node.cluster.call(Target::Ost(ost), Lane::Urgent, &request).await {
                self.fences.fail(ost, identity, error);
                self.progress.notify_waiters();
                sleep(Duration::from_secs(1)).await;
            }
        };
        let _ = timeout(capability::LIFETIME + CLOCK_SKEW, insist).await;
        self.fences.end(ost, identity);
        self.progress.notify_waiters();
    }

    /// Waits until no suspended or evicted session can change anything on `osts`.
    pub(crate) async fn fenced(&self, osts: &[OstIndex]) -> Result<()> {
        while !self.fences.are_listed() {
            self.progress.notified().await;
        }
        for ost in osts {
            while self.fences.awaits(*ost)? {
                self.progress.notified().await;
            }
        }
        Ok(())
    }
}
