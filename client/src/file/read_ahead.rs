//! Read-ahead, and the cache of whole chunks that it fills. Both exist only under a caching lease.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use sheen_cluster::job;
use sheen_hw::IoBuf;
use sheen_proto::checksum_block::{CHUNK, Span, intersect};
use sheen_proto::layout::Piece;
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::OpenFile;
use super::write::wait_for;
use crate::base::READ_BYTES;

/// The furthest that one handle reads ahead.
const MAX_WINDOW: u64 = 16 << 20;
/// Of a larger file, a block is dropped as soon as it has been read to its end.
const KEEP_WHOLE: u64 = 8 << 20;
/// Read-ahead leaves the rest of the memory to reads that someone is waiting for.
const BUDGET_BYTES: usize = READ_BYTES / 4 * 3;
/// When memory is short, a block that nobody has come for in this long is dropped.
const ABANDONED_AFTER: Duration = Duration::from_secs(2);
const SWEEP_INTERVAL: Duration = Duration::from_millis(50);

/// One chunk, being read or read. Dropping its last reference cancels the read.
pub(super) struct Block {
    /// The chunk up to where only zeros follow, or `None` if it could not be read.
    data: Shared<BoxFuture<'static, Option<Bytes>>>,
    used: Instant,
    consumed: bool,
}

/// What one handle's reads have looked like. No I/O.
#[derive(Default)]
pub(super) struct Pattern {
    /// Where the furthest read of the current run ended.
    next: u64,
    /// How many bytes the run has read.
    run: u64,
    /// Everything before this has been asked for.
    requested_to: u64,
}

impl Pattern {
    /// Notes a read, and returns what should be asked for now.
    fn observe(&mut self, read: &Range<u64>) -> Range<u64> {
        // Several threads, or an asynchronous reader, take a stream slightly out of order.
        let slack = if self.requested_to > self.next { self.run.min(MAX_WINDOW / 4) } else { 0 };
        let continues = read.start.abs_diff(self.next) <= slack;
        if !continues {
            *self = Self { next: read.end, run: read.end - read.start, requested_to: 0 };
            return 0..0;
        }
        self.run += read.end.saturating_sub(self.next);
        self.next = self.next.max(read.end);
        // The window grows with the evidence, so a short run wastes little.
        self.requested_to.max(read.start)
            ..self.next.saturating_add(self.run.saturating_mul(2).min(MAX_WINDOW))
    }
}

impl OpenFile {
    pub(super) fn read_ahead(self: &Arc<Self>, pattern: &mut Pattern, read: Range<u64>, size: u64) {
        let wanted = pattern.observe(&read);
        for piece in self.layout().pieces(wanted.start..wanted.end.min(size)) {
            if !self.request_block(&piece, size) {
                return;
            }
            pattern.requested_to = piece.file_offset + piece.span.bytes.len() as u64;
        }
    }

    /// Starts reading the piece's chunk, unless memory is short.
    fn request_block(self: &Arc<Self>, piece: &Piece, size: u64) -> bool {
        let chunk = (piece.stripe, piece.span.chunk);
        if self.state.lock().blocks.contains_key(&chunk) {
            return true;
        }
        let Some(buffer) = self.block_buffer(self.block_span(piece, size).bytes.len()) else { return false };
        let mut state = self.state.lock();
        // The block must reach as far as the file does now: a write that came since would be cut off.
        let span = self.block_span(piece, state.size().unwrap_or(u64::MAX));
        if span.bytes.len() != buffer.len() {
            return false;
        }
        let file = self.clone();
        let earlier = self.writes_before(&mut state, chunk, &(0..CHUNK));
        let (done, data) = oneshot::channel();
        let task = self.session.base.env.task(job::carry(async move {
            wait_for(earlier).await;
            let _ = done.send(file.fetch(chunk.0, &span, buffer).await.ok().map(|(data, _)| data));
        }));
        let data = async move {
            let _task = task;
            data.await.ok().flatten()
        };
        state
            .blocks
            .insert(chunk, Block { data: data.boxed().shared(), used: Instant::now(), consumed: false });
        true
    }

    /// The part of the piece's chunk that lies within a file of `size` bytes.
    fn block_span(&self, piece: &Piece, size: u64) -> Span {
        let start = piece.span.chunk * CHUNK as u64;
        Span::starting_at(start, self.layout().object_size(piece.stripe, size).saturating_sub(start))
    }

    fn block_buffer(&self, len: usize) -> Option<IoBuf> {
        let memory = &self.session.base.read_memory;
        let now = Instant::now();
        let has_room = || memory.used_bytes() + len <= BUDGET_BYTES;
        if !has_room() && now > self.session.state.lock().swept + SWEEP_INTERVAL {
            self.session.state.lock().swept = now;
            for file in self.session.files() {
                file.state
                    .lock()
                    .blocks
                    .retain(|_, block| !block.consumed && now < block.used + ABANDONED_AFTER);
            }
        }
        has_room().then(|| memory.try_alloc(len))?
    }

    /// The piece's data, if its chunk is in the cache and could be read.
    pub(super) async fn cached(&self, piece: &Piece, size: u64) -> Option<Bytes> {
        let chunk = (piece.stripe, piece.span.chunk);
        let bytes = &piece.span.bytes;
        let data = {
            let mut state = self.state.lock();
            let block = state.blocks.get_mut(&chunk)?;
            block.used = Instant::now();
            block.consumed |= bytes.end == self.block_span(piece, size).bytes.end;
            let data = block.data.clone();
            if block.consumed && size > KEEP_WHOLE {
                state.blocks.remove(&chunk);
            }
            data
        };
        let data = data.await?;
        Some(data.slice(intersect(&(bytes.start.min(data.len())..bytes.end), &(0..data.len()))))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_window_opens_for_a_stream_and_stays_shut_for_random_reads() {
        let mut pattern = Pattern::default();
        let step = 128 << 10;
        let mut ahead = |start: u64| {
            let wanted = pattern.observe(&(start..start + step));
            pattern.requested_to = wanted.end;
            wanted.end.saturating_sub(start + step)
        };
        assert_eq!([9, 500, 3, 77].map(|at| ahead(at << 20)), [0; 4]);
        let stream: Vec<_> = (0..200).map(|at| ahead((1 << 30) + at * step)).collect();
        assert!(stream.is_sorted() && stream[1] <= 4 * step && stream[199] == MAX_WINDOW);
        assert_eq!(ahead((1 << 30) + 203 * step), MAX_WINDOW, "slightly out of order");
        assert_eq!(ahead(0), 0);
    }
}
