//! The changes that add, remove and move names.

use sheen_proto::inode::{Attr, FileKind, MAX_LINKS, MAX_SYMLINK, RenameMode, check_name};
use sheen_proto::layout::{Layout, StripeSpec};
use sheen_proto::mds::{MAY_EXECUTE, MAY_WRITE, Name, Node};
use sheen_proto::{Error, Fid, Result, Timestamp};
use sheen_volume::Key;

use super::permission::{SETGID, allowed_mode, check_remove, require};
use super::tables::{Body, Directory, File, Inode, Mark, ORPHANS};
use super::{Call, Placement};

/// What `stat` shows as a directory's size.
const DIRECTORY_SIZE: u64 = 4096;

pub(super) fn new_directory(mut attr: Attr, parent: Fid, default: StripeSpec) -> Inode {
    attr.size = DIRECTORY_SIZE;
    Inode::new(attr, Body::Directory(Directory { parent, default, last_cursor: 0 }))
}

impl Call<'_> {
    /// The directory of `at`, which the caller may search, and what `at` names.
    fn resolve(&self, at: &Name) -> Result<(Inode, Option<Inode>)> {
        let mut parent = self.tables.inode(at.parent)?;
        parent.directory()?;
        parent.check(self.who, MAY_EXECUTE)?;
        check_name(&at.name)?;
        Ok((parent, self.tables.entry(at)?.map(|entry| self.tables.inode(entry.fid)).transpose()?))
    }

    /// The directory of `at`, if the caller may add that name.
    fn vacancy(&self, at: &Name) -> Result<Inode> {
        let (parent, None) = self.resolve(at)? else { return Err(Error::Exists) };
        parent.check(self.who, MAY_WRITE)?;
        if self.prepared.has_room { Ok(parent) } else { Err(Error::NoSpace) }
    }

    pub(super) fn make(&self, at: &Name, (mode, umask): (u16, u16), node: Node) -> Result<Attr> {
        let mut parent = self.vacancy(at)?;
        let fid = self.tables.count(|counters| {
            counters.inodes += 1;
            counters.next_file.take(1)
        })?;
        let inherits_group = parent.attr.mode & SETGID != 0;
        let gid = if inherits_group { parent.attr.gid } else { self.who.gid };
        let mode = allowed_mode(self.who, gid, mode);
        let attr = |kind| Attr::new(fid, kind, mode, (self.who.uid, gid), self.now);
        let special = |kind, rdev| {
            let mut attr = attr(kind);
            attr.rdev = rdev;
            Inode::new(attr, Body::Special)
        };
        let mut inode = match node {
            Node::File(_) => Inode::new(attr(FileKind::File), Body::File(self.new_file()?)),
            Node::Directory => {
                let mut attr = attr(FileKind::Directory);
                attr.mode = mode & 0o1777 | if inherits_group { SETGID } else { 0 };
                let default = if at.parent == Fid::ROOT {
                    StripeSpec::default()
                } else {
                    parent.directory()?.default.clone()
                };
                new_directory(attr, at.parent, default)
            }
            Node::Symlink(target) if target.len() > MAX_SYMLINK => return Err(Error::NameTooLong),
            Node::Symlink(target) if target.is_empty() || target.contains(&0) => return Err(Error::NotFound),
            Node::Symlink(target) => {
                let mut attr = attr(FileKind::Symlink);
                (attr.mode, attr.size) = (0o777, target.len() as u64);
                Inode::new(attr, Body::Symlink(target))
            }
            Node::Fifo => special(FileKind::Fifo, 0),
            Node::Socket => special(FileKind::Socket, 0),
            Node::CharDevice(rdev) => {
                require(self.who.uid == 0).map(|()| special(FileKind::CharDevice, rdev))?
            }
            Node::BlockDevice(rdev) => {
                require(self.who.uid == 0).map(|()| special(FileKind::BlockDevice, rdev))?
            }
            _ => return Err(Error::invalid("an unknown kind of file")),
        };
        let kind = inode.attr.kind;
        if kind != FileKind::Symlink {
            (inode.acls, inode.attr.mode) = parent.acls.inherit(kind, inode.attr.mode, umask);
        }
        inode.attr.relaxed = parent.attr.relaxed && matches!(kind, FileKind::File | FileKind::Directory);
        self.tables.put_inode(&inode);
        self.tables.add_entry(at, &inode.attr, None, self.now)?;
        Ok(inode.attr)
    }

    fn new_file(&self) -> Result<File> {
        let Placement { stripe_size, osts } = self.prepared.placement.clone().ok_or(Error::NoSpace)?;
        let count = u16::try_from(osts.len()).unwrap_or(u16::MAX);
        let layout =
            Layout::new(stripe_size, osts, self.tables.count(|counters| counters.next_object.take(count))?)?;
        let mark = if self.prepared.open_for_write { Mark::Creator(self.session) } else { Mark::Clear };
        Ok(File { layout, mark, stamp: Timestamp::default(), has_objects: mark != Mark::Clear })
    }

    pub(super) fn link(&self, fid: Fid, at: &Name) -> Result<Attr> {
        self.vacancy(at)?;
        let mut inode = self.tables.inode(fid)?;
        require(inode.attr.kind != FileKind::Directory)?;
        inode.attr.nlink = match inode.attr.nlink {
            0 => return Err(Error::NotFound),
            MAX_LINKS.. => return Err(Error::TooManyLinks),
            links => links + 1,
        };
        inode.attr.ctime = self.now;
        self.tables.put_inode(&inode);
        self.tables.add_entry(at, &inode.attr, None, self.now)?;
        Ok(inode.attr)
    }

    /// Removes the name `at`, which must be a directory's exactly if `kind` says so.
    pub(super) fn remove(&self, at: &Name, kind: FileKind) -> Result<Attr> {
        let (parent, Some(mut victim)) = self.resolve(at)? else { return Err(Error::NotFound) };
        check_remove(self.who, &parent, &victim.attr)?;
        let fid = victim.attr.fid;
        victim.attr.nlink = match (victim.attr.kind == FileKind::Directory, kind == FileKind::Directory) {
            (true, false) => return Err(Error::IsDirectory),
            (false, true) => return Err(Error::NotDirectory),
            (true, true) if !self.tables.listing(fid, 0, 1)?.is_empty() => return Err(Error::NotEmpty),
            (true, true) => 0,
            (false, false) => victim.attr.nlink - 1,
        };
        victim.attr.ctime = self.now;
        self.tables.remove_entry(at, &victim.attr, self.now)?;
        self.tables.put_inode(&victim);
        match (victim.attr.nlink, victim.attr.kind) {
            (0, FileKind::File) => self.tables.0.put(Key::new(ORPHANS).fid(fid), &()),
            (0, _) => self.tables.remove_inode(fid)?,
            _ => {}
        }
        Ok(victim.attr)
    }

    pub(super) fn rename(&self, from: &Name, to: &Name, mode: RenameMode) -> Result<Attr> {
        let (source_parent, Some(moved)) = self.resolve(from)? else { return Err(Error::NotFound) };
        let (target_parent, existing) = self.resolve(to)?;
        match (&existing, mode) {
            (Some(_), RenameMode::NoReplace) => return Err(Error::Exists),
            (None, RenameMode::Exchange) => return Err(Error::NotFound),
            (Some(existing), _) if existing.attr.fid == moved.attr.fid => return Ok(moved.attr),
            _ => {}
        }
        check_remove(self.who, &source_parent, &moved.attr)?;
        target_parent.check(self.who, MAY_WRITE)?;
        self.check_move(&moved, from, to)?;
        let cursor = |at| self.tables.entry(at).map(|entry| entry.map(|entry| entry.cursor));
        let (source_cursor, target_cursor) = (cursor(from)?, cursor(to)?);
        // The target first, while a directory that holds only the source is still not empty.
        let returning = match existing {
            Some(other) if mode == RenameMode::Exchange => {
                check_remove(self.who, &target_parent, &other.attr)?;
                self.check_move(&other, to, from)?;
                self.tables.remove_entry(to, &other.attr, self.now)?;
                Some(other.attr.fid)
            }
            Some(_) => self.remove(to, moved.attr.kind).map(|_| None)?,
            None if to.name.len() > from.name.len() && !self.prepared.has_room => return Err(Error::NoSpace),
            None => None,
        };
        self.tables.remove_entry(from, &moved.attr, self.now)?;
        returning.map(|other| self.arrive(other, from, source_cursor)).transpose()?;
        self.arrive(moved.attr.fid, to, target_cursor)
    }

    /// A directory that changes its parent must be writable, and must not end up inside itself.
    fn check_move(&self, moved: &Inode, from: &Name, to: &Name) -> Result<()> {
        if moved.attr.kind != FileKind::Directory || from.parent == to.parent {
            return Ok(());
        }
        let mut ancestor = to.parent;
        while ancestor != Fid::ROOT {
            if ancestor == moved.attr.fid {
                return Err(Error::invalid("a directory cannot be moved into itself"));
            }
            ancestor = self.tables.inode(ancestor)?.directory()?.parent;
        }
        moved.check(self.who, MAY_WRITE)
    }

    fn arrive(&self, fid: Fid, at: &Name, cursor: Option<u64>) -> Result<Attr> {
        let mut inode = self.tables.inode(fid)?;
        if let Body::Directory(directory) = &mut inode.body {
            directory.parent = at.parent;
        }
        inode.attr.ctime = self.now;
        self.tables.put_inode(&inode);
        self.tables.add_entry(at, &inode.attr, cursor, self.now)?;
        Ok(inode.attr)
    }
}
