//! One method for each request of the kernel.

use std::ffi::OsStr;
use std::io::{self, IoSlice};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::atomic::Ordering;
use std::time::{Duration, SystemTime};

use fuser::{
    AccessFlags, BsdFileFlags, CopyFileRangeFlags, Errno, FileHandle, Filesystem, FopenFlags, Generation,
    INodeNo, InitFlags, KernelConfig, LockOwner, OpenFlags, Owner, RenameFlags, ReplyAttr, ReplyCreate,
    ReplyData, ReplyDirectory, ReplyEmpty, ReplyEntry, ReplyLock, ReplyLseek, ReplyOpen, ReplyStatfs,
    ReplyWrite, ReplyXattr, Request, RequestId, TimeOrNow, WriteFlags,
};
use rustix::fs::{FallocateFlags, OFlags};
use sheen_client::LockOwner::{Flock, Record};
use sheen_client::{Attr, Error, LockMode, Node, RenameMode, Result, Seek, SetAttr, Space};
use sheen_proto::activity::Op;

use crate::convert::{self, file_attr, permission_bits};
use crate::directory::OpenDirectory;
use crate::file::{OpenFile, Write};
use crate::gateway::{Gateway, MAX_BACKGROUND};
use crate::inodes::fid;
use crate::interrupts::{Caller, repeatable, to_the_end};
use crate::{control, locks};

const UNCACHED: &Duration = &Duration::ZERO;
/// FIDs are never reused, so one generation does for all.
const GENERATION: Generation = Generation(0);
const MAX_REQUEST: u32 = 1 << 20;
const BLOCK: u32 = 4096;

/// Awaits a result, and replies with its error or as the last argument says.
macro_rules! answer {
    ($gateway:expr, $op:ident, $caller:expr, $reply:ident, $work:expr, |$value:pat_param| $success:expr) => {{
        let (calls, call) = ($gateway.calls.clone(), (Some(Op::$op), Caller::from($caller)));
        $gateway.run(async move {
            let outcome = calls.serve(call, std::pin::pin!(async { $work })).await;
            match outcome {
                Ok($value) => $success,
                Err(error) => $reply.error(error),
            }
        })
    }};
}

fn bytes(name: &OsStr) -> Vec<u8> {
    name.as_bytes().to_vec()
}

fn entry(reply: ReplyEntry, attr: &Attr) {
    reply.entry(UNCACHED, &file_attr(attr), GENERATION);
}

/// A `size` of 0 asks only for the length.
fn xattr(reply: ReplyXattr, value: &[u8], size: u32) {
    match u32::try_from(value.len()) {
        Ok(len) if size == 0 => reply.size(len),
        Ok(len) if len <= size => reply.data(value),
        _ => reply.error(Errno::ERANGE),
    }
}

impl Gateway {
    fn make(
        &self,
        request: &Request,
        (parent, name): (INodeNo, &OsStr),
        (mode, umask): (u32, u32),
        node: Result<Node>,
        reply: ReplyEntry,
    ) {
        let (namespace, name) = (self.namespace(request).with_umask(permission_bits(umask)), bytes(name));
        answer!(
            self,
            Create,
            request,
            reply,
            namespace.make(fid(parent), &name, permission_bits(mode), node?).await,
            |attr| entry(reply, &attr)
        );
    }
}

impl Filesystem for Gateway {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        let mut wanted = InitFlags::FUSE_ATOMIC_O_TRUNC
            | InitFlags::FUSE_DONT_MASK
            | InitFlags::FUSE_POSIX_LOCKS
            | InitFlags::FUSE_FLOCK_LOCKS
            | InitFlags::FUSE_PARALLEL_DIROPS
            | InitFlags::FUSE_AUTO_INVAL_DATA
            | InitFlags::FUSE_CACHE_SYMLINKS
            | InitFlags::FUSE_HANDLE_KILLPRIV_V2
            | InitFlags::FUSE_DIRECT_IO_ALLOW_MMAP;
        // The pieces of one append then come in any order, which takes a view of the readers to restore.
        wanted.set(InitFlags::FUSE_ASYNC_DIO, self.readers.visible);
        // Only on root's mount does the kernel check permissions.
        wanted.set(InitFlags::FUSE_POSIX_ACL, crate::mount::is_root());
        self.maps_direct_files = config.capabilities().contains(InitFlags::FUSE_DIRECT_IO_ALLOW_MMAP);
        let refused = |what| io::Error::other(format!("the kernel's FUSE refused {what}"));
        config
            .add_capabilities(wanted & config.capabilities())
            .map_err(|_| refused("a capability that it offered"))?;
        config.set_max_write(MAX_REQUEST).map_err(|_| refused("1 MiB writes"))?;
        config.set_max_background(MAX_BACKGROUND).map_err(|_| refused("a deeper queue"))?;
        Ok(())
    }

    fn lookup(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let (namespace, name) = (self.namespace(request), bytes(name));
        answer!(
            self,
            Lookup,
            repeatable(request),
            reply,
            crate::subtree::lookup(&namespace, fid(parent), &name).await,
            |attr| entry(reply, &attr)
        );
    }

    fn getattr(&self, request: &Request, inode: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        let (namespace, removed) = (self.client.namespace(), self.removed.clone());
        let last_seen = move |error| removed.0.lock().get(&fid(inode)).cloned().ok_or(error);
        answer!(
            self,
            GetAttr,
            repeatable(request),
            reply,
            namespace.attr(fid(inode)).await.or_else(last_seen),
            |attr| reply.attr(UNCACHED, &file_attr(&attr))
        );
    }

    fn forget(&self, _: &Request, inode: INodeNo, _: u64) {
        self.removed.0.lock().remove(&fid(inode));
    }

    fn interrupt(&self, _: &Request, request: RequestId) -> Result<(), Errno> {
        self.waiters.interrupt(request);
        self.calls.interrupts.note(request);
        Ok(())
    }

    fn setattr(
        &self,
        request: &Request,
        inode: INodeNo,
        mode: Option<u32>,
        uid: Option<u32>,
        gid: Option<u32>,
        size: Option<u64>,
        atime: Option<TimeOrNow>,
        mtime: Option<TimeOrNow>,
        _: Option<SystemTime>,
        handle: Option<FileHandle>,
        _: Option<SystemTime>,
        _: Option<SystemTime>,
        _: Option<SystemTime>,
        _: Option<BsdFileFlags>,
        drop_privileges: bool,
        reply: ReplyAttr,
    ) {
        let (namespace, mut set) = (self.namespace(request), SetAttr::default());
        (set.mode, set.uid, set.gid, set.size) = (mode.map(permission_bits), uid, gid, size);
        (set.atime, set.mtime, set.drop_privileges) =
            (atime.map(convert::set_time), mtime.map(convert::set_time), drop_privileges);
        let (open, caller) = (handle.and_then(|handle| self.files.get(handle).ok()), request.into());
        answer!(
            self,
            SetAttr,
            request,
            reply,
            match &open {
                Some(open) => open.set_attr(&namespace, set, caller).await,
                None => namespace.set_attr(fid(inode), set, None).await,
            },
            |attr| reply.attr(UNCACHED, &file_attr(&attr))
        );
    }

    fn access(&self, request: &Request, inode: INodeNo, mask: AccessFlags, reply: ReplyEmpty) {
        let (namespace, mask) = (self.namespace(request), permission_bits(mask.bits().cast_unsigned()));
        answer!(self, GetAttr, request, reply, namespace.access(fid(inode), mask).await, |_| reply.ok());
    }

    fn readlink(&self, request: &Request, inode: INodeNo, reply: ReplyData) {
        let namespace = self.client.namespace();
        answer!(self, GetAttr, request, reply, namespace.read_link(fid(inode)).await, |target| reply
            .data(&target));
    }

    fn mknod(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: u32,
        umask: u32,
        rdev: u32,
        _: Owner,
        reply: ReplyEntry,
    ) {
        self.make(request, (parent, name), (mode, umask), convert::node(mode, rdev), reply);
    }

    fn mkdir(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: u32,
        umask: u32,
        _: Owner,
        reply: ReplyEntry,
    ) {
        self.make(request, (parent, name), (mode, umask), Ok(Node::Directory), reply);
    }

    fn symlink(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        target: &Path,
        _: Owner,
        reply: ReplyEntry,
    ) {
        self.make(request, (parent, name), (0o777, 0), Ok(Node::Symlink(bytes(target.as_os_str()))), reply);
    }

    fn link(&self, request: &Request, inode: INodeNo, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let (namespace, name) = (self.namespace(request), bytes(name));
        answer!(self, Link, request, reply, namespace.link(fid(inode), fid(parent), &name).await, |attr| {
            entry(reply, &attr)
        });
    }

    fn unlink(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let (namespace, name, removed) = (self.namespace(request), bytes(name), self.removed.clone());
        answer!(
            self,
            Remove,
            request,
            reply,
            namespace.unlink(fid(parent), &name).await.map(|attr| removed.note(attr)),
            |()| reply.ok()
        );
    }

    fn rmdir(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let (namespace, name, removed) = (self.namespace(request), bytes(name), self.removed.clone());
        answer!(
            self,
            Remove,
            request,
            reply,
            namespace.remove_dir(fid(parent), &name).await.map(|attr| removed.note(attr)),
            |()| reply.ok()
        );
    }

    fn rename(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        new_parent: INodeNo,
        new_name: &OsStr,
        flags: RenameFlags,
        _: Option<Owner>,
        reply: ReplyEmpty,
    ) {
        let mode = match flags {
            RenameFlags::RENAME_NOREPLACE => RenameMode::NoReplace,
            RenameFlags::RENAME_EXCHANGE => RenameMode::Exchange,
            _ if flags.is_empty() => RenameMode::Replace,
            _ => return reply.error(Errno::EINVAL),
        };
        let (namespace, name, new_name) = (self.namespace(request), bytes(name), bytes(new_name));
        answer!(
            self,
            Rename,
            request,
            reply,
            namespace.rename((fid(parent), &name), (fid(new_parent), &new_name), mode).await,
            |()| reply.ok()
        );
    }

    fn open(&self, request: &Request, inode: INodeNo, flags: OpenFlags, _: bool, reply: ReplyOpen) {
        let (namespace, files, flags) =
            (self.namespace(request), self.files.clone(), convert::flags(flags.0));
        let (options, how) = (convert::open_options(flags), self.open_mode(flags));
        answer!(self, Open, request, reply, namespace.open(fid(inode), &options).await, |(attr, file)| {
            reply.opened(files.insert(OpenFile::new(&attr, file, flags)), how);
        });
    }

    fn create(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: u32,
        umask: u32,
        flags: i32,
        _: bool,
        _: Owner,
        reply: ReplyCreate,
    ) {
        let (namespace, files, name, flags) =
            (self.namespace(request), self.files.clone(), bytes(name), convert::flags(flags));
        let (namespace, how) = (namespace.with_umask(permission_bits(umask)), self.open_mode(flags));
        let options = convert::open_options(flags)
            .create(true)
            .create_new(flags.contains(OFlags::EXCL))
            .mode(permission_bits(mode));
        // Another client made a symbolic link since the kernel looked. `ESTALE` makes it look again.
        let look_again = |error| if error == Error::SymlinkLoop { Error::Stale } else { error };
        answer!(
            self,
            Create,
            request,
            reply,
            namespace.open_at(fid(parent), &name, &options).await.map_err(look_again),
            |(attr, file)| {
                let handle = files.insert(OpenFile::new(&attr, file, flags));
                reply.created(UNCACHED, &file_attr(&attr), GENERATION, handle, how);
            }
        );
    }

    fn read(
        &self,
        request: &Request,
        _: INodeNo,
        handle: FileHandle,
        offset: u64,
        size: u32,
        _: OpenFlags,
        process: Option<LockOwner>,
        reply: ReplyData,
    ) {
        let (open, meters) = (self.files.get(handle), self.calls.meters.clone());
        let read = async move {
            let file = &open?.file;
            // A read that names no process fills the page cache.
            if process.is_none() {
                Box::pin(file.note_paged()).await?;
            }
            file.read_parts(size as usize, offset).await
        };
        // The kernel would turn an interrupted page fault into `SIGBUS`.
        let caller = if process.is_some() { repeatable(request) } else { request.into() };
        answer!(self, Read, caller, reply, read.await, |parts| {
            meters.read_bytes.fetch_add(parts.iter().map(|part| part.len() as u64).sum(), Ordering::Relaxed);
            reply.data_vectored(&parts.iter().map(|part| IoSlice::new(part)).collect::<Vec<_>>());
        });
    }

    fn write(
        &self,
        request: &Request,
        _: INodeNo,
        handle: FileHandle,
        offset: u64,
        data: &[u8],
        how: WriteFlags,
        flags: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        let (Ok(open), Ok(len)) = (self.files.get(handle), u32::try_from(data.len())) else {
            return reply.error(Errno::EBADF);
        };
        let (flags, mapped) = (convert::flags(flags.0), how.contains(WriteFlags::FUSE_WRITE_CACHE));
        let append = flags.contains(OFlags::APPEND) && !mapped;
        let write = Write {
            offset,
            append: append.then(|| open.appends.add(request.request_id(), (offset, len), &self.readers)),
            mapped,
            durable: flags.intersects(OFlags::SYNC | OFlags::DSYNC),
            unprivileged: how.contains(WriteFlags::FUSE_WRITE_KILL_SUIDGID),
        };
        let caller = if append || mapped { request.into() } else { repeatable(request) };
        Gateway::write(self, (caller, open), write, data, move |outcome| match outcome {
            Ok(()) => reply.written(len),
            Err(error) => reply.error(error),
        });
    }

    /// Every `close(2)` comes here. It drops the process's record locks, and is the last chance to report
    /// a failed write.
    fn flush(
        &self,
        request: &Request,
        _: INodeNo,
        handle: FileHandle,
        process: LockOwner,
        reply: ReplyEmpty,
    ) {
        let open = self.files.get(handle);
        let close = async move {
            let open = open?;
            let flushed = if open.writable { open.file.flush().await } else { Ok(()) };
            flushed.and(open.file.unlock(Record(process.0)).await)
        };
        answer!(self, Close, request, reply, to_the_end(close).await, |()| reply.ok());
    }

    fn getlk(
        &self,
        request: &Request,
        _: INodeNo,
        handle: FileHandle,
        owner: LockOwner,
        first: u64,
        last: u64,
        kind: i32,
        pid: u32,
        reply: ReplyLock,
    ) {
        let (open, lock) =
            (self.files.get(handle), locks::lock(Record(owner.0), kind, pid, Some((first, last))));
        answer!(self, Lock, request, reply, open?.file.conflicting_lock(lock?).await, |found| match found {
            Some(lock) => reply.locked(lock.first, lock.last, locks::kind(lock.mode), lock.pid),
            None => reply.locked(first, last, locks::kind(LockMode::Unlocked), 0),
        });
    }

    fn setlk(
        &self,
        request: &Request,
        _: INodeNo,
        handle: FileHandle,
        owner: LockOwner,
        first: u64,
        last: u64,
        kind: i32,
        pid: u32,
        waits: bool,
        reply: ReplyEmpty,
    ) {
        self.set_lock(
            request,
            handle,
            locks::lock(Record(owner.0), kind, pid, Some((first, last))),
            waits,
            reply,
        );
    }

    fn flock(
        &self,
        request: &Request,
        _: INodeNo,
        handle: FileHandle,
        owner: LockOwner,
        kind: i32,
        pid: u32,
        waits: bool,
        reply: ReplyEmpty,
    ) {
        self.set_lock(request, handle, locks::lock(Flock(owner.0), kind, pid, None), waits, reply);
    }

    fn fallocate(
        &self,
        request: &Request,
        _: INodeNo,
        handle: FileHandle,
        offset: u64,
        len: u64,
        mode: i32,
        reply: ReplyEmpty,
    ) {
        let (open, mode) = (self.files.get(handle), FallocateFlags::from_bits_retain(mode.cast_unsigned()));
        let unprivileged = request.uid() != Some(0);
        answer!(
            self,
            Allocate,
            request,
            reply,
            open?.allocate(offset, len, mode, unprivileged).await,
            |()| reply.ok()
        );
    }

    fn lseek(
        &self,
        request: &Request,
        _: INodeNo,
        handle: FileHandle,
        offset: i64,
        whence: i32,
        reply: ReplyLseek,
    ) {
        let (open, what) =
            (self.files.get(handle), if whence == libc::SEEK_DATA { Seek::Data } else { Seek::Hole });
        answer!(
            self,
            GetAttr,
            repeatable(request),
            reply,
            open?.file.seek(offset.cast_unsigned(), what).await,
            |found| match found {
                Some(offset) => reply.offset(offset.cast_signed()),
                None => reply.error(Errno::ENXIO),
            }
        );
    }

    fn copy_file_range(
        &self,
        request: &Request,
        _: INodeNo,
        source: FileHandle,
        from: u64,
        _: INodeNo,
        target: FileHandle,
        to: u64,
        len: u64,
        _: CopyFileRangeFlags,
        reply: ReplyWrite,
    ) {
        let (source, target, unprivileged) =
            (self.files.get(source), self.files.get(target), request.uid() != Some(0));
        answer!(
            self,
            Other,
            request,
            reply,
            target?.copy((&*source?, from), to, len, unprivileged).await,
            |copied| reply.written(copied)
        );
    }

    fn fsync(&self, request: &Request, _: INodeNo, handle: FileHandle, _: bool, reply: ReplyEmpty) {
        let open = self.files.get(handle);
        answer!(self, Sync, repeatable(request), reply, open?.file.sync().await, |()| reply.ok());
    }

    fn release(
        &self,
        _: &Request,
        _: INodeNo,
        handle: FileHandle,
        _: OpenFlags,
        _: Option<LockOwner>,
        _: bool,
        reply: ReplyEmpty,
    ) {
        self.files.remove(handle);
        reply.ok();
    }

    fn opendir(&self, request: &Request, inode: INodeNo, _: OpenFlags, reply: ReplyOpen) {
        let (namespace, directories) = (self.namespace(request), self.directories.clone());
        answer!(self, Open, request, reply, OpenDirectory::open(namespace, fid(inode)).await, |open| reply
            .opened(directories.insert(open), FopenFlags::empty()));
    }

    fn readdir(
        &self,
        request: &Request,
        _: INodeNo,
        handle: FileHandle,
        offset: u64,
        mut reply: ReplyDirectory,
    ) {
        let open = self.directories.get(handle);
        answer!(self, ReadDir, request, reply, open?.list(offset, &mut reply).await, |()| reply.ok());
    }

    fn releasedir(&self, _: &Request, _: INodeNo, handle: FileHandle, _: OpenFlags, reply: ReplyEmpty) {
        self.directories.remove(handle);
        reply.ok();
    }

    /// A change to a directory is durable before it is answered.
    fn fsyncdir(&self, _: &Request, _: INodeNo, _: FileHandle, _: bool, reply: ReplyEmpty) {
        reply.ok();
    }

    /// Counts the targets that answer.
    fn statfs(&self, _: &Request, _: INodeNo, reply: ReplyStatfs) {
        let client = self.client.clone();
        self.run(async move {
            let Space { total_bytes, free_bytes, total_inodes, free_inodes } = client.space().await;
            let [total, free] = [total_bytes, free_bytes].map(|bytes| bytes / u64::from(BLOCK));
            reply.statfs(total, free, free, total_inodes, free_inodes, BLOCK, 255, BLOCK);
        });
    }

    fn getxattr(&self, request: &Request, inode: INodeNo, name: &OsStr, size: u32, reply: ReplyXattr) {
        if let Some(path) = self.client.config_path().filter(|_| name == control::CONFIG) {
            return xattr(reply, path.as_os_str().as_bytes(), size);
        }
        if name == sheen_client::FID_XATTR {
            return xattr(reply, fid(inode).to_string().as_bytes(), size);
        }
        let (client, admin) = (self.client.clone(), control::is_admin(request));
        let asked = control::verb(name).map(|piece| self.questions.take(&piece));
        // The kernel asks for these at every turn, and they are open to all.
        let public = asked.is_none()
            && (name.as_bytes().starts_with(b"system.") || name.as_bytes().starts_with(b"security."));
        let (namespace, name) =
            (if public { client.namespace() } else { self.namespace(request) }, bytes(name));
        answer!(
            self,
            Xattr,
            repeatable(request),
            reply,
            match asked {
                Some(asked) =>
                    Box::pin(control::answer_get((&client, &namespace), admin, fid(inode), asked?)).await,
                None => namespace.xattr(fid(inode), &name).await,
            },
            |value| xattr(reply, &value, size)
        );
    }

    fn setxattr(
        &self,
        request: &Request,
        inode: INodeNo,
        name: &OsStr,
        value: &[u8],
        flags: i32,
        _: u32,
        reply: ReplyEmpty,
    ) {
        let (namespace, verb, name, value) =
            (self.namespace(request), control::verb(name), bytes(name), value.to_vec());
        if verb.as_deref() == Some(control::ARM) {
            if !control::is_admin(request) {
                return reply.error(Errno::EPERM);
            }
            self.questions.arm(&value);
            return reply.ok();
        }

        answer!(
            self,
            Xattr,
            request,
            reply,
            match verb {
                Some(_) => Box::pin(control::answer_set(&namespace, fid(inode), &value)).await,
                None => namespace.set_xattr(fid(inode), &name, &value, convert::xattr_mode(flags)).await,
            },
            |()| reply.ok()
        );
    }

    fn removexattr(&self, request: &Request, inode: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let (namespace, name) = (self.namespace(request), bytes(name));
        answer!(self, Xattr, request, reply, namespace.remove_xattr(fid(inode), &name).await, |()| reply
            .ok());
    }

    fn listxattr(&self, request: &Request, inode: INodeNo, size: u32, reply: ReplyXattr) {
        let namespace = self.namespace(request);
        answer!(self, Xattr, request, reply, namespace.xattr_names(fid(inode)).await, |names| {
            xattr(
                reply,
                &names.into_iter().flat_map(|name| name.into_iter().chain([0])).collect::<Vec<_>>(),
                size,
            );
        });
    }
}
