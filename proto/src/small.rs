//! The data of a file that lives in its inode.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::Error;
use crate::checksum_block::crc;

/// The most that an inode holds, and what it holds unless a layout says otherwise.
pub const MAX_SMALL: u32 = 64 << 10;

/// A small file's bytes, with the checksum that their writer gave them. Decoding verifies it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "(Bytes, u32)")]
pub struct Contents {
    data: Bytes,
    checksum: u32,
}

impl Contents {
    /// Checksums `data`.
    pub fn new(data: Bytes) -> Self {
        Self { checksum: crc(&data), data }
    }

    /// The bytes.
    pub fn data(&self) -> &Bytes {
        &self.data
    }
}

impl TryFrom<(Bytes, u32)> for Contents {
    type Error = Error;

    fn try_from((data, checksum): (Bytes, u32)) -> Result<Self, Error> {
        Some(Self::new(data))
            .filter(|contents| contents.checksum == checksum)
            .ok_or_else(|| Error::Corrupt("in a small file".into()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{decode, encode};

    #[test]
    fn damaged_contents_do_not_decode() {
        for contents in [Contents::default(), Contents::new(Bytes::from_static(b"some bytes"))] {
            assert_eq!(decode(&encode(&contents)), Ok(contents));
        }
        let mut bytes = encode(&Contents::new(Bytes::from_static(b"some bytes")));
        bytes[3] ^= 1;
        assert!(decode::<Contents>(&bytes).is_err());
    }
}
