//! The two grids over an object, and the checksums that follow the finer one.
//!
//! A *checksum block* is an aligned 4 KiB of an object, and a *chunk* an aligned 1 MiB. A read or a write
//! stays within one chunk, and carries one CRC32C for its part of each checksum block that it touches.

use std::ops::Range;

use serde::{Deserialize, Serialize};

/// Bytes in a checksum block.
pub const CHECKSUM_BLOCK: usize = sheen_hw::BLOCK;
/// Bytes in a chunk.
pub const CHUNK: usize = 1 << 20;

/// A range of bytes within one chunk of an object.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Span {
    /// The chunk's number.
    pub chunk: u64,
    /// Offsets from the start of the chunk.
    pub bytes: Range<usize>,
}

impl Span {
    /// The first `len` bytes from `object_offset`, or as many as the chunk has left.
    #[expect(clippy::cast_possible_truncation, reason = "both casts are of values up to CHUNK")]
    pub fn starting_at(object_offset: u64, len: u64) -> Self {
        let start = (object_offset % CHUNK as u64) as usize;
        Self {
            chunk: object_offset / CHUNK as u64,
            bytes: start..CHUNK.min(start + len.min(CHUNK as u64) as usize),
        }
    }

    /// Whether the span is not empty, and lies within its chunk and the largest file.
    pub fn is_valid(&self) -> bool {
        !self.bytes.is_empty()
            && self.bytes.end <= CHUNK
            && self.chunk <= crate::inode::MAX_FILE_SIZE / CHUNK as u64
    }

    /// The offset in the object just past the span.
    pub fn object_end(&self) -> u64 {
        self.chunk * CHUNK as u64 + self.bytes.end as u64
    }
}

/// The numbers of the checksum blocks that `bytes` touches.
pub fn checksum_blocks(bytes: &Range<usize>) -> Range<usize> {
    bytes.start / CHECKSUM_BLOCK..if bytes.is_empty() {
        bytes.start / CHECKSUM_BLOCK
    } else {
        bytes.end.div_ceil(CHECKSUM_BLOCK)
    }
}

/// `bytes`, rounded up to whole checksum blocks.
pub fn whole_checksum_blocks(bytes: u64) -> u64 {
    bytes.div_ceil(CHECKSUM_BLOCK as u64).saturating_mul(CHECKSUM_BLOCK as u64)
}

/// Where each of `ranges` lies in a buffer that has a block for each checksum block of each, in turn.
pub fn packed<'a>(ranges: impl IntoIterator<Item = &'a Range<usize>>) -> impl Iterator<Item = Range<usize>> {
    ranges.into_iter().scan(0, |used: &mut usize, bytes| {
        let start = used.next_multiple_of(CHECKSUM_BLOCK) + bytes.start % CHECKSUM_BLOCK;
        *used = start + bytes.len();
        Some(start..*used)
    })
}

/// The part of `bytes` that lies in `checksum_block`.
pub fn part(bytes: &Range<usize>, checksum_block: usize) -> Range<usize> {
    intersect(bytes, &(checksum_block * CHECKSUM_BLOCK..(checksum_block + 1) * CHECKSUM_BLOCK))
}

/// What two ranges share, which may be empty.
pub fn intersect(a: &Range<usize>, b: &Range<usize>) -> Range<usize> {
    let start = a.start.max(b.start);
    start..a.end.min(b.end).max(start)
}

/// The CRC32C of `bytes`.
pub fn crc(bytes: &[u8]) -> u32 {
    crc_fast::crc32_iscsi(bytes)
}

/// A list of checksums, encoded at four bytes each where `postcard` would mostly take five.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Checksums(pub Vec<[u8; 4]>);

impl Checksums {
    /// The checksum of each checksum block's part of `data`, which starts `start` bytes into a chunk.
    pub fn of(start: usize, data: &[u8]) -> Self {
        let (head, rest) =
            data.split_at(data.len().min((CHECKSUM_BLOCK - start % CHECKSUM_BLOCK) % CHECKSUM_BLOCK));
        let mut sums = Vec::with_capacity(1 + rest.len().div_ceil(CHECKSUM_BLOCK));
        for part in [head, rest] {
            sheen_hw::crc_of_blocks(part, |sum| sums.push(sum.to_le_bytes()));
        }
        Self(sums)
    }

    /// Whether these are exactly the checksums of `data`.
    pub fn verify(&self, start: usize, data: &[u8]) -> bool {
        Self::of(start, data) == *self
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn checksums_are_crc32c_on_the_objects_grid() {
        assert_eq!(crc(b"123456789"), 0xe306_9283);
        let data: Vec<u8> = (0..=250).cycle().take(CHECKSUM_BLOCK + 10).collect();
        let expected = [crc(&data[..6]), crc(&data[6..CHECKSUM_BLOCK + 6]), crc(&data[CHECKSUM_BLOCK + 6..])];
        assert_eq!(Checksums::of(3 * CHECKSUM_BLOCK - 6, &data).0, expected.map(u32::to_le_bytes));
        assert!(!Checksums::default().verify(0, &data));
        assert_eq!((Checksums::of(5, &[]).0.len(), checksum_blocks(&(5..5)).len()), (0, 0));
    }
}
