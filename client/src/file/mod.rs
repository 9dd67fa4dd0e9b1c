//! Open files.
//!
//! All handles to one file share an [`OpenFile`]. Its locks, outermost first:
//! - `handles` orders this client's opens, closes and locks of the file. A recall never needs it.
//! - `appending` is held through an append, and by a recall.
//! - `gate` is held shared by every read and write, and exclusively while the lease changes. So a
//!   call sees one lease from start to end, and nothing under the gate waits for a lease.
//! - `small` orders the changes of a small file's data, and `adopting` its adoption and its close.
//! - `state` is never held across a wait.

mod append;
mod handle;
mod holes;
mod in_session;
mod lease;
mod locks;
mod objects;
mod open;
mod pages;
mod parts;
mod patch;
mod privileges;
mod read;
mod read_ahead;
mod read_direct;
mod resume;
mod sizes;
mod small;
mod token;
mod twins;
mod write;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock};

pub use append::AppendTurn;
pub use handle::File;
pub(crate) use read::part_of;
pub(crate) use read_direct::STEP;
use rustix_futex_sync::Mutex;
use sheen_proto::activity::Label;
use sheen_proto::capability::{Access, Capability};
use sheen_proto::inode::MAX_FILE_SIZE;
use sheen_proto::layout::Layout;
use sheen_proto::lock::Table;
use sheen_proto::mds::Lease;
use sheen_proto::{Error, Fid, Result, Timestamp};
use tokio::sync::{Notify, RwLock};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use crate::session::Session;

/// A stripe, and a chunk of its object.
type ChunkId = (u16, u64);

pub(crate) struct OpenFile {
    pub(crate) session: Arc<Session<Self>>,
    fid: Fid,
    /// Unset while the file is taken to live in its inode.
    layout: OnceLock<Layout>,
    /// The size of a file in a snapshot. If it was being truncated then, its objects have another.
    fixed_size: OnceLock<u64>,
    small: Arc<tokio::sync::Mutex<()>>,
    adopting: tokio::sync::Mutex<()>,
    handles: tokio::sync::Mutex<lease::Handles>,
    gate: RwLock<()>,
    /// Shared by the calls that write back a kernel's pages.
    paging_out: RwLock<()>,
    appending: Arc<tokio::sync::Mutex<()>>,
    renewing: tokio::sync::Mutex<()>,
    /// Held while a small file's exclusive lease is asked for.
    regaining: tokio::sync::Mutex<()>,
    inquiries: privileges::Inquiries,
    /// Signalled when a lock that was in the way has gone.
    pub(crate) unlocked: Notify,
    /// Cancelled when the file is [lost](resume::Standing::Lost).
    lost: CancellationToken,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// How the MDS has the file open for this session.
    access: Option<Access>,
    standing: resume::Standing,
    /// While it is not ready, how many locks the client had lost before the suspension.
    lost_locks_before: u64,
    lease: Lease,
    /// Whether another client had it open for writing at the last grant.
    shared: bool,
    /// Cancelled when the lease is being recalled.
    recalled: CancellationToken,
    /// The serial of the latest grant or recall.
    serial: u64,
    retry: lease::Retry,
    /// With the time to renew it.
    capability: Option<(Capability, Instant)>,
    /// The layout generation of the newest one.
    generation: u32,
    /// Under a caching lease, the file's size apart from this client's writes since, if known.
    base_size: Option<u64>,
    /// The end of the furthest of those writes.
    written_end: u64,
    /// Whether a file of that size is known to have no holes, so that its size gives its space.
    dense: bool,
    /// The stamp of the latest write.
    stamp: Timestamp,
    /// The job that last changed it, which is charged for what is written behind.
    job: Label,
    /// Counts writes as they are sent and as they end.
    write_events: u64,
    /// How many calls are changing the data.
    writing: usize,
    writes: write::WriteBehind,
    /// The stripes that this client has written to.
    stored_stripes: BTreeSet<u16>,
    small: small::Small,
    /// How many writes have been lost, and why the last one was.
    failure: Option<(u64, Error)>,
    blocks: BTreeMap<ChunkId, read_ahead::Block>,
    pages: pages::Pages,
    locks: Table<()>,
    /// Each attempt to lock holds a clone.
    lock_attempts: Arc<()>,
    /// Whether it is known to have no name and no privileges. The MDS then lets nobody cache its inode.
    nameless: bool,
}

impl State {
    fn size(&self) -> Option<u64> {
        self.base_size.map(|base| base.max(self.written_end))
    }

    /// The cached blocks go too, since each reaches as far as the size did.
    fn forget_size(&mut self) {
        self.base_size = None;
        self.written_end = 0;
        self.blocks.clear();
    }

    fn failures(&self) -> u64 {
        self.failure.as_ref().map_or(0, |(count, _)| *count)
    }
}

impl OpenFile {
    pub(crate) fn new(session: Arc<Session<Self>>, fid: Fid) -> Self {
        session.base.open_files.fetch_add(1, Ordering::Relaxed);
        Self {
            session,
            fid,
            layout: OnceLock::new(),
            fixed_size: OnceLock::new(),
            small: Arc::default(),
            adopting: Default::default(),
            handles: Default::default(),
            gate: RwLock::default(),
            paging_out: RwLock::default(),
            appending: Arc::default(),
            renewing: Default::default(),
            regaining: Default::default(),
            inquiries: Default::default(),
            unlocked: Notify::new(),
            lost: CancellationToken::new(),
            state: Mutex::default(),
        }
    }

    fn layout(&self) -> &Layout {
        self.layout.get().expect("the caller has found the file to be in objects")
    }

    /// No read goes past this.
    fn end(&self) -> Result<u64> {
        self.session.base.check_kept(self.fid)?;
        Ok(self.fixed_size.get().copied().unwrap_or(MAX_FILE_SIZE))
    }

    /// Applies a grant to the state, unless the MDS that made it has restarted and not been told of it.
    fn take_up(&self, serial: u64, apply: impl FnOnce(&mut State)) -> bool {
        // Both locks, so that a reclaim either sees this grant or has voided it.
        let session = self.session.state.lock();
        (serial >= session.lowest_serial).then(|| apply(&mut self.state.lock())).is_some()
    }

    /// The lease that may be relied on now.
    fn lease(&self) -> Lease {
        let valid = self.session.is_valid();
        let state = self.state.lock();
        if valid && state.standing == resume::Standing::Ready { state.lease } else { Lease::None }
    }

    /// This client has changed the inode, which may have given it a name or privileges.
    pub(crate) fn note_inode_change(&self) {
        self.state.lock().nameless = false;
    }
}

impl Drop for OpenFile {
    fn drop(&mut self) {
        self.session.base.open_files.fetch_sub(1, Ordering::Relaxed);
        let mut session = self.session.state.lock();
        if session.files.get(&self.fid).is_some_and(|file| file.strong_count() == 0) {
            session.files.remove(&self.fid);
        }
        self.session
            .registry
            .shared_files
            .lock()
            .extract_if(self.fid..=self.fid, |_, file| file.strong_count() == 0)
            .count();
        // A recall that this state took must still void a grant that is on its way.
        session.closed_serial = session.closed_serial.max(self.state.get_mut().serial);
    }
}
