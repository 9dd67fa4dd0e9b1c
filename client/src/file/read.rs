//! Reading, and the file's size.

use std::sync::{Arc, LazyLock};

use bytes::Bytes;
use futures_util::future::try_join_all;
use rustix_futex_sync::Mutex;
use sheen_hw::IoBuf;
use sheen_proto::Result;
use sheen_proto::checksum_block::CHUNK;

use sheen_proto::layout::Piece;

use super::OpenFile;
use super::state::pattern::Pattern;
use super::write::wait_for;

static ZEROS: LazyLock<Bytes> = LazyLock::new(|| vec![0; CHUNK].into());

/// What a small file has of `bytes`.
pub(crate) fn part_of(data: &Bytes, bytes: std::ops::Range<u64>) -> Bytes {
    let [start, end] = [bytes.start, bytes.end].map(|at| data.len().min(at.try_into().unwrap_or(usize::MAX)));
    data.slice(start..end.max(start))
}

/// Lays the data of `pieces` end to end, with zeros for what each lacks, and cuts it off at `size`.
fn assemble(pieces: &[Piece], data: impl IntoIterator<Item = Bytes>, size: u64) -> Vec<Bytes> {
    let parts = pieces.iter().zip(data).flat_map(|(piece, mut data)| {
        let len = piece
            .span
            .bytes
            .len()
            .min(size.saturating_sub(piece.file_offset).try_into().unwrap_or(usize::MAX));
        data.truncate(len);
        let zeros = ZEROS.slice(..len - data.len());
        [data, zeros]
    });
    parts.filter(|part| !part.is_empty()).collect()
}

/// The first offset of the pieces that lay past its object's size. What was read from there on may be unfinished.
pub(super) fn first_doubt<'a>(read: impl Iterator<Item = (&'a Piece, u64)>) -> Option<u64> {
    let doubt = |(piece, object_size): (&Piece, u64)| {
        let lacking = piece.span.object_end().checked_sub(object_size).filter(|lacking| *lacking > 0)?;
        Some(piece.file_offset + (piece.span.bytes.len() as u64).saturating_sub(lacking))
    };
    read.filter_map(doubt).min()
}

impl OpenFile {
    /// The size, with every write that has returned. The caller holds the gate.
    pub(super) async fn size(self: &Arc<Self>) -> Result<u64> {
        if self.fixed_size.get().is_some() {
            return self.end();
        }
        if let Some(data) = self.small_data().await? {
            return Ok(data.len() as u64);
        }
        let caches = self.lease().caches();
        let (known, failures) = {
            let state = self.state.lock();
            (state.size.get(), state.failures.count())
        };
        if let Some(size) = known.filter(|_| caches) {
            return Ok(size);
        }
        self.write_back().await;
        let stored = Box::pin(self.stored()).await?;
        let mut state = self.state.lock();
        if caches && state.failures.count() == failures {
            state.size.learn_from_objects(stored.size, stored.allocated);
        }
        Ok(stored.size)
    }

    /// As [`OpenFile::size`], for a caller without the gate.
    pub(super) async fn current_size(self: &Arc<Self>) -> Result<u64> {
        let _gate = self.begin_read().await?;
        self.size().await
    }

    pub(super) async fn read(
        self: &Arc<Self>,
        offset: u64,
        len: usize,
        pattern: Option<&Mutex<Pattern>>,
    ) -> Result<Vec<Bytes>> {
        let _gate = self.begin_read().await?;
        self.hope_for_lease();
        let end = offset.saturating_add(len as u64).min(self.end()?);
        if let Some(data) = self.small_data().await? {
            return Ok(Vec::from_iter(Some(part_of(&data, offset..end)).filter(|part| !part.is_empty())));
        }
        if !self.lease().caches() {
            return Box::pin(self.read_uncached(self.layout().pieces(offset..end).collect())).await;
        }
        let size = self.size().await?;
        let pieces: Vec<_> = self.layout().pieces(offset..end.min(size)).collect();
        if let Some(pattern) = pattern.filter(|_| !pieces.is_empty()) {
            self.read_ahead(&mut pattern.lock(), offset..end.min(size), size);
        }
        let read = async |piece: &Piece| match self.cached(piece, size).await {
            Some(data) => Ok(data),
            None => Box::pin(self.read_piece(piece)).await.map(|(data, _)| data),
        };
        let mut reads = Vec::with_capacity(pieces.len());
        for piece in &pieces {
            reads.push(read(piece));
        }
        Ok(assemble(&pieces, try_join_all(reads).await?, size))
    }

    /// Returns the piece's data, and its object's size.
    async fn read_piece(self: &Arc<Self>, Piece { stripe, span, .. }: &Piece) -> Result<(Bytes, u64)> {
        let earlier = self.writes_before(&mut self.state.lock(), (*stripe, span.chunk), &span.bytes);
        wait_for(earlier).await;
        // Waiting for the arena could deadlock with other reads that each hold part of what they need.
        let len = span.bytes.len();
        let buffer = self.session.base.read_memory.try_alloc(len).unwrap_or_else(|| IoBuf::zeroed(len));
        self.fetch(*stripe, span, buffer).await
    }

    async fn read_uncached(self: &Arc<Self>, pieces: Vec<Piece>) -> Result<Vec<Bytes>> {
        let read_all = || try_join_all(pieces.iter().map(|piece| self.read_piece(piece)).collect::<Vec<_>>());
        let mut read = read_all().await?;
        let mut size = u64::MAX;
        if let Some(end) = first_doubt(pieces.iter().zip(read.iter().map(|(_, object_size)| *object_size))) {
            // An object ended early. Only the other stripes can tell a hole from the end of the file.
            size = self.size().await?;
            // If the file reaches further, it may only just have grown: those zeros were never in it.
            if end < size {
                read = read_all().await?;
            }
        }
        Ok(assemble(&pieces, read.into_iter().map(|(data, _)| data), size))
    }
}
