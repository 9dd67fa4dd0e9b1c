//! What the mount tells its kernel unasked, and the calls that it makes on itself where FUSE has no notice.

use std::ffi::OsStr;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use fuser::{INodeNo, Notifier};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use sheen_client::Fid;
use sheen_client::gateway::Kernel;
use sheen_hw::fuse::{OwnCall, call_own_mount, write_with_unreadable_byte};

use crate::dentries::Place;
use crate::held::Held;
use crate::inodes::{node, number};

const NOTIFY_INVAL_INODE: i32 = 2;
const NOTIFY_INVAL_ENTRY: i32 = 3;
const NOTIFY_STORE: i32 = 4;
const EXPIRE_ONLY: u32 = 1;
/// No file has this attribute. Removing it only has the kernel take the inode's lock.
pub(crate) const PROBE_XATTR: &str = "system.sheen.probe";

pub(crate) struct MountKernel {
    connection: OnceLock<Connection>,
    held: Arc<Held>,
    /// With an inode number after it, a name in the mount's root for that inode. Nobody else knows it.
    alias: String,
    twin_budget: usize,
}

pub(crate) struct Connection {
    pub(crate) notifier: Notifier,
    pub(crate) device: OwnedFd,
    pub(crate) mount_point: PathBuf,
}

impl MountKernel {
    pub(crate) fn new(held: Arc<Held>) -> Self {
        let system = rustix::system::sysinfo();
        let memory =
            usize::try_from(system.totalram).unwrap_or(usize::MAX).saturating_mul(system.mem_unit as usize);
        let alias = format!(".sheen-{:x}-", rand::random::<u128>());
        Self { connection: OnceLock::new(), held, alias, twin_budget: memory / 8 }
    }

    pub(crate) fn connect(&self, connection: Connection) {
        self.connection.get_or_init(|| connection);
    }

    /// Whether reading a request would return at once.
    pub(crate) fn has_request(&self) -> bool {
        self.connection.get().is_none_or(|connection| {
            poll(&mut [PollFd::new(&connection.device, PollFlags::IN)], Some(&Timespec::default())) != Ok(0)
        })
    }

    /// The inode that `name` is the alias of. The kernel then ignores the attributes in the answer to its lookup.
    pub(crate) fn resolve_alias(&self, parent: INodeNo, name: &OsStr) -> Option<INodeNo> {
        let inode = name.to_str().filter(|_| parent == INodeNo::ROOT)?.strip_prefix(&self.alias)?;
        let inode = INodeNo(inode.parse().ok()?);
        self.connection.get()?.notifier.inval_inode(inode, -1, 0).ok().map(|()| inode)
    }

    /// Has the kernel ask for a name again, and leaves what is mounted on it. It waits for the directory's lock.
    /// Returns whether the kernel has the name, which `fuser` hides. Before Linux 6.2 it does nothing.
    pub(crate) fn expire_name(&self, Place { parent, name }: &Place) -> Option<bool> {
        let connection = self.connection.get().filter(|_| crate::attach::is_linux_from([6, 2]))?;
        let len = u32::try_from(name.len()).ok()?.to_ne_bytes();
        let entry = [&parent.0.to_ne_bytes()[..], &len, &EXPIRE_ONLY.to_ne_bytes(), name, &[0]].concat();
        Some(rustix::io::write(&connection.device, &notice(NOTIFY_INVAL_ENTRY, &entry, 0)).is_ok())
    }

    /// Has the kernel make a request under the file's inode lock.
    pub(crate) async fn lock_inode(&self, fid: Fid) -> io::Result<()> {
        self.call(fid, OwnCall::RemoveXattr(PROBE_XATTR)).await
    }

    /// Has the kernel ask for the file's size, which is the only way to lower it.
    pub(crate) async fn refetch_size(&self, fid: Fid) {
        if let Err(error) = self.call(fid, OwnCall::Stat).await {
            tracing::debug!("cannot have the kernel learn the size of {fid}: {error}");
        }
    }

    async fn call(&self, fid: Fid, call: OwnCall<'static>) -> io::Result<()> {
        let path = self.alias_path(fid)?;
        tokio::task::spawn_blocking(move || call_own_mount(&path, call)).await?
    }

    fn alias_path(&self, fid: Fid) -> io::Result<PathBuf> {
        let connection = self.connection.get().ok_or(io::ErrorKind::NotConnected)?;
        Ok(connection.mount_point.join(format!("{}{}", self.alias, number(fid).0)))
    }
}

/// A notice whose `body` is followed by `more` bytes.
fn notice(code: i32, body: &[u8], more: usize) -> Vec<u8> {
    let len = u32::try_from(16 + body.len() + more).expect("a few bytes");
    [&len.to_ne_bytes()[..], &code.to_ne_bytes(), &[0; 8], body].concat()
}

/// Each notice fails only if the kernel has already dropped the inode, or the mount.
impl Kernel for MountKernel {
    /// `fuser` hides whether the kernel knows the inode. One that it does not, but has a reference to, is in an answer that it
    /// has yet to read, or in a FORGET that the mount has.
    fn drop_attributes(&self, fid: Fid) -> bool {
        let Some(connection) = self.connection.get() else { return true };
        let drop = |node: INodeNo| {
            let no_pages = [node.0.to_ne_bytes(), (-1i64).to_ne_bytes(), [0; 8]].concat();
            rustix::io::write(&connection.device, &notice(NOTIFY_INVAL_INODE, &no_pages, 0))
        };
        // They may have ACLs.
        let copies = Vec::from_iter(self.held.dentries.lock().copies(fid));
        copies.into_iter().for_each(|copy| _ = drop(copy));
        let outcome = drop(node(fid));
        let is_held = self.held.note_recall(fid);
        !(is_held && outcome == Err(Errno::NOENT))
    }

    fn drop_name(&self, directory: Fid, name: &[u8]) {
        if let Some(connection) = self.connection.get() {
            let _ = connection.notifier.inval_entry(node(directory), OsStr::from_bytes(name));
        }
    }

    fn drop_pages(&self, fid: Fid) {
        if let Some(connection) = self.connection.get() {
            let _ = connection.notifier.inval_inode(number(fid), 0, 0);
        }
    }

    /// The kernel raises the size as it begins to store the last byte in its cache. That byte never comes: it could
    /// replace a newer one, or one that a program has just stored.
    fn raise_size(&self, fid: Fid, size: u64) {
        let (Some(connection), Some(last)) = (self.connection.get(), size.checked_sub(1)) else { return };
        let store =
            [&number(fid).0.to_ne_bytes()[..], &last.to_ne_bytes(), &1u32.to_ne_bytes(), &[0; 4]].concat();
        if write_with_unreadable_byte(connection.device.as_fd(), &notice(NOTIFY_STORE, &store, 1)).is_ok() {
            self.held.open_inode(fid).inspect(|inode| inode.note_end(size));
        }
    }

    fn lower_size(&self, fid: Fid, size: u64) {
        if self.held.open_inode(fid).is_some_and(|inode| size < inode.kernel_size()) {
            let _ = self.alias_path(fid).and_then(|path| call_own_mount(&path, OwnCall::Stat));
        }
    }

    fn twin_budget(&self) -> usize {
        self.twin_budget
    }
}
