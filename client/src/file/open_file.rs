//! The one object behind all handles to a file in a session: its state, and the locks that order its I/O.
//!
//! The locks, outermost first:
//! - `handles` orders this client's opens, closes and locks of the file. A recall never needs it.
//! - `appending` is held through an append, and by a recall.
//! - `gate` is held shared by every read and write, and exclusively while the lease changes. So a
//!   call sees one lease from start to end, and nothing under the gate waits for a lease.
//! - `small` orders the changes of a small file's data, and `adopting` its adoption and its close.
//! - `state` is never held across a wait.

use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock};

use rustix_futex_sync::Mutex;
use sheen_proto::inode::MAX_FILE_SIZE;
use sheen_proto::layout::Layout;
use sheen_proto::mds::Lease;
use sheen_proto::{Fid, Result};
use tokio::sync::{Notify, RwLock};
use tokio_util::sync::CancellationToken;

use super::inquiries::Inquiries;
use super::state::State;
use super::state::handles::Handles;
use crate::session::Session;

pub(crate) struct OpenFile {
    pub(crate) session: Arc<Session<Self>>,
    pub(super) fid: Fid,
    /// Unset while the file is taken to live in its inode.
    pub(super) layout: OnceLock<crate::Layout>,
    /// The size of a file in a snapshot. If it was being truncated then, its objects have another.
    pub(super) fixed_size: OnceLock<u64>,
    pub(super) small: Arc<tokio::sync::Mutex<()>>,
    pub(super) adopting: tokio::sync::Mutex<()>,
    pub(super) handles: tokio::sync::Mutex<Handles>,
    pub(super) gate: RwLock<()>,
    /// Shared by the calls that write back a kernel's pages.
    pub(super) paging_out: RwLock<()>,
    /// Shared by the calls that read pages for a kernel while others may write.
    pub(super) paging_in: RwLock<()>,
    pub(super) appending: Arc<tokio::sync::Mutex<()>>,
    pub(super) renewing: tokio::sync::Mutex<()>,
    /// Held while a small file's exclusive lease is asked for.
    pub(super) regaining: tokio::sync::Mutex<()>,
    pub(super) inquiries: Inquiries,
    /// Signalled when a lock that was in the way has gone.
    pub(super) unlocked: Notify,
    /// Cancelled when the file is [lost](super::state::lease::Standing::Lost).
    pub(super) lost: CancellationToken,
    pub(super) state: Mutex<State>,
}

impl OpenFile {
    pub(super) fn new(session: Arc<Session<Self>>, fid: Fid) -> Self {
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
            paging_in: RwLock::default(),
            appending: Arc::default(),
            renewing: Default::default(),
            regaining: Default::default(),
            inquiries: Default::default(),
            unlocked: Notify::new(),
            lost: CancellationToken::new(),
            state: Mutex::default(),
        }
    }

    pub(super) fn layout(&self) -> &Layout {
        &self.layout.get().expect("the caller has found the file to be in objects").0
    }

    /// No read goes past this.
    pub(super) fn end(&self) -> Result<u64> {
        self.session.base.check_kept(self.fid)?;
        Ok(self.fixed_size.get().copied().unwrap_or(MAX_FILE_SIZE))
    }

    /// Applies a grant to the state, unless the MDS that made it has restarted and not been told of it.
    pub(super) fn take_up(&self, serial: u64, apply: impl FnOnce(&mut State)) -> bool {
        // Both locks, so that a reclaim either sees this grant or has voided it.
        let session = self.session.state.lock();
        (serial >= session.lowest_serial).then(|| apply(&mut self.state.lock())).is_some()
    }

    /// The lease that may be relied on now.
    pub(super) fn lease(&self) -> Lease {
        let valid = self.session.is_valid();
        let state = self.state.lock();
        if valid { state.lease.usable() } else { Lease::None }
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
        session.closed_serial = session.closed_serial.max(self.state.get_mut().lease.serial());
    }
}
