//! Inodes that were contended a moment ago.

use std::collections::{BTreeSet, VecDeque};

use sheen_proto::Fid;
use tokio::time::Instant;

#[derive(Default)]
pub(super) struct Rests {
    resting: BTreeSet<Fid>,
    ends: VecDeque<(Instant, Fid)>,
}

impl Rests {
    /// Has the inode rest until `end`, unless it is resting already. No earlier call had a later `end`.
    pub(super) fn begin(&mut self, fid: Fid, end: Instant) {
        if self.resting.insert(fid) {
            self.ends.push_back((end, fid));
        }
    }

    pub(super) fn cut_short(&mut self, fid: Fid) {
        self.resting.remove(&fid);
    }

    pub(super) fn has(&mut self, fid: Fid, now: Instant) -> bool {
        while let Some((_, rested)) = self.ends.pop_front_if(|(end, _)| *end <= now) {
            self.resting.remove(&rested);
        }
        self.resting.contains(&fid)
    }
}
