//! This client's copy of the advisory locks that the MDS has granted it on a file, to reclaim them from.

use std::sync::Arc;

use sheen_proto::lock::{Lock, LockMode, LockOwner, Table};

#[derive(Default)]
pub(crate) struct HeldLocks {
    table: Table<()>,
    /// Each attempt to lock holds a clone.
    attempts: Arc<()>,
}

impl HeldLocks {
    pub(crate) fn all(&self) -> impl Iterator<Item = Lock> {
        self.table.locks()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.table.count() == 0
    }

    pub(crate) fn granted(&mut self, lock: Lock) {
        self.table.set((), lock);
    }

    pub(crate) fn clear(&mut self) {
        self.table = Table::default();
    }

    /// Whether the owner of `lock` holds any of its bytes.
    pub(crate) fn holds_any_of(&self, lock: &Lock) -> bool {
        self.table.own((), lock).next().is_some()
    }

    /// Whether asking for `lock` may let another owner in. A conversion of an `flock` lets go if it has to wait.
    pub(crate) fn may_release(&self, lock: &Lock) -> bool {
        let weakens = lock.mode != LockMode::Exclusive || matches!(lock.owner, LockOwner::Flock(_));
        weakens && self.table.own((), lock).any(|held| held.mode != lock.mode)
    }

    /// The attempt counts for as long as the result lives.
    pub(crate) fn begin_attempt(&self) -> Arc<()> {
        self.attempts.clone()
    }

    pub(crate) fn has_attempts(&self) -> bool {
        Arc::strong_count(&self.attempts) > 1
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_upgrade_may_release_an_flock_but_not_a_record_lock() {
        for (owner, releases) in [(LockOwner::Flock(1), true), (LockOwner::Record(1), false)] {
            let mut locks = HeldLocks::default();
            let unlock = Lock::new(owner, LockMode::Unlocked);
            assert!(!locks.holds_any_of(&unlock) && !locks.may_release(&unlock));
            locks.granted(Lock::new(owner, LockMode::Shared));
            assert!(locks.holds_any_of(&unlock) && locks.may_release(&unlock));
            assert_eq!(locks.may_release(&Lock::new(owner, LockMode::Exclusive)), releases);
        }
    }

    #[test]
    fn an_attempt_outlasts_the_locks() {
        let mut locks = HeldLocks::default();
        let attempt = locks.begin_attempt();
        locks.clear();
        assert!(locks.has_attempts());
        drop(attempt);
        assert!(!locks.has_attempts());
    }
}
