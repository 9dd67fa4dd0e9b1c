//! The directories of which no names are lent, since two kernels that change names there wait out each other's loans. No I/O.
//!
//! A rename carries a loan to the new name. So this covers all of a directory's shards, and the directories that feed it.

use std::collections::BTreeMap;
use std::time::Duration;

use sheen_proto::Fid;
use tokio::time::Instant;

const CONTENTION_TIME: Duration = Duration::from_secs(30);
const STALL_TIME: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(crate) struct Contention {
    /// The directories in which another client has changed a name that was lent.
    recalled: Recent,
    /// The shards in which this client has asked the MDS for a change. Its kernel holds the directory's lock meanwhile.
    changed: Recent,
    /// Until when every directory counts. Two programs that walk one tree in step would meet in each anew.
    stalled: Option<Instant>,
}

/// Until when each counts.
#[derive(Default)]
struct Recent(BTreeMap<Fid, Instant>);

impl Recent {
    fn note(&mut self, fid: Fid, now: Instant) {
        let is_new = self.0.insert(fid, now + CONTENTION_TIME).is_none();
        // This is often enough to bound it, and seldom enough to cost little.
        if is_new && self.0.len().is_power_of_two() {
            self.0.retain(|_, end| *end > now);
        }
    }

    fn has(&self, fid: Fid, now: Instant) -> bool {
        self.0.get(&fid).is_some_and(|end| *end > now)
    }
}

impl Contention {
    pub(crate) fn note_recall(&mut self, directory: Fid, now: Instant) {
        self.recalled.note(directory, now);
    }

    /// A recall has not got the directory's lock.
    pub(crate) fn note_stall(&mut self, now: Instant) {
        self.stalled = Some(now + STALL_TIME);
    }

    pub(crate) fn note_change(&mut self, shard: Fid, now: Instant) {
        self.changed.note(shard, now);
    }

    /// A name that was lent moves between two directories.
    pub(crate) fn note_move(&mut self, from: Fid, to: Fid, now: Instant) {
        if self.recalled.has(to, now) {
            self.recalled.note(from, now);
        }
    }

    pub(crate) fn has(&self, directory: Fid, shard: Fid, now: Instant) -> bool {
        self.stalled.is_some_and(|end| end > now)
            || (self.recalled.has(directory, now) && self.changed.has(shard, now))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn contention_takes_changes_on_both_sides_spreads_to_where_names_come_from_and_ends() {
        let mut contention = Contention::default();
        let now = Instant::now();
        let all @ [source, target, other] = [10, 11, 12].map(|oid| Fid { oid, ..Fid::ROOT });
        contention.note_recall(target, now);
        contention.note_move(other, source, now);
        contention.note_move(source, target, now);
        assert!(!contention.has(target, target, now));
        all.into_iter().for_each(|shard| contention.note_change(shard, now));
        assert_eq!(all.map(|fid| contention.has(fid, fid, now)), [true, true, false]);
        assert!(!contention.has(target, target, now + CONTENTION_TIME));
        contention.note_stall(now);
        assert!(contention.has(other, other, now) && !contention.has(other, other, now + STALL_TIME));
    }
}
