//! This client's handles to a file, and the locks that go with each. No id is given out twice.
//!
//! It is not part of `State`: its lock is held across requests.

use sheen_proto::capability::Access;
use sheen_proto::lock::{Lock, Table};

#[derive(Default)]
pub(crate) struct Handles {
    readers: usize,
    writers: usize,
    last_id: HandleId,
    /// The handle that each byte was last locked through, and with which its lock goes. A kernel gives a
    /// closed file's owner id to a new one before the close gets here.
    locks: Table<HandleId>,
}

pub(crate) type HandleId = u64;

impl Handles {
    pub(crate) fn add(&mut self, access: Access) -> HandleId {
        *self.count(access) += 1;
        self.last_id += 1;
        self.last_id
    }

    pub(crate) fn remove(&mut self, access: Access) {
        *self.count(access) -= 1;
    }

    fn count(&mut self, access: Access) -> &mut usize {
        if access == Access::Write { &mut self.writers } else { &mut self.readers }
    }

    /// The most that any of them needs.
    pub(crate) fn access(&self) -> Option<Access> {
        [(self.writers, Access::Write), (self.readers, Access::Read)]
            .into_iter()
            .find(|(count, _)| *count > 0)
            .map(|(_, access)| access)
    }

    pub(crate) fn note_lock(&mut self, handle: HandleId, lock: Lock) {
        self.locks.pass_to(handle, lock);
    }

    /// What closing `handle` has to unlock.
    pub(crate) fn unlocks(&self, handle: HandleId) -> Vec<Lock> {
        self.locks.unlocks(handle)
    }

    pub(crate) fn forget_locks(&mut self, handle: HandleId) {
        self.locks.drop_client(handle);
    }
}

#[cfg(test)]
mod tests {
    use sheen_proto::lock::{LockMode, LockOwner};

    use super::*;

    #[test]
    fn a_lock_goes_with_the_handle_that_took_it_last() {
        let mut handles = Handles::default();
        let [reader, writer] = [Access::Read, Access::Write].map(|access| handles.add(access));
        let lock = Lock::new(LockOwner::Flock(1), LockMode::Shared);
        handles.note_lock(writer, lock);
        handles.note_lock(reader, lock);
        assert_eq!([reader, writer].map(|handle| handles.unlocks(handle).len()), [1, 0]);
        assert_eq!(handles.access(), Some(Access::Write));
        handles.remove(Access::Write);
        assert_eq!(handles.access(), Some(Access::Read));
    }
}
