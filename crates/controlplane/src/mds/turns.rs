//! A mutex for each file, or each name, that a request is working on.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::Arc;

use sheen_proto::Fid;
use tokio::sync::{Mutex, OwnedMutexGuard};

pub(super) struct Turns<K>(RefCell<BTreeMap<K, Arc<Mutex<()>>>>);

pub(super) struct Turn<'a, K: Ord> {
    pub(super) key: K,
    turns: &'a Turns<K>,
    guard: OwnedMutexGuard<()>,
}

/// While it lives, nobody else grants a lease on the file, or changes its mark.
pub(super) type Locked<'a> = Turn<'a, Fid>;

impl<K> Default for Turns<K> {
    fn default() -> Self {
        Self(RefCell::default())
    }
}

impl<K: Ord + Clone> Turns<K> {
    pub(super) fn is_taken(&self, key: &K) -> bool {
        self.0.borrow().contains_key(key)
    }

    pub(super) async fn take(&self, key: K) -> Turn<'_, K> {
        let mutex = self.0.borrow_mut().entry(key.clone()).or_default().clone();
        Turn { key, turns: self, guard: mutex.lock_owned().await }
    }
}

impl<K: Ord> Drop for Turn<'_, K> {
    fn drop(&mut self) {
        // The table and this guard are the only two references unless someone waits.
        if Arc::strong_count(OwnedMutexGuard::mutex(&self.guard)) == 2 {
            self.turns.0.borrow_mut().remove(&self.key);
        }
    }
}
