//! What is known of the pages that a mount's kernel holds of a file, and their twins.
//!
//! Only pages that are kept can become outdated, and a size bounds their write-back only within its layout generation.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use super::twins::Twins;

#[derive(Default)]
pub(crate) struct Pages {
    /// Whether the MDS knows that this client's kernel keeps some.
    kept: bool,
    /// Of those that were given while another client could write, and this one too.
    twins: Option<Twins>,
    /// Another client may have written since they were stored to, unknown to this one.
    outdated: bool,
    /// How many calls are having them dropped. Each ends with a write-back.
    dropping: usize,
    /// A layout generation, and a size that the file has had in it.
    bound: (u32, u64),
}

impl Pages {
    pub(crate) fn are_kept(&self) -> bool {
        self.kept
    }

    pub(crate) fn note_kept(&mut self) {
        self.kept = true;
    }

    /// The MDS forgets the pages with the last close.
    pub(crate) fn note_closed(&mut self) {
        self.kept = false;
    }

    pub(crate) fn has_twins(&self) -> bool {
        self.twins.is_some()
    }

    /// Notes what the kernel now has at `offset`. The memory counts towards `total_bytes`.
    pub(crate) fn give_twins(&mut self, offset: u64, data: &[u8], total_bytes: &Arc<AtomicUsize>) {
        self.twins.get_or_insert_with(|| Twins::new(total_bytes.clone())).give(offset, data);
    }

    pub(crate) fn twins(&mut self) -> Option<&mut Twins> {
        self.twins.as_mut()
    }

    pub(crate) fn drop_twins(&mut self) {
        self.twins = None;
    }

    pub(crate) fn are_outdated(&self) -> bool {
        self.outdated
    }

    /// Another client may have written during a suspension.
    pub(crate) fn note_contended(&mut self) {
        self.outdated |= self.kept;
    }

    /// The kernel has dropped all that it had before the suspension.
    pub(crate) fn note_refreshed(&mut self) {
        self.outdated = false;
    }

    pub(crate) fn begin_dropping(&mut self) {
        self.dropping += 1;
    }

    pub(crate) fn end_dropping(&mut self) {
        self.dropping -= 1;
    }

    pub(crate) fn are_being_dropped(&self) -> bool {
        self.dropping > 0
    }

    /// A size that the file has had in `generation`, if one that reaches `end` is known.
    pub(crate) fn bound(&self, generation: u32, end: u64) -> Option<u64> {
        let (known_in, size) = self.bound;
        (known_in == generation && end <= size).then_some(size)
    }

    pub(crate) fn learn_bound(&mut self, generation: u32, size: u64) {
        self.bound = (generation, size);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_kept_pages_become_outdated() {
        let mut pages = Pages::default();
        pages.note_contended();
        assert!(!pages.are_outdated());
        pages.note_kept();
        pages.note_contended();
        assert!(pages.are_outdated());
    }

    #[test]
    fn a_truncate_voids_the_bound() {
        let mut pages = Pages::default();
        pages.learn_bound(2, 100);
        assert_eq!([pages.bound(2, 100), pages.bound(2, 101), pages.bound(3, 1)], [Some(100), None, None]);
    }
}
