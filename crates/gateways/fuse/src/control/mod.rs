//! How `sheen` commands ask a mount about layouts and targets: through hidden extended attributes.
//! So they work for any user of the mount, with that user's permissions, and need no key.
//!
//! The attributes are private to the binary, and their names carry a version. A question is in the names that are
//! read, since setting an attribute takes the inode's lock, which a call that waits for a server may hold, and for which
//! all lookups then wait. An order's token is first *armed* by setting one, which a read-only mount refuses.

mod answers;
mod calls;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ffi::OsStr;
use std::time::Duration;

pub(crate) use answers::{answer_get, answer_set, is_admin};
pub use calls::*;
use rustix_futex_sync::Mutex;
use serde::{Deserialize, Serialize};
use sheen_client::{Error, Fid, MdtIndex, Node, Result, ShardSpec, StripeSpec, Target};
use sheen_proto::find::Filter;
use sheen_proto::mds::Name;
use sheen_proto::pool::PoolChange;
use sheen_proto::scrub::Cursor;
use sheen_proto::snapshot::Retention;
use sheen_proto::{Epoch, OstIndex, ReplicaIndex, decode, lfsck};

/// Under `system.` the kernel checks no permission, for which it would need the MDS to be up.
const PREFIX: &str = "system.sheen.1.";
/// The path of the mount's `client.toml`. The Python package reads it, so this name has no version.
pub(crate) const CONFIG: &str = sheen_client::CONFIG_XATTR;
pub(crate) const ARM: &str = "arm";
/// The longest question, and how many may be unfinished at once.
const MAX_QUESTION: usize = 64 << 10;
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
    /// For root and the mount's owner, as are those below. Answered by the step.
    Scrub(Target, Option<Cursor>),
    /// Answered by the next of an inode's hard links, or else the error.
    HardLinks(Fid, Option<Name>),
    /// Answered by the step of LFSCK, or else the error.
    Check(MdtIndex, lfsck::Order),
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
    Find { shard: u16, cursor: u64, filter: Filter },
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
    unfinished: Mutex<BTreeMap<String, Vec<u8>>>,
    armed: Mutex<VecDeque<Vec<u8>>>,
}

pub(crate) fn verb(name: &OsStr) -> Option<String> {
    Some(name.to_str()?.strip_prefix(PREFIX)?.to_owned())
}

fn unknown() -> Error {
    Error::invalid("an unknown control attribute")
}

impl Questions {
    pub(crate) fn arm(&self, token: &[u8]) {
        let mut armed = self.armed.lock();
        armed.truncate(MAX_UNFINISHED - 1);
        armed.push_front(token.into());
    }

    /// Takes a piece: `TOKEN+HEX`, or for the last one `TOKEN=HEX`, which gives the question.
    pub(crate) fn take(&self, piece: &str) -> Result<Option<Get>> {
        let ((token, digits), mut unfinished) =
            (piece.split_once(['+', '=']).ok_or_else(unknown)?, self.unfinished.lock());
        let mut question = unfinished.remove(token).unwrap_or_default();
        question.extend(hex::decode(digits).map_err(|_| unknown())?);
        if piece.contains('=') {
            let (asked, mut armed) = (decode(&question).map_err(|_| unknown())?, self.armed.lock());
            if let Get::Whole(Question::Give(_)) = asked {
                armed
                    .iter()
                    .position(|known| known == token.as_bytes())
                    .and_then(|at| armed.remove(at))
                    .ok_or(Error::NotPermitted)?;
            }
            return Ok(Some(asked));
        }
        if question.len() > MAX_QUESTION {
            return Err(Error::XattrTooLarge);
        }
        if unfinished.len() >= MAX_UNFINISHED {
            unfinished.pop_first();
        }
        unfinished.insert(token.into(), question);
        Ok(None)
    }
}
