//! The public handle to an open file.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use bytes::Bytes;
use rustix_futex_sync::Mutex;
use sheen_cluster::job;
use sheen_proto::activity::Label;
use sheen_proto::capability::Access;
use sheen_proto::lock::{Lock, LockMode, LockOwner};
use sheen_proto::oss::Seek;
use sheen_proto::{Error, Fid, Result};

use super::state::handles::{HandleId, Handles};
use super::state::pattern::Pattern;
use super::state::write_behind::follows;
use super::write::Manner;
use super::{AppendTurn, OpenFile};
use crate::{Attr, Buffer, Layout, Namespace, Progress, SetAttr};

/// A long read is done in steps of this many bytes, which bounds the memory that it needs.
pub(super) const READ_STEP: usize = 16 << 20;

/// An open regular file. Many tasks may use it at once.
///
/// Dropping it closes it in the background, and then nobody hears of a write that fails. Call
/// [`File::close`] or [`File::sync`] first.
pub struct File {
    pub(crate) shared: Arc<OpenFile>,
    pub(super) namespace: Namespace,
    id: HandleId,
    access: Access,
    released: bool,
    /// The job that opened it, which is charged for a close in the background.
    job: Label,
    /// How many of the file's lost writes this handle has reported, or is too young to.
    failures_seen: AtomicU64,
    pattern: Mutex<Pattern>,
    /// Where its last write ended.
    write_end: AtomicU64,
}

impl File {
    pub(super) fn new(
        shared: Arc<OpenFile>,
        handles: &mut Handles,
        namespace: Namespace,
        access: Access,
    ) -> Self {
        let failures_seen = AtomicU64::new(shared.state.lock().failures.count());
        Self {
            shared,
            namespace,
            id: handles.add(access),
            access,
            released: false,
            job: job::current(),
            write_end: AtomicU64::new(0),
            failures_seen,
            pattern: Mutex::default(),
        }
    }

    /// The file's identity.
    pub fn fid(&self) -> Fid {
        self.shared.fid
    }

    /// How the file is striped, unless it lived in its inode when this client last used it.
    pub fn layout(&self) -> Option<&Layout> {
        self.shared.layout.get()
    }

    /// Whether it is open for writing.
    pub fn is_writable(&self) -> bool {
        self.access == Access::Write
    }

    /// The file's attributes.
    pub async fn metadata(&self) -> Result<Attr> {
        self.namespace.attr(self.fid()).await
    }

    /// Fills `buffer` from `offset`, and returns how many bytes that was: fewer only at the end of the file.
    pub async fn read_at(&self, buffer: &mut [u8], offset: u64) -> Result<usize> {
        let mut filled = 0;
        while filled < buffer.len() {
            let step_end = buffer.len().min(filled + READ_STEP);
            for part in self.read_parts(step_end - filled, offset.saturating_add(filled as u64)).await? {
                buffer[filled..][..part.len()].copy_from_slice(&part);
                filled += part.len();
            }
            if filled < step_end {
                break;
            }
        }
        Ok(filled)
    }

    /// As [`File::read_at`] for up to 16 MiB, without the copy: the parts are the buffers that the
    /// network filled. Read-ahead has less memory for as long as they are held.
    pub async fn read_parts(&self, len: usize, offset: u64) -> Result<Vec<Bytes>> {
        self.shared.read(offset, len.min(READ_STEP), Some(&self.pattern)).await
    }

    /// As [`File::read_at`] into `range` of `buffer`, where the network puts the data with no copy.
    /// It bypasses the cache and reads nothing ahead, so ask for much at once. The part of the range
    /// that it does not fill, which after an error is all of it, holds anything.
    ///
    /// If the future is dropped, servers may still be writing. `buffer` is then left with a length
    /// of 0, and its memory is freed once it has been dropped and they are done.
    pub async fn read_into(&self, buffer: &mut Buffer, range: Range<usize>, offset: u64) -> Result<usize> {
        self.read_into_with(buffer, range, offset, &|| ()).await
    }

    /// As [`File::read_into`], for a caller that gives up when nothing happens.
    pub async fn read_into_with(
        &self,
        buffer: &mut Buffer,
        range: Range<usize>,
        offset: u64,
        progress: Progress<'_>,
    ) -> Result<usize> {
        if buffer.get(range.clone()).is_none() {
            return Err(Error::invalid(format!(
                "{range:?} lies outside the buffer of {} bytes",
                buffer.len()
            )));
        }
        self.shared.read_into(&mut buffer.0, range, offset, progress).await
    }

    /// Writes all of `data` at `offset`. Once it returns, every client reads it, unless the file is
    /// [relaxed](Attr::relaxed). It is durable after [`File::sync`]. It also reports an earlier write that has failed since.
    ///
    /// As every change of the data, it removes the file's capabilities and, unless the user is root, setuid and setgid.
    pub async fn write_at(&self, data: &[u8], offset: u64) -> Result<()> {
        self.check_writable()?;
        if !data.is_empty() {
            self.drop_own_privileges().await?;
        }
        let last_end = self.write_end.swap(offset.saturating_add(data.len() as u64), Ordering::Relaxed);
        self.shared
            .write(data, offset, if follows(last_end, offset) { Manner::Serial } else { Manner::Lone })
            .await
            .inspect_err(|_| drop(self.report_failure()))
    }

    /// Moves a file that lives in its inode to objects, so that it has a [`File::layout`].
    pub async fn move_to_objects(&self) -> Result<()> {
        self.is_writable().then_some(()).ok_or(Error::BadHandle)?;
        self.shared.until_ready().await?;
        let _gate = self.shared.gate.read().await;
        self.shared.change_small(u64::MAX, |_| ()).await.map(drop)
    }

    /// Writes all of `data` at the end, atomically among all who append, and returns its offset.
    pub async fn append(&self, data: &[u8]) -> Result<u64> {
        self.append_part(&mut AppendTurn::default(), data).await
    }

    /// As [`File::append`]. The parts that are appended in one `turn` lie end to end.
    pub async fn append_part(&self, turn: &mut AppendTurn, data: &[u8]) -> Result<u64> {
        self.check_writable()?;
        if !data.is_empty() && !turn.is_held() {
            self.drop_own_privileges().await?;
        }
        self.shared.append(turn, data).await.inspect_err(|_| drop(self.report_failure()))
    }

    pub(super) fn check_writable(&self) -> Result<()> {
        if self.is_writable() { self.report_failure() } else { Err(Error::BadHandle) }
    }

    pub(super) fn report_failure(&self) -> Result<()> {
        let Some((count, error)) = self.shared.failure_since(self.failures_seen.load(Ordering::Relaxed))
        else {
            return Ok(());
        };
        self.failures_seen.fetch_max(count, Ordering::Relaxed);
        Err(error)
    }

    /// Cuts or extends the file to `size` bytes, durably.
    pub async fn set_len(&self, size: u64) -> Result<()> {
        self.check_writable()?;
        let set = SetAttr { size: Some(size), ..SetAttr::default() };
        self.namespace.set_attr(self.fid(), set, Some(self)).await.map(drop)
    }

    /// Makes the file at least `size` bytes long, durably. It reserves no space.
    pub async fn grow(&self, size: u64) -> Result<()> {
        self.punch(0..0, size).await
    }

    /// Fails with [`Error::NoSpace`] unless the file's OSTs have room now for what `bytes` lacks. It reserves none.
    pub async fn check_room(&self, bytes: Range<u64>) -> Result<()> {
        self.check_writable()?;
        let attr = self.metadata().await?;
        let present = bytes.end.min(attr.size).saturating_sub(bytes.start).min(attr.allocated);
        let needed = bytes.end.saturating_sub(bytes.start).saturating_sub(present);
        let client = &self.namespace.client;
        if needed == 0 || (self.layout().is_none() && bytes.end <= self.shared.small_limit()) {
            return Ok(());
        }
        if self.layout().is_none() {
            if needed > client.space().await.free_bytes {
                return Err(Error::NoSpace);
            }
            self.move_to_objects().await?;
        }
        client.check_room(self.shared.layout(), bytes, present).await
    }

    /// Makes `bytes` read as zeros and frees their space, durably. The size stays.
    pub async fn punch_hole(&self, bytes: Range<u64>) -> Result<()> {
        self.punch(bytes.start.min(bytes.end)..bytes.end, 0).await
    }

    async fn punch(&self, bytes: Range<u64>, size: u64) -> Result<()> {
        self.check_writable()?;
        self.drop_own_privileges().await?;
        let shared = self.shared.clone();
        self.shared.session.to_the_end(async move { shared.punch(bytes, size).await }).await
    }

    /// Where the next data or hole begins, from `offset` on, as `lseek(2)` finds it. Holes are whole
    /// blocks of 4 KiB. At or past the end there is neither.
    pub async fn seek(&self, offset: u64, what: Seek) -> Result<Option<u64>> {
        self.shared.seek(offset, what).await
    }

    /// Takes, changes or drops an advisory lock that holds across the cluster, until the handle that
    /// its owner last locked through is closed. If another owner's is in the way, it waits for that to
    /// go, or until `give_up` completes, and then fails with [`Error::WouldBlock`]. Pass `async {}` not
    /// to wait at all. A wait for a record lock that could never end fails with [`Error::Deadlock`].
    pub async fn lock(&self, lock: Lock, give_up: impl Future<Output = ()>) -> Result<()> {
        self.shared.lock(self.id, lock, give_up).await
    }

    /// Drops every lock that `owner` holds on the file.
    pub async fn unlock(&self, owner: LockOwner) -> Result<()> {
        self.lock(Lock::new(owner, LockMode::Unlocked), async {}).await
    }

    /// A lock that stands in the way of `lock`, if there is one.
    pub async fn conflicting_lock(&self, lock: Lock) -> Result<Option<Lock>> {
        self.shared.test_lock(lock).await
    }

    /// Makes all of this client's writes to the file durable and visible, or reports one that was lost.
    pub async fn sync(&self) -> Result<()> {
        self.publish().await.and(self.report_failure())
    }

    /// The names that the client has made and removed so far become durable too.
    async fn publish(&self) -> Result<()> {
        let session = &self.shared.session;
        if self.is_writable() {
            self.shared.until_ready().await?;
        }
        let backlog = session.registry.backlog();
        session.cache.lock().delegation.note_sync(self.fid());
        // A small file's data is yet to join the log. Any other's goes to the OSTs meanwhile.
        if self.layout().is_some() {
            backlog.hurry();
        }
        // A failure is left for the handle to report.
        let _ = self.shared.finish_lazy_close().await;
        self.shared.publish().await;
        backlog.drain().await;
        if self.is_writable() { self.shared.check_not_lost() } else { Ok(()) }
    }

    /// As [`File::flush`], for `close(2)`. It is left undone if closes are lazy.
    pub(crate) async fn flush_for_close(&self) -> Result<()> {
        let is_alone = || self.shared.is_ready() && self.shared.state.lock().lease.is_alone();
        if !self.shared.session.base.lazy_close || !is_alone() {
            return self.flush().await;
        }
        self.shared.close_lazily();
        self.peek_failure()
    }

    /// As [`File::sync`], but a lost write is reported again by the next call.
    pub(crate) async fn flush(&self) -> Result<()> {
        self.publish().await?;
        self.peek_failure()
    }

    fn peek_failure(&self) -> Result<()> {
        self.shared
            .failure_since(self.failures_seen.load(Ordering::Relaxed))
            .map_or(Ok(()), |(_, error)| Err(error))
    }

    /// The size, with every write that has returned. It asks the MDS only about a file that lives in its inode.
    pub async fn size(&self) -> Result<u64> {
        self.shared.current_size().await
    }

    /// Syncs the file if it is open for writing, and closes it.
    pub async fn close(mut self) -> Result<()> {
        let synced = if self.is_writable() { self.sync().await } else { Ok(()) };
        let release = self.release();
        let release = async move {
            release.await;
            Ok(())
        };
        self.shared.session.to_the_end(release).await.and(synced)
    }

    pub(super) fn release(&mut self) -> impl Future<Output = ()> + use<> {
        self.released = true;
        let shared = self.shared.clone();
        let id = self.id;
        let access = self.access;
        job::scope(self.job, async move { shared.release(id, access).await })
    }
}

impl Drop for File {
    fn drop(&mut self) {
        if !self.released {
            let release = self.release();
            self.shared.session.base.env.spawn(release);
        }
    }
}
