//! The journal's records. No I/O.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use sheen_proto::oss::Parent;
use sheen_proto::{Epoch, Fid, RequestId, SessionId, Timestamp};
use sheen_volume::{Key, Stored};

use super::chunk::Extent;
use super::op::{EpochStamp, Origin, Source};
use super::rows::Object;
use super::sessions::Session;
use super::tail::Note;

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Record {
    /// Maps extents of one chunk.
    Write {
        object: Fid,
        chunk: u64,
        extents: Vec<Extent>,
        holes: Vec<Range<usize>>,
        source: Source,
    },
    /// Ends the object at `size`. `chunks` names every chunk that holds data past it. Only the last step
    /// of a truncate can raise the size, and it also sets the parent and the generation.
    Cut {
        object: Fid,
        size: u64,
        chunks: Vec<u64>,
        completes: Option<(Parent, u32)>,
    },
    /// Leaves a tombstone. Cuts then free the data.
    Destroy {
        object: Fid,
        until: Timestamp,
    },
    Fence {
        session: SessionId,
    },
    /// Makes a hole of `bytes`, whose data is all in `chunks`, and grows the object to at least `size`.
    Punch {
        object: Fid,
        bytes: Range<u64>,
        chunks: Vec<u64>,
        size: u64,
        origin: Origin,
    },
    /// Replaces the row of an object that has no data past its new size.
    Restore {
        object: Fid,
        row: Object,
    },
    ClearSessions,
    MergeSessions(Vec<(SessionId, Session)>),
    /// Leaves in these snapshot versions only what the snapshot `heir` holds. It concerns only this replica.
    Prune {
        snapshot_versions: Vec<Key>,
        heir: Epoch,
    },
}

/// What the journal holds.
#[derive(Serialize, Deserialize)]
pub(super) struct Entry {
    pub(super) record: Record,
    pub(super) epoch_stamp: EpochStamp,
    /// Only an OST with several replicas makes notes.
    pub(super) note: Option<Note>,
}

impl Stored for Entry {}

impl Entry {
    /// For a record that concerns only this replica, and changes no data.
    pub(super) fn local(record: Record) -> Self {
        Self { record, epoch_stamp: EpochStamp::default(), note: None }
    }
}

impl Record {
    /// The client's request that it answers, and where that began if it is a punch.
    pub(super) fn request(&self) -> Option<(RequestId, u64)> {
        match self {
            Self::Write { object: Fid { ver: 0, .. }, source, .. } => Some((source.origin()?.id, 0)),
            Self::Punch { origin, bytes, .. } => Some((origin.id, bytes.start)),
            _ => None,
        }
    }
}
