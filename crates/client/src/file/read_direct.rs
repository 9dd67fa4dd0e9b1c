//! Reading straight into a caller's memory, past the cache.

use std::ops::Range;
use std::sync::Arc;

use futures_util::future::join_all;
use sheen_hw::IoBuf;
use sheen_lnet::Bulk;
use sheen_proto::inode::MAX_FILE_SIZE;
use sheen_proto::layout::Piece;
use sheen_proto::{Error, Result};

use super::OpenFile;
use super::write::wait_for;

/// A long read goes in steps of this many bytes, between which a lease can be recalled.
const STEP: usize = 64 << 20;

impl OpenFile {
    /// Fills `range` of `buffer` from `offset`. The buffer is out of its place until the read ends.
    pub(super) async fn read_into(
        self: &Arc<Self>,
        buffer: &mut IoBuf,
        range: Range<usize>,
        offset: u64,
    ) -> Result<usize> {
        let mut filled = 0;
        while filled < range.len() {
            let (start, len) =
                (offset.saturating_add(filled as u64).min(MAX_FILE_SIZE), STEP.min(range.len() - filled));
            let read = self
                .read_step(buffer, range.start + filled, start..MAX_FILE_SIZE.min(start + len as u64))
                .await?;
            filled += read;
            if read < len {
                break;
            }
        }
        Ok(filled)
    }

    async fn read_step(self: &Arc<Self>, buffer: &mut IoBuf, at: usize, bytes: Range<u64>) -> Result<usize> {
        self.hope_for_lease();
        let _gate = self.gate.read().await;
        let pieces: Vec<_> = self.layout().pieces(bytes.clone()).collect();
        let (mut ends, mut size) = (self.scatter(buffer, at, &pieces).await?, u64::MAX);
        if ends.iter().any(Option::is_some) {
            // As in `read_uncached`: only the size tells a hole from the end, and the file may have grown.
            size = self.size().await?;
            if ends.drain(..).flatten().any(|end| end < size) {
                self.scatter(buffer, at, &pieces).await?;
            }
        }
        Ok(usize::try_from(size.min(bytes.end).saturating_sub(bytes.start)).expect("at most a step"))
    }

    /// Reads `pieces` end to end into `buffer` from `at`. For each piece whose object ends early,
    /// it returns where in the file the data did.
    async fn scatter(
        self: &Arc<Self>,
        buffer: &mut IoBuf,
        at: usize,
        pieces: &[Piece],
    ) -> Result<Vec<Option<u64>>> {
        let mut rest = buffer.split_to(buffer.len());
        let mut whole = rest.split_to(at);
        let mut parts: Vec<_> =
            pieces.iter().map(|piece| Some(Bulk::Sink(rest.split_to(piece.span.bytes.len())))).collect();
        let mut reads = Vec::with_capacity(pieces.len());
        for (piece, part) in pieces.iter().zip(&mut parts) {
            reads.push(self.fill_piece(piece, part));
        }
        // Even after an error, all of them: each has part of the buffer.
        let ends = join_all(reads).await;
        for part in parts {
            let Some(Bulk::Sink(part)) = part else {
                return Err(Error::Io("the runtime is shutting down".into()));
            };
            whole.join(part);
        }
        whole.join(rest);
        *buffer = whole;
        ends.into_iter().collect()
    }

    async fn fill_piece(self: &Arc<Self>, piece: &Piece, part: &mut Option<Bulk>) -> Result<Option<u64>> {
        let Piece { stripe, span, file_offset } = piece;
        let earlier = self.writes_before(&mut self.state.lock(), (*stripe, span.chunk), &span.bytes);
        wait_for(earlier).await;
        let (len, object_size) = self.fill(*stripe, span, part).await?;
        if let Some(Bulk::Sink(part)) = part {
            part[len..].fill(0);
        }
        Ok((object_size < span.object_end()).then_some(file_offset + len as u64))
    }
}
