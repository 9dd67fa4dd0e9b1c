//! Who may do what, by the rules of POSIX and Linux. No I/O.

use sheen_proto::inode::{Attr, Credentials, FileKind};
use sheen_proto::mds::{MAY_EXECUTE, MAY_WRITE};
use sheen_proto::{Error, Result};

pub(super) const SETUID: u16 = 0o4000;
pub(super) const SETGID: u16 = 0o2000;
const STICKY: u16 = 0o1000;

pub(super) fn in_group(who: &Credentials, gid: u32) -> bool {
    who.gid == gid || who.groups.contains(&gid)
}

pub(super) fn owns(who: &Credentials, attr: &Attr) -> bool {
    who.uid == 0 || who.uid == attr.uid
}

pub(super) fn require(allowed: bool) -> Result<()> {
    if allowed { Ok(()) } else { Err(Error::NotPermitted) }
}

/// Checks that `who` has all of the permission bits `wanted`.
pub(crate) fn check(who: &Credentials, attr: &Attr, wanted: u16) -> Result<()> {
    let granted = match who.uid {
        0 if attr.kind == FileKind::Directory || attr.mode & 0o111 != 0 => 7,
        0 => 6,
        uid if uid == attr.uid => attr.mode >> 6,
        _ if in_group(who, attr.gid) => attr.mode >> 3,
        _ => attr.mode,
    };
    if wanted & !granted & 7 == 0 { Ok(()) } else { Err(Error::Access) }
}

pub(super) fn check_remove(who: &Credentials, directory: &Attr, victim: &Attr) -> Result<()> {
    check(who, directory, MAY_WRITE | MAY_EXECUTE)?;
    require(directory.mode & STICKY == 0 || owns(who, directory) || owns(who, victim))
}

/// The mode left after a write or a change of owner. Without group execute, setgid grants nothing.
pub(super) fn without_privileges(attr: &Attr) -> u16 {
    match attr.kind {
        FileKind::Directory => attr.mode,
        _ if attr.mode & 0o010 != 0 => attr.mode & !(SETUID | SETGID),
        _ => attr.mode & !SETUID,
    }
}
