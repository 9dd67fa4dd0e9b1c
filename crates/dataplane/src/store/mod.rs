//! One OST: objects on a device that is never overwritten in place.
//!
//! It lives on one core. A write goes to fresh blocks and is then mapped by a journal record
//! (`write`, `commit`); a read gathers the newest extents (`read`); `holes` makes and finds gaps; `reclaim` wins back the space
//! that partly overwritten blocks waste.

mod chunk;
mod commit;
mod holes;
mod read;
mod reclaim;
mod recover;
mod rows;
mod sessions;
mod space;
mod table;
mod write;

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::rc::Rc;

pub(crate) use commit::Origin;
pub(crate) use rows::Parent;
use sheen_hw::disk::Disk;
use sheen_proto::cell::CELL;
use sheen_proto::status::Health;
use sheen_proto::{Error, Result, Timestamp};
use sheen_volume::{Committer, Key};
use tokio::sync::{Mutex, Notify};

use self::chunk::Chunk;
use self::table::{Backing, Table};

/// What an object with one small chunk takes in the index, for estimating how many more fit.
const BYTES_PER_OBJECT: u64 = 128;

pub(crate) struct Store {
    disk: Rc<dyn Disk>,
    data_offset: u64,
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
    /// Held by whoever is reclaiming. It holds the chunks that could not be read.
    reclaimer: Mutex<BTreeSet<Key>>,
    failure: RefCell<Option<Error>>,
    pub(crate) counters: Counters,
}

#[derive(Default)]
pub(crate) struct Counters {
    read_bytes: Cell<u64>,
    written_bytes: Cell<u64>,
    /// Payload that was copied in user space.
    pub(crate) copied_bytes: Cell<u64>,
    relocated_bytes: Cell<u64>,
    checksum_errors: Cell<u64>,
    commits: Cell<u64>,
    checkpoints: Cell<u64>,
}

impl Store {
    /// Commits and tidies until `stop` completes or the device fails.
    pub(crate) async fn run(&self, committer: Committer, stop: impl Future<Output = ()>) -> Result<()> {
        let outcome = tokio::select! {
            biased;
            outcome = committer.run(self, stop) => outcome,
            never = self.tidy() => match never {},
        };
        self.fail(outcome.clone().err().unwrap_or(Error::NotReady));
        outcome
    }

    fn check_healthy(&self) -> Result<()> {
        self.failure.borrow().clone().map_or(Ok(()), Err)
    }

    fn now(&self) -> Timestamp {
        self.backing.env.wall_clock().into()
    }

    fn disk_offset(&self, block: u64) -> u64 {
        self.data_offset + block * CELL as u64
    }

    /// Blocks that only reclaim may use, so that it can work on a full target.
    fn headroom(&self) -> u64 {
        (self.backing.block_count / 512).max(512)
    }

    fn index_room(&self) -> u64 {
        let unstored = self.objects.unstored_bytes() + self.chunks.unstored_bytes();
        self.backing.index.limit_bytes().saturating_sub(self.backing.index.used_bytes() + unstored)
    }

    pub(crate) fn health(&self) -> Result<Health> {
        self.check_healthy()?;
        let (
            Counters {
                read_bytes,
                written_bytes,
                copied_bytes,
                relocated_bytes,
                checksum_errors,
                commits,
                checkpoints,
            },
            mut health,
        ) = (&self.counters, Health::default());
        health.total_bytes = self.backing.block_count.saturating_sub(self.headroom()) * CELL as u64;
        health.used_bytes = self.space.used_blocks() * CELL as u64;
        health.available_bytes = health.total_bytes.saturating_sub(health.used_bytes);
        health.inodes = self.object_count.get();
        health.free_inodes = self.index_room() / BYTES_PER_OBJECT;
        health.engine = self.disk.engine().into();
        health.sector_size = self.disk.device().sector_size();
        let counters = [
            ("data_read_bytes", read_bytes.get()),
            ("data_written_bytes", written_bytes.get()),
            ("data_copied_bytes", copied_bytes.get()),
            ("relocated_bytes", relocated_bytes.get()),
            ("held_bytes", self.space.held_blocks() * CELL as u64),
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
