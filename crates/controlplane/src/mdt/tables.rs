//! The rows of an MDT, and typed access to them.

use serde::{Deserialize, Serialize};
use sheen_proto::acl::Acls;
use sheen_proto::inode::{Attr, Credentials, DirEntry, FileKind};
use sheen_proto::layout::{Layout, StripeSpec};
use sheen_proto::mds::Name;
use sheen_proto::oss::ObjectStat;
use sheen_proto::view::View;
use sheen_proto::{Error, Fid, Result, SessionId, Timestamp};
use sheen_volume::Key;

use crate::raft::Rows;

/// One row: [`Counters`].
const COUNTERS: u8 = b'n';
/// FID → [`Inode`].
const INODES: u8 = b'i';
/// Directory, name → [`Entry`].
const NAMES: u8 = b'd';
/// Directory, cursor → name, FID, kind: the same entries in the order of a listing.
const LISTING: u8 = b'e';
/// FID, directory, name: the linkEA.
const LINKS: u8 = b'l';
/// FID, name → the value of an extended attribute.
const XATTRS: u8 = b'x';
/// FID: files that have lost their last name, and whose objects may still exist.
pub(crate) const ORPHANS: u8 = b'o';
/// FID: files whose truncate has not reached every object.
pub(crate) const TRUNCATES: u8 = b't';
/// Session → [`SessionRow`].
pub(crate) const SESSIONS: u8 = b's';
/// Session, request number → the answer.
pub(super) const ANSWERS: u8 = b'a';

#[derive(Serialize, Deserialize)]
pub(crate) struct Counters {
    /// How many times an MDS has started on this MDT.
    pub(crate) incarnation: u64,
    pub(crate) inodes: u64,
    pub(super) next_file: Fid,
    pub(super) next_object: Fid,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Inode {
    pub(crate) attr: Attr,
    pub(crate) body: Body,
    pub(crate) acls: Acls,
    /// What the names of its extended attributes take, each with a NUL, and what their values take.
    pub(super) xattr_bytes: (usize, usize),
    pub(super) has_capabilities: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Body {
    File(File),
    Directory(Directory),
    Symlink(Vec<u8>),
    Special,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct File {
    pub(crate) layout: Layout,
    pub(crate) mark: Mark,
    /// The highest write stamp that the mtime accounts for.
    pub(crate) stamp: Timestamp,
    /// Whether an OST can have heard of the file.
    pub(crate) has_objects: bool,
}

/// Whether the inode's size and mtime can be trusted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Mark {
    /// They can.
    Clear,
    /// Open for writing, and never by any session but the one that made it.
    Creator(SessionId),
    /// Open for writing.
    Open,
    /// The size is right, and the objects are still to be cut to it.
    Truncating,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Directory {
    pub(crate) parent: Fid,
    pub(crate) default: StripeSpec,
    pub(crate) last_cursor: u64,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Entry {
    pub(crate) fid: Fid,
    pub(super) cursor: u64,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct SessionRow {
    pub(crate) owner: Option<u128>,
    /// It has ended, and the OSTs may not all know yet.
    pub(crate) evicted: bool,
    pub(super) floor: u64,
}

impl Inode {
    pub(super) fn new(attr: Attr, body: Body) -> Self {
        Self { attr, body, acls: Acls::default(), xattr_bytes: (0, 0), has_capabilities: false }
    }

    pub(crate) fn check(&self, who: &Credentials, wanted: u16) -> Result<()> {
        self.acls.check(&self.attr, who, wanted)
    }

    pub(crate) fn view(&self) -> View {
        let (parent, unsettled) = match &self.body {
            Body::Directory(directory) => (Some(directory.parent), None),
            Body::File(file) if file.mark != Mark::Clear => (None, Some(file.stamp)),
            _ => (None, None),
        };
        View {
            attr: self.attr.clone(),
            acls: self.acls.clone(),
            has_xattrs: self.xattr_bytes.0 > 0,
            has_capabilities: self.has_capabilities,
            parent,
            unsettled,
        }
    }

    pub(crate) fn file(&mut self) -> Result<&mut File> {
        match &mut self.body {
            Body::File(file) => Ok(file),
            Body::Directory(_) => Err(Error::IsDirectory),
            Body::Symlink(_) | Body::Special => Err(Error::invalid("not a regular file")),
        }
    }

    pub(crate) fn directory(&mut self) -> Result<&mut Directory> {
        if let Body::Directory(directory) = &mut self.body { Ok(directory) } else { Err(Error::NotDirectory) }
    }

    pub(crate) fn mark(&self) -> Mark {
        if let Body::File(file) = &self.body { file.mark } else { Mark::Clear }
    }

    pub(crate) fn absorb(&mut self, written: ObjectStat) {
        if let Body::File(file) = &mut self.body {
            self.attr.absorb(written, file.stamp);
            file.stamp = file.stamp.max(written.stamp);
        }
    }
}

pub(super) fn xattr_key(fid: Fid, name: &[u8]) -> Key {
    Key::new(XATTRS).fid(fid).bytes(name)
}

fn name_key(at: &Name) -> Key {
    Key::new(NAMES).fid(at.parent).bytes(&at.name)
}

fn link_key(fid: Fid, at: &Name) -> Key {
    Key::new(LINKS).fid(fid).fid(at.parent).bytes(&at.name)
}

/// An MDT's rows.
#[derive(Clone, Copy)]
pub(crate) struct Tables<'a>(pub(crate) &'a Rows);

impl Tables<'_> {
    pub(crate) fn counters(self) -> Result<Option<Counters>> {
        self.0.get(&Key::new(COUNTERS))
    }

    pub(super) fn put_counters(self, counters: &Counters) {
        self.0.put(Key::new(COUNTERS), counters);
    }

    pub(super) fn count<T>(self, change: impl FnOnce(&mut Counters) -> T) -> Result<T> {
        let mut counters = self.counters()?.ok_or(Error::NotReady)?;
        let result = change(&mut counters);
        self.put_counters(&counters);
        Ok(result)
    }

    pub(crate) fn inode(self, fid: Fid) -> Result<Inode> {
        self.0.get(&Key::new(INODES).fid(fid))?.ok_or(Error::Stale)
    }

    pub(super) fn put_inode(self, inode: &Inode) {
        self.0.put(Key::new(INODES).fid(inode.attr.fid), inode);
    }

    pub(crate) fn xattr(self, inode: &Inode, name: &[u8]) -> Result<Option<Vec<u8>>> {
        if inode.xattr_bytes.0 == 0 { Ok(None) } else { self.0.get(&xattr_key(inode.attr.fid, name)) }
    }

    pub(crate) fn xattr_names(self, inode: &Inode) -> Result<Vec<Vec<u8>>> {
        let (all, limit) = (xattr_key(inode.attr.fid, b"").and_extensions(), inode.xattr_bytes.0);
        let skip = all.start.suffix().len();
        Ok(self.0.scan::<()>(all, limit)?.iter().map(|(key, ())| key.suffix()[skip..].to_vec()).collect())
    }

    pub(super) fn remove_inode(self, fid: Fid) -> Result<()> {
        self.xattr_names(&self.inode(fid)?)?.iter().for_each(|name| self.0.remove(xattr_key(fid, name)));
        [INODES, ORPHANS, TRUNCATES].into_iter().for_each(|table| self.0.remove(Key::new(table).fid(fid)));
        self.count(|counters| counters.inodes -= 1)
    }

    pub(crate) fn entry(self, at: &Name) -> Result<Option<Entry>> {
        self.0.get(&name_key(at))
    }

    /// Up to `limit` entries after `cursor`.
    pub(crate) fn listing(self, directory: Fid, cursor: u64, limit: usize) -> Result<Vec<DirEntry>> {
        let all = Key::new(LISTING).fid(directory).and_extensions();
        let rows = self.0.scan(all.start.u64(cursor.saturating_add(1))..all.end, limit)?;
        let entry = |(key, (name, fid, kind)): (Key, _)| {
            let mut fields = key.fields();
            Ok(DirEntry::new(name, fid, kind, fields.fid().and_then(|_| fields.u64())?))
        };
        rows.into_iter().map(entry).collect()
    }

    /// Changes the directory's inode, which so must be read again afterwards. A name that is
    /// replaced passes its `cursor` on, so that a listing in progress sees it exactly once.
    pub(super) fn add_entry(
        self,
        at: &Name,
        child: &Attr,
        cursor: Option<u64>,
        now: Timestamp,
    ) -> Result<()> {
        let mut parent = self.inode(at.parent)?;
        let directory = parent.directory()?;
        directory.last_cursor += 1;
        let cursor = cursor.unwrap_or(directory.last_cursor);
        self.0.put(name_key(at), &Entry { fid: child.fid, cursor });
        self.0.put(Key::new(LISTING).fid(at.parent).u64(cursor), &(&at.name, child.fid, child.kind));
        self.0.put(link_key(child.fid, at), &());
        parent.attr.nlink = parent
            .attr
            .nlink
            .checked_add((child.kind == FileKind::Directory).into())
            .ok_or(Error::TooManyLinks)?;
        (parent.attr.mtime, parent.attr.ctime) = (now, now);
        self.put_inode(&parent);
        Ok(())
    }

    /// Changes the directory's inode, which so must be read again afterwards.
    pub(super) fn remove_entry(self, at: &Name, child: &Attr, now: Timestamp) -> Result<()> {
        let (entry, mut parent) = (self.entry(at)?.ok_or(Error::NotFound)?, self.inode(at.parent)?);
        self.0.remove(name_key(at));
        self.0.remove(Key::new(LISTING).fid(at.parent).u64(entry.cursor));
        self.0.remove(link_key(entry.fid, at));
        parent.attr.nlink -= u32::from(child.kind == FileKind::Directory);
        (parent.attr.mtime, parent.attr.ctime) = (now, now);
        self.put_inode(&parent);
        Ok(())
    }

    /// The FIDs after `after` in a table that holds only FIDs.
    pub(crate) fn fids(self, table: u8, after: Option<Fid>, limit: usize) -> Result<Vec<Fid>> {
        let all = Key::new(table).and_extensions();
        let start = after.map_or(all.start, |after| Key::new(table).fid(after).bytes(&[0]));
        self.0.scan::<()>(start..all.end, limit)?.iter().map(|(key, ())| key.fields().fid()).collect()
    }

    /// The layout that new files in `directory` ask for. The root's default is looked up live.
    pub(crate) fn inherited(self, directory: Fid) -> Result<StripeSpec> {
        let own = self.inode(directory)?.directory()?.default.clone();
        Ok(own.or(&self.inode(Fid::ROOT)?.directory()?.default))
    }
}
