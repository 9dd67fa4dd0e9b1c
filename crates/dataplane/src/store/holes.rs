//! Punching holes in an object, and finding where its data and its holes begin.

use std::ops::Range;

use sheen_proto::cell::{CELL, CHUNK, Span};
use sheen_proto::oss::{Seek, Sought};
use sheen_proto::{Error, Fid, Result, SessionId};
use sheen_volume::{Key, Order};

use super::Store;
use super::commit::{Origin, Record};
use super::rows::{Object, chunk_key, object_key};

/// How many chunks one record drops, and one search looks at.
pub(super) const CHUNKS_PER_STEP: usize = 256;

impl Store {
    /// A step's worth of the chunks that may hold data within `bytes`.
    pub(super) async fn chunks_in(&self, fid: Fid, bytes: &Range<u64>, order: Order) -> Result<Vec<u64>> {
        let (first, end) = (bytes.start / CHUNK as u64, bytes.end.div_ceil(CHUNK as u64));
        let number = |key: Key| {
            let mut fields = key.fields();
            fields.fid().and_then(|_| fields.u64())
        };
        let keys =
            self.chunks.keys(chunk_key(fid, first)..chunk_key(fid, end.max(first)), order, CHUNKS_PER_STEP);
        keys.await?.into_iter().map(number).collect()
    }

    /// The chunks of the last step's worth of `bytes`, and where that step starts.
    pub(super) async fn last_step(&self, fid: Fid, bytes: &Range<u64>) -> Result<(Vec<u64>, u64)> {
        let chunks = self.chunks_in(fid, bytes, Order::Descending).await?;
        let start = chunks.get(CHUNKS_PER_STEP - 1).map_or(0, |lowest| lowest * CHUNK as u64);
        Ok((chunks, start.max(bytes.start)))
    }

    /// Drops the last step's worth of `bytes`, grows the object to `size`, and returns where the rest ends.
    pub(crate) async fn punch(&self, fid: Fid, bytes: Range<u64>, size: u64, origin: Origin) -> Result<u64> {
        self.check_healthy()?;
        let object = self.objects.load(object_key(fid)).await?;
        let _exclusive = object.lock.write().await;
        if !self.judge(&object.row(), &origin)? {
            // How far the first copy got is not known, and doing it again is harmless within one call.
            return Ok(bytes.end);
        }
        if *object.row() == Object::default() && self.index_room() == 0 {
            return Err(Error::NoSpace);
        }
        let (chunks, start) = self.last_step(fid, &bytes).await?;
        let record = Record::Punch { object: fid, bytes: start..bytes.end, chunks, size, origin };
        self.commit(self.load(record).await?).await.map(|()| start)
    }

    pub(crate) async fn seek(&self, session: SessionId, fid: Fid, from: u64, what: Seek) -> Result<Sought> {
        let object = self.readable(Some(session), fid).await?;
        let numbers = match what {
            Seek::Data => self.chunks_in(fid, &(from..u64::MAX), Order::Ascending).await?,
            Seek::Hole => (from / CHUNK as u64..).take(CHUNKS_PER_STEP).collect(),
        };
        for &number in &numbers {
            let (chunk, base) = (self.load_chunk(&object, fid, number).await?, number * CHUNK as u64);
            let start = Span::starting_at(from.max(base), 1).bytes.start;
            if let Some(cell) = chunk.row().find(start / CELL, what) {
                return Ok(Sought { offset: base + start.max(cell * CELL) as u64, found: true });
            }
        }
        let offset = numbers.get(CHUNKS_PER_STEP - 1).map_or(u64::MAX, |last| (last + 1) * CHUNK as u64);
        Ok(Sought { offset, found: false })
    }
}
