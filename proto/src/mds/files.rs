//! Open files: their leases, and what the MDS demands of those who hold them.

use serde::{Deserialize, Serialize};

use crate::capability::{Access, Capability};
use crate::inode::Attr;
use crate::layout::Layout;
use crate::loan::{Author, NameHash};
use crate::oss::ObjectStat;
use crate::small::Contents;
use crate::{Fid, Timestamp};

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
    /// Nobody else has the file open, but for idle readers: also write behind.
    Exclusive,
    /// A reader has stood aside for a writer, and must ask again before it reads.
    Idle,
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
        match self {
            Self::Shared | Self::Exclusive => Self::Shared,
            Self::None | Self::Append | Self::Relaxed => Self::None,
            Self::Idle => Self::Idle,
        }
    }
}

/// Orders grants and notices: the MDS's incarnation in the high bits, then a count.
pub type Serial = u64;

/// The lowest serial of an incarnation.
pub fn first_serial(incarnation: u64) -> Serial {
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
    /// Whether idle readers have it open, so that even an exclusive holder has to publish.
    pub has_idle_readers: bool,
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
pub struct HeldFile {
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

/// The answer to [`Reopen`](super::Reopen). The session holds no lease.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reopened {
    /// As in [`Opened`].
    pub serial: u64,
    /// Whether another session may have written meanwhile. Pages that were stored to before must then not land.
    pub contended: bool,
}

/// Whose kernels a [`Publish`](super::Publish) is for.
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
    /// Unless the file is being read, give up the lease for [`Lease::Idle`].
    StandAside,
    /// Report the size and stamp, and keep the lease.
    Glimpse,
    /// Forget the inode and its names.
    Forget,
    /// Have the kernel write back and drop its pages of the file, and take it to be at least this long.
    Refresh(u64),
    /// The file has been truncated to this size, and the kernel may take it to be longer.
    Cut(u64),
    /// Have the kernel write back and drop them, and give up the page token.
    YieldPages,
    /// A lock has gone, so try again. Nobody waits for this one.
    Unlocked,
    /// Have the kernel drop a name of this shard, unless the change is that kernel's own.
    RecallName(NameHash, Author),
    /// Stop [logging](super::log), and have the log committed.
    ReturnDelegation,
}

/// What a holder says once it has acted on a notice.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Response {
    /// Nothing more.
    #[default]
    Done,
    /// To [`Demand::Glimpse`], if it knows the file.
    Written(ObjectStat),
    /// To [`Demand::StandAside`], if it has.
    StoodAside,
}
