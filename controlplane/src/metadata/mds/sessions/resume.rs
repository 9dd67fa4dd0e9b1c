//! Letting a suspended session reopen its files, unless another has changed or locked them meanwhile.
//!
//! Before a session may write or lock a file, that is committed as a *forfeit* of each absent session that it
//! overtakes. So the verdict holds across a failover, and costs nothing while nobody is absent.

use std::collections::BTreeSet;
use std::rc::Rc;

use sheen_proto::capability::Access;
use sheen_proto::inode::FileKind;
use sheen_proto::lock::{Lock, LockMode};
use sheen_proto::mds::{BATCH, HeldFile, Lease, OpenIntent, Reopen, Reopened};
use sheen_proto::{Error, Fid, Result, SessionId};

use crate::metadata::mds::files::open::Arrival;
use crate::metadata::mds::service::Service;
use crate::metadata::mds::state::keyed_locks::Locked;
use crate::metadata::mdt::Command;
use crate::metadata::mdt::inode::Inode;
use crate::metadata::mdt::rows::{Exposure, Forfeit, Presence, Suspensions};

impl Service {
    /// Commits that `actor` overtakes `sessions` on the file.
    pub(crate) async fn forfeit(
        &self,
        fid: Fid,
        actor: SessionId,
        sessions: BTreeSet<SessionId>,
        more: Forfeit,
    ) -> Result<()> {
        let mut news = Vec::new();
        for session in sessions.into_iter().filter(|session| *session != actor) {
            let before = self.tables().forfeit(session, fid)?;
            if before.and(more) != before {
                self.absences.borrow_mut().note_forfeit(session, fid);
                news.push((session, more));
            }
        }
        for some in news.chunks(BATCH) {
            self.propose(Command::Forfeit(fid, some.to_vec())).await?;
        }
        Ok(())
    }

    pub(crate) async fn reopen(self: &Rc<Self>, asked: &Reopen) -> Result<Reopened> {
        let Reopen { id, claim: HeldFile { fid, .. }, .. } = *asked;
        let _guard = self.lock_request(id).await;
        self.recall_inodes(Some(id.session), &[fid]).await;
        // Once the file is open again, whoever has its lock may be waiting for writes that wait for this answer.
        let locked = if self.is_reopened(id.session, fid) { None } else { Some(self.lock(fid).await?) };
        self.sessions.check_suspensions(id.session, asked.suspensions)?;
        if self.tables().suspensions(id.session)?.presence == Presence::Present {
            return Err(Error::invalid("the session has no files to reopen"));
        }
        self.sessions.check_order(id)?;
        let before = self.leases.borrow().opener(fid, id.session);
        if self.sessions.is_closed_since(id, fid)? || before.is_some_and(|before| id.number < before.latest) {
            return Err(Error::invalid("a newer request about the file has been answered"));
        }
        let restore = async {
            let contended = match before.and_then(|before| before.reopened) {
                Some(contended) => contended,
                None => self.restore_open(locked.as_ref().ok_or(Error::Suspended)?, asked).await?,
            };
            self.restore_locks(asked).await?;
            Result::<_>::Ok(contended)
        };
        let contended = restore.await.inspect_err(|_| {
            let keep = before.filter(|before| before.reopened.is_none()).map(|before| before.access);
            self.leases.borrow_mut().close(fid, id.session, keep);
            self.drop_locks(id.session, fid);
        })?;
        drop(locked);
        self.flush_former_holders(id.session, fid).await;
        Ok(Reopened { serial: self.next_serial(), contended })
    }

    fn is_reopened(&self, session: SessionId, fid: Fid) -> bool {
        self.leases.borrow().opener(fid, session).is_some_and(|opener| opener.reopened.is_some())
    }

    /// Whether the session may have buffered writes to the file that no recall or glimpse would reach yet.
    pub(crate) fn awaits_reopening(&self, session: SessionId, inode: &Inode) -> bool {
        let fid = inode.attr.fid;
        inode.attr.kind == FileKind::File
            && self.absences.borrow().may_have(session, fid)
            && !self.is_reopened(session, fid)
    }

    /// Has the session ask again once its own writes count.
    pub(crate) fn check_reopened(&self, session: SessionId, inode: &Inode) -> Result<()> {
        if self.awaits_reopening(session, inode) { Err(Error::Suspended) } else { Ok(()) }
    }

    /// Returns whether another session may have written meanwhile.
    async fn restore_open(&self, locked: &Locked<'_>, asked: &Reopen) -> Result<bool> {
        let Reopen { id, claim, unfinished, .. } = *asked;
        let fid = claim.fid;
        let session = id.session;
        let inode = self.tables().inode(fid)?;
        inode.check_regular()?;
        let writes = claim.access == Access::Write;
        if (inode.attr.nlink == 0 && !self.is_in_use(fid)) || (writes && fid.is_read_only()) {
            return Err(Error::Stale);
        }
        let parked = self.absences.borrow().opener(fid, session);
        if parked.is_none_or(|parked| parked.access < claim.access) {
            self.check_reopener(session, &inode, claim.access).await?;
        }

        // Whoever shared the file with other writers expects changes, and cannot be told when they were made.
        let was_shared = parked.map_or(claim.lease != Lease::Exclusive, |parked| parked.shared);
        let changed = writes && !was_shared && self.has_changed(session, fid).await?;
        let contended = writes && (was_shared || self.leases.borrow().has_other_writer(fid, session));
        if changed || (unfinished && contended) {
            return Err(Error::invalid("another client has changed it, or had it open for writing"));
        }

        self.sessions.check_suspensions(session, asked.suspensions)?;
        self.leases.borrow_mut().reopen(id, claim);
        let intent = if writes { OpenIntent::Write } else { OpenIntent::Read };
        self.grant(locked, session, intent, Arrival::Reopened).await?;
        self.leases.borrow_mut().note_reopened(fid, session, unfinished && writes, contended);
        Ok(contended)
    }

    async fn has_changed(&self, session: SessionId, fid: Fid) -> Result<bool> {
        Ok(match self.tables().forfeit(session, fid)?.data {
            Exposure::None => false,
            Exposure::Since(version) => self.current(fid).await?.data_version() != version,
            Exposure::Changed => true,
        })
    }

    async fn restore_locks(&self, asked: &Reopen) -> Result<()> {
        let fid = asked.claim.fid;
        let session = asked.id.session;
        for &lock in &asked.locks {
            if self.tables().forfeit(session, fid)?.locks || lock.mode == LockMode::Unlocked {
                return Err(Error::invalid("another client has locked it"));
            }
            self.restore_lock(session, fid, lock)?;
            self.overtake_lockers(session, fid, lock).await?;
        }
        Ok(())
    }

    pub(crate) async fn overtake_lockers(&self, taker: SessionId, fid: Fid, lock: Lock) -> Result<()> {
        let lockers = self.absences.borrow().lockers(fid, taker, lock);
        self.forfeit(fid, taker, lockers, Forfeit { locks: true, ..Forfeit::default() }).await
    }

    pub(crate) async fn resumed(&self, session: SessionId, count: u32) -> Result<()> {
        self.sessions.check_suspensions(session, count)?;
        self.propose(Command::Resume(session, Suspensions { count, presence: Presence::Present })).await?;
        self.sessions.check_suspensions(session, count)?;
        self.absences.borrow_mut().remove(session);
        self.reaper.wake();
        Ok(())
    }
}
