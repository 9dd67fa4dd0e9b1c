//! The changes that add, remove and move names.

use std::collections::BTreeSet;

use sheen_proto::inode::{Attr, FileKind, MAX_LINKS, RenameMode, check_name};
use sheen_proto::mds::{MAY_EXECUTE, MAY_WRITE, Name};
use sheen_proto::rules::{check_remove, require};
use sheen_proto::{Error, Fid, Result};

use super::{Call, Item};
use crate::metadata::mdt::effects::Effect;
use crate::metadata::mdt::inode::Inode;

/// The largest file that can still be opened for a moment after it has been unlinked.
const MAX_LINGERING: u64 = 1 << 20;

impl Call<'_> {
    /// The shard of `at`, which the caller may search.
    fn holder(&self, at: &Name) -> Result<Inode> {
        let parent = self.plan.inode(at.parent)?;
        parent.directory()?;
        parent.check(self.who, MAY_EXECUTE)?;
        check_name(&at.name)?;
        if parent.shard_for(&at.name) == at.parent { Ok(parent) } else { Err(Error::WrongShard) }
    }

    /// That shard, and what `at` names.
    fn resolve(&self, at: &Name) -> Result<(Inode, Option<Inode>)> {
        Ok((
            self.holder(at)?,
            self.plan.entry(at)?.map(|entry| self.plan.inode(entry.child.fid)).transpose()?,
        ))
    }

    /// The shard of `at`, if the caller may add that name.
    pub(super) fn vacancy(&self, at: &Name) -> Result<Inode> {
        let (parent, None) = (self.holder(at)?, self.plan.entry(at)?) else { return Err(Error::Exists) };
        parent.check(self.who, MAY_WRITE)?;
        if self.prepared.has_room { Ok(parent) } else { Err(Error::NoSpace) }
    }

    pub(super) fn link(&self, fid: Fid, at: &Name, unnamed: bool) -> Result<Attr> {
        self.vacancy(at)?;
        let mut attr = self.plan.inode(fid)?.attr;
        require(attr.kind != FileKind::Directory)?;
        attr.nlink = match attr.nlink {
            0 if unnamed && self.who.owns(&attr) => 1,
            0 => return Err(Error::NotFound),
            MAX_LINKS.. => return Err(Error::TooManyLinks),
            links => links + 1,
        };
        attr.ctime = self.plan.now;
        self.plan.set_name(at, &attr, true);
        self.plan.add(Effect::Count { fid, by: 1, lingers: false });
        Ok(attr)
    }

    /// Removes the name `at`, which must be a directory's exactly if `kind` says so.
    pub(super) fn remove(&self, at: &Name, kind: FileKind) -> Result<Attr> {
        let (parent, Some(victim)) = self.resolve(at)? else { return Err(Error::NotFound) };
        check_remove(self.who, &parent.attr, &parent.acls, &victim.attr)?;
        self.plan.set_name(at, &victim.attr, false);
        self.drop_link(victim, kind, false)
    }

    fn drop_link(&self, mut victim: Inode, kind: FileKind, replaced: bool) -> Result<Attr> {
        victim.attr.nlink = match (victim.attr.kind == FileKind::Directory, kind == FileKind::Directory) {
            (true, false) => return Err(Error::IsDirectory),
            (false, true) => return Err(Error::NotDirectory),
            (true, true) => {
                for &shard in victim.shards() {
                    self.plan.holds(Item::Empty(shard))?.then_some(()).ok_or(Error::NotEmpty)?;
                    self.plan.add(Effect::Discard(shard));
                }
                0
            }
            (false, false) => {
                // A kernel that has just looked the name up tries once more if the file is gone. By then the name
                // stands for nothing, or for a file so new that it is small. So a large one can be freed at once.
                let lingers = replaced || victim.attr.size <= MAX_LINGERING;
                self.plan.add(Effect::Count { fid: victim.attr.fid, by: -1, lingers });
                victim.attr.nlink.saturating_sub(1)
            }
        };
        victim.attr.ctime = self.plan.now;
        Ok(victim.attr)
    }

    pub(super) fn rename(&self, from: &Name, to: &Name, mode: RenameMode, whiteout: bool) -> Result<Attr> {
        if whiteout && mode == RenameMode::Exchange {
            return Err(Error::invalid("an exchange leaves no whiteout"));
        }
        let (source, Some(moved)) = self.resolve(from)? else { return Err(Error::NotFound) };
        let (target, existing) = self.resolve(to)?;
        match (&existing, mode) {
            (Some(_), RenameMode::NoReplace) => return Err(Error::Exists),
            (None, RenameMode::Exchange) => return Err(Error::NotFound),
            (Some(existing), _) if existing.attr.fid == moved.attr.fid => return Ok(moved.attr),
            _ => {}
        }
        check_remove(self.who, &source.attr, &source.acls, &moved.attr)?;
        target.check(self.who, MAY_WRITE)?;
        self.check_move(&moved, source.whole(), target.whole())?;
        if let Some(other) = &existing {
            check_remove(self.who, &target.attr, &target.acls, &other.attr)?;
            self.plan.add(Effect::Link { fid: other.attr.fid, at: to.clone(), present: false });
        }
        self.plan.add(Effect::Link { fid: moved.attr.fid, at: from.clone(), present: false });
        match existing {
            Some(other) if mode == RenameMode::Exchange => {
                self.check_move(&other, target.whole(), source.whole())?;
                self.arrive(&other.attr, from, &source);
            }
            None if to.name.len() > from.name.len() && !self.prepared.has_room => return Err(Error::NoSpace),
            other => {
                other.map(|other| self.drop_link(other, moved.attr.kind, true)).transpose()?;
                self.plan.add(Effect::Erase(from.clone()));
                if whiteout {
                    self.make_whiteout(&source, from)?;
                }
            }
        }
        self.arrive(&moved.attr, to, &target);
        Ok(moved.attr)
    }

    /// A directory that changes its parent must be writable, and must not end up inside itself. Reading the new
    /// ancestors locks them, so no other move can make it so meanwhile.
    fn check_move(&self, moved: &Inode, from: Fid, to: Fid) -> Result<()> {
        if moved.attr.kind != FileKind::Directory || from == to {
            return Ok(());
        }
        let mut ancestor = to;
        let mut seen = BTreeSet::new();
        while ancestor != Fid::ROOT && ancestor != from {
            if ancestor == moved.attr.fid || !seen.insert(ancestor) {
                return Err(Error::invalid("a directory cannot be moved into itself"));
            }
            ancestor = self.plan.inode(ancestor)?.directory()?.parent;
        }
        moved.check(self.who, MAY_WRITE)
    }

    fn arrive(&self, attr: &Attr, at: &Name, shard: &Inode) {
        self.plan.set_name(at, attr, true);
        self.plan.add(Effect::Moved { fid: attr.fid, parent: shard.whole() });
    }
}
