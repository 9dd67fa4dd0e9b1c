//! Everything that changes objects.
//!
//! A client's write holds its object's lock shared, from after its data is on the disk until it is
//! applied. Truncate, destroy and reclaim hold it exclusively, and so see no chunk change under them.

use std::collections::BTreeSet;
use std::ops::Range;

use sheen_hw::IoBuf;
use sheen_hw::disk::Segment;
use sheen_proto::cell::{CELL, CHUNK, Checksums, Span, cells};
use sheen_proto::oss::ObjectStat;
use sheen_proto::{Epoch, Error, Fid, Result, SessionId, Timestamp};
use sheen_volume::{Order, device_error};
use tokio::time::Instant;

use super::Store;
use super::chunk::{Blocks, Extent};
use super::commit::{Loaded, Origin, Record};
use super::rows::{Object, Parent, chunk_key, object_key};
use super::table::Held;

/// A chunk with more extents than this is rewritten before it takes another write.
const MAX_EXTENTS: usize = 1024;
/// How many chunks one record of a truncate drops.
const CHUNKS_PER_CUT: usize = 256;
/// The most that one client may hold in write-behind for one OST.
const MAX_GRANT_BLOCKS: u64 = (64 << 20) / CELL as u64;

impl Store {
    /// Stores `span`, whose bytes lie in `buffer` as they will in their cells, and were verified.
    pub(crate) async fn write(
        &self,
        (fid, span): (Fid, &Span),
        (origin, epoch): (Origin, Epoch),
        (buffer, checksums): (IoBuf, &Checksums),
    ) -> Result<()> {
        self.check_healthy()?;
        let object = self.objects.load(object_key(fid)).await?;
        if !self.judge(&object.row(), &origin)? {
            return Ok(());
        }
        let chunk = self.load_chunk(&object, fid, span.chunk).await?;
        if chunk.row().extents().len() > MAX_EXTENTS {
            // Whole cells add few extents, and may be what replaces the damage.
            let whole_cells = (span.bytes.start | span.bytes.end).is_multiple_of(CELL);
            match self.rewrite(fid, span.chunk).await {
                Err(Error::Corrupt(_)) if whole_cells => {}
                outcome => drop(outcome?),
            }
        }
        let runs = self.admit(origin.id.session, cells(&span.bytes).len() as u64).await?;
        let extents = Extent::of_write(&span.bytes, checksums, &runs, epoch);
        let record = Record::Write { object: fid, chunk: span.chunk, extents, origin: Some(origin) };
        let loaded = self.place(record, buffer, &span.bytes, &runs).await?;
        let _shared = object.lock.read().await;
        self.commit(loaded).await?;
        self.counters.written_bytes.update(|count| count + span.bytes.len() as u64);
        Ok(())
    }

    /// Writes the data of `record` to `runs`, or else gives them back.
    pub(super) async fn place(
        &self,
        record: Record,
        mut buffer: IoBuf,
        bytes: &Range<usize>,
        runs: &[Blocks],
    ) -> Result<Loaded> {
        // The buffer's last user may have been another file.
        let start = bytes.start % CELL;
        buffer[..start].fill(0);
        buffer[start + bytes.len()..].fill(0);
        let mut at = 0;
        let segments = runs.iter().map(|run| {
            let start = at;
            at += run.clone().count() * CELL;
            Segment { buffer: start..at, disk_offset: self.disk_offset(run.start) }
        });
        let placed = async {
            self.disk.write(buffer.freeze(), segments.collect()).await.map_err(device_error)?;
            self.load(record).await
        };
        placed.await.inspect_err(|_| self.space.release(runs))
    }

    /// Blocks that `session` may take without touching the headroom or another's grant.
    pub(super) fn available_to(&self, session: SessionId) -> u64 {
        self.space.free_blocks().saturating_sub(self.headroom() + self.grants.borrow().of_others(session))
    }

    /// Renews `session`'s grant, and returns it in bytes. What it has `buffered_bytes` under an
    /// earlier, larger grant stays covered.
    pub(crate) fn grant(&self, session: SessionId, buffered_bytes: u64) -> Result<u64> {
        self.sessions.borrow().check_not_fenced(session)?;
        let tight = self.index_room() < self.backing.index.limit_bytes() / 16;
        let blocks = if tight { 0 } else { MAX_GRANT_BLOCKS.min(self.available_to(session) / 16) };
        let mut grants = self.grants.borrow_mut();
        let covered = grants.of(session).min(buffered_bytes.div_ceil(CELL as u64));
        grants.set(session, blocks.max(covered), Instant::now());
        Ok(blocks * CELL as u64)
    }

    /// Sets the size, once for each generation.
    pub(crate) async fn truncate(
        &self,
        fid: Fid,
        parent: Parent,
        size: u64,
        generation: u32,
    ) -> Result<ObjectStat> {
        let object = self.objects.load(object_key(fid)).await?;
        let _exclusive = object.lock.write().await;
        let due = generation > object.row().generation && object.row().destroyed_until.is_none();
        if due {
            if *object.row() == Object::default() && self.index_room() == 0 {
                return Err(Error::NoSpace);
            }
            self.cut(&object, fid, size, Some((parent, generation))).await?;
        }
        self.check_healthy().map(|()| object.row().stat)
    }

    pub(crate) async fn destroy(&self, fid: Fid, until: Timestamp) -> Result<()> {
        let object = self.objects.load(object_key(fid)).await?;
        let _exclusive = object.lock.write().await;
        // The tombstone of an object that is not here frees nothing, so it must not crowd out writers.
        let absent = *object.row() == Object::default();
        if absent && self.index_room() < self.backing.index.limit_bytes() / 2 {
            return if until < self.tombstone_cutoff() { Ok(()) } else { Err(Error::NoSpace) };
        }
        self.commit(self.load(Record::Destroy { object: fid, until }).await?).await?;
        let has_data = object.row().stat.size > 0;
        if has_data { self.cut(&object, fid, 0, None).await } else { Ok(()) }
    }

    /// Drops the data past `size` from the end down, a bounded step at a time. A crash leaves the
    /// object at some size in between, and the MDS asks again.
    async fn cut(
        &self,
        object: &Held<Object>,
        fid: Fid,
        size: u64,
        completes: Option<(Parent, u32)>,
    ) -> Result<()> {
        loop {
            let (first, end) = (size / CHUNK as u64, object.row().stat.size.div_ceil(CHUNK as u64));
            let doomed = chunk_key(fid, first)..chunk_key(fid, end.max(first));
            // The cache first: a row that leaves it meanwhile is in the index by then.
            let mut keys = BTreeSet::from_iter(self.chunks.cached_keys(doomed.clone(), CHUNKS_PER_CUT));
            keys.extend(
                self.backing
                    .scan(doomed, Order::Descending, CHUNKS_PER_CUT)
                    .await?
                    .into_iter()
                    .map(|row| row.0),
            );
            let numbers = keys.iter().rev().take(CHUNKS_PER_CUT).map(|key| {
                let mut fields = key.fields();
                fields.fid().and_then(|_| fields.u64())
            });
            let chunks = numbers.collect::<Result<Vec<_>>>()?;
            let step = chunks
                .get(CHUNKS_PER_CUT - 1)
                .filter(|lowest| **lowest > first)
                .map(|lowest| lowest * CHUNK as u64);
            let completes = completes.filter(|_| step.is_none());
            self.commit(
                self.load(Record::Cut { object: fid, size: step.unwrap_or(size), chunks, completes }).await?,
            )
            .await?;
            if step.is_none() {
                return Ok(());
            }
        }
    }

    pub(crate) async fn fence(&self, session: SessionId) -> Result<()> {
        self.commit(self.load(Record::Fence { session }).await?).await
    }
}
