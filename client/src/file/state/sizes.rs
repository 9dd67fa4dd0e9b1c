//! Which objects have yet to be told their size. No I/O.
//!
//! The pieces of a write land in any order. A piece that may overtake an earlier one is *staged*: it leaves its object's
//! size alone, and the size is raised once all before it have landed. So no reader takes a gap for a hole.

use std::collections::BTreeMap;

use sheen_proto::layout::Layout;

/// For some stripes, a size of the object.
pub(crate) type ObjectSizes = BTreeMap<u16, u64>;

#[derive(Default)]
pub(crate) struct Sizes {
    /// What the writes that have returned need.
    wanted: ObjectSizes,
    /// The latest generation and size that each object is known to have had.
    known: BTreeMap<u16, (u32, u64)>,
}

impl Sizes {
    pub(crate) fn is_settled(&self) -> bool {
        self.wanted.is_empty()
    }

    pub(crate) fn want(&mut self, stripe: u16, size: u64) {
        let wanted = self.wanted.entry(stripe).or_default();
        *wanted = size.max(*wanted);
    }

    pub(crate) fn wanted(&self) -> ObjectSizes {
        self.wanted.clone()
    }

    /// Those of `earlier` that no failure has withdrawn.
    pub(crate) fn still_wanted(&self, earlier: &ObjectSizes) -> ObjectSizes {
        let remaining = |(stripe, size): (&u16, &u64)| Some((*stripe, *size.min(self.wanted.get(stripe)?)));
        earlier.iter().filter_map(remaining).collect()
    }

    pub(crate) fn settle(&mut self, raised: &ObjectSizes) {
        self.wanted.retain(|stripe, wanted| raised.get(stripe).is_none_or(|size| size < wanted));
    }

    /// A write that has returned is lost from `offset` on, so the file must not grow past that.
    pub(crate) fn withdraw_from(&mut self, layout: &Layout, offset: u64) {
        for (stripe, wanted) in &mut self.wanted {
            *wanted = layout.object_size(*stripe, offset).min(*wanted);
        }
    }

    pub(crate) fn learn(&mut self, stripe: u16, generation: u32, size: u64) {
        let known = self.known.entry(stripe).or_default();
        *known = (generation, size).max(*known);
    }

    /// Those of `sizes` that the objects are not known to have. Each must have answered a write since it was wanted.
    pub(crate) fn lacking(&self, sizes: &ObjectSizes) -> ObjectSizes {
        let lacks =
            |(stripe, size): &(&u16, &u64)| self.known.get(stripe).map_or(0, |known| known.1) < **size;
        sizes.iter().filter(lacks).map(|(stripe, size)| (*stripe, *size)).collect()
    }
}
