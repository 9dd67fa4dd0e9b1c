//! The rules about owners and special mode bits, as on Linux. No I/O.

use sheen_proto::inode::{Attr, Credentials, FileKind};
use sheen_proto::mds::{MAY_EXECUTE, MAY_WRITE};
use sheen_proto::{Error, Result};

use crate::mdt::inode::Inode;

pub(super) const SETUID: u16 = 0o4000;
pub(crate) const SETGID: u16 = 0o2000;
const STICKY: u16 = 0o1000;

pub(super) fn require(allowed: bool) -> Result<()> {
    if allowed { Ok(()) } else { Err(Error::NotPermitted) }
}

pub(super) fn check_remove(who: &Credentials, directory: &Inode, victim: &Attr) -> Result<()> {
    directory.check(who, MAY_WRITE | MAY_EXECUTE)?;
    require(directory.attr.mode & STICKY == 0 || who.owns(&directory.attr) || who.owns(victim))
}

/// `mode`, as far as `who` may give it to an inode of the group `gid`.
pub(super) fn allowed_mode(who: &Credentials, gid: u32, mode: u16) -> u16 {
    mode & 0o7777 & !if who.uid == 0 || who.in_group(gid) { 0 } else { SETGID }
}

/// The mode left after a write or a change of owner. Without group execute, setgid grants nothing.
pub(crate) fn without_privileges(attr: &Attr) -> u16 {
    match attr.kind {
        FileKind::Directory => attr.mode,
        _ if attr.mode & 0o010 != 0 => attr.mode & !(SETUID | SETGID),
        _ => attr.mode & !SETUID,
    }
}
