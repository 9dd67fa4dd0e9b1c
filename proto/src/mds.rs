//! Requests to an MDT.

use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::activity::Label;
use crate::capability::{Access, Capability};
use crate::copy::Likeness;
use crate::find::Filter;
use crate::inode::{Attr, Child, Credentials, RenameMode, SetAttr};
use crate::key::Rank;
use crate::layout::{Layout, StripeSpec};
use crate::lock::{Lock, LockOwner};
use crate::oss::ObjectStat;
use crate::shards::ShardSpec;
use crate::small::Contents;
use crate::xattr::XattrMode;
use crate::{Epoch, Fid, OstIndex, RequestId, Result, SessionId, Timestamp, diff, lfsck};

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

/// A name in a directory.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Name {
    /// The directory or, if it is striped, the shard that the name hashes to.
    pub parent: Fid,
    /// The name.
    pub name: Vec<u8>,
}

impl Name {
    /// Whether it is that of `/.snapshots`.
    pub fn is_snapshots(&self) -> bool {
        self.parent == Fid::ROOT && self.name == crate::snapshot::FOLDER
    }

    /// The name of `/.snapshots`.
    pub fn snapshots() -> Self {
        Self { parent: Fid::ROOT, name: crate::snapshot::FOLDER.into() }
    }
}

/// A request that commits nothing.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[expect(missing_docs, reason = "each variant explains its fields")]
pub enum Query {
    /// Answered by a [`Found`], if there is such a name. It may be `.` or `..`.
    Lookup { at: Name, depth: Depth },
    /// Answered by the [`Attr`] as a lookup gives it: the stored one, if the objects cannot be asked.
    Inode { fid: Fid, depth: Depth },
    /// Looks up names of one MDT. Nothing of it may be cached. Answered by a [`Gathered`].
    Many { names: Vec<Name>, depth: Depth },
    /// Answered by the [`Attr`], if the caller has the permission bits `check`.
    GetAttr { fid: Fid, check: u16 },
    /// Answered by a [`Listing`](crate::inode::Listing) of what comes after `cursor` in one shard.
    ReadDir { fid: Fid, cursor: u64 },
    /// Answered by a [`Sifted`](crate::find::Sifted) of the same, with each hit to that `depth`.
    Find { fid: Fid, cursor: u64, filter: Filter, depth: Depth },
    /// Answered by a directory's [`Sharding`](crate::shards::Sharding).
    Sharding(Fid),
    /// Answered by the target's bytes.
    ReadLink(Fid),
    /// Answered by a [`Striping`].
    Striping(Fid),
    /// Answered by the value, if there is one.
    GetXattr { fid: Fid, name: Vec<u8> },
    /// Answered by the names.
    ListXattrs(Fid),
    /// For root only. Answered by the inode's [`Links`] after the one given.
    Links { fid: Fid, after: Option<Name> },
    /// Answered by a directory's [`StripeSpec`], without what the root's default adds to it.
    OwnDefault(Fid),
}

/// How much a lookup is to find out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Depth {
    /// What the name stands for.
    Entry,
    /// Its attributes too.
    Inode,
    /// Also a small file's data.
    Contents,
}

/// What a name has led to.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Found {
    /// The inode.
    pub child: Child,
    /// Its attributes, if they were asked for and it is on this MDT. Of a striped directory, they count one shard.
    pub attr: Option<Attr>,
}

/// The answer to [`Request::OpenAt`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Reached {
    /// The file is open.
    Opened(Box<Opened>),
    /// An earlier copy of the request may have opened this file.
    Repeated(Fid),
    /// Nothing was opened: there is no such name, it is no regular file of this MDT, or its data is among the cache grants.
    Named(Option<Child>),
}

/// Part of a linkEA.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Links {
    /// The inode, or the directory that it is a shard of.
    pub of: Fid,
    /// Up to [`MAX_AT_ONCE`] names, in order. A shard has none.
    pub names: Vec<Name>,
}

/// A change to the namespace.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[expect(missing_docs, reason = "these are the system calls of the same names")]
pub enum Change {
    Make {
        at: Name,
        mode: u16,
        umask: u16,
        node: Node,
        /// What a regular file starts with.
        contents: Contents,
        /// Gives the atime these nanoseconds, by which its maker can know the inode again.
        atime_nanos: Option<u32>,
        /// What it takes over, if it is a copy of something other than a directory.
        like: Option<Box<Likeness>>,
    },
    /// A regular file with no name, as `parent` would have it. Only [`Request::Create`] makes one.
    MakeUnnamed {
        parent: Fid,
        mode: u16,
        umask: u16,
        stripe: StripeSpec,
    },
    /// With `unnamed`, it may be the first name of such a file, which the sender has open.
    Link {
        fid: Fid,
        at: Name,
        unnamed: bool,
    },
    Unlink(Name),
    RemoveDir(Name),
    /// With `whiteout`, a character device numbered 0 takes the old name.
    Rename {
        from: Name,
        to: Name,
        mode: RenameMode,
        whiteout: bool,
    },
    /// With `through_handle`, the session's open file gives the right to truncate.
    SetAttr {
        fid: Fid,
        set: SetAttr,
        through_handle: bool,
    },
    /// Sets a directory's default layout. An empty one drops it.
    SetDefault {
        fid: Fid,
        stripe: StripeSpec,
    },
    /// Sets or drops the default for a directory's subdirectories.
    SetShardDefault {
        fid: Fid,
        spec: Option<ShardSpec>,
    },
    /// Without a value, it removes the attribute.
    SetXattr {
        fid: Fid,
        name: Vec<u8>,
        value: Option<Vec<u8>>,
        mode: XattrMode,
    },
}

impl Change {
    /// The names that it adds, removes or moves.
    pub fn names(&self) -> Vec<&Name> {
        match self {
            Self::Make { at, .. } | Self::Link { at, .. } | Self::Unlink(at) | Self::RemoveDir(at) => {
                vec![at]
            }
            Self::Rename { from, to, .. } => vec![from, to],
            _ => Vec::new(),
        }
    }

    /// The inode whose attributes it sets.
    pub fn subject(&self) -> Option<Fid> {
        match self {
            Self::SetAttr { fid, .. }
            | Self::SetDefault { fid, .. }
            | Self::SetShardDefault { fid, .. }
            | Self::SetXattr { fid, .. } => Some(*fid),
            _ => None,
        }
    }

    /// The inodes that it changes, apart from those that its names stand for.
    pub fn inodes(&self) -> Vec<Fid> {
        let own = match self {
            Self::Link { fid, .. } | Self::MakeUnnamed { parent: fid, .. } => Some(*fid),
            _ => self.subject(),
        };
        self.names().iter().map(|at| at.parent).chain(own).collect()
    }
}

/// What to make.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Node {
    /// An empty regular file.
    File(StripeSpec),
    /// A directory, where its parent's default puts it. Without one it stays on its parent's MDT, except in the root.
    Directory,
    /// A directory on these MDTs.
    PlacedDirectory(ShardSpec),
    /// A symbolic link to these bytes.
    Symlink(Vec<u8>),
    /// A named pipe.
    Fifo,
    /// A socket.
    Socket,
    /// A character device with this number.
    CharDevice(u32),
    /// A block device with this number.
    BlockDevice(u32),
}

/// How a file is striped, or how a directory's new files will be.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Striping {
    /// A file's layout.
    File(Layout),
    /// A file that lives in its inode, and the layout that it will ask for when it leaves that.
    Small(StripeSpec),
    /// A directory's default, completed from the root's.
    Directory(StripeSpec),
}

/// What an opener means to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum OpenIntent {
    /// Read.
    Read,
    /// Read and write.
    Write,
    /// Write at the end, which only one client may do at a time.
    Append,
}

impl OpenIntent {
    /// The access that this takes.
    pub fn access(self) -> Access {
        if self == Self::Read { Access::Read } else { Access::Write }
    }
}

/// What a client may assume about a file until it is recalled.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Lease {
    /// Nothing: every read and write goes to the OSTs.
    #[default]
    None,
    /// As `None`, but no other client appends.
    Append,
    /// As `None`, but write behind until a sync, a close or an unlock.
    Relaxed,
    /// Nobody writes: cache and read ahead.
    Shared,
    /// Nobody else has the file open: also write behind.
    Exclusive,
}

impl Lease {
    /// Whether the holder may cache data and the size.
    pub fn caches(self) -> bool {
        matches!(self, Self::Shared | Self::Exclusive)
    }

    /// Whether the holder may buffer writes.
    pub fn writes_behind(self) -> bool {
        matches!(self, Self::Relaxed | Self::Exclusive)
    }

    /// What is left of the lease when its holder stops writing.
    #[must_use]
    pub fn for_reading(self) -> Self {
        if self.caches() { Self::Shared } else { Self::None }
    }
}

/// Orders grants and notices: the MDS's incarnation in the high bits, then a count.
pub fn first_serial(incarnation: u64) -> u64 {
    incarnation << 40
}

/// An open file.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Opened {
    /// Its attributes. The size is exact under a shared or an exclusive lease.
    pub attr: Attr,
    /// Where its data is.
    pub storage: Storage,
    /// A write changes the mtime only if its stamp is above this.
    pub stamp: Timestamp,
    /// How the session has it open.
    pub access: Access,
    /// The lease.
    pub lease: Lease,
    /// Whether another session has it open for writing too. An Append lease is recalled when one comes.
    pub shared: bool,
    /// A recall with a higher id takes this lease back, even if it arrives first. With 0, the grant is void.
    pub serial: u64,
}

/// Where an open file's data is. Once it is in objects, it stays there.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[expect(missing_docs, reason = "each variant explains its fields")]
pub enum Storage {
    /// In the inode, which holds up to `limit` bytes.
    Inode { contents: Contents, limit: u32 },
    /// In objects, which the capability gives the right to use.
    Objects(Layout, Capability),
}

/// A file that a session had open when the MDS restarted, or suspended it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Reclaim {
    /// The file.
    pub fid: Fid,
    /// How it is open.
    pub access: Access,
    /// The lease held.
    pub lease: Lease,
    /// Whether the session's kernel keeps pages of it.
    pub paged: bool,
    /// Whether the session holds its page token.
    pub page_token: bool,
}

/// The answer to [`Request::Reopen`]. The session holds no lease.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reopened {
    /// As in [`Opened`].
    pub serial: u64,
    /// Whether another session may have written meanwhile. Pages that were stored to before must then not land.
    pub contended: bool,
}

/// Whose kernels a [`Request::Publish`] is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Audience {
    /// All that keep pages, or take the file to be shorter.
    All,
    /// The writers that keep pages, so that they write back what has been stored there.
    PagingWriters,
    /// The writers, after an append that ended at this offset. A kernel computes where its next append begins.
    Appenders(u64),
}

/// The answer to a poll.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Polled {
    /// The leases are renewed, and these notices want action.
    Notices(Vec<Notice>),
    /// The MDS restarted, and has this incarnation now: reclaim.
    Restarted(u64),
    /// The session has been suspended this many times, and has lost its leases, watches and locks: reopen.
    Suspended {
        /// The next poll gives this number.
        suspensions: u32,
        /// Grants up to this one are void.
        serial: u64,
    },
}

/// Something that the MDS needs from a lease holder.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Notice {
    /// Drawn from the same count as [`Opened::serial`].
    pub id: u64,
    /// The file.
    pub fid: Fid,
    /// What to do.
    pub demand: Demand,
}

/// What a notice asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Demand {
    /// Write back, drop caches and give up the lease.
    Recall,
    /// Report the size and stamp, and keep the lease.
    Glimpse,
    /// Forget the inode and its names.
    Forget,
    /// Forget every inode and name.
    ForgetAll,
    /// Have the kernel write back and drop its pages of the file, and take it to be at least this long.
    Refresh(u64),
    /// The file has been truncated to this size, and the kernel may take it to be longer.
    Cut(u64),
    /// Have the kernel write back and drop them, and give up the page token.
    YieldPages,
    /// A lock has gone, so try again. Nobody waits for this one.
    Unlocked,
}
