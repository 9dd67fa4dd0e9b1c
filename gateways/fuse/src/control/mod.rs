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
mod pieces;

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::time::Duration;

pub(crate) use answers::{answer_get, answer_set};
pub(crate) use asker::Asker;
pub use calls::*;
pub(crate) use pieces::Questions;
use serde::{Deserialize, Serialize};
use sheen_client::{Error, Fid, MdtIndex, Node, ShardSpec, StripeSpec, Target};
use sheen_proto::copy::NewFile;
use sheen_proto::find::Filter;
use sheen_proto::mds::{Depth, Name};
use sheen_proto::pool::PoolChange;
use sheen_proto::scrub::Cursor;
use sheen_proto::snapshot::Retention;
use sheen_proto::{Epoch, OstIndex, ReplicaIndex, diff, lfsck};

/// Under `system.` the kernel checks no permission, for which it would need the MDS to be up.
const PREFIX: &str = "system.sheen.2.";
/// The path of the mount's `client.toml`. The Python package reads it, so this name has no version.
pub(crate) const CONFIG: &str = sheen_client::CONFIG_XATTR;
/// With a place after it, the attribute that takes a piece of a question.
pub(crate) const PUT: &str = "put.";

/// A question about the whole file system.
#[derive(Clone, Serialize, Deserialize)]
pub enum Question {
    /// Answered by the [`Targets`](sheen_client::Targets).
    Targets,
    /// Answered by the health of the head or leader, or else its error, and the route to it.
    Health(Target),
    /// Answered by the index of each replica, with the same.
    Replicas(Target),
    /// Answered by the schedule of scrubs, or else the error.
    Schedule,
    /// Answered by the root's attributes, or else the error.
    Root,
    /// Answered by some snapshots that are newer than this one, or else the error.
    Snapshots(Epoch),
    /// Answered by the bytes that each snapshot holds, and how many targets that leaves out.
    Retained,
    /// Answered by the schedule of snapshots, or else the error.
    Retention,
    /// Answered by the bytes that the client holds in write-behind.
    Dirty,
    /// Answered by the OSTs that are [`Usable`](sheen_client::Usable).
    Usable,
    /// For root and the mount's owner, as are those below. Answered by the step.
    Scrub(Target, Option<Cursor>),
    /// Answered by the next of an inode's hard links, or else the error.
    HardLinks(Fid, Option<Name>),
    /// Answered by the step of LFSCK, or else the error.
    Check(MdtIndex, lfsck::Order),
    /// Answered by part of an inode's [`Links`](sheen_proto::mds::Links), or else the error.
    Links(Fid, Option<Name>),
    /// Answered by the page, or else the error.
    Diff(MdtIndex, diff::Request),
    /// Answered by the [`Shared`] after a cursor in one shard of a directory, or else the error.
    Shared(Fid, u16, u64),
    /// Answered by the outcome.
    Give(Order),
}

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

/// What is asked of an inode.
#[derive(Serialize, Deserialize)]
pub(crate) enum Get {
    Whole(Question),
    Fid,
    Striping,
    Sharding,
    Relaxed,
    Passes(Filter),
    Find {
        shard: u16,
        cursor: u64,
        filter: Filter,
        depth: Depth,
    },
    Attr,
    OwnDefault,
    /// Answered by the owner and the group of each that has been made.
    MakeCopies(Node, Vec<NewFile>),
    /// Answered by whether each has been removed.
    Unlink(Vec<Vec<u8>>),
}

impl Get {
    fn changes(&self) -> bool {
        matches!(self, Self::Whole(Question::Give(_)) | Self::MakeCopies(..) | Self::Unlink(_))
    }
}

/// What is done to one.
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
