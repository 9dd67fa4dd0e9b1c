//! How `sheen` commands ask a mount about layouts and targets: through hidden extended attributes.
//! So they work for any user of the mount, with that user's permissions, and need no key.
//!
//! The attributes are private to the binary, and their names carry a version. A question is in the names that are
//! read, since setting an attribute takes the inode's lock, which a call that waits for a server may hold, and for which
//! all lookups then wait. A question that changes something is first *set* as a value, which a read-only mount
//! refuses. That takes the lock only for a moment.

mod answers;
mod asker;
mod calls;
mod get;
mod pieces;
pub mod question;

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::time::Duration;

pub(crate) use answers::{answer_get, answer_set};
pub(crate) use asker::Asker;
pub use calls::*;
use get::Get;
pub(crate) use pieces::Questions;
pub use question::Question;
use serde::{Deserialize, Serialize};
use sheen_client::{Error, Fid, Node, ShardSpec, StripeSpec, Target};
use sheen_proto::pool::PoolChange;
use sheen_proto::snapshot::Retention;
use sheen_proto::{OstIndex, ReplicaIndex};

/// Under `system.` the kernel checks no permission, for which it would need the MDS to be up.
const PREFIX: &str = "system.sheen.2.";
/// The path of the mount's `client.toml`. The Python package reads it, so this name has no version.
pub(crate) const CONFIG: &str = sheen_client::gateway::CONFIG_XATTR;
/// With a place after it, the attribute that takes a piece of a question.
pub(crate) const PUT: &str = "put.";

/// The entries of part of a shard that lead to files with several names.
#[derive(Default, Serialize, Deserialize)]
pub struct Shared {
    /// How many shards the directory has.
    pub shards: u16,
    /// Its subdirectories.
    pub directories: Vec<Fid>,
    /// Those files.
    pub files: Vec<Fid>,
    /// The cursor to go on from, unless the shard is done.
    pub next: Option<u64>,
}

/// A change to the whole file system.
#[derive(Clone, Serialize, Deserialize)]
pub enum Order {
    /// Changes a pool.
    Pool(String, PoolChange),
    /// Sets the time between scrubs.
    ScrubEvery(Option<Duration>),
    /// Takes a snapshot of this name.
    TakeSnapshot(Vec<u8>),
    /// Deletes it.
    DeleteSnapshot(Vec<u8>),
    /// Sets or drops the schedule of snapshots.
    Retention(Option<Retention>),
    /// Has a replica leave its target.
    RemoveReplica(Target, ReplicaIndex),
    /// Closes OSTs to new files, or with `false` opens them.
    Close(BTreeSet<OstIndex>, bool),
}

/// What is done to an inode.
#[derive(Serialize, Deserialize)]
enum Set {
    Default(StripeSpec),
    DefaultShards(Option<ShardSpec>),
    Relaxed(bool),
    Make { name: Vec<u8>, mode: u16, umask: u16, node: Node },
}

pub(crate) fn verb(name: &OsStr) -> Option<String> {
    Some(name.to_str()?.strip_prefix(PREFIX)?.to_owned())
}

fn unknown() -> Error {
    Error::invalid("an unknown control attribute")
}
