//! Who is reading, and the freed blocks that they may still be reading. No I/O.
//!
//! An *era* ends whenever blocks are retired. Those are let go once no reader of that era, or of an
//! earlier one, is left.

use std::collections::{BTreeMap, VecDeque};

use super::chunk::Blocks;

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Era(u64);

#[derive(Default)]
pub(super) struct Readers {
    era: Era,
    /// How many of the readers began in each era.
    counts: BTreeMap<Era, usize>,
    retired: VecDeque<(Era, Vec<Blocks>)>,
}

impl Readers {
    pub(super) fn begin(&mut self) -> Era {
        *self.counts.entry(self.era).or_default() += 1;
        self.era
    }

    /// Returns whether that was the last reader of its era.
    pub(super) fn end(&mut self, era: Era) -> bool {
        let count = self.counts.get_mut(&era).expect("counted when it began");
        *count -= 1;
        let was_last = *count == 0;
        if was_last {
            self.counts.remove(&era);
        }
        was_last
    }

    pub(super) fn retire(&mut self, runs: Vec<Blocks>) {
        self.retired.push_back((self.era, runs));
        self.era.0 += 1;
    }

    /// The oldest retired blocks, if no reader can know of them.
    pub(super) fn pop_unread(&mut self) -> Option<Vec<Blocks>> {
        let oldest_reader = self.counts.first_key_value().map_or(Era(u64::MAX), |(era, _)| *era);
        self.retired.pop_front_if(|(era, _)| *era < oldest_reader).map(|(_, runs)| runs)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retired_blocks_wait_for_all_earlier_readers_and_no_later_one() {
        let mut readers = Readers::default();
        let first = readers.begin();
        let second = readers.begin();
        readers.retire(vec![0..1, 2..3]);
        let later = readers.begin();
        readers.retire(vec![4..5, 6..7]);

        assert!(!readers.end(first));
        assert_eq!(readers.pop_unread(), None);
        assert!(readers.end(second));
        assert_eq!(readers.pop_unread(), Some(vec![0..1, 2..3]));
        assert_eq!(readers.pop_unread(), None);
        assert!(readers.end(later));
        assert_eq!(readers.pop_unread(), Some(vec![4..5, 6..7]));
    }

    #[test]
    fn an_old_reader_holds_back_what_later_eras_retire() {
        let mut readers = Readers::default();
        let old = readers.begin();
        readers.retire(Vec::new());
        let young = readers.begin();
        readers.retire(vec![0..1, 2..3]);
        readers.end(young);
        assert_eq!(readers.pop_unread(), None);
        readers.end(old);
        assert_eq!(std::iter::from_fn(|| readers.pop_unread()).flatten().count(), 2);
    }
}
