//! An inode's attributes.

use serde::{Deserialize, Serialize};
use sheen_proto::inode::{self, Credentials, FileKind, SetTime};
use sheen_proto::{Fid, Timestamp};

/// An inode's attributes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Attr {
    /// The inode's identity.
    pub fid: Fid,
    /// Its type.
    pub kind: FileKind,
    /// Permission bits, with setuid, setgid and sticky.
    pub mode: u16,
    /// The owner.
    pub uid: u32,
    /// The group.
    pub gid: u32,
    /// The number of hard links.
    pub nlink: u32,
    /// The device number of a device node.
    pub rdev: u32,
    /// The length in bytes.
    pub size: u64,
    /// The bytes that the data takes, which leaves out holes.
    pub allocated: u64,
    /// Whether clients that share the file may buffer writes until they sync, close or unlock it.
    /// A directory passes this on to what is made in it.
    pub relaxed: bool,
    /// Over how many MDTs a directory's names are hashed. It is 1 for anything else.
    pub shards: u16,
    /// The access time. Reading does not change it.
    pub atime: Timestamp,
    /// When the contents last changed.
    pub mtime: Timestamp,
    /// When the inode last changed.
    pub ctime: Timestamp,
    /// When it was made.
    pub btime: Timestamp,
    pub(crate) being_written: bool,
    #[serde(skip)]
    pub(crate) shard_times: u64,
}

impl From<inode::Attr> for Attr {
    fn from(sent: inode::Attr) -> Self {
        let inode::Attr {
            fid,
            kind,
            mode,
            uid,
            gid,
            nlink,
            rdev,
            size,
            allocated,
            relaxed,
            shards,
            atime,
            mtime,
            ctime,
            btime,
            being_written,
            shard_times,
        } = sent;
        Self {
            fid,
            kind,
            mode,
            uid,
            gid,
            nlink,
            rdev,
            size,
            allocated,
            relaxed,
            shards,
            atime,
            mtime,
            ctime,
            btime,
            being_written,
            shard_times,
        }
    }
}

impl From<Attr> for inode::Attr {
    fn from(attr: Attr) -> Self {
        let Attr {
            fid,
            kind,
            mode,
            uid,
            gid,
            nlink,
            rdev,
            size,
            allocated,
            relaxed,
            shards,
            atime,
            mtime,
            ctime,
            btime,
            being_written,
            shard_times,
        } = attr;
        Self {
            fid,
            kind,
            mode,
            uid,
            gid,
            nlink,
            rdev,
            size,
            allocated,
            relaxed,
            shards,
            atime,
            mtime,
            ctime,
            btime,
            being_written,
            shard_times,
        }
    }
}

/// Changes to an inode. A field left at `None` stays as it is.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
#[expect(missing_docs, reason = "the fields are those of `Attr`")]
pub struct SetAttr {
    pub mode: Option<u16>,
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    pub size: Option<u64>,
    pub atime: Option<SetTime>,
    pub mtime: Option<SetTime>,
    pub relaxed: Option<bool>,
    /// Whether setuid and setgid go, if a kernel has said.
    pub(crate) drop_privileges: Option<bool>,
    pub(crate) drop_capabilities: bool,
}

impl SetAttr {
    /// As on Linux, a truncate by anybody but root clears setuid and setgid.
    pub(crate) fn sent_by(self, who: &Credentials) -> inode::SetAttr {
        let Self { mode, uid, gid, size, atime, mtime, relaxed, drop_privileges, drop_capabilities } = self;
        let drop_privileges = drop_privileges.unwrap_or(size.is_some() && who.uid != 0);
        inode::SetAttr { mode, uid, gid, size, atime, mtime, relaxed, drop_privileges, drop_capabilities }
    }
}

/// One name in a directory.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct DirEntry {
    /// Any bytes but `/` and NUL.
    pub name: Vec<u8>,
    /// The inode.
    pub fid: Fid,
    /// Its type.
    pub kind: FileKind,
    /// Its attributes, if they came with the listing. Those of a file that is being written do not, for example.
    pub attr: Option<Attr>,
    /// Continues the listing after this entry, even once the entry is gone.
    pub cursor: u64,
}

impl From<inode::DirEntry> for DirEntry {
    fn from(inode::DirEntry { name, fid, kind, attr, cursor }: inode::DirEntry) -> Self {
        Self { name, fid, kind, attr: attr.map(Into::into), cursor }
    }
}
