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
use super::chunk::Chunk;
use super::objects::Objects;
use super::record::{Entry, Record};
use super::rows::{CHUNK_VERSIONS, pinned_key};
use super::table::{Backing, Held};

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

/// One record's worth of snapshot versions.
struct Found {
    snapshot_versions: Vec<Key>,
    /// The rows stay cached until the record has them.
    _rows: Vec<Held<Chunk>>,
}

impl Walk {
    async fn refill(&mut self, backing: &Backing) -> Result<()> {
        while self.found.is_empty()
            && let Some(from) = self.next.take()
        {
            let page = backing
                .scan(from..pinned_key(self.pinned_by).and_extensions().end, Order::Ascending, PAGE)
                .await?;
            self.next = page.get(PAGE - 1).map(|(last, _)| last.clone().bytes(&[0]));
            for (key, _) in page.iter().rev() {
                let mut fields = key.fields();
                self.found.push(fields.u64().map(|_| fields.key(0))?);
            }
        }
        Ok(())
    }

    /// Goes on, or starts anew with one of the `prunable` snapshots. All that it finds has the same pinning snapshot.
    async fn advance(
        &mut self,
        backing: &Backing,
        objects: &Objects,
        prunable: impl Fn() -> Vec<(Epoch, u64)>,
    ) -> Result<Found> {
        let mut snapshot_versions = Vec::new();
        let mut rows = Vec::new();
        let mut extents = 0;
        let mut pinning_snapshots = None;
        while snapshot_versions.len() < VERSIONS && extents < EXTENTS {
            self.refill(backing).await?;
            let Some(key) = self.found.pop() else {
                let next = pinning_snapshots.get_or_insert_with(|| prunable().into_iter()).next();
                let (Some((pinned_by, _)), true) = (next, snapshot_versions.is_empty()) else { break };
                // What is not in the index yet is pruned without ever getting there.
                let found = objects.unstored_versions(pinned_by);
                *self = Self { pinned_by, found, next: Some(pinned_key(pinned_by)) };
                continue;
            };
            let pinned_by = if key.table() == CHUNK_VERSIONS {
                let row = objects.load_chunk_version(key.clone()).await?;
                extents += if row.row().pinned_by == self.pinned_by { row.row().extents().len() } else { 0 };
                rows.push(row.clone());
                row.row().pinned_by
            } else {
                objects.load_object_version(key.clone()).await?.row().pinned_by
            };
            if pinned_by == self.pinned_by {
                snapshot_versions.push(key);
            } else {
                rows.pop_if(|row| row.key == key);
            }
        }
        Ok(Found { snapshot_versions, _rows: rows })
    }
}

impl Store {
    /// The deleted snapshots that still have snapshot versions, and the blocks of those.
    pub(super) fn prunable(&self) -> Vec<(Epoch, u64)> {
        self.objects.versions().prunable(&self.snapshots.borrow())
    }

    /// Prunes some snapshot versions, and returns whether there were any.
    pub(super) async fn prune_some(&self) -> Result<bool> {
        let walk = &mut *self.pruner.lock().await;
        let Found { snapshot_versions, _rows } =
            walk.advance(&self.backing, &self.objects, || self.prunable()).await?;
        if snapshot_versions.is_empty() {
            return Ok(false);
        }
        let heir = self.snapshots.borrow().newest(walk.pinned_by);
        self.commit(self.load(Entry::local(Record::Prune { snapshot_versions, heir })).await?)
            .await
            .map(|()| true)
    }

    pub(super) async fn prune(&self) -> Infallible {
        let mut changes = self.snapshots.subscribe();
        let mut traffic = self.traffic();
        loop {
            let began = Instant::now();
            match self.prune_some().await {
                // A step takes longer the busier the device is, and so does the rest.
                Ok(true) if std::mem::replace(&mut traffic, self.traffic()) != traffic => {
                    let slack = self.admission.slack(self.usage());
                    sleep(began.elapsed().mul_f64(MAX_REST * slack).min(LOOK_AGAIN)).await;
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
