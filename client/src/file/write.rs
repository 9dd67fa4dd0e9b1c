//! Writing. Every write is copied into a buffer of its chunk and sent by a task of its own; a
//! write-through merely waits for that task. A buffer takes writes to its chunk in any order, so the
//! interleaved records of a client's ranks travel together.
//!
//! A buffer that may overtake earlier bytes of the file is [staged](super::state::sizes). Writes that overlap are sent in order, and a read first waits for the writes that it overlaps.

use std::ops::Range;
use std::sync::{Arc, Weak};
use std::time::Duration;

use sheen_cluster::job;
use sheen_hw::IoBuf;
use sheen_proto::checksum_block::{CHECKSUM_BLOCK, CHUNK};
use sheen_proto::inode::{Attr, MAX_FILE_SIZE};
use sheen_proto::layout::Piece;
use sheen_proto::mds::Lease;
use sheen_proto::{Error, Result, Timestamp};
use tokio::time::{Instant, sleep, timeout};

use super::OpenFile;
use super::objects::ChunkWrite;
use super::state::State;
use super::state::chunk::ChunkId;
use super::state::parts::Parts;
use super::state::sizes::ObjectSizes;
use super::state::write_behind::{Call, Done, Launch, Sealed, WriteBuffer};
use crate::ost_account::OstAccount;
use crate::session::Session;

/// A file is written back once no write has come between two looks, this far apart.
const IDLE: Duration = Duration::from_millis(8);
/// A writer that has waited this long for memory or space has all unfilled buffers sent.
const STARVED_AFTER: Duration = Duration::from_millis(20);
/// After this many such waits the memory is taken to be held by writes to an absent OST.
const STUCK_AFTER: usize = 10;
/// Each other OST then gets up to this many buffers from the heap.
const SPARE_BUFFERS: usize = 4;
/// The least room that is made at the start of a file, which is then likely to be written on.
const FIRST_BUFFER: usize = 64 << 10;

/// Forgets the size when it is dropped. A call that has failed, or been given up, has counted pieces that the objects do not.
struct Unsure<'a>(&'a OpenFile);

impl Drop for Unsure<'_> {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        if state.lease.held().caches() {
            state.forget_size();
        }
    }
}

/// What is known of a write.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Manner {
    Lone,
    /// It follows the caller's last one.
    Serial,
    /// Its caller waits for the objects, whatever the lease.
    Through,
}

/// Sends a chunk's open buffer when dropped.
struct Due<'a>(&'a Arc<OpenFile>, ChunkId);

impl Drop for Due<'_> {
    fn drop(&mut self) {
        self.0.send(&mut self.0.state.lock(), self.1);
    }
}

pub(super) async fn wait_for(writes: Vec<Done>) {
    for write in writes {
        write.cancelled().await;
    }
}

/// Runs for as long as the session has files with buffers.
async fn send_idle_files(session: Weak<Session<OpenFile>>) {
    loop {
        sleep(IDLE).await;
        let Some(session) = session.upgrade() else { return };
        let files = std::mem::take(&mut session.state.lock().unsent);
        let (due, lingering): (Vec<_>, Vec<_>) =
            files.values().filter_map(Weak::upgrade).partition(|file| file.is_due());
        for file in due {
            let job = file.state.lock().changes.job();
            session.base.env.spawn(job::scope(job, async move { file.write_back().await }));
        }
        let mut state = session.state.lock();
        state.unsent.extend(lingering.iter().map(|file| (file.fid, Arc::downgrade(file))));
        state.sends_unsent = !state.unsent.is_empty();
        if !state.sends_unsent {
            return;
        }
    }
}

impl Session<OpenFile> {
    fn send_unsent(&self) {
        self.files().iter().for_each(|file| drop(file.send_all(&mut file.state.lock())));
    }

    /// Adds to what the MDS says of a file the writes that this client has buffered unseen.
    pub(crate) fn with_own_writes(&self, mut attr: Attr) -> Attr {
        if let Some(file) = self.open_file(attr.fid) {
            file.state.lock().add_own_writes(&mut attr);
        }
        attr
    }

    pub(super) async fn write_buffer(&self, account: &OstAccount, len: usize) -> IoBuf {
        let mut wanted = std::pin::pin!(self.sending_meanwhile(self.base.write_memory.alloc(len)));
        let mut waits = 0;
        loop {
            let stuck = waits >= STUCK_AFTER || self.state.lock().memory_stuck;
            let spare = stuck && Arc::strong_count(&account.buffers) <= SPARE_BUFFERS;
            let outcome = timeout(if spare { Duration::ZERO } else { STARVED_AFTER }, &mut wanted).await;
            if stuck {
                self.state.lock().memory_stuck = outcome.is_err();
            }
            match outcome {
                Ok(buffer) => return buffer,
                Err(_) if spare => return IoBuf::zeroed(len),
                Err(_) => waits += 1,
            }
        }
    }

    /// Awaits something that unfilled buffers may be holding.
    pub(super) async fn sending_meanwhile<T>(&self, wanted: impl Future<Output = T>) -> T {
        let mut wanted = std::pin::pin!(wanted);
        loop {
            match timeout(STARVED_AFTER, &mut wanted).await {
                Ok(wanted) => return wanted,
                Err(_) => self.send_unsent(),
            }
        }
    }
}

impl OpenFile {
    pub(super) async fn write(self: &Arc<Self>, data: &[u8], offset: u64, manner: Manner) -> Result<()> {
        let _writing = self.begin_write().await?;
        self.regain_small().await;
        self.hope_for_lease();
        let _gate = self.gate.read().await;
        self.write_gated(data, offset, manner).await
    }

    pub(super) async fn write_gated(
        self: &Arc<Self>,
        data: &[u8],
        offset: u64,
        manner: Manner,
    ) -> Result<()> {
        let end = offset
            .checked_add(data.len() as u64)
            .filter(|end| *end <= MAX_FILE_SIZE)
            .ok_or(Error::TooLarge)?;
        let small = |all: &mut [u8]| {
            let start = usize::try_from(offset).expect("within the inode");
            all[start..][..data.len()].copy_from_slice(data);
        };
        if data.is_empty() || self.change_small(end, small).await? {
            return Ok(());
        }
        loop {
            match self.write_objects(data, offset..end, manner).await {
                // A truncate has come between its pieces and their size, and may have cut some of them.
                Err(Error::StaleCapability) => {}
                outcome => return outcome,
            }
        }
    }

    async fn write_objects(
        self: &Arc<Self>,
        mut data: &[u8],
        bytes: Range<u64>,
        manner: Manner,
    ) -> Result<()> {
        let behind = manner != Manner::Through && self.lease().writes_behind();
        let (mut call, generation) = {
            let state = self.state.lock();
            (Call { behind, first: true, failures: state.failures.count() }, state.capability.generation())
        };
        let mut awaited = Vec::new();
        let mut sizes = ObjectSizes::new();
        let mut due = None;
        let unsure = Unsure(self);
        for piece in self.layout().pieces(bytes) {
            let chunk = (piece.stripe, piece.span.chunk);
            let part = data.split_off(..piece.span.bytes.len()).expect("the pieces add up to the data");
            drop(due.take());
            let wait = match self.extend(&piece, part, call) {
                Some(wait) => wait,
                None => self.start_buffer(&piece, part, call, manner == Manner::Serial).await,
            };
            call.first = false;
            if let Some(done) = wait {
                // If this piece fails, those after it must not count for the size.
                call.behind = false;
                due = Some(Due(self, chunk));
                awaited.push(done);
                sizes.insert(piece.stripe, piece.span.object_end());
            }
        }
        if behind {
            self.send_later();
        }
        if due.is_some() {
            // The caller's other writes that are ready now get to join this one.
            tokio::task::yield_now().await;
        }
        drop(due);
        wait_for(awaited).await;
        if !sizes.is_empty() && self.state.lock().writes.is_behind() {
            Box::pin(self.write_back()).await;
        }
        self.failure_since(call.failures).map_or(Ok(()), |(_, error)| Err(error))?;
        if !sizes.is_empty() {
            self.raise_sizes(&sizes, generation).await?;
        }
        std::mem::forget(unsure);
        self.state.lock().capability.note_write();
        Ok(())
    }

    /// Returns the stamp of a change that is about to be made.
    pub(super) fn note_change(self: &Arc<Self>, state: &mut State) -> Timestamp {
        let now = Timestamp::from(self.session.base.env.wall_clock());
        state.changes.advance(now, job::current());
        self.note_unpublished(state);
        state.changes.stamp()
    }

    /// Makes a piece that has just been buffered show in the size and the stamp, and in no stale
    /// block. Returns what to wait for if it cannot be written behind.
    fn account(self: &Arc<Self>, state: &mut State, piece: &Piece, call: Call) -> Option<Done> {
        let chunk = (piece.stripe, piece.span.chunk);
        let end = piece.file_offset + piece.span.bytes.len() as u64;
        state.size.note_write(piece.file_offset..end);
        self.note_change(state);
        state.blocks.remove(chunk);
        let wait = state.writes.admit(piece, call, state.failures.count());
        if piece.span.bytes.end == CHUNK {
            self.send(state, chunk);
        }
        wait
    }

    /// Adds to the chunk's open buffer, if that can take the piece.
    fn extend(self: &Arc<Self>, piece: &Piece, data: &[u8], call: Call) -> Option<Option<Done>> {
        let mut state = self.state.lock();
        state.writes.extend(piece, data).then(|| self.account(&mut state, piece, call))
    }

    /// Puts a piece in a new buffer, unless another write makes one for it first.
    async fn start_buffer(
        self: &Arc<Self>,
        piece: &Piece,
        data: &[u8],
        call: Call,
        serial: bool,
    ) -> Option<Done> {
        let chunk = (piece.stripe, piece.span.chunk);
        let bytes = piece.span.bytes.clone();
        let serial = serial || self.state.lock().writes.is_serial(piece.file_offset);
        let roomy = match piece.file_offset {
            0 => data.len().max(FIRST_BUFFER),
            _ if serial => CHUNK - bytes.start,
            _ => data.len().next_multiple_of(CHECKSUM_BLOCK).min(CHUNK - bytes.start),
        };
        let account = self.session.ost(self.layout().object(piece.stripe).0);
        let turn = if serial && data.len() < CHUNK { Some(account.starting.lock().await) } else { None };
        if let Some(wait) = turn.as_ref().and_then(|_| self.extend(piece, data, call)) {
            return wait;
        }
        let reservation = if call.behind {
            self.reserve(piece.stripe, (roomy + 2 * CHECKSUM_BLOCK) as u64).await
        } else {
            None
        };
        let buffer = self.session.write_buffer(&account, roomy).await;
        let parts = Parts::new(buffer, bytes, data);
        let buffer = WriteBuffer { parts, reservation, counted: account.buffers.clone() };

        let mut state = self.state.lock();
        // A writer with gaps may never reach the end of a chunk, and shows that it is done by moving on.
        // One that trails it has moved on into its buffers, and so has left a chunk further back.
        (chunk.1.saturating_sub(2)..=chunk.1).for_each(|number| self.send(&mut state, (chunk.0, number)));
        state.writes.open(chunk, buffer, call);
        self.account(&mut state, piece, call)
    }

    /// Has what is buffered written back once the file is idle.
    pub(super) fn send_later(self: &Arc<Self>) {
        {
            let mut state = self.state.lock();
            let changes = state.changes.count();
            if !state.writes.linger(changes, Instant::now) {
                return;
            }
        }
        let mut state = self.session.state.lock();
        state.unsent.insert(self.fid, Arc::downgrade(self));
        if !std::mem::replace(&mut state.sends_unsent, true) {
            self.session.base.env.spawn(send_idle_files(Arc::downgrade(&self.session)));
        }
    }

    /// Whether its buffers have lingered enough. If so, the next write has it lingering again.
    fn is_due(&self) -> bool {
        let state = &mut *self.state.lock();
        state.writes.is_due(state.changes.count(), Instant::now())
    }

    /// Sends the chunk's open buffer, if it has one.
    pub(super) fn send(self: &Arc<Self>, state: &mut State, chunk: ChunkId) {
        let Some(Sealed { buffer, mode, launch }) = state.writes.seal(chunk, state.failures.count()) else {
            return;
        };
        let WriteBuffer { parts, reservation, counted } = buffer;
        let file = self.clone();
        let stamp = state.changes.stamp();
        let bytes = parts.extent.clone();
        self.launch(state, chunk, bytes, launch, async move {
            let (ranges, data) = parts.finish();
            let outcome = file.store(ChunkWrite { chunk, ranges, data, mode, stamp, generation: None }).await;
            drop((reservation, counted));
            outcome
        });
    }

    /// Runs `write` in a task of its own, after the writes that it overlaps.
    pub(super) fn launch(
        self: &Arc<Self>,
        state: &mut State,
        chunk: ChunkId,
        bytes: Range<usize>,
        launch: Launch,
        write: impl Future<Output = Result<()>> + Send + 'static,
    ) {
        let object_offset = chunk.1 * CHUNK as u64 + bytes.start as u64;
        let (flight, earlier) = state.writes.begin_flight(chunk, bytes, &launch);
        let Launch { behind, done } = launch;
        let file = self.clone();
        self.session.base.env.spawn(job::scope(state.changes.job(), async move {
            wait_for(earlier).await;
            let outcome = write.await;
            let mut state = file.state.lock();
            state.writes.end_flight(flight);
            if let Err(error) = outcome {
                if behind {
                    let offset = file.layout().file_size(chunk.0, object_offset + 1) - 1;
                    state.writes.sizes.withdraw_from(file.layout(), offset);
                }
                file.note_failure(&mut state, error);
            }
            drop(state);
            done.cancel();
        }));
    }

    pub(super) fn note_failure(&self, state: &mut State, error: Error) {
        if state.failures.count() == 0 {
            tracing::warn!("a write to file {} failed: {error}", self.fid);
        }
        if state.lazy_close.is_some() {
            self.session.base.losses.lock().note(self.fid, None, &error);
        }
        state.note_failure(error);
    }

    /// Sends what overlaps `bytes` of `chunk`, and returns what a read of them has to wait for.
    pub(super) fn writes_before(
        self: &Arc<Self>,
        state: &mut State,
        chunk: ChunkId,
        bytes: &Range<usize>,
    ) -> Vec<Done> {
        if state.writes.open_buffer_overlaps(chunk, bytes) {
            self.send(state, chunk);
        }
        state.writes.overlapping(chunk, bytes)
    }

    fn send_all(self: &Arc<Self>, state: &mut State) -> Vec<Done> {
        while let Some(chunk) = state.writes.first_open() {
            self.send(state, chunk);
        }
        state.writes.in_flight().chain(self.send_small(state)).collect()
    }

    /// Waits until every write so far is durable and counts for the size, or has failed.
    pub(super) async fn write_back(self: &Arc<Self>) {
        let (writes, sizes, generation) = {
            let mut state = self.state.lock();
            (self.send_all(&mut state), state.writes.sizes.wanted(), state.capability.generation())
        };
        wait_for(writes).await;
        if sizes.is_empty() {
            return;
        }
        let sizes = self.state.lock().writes.sizes.still_wanted(&sizes);
        let outcome = self.raise_sizes(&sizes, generation).await;
        let mut state = self.state.lock();
        match outcome {
            // Another call has raised them, since a truncate waits for that.
            Err(Error::StaleCapability) => {}
            Err(error) => self.note_failure(&mut state, error),
            Ok(()) => {}
        }
        if state.capability.generation() == generation || !state.writes.is_behind() {
            state.writes.sizes.settle(&sizes);
        }
    }

    /// Writes back what no recall would make other clients see.
    pub(crate) async fn send_relaxed(self: &Arc<Self>) {
        if self.state.lock().lease.held() == Lease::Relaxed {
            self.write_back().await;
        }
    }
}
