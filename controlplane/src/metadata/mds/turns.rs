//! A lock for each file, name or request that is being worked on. Waiters are served in order.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::Arc;

use sheen_proto::Fid;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::metadata::plan::Mode;

/// How many may share a lock. Its sole holder takes the place of them all.
const PLACES: u32 = 1 << 24;

pub(super) struct Turns<K>(RefCell<BTreeMap<K, Arc<Semaphore>>>);

pub(super) struct Turn<'a, K: Ord> {
    pub(super) key: K,
    turns: &'a Turns<K>,
    places: Arc<Semaphore>,
    permit: Option<OwnedSemaphorePermit>,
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
        self.take_as(key, Mode::Sole).await
    }

    async fn take_as(&self, key: K, mode: Mode) -> Turn<'_, K> {
        let new = || Arc::new(Semaphore::new(PLACES as usize));
        let places = self.0.borrow_mut().entry(key.clone()).or_insert_with(new).clone();
        let mut turn = Turn { key, turns: self, places, permit: None };
        turn.permit =
            turn.places.clone().acquire_many_owned(if mode == Mode::Sole { PLACES } else { 1 }).await.ok();
        turn
    }

    /// Takes them in the order of their keys, as everyone does.
    pub(super) async fn take_all(&self, locks: &BTreeMap<K, Mode>) -> Vec<Turn<'_, K>> {
        let mut turns = Vec::with_capacity(locks.len());
        for (key, mode) in locks {
            turns.push(self.take_as(key.clone(), *mode).await);
        }
        turns
    }
}

impl<K: Ord> Drop for Turn<'_, K> {
    fn drop(&mut self) {
        self.permit.take();
        // The table and this turn have the only two references unless someone else holds or waits.
        if Arc::strong_count(&self.places) == 2 {
            self.turns.0.borrow_mut().remove(&self.key);
        }
    }
}
