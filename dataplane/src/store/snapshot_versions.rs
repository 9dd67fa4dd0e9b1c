//! What only snapshots hold, and reading a snapshot.
//!
//! What a change replaces moves to the *snapshot version* of its row for the newest snapshot, unless it is younger than that. No
//! data moves. So snapshot *s* is what is older than *s* in the live row, and in the snapshot versions from *s* on.

use std::collections::BTreeMap;
use std::ops::Range;

use serde::{Deserialize, Serialize};
use sheen_proto::checksum_block::CHECKSUM_BLOCK;
use sheen_proto::snapshot::Retained;
use sheen_proto::{Epoch, Fid, Result};
use sheen_volume::{Key, Order};

use super::Store;
use super::chunk::{Chunk, Heir, References};
use super::commit::Versioned;
use super::op::EpochStamp;
use super::rows::{CHUNK_VERSIONS, OBJECT_VERSIONS, Object, chunk_key, cursor_of, object_key, version_key};
use super::table::Held;

/// How many keys of snapshot versions a reader asks the index for at a time.
const STEP: usize = 32;

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Tallies {
    /// For each pinning snapshot, how many snapshot versions it has, and how many blocks they refer to.
    pub(super) by_pinning_snapshot: BTreeMap<Epoch, (u64, u64)>,
    /// The newest snapshot version that has come from another replica.
    copied: Epoch,
}

impl Tallies {
    /// Notes that a snapshot version has changed its pinning snapshot, where 0 is none, or its number of blocks.
    fn transfer(&mut self, (old, lost): (Epoch, u64), (new, gained): (Epoch, u64)) {
        if new > Epoch(0) {
            let (rows, blocks) = self.by_pinning_snapshot.entry(new).or_default();
            *rows += 1;
            *blocks += gained;
        }
        if let Some((rows, blocks)) = self.by_pinning_snapshot.get_mut(&old) {
            *rows = rows.saturating_sub(1);
            *blocks = blocks.saturating_sub(lost);
            if *rows == 0 {
                self.by_pinning_snapshot.remove(&old);
            }
        }
    }
}

/// The keys of one row's snapshot versions, from the snapshot of `object` on.
fn versions_from(table: u8, object: Fid, chunk: u64) -> Range<Key> {
    version_key(table, object, chunk)..Key::new(table).fid(object.live()).u64(chunk).and_extensions().end
}

impl Store {
    pub(crate) fn retained(&self) -> Retained {
        self.tallies
            .borrow()
            .by_pinning_snapshot
            .iter()
            .map(|(pinned_by, (_, blocks))| (*pinned_by, blocks * CHECKSUM_BLOCK as u64))
            .collect()
    }

    /// The snapshot version of `chunk` for the snapshot of `object`, if the chunk has anything that old.
    pub(super) async fn chunk_heir(
        &self,
        chunk: &Held<Chunk>,
        object: Fid,
        number: u64,
    ) -> Result<Option<Held<Chunk>>> {
        let snapshot = Epoch(object.ver);
        if object.ver == 0 || chunk.row().extents().iter().all(|extent| extent.epoch >= snapshot) {
            return Ok(None);
        }
        // This spares the first overwrite after a snapshot a read of the index.
        let is_first = snapshot > chunk.row().changed.max(self.tallies.borrow().copied);
        let key = chunk_key(object, number);
        Ok(Some(if is_first { self.chunks.load_empty(key).await } else { self.chunks.load(key).await? }))
    }

    /// The snapshot version of `row` for the snapshot of `object`, if the row is that old.
    pub(super) async fn object_heir(&self, row: &Held<Object>, object: Fid) -> Result<Option<Held<Object>>> {
        let is_old = row.row().changed < Epoch(object.ver) && *row.row() != Object::default();
        Ok(if is_old { Some(self.objects.load(object_key(object)).await?) } else { None })
    }

    pub(super) fn preserve_object(
        &self,
        (row, snapshot_version): &Versioned<Object>,
        epoch_stamp: EpochStamp,
    ) {
        if let Some(snapshot_version) =
            snapshot_version.as_ref().filter(|_| row.row().changed < epoch_stamp.newest)
        {
            self.set_object_version(snapshot_version, row.row().clone(), epoch_stamp.newest);
        }
    }

    pub(super) fn set_object_version(&self, snapshot_version: &Held<Object>, row: Object, pinned_by: Epoch) {
        let pinned_by = if row.comparable() == Object::default() { Epoch(0) } else { pinned_by };
        let row = if pinned_by == Epoch(0) { Object::default() } else { Object { pinned_by, ..row } };
        let old = self
            .objects
            .update(snapshot_version, |snapshot_version| std::mem::replace(snapshot_version, row));
        self.tallies.borrow_mut().transfer((old.pinned_by, 0), (pinned_by, 0));
    }

    /// Returns by how many blocks the snapshot version has grown.
    fn change_version(
        &self,
        snapshot_version: &Held<Chunk>,
        pinned_by: Epoch,
        change: impl FnOnce(&mut Chunk),
    ) -> i64 {
        self.chunks.update(snapshot_version, |snapshot_version| {
            let old = (snapshot_version.pinned_by, snapshot_version.block_count());
            change(snapshot_version);
            snapshot_version.pinned_by =
                if snapshot_version.extents().is_empty() { Epoch(0) } else { pinned_by };
            let new = (snapshot_version.pinned_by, snapshot_version.block_count());
            self.tallies.borrow_mut().transfer(old, new);
            new.1.cast_signed() - old.1.cast_signed()
        })
    }

    /// Changes a snapshot version as another replica has it.
    pub(super) fn mend_version(
        &self,
        snapshot_version: &Held<Chunk>,
        snapshot: Epoch,
        change: impl FnOnce(&mut Chunk),
    ) {
        self.change_version(snapshot_version, snapshot, change);
        let copied = &mut self.tallies.borrow_mut().copied;
        *copied = snapshot.max(*copied);
    }

    pub(super) fn change_chunk(
        &self,
        (chunk, snapshot_version): &Versioned<Chunk>,
        EpochStamp { epoch, newest }: EpochStamp,
        change: impl FnOnce(&mut Chunk, Heir<'_>),
    ) {
        self.chunks.update(chunk, |chunk| {
            if let Some(snapshot_version) = snapshot_version {
                let grown = self.change_version(snapshot_version, newest, |snapshot_version| {
                    change(chunk, Some((snapshot_version, newest)))
                });
                self.counters
                    .preserved_bytes
                    .update(|count| count.saturating_add_signed(grown * CHECKSUM_BLOCK as i64));
            } else {
                change(chunk, None);
            }
            chunk.changed = if chunk.extents().is_empty() { Epoch(0) } else { chunk.changed.max(epoch) };
        });
    }

    pub(super) fn apply_prune(
        &self,
        heir: Epoch,
        (objects, chunks): (&[Versioned<Object>], &[Versioned<Chunk>]),
        references: &mut References,
    ) {
        for (snapshot_version, _) in objects {
            let row = snapshot_version.row().clone();
            let pinned_by = if row.changed < heir { heir } else { Epoch(0) };
            self.set_object_version(snapshot_version, row, pinned_by);
        }
        for (snapshot_version, _) in chunks {
            let grown = self.change_version(snapshot_version, heir, |snapshot_version| {
                snapshot_version.keep_for(heir, references)
            });
            self.counters.pruned_bytes.update(|count| count + grown.unsigned_abs() * CHECKSUM_BLOCK as u64);
        }
    }

    /// The FIDs of an object's rows: its snapshot versions, and the live one.
    pub(crate) async fn versions_of(&self, object: Fid) -> Result<Vec<Fid>> {
        let keys = self
            .objects
            .keys(versions_from(OBJECT_VERSIONS, object, 0), Order::Ascending, usize::MAX)
            .await?;
        keys.iter().map(|key| Ok(cursor_of(key)?.0)).chain([Ok(object)]).collect()
    }

    /// The row of an object, as it is or as its snapshot has it.
    pub(crate) async fn view_of_object(&self, object: Fid) -> Result<Object> {
        let live = self.row(object.live()).await?;
        let Some(snapshot) =
            object.snapshot().filter(|snapshot| live.changed >= *snapshot || live == Object::default())
        else {
            return Ok(live);
        };
        let mut rest = versions_from(OBJECT_VERSIONS, object, 0);
        while let Some(key) = self.objects.keys(rest.clone(), Order::Ascending, 1).await?.pop() {
            rest.start = key.clone().bytes(&[0]);
            let snapshot_version = self.objects.load(key).await?.row().clone();
            if snapshot_version != Object::default() {
                return Ok(if snapshot_version.changed < snapshot {
                    snapshot_version
                } else {
                    Object::default()
                });
            }
        }
        Ok(Object::default())
    }

    /// The part `bytes` of a chunk of a snapshot. Its blocks last only if the caller was reading already.
    pub(super) async fn view_of_chunk(
        &self,
        object: Fid,
        number: u64,
        bytes: &Range<usize>,
    ) -> Result<Chunk> {
        let mut view = Chunk::default();
        let mut add = |row: &Chunk| {
            // An extent that moves meanwhile is seen twice.
            for extent in row.within(bytes).into_iter().filter(|extent| extent.epoch < Epoch(object.ver)) {
                view.overwrite(extent, None, &mut References::default());
            }
            view.extents().iter().map(|extent| extent.live.len()).sum::<usize>() == bytes.len()
        };
        let live = self.objects.load(object_key(object.live())).await?;
        let live = self.load_chunk(&live, object.live(), number).await?;
        let unchanged = !live.row().extents().is_empty()
            && live.row().changed.max(self.tallies.borrow().copied) < Epoch(object.ver);
        let mut whole = add(&live.row()) || unchanged;
        let mut rest = versions_from(CHUNK_VERSIONS, object, number);
        while !whole {
            let keys = self.chunks.keys(rest.clone(), Order::Ascending, STEP).await?;
            whole = keys.len() < STEP;
            for key in keys {
                rest.start = key.clone().bytes(&[0]);
                if add(&self.chunks.load(key).await?.row()) {
                    whole = true;
                    break;
                }
            }
        }
        Ok(view)
    }
}
