//! What all of a client's sessions and files share: the cluster, the buffer memory, the kernel and the counters.
//!
//! It refers to no session and no file, so holding it keeps neither alive.

use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use rustix_futex_sync::Mutex;
use sheen_cluster::Cluster;
use sheen_hw::{Arena, Env};
use sheen_lnet::driver::Driver;
use sheen_proto::mds::log::MAX_OPEN;
use sheen_proto::{Error, Fid, Result};

use crate::contention::Contention;
use crate::kernel::Kernel;
use crate::log::losses::Losses;
use crate::meters::Meters;
use crate::prefetch::PrefetchBudget;
use crate::shard_lists::ShardLists;

/// Memory for data that has been read, or is being read ahead.
pub(crate) const READ_BYTES: usize = 128 << 20;
/// Memory for data that is being written.
pub(crate) const WRITE_BYTES: usize = 64 << 20;
/// The memory that a client keeps for buffers, and with RDMA pins.
pub const BUFFER_BYTES: usize = READ_BYTES + WRITE_BYTES;

/// What outlasts a session.
pub(crate) struct Base {
    pub(crate) env: Env,
    pub(crate) cluster: Cluster,
    pub(crate) driver: Arc<dyn Driver>,
    pub(crate) read_memory: Arena,
    pub(crate) write_memory: Arena,
    /// Whether it serves a mount, whose kernel comes once that is made.
    pub(crate) has_kernel: bool,
    /// Whether it asks for delegations, and whether a close may return before the data is durable.
    pub(crate) logs_names: bool,
    pub(crate) lazy_close: bool,
    pub(crate) losses: Mutex<Losses>,
    pub(crate) kernel: OnceLock<Arc<dyn Kernel>>,
    pub(crate) contention: Mutex<Contention>,
    pub(crate) twin_bytes: Arc<AtomicUsize>,
    /// Whether twins are being dropped, because they take too much memory.
    pub(crate) shedding: AtomicBool,
    /// How often locks have been lost with their file.
    pub(crate) lost_locks: AtomicU64,
    pub(crate) shards: Mutex<ShardLists>,
    pub(crate) prefetch_budget: PrefetchBudget,
    pub(crate) open_files: AtomicUsize,
    pub(crate) meters: Arc<Meters>,
}

impl Base {
    pub(crate) fn has_few_open_files(&self) -> bool {
        self.open_files.load(Ordering::Relaxed) <= MAX_OPEN
    }

    /// Keeps the caches from answering for a snapshot that has been deleted.
    pub(crate) fn check_kept(&self, fid: Fid) -> Result<()> {
        let Some(snapshot) = fid.snapshot() else { return Ok(()) };
        if self.cluster.map().snapshots.is_deleted(snapshot) { Err(Error::Stale) } else { Ok(()) }
    }
}
