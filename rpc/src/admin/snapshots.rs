//! What an operator asks about snapshots.

use std::time::Duration;

use futures_util::future::join_all;
use sheen_lnet::Lane;
use sheen_proto::snapshot::{QUIESCE_TIME, Retained, SEAL_TIME, SHOW_TIME, check_name};
use sheen_proto::{Result, Target, mds, mgs, oss};
use tokio::time::timeout;

use crate::Cluster;

/// Longer than a failover.
const PATIENCE: Duration = Duration::from_secs(5);

impl Cluster {
    /// Returns once the snapshot is in `/.snapshots`.
    pub async fn take_snapshot(&self, name: &[u8]) -> Result<()> {
        check_name(name)?;
        self.order_taking(QUIESCE_TIME + SEAL_TIME + SHOW_TIME, |nonce| mgs::TakeSnapshot {
            nonce,
            name: name.into(),
        })
        .await
    }

    /// Returns once the snapshot is gone, and before its space is free.
    pub async fn delete_snapshot(&self, name: &[u8]) -> Result<()> {
        check_name(name)?;
        self.order(|nonce| mgs::DeleteSnapshot { nonce, name: name.into() }).await?;
        self.refresh().await;
        Ok(())
    }

    /// What each snapshot holds on all targets together, and how many targets that leaves out.
    pub async fn retained(&self) -> (Retained, usize) {
        let map = self.refresh().await;
        let ask = |target: Target| async move {
            match target {
                Target::Mgt => Ok(Retained::new()),
                Target::Mdt(_) => self.call(target, Lane::Normal, &mds::Retained).await,
                Target::Ost(_) => self.call(target, Lane::Normal, &oss::Retained).await,
            }
        };
        let asked: Vec<_> = map.targets.keys().map(|target| timeout(PATIENCE, ask(*target))).collect();
        let mut all = Retained::new();
        let mut absent = 0;
        for answer in join_all(asked).await {
            absent += usize::from(!matches!(answer, Ok(Ok(_))));
            // What a deleted snapshot holds passes to the one before it, unless it is freed.
            for (snapshot, bytes) in answer.into_iter().flatten().flatten() {
                if !map.snapshots.is_deleted(snapshot) {
                    let sum = all.entry(snapshot).or_default();
                    *sum = sum.saturating_add(bytes);
                }
            }
        }
        (all, absent)
    }
}
