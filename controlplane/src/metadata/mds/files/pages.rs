//! Keeping the kernels of mounts up to date: the pages that they hold of a file, and what they take its size to be.
//!
//! A kernel may be in a truncate, and cannot write pages back until that has ended. So whoever waits here without a limit
//! holds no lock that a truncate needs.

use std::time::Duration;

use futures_util::future::join_all;
use sheen_proto::capability::Access;
use sheen_proto::mds::{Audience, Demand};
use sheen_proto::{Error, Fid, Result, SessionId};
use tokio::time::timeout;

use crate::metadata::mds::service::Service;
use crate::metadata::mds::state::keyed_locks::Locked;
use crate::metadata::mds::state::leases::Opener;

/// An append or a truncate is announced to at most this many other mounts. With more, each would cost the MDS too much.
const MAX_MOUNTS: usize = 32;
/// How long either waits for other kernels, which may be in a truncate that waits for it.
const PATIENCE: Duration = Duration::from_secs(1);

impl Service {
    pub(crate) async fn page(&self, session: SessionId, fid: Fid, token: bool) -> Result<u64> {
        let _guard = if token { Some(self.take_page_token(session, fid).await?) } else { None };
        self.sessions.check(session)?;
        self.leases.borrow_mut().note_paged(fid, session, token)?;
        Ok(self.next_serial())
    }

    async fn take_page_token(&self, session: SessionId, fid: Fid) -> Result<Locked<'_>> {
        let guard = self.busy.pages.take(fid).await;
        let writes = self.leases.borrow().opener(fid, session).map(|opener| opener.access);
        (writes == Some(Access::Write)).then_some(()).ok_or(Error::BadHandle)?;
        for holder in self.other_openers(session, fid, |opener| opener.page_token) {
            self.demand(holder, fid, Demand::YieldPages).await;
            self.leases.borrow_mut().take_page_token(fid, holder);
        }
        Ok(guard)
    }

    pub(crate) async fn publish(&self, writer: SessionId, fid: Fid, audience: Audience) -> Result<()> {
        self.leases.borrow().opener(fid, writer).ok_or(Error::BadHandle)?;
        match audience {
            Audience::All => {
                self.leases.borrow_mut().note_change(fid, writer);
                self.publish_to_all(writer, fid).await
            }
            Audience::PagingWriters => {
                let writers = self.other_openers(writer, fid, |opener| opener.paged && opener.writes());
                self.refresh(writers, fid, 0).await;
            }
            Audience::Appenders(end) => {
                let holds = self.leases.borrow().opener(fid, writer).is_some_and(|own| own.writes());
                let mounts = self.other_mounts(writer, fid, |opener| opener.writes());
                if holds && mounts.len() <= MAX_MOUNTS {
                    let _ = timeout(PATIENCE, self.refresh(mounts, fid, end)).await;
                }
            }
        }
        Ok(())
    }

    /// Mounts that keep no pages hear only of a larger size. So when many ranks close one file, the first tells them all.
    async fn publish_to_all(&self, writer: SessionId, fid: Fid) {
        let mut size = 0;
        if !self.other_mounts(writer, fid, |_| true).is_empty()
            && let Ok(inode) = self.current(fid).await
        {
            size = inode.attr.size;
            let announcement = (inode.data_version().generation, size);
            let _guard = self.busy.sizes.take(fid).await;
            if self.leases.borrow().announced(fid) < announcement {
                // The writer's own kernel may lack what other writers have added.
                let mut mounts = self.other_mounts(writer, fid, |opener| !opener.paged);
                mounts.extend(Some(writer).filter(|writer| self.sessions.has_kernel(*writer)));
                self.refresh(mounts, fid, size).await;
                self.leases.borrow_mut().announce(fid, announcement);
            }
        }
        self.refresh(self.other_openers(writer, fid, |opener| opener.paged), fid, size).await;
    }

    /// Has other kernels write out their mapped pages, so that a truncate cuts those too.
    pub(crate) async fn flush_before_cut(&self, actor: SessionId, fid: Fid) {
        let _ =
            timeout(PATIENCE, self.refresh(self.other_openers(actor, fid, |opener| opener.paged), fid, 0))
                .await;
    }

    /// A writer's kernel places its appends by the size, and its mount orders the writes that go past it.
    pub(crate) async fn announce_cut(&self, actor: SessionId, fid: Fid, size: u64) {
        drop(self.refresh(self.other_openers(actor, fid, |opener| opener.paged), fid, size));
        let mounts = self.other_mounts(actor, fid, Opener::writes);
        if (1..=MAX_MOUNTS).contains(&mounts.len()) {
            let notices = mounts.into_iter().map(|mount| self.notify(mount, fid, Demand::Cut(size)));
            let _ = timeout(PATIENCE, join_all(notices)).await;
        }
    }

    /// A mount that had the file to itself has kept no twins of its pages, and has not published what was stored there.
    pub(crate) async fn flush_former_holders(&self, newcomer: SessionId, fid: Fid) {
        let due = |opener: Opener| opener.paged && opener.writes() && opener.was_exclusive;
        let holders = self.other_openers(newcomer, fid, due);
        self.refresh(holders.clone(), fid, 0).await;
        for holder in holders {
            self.leases.borrow_mut().note_flushed(fid, holder);
        }
    }

    /// Sends the notices at once, and the result waits for them.
    fn refresh(&self, sessions: Vec<SessionId>, fid: Fid, size: u64) -> impl Future + use<> {
        let notify = |session| self.notify(session, fid, Demand::Refresh(size));
        join_all(sessions.into_iter().map(notify).collect::<Vec<_>>())
    }

    fn other_openers(&self, own: SessionId, fid: Fid, wanted: impl Fn(Opener) -> bool) -> Vec<SessionId> {
        self.leases.borrow().others(own, fid, wanted)
    }

    fn other_mounts(&self, own: SessionId, fid: Fid, wanted: impl Fn(Opener) -> bool) -> Vec<SessionId> {
        let mut sessions = self.other_openers(own, fid, wanted);
        sessions.retain(|session| self.sessions.has_kernel(*session));
        sessions
    }
}
