//! Advisory locks: who holds which, who waits or was refused, and how long evicted sessions' locks are kept.
//!
//! A session that was refused a lock is named once, by the next change that frees any bytes of that file.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};

use sheen_proto::lock::{Lock, LockMode, LockOwner, MAX_LOCKS, Table};
use sheen_proto::mds::{BATCH, ORPHANED_LOCK_TIME};
use sheen_proto::{Error, Fid, Result, SessionId};
use tokio::time::Instant;

use super::waits::Waits;

#[derive(Default)]
struct FileLocks {
    table: Table<SessionId>,
    refused: BTreeSet<SessionId>,
}

#[derive(Default)]
pub(crate) struct AdvisoryLocks {
    files: RefCell<BTreeMap<Fid, FileLocks>>,
    waits: RefCell<Waits>,
    /// What stands in for an owner's evicted sessions as the holder of their locks, and until when.
    orphaned: RefCell<BTreeMap<SessionId, Instant>>,
}

/// What a change of one session's locks on one file has done.
#[derive(Default)]
#[must_use]
pub(crate) struct Changed {
    /// How many locks the file had, and has.
    pub(crate) before: usize,
    pub(crate) after: usize,
    /// The sessions to tell that they may ask again.
    pub(crate) retry: BTreeSet<SessionId>,
}

impl AdvisoryLocks {
    pub(crate) fn count(&self) -> usize {
        self.files.borrow().values().map(|locks| locks.table.count()).sum()
    }

    /// The first lock in the way, and its holder.
    pub(crate) fn conflict(&self, session: SessionId, fid: Fid, lock: Lock) -> Option<(SessionId, Lock)> {
        self.files.borrow().get(&fid).and_then(|locks| locks.table.conflicts(session, lock).next())
    }

    pub(crate) fn of(&self, session: SessionId, fid: Fid) -> Vec<Lock> {
        self.files.borrow().get(&fid).map(|locks| locks.table.locks_of(session).collect()).unwrap_or_default()
    }

    /// A page of the session's locks on all files.
    pub(crate) fn held(&self, session: SessionId, after: Option<(Fid, Lock)>) -> Vec<(Fid, Lock)> {
        let all = self.files.borrow();
        let place = |(fid, lock): (Fid, Lock)| (fid, lock.owner, lock.last);
        let files = all.range(after.map_or(Fid::ROOT, |(fid, _)| fid)..);
        let locks = files.flat_map(|(fid, locks)| locks.table.locks_of(session).map(|lock| (*fid, lock)));
        locks.filter(|held| Some(place(*held)) > after.map(place)).take(BATCH).collect()
    }

    pub(crate) fn refuse(&self, session: SessionId, fid: Fid) {
        self.files.borrow_mut().entry(fid).or_default().refused.insert(session);
    }

    /// Notes that the lock's owner waits for it, unless it would then wait for itself.
    pub(crate) fn begin_wait(&self, session: SessionId, fid: Fid, lock: Lock, now: Instant) -> Result<()> {
        let all = self.files.borrow();
        let holders = |session, fid, lock| {
            let conflicts = all.get(&fid).into_iter().flat_map(|locks| locks.table.conflicts(session, lock));
            conflicts.map(|(holder, held)| (holder, held.owner)).collect()
        };
        let mut waits = self.waits.borrow_mut();
        waits.add(session, fid, lock, now);
        if waits.is_deadlocked((session, lock.owner), holders) {
            waits.remove((session, lock.owner));
            return Err(Error::Deadlock);
        }
        Ok(())
    }

    pub(crate) fn end_wait(&self, session: SessionId, owner: LockOwner) {
        self.waits.borrow_mut().remove((session, owner));
    }

    /// Sets or clears a lock that has no conflict. The session may take `more`, and with 0 can only give some up.
    pub(crate) fn set(&self, session: SessionId, fid: Fid, lock: Lock, more: usize) -> Result<Changed> {
        {
            let mut all = self.files.borrow_mut();
            let locks = all.entry(fid).or_default();
            let takes = lock.mode != LockMode::Unlocked;
            let splits = |held: Lock| held.first < lock.first && lock.last < held.last;
            let full = locks.table.count() >= MAX_LOCKS || more == 0;
            if full && (takes || locks.table.own(session, &lock).any(splits)) {
                all.extract_if(fid..=fid, |_, locks| locks.table.count() == 0).count();
                return Err(Error::TooManyLocks);
            }
        }
        Ok(self.change(fid, |table| {
            let frees = table.own(session, &lock).any(|held| held.mode != lock.mode);
            table.set(session, lock);
            frees
        }))
    }

    /// Takes a session's word, after a restart, that it has the lock.
    pub(crate) fn reclaim(&self, session: SessionId, fid: Fid, lock: Lock) -> Changed {
        let mut all = self.files.borrow_mut();
        let table = &mut all.entry(fid).or_default().table;
        let before = table.count();
        table.set(session, lock);
        Changed { before, after: table.count(), retry: BTreeSet::new() }
    }

    /// Gives a session that was suspended one of its locks back, unless another has it now.
    pub(crate) fn restore(&self, session: SessionId, fid: Fid, lock: Lock) -> Option<Changed> {
        if !lock.is_valid() || self.conflict(session, fid, lock).is_some() {
            return None;
        }
        self.files.borrow_mut().entry(fid).or_default();
        Some(self.change(fid, |table| {
            table.set(session, lock);
            false
        }))
    }

    pub(crate) fn release(&self, session: SessionId, fid: Fid) -> Changed {
        self.change(fid, |table| {
            let before = table.count();
            table.drop_client(session);
            table.count() < before
        })
    }

    /// `change` touches only the locks of one session, and returns whether it has freed any bytes.
    fn change(&self, fid: Fid, change: impl FnOnce(&mut Table<SessionId>) -> bool) -> Changed {
        let mut all = self.files.borrow_mut();
        let Some(locks) = all.get_mut(&fid) else { return Changed::default() };
        let before = locks.table.count();
        let frees = change(&mut locks.table);
        let after = locks.table.count();
        let retry = if frees { std::mem::take(&mut locks.refused) } else { BTreeSet::new() };
        if after == 0 {
            all.remove(&fid);
        }
        Changed { before, after, retry }
    }

    /// Gives `heir` the locks of `session`. Returns each file that anyone has locked, with how many have moved.
    pub(crate) fn transfer(&self, session: SessionId, heir: SessionId) -> Vec<(Fid, usize)> {
        let mut moved = Vec::new();
        for (fid, FileLocks { table, .. }) in self.files.borrow_mut().iter_mut() {
            let locks: Vec<_> = table.locks_of(session).collect();
            moved.push((*fid, locks.len()));
            table.drop_client(session);
            locks.into_iter().for_each(|lock| table.set(heir, lock));
        }
        moved
    }

    /// `holder` has just been given an evicted session's locks.
    pub(crate) fn keep_orphaned(&self, holder: SessionId, now: Instant) {
        self.orphaned.borrow_mut().insert(holder, now + ORPHANED_LOCK_TIME);
    }

    /// Forgets silent waiters, and returns the holders of orphaned locks whose time is up.
    pub(crate) fn expire(&self, now: Instant) -> Vec<SessionId> {
        self.waits.borrow_mut().expire(now);
        self.orphaned.borrow_mut().extract_if(.., |_, ends| now > *ends).map(|(holder, _)| holder).collect()
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    const ONE: SessionId = SessionId(1);
    const OTHER: SessionId = SessionId(2);
    const FILE: Fid = Fid::ROOT;

    fn lock(mode: LockMode) -> Lock {
        Lock::new(LockOwner::Record(7), mode)
    }

    #[test]
    fn an_unlock_names_who_was_refused_and_needs_no_room() {
        let locks = AdvisoryLocks::default();
        let exclusive = lock(LockMode::Exclusive);
        assert_eq!(locks.set(ONE, FILE, exclusive, 0).err(), Some(Error::TooManyLocks));
        assert_eq!(locks.set(ONE, FILE, exclusive, 1).unwrap().after, 1);
        assert!(locks.restore(OTHER, FILE, exclusive).is_none());
        locks.refuse(OTHER, FILE);
        assert_eq!(locks.set(ONE, FILE, lock(LockMode::Unlocked), 0).unwrap().retry, [OTHER].into());
        assert_eq!(locks.count(), 0);
    }

    #[test]
    fn the_wait_that_closes_a_circle_is_refused() {
        let locks = AdvisoryLocks::default();
        let now = Instant::now();
        let exclusive = lock(LockMode::Exclusive);
        let second = Fid { oid: FILE.oid + 1, ..FILE };
        assert!(locks.set(ONE, FILE, exclusive, 1).is_ok() && locks.set(OTHER, second, exclusive, 1).is_ok());
        assert_eq!(locks.begin_wait(ONE, second, exclusive, now), Ok(()));
        assert_eq!(locks.begin_wait(OTHER, FILE, exclusive, now), Err(Error::Deadlock));
        locks.end_wait(ONE, exclusive.owner);
        assert_eq!(locks.begin_wait(OTHER, FILE, exclusive, now), Ok(()));
    }

    #[test]
    fn orphaned_locks_stay_in_the_way_until_their_time_is_up() {
        let locks = AdvisoryLocks::default();
        let now = Instant::now();
        let exclusive = lock(LockMode::Exclusive);
        assert!(locks.set(ONE, FILE, exclusive, 1).is_ok());
        assert_eq!(locks.transfer(ONE, OTHER), [(FILE, 1)]);
        locks.keep_orphaned(OTHER, now);
        assert_eq!(locks.conflict(ONE, FILE, exclusive).map(|(holder, _)| holder), Some(OTHER));
        assert!(locks.expire(now + ORPHANED_LOCK_TIME).is_empty());
        assert_eq!(locks.expire(now + ORPHANED_LOCK_TIME + Duration::from_secs(1)), [OTHER]);
    }
}
