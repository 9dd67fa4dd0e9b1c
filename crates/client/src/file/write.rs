//! Writing. Every write is copied into a buffer of its chunk and sent by a task of its own; a
//! write-through merely waits for that task. A buffer takes writes to its chunk in any order, so the
//! interleaved records of a client's ranks travel together.
//!
//! Writes that overlap are sent in order, and a read first waits for the writes that it overlaps.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Weak};
use std::time::Duration;

use sheen_cluster::job;
use sheen_hw::IoBuf;
use sheen_proto::cell::{CELL, CHUNK, intersect};
use sheen_proto::inode::{Attr, Credentials, MAX_FILE_SIZE};
use sheen_proto::layout::Piece;
use sheen_proto::mds::{Intent, Lease};
use sheen_proto::{Error, Result, Timestamp};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::objects::{OstAccount, Reservation};
use super::parts::Parts;
use super::{ChunkId, OpenFile, State};
use crate::session::Session;

/// A buffer that has not filled is sent after this long.
const LINGER: Duration = Duration::from_millis(500);
/// A writer that has waited this long for memory or space has all unfilled buffers sent.
const STARVED_AFTER: Duration = Duration::from_millis(20);
/// After this many such waits the memory is taken to be held by writes to an absent OST.
const STUCK_AFTER: usize = 10;
/// Each other OST then gets up to this many buffers from the heap.
const SPARE_BUFFERS: usize = 4;
/// The least room that is made at the start of a file, which is then likely to be written on.
const FIRST_BUFFER: usize = 64 << 10;

/// Signals that a write has ended, well or not.
pub(super) type Done = CancellationToken;

#[derive(Default)]
pub(super) struct WriteBehind {
    /// At most one buffer for each chunk is still open to further writes.
    filling: BTreeMap<ChunkId, Filling>,
    /// By chunk, in the order sent.
    in_flight: BTreeMap<(ChunkId, u64), (Range<usize>, Done)>,
    /// Where in the file the last write ended.
    last_end: u64,
}

struct Filling {
    parts: Parts,
    /// Without one, every write in the buffer is waited for.
    reservation: Option<Reservation>,
    counted: Arc<()>,
    done: Done,
}

/// What is known of a write.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Manner {
    Lone,
    /// It [`follows`] the caller's last one.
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

/// Whether a write at `offset` looks like the next of a series that has got to `last_end`.
pub(super) fn follows(last_end: u64, offset: u64) -> bool {
    offset.checked_sub(last_end).is_some_and(|gap| gap < CHUNK as u64)
}

impl WriteBehind {
    pub(super) fn is_empty(&self) -> bool {
        self.filling.is_empty() && self.in_flight.is_empty()
    }

    fn overlapping(&self, chunk: ChunkId, bytes: &Range<usize>) -> Vec<Done> {
        let sent = self.in_flight.range((chunk, 0)..=(chunk, u64::MAX)).map(|(_, write)| write);
        sent.filter(|(theirs, _)| !intersect(theirs, bytes).is_empty())
            .map(|(_, done)| done.clone())
            .collect()
    }
}

pub(super) async fn wait_for(writes: Vec<Done>) {
    for write in writes {
        write.cancelled().await;
    }
}

impl Session {
    fn send_unsent(&self) {
        let files = std::mem::take(&mut self.state.lock().unsent);
        files.values().filter_map(Weak::upgrade).for_each(|file| drop(file.send_all()));
    }

    /// Adds to what the MDS says of a file the writes that this client has buffered unseen.
    pub(crate) fn with_own_writes(&self, mut attr: Attr) -> Attr {
        if let Some(file) = self.open_file(attr.fid)
            && let state = file.state.lock()
            && state.lease == Lease::Relaxed
        {
            attr.size = attr.size.max(state.written_end);
            if !state.writes.is_empty() {
                (attr.mtime, attr.ctime) = (state.stamp, attr.ctime.max(state.stamp));
            }
        }
        attr
    }

    async fn write_buffer(&self, account: &OstAccount, len: usize) -> IoBuf {
        let (mut wanted, mut waits) =
            (std::pin::pin!(self.sending_meanwhile(self.base.write_memory.alloc(len))), 0);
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
        self.regain_small().await;
        self.hope_for_lease();
        let _gate = self.gate.read().await;
        self.write_gated(data, offset, manner).await
    }

    /// Writes those bytes that lie within the file.
    pub(super) async fn overwrite(self: &Arc<Self>, data: &[u8], offset: u64) -> Result<()> {
        let _gate = self.gate.read().await;
        let room = self.size().await?.saturating_sub(offset).try_into().unwrap_or(usize::MAX);
        self.write_gated(&data[..data.len().min(room)], offset, Manner::Lone).await
    }

    /// Writes at the end, and returns where that was.
    pub(super) async fn append(self: &Arc<Self>, data: &[u8]) -> Result<u64> {
        self.hope_for_lease();
        let _one = self.appending.lock().await;
        loop {
            let gate = self.gate.read().await;
            if matches!(self.lease(), Lease::Exclusive | Lease::Append) {
                let offset = self.size().await?;
                return self.write_gated(data, offset, Manner::Lone).await.map(|()| offset);
            }
            drop(gate);
            self.session.until_valid().await?;
            let file = self.clone();
            let ask = async move {
                file.request(&*file.handles.lock().await, Intent::Append, &Credentials::default(), 0).await
            };
            self.session.to_the_end(ask).await?;
        }
    }

    async fn write_gated(self: &Arc<Self>, mut data: &[u8], offset: u64, manner: Manner) -> Result<()> {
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
        let (behind, failures) =
            (manner != Manner::Through && self.lease().writes_behind(), self.state.lock().failures());
        let (mut awaited, mut due) = (Vec::new(), None);
        for piece in self.layout().pieces(offset..end) {
            let (chunk, part);
            (chunk, (part, data)) = ((piece.stripe, piece.span.chunk), data.split_at(piece.span.bytes.len()));
            drop(due.take());
            let wait = match self.extend(&piece, part, behind) {
                Some(wait) => wait,
                None => self.start_buffer(&piece, part, behind, manner == Manner::Serial).await,
            };
            due = wait.is_some().then(|| Due(self, chunk));
            awaited.extend(wait);
        }
        if due.is_some() {
            // The caller's other writes that are ready now get to join this one.
            tokio::task::yield_now().await;
        }
        drop(due);
        wait_for(awaited).await;
        self.failure_since(failures).map_or(Ok(()), |(_, error)| Err(error))
    }

    /// Returns the stamp of a change that is about to be made.
    pub(super) fn note_change(&self, state: &mut State) -> Timestamp {
        let now = Timestamp::from(self.session.base.env.wall_clock());
        state.job = job::current().or(state.job);
        (state.stamp, state.pages.changes) =
            (state.stamp.plus(Duration::from_nanos(1)).max(now), state.pages.changes + 1);
        state.stamp
    }

    /// Makes a piece that has just been buffered show in the size and the stamp, and in no stale
    /// block. Returns what to wait for if it cannot be written `behind`.
    fn account(self: &Arc<Self>, state: &mut State, piece: &Piece, behind: bool) -> Option<Done> {
        let (chunk, end) =
            ((piece.stripe, piece.span.chunk), piece.file_offset + piece.span.bytes.len() as u64);
        state.dense &= state.size().is_some_and(|size| piece.file_offset <= size);
        (state.written_end, state.writes.last_end) = (state.written_end.max(end), end);
        self.note_change(state);
        state.blocks.remove(&chunk);
        let open = &state.writes.filling[&chunk];
        let wait = (!behind || open.reservation.is_none()).then(|| open.done.clone());
        if piece.span.bytes.end == CHUNK {
            self.send(state, chunk);
        }
        wait
    }

    /// Adds to the chunk's open buffer, if that can take the piece.
    fn extend(self: &Arc<Self>, piece: &Piece, data: &[u8], behind: bool) -> Option<Option<Done>> {
        let mut state = self.state.lock();
        let open = state.writes.filling.get_mut(&(piece.stripe, piece.span.chunk))?;
        open.parts.add(&piece.span.bytes, data).then(|| self.account(&mut state, piece, behind))
    }

    /// Puts a piece in a new buffer, unless another write makes one for it first.
    async fn start_buffer(
        self: &Arc<Self>,
        piece: &Piece,
        data: &[u8],
        behind: bool,
        serial: bool,
    ) -> Option<Done> {
        let (chunk, bytes) = ((piece.stripe, piece.span.chunk), piece.span.bytes.clone());
        let serial = serial || follows(self.state.lock().writes.last_end, piece.file_offset);
        let roomy = match piece.file_offset {
            0 => data.len().max(FIRST_BUFFER),
            _ if serial => CHUNK - bytes.start,
            _ => data.len().next_multiple_of(CELL).min(CHUNK - bytes.start),
        };
        let account = self.session.ost(self.layout().object(piece.stripe).0);
        let turn = if serial && data.len() < CHUNK { Some(account.starting.lock().await) } else { None };
        if let Some(wait) = turn.as_ref().and_then(|_| self.extend(piece, data, behind)) {
            return wait;
        }
        let reservation =
            if behind { self.reserve(piece.stripe, (roomy + 2 * CELL) as u64).await } else { None };
        let buffer = self.session.write_buffer(&account, roomy).await;
        let filling = Filling {
            parts: Parts::new(buffer, bytes, data),
            reservation,
            counted: account.buffers.clone(),
            done: Done::new(),
        };

        let mut state = self.state.lock();
        // A writer with gaps may never reach the end of a chunk, and shows that it is done by moving on.
        // One that trails it has moved on into its buffers, and so has left a chunk further back.
        (chunk.1.saturating_sub(2)..=chunk.1).for_each(|number| self.send(&mut state, (chunk.0, number)));
        state.writes.filling.insert(chunk, filling);
        let wait = self.account(&mut state, piece, behind);
        drop(state);
        if wait.is_none() && piece.span.bytes.end < CHUNK {
            self.send_later();
        }
        wait
    }

    pub(super) fn send_later(self: &Arc<Self>) {
        let mut state = self.session.state.lock();
        let first = state.unsent.is_empty();
        state.unsent.insert(self.fid, Arc::downgrade(self));
        drop(state);
        if first {
            let session = Arc::downgrade(&self.session);
            self.session.base.env.spawn(async move {
                sleep(LINGER).await;
                session.upgrade().inspect(|session| session.send_unsent());
            });
        }
    }

    /// Sends the chunk's open buffer, if it has one.
    fn send(self: &Arc<Self>, state: &mut State, chunk: ChunkId) {
        let Some(open) = state.writes.filling.remove(&chunk) else { return };
        let (bytes, Filling { parts, reservation, counted, done }) = (open.parts.extent.clone(), open);
        state.write_events += 1;
        let (key, earlier) = ((chunk, state.write_events), state.writes.overlapping(chunk, &bytes));
        state.writes.in_flight.insert(key, (bytes, done.clone()));
        let (file, stamp) = (self.clone(), state.stamp);
        self.session.base.env.spawn(job::scope(state.job, async move {
            wait_for(earlier).await;
            let (ranges, data) = parts.finish();
            let outcome = file.store(chunk, &ranges, data, stamp).await;
            drop((reservation, counted));
            let mut state = file.state.lock();
            state.writes.in_flight.remove(&key);
            state.write_events += 1;
            if let Err(error) = outcome {
                file.note_failure(&mut state, error);
            }
            drop(state);
            done.cancel();
        }));
    }

    pub(super) fn note_failure(&self, state: &mut State, error: Error) {
        if state.failure.is_none() {
            tracing::warn!("a write to file {} failed: {error}", self.fid);
        }
        state.failure = Some((state.failures() + 1, error));
        // The size may have counted on the lost write.
        (state.base_size, state.written_end) = (None, 0);
    }

    /// Sends what overlaps `bytes` of `chunk`, and returns what a read of them has to wait for.
    pub(super) fn writes_before(
        self: &Arc<Self>,
        state: &mut State,
        chunk: ChunkId,
        bytes: &Range<usize>,
    ) -> Vec<Done> {
        if state
            .writes
            .filling
            .get(&chunk)
            .is_some_and(|open| !intersect(&open.parts.extent, bytes).is_empty())
        {
            self.send(state, chunk);
        }
        state.writes.overlapping(chunk, bytes)
    }

    fn send_all(self: &Arc<Self>) -> Vec<Done> {
        let mut state = self.state.lock();
        while let Some(&chunk) = state.writes.filling.keys().next() {
            self.send(&mut state, chunk);
        }
        state.writes.in_flight.values().map(|(_, done)| done.clone()).chain(self.send_small(&state)).collect()
    }

    /// Waits until every write so far is durable, or has failed.
    pub(super) async fn write_back(self: &Arc<Self>) {
        wait_for(self.send_all()).await;
    }

    /// Writes back what no recall would make other clients see.
    pub(crate) async fn send_relaxed(self: &Arc<Self>) {
        if self.state.lock().lease == Lease::Relaxed {
            self.write_back().await;
        }
    }
}
