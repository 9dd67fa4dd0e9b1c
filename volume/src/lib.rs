//! The device under a target, of whichever kind: a superblock, a journal and an index.
//!
//! A target's state is its index as of the last checkpoint, plus the journal since. This crate
//! owns both, and the rule that ties them: journal space is reused only once a durable checkpoint
//! covers it. The target supplies records and rows through [`Owner`]. See `docs/internals/formats.md`.

mod ahead;
mod backend;
mod backup;
mod commit;
mod frame;
mod index;
mod journal;
mod key;
mod merge;
mod overlay;
pub mod stored;
mod superblock;
mod watchdog;

use std::rc::Rc;
use std::sync::Arc;

pub use backup::Backups;
pub use commit::{Committer, MAX_RECORD, Owner, fill_batch};
pub use index::{Change, Changes, Frozen, Index, Order};
pub use journal::{Batch, Flushed};
pub use key::{Fields, Key};
pub use merge::{Layer, merge_layers};
use sheen_hw::Env;
use sheen_hw::disk::Disk;
use sheen_proto::{Error, Result};
pub use stored::Stored;
pub use superblock::{Geometry, Label, MIN_SIZE, Refusal, Superblock, format, holds, wipe};
pub use watchdog::{Awaited, Watchdog};

/// An opened device.
pub struct Volume {
    /// The last checkpoint.
    pub index: Arc<Index>,
    /// What was journalled after it, in order.
    pub batches: Vec<Batch>,
    /// The number of the last batch that it has had.
    pub last_batch: u64,
    /// Takes over once the owner has replayed the batches.
    pub committer: Committer,
}

impl Volume {
    /// Reads the index and the journal. The index may keep `cache_bytes` of pages in memory.
    pub async fn open(
        env: &Env,
        disk: Rc<dyn Disk>,
        superblock: &Superblock,
        cache_bytes: usize,
    ) -> Result<Self> {
        let device = disk.device();
        let copy = superblock.clone();
        let open = move || {
            // The superblocks get this format's version before anything that an older release would misread.
            copy.mend(&*device).map_err(device_error)?;
            Index::open(device, &copy, cache_bytes)
        };
        let (index, next_batch) = env.blocking(open).await?;
        let index = Arc::new(index);
        let (journal, batches) = journal::Journal::recover(env, disk, superblock, next_batch).await?;
        let last_batch = journal.head().next_batch - 1;
        Ok(Self {
            last_batch,
            committer: Committer::new(env.clone(), journal, index.clone()),
            index,
            batches,
        })
    }
}

/// Words a device's error.
pub fn device_error(error: std::io::Error) -> Error {
    Error::Io(format!("the device failed: {error}"))
}

#[cfg(test)]
mod tests;
