//! Writing mapped pages to a file that other clients may be writing too.
//!
//! Each piece goes by itself, with a mask of the bytes that have changed. The OST merges it with what it has.

use std::sync::Arc;

use bytes::Bytes;
use sheen_proto::checksum_block::Span;
use sheen_proto::oss::{MAX_MASKED, Mask, WriteMode};
use sheen_proto::{Error, Result, Timestamp};

use super::OpenFile;
use super::objects::ChunkWrite;
use super::state::write_behind::Launch;

struct Patch {
    stripe: u16,
    span: Span,
    data: Bytes,
    mode: WriteMode,
    stamp: Timestamp,
}

impl OpenFile {
    /// Starts writing the bytes of `data` that differ from `old`. They lie within the file in `generation`.
    pub(super) async fn patch(
        self: &Arc<Self>,
        data: &[u8],
        old: Option<&[u8]>,
        offset: u64,
        generation: u32,
    ) {
        let steps = (offset..offset + data.len() as u64).step_by(MAX_MASKED);
        let end = offset + data.len() as u64;
        let mut done = 0;
        for piece in steps.flat_map(|start| self.layout().pieces(start..end.min(start + MAX_MASKED as u64))) {
            let place = done..done + piece.span.bytes.len();
            done = place.end;
            let new = &data[place.clone()];
            let mask = old.map(|old| Mask::of_changes(&old[place], new));
            if mask.as_ref().is_some_and(Mask::is_empty) {
                continue;
            }
            let account = self.session.ost(self.layout().object(piece.stripe).0);
            let mut buffer = self.session.write_buffer(&account, new.len()).await;
            buffer[..new.len()].copy_from_slice(new);

            let chunk = (piece.stripe, piece.span.chunk);
            let mut state = self.state.lock();
            state.blocks.remove(chunk);
            state.size.note_sparse();
            self.send(&mut state, chunk);
            let patch = Patch {
                stripe: piece.stripe,
                span: piece.span.clone(),
                data: buffer.freeze().slice(..new.len()),
                mode: mask.map_or(WriteMode::Staged, WriteMode::Masked),
                stamp: self.note_change(&mut state),
            };
            let file = self.clone();
            let counted = account.buffers.clone();
            self.launch(&mut state, chunk, piece.span.bytes, Launch::default(), async move {
                let _counted = counted;
                file.store_patch(patch, generation).await
            });
        }
    }

    /// After a truncate, only what still lies within the file is written.
    async fn store_patch(&self, mut patch: Patch, mut generation: u32) -> Result<()> {
        while !patch.data.is_empty() {
            let start = patch.span.bytes.start;
            let write = ChunkWrite {
                chunk: (patch.stripe, patch.span.chunk),
                ranges: std::iter::once(start..start + patch.data.len()).collect(),
                data: patch.data.clone(),
                mode: patch.mode.clone(),
                stamp: patch.stamp,
                generation: Some(generation),
            };
            match self.store(write).await {
                Err(Error::StaleCapability) => generation = self.state.lock().capability.generation(),
                outcome => return outcome,
            }
            let object_size = self.layout().object_size(patch.stripe, self.stored().await?.size);
            let object_start = patch.span.object_end() - patch.span.bytes.len() as u64;
            patch.data.truncate(object_size.saturating_sub(object_start).try_into().unwrap_or(usize::MAX));
        }
        Ok(())
    }
}
