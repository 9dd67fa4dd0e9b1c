//! Files that live in their inodes.
//!
//! Under a caching lease the client keeps all of the data, and under the exclusive one it changes that copy and stores
//! it whole. Without a lease each read asks the MDS. Any other write first has the file moved to objects, for good.
//!
//! A file can be opened for reading from the session's cache, unknown to the MDS. That holds for as long as the session
//! watches the inode, so before it stops, it has the MDS *adopt* the open.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use sheen_cluster::job;
use sheen_lnet::Lane;
use sheen_proto::Result;
use sheen_proto::capability::Access;
use sheen_proto::mds::{Lease, Request, Storage};
use sheen_proto::oss::WriteMode;
use sheen_proto::small::Contents;

use super::objects::ChunkWrite;
use super::resume::Standing;
use super::write::Done;
use super::{OpenFile, State};

/// With more files open than this, a further one keeps no data that the MDS has. That bounds it to 64 MiB.
const MAX_KEEPING: usize = 1024;
/// How long a write waits for the exclusive lease before it has the file moved.
const LEASE_PATIENCE: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(super) struct Small {
    /// Only under a caching lease.
    pub(super) data: Option<Bytes>,
    limit: u32,
    /// Whether the data has changed since it was stored.
    dirty: bool,
    /// Whether the file is open without the MDS knowing.
    pub(super) unadopted: bool,
}

impl Small {
    pub(super) fn is_dirty(&self) -> bool {
        self.dirty
    }

    /// Drops what the session's watch and lease have vouched for.
    pub(super) fn forget(&mut self) {
        self.unadopted = false;
        self.data.take_if(|_| !self.dirty);
    }
}

impl State {
    fn keep_small(&mut self, data: Bytes) {
        self.base_size = Some(data.len() as u64);
        self.dense = true;
        self.small.data = Some(data);
    }

    /// Opens the file for reading with the data that the session's cache has, unless it is open without a lease.
    pub(super) fn open_with(&mut self, data: &Bytes) -> bool {
        if self.access.is_none() {
            self.set_lease(Lease::Shared);
            self.access = Some(Access::Read);
            self.small.unadopted = true;
            self.keep_small(data.clone());
        }
        self.lease.caches()
    }
}

impl OpenFile {
    pub(super) fn small_limit(&self) -> u64 {
        self.state.lock().small.limit.into()
    }

    pub(super) fn may_keep_small(&self) -> bool {
        self.session.base.open_files.load(Ordering::Relaxed) <= MAX_KEEPING
    }

    /// The others who had the file open may have left, and then a write need not move it.
    pub(super) async fn regain_small(self: &Arc<Self>) {
        if self.layout.get().is_none() && self.state.lock().lease != Lease::Exclusive {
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
                state.small.limit = limit;
                if current && self.layout.get().is_none() && state.small.data.is_none() {
                    state.keep_small(contents.data().clone());
                }
            }
            Storage::Objects(layout, capability) => {
                self.layout.get_or_init(|| layout);
                state.set_capability(capability);
                state.small.data.take_if(|_| !state.small.dirty);
            }
        }
    }

    fn is_in_objects(&self) -> bool {
        self.layout.get().is_some() && self.state.lock().small.data.is_none()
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
        let stamp = match &*self.state.lock() {
            State { small: Small { data: Some(data), .. }, .. } => return Ok(Some(data.clone())),
            state => state.stamp,
        };
        let request = |_| Request::Fetch { session: self.session.id, fid: self.fid };
        let storage = Box::pin(self.ask_mds::<Storage>(Lane::Bulk, request)).await?;
        let mut state = self.state.lock();
        let fetched =
            if let Storage::Inode { contents, .. } = &storage { Some(contents.data().clone()) } else { None };
        let current =
            keep && state.lease.caches() && state.standing == Standing::Ready && state.stamp == stamp;
        self.learn_storage(&mut state, storage, current);
        // Another call may have changed the data meanwhile, or moved it.
        Ok(state.small.data.clone().or(fetched.filter(|_| self.layout.get().is_none())))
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
        let exclusive = self.state.lock().lease == Lease::Exclusive;
        if exclusive {
            self.fetch_small(true).await?;
        }
        {
            let mut state = self.state.lock();
            let fits = exclusive && self.layout.get().is_none() && size <= state.small.limit.into();
            if let Some(mut data) = state.small.data.take_if(|_| fits).map(BytesMut::from) {
                data.resize(data.len().max(size.try_into().expect("within the limit")), 0);
                change(&mut data);
                state.keep_small(data.freeze());
                state.small.dirty = true;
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
            let storage = self.ask_mds(Lane::Bulk, |id| Request::Spill { id, fid: self.fid }).await?;
            self.learn_storage(&mut self.state.lock(), storage, false);
        }
        let (data, stamp) = {
            let state = self.state.lock();
            (state.small.data.clone().filter(|data| !data.is_empty()), state.stamp)
        };
        if let Some(data) = data.filter(|_| self.layout.get().is_some()) {
            let ranges = std::iter::once(0..data.len()).collect();
            let mode = WriteMode::Extending;
            self.store(ChunkWrite { chunk: (0, 0), ranges, data, mode, stamp, generation: None }).await?;
        }
        let mut state = self.state.lock();
        state.small.data = None;
        state.small.dirty = false;
        self.layout.get().map(drop).ok_or(sheen_proto::Error::Outgrown)
    }

    /// Starts storing the data, unless there is nothing to store and nothing to wait for.
    pub(super) fn send_small(self: &Arc<Self>, state: &State) -> Option<Done> {
        if !state.small.dirty && self.small.try_lock().is_ok() {
            return None;
        }
        let file = self.clone();
        let done = Done::new();
        let ended = done.clone().drop_guard();
        self.session.base.env.spawn(job::scope(state.job, async move {
            let _ended = ended;
            let _turn = file.small.lock().await;
            let outcome = file.store_small().await;
            let mut state = file.state.lock();
            state.small.dirty = false;
            state.small.data.take_if(|_| !file.may_keep_small());
            if let Err(error) = outcome {
                state.small.data = None;
                file.note_failure(&mut state, error);
            }
        }));
        Some(done)
    }

    async fn store_small(&self) -> Result<()> {
        let (data, stamp) = {
            let state = self.state.lock();
            (state.small.data.clone().filter(|_| state.small.dirty), state.stamp)
        };
        let Some(data) = data else { return Ok(()) };
        let contents = Contents::new(data);
        let store = |id| Request::Store { id, fid: self.fid, contents: contents.clone(), stamp };
        let stored = self.ask_mds::<()>(Lane::Bulk, store).await;
        // What the MDT has no room for, the OSTs may have.
        if stored.is_err() && self.check_not_lost().is_ok() { self.spill().await } else { stored }
    }

    /// Makes sure that the MDS knows the file to be open, if it is. It must be run to its end.
    pub(crate) async fn adopt(&self) {
        let _turn = self.adopting.lock().await;
        if !self.state.lock().small.unadopted {
            return;
        }
        let outcome =
            Box::pin(self.ask_mds::<u64>(Lane::Urgent, |id| Request::Adopt { id, fid: self.fid })).await;
        let mut state = self.state.lock();
        state.small.unadopted = false;
        match outcome {
            Ok(serial) => state.serial = state.serial.max(serial),
            Err(_) => state.set_lease(Lease::None),
        }
    }
}
