//! The pages that a mount's kernel holds of a file, for `mmap`, and telling other kernels of changes.
//!
//! An unlock, a sync or a close publishes, and taking a lock refreshes. Dropping pages waits for the kernel's reads and
//! writes of them, so it is never done under the gate or `handles`.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::join_all;
use sheen_lnet::Lane;
use sheen_proto::mds::{Audience, Lease};
use sheen_proto::oss::Mask;
use sheen_proto::{Error, Result, mds};
use tokio::time::sleep;

use super::state::State;
use super::write::Manner;
use super::{OpenFile, token};
use crate::session::{Registry, Session};

/// How long the write-back of a page that has been dropped may take to reach the mount.
const WRITE_BACK_LAG: Duration = Duration::from_secs(1);

/// Counts a call that is having the pages dropped.
struct Dropping<'a>(&'a OpenFile);

impl Drop for Dropping<'_> {
    fn drop(&mut self) {
        self.0.state.lock().pages.end_dropping();
    }
}

impl Registry<OpenFile> {
    /// Publishes what this client has changed or stored in any file that others have open. A lock may guard any of them.
    pub(super) async fn publish_shared_files(&self) {
        let publish = async |file: &Arc<OpenFile>| {
            file.flush_mapping().await;
            file.publish().await;
            let state = &mut *file.state.lock();
            if !state.is_mapped() && state.changes.unlist() {
                self.shared_files.lock().remove(&file.fid);
            }
        };
        join_all(self.shared_files().iter().map(publish).collect::<Vec<_>>()).await;
    }

    fn shared_files(&self) -> Vec<Arc<OpenFile>> {
        self.shared_files.lock().values().filter_map(std::sync::Weak::upgrade).collect()
    }
}

impl Session<OpenFile> {
    /// The kernel does not say which pages it has evicted, so it is told to drop them all.
    fn limit_twins(&self) {
        let base = &self.base;
        let budget = base.kernel.get().map_or(usize::MAX, |kernel| kernel.twin_budget());
        if base.twin_bytes.load(Ordering::Relaxed) > budget && !base.shedding.swap(true, Ordering::Relaxed) {
            let base = base.clone();
            let registry = self.registry.clone();
            self.base.env.spawn(async move {
                let mut dropped = Vec::new();
                for file in registry.shared_files() {
                    let began = file.state.lock().pages.twins().map(|twins| twins.now());
                    if let Some(began) = began {
                        file.drop_pages().await;
                        dropped.push((file, began));
                    }
                }
                sleep(WRITE_BACK_LAG).await;
                for (file, began) in dropped {
                    drop(file.paging_out.write().await);
                    if let Some(twins) = file.state.lock().pages.twins() {
                        twins.drop_until(began);
                    }
                }
                base.shedding.store(false, Ordering::Relaxed);
            });
        }
    }
}

impl OpenFile {
    /// Reads whole pages for the kernel's cache.
    pub(super) async fn read_pages(
        self: &Arc<Self>,
        offset: u64,
        len: usize,
        read: impl Future<Output = Result<Vec<Bytes>>>,
    ) -> Result<Vec<Bytes>> {
        self.note_paged().await?;
        // If another client comes after this, it has the kernel drop these pages.
        if !self.state.lock().lease.is_shared_writer() {
            if let Some(twins) = self.state.lock().pages.twins() {
                twins.forget(offset, len);
            }
            return read.await;
        }
        if offset < token::MAX_SIZE {
            let held = self.state.lock().token.is_held();
            if held || self.current_size().await? <= token::MAX_SIZE {
                self.hold_page_token().await?;
            }
        }
        let _paging_in = self.paging_in.read().await;
        let parts = read.await?;
        let mut data = parts.concat();
        data.resize(len, 0);
        self.note_cached(offset, &data);
        Ok(parts)
    }

    /// Notes that the kernel's pages now hold `data`.
    pub(super) fn note_cached(self: &Arc<Self>, offset: u64, data: &[u8]) {
        let base = &self.session.base;
        let mut state = self.state.lock();
        if state.needs_twins() {
            self.list_as_shared(&mut state);
            state.pages.give_twins(offset, data, &base.twin_bytes);
            drop(state);
            self.session.limit_twins();
        }
    }

    pub(super) async fn note_paged(self: &Arc<Self>) -> Result<()> {
        while !self.state.lock().pages.are_kept() {
            let file = self.clone();
            self.session
                .to_the_end(async move {
                    file.adopt().await;
                    Ok(())
                })
                .await?;
            let request = |_| mds::Page { session: self.session.id, fid: self.fid, token: false };
            let serial = self.ask_mds(Lane::Normal, request).await?;
            self.take_up(serial, |state| state.pages.note_kept());
        }
        Ok(())
    }

    /// Writes what has been stored to these pages. They never extend the file: another client may have cut it.
    pub(super) async fn write_pages(self: &Arc<Self>, data: &[u8], offset: u64) -> Result<()> {
        let paging_out = self.paging_out.read().await;
        let writing = self.begin_write().await?;
        let gate = self.gate.read().await;
        let (generation, size) = self.bound_for_pages(offset.saturating_add(data.len() as u64)).await?;
        let data = &data[..data.len().min(size.saturating_sub(offset).try_into().unwrap_or(usize::MAX))];
        let (old, outdated) = {
            let pages = &mut self.state.lock().pages;
            (pages.twins().and_then(|twins| twins.exchange(offset, data)), pages.are_outdated())
        };
        if old.as_deref() == Some(data) || data.is_empty() {
            return Ok(());
        }
        if outdated {
            tracing::warn!("file {} now gives errors: it had other writers, and unwritten stores", self.fid);
            self.lose();
            return Err(Error::Evicted);
        }
        if old.is_none() && self.lease() == Lease::Exclusive {
            self.write_gated(data, offset, Manner::Lone).await?;
        } else {
            let in_inode = |all: &mut [u8]| {
                let place = &mut all[usize::try_from(offset).expect("within the inode")..][..data.len()];
                match &old {
                    Some(old) => Mask::of_changes(old, data).apply(data, place),
                    None => place.copy_from_slice(data),
                }
            };
            if !self.change_small(offset + data.len() as u64, in_inode).await? {
                self.patch(data, old.as_deref(), offset, generation).await;
            }
        }
        drop((gate, writing, paging_out));
        // A mapping may outlive its descriptor, and then no close is left to wait. But a kernel that drops pages
        // writes them one at a time.
        if !self.state.lock().pages.are_being_dropped() {
            self.write_back().await;
        }
        Ok(())
    }

    /// A generation, and the file's size in it or a lower one that reaches `end`. The caller holds the gate.
    async fn bound_for_pages(self: &Arc<Self>, end: u64) -> Result<(u32, u64)> {
        let in_objects = self.layout.get().is_some();
        let (generation, known) = {
            let state = self.state.lock();
            let generation = state.capability.generation();
            (generation, state.pages.bound(generation, end))
        };
        if in_objects
            && let Some(size) = known
            && !self.lease().caches()
        {
            return Ok((generation, size));
        }
        let size = self.size().await?;
        if in_objects {
            self.state.lock().pages.learn_bound(generation, size);
        }
        Ok((generation, size))
    }

    /// Has the kernel write back and drop its pages, and waits until that is durable.
    pub(super) async fn drop_pages(self: &Arc<Self>) {
        let base = &self.session.base;
        let Some(kernel) = base.kernel.get().cloned() else { return };
        self.state.lock().pages.begin_dropping();
        let dropping = Dropping(self);
        let fid = self.fid;
        base.env.blocking(move || kernel.drop_pages(fid)).await;
        // Before Linux 6.16, that does not wait for a write-back that had already begun.
        drop(self.paging_out.write().await);
        drop(dropping);
        self.write_back().await;
    }

    /// Writes back what programs may have stored to their mappings.
    pub(super) async fn flush_mapping(self: &Arc<Self>) {
        if self.state.lock().is_mapped() {
            Box::pin(self.drop_pages()).await;
        }
    }

    /// Has the kernel see what other clients have written, in a file of at least `size` bytes.
    pub(super) async fn refresh_kernel(self: &Arc<Self>, size: u64) {
        // First, since its last page has zeros past the old end. One that it is yet to be given will be new.
        self.drop_pages().await;
        if let Some(kernel) = self.session.base.kernel.get().cloned().filter(|_| size > 0) {
            let fid = self.fid;
            self.session.base.env.blocking(move || kernel.raise_size(fid, size)).await;
        }
    }

    /// Another client has truncated the file.
    pub(super) async fn cut_kernel(&self, size: u64) {
        if let Some(kernel) = self.session.base.kernel.get().cloned() {
            let fid = self.fid;
            self.session.base.env.blocking(move || kernel.lower_size(fid, size)).await;
        }
    }

    /// After a lock has been taken, has the kernel's pages show all that has been stored anywhere.
    pub(super) async fn refresh_mapping(self: &Arc<Self>) {
        if self.state.lock().pages.are_kept() && !self.lease().caches() {
            self.announce(Audience::PagingWriters).await;
            self.drop_pages().await;
        }
    }

    /// Counts a change, which the next sync, close or unlock has other kernels see.
    pub(super) fn note_unpublished(self: &Arc<Self>, state: &mut State) {
        state.changes.note_unpublished();
        if !state.lease.is_alone() {
            self.list_as_shared(state);
        }
    }

    pub(crate) fn note_truncate(self: &Arc<Self>) {
        self.note_unpublished(&mut self.state.lock());
    }

    fn list_as_shared(self: &Arc<Self>, state: &mut State) {
        if state.changes.list() {
            self.session.registry.shared_files.lock().insert(self.fid, Arc::downgrade(self));
        }
    }

    /// Writes back, and then has every other client's kernel see that.
    pub(super) async fn publish(self: &Arc<Self>) {
        let changes = self.state.lock().changes.count();
        self.write_back().await;
        let due = {
            let state = self.state.lock();
            !state.changes.has_published(changes) && !state.lease.is_alone()
        };
        if due {
            self.announce(Audience::All).await;
        }
        self.state.lock().changes.note_published(changes);
    }

    /// It fails only if the file has been lost, which any write that was lost with it reports.
    pub(super) async fn announce(&self, audience: Audience) {
        let request = |_| mds::Publish { session: self.session.id, fid: self.fid, audience };
        let _ = Box::pin(self.ask_mds(Lane::Normal, request)).await;
    }
}
