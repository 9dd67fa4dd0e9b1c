//! Advisory locks. They live in memory, and clients reclaim them after a restart.
//!
//! No request waits here for a lock. A session that was refused gets a notice when one goes, so any
//! number of waiters cost no credits, and giving up needs no answer.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use sheen_proto::lock::{Lock, LockMode, LockOwner, MAX_LOCKS, Table};
use sheen_proto::mds::{BATCH, Demand};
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
    /// The first lock in the way, after setting aside any holder whose lease has lapsed.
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
                Some((holder, _)) if self.has_lapsed(holder) => self.set_aside(holder).await?,
                _ => {
                    return Ok(found.map(|(holder, mut lock)| {
                        lock.pid = if holder == session { lock.pid } else { 0 };
                        lock
                    }));
                }
            }
        }
    }

    pub(super) async fn set_lock(
        self: &Rc<Self>,
        id: RequestId,
        fid: Fid,
        lock: Lock,
        waits: bool,
    ) -> Result<u64> {
        let session = id.session;
        let takes = lock.mode != LockMode::Unlocked;
        let conflict = self.conflict(session, fid, lock).await?;
        self.check_session(session)?;
        let opener = self.leases.borrow().opener(fid, session).ok_or(Error::BadHandle)?;
        if id.number < opener.latest {
            return Err(Error::invalid("a newer request about the file has been answered"));
        }
        self.leases.borrow_mut().set(fid, session, Some(Opener { latest: id.number, ..opener }));
        self.waits.borrow_mut().remove((session, lock.owner));
        if conflict.is_some() && waits && matches!(lock.owner, LockOwner::Record(_)) {
            self.begin_wait(session, fid, lock)?;
        }
        {
            let mut all = self.locks.borrow_mut();
            let locks = all.entry(fid).or_default();
            if conflict.is_some() {
                locks.refused.insert(session);
                return Err(Error::WouldBlock);
            }
            let splits = |held: Lock| held.first < lock.first && lock.last < held.last;
            let full = locks.table.count() >= MAX_LOCKS
                || self.with_session(session, |own| own.locks >= self.node.limits.locks)?;
            if full && (takes || locks.table.own(session, &lock).any(splits)) {
                all.extract_if(fid..=fid, |_, locks| locks.table.count() == 0).count();
                return Err(Error::TooManyLocks);
            }
        }
        self.change_locks(session, fid, |table| {
            let frees = table.own(session, &lock).any(|held| held.mode != lock.mode);
            table.set(session, lock);
            frees
        });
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

    fn begin_wait(&self, session: SessionId, fid: Fid, lock: Lock) -> Result<()> {
        let all = self.locks.borrow();
        let holders = |session, fid, lock| {
            let conflicts = all.get(&fid).into_iter().flat_map(|locks| locks.table.conflicts(session, lock));
            conflicts.map(|(holder, held)| (holder, held.owner)).collect()
        };
        let mut waits = self.waits.borrow_mut();
        waits.add(session, fid, lock, self.node.env.lease_clock());
        if waits.is_deadlocked((session, lock.owner), holders) {
            waits.remove((session, lock.owner));
            return Err(Error::Deadlock);
        }
        Ok(())
    }

    /// Gives a session that was suspended one of its locks back, unless another has it now.
    pub(super) fn restore_lock(&self, session: SessionId, fid: Fid, lock: Lock) -> Result<()> {
        self.check_session(session)?;
        let fits = self.with_session(session, |own| own.locks <= self.node.limits.locks)?;
        let is_free = |locks: &FileLocks| locks.table.conflicts(session, lock).next().is_none();
        if !fits || !lock.is_valid() || !self.locks.borrow().get(&fid).is_none_or(is_free) {
            return Err(Error::invalid("one of its locks is no longer to be had"));
        }
        self.locks.borrow_mut().entry(fid).or_default();
        self.change_locks(session, fid, |table| {
            table.set(session, lock);
            false
        });
        Ok(())
    }

    /// `change` touches only the locks of `session`, and returns whether it has freed any bytes.
    fn change_locks(&self, session: SessionId, fid: Fid, change: impl FnOnce(&mut Table<SessionId>) -> bool) {
        let mut all = self.locks.borrow_mut();
        let Some(locks) = all.get_mut(&fid) else { return };
        let before = locks.table.count();
        let frees = change(&mut locks.table);
        let _ = self.with_session(session, |own| {
            own.locks = (own.locks + locks.table.count()).saturating_sub(before)
        });
        if frees {
            std::mem::take(&mut locks.refused)
                .into_iter()
                .for_each(|waiter| drop(self.notify(waiter, fid, Demand::Unlocked)));
        }
        if locks.table.count() == 0 {
            all.remove(&fid);
        }
    }

    /// Gives `heir` the locks of `session`, with no moment at which they are free.
    pub(super) fn transfer_locks(&self, session: SessionId, heir: SessionId) {
        for (fid, FileLocks { table, .. }) in self.locks.borrow_mut().iter_mut() {
            let locks: Vec<_> = table.locks_of(session).collect();
            let mut leases = self.leases.borrow_mut();
            if !locks.is_empty() && leases.opener(*fid, heir).is_none() {
                leases.set(*fid, heir, Some(Opener::NEW));
            }
            table.drop_client(session);
            let _ = self.with_session(heir, |heir| heir.locks += locks.len());
            // A holder of orphaned locks has the file open only for its locks.
            if !self.sessions.borrow().contains_key(&session) {
                leases.set(*fid, session, None);
            }
            locks.into_iter().for_each(|lock| table.set(heir, lock));
        }
    }

    pub(super) fn held_locks(&self, session: SessionId, after: Option<(Fid, Lock)>) -> Vec<(Fid, Lock)> {
        let all = self.locks.borrow();
        let place = |(fid, lock): (Fid, Lock)| (fid, lock.owner, lock.last);
        let files = all.range(after.map_or(Fid::ROOT, |(fid, _)| fid)..);
        let locks = files.flat_map(|(fid, locks)| locks.table.locks_of(session).map(|lock| (*fid, lock)));
        locks.filter(|held| Some(place(*held)) > after.map(place)).take(BATCH).collect()
    }

    pub(super) fn drop_locks(&self, session: SessionId, fid: Fid) {
        self.change_locks(session, fid, |table| {
            let before = table.count();
            table.drop_client(session);
            table.count() < before
        });
    }
}
