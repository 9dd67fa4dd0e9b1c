//! Advisory locks, and the table of one file's. The MDS keeps everyone's, and a client its own.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::inode::MAX_FILE_SIZE;

/// The most locks on one file.
pub const MAX_LOCKS: usize = 1 << 18;

/// Who holds a lock, within one client. The two kinds never conflict, as on Linux.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum LockOwner {
    /// As for `flock(2)`.
    Flock(u64),
    /// As for `fcntl(2)`.
    Record(u64),
}

/// What is asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum LockMode {
    /// No lock.
    Unlocked,
    /// One that others may hold too.
    Shared,
    /// One that nobody else may.
    Exclusive,
}

/// A lock on some bytes of a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Lock {
    /// Whose it is.
    pub owner: LockOwner,
    /// Its kind.
    pub mode: LockMode,
    /// The first byte.
    pub first: u64,
    /// The last byte.
    pub last: u64,
    /// The holder's process, for reports. It is 0 in another client's lock.
    pub pid: u32,
}

impl Lock {
    /// A lock on the whole file, however it grows.
    pub fn new(owner: LockOwner, mode: LockMode) -> Self {
        Self { owner, mode, first: 0, last: MAX_FILE_SIZE, pid: 0 }
    }

    /// Whether the range is not empty, and lies within the largest file.
    pub fn is_valid(&self) -> bool {
        self.first <= self.last && self.last <= MAX_FILE_SIZE
    }
}

/// One file's locks. `C` tells clients apart.
pub struct Table<C> {
    /// Each holder's locks are disjoint, and kept by their last byte.
    holders: BTreeMap<(C, LockOwner), BTreeMap<u64, Lock>>,
    count: usize,
}

impl<C> Default for Table<C> {
    fn default() -> Self {
        Self { holders: BTreeMap::new(), count: 0 }
    }
}

fn overlapping(locks: &BTreeMap<u64, Lock>, first: u64, last: u64) -> impl Iterator<Item = Lock> {
    locks.range(first..).map(|(_, lock)| *lock).take_while(move |lock| lock.first <= last)
}

impl<C: Copy + Ord> Table<C> {
    /// How many locks there are.
    pub fn count(&self) -> usize {
        self.count
    }

    /// All of them.
    pub fn locks(&self) -> impl Iterator<Item = Lock> {
        self.holders.values().flat_map(BTreeMap::values).copied()
    }

    /// Those of `client`, in the order of their owners and bytes.
    pub fn locks_of(&self, client: C) -> impl Iterator<Item = Lock> {
        self.holders
            .iter()
            .filter(move |(holder, _)| holder.0 == client)
            .flat_map(|(_, locks)| locks.values())
            .copied()
    }

    /// Those of `lock`'s owner that overlap it.
    pub fn own(&self, client: C, lock: &Lock) -> impl Iterator<Item = Lock> {
        let first = lock.first;
        let last = lock.last;
        self.holders
            .get(&(client, lock.owner))
            .into_iter()
            .flat_map(move |locks| overlapping(locks, first, last))
    }

    /// The first lock of each other holder that stands in the way of `lock`.
    pub fn conflicts(&self, client: C, lock: Lock) -> impl Iterator<Item = (C, Lock)> {
        let rival = move |(other, owner): (C, LockOwner)| {
            (other, owner) != (client, lock.owner)
                && std::mem::discriminant(&owner) == std::mem::discriminant(&lock.owner)
                && lock.mode != LockMode::Unlocked
        };
        self.holders.iter().filter(move |(holder, _)| rival(**holder)).filter_map(
            move |((other, _), locks)| {
                let excludes =
                    |held: &Lock| held.mode == LockMode::Exclusive || lock.mode == LockMode::Exclusive;
                Some((*other, overlapping(locks, lock.first, lock.last).find(excludes)?))
            },
        )
    }

    /// Makes `lock`, which is valid, all that its owner holds of those bytes. It checks no conflict.
    pub fn set(&mut self, client: C, mut lock: Lock) {
        let locks = self.holders.entry((client, lock.owner)).or_default();
        self.count -= locks.len();
        let first = lock.first;
        let last = lock.last;
        for old in overlapping(locks, first.saturating_sub(1), last + 1).collect::<Vec<_>>() {
            locks.remove(&old.last);
            if old.mode == lock.mode {
                lock.first = lock.first.min(old.first);
                lock.last = lock.last.max(old.last);
                continue;
            }
            let before = (old.first < first).then(|| Lock { last: old.last.min(first - 1), ..old });
            let after = (old.last > last).then(|| Lock { first: old.first.max(last + 1), ..old });
            locks.extend(before.into_iter().chain(after).map(|part| (part.last, part)));
        }
        locks.extend((lock.mode != LockMode::Unlocked).then_some((lock.last, lock)));
        self.count += locks.len();
        if locks.is_empty() {
            self.holders.remove(&(client, lock.owner));
        }
    }

    /// As [`Table::set`], and takes those bytes from the same owner under any other client.
    pub fn pass_to(&mut self, client: C, lock: Lock) {
        for other in self.clients_of(lock.owner).collect::<Vec<_>>() {
            self.set(other, Lock { mode: LockMode::Unlocked, ..lock });
        }
        self.set(client, lock);
    }

    fn clients_of(&self, owner: LockOwner) -> impl Iterator<Item = C> {
        self.holders.keys().filter(move |holder| holder.1 == owner).map(|holder| holder.0)
    }

    /// Few unlocks that free all of `client`'s locks, and none that their owners hold under another.
    pub fn unlocks(&self, client: C) -> Vec<Lock> {
        let unlocks = |(&(_, owner), locks): (&(C, LockOwner), &BTreeMap<u64, Lock>)| match self
            .clients_of(owner)
            .count()
        {
            1 => vec![Lock::new(owner, LockMode::Unlocked)],
            _ => locks.values().map(|lock| Lock { mode: LockMode::Unlocked, ..*lock }).collect(),
        };
        self.holders.iter().filter(|(holder, _)| holder.0 == client).flat_map(unlocks).collect()
    }

    /// Drops every lock of `client`.
    pub fn drop_client(&mut self, client: C) {
        let all = (client, LockOwner::Flock(0))..=(client, LockOwner::Record(u64::MAX));
        self.count -= self.holders.extract_if(all, |_, _| true).map(|(_, locks)| locks.len()).sum::<usize>();
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const MODES: [LockMode; 3] = [LockMode::Unlocked, LockMode::Shared, LockMode::Exclusive];

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        /// The model is each client's mode for each byte.
        #[test]
        fn locks_split_merge_and_conflict_byte_by_byte(steps in prop::collection::vec((0..3usize, 0..3usize, 0..12usize, 0..12usize), 1..40)) {
            let mut table = Table::default();
            let mut model = [[0; 12]; 3];
            for (client, mode, a, b) in steps {
                let bytes = a.min(b)..=a.max(b);
                let lock = Lock { first: a.min(b) as u64, last: a.max(b) as u64, ..Lock::new(LockOwner::Record(1), MODES[mode]) };
                let clashes = |other: &usize| *other != client && model[*other][bytes.clone()].iter().any(|held| held * mode >= 2);
                let expected: Vec<_> = (0..3).filter(clashes).collect();
                prop_assert_eq!(table.conflicts(client, lock).map(|(other, _)| other).collect::<Vec<_>>(), &expected[..]);
                prop_assert_eq!(table.conflicts(client, Lock { owner: LockOwner::Flock(1), ..lock }).count(), 0);
                if expected.is_empty() {
                    table.set(client, lock);
                    model[client][bytes].fill(mode);
                }
                let runs = model.iter().flat_map(|modes| modes.chunk_by(PartialEq::eq)).filter(|run| run[0] > 0);
                let runs: Vec<_> = runs.map(|run| (MODES[run[0]], run.len() as u64)).collect();
                prop_assert_eq!(table.count(), runs.len());
                prop_assert_eq!(table.locks().map(|lock| (lock.mode, lock.last + 1 - lock.first)).collect::<Vec<_>>(), runs);
            }
        }
    }
}
