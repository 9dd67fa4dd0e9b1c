//! Advisory locks. They live in memory, and clients reclaim them after a restart.
//!
//! No request waits here for a lock. A session that was refused gets a notice when one goes, so any
//! number of waiters cost no credits, and giving up needs no message.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use sheen_proto::lock::{Lock, LockMode, MAX_LOCKS, Table};
use sheen_proto::mds::Demand;
use sheen_proto::{Error, Fid, RequestId, Result, SessionId};

use super::Service;
use super::leases::Opener;

#[derive(Default)]
pub(super) struct FileLocks {
    pub(super) table: Table<SessionId>,
    refused: BTreeSet<SessionId>,
}

pub(super) type Locks = BTreeMap<Fid, FileLocks>;

impl Service {
    /// The first lock in the way, after evicting any holder whose lease has lapsed.
    pub(super) async fn conflict(
        self: &Rc<Self>,
        session: SessionId,
        fid: Fid,
        lock: Lock,
    ) -> Result<Option<Lock>> {
        if !lock.is_valid() {
            return Err(Error::invalid("the range of the lock is empty or too large"));
        }
        loop {
            let found =
                self.locks.borrow().get(&fid).and_then(|locks| locks.table.conflicts(session, lock).next());
            match found {
                Some((holder, _)) if self.has_lapsed(holder) => self.evict_lapsed(holder).await?,
                _ => {
                    return Ok(found.map(|(holder, mut lock)| {
                        lock.pid = if holder == session { lock.pid } else { 0 };
                        lock
                    }));
                }
            }
        }
    }

    pub(super) async fn set_lock(self: &Rc<Self>, id: RequestId, fid: Fid, lock: Lock) -> Result<u64> {
        let (session, takes) = (id.session, lock.mode != LockMode::Unlocked);
        let conflict = self.conflict(session, fid, lock).await?;
        let opener = self.leases.borrow().opener(fid, session).ok_or(Error::BadHandle)?;
        self.check_session(session)?;
        if id.number < opener.latest {
            return Err(Error::invalid("a newer request about the file has been answered"));
        }
        self.leases.borrow_mut().set(fid, session, Some(Opener { latest: id.number, ..opener }));
        {
            let mut all = self.locks.borrow_mut();
            let locks = all.entry(fid).or_default();
            if conflict.is_some() {
                locks.refused.insert(session);
                return Err(Error::WouldBlock);
            }
            let splits = |held: Lock| held.first < lock.first && lock.last < held.last;
            if locks.table.count() >= MAX_LOCKS && (takes || locks.table.own(session, &lock).any(splits)) {
                return Err(Error::TooManyLocks);
            }
        }
        self.change_locks(fid, |table| {
            let frees = table.own(session, &lock).any(|held| held.mode != lock.mode);
            table.set(session, lock);
            frees
        });
        let serial = self.next_serial();
        if takes {
            // The last holder may have been evicted with writes on their way. A failed OST takes none.
            for ost in self.tables().inode(fid)?.file()?.layout.osts() {
                let _ = self.fenced(&[*ost]).await;
            }
        }
        Ok(serial)
    }

    /// `change` returns whether it has freed any bytes.
    fn change_locks(&self, fid: Fid, change: impl FnOnce(&mut Table<SessionId>) -> bool) {
        let mut all = self.locks.borrow_mut();
        let Some(locks) = all.get_mut(&fid) else { return };
        if change(&mut locks.table) {
            std::mem::take(&mut locks.refused)
                .into_iter()
                .for_each(|waiter| drop(self.notify(waiter, fid, Demand::Unlocked)));
        }
        if locks.table.count() == 0 {
            all.remove(&fid);
        }
    }

    pub(super) fn drop_locks(&self, session: SessionId, fid: Fid) {
        self.change_locks(fid, |table| {
            let before = table.count();
            table.drop_client(session);
            table.count() < before
        });
    }
}
