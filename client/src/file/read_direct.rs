//! Reading straight into a caller's memory, past the cache.

use std::ops::Range;
use std::sync::Arc;

use futures_util::future::join_all;
use sheen_hw::IoBuf;
use sheen_lnet::Bulk;
use sheen_proto::capability::Capability;
use sheen_proto::inode::Attr;
use sheen_proto::layout::{Layout, Piece};
use sheen_proto::oss::ReadReply;
use sheen_proto::{Error, Result};
use tokio::time::Instant;

use super::OpenFile;
use super::read::first_doubt;
use super::write::wait_for;
use crate::Progress;
use crate::session::Session;

/// A long read goes in steps of this many bytes, between which a lease can be recalled.
pub(crate) const STEP: usize = 64 << 20;

impl OpenFile {
    /// Fills `range` of `buffer` from `offset`. The buffer is out of its place until the read ends.
    pub(super) async fn read_into(
        self: &Arc<Self>,
        buffer: &mut IoBuf,
        range: Range<usize>,
        offset: u64,
        progress: Progress<'_>,
    ) -> Result<usize> {
        let mut filled = 0;
        let end = self.end()?;
        while filled < range.len() {
            let start = offset.saturating_add(filled as u64).min(end);
            let len = STEP.min(range.len() - filled);
            let read =
                self.read_step(buffer, range.start + filled, start..end.min(start + len as u64)).await?;
            filled += read;
            progress();
            if read < len {
                break;
            }
        }
        Ok(filled)
    }

    async fn read_step(self: &Arc<Self>, buffer: &mut IoBuf, at: usize, bytes: Range<u64>) -> Result<usize> {
        let _gate = self.begin_read().await?;
        self.hope_for_lease();
        if let Some(part) = self.small_data().await?.map(|data| super::read::part_of(&data, bytes.clone())) {
            buffer[at..][..part.len()].copy_from_slice(&part);
            return Ok(part.len());
        }
        let pieces: Vec<_> = self.layout().pieces(bytes.clone()).collect();
        let replies = self.scatter(buffer, at, &pieces).await?;
        let mut size = u64::MAX;
        if let Some(end) = first_doubt(pieces.iter().zip(replies.iter().map(|reply| reply.object_size))) {
            // As in `read_uncached`: only the size tells a hole from the end, and the file may have grown.
            size = self.size().await?;
            if end < size {
                self.scatter(buffer, at, &pieces).await?;
            }
        }
        Ok(usize::try_from(size.min(bytes.end).saturating_sub(bytes.start)).expect("at most a step"))
    }

    /// Reads `bytes` of a file that nobody was writing when the MDS described it, and says whether that worked.
    /// With no lease, nothing keeps the file as it was. So it counts only if no object has been cut, or has
    /// another size: any write that shows in the data has then overwritten part of it during this call.
    pub(crate) async fn read_unopened(
        session: Arc<Session<Self>>,
        attr: &Attr,
        layout: Layout,
        capability: Capability,
        buffer: &mut IoBuf,
        bytes: Range<u64>,
    ) -> bool {
        let file = Arc::new(Self::new(session, attr.fid));
        let pieces = layout.pieces(bytes).collect::<Vec<_>>();
        file.state.lock().capability.set(capability, Instant::now());
        let layout = &file.layout.get_or_init(|| crate::Layout(layout)).0;
        let unchanged = |(piece, reply): (&Piece, ReadReply)| {
            reply.generation <= layout.generation()
                && reply.object_size == layout.object_size(piece.stripe, attr.size)
        };
        file.scatter(buffer, 0, &pieces).await.is_ok_and(|replies| pieces.iter().zip(replies).all(unchanged))
    }

    /// Reads `pieces` end to end into `buffer` from `at`.
    async fn scatter(
        self: &Arc<Self>,
        buffer: &mut IoBuf,
        at: usize,
        pieces: &[Piece],
    ) -> Result<Vec<ReadReply>> {
        let mut rest = buffer.split_to(buffer.len());
        let mut whole = rest.split_to(at);
        let mut parts: Vec<_> =
            pieces.iter().map(|piece| Some(Bulk::Sink(rest.split_to(piece.span.bytes.len())))).collect();
        let mut reads = Vec::with_capacity(pieces.len());
        for (piece, part) in pieces.iter().zip(&mut parts) {
            reads.push(self.fill_piece(piece, part));
        }
        // Even after an error, all of them: each has part of the buffer.
        let replies = join_all(reads).await;
        for part in parts {
            let Some(Bulk::Sink(part)) = part else {
                return Err(Error::Io("the runtime is shutting down".into()));
            };
            whole.join(part);
        }
        whole.join(rest);
        *buffer = whole;
        replies.into_iter().collect()
    }

    async fn fill_piece(
        self: &Arc<Self>,
        Piece { stripe, span, .. }: &Piece,
        part: &mut Option<Bulk>,
    ) -> Result<ReadReply> {
        let earlier = self.writes_before(&mut self.state.lock(), (*stripe, span.chunk), &span.bytes);
        wait_for(earlier).await;
        let reply = self.fill(*stripe, span, part).await?;
        if let Some(Bulk::Sink(part)) = part {
            part[reply.len..].fill(0);
        }
        Ok(reply)
    }
}
