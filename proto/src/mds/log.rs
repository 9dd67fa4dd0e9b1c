//! The namespace log: the changes that a client has made by itself, to inodes that are *delegated* to it.
//!
//! The MDS recalls a session's delegation before it lets any other session see or change one of its inodes. What the
//! session makes in a delegated directory is delegated too.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::{Name, Node, Storage};
use crate::inode::{Attr, Child, Credentials, SetAttr};
use crate::oss::ObjectStat;
use crate::small::Contents;
use crate::{Error, Fid, Timestamp};

/// The most entries of a directory that one request has delegated for removal.
pub const MAX_VICTIMS: u16 = 1024;
/// A client logs no new file while it has this many open.
pub const MAX_OPEN: usize = 1024;

/// What a session wants a directory for.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Purpose {
    /// To make a name. If its FIDs are `spent`, this is where they ended, and its log has none of them left.
    #[expect(missing_docs, reason = "the variant explains it")]
    Make { spent: Option<Fid> },
    /// To remove a name, and probably this many `others`.
    #[expect(missing_docs, reason = "the variant explains it")]
    Remove { others: u16 },
}

/// What may be made in a delegated directory, and in those that are made there.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rights {
    /// How large a new file may be in its inode. With 0, only the MDS can place one.
    pub small_up_to: u32,
    /// Whether new directories stay on this MDT.
    pub directories: bool,
}

/// A directory has been delegated.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Granted {
    /// What may be made there.
    pub rights: Rights,
    /// The session's FIDs, to be used in order. They are also its grant of space: the MDT has room for those inodes.
    pub fids: Range<Fid>,
    /// Inodes of the directory that are delegated with it.
    pub victims: Vec<Fid>,
}

/// An inode's times as the client knew them. A session that has lost its delegation changes the inode only if it still has them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Times {
    mtime: Timestamp,
    ctime: Timestamp,
}

impl Times {
    /// Those of `attr`.
    pub fn of(attr: &Attr) -> Self {
        Self { mtime: attr.mtime, ctime: attr.ctime }
    }
}

/// What the only writer of a file in objects knows at its last close.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Settlement {
    /// The size, the space and the stamp.
    pub written: ObjectStat,
    /// How many of the first objects it has written to.
    pub stripes: u16,
    /// The version of the newest map that it may have written under.
    pub map: u64,
}

/// The answer to [`Log`](super::Log).
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Logged {
    /// The refusal, if any, of each record that the commit had room for.
    pub refusals: Vec<Option<Error>>,
    /// Where the files that have been spilled are. After a failover or a suspension, the client has to ask.
    pub spilled: Vec<(Fid, Storage)>,
}

/// One change. Its call has returned, unless it is a link, a rename, a store or a spill.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[expect(missing_docs, reason = "the fields are those of the requests that do the same")]
pub enum Record {
    /// A directory, a symbolic link, or a regular file. That is then open under the exclusive lease.
    Make {
        who: Credentials,
        now: Timestamp,
        at: Name,
        fid: Fid,
        mode: u16,
        umask: u16,
        node: Node,
        small_up_to: u32,
    },
    Remove {
        who: Credentials,
        now: Timestamp,
        at: Name,
        victim: Child,
        times: Times,
    },
    Link {
        who: Credentials,
        now: Timestamp,
        at: Name,
        fid: Fid,
    },
    /// Of anything but a directory, to a name that is free.
    Rename {
        who: Credentials,
        now: Timestamp,
        from: Name,
        to: Name,
        fid: Fid,
    },
    /// Of a new file, by its owner, who has `written` to it.
    SetAttr {
        who: Credentials,
        now: Timestamp,
        fid: Fid,
        times: Times,
        set: SetAttr,
        written: ObjectStat,
    },
    Store {
        fid: Fid,
        contents: Contents,
        stamp: Timestamp,
    },
    /// Gives objects to a new file that has stored nothing.
    Spill(Fid),
    /// The last close of a file that the log has made. One in objects has a settlement.
    Close(Fid, Option<Settlement>),
}

impl Record {
    /// The inode that it makes, removes or changes.
    pub fn fid(&self) -> Fid {
        match self {
            Self::Make { fid, .. }
            | Self::SetAttr { fid, .. }
            | Self::Store { fid, .. }
            | Self::Link { fid, .. }
            | Self::Rename { fid, .. }
            | Self::Spill(fid)
            | Self::Close(fid, _) => *fid,
            Self::Remove { victim, .. } => victim.fid,
        }
    }

    /// The names that it makes or removes.
    pub fn names(&self) -> impl Iterator<Item = &Name> {
        let names = match self {
            Self::Make { at, .. } | Self::Link { at, .. } | Self::Remove { at, .. } => [Some(at), None],
            Self::Rename { from, to, .. } => [Some(from), Some(to)],
            _ => [None, None],
        };
        names.into_iter().flatten()
    }

    /// That inode, and the directories of those names.
    pub fn inodes(&self) -> impl Iterator<Item = Fid> {
        self.names().map(|at| at.parent).chain([self.fid()])
    }

    /// Whether it opens its inode.
    pub fn opens(&self) -> bool {
        matches!(self, Self::Make { node: Node::File(_), .. })
    }

    /// The user whose permissions count.
    pub fn credentials(&mut self) -> Option<&mut Credentials> {
        match self {
            Self::Make { who, .. }
            | Self::Remove { who, .. }
            | Self::Link { who, .. }
            | Self::Rename { who, .. }
            | Self::SetAttr { who, .. } => Some(who),
            Self::Store { .. } | Self::Spill(_) | Self::Close(..) => None,
        }
    }

    /// The time of the change, if it has one.
    pub fn time(&self) -> Option<Timestamp> {
        match self {
            Self::Make { now, .. }
            | Self::Remove { now, .. }
            | Self::Link { now, .. }
            | Self::Rename { now, .. }
            | Self::SetAttr { now, .. } => Some(*now),
            Self::Store { .. } | Self::Spill(_) | Self::Close(..) => None,
        }
    }

    /// Whether it leaves all rows as they are.
    pub fn is_bare_close(&self) -> bool {
        matches!(self, Self::Close(_, None))
    }
}
