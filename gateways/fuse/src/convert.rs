//! Between the kernel's types and the client's.

use fuser::{Errno, FileAttr, FileType, Request, TimeOrNow};
use rustix::fs::OFlags;
use rustix::thread::CapabilitySet;
use sheen_client::gateway::{Credentials, OpenOptionsExt, posix};
use sheen_client::{Attr, Error, FileKind, OpenOptions, SetTime};

/// Tools size their buffers by this, and a request of this size costs the least per byte.
const PREFERRED_IO: u32 = 1 << 20;
/// The kernel's `__FMODE_EXEC`, set in the flags of an open for `execve`.
const OPEN_TO_EXECUTE: u32 = 0x20;
const NOBODY: u32 = 65_534;

pub(crate) fn errno(error: &Error) -> Errno {
    if error.errno() == Errno::EIO.code() {
        tracing::debug!("answering EIO: {error}");
    }
    Errno::from_i32(error.errno())
}

pub(crate) fn file_type(kind: FileKind) -> FileType {
    match kind {
        FileKind::File => FileType::RegularFile,
        FileKind::Directory => FileType::Directory,
        FileKind::Symlink => FileType::Symlink,
        FileKind::Fifo => FileType::NamedPipe,
        FileKind::Socket => FileType::Socket,
        FileKind::CharDevice => FileType::CharDevice,
        FileKind::BlockDevice => FileType::BlockDevice,
    }
}

pub(crate) fn file_attr(attr: &Attr) -> FileAttr {
    FileAttr {
        ino: crate::inodes::number(attr.fid),
        size: attr.size,
        blocks: attr.allocated.div_ceil(512),
        atime: attr.atime.into(),
        mtime: attr.mtime.into(),
        ctime: attr.ctime.into(),
        crtime: attr.btime.into(),
        kind: file_type(attr.kind),
        perm: attr.mode,
        nlink: attr.nlink,
        uid: attr.uid,
        gid: attr.gid,
        rdev: attr.rdev,
        blksize: PREFERRED_IO,
        flags: 0,
    }
}

pub(crate) fn set_time(time: TimeOrNow) -> SetTime {
    match time {
        TimeOrNow::SpecificTime(time) => SetTime::To(time.into()),
        TimeOrNow::Now => SetTime::Now,
    }
}

pub(crate) fn flags(raw: i32) -> OFlags {
    OFlags::from_bits_retain(raw.cast_unsigned())
}

pub(crate) fn open_options(flags: OFlags) -> OpenOptions {
    posix::open_options(flags).execute(flags.bits() & OPEN_TO_EXECUTE != 0)
}

/// A line of `/proc/THREAD/status`, or nothing if the thread cannot be seen.
pub(crate) fn status(thread: u32, field: &str) -> String {
    let status = std::fs::read(format!("/proc/{thread}/status")).unwrap_or_default();
    let status = String::from_utf8_lossy(&status);
    status.lines().find_map(|line| line.strip_prefix(field)).unwrap_or_default().trim().into()
}

pub(crate) fn credentials(request: &Request) -> Credentials {
    Writer::from(request).credentials()
}

/// Who changes a file's data.
#[derive(Clone, Copy)]
pub(crate) struct Writer {
    pub(crate) uid: u32,
    gid: u32,
    pub(crate) thread: u32,
    /// Whether it has `CAP_FSETID`, if the kernel has said.
    pub(crate) privileged: Option<bool>,
}

impl From<&Request> for Writer {
    fn from(request: &Request) -> Self {
        let uid = request.uid().unwrap_or(NOBODY);
        Self { uid, gid: request.gid().unwrap_or(NOBODY), thread: request.pid(), privileged: None }
    }
}

impl Writer {
    /// A request names only the primary group, so the others come from `/proc`. Root needs none.
    pub(crate) fn credentials(self) -> Credentials {
        let groups = if self.uid == 0 { String::new() } else { status(self.thread, "Groups:") };
        let groups = groups.split_whitespace().filter_map(|group| group.parse().ok()).collect();
        Credentials { groups, ..self.without_groups() }
    }

    pub(crate) fn without_groups(self) -> Credentials {
        Credentials { uid: self.uid, gid: self.gid, groups: Vec::new() }
    }

    /// Its credentials, unless its changes leave setuid and setgid in place. A capability that another user than root
    /// shows may hold only in a user namespace.
    pub(crate) fn unless_privileged(self) -> Option<Credentials> {
        let has_capability = || {
            let effective = u64::from_str_radix(&status(self.thread, "CapEff:"), 16).unwrap_or(u64::MAX);
            self.uid == 0 && CapabilitySet::from_bits_retain(effective).contains(CapabilitySet::FSETID)
        };
        (!self.privileged.unwrap_or_else(has_capability)).then(|| self.credentials())
    }
}
