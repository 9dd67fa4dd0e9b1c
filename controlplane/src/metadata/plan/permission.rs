//! The rules about owners and special mode bits, as on Linux. No I/O.

use sheen_proto::inode::{Attr, Credentials, SETGID};
use sheen_proto::mds::{MAY_EXECUTE, MAY_WRITE};
use sheen_proto::{Error, Result};

use crate::metadata::mdt::inode::Inode;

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
