//! Growing a file without writing, punching holes in it, and finding them.

use std::ops::Range;
use std::sync::Arc;

use futures_util::future::{join_all, try_join_all};
use sheen_proto::capability::{Access, Capability};
use sheen_proto::inode::MAX_FILE_SIZE;
use sheen_proto::oss::{Seek, Sought};
use sheen_proto::{Error, Result, oss};

use super::OpenFile;
use super::objects::id_for;

impl OpenFile {
    /// Makes a hole of `bytes`, and the file at least `size` long. It must be run to its end.
    pub(super) async fn punch(self: &Arc<Self>, bytes: Range<u64>, size: u64) -> Result<()> {
        if bytes.end.max(size) > MAX_FILE_SIZE {
            return Err(Error::TooLarge);
        }
        let _writing = self.begin_write().await?;
        // Exclusively, so that no read brings back into the cache what is about to go.
        let _gate = self.gate.write().await;
        let failures = self.state.lock().failures.count();
        let clear = |data: &mut [u8]| {
            let [start, end] =
                [bytes.start, bytes.end].map(|at| data.len().min(at.try_into().unwrap_or(usize::MAX)));
            data[start..end].fill(0);
        };
        let small = self.change_small(size, clear).await?;
        self.write_back().await;
        if small {
            return self.failure_since(failures).map_or(Ok(()), |(_, error)| Err(error));
        }
        let stamp = {
            let mut state = self.state.lock();
            state.blocks.clear();
            state.size.note_sparse();
            state.writes.note_event();
            self.note_change(&mut state)
        };
        let punch = async |stripe| {
            let [start, mut end, size] =
                [bytes.start, bytes.end, size].map(|at| self.layout().object_size(stripe, at));
            let numbers = self.session.ost(self.layout().object(stripe).0).numbers.clone();
            let mut grown = size == 0;
            while start < end || !grown {
                let ticket = numbers.take();
                let request = |capability: Capability| oss::Punch {
                    id: id_for(&ticket, &capability),
                    capability,
                    stripe,
                    bytes: start..end,
                    size,
                    stamp,
                };
                end = self.call(stripe, Access::Write, &mut None, request).await?;
                grown = true;
            }
            Ok(())
        };
        let outcome: Result<()> =
            join_all((0..self.layout().stripe_count()).map(punch)).await.into_iter().collect();
        let mut state = self.state.lock();
        state.writes.note_event();
        match outcome {
            Ok(()) => state.size.grow_to(size),
            Err(_) => state.size.forget(),
        }
        outcome
    }

    pub(super) async fn seek(self: &Arc<Self>, mut from: u64, what: Seek) -> Result<Option<u64>> {
        self.until_resumed().await?;
        // The kernel does not write its pages back before it asks.
        self.flush_mapping().await;
        let _gate = self.begin_read().await?;
        if let Some(size) = self.small_data().await?.map(|data| data.len() as u64) {
            return Ok((from < size).then_some(if what == Seek::Data { from } else { size }));
        }
        self.write_back().await;
        let size = self.size().await?;
        let layout = self.layout();
        if from >= size {
            return Ok(None);
        }
        while from < size {
            let ask = async |stripe| {
                let from = layout.object_size(stripe, from);
                let request = |capability| oss::Search { capability, stripe, from, what };
                let Sought { offset, found } = self.call(stripe, Access::Read, &mut None, request).await?;
                let in_file = (offset < layout.object_size(stripe, size))
                    .then(|| layout.file_size(stripe, offset + 1) - 1);
                Result::<_>::Ok(in_file.map_or((size, false), |offset| (offset, found)))
            };
            // No stripe has it before the lowest answer.
            match try_join_all((0..layout.stripe_count()).map(ask)).await?.into_iter().min() {
                Some((offset, true)) => return Ok(Some(offset)),
                nearest => from = nearest.map_or(size, |(offset, _)| offset),
            }
        }
        Ok((what == Seek::Hole).then_some(size))
    }
}
