//! Freeing what only deleted snapshots held. Each replica does so by itself.
//!
//! A snapshot version's *pinning snapshot* is the newest snapshot that needs it. When that is deleted, the snapshot before it takes over
//! what it holds too, and the rest is freed.

use std::convert::Infallible;
use std::time::Duration;

use sheen_proto::{Epoch, Result};
use sheen_volume::{Key, Order};
use tokio::time::{Instant, sleep, timeout};

use super::Store;
use super::commit::Record;
use super::op::EpochStamp;
use super::rows::{CHUNK_VERSIONS, pinned_key};

/// One record takes at most this many snapshot versions, and no more once they have this many extents.
const VERSIONS: usize = 64;
const EXTENTS: usize = 256;
/// How many keys are taken from the index at a time.
const PAGE: usize = 1024;
/// With all space free and clients busy, pruning rests this many times as long as it works.
const MAX_REST: f64 = 8.0;
/// A write that was under way, or a resync, can add to a deleted snapshot.
const LOOK_AGAIN: Duration = Duration::from_secs(2);

/// A walk through the snapshot versions of one pinning snapshot.
#[derive(Default)]
pub(super) struct Walk {
    pinned_by: Epoch,
    found: Vec<Key>,
    /// Where it goes on in the index.
    next: Option<Key>,
}

impl Store {
    /// The deleted snapshots that still have snapshot versions, and the blocks of those.
    pub(super) fn prunable(&self) -> Vec<(Epoch, u64)> {
        let snapshots = self.snapshots.borrow();
        let tallies = self.tallies.borrow();
        let all = tallies.by_pinning_snapshot.iter().map(|(pinned_by, (_, blocks))| (*pinned_by, *blocks));
        all.filter(|(pinned_by, _)| snapshots.is_deleted(*pinned_by)).collect()
    }

    async fn refill(&self, walk: &mut Walk) -> Result<()> {
        while walk.found.is_empty()
            && let Some(from) = walk.next.take()
        {
            let page = self
                .backing
                .scan(from..pinned_key(walk.pinned_by).and_extensions().end, Order::Ascending, PAGE)
                .await?;
            walk.next = page.get(PAGE - 1).map(|(last, _)| last.clone().bytes(&[0]));
            for (key, _) in page.iter().rev() {
                let mut fields = key.fields();
                walk.found.push(fields.u64().map(|_| fields.key(0))?);
            }
        }
        Ok(())
    }

    /// Prunes some snapshot versions, and returns whether there were any.
    pub(super) async fn prune_some(&self) -> Result<bool> {
        let walk = &mut *self.pruner.lock().await;
        // The rows stay cached until the record has them.
        let mut snapshot_versions = Vec::new();
        let mut rows = Vec::new();
        let mut extents = 0;
        let mut pinning_snapshots = None;
        while snapshot_versions.len() < VERSIONS && extents < EXTENTS {
            self.refill(walk).await?;
            let Some(key) = walk.found.pop() else {
                let next = pinning_snapshots.get_or_insert_with(|| self.prunable().into_iter()).next();
                let (Some((pinned_by, _)), true) = (next, snapshot_versions.is_empty()) else { break };
                // What is not in the index yet is pruned without ever getting there.
                let mut found = self.objects.unstored(|row| row.pinned_by == pinned_by);
                found.extend(self.chunks.unstored(|row| row.pinned_by == pinned_by));
                *walk = Walk { pinned_by, found, next: Some(pinned_key(pinned_by)) };
                continue;
            };
            let pinned_by = if key.table() == CHUNK_VERSIONS {
                let row = self.chunks.load(key.clone()).await?;
                extents += if row.row().pinned_by == walk.pinned_by { row.row().extents().len() } else { 0 };
                rows.push(row.clone());
                row.row().pinned_by
            } else {
                self.objects.load(key.clone()).await?.row().pinned_by
            };
            if pinned_by == walk.pinned_by {
                snapshot_versions.push(key);
            } else {
                rows.pop_if(|row| row.key == key);
            }
        }
        if snapshot_versions.is_empty() {
            return Ok(false);
        }
        let heir = self.snapshots.borrow().newest(walk.pinned_by);
        self.commit(
            self.load((Record::Prune { snapshot_versions, heir }, EpochStamp::default(), None)).await?,
        )
        .await
        .map(|()| true)
    }

    /// From 1 while the target is empty, to 0 once it is nearly full.
    fn slack(&self) -> f64 {
        let (blocks, row_bytes) = self.usable.get();
        let free = self.space.free_blocks().saturating_sub(self.reserved_blocks());
        let share =
            (free as f64 / blocks.max(1) as f64).min(self.index_room() as f64 / row_bytes.max(1) as f64);
        ((share - 0.125) / 0.875).clamp(0.0, 1.0)
    }

    pub(super) async fn prune(&self) -> Infallible {
        let mut changes = self.snapshots.subscribe();
        let mut traffic = self.traffic();
        loop {
            let began = Instant::now();
            match self.prune_some().await {
                // A step takes longer the busier the device is, and so does the rest.
                Ok(true) if std::mem::replace(&mut traffic, self.traffic()) != traffic => {
                    sleep(began.elapsed().mul_f64(MAX_REST * self.slack()).min(LOOK_AGAIN)).await;
                }
                Ok(true) => {}
                Ok(false) => drop(timeout(LOOK_AGAIN, changes.changed()).await),
                Err(error) => {
                    tracing::warn!("cannot free the space of deleted snapshots: {error}");
                    sleep(30 * LOOK_AGAIN).await;
                }
            }
        }
    }
}
