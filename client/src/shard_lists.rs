//! The shards of the striped directories that a client has met, and which of their MDTs are away. No I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use sheen_proto::{Fid, MdtIndex};

/// When the lists have this many shards, they are dropped.
const MAX_KNOWN: usize = 1 << 18;

#[derive(Default)]
pub(crate) struct ShardLists {
    /// A directory's shards never change. One that is not here is taken to be its only shard until its MDT objects.
    lists: BTreeMap<Fid, Arc<[Fid]>>,
    known: usize,
    /// The MDTs that have not answered in time, and not since.
    absent: BTreeSet<MdtIndex>,
}

impl ShardLists {
    pub(crate) fn get(&self, directory: Fid) -> Option<Arc<[Fid]>> {
        self.lists.get(&directory).cloned()
    }

    pub(crate) fn learn(&mut self, directory: Fid, shards: &[Fid]) {
        if self.known >= MAX_KNOWN {
            self.lists.clear();
            self.known = 0;
        }
        self.known += shards.len();
        self.lists.insert(directory, shards.into());
    }

    pub(crate) fn is_absent(&self, mdt: MdtIndex) -> bool {
        self.absent.contains(&mdt)
    }

    /// Returns whether that is news.
    pub(crate) fn note_absent(&mut self, mdt: MdtIndex) -> bool {
        self.absent.insert(mdt)
    }

    pub(crate) fn note_back(&mut self, mdt: MdtIndex) {
        self.absent.remove(&mdt);
    }
}

#[cfg(test)]
mod tests {
    use sheen_proto::FidSequences;

    use super::*;

    #[test]
    fn full_lists_start_afresh() {
        let mut lists = ShardLists::default();
        let other = Fid::first_file(Fid::ROOT.mdt());
        lists.learn(Fid::ROOT, &vec![Fid::ROOT; MAX_KNOWN]);
        assert!(lists.get(Fid::ROOT).is_some());
        lists.learn(other, &[other; 2]);
        assert_eq!(lists.get(other).as_deref(), Some(&[other; 2][..]));
        assert_eq!(lists.known, 2);
    }
}
