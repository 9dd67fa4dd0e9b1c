//! One OST: objects on a device that is never overwritten in place.
//!
//! It lives on one core. [`Store`] joins parts that each own their state, and know nothing of it:
//!
//! | Part | Owns |
//! |---|---|
//! | `objects`, `snapshot_versions` | the rows, what each record does to them, and what snapshots pin |
//! | `space`, `readers` | which blocks are used or held, and who may still be reading freed ones |
//! | `admission` | the limits and the clients' grants, and so which operations are let in |
//! | `queue`, `checkpoints` | the records that wait for the journal, and those who wait for the index |
//! | `sessions`, `tail` | the requests that were answered, and the operations that are not settled |
//! | `failure` | why the store has stopped |
//!
//! The other modules order the steps across those parts. A write goes to fresh blocks and is then mapped
//! by a journal record (`write`, `commit`); a read gathers the newest extents (`read`); `reclaim` wins back
//! the space that partly overwritten blocks waste, and `prune` what only deleted snapshots held.
//! `op`, `runs` and `image` are what replication builds on.

mod admission;
mod checkpoints;
mod chunk;
mod commit;
mod failure;
mod image;
mod objects;
mod op;
mod prune;
mod queue;
mod read;
mod readers;
mod reclaim;
mod record;
mod recover;
mod rows;
pub(crate) mod runs;
mod sessions;
mod snapshot_versions;
mod space;
mod table;
mod tail;
mod write;

use std::cell::{Cell, Ref, RefCell};
use std::rc::Rc;
use std::sync::Arc;

use sheen_hw::disk::Disk;
use sheen_proto::checksum_block::CHECKSUM_BLOCK;
use sheen_proto::snapshot::{Retained, Snapshots};
use sheen_proto::status::Health;
use sheen_proto::{Error, Fid, FidSequences, Result, Timestamp};
use sheen_volume::Committer;
use tokio::sync::{Mutex, watch};

use self::admission::Usage;
pub(crate) use self::admission::{Capacity, Taker};
pub(crate) use self::image::{Image, Listed, Page};
pub(crate) use self::op::{EpochStamp, Footprint, Op, Origin, Source, Step, Version};
pub(crate) use self::rows::Object;
pub(crate) use self::space::Room;
use self::table::Backing;

/// What an object with one small chunk takes in the index, for estimating how many more fit.
const BYTES_PER_OBJECT: u64 = 128;

pub(crate) struct Store {
    disk: Rc<dyn Disk>,
    data_offset: u64,
    lost_below: Vec<Fid>,
    backing: Backing,
    objects: objects::Objects,
    space: space::Space,
    admission: admission::Admission,
    sessions: RefCell<sessions::Sessions>,
    tail: RefCell<tail::Tail>,
    queue: queue::Queue<commit::Loaded>,
    checkpoints: checkpoints::Checkpoints,
    /// Held by whoever is reclaiming.
    reclaimer: Mutex<reclaim::Hopeless>,
    pruner: Mutex<prune::Walk>,
    /// As the newest map has them.
    snapshots: watch::Sender<Arc<Snapshots>>,
    failure: failure::Failure,
    counters: Counters,
}

#[derive(Default)]
struct Counters {
    read_bytes: Cell<u64>,
    written_bytes: Cell<u64>,
    /// Payload that was copied in user space.
    copied_bytes: Cell<u64>,
    relocated_bytes: Cell<u64>,
    /// Taken from another replica, by a resync or a scrub.
    restored_bytes: Cell<u64>,
    checksum_errors: Cell<u64>,
}

impl Store {
    /// Commits and tidies until `stop` completes or the device fails.
    pub(crate) async fn run(&self, committer: Committer, stop: impl Future<Output = ()>) -> Result<()> {
        let outcome = tokio::select! {
            biased;
            () = self.failure.announced() => self.check_healthy(),
            outcome = committer.run(self, stop) => outcome,
            never = self.tidy() => match never {},
            never = self.prune() => match never {},
        };
        self.fail(outcome.clone().err().unwrap_or(Error::NotReady));
        outcome
    }

    /// The last batch that has been applied.
    pub(crate) fn last_batch(&self) -> u64 {
        self.queue.last_batch()
    }

    /// Objects before these were on an earlier device.
    pub(crate) fn lost_below(&self) -> &[Fid] {
        &self.lost_below
    }

    pub(crate) fn set_snapshots(&self, snapshots: Arc<Snapshots>) {
        self.snapshots.send_replace(snapshots);
    }

    pub(crate) fn retained(&self) -> Retained {
        self.objects.versions().retained()
    }

    pub(crate) fn count_copied(&self, bytes: usize) {
        self.counters.copied_bytes.update(|count| count + bytes as u64);
    }

    /// Do not keep it across a wait, since each commit changes the tail.
    pub(crate) fn tail(&self) -> Ref<'_, tail::Tail> {
        self.tail.borrow()
    }

    /// Notes that every operation up to `floor` is durable on all replicas.
    pub(crate) fn settle(&self, floor: Version) {
        self.tail.borrow_mut().settle(floor);
    }

    /// As [`Store::settle`], unless the OST has always been alone.
    pub(crate) fn settle_if_used(&self, floor: Version) {
        self.tail.borrow_mut().settle_if_used(floor);
    }

    pub(crate) fn floor(&self) -> Version {
        self.tail.borrow().floor()
    }

    pub(crate) fn watchdog(&self) -> &sheen_volume::Watchdog {
        &self.backing.watchdog
    }

    pub(crate) fn capacity(&self) -> Capacity {
        self.admission.capacity()
    }

    /// Lets clients fill no more than each of `others` could hold.
    pub(crate) fn limit_to(&self, others: impl Iterator<Item = Capacity>) {
        self.admission.limit_to(others);
    }

    /// Whether a replica of that capacity could take all that this one holds.
    pub(crate) fn fits_in(&self, capacity: Capacity) -> bool {
        let (blocks, row_bytes) = capacity;
        self.space.used_blocks() < blocks
            && (self.backing.index.used_bytes() < row_bytes || row_bytes >= self.capacity().1)
    }

    /// Changes whenever a client reads or writes.
    pub(crate) fn traffic(&self) -> u64 {
        self.counters.read_bytes.get() + self.counters.written_bytes.get()
    }

    pub(crate) fn check_healthy(&self) -> Result<()> {
        self.failure.check()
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

    fn usage(&self) -> Usage {
        Usage {
            free_blocks: self.space.free_blocks(),
            row_bytes: self.backing.index.used_bytes() + self.objects.unstored_bytes(),
        }
    }

    pub(crate) fn health(&self) -> Result<Health> {
        self.check_healthy()?;
        let Counters {
            read_bytes,
            written_bytes,
            copied_bytes,
            relocated_bytes,
            restored_bytes,
            checksum_errors,
        } = &self.counters;
        let versions = self.objects.versions();
        let mut health = Health::default();
        health.total_bytes = self.admission.client_blocks() * CHECKSUM_BLOCK as u64;
        health.used_bytes = self.space.used_blocks() * CHECKSUM_BLOCK as u64;
        health.available_bytes = health.total_bytes.saturating_sub(health.used_bytes);
        health.inodes = self.objects.count();
        health.free_inodes = self.admission.index_room(self.usage()) / BYTES_PER_OBJECT;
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
            ("shadows", versions.count()),
            ("shadowed_bytes", versions.preserved_bytes()),
            ("pruned_bytes", versions.pruned_bytes()),
            ("unstored_bytes", self.objects.unstored_bytes()),
            ("transfer_micros", micros(&self.watchdog().transferring)),
            ("commit_micros", micros(&self.watchdog().committing)),
            ("device_waits", self.watchdog().timed.get()),
            ("device_queue", self.watchdog().waiting()),
            ("records", self.queue.records()),
            ("data_read_bytes", read_bytes.get()),
            ("data_written_bytes", written_bytes.get()),
            ("data_copied_bytes", copied_bytes.get()),
            ("relocated_bytes", relocated_bytes.get()),
            ("restored_bytes", restored_bytes.get()),
            ("held_bytes", self.space.held_blocks() * CHECKSUM_BLOCK as u64),
            ("checksum_errors", checksum_errors.get()),
            ("commits", self.queue.commits()),
            ("checkpoints", self.checkpoints.finished()),
        ];
        health.counters.extend(counters.map(|(name, count)| (name.into(), count)));
        Ok(health)
    }
}

#[cfg(test)]
mod tests;
