//! The operations that this replica has applied and does not know to be settled. They are stored, so
//! that after any crash the replicas can give each other what they lack. No I/O.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use sheen_volume::Stored;

use super::op::{Footprint, Op, Step, Version};

/// What a journal record says about the operation that it is part of.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Note {
    pub(super) step: Step,
    pub(super) logged_op: Option<Op>,
    /// Whether the record is the operation's last.
    pub(super) whole: bool,
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Tail {
    floor: Version,
    notes: BTreeMap<Version, Note>,
    /// The newest operation that this replica has had.
    pub(crate) newest: Version,
    /// The newest that it has had and knows all others to have had. One without it is a stale copy.
    pub(crate) newest_shared: Version,
    /// The oldest that recovery dropped for its data. If that was settled, it had been here, and has rotted.
    pub(crate) dropped: Option<Version>,
}

impl Stored for Tail {}

impl Tail {
    pub(crate) fn floor(&self) -> Version {
        self.floor
    }

    pub(crate) fn settle(&mut self, floor: Version) {
        self.floor = self.floor.max(floor);
        self.dropped.take_if(|dropped| dropped.term < self.floor.term);
        while let Some(oldest) = self.notes.first_entry().filter(|oldest| *oldest.key() <= self.floor) {
            if let (version, Note { logged_op: Some(_), .. }) = oldest.remove_entry() {
                self.newest_shared = self.newest_shared.max(version);
            }
        }
    }

    /// The floor of an OST that has always been alone stays at zero.
    pub(crate) fn settle_if_used(&mut self, floor: Version) {
        if self.floor.max(self.newest) > Version::default() || self.dropped.is_some() {
            self.settle(floor);
        }
    }

    pub(super) fn note(&mut self, note: Note) {
        let Step { version, floor, .. } = note.step;
        self.notes.insert(version, note);
        self.newest = self.newest.max(version);
        self.settle(floor);
    }

    pub(super) fn lose(&mut self, note: &Note) {
        let lost = note.logged_op.as_ref().map(|_| note.step.version);
        self.dropped = self.dropped.into_iter().chain(lost).min();
    }

    /// Whether the operation has been applied in full.
    pub(crate) fn has(&self, version: Version) -> bool {
        version <= self.floor || self.notes.get(&version).is_some_and(|note| note.whole)
    }

    /// Those that other replicas may lack, and whether each has been applied in full.
    pub(crate) fn logged_ops(&self) -> BTreeMap<Version, bool> {
        let shared = self.notes.iter().filter(|(_, note)| note.logged_op.is_some());
        shared.map(|(version, note)| (*version, note.whole)).collect()
    }

    pub(crate) fn logged_op(&self, version: Version) -> Option<(Step, Op)> {
        self.notes.get(&version).and_then(|note| Some((note.step, note.logged_op.clone()?)))
    }

    /// The newest operation that shows in `seen`. A reader must not reveal it before it is settled.
    pub(crate) fn newest_in(&self, seen: impl FnOnce() -> Footprint) -> Version {
        let Some(seen) = (!self.notes.is_empty()).then(seen) else { return self.floor };
        let shows = |note: &Note| {
            note.logged_op.as_ref().and_then(Op::footprint).is_some_and(|own| own.overlaps(&seen))
        };
        self.notes.iter().rfind(|(_, note)| shows(note)).map_or(self.floor, |(version, _)| *version)
    }
}
