//! One method for each request of the kernel.

use std::ffi::OsStr;
use std::io::{self, IoSlice};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::SystemTime;

use fuser::{
    AccessFlags, BsdFileFlags, CopyFileRangeFlags, Errno, FileHandle, Filesystem, FopenFlags, Forget,
    INodeNo, InitFlags, IoctlFlags, KernelConfig, LockOwner, OpenFlags, Owner, RenameFlags, ReplyAttr,
    ReplyCreate, ReplyData, ReplyDirectory, ReplyEmpty, ReplyEntry, ReplyIoctl, ReplyLock, ReplyLseek,
    ReplyOpen, ReplyStatfs, ReplyWrite, ReplyXattr, Request, RequestId, TimeOrNow, WriteFlags,
};
use rustix::fs::{FallocateFlags, OFlags};
use sheen_client::LockOwner::Flock;
use sheen_client::gateway::posix::{self, in_directory, or_removed, permission_bits};
use sheen_client::gateway::{AttrExt, FileExt, PagesExt, SetAttrExt};
use sheen_client::{FileKind, LockMode, Node, Result, Seek, SetAttr, Space};

use crate::convert::{self, Writer};
use crate::directory::OpenDirectory;
use crate::file::{Write, size_at_open};
use crate::gateway::{Gateway, MAX_BACKGROUND, MAX_REQUEST};
use crate::held::Held;
use crate::inodes::fid;
use crate::interrupts::{repeatable, to_the_end};
use crate::names::{CreateMode, entry};
use crate::pieces::Place;
use crate::removed::last_attr;
use crate::replies::{answer, bytes};

const BLOCK: u32 = 4096;

impl Filesystem for Gateway {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        let mut wanted = InitFlags::FUSE_ATOMIC_O_TRUNC
            | InitFlags::FUSE_DONT_MASK
            | InitFlags::FUSE_EXPORT_SUPPORT
            | InitFlags::FUSE_POSIX_LOCKS
            | InitFlags::FUSE_FLOCK_LOCKS
            | InitFlags::FUSE_PARALLEL_DIROPS
            | InitFlags::FUSE_AUTO_INVAL_DATA
            | InitFlags::FUSE_CACHE_SYMLINKS
            | InitFlags::FUSE_HANDLE_KILLPRIV_V2
            | InitFlags::FUSE_DIRECT_IO_ALLOW_MMAP;
        // The pieces of one write then come in any order, which takes a view of the readers to restore.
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
        self.look_up(request, parent, name, reply);
    }

    fn getattr(&self, request: &Request, inode: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        let thread = request.pid();
        self.held.dentries.lock().note_use(thread, inode);
        let lender = self.lender.clone();
        let held = self.held.clone();
        let fid = fid(inode);
        let ask = async |namespace: &sheen_client::Namespace, held: &Held, fid| {
            let attr =
                or_removed(fid, namespace.attr(fid).await, || last_attr(held, fid, &SetAttr::default()))?;
            // The kernel discards an answer that a notice has overtaken, and would keep that notice's size.
            if let Some(open) = attr.is_being_written().then(|| held.handle(fid, |_| true)).flatten() {
                open.show_growth(attr.size).await;
            }
            Ok(attr)
        };
        answer!(
            self,
            GetAttr,
            repeatable(request),
            reply,
            ask(&lender.namespace, &held, fid).await,
            |attr| { lender.attributes(reply, &attr, thread) }
        );
    }

    fn forget(&self, _: &Request, inode: INodeNo, lookups: u64) {
        self.held.forget(inode, lookups);
        self.expect_request();
    }

    fn batch_forget(&self, _: &Request, inodes: &[Forget]) {
        inodes.iter().for_each(|inode| self.held.forget(inode.ino(), inode.nlookup()));
        self.expect_request();
    }

    /// Python asks of each file that it opens whether it is a terminal.
    fn ioctl(
        &self,
        _: &Request,
        _: INodeNo,
        _: FileHandle,
        _: IoctlFlags,
        _: u32,
        _: &[u8],
        _: u32,
        reply: ReplyIoctl,
    ) {
        reply.error(Errno::ENOTTY);
        self.expect_request();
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
        let namespace = self.namespace(request);
        let mut set = SetAttr::default();
        set.mode = mode.map(permission_bits);
        set.uid = uid;
        set.gid = gid;
        set.size = size;
        set.atime = atime.map(convert::set_time);
        set.mtime = mtime.map(convert::set_time);
        set.drop_privileges(drop_privileges);
        let open = handle.and_then(|handle| self.files.get(handle).ok());
        let caller = request.into();
        let held = self.held.clone();
        let fid = fid(inode);
        let lender = self.lender.clone();
        held.end_appends(fid);
        answer!(
            self,
            SetAttr,
            request,
            reply,
            match &open {
                Some(open) => open.set_attr(&namespace, set, caller).await,
                None => or_removed(fid, namespace.set_attr(fid, set.clone(), None).await, || last_attr(
                    &held, fid, &set
                )),
            },
            |attr| lender.changed(reply, &attr)
        );
    }

    fn access(&self, request: &Request, inode: INodeNo, mask: AccessFlags, reply: ReplyEmpty) {
        let namespace = self.namespace(request);
        let mask = permission_bits(mask.bits().cast_unsigned());
        answer!(
            self,
            GetAttr,
            request,
            reply,
            or_removed(fid(inode), namespace.access(fid(inode), mask).await.map(drop), || Ok(())),
            |()| reply.ok()
        );
    }

    fn readlink(&self, request: &Request, inode: INodeNo, reply: ReplyData) {
        let namespace = self.client.namespace();
        let retries = self.retries.clone();
        let thread = request.pid();
        let read = async move { retries.once(thread, fid(inode), namespace.read_link(fid(inode)).await) };
        answer!(self, GetAttr, request, reply, read.await, |target| reply.data(&target));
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
        self.make(request, entry(parent, name), CreateMode { mode, umask }, posix::node(mode, rdev), reply);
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
        self.make(request, entry(parent, name), CreateMode { mode, umask }, Ok(Node::Directory), reply);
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
        self.make(
            request,
            entry(parent, name),
            CreateMode { mode: 0o777, umask: 0 },
            Ok(Node::Symlink(bytes(target.as_os_str()))),
            reply,
        );
    }

    fn link(&self, request: &Request, inode: INodeNo, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        self.add_link(request, fid(inode), entry(parent, name), reply);
    }

    fn unlink(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        self.remove(request, entry(parent, name), FileKind::File, reply);
    }

    fn rmdir(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        self.remove(request, entry(parent, name), FileKind::Directory, reply);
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
        self.move_entry(request, entry(parent, name), entry(new_parent, new_name), flags, reply);
    }

    fn open(&self, request: &Request, inode: INodeNo, flags: OpenFlags, _: bool, reply: ReplyOpen) {
        let flags = convert::flags(flags.0);
        let user = self.user(request, fid(inode)).with_groups_if(flags.contains(OFlags::TRUNC));
        let retries = self.retries.clone();
        let thread = request.pid();
        let opener = self.opener(flags);
        let open = async move {
            let options = &convert::open_options(flags);
            let opened =
                user.call(|namespace| async move { namespace.open(fid(inode), options).await }).await;
            let (attr, file) = retries.once(thread, fid(inode), opened)?;
            let size = size_at_open(&file, flags).await;
            Ok((attr, file, size))
        };
        answer!(self, Open, request, reply, open.await, |(attr, file, size)| {
            let (handle, open) = opener(&attr, file);
            open.show_size_at_open(size).await;
            reply.opened(handle, open.mode);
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
        self.open_entry(
            request,
            entry(parent, name),
            CreateMode { mode, umask },
            convert::flags(flags),
            reply,
        );
    }

    fn tmpfile(
        &self,
        request: &Request,
        parent: INodeNo,
        mode: u32,
        umask: u32,
        flags: i32,
        _: bool,
        _: Owner,
        reply: ReplyCreate,
    ) {
        self.open_unnamed(request, fid(parent), CreateMode { mode, umask }, convert::flags(flags), reply);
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
        let open = self.files.get(handle);
        let meters = self.calls.meters.clone();
        let read = async move {
            let file = &open?.file;
            // A read that names no process fills the page cache.
            match process {
                None => Box::pin(file.read_pages(size as usize, offset)).await,
                Some(_) => file.read_parts(size as usize, offset).await,
            }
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
        let flags = convert::flags(flags.0);
        let mapped = how.contains(WriteFlags::FUSE_WRITE_CACHE);
        let append = flags.contains(OFlags::APPEND) && !mapped;
        let place = match open.inode.kernel_size() {
            _ if append => Some(Place::Appended),
            size if mapped || offset.saturating_add(len.into()) <= size => None,
            size => Some(if offset <= size { Place::AtEnd } else { Place::PastEnd }),
        };
        let mut writer = Writer::from(request);
        writer.privileged = Some(!how.contains(WriteFlags::FUSE_WRITE_KILL_SUIDGID));
        let write = Write {
            offset,
            append,
            piece: place
                .map(|place| open.inode.pieces.add(request.request_id(), offset, len, place, &self.readers)),
            mapped,
            cached: !open.mode.contains(FopenFlags::FOPEN_DIRECT_IO) && !flags.contains(OFlags::DIRECT),
            durable: flags.intersects(OFlags::SYNC | OFlags::DSYNC),
            writer,
        };
        let caller = if append || mapped { request.into() } else { repeatable(request) };
        Gateway::write(self, caller, open, write, data, move |outcome| match outcome {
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
        let thread = request.pid();
        let close = async move {
            let open = open?;
            open.inode.appends.end_for(thread);
            open.file.close_descriptor(process.0).await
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
        let open = self.files.get(handle);
        let lock = posix::record_lock(owner.0, kind, pid, first, last);
        answer!(self, Lock, request, reply, open?.file.conflicting_lock(lock?).await, |found| match found {
            Some(lock) => reply.locked(lock.first, lock.last, posix::lock_kind(lock.mode), lock.pid),
            None => reply.locked(first, last, posix::lock_kind(LockMode::Unlocked), 0),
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
        self.set_lock(request, handle, posix::record_lock(owner.0, kind, pid, first, last), waits, reply);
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
        self.set_lock(request, handle, posix::lock(Flock(owner.0), kind, pid), waits, reply);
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
        let open = self.files.get(handle);
        let mode = FallocateFlags::from_bits_retain(mode.cast_unsigned());
        let writer = Writer::from(request);
        answer!(self, Allocate, request, reply, open?.allocate(offset, len, mode, writer).await, |()| reply
            .ok());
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
        let open = self.files.get(handle);
        let what = if whence == libc::SEEK_DATA { Seek::Data } else { Seek::Hole };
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
        let source = self.files.get(source);
        let target = self.files.get(target);
        let writer = Writer::from(request);
        answer!(
            self,
            Other,
            request,
            reply,
            target?.copy(&*source?, from, to, len, writer).await,
            |copied| reply.written(copied)
        );
    }

    fn fsync(&self, request: &Request, _: INodeNo, handle: FileHandle, _: bool, reply: ReplyEmpty) {
        let open = self.files.get(handle);
        answer!(self, Sync, repeatable(request), reply, open?.file.sync().await, |()| reply.ok());
    }

    fn syncfs(&self, request: &Request, _: INodeNo, reply: ReplyEmpty) {
        let client = self.client.clone();
        answer!(self, Sync, repeatable(request), reply, client.sync().await, |()| reply.ok());
    }

    fn release(
        &self,
        _: &Request,
        inode: INodeNo,
        handle: FileHandle,
        _: OpenFlags,
        _: Option<LockOwner>,
        _: bool,
        reply: ReplyEmpty,
    ) {
        // On a `fuseblk` mount, `close` may wait for this.
        reply.ok();
        self.held.remove_handle(fid(inode), handle);
        let open = self.files.remove(handle).and_then(Arc::into_inner);
        self.run(async move {
            if let Some(open) = open {
                open.file.release_now().await;
            }
        });
    }

    fn opendir(&self, request: &Request, inode: INodeNo, _: OpenFlags, reply: ReplyOpen) {
        let namespace = self.namespace(request);
        let directories = self.directories.clone();
        answer!(self, Open, request, reply, OpenDirectory::open(namespace, fid(inode)).await, |open| reply
            .opened(directories.insert(Arc::new(open)), FopenFlags::empty()));
    }

    fn readdir(
        &self,
        request: &Request,
        inode: INodeNo,
        handle: FileHandle,
        offset: u64,
        mut reply: ReplyDirectory,
    ) {
        let open = self.directories.get(handle);
        answer!(
            self,
            ReadDir,
            request,
            reply,
            in_directory(fid(inode), open?.list(offset, &mut reply).await),
            |()| reply.ok()
        );
    }

    fn releasedir(&self, _: &Request, _: INodeNo, handle: FileHandle, _: OpenFlags, reply: ReplyEmpty) {
        self.directories.remove(handle);
        reply.ok();
        self.expect_request();
    }

    fn fsyncdir(&self, request: &Request, inode: INodeNo, _: FileHandle, _: bool, reply: ReplyEmpty) {
        let namespace = self.namespace(request);
        answer!(self, Sync, repeatable(request), reply, namespace.sync_dir(fid(inode)).await, |()| reply
            .ok());
    }

    /// Counts the targets that answer.
    fn statfs(&self, _: &Request, _: INodeNo, reply: ReplyStatfs) {
        let client = self.client.clone();
        self.run(async move {
            let Space { total_bytes, free_bytes, total_inodes, free_inodes, .. } = client.space().await;
            let [total, free] = [total_bytes, free_bytes].map(|bytes| bytes / u64::from(BLOCK));
            reply.statfs(total, free, free, total_inodes, free_inodes, BLOCK, 255, BLOCK);
        });
    }

    fn getxattr(&self, request: &Request, inode: INodeNo, name: &OsStr, size: u32, reply: ReplyXattr) {
        self.get_xattr(request, inode, name, size, reply);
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
        self.set_xattr(request, inode, name, value, flags, reply);
    }

    fn removexattr(&self, request: &Request, inode: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        self.remove_xattr(request, inode, name, reply);
    }

    fn listxattr(&self, request: &Request, inode: INodeNo, size: u32, reply: ReplyXattr) {
        self.list_xattrs(request, inode, size, reply);
    }
}
