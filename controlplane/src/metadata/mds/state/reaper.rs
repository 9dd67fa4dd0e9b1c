//! What the reaper must leave alone for now, and the signal that it may have work.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::time::Duration;

use sheen_proto::Fid;
use sheen_proto::inode::FileKind;
use tokio::sync::Notify;
use tokio::sync::futures::Notified;
use tokio::time::Instant;

use crate::metadata::mdt::inode::Inode;

/// An inode that *lingers* can be opened, or read as a link, for this long after it has lost its last name, by whoever
/// has just looked it up. Otherwise a name that is replaced or made anew often could seem to be missing.
pub(crate) const AFTERLIFE: Duration = Duration::from_secs(1);

/// During a burst of removals, small files linger for up to this much longer. Freeing one costs more than removing its name.
const POSTPONEMENT: Duration = Duration::from_secs(5);
/// A burst lasts while this many inodes are within their afterlife.
const BURST: usize = 4096;

struct Lingering {
    ends: Instant,
    is_small: bool,
    /// A symbolic link is kept here, since the MDT drops it at once.
    link: Option<Box<Inode>>,
}

#[derive(Default)]
pub(crate) struct Reaper {
    lingering: RefCell<BTreeMap<Fid, Lingering>>,
    wake: Notify,
}

impl Reaper {
    pub(crate) fn wake(&self) {
        self.wake.notify_one();
    }

    pub(crate) fn woken(&self) -> Notified<'_> {
        self.wake.notified()
    }

    /// `inode` may be about to lose its last name.
    pub(crate) fn let_linger(&self, fid: Fid, inode: Option<Inode>, now: Instant) {
        let is_small = inode.as_ref().is_some_and(|inode| inode.small().is_some());
        let link = inode.filter(|inode| inode.attr.kind == FileKind::Symlink).map(Box::new);
        self.lingering.borrow_mut().insert(fid, Lingering { ends: now + AFTERLIFE, is_small, link });
        self.wake();
    }

    pub(crate) fn lingers(&self, fid: Fid) -> bool {
        self.lingering.borrow().contains_key(&fid)
    }

    pub(crate) fn lingering(&self) -> u32 {
        self.lingering.borrow().len().try_into().unwrap_or(u32::MAX)
    }

    pub(crate) fn lingering_link(&self, fid: Fid) -> Option<Inode> {
        self.lingering.borrow().get(&fid)?.link.as_deref().cloned()
    }

    /// Nothing is postponed on an MDT that `needs_room`.
    pub(crate) fn expire(&self, now: Instant, needs_room: bool) {
        let mut all = self.lingering.borrow_mut();
        let postpones = !needs_room && all.values().filter(|lingering| lingering.ends > now).count() >= BURST;
        let delay = |lingering: &Lingering| POSTPONEMENT * u32::from(postpones && lingering.is_small);
        all.retain(|_, lingering| lingering.ends + delay(lingering) > now);
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use sheen_proto::Timestamp;
    use sheen_proto::inode::Attr;

    use super::*;
    use crate::metadata::mdt::inode::{Body, Small};

    #[test]
    fn an_inode_lingers_for_its_time_and_the_reaper_hears_of_it() {
        let reaper = Reaper::default();
        let now = Instant::now();
        reaper.let_linger(Fid::ROOT, None, now);
        assert!(reaper.woken().now_or_never().is_some());
        reaper.expire(now + AFTERLIFE / 2, false);
        assert!(reaper.lingers(Fid::ROOT));
        reaper.expire(now + AFTERLIFE, false);
        assert_eq!(reaper.lingering(), 0);
    }

    #[test]
    fn a_burst_postpones_only_small_files_and_only_while_there_is_room() {
        let now = Instant::now();
        let fid = |oid| Fid { oid, ..Fid::ROOT };
        let attr = Attr::new(fid(0), FileKind::File, 0, 0, 0, Timestamp::default());
        let small =
            Inode::new(attr, Body::Small(Small { spec: Default::default(), stamp: Timestamp::default() }));
        let lingers = |burst: usize, after: Duration, needs_room| {
            let reaper = Reaper::default();
            reaper.let_linger(fid(0), Some(small.clone()), now);
            reaper.let_linger(fid(1), None, now);
            (2..).take(burst).for_each(|oid| reaper.let_linger(fid(oid), None, now + after));
            reaper.expire(now + after, needs_room);
            [0, 1].map(|oid| reaper.lingers(fid(oid)))
        };
        assert_eq!(lingers(BURST, AFTERLIFE, false), [true, false]);
        assert_eq!(lingers(BURST - 1, AFTERLIFE, false), [false; 2]);
        assert_eq!(lingers(BURST, AFTERLIFE, true), [false; 2]);
        assert_eq!(lingers(BURST, AFTERLIFE + POSTPONEMENT, false), [false; 2]);
    }
}
