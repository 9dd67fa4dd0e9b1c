//! What a change does to an inode's attributes, and who may make it, as on Linux.
//!
//! The MDS decides by these rules, and so does a client that [logs](crate::mds::log) its changes.

use crate::acl::Acls;
use crate::inode::{Attr, Child, Credentials, FileKind, SETGID, SetAttr, SetTime};
use crate::mds::{MAY_EXECUTE, MAY_WRITE};
use crate::{Error, Result, Timestamp};

const STICKY: u16 = 0o1000;

/// Fails with [`Error::NotPermitted`] unless it is `allowed`.
pub fn require(allowed: bool) -> Result<()> {
    if allowed { Ok(()) } else { Err(Error::NotPermitted) }
}

/// Checks that `who` may take a name of `victim` out of `directory`, which has `acls`.
pub fn check_remove(who: &Credentials, directory: &Attr, acls: &Acls, victim: &Attr) -> Result<()> {
    acls.check(directory, who, MAY_WRITE | MAY_EXECUTE)?;
    require(directory.mode & STICKY == 0 || who.owns(directory) || who.owns(victim))
}

/// `mode`, as far as `who` may give it to an inode of the group `gid`.
pub fn allowed_mode(who: &Credentials, gid: u32, mode: u16) -> u16 {
    mode & 0o7777 & !if who.is_root() || who.in_group(gid) { 0 } else { SETGID }
}

/// Who makes an inode, with which permission bits, and when.
#[derive(Clone, Copy)]
#[expect(missing_docs, reason = "they are as in `open(2)`")]
pub struct Birth<'a> {
    pub who: &'a Credentials,
    pub mode: u16,
    pub umask: u16,
    pub now: Timestamp,
}

impl Birth<'_> {
    /// The attributes and the ACLs of `child`, which is empty, in `directory`, which has `acls`.
    pub fn inode(self, directory: &Attr, acls: &Acls, Child { fid, kind }: Child) -> (Attr, Acls) {
        let setgid = directory.mode & SETGID;
        let gid = if setgid == 0 { self.who.gid } else { directory.gid };
        let mode = allowed_mode(self.who, gid, self.mode);
        let (acls, mode) = match kind {
            FileKind::Symlink => (Acls::default(), 0o777),
            FileKind::Directory => acls.inherit(kind, mode & 0o1777 | setgid, self.umask),
            _ => acls.inherit(kind, mode, self.umask),
        };
        let mut attr = Attr::new(fid, kind, mode, self.who.uid, gid, self.now);
        attr.relaxed = directory.relaxed && matches!(kind, FileKind::File | FileKind::Directory);
        (attr, acls)
    }
}

/// An entry of `directory` that stood for `old` now stands for `new`.
pub fn note_entry(directory: &mut Attr, old: Option<Child>, new: Option<Child>, now: Timestamp) {
    let links =
        |child: Option<Child>| u32::from(child.is_some_and(|child| child.kind == FileKind::Directory));
    directory.nlink = directory.nlink.saturating_add(links(new)).saturating_sub(links(old)).max(1);
    directory.mtime = now;
    directory.ctime = now;
}

/// Applies all of `set` but the size and the capabilities. `may_write` says whether `who` may change the data.
pub fn set_attr(
    attr: &mut Attr,
    acls: &mut Acls,
    who: &Credentials,
    set: &SetAttr,
    may_write: &Result<()>,
    now: Timestamp,
) -> Result<()> {
    let before = attr.clone();
    let owns = who.owns(&before);
    if set.uid.is_some() || set.gid.is_some() {
        attr.uid = set.uid.unwrap_or(attr.uid);
        attr.gid = set.gid.unwrap_or(attr.gid);
        let own_group = attr.gid == before.gid || who.in_group(attr.gid);
        require(who.is_root() || (who.uid == before.uid && attr.uid == before.uid && own_group))?;
        attr.mode = before.mode_without_privileges(who);
    }
    if set.drop_privileges && attr.mode != attr.mode_without_privileges(who) {
        if !owns {
            may_write.clone()?;
        }
        attr.mode = attr.mode_without_privileges(who);
    }
    if let Some(mode) = set.mode {
        require(owns)?;
        attr.mode = allowed_mode(who, attr.gid, mode);
        acls.access = acls.access.take().and_then(|acl| acl.with_mode(mode));
    }
    if let Some(relaxed) = set.relaxed {
        require(owns)?;
        if !matches!(attr.kind, FileKind::File | FileKind::Directory) {
            return Err(Error::invalid("only a regular file or a directory can be relaxed"));
        }
        attr.relaxed = relaxed;
    }
    for (time, new) in [(&mut attr.atime, set.atime), (&mut attr.mtime, set.mtime)] {
        match new {
            Some(SetTime::To(new)) if new.nanos >= 1_000_000_000 => {
                return Err(Error::invalid("too many nanoseconds"));
            }
            Some(SetTime::To(new)) => *time = require(owns).map(|()| new)?,
            Some(SetTime::Now) if owns => *time = now,
            Some(SetTime::Now) => *time = may_write.clone().map(|()| now)?,
            None => {}
        }
    }
    attr.ctime = now;
    if set.drop_capabilities { may_write.clone() } else { Ok(()) }
}

/// Checks what a symbolic link is to lead to.
pub fn check_target(target: &[u8]) -> Result<()> {
    match target.len() {
        length if length > crate::inode::MAX_SYMLINK => Err(Error::NameTooLong),
        0 => Err(Error::NotFound),
        _ if target.contains(&0) => Err(Error::NotFound),
        _ => Ok(()),
    }
}
