//! The CRC32C of each of many blocks.
//!
//! A library takes one block at a time, so it must split that up and merge the parts to keep the CPU busy. Separate
//! blocks need no merging, and their reads from memory overlap.
#![allow(unsafe_code, reason = "the instruction is chosen at run time")]

use crate::BLOCK;

/// Calls `each` with the checksum of every [`BLOCK`] of `data` in turn. The last may be short.
pub fn crc_of_blocks(data: &[u8], mut each: impl FnMut(u32)) {
    #[cfg(target_arch = "x86_64")]
    let data = x86::take_groups(data, &mut each);
    data.chunks(BLOCK).map(crc_fast::crc32_iscsi).for_each(each);
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::_mm_crc32_u64;

    use crate::BLOCK;

    const GROUP: usize = 4;

    /// Returns what is left.
    pub(super) fn take_groups<'a>(data: &'a [u8], each: &mut impl FnMut(u32)) -> &'a [u8] {
        // With these, `crc-fast` takes 64 bytes in an instruction.
        let wide = is_x86_feature_detected!("avx512vl") && is_x86_feature_detected!("vpclmulqdq");
        if wide || !is_x86_feature_detected!("sse4.2") {
            return data;
        }
        let groups = data.as_chunks().0.as_chunks().0;
        // SAFETY: the CPU has SSE 4.2, which is all that the function needs.
        groups.iter().flat_map(|group| unsafe { side_by_side(group) }).for_each(each);
        &data[groups.len() * GROUP * BLOCK..]
    }

    #[target_feature(enable = "sse4.2")]
    #[expect(clippy::cast_possible_truncation, reason = "the instruction leaves the upper half clear")]
    fn side_by_side(blocks: &[[u8; BLOCK]; GROUP]) -> [u32; GROUP] {
        let mut sums = [u64::from(u32::MAX); GROUP];
        for word in 0..BLOCK / 8 {
            for (sum, block) in sums.iter_mut().zip(blocks) {
                *sum = _mm_crc32_u64(*sum, u64::from_le_bytes(block.as_chunks().0[word]));
            }
        }
        sums.map(|sum| !(sum as u32))
    }
}

#[test]
fn each_checksum_is_the_librarys() {
    use rand::{RngExt, SeedableRng};

    let mut data = vec![0u8; 14 * BLOCK];
    rand::rngs::StdRng::seed_from_u64(1).fill(&mut data[..]);
    for len in (0..=13 * BLOCK).step_by(BLOCK / 2) {
        let data = &data[len % 7..][..len];
        let mut sums = Vec::new();
        crc_of_blocks(data, |sum| sums.push(sum));
        assert!(data.chunks(BLOCK).map(crc_fast::crc32_iscsi).eq(sums), "{len} bytes");
    }
}
