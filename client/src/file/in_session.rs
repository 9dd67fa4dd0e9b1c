//! An open file's place in its session: how it is found there, and how the session's calls reach it.

use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};

use sheen_proto::lock::Lock;
use sheen_proto::mds::{Demand, HeldFile, Response};
use sheen_proto::{Fid, Result};

use super::OpenFile;
use crate::session::Session;
use crate::session_file::SessionFile;

impl Session<OpenFile> {
    /// The one state of `fid` in this session.
    pub(super) fn file(self: &Arc<Self>, fid: Fid) -> Arc<OpenFile> {
        let mut state = self.state.lock();
        state.files.get(&fid).and_then(Weak::upgrade).unwrap_or_else(|| {
            let file = Arc::new(OpenFile::new(self.clone(), fid));
            state.files.insert(fid, Arc::downgrade(&file));
            file
        })
    }

    /// That state once it is of use: after a suspension, a new one if the old one is lost.
    pub(super) async fn resumed_file(self: &Arc<Self>, fid: Fid) -> Result<Arc<OpenFile>> {
        loop {
            let file = self.file(fid);
            match file.until_resumed().await {
                Err(_) if !self.is_evicted() => {}
                outcome => return outcome.map(|()| file),
            }
        }
    }
}

impl SessionFile for OpenFile {
    async fn obey(self: &Arc<Self>, demand: Demand, serial: u64) -> Response {
        match demand {
            Demand::Recall => {
                self.session.base.meters.recalls.fetch_add(1, Ordering::Relaxed);
                self.recall(serial).await;
            }
            Demand::StandAside if self.stand_aside(serial) => return Response::StoodAside,
            Demand::StandAside => {}
            Demand::Glimpse => return self.glimpse().await.map_or(Response::Done, Response::Written),
            Demand::Unlocked => self.unlocked.notify_waiters(),
            Demand::Refresh(size) => self.refresh_kernel(size).await,
            Demand::Cut(size) => self.cut_kernel(size).await,
            Demand::YieldPages => self.yield_pages(serial).await,
            // These are about the session's cache.
            Demand::Forget | Demand::RecallName(..) | Demand::ReturnDelegation => {}
        }
        Response::Done
    }

    fn adopt(&self) -> impl Future<Output = ()> + Send {
        OpenFile::adopt(self)
    }

    fn note_inode_change(&self) {
        OpenFile::note_inode_change(self);
    }

    fn reclaim(&self) -> Option<HeldFile> {
        OpenFile::reclaim(self)
    }

    fn held_locks(&self) -> Vec<(Fid, Lock)> {
        OpenFile::held_locks(self)
    }

    fn suspend(&self, lost_locks: u64) -> bool {
        OpenFile::suspend(self, lost_locks)
    }

    fn resume(self: &Arc<Self>, suspensions: u32) -> impl Future<Output = ()> + Send {
        OpenFile::resume(self, suspensions)
    }

    fn until_reopened(&self) -> impl Future<Output = ()> + Send {
        OpenFile::until_reopened(self)
    }

    fn lose(self: &Arc<Self>) {
        OpenFile::lose(self);
    }

    fn note_lost_locks(&self) {
        OpenFile::note_lost_locks(self);
    }

    fn has_clean_pages(&self) -> bool {
        let state = self.state.lock();
        state.pages.are_kept() && !state.is_mapped()
    }

    fn drop_pages(self: &Arc<Self>) -> impl Future<Output = ()> + Send {
        OpenFile::drop_pages(self)
    }

    fn finish(self: &Arc<Self>) -> impl Future<Output = Result<()>> + Send {
        OpenFile::finish(self)
    }
}
