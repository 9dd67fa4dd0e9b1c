//! Keeps the allocator's picture of the OSTs fresh, and places new files with it.

use std::rc::Rc;
use std::time::Duration;

use futures_util::future::join_all;
use sheen_proto::layout::StripeSpec;
use sheen_proto::mds::Name;
use sheen_proto::{OstIndex, Result, Target};
use tokio::time::{Instant, sleep};

use super::Service;
use crate::mdt::Placement;

/// A picture older than this is renewed before it is used. An idle MDS asks nobody.
const STALE_AFTER: Duration = Duration::from_secs(3);
/// While files are being made, it is renewed this often in the background.
const INTERVAL: Duration = Duration::from_secs(1);
/// How long a new file waits for the OSTs' answers.
const PATIENCE: Duration = Duration::from_millis(100);

impl Service {
    pub(super) fn osts(&self) -> Vec<OstIndex> {
        self.node.cluster.map().osts().collect()
    }

    pub(super) async fn survey(self: Rc<Self>) {
        loop {
            self.wake_survey.notified().await;
            let map = self.node.cluster.refresh().await;
            let ask = async |ost| {
                let health = self.node.cluster.health(Target::Ost(ost)).await;
                self.allocator.borrow_mut().report(ost, health.map_or(0, |health| health.available_bytes));
            };
            join_all(map.osts().map(ask)).await;
            self.surveyed.set(Some(Instant::now()));
            self.progress.notify_waiters();
            sleep(INTERVAL).await;
        }
    }

    /// The MGS is asked again before an OST is called unknown.
    pub(super) async fn validate(&self, spec: &StripeSpec) -> Result<()> {
        let osts = self.osts();
        if osts.is_empty() || spec.first_ost.is_some_and(|first| !osts.contains(&first)) {
            self.node.cluster.refresh().await;
        }
        spec.validate(&self.osts()).map(drop)
    }

    pub(super) async fn place(&self, at: &Name, spec: &StripeSpec) -> Result<Placement> {
        let spec = spec.clone().or(&self.tables().inherited(at.parent)?);
        self.wake_survey.notify_one();
        let stale = || self.surveyed.get().is_none_or(|when| when.elapsed() > STALE_AFTER);
        let renewed = async {
            while stale() {
                self.progress.notified().await;
            }
        };
        if tokio::time::timeout(PATIENCE, renewed).await.is_err() {
            // Someone is slow to answer. Later files need not wait for it again.
            self.surveyed.set(Some(Instant::now()));
        }
        self.validate(&spec).await?;
        self.allocator.borrow_mut().place(&spec, &self.osts())
    }
}
