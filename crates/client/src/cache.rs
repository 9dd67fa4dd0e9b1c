//! The names and inodes that the MDS lets this session cache. No I/O.
//!
//! An answer can be overtaken by the notice, or by this session's own change, that outdates it. So
//! each request notes the time of a private clock, and its facts count only for inodes that have
//! not been touched since.

use std::collections::BTreeMap;

use sheen_proto::Fid;
use sheen_proto::mds::Name;
use sheen_proto::view::{Facts, View};

/// At this many names the cache starts afresh. The MDS bounds the inodes.
const MAX_NAMES: usize = 1 << 18;
/// Inodes share this many records of when they were touched. Sharing costs only a fact now and then.
const SLOTS: usize = 509;

#[derive(Default)]
struct Cached {
    view: Option<View>,
    names: BTreeMap<Vec<u8>, Option<Fid>>,
}

pub(crate) struct Cache {
    inodes: BTreeMap<Fid, Cached>,
    names: usize,
    /// How many of this session's own changes of each inode are under way.
    changing: BTreeMap<Fid, usize>,
    clock: u64,
    touched: Box<[u64; SLOTS]>,
}

/// When a request was sent.
#[derive(Clone, Copy)]
pub(crate) struct Sent(u64);

fn slot(fid: Fid) -> usize {
    (fid.oid as usize) % SLOTS
}

impl Default for Cache {
    fn default() -> Self {
        let (inodes, names, changing, clock) = Default::default();
        Self { inodes, names, changing, clock, touched: Box::new([0; SLOTS]) }
    }
}

impl Cache {
    pub(crate) fn now(&self) -> Sent {
        Sent(self.clock)
    }

    pub(crate) fn view(&self, fid: Fid) -> Option<&View> {
        self.view_before_own_changes(fid).filter(|_| !self.changing.contains_key(&fid))
    }

    /// It may lack this session's changes that are still under way.
    pub(crate) fn view_before_own_changes(&self, fid: Fid) -> Option<&View> {
        self.inodes.get(&fid)?.view.as_ref()
    }

    /// What a name stands for, if anything. It is true only while there is a view of its directory.
    pub(crate) fn name(&self, parent: Fid, name: &[u8]) -> Option<Option<Fid>> {
        self.inodes.get(&parent)?.names.get(name).copied()
    }

    pub(crate) fn learn(&mut self, facts: Facts, sent: Sent) {
        if self.names >= MAX_NAMES {
            self.forget_all();
        }
        let fresh = |fid| self.touched[slot(fid)] <= sent.0;
        for view in facts.views.into_iter().filter(|view| fresh(view.attr.fid)) {
            let cached = self.inodes.entry(view.attr.fid).or_default();
            cached.view = Some(view);
        }
        for (at, fid) in facts.names.into_iter().filter(|(at, _)| fresh(at.parent)) {
            let names = &mut self.inodes.entry(at.parent).or_default().names;
            self.names += usize::from(names.insert(at.name, fid).is_none());
        }
    }

    fn touch(&mut self, fid: Fid) {
        self.clock += 1;
        self.touched[slot(fid)] = self.clock;
    }

    pub(crate) fn forget(&mut self, fid: Fid) {
        self.touch(fid);
        self.names -= self.inodes.remove(&fid).map_or(0, |cached| cached.names.len());
    }

    pub(crate) fn forget_all(&mut self) {
        self.clock += 1;
        self.touched.fill(self.clock);
        (self.inodes, self.names) = Default::default();
    }

    /// Sets `inodes` aside until [`Cache::end_change`].
    pub(crate) fn begin_change(&mut self, inodes: &[Fid]) -> Sent {
        inodes.iter().for_each(|fid| *self.changing.entry(*fid).or_default() += 1);
        self.now()
    }

    /// Replaces `inodes` and `names` by `facts`. The other names of a directory stay true.
    pub(crate) fn end_change(&mut self, (inodes, names): (&[Fid], &[&Name]), facts: Facts, sent: Sent) {
        for at in names {
            let removed = self.inodes.get_mut(&at.parent).and_then(|cached| cached.names.remove(&at.name));
            self.names -= usize::from(removed.is_some());
        }
        for fid in inodes {
            self.inodes.entry(*fid).or_default().view = None;
            self.inodes.extract_if(fid..=fid, |_, cached| cached.names.is_empty()).count();
            self.changing.entry(*fid).and_modify(|count| *count -= 1);
            self.changing.extract_if(fid..=fid, |_, count| *count == 0).count();
        }
        self.learn(facts, sent);
        inodes.iter().for_each(|fid| self.touch(*fid));
    }
}
