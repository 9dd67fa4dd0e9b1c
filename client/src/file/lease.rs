//! Getting, losing and giving back a file's lease.

use std::sync::Arc;

use sheen_cluster::job;
use sheen_lnet::Lane;
use sheen_proto::capability::Access;
use sheen_proto::inode::{Attr, Credentials};
use sheen_proto::mds::{Attempt, Lease, OpenIntent, Opened};
use sheen_proto::oss::ObjectStat;
use sheen_proto::{Error, Result, mds};
use tokio::sync::RwLockReadGuard;
use tokio::time::Instant;

use super::OpenFile;
use super::state::Closing;
use super::state::handles::{HandleId, Handles};

impl OpenFile {
    pub(super) fn close_request(
        &self,
        id: sheen_proto::RequestId,
        keep: Option<Access>,
        written: Option<ObjectStat>,
        stripes: u16,
    ) -> mds::Close {
        let map = self.session.base.cluster.newest_map_version();
        mds::Close { id, fid: self.fid, keep, written, stripes, map, published: !self.lost.is_cancelled() }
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
                .map(|state| state.writes.events());
            let open = || async {
                self.session.stop_logging(self.fid).await;
                let request = |Attempt { id, .. }| mds::Open {
                    id,
                    credentials: who.clone(),
                    fid: self.fid,
                    intent,
                    check,
                };
                let changed = Some(self.fid).filter(|_| intent != OpenIntent::Read);
                self.session.change(request, changed.as_slice(), &[]).await
            };
            let opened = self.while_open(open).await?;
            if let Some(attr) = self.install(opened, quiet_since).await {
                return Ok(attr);
            }
        }
    }

    /// Takes up a grant, unless it has been overtaken. Its size is of use only if no write was in
    /// flight since the request was sent, when the count of write events was `quiet_since`.
    pub(super) async fn install(self: &Arc<Self>, opened: Opened, quiet_since: Option<u64>) -> Option<Attr> {
        let changes = self.state.lock().lease.held() != opened.lease;
        let _gate = if changes { Some(self.gate.write().await) } else { None };
        if changes && opened.lease != Lease::Exclusive {
            self.write_back().await;
        }
        // Both locks, so that a reclaim either sees this grant or has voided it.
        let session = self.session.state.lock();
        let mut state = self.state.lock();
        if !state.lease.accepts(opened.serial, session.lowest_serial) {
            return None;
        }
        if self.fid.is_read_only() {
            self.fixed_size.get_or_init(|| opened.attr.size);
        }
        let fresh = state.install(&opened, quiet_since, Instant::now());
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
        if !self.state.lock().lease.begin_asking(Instant::now) {
            return;
        }
        let file = self.clone();
        self.session.base.env.spawn(job::carry(async move {
            file.ask_again().await;
            file.state.lock().lease.end_asking();
        }));
    }

    pub(super) async fn recall(self: &Arc<Self>, serial: u64) {
        self.state.lock().lease.note_serial(serial);
        let _turn = self.end_appends().await;
        let _gate = self.gate.write().await;
        // The next holder reads from the OSTs. A write that fails is reported to its handle instead.
        self.write_back().await;
        let mut state = self.state.lock();
        // Without a lease it could read, although another client may be writing behind.
        if state.lease.held() != Lease::Idle {
            state.set_lease(Lease::None, Instant::now());
        }
    }

    /// Lets a writer have the exclusive lease, unless the file is in use here. Returns whether it has.
    pub(super) fn stand_aside(&self, serial: u64) -> bool {
        let (Ok(_handles), Ok(_gate)) = (self.handles.try_lock(), self.gate.try_write()) else {
            return false;
        };
        let now = Instant::now();
        let mut state = self.state.lock();
        let is_idle = state.lease.is_idle_reader(now) && !state.pages.are_kept();
        if is_idle {
            state.lease.note_serial(serial);
            state.set_lease(Lease::Idle, now);
        }
        is_idle
    }

    /// The gate, once the objects or the MDS have all that other clients have written.
    pub(super) async fn begin_read(self: &Arc<Self>) -> Result<RwLockReadGuard<'_, ()>> {
        loop {
            self.until_resumed().await?;
            let gate = self.gate.read().await;
            let lease = {
                let lease = &mut self.state.lock().lease;
                lease.note_read(Instant::now());
                lease.held()
            };
            if lease != Lease::Idle {
                return Ok(gate);
            }
            drop(gate);
            let file = self.clone();
            let ask = async move {
                let handles = file.handles.lock().await;
                if file.state.lock().lease.held() == Lease::Idle {
                    file.request(&handles, OpenIntent::Read, &Credentials::default(), 0).await?;
                }
                // However long that has taken, the caller gets to read before it next stands aside.
                file.state.lock().lease.note_read(Instant::now());
                Ok(())
            };
            self.session.to_the_end(ask).await?;
        }
    }

    /// Waits for the appends that have begun. A mount may have to find out that its last one has ended.
    async fn end_appends(&self) -> tokio::sync::MutexGuard<'_, ()> {
        self.state.lock().lease.begin_recall();
        // Callers who are already waiting for the turn get the cancelled signal, and later ones come after this.
        let turn = self.appending.lock().await;
        self.state.lock().lease.renew_recall_signal();
        turn
    }

    /// The file's size, space and stamp, if they are known here.
    pub(crate) fn written(&self) -> Option<ObjectStat> {
        self.state.lock().written()
    }

    /// The size and stamp if they are known here, and otherwise makes the objects know them.
    pub(super) async fn glimpse(self: &Arc<Self>) -> Option<ObjectStat> {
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
            let _ = self.ask_mds(Lane::Normal, close).await;
        }
    }

    /// Drops a handle and its locks, and tells the MDS if it was the last of its kind.
    pub(super) async fn release(self: &Arc<Self>, handle: HandleId, access: Access) {
        let mut handles = self.handles.lock().await;
        if !handles.unlocks(handle).is_empty() {
            drop(handles);
            Box::pin(self.session.registry.publish_shared_files()).await;
            handles = self.handles.lock().await;
        }
        for unlock in handles.unlocks(handle) {
            let _ = self.set_lock(&mut handles, handle, unlock, false).await;
        }
        handles.forget_locks(handle);
        if access == Access::Write {
            drop(handles);
            self.publish().await;
            handles = self.handles.lock().await;
        }
        handles.remove(access);
        let keep = handles.access();
        if keep >= Some(access) {
            return;
        }
        let _ = self.until_resumed().await;
        let gate = self.gate.write().await;
        self.write_back().await;
        let adopting = self.adopting.lock().await;
        let data = self.state.lock().small.data().cloned();
        let closing = self.state.lock().close(keep, Instant::now());
        drop((gate, adopting));
        if let Some(Closing { written, stripes }) =
            closing.filter(|closing| keep.is_some() || !self.log_close(data, closing))
        {
            // The data is durable. If the MDS cannot settle the size now, it will when next asked for it.
            let close = |id| self.close_request(id, keep, written, stripes);
            let _ = self.ask_mds(Lane::Normal, close).await;
        }
    }

    /// Publishes all that has been written so far, and reports any of it that is lost.
    pub(crate) async fn sync(self: &Arc<Self>) -> Result<()> {
        let before = self.state.lock().failures.count();
        self.publish().await;
        self.failure_since(before).map_or(Ok(()), |(_, error)| Err(error))
    }

    /// Also writes back mappings and waits for closes in progress, as the session ends.
    pub(super) async fn finish(self: &Arc<Self>) -> Result<()> {
        let before = self.state.lock().failures.count();
        self.flush_mapping().await;
        self.publish().await;
        drop(self.handles.lock().await);
        self.failure_since(before).map_or(Ok(()), |(_, error)| Err(error))
    }

    pub(super) fn failure_since(&self, seen: u64) -> Option<(u64, Error)> {
        self.state.lock().failures.since(seen)
    }
}
