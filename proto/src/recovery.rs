//! What the targets keep so that `sheen recover` can go on without devices that are lost.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::{Epoch, Fid, Result, Timestamp};

/// The most bytes of a [`Backup`]'s rows.
pub const MAX_BACKUP: usize = 760 << 10;

/// A copy of the MGT. Every other device keeps the newest that it has seen.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Backup {
    /// How new it is.
    pub stamp: BackupStamp,
    /// When the MGS made it.
    pub time: Timestamp,
    /// The MGT's rows, encoded.
    pub rows: Bytes,
}

/// How new a [`Backup`] is. The default stands for none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct BackupStamp {
    /// The version of its map.
    pub version: u64,
    /// That of the last map in which an OST got a second replica, or went on with a stale one. A recovery that has missed
    /// such a change does not know which replicas to wait for.
    pub regrouped: u64,
}

/// The place of a [`Backup`] on a device. Its methods block.
pub trait BackupArea: Send + Sync {
    /// The newest that is intact.
    fn read(&self) -> Option<Backup>;
    /// Stores `backup` durably.
    fn write(&self, backup: &Backup) -> Result<()>;
}

/// When a replica of an OST left its chain. It has all that was written before.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Departure {
    /// The version of the first map without it.
    pub version: u64,
    /// The version of the first chain without it. A device that knows of that has begun a resync.
    pub chain: u64,
    /// Snapshots up to this one are whole on it, until a resync begins.
    pub epoch: Epoch,
}

/// What happened to an object while a replica of its OST was out of the chain. Each is the newest map version that it
/// can have happened in, or 0 for never.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Missed {
    /// The object's file.
    pub file: Fid,
    /// When it was written or truncated.
    pub written: u64,
    /// When it was destroyed.
    pub destroyed: u64,
}

impl Missed {
    /// Stands for every object, where an MDT had no room to list them.
    pub const EVERY_OBJECT: Fid = Fid::ROOT;
}

/// An object that a file has.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct OwnedObject {
    /// The object.
    pub object: Fid,
    /// The file.
    pub file: Fid,
    /// Whether it may have been changed since its last writer left.
    pub unsettled: bool,
}
