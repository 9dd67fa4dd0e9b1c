//! Writing. Every write is copied into a buffer of its chunk and sent by a task of its own; a
//! write-through merely waits for that task.
//!
//! Writes that overlap are sent in order, and a read first waits for the writes that it overlaps.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Weak};
use std::time::Duration;

use sheen_hw::IoBuf;
use sheen_proto::cell::{CELL, CHUNK, Span, intersect};
use sheen_proto::inode::{Credentials, MAX_FILE_SIZE};
use sheen_proto::layout::Piece;
use sheen_proto::mds::{Intent, Lease};
use sheen_proto::{Error, Result, Timestamp};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::objects::Reservation;
use super::{ChunkId, OpenFile, State};
use crate::session::Session;

/// A buffer that has not filled is sent after this long.
const LINGER: Duration = Duration::from_millis(500);
/// A writer that has waited this long for memory or space has all unfilled buffers sent.
const STARVED_AFTER: Duration = Duration::from_millis(20);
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
    /// The buffer starts with these bytes of the chunk.
    bytes: Range<usize>,
    buffer: IoBuf,
    reservation: Option<Reservation>,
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
    pub(super) async fn write(self: &Arc<Self>, data: &[u8], offset: u64) -> Result<()> {
        self.hope_for_lease();
        let _gate = self.gate.read().await;
        self.write_gated(data, offset).await
    }

    /// Writes at the end, and returns where that was.
    pub(super) async fn append(self: &Arc<Self>, data: &[u8]) -> Result<u64> {
        self.hope_for_lease();
        let _one = self.appending.lock().await;
        loop {
            let gate = self.gate.read().await;
            if matches!(self.lease(), Lease::Exclusive | Lease::Append) {
                let offset = self.size().await?;
                return self.write_gated(data, offset).await.map(|()| offset);
            }
            drop(gate);
            self.session.until_valid().await?;
            self.request(&*self.handles.lock().await, Intent::Append, &Credentials::default(), 0).await?;
        }
    }

    async fn write_gated(self: &Arc<Self>, mut data: &[u8], offset: u64) -> Result<()> {
        let end = offset
            .checked_add(data.len() as u64)
            .filter(|end| *end <= MAX_FILE_SIZE)
            .ok_or(Error::TooLarge)?;
        let (behind, failures, mut awaited) =
            (self.lease() == Lease::Exclusive, self.state.lock().failures(), Vec::new());
        for piece in self.layout().pieces(offset..end) {
            let part;
            (part, data) = data.split_at(piece.span.bytes.len());
            if !(behind && self.extend(&piece, part)) {
                awaited.extend(self.start_buffer(&piece, part, behind).await);
            }
        }
        wait_for(awaited).await;
        self.failure_since(failures).map_or(Ok(()), |(_, error)| Err(error))
    }

    /// Makes a write that is about to be buffered show in the size and the stamp, and in no stale block.
    fn account(&self, state: &mut State, piece: &Piece) {
        let end = piece.file_offset + piece.span.bytes.len() as u64;
        (state.written_end, state.writes.last_end) = (state.written_end.max(end), end);
        state.stamp = state
            .stamp
            .plus(Duration::from_nanos(1))
            .max(Timestamp::from(self.session.base.env.wall_clock()));
        state.blocks.remove(&(piece.stripe, piece.span.chunk));
    }

    /// Adds to the chunk's open buffer, if the piece touches what is there and fits.
    fn extend(self: &Arc<Self>, piece: &Piece, data: &[u8]) -> bool {
        let (chunk, bytes, mut state) =
            ((piece.stripe, piece.span.chunk), &piece.span.bytes, self.state.lock());
        let Some(open) = state.writes.filling.get_mut(&chunk) else { return false };
        if !(open.bytes.start..=open.bytes.end).contains(&bytes.start)
            || bytes.end - open.bytes.start > open.buffer.len()
        {
            return false;
        }
        open.buffer[bytes.start - open.bytes.start..][..data.len()].copy_from_slice(data);
        open.bytes.end = open.bytes.end.max(bytes.end);
        let full = open.bytes.end == CHUNK;
        self.account(&mut state, piece);
        if full {
            self.send(&mut state, chunk);
        }
        true
    }

    /// Puts a piece in a new buffer. Returns what to wait for if it cannot be written `behind`.
    async fn start_buffer(self: &Arc<Self>, piece: &Piece, data: &[u8], behind: bool) -> Option<Done> {
        let (chunk, bytes) = ((piece.stripe, piece.span.chunk), piece.span.bytes.clone());
        let roomy = match piece.file_offset {
            0 => data.len().max(FIRST_BUFFER),
            offset if offset == self.state.lock().writes.last_end => CHUNK - bytes.start,
            _ => data.len().next_multiple_of(CELL).min(CHUNK - bytes.start),
        };
        let reservation =
            if behind { self.reserve(piece.stripe, (roomy + 2 * CELL) as u64).await } else { None };
        let through = reservation.is_none();
        let buffer = self.session.base.write_memory.alloc(if through { data.len() } else { roomy });
        let mut buffer = self.session.sending_meanwhile(buffer).await;
        buffer[..data.len()].copy_from_slice(data);

        let mut state = self.state.lock();
        self.send(&mut state, chunk);
        self.account(&mut state, piece);
        state.writes.filling.insert(chunk, Filling { bytes, buffer, reservation });
        if through || piece.span.bytes.end == CHUNK {
            return self.send(&mut state, chunk).filter(|_| through);
        }
        drop(state);
        self.send_later();
        None
    }

    fn send_later(self: &Arc<Self>) {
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
    fn send(self: &Arc<Self>, state: &mut State, chunk: ChunkId) -> Option<Done> {
        let Filling { bytes, buffer, reservation } = state.writes.filling.remove(&chunk)?;
        state.write_events += 1;
        let (key, earlier, done) =
            ((chunk, state.write_events), state.writes.overlapping(chunk, &bytes), Done::new());
        state.writes.in_flight.insert(key, (bytes.clone(), done.clone()));
        let (file, stamp, signal) = (self.clone(), state.stamp, done.clone());
        self.session.base.env.spawn(async move {
            wait_for(earlier).await;
            let data = buffer.freeze().slice(..bytes.len());
            let outcome = file.store(chunk.0, &Span { chunk: chunk.1, bytes }, data, stamp).await;
            drop(reservation);
            let mut state = file.state.lock();
            state.writes.in_flight.remove(&key);
            state.write_events += 1;
            if let Err(error) = outcome {
                if state.failure.is_none() {
                    tracing::warn!("a write to file {} failed: {error}", file.fid);
                }
                state.failure = Some((state.failures() + 1, error));
                // The size may have counted on the lost write.
                (state.base_size, state.written_end) = (None, 0);
            }
            drop(state);
            signal.cancel();
        });
        Some(done)
    }

    /// Sends what overlaps `bytes` of `chunk`, and returns what a read of them has to wait for.
    pub(super) fn writes_before(
        self: &Arc<Self>,
        state: &mut State,
        chunk: ChunkId,
        bytes: &Range<usize>,
    ) -> Vec<Done> {
        if state.writes.filling.get(&chunk).is_some_and(|open| !intersect(&open.bytes, bytes).is_empty()) {
            self.send(state, chunk);
        }
        state.writes.overlapping(chunk, bytes)
    }

    fn send_all(self: &Arc<Self>) -> Vec<Done> {
        let mut state = self.state.lock();
        while let Some(&chunk) = state.writes.filling.keys().next() {
            self.send(&mut state, chunk);
        }
        state.writes.in_flight.values().map(|(_, done)| done.clone()).collect()
    }

    /// Waits until every write so far is durable, or has failed.
    pub(super) async fn write_back(self: &Arc<Self>) {
        wait_for(self.send_all()).await;
    }
}
