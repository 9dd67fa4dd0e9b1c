//! This client's copy of a file that lives in its inode. A change never takes it past the MDS's limit.

use bytes::{Bytes, BytesMut};

#[derive(Default)]
pub(crate) struct Small {
    /// Only under a caching lease.
    data: Option<Bytes>,
    limit: u32,
    /// Whether the data has changed since it was stored.
    dirty: bool,
    /// Whether the file is open without the MDS knowing.
    unadopted: bool,
}

impl Small {
    pub(crate) fn data(&self) -> Option<&Bytes> {
        self.data.as_ref()
    }

    /// The data, if it has to be stored.
    pub(crate) fn unstored(&self) -> Option<&Bytes> {
        self.data().filter(|_| self.dirty)
    }

    pub(crate) fn is_dirty(&self) -> bool {
        self.dirty
    }

    pub(crate) fn limit(&self) -> u64 {
        self.limit.into()
    }

    pub(crate) fn set_limit(&mut self, limit: u32) {
        self.limit = limit;
    }

    pub(crate) fn keep(&mut self, data: Bytes) {
        self.data = Some(data);
    }

    /// Makes the data at least `size` long and changes it, if it is at hand and `size` is within the limit. Returns its
    /// new length.
    pub(crate) fn change(&mut self, size: u64, change: impl FnOnce(&mut [u8])) -> Option<usize> {
        let fits = size <= self.limit();
        let mut data = BytesMut::from(self.data.take_if(|_| fits)?);
        data.resize(data.len().max(size.try_into().expect("within the limit")), 0);
        change(&mut data);
        let len = data.len();
        self.data = Some(data.freeze());
        self.dirty = true;
        Some(len)
    }

    /// The changes have been stored, or reported as lost.
    pub(crate) fn note_settled(&mut self) {
        self.dirty = false;
    }

    pub(crate) fn drop_data(&mut self) {
        self.data = None;
    }

    /// Drops the data, unless it holds changes that are nowhere else.
    pub(crate) fn drop_clean_data(&mut self) {
        self.data.take_if(|_| !self.dirty);
    }

    pub(crate) fn is_unadopted(&self) -> bool {
        self.unadopted
    }

    /// The file has been opened from the session's cache.
    pub(crate) fn note_unadopted(&mut self) {
        self.unadopted = true;
    }

    /// The MDS knows of the open now, or no longer needs to. Returns whether it did not before.
    pub(crate) fn end_unadopted(&mut self) -> bool {
        std::mem::take(&mut self.unadopted)
    }

    /// Drops what the session's watch and lease have vouched for.
    pub(crate) fn forget(&mut self) {
        self.unadopted = false;
        self.drop_clean_data();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn small() -> Small {
        let mut small = Small::default();
        small.set_limit(4);
        small.keep(Bytes::from_static(b"ab"));
        small
    }

    #[test]
    fn a_change_pads_with_zeros_and_stays_within_the_limit() {
        let mut small = small();
        assert_eq!(small.change(5, |data| data.fill(1)), None);
        assert_eq!(small.unstored(), None);
        assert_eq!(small.change(4, |data| data[3] = b'd'), Some(4));
        assert_eq!(small.change(1, |data| data[0] = b'A'), Some(4));
        assert_eq!(small.unstored(), Some(&Bytes::from_static(b"Ab\0d")));
    }

    #[test]
    fn a_suspension_keeps_only_data_that_is_nowhere_else() {
        let mut small = small();
        small.change(1, |data| data[0] = 0);
        small.forget();
        assert!(small.data().is_some());
        small.note_settled();
        small.forget();
        assert_eq!(small.data(), None);
    }
}
