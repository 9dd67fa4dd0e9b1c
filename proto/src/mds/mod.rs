//! Requests to an MDT.

mod files;
pub mod log;
mod namespace;
pub mod query;

use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

pub use self::files::*;
pub use self::namespace::*;
pub use self::query::Query;
use crate::activity::Label;
use crate::capability::Access;
use crate::inode::{Attr, Credentials};
use crate::key::Rank;
use crate::layout::StripeSpec;
use crate::loan::NameHash;
use crate::lock::{Lock, LockOwner};
use crate::oss::ObjectStat;
use crate::recovery::{self, OwnedObject};
use crate::small::Contents;
use crate::view::CacheGrants;
use crate::{
    Call, Carrier, Epoch, Fid, OstIndex, RequestId, Result, SessionId, Timestamp, diff, lfsck, requests,
    snapshot,
};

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

requests! {
    /// A request to an MDT.
    #[derive(Clone, Debug, Serialize, Deserialize)]
    pub enum Request {
        /// Starts `session`, and evicts any other with the same `owner`. If it `inherits`, it gets the locks that they
        /// have or have left, and has those files open. The reply is the MDS's incarnation.
        Connect { session: SessionId, owner: Option<Owner>, inherits: bool } -> u64;
        /// Lists up to [`BATCH`] of the session's locks, each with its file, that come after the given one.
        HeldLocks { session: SessionId, after: Option<(Fid, Lock)> } -> Vec<(Fid, Lock)>;
        /// Ends a session that has nothing in flight.
        Disconnect { session: SessionId } -> ();
        /// Renews the session's leases, and waits a while for notices with an id above `after`.
        /// `suspensions` is how many the client knows of, and it `has_kernel` if it serves a mount.
        Poll { session: SessionId, incarnation: u64, after: u64, suspensions: u32, has_kernel: bool } -> Polled;
        /// Reports that these notices have been acted on.
        Acknowledge { session: SessionId, notices: Vec<(u64, Response)> } -> ();
        /// Tells a restarted MDS what the session has open and locked. `last` ends the list. `live` has, in order, the request
        /// numbers that may still be sent, up to [`BATCH`] of them. The last also stands for all that are higher.
        Reclaim {
            session: SessionId,
            incarnation: u64,
            live: Vec<u64>,
            claims: Vec<HeldFile>,
            locks: Vec<(Fid, Lock)>,
            last: bool,
        } -> ();
        /// After that many `suspensions`, opens a file again and restores its locks, unless another session has overtaken
        /// this one. `unfinished` says that writes from before have yet to land. A file's locks may take several requests.
        Reopen { id: RequestId, suspensions: u32, claim: HeldFile, locks: Vec<Lock>, unfinished: bool } -> Reopened;
        /// Says that the session has reopened all that it wants.
        Resumed { session: SessionId, suspensions: u32 } -> ();
        /// Changes the namespace. The sender has stopped using what it knows of the inodes `aware`. Several
        /// changes must each make a regular file or remove a name.
        Modify {
            attempt: Attempt,
            credentials: Credentials,
            changes: Vec<Change>,
            aware: Vec<Fid>,
        } -> (Outcomes, CacheGrants);
        /// Opens `fid`, or asks again for a lease on it. `check` holds the permission bits that the
        /// caller must have, and may be 0 only for a file that is already open. A writer has stopped using
        /// what it knows of the inode.
        Open {
            id: RequestId,
            credentials: Credentials,
            fid: Fid,
            intent: OpenIntent,
            check: u16,
        } -> (Opened, CacheGrants);
        /// Looks up a name, and opens it as [`Open`] does if that is of use.
        OpenAt {
            id: RequestId,
            credentials: Credentials,
            at: Name,
            intent: OpenIntent,
            check: u16,
        } -> (Reached, CacheGrants);
        /// Says that the session has opened a small file for reading from its cache, which it is about to lose.
        /// It then holds the shared lease.
        Adopt { id: RequestId, fid: Fid } -> Serial;
        /// Asks where an open file's data is, with a new capability. Truncates have made a write start over `setbacks` times.
        Fetch { session: SessionId, fid: Fid, setbacks: u8 } -> Storage;
        /// Replaces a small file's data, under the exclusive lease.
        Store { attempt: Attempt, fid: Fid, contents: Contents, stamp: Timestamp } -> ();
        /// Moves a small file that is open for writing to objects.
        Spill { attempt: Attempt, fid: Fid } -> Storage;
        /// Makes a regular file, which must not exist, and opens it. The sender has stopped using what it
        /// knows of the directory. Without a `name` it goes at its last close.
        Create {
            attempt: Attempt,
            credentials: Credentials,
            parent: Fid,
            name: Option<Vec<u8>>,
            mode: u16,
            umask: u16,
            stripe: StripeSpec,
            intent: OpenIntent,
            atime_nanos: Option<u32>,
        } -> (Opened, CacheGrants);
        /// Lowers the session's access to `keep`, or closes the file. The session has written to each of the
        /// first `stripes` objects, and to none in a newer `map` than this. Unless it has lost the file, it has `published`.
        Close {
            id: RequestId,
            fid: Fid,
            keep: Option<Access>,
            written: Option<ObjectStat>,
            stripes: u16,
            map: u64,
            published: bool,
        } -> ();
        /// Takes or drops a lock on an open file, without waiting. After a conflict the session is told
        /// when to try again, which it will if its owner `waits`.
        SetLock { id: RequestId, fid: Fid, lock: Lock, waits: bool } -> Serial;
        /// Says that an owner has given up waiting for a lock.
        StopWaiting { session: SessionId, owner: LockOwner } -> ();
        /// Finds a lock that stands in the way of `lock`.
        TestLock { session: SessionId, fid: Fid, lock: Lock } -> Option<Lock>;
        /// Says that the session's kernel keeps pages of an open file. With `token` it also takes the file's page token
        /// from its holder.
        Page { session: SessionId, fid: Fid, token: bool } -> Serial;
        /// Brings other sessions' kernels up to date with an open file.
        Publish { session: SessionId, fid: Fid, audience: Audience } -> ();
        /// Servers only: asks for the FID of the next object that a layout will get. All earlier ones are lower.
        NextObject -> Fid;
        /// Takes one step of LFSCK.
        Lfsck { order: lfsck::Order } -> lfsck::Step;
        /// Lists up to [`BATCH`] of the sessions after this one.
        Sessions { after: Option<SessionId> } -> Vec<SessionReport>;
        /// Ends a session. It is answered once the session's client has dropped its caches, or its lease has ended.
        Evict { session: SessionId } -> ();
        /// Asks how many bytes each snapshot holds.
        Retained -> snapshot::Retained;
        /// Servers only: waits until every change of an epoch before the sender's is committed here.
        Seal -> ();
        /// Servers only: enters a snapshot in `/.snapshots`.
        ShowSnapshot { name: Vec<u8>, snapshot: Epoch } -> ();
        /// Servers only: removes it from there.
        HideSnapshot { snapshot: Epoch } -> ();
        /// Lists some of what differs between two snapshots.
        Diff { range: diff::Between } -> diff::Page;
        /// Servers only: lists the objects on `ost` of some files after this one. The reply also has the last of those
        /// files, unless there are no more.
        OwnedObjects { ost: OstIndex, after: Option<Fid> } -> (Vec<OwnedObject>, Option<Fid>);
        /// Servers only: lists some objects of `ost` after this one, each with what was missed of it, and none at the end.
        Missed { ost: OstIndex, after: Option<Fid> } -> Vec<(Fid, recovery::Missed)>;
        /// Says that the session's kernel may use these names of `shard`, whether or not the session watches that.
        LendNames { session: SessionId, shard: Fid, names: Vec<NameHash> } -> ();
        /// Asks for the directory of `at` to be delegated, and for the cache grants that a change of `at` needs. With
        /// `all_names`, those have the directory's other names too, if they are few.
        Delegate {
            session: SessionId,
            credentials: Credentials,
            at: Name,
            purpose: log::Purpose,
            all_names: bool,
        } -> (Option<log::Granted>, CacheGrants);
        /// Commits the next records of the session's log, up to [`MAX_AT_ONCE`].
        Log { id: RequestId, records: Vec<log::Record> } -> log::Logged;
        /// Servers only: recalls every delegation, and grants none until the next epoch, or for a while.
        Quiesce -> ();
    }
    carrying {
        /// Reads the namespace. [`Request::query`] makes one.
        #[expect(missing_docs, reason = "they are as in the other requests")]
        Query { session: SessionId, credentials: Credentials, query: Query },
        /// Servers only: what one MDT says to another.
        Peer(Bytes),
    }
}

impl Request {
    /// The request that carries `query`. Cache grants follow the query's reply.
    pub fn query<Q: Call + Into<Query>>(
        session: SessionId,
        credentials: Credentials,
        query: Q,
    ) -> Carrier<Self, (Q::Reply, CacheGrants)> {
        Carrier::new(Self::Query { session, credentials, query: query.into() })
    }

    /// The least key that may ask for it.
    pub fn needs(&self) -> Rank {
        match self {
            Self::Connect(Connect { owner: Some(_), .. })
            | Self::LendNames(_)
            | Self::Delegate(_)
            | Self::Log(_) => Rank::Node,
            Self::Connect(_)
            | Self::HeldLocks(_)
            | Self::Disconnect(_)
            | Self::Poll(_)
            | Self::Acknowledge(_)
            | Self::Reclaim(_)
            | Self::Reopen(_)
            | Self::Resumed(_)
            | Self::StopWaiting(_)
            | Self::Query { .. }
            | Self::Modify(_)
            | Self::Open(_)
            | Self::OpenAt(_)
            | Self::Adopt(_)
            | Self::Fetch(_)
            | Self::Store(_)
            | Self::Spill(_)
            | Self::Create(_)
            | Self::Close(_)
            | Self::SetLock(_)
            | Self::TestLock(_)
            | Self::Page(_)
            | Self::Publish(_)
            | Self::Retained(_) => Rank::User,
            Self::Lfsck(_) | Self::Sessions(_) | Self::Evict(_) | Self::Diff(_) => Rank::Admin,
            Self::NextObject(_)
            | Self::OwnedObjects(_)
            | Self::Missed(_)
            | Self::Seal(_)
            | Self::Quiesce(_)
            | Self::ShowSnapshot(_)
            | Self::HideSnapshot(_)
            | Self::Peer(_) => Rank::Server,
        }
    }

    /// The session in whose name it is made.
    pub fn session(&self) -> Option<SessionId> {
        match self {
            Self::Connect(Connect { session, .. })
            | Self::HeldLocks(HeldLocks { session, .. })
            | Self::Disconnect(Disconnect { session })
            | Self::Poll(Poll { session, .. })
            | Self::Acknowledge(Acknowledge { session, .. })
            | Self::Reclaim(Reclaim { session, .. })
            | Self::Resumed(Resumed { session, .. })
            | Self::StopWaiting(StopWaiting { session, .. })
            | Self::Query { session, .. }
            | Self::Fetch(Fetch { session, .. })
            | Self::TestLock(TestLock { session, .. })
            | Self::LendNames(LendNames { session, .. })
            | Self::Delegate(Delegate { session, .. })
            | Self::Page(Page { session, .. })
            | Self::Publish(Publish { session, .. }) => Some(*session),
            Self::Modify(Modify { attempt, .. })
            | Self::Store(Store { attempt, .. })
            | Self::Spill(Spill { attempt, .. })
            | Self::Create(Create { attempt, .. }) => Some(attempt.id.session),
            Self::Open(Open { id, .. })
            | Self::OpenAt(OpenAt { id, .. })
            | Self::Reopen(Reopen { id, .. })
            | Self::Adopt(Adopt { id, .. })
            | Self::Close(Close { id, .. })
            | Self::Log(Log { id, .. })
            | Self::SetLock(SetLock { id, .. }) => Some(id.session),
            Self::NextObject(_)
            | Self::OwnedObjects(_)
            | Self::Missed(_)
            | Self::Diff(_)
            | Self::Lfsck(_)
            | Self::Sessions(_)
            | Self::Evict(_)
            | Self::Retained(_)
            | Self::Seal(_)
            | Self::Quiesce(_)
            | Self::ShowSnapshot(_)
            | Self::HideSnapshot(_)
            | Self::Peer(_) => None,
        }
    }

    /// The user whose permissions count.
    pub fn credentials(&mut self) -> Option<&mut Credentials> {
        match self {
            Self::Open(Open { check: 0, .. }) => None,
            Self::Query { credentials, .. }
            | Self::Modify(Modify { credentials, .. })
            | Self::Open(Open { credentials, .. })
            | Self::OpenAt(OpenAt { credentials, .. })
            | Self::Delegate(Delegate { credentials, .. })
            | Self::Create(Create { credentials, .. }) => Some(credentials),
            _ => None,
        }
    }

    /// The inodes that it names by FID, where a program would have had to follow a path.
    pub fn inodes(&self) -> Vec<Fid> {
        match self {
            Self::Query { query, .. } => query.inodes(),
            Self::OpenAt(OpenAt { at, .. }) | Self::Delegate(Delegate { at, .. }) => vec![at.parent],
            Self::Create(Create { parent: fid, .. })
            | Self::Open(Open { fid, .. })
            | Self::TestLock(TestLock { fid, .. }) => vec![*fid],
            Self::Modify(Modify { changes, .. }) => changes.iter().flat_map(Change::inodes).collect(),
            _ => Vec::new(),
        }
    }
}

/// A request that is carried out once, as it is sent to one incarnation of the MDS.
///
/// A refusal is not committed. So no later incarnation carries out this attempt, which may be a late copy of a refused one.
/// It still gives an answer that has been committed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attempt {
    /// The same in each attempt.
    pub id: RequestId,
    /// The latest that the client knows of.
    pub incarnation: u64,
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

/// For each name of a [`query::Many`], its inode and, if the contents were asked for, where they are. A
/// capability there is for reading, and opens nothing. `None` says to ask for the name alone. The list ends
/// early when the answer is full.
pub type Gathered = Vec<Option<Result<(Attr, Option<Storage>)>>>;
