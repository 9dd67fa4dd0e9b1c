//! The names, listings, inodes and small files that an MDS lets this session cache. No I/O.
//!
//! An answer can be overtaken by the notice, or by this session's own change, that outdates it. So
//! each request notes the time of a private clock, and its cache grants count only for inodes that have
//! not been touched since.

use std::cell::Cell;
use std::collections::{BTreeMap, VecDeque};

use bytes::Bytes;
use sheen_proto::Fid;
use sheen_proto::inode::{Child, DirEntry, Listing};
use sheen_proto::mds::Name;
use sheen_proto::mds::log::Granted;
use sheen_proto::view::{CacheGrants, View};

use crate::loans::Loans;
use crate::log::delegation::{Delegated, Delegation};
use crate::log::queue::{Entry, Queue};

/// At this many names and inodes, in all of a client's sessions, the quarter that was used longest ago goes.
const MAX_ITEMS: usize = 1 << 18;
/// Beyond this much data of small files, likewise in all sessions, the oldest goes.
const MAX_DATA_BYTES: usize = 64 << 20;
/// What a file's data takes besides its bytes.
const DATA_OVERHEAD: usize = 128;
/// Inodes share this many records of when they were touched. Sharing costs only a cache grant now and then.
const SLOTS: usize = 4093;

#[derive(Default)]
struct Cached {
    view: Option<Box<View>>,
    data: Option<Bytes>,
    /// `None` for a name that this session has changed, with an outcome that it does not know.
    names: BTreeMap<Vec<u8>, Option<Option<Child>>>,
    /// There are no other names.
    complete: bool,
    /// The parts of its listing, by the cursor that each follows.
    pages: BTreeMap<u64, Page>,
    /// When it was last given or asked for its view.
    used: Cell<u64>,
}

/// A [`Listing`] without attributes.
struct Page {
    entries: Vec<(Vec<u8>, Child, u64)>,
    newest: u64,
}

impl Page {
    /// How many names it counts for.
    fn weight(&self) -> usize {
        self.entries.len() + 1
    }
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
    uses: Cell<u64>,
    /// They share the cache's lock, so that no loan is made of what has just been forgotten.
    pub(crate) loans: Loans,
    pub(crate) log: Queue,
    pub(crate) delegation: Delegation,
    /// When the last delegation ended.
    delegation_ended: u64,
    touched: Box<[u64]>,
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
            uses: Cell::new(0),
            loans: Loans::default(),
            log: Queue::default(),
            delegation: Delegation::default(),
            delegation_ended: 0,
            touched: vec![0; SLOTS].into(),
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
        let cached = self.inodes.get(&fid)?;
        cached.used.set(self.next_use());
        cached.view.as_deref()
    }

    fn next_use(&self) -> u64 {
        self.uses.update(|uses| uses + 1);
        self.uses.get()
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

    pub(crate) fn is_complete(&self, shard: Fid) -> bool {
        self.inodes.get(&shard).is_some_and(|shard| shard.complete)
    }

    /// Whether the shard is known to have no names.
    pub(crate) fn is_empty(&self, shard: Fid) -> bool {
        self.inodes
            .get(&shard)
            .is_some_and(|shard| shard.complete && shard.names.values().all(|child| *child == Some(None)))
    }

    /// What the MDS would list after `cursor`. It is true only while there is a view of the shard.
    pub(crate) fn listing(&self, shard: Fid, cursor: u64) -> Option<Listing> {
        let (start, page) = self.inodes.get(&shard)?.pages.range(..=cursor).next_back()?;
        let rest = &page.entries[page.entries.partition_point(|(.., own)| *own <= cursor)..];
        if rest.is_empty() && *start < cursor {
            return None;
        }
        let entry = |(name, child, cursor): &(Vec<u8>, Child, u64)| {
            let mut entry = DirEntry::new(name.clone(), *child, *cursor);
            if child.fid.mdt() == shard.mdt() {
                // One request then brings all the attributes that are lacking.
                let view = self.view(child.fid).filter(|view| view.unsettled.is_none())?;
                entry.attr = (view.attr.shards == 1).then(|| view.attr.clone());
            }
            Some(entry)
        };
        Some(Listing { entries: rest.iter().map(entry).collect::<Option<_>>()?, newest: page.newest })
    }

    /// Keeps the answer to a request that was `sent` while there was a view of the shard.
    pub(crate) fn learn_listing(&mut self, shard: Fid, cursor: u64, listing: &Listing, sent: Sent) {
        if self.is_fresh(shard, sent) {
            let entries =
                listing.entries.iter().map(|entry| (entry.name.clone(), entry.child(), entry.cursor));
            let page = Page { entries: entries.collect(), newest: listing.newest };
            self.names += page.weight();
            let before = self.inodes.entry(shard).or_default().pages.insert(cursor, page);
            self.names -= before.as_ref().map_or(0, Page::weight);
            self.make_room();
        }
    }

    fn drop_listing(&mut self, shard: Fid) {
        if let Some(cached) = self.inodes.get_mut(&shard) {
            self.names -= std::mem::take(&mut cached.pages).values().map(Page::weight).sum::<usize>();
        }
    }

    /// Whether what the MDS has said of an inode, in answer to a request that was `sent` then, is still true.
    fn is_fresh(&self, fid: Fid, sent: Sent) -> bool {
        self.touched[slot(fid)] <= sent.0 && !self.log.concerns(fid)
    }

    pub(crate) fn make_room(&mut self) {
        let limit = MAX_ITEMS / self.sessions;
        if self.names + self.inodes.len() < limit {
            return;
        }
        let mut by_age = Vec::from_iter(self.inodes.iter().map(|(fid, cached)| (cached.used.get(), *fid)));
        by_age.sort_unstable();
        for (_, fid) in by_age {
            if self.names + self.inodes.len() <= limit / 4 * 3 {
                break;
            }
            self.forget(fid);
        }
    }

    pub(crate) fn learn(
        &mut self,
        CacheGrants { views, names, complete, contents }: CacheGrants,
        sent: Sent,
    ) {
        for view in views {
            if self.is_fresh(view.attr.fid, sent) {
                self.put_view(view);
            }
        }
        for (at, child) in names {
            if self.is_fresh(at.parent, sent) {
                let names = &mut self.inodes.entry(at.parent).or_default().names;
                self.names += usize::from(names.insert(at.name, Some(child)).is_none());
            }
        }
        for shard in complete {
            if self.is_fresh(shard, sent) {
                self.inodes.entry(shard).or_default().complete = true;
            }
        }
        for (fid, contents) in contents {
            if self.is_fresh(fid, sent) {
                self.put_data(fid, contents.data().clone());
            }
        }
        self.make_room();
    }

    /// Takes up the delegation of `directory`, unless its recall has overtaken it.
    pub(crate) fn learn_delegation(
        &mut self,
        directory: Fid,
        granted: Granted,
        cache_grants: CacheGrants,
        sent: Sent,
    ) {
        self.learn(cache_grants, sent);
        if self.delegation_ended > sent.0 {
            return;
        }
        self.delegation.learn_fids(granted.fids);
        if self.is_fresh(directory, sent) {
            self.delegation.set(directory, Delegated::Directory(granted.rights));
            for victim in granted.victims {
                if self.is_fresh(victim, sent) {
                    self.delegation.add_victim(victim);
                }
            }
        }
    }

    /// As [`Delegation::end`].
    pub(crate) fn end_delegation(&mut self) -> Vec<Fid> {
        self.clock += 1;
        self.delegation_ended = self.clock;
        self.delegation.end()
    }

    /// Takes out the log's first record. An answer that is on its way may be from before that was committed.
    pub(crate) fn pop_record(&mut self) -> Option<Entry> {
        self.log.pop().inspect(|entry| entry.record.inodes().for_each(|fid| self.touch(fid)))
    }

    /// Sets an inode as the MDS has it, or as a record that is about to be logged leaves it.
    pub(crate) fn put_view(&mut self, view: View) {
        let used = self.next_use();
        let cached = self.inodes.entry(view.attr.fid).or_default();
        cached.used.set(used);
        cached.view = Some(Box::new(view));
    }

    /// Sets a name as such a record leaves it.
    pub(crate) fn put_name(&mut self, at: &Name, child: Option<Child>) {
        self.drop_listing(at.parent);
        let shard = self.inodes.entry(at.parent).or_default();
        if child.is_none() && shard.complete {
            self.names -= usize::from(shard.names.remove(&at.name).is_some());
        } else {
            self.names += usize::from(shard.names.insert(at.name.clone(), Some(child)).is_none());
        }
    }

    /// The same for the names of a new directory.
    pub(crate) fn put_empty(&mut self, directory: Fid) {
        self.inodes.entry(directory).or_default().complete = true;
    }

    /// Sets the data of a small file that has a view.
    pub(crate) fn put_data(&mut self, fid: Fid, data: Bytes) {
        let bytes = data.len() + DATA_OVERHEAD;
        if self.inodes.entry(fid).or_default().data.replace(data).is_none() {
            self.data_bytes += bytes;
            self.filled.push_back((fid, bytes));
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
        self.delegation.give_up(fid);
        self.drop_listing(fid);
        self.names -= self.inodes.remove(&fid).map_or(0, |cached| cached.names.len());
    }

    pub(crate) fn forget_all(&mut self) {
        self.end_delegation();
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
            self.drop_listing(*fid);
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
        for &fid in inodes {
            self.touch(fid);
            if self.view_before_own_changes(fid).is_none() {
                self.delegation.give_up(fid);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use sheen_proto::Timestamp;
    use sheen_proto::inode::{Attr, FileKind};

    use super::*;

    #[test]
    fn a_listing_that_a_notice_has_overtaken_is_not_kept() {
        let mut cache = Cache::new(1);
        let sent = cache.now();
        cache.forget(Fid::ROOT);
        cache.learn_listing(Fid::ROOT, 0, &Listing::default(), sent);
        assert_eq!(cache.listing(Fid::ROOT, 0), None);
        cache.learn_listing(Fid::ROOT, 0, &Listing::default(), cache.now());
        assert_eq!(cache.listing(Fid::ROOT, 0), Some(Listing::default()));
        cache.forget(Fid::ROOT);
        assert_eq!((cache.listing(Fid::ROOT, 0), cache.names), (None, 0));
    }

    #[test]
    fn a_full_cache_keeps_what_has_been_used_lately() {
        let mut cache = Cache::new(MAX_ITEMS / 100);
        let fid = |oid| Fid { oid, ..Fid::ROOT };
        for oid in 0..1000 {
            let view = View {
                attr: Attr::new(fid(oid), FileKind::Fifo, 0, 0, 0, Timestamp::default()),
                acls: Default::default(),
                has_xattrs: false,
                has_capabilities: false,
                small: false,
                parent: None,
                unsettled: None,
            };
            cache.learn(CacheGrants { views: vec![view], ..CacheGrants::default() }, cache.now());
            assert!(cache.view(fid(0)).is_some() && cache.inodes.len() <= 100);
        }
        assert!((930..1000).all(|oid| cache.view(fid(oid)).is_some()));
    }
}
