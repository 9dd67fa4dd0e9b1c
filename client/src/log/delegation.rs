//! What the MDS has delegated to a session, as far as the session still uses that. No I/O.
//!
//! It is always safe to give an inode up: its changes are then requests.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::Duration;

use sheen_proto::Fid;
use sheen_proto::mds::log::{MAX_VICTIMS, Purpose, Rights};
use tokio::time::Instant;

/// A directory that was refused is not asked for again for this long.
const PAUSE: Duration = Duration::from_millis(100);
/// A request asks for this many victims for each removal since the last. Other clients have to forget those.
const GROWTH: u16 = 4;

/// What may be logged of an inode.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Delegated {
    /// Its removal.
    Victim,
    /// That, and changes of its names.
    Directory(Rights),
    /// All that is done to it. The log has made and opened it, and no request has concerned it.
    NewFile,
    /// The same, but its attributes have to be durable when they are set, as it has been stored or synced.
    SyncedFile,
}

pub(crate) struct Delegation {
    inodes: BTreeMap<Fid, Delegated>,
    is_held: bool,
    fids: Range<Fid>,
    removals: u16,
    refused: BTreeMap<Fid, Instant>,
    /// The directories whose times the kernel drops by itself, but only when the call that has changed them next runs.
    unrecalled: BTreeSet<Fid>,
}

impl Default for Delegation {
    fn default() -> Self {
        Self {
            inodes: BTreeMap::new(),
            is_held: false,
            fids: Fid::ROOT..Fid::ROOT,
            removals: 0,
            refused: BTreeMap::new(),
            unrecalled: BTreeSet::new(),
        }
    }
}

impl Delegation {
    pub(crate) fn is_held(&self) -> bool {
        self.is_held
    }

    pub(crate) fn of(&self, fid: Fid) -> Option<Delegated> {
        self.inodes.get(&fid).copied()
    }

    pub(crate) fn rights(&self, directory: Fid) -> Option<Rights> {
        if let Delegated::Directory(rights) = self.of(directory)? { Some(rights) } else { None }
    }

    pub(crate) fn is_logged_open(&self, fid: Fid) -> bool {
        matches!(self.of(fid), Some(Delegated::NewFile | Delegated::SyncedFile))
    }

    pub(crate) fn set(&mut self, fid: Fid, delegated: Delegated) {
        self.is_held = true;
        self.inodes.insert(fid, delegated);
    }

    pub(crate) fn add_victim(&mut self, fid: Fid) {
        self.inodes.entry(fid).or_insert(Delegated::Victim);
    }

    pub(crate) fn note_sync(&mut self, fid: Fid) {
        if self.of(fid) == Some(Delegated::NewFile) {
            self.set(fid, Delegated::SyncedFile);
        }
    }

    pub(crate) fn give_up(&mut self, fid: Fid) {
        self.inodes.remove(&fid);
    }

    /// Returns whether the recall of a directory's attributes can wait until the delegation ends.
    pub(crate) fn defer_recall(&mut self, directory: Fid) -> bool {
        self.unrecalled.extend(self.is_held.then_some(directory));
        self.is_held
    }

    /// The caller recalls the attributes of an inode that it has removed.
    pub(crate) fn cancel_recall(&mut self, fid: Fid) {
        self.unrecalled.remove(&fid);
    }

    /// Returns the recalls that have been deferred. The FIDs stay the session's.
    pub(crate) fn end(&mut self) -> Vec<Fid> {
        self.inodes = BTreeMap::new();
        self.is_held = false;
        std::mem::take(&mut self.unrecalled).into_iter().collect()
    }

    pub(crate) fn take_fid(&mut self) -> Option<Fid> {
        let fid = Some(self.fids.start).filter(|_| !self.fids.is_empty())?;
        self.fids.start.oid += 1;
        Some(fid)
    }

    /// The MDS knows only of the FIDs that have been committed, and its answers come in any order.
    pub(crate) fn learn_fids(&mut self, fids: Range<Fid>) {
        if self.fids.is_empty() && self.fids.end < fids.end && fids.start.seq == fids.end.seq {
            self.fids = fids;
        }
    }

    pub(crate) fn note_removal(&mut self) {
        self.removals = self.removals.saturating_add(1);
    }

    pub(crate) fn making(&self) -> Purpose {
        Purpose::Make { spent: self.fids.is_empty().then_some(self.fids.end) }
    }

    pub(crate) fn removing(&mut self) -> Purpose {
        Purpose::Remove { others: std::mem::take(&mut self.removals).saturating_mul(GROWTH).min(MAX_VICTIMS) }
    }

    pub(crate) fn note_refusal(&mut self, directory: Fid, now: Instant) {
        self.refused.insert(directory, now + PAUSE);
        if self.refused.len().is_power_of_two() {
            self.refused.retain(|_, end| *end > now);
        }
    }

    pub(crate) fn was_refused(&self, directory: Fid, now: Instant) -> bool {
        self.refused.get(&directory).is_some_and(|end| *end > now)
    }
}
