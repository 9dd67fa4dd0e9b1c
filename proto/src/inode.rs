//! Attributes, credentials and the limits of the namespace.

use serde::{Deserialize, Serialize};

use crate::checksum_block::whole_checksum_blocks;
use crate::oss::ObjectStat;
use crate::{Error, Fid, Result, Timestamp};

/// The largest file, as on Linux.
pub const MAX_FILE_SIZE: u64 = i64::MAX as u64;
/// The longest name in bytes.
pub const MAX_NAME: usize = 255;
/// The longest target of a symbolic link in bytes.
pub const MAX_SYMLINK: usize = 4095;
/// The most hard links to one file.
pub const MAX_LINKS: u32 = 65_000;
/// The mode bit that makes a program run as its owner.
pub const SETUID: u16 = 0o4000;
/// The mode bit that makes a program run as its group.
pub const SETGID: u16 = 0o2000;
const GROUP_EXECUTE: u16 = 0o010;
/// What `stat` shows as a directory's size.
const DIRECTORY_SIZE: u64 = 4096;

/// What an inode is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[expect(missing_docs, reason = "these are POSIX's file types")]
pub enum FileKind {
    File,
    Directory,
    Symlink,
    Fifo,
    Socket,
    CharDevice,
    BlockDevice,
}

/// An inode's attributes, as they are sent.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attr {
    /// The inode's identity.
    pub fid: Fid,
    /// Its type.
    pub kind: FileKind,
    /// Permission bits, with setuid, setgid and sticky.
    pub mode: u16,
    /// The owner.
    pub uid: u32,
    /// The group.
    pub gid: u32,
    /// The number of hard links.
    pub nlink: u32,
    /// The device number of a device node.
    pub rdev: u32,
    /// The length in bytes.
    pub size: u64,
    /// The bytes that the data takes, which leaves out holes.
    pub allocated: u64,
    /// Whether clients that share the file may buffer writes until they sync, close or unlock it.
    /// A directory passes this on to what is made in it.
    pub relaxed: bool,
    /// Over how many MDTs a directory's names are hashed. It is 1 for anything else.
    pub shards: u16,
    /// The access time. Reading does not change it.
    pub atime: Timestamp,
    /// When the contents last changed.
    pub mtime: Timestamp,
    /// When the inode last changed.
    pub ctime: Timestamp,
    /// When it was made.
    pub btime: Timestamp,
    /// Whether somebody may be writing to it. Writes land in any order, so its times may then be final before its data is.
    pub being_written: bool,
    /// Of a striped directory, a sum over the ctimes of its further shards, whose clocks may be behind the first's.
    #[serde(skip)]
    pub shard_times: u64,
}

impl Attr {
    /// The mode that a write or a change of owner by `who` leaves, as on Linux. Without group execute, setgid
    /// stays if `who` could have set it.
    pub fn mode_without_privileges(&self, who: &Credentials) -> u16 {
        let keeps_setgid = self.mode & GROUP_EXECUTE == 0 && (who.is_root() || who.in_group(self.gid));
        match self.kind {
            FileKind::Directory => self.mode,
            _ if keeps_setgid => self.mode & !SETUID,
            _ => self.mode & !(SETUID | SETGID),
        }
    }

    /// The attributes of an empty inode with one link, made at `now`.
    pub fn new(fid: Fid, kind: FileKind, mode: u16, uid: u32, gid: u32, now: Timestamp) -> Self {
        let (nlink, size) = if kind == FileKind::Directory { (2, DIRECTORY_SIZE) } else { (1, 0) };
        Self {
            fid,
            kind,
            mode,
            uid,
            gid,
            nlink,
            rdev: 0,
            size,
            allocated: 0,
            relaxed: false,
            shards: 1,
            atime: now,
            mtime: now,
            ctime: now,
            btime: now,
            being_written: false,
            shard_times: 0,
        }
    }

    /// What a name of the inode stands for.
    pub fn child(&self) -> Child {
        Child { fid: self.fid, kind: self.kind }
    }

    /// Takes in what a lease holder or the objects know. A write counts for the mtime only if its
    /// stamp is above `counted`, so a time that was set after it stays.
    pub fn absorb(&mut self, written: ObjectStat, counted: Timestamp) {
        self.size = written.size;
        self.allocated = written.allocated.min(whole_checksum_blocks(written.size));
        if written.stamp > counted {
            self.ctime = self.ctime.max(written.stamp);
            self.mtime = written.stamp;
        }
    }
}

/// Who is asking.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Credentials {
    /// The user. 0 passes every permission check.
    pub uid: u32,
    /// The primary group.
    pub gid: u32,
    /// The supplementary groups.
    pub groups: Vec<u32>,
}

impl Credentials {
    pub(crate) fn is_root(&self) -> bool {
        self.uid == 0
    }

    /// Whether `gid` is the primary group or a supplementary one.
    pub fn in_group(&self, gid: u32) -> bool {
        self.gid == gid || self.groups.contains(&gid)
    }

    /// Whether it may do what an inode's owner may.
    pub fn owns(&self, attr: &Attr) -> bool {
        self.is_root() || self.uid == attr.uid
    }
}

/// A new value for a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum SetTime {
    /// The MDS's clock.
    Now,
    /// This time.
    To(Timestamp),
}

/// Changes to an inode. A field left at `None` stays as it is.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[expect(missing_docs, reason = "the fields are those of `Attr`")]
pub struct SetAttr {
    pub mode: Option<u16>,
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    pub size: Option<u64>,
    pub atime: Option<SetTime>,
    pub mtime: Option<SetTime>,
    pub relaxed: Option<bool>,
    /// Clear setuid and setgid, as a write by an unprivileged user does.
    pub drop_privileges: bool,
    /// Remove `security.capability`, as any write does.
    pub drop_capabilities: bool,
}

/// What a rename does about an existing destination.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum RenameMode {
    /// Replace it.
    Replace,
    /// Fail.
    NoReplace,
    /// Swap the two names.
    Exchange,
}

/// What a name stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Child {
    /// The inode, which may be on another MDT.
    pub fid: Fid,
    /// Its type.
    pub kind: FileKind,
}

/// One name in a directory.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DirEntry {
    /// Any bytes but `/` and NUL.
    pub name: Vec<u8>,
    /// The inode.
    pub fid: Fid,
    /// Its type.
    pub kind: FileKind,
    /// Its attributes, if they came with the listing. Those of a file that is being written do not, for example.
    pub attr: Option<Attr>,
    /// Continues the listing after this entry, even once the entry is gone.
    pub cursor: u64,
}

/// Part of a shard of a directory.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Listing {
    /// Some entries, in the order of their cursors, and none at the end. They exclude `.` and `..`.
    pub entries: Vec<DirEntry>,
    /// The highest cursor given out so far. A listing that stops at its first part's cannot be kept
    /// going for ever by names that are added meanwhile.
    pub newest: u64,
}

impl DirEntry {
    /// An entry without attributes.
    pub fn new(name: Vec<u8>, Child { fid, kind }: Child, cursor: u64) -> Self {
        Self { name, fid, kind, attr: None, cursor }
    }

    /// What the name stands for.
    pub fn child(&self) -> Child {
        Child { fid: self.fid, kind: self.kind }
    }
}

/// Refuses what cannot be a name in a directory.
pub fn check_name(name: &[u8]) -> Result<()> {
    if name.len() > MAX_NAME {
        return Err(Error::NameTooLong);
    }
    if matches!(name, b"" | b"." | b"..") || name.contains(&b'/') || name.contains(&0) {
        return Err(Error::invalid(format!("\"{}\" cannot be a file name", name.escape_ascii())));
    }
    Ok(())
}
