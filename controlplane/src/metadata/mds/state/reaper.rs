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

struct Lingering {
    ends: Instant,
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
        let link = inode.filter(|inode| inode.attr.kind == FileKind::Symlink).map(Box::new);
        self.lingering.borrow_mut().insert(fid, Lingering { ends: now + AFTERLIFE, link });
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

    pub(crate) fn expire(&self, now: Instant) {
        self.lingering.borrow_mut().retain(|_, lingering| lingering.ends > now);
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn an_inode_lingers_for_its_time_and_the_reaper_hears_of_it() {
        let reaper = Reaper::default();
        let now = Instant::now();
        reaper.let_linger(Fid::ROOT, None, now);
        assert!(reaper.woken().now_or_never().is_some());
        reaper.expire(now + AFTERLIFE / 2);
        assert!(reaper.lingers(Fid::ROOT));
        reaper.expire(now + AFTERLIFE);
        assert_eq!(reaper.lingering(), 0);
    }
}
