//! Giving out an MDT's FIDs. The rows learn of one when it is used, so the next incarnation may give out the others again.

use std::cell::Cell;
use std::ops::Range;

use sheen_proto::layout::Layout;
use sheen_proto::{Fid, FidSequences, MdtIndex, Result};

use super::Placement;
use crate::metadata::mdt::rows::Counters;

pub(crate) struct Fids {
    pub(crate) mdt: MdtIndex,
    pub(super) incarnation: u64,
    next_file: Cell<Fid>,
    next_object: Cell<Fid>,
}

fn take(counter: &Cell<Fid>, count: u16) -> Fid {
    let mut next = counter.get();
    let first = next.take(count);
    counter.set(next);
    first
}

impl Fids {
    pub(crate) fn new(mdt: MdtIndex, counters: &Counters) -> Self {
        let Counters { incarnation, next_file, next_object, .. } = *counters;
        Self { mdt, incarnation, next_file: next_file.into(), next_object: next_object.into() }
    }

    pub(super) fn file(&self) -> Fid {
        take(&self.next_file, 1)
    }

    /// FIDs for a session's log.
    pub(crate) fn range(&self, count: u16) -> Range<Fid> {
        take(&self.next_file, count)..self.next_file.get()
    }

    pub(super) fn has_issued(&self, fid: Fid) -> bool {
        fid == Fid::ROOT || (fid.ver == 0 && (Fid::first_file(self.mdt)..self.next_file.get()).contains(&fid))
    }

    /// A layout of new objects.
    pub(crate) fn layout(&self, Placement { stripe_size, osts, pool }: Placement) -> Result<Layout> {
        let first = take(&self.next_object, osts.len().try_into().unwrap_or(u16::MAX));
        Ok(Layout::new(stripe_size, osts, first)?.in_pool(pool))
    }
}
