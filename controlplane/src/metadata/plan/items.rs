//! What a decision can read, and which locks keep that as it was.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use sheen_proto::mds::Name;
use sheen_proto::{Fid, MdtIndex, Result, Timestamp, encode};

use super::Fids;
use crate::metadata::mdt::effects::Effect;
use crate::metadata::mdt::inode::{Body, Inode};
use crate::metadata::mdt::rows::Entry;
use crate::metadata::mdt::tables::Tables;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Item {
    Name(Name),
    Inode(Fid),
    /// Whether a shard has no entries.
    Empty(Fid),
    /// Whether a linkEA has a name.
    Link(Fid, Name),
    Links(Fid),
    /// Whether a FID has been given out.
    Issued(Fid),
    /// A FID for a new inode.
    Fresh(MdtIndex),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Value {
    /// Also false, and whatever is asked of an MDT that does not exist.
    Absent,
    True,
    Inode(Box<Inode>),
    Entry(Entry),
    Links(u32, Name),
    /// It is free for as long as this incarnation lasts.
    Fresh {
        fid: Fid,
        incarnation: u64,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Mode {
    /// For a directory, this allows changes of its other names.
    Shared,
    Sole,
}

/// Names and inodes, in the order in which they are locked.
pub(crate) type Locks = BTreeMap<Item, Mode>;

impl Item {
    pub(crate) fn mdt(&self) -> MdtIndex {
        match self {
            Self::Name(Name { parent: fid, .. })
            | Self::Inode(fid)
            | Self::Empty(fid)
            | Self::Link(fid, _)
            | Self::Links(fid)
            | Self::Issued(fid) => fid.mdt(),
            Self::Fresh(mdt) => *mdt,
        }
    }

    /// The inode that it is, or that it is a name of.
    pub(crate) fn inode(&self) -> Option<Fid> {
        if let Self::Inode(fid) | Self::Name(Name { parent: fid, .. }) = *self { Some(fid) } else { None }
    }

    pub(crate) fn read(&self, tables: Tables<'_>, fids: &Fids) -> Result<Value> {
        let value = match self {
            Self::Name(at) => tables.entry(at)?.map(Value::Entry),
            Self::Inode(fid) => tables.find(*fid)?.map(Box::new).map(Value::Inode),
            Self::Empty(fid) => tables.is_empty(*fid)?.then_some(Value::True),
            Self::Link(fid, at) => tables.has_link(*fid, at)?.then_some(Value::True),
            Self::Links(fid) => {
                let names = tables.links(*fid, None, usize::MAX)?;
                let count = names.len().try_into().unwrap_or(u32::MAX);
                names.into_iter().next().map(|first| Value::Links(count, first))
            }
            Self::Issued(fid) => fids.has_issued(*fid).then_some(Value::True),
            Self::Fresh(_) => Some(Value::Fresh { fid: fids.file(), incarnation: fids.incarnation }),
        };
        Ok(value.unwrap_or(Value::Absent))
    }

    pub(super) fn lock(&self) -> Option<(Self, Mode)> {
        match self {
            Self::Name(_) => Some((self.clone(), Mode::Shared)),
            Self::Inode(fid) | Self::Link(fid, _) | Self::Links(fid) => {
                Some((Self::Inode(*fid), Mode::Shared))
            }
            Self::Empty(fid) => Some((Self::Inode(*fid), Mode::Sole)),
            Self::Issued(_) | Self::Fresh(_) => None,
        }
    }
}

pub(super) fn locks_of(effect: &Effect) -> impl Iterator<Item = (Item, Mode)> {
    let (name, inode) = match effect {
        Effect::Enter(at, _) | Effect::Erase(at) => {
            (Some((Item::Name(at.clone()), Mode::Sole)), Mode::Shared)
        }
        _ => (None, Mode::Sole),
    };
    name.into_iter().chain([(Item::Inode(effect.fid()), inode)])
}

impl Value {
    /// Stands for all of it that a decision across MDTs may depend on. That leaves out what writes to a file, and changes
    /// of a directory's other names, keep changing.
    pub(crate) fn digest(mut self) -> [u8; 16] {
        match &mut self {
            Self::Inode(inode) => {
                let attr = &mut inode.attr;
                attr.size = 0;
                attr.allocated = 0;
                attr.mtime = Timestamp::default();
                attr.ctime = Timestamp::default();
                match &mut inode.body {
                    Body::Directory(directory) => (directory.last_cursor, attr.nlink) = (0, 0),
                    body => *body = Body::Special,
                }
            }
            Self::Fresh { fid, .. } => *fid = Fid::ROOT,
            _ => {}
        }
        *blake3::hash(&encode(&self)).as_bytes().first_chunk().expect("a hash has 32 bytes")
    }
}
