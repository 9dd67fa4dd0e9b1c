//! What a client knows of an open file, in parts that each own their fields. None does I/O, or reads a clock of its own.
//!
//! One lock guards all of [`State`]. Its methods are the events that touch several parts at once.

pub(super) mod blocks;
pub(super) mod capability;
pub(super) mod changes;
pub(super) mod chunk;
pub(super) mod failures;
pub(super) mod file_size;
pub(super) mod handles;
pub(super) mod lease;
pub(super) mod locks;
pub(super) mod pages;
pub(super) mod parts;
pub(super) mod pattern;
pub(super) mod sizes;
pub(super) mod small;
pub(super) mod token;
pub(super) mod twins;
pub(super) mod write_behind;

use bytes::Bytes;
use sheen_proto::capability::Access;
use sheen_proto::checksum_block::whole_checksum_blocks;
use sheen_proto::inode::Attr;
use sheen_proto::mds::{HeldFile, Lease, Opened};
use sheen_proto::oss::ObjectStat;
use sheen_proto::{Error, Fid};
use tokio::time::Instant;

#[derive(Default)]
pub(super) struct State {
    pub(super) lease: lease::LeaseState,
    pub(super) capability: capability::HeldCapability,
    pub(super) size: file_size::FileSize,
    pub(super) changes: changes::Changes,
    pub(super) writes: write_behind::WriteBehind,
    pub(super) small: small::Small,
    pub(super) failures: failures::Failures,
    pub(super) blocks: blocks::Blocks,
    pub(super) token: token::Token,
    pub(super) pages: pages::Pages,
    pub(super) locks: locks::HeldLocks,
    /// Whether it is known to have no name and no privileges. The MDS then lets nobody cache its inode.
    pub(super) nameless: bool,
    pub(super) lazy_close: Option<super::logged::LazyClose>,
}

/// What the MDS is told of a close.
pub(super) struct Closing {
    pub(super) written: Option<ObjectStat>,
    /// How many stripes, from the first on, have been written to.
    pub(super) stripes: u16,
}

impl State {
    /// The cached blocks go too, since each reaches as far as the size did.
    pub(super) fn forget_size(&mut self) {
        self.size.forget();
        self.blocks.clear();
    }

    /// The size may have counted on the lost write.
    pub(super) fn note_failure(&mut self, error: Error) {
        self.failures.note(error);
        self.forget_size();
    }

    /// The file's size, space and stamp, if they are known here.
    pub(super) fn written(&self) -> Option<ObjectStat> {
        let size = self.size.if_dense().filter(|_| self.lease.usable() == Lease::Exclusive)?;
        Some(ObjectStat { size, allocated: whole_checksum_blocks(size), stamp: self.changes.stamp() })
    }

    /// Adds to what the MDS says of the file the writes that are buffered unseen.
    pub(super) fn add_own_writes(&self, attr: &mut Attr) {
        if self.lease.held() == Lease::Relaxed {
            attr.size = attr.size.max(self.size.written_end());
            if !self.writes.is_empty() {
                attr.ctime = attr.ctime.max(self.changes.stamp());
                attr.mtime = self.changes.stamp();
            }
        }
    }

    pub(super) fn has_unfinished_writes(&self) -> bool {
        self.writes.is_unfinished() || self.small.is_dirty()
    }

    /// Whether the kernel may have pages that a program can store to.
    pub(super) fn is_mapped(&self) -> bool {
        self.pages.are_kept() && self.lease.access() == Some(Access::Write)
    }

    /// Whether a page that the kernel is given needs a twin.
    pub(super) fn needs_twins(&self) -> bool {
        self.pages.has_twins() || (self.pages.are_kept() && self.lease.is_shared_writer())
    }

    /// Nothing may be waiting in write-behind unless the new lease allows that.
    pub(super) fn set_lease(&mut self, lease: Lease, now: Instant) {
        if self.lease.set(lease, now) {
            self.forget_size();
            self.small.drop_data();
        }
    }

    /// Takes a grant that the lease accepts, and returns whether the size and the data in it are current. They are only
    /// if no write was in flight since the request was sent, when the count of write events was `quiet_since`.
    pub(super) fn install(&mut self, opened: &Opened, quiet_since: Option<u64>, now: Instant) -> bool {
        let fresh =
            !self.lease.held().caches() && opened.lease.caches() && quiet_since == Some(self.writes.events());
        self.set_lease(opened.lease, now);
        self.lease.granted(opened.serial, opened.access, opened.shared);
        self.lease.note_idle_readers(opened.has_idle_readers);
        if fresh {
            self.size.learn_from_grant(opened.attr.size, opened.attr.allocated);
        }
        self.small.end_unadopted();
        self.changes.learn_stamp(opened.stamp);
        fresh
    }

    pub(super) fn keep_small(&mut self, data: Bytes) {
        self.size.learn_from_data(data.len());
        self.small.keep(data);
    }

    /// As [`small::Small::change`], and returns whether it was done.
    pub(super) fn change_small(&mut self, size: u64, change: impl FnOnce(&mut [u8])) -> bool {
        let Some(len) = self.small.change(size, change) else { return false };
        self.size.learn_from_data(len);
        true
    }

    /// Opens the file for reading with the data that the session's cache has, unless it is open without a lease.
    pub(super) fn open_with(&mut self, data: &Bytes, now: Instant) -> bool {
        if self.lease.access().is_none() {
            self.set_lease(Lease::Shared, now);
            self.lease.set_access(Some(Access::Read));
            self.small.note_unadopted();
            self.keep_small(data.clone());
        }
        self.lease.held().caches()
    }

    /// The log has made the file, which may be `limit` bytes long in its inode.
    pub(super) fn open_new(&mut self, limit: u32, now: Instant) {
        self.set_lease(Lease::Exclusive, now);
        self.lease.set_access(Some(Access::Write));
        self.small.set_limit(limit);
        self.keep_small(Bytes::new());
    }

    /// The last handle of its kind has gone, and the others need `keep`. An MDS that knew of no open is told nothing.
    pub(super) fn close(&mut self, keep: Option<Access>, now: Instant) -> Option<Closing> {
        let written = self.written();
        self.set_lease(keep.map_or(Lease::None, |_| self.lease.held().for_reading()), now);
        self.lease.set_access(keep);
        self.pages.drop_twins();
        if keep.is_none() {
            self.token.forfeit();
            self.pages.note_closed();
            self.locks.clear();
        }
        let unknown = self.small.end_unadopted();
        (!unknown).then(|| Closing { written, stripes: self.writes.leading_stripes_stored() })
    }

    /// Stops using what the session's leases covered. Returns whether the file has to be reopened.
    pub(super) fn suspend(&mut self, lost_locks: u64) -> bool {
        self.capability.forget();
        self.size.forget_base();
        self.blocks.clear();
        self.small.forget();
        self.token.forfeit();
        self.lease.suspend(lost_locks)
    }

    /// What the MDS is asked to give back, with `lease`, if the file is open.
    pub(super) fn claim(&self, fid: Fid, lease: Lease) -> Option<HeldFile> {
        Some(HeldFile {
            fid,
            access: self.lease.access()?,
            lease,
            paged: self.pages.are_kept(),
            page_token: self.token.is_held(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn opened_from_the_cache() -> State {
        let mut state = State::default();
        assert!(state.open_with(&Bytes::from_static(b"abc"), Instant::now()));
        assert_eq!(state.size.get(), Some(3));
        state
    }

    #[test]
    fn the_mds_hears_of_a_close_only_if_it_knew_of_the_open() {
        assert!(opened_from_the_cache().close(None, Instant::now()).is_none());
        let mut adopted = opened_from_the_cache();
        adopted.small.end_unadopted();
        assert!(adopted.close(None, Instant::now()).is_some());
        assert!(adopted.claim(Fid::ROOT, Lease::None).is_none());
    }

    #[test]
    fn the_data_and_the_size_go_with_the_lease() {
        let mut state = opened_from_the_cache();
        state.set_lease(Lease::None, Instant::now());
        assert!(state.size.get().is_none() && state.small.data().is_none());
        assert!(!state.open_with(&Bytes::new(), Instant::now()));
    }
}
