//! What only snapshots hold, and how much of it each pins.
//!
//! What a change replaces moves to the *snapshot version* of its row for the newest snapshot, unless it is younger than that. No
//! data moves. So snapshot *s* is what is older than *s* in the live row, and in the snapshot versions from *s* on.
//! Every change of a snapshot version goes through here, so that the tallies match the rows.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use sheen_proto::checksum_block::CHECKSUM_BLOCK;
use sheen_proto::snapshot::{Retained, Snapshots};
use sheen_proto::{Epoch, Fid, Result};
use sheen_volume::Stored;
use sheen_volume::stored::encode;

use super::chunk::{Chunk, Heir, References};
use super::op::EpochStamp;
use super::rows::{Object, chunk_key, object_key};
use super::table::{Held, Table};

/// A row, and the snapshot version that takes what a snapshot holds of it, if that may be anything.
pub(super) struct Versioned<R> {
    pub(super) row: Held<R>,
    pub(super) snapshot_version: Option<Held<R>>,
}

/// What one snapshot version adds to the tallies.
#[derive(Clone, Copy)]
struct Pin {
    /// 0 is none.
    snapshot: Epoch,
    blocks: u64,
}

impl Pin {
    fn of(chunk: &Chunk) -> Self {
        Self { snapshot: chunk.pinned_by, blocks: chunk.block_count() }
    }
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Tallies {
    /// For each pinning snapshot, how many snapshot versions it has, and how many blocks they refer to.
    pub(super) by_pinning_snapshot: BTreeMap<Epoch, (u64, u64)>,
    /// The newest snapshot version that has come from another replica.
    copied: Epoch,
}

impl Stored for Tallies {}

impl Tallies {
    /// Notes that a snapshot version has changed its pinning snapshot or its number of blocks.
    fn transfer(&mut self, old: Pin, new: Pin) {
        if new.snapshot > Epoch(0) {
            let (rows, blocks) = self.by_pinning_snapshot.entry(new.snapshot).or_default();
            *rows += 1;
            *blocks += new.blocks;
        }
        if let Some((rows, blocks)) = self.by_pinning_snapshot.get_mut(&old.snapshot) {
            *rows = rows.saturating_sub(1);
            *blocks = blocks.saturating_sub(old.blocks);
            if *rows == 0 {
                self.by_pinning_snapshot.remove(&old.snapshot);
            }
        }
    }
}

pub(super) struct SnapshotVersions {
    tallies: RefCell<Tallies>,
    /// Moved to snapshot versions, and freed from them, since the store was opened.
    preserved_bytes: Cell<u64>,
    pruned_bytes: Cell<u64>,
}

impl SnapshotVersions {
    pub(super) fn new(tallies: Tallies) -> Self {
        Self { tallies: RefCell::new(tallies), preserved_bytes: Cell::new(0), pruned_bytes: Cell::new(0) }
    }

    pub(super) fn encode_tallies(&self) -> Vec<u8> {
        encode(&*self.tallies.borrow())
    }

    pub(super) fn count(&self) -> u64 {
        self.tallies.borrow().by_pinning_snapshot.values().map(|(rows, _)| rows).sum()
    }

    pub(super) fn preserved_bytes(&self) -> u64 {
        self.preserved_bytes.get()
    }

    pub(super) fn pruned_bytes(&self) -> u64 {
        self.pruned_bytes.get()
    }

    pub(super) fn retained(&self) -> Retained {
        let tallies = self.tallies.borrow();
        let all = tallies.by_pinning_snapshot.iter();
        all.map(|(pinned_by, (_, blocks))| (*pinned_by, blocks * CHECKSUM_BLOCK as u64)).collect()
    }

    /// The deleted snapshots that still have snapshot versions, and the blocks of those.
    pub(super) fn prunable(&self, snapshots: &Snapshots) -> Vec<(Epoch, u64)> {
        let tallies = self.tallies.borrow();
        let all = tallies.by_pinning_snapshot.iter().map(|(pinned_by, (_, blocks))| (*pinned_by, *blocks));
        all.filter(|(pinned_by, _)| snapshots.is_deleted(*pinned_by)).collect()
    }

    /// No snapshot version of the live `chunk` is newer than this.
    pub(super) fn newest_possible(&self, chunk: &Chunk) -> Epoch {
        chunk.changed.max(self.tallies.borrow().copied)
    }

    /// The snapshot version of `chunk` for the snapshot of `object`, if the chunk has anything that old.
    pub(super) async fn chunk_heir(
        &self,
        table: &Table<Chunk>,
        chunk: &Held<Chunk>,
        object: Fid,
        number: u64,
    ) -> Result<Option<Held<Chunk>>> {
        let snapshot = Epoch(object.ver);
        if object.ver == 0 || chunk.row().extents().iter().all(|extent| extent.epoch >= snapshot) {
            return Ok(None);
        }
        // This spares the first overwrite after a snapshot a read of the index.
        let is_first = snapshot > self.newest_possible(&chunk.row());
        let key = chunk_key(object, number);
        Ok(Some(if is_first { table.load_empty(key).await } else { table.load(key).await? }))
    }

    /// The snapshot version of `row` for the snapshot of `object`, if the row is that old.
    pub(super) async fn object_heir(
        table: &Table<Object>,
        row: &Held<Object>,
        object: Fid,
    ) -> Result<Option<Held<Object>>> {
        let is_old = row.row().changed < Epoch(object.ver) && *row.row() != Object::default();
        Ok(if is_old { Some(table.load(object_key(object)).await?) } else { None })
    }

    pub(super) fn preserve_object(&self, table: &Table<Object>, object: &Versioned<Object>, newest: Epoch) {
        let Versioned { row, snapshot_version } = object;
        if let Some(snapshot_version) = snapshot_version.as_ref().filter(|_| row.row().changed < newest) {
            self.set_object(table, snapshot_version, row.row().clone(), newest);
        }
    }

    pub(super) fn set_object(
        &self,
        table: &Table<Object>,
        snapshot_version: &Held<Object>,
        row: Object,
        pinned_by: Epoch,
    ) {
        let pinned_by = if row.comparable() == Object::default() { Epoch(0) } else { pinned_by };
        let row = if pinned_by == Epoch(0) { Object::default() } else { Object { pinned_by, ..row } };
        let old = table.update(snapshot_version, |snapshot_version| std::mem::replace(snapshot_version, row));
        let pin = |snapshot| Pin { snapshot, blocks: 0 };
        self.tallies.borrow_mut().transfer(pin(old.pinned_by), pin(pinned_by));
    }

    /// Returns by how many blocks the snapshot version has grown.
    fn change_version(
        &self,
        table: &Table<Chunk>,
        snapshot_version: &Held<Chunk>,
        pinned_by: Epoch,
        change: impl FnOnce(&mut Chunk),
    ) -> i64 {
        table.update(snapshot_version, |snapshot_version| {
            let old = Pin::of(snapshot_version);
            change(snapshot_version);
            snapshot_version.pinned_by =
                if snapshot_version.extents().is_empty() { Epoch(0) } else { pinned_by };
            let new = Pin::of(snapshot_version);
            self.tallies.borrow_mut().transfer(old, new);
            new.blocks.cast_signed() - old.blocks.cast_signed()
        })
    }

    /// Changes a snapshot version as another replica has it.
    pub(super) fn mend_chunk(
        &self,
        table: &Table<Chunk>,
        snapshot_version: &Held<Chunk>,
        snapshot: Epoch,
        change: impl FnOnce(&mut Chunk),
    ) {
        self.change_version(table, snapshot_version, snapshot, change);
        let copied = &mut self.tallies.borrow_mut().copied;
        *copied = snapshot.max(*copied);
    }

    /// Changes a live chunk, whose snapshot version takes what a snapshot still holds.
    pub(super) fn change_chunk(
        &self,
        table: &Table<Chunk>,
        chunk: &Versioned<Chunk>,
        epoch_stamp: EpochStamp,
        change: impl FnOnce(&mut Chunk, Heir<'_>),
    ) {
        let Versioned { row, snapshot_version } = chunk;
        let EpochStamp { epoch, newest } = epoch_stamp;
        table.update(row, |chunk| {
            if let Some(snapshot_version) = snapshot_version {
                let grown = self.change_version(table, snapshot_version, newest, |snapshot_version| {
                    change(chunk, Some((snapshot_version, newest)))
                });
                self.preserved_bytes
                    .update(|count| count.saturating_add_signed(grown * CHECKSUM_BLOCK as i64));
            } else {
                change(chunk, None);
            }
            chunk.changed = if chunk.extents().is_empty() { Epoch(0) } else { chunk.changed.max(epoch) };
        });
    }

    /// Drops a snapshot version, unless the snapshot `heir` holds it.
    pub(super) fn prune_object(&self, table: &Table<Object>, snapshot_version: &Held<Object>, heir: Epoch) {
        let row = snapshot_version.row().clone();
        let pinned_by = if row.changed < heir { heir } else { Epoch(0) };
        self.set_object(table, snapshot_version, row, pinned_by);
    }

    /// Leaves in a snapshot version only what the snapshot `heir` holds.
    pub(super) fn prune_chunk(
        &self,
        table: &Table<Chunk>,
        snapshot_version: &Held<Chunk>,
        heir: Epoch,
        references: &mut References,
    ) {
        let grown = self.change_version(table, snapshot_version, heir, |snapshot_version| {
            snapshot_version.keep_for(heir, references)
        });
        self.pruned_bytes.update(|count| count + grown.unsigned_abs() * CHECKSUM_BLOCK as u64);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_snapshot_leaves_the_tallies_with_its_last_version() {
        let pin = |snapshot, blocks| Pin { snapshot: Epoch(snapshot), blocks };
        let mut tallies = Tallies::default();
        tallies.transfer(pin(0, 0), pin(5, 3));
        tallies.transfer(pin(0, 0), pin(5, 4));
        tallies.transfer(pin(5, 3), pin(2, 1));
        assert_eq!(tallies.by_pinning_snapshot, [(Epoch(2), (1, 1)), (Epoch(5), (1, 4))].into());
        tallies.transfer(pin(5, 4), pin(0, 0));
        assert_eq!(tallies.by_pinning_snapshot, [(Epoch(2), (1, 1))].into());
    }
}
