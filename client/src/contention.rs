//! The directories of which no names are lent, since two kernels that change the same name wait out each other's loans. No I/O.
//!
//! A rename carries a loan to the new name. So this covers all of a directory's shards, and the directories that feed it.

use std::collections::BTreeMap;
use std::time::Duration;

use sheen_proto::Fid;
use tokio::time::Instant;

const CONTENTION_TIME: Duration = Duration::from_secs(30);

/// Until when each directory counts as contended.
#[derive(Default)]
pub(crate) struct Contention(BTreeMap<Fid, Instant>);

impl Contention {
    /// Another client has changed a name that was lent.
    pub(crate) fn note(&mut self, directory: Fid, now: Instant) {
        self.0.insert(directory, now + CONTENTION_TIME);
        // This is often enough to bound it, and seldom enough to cost little.
        if self.0.len().is_power_of_two() {
            self.0.retain(|_, end| *end > now);
        }
    }

    /// A name that was lent moves between two directories.
    pub(crate) fn note_move(&mut self, from: Fid, to: Fid, now: Instant) {
        if self.has(to, now) {
            self.note(from, now);
        }
    }

    pub(crate) fn has(&self, directory: Fid, now: Instant) -> bool {
        self.0.get(&directory).is_some_and(|end| *end > now)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn contention_spreads_to_where_names_come_from_and_ends() {
        let mut contention = Contention::default();
        let now = Instant::now();
        let [source, target, other] = [10, 11, 12].map(|oid| Fid { oid, ..Fid::ROOT });
        contention.note(target, now);
        contention.note_move(other, source, now);
        contention.note_move(source, target, now);
        assert_eq!([source, target, other].map(|fid| contention.has(fid, now)), [true, true, false]);
        assert!(!contention.has(target, now + CONTENTION_TIME));
    }
}
