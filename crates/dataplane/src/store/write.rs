//! Everything that changes objects.
//!
//! A client's write holds its object's lock shared, from after its data is on the disk until it is
//! applied. Truncate, punch, destroy and reclaim hold it exclusively, and so see no chunk change under them.

use std::ops::Range;

use sheen_hw::IoBuf;
use sheen_hw::disk::Segment;
use sheen_proto::cell::{CELL, packed};
use sheen_proto::oss::{ObjectStat, Part};
use sheen_proto::{Epoch, Error, Fid, Result, SessionId, Timestamp};
use sheen_volume::device_error;
use tokio::time::Instant;

use super::Store;
use super::chunk::{Blocks, Extent};
use super::commit::{Loaded, Origin, Record};
use super::rows::{Object, Parent, object_key};
use super::table::Held;

/// A chunk with more extents than this is rewritten before it takes another write.
const MAX_EXTENTS: usize = 1024;
/// The most that one client may hold in write-behind for one OST.
const MAX_GRANT_BLOCKS: u64 = (64 << 20) / CELL as u64;

impl Store {
    /// Stores `parts` of a chunk, which lie packed in `buffer`, and were verified.
    pub(crate) async fn write(
        &self,
        (fid, number): (Fid, u64),
        (origin, epoch): (Origin, Epoch),
        (buffer, parts): (IoBuf, &[Part]),
    ) -> Result<()> {
        self.check_healthy()?;
        let object = self.objects.load(object_key(fid)).await?;
        if !self.judge(&object.row(), &origin)? {
            return Ok(());
        }
        let chunk = self.load_chunk(&object, fid, number).await?;
        if chunk.row().extents().len() > MAX_EXTENTS {
            // Whole cells add few extents, and may be what replaces the damage.
            let whole_cells =
                parts.iter().all(|part| (part.bytes.start | part.bytes.end).is_multiple_of(CELL));
            match self.rewrite(fid, number).await {
                Err(Error::Corrupt(_)) if whole_cells => {}
                outcome => drop(outcome?),
            }
        }
        let runs = self.admit(origin.id.session, (buffer.len() / CELL) as u64).await?;
        let mut unused = runs.clone().into();
        let extents =
            parts.iter().flat_map(|part| Extent::of_write(&part.bytes, &part.checksums, &mut unused, epoch));
        let record =
            Record::Write { object: fid, chunk: number, extents: extents.collect(), origin: Some(origin) };
        let loaded = self.place(record, buffer, parts.iter().map(|part| &part.bytes), &runs).await?;
        let _shared = object.lock.read().await;
        self.commit(loaded).await?;
        self.counters
            .written_bytes
            .update(|count| count + parts.iter().map(|part| part.bytes.len() as u64).sum::<u64>());
        Ok(())
    }

    /// Writes the data of `record` to `runs`, or else gives them back.
    pub(super) async fn place(
        &self,
        record: Record,
        mut buffer: IoBuf,
        ranges: impl IntoIterator<Item = &Range<usize>>,
        runs: &[Blocks],
    ) -> Result<Loaded> {
        // The buffer's last user may have been another file.
        let mut filled_to = 0;
        for data in packed(ranges) {
            buffer[filled_to..data.start].fill(0);
            filled_to = data.end;
        }
        buffer[filled_to..].fill(0);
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
            let doomed = size..object.row().stat.size;
            let (chunks, start) = self.last_step(fid, &doomed).await?;
            let completes = completes.filter(|_| start == size);
            self.commit(self.load(Record::Cut { object: fid, size: start, chunks, completes }).await?)
                .await?;
            if start == size {
                return Ok(());
            }
        }
    }

    pub(crate) async fn fence(&self, session: SessionId) -> Result<()> {
        self.commit(self.load(Record::Fence { session }).await?).await
    }
}
