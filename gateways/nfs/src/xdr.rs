//! XDR (RFC 4506). Neither direction copies file data.
#![expect(missing_docs, reason = "each method reads or writes the type that it is named after")]

use bytes::{Buf, Bytes};

use crate::protocol::{Result, Status};

/// What is left of a message. Nothing is allocated for a length that it merely claims.
#[derive(Clone, Debug)]
pub struct Reader(pub Bytes);

impl Reader {
    pub fn u32(&mut self) -> Result<u32> {
        self.0.try_get_u32().map_err(|_| Status::Badxdr)
    }

    pub fn u64(&mut self) -> Result<u64> {
        self.0.try_get_u64().map_err(|_| Status::Badxdr)
    }

    pub fn size(&mut self) -> Result<usize> {
        self.u32().map(|size| size as usize)
    }

    pub fn bool(&mut self) -> Result<bool> {
        self.below(2).map(|value| value == 1)
    }

    /// An enumeration that counts from 0, or a length with a limit.
    pub fn below(&mut self, bound: u32) -> Result<u32> {
        Some(self.u32()?).filter(|value| *value < bound).ok_or(Status::Badxdr)
    }

    pub fn fixed<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        self.0.try_copy_to_slice(&mut bytes).map(|()| bytes).map_err(|_| Status::Badxdr)
    }

    /// It shares the memory of the whole message, so copy what is to be kept.
    pub fn opaque(&mut self, limit: usize) -> Result<Bytes> {
        let len = self.size()?;
        Status::Badxdr.unless(len <= limit && len.next_multiple_of(4) <= self.0.len())?;
        Ok(self.0.split_to(len.next_multiple_of(4)).slice(..len))
    }

    /// The bits from 127 on all count as that one, which stands for nothing.
    pub fn bitmap(&mut self) -> Result<u128> {
        let mut bits = 0;
        for word in 0..self.u32()? {
            let value = u128::from(self.u32()?);
            bits |= if word < 4 { value << (32 * word) } else { u128::from(value != 0) << 127 };
        }
        Ok(bits)
    }
}

/// A message, with file data spliced into it.
#[derive(Clone, Debug, Default)]
pub struct Writer {
    bytes: Vec<u8>,
    /// Each comes before that byte.
    splices: Vec<(usize, Bytes)>,
}

/// A place in a [`Writer`].
#[derive(Clone, Copy)]
pub(crate) struct Placeholder(usize, usize);

impl Writer {
    pub fn u32(&mut self, value: u32) -> &mut Self {
        self.fixed(&value.to_be_bytes())
    }

    pub fn u64(&mut self, value: u64) -> &mut Self {
        self.fixed(&value.to_be_bytes())
    }

    pub fn size(&mut self, size: usize) -> &mut Self {
        self.u32(size.try_into().unwrap_or(u32::MAX))
    }

    pub fn bool(&mut self, value: bool) -> &mut Self {
        self.u32(value.into())
    }

    pub fn fixed(&mut self, bytes: &[u8]) -> &mut Self {
        self.bytes.extend_from_slice(bytes);
        self
    }

    fn pad(&mut self, len: usize) -> &mut Self {
        self.fixed(&[0; 3][..len.next_multiple_of(4) - len])
    }

    pub fn opaque(&mut self, bytes: &[u8]) -> &mut Self {
        self.size(bytes.len()).fixed(bytes).pad(bytes.len())
    }

    /// Opaque data that is sent from where it is.
    pub(crate) fn spliced(&mut self, parts: Vec<Bytes>) -> &mut Self {
        let len = parts.iter().map(Bytes::len).sum();
        let at = self.size(len).bytes.len();
        self.splices.extend(parts.into_iter().map(|part| (at, part)));
        self.pad(len)
    }

    /// Opaque data that is itself XDR.
    pub fn nested(&mut self, fill: impl FnOnce(&mut Self)) -> &mut Self {
        let length = self.reserve();
        let before = self.bytes.len();
        fill(self);
        self.patch(length, u32::try_from(self.bytes.len() - before).unwrap_or(u32::MAX));
        self
    }

    pub fn bitmap(&mut self, bits: u128) -> &mut Self {
        let words = (128 - bits.leading_zeros()).div_ceil(32);
        self.u32(words);
        bits.to_be_bytes().rchunks(4).take(words as usize).fold(self, |out, word| out.fixed(word))
    }

    pub(crate) fn mark(&self) -> Placeholder {
        Placeholder(self.bytes.len(), self.splices.len())
    }

    /// Leaves room for a number.
    pub(crate) fn reserve(&mut self) -> Placeholder {
        let mark = self.mark();
        self.u32(0);
        mark
    }

    pub(crate) fn patch(&mut self, Placeholder(at, _): Placeholder, value: u32) {
        self.bytes[at..at + 4].copy_from_slice(&value.to_be_bytes());
    }

    pub(crate) fn rewind(&mut self, Placeholder(bytes, splices): Placeholder) {
        self.bytes.truncate(bytes);
        self.splices.truncate(splices);
    }

    pub fn byte_count(&self) -> usize {
        self.bytes.len() + self.splices.iter().map(|(_, part)| part.len()).sum::<usize>()
    }

    /// The message, in order.
    pub fn parts(&self) -> impl Iterator<Item = &[u8]> {
        let cuts = || self.splices.iter().map(|(at, _)| *at);
        let own = [0].into_iter().chain(cuts()).zip(cuts().chain([self.bytes.len()]));
        let spliced = self.splices.iter().map(|(_, part)| &part[..]).chain([&[][..]]);
        own.zip(spliced)
            .flat_map(|((start, end), part)| [&self.bytes[start..end], part])
            .filter(|part| !part.is_empty())
    }

    pub fn to_vec(&self) -> Vec<u8> {
        self.parts().collect::<Vec<_>>().concat()
    }
}
