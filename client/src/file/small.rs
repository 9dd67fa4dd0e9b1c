//! Files that live in their inodes.
//!
//! Under a caching lease the client keeps all of the data, and under the exclusive one it changes that copy and stores
//! it whole. Without a lease each read asks the MDS. Any other write first has the file moved to objects, for good.
//!
//! A file can be opened for reading from the session's cache, unknown to the MDS. That holds for as long as the session
//! watches the inode, so before it stops, it has the MDS *adopt* the open.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use sheen_cluster::job;
use sheen_lnet::Lane;
use sheen_proto::mds::{Lease, Storage};
use sheen_proto::oss::WriteMode;
use sheen_proto::small::Contents;
use sheen_proto::{Result, mds};
use tokio::time::Instant;

use super::OpenFile;
use super::objects::ChunkWrite;
use super::state::State;
use super::state::write_behind::Done;

/// How long a write waits for the exclusive lease before it has the file moved.
const LEASE_PATIENCE: Duration = Duration::from_millis(100);

impl OpenFile {
    pub(super) fn small_limit(&self) -> u64 {
        self.state.lock().small.limit()
    }

    /// With many files open, a further one keeps no data that the MDS has. That bounds it to 64 MiB.
    pub(super) fn may_keep_small(&self) -> bool {
        self.session.base.has_few_open_files()
    }

    /// The others who had the file open may have left, and then a write need not move it.
    pub(super) async fn regain_small(self: &Arc<Self>) {
        if self.layout.get().is_none() && self.state.lock().lease.held() != Lease::Exclusive {
            let file = self.clone();
            let ask = self.session.to_the_end(async move {
                // Writes that are under way together share one answer.
                match file.regaining.try_lock() {
                    Ok(_one) => file.ask_again().await,
                    Err(_) => drop(file.regaining.lock().await),
                }
                Ok(())
            });
            let _ = tokio::time::timeout(LEASE_PATIENCE, ask).await;
        }
    }

    /// Takes in what the MDS has said of where the data is. With `current`, a small file's data is kept.
    pub(super) fn learn_storage(&self, state: &mut State, storage: Storage, current: bool) {
        match storage {
            Storage::Inode { contents, limit } => {
                state.small.set_limit(limit);
                if current && self.layout.get().is_none() && state.small.data().is_none() {
                    state.keep_small(contents.data().clone());
                }
            }
            Storage::Objects(layout, capability) => {
                self.layout.get_or_init(|| crate::Layout(layout));
                state.capability.set(capability, Instant::now());
                state.small.drop_clean_data();
            }
        }
    }

    fn is_in_objects(&self) -> bool {
        self.layout.get().is_some() && self.state.lock().small.data().is_none()
    }

    /// All of the data, unless the file is in objects. The caller holds the gate.
    pub(super) async fn small_data(&self) -> Result<Option<Bytes>> {
        self.fetch_small(self.may_keep_small()).await
    }

    async fn fetch_small(&self, keep: bool) -> Result<Option<Bytes>> {
        if self.is_in_objects() {
            return Ok(None);
        }
        self.session.until_valid().await?;
        self.check_not_lost()?;
        let stamp = {
            let state = self.state.lock();
            if let Some(data) = state.small.data() {
                return Ok(Some(data.clone()));
            }
            state.changes.stamp()
        };
        let request = |_| mds::Fetch { session: self.session.id, fid: self.fid, setbacks: 0 };
        let storage = Box::pin(self.ask_mds(Lane::Bulk, request)).await?;
        let mut state = self.state.lock();
        let fetched =
            if let Storage::Inode { contents, .. } = &storage { Some(contents.data().clone()) } else { None };
        let current = keep && state.lease.usable().caches() && state.changes.stamp() == stamp;
        self.learn_storage(&mut state, storage, current);
        // Another call may have changed the data meanwhile, or moved it.
        Ok(state.small.data().cloned().or(fetched.filter(|_| self.layout.get().is_none())))
    }

    /// Makes the file at least `size` long and changes its data, if it is in its inode and can stay there. Otherwise it
    /// sees to it that the file is in objects, and returns false. The caller holds the gate.
    pub(super) async fn change_small(
        self: &Arc<Self>,
        size: u64,
        change: impl FnOnce(&mut [u8]),
    ) -> Result<bool> {
        if self.is_in_objects() {
            return Ok(false);
        }
        let turn = self.small.clone().lock_owned().await;
        self.session.until_valid().await?;
        let exclusive = self.state.lock().lease.held() == Lease::Exclusive;
        if exclusive {
            self.fetch_small(true).await?;
        }
        {
            let mut state = self.state.lock();
            if exclusive && self.layout.get().is_none() && state.change_small(size, change) {
                self.note_change(&mut state);
                drop(state);
                self.send_later();
                return Ok(true);
            }
        }
        let file = self.clone();
        let spill = async move {
            let _turn = turn;
            file.spill().await
        };
        self.session.to_the_end(spill).await.map(|()| false)
    }

    /// The MDS copies what it has. What is buffered here follows, with the stamp that it was written under.
    async fn spill(&self) -> Result<()> {
        if self.layout.get().is_none() {
            let spill = |id| mds::Spill { attempt: self.session.attempt(id), fid: self.fid };
            let storage = match self.log_spill().await {
                Some(storage) => storage,
                None => self.ask_mds(Lane::Bulk, spill).await?,
            };
            self.learn_storage(&mut self.state.lock(), storage, false);
        }
        let (data, stamp) = {
            let state = self.state.lock();
            (state.small.data().cloned().filter(|data| !data.is_empty()), state.changes.stamp())
        };
        if let Some(data) = data.filter(|_| self.layout.get().is_some()) {
            let ranges = std::iter::once(0..data.len()).collect();
            let mode = WriteMode::Extending;
            self.store(ChunkWrite { chunk: (0, 0), ranges, data, mode, stamp, generation: None }).await?;
        }
        let mut state = self.state.lock();
        state.small.drop_data();
        state.small.note_settled();
        self.layout.get().map(drop).ok_or(sheen_proto::Error::Outgrown)
    }

    /// Starts storing the data, unless there is nothing to store and nothing to wait for.
    pub(super) fn send_small(self: &Arc<Self>, state: &State) -> Option<Done> {
        if !state.small.is_dirty() && self.small.try_lock().is_ok() {
            return None;
        }
        let file = self.clone();
        let done = Done::new();
        let ended = done.clone().drop_guard();
        self.session.base.env.spawn(job::scope(state.changes.job(), async move {
            let _ended = ended;
            let _turn = file.small.lock().await;
            let outcome = file.store_small().await;
            let mut state = file.state.lock();
            state.small.note_settled();
            if !file.may_keep_small() {
                state.small.drop_data();
            }
            if let Err(error) = outcome {
                state.small.drop_data();
                file.note_failure(&mut state, error);
            }
        }));
        Some(done)
    }

    async fn store_small(&self) -> Result<()> {
        let (data, stamp) = {
            let state = self.state.lock();
            (state.small.unstored().cloned(), state.changes.stamp())
        };
        let Some(data) = data else { return Ok(()) };
        let contents = Contents::new(data);
        if self.log_store(&contents, stamp).await {
            return Ok(());
        }
        let store = |id| mds::Store {
            attempt: self.session.attempt(id),
            fid: self.fid,
            contents: contents.clone(),
            stamp,
        };
        let stored = self.ask_mds(Lane::Bulk, store).await;
        // What the MDT has no room for, the OSTs may have.
        if stored.is_err() && self.check_not_lost().is_ok() { self.spill().await } else { stored }
    }

    /// Makes sure that the MDS knows the file to be open, if it is. It must be run to its end.
    pub(super) async fn adopt(&self) {
        let _turn = self.adopting.lock().await;
        if !self.state.lock().small.is_unadopted() {
            return;
        }
        let outcome = Box::pin(self.ask_mds(Lane::Urgent, |id| mds::Adopt { id, fid: self.fid })).await;
        let mut state = self.state.lock();
        state.small.end_unadopted();
        match outcome {
            Ok(serial) => state.lease.note_serial(serial),
            Err(_) => state.set_lease(Lease::None, Instant::now()),
        }
    }
}
