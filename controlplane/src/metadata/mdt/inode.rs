//! An inode, as an MDT stores it.

use serde::{Deserialize, Serialize};
use serde_with::As;
use sheen_proto::acl::Acls;
use sheen_proto::checksum_block::whole_checksum_blocks;
use sheen_proto::inode::{Attr, Credentials, FileKind};
use sheen_proto::layout::{Layout, StripeSpec};
use sheen_proto::oss::ObjectStat;
use sheen_proto::shards::{ShardSpec, shard_of};
use sheen_proto::view::View;
use sheen_proto::{Epoch, Error, Fid, Result, SessionId, Timestamp};
use sheen_volume::Stored;

use super::rows::DataVersion;
use super::stored::{StoredAttr, StoredShardSpec, StoredStripeSpec};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Inode {
    #[serde(with = "As::<StoredAttr>")]
    pub(crate) attr: Attr,
    pub(crate) body: Body,
    pub(crate) acls: Acls,
    /// What the names of its extended attributes take, each with a NUL, and what their values take.
    pub(crate) xattr_bytes: (usize, usize),
    pub(crate) has_capabilities: bool,
}

impl Stored for Inode {}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Body {
    File(File),
    Small(Small),
    Directory(Directory),
    Symlink(Vec<u8>),
    Special,
}

/// A regular file whose data is in objects.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct File {
    pub(crate) layout: Layout,
    pub(crate) write_state: WriteState,
    /// The highest write stamp that the mtime accounts for.
    pub(crate) stamp: Timestamp,
    /// Whether an OST can have heard of the file.
    pub(crate) has_objects: bool,
    /// The objects of this many stripes, from the first, are known to exist.
    pub(crate) made: u16,
}

/// A regular file whose data is on the MDT, and is exactly as long as its size. It has no write state: only the
/// holder of the exclusive lease can know better than the MDT.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Small {
    /// Its limit, and the layout that it asks for beyond that.
    #[serde(with = "As::<StoredStripeSpec>")]
    pub(crate) spec: StripeSpec,
    pub(crate) stamp: Timestamp,
}

/// Whether the inode's size and mtime can be trusted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum WriteState {
    /// They can.
    Clear,
    /// Open for writing, and never by any session but the one that made it.
    Creator(SessionId),
    /// Open for writing.
    Open,
    /// The size is right, and the objects are still to be cut to it.
    Truncating,
}

/// A directory, or one shard of it. Each shard has a copy of the directory's owner, permissions and defaults, and its own
/// times and link count.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Directory {
    /// Only the first shard's is kept true.
    pub(crate) parent: Fid,
    #[serde(with = "As::<StoredStripeSpec>")]
    pub(crate) default: StripeSpec,
    #[serde(with = "As::<Option<StoredShardSpec>>")]
    pub(crate) shard_default: Option<ShardSpec>,
    /// Empty unless it is striped.
    pub(crate) shards: Vec<Fid>,
    pub(crate) last_cursor: u64,
}

impl Directory {
    pub(crate) fn under(parent: Fid) -> Self {
        Self {
            parent,
            default: StripeSpec::default(),
            shard_default: None,
            shards: Vec::new(),
            last_cursor: 0,
        }
    }
}

impl Inode {
    pub(crate) fn new(attr: Attr, body: Body) -> Self {
        Self { attr, body, acls: Acls::default(), xattr_bytes: (0, 0), has_capabilities: false }
    }

    /// Has it, and all that it names, be in `snapshot`.
    pub(super) fn in_snapshot(mut self, snapshot: Epoch) -> Self {
        match &mut self.body {
            Body::Directory(Directory { parent, shards, .. }) => {
                *parent = if self.attr.fid == Fid::ROOT { Fid::SNAPSHOTS } else { parent.at(snapshot) };
                shards.iter_mut().for_each(|shard| *shard = shard.at(snapshot));
            }
            Body::File(file) => {
                file.layout.move_to(snapshot);
                // Its size holds, whatever that of its objects, so these are not to be asked.
                if file.write_state == WriteState::Truncating {
                    file.write_state = WriteState::Clear;
                    file.has_objects = false;
                }
            }
            _ => {}
        }
        self.attr.fid = self.attr.fid.at(snapshot);
        self
    }

    pub(crate) fn check(&self, who: &Credentials, wanted: u16) -> Result<()> {
        self.acls.check(&self.attr, who, wanted)
    }

    /// `unsettled` says that the file may be being written.
    pub(crate) fn view(&self, unsettled: bool) -> View {
        View {
            attr: self.attr.clone(),
            acls: self.acls.clone(),
            has_xattrs: self.xattr_bytes.0 > 0,
            has_capabilities: self.has_capabilities,
            small: self.small().is_some(),
            parent: self.directory().ok().map(|directory| directory.parent),
            unsettled: unsettled.then(|| self.stat().stamp),
        }
    }

    pub(crate) fn check_regular(&self) -> Result<()> {
        match self.attr.kind {
            FileKind::File => Ok(()),
            FileKind::Directory => Err(Error::IsDirectory),
            _ => Err(Error::invalid("not a regular file")),
        }
    }

    pub(crate) fn file(&mut self) -> Result<&mut File> {
        if let Body::File(file) = &mut self.body {
            Ok(file)
        } else {
            Err(Error::invalid("it has no objects"))
        }
    }

    pub(crate) fn layout(&self) -> Option<&Layout> {
        if let Body::File(file) = &self.body { Some(&file.layout) } else { None }
    }

    pub(crate) fn small(&self) -> Option<&Small> {
        if let Body::Small(small) = &self.body { Some(small) } else { None }
    }

    pub(crate) fn directory(&self) -> Result<&Directory> {
        if let Body::Directory(directory) = &self.body { Ok(directory) } else { Err(Error::NotDirectory) }
    }

    pub(crate) fn directory_mut(&mut self) -> Result<&mut Directory> {
        if let Body::Directory(directory) = &mut self.body { Ok(directory) } else { Err(Error::NotDirectory) }
    }

    /// All shards of its directory, or else only itself.
    pub(crate) fn shards(&self) -> &[Fid] {
        match self.directory() {
            Ok(directory) if !directory.shards.is_empty() => &directory.shards,
            _ => std::slice::from_ref(&self.attr.fid),
        }
    }

    /// The directory that it is a shard of, or else itself.
    pub(crate) fn whole(&self) -> Fid {
        self.shards()[0]
    }

    /// The shard of its directory that holds `name`.
    pub(crate) fn shard_for(&self, name: &[u8]) -> Fid {
        shard_of(self.shards(), name).unwrap_or(self.attr.fid)
    }

    /// The shard `fid` of this directory, with this one's times and counts.
    pub(crate) fn as_shard(&self, fid: Fid) -> Self {
        let mut shard = Self { xattr_bytes: (0, 0), has_capabilities: false, ..self.clone() };
        shard.attr.fid = fid;
        shard
    }

    /// How many of its objects are known to exist.
    pub(crate) fn made(&self) -> u16 {
        if let Body::File(file) = &self.body { file.made } else { 0 }
    }

    pub(crate) fn write_state(&self) -> WriteState {
        if let Body::File(file) = &self.body { file.write_state } else { WriteState::Clear }
    }

    /// What the inode itself knows of its data.
    pub(crate) fn stat(&self) -> ObjectStat {
        let stamp = match &self.body {
            Body::File(File { stamp, .. }) | Body::Small(Small { stamp, .. }) => *stamp,
            _ => Timestamp::default(),
        };
        ObjectStat { size: self.attr.size, allocated: self.attr.allocated, stamp }
    }

    /// The caller has had it absorb what its writers know.
    pub(crate) fn data_version(&self) -> DataVersion {
        DataVersion { generation: self.layout().map(Layout::generation), stamp: self.stat().stamp }
    }

    pub(crate) fn absorb(&mut self, written: ObjectStat) {
        if let Body::File(File { stamp, .. }) | Body::Small(Small { stamp, .. }) = &mut self.body {
            self.attr.absorb(written, *stamp);
            *stamp = written.stamp.max(*stamp);
        }
    }

    /// Gives a small file the size of its data.
    pub(crate) fn hold(&mut self, data: &[u8]) {
        self.attr.size = data.len() as u64;
        self.attr.allocated = whole_checksum_blocks(data.len() as u64);
    }
}
