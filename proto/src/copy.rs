//! What `sheen cp` reads of a file, and makes a copy with, many files to a request.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::Timestamp;
use crate::layout::StripeSpec;
use crate::shards::ShardSpec;
use crate::small::Contents;

/// Extended attributes by name, with the ACLs.
pub type Xattrs = BTreeMap<Vec<u8>, Vec<u8>>;

/// What a file has besides its attributes and its objects.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Original {
    /// Those that the caller may see.
    pub xattrs: Xattrs,
    /// A small file's layout, or a directory's own default.
    pub stripe: StripeSpec,
    /// Where a directory's subdirectories go.
    pub shard_default: Option<ShardSpec>,
    /// A small file's data, or a symbolic link's target.
    pub data: Contents,
}

/// What a new file takes over from its original. It inherits no ACL. An owner or a group that the caller may not give
/// is left out, and its set-id bit with it.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[expect(missing_docs, reason = "the fields are those of `Attr`")]
pub struct Likeness {
    pub uid: u32,
    pub gid: u32,
    pub atime: Timestamp,
    pub mtime: Timestamp,
    pub relaxed: Option<bool>,
    pub xattrs: Xattrs,
}

/// A file that is to appear whole.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NewFile {
    /// Its name.
    pub name: Vec<u8>,
    /// Its permission bits.
    pub mode: u16,
    /// Its data.
    pub contents: Contents,
    /// Its other attributes.
    pub like: Likeness,
}

/// At least the bytes that `xattrs` take in a message, or in an MDT's log.
pub fn weight(xattrs: &Xattrs) -> usize {
    xattrs.iter().map(|(name, value)| 64 + name.len() + value.len()).sum()
}

impl NewFile {
    /// The bytes that its name, its data and its extended attributes take.
    pub fn weight(&self) -> usize {
        2 * self.name.len() + self.contents.data().len() + weight(&self.like.xattrs)
    }
}
