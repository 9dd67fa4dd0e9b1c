//! Keys of the index: a table's letter, then big-endian fields, so that byte order is field order.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use sheen_proto::{Error, Fid, Result};
use smallvec::SmallVec;

/// A key, or the start of some. Only one with a long name takes memory of its own.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Key(pub(crate) SmallVec<[u8; 48]>);

/// `SmallVec` would clone it byte by byte.
impl Clone for Key {
    fn clone(&self) -> Self {
        Self::from_bytes(&self.0)
    }
}

/// Reads a key's fields back in order.
pub struct Fields<'a>(&'a [u8]);

impl Key {
    /// The start of all keys of `table`, which is an ASCII letter.
    pub fn new(table: u8) -> Self {
        Self::from_bytes(&[table])
    }

    pub(crate) fn from_bytes(bytes: &[u8]) -> Self {
        Self(SmallVec::from_slice(bytes))
    }

    /// The keys of every table.
    pub fn all() -> Range<Self> {
        Self::new(0)..Self::new(u8::MAX)
    }

    /// Appends bytes.
    #[must_use]
    pub fn bytes(mut self, bytes: &[u8]) -> Self {
        self.0.extend_from_slice(bytes);
        self
    }

    /// Appends a number.
    #[must_use]
    pub fn u64(self, number: u64) -> Self {
        self.bytes(&number.to_be_bytes())
    }

    /// Appends a wide number.
    #[must_use]
    pub fn u128(self, number: u128) -> Self {
        self.bytes(&number.to_be_bytes())
    }

    /// Appends a FID.
    #[must_use]
    pub fn fid(self, fid: Fid) -> Self {
        self.u128(u128::from(fid.seq) << 64 | u128::from(fid.oid) << 32 | u128::from(fid.ver))
    }

    /// Appends another key, with its table's letter.
    #[must_use]
    pub fn key(self, other: &Self) -> Self {
        self.bytes(&other.0)
    }

    /// The table's letter.
    pub fn table(&self) -> u8 {
        self.0.first().copied().unwrap_or(0)
    }

    /// Every key that starts with this one.
    pub fn and_extensions(self) -> Range<Self> {
        let last = self.0.iter().rposition(|byte| *byte < u8::MAX).expect("a table's letter is below 255");
        let mut end = Self::from_bytes(&self.0[..=last]);
        end.0[last] += 1;
        self..end
    }

    /// The key's bytes after the table's letter.
    pub fn suffix(&self) -> &[u8] {
        self.0.get(1..).unwrap_or_default()
    }

    /// The fields after the table's letter.
    pub fn fields(&self) -> Fields<'_> {
        Fields(self.suffix())
    }
}

impl Fields<'_> {
    fn take<const N: usize>(&mut self) -> Result<[u8; N]> {
        let (field, rest) =
            self.0.split_first_chunk().ok_or_else(|| Error::Io("an index key is too short".into()))?;
        self.0 = rest;
        Ok(*field)
    }

    /// All that is left.
    pub fn rest(&self) -> Vec<u8> {
        self.0.to_vec()
    }

    /// All that is left but for the last `trailing` bytes, as a key.
    pub fn key(&self, trailing: usize) -> Key {
        Key::from_bytes(&self.0[..self.0.len().saturating_sub(trailing)])
    }

    /// The next field, as a number.
    pub fn u64(&mut self) -> Result<u64> {
        self.take().map(u64::from_be_bytes)
    }

    /// The next field, as a wide number.
    pub fn u128(&mut self) -> Result<u128> {
        self.take().map(u128::from_be_bytes)
    }

    /// The next field, as a FID.
    pub fn fid(&mut self) -> Result<Fid> {
        Ok(Fid {
            seq: self.u64()?,
            oid: u32::from_be_bytes(self.take()?),
            ver: u32::from_be_bytes(self.take()?),
        })
    }
}
