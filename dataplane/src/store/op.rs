//! The changes that a chain's head decides on, and that every replica then makes alike. No I/O.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use sheen_proto::checksum_block::{CHUNK, Checksums, Span, packed};
use sheen_proto::inode::MAX_FILE_SIZE;
use sheen_proto::oss::Parent;
use sheen_proto::{Epoch, Fid, RequestId, SessionId, Timestamp};

use super::rows::Object;
use super::runs::Run;
use super::sessions::Session;

/// An operation's place in the order that the heads of a chain have made.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Version {
    /// The version of the chain.
    pub(crate) term: u64,
    pub(crate) number: u64,
}

/// When an operation happens, as far as snapshots are concerned.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct EpochStamp {
    pub(crate) epoch: Epoch,
    /// The newest snapshot, or else 0. What the operation replaces is kept if it is older than that.
    pub(crate) newest: Epoch,
}

/// What the head sends with an operation.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Step {
    pub(crate) version: Version,
    /// Every operation up to this one is *settled*: durable on all replicas of the chain.
    pub(crate) floor: Version,
    pub(crate) epoch_stamp: EpochStamp,
    /// The version of the head's map. A replica with an older one may not know that a snapshot is gone.
    pub(crate) map: u64,
}

/// The client's request behind an operation.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Origin {
    pub(crate) id: RequestId,
    pub(crate) parent: Parent,
    pub(crate) generation: u32,
    pub(crate) stamp: Timestamp,
}

/// Why data is written. Format 1 has only the first two.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) enum Source {
    /// It is moved, or copied from another replica.
    Repair,
    /// A client's write, which raises the object's size to its end.
    Extending(Origin),
    /// A client's write that leaves the size alone.
    Staged(Origin),
}

impl Source {
    pub(crate) fn origin(&self) -> Option<&Origin> {
        match self {
            Self::Repair => None,
            Self::Extending(origin) | Self::Staged(origin) => Some(origin),
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Op {
    /// Its data lies packed in a buffer.
    Write {
        object: Fid,
        chunk: u64,
        pieces: Vec<(Run, Checksums)>,
        holes: Vec<Range<usize>>,
        source: Source,
    },
    /// Makes a hole of `bytes`, and grows the object to at least `size`.
    Punch {
        object: Fid,
        bytes: Range<u64>,
        size: u64,
        origin: Origin,
    },
    Truncate {
        object: Fid,
        parent: Parent,
        size: u64,
        generation: u32,
    },
    /// One step towards the truncate of that generation or, with none, of freeing a destroyed object.
    /// In one piece, either would hold the floor for too long.
    Cut {
        object: Fid,
        size: u64,
        generation: Option<u32>,
    },
    /// Leaves a tombstone.
    Destroy {
        object: Fid,
        until: Timestamp,
    },
    Fence {
        session: SessionId,
    },
    /// Gives an object the head's row, and drops its data past that size.
    Restore {
        object: Fid,
        row: Object,
    },
    ClearSessions,
    MergeSessions(Vec<(SessionId, Session)>),
}

/// Bytes of one object, in order, in whichever snapshots.
pub(crate) struct Footprint {
    pub(crate) object: Fid,
    ranges: Vec<Range<u64>>,
}

impl Footprint {
    pub(crate) fn whole(object: Fid) -> Self {
        Self { object: object.live(), ranges: std::iter::once(0..u64::MAX).collect() }
    }

    pub(crate) fn in_chunk(object: Fid, chunk: u64, ranges: impl IntoIterator<Item = Range<usize>>) -> Self {
        let base = chunk * CHUNK as u64;
        let mut ranges: Vec<_> =
            ranges.into_iter().map(|bytes| base + bytes.start as u64..base + bytes.end as u64).collect();
        ranges.sort_unstable_by_key(|bytes| bytes.start);
        Self { object: object.live(), ranges }
    }

    /// Adds the last byte of an object of `size`, if that lies further on.
    pub(super) fn and_last_byte(mut self, size: u64) -> Self {
        if self.ranges.last().is_some_and(|last| last.end < size) {
            self.ranges.push(size - 1..size);
        }
        self
    }

    pub(crate) fn overlaps(&self, other: &Self) -> bool {
        let mut ours = &self.ranges[..];
        let mut theirs = &other.ranges[..];
        while let (true, [a, after_a @ ..], [b, after_b @ ..]) = (self.object == other.object, ours, theirs) {
            match (a.end <= b.start, b.end <= a.start) {
                (true, _) => ours = after_a,
                (_, true) => theirs = after_b,
                _ => return true,
            }
        }
        false
    }
}

impl Op {
    pub(crate) fn origin(&self) -> Option<&Origin> {
        match self {
            Self::Write { source, .. } => source.origin(),
            Self::Punch { origin, .. } => Some(origin),
            _ => None,
        }
    }

    pub(crate) fn pieces(&self) -> &[(Run, Checksums)] {
        if let Self::Write { pieces, .. } = self { pieces } else { &[] }
    }

    /// Gives what it writes its epoch.
    pub(crate) fn date(&mut self, epoch: Epoch) {
        if let Self::Write { pieces, .. } = self {
            pieces.iter_mut().for_each(|(run, _)| run.epoch = epoch);
        }
    }

    /// Whether it only makes one replica like another.
    pub(super) fn is_repair(&self) -> bool {
        matches!(self, Self::Write { source: Source::Repair, .. } | Self::Restore { .. })
    }

    /// Where each piece lies in the buffer.
    pub(crate) fn places(&self) -> impl Iterator<Item = Range<usize>> {
        packed(self.pieces().iter().map(|(run, _)| &run.bytes))
    }

    /// The part of the buffer from the first piece to the last.
    pub(crate) fn payload(&self) -> Range<usize> {
        self.places().reduce(|first, last| first.start..last.end).unwrap_or_default()
    }

    /// What it changes. Operations whose footprints do not overlap may be made in any order.
    pub(crate) fn footprint(&self) -> Option<Footprint> {
        match self {
            Self::Write { object, chunk, pieces, holes, .. } => {
                let ranges = pieces.iter().map(|(run, _)| &run.bytes).chain(holes);
                Some(Footprint::in_chunk(*object, *chunk, ranges.cloned()))
            }
            // Sizes only grow under writes, in whatever order. The last byte orders it against a truncate.
            Self::Punch { object, bytes, size: size @ 1.., .. } if bytes.is_empty() => {
                Some(Footprint { object: object.live(), ranges: std::iter::once(size - 1..*size).collect() })
            }
            Self::Punch { object, .. }
            | Self::Truncate { object, .. }
            | Self::Cut { object, .. }
            | Self::Destroy { object, .. }
            | Self::Restore { object, .. } => Some(Footprint::whole(*object)),
            Self::Fence { .. } | Self::ClearSessions | Self::MergeSessions(_) => None,
        }
    }

    /// What a replica must remember to pass the operation on after a crash. A repair is for one
    /// replica, and is never passed on.
    pub(super) fn logged_op(&self) -> Option<Self> {
        match self {
            &Self::Write { object, chunk, ref pieces, source, .. } if source.origin().is_some() => {
                let pieces = pieces.iter().map(|(run, _)| (run.clone(), Checksums::default())).collect();
                Some(Self::Write { object, chunk, pieces, holes: Vec::new(), source })
            }
            Self::Write { .. } | Self::Restore { .. } | Self::ClearSessions | Self::MergeSessions(_) => None,
            _ => Some(self.clone()),
        }
    }

    /// Whether it is safe to compute with.
    pub(crate) fn is_sound(&self) -> bool {
        match self {
            Self::Write { chunk, pieces, holes, .. } => {
                let mut ranges = pieces.iter().map(|(run, _)| &run.bytes).chain(holes).peekable();
                ranges.peek().is_some()
                    && ranges.all(|bytes| Span { chunk: *chunk, bytes: bytes.clone() }.is_valid())
                    && self.payload().end <= CHUNK
                    && self.footprint().is_some_and(|all| all.ranges.is_sorted_by(|a, b| a.end <= b.start))
            }
            Self::Punch { bytes, size, .. } => {
                bytes.start <= bytes.end && bytes.end.max(*size) <= MAX_FILE_SIZE
            }
            Self::Truncate { size, .. } | Self::Cut { size, .. } => *size <= MAX_FILE_SIZE,
            Self::Restore { row, .. } => row.end() <= MAX_FILE_SIZE + CHUNK as u64,
            _ => true,
        }
    }
}
