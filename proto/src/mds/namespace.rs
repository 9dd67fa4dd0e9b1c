//! What can be asked about names and inodes, and what can be changed.

use serde::{Deserialize, Serialize};

use super::Opened;
use crate::Fid;
use crate::copy::Likeness;
use crate::inode::{Attr, Child, RenameMode, SetAttr};
use crate::layout::{Layout, StripeSpec};
use crate::shards::ShardSpec;
use crate::small::Contents;
use crate::xattr::XattrMode;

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

/// The answer to [`OpenAt`](super::OpenAt).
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
    /// A regular file with no name, as `parent` would have it. Only [`Create`](super::Create) makes one.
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
pub enum Striping {
    /// A file's layout.
    File(Layout),
    /// A file that lives in its inode, and the layout that it will ask for when it leaves that.
    Small(StripeSpec),
    /// A directory's default, completed from the root's.
    Directory(StripeSpec),
}
