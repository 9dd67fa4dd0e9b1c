//! A directory that is held by its descriptor, on Sheen or on any other file system, and the status of a name in it.

use std::ffi::{OsStr, OsString};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, FileType, Mode, OFlags, StatxFlags};
use sheen_client::{Attr, FileKind, Timestamp};
use sheen_fuse::control::{self, Link};

/// Reaching a name through it costs the same at any depth, and no rename above it can lead elsewhere.
pub(crate) struct Handle {
    descriptor: OwnedFd,
    device: u64,
    mount: u64,
    pub(crate) is_on_sheen: bool,
}

/// What `lstat` says, and Sheen adds.
#[derive(Clone, Debug)]
pub(crate) struct Status {
    pub(crate) kind: FileKind,
    pub(crate) mode: u16,
    pub(crate) uid: u32,
    pub(crate) gid: u32,
    pub(crate) nlink: u64,
    pub(crate) rdev: u64,
    pub(crate) size: u64,
    pub(crate) allocated: u64,
    pub(crate) atime: Timestamp,
    pub(crate) mtime: Timestamp,
    pub(crate) ctime: Timestamp,
    pub(crate) id: InodeId,
    pub(crate) relaxed: bool,
    pub(crate) shards: u16,
}

/// The same for all hard links of an inode.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct InodeId {
    device: u64,
    number: u64,
    snapshot: u32,
}

pub(crate) fn kind_of(mode: u32) -> FileKind {
    match FileType::from_raw_mode(mode) {
        FileType::Directory => FileKind::Directory,
        FileType::Symlink => FileKind::Symlink,
        FileType::Fifo => FileKind::Fifo,
        FileType::Socket => FileKind::Socket,
        FileType::CharacterDevice => FileKind::CharDevice,
        FileType::BlockDevice => FileKind::BlockDevice,
        FileType::RegularFile | FileType::Unknown => FileKind::File,
    }
}

/// A short path that leads to an open inode, and no further even if that is a symbolic link.
pub(crate) fn path_of(descriptor: impl AsFd) -> PathBuf {
    format!("/proc/self/fd/{}", descriptor.as_fd().as_raw_fd()).into()
}

impl AsFd for Handle {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.descriptor.as_fd()
    }
}

impl Handle {
    fn open_in(directory: impl AsFd, path: &Path, flags: OFlags, parent: Option<&Self>) -> io::Result<Self> {
        let flags = flags | OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let descriptor = rustix::fs::openat(directory, path, flags, Mode::empty())?;
        let unsynced = AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC;
        let found = rustix::fs::statx(&descriptor, "", unsynced, StatxFlags::MNT_ID)?;
        let device = rustix::fs::makedev(found.stx_dev_major, found.stx_dev_minor);
        let mut handle = Self { descriptor, device, mount: found.stx_mnt_id, is_on_sheen: false };
        handle.is_on_sheen = match parent.filter(|parent| parent.device == device) {
            Some(parent) => parent.is_on_sheen,
            None => control::is_sheen(&handle.path()),
        };
        Ok(handle)
    }

    /// Follows symbolic links.
    pub(crate) fn open(path: &Path) -> io::Result<Self> {
        Self::open_in(CWD, path, OFlags::empty(), None)
    }

    /// The directory that `path` is in, and its name there. A path such as `..` has the name `.`.
    pub(crate) fn open_parent(path: &Path) -> io::Result<(Self, OsString)> {
        match path.file_name() {
            Some(name) => Ok((Self::open(&path.with_file_name("."))?, name.into())),
            None => Ok((Self::open(path)?, ".".into())),
        }
    }

    /// A subdirectory, which is no symbolic link.
    pub(crate) fn child(&self, name: &OsStr) -> io::Result<Self> {
        Self::open_in(&self.descriptor, name.as_ref(), OFlags::NOFOLLOW, Some(self))
    }

    pub(crate) fn is_in_mount_of(&self, other: &Self) -> bool {
        (self.device, self.mount) == (other.device, other.mount)
    }

    /// A short path to it, for calls that follow a symbolic link.
    pub(crate) fn path(&self) -> PathBuf {
        path_of(self)
    }

    /// A short path to `name` in it.
    pub(crate) fn join(&self, name: impl AsRef<Path>) -> PathBuf {
        self.path().join(name)
    }

    /// Holds on to whatever has the name now, without opening it. A symbolic link is not followed.
    pub(crate) fn hold(&self, name: &OsStr) -> io::Result<OwnedFd> {
        Ok(rustix::fs::openat(self, name, OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())?)
    }

    /// A symbolic link is not followed.
    pub(crate) fn status(&self, name: &OsStr) -> io::Result<Status> {
        self.status_at(&self.join(name), Link::Keep)
    }

    /// For an inode that has been found in it.
    pub(crate) fn status_of(&self, held: impl AsFd) -> io::Result<Status> {
        self.status_at(&path_of(held), Link::Follow)
    }

    fn status_at(&self, path: &Path, link: Link) -> io::Result<Status> {
        // Something else may be mounted on the name.
        if self.is_on_sheen
            && let Ok(attr) = control::attr(path, link)
        {
            return Ok(self.status_from(&attr));
        }
        let found = match link {
            Link::Keep => path.symlink_metadata(),
            Link::Follow => path.metadata(),
        }?;
        let time = |secs, nanos: i64| Timestamp { secs, nanos: nanos.try_into().unwrap_or(0) };
        Ok(Status {
            kind: kind_of(found.mode()),
            mode: (found.mode() & 0o7777).try_into().expect("twelve bits"),
            uid: found.uid(),
            gid: found.gid(),
            nlink: found.nlink(),
            rdev: found.rdev(),
            size: found.size(),
            allocated: found.blocks().saturating_mul(512),
            atime: time(found.atime(), found.atime_nsec()),
            mtime: time(found.mtime(), found.mtime_nsec()),
            ctime: time(found.ctime(), found.ctime_nsec()),
            id: InodeId { device: found.dev(), number: found.ino(), snapshot: 0 },
            relaxed: false,
            shards: 1,
        })
    }

    /// As [`Handle::status`], or `None` if there is no such name.
    pub(crate) fn find(&self, name: &OsStr) -> io::Result<Option<Status>> {
        match self.status(name) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            status => status.map(Some),
        }
    }

    /// For an inode of its file system.
    pub(crate) fn status_from(&self, attr: &Attr) -> Status {
        let Attr { fid, kind, mode, uid, gid, size, allocated, atime, mtime, ctime, relaxed, shards, .. } =
            *attr;
        let id = InodeId { device: self.device, number: fid.inode_number(), snapshot: fid.ver };
        let nlink = attr.nlink.into();
        let rdev = attr.rdev.into();
        Status {
            kind,
            mode,
            uid,
            gid,
            nlink,
            rdev,
            size,
            allocated,
            atime,
            mtime,
            ctime,
            id,
            relaxed,
            shards,
        }
    }
}
