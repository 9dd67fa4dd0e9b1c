//! Checking the file system: passes over each MDT, in steps that each check and repair a little.

use serde::{Deserialize, Serialize};

use crate::Fid;

/// What one pass goes through. Every MDT must finish a pass before any starts the next, since a repair
/// counts on those of the passes before.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Pass {
    /// Layouts and sizes, against objects.
    Layouts,
    /// The MDT's objects on every OST, against layouts.
    Objects,
    /// The data of small files, against inodes.
    Contents,
    /// Striped directories, against their shards.
    Shards,
    /// Entries, against inodes and their linkEA.
    Entries,
    /// Listings, against entries.
    Listings,
    /// Each inode's linkEA, against entries.
    Links,
    /// Link counts, and that the root can be reached.
    Counts,
    /// What snapshots hold that has changed since.
    Snapshots,
}

impl Pass {
    /// In order.
    pub const ALL: [Self; 9] = [
        Self::Layouts,
        Self::Objects,
        Self::Contents,
        Self::Shards,
        Self::Entries,
        Self::Listings,
        Self::Links,
        Self::Counts,
        Self::Snapshots,
    ];
}

/// Asks for one step.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Order {
    /// The pass.
    pub pass: Pass,
    /// Empty, or the last step's [`Step::next`].
    pub from: Vec<u8>,
    /// Whether to repair what is found.
    pub repair: bool,
}

/// What is wrong. The names are printed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Damage {
    /// Objects that no layout names.
    OrphanObject,
    /// An object that names another file or stripe as its own.
    MislabelledObject,
    /// An object that was written, and is gone.
    MissingObject,
    /// A size that is not that of the data.
    WrongSize,
    /// A small file's data with no inode to hold it.
    OrphanContents,
    /// A striped directory that lacks a shard.
    MissingShard,
    /// A shard whose owner, permissions or defaults are not its directory's.
    WrongShard,
    /// An entry in a shard that its name does not hash to.
    MisplacedEntry,
    /// Entries whose directory is gone.
    MissingDirectory,
    /// An entry whose inode is gone, or is of another kind.
    DanglingEntry,
    /// An entry that the inode's linkEA lacks.
    MissingLink,
    /// A listing that disagrees with the entries.
    WrongListing,
    /// A name in a linkEA whose entry is gone.
    MissingEntry,
    /// A name in a linkEA that the inode does not have.
    StaleLink,
    /// An inode that no path leads to.
    Unreachable,
    /// A directory whose `..` is not the directory that names it.
    WrongParent,
    /// A link count that is not the number of links.
    WrongCount,
    /// Any of these in a snapshot, which cannot be changed.
    DamagedSnapshot,
}

/// One piece of damage.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Finding {
    /// Its kind.
    pub damage: Damage,
    /// The inode that it concerns.
    pub fid: Fid,
    /// What is wrong, in words.
    pub detail: String,
    /// Whether it has been repaired.
    pub repaired: bool,
}

/// The outcome of one step. It fits in 64 KiB.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Step {
    /// How many rows or objects it checked.
    pub checked: u64,
    /// What it found.
    pub findings: Vec<Finding>,
    /// Where the next one starts, unless the pass is done.
    pub next: Option<Vec<u8>>,
}
