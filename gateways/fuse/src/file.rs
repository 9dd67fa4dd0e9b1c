//! An open file: what the kernel's requests mean beyond one call of the client.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use fuser::FopenFlags;
use rustix::fs::{FallocateFlags, OFlags};
use rustix::param::page_size;
use rustix_futex_sync::Mutex;
use sheen_client::gateway::{FileExt, PagesExt};
use sheen_client::{Attr, Error, File, Namespace, Result, SetAttr};

use crate::convert::Writer;
use crate::held::OpenInode;
use crate::interrupts::Caller;
use crate::kernel::MountKernel;
use crate::pieces::Piece;
use crate::rollback::{Own, Rollback};

/// One request copies at most this much.
const MAX_COPY: u64 = 256 << 20;

pub(crate) struct OpenFile {
    pub(crate) file: File,
    pub(crate) writable: bool,
    flags: OFlags,
    pub(crate) mode: FopenFlags,
    pub(crate) inode: Arc<OpenInode>,
    kernel: Arc<MountKernel>,
    rollback: Mutex<Rollback>,
}

/// A write, apart from its data.
pub(crate) struct Write {
    pub(crate) offset: u64,
    /// Ignore the offset: the kernel's idea of the end may be out of date.
    pub(crate) append: bool,
    /// Its place in the order, if it may make the file longer.
    pub(crate) piece: Option<Piece>,
    /// It comes from the page cache.
    pub(crate) mapped: bool,
    /// The kernel has copied it into the page cache.
    pub(crate) cached: bool,
    pub(crate) durable: bool,
    pub(crate) writer: Writer,
}

/// Notes how a write has ended, when it is dropped. One that is given up has failed too.
struct Report<'a> {
    file: &'a OpenFile,
    asked: Range<u64>,
    in_place: bool,
    succeeded: bool,
}

impl Drop for Report<'_> {
    fn drop(&mut self) {
        self.file.rollback.lock().wrote(self.asked.clone(), self.in_place, self.succeeded);
    }
}

/// The size of a file that has just been opened, if the kernel may use it. Another mount may have closed the file since
/// the kernel's lookup, and then told it nothing.
pub(crate) async fn size_at_open(file: &File, flags: OFlags) -> Option<u64> {
    let uses_size = flags & OFlags::ACCMODE != OFlags::WRONLY || flags.contains(OFlags::APPEND);
    if !uses_size || flags.contains(OFlags::TRUNC) {
        return None;
    }
    match file.known_size() {
        None => Box::pin(file.size()).await.ok(),
        known => known,
    }
}

impl OpenFile {
    pub(crate) fn new(
        attr: &Attr,
        file: File,
        flags: OFlags,
        mode: FopenFlags,
        inode: Arc<OpenInode>,
        kernel: Arc<MountKernel>,
    ) -> Self {
        let writable = flags & OFlags::ACCMODE != OFlags::RDONLY;
        Self { file, writable, flags, mode, inode, kernel, rollback: Mutex::new(Rollback::new(attr.size)) }
    }

    pub(crate) fn is_unnamed(&self) -> bool {
        self.flags.contains(OFlags::TMPFILE)
    }

    pub(crate) async fn show_size_at_open(&self, size: Option<u64>) {
        if self.flags.contains(OFlags::TRUNC) {
            self.inode.note_size(0);
        }
        self.show_growth(size.unwrap_or(0)).await;
    }

    /// Has the kernel know the file's size, whether that has grown or shrunk.
    pub(crate) async fn show_size(&self) {
        match self.file.size().await {
            Ok(size) if size < self.inode.kernel_size() => self.kernel.refetch_size(self.file.fid()).await,
            Ok(size) => self.show_growth(size).await,
            // The program hears of it when it uses the data.
            Err(_) => {}
        }
    }

    pub(crate) async fn show_growth(&self, size: u64) {
        if size > self.inode.kernel_size() {
            Box::pin(self.file.refresh_kernel(size)).await;
        }
    }

    pub(crate) async fn set_attr(&self, namespace: &Namespace, set: SetAttr, caller: Caller) -> Result<Attr> {
        // A write also fails inside the kernel, unseen here, if its caller is killed while it waits to be queued.
        let undoes =
            |size| self.rollback.lock().undoes(size).or_else(|| caller.is_killed().then(Own::default));
        if let Some(size) = set.size
            && let Some(own) = undoes(size)
            && own.would_cut_more(size, self.file.metadata().await?.size)
        {
            return Err(Error::Io("refusing to undo a failed write by cutting off other data".into()));
        }
        let resizes = set.size.is_some();
        let attr = namespace.set_attr(self.file.fid(), set, Some(&self.file)).await?;
        if resizes {
            *self.rollback.lock() = Rollback::new(attr.size);
        }
        Ok(attr)
    }

    pub(crate) async fn write(self: &Arc<Self>, write: Write, data: &[u8]) -> Result<()> {
        if write.mapped {
            return Box::pin(self.file.write_pages(data, write.offset)).await;
        }
        let asked = write.offset..write.offset.saturating_add(data.len() as u64);
        let mut report =
            Report { file: self, asked: asked.clone(), in_place: !write.append, succeeded: false };
        if let Some(piece) = &write.piece {
            piece.wait_for_turn().await?;
        }
        self.file.drop_privileges(|| write.writer.unless_privileged()).await?;
        if write.cached && data.len() >= page_size() {
            Box::pin(self.file.note_paged()).await?;
        }
        if write.append {
            let appends = &self.inode.appends;
            let offset = Box::pin(appends.append(&self.file, data, &write, &self.kernel)).await?;
            report.in_place = offset == write.offset;
            self.inode.note_end(asked.end);
            if !report.in_place {
                let correction = Box::pin(self.clone().correct_size(offset + data.len() as u64, asked.end));
                // The kernel keeps a page that it has copied to locked until the answer.
                if write.cached { drop(tokio::spawn(correction)) } else { correction.await }
            }
        } else {
            self.file.write_at(data, write.offset).await?;
            self.inode.note_end(asked.end);
            if write.cached {
                self.file.note_cached(data, write.offset);
            }
        }
        write.piece.into_iter().for_each(Piece::landed);
        // After a write that may use its page cache, the kernel asks for a sync by itself. It may hold a page locked until then.
        if write.durable && self.mode.contains(FopenFlags::FOPEN_DIRECT_IO) {
            Box::pin(self.file.sync()).await?;
        } else if write.durable {
            self.file.write_back().await?;
        }
        report.succeeded = true;
        Ok(())
    }

    /// After an append that has ended at `end`, and not where the kernel `believes`.
    async fn correct_size(self: Arc<Self>, end: u64, believes: u64) {
        // The kernel has dropped the wrong pages too.
        self.file.refresh_kernel(end).await;
        if end < believes && !self.inode.refetching.swap(true, Ordering::Relaxed) {
            let kernel = self.kernel.clone();
            let inode = self.inode.clone();
            let fid = self.file.fid();
            tokio::spawn(async move {
                // The end of this write would raise the size again.
                if kernel.lock_inode(fid).await.is_ok() {
                    kernel.refetch_size(fid).await;
                }
                inode.refetching.store(false, Ordering::Relaxed);
            });
        }
    }

    /// The kernel has checked that the range ends within the largest file.
    pub(crate) async fn allocate(
        &self,
        offset: u64,
        len: u64,
        mode: FallocateFlags,
        writer: Writer,
    ) -> Result<()> {
        let end = offset.saturating_add(len);
        self.file.allocate(offset..end, mode, || writer.unless_privileged()).await?;
        if !mode.contains(FallocateFlags::KEEP_SIZE) {
            self.inode.note_end(end);
        }
        Ok(())
    }

    /// Left to itself the kernel would copy from its page cache, which may be behind another client's writes.
    pub(crate) async fn copy(
        &self,
        source: &Self,
        from: u64,
        to: u64,
        len: u64,
        writer: Writer,
    ) -> Result<u32> {
        let bytes = from..from.saturating_add(len.min(MAX_COPY));
        let copied = self.file.copy_from(&source.file, bytes, to, || writer.unless_privileged()).await?;
        if copied > 0 {
            self.inode.note_end(to.saturating_add(copied));
        }
        Ok(u32::try_from(copied).expect("at most MAX_COPY"))
    }
}
