//! Making an inode.

use sheen_proto::acl::Acls;
use sheen_proto::copy::Likeness;
use sheen_proto::inode::{Attr, Child, FileKind, SETGID, SETUID};
use sheen_proto::layout::{StripeRules, StripeSpec};
use sheen_proto::mds::{MAY_EXECUTE, MAY_WRITE, Name, Node};
use sheen_proto::rules::{Birth, allowed_mode, check_target, require};
use sheen_proto::small::Contents;
use sheen_proto::xattr::XattrMode;
use sheen_proto::{Error, Fid, OstIndex, Result, Timestamp};

use super::Call;
use crate::metadata::mdt::effects::Effect;
use crate::metadata::mdt::inode::{Body, Directory, File, Inode, Small, WriteState};

/// The number of the character device that anyone may make.
const WHITEOUT: u32 = 0;

/// Where a new file's data goes.
pub(crate) enum Home {
    /// In its inode, until it outgrows this layout's limit.
    Inode(StripeSpec),
    Objects(Placement),
}

/// Where a file's objects go.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Placement {
    pub(crate) stripe_size: u32,
    pub(crate) osts: Vec<OstIndex>,
    pub(crate) pool: Option<String>,
}

/// What a new inode is to be. The fields are those of [`Change::Make`](sheen_proto::mds::Change::Make).
#[derive(Clone, Copy)]
pub(super) struct Blueprint<'a> {
    pub(super) mode: u16,
    pub(super) umask: u16,
    pub(super) node: &'a Node,
    pub(super) contents: &'a Contents,
    pub(super) atime_nanos: Option<u32>,
    pub(super) like: Option<&'a Likeness>,
}

impl Call<'_> {
    /// `None` if the inode cannot hold `contents`.
    pub(super) fn make(&self, at: &Name, blueprint: Blueprint<'_>) -> Result<Option<Attr>> {
        let parent = self.vacancy(at)?;
        let made = self.new_inode(&parent, blueprint)?;
        made.iter().for_each(|attr| self.plan.set_name(at, attr, true));
        Ok(made)
    }

    /// It is an orphan from the start, and lingers until its maker has opened it.
    pub(super) fn make_unnamed(&self, parent: Fid, mode: u16, umask: u16) -> Result<Attr> {
        let parent = self.plan.inode(parent)?;
        parent.directory()?;
        parent.check(self.who, MAY_WRITE | MAY_EXECUTE)?;
        let mut attr = self.new_empty(&parent, mode, umask, &Node::File(StripeSpec::default()))?;
        self.plan.add(Effect::Count { fid: attr.fid, by: -1, lingers: true });
        attr.nlink = 0;
        Ok(attr)
    }

    /// What overlayfs takes for a name that a lower layer has, and that has been removed.
    pub(super) fn make_whiteout(&self, parent: &Inode, at: &Name) -> Result<()> {
        let attr = self.new_empty(parent, 0, 0, &Node::CharDevice(WHITEOUT))?;
        self.plan.set_name(at, &attr, true);
        Ok(())
    }

    fn new_empty(&self, parent: &Inode, mode: u16, umask: u16, node: &Node) -> Result<Attr> {
        if !self.prepared.has_room {
            return Err(Error::NoSpace);
        }
        let contents = &Contents::default();
        self.new_inode(parent, Blueprint { mode, umask, node, contents, atime_nanos: None, like: None })?
            .ok_or(Error::Outgrown)
    }

    /// An inode with one link and no name yet, or `None` if it cannot hold `contents`.
    fn new_inode(&self, parent: &Inode, blueprint: Blueprint<'_>) -> Result<Option<Attr>> {
        let Blueprint { mode, umask, node, contents, atime_nanos, like } = blueprint;
        let (kind, body, rdev) = match *node {
            Node::File(_) => (FileKind::File, self.new_file()?, 0),
            Node::Directory | Node::PlacedDirectory(_) => {
                (FileKind::Directory, self.new_directory(parent)?, 0)
            }
            Node::Symlink(ref target) => {
                check_target(target)?;
                (FileKind::Symlink, Body::Symlink(target.clone()), 0)
            }
            Node::Fifo => (FileKind::Fifo, Body::Special, 0),
            Node::Socket => (FileKind::Socket, Body::Special, 0),
            Node::CharDevice(rdev) => require(self.who.uid == 0 || rdev == WHITEOUT)
                .map(|()| (FileKind::CharDevice, Body::Special, rdev))?,
            Node::BlockDevice(rdev) => {
                require(self.who.uid == 0).map(|()| (FileKind::BlockDevice, Body::Special, rdev))?
            }
            _ => return Err(Error::invalid("an unknown kind of file")),
        };
        let limit = if let Body::Small(small) = &body { small.spec.small_up_to() } else { 0 };
        if contents.data().len() as u64 > limit.into() {
            return Ok(None);
        }
        let here = [parent.attr.fid.mdt()];
        let mdts = if self.prepared.mdts.is_empty() { &here } else { &self.prepared.mdts[..] };
        let fids = match self.prepared.fid {
            Some(fid) => vec![fid],
            None => mdts.iter().map(|mdt| self.plan.fresh(*mdt)).collect::<Result<Vec<_>>>()?,
        };

        // A copy has its original's ACLs.
        let inherited = if like.is_some() { &Acls::default() } else { &parent.acls };
        let birth = Birth { who: self.who, mode, umask, now: self.plan.now };
        let (attr, acls) = birth.inode(&parent.attr, inherited, Child { fid: fids[0], kind });
        let mut inode = Inode { acls, ..Inode::new(attr, body) };
        inode.attr.rdev = rdev;
        if let Some(nanos) = atime_nanos.map(|nanos| nanos % 1_000_000_000) {
            inode.attr.atime =
                Timestamp { secs: self.plan.now.secs - i64::from(nanos > self.plan.now.nanos), nanos };
        }
        match &mut inode.body {
            Body::Directory(directory) => {
                inode.attr.shards = fids.len().try_into().unwrap_or(u16::MAX);
                directory.shards.extend(fids.iter().filter(|_| fids.len() > 1));
            }
            Body::Symlink(target) => inode.attr.size = target.len() as u64,
            Body::Small(_) if !contents.data().is_empty() => {
                inode.hold(contents.data());
                self.plan.add(Effect::Contents(fids[0], contents.clone()));
            }
            _ => {}
        }
        if let Some(like) = like {
            self.liken(&mut inode, blueprint.mode, like)?;
        }
        self.plan.add(Effect::Make(Box::new(inode.clone())));
        fids[1..].iter().for_each(|fid| self.plan.add(Effect::Make(Box::new(inode.as_shard(*fid)))));
        Ok(Some(inode.attr))
    }

    /// Does to a new inode what its maker could do next with `setxattr`, `chown`, `chmod` and `utimensat`.
    fn liken(&self, inode: &mut Inode, mode: u16, like: &Likeness) -> Result<()> {
        let who = self.who;
        let kind = inode.attr.kind;
        if kind == FileKind::Directory || like.atime.nanos.max(like.mtime.nanos) >= 1_000_000_000 {
            return Err(Error::invalid("a copy cannot be made like that"));
        }
        inode.attr.mode = 0o600;
        // Those of users come before the ACL, which may take away the right to set them.
        for (name, value) in like.xattrs.iter().rev() {
            self.apply_xattr(inode, name, Some(value), XattrMode::Any)?;
        }
        let attr = &mut inode.attr;
        if who.uid == 0 {
            attr.uid = like.uid;
        }
        if who.uid == 0 || who.in_group(like.gid) {
            attr.gid = like.gid;
        }
        let forfeited =
            if attr.uid == like.uid { 0 } else { SETUID } | if attr.gid == like.gid { 0 } else { SETGID };
        attr.mode =
            if kind == FileKind::Symlink { 0o777 } else { allowed_mode(who, attr.gid, mode & !forfeited) };
        attr.atime = like.atime;
        attr.mtime = like.mtime;
        attr.relaxed = kind == FileKind::File && like.relaxed.unwrap_or(attr.relaxed);
        inode.acls.access = inode.acls.access.take().and_then(|acl| acl.with_mode(attr.mode));
        Ok(())
    }

    fn new_directory(&self, parent: &Inode) -> Result<Body> {
        let Directory { default, shard_default, .. } = parent.directory()?;
        // The root's default layout is looked up live.
        let default = if parent.attr.fid == Fid::ROOT { StripeSpec::default() } else { default.clone() };
        Ok(Body::Directory(Directory {
            default,
            shard_default: *shard_default,
            ..Directory::under(parent.whole())
        }))
    }

    fn new_file(&self) -> Result<Body> {
        let stamp = Timestamp::default();
        match self.prepared.home.as_ref().ok_or(Error::NoSpace)? {
            Home::Inode(spec) => Ok(Body::Small(Small { spec: spec.clone(), stamp })),
            Home::Objects(placement) => {
                let layout = self.plan.fids.layout(placement.clone())?;
                let write_state = self.prepared.writer.map_or(WriteState::Clear, WriteState::Creator);
                Ok(Body::File(File {
                    layout,
                    write_state,
                    stamp,
                    has_objects: write_state != WriteState::Clear,
                    made: 0,
                }))
            }
        }
    }
}
