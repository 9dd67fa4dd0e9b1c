//! Advisory locks. They live in memory, and clients reclaim them after a restart.
//!
//! No request waits here for a lock. A session that was refused gets a notice when one goes, so any
//! number of waiters cost no credits, and giving up needs no answer.

use std::rc::Rc;

use sheen_proto::lock::{Lock, LockMode, LockOwner};
use sheen_proto::mds::{Demand, Serial, SetLock};
use sheen_proto::{Error, Fid, Result, SessionId};

use crate::metadata::mds::service::Service;
use crate::metadata::mds::state::leases::Opener;
use crate::metadata::mds::state::locks::Changed;

impl Service {
    /// The first lock in the way, after setting aside any holder whose lease has lapsed.
    pub(crate) async fn conflict(
        self: &Rc<Self>,
        session: SessionId,
        fid: Fid,
        lock: Lock,
    ) -> Result<Option<Lock>> {
        if !lock.is_valid() {
            return Err(Error::invalid("the range of the lock is empty or too large"));
        }
        loop {
            let found = self.locks.conflict(session, fid, lock);
            match found {
                Some((holder, _)) if self.sessions.has_lapsed(holder) => self.set_aside(holder).await?,
                _ => {
                    return Ok(found.map(|(holder, mut lock)| {
                        lock.pid = if holder == session { lock.pid } else { 0 };
                        lock
                    }));
                }
            }
        }
    }

    pub(crate) async fn set_lock(self: &Rc<Self>, request: SetLock) -> Result<Serial> {
        let SetLock { id, fid, lock, waits } = request;
        let session = id.session;
        let takes = lock.mode != LockMode::Unlocked;
        let conflict = self.conflict(session, fid, lock).await?;
        self.sessions.check(session)?;
        // After a restart the opener does not know its latest request.
        self.sessions.check_order(id)?;
        self.leases.borrow_mut().admit_lock(id, fid)?;
        self.locks.end_wait(session, lock.owner);
        if conflict.is_some() {
            if waits && matches!(lock.owner, LockOwner::Record(_)) {
                self.locks.begin_wait(session, fid, lock, self.node.env.lease_clock())?;
            }
            self.locks.refuse(session, fid);
            return Err(Error::WouldBlock);
        }
        let more = self.node.limits.locks.saturating_sub(self.sessions.locks(session)?);
        self.note_lock_change(session, fid, self.locks.set(session, fid, lock, more)?);
        let serial = self.next_serial();
        if takes {
            self.overtake_lockers(session, fid, lock).await?;
            // The last holder may have been set aside with writes on their way. A failed OST takes none.
            for ost in self.tables().inode(fid)?.layout().map_or(&[][..], |layout| layout.osts()) {
                let _ = self.fenced(&[*ost]).await;
            }
        }
        Ok(serial)
    }

    /// Gives a session that was suspended one of its locks back, unless another has it now.
    pub(crate) fn restore_lock(&self, session: SessionId, fid: Fid, lock: Lock) -> Result<()> {
        self.sessions.check(session)?;
        let fits = self.sessions.locks(session)? <= self.node.limits.locks;
        let restored = if fits { self.locks.restore(session, fid, lock) } else { None };
        let changed = restored.ok_or_else(|| Error::invalid("one of its locks is no longer to be had"))?;
        self.note_lock_change(session, fid, changed);
        Ok(())
    }

    pub(crate) fn drop_locks(&self, session: SessionId, fid: Fid) {
        self.note_lock_change(session, fid, self.locks.release(session, fid));
    }

    pub(crate) fn note_lock_change(&self, session: SessionId, fid: Fid, changed: Changed) {
        self.sessions.count_locks(session, changed.before, changed.after);
        for waiter in changed.retry {
            drop(self.notify(waiter, fid, Demand::Unlocked));
        }
    }

    /// Gives `heir` the locks of `session`, with no moment at which they are free.
    pub(crate) fn transfer_locks(&self, session: SessionId, heir: SessionId) {
        let mut leases = self.leases.borrow_mut();
        for (fid, moved) in self.locks.transfer(session, heir) {
            if moved > 0 && leases.opener(fid, heir).is_none() {
                leases.set(fid, heir, Some(Opener::NEW));
            }
            self.sessions.count_locks(heir, 0, moved);
            // A holder of orphaned locks has the file open only for its locks.
            if !self.sessions.contains(session) {
                leases.set(fid, session, None);
            }
        }
    }
}
