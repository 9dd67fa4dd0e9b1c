//! The steps that a change is made of. Each concerns one MDT, and has been decided on: applying it checks nothing.

use serde::{Deserialize, Serialize};
use sheen_proto::inode::{Child, FileKind};
use sheen_proto::layout::Layout;
use sheen_proto::mds::Name;
use sheen_proto::small::Contents;
use sheen_proto::xattr::CAPABILITIES;
use sheen_proto::{Fid, Result, Timestamp, rules};
use sheen_volume::Key;

use super::inode::{Body, Inode, WriteState};
use super::rows::{Entry, Listed};
use super::tables::{
    CONTENTS, ORPHANS, SPARES, TRUNCATES, Tables, link_key, listing_key, name_in, name_key, xattr_key,
};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Effect {
    /// Adds an inode with a new FID.
    Make(Box<Inode>),
    /// Puts back an inode that was lost.
    Restore(Box<Inode>),
    /// Replaces an inode, apart from what its names and entries keep up to date.
    Rewrite {
        inode: Box<Inode>,
        sets_mtime: bool,
    },
    /// Removes a directory's shard.
    Discard(Fid),
    Xattr {
        fid: Fid,
        name: Vec<u8>,
        value: Option<Vec<u8>>,
    },
    Contents(Fid, Contents),
    /// Adds or replaces an entry.
    Enter(Name, Child),
    Erase(Name),
    /// Adds a name to a linkEA, or drops it.
    Link {
        fid: Fid,
        at: Name,
        present: bool,
    },
    /// Changes a link count. An inode that is left with none goes, a regular file once it is closed.
    /// With `lingers`, that can still be opened for a moment.
    Count {
        fid: Fid,
        by: i64,
        lingers: bool,
    },
    /// Notes that an inode has been renamed, and a directory's new parent.
    Moved {
        fid: Fid,
        parent: Fid,
    },
    /// Drops a row of a listing.
    Unlist(Fid, u64),
}

impl Effect {
    /// The inode that it changes.
    pub(crate) fn fid(&self) -> Fid {
        match self {
            Self::Make(inode) | Self::Restore(inode) | Self::Rewrite { inode, .. } => inode.attr.fid,
            Self::Enter(at, _) | Self::Erase(at) => at.parent,
            Self::Discard(fid)
            | Self::Xattr { fid, .. }
            | Self::Contents(fid, _)
            | Self::Link { fid, .. }
            | Self::Count { fid, .. }
            | Self::Moved { fid, .. }
            | Self::Unlist(fid, _) => *fid,
        }
    }

    /// At least as many bytes as it takes in a command.
    pub(crate) fn weight(&self) -> usize {
        64 + match self {
            Self::Make(inode) | Self::Restore(inode) | Self::Rewrite { inode, .. } => {
                sheen_proto::encoded_len(inode)
            }
            Self::Xattr { name, value, .. } => name.len() + value.as_ref().map_or(0, Vec::len),
            Self::Contents(_, contents) => contents.data().len(),
            Self::Enter(at, _) | Self::Erase(at) | Self::Link { at, .. } => at.name.len(),
            Self::Discard(_) | Self::Count { .. } | Self::Moved { .. } | Self::Unlist(..) => 0,
        }
    }
}

impl Tables<'_> {
    /// A run of changes of one shard's entries reads and writes its inode once.
    pub(super) fn apply_all(self, effects: impl IntoIterator<Item = (Effect, Timestamp)>) -> Result<()> {
        let mut shard: Option<Inode> = None;
        for (effect, now) in effects {
            let (at, child) = match effect {
                Effect::Enter(at, child) => (at, Some(child)),
                Effect::Erase(at) => (at, None),
                other => {
                    shard
                        .take_if(|shard| shard.attr.fid == other.fid())
                        .inspect(|shard| self.put_inode(shard));
                    self.apply(other, now)?;
                    continue;
                }
            };
            shard.take_if(|shard| shard.attr.fid != at.parent).inspect(|shard| self.put_inode(shard));
            let parent = shard.take().map_or_else(|| self.inode(at.parent), Ok)?;
            self.set_entry(shard.insert(parent), &at, child, now)?;
        }
        shard.inspect(|shard| self.put_inode(shard));
        Ok(())
    }

    pub(crate) fn apply(self, effect: Effect, now: Timestamp) -> Result<()> {
        match effect {
            Effect::Make(inode) => {
                let after = Fid { oid: inode.attr.fid.oid + 1, ..inode.attr.fid };
                self.count(|counters| {
                    counters.inodes += 1;
                    counters.next_file = counters.next_file.max(after);
                })?;
                self.store(&inode)?;
            }
            Effect::Restore(inode) => self.restore(*inode)?,
            Effect::Rewrite { mut inode, sets_mtime } => {
                let old = self.inode(inode.attr.fid)?;
                inode.attr.nlink = old.attr.nlink;
                if let (Body::Directory(new), Body::Directory(current)) = (&mut inode.body, &old.body) {
                    new.last_cursor = current.last_cursor;
                    inode.attr.mtime = if sets_mtime { inode.attr.mtime } else { old.attr.mtime };
                    inode.attr.ctime = inode.attr.ctime.max(old.attr.ctime);
                }
                if let (Some(layout), Some(_)) = (inode.layout(), old.small()) {
                    self.0.remove(Key::new(SPARES).fid(layout.object(0).1));
                }
                self.store(&inode)?;
            }
            Effect::Discard(fid) => self.remove_inode(fid)?,
            Effect::Xattr { fid, name, value: Some(value) } => self.0.put(xattr_key(fid, &name), &value),
            Effect::Xattr { fid, name, value: None } => self.0.remove(xattr_key(fid, &name)),
            Effect::Contents(fid, contents) if contents.data().is_empty() => {
                self.0.remove(Key::new(CONTENTS).fid(fid))
            }
            Effect::Contents(fid, contents) => self.0.put(Key::new(CONTENTS).fid(fid), &contents),
            Effect::Enter(..) | Effect::Erase(_) => self.apply_all([(effect, now)])?,
            Effect::Link { fid, at, present: true } => self.0.put(link_key(fid, &at), &()),
            Effect::Link { fid, at, present: false } => self.0.remove(link_key(fid, &at)),
            Effect::Count { fid, by, .. } => self.add_links(fid, by, now)?,
            Effect::Moved { fid, parent } => {
                let mut inode = self.inode(fid)?;
                inode.directory_mut().into_iter().for_each(|directory| directory.parent = parent);
                inode.attr.ctime = now;
                self.put_inode(&inode);
            }
            Effect::Unlist(shard, cursor) => self.0.remove(listing_key(shard, cursor)),
        }
        Ok(())
    }

    /// Notes that the objects of `layout` have been given out.
    pub(super) fn take_objects(self, layout: &Layout) -> Result<()> {
        let first = layout.object(0).1;
        let after = Fid { oid: first.oid + u32::from(layout.stripe_count()), ..first };
        self.count(|counters| counters.next_object = counters.next_object.max(after))
    }

    /// The rows that have outlived the inode say how many names it has, where, and which extended attributes.
    fn restore(self, mut inode: Inode) -> Result<()> {
        let fid = inode.attr.fid;
        let is_whole = inode.whole() == inode.attr.fid;
        let names = self.links(fid, None, usize::MAX)?;
        match (&mut inode.body, names.first()) {
            (Body::Directory(directory), Some(at)) if is_whole => directory.parent = at.parent,
            (Body::Directory(_), _) | (_, None) => {}
            _ => inode.attr.nlink = names.len().try_into().unwrap_or(u32::MAX),
        }
        for (key, value) in self.0.scan::<Vec<u8>>(xattr_key(fid, b"").and_extensions(), usize::MAX)? {
            let name = name_in(key.fields())?.name;
            inode.xattr_bytes = (inode.xattr_bytes.0 + name.len() + 1, inode.xattr_bytes.1 + value.len());
            inode.has_capabilities |= name == CAPABILITIES;
        }
        if super::survivor::doubts(self.0)?.skipped.iter().any(|skipped| skipped.contains(&fid)) {
            self.count(|counters| counters.inodes += 1)?;
        }
        self.drop_orphan(fid)?;
        self.store(&inode)
    }

    fn store(self, inode: &Inode) -> Result<()> {
        if inode.write_state() == WriteState::Truncating {
            self.0.put(Key::new(TRUNCATES).fid(inode.attr.fid), &());
        }
        self.put_inode(inode);
        inode.layout().map_or(Ok(()), |layout| self.take_objects(layout))
    }

    /// A name that is replaced keeps its cursor, so that a listing in progress sees it exactly once.
    fn set_entry(self, parent: &mut Inode, at: &Name, child: Option<Child>, now: Timestamp) -> Result<()> {
        let old = self.entry(at)?;
        match (child, old) {
            (Some(child), _) => {
                let directory = parent.directory_mut()?;
                directory.last_cursor += 1;
                let cursor = old.map_or(directory.last_cursor, |old| old.cursor);
                self.0.put(name_key(at), &Entry { child, cursor });
                self.0.put(listing_key(at.parent, cursor), &Listed { name: at.name.clone(), child });
            }
            (None, Some(old)) => [name_key(at), listing_key(at.parent, old.cursor)]
                .into_iter()
                .for_each(|key| self.0.remove(key)),
            (None, None) => {}
        }
        if parent.directory().is_ok() {
            rules::note_entry(&mut parent.attr, old.map(|old| old.child), child, now);
        }
        Ok(())
    }

    fn add_links(self, fid: Fid, by: i64, now: Timestamp) -> Result<()> {
        let mut inode = self.inode(fid)?;
        let before = inode.attr.nlink;
        inode.attr.nlink = i64::from(before).saturating_add(by).max(0).try_into().unwrap_or(u32::MAX);
        inode.attr.ctime = now;
        self.put_inode(&inode);
        match (before, inode.attr.nlink, inode.attr.kind) {
            (_, 0, FileKind::File) => self.0.put(Key::new(ORPHANS).fid(fid), &()),
            (_, 0, _) => self.remove_inode(fid)?,
            (0, ..) => self.drop_orphan(fid)?,
            _ => {}
        }
        Ok(())
    }
}
