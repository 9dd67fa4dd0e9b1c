//! A lock for each inode that someone is working on.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::Arc;

use sheen_proto::Fid;
use tokio::sync::{Mutex, OwnedMutexGuard};

#[derive(Default)]
pub(super) struct Locks(RefCell<BTreeMap<Fid, Arc<Mutex<()>>>>);

/// While it lives, nobody else grants a lease on the file, or changes its mark.
pub(super) struct Locked<'a> {
    pub(super) fid: Fid,
    locks: &'a Locks,
    guard: OwnedMutexGuard<()>,
}

impl Locks {
    pub(super) fn is_locked(&self, fid: Fid) -> bool {
        self.0.borrow().contains_key(&fid)
    }

    pub(super) async fn lock(&self, fid: Fid) -> Locked<'_> {
        let lock = self.0.borrow_mut().entry(fid).or_default().clone();
        Locked { fid, locks: self, guard: lock.lock_owned().await }
    }
}

impl Drop for Locked<'_> {
    fn drop(&mut self) {
        // The table and this guard are the only two references unless someone waits.
        if Arc::strong_count(OwnedMutexGuard::mutex(&self.guard)) == 2 {
            self.locks.0.borrow_mut().remove(&self.fid);
        }
    }
}
