//! Reading whole chunks ahead into the cache, within the memory for that. It happens only under a caching lease.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use sheen_cluster::job;
use sheen_hw::IoBuf;
use sheen_proto::checksum_block::{CHUNK, Span, intersect};
use sheen_proto::layout::Piece;
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::OpenFile;
use super::state::pattern::Pattern;
use super::write::wait_for;
use crate::base::READ_BYTES;

/// Read-ahead leaves the rest of the memory to reads that someone is waiting for.
const BUDGET_BYTES: usize = READ_BYTES / 4 * 3;
const SWEEP_INTERVAL: Duration = Duration::from_millis(50);

impl OpenFile {
    pub(super) fn read_ahead(self: &Arc<Self>, pattern: &mut Pattern, read: Range<u64>, size: u64) {
        let wanted = pattern.observe(&read);
        for piece in self.layout().pieces(wanted.start..wanted.end.min(size)) {
            if !self.request_block(&piece, size) {
                return;
            }
            pattern.note_requested(piece.file_offset + piece.span.bytes.len() as u64);
        }
    }

    /// Starts reading the piece's chunk, unless memory is short.
    fn request_block(self: &Arc<Self>, piece: &Piece, size: u64) -> bool {
        let chunk = (piece.stripe, piece.span.chunk);
        if self.state.lock().blocks.contains(chunk) {
            return true;
        }
        let Some(buffer) = self.block_buffer(self.block_span(piece, size).bytes.len()) else { return false };
        let mut state = self.state.lock();
        // The block must reach as far as the file does now: a write that came since would be cut off.
        let span = self.block_span(piece, state.size.get().unwrap_or(u64::MAX));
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
        state.blocks.insert(chunk, data.boxed().shared(), Instant::now());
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
                file.state.lock().blocks.sweep(now);
            }
        }
        has_room().then(|| memory.try_alloc(len))?
    }

    /// The piece's data, if its chunk is in the cache and could be read.
    pub(super) async fn cached(&self, piece: &Piece, size: u64) -> Option<Bytes> {
        let chunk = (piece.stripe, piece.span.chunk);
        let bytes = &piece.span.bytes;
        let reaches_end = || bytes.end == self.block_span(piece, size).bytes.end;
        let data = self.state.lock().blocks.read(chunk, size, Instant::now, reaches_end)?;
        let data = data.await?;
        Some(data.slice(intersect(&(bytes.start.min(data.len())..bytes.end), &(0..data.len()))))
    }
}
