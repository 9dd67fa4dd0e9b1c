//! Who waits for which record lock, so that a deadlock is reported as Linux reports it. No I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use sheen_proto::lock::{Lock, LockOwner};
use sheen_proto::{Fid, SessionId};
use tokio::time::Instant;

/// A waiter asks again twice a second, so one that has been silent for this long is gone.
const LIFETIME: Duration = Duration::from_secs(2);
/// The search gives up after this many owners.
const MAX_VISITS: usize = 64;

pub(crate) type Waiter = (SessionId, LockOwner);

#[derive(Default)]
pub(crate) struct Waits(BTreeMap<Waiter, (Fid, Lock, Instant)>);

impl Waits {
    pub(crate) fn add(&mut self, session: SessionId, fid: Fid, lock: Lock, now: Instant) {
        self.0.insert((session, lock.owner), (fid, lock, now + LIFETIME));
    }

    pub(crate) fn remove(&mut self, waiter: Waiter) {
        self.0.remove(&waiter);
    }

    pub(crate) fn expire(&mut self, now: Instant) {
        self.0.retain(|_, (.., ends)| now < *ends);
    }

    /// Whether `waiter` waits for itself. `holders` names those in the way of a session's lock.
    pub(crate) fn is_deadlocked(
        &self,
        waiter: Waiter,
        holders: impl Fn(SessionId, Fid, Lock) -> Vec<Waiter>,
    ) -> bool {
        let mut open = vec![waiter];
        let mut seen = BTreeSet::new();
        while let Some(next) = open.pop().filter(|_| seen.len() < MAX_VISITS) {
            if let Some(&(fid, lock, _)) = self.0.get(&next).filter(|_| seen.insert(next)) {
                let holders = holders(next.0, fid, lock);
                if holders.contains(&waiter) {
                    return true;
                }
                open.extend(holders);
            }
        }
        false
    }
}
