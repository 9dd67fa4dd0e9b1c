//! The arguments and the errors of system calls, for a gateway that is handed those.

use rustix::fs::{FileType, OFlags, RenameFlags, XattrFlags};
use sheen_proto::inode::{FileKind, RenameMode};
use sheen_proto::layout::StripeSpec;
use sheen_proto::lock::{Lock, LockMode, LockOwner};
use sheen_proto::mds::Node;
use sheen_proto::xattr::XattrMode;
use sheen_proto::{Error, Fid, Result};

use crate::{Attr, OpenOptions};

const LOCK_MODES: [(i32, LockMode); 3] = [
    (libc::F_UNLCK, LockMode::Unlocked),
    (libc::F_RDLCK, LockMode::Shared),
    (libc::F_WRLCK, LockMode::Exclusive),
];

/// A mode without its type.
pub fn permission_bits(mode: u32) -> u16 {
    (mode & 0o7777) as u16
}

/// The `st_mode` of `stat(2)`.
pub fn mode(attr: &Attr) -> u32 {
    let kind = match attr.kind {
        FileKind::File => FileType::RegularFile,
        FileKind::Directory => FileType::Directory,
        FileKind::Symlink => FileType::Symlink,
        FileKind::Fifo => FileType::Fifo,
        FileKind::Socket => FileType::Socket,
        FileKind::CharDevice => FileType::CharacterDevice,
        FileKind::BlockDevice => FileType::BlockDevice,
    };
    kind.as_raw_mode() | u32::from(attr.mode)
}

/// What the flags of `open(2)` ask for.
pub fn open_options(flags: OFlags) -> OpenOptions {
    let access = flags & OFlags::ACCMODE;
    OpenOptions::new()
        .read(access != OFlags::WRONLY)
        .write(access != OFlags::RDONLY)
        .create(flags.contains(OFlags::CREATE))
        .create_new(flags.contains(OFlags::EXCL))
        .truncate(flags.contains(OFlags::TRUNC))
}

/// What `mknod(2)` makes.
pub fn node(mode: u32, rdev: u32) -> Result<Node> {
    use FileType::*;
    match FileType::from_raw_mode(mode) {
        RegularFile => Ok(Node::File(StripeSpec::default())),
        Fifo => Ok(Node::Fifo),
        Socket => Ok(Node::Socket),
        CharacterDevice => Ok(Node::CharDevice(rdev)),
        BlockDevice => Ok(Node::BlockDevice(rdev)),
        _ => Err(Error::invalid("mknod cannot make this kind of file")),
    }
}

/// What the flags of `renameat2(2)` say about an existing destination.
pub fn rename_mode(flags: RenameFlags) -> Result<RenameMode> {
    match flags - RenameFlags::WHITEOUT {
        RenameFlags::NOREPLACE => Ok(RenameMode::NoReplace),
        RenameFlags::EXCHANGE => Ok(RenameMode::Exchange),
        rest if rest.is_empty() => Ok(RenameMode::Replace),
        _ => Err(Error::invalid("an unknown kind of rename")),
    }
}

/// What the flags of `setxattr(2)` ask for.
pub fn xattr_mode(raw: i32) -> XattrMode {
    match XattrFlags::from_bits_retain(raw.cast_unsigned()) {
        XattrFlags::CREATE => XattrMode::Create,
        XattrFlags::REPLACE => XattrMode::Replace,
        _ => XattrMode::Any,
    }
}

/// A lock on the whole file, of the `l_type` that `fcntl(2)` was given.
pub fn lock(owner: LockOwner, kind: i32, pid: u32) -> Result<Lock> {
    let found = LOCK_MODES.iter().find(|(raw, _)| *raw == kind);
    let (_, mode) = found.ok_or_else(|| Error::invalid("an unknown kind of lock"))?;
    let mut lock = Lock::new(owner, *mode);
    lock.pid = pid;
    Ok(lock)
}

/// As [`lock`], for the bytes from `first` to `last`.
pub fn record_lock(owner: u64, kind: i32, pid: u32, first: u64, last: u64) -> Result<Lock> {
    let mut lock = lock(LockOwner::Record(owner), kind, pid)?;
    lock.first = first;
    lock.last = last;
    Ok(lock)
}

/// The `l_type` of a lock.
pub fn lock_kind(mode: LockMode) -> i32 {
    LOCK_MODES.iter().find(|(_, known)| *known == mode).expect("every mode is listed").0
}

/// `outcome`, or else `instead` if it says that `fid` has been removed. Linux never gives `ESTALE` for a local
/// inode. A deleted snapshot has no local counterpart, and keeps that error.
pub fn or_removed<T>(fid: Fid, outcome: Result<T>, instead: impl FnOnce() -> Result<T>) -> Result<T> {
    match outcome {
        Err(Error::Stale) if !fid.is_read_only() => instead(),
        outcome => outcome,
    }
}

/// For a call on a name in `directory`, which can have none once it is removed.
pub fn in_directory<T>(directory: Fid, outcome: Result<T>) -> Result<T> {
    or_removed(directory, outcome, || Err(Error::NotFound))
}
