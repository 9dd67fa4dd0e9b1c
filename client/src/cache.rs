//! The names, inodes and small files that an MDS lets this session cache. No I/O.
//!
//! An answer can be overtaken by the notice, or by this session's own change, that outdates it. So
//! each request notes the time of a private clock, and its cache grants count only for inodes that have
//! not been touched since.

use std::collections::{BTreeMap, VecDeque};

use bytes::Bytes;
use sheen_proto::Fid;
use sheen_proto::inode::Child;
use sheen_proto::mds::Name;
use sheen_proto::view::{CacheGrants, View};

use crate::loans::Loans;

/// At this many names and inodes, in all of a client's sessions, the cache starts afresh.
const MAX_ITEMS: usize = 1 << 18;
/// Beyond this much data of small files, likewise in all sessions, the oldest goes.
const MAX_DATA_BYTES: usize = 64 << 20;
/// What a file's data takes besides its bytes.
const DATA_OVERHEAD: usize = 128;
/// Inodes share this many records of when they were touched. Sharing costs only a cache grant now and then.
const SLOTS: usize = 509;

#[derive(Default)]
struct Cached {
    view: Option<Box<View>>,
    data: Option<Bytes>,
    /// `None` for a name that this session has changed, with an outcome that it does not know.
    names: BTreeMap<Vec<u8>, Option<Option<Child>>>,
    /// There are no other names.
    complete: bool,
}

pub(crate) struct Cache {
    inodes: BTreeMap<Fid, Cached>,
    names: usize,
    /// The files that have been given data, oldest first, and what that takes.
    filled: VecDeque<(Fid, usize)>,
    data_bytes: usize,
    /// Among how many sessions the limits are shared.
    sessions: usize,
    /// How many of this session's own changes of each inode are under way.
    changing: BTreeMap<Fid, usize>,
    clock: u64,
    /// They share the cache's lock, so that no loan is made of what has just been forgotten.
    pub(crate) loans: Loans,
    touched: Box<[u64; SLOTS]>,
}

/// When a request was sent.
#[derive(Clone, Copy)]
pub(crate) struct Sent(u64);

fn slot(fid: Fid) -> usize {
    (fid.oid as usize) % SLOTS
}

impl Cache {
    pub(crate) fn new(sessions: usize) -> Self {
        Self {
            inodes: BTreeMap::new(),
            names: 0,
            filled: VecDeque::new(),
            data_bytes: 0,
            sessions: sessions.max(1),
            changing: BTreeMap::new(),
            clock: 0,
            loans: Loans::default(),
            touched: Box::new([0; SLOTS]),
        }
    }

    pub(crate) fn now(&self) -> Sent {
        Sent(self.clock)
    }

    pub(crate) fn view(&self, fid: Fid) -> Option<&View> {
        self.view_before_own_changes(fid).filter(|_| !self.changing.contains_key(&fid))
    }

    /// It may lack this session's changes that are still under way.
    pub(crate) fn view_before_own_changes(&self, fid: Fid) -> Option<&View> {
        self.inodes.get(&fid)?.view.as_deref()
    }

    /// A small file's data. It is true only while there is a view of the file.
    pub(crate) fn data(&self, fid: Fid) -> Option<&Bytes> {
        self.inodes.get(&fid)?.data.as_ref()
    }

    /// What a name stands for, if anything. It is true only while there is a view of its shard.
    pub(crate) fn name(&self, at: &Name) -> Option<Option<Child>> {
        let shard = self.inodes.get(&at.parent)?;
        shard.names.get(&at.name).copied().unwrap_or(shard.complete.then_some(None))
    }

    pub(crate) fn learn(&mut self, cache_grants: CacheGrants, sent: Sent) {
        if self.names + self.inodes.len() >= MAX_ITEMS / self.sessions {
            self.forget_all();
        }
        let fresh = |fid| self.touched[slot(fid)] <= sent.0;
        for view in cache_grants.views.into_iter().filter(|view| fresh(view.attr.fid)) {
            let cached = self.inodes.entry(view.attr.fid).or_default();
            cached.view = Some(Box::new(view));
        }
        for (at, child) in cache_grants.names.into_iter().filter(|(at, _)| fresh(at.parent)) {
            let names = &mut self.inodes.entry(at.parent).or_default().names;
            self.names += usize::from(names.insert(at.name, Some(child)).is_none());
        }
        for shard in cache_grants.complete.into_iter().filter(|shard| fresh(*shard)) {
            self.inodes.entry(shard).or_default().complete = true;
        }
        for (fid, contents) in cache_grants.contents.into_iter().filter(|(fid, _)| fresh(*fid)) {
            if self.inodes.entry(fid).or_default().data.replace(contents.data().clone()).is_none() {
                self.data_bytes += contents.data().len() + DATA_OVERHEAD;
                self.filled.push_back((fid, contents.data().len() + DATA_OVERHEAD));
            }
        }
        while let Some((fid, bytes)) =
            self.filled.pop_front_if(|_| self.data_bytes > MAX_DATA_BYTES / self.sessions)
        {
            self.data_bytes -= bytes;
            self.inodes.entry(fid).and_modify(|cached| cached.data = None);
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
        self.inodes = BTreeMap::new();
        self.names = 0;
        self.filled = VecDeque::new();
        self.data_bytes = 0;
    }

    /// Sets `inodes` aside until [`Cache::end_change`].
    pub(crate) fn begin_change(&mut self, inodes: &[Fid]) -> Sent {
        inodes.iter().for_each(|fid| *self.changing.entry(*fid).or_default() += 1);
        self.now()
    }

    /// Replaces `inodes` and `names` by `cache_grants`. The other names of a directory stay true.
    pub(crate) fn end_change(
        &mut self,
        inodes: &[Fid],
        names: &[&Name],
        cache_grants: CacheGrants,
        sent: Sent,
    ) {
        for at in names {
            match self.inodes.get_mut(&at.parent) {
                Some(shard) if shard.complete => {
                    self.names += usize::from(shard.names.insert(at.name.clone(), None).is_none())
                }
                Some(shard) => self.names -= usize::from(shard.names.remove(&at.name).is_some()),
                None => {}
            }
        }
        for fid in inodes {
            self.inodes.entry(*fid).and_modify(|cached| {
                cached.view = None;
                cached.data = None;
            });
            self.inodes
                .extract_if(fid..=fid, |_, cached| cached.names.is_empty() && !cached.complete)
                .count();
            self.changing.entry(*fid).and_modify(|count| *count -= 1);
            self.changing.extract_if(fid..=fid, |_, count| *count == 0).count();
        }
        self.learn(cache_grants, sent);
        inodes.iter().for_each(|fid| self.touch(*fid));
    }
}
