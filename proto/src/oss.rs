//! Requests to an OST.

use std::ops::Range;
use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::capability::Capability;
use crate::checksum_block::{CHECKSUM_BLOCK, Checksums, Span};
use crate::key::Rank;
use crate::{Fid, RequestId, SessionId, Timestamp, requests, scrub, snapshot};

/// A write shorter than this travels in its request. It cannot hold a whole checksum block, so no aligned
/// payload is ever copied out of a message.
pub const INLINE_BELOW: usize = CHECKSUM_BLOCK;
/// How long a space grant lasts after the request that renewed it.
pub const GRANT_LIFETIME: Duration = Duration::from_secs(10);

requests! {
    /// A request to an OST.
    #[derive(Clone, Debug, Serialize, Deserialize)]
    pub enum Request {
        /// Reads `span` of one of a file's objects into the request's bulk buffer.
        Read { capability: Capability, stripe: u16, span: Span } -> ReadReply;
        /// Writes to one chunk of an object. It is answered once that is durable.
        Write {
            /// Makes a retry safe.
            id: RequestId,
            /// The sender's right to write.
            capability: Capability,
            /// Which of the file's objects.
            stripe: u16,
            /// Which chunk of it.
            chunk: u64,
            /// What is written, with no byte twice. The data is [`packed`](crate::checksum_block::packed), into at most
            /// a chunk's worth of blocks, and starts with the first byte of the first part.
            parts: Vec<Part>,
            /// What it does to the object's size, and to the bytes that it covers.
            mode: WriteMode,
            /// When the application wrote, for the file's mtime.
            stamp: Timestamp,
            /// How much the sender holds in write-behind for this OST.
            buffered_bytes: u64,
            /// The data if it is short, else empty and in the bulk buffer.
            inline: Bytes,
        } -> WriteReply;
        /// Asks for an object's size and stamp.
        Stat { capability: Capability, stripe: u16 } -> ObjectStat;
        /// Asks for a new grant, in bytes.
        Grant { capability: Capability, buffered_bytes: u64 } -> u64;
        /// Makes a hole of the end of `bytes`, and grows the object to at least `size`. It is answered once that is
        /// durable, by where what is still to do ends.
        Punch {
            id: RequestId,
            capability: Capability,
            stripe: u16,
            bytes: Range<u64>,
            size: u64,
            stamp: Timestamp,
        } -> u64;
        /// Looks for `what` in an object, from an offset on.
        Search { capability: Capability, stripe: u16, from: u64, what: Seek } -> Sought;
        /// Verifies and repairs some chunks from `from` on.
        Scrub { from: scrub::Cursor } -> scrub::Step;
        /// Asks how many bytes each snapshot holds.
        Retained -> snapshot::Retained;
        /// Servers only: waits until every change of an epoch before the sender's is on all replicas.
        Seal -> ();
        /// Servers only: asks for the first FID of each MDT that was not lost with an earlier device, if any was.
        Losses -> Vec<Fid>;
        /// Servers only: as [`Stat`]. The reply also says where the object's data ends, staged or not. An object that is
        /// known to have been `made`, and is not there, is lost.
        Inspect { object: Fid, made: bool } -> (ObjectStat, u64);
        /// Servers only: lists the objects within a range, the first `limit` or fewer. Of a snapshot, it lists
        /// only the first.
        List { objects: Range<Fid>, limit: u16 } -> ObjectListing;
        /// Servers only: sets the size and the parent of `object`, and refuses writes of older generations from then on.
        /// `made` is as for [`Inspect`].
        Truncate { object: Fid, parent: Parent, size: u64, generation: u32, made: bool } -> ObjectStat;
        /// Servers only: frees `object`, and refuses it `until` every capability has expired.
        Destroy { object: Fid, until: Timestamp } -> ();
        /// Servers only: durably refuses all further requests of `session`.
        Fence { session: SessionId } -> ();
    }
}

impl Request {
    /// The least key that may ask for it.
    pub fn needs(&self) -> Rank {
        match self {
            Self::Read(_)
            | Self::Write(_)
            | Self::Stat(_)
            | Self::Grant(_)
            | Self::Punch(_)
            | Self::Search(_)
            | Self::Retained(_) => Rank::User,
            Self::Scrub(_) => Rank::Admin,
            Self::Seal(_)
            | Self::Losses(_)
            | Self::Inspect(_)
            | Self::List(_)
            | Self::Truncate(_)
            | Self::Destroy(_)
            | Self::Fence(_) => Rank::Server,
        }
    }
}

/// The file that an object belongs to, with enough of its layout to rebuild that.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Parent {
    /// The file.
    pub file: Fid,
    /// Which of its stripes the object is.
    pub stripe: u16,
    /// How many it has.
    pub stripe_count: u16,
    /// Their size.
    pub stripe_size: u32,
}

/// An object that has been written or truncated, and not destroyed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Object {
    /// Its identity.
    pub fid: Fid,
    /// Its file.
    pub parent: Parent,
    /// Its size.
    pub stat: ObjectStat,
    /// The generation of its last truncate.
    pub generation: u32,
}

/// Some of an OST's objects.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ObjectListing {
    /// In order.
    pub objects: Vec<Object>,
    /// Where the rest of the range starts, unless there is none.
    pub next: Option<Fid>,
    /// Whether the first FID of the range was lost with an earlier device, or may lack writes that were.
    pub lost: bool,
}

/// The most data in a masked write, so that its mask fits in the request.
pub const MAX_MASKED: usize = 256 << 10;

/// How a write takes effect.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum WriteMode {
    /// The object's size grows to its end.
    Extending,
    /// The size stays, because bytes that come earlier in the file are still on their way. A reader would take
    /// those for a hole. The writer raises the size with a [`Punch`] once they have landed.
    Staged,
    /// As `Staged`, for one part. Only the bytes that the mask selects are written.
    Masked(Mask),
}

/// A bit for each byte of some data, the lowest first.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mask(Bytes);

impl Mask {
    /// Selects the bytes in which `new` differs from `old`, which is as long.
    pub fn of_changes(old: &[u8], new: &[u8]) -> Self {
        let bits = |(old, new): (&[u8], &[u8])| {
            old.iter().zip(new).rev().fold(0, |bits, (old, new)| bits << 1 | u8::from(old != new))
        };
        Self(old.chunks(8).zip(new.chunks(8)).map(bits).collect())
    }

    /// Whether it selects the byte at `index`.
    pub fn selects(&self, index: usize) -> bool {
        self.0.get(index / 8).is_some_and(|bits| bits >> (index % 8) & 1 == 1)
    }

    /// Whether it selects nothing.
    pub fn is_empty(&self) -> bool {
        self.0.iter().all(|bits| *bits == 0)
    }

    /// Copies the bytes that it selects.
    pub fn apply(&self, source: &[u8], target: &mut [u8]) {
        for (index, (source, target)) in source.iter().zip(target).enumerate() {
            if self.selects(index) {
                *target = *source;
            }
        }
    }
}

/// The answer to a write.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct WriteReply {
    /// The sender's new grant.
    pub granted_bytes: u64,
    /// The object's size, if that is durable on every replica, and else 0.
    pub object_size: u64,
    /// The generation of its last truncate.
    pub generation: u32,
}

/// Some of the bytes of a write.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Part {
    /// Offsets from the start of the chunk.
    pub bytes: Range<usize>,
    /// Computed by the writing client.
    pub checksums: Checksums,
}

/// What to look for in a file. A checksum block that holds any data counts as data.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Seek {
    /// Data.
    Data,
    /// A hole. The end of the file counts as one.
    Hole,
}

/// How far a search got.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Sought {
    /// What was looked for is not before this offset.
    pub offset: u64,
    /// Whether it is right there.
    pub found: bool,
}

/// The answer to a read.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ReadReply {
    /// How many bytes were transferred. The rest of the span holds no data.
    pub len: usize,
    /// The checksums of those bytes.
    pub checksums: Checksums,
    /// The object's size. Staged data may lie past it.
    pub object_size: u64,
    /// The generation of its last truncate. In a snapshot it is 0.
    pub generation: u32,
}

/// What an object, or all of a file's objects together, know of the file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ObjectStat {
    /// The length in bytes.
    pub size: u64,
    /// The bytes of the blocks that hold the data.
    pub allocated: u64,
    /// The highest stamp of any write.
    pub stamp: Timestamp,
}

impl ObjectStat {
    /// The file's size and stamp, given those of each object of `layout` in order.
    pub fn of_file(layout: &crate::layout::Layout, objects: &[Self]) -> Self {
        (0..).zip(objects).fold(Self::default(), |file, (stripe, object)| Self {
            size: file.size.max(layout.file_size(stripe, object.size)),
            allocated: file.allocated.saturating_add(object.allocated),
            stamp: file.stamp.max(object.stamp),
        })
    }
}
