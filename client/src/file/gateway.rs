//! A gateway's calls on an open file.

use std::ops::Range;

use bytes::Bytes;
use easy_ext::ext;
use rustix::fs::FallocateFlags;
use rustix::param::page_size;
use sheen_proto::inode::Credentials;
use sheen_proto::lock::LockOwner;
use sheen_proto::{Error, Result};

use super::handle::{File, READ_STEP};
use super::write::Manner;

const COPY_STEP: usize = 1 << 20;

/// What a gateway asks of a [`File`].
///
/// Any of its users may change the data through any handle, so it names the `writer`. That is asked only if the file has
/// setuid or setgid, and gives `None` for a user who may keep it.
#[ext(FileExt)]
#[allow(async_fn_in_trait, reason = "it is implemented for one type")]
pub impl File {
    /// Fails once the client has been evicted, or has lost the file in a suspension.
    fn check_session(&self) -> Result<()> {
        self.shared.check_not_lost()
    }

    /// Takes from the file what a change of its data takes. Call it before a write.
    async fn drop_privileges(&self, writer: impl FnOnce() -> Option<Credentials>) -> Result<()> {
        self.drop_privileges_of(writer).await
    }

    /// As [`File::read_parts`], with no read-ahead.
    async fn read_no_further(&self, len: usize, offset: u64) -> Result<Vec<Bytes>> {
        self.shared.read(offset, len.min(READ_STEP), None).await
    }

    /// The size, if a lease vouches for it.
    fn known_size(&self) -> Option<u64> {
        self.shared.lease().caches().then(|| self.shared.state.lock().size.get())?
    }

    /// Writes all of `data` durably. Its outcome does not depend on what other tasks are told through this handle.
    async fn write_durably(&self, data: &[u8], offset: u64) -> Result<()> {
        self.is_writable().then_some(()).ok_or(Error::BadHandle)?;
        let failures = self.shared.state.lock().failures.count();
        let small = self.layout().is_none();
        self.shared.write(data, offset, Manner::Through).await?;
        if small {
            self.shared.write_back().await;
        }
        self.shared.failure_since(failures).map_or(Ok(()), |(_, error)| Err(error))
    }

    /// As [`File::sync`], but it leaves other clients' mappings alone, and so never waits for their kernels.
    async fn write_back(&self) -> Result<()> {
        self.shared.write_back().await;
        self.report_failure()
    }

    /// What each `close(2)` does, also one that is not the last: it syncs, and drops the record locks of `process`.
    /// A lost write is reported again by the next call, since this one may be a child process's, and ignored.
    async fn close_descriptor(&self, process: u64) -> Result<()> {
        let flushed = if self.is_writable() { Box::pin(self.flush_for_close()).await } else { Ok(()) };
        flushed.and(self.unlock(LockOwner::Record(process)).await)
    }

    /// Does on the caller's task what dropping it would do in the background. It must be run to its end.
    async fn release_now(mut self) {
        self.release().await;
    }

    /// As `fallocate(2)`, which can punch a hole, zero a range and keep the size. It reserves no space.
    async fn allocate(
        &self,
        bytes: Range<u64>,
        mode: FallocateFlags,
        writer: impl FnOnce() -> Option<Credentials>,
    ) -> Result<()> {
        let clears = FallocateFlags::PUNCH_HOLE | FallocateFlags::ZERO_RANGE;
        if !(clears | FallocateFlags::KEEP_SIZE).contains(mode) {
            return Err(Error::Unsupported);
        }
        if !mode.contains(FallocateFlags::PUNCH_HOLE) {
            self.check_room(bytes.clone()).await?;
        }
        self.drop_privileges_of(writer).await?;
        if mode.intersects(clears) {
            self.punch_hole(bytes.clone()).await?;
            note_zeroed_edges(self, bytes.clone());
        }
        if mode.contains(FallocateFlags::KEEP_SIZE) { Ok(()) } else { self.grow(bytes.end).await }
    }

    /// As `copy_file_range(2)`: copies `bytes` of `source` to the offset `to`, and returns how many it had.
    /// An error may be that of an earlier write, which is reported only once, so it never gives way to a short count.
    async fn copy_from(
        &self,
        source: &File,
        bytes: Range<u64>,
        to: u64,
        writer: impl FnOnce() -> Option<Credentials>,
    ) -> Result<u64> {
        self.drop_privileges_of(writer).await?;
        let mut copied = 0;
        while let left @ 1.. = bytes.end.saturating_sub(bytes.start + copied)
            && let step = usize::try_from(left).map_or(COPY_STEP, |left| left.min(COPY_STEP))
            && let parts = source.read_parts(step, bytes.start + copied).await?
            && !parts.is_empty()
        {
            for part in parts {
                self.write_at(&part, to.saturating_add(copied)).await?;
                copied += part.len() as u64;
            }
        }
        Ok(copied)
    }
}

/// What a mount does for its [kernel's](crate::gateway::Kernel) page cache.
#[ext(PagesExt)]
#[allow(async_fn_in_trait, reason = "it is implemented for one type")]
pub impl File {
    /// As [`File::read_parts`], for a kernel's page cache.
    async fn read_pages(&self, len: usize, offset: u64) -> Result<Vec<Bytes>> {
        self.shared.read_pages(offset, len, self.read_parts(len, offset)).await
    }

    /// Writes back pages of a kernel's cache: only the bytes that have been stored to, and none past the end.
    async fn write_pages(&self, data: &[u8], offset: u64) -> Result<()> {
        self.check_writable()?;
        self.shared.write_pages(data, offset).await.and(self.report_failure())
    }

    /// Has the MDS know that the kernel keeps pages, for those that it fills without a read.
    async fn note_paged(&self) -> Result<()> {
        self.shared.note_paged().await
    }

    /// Notes a change that a kernel has also made to its pages.
    fn note_cached(&self, data: &[u8], offset: u64) {
        self.shared.note_cached(offset, data);
    }

    /// Has the kernel drop its pages, and take the file to be at least `size` long.
    async fn refresh_kernel(&self, size: u64) {
        self.shared.refresh_kernel(size).await;
    }
}

/// A kernel drops the pages within `hole`, and zeroes its part of those at its ends.
fn note_zeroed_edges(file: &File, hole: Range<u64>) {
    let page = page_size() as u64;
    let head = hole.start..hole.end.min(hole.start.next_multiple_of(page));
    let tail = head.end.max(hole.end - hole.end % page)..hole.end;
    for edge in [head, tail] {
        let len = usize::try_from(edge.end - edge.start).expect("within a page");
        file.note_cached(&vec![0; len], edge.start);
    }
}
