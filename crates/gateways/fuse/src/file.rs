//! An open file: what the kernel's requests mean beyond one call of the client.

use std::ops::Range;
use std::sync::Arc;

use rustix::fs::{FallocateFlags, OFlags};
use rustix_futex_sync::Mutex;
use sheen_client::{Attr, Error, File, Namespace, Result, SetAttr};

use crate::appends::{Appends, Piece};
use crate::interrupts::Caller;
use crate::rollback::{Own, Rollback};

/// One request copies at most this much, in steps of the second size.
const MAX_COPY: u64 = 256 << 20;
const COPY_STEP: usize = 1 << 20;

pub(crate) struct OpenFile {
    pub(crate) file: File,
    pub(crate) writable: bool,
    pub(crate) appends: Arc<Appends>,
    rollback: Mutex<Rollback>,
}

/// A write, apart from its data.
pub(crate) struct Write {
    pub(crate) offset: u64,
    /// Ignore the offset: the kernel's idea of the end may be out of date.
    pub(crate) append: Option<Piece>,
    /// It comes from the page cache.
    pub(crate) mapped: bool,
    pub(crate) durable: bool,
    pub(crate) unprivileged: bool,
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

impl OpenFile {
    pub(crate) fn new(attr: &Attr, file: File, flags: OFlags) -> Self {
        let writable = flags & OFlags::ACCMODE != OFlags::RDONLY;
        Self { file, writable, appends: Arc::default(), rollback: Mutex::new(Rollback::new(attr.size)) }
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

    pub(crate) async fn write(&self, write: Write, data: &[u8]) -> Result<()> {
        if write.mapped {
            Box::pin(self.file.write_pages(data, write.offset)).await?;
            // A mapping may outlive its descriptor, and then no close is left to report an error.
            return self.file.write_back().await;
        }
        let asked = write.offset..write.offset.saturating_add(data.len() as u64);
        let mut report = Report { file: self, asked, in_place: write.append.is_none(), succeeded: false };
        if let Some(piece) = write.append {
            Box::pin(piece.wait_for_turn()).await?;
            self.file.drop_privileges(write.unprivileged).await?;
            report.in_place = Box::pin(self.file.append(data)).await? == write.offset;
            piece.landed();
        } else {
            self.file.drop_privileges(write.unprivileged).await?;
            self.file.write_at(data, write.offset).await?;
        }
        if write.durable {
            self.file.write_back().await?;
        }
        report.succeeded = true;
        Ok(())
    }

    /// The kernel has checked that the range ends within the largest file.
    pub(crate) async fn allocate(
        &self,
        offset: u64,
        len: u64,
        mode: FallocateFlags,
        unprivileged: bool,
    ) -> Result<()> {
        let (end, clears) =
            (offset.saturating_add(len), FallocateFlags::PUNCH_HOLE | FallocateFlags::ZERO_RANGE);
        if !(clears | FallocateFlags::KEEP_SIZE).contains(mode) {
            return Err(Error::Unsupported);
        }
        self.file.drop_privileges(unprivileged).await?;
        if mode.intersects(clears) {
            self.file.punch_hole(offset..end).await?;
        }
        if mode.contains(FallocateFlags::KEEP_SIZE) { Ok(()) } else { self.file.grow(end).await }
    }

    /// Left to itself the kernel would copy from its page cache, which may be behind another client's writes.
    pub(crate) async fn copy(
        &self,
        (source, from): (&Self, u64),
        to: u64,
        len: u64,
        unprivileged: bool,
    ) -> Result<u32> {
        self.file.drop_privileges(unprivileged).await?;
        let (mut copied, len) = (0, len.min(MAX_COPY));
        let copy = async {
            while let left @ 1.. = len - copied
                && let step = usize::try_from(left).map_or(COPY_STEP, |left| left.min(COPY_STEP))
                && let parts = source.file.read_parts(step, from.saturating_add(copied)).await?
                && !parts.is_empty()
            {
                for part in parts {
                    self.file.write_at(&part, to.saturating_add(copied)).await?;
                    copied += part.len() as u64;
                }
            }
            Result::<()>::Ok(())
        };
        // An error may be that of an earlier write, which is reported only once.
        copy.await?;
        Ok(u32::try_from(copied).expect("at most MAX_COPY"))
    }
}
