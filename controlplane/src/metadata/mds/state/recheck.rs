//! Which files are in doubt after a recovery, and what a file's objects say of it.
//!
//! A snapshot that was taken without this member stays in doubt for good.

use std::cell::RefCell;

use sheen_proto::Fid;
use sheen_proto::layout::Layout;
use sheen_proto::oss::{Object, ObjectStat};

use crate::metadata::mdt::inode::{File, WriteState};
use crate::metadata::mdt::survivor::Doubts;

/// A copy of the stored doubts.
pub(crate) struct Recheck(RefCell<Doubts>);

impl Recheck {
    pub(crate) fn new(doubts: Doubts) -> Self {
        Self(RefCell::new(doubts))
    }

    pub(crate) fn reload(&self, doubts: Doubts) {
        self.0.replace(doubts);
    }

    /// Whether some live files have yet to be compared with their objects.
    pub(crate) fn is_under_way(&self) -> bool {
        self.0.borrow().files_below.is_some()
    }

    /// Whether the inode of `fid` may not describe its objects.
    pub(crate) fn doubts(&self, fid: Fid) -> bool {
        let doubts = self.0.borrow();
        match fid.snapshot() {
            Some(snapshot) => doubts.snapshots.iter().any(|missed| missed.contains(&snapshot)),
            None => doubts.files_below.is_some_and(|end| fid < end),
        }
    }
}

/// What comparing a file with its objects shows.
pub(crate) enum Comparison {
    /// There is nothing to store.
    Agrees,
    /// An object that must exist has gone, and the inode does not say that all were made.
    Deleted,
    /// The truncate must be finished before the sizes mean anything.
    Truncating,
    Differs {
        found: ObjectStat,
        generation: u32,
    },
}

/// `objects` were listed by `layout`, and `size` is the inode's.
pub(crate) fn compare(layout: &Layout, file: &File, size: u64, objects: &[Option<&Object>]) -> Comparison {
    let write_state = file.write_state;
    let has_last_byte = |stripe| layout.file_size(stripe, layout.object_size(stripe, size)) == size;
    let must_exist = |stripe| {
        stripe < file.made || (write_state != WriteState::Truncating && size > 0 && has_last_byte(stripe))
    };
    let is_emptied = write_state == WriteState::Truncating && size == 0;
    if !is_emptied && (0..).zip(objects).any(|(stripe, object)| object.is_none() && must_exist(stripe)) {
        let is_known = file.made == layout.stripe_count() && write_state == WriteState::Clear;
        return if is_known { Comparison::Agrees } else { Comparison::Deleted };
    }
    if write_state == WriteState::Truncating {
        return Comparison::Truncating;
    }
    let (found, generation) = according_to(layout, objects);
    let was_truncated = generation > layout.generation();
    if !was_truncated && (write_state != WriteState::Clear || found.size == size) {
        return Comparison::Agrees;
    }
    Comparison::Differs { found, generation }
}

/// The file that `objects` make up, and their newest generation.
fn according_to(layout: &Layout, objects: &[Option<&Object>]) -> (ObjectStat, u32) {
    let generations = || objects.iter().map(|object| object.map_or(0, |object| object.generation));
    let newest = generations().fold(layout.generation(), u32::max);
    let stats: Vec<_> =
        objects.iter().map(|object| object.map(|object| object.stat).unwrap_or_default()).collect();
    let mut file = ObjectStat::of_file(layout, &stats);
    if newest > layout.generation() && generations().any(|generation| generation < newest) {
        // A truncate has reached only some. All is kept up to the first byte that it has cut.
        let cut = (0..).zip(&stats).zip(generations()).filter(|(_, generation)| *generation == newest);
        let ends = cut.map(|((stripe, stat), _)| layout.file_size(stripe, stat.size + 1) - 1);
        file.size = ends.fold(file.size, u64::min);
    }
    (file, newest)
}

#[cfg(test)]
mod tests {
    use sheen_proto::{Epoch, FidSequences, MdtIndex, OstIndex};

    use super::*;

    #[test]
    fn older_files_and_missed_snapshots_are_in_doubt() {
        let old = Fid::first_file(MdtIndex(0));
        let new = Fid { oid: old.oid + 1, ..old };
        let mut doubts = Doubts::default();
        doubts.files_below = Some(new);
        doubts.snapshots.push(Epoch(2)..=Epoch(3));
        let recheck = Recheck::new(doubts);
        let fids = [old, new, old.at(Epoch(1)), old.at(Epoch(2))];
        assert_eq!(fids.map(|fid| recheck.doubts(fid)), [true, false, false, true]);
        assert!(recheck.is_under_way());
    }

    #[test]
    fn a_missing_object_is_a_deletion_only_if_it_must_exist() {
        let layout = Layout::new(1 << 20, vec![OstIndex(0)], Fid::ROOT).unwrap();
        let without_object = |write_state, size| {
            let file = File {
                layout: layout.clone(),
                write_state,
                stamp: Default::default(),
                has_objects: true,
                made: 0,
            };
            compare(&layout, &file, size, &[None])
        };
        assert!(matches!(without_object(WriteState::Clear, 0), Comparison::Agrees));
        assert!(matches!(without_object(WriteState::Clear, 1), Comparison::Deleted));
        assert!(matches!(without_object(WriteState::Truncating, 1), Comparison::Truncating));
    }

    #[test]
    fn a_truncate_that_reached_some_objects_costs_nothing_that_it_was_to_keep() {
        const STRIPE: u64 = 1 << 20;
        let layout = Layout::new(1 << 20, (0..4).map(OstIndex).collect(), Fid::ROOT).unwrap();
        let sizes = [0, 1, STRIPE, 5 * STRIPE / 2, 9 * STRIPE + 7, 100 * STRIPE];
        for (old, new) in sizes.into_iter().flat_map(|old| sizes.map(|new| (old, new))) {
            for reached in 1..16 {
                let object = |stripe: u16| {
                    let is_cut = reached >> stripe & 1 == 1;
                    let size = layout.object_size(stripe, if is_cut { new } else { old });
                    Object {
                        fid: layout.object(stripe).1,
                        parent: layout.parent(Fid::ROOT, stripe),
                        stat: ObjectStat { size, ..ObjectStat::default() },
                        generation: layout.generation() + u32::from(is_cut),
                    }
                };
                let objects = [0, 1, 2, 3].map(object);
                let size = according_to(&layout, &objects.each_ref().map(Some)).0.size;
                assert!(
                    (old.min(new)..=old.max(new)).contains(&size),
                    "{old} to {new} on {reached:b}: {size}"
                );
                let is_whole =
                    |stripe: u16| layout.object_size(stripe, size) <= objects[usize::from(stripe)].stat.size;
                assert!(new > old || (0..4).all(is_whole), "{old} to {new} on {reached:b} leaves a hole");
            }
        }
    }
}
