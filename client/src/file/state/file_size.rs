//! What this client knows of a file's size without asking. The caller has it forget when the caching lease ends.

use std::ops::Range;

#[derive(Default)]
pub(crate) struct FileSize {
    /// Under a caching lease, the file's size apart from this client's writes since, if known.
    base: Option<u64>,
    /// The end of the furthest of those writes.
    written_end: u64,
    /// Whether a file of that size is known to have no holes, so that its size gives its space.
    dense: bool,
}

impl FileSize {
    pub(crate) fn get(&self) -> Option<u64> {
        self.base.map(|base| base.max(self.written_end))
    }

    /// The size, if the file has no holes.
    pub(crate) fn if_dense(&self) -> Option<u64> {
        self.get().filter(|_| self.dense)
    }

    pub(crate) fn written_end(&self) -> u64 {
        self.written_end
    }

    /// What came with a grant is no newer than a size that is known already.
    pub(crate) fn learn_from_grant(&mut self, size: u64, allocated: u64) {
        if self.base.is_none() {
            self.base = Some(size);
            self.dense = allocated >= size;
        }
    }

    pub(crate) fn learn_from_objects(&mut self, size: u64, allocated: u64) {
        self.base = Some(size);
        self.dense = allocated >= size && self.written_end <= size;
    }

    /// All of a small file's data is at hand.
    pub(crate) fn learn_from_data(&mut self, len: usize) {
        self.base = Some(len as u64);
        self.dense = true;
    }

    pub(crate) fn note_write(&mut self, bytes: Range<u64>) {
        self.dense &= self.get().is_some_and(|size| bytes.start <= size);
        self.grow_to(bytes.end);
    }

    pub(crate) fn grow_to(&mut self, size: u64) {
        self.written_end = self.written_end.max(size);
    }

    /// The file may have holes from now on.
    pub(crate) fn note_sparse(&mut self) {
        self.dense = false;
    }

    /// Others may have changed the file, but this client's writes still stand.
    pub(crate) fn forget_base(&mut self) {
        self.base = None;
    }

    pub(crate) fn forget(&mut self) {
        self.base = None;
        self.written_end = 0;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_write_past_the_end_leaves_a_hole() {
        let mut size = FileSize::default();
        size.learn_from_grant(10, 4096);
        size.note_write(10..20);
        assert_eq!(size.if_dense(), Some(20));
        size.note_write(21..30);
        assert_eq!(size.if_dense(), None);
        assert_eq!(size.get(), Some(30));
    }

    #[test]
    fn own_writes_alone_give_no_size_but_count_once_there_is_one() {
        let mut size = FileSize::default();
        size.note_write(0..50);
        assert_eq!(size.get(), None);
        size.learn_from_objects(40, 4096);
        size.learn_from_grant(90, 4096);
        assert_eq!(size.get(), Some(50));
        size.forget();
        size.learn_from_grant(5, 0);
        assert_eq!(size.get(), Some(5));
    }
}
