//! File identifiers.

use std::fmt;
use std::str::FromStr;

use easy_ext::ext;
use serde::{Deserialize, Serialize};

use crate::{Epoch, Error, MdtIndex};

const FIRST_FILE_SEQUENCE: u64 = 0x2_0000_0400;
const FIRST_OBJECT_SEQUENCE: u64 = 0x4_0000_0000;
/// Each MDT owns 2^20 sequences of each kind.
const SEQUENCE_BITS: u32 = 20;

/// Names a file or an object for ever: a FID is never reused.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Fid {
    /// The sequence, which tells the MDT that made it.
    pub seq: u64,
    /// The number within the sequence.
    pub oid: u32,
    /// Zero for a live file, and else the snapshot that it is in.
    pub ver: u32,
}

impl Fid {
    /// The root directory.
    pub const ROOT: Self = Self { seq: 0x2_0000_0007, oid: 1, ver: 0 };

    /// The directory `/.snapshots`.
    pub const SNAPSHOTS: Self = Self { oid: 2, ..Self::ROOT };

    /// The snapshot that this is in, unless it is live.
    pub fn snapshot(self) -> Option<Epoch> {
        (self.ver > 0).then_some(Epoch(self.ver))
    }

    /// The same file or object in a snapshot, or with epoch 0 the live one.
    #[must_use]
    pub fn at(self, Epoch(ver): Epoch) -> Self {
        Self { ver, ..self }
    }

    /// The live file or object that this is a version of.
    #[must_use]
    pub fn live(self) -> Self {
        Self { ver: 0, ..self }
    }

    /// Whether this is `/.snapshots` or anything below it.
    pub fn is_read_only(self) -> bool {
        self.ver > 0 || self == Self::SNAPSHOTS
    }

    /// The MDT that holds this file.
    pub fn mdt(self) -> MdtIndex {
        MdtIndex(
            u16::try_from(self.seq.saturating_sub(FIRST_FILE_SEQUENCE) >> SEQUENCE_BITS).unwrap_or(u16::MAX),
        )
    }

    /// The live file's inode number, the same on every client. The root's is 1.
    pub fn inode_number(self) -> u64 {
        self.seq.saturating_sub(FIRST_FILE_SEQUENCE - 1) << 32 | u64::from(self.oid)
    }

    /// The inverse of [`Fid::inode_number`].
    #[expect(clippy::cast_possible_truncation, reason = "the low half is the object number")]
    pub fn from_inode_number(number: u64) -> Self {
        let seq = if number >> 32 == 0 { Self::ROOT.seq } else { (number >> 32) + FIRST_FILE_SEQUENCE - 1 };
        Self { seq, oid: number as u32, ver: 0 }
    }
}

/// How MDTs give out FIDs.
#[ext(FidSequences)]
pub impl Fid {
    /// The first FID that `mdt` gives to a file.
    fn first_file(mdt: MdtIndex) -> Self {
        Self { seq: FIRST_FILE_SEQUENCE + (u64::from(mdt.0) << SEQUENCE_BITS), oid: 1, ver: 0 }
    }

    /// The first FID that `mdt` gives to an object.
    fn first_object(mdt: MdtIndex) -> Self {
        Self { seq: FIRST_OBJECT_SEQUENCE + (u64::from(mdt.0) << SEQUENCE_BITS), oid: 1, ver: 0 }
    }

    /// Treats `self` as a counter: takes `count` consecutive FIDs of one sequence, and returns the first.
    fn take(&mut self, count: u16) -> Self {
        if self.oid.checked_add(count.into()).is_none() {
            *self = Self { seq: self.seq + 1, oid: 1, ver: 0 };
        }
        let first = *self;
        self.oid += u32::from(count);
        first
    }

    /// Whether this object was made before the object `later`, by the same MDT.
    fn precedes(self, later: Self) -> bool {
        self < later && self.seq >> SEQUENCE_BITS == later.seq >> SEQUENCE_BITS
    }
}

impl fmt::Display for Fid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "[{:#x}:{:#x}:{:#x}]", self.seq, self.oid, self.ver)
    }
}

impl FromStr for Fid {
    type Err = Error;

    /// The brackets are optional.
    fn from_str(text: &str) -> Result<Self, Error> {
        let bare = text.strip_prefix('[').and_then(|text| text.strip_suffix(']')).unwrap_or(text);
        let number = |field: &str| {
            let digits = field.strip_prefix("0x").or(field.strip_prefix("0X")).unwrap_or(field);
            u64::from_str_radix(digits, 16).ok().filter(|_| !digits.starts_with('+'))
        };
        let parse = || match bare.split(':').map(number).collect::<Option<Vec<_>>>()?[..] {
            [seq, oid, ver] => Some(Self { seq, oid: oid.try_into().ok()?, ver: ver.try_into().ok()? }),
            _ => None,
        };
        parse().ok_or_else(|| Error::invalid(format!("{text:?} is not a FID such as [0x200000400:0x1:0x0]")))
    }
}

impl fmt::Debug for Fid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fid_parses_with_or_without_brackets_and_nothing_else_does() {
        for text in ["[0x200000007:0x1:0x0]", "0x200000007:0x1:0x0", "0X200000007:1:0"] {
            assert_eq!(text.parse(), Ok(Fid::ROOT));
        }
        for text in ["", "[0x1:0x1:0x0", "0x1:0x1", "1:1:0:0", "1:0x100000000:0", "1:+1:0", "1::0", "g:1:0"] {
            assert!(text.parse::<Fid>().is_err(), "{text}");
        }
    }

    #[test]
    fn a_fid_locates_its_mdt_and_survives_as_an_inode_number() {
        assert_eq!(Fid::ROOT.to_string(), "[0x200000007:0x1:0x0]");
        assert_eq!((Fid::ROOT.inode_number(), Fid::from_inode_number(1)), (1, Fid::ROOT));
        for mdt in [0, 1, 1023].map(MdtIndex) {
            let mut next = Fid { oid: u32::MAX - 2, ..Fid::first_file(mdt) };
            let fid = next.take(4);
            assert_eq!((fid.seq, fid.oid, next.oid), (Fid::first_file(mdt).seq + 1, 1, 5));
            assert_eq!((fid.mdt(), Fid::from_inode_number(fid.inode_number())), (mdt, fid));
        }
    }
}
