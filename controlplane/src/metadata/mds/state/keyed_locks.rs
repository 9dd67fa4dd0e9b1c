//! A lock for each file, name or request that is being worked on. Waiters are served in order.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use sheen_proto::Fid;
use tokio::sync::Semaphore;

use crate::metadata::plan::Mode;

/// How many may share a lock. Its sole holder takes the place of them all.
const PLACES: u32 = 1 << 24;

pub(crate) struct KeyedLocks<K>(RefCell<BTreeMap<K, Lock>>);

#[derive(Default)]
struct Lock {
    /// How many hold it or wait for it.
    users: usize,
    /// The places that are taken, until somebody has to wait. From then on `queue` has those that are free.
    taken: u32,
    queue: Option<Rc<Semaphore>>,
}

pub(crate) struct KeyGuard<'a, K: Ord> {
    pub(crate) key: K,
    guards: &'a KeyedLocks<K>,
    /// None while it waits.
    places: u32,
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
        let places = if mode == Mode::Sole { PLACES } else { 1 };
        let queue = self.0.borrow_mut().entry(key.clone()).or_default().enter(places);
        let mut guard = KeyGuard { key, guards: self, places: 0 };
        if let Some(queue) = queue {
            queue.acquire_many(places).await.expect("it is never closed").forget();
        }
        guard.places = places;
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

impl Lock {
    /// Takes `places`, or returns where to wait for them.
    fn enter(&mut self, places: u32) -> Option<Rc<Semaphore>> {
        self.users += 1;
        if self.queue.is_none() && self.taken + places <= PLACES {
            self.taken += places;
            return None;
        }
        let free = (PLACES - self.taken) as usize;
        Some(self.queue.get_or_insert_with(|| Rc::new(Semaphore::new(free))).clone())
    }

    /// Returns whether nobody is left.
    fn leave(&mut self, places: u32) -> bool {
        match &self.queue {
            Some(queue) => queue.add_permits(places as usize),
            None => self.taken -= places,
        }
        self.users -= 1;
        self.users == 0
    }
}

impl<K: Ord> Drop for KeyGuard<'_, K> {
    fn drop(&mut self) {
        let mut locks = self.guards.0.borrow_mut();
        if locks.get_mut(&self.key).is_some_and(|lock| lock.leave(self.places)) {
            locks.remove(&self.key);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;

    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn waiters_are_served_in_order_and_one_that_gives_up_takes_nothing() {
        let locks = KeyedLocks::default();
        let shared = [(); 2].map(|()| locks.take_as(1, Mode::Shared).now_or_never().unwrap());
        assert!(locks.take(1).now_or_never().is_none());
        let mut sole = pin!(locks.take(1));
        let mut later = pin!(locks.take_as(1, Mode::Shared));
        assert!(sole.as_mut().now_or_never().is_none() && later.as_mut().now_or_never().is_none());
        drop(shared);
        let sole = sole.now_or_never().unwrap();
        assert!(later.as_mut().now_or_never().is_none());
        drop(sole);
        drop(later.now_or_never().unwrap());
        assert!(!locks.is_taken(&1));
    }
}
