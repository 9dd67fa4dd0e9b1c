//! A lock for each file, name or request that is being worked on. Waiters are served in order.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::Arc;

use sheen_proto::Fid;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::metadata::plan::Mode;

/// How many may share a lock. Its sole holder takes the place of them all.
const PLACES: u32 = 1 << 24;

pub(crate) struct KeyedLocks<K>(RefCell<BTreeMap<K, Arc<Semaphore>>>);

pub(crate) struct KeyGuard<'a, K: Ord> {
    pub(crate) key: K,
    guards: &'a KeyedLocks<K>,
    places: Arc<Semaphore>,
    permit: Option<OwnedSemaphorePermit>,
}

/// While it lives, nobody else grants a lease on the file, or changes its write state.
pub(crate) type Locked<'a> = KeyGuard<'a, Fid>;

impl<K> Default for KeyedLocks<K> {
    fn default() -> Self {
        Self(RefCell::default())
    }
}

impl<K: Ord + Clone> KeyedLocks<K> {
    pub(crate) fn is_taken(&self, key: &K) -> bool {
        self.0.borrow().contains_key(key)
    }

    pub(crate) async fn take(&self, key: K) -> KeyGuard<'_, K> {
        self.take_as(key, Mode::Sole).await
    }

    async fn take_as(&self, key: K, mode: Mode) -> KeyGuard<'_, K> {
        let new = || Arc::new(Semaphore::new(PLACES as usize));
        let places = self.0.borrow_mut().entry(key.clone()).or_insert_with(new).clone();
        let mut guard = KeyGuard { key, guards: self, places, permit: None };
        guard.permit =
            guard.places.clone().acquire_many_owned(if mode == Mode::Sole { PLACES } else { 1 }).await.ok();
        guard
    }

    /// Takes them in the order of their keys, as everyone does.
    pub(crate) async fn take_all(&self, locks: &BTreeMap<K, Mode>) -> Vec<KeyGuard<'_, K>> {
        let mut guards = Vec::with_capacity(locks.len());
        for (key, mode) in locks {
            guards.push(self.take_as(key.clone(), *mode).await);
        }
        guards
    }
}

impl<K: Ord> Drop for KeyGuard<'_, K> {
    fn drop(&mut self) {
        self.permit.take();
        // The table and this guard have the only two references unless someone else holds or waits.
        if Arc::strong_count(&self.places) == 2 {
            self.guards.0.borrow_mut().remove(&self.key);
        }
    }
}
