//! How `sheen` commands ask a mount about layouts and targets: through hidden extended attributes.
//! So they work for any user of the mount, with that user's permissions, and need no key.
//!
//! The attributes are private to the binary, and their names carry a version. A question is in the names that are
//! read, since setting an attribute takes the inode's lock, which a call that waits for a server may hold, and for which
//! all lookups then wait. A question that changes something is first *set* as a value, which a read-only mount
//! refuses. That takes the lock only for a moment.

mod answers;
mod calls;

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::time::Duration;

pub(crate) use answers::{answer_get, answer_set, is_admin};
pub use calls::*;
use rustix_futex_sync::Mutex;
use serde::{Deserialize, Serialize};
use sheen_client::{Error, Fid, MdtIndex, Node, Result, ShardSpec, StripeSpec, Target};
use sheen_proto::copy::NewFile;
use sheen_proto::find::Filter;
use sheen_proto::mds::{Depth, Name};
use sheen_proto::pool::PoolChange;
use sheen_proto::scrub::Cursor;
use sheen_proto::snapshot::Retention;
use sheen_proto::{Epoch, OstIndex, ReplicaIndex, decode, diff, lfsck};

/// Under `system.` the kernel checks no permission, for which it would need the MDS to be up.
const PREFIX: &str = "system.sheen.1.";
/// The path of the mount's `client.toml`. The Python package reads it, so this name has no version.
pub(crate) const CONFIG: &str = sheen_client::CONFIG_XATTR;
/// With a token after it, the attribute that takes a piece of a question.
pub(crate) const PUT: &str = "put.";
/// The longest question, and how many may be unfinished at once.
const MAX_QUESTION: usize = 256 << 10;
const MAX_UNFINISHED: usize = 256;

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
    /// Answered by the outcome.
    Give(Order),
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
    /// These two change a directory, and are answered by whether each has been done.
    MakeCopies(Node, Vec<NewFile>),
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

#[derive(Default)]
pub(crate) struct Questions {
    /// The start of each question that is too long for one name, by its random token.
    unfinished: Mutex<BTreeMap<String, Unfinished>>,
}

#[derive(Default)]
struct Unfinished {
    bytes: Vec<u8>,
    /// The inode that it has been set on, through a mount that may change it.
    set_on: Option<Fid>,
}

pub(crate) fn verb(name: &OsStr) -> Option<String> {
    Some(name.to_str()?.strip_prefix(PREFIX)?.to_owned())
}

fn unknown() -> Error {
    Error::invalid("an unknown control attribute")
}

impl Questions {
    fn keep(&self, token: &str, question: Unfinished) -> Result<()> {
        if question.bytes.len() > MAX_QUESTION {
            return Err(Error::XattrTooLarge);
        }
        let mut unfinished = self.unfinished.lock();
        if unfinished.len() >= MAX_UNFINISHED {
            unfinished.pop_first();
        }
        unfinished.insert(token.into(), question);
        Ok(())
    }

    fn extend(&self, token: &str, piece: &[u8]) -> Unfinished {
        let mut question = self.unfinished.lock().remove(token).unwrap_or_default();
        question.bytes.extend(piece);
        question
    }

    /// Takes a piece that has been set on `fid`.
    pub(crate) fn put(&self, fid: Fid, token: &str, piece: &[u8]) -> Result<()> {
        self.keep(token, Unfinished { set_on: Some(fid), ..self.extend(token, piece) })
    }

    /// Takes a piece that is asked of `fid`: `TOKEN+HEX`, or for the last one `TOKEN=HEX`, which gives the question.
    pub(crate) fn take(&self, fid: Fid, piece: &str) -> Result<Option<Get>> {
        let (token, digits) = piece.split_once(['+', '=']).ok_or_else(unknown)?;
        let question = self.extend(token, &hex::decode(digits).map_err(|_| unknown())?);
        if !piece.contains('=') {
            return self.keep(token, question).map(|()| None);
        }
        let asked: Get = decode(&question.bytes).map_err(|_| unknown())?;
        if asked.changes() && question.set_on != Some(fid) {
            Err(Error::NotPermitted)
        } else {
            Ok(Some(asked))
        }
    }
}
