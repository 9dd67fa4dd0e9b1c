//! Requests to an MDT.

mod files;
mod namespace;

use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::activity::Label;
use crate::capability::Access;
use crate::inode::{Attr, Credentials};
use crate::key::Rank;
use crate::layout::StripeSpec;
use crate::lock::{Lock, LockOwner};
use crate::oss::ObjectStat;
use crate::small::Contents;
use crate::{Epoch, Fid, OstIndex, RequestId, Result, SessionId, Timestamp, diff, lfsck};

pub use self::files::*;
pub use self::namespace::*;

/// A session's leases end this long after the MDS last heard from it.
pub const LEASE_TIME: Duration = Duration::from_secs(10);
/// The most notices in one answer, and the most claims or locks in one request.
pub const BATCH: usize = 1024;
/// The most changes or names in one request, and the most links in one answer.
pub const MAX_AT_ONCE: usize = 256;
/// The permission bit for reading.
pub const MAY_READ: u16 = 4;
/// The permission bit for writing.
pub const MAY_WRITE: u16 = 2;
/// The permission bit for executing or searching.
pub const MAY_EXECUTE: u16 = 1;

/// A request to an MDT. The answer to a query, a change, an open or a create is followed by
/// [`CacheGrants`](crate::view::CacheGrants).
#[derive(Clone, Debug, Serialize, Deserialize)]
#[expect(missing_docs, reason = "each variant explains its fields")]
pub enum Request {
    /// Starts `session`, and evicts any other with the same `owner`. If it `inherits`, it gets the locks that they have or
    /// have left, and has those files open. Answered by the MDS's incarnation.
    Connect { session: SessionId, owner: Option<Owner>, inherits: bool },
    /// Answered by up to [`BATCH`] of the session's locks, each with its file, that come after the given one.
    HeldLocks { session: SessionId, after: Option<(Fid, Lock)> },
    /// Ends a session that has nothing in flight. Answered by `()`.
    Disconnect { session: SessionId },
    /// Renews the session's leases, and waits a while for notices with an id above `after`.
    /// `suspensions` is how many the client knows of, and it `has_kernel` if it serves a mount. Answered by a [`Polled`].
    Poll { session: SessionId, incarnation: u64, after: u64, suspensions: u32, has_kernel: bool },
    /// Reports that notice `id` has been acted on, with the holder's view of the file if it was
    /// asked for and has one. Answered by `()`.
    Acknowledge { session: SessionId, id: u64, written: Option<ObjectStat> },
    /// Tells a restarted MDS what the session has open and locked, and its floor. `last` ends the list. Answered by `()`.
    Reclaim {
        session: SessionId,
        incarnation: u64,
        floor: u64,
        claims: Vec<Reclaim>,
        locks: Vec<(Fid, Lock)>,
        last: bool,
    },
    /// After that many `suspensions`, opens a file again and restores its locks, unless another session has overtaken
    /// this one. `unfinished` says that writes from before have yet to land. A file's locks may take several
    /// requests. Answered by a [`Reopened`].
    Reopen { id: RequestId, suspensions: u32, claim: Reclaim, locks: Vec<Lock>, unfinished: bool },
    /// Says that the session has reopened all that it wants. Answered by `()`.
    Resumed { session: SessionId, suspensions: u32 },
    /// Reads the namespace.
    Query { session: SessionId, credentials: Credentials, query: Query },
    /// Changes the namespace. The sender has stopped using what it knows of the inodes `aware`. Several
    /// changes must each make a regular file or remove a name. Answered by [`Outcomes`].
    Change { id: RequestId, credentials: Credentials, changes: Vec<Change>, aware: Vec<Fid> },
    /// Opens `fid`, or asks again for a lease on it. `check` holds the permission bits that the
    /// caller must have, and may be 0 only for a file that is already open. A writer has stopped using
    /// what it knows of the inode. Answered by an [`Opened`].
    Open { id: RequestId, credentials: Credentials, fid: Fid, intent: OpenIntent, check: u16 },
    /// Looks up a name, and opens it as [`Request::Open`] does if that is of use. Answered by a [`Reached`].
    OpenAt { id: RequestId, credentials: Credentials, at: Name, intent: OpenIntent, check: u16 },
    /// Says that the session has opened a small file for reading from its cache, which it is about to lose.
    /// It then holds the shared lease. Answered by a serial, as in [`Opened`].
    Adopt { id: RequestId, fid: Fid },
    /// Answered by the [`Storage`] of a file that is open, with a new capability.
    Fetch { session: SessionId, fid: Fid },
    /// Replaces a small file's data, under the exclusive lease. Answered by `()`.
    Store { id: RequestId, fid: Fid, contents: Contents, stamp: Timestamp },
    /// Moves a small file that is open for writing to objects. Answered by its new [`Storage`].
    Spill { id: RequestId, fid: Fid },
    /// Makes a regular file, which must not exist, and opens it. The sender has stopped using what it
    /// knows of the directory. Without a `name` it goes at its last close. Answered by an [`Opened`].
    Create {
        id: RequestId,
        credentials: Credentials,
        parent: Fid,
        name: Option<Vec<u8>>,
        mode: u16,
        umask: u16,
        stripe: StripeSpec,
        intent: OpenIntent,
        atime_nanos: Option<u32>,
    },
    /// Lowers the session's access to `keep`, or closes the file. The session has written to each of the
    /// first `stripes` objects, and to none in a newer `map` than this. Answered by `()`.
    Close {
        id: RequestId,
        fid: Fid,
        keep: Option<Access>,
        written: Option<ObjectStat>,
        stripes: u16,
        map: u64,
    },
    /// Takes or drops a lock on an open file, without waiting. After a conflict the session is told
    /// when to try again, which it will if its owner `waits`. Answered by a serial, as in [`Opened`].
    Lock { id: RequestId, fid: Fid, lock: Lock, waits: bool },
    /// Says that an owner has given up waiting for a lock. Answered by `()`.
    StopWaiting { session: SessionId, owner: LockOwner },
    /// Answered by the [`Lock`] that stands in the way of `lock`, if any.
    TestLock { session: SessionId, fid: Fid, lock: Lock },
    /// Says that the session's kernel keeps pages of an open file. With `token` it also takes the file's page token
    /// from its holder. Answered by a serial, as in [`Opened`].
    Page { session: SessionId, fid: Fid, token: bool },
    /// Brings other sessions' kernels up to date with an open file. Answered by `()`.
    Publish { session: SessionId, fid: Fid, audience: Audience },
    /// Servers only: answered by the FID of the next object that a layout will get. All earlier ones are lower.
    NextObject,
    /// Answered by an [`lfsck::Step`].
    Lfsck(lfsck::Order),
    /// Answered by up to [`BATCH`] of the [`SessionReport`]s after this one.
    Sessions { after: Option<SessionId> },
    /// Ends a session as if its lease had lapsed. Answered by `()`.
    Evict(SessionId),
    /// Answered by the [`Retained`](crate::snapshot::Retained) bytes.
    Retained,
    /// Servers only: answered by `()` once every change of an epoch before the sender's is committed here.
    Seal,
    /// Servers only: enters a snapshot in `/.snapshots`. Answered by `()`.
    ShowSnapshot { name: Vec<u8>, snapshot: Epoch },
    /// Servers only: removes it from there. Answered by `()`.
    HideSnapshot(Epoch),
    /// Servers only: what one MDT says to another.
    Peer(Bytes),
    /// Answered by a [`diff::Page`].
    Diff(diff::Request),
    /// Servers only: answered by the [`OwnedObject`](crate::recovery::OwnedObject)s on `ost` of some files after this one,
    /// and the last of those files, unless there are no more.
    OwnedObjects { ost: OstIndex, after: Option<Fid> },
    /// Servers only: answered by some objects of `ost` after this one, each with what was
    /// [`Missed`](crate::recovery::Missed) of it, and none at the end.
    Missed { ost: OstIndex, after: Option<Fid> },
}

impl Request {
    /// The least key that may ask for it.
    pub fn needs(&self) -> Rank {
        match self {
            Self::Connect { owner: Some(_), .. } => Rank::Node,
            Self::Connect { .. }
            | Self::HeldLocks { .. }
            | Self::Disconnect { .. }
            | Self::Poll { .. }
            | Self::Acknowledge { .. }
            | Self::Reclaim { .. }
            | Self::Reopen { .. }
            | Self::Resumed { .. }
            | Self::StopWaiting { .. }
            | Self::Query { .. }
            | Self::Change { .. }
            | Self::Open { .. }
            | Self::OpenAt { .. }
            | Self::Adopt { .. }
            | Self::Fetch { .. }
            | Self::Store { .. }
            | Self::Spill { .. }
            | Self::Create { .. }
            | Self::Close { .. }
            | Self::Lock { .. }
            | Self::TestLock { .. }
            | Self::Page { .. }
            | Self::Publish { .. }
            | Self::Retained => Rank::User,
            Self::Lfsck(_) | Self::Sessions { .. } | Self::Evict(_) | Self::Diff(_) => Rank::Admin,
            Self::NextObject
            | Self::OwnedObjects { .. }
            | Self::Missed { .. }
            | Self::Seal
            | Self::ShowSnapshot { .. }
            | Self::HideSnapshot(_)
            | Self::Peer(_) => Rank::Server,
        }
    }

    /// The session in whose name it is made.
    pub fn session(&self) -> Option<SessionId> {
        match self {
            Self::Connect { session, .. }
            | Self::HeldLocks { session, .. }
            | Self::Disconnect { session }
            | Self::Poll { session, .. }
            | Self::Acknowledge { session, .. }
            | Self::Reclaim { session, .. }
            | Self::Resumed { session, .. }
            | Self::StopWaiting { session, .. }
            | Self::Query { session, .. }
            | Self::Fetch { session, .. }
            | Self::TestLock { session, .. }
            | Self::Page { session, .. }
            | Self::Publish { session, .. } => Some(*session),
            Self::Change { id, .. }
            | Self::Open { id, .. }
            | Self::OpenAt { id, .. }
            | Self::Reopen { id, .. }
            | Self::Adopt { id, .. }
            | Self::Store { id, .. }
            | Self::Spill { id, .. }
            | Self::Create { id, .. }
            | Self::Close { id, .. }
            | Self::Lock { id, .. } => Some(id.session),
            Self::NextObject
            | Self::OwnedObjects { .. }
            | Self::Missed { .. }
            | Self::Diff(_)
            | Self::Lfsck(_)
            | Self::Sessions { .. }
            | Self::Evict(_)
            | Self::Retained
            | Self::Seal
            | Self::ShowSnapshot { .. }
            | Self::HideSnapshot(_)
            | Self::Peer(_) => None,
        }
    }

    /// The user whose permissions count.
    pub fn credentials(&mut self) -> Option<&mut Credentials> {
        match self {
            Self::Open { check: 0, .. } => None,
            Self::Query { credentials, .. }
            | Self::Change { credentials, .. }
            | Self::Open { credentials, .. }
            | Self::OpenAt { credentials, .. }
            | Self::Create { credentials, .. } => Some(credentials),
            _ => None,
        }
    }

    /// The inodes that it names by FID, where a program would have had to follow a path.
    pub fn inodes(&self) -> Vec<Fid> {
        match self {
            Self::Query { query: Query::Many { names, .. }, .. } => {
                names.iter().map(|at| at.parent).collect()
            }
            Self::Query { query: Query::Lookup { at, .. }, .. } | Self::OpenAt { at, .. } => vec![at.parent],
            Self::Create { parent, .. } => vec![*parent],
            Self::Query {
                query:
                    Query::Inode { fid, .. }
                    | Query::GetAttr { fid, .. }
                    | Query::ReadDir { fid, .. }
                    | Query::Find { fid, .. }
                    | Query::Sharding(fid)
                    | Query::ReadLink(fid)
                    | Query::Striping(fid)
                    | Query::OwnDefault(fid)
                    | Query::GetXattr { fid, .. }
                    | Query::ListXattrs(fid)
                    | Query::Links { fid, .. },
                ..
            }
            | Self::Open { fid, .. }
            | Self::TestLock { fid, .. } => vec![*fid],
            Self::Change { changes, .. } => changes.iter().flat_map(Change::inodes).collect(),
            _ => Vec::new(),
        }
    }
}

/// One session, for an administrator.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SessionReport {
    /// Its identity.
    pub session: SessionId,
    /// The name of its key.
    pub key: String,
    /// What its client's connections have in common, and its address, once this server has heard from it.
    pub client: Option<([u8; 16], String)>,
    /// What its client calls itself.
    pub process: Label,
    /// How many files it has open.
    pub open_files: u64,
    /// How many locks it holds.
    pub locks: u64,
    /// Whether it has missed its renewal.
    pub lapsed: bool,
}

/// How long the locks of an evicted session are kept, if its owner is to recover them.
pub const ORPHANED_LOCK_TIME: Duration = Duration::from_secs(90);

/// A place that only one client at a time can be in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Owner {
    /// It is unique.
    pub id: u128,
    /// Whether it holds locks for others, who can write without it. Its locks then outlast an eviction by [`ORPHANED_LOCK_TIME`].
    pub recovers_locks: bool,
}

/// For each change, the [`Attr`] of the inode that it concerns. `None` says that it was not made: it has to
/// be sent alone, and a file's data has to be written afterwards.
pub type Outcomes = Vec<Option<Result<Attr>>>;

/// For each name of a [`Query::Many`], its inode and, if the contents were asked for, where they are. A
/// capability there is for reading, and opens nothing. `None` says to ask for the name alone. The list ends
/// early when the answer is full.
pub type Gathered = Vec<Option<Result<(Attr, Option<Storage>)>>>;
