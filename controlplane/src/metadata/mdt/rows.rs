//! The values of an MDT's rows, apart from inodes and the history.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use serde_with::As;
use sheen_proto::inode::Child;
use sheen_proto::layout::{Layout, StripeSpec};
use sheen_proto::mds::{Outcomes, Owner};
use sheen_proto::recovery::Missed;
use sheen_proto::{Epoch, Fid, Timestamp};
use sheen_volume::Stored;

use super::stored::{StoredMissed, StoredOutcomes, StoredOwner, StoredStripeSpec};

impl Stored for Counters {}
impl Stored for Entry {}
impl Stored for Listed {}
impl Stored for Spare {}
impl Stored for RootDefault {}
impl Stored for Answer {}
impl Stored for MissedRow {}
impl Stored for SessionRow {}
impl Stored for Suspensions {}
impl Stored for Forfeit {}
impl Stored for FidRange {}
impl Stored for Quiescence {}

#[derive(Serialize, Deserialize)]
pub(crate) struct Counters {
    /// How many times an MDS has started on this MDT.
    pub(crate) incarnation: u64,
    pub(crate) inodes: u64,
    pub(crate) next_file: Fid,
    pub(crate) next_object: Fid,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Entry {
    pub(crate) child: Child,
    pub(crate) cursor: u64,
}

/// An entry, as a listing has it.
#[derive(Serialize, Deserialize)]
pub(super) struct Listed {
    pub(super) name: Vec<u8>,
    pub(super) child: Child,
}

/// A small file, and a layout that it is being copied to, or was before that was given up.
#[derive(Serialize, Deserialize)]
pub(crate) struct Spare {
    pub(crate) file: Fid,
    pub(crate) layout: Layout,
}

/// A copy of the root's default layout.
#[derive(Serialize, Deserialize)]
pub(super) struct RootDefault {
    pub(super) version: u64,
    #[serde(with = "As::<StoredStripeSpec>")]
    pub(super) spec: StripeSpec,
}

/// What a client's request was answered with.
#[derive(Serialize, Deserialize)]
pub(crate) struct Answer(#[serde(with = "As::<StoredOutcomes>")] pub(crate) Outcomes);

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct MissedRow(#[serde(with = "As::<StoredMissed>")] pub(crate) Missed);

#[derive(Serialize, Deserialize)]
pub(crate) struct SessionRow {
    #[serde(with = "As::<Option<StoredOwner>>")]
    pub(crate) owner: Option<Owner>,
    /// The name of the key that began it.
    pub(crate) key: String,
    /// It has ended, and the OSTs may not all know yet.
    pub(crate) evicted: bool,
    pub(super) floor: u64,
}

impl SessionRow {
    pub(super) const EVICTED: Self = Self { owner: None, key: String::new(), evicted: true, floor: 0 };
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct Suspensions {
    pub(crate) count: u32,
    /// How far it has come since the last.
    pub(crate) presence: Presence,
}

/// A session is *absent* in the first two.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Presence {
    /// It holds nothing, so a restart need not wait for it.
    Away,
    /// It is reopening its files.
    Returning,
    #[default]
    Present,
}

/// What other sessions have done to a file that an absent one may have open.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Forfeit {
    pub(crate) data: Exposure,
    /// One has taken a lock that may conflict with its own.
    pub(crate) locks: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Exposure {
    /// Nobody has been let write.
    #[default]
    None,
    /// Somebody has, when the data was at this version.
    Since(DataVersion),
    Changed,
}

impl Forfeit {
    /// The first version stays, since any write after it counts.
    pub(crate) fn and(self, more: Self) -> Self {
        let data = match (self.data, more.data) {
            (Exposure::None, _) | (_, Exposure::Changed) => more.data,
            _ => self.data,
        };
        Self { data, locks: self.locks || more.locks }
    }
}

/// Any write or truncate changes it, if the writer has been given this stamp to exceed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct DataVersion {
    pub(crate) generation: Option<u32>,
    pub(crate) stamp: Timestamp,
}

#[derive(Serialize, Deserialize)]
pub(super) struct FidRange(pub(super) Range<Fid>);

/// Nothing is delegated before a later epoch, or a later time.
#[derive(Serialize, Deserialize)]
pub(crate) struct Quiescence {
    pub(crate) epoch: Epoch,
    pub(crate) until: Timestamp,
}
