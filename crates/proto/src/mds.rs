//! Requests to an MDT.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::capability::{Access, Capability};
use crate::inode::{Attr, Credentials, RenameMode, SetAttr};
use crate::layout::{Layout, StripeSpec};
use crate::lock::Lock;
use crate::oss::ObjectStat;
use crate::xattr::XattrMode;
use crate::{Fid, RequestId, SessionId, Timestamp};

/// A session's leases end this long after the MDS last heard from it.
pub const LEASE_TIME: Duration = Duration::from_secs(10);
/// The most notices in one answer, and the most claims or locks in one request.
pub const BATCH: usize = 1024;
/// The permission bit for reading.
pub const MAY_READ: u16 = 4;
/// The permission bit for writing.
pub const MAY_WRITE: u16 = 2;
/// The permission bit for executing or searching.
pub const MAY_EXECUTE: u16 = 1;

/// A request to an MDT. The answer to a query, a change, an open or a create is followed by
/// [`Facts`](crate::view::Facts).
#[derive(Clone, Debug, Serialize, Deserialize)]
#[expect(missing_docs, reason = "each variant explains its fields")]
pub enum Request {
    /// Answered by a [`Health`](crate::status::Health).
    Health,
    /// Starts `session`, and evicts any other with the same `owner`. Answered by the MDS's incarnation.
    Connect { session: SessionId, owner: Option<u128> },
    /// Ends a session that has nothing in flight. Answered by `()`.
    Disconnect { session: SessionId },
    /// Renews the session's leases, and waits a while for notices with an id above `after`.
    /// Answered by a [`Polled`].
    Poll { session: SessionId, incarnation: u64, after: u64 },
    /// Reports that notice `id` has been acted on, with the holder's view of the file if it was
    /// asked for and has one. Answered by `()`.
    Acknowledge { session: SessionId, id: u64, written: Option<ObjectStat> },
    /// Tells a restarted MDS what the session has open and locked. `last` ends the list. Answered by `()`.
    Reclaim { session: SessionId, incarnation: u64, claims: Vec<Claim>, locks: Vec<(Fid, Lock)>, last: bool },
    /// Renews the capability of a file that is open. Answered by the [`Capability`].
    Capability { session: SessionId, fid: Fid },
    /// Reads the namespace.
    Query { session: SessionId, credentials: Credentials, query: Query },
    /// Changes the namespace. The sender has stopped using what it knows of the inodes `aware`.
    /// Answered by the [`Attr`] of the inode that it concerns.
    Change { id: RequestId, credentials: Credentials, change: Change, aware: Vec<Fid> },
    /// Opens `fid`, or asks again for a lease on it. `check` holds the permission bits that the
    /// caller must have, and may be 0 only for a file that is already open. A writer has stopped using
    /// what it knows of the inode. Answered by an [`Opened`].
    Open { id: RequestId, credentials: Credentials, fid: Fid, intent: Intent, check: u16 },
    /// Makes a regular file, which must not exist, and opens it. The sender has stopped using what it
    /// knows of the directory. Answered by an [`Opened`].
    Create {
        id: RequestId,
        credentials: Credentials,
        at: Name,
        mode: u16,
        umask: u16,
        stripe: StripeSpec,
        intent: Intent,
    },
    /// Lowers the session's access to `keep`, or closes the file. Answered by `()`.
    Close { id: RequestId, fid: Fid, keep: Option<Access>, written: Option<ObjectStat> },
    /// Takes or drops a lock on an open file, without waiting. After a conflict the session is told
    /// when to try again. Answered by a serial, as in [`Opened`].
    Lock { id: RequestId, fid: Fid, lock: Lock },
    /// Answered by the [`Lock`] that stands in the way of `lock`, if any.
    TestLock { session: SessionId, fid: Fid, lock: Lock },
    /// Says that the session's kernel keeps pages of an open file. Answered by a serial, as in [`Opened`].
    Page { session: SessionId, fid: Fid },
    /// Has every other session that keeps pages of the file drop them. Answered by `()`.
    Publish { session: SessionId, fid: Fid },
}

/// A name in a directory.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Name {
    /// The directory.
    pub parent: Fid,
    /// The name.
    pub name: Vec<u8>,
}

/// A request that commits nothing.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[expect(missing_docs, reason = "each variant explains its fields")]
pub enum Query {
    /// Answered by the [`Attr`], if there is such a name. It may be `.` or `..`.
    Lookup(Name),
    /// Answered by the [`Attr`], if the caller has the permission bits `check`.
    GetAttr { fid: Fid, check: u16 },
    /// Answered by a [`Listing`](crate::inode::Listing) of what comes after `cursor`.
    ReadDir { fid: Fid, cursor: u64 },
    /// Answered by the target's bytes.
    ReadLink(Fid),
    /// Answered by a [`Striping`].
    Striping(Fid),
    /// Answered by the value, if there is one.
    GetXattr { fid: Fid, name: Vec<u8> },
    /// Answered by the names.
    ListXattrs(Fid),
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
    },
    Link {
        fid: Fid,
        at: Name,
    },
    Unlink(Name),
    RemoveDir(Name),
    Rename {
        from: Name,
        to: Name,
        mode: RenameMode,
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
            Self::SetAttr { .. } | Self::SetDefault { .. } | Self::SetXattr { .. } => Vec::new(),
        }
    }

    /// The inodes that it changes, apart from those that its names stand for.
    pub fn inodes(&self) -> Vec<Fid> {
        let own = match self {
            Self::Link { fid, .. }
            | Self::SetAttr { fid, .. }
            | Self::SetDefault { fid, .. }
            | Self::SetXattr { fid, .. } => Some(*fid),
            _ => None,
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
    /// A directory.
    Directory,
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
    /// A directory's default, completed from the root's.
    Directory(StripeSpec),
}

/// What an opener means to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Intent {
    /// Read.
    Read,
    /// Read and write.
    Write,
    /// Write at the end, which only one client may do at a time.
    Append,
}

impl Intent {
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
    /// Its layout.
    pub layout: Layout,
    /// A write changes the mtime only if its stamp is above this.
    pub stamp: Timestamp,
    /// The right to use its objects.
    pub capability: Capability,
    /// The lease.
    pub lease: Lease,
    /// A recall with a higher id takes this lease back, even if it arrives first. With 0, the grant is void.
    pub serial: u64,
}

/// A file that a session had open when the MDS restarted.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Claim {
    /// The file.
    pub fid: Fid,
    /// How it is open.
    pub access: Access,
    /// The lease held.
    pub lease: Lease,
    /// Whether the session's kernel keeps pages of it.
    pub paged: bool,
}

/// The answer to a poll.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Polled {
    /// The leases are renewed, and these notices want action.
    Notices(Vec<Notice>),
    /// The MDS restarted, and has this incarnation now: reclaim.
    Restarted(u64),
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
    /// Have the kernel drop its pages of the file.
    DropPages,
    /// A lock has gone, so try again. Nobody waits for this one.
    Unlocked,
}
