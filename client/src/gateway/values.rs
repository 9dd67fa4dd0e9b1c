//! What a gateway can set and see beyond what other programs can.

use easy_ext::ext;
use sheen_cluster::MgsList;
use sheen_lnet::{Keyring, Networks};
use sheen_proto::Result;
use sheen_proto::inode::SetTime;
use sheen_proto::mds::Owner;

use crate::mount_point::MountPoint;
use crate::{Attr, Buffer, Config, Layout, OpenOptions, SetAttr};

/// More ways to connect.
#[ext(ConfigExt)]
pub impl Config {
    /// Reaches the MGS at `mgs` with `key`.
    fn new(mgs: MgsList, key: Keyring) -> Self {
        Self::of_parts(mgs, key)
    }

    /// As [`Config::of_mount`], for a mount that another process may have found.
    fn of_mount_point(mount: MountPoint) -> Result<Config> {
        Self::of_found_mount(mount)
    }

    /// Where the MGS is, the key, and the networks that may be used.
    fn parts(&self) -> (MgsList, Keyring, Networks) {
        (self.mgs.clone(), self.key.clone(), self.networks)
    }

    /// Has connecting succeed although the MGS is away. The client then knows only of the MGT's members.
    fn even_without_mgs(self) -> Self {
        Self { needs_map: false, ..self }
    }

    /// Has the MDS tell the client what its [kernel](super::ClientExt::attach_kernel) has to know.
    fn for_mount(self) -> Self {
        Self { has_kernel: true, ..self }
    }

    /// Has a descriptor's close return before the data is durable, if no other client has the file open.
    fn lazy_close(self) -> Self {
        Self { lazy_close: true, ..self }
    }

    /// Has the MDS evict any earlier client of the same `owner` at once, without waiting out its
    /// lease. The caller must know that client to be dead.
    fn succeeding(self, owner: u128) -> Self {
        Self { owner: Some(Owner { id: owner, recovers_locks: false }), ..self }
    }

    /// As [`ConfigExt::succeeding`], and it gets that client's locks: see [`Client::inherited_locks`](super::ClientExt::inherited_locks).
    fn inheriting(self, owner: u128) -> Self {
        Self { owner: Some(Owner { id: owner, recovers_locks: true }), ..self }
    }
}

/// More ways to open.
#[ext(OpenOptionsExt)]
pub impl OpenOptions {
    /// Whether the caller needs permission to execute, which then stands in for that to read.
    fn execute(self, execute: bool) -> Self {
        Self { execute, ..self }
    }

    /// Gives a new file's atime these nanoseconds, by which its maker can know it again.
    fn atime_nanos(self, atime_nanos: Option<u32>) -> Self {
        Self { atime_nanos, ..self }
    }
}

/// Memory that is lent for a moment.
#[ext(BufferExt)]
pub impl Buffer {
    /// For one read: RDMA pins each MiB only while that is on its way.
    fn unregistered(memory: impl AsMut<[u8]> + Send + 'static) -> Self {
        Self::adopt(memory)
    }
}

/// What a cache of attributes needs to know.
#[ext(AttrExt)]
pub impl Attr {
    /// Whether somebody may be writing to it. Writes land in any order, so its times may then be final before its data is.
    fn is_being_written(&self) -> bool {
        self.being_written
    }

    /// Of a striped directory, a sum over the ctimes of its further shards, whose clocks may be behind the first's.
    fn shard_times(&self) -> u64 {
        self.shard_times
    }

    /// What an inode that had these attributes shows once it is removed, with `set` applied since.
    fn after_removal(mut self, set: &SetAttr) -> Self {
        self.nlink = 0;
        self.mode = set.mode.unwrap_or(self.mode);
        self.uid = set.uid.unwrap_or(self.uid);
        self.gid = set.gid.unwrap_or(self.gid);
        self.size = set.size.unwrap_or(self.size);
        for (time, new) in [(&mut self.atime, set.atime), (&mut self.mtime, set.mtime)] {
            match new {
                Some(SetTime::To(new)) => *time = new,
                Some(SetTime::Now) => *time = std::time::SystemTime::now().into(),
                None => {}
            }
        }
        self
    }
}

/// A change that a kernel asks for.
#[ext(SetAttrExt)]
pub impl SetAttr {
    /// Whether it also clears setuid and setgid. Only the kernel knows the caller's capabilities.
    fn drop_privileges(&mut self, drop: bool) {
        self.drop_privileges = Some(drop);
    }
}

/// What `lfs getstripe` shows.
#[ext(LayoutExt)]
pub impl Layout {
    /// Rises with every truncate.
    fn generation(&self) -> u32 {
        self.0.generation()
    }
}
