//! One OST: objects on a device that is never overwritten in place.
//!
//! It lives on one core. A write goes to fresh blocks and is then mapped by a journal record
//! (`write`, `commit`); a read gathers the newest extents (`read`); `reclaim` wins back the space that
//! partly overwritten blocks waste. `snapshot_versions` keeps what snapshots hold, and `prune` frees it.
//! `op`, `tail`, `runs` and `image` are what replication builds on.

mod chunk;
mod commit;
mod holes;
mod image;
mod op;
mod prune;
mod read;
mod reclaim;
mod recover;
mod rows;
pub(crate) mod runs;
mod sessions;
mod snapshot_versions;
mod space;
mod table;
mod tail;
mod write;

use std::cell::{Cell, RefCell};

use std::rc::Rc;
use std::sync::Arc;

pub(crate) use image::{Image, Listed, Page};
pub(crate) use op::{EpochStamp, Footprint, Op, Origin, Source, Step, Version};

pub(crate) use rows::Object;
use sheen_hw::disk::Disk;
use sheen_proto::checksum_block::CHECKSUM_BLOCK;
use sheen_proto::snapshot::Snapshots;
use sheen_proto::status::Health;
use sheen_proto::{Error, Fid, Result, Timestamp};
use sheen_volume::Committer;
pub(crate) use space::Room;
use tokio::sync::{Mutex, Notify, watch};
pub(crate) use write::Taker;

use self::chunk::Chunk;
use self::table::{Backing, Table};

/// What an object with one small chunk takes in the index, for estimating how many more fit.
const BYTES_PER_OBJECT: u64 = 128;

/// Blocks of data, and bytes of rows.
pub(crate) type Capacity = (u64, u64);

pub(crate) struct Store {
    disk: Rc<dyn Disk>,
    data_offset: u64,
    pub(crate) lost_below: Vec<Fid>,
    backing: Backing,
    objects: Table<rows::Object>,
    chunks: Table<Chunk>,
    object_count: Cell<u64>,
    space: space::Space,
    sessions: RefCell<sessions::Sessions>,
    grants: RefCell<sessions::Grants>,
    queue: RefCell<commit::Queue>,
    wake_committer: Notify,
    checkpoints_begun: Cell<u64>,
    checkpoints_wanted: Cell<u64>,
    checkpoint_done: Notify,
    admission: Mutex<()>,
    /// Held by whoever is reclaiming.
    reclaimer: Mutex<reclaim::Hopeless>,
    pruner: Mutex<prune::Walk>,
    /// As the newest map has them.
    pub(crate) snapshots: watch::Sender<Arc<Snapshots>>,
    tallies: RefCell<snapshot_versions::Tallies>,
    failure: RefCell<Option<Error>>,
    failed: Notify,
    pub(crate) tail: RefCell<tail::Tail>,
    /// The last batch that has been applied.
    pub(crate) mark: Cell<u64>,
    /// What the smallest replica can hold.
    usable: Cell<Capacity>,
    pub(crate) counters: Counters,
}

#[derive(Default)]
pub(crate) struct Counters {
    read_bytes: Cell<u64>,
    written_bytes: Cell<u64>,
    /// Payload that was copied in user space.
    pub(crate) copied_bytes: Cell<u64>,
    relocated_bytes: Cell<u64>,
    /// Taken from another replica, by a resync or a scrub.
    restored_bytes: Cell<u64>,
    /// Moved to snapshot versions, and freed from them.
    preserved_bytes: Cell<u64>,
    pruned_bytes: Cell<u64>,
    checksum_errors: Cell<u64>,
    records: Cell<u64>,
    commits: Cell<u64>,
    checkpoints: Cell<u64>,
}

impl Store {
    /// Commits and tidies until `stop` completes or the device fails.
    pub(crate) async fn run(&self, committer: Committer, stop: impl Future<Output = ()>) -> Result<()> {
        let outcome = tokio::select! {
                    biased;
                    () = self.failed.notified() => self.check_healthy(),
                    outcome = committer.run(self, stop) => outcome,
                    never = self.tidy() => match never {},
        never = self.prune() => match never {},
                };
        self.fail(outcome.clone().err().unwrap_or(Error::NotReady));
        outcome
    }

    pub(crate) fn floor(&self) -> Version {
        self.tail.borrow().floor()
    }

    pub(crate) fn watchdog(&self) -> &sheen_volume::Watchdog {
        &self.backing.watchdog
    }

    pub(crate) fn capacity(&self) -> Capacity {
        (self.backing.block_count, self.backing.index.limit_bytes())
    }

    /// Lets clients fill no more than each of `others` could hold.
    pub(crate) fn limit_to(&self, others: impl Iterator<Item = Capacity>) {
        self.usable.set(others.fold(self.capacity(), |a, b| (a.0.min(b.0), a.1.min(b.1))));
    }

    /// Whether a replica of that capacity could take all that this one holds.
    pub(crate) fn fits_in(&self, (blocks, row_bytes): Capacity) -> bool {
        self.space.used_blocks() < blocks
            && (self.backing.index.used_bytes() < row_bytes || row_bytes >= self.capacity().1)
    }

    /// Changes whenever a client reads or writes.
    pub(crate) fn traffic(&self) -> u64 {
        self.counters.read_bytes.get() + self.counters.written_bytes.get()
    }

    pub(crate) fn check_healthy(&self) -> Result<()> {
        self.failure.borrow().clone().map_or(Ok(()), Err)
    }

    /// An object that was on an earlier device must not pass for a hole.
    pub(crate) fn check_not_lost(&self, object: Fid) -> Result<()> {
        match self.lost_below.iter().any(|first| object.live().precedes(*first)) {
            true => Err(Error::Io("the data was lost with the OST's earlier device".into())),
            false => Ok(()),
        }
    }

    fn now(&self) -> Timestamp {
        self.backing.env.wall_clock().into()
    }

    fn disk_offset(&self, block: u64) -> u64 {
        self.data_offset + block * CHECKSUM_BLOCK as u64
    }

    /// Blocks that only reclaim may use, so that it can work on a full target.
    fn headroom(&self) -> u64 {
        (self.backing.block_count / 512).max(512)
    }

    /// Blocks that clients may not use.
    fn reserved_blocks(&self) -> u64 {
        self.headroom() + self.backing.block_count - self.usable.get().0
    }

    fn unstored_bytes(&self) -> u64 {
        self.objects.unstored_bytes() + self.chunks.unstored_bytes()
    }

    fn index_room(&self) -> u64 {
        self.usable.get().1.saturating_sub(self.backing.index.used_bytes() + self.unstored_bytes())
    }

    pub(crate) fn health(&self) -> Result<Health> {
        self.check_healthy()?;
        let Counters {
            read_bytes,
            written_bytes,
            copied_bytes,
            relocated_bytes,
            restored_bytes,
            preserved_bytes,
            pruned_bytes,
            checksum_errors,
            records,
            commits,
            checkpoints,
        } = &self.counters;
        let mut health = Health::default();
        health.total_bytes =
            self.backing.block_count.saturating_sub(self.reserved_blocks()) * CHECKSUM_BLOCK as u64;
        health.used_bytes = self.space.used_blocks() * CHECKSUM_BLOCK as u64;
        health.available_bytes = health.total_bytes.saturating_sub(health.used_bytes);
        health.inodes = self.object_count.get();
        health.free_inodes = self.index_room() / BYTES_PER_OBJECT;
        health.engine = self.disk.engine().into();
        health.sector_size = self.disk.device().sector_size();
        let micros =
            |total: &Cell<std::time::Duration>| total.get().as_micros().try_into().unwrap_or(u64::MAX);
        let counters = [
            ("snapshot_bytes", self.retained().values().sum()),
            (
                "prunable_bytes",
                self.prunable().iter().map(|(_, blocks)| blocks * CHECKSUM_BLOCK as u64).sum(),
            ),
            ("shadows", self.tallies.borrow().by_pinning_snapshot.values().map(|(rows, _)| rows).sum()),
            ("shadowed_bytes", preserved_bytes.get()),
            ("pruned_bytes", pruned_bytes.get()),
            ("unstored_bytes", self.unstored_bytes()),
            ("transfer_micros", micros(&self.watchdog().transferring)),
            ("commit_micros", micros(&self.watchdog().committing)),
            ("device_waits", self.watchdog().timed.get()),
            ("device_queue", self.watchdog().waiting()),
            ("records", records.get()),
            ("data_read_bytes", read_bytes.get()),
            ("data_written_bytes", written_bytes.get()),
            ("data_copied_bytes", copied_bytes.get()),
            ("relocated_bytes", relocated_bytes.get()),
            ("restored_bytes", restored_bytes.get()),
            ("held_bytes", self.space.held_blocks() * CHECKSUM_BLOCK as u64),
            ("checksum_errors", checksum_errors.get()),
            ("commits", commits.get()),
            ("checkpoints", checkpoints.get()),
        ];
        health.counters.extend(counters.map(|(name, count)| (name.into(), count)));
        Ok(health)
    }
}

#[cfg(test)]
mod tests;
