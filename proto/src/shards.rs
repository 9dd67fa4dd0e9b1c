//! Directories over several MDTs.
//!
//! A *shard* is a directory inode that holds the names which hash to it. The first shard is the directory
//! itself, and the others have no name. A new file lives on the MDT of its shard.

use serde::{Deserialize, Serialize};

use crate::{Fid, MdtIndex};

/// The most shards of one directory.
pub const MAX_SHARDS: u16 = 256;
/// The cursors of one shard lie below 2 to this power.
pub const CURSOR_BITS: u32 = 48;

/// Where a new directory is to be.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ShardSpec {
    /// Over how many MDTs its names are hashed: from 1 to 256. It gets fewer if fewer are usable.
    pub count: u16,
    /// The MDT of the first shard. Further shards take the following MDTs. Without one, the MDTs take turns.
    pub first_mdt: Option<MdtIndex>,
}

impl ShardSpec {
    /// The count that means every MDT.
    pub const ALL: u16 = MAX_SHARDS;

    /// `count` shards, from `first_mdt` on.
    pub fn new(count: u16, first_mdt: Option<MdtIndex>) -> Self {
        Self { count, first_mdt }
    }
}

/// How a directory is spread over the MDTs.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Sharding {
    /// Its shards, starting with itself. They never change.
    pub shards: Vec<Fid>,
    /// Where its new subdirectories go.
    pub default: Option<ShardSpec>,
}

impl Sharding {
    /// A directory of these shards.
    pub fn new(shards: Vec<Fid>, default: Option<ShardSpec>) -> Self {
        Self { shards, default }
    }
}

/// The shard that holds `name`, unless there are none.
pub fn shard_of(shards: &[Fid], name: &[u8]) -> Option<Fid> {
    if shards.len() < 2 {
        return shards.first().copied();
    }
    let hash = u64::from_le_bytes(*blake3::hash(name).as_bytes().first_chunk()?);
    shards.get(usize::try_from(hash % shards.len() as u64).ok()?).copied()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::FidSequences;

    #[test]
    fn the_hash_is_even_and_never_changes() {
        let shards = [0, 1, 2, 3].map(|mdt| Fid::first_file(MdtIndex(mdt)));
        let mut tally = [0u32; 4];
        let index = |name: &[u8]| usize::from(shard_of(&shards, name).unwrap().mdt().0);
        (0..40_000).for_each(|number| tally[index(format!("f.{number}").as_bytes())] += 1);
        assert!(tally.iter().all(|count| count.abs_diff(10_000) < 400), "{tally:?}");
        // The BLAKE3 hashes of these start with the bytes 0xaf, 0x17 and 0x64.
        assert_eq!([&b""[..], b"a", b"abc"].map(index), [3, 3, 0]);
    }
}
