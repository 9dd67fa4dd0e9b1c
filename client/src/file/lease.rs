//! Getting, losing and giving back a file's lease.

use std::sync::Arc;
use std::time::Duration;

use sheen_cluster::job;
use sheen_lnet::Lane;
use sheen_proto::capability::Access;
use sheen_proto::checksum_block::whole_checksum_blocks;
use sheen_proto::inode::{Attr, Credentials};
use sheen_proto::lock::Table;
use sheen_proto::mds::{Lease, OpenIntent, Opened, Request};
use sheen_proto::oss::ObjectStat;
use sheen_proto::{Error, Result};
use tokio::time::Instant;

use super::resume::Standing;
use super::{OpenFile, State};

const FIRST_RETRY: Duration = Duration::from_millis(20);
const LAST_RETRY: Duration = Duration::from_secs(2);

/// This client's handles to a file.
#[derive(Default)]
pub(super) struct Handles {
    readers: usize,
    writers: usize,
    last_id: HandleId,
    /// The handle that each byte was last locked through, and with which its lock goes. A kernel gives a
    /// closed file's owner id to a new one before the close gets here.
    pub(super) locks: Table<HandleId>,
}

pub(super) type HandleId = u64;

/// When a file that is used without a lease next asks for one.
#[derive(Default)]
pub(super) struct Retry {
    at: Option<Instant>,
    pause: Duration,
    asking: bool,
}

impl Handles {
    pub(super) fn add(&mut self, access: Access) -> HandleId {
        *self.count(access) += 1;
        self.last_id += 1;
        self.last_id
    }

    fn count(&mut self, access: Access) -> &mut usize {
        if access == Access::Write { &mut self.writers } else { &mut self.readers }
    }

    fn access(&self) -> Option<Access> {
        [(self.writers, Access::Write), (self.readers, Access::Read)]
            .into_iter()
            .find(|(count, _)| *count > 0)
            .map(|(_, access)| access)
    }
}

impl State {
    fn written(&self) -> Option<ObjectStat> {
        self.size()
            .filter(|_| self.lease == Lease::Exclusive && self.dense && self.standing == Standing::Ready)
            .map(|size| ObjectStat { size, allocated: whole_checksum_blocks(size), stamp: self.stamp })
    }

    /// Nothing may be waiting in write-behind unless the new lease allows that.
    pub(super) fn set_lease(&mut self, lease: Lease) {
        if self.lease != lease && !(self.lease.caches() && lease.caches()) {
            self.base_size = None;
            self.written_end = 0;
            self.blocks.clear();
            self.small.data = None;
        }
        self.retry.pause = if self.lease.caches() {
            FIRST_RETRY
        } else {
            (self.retry.pause * 2).clamp(FIRST_RETRY, LAST_RETRY)
        };
        self.retry.at = Some(Instant::now() + self.retry.pause);
        self.lease = lease;
    }
}

impl OpenFile {
    pub(super) fn close_request(
        &self,
        id: sheen_proto::RequestId,
        keep: Option<Access>,
        written: Option<ObjectStat>,
        stripes: u16,
    ) -> Request {
        let map = self.session.base.cluster.newest_map_version();
        Request::Close { id, fid: self.fid, keep, written, stripes, map }
    }

    /// Asks the MDS to open the file, or for a better lease. The caller holds `handles`, and runs it
    /// to its end.
    pub(super) async fn request(
        self: &Arc<Self>,
        _: &Handles,
        intent: OpenIntent,
        who: &Credentials,
        check: u16,
    ) -> Result<Attr> {
        self.adopt().await;
        loop {
            self.until_resumed().await?;
            let quiet_since = Some(self.state.lock())
                .filter(|state| state.writes.is_empty())
                .map(|state| state.write_events);
            let open = || async {
                let ticket = self.session.numbers.take();
                let request =
                    Request::Open { id: ticket.id(), credentials: who.clone(), fid: self.fid, intent, check };
                let changed = Some(self.fid).filter(|_| intent != OpenIntent::Read);
                self.session.change(&request, changed.as_slice(), &[]).await
            };
            let opened = self.while_open(open).await?;
            if let Some(attr) = self.install(opened, quiet_since).await {
                return Ok(attr);
            }
        }
    }

    /// Takes up a grant, unless it has been overtaken. Its size is of use only if no write was in
    /// flight since the request was sent, when `write_events` was `quiet_since`.
    pub(super) async fn install(self: &Arc<Self>, opened: Opened, quiet_since: Option<u64>) -> Option<Attr> {
        let changes = self.state.lock().lease != opened.lease;
        let _gate = if changes { Some(self.gate.write().await) } else { None };
        if changes && opened.lease != Lease::Exclusive {
            self.write_back().await;
        }
        // Both locks, so that a reclaim either sees this grant or has voided it.
        let session = self.session.state.lock();
        let mut state = self.state.lock();
        if opened.serial < state.serial.max(session.lowest_serial) || state.standing != Standing::Ready {
            return None;
        }
        if self.fid.is_read_only() {
            self.fixed_size.get_or_init(|| opened.attr.size);
        }
        let fresh = !state.lease.caches() && opened.lease.caches() && quiet_since == Some(state.write_events);
        state.set_lease(opened.lease);
        state.shared = opened.shared;
        if fresh && state.base_size.is_none() {
            state.base_size = Some(opened.attr.size);
            state.dense = opened.attr.allocated >= opened.attr.size;
        }
        state.serial = opened.serial;
        state.access = Some(opened.access);
        state.small.unadopted = false;
        state.stamp = state.stamp.max(opened.stamp);
        self.learn_storage(&mut state, opened.storage, fresh && self.may_keep_small());
        Some(opened.attr)
    }

    /// Asks for the best lease that the open handles can have. Without one, they still work.
    pub(crate) async fn ask_again(self: &Arc<Self>) {
        let handles = self.handles.lock().await;
        if let Some(access) = handles.access() {
            let intent = if access == Access::Write { OpenIntent::Write } else { OpenIntent::Read };
            let _ = self.request(&handles, intent, &Credentials::default(), 0).await;
        }
    }

    /// Now and then, in the background, finds out whether the other users of the file have left.
    pub(super) fn hope_for_lease(self: &Arc<Self>) {
        let mut state = self.state.lock();
        if state.lease.caches() || state.retry.asking || state.retry.at.is_some_and(|at| Instant::now() < at)
        {
            return;
        }
        state.retry.asking = true;
        state.retry.at = Some(Instant::now() + LAST_RETRY);
        drop(state);
        let file = self.clone();
        self.session.base.env.spawn(job::carry(async move {
            file.ask_again().await;
            file.state.lock().retry.asking = false;
        }));
    }

    pub(crate) async fn recall(self: &Arc<Self>, serial: u64) {
        {
            let mut state = self.state.lock();
            state.serial = state.serial.max(serial);
        }
        let _turn = self.end_appends().await;
        let _gate = self.gate.write().await;
        // The next holder reads from the OSTs. A write that fails is reported to its handle instead.
        self.write_back().await;
        self.state.lock().set_lease(Lease::None);
    }

    /// Waits for the appends that have begun. A mount may have to find out that its last one has ended.
    async fn end_appends(&self) -> tokio::sync::MutexGuard<'_, ()> {
        self.state.lock().recalled.cancel();
        // Callers who are already waiting for the turn get the cancelled signal, and later ones come after this.
        let turn = self.appending.lock().await;
        self.state.lock().recalled = Default::default();
        turn
    }

    /// The file's size, space and stamp, if they are known here.
    pub(crate) fn written(&self) -> Option<ObjectStat> {
        self.state.lock().written()
    }

    /// The size and stamp if they are known here, and otherwise makes the objects know them.
    pub(crate) async fn glimpse(self: &Arc<Self>) -> Option<ObjectStat> {
        let written = self.written();
        if written.is_none() {
            self.write_back().await;
        }
        written
    }

    /// After a failed open, undoes whatever an earlier request of it was granted.
    pub(super) async fn disown(&self, handles: &Handles) {
        let keep = handles.access();
        if keep != Some(Access::Write) {
            let close = |id| self.close_request(id, keep, None, 0);
            let _ = self.ask_mds::<()>(Lane::Normal, close).await;
        }
    }

    /// Drops a handle and its locks, and tells the MDS if it was the last of its kind.
    pub(super) async fn release(self: &Arc<Self>, handle: HandleId, access: Access) {
        let mut handles = self.handles.lock().await;
        if !handles.locks.unlocks(handle).is_empty() {
            drop(handles);
            Box::pin(self.session.registry.publish_shared_files()).await;
            handles = self.handles.lock().await;
        }
        for unlock in handles.locks.unlocks(handle) {
            let _ = self.set_lock(&mut handles, handle, unlock, false).await;
        }
        handles.locks.drop_client(handle);
        if access == Access::Write {
            drop(handles);
            self.publish().await;
            handles = self.handles.lock().await;
        }
        *handles.count(access) -= 1;
        let keep = handles.access();
        if keep >= Some(access) {
            return;
        }
        let _ = self.until_resumed().await;
        let gate = self.gate.write().await;
        self.write_back().await;
        let adopting = self.adopting.lock().await;
        let (written, stripes, unknown) = {
            let mut state = self.state.lock();
            let written = state.written();
            let lease = keep.map_or(Lease::None, |_| state.lease.for_reading());
            state.set_lease(lease);
            state.access = keep;
            state.pages.twins = None;
            if keep.is_none() {
                state.pages.token.held = false;
                (state.pages.kept, state.locks) = Default::default();
            }
            let stripes = (0..u16::MAX).find(|stripe| !state.stored_stripes.contains(stripe)).unwrap_or(0);
            (written, stripes, std::mem::take(&mut state.small.unadopted))
        };
        drop((gate, adopting));
        if !unknown {
            // The data is durable. If the MDS cannot settle the size now, it will when next asked for it.
            let close = |id| self.close_request(id, keep, written, stripes);
            let _ = self.ask_mds::<()>(Lane::Normal, close).await;
        }
    }

    /// Publishes all that has been written so far, and reports any of it that is lost.
    pub(crate) async fn sync(self: &Arc<Self>) -> Result<()> {
        let before = self.state.lock().failures();
        self.publish().await;
        self.failure_since(before).map_or(Ok(()), |(_, error)| Err(error))
    }

    /// Also writes back mappings and waits for closes in progress, as the session ends.
    pub(crate) async fn finish(self: &Arc<Self>) -> Result<()> {
        let before = self.state.lock().failures();
        self.flush_mapping().await;
        self.publish().await;
        drop(self.handles.lock().await);
        self.failure_since(before).map_or(Ok(()), |(_, error)| Err(error))
    }

    pub(super) fn failure_since(&self, seen: u64) -> Option<(u64, Error)> {
        self.state.lock().failure.clone().filter(|(count, _)| *count > seen)
    }
}
