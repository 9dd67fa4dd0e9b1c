//! Everything that changes objects: whether an operation is due, the room for it, and making it.
//!
//! A write holds its object's lock shared, from after its data is on the disk until it is applied.
//! Truncate, punch, destroy and reclaim hold it exclusively, and so see no chunk change under them.

use std::ops::Range;

use bytes::Bytes;
use sheen_hw::disk::Segment;
use sheen_proto::checksum_block::CHECKSUM_BLOCK;
use sheen_proto::oss::Parent;
use sheen_proto::{Epoch, Error, Fid, RequestId, Result, SessionId};
use sheen_volume::device_error;
use tokio::time::Instant;

use super::Store;
use super::admission::Taker;
use super::chunk::Extent;
use super::commit::Loaded;
use super::op::{EpochStamp, Op, Step};
use super::record::{Entry, Record};
use super::rows::Object;
use super::space::Room;
use super::table::Held;
use super::tail::Note;

/// A chunk with more extents than this is rewritten before it takes another write.
const MAX_EXTENTS: usize = 1024;
/// Snapshots can keep a rewrite from joining extents. With this many, the head writes the chunk anew.
const SHREDDED: usize = 2 * MAX_EXTENTS;

impl Store {
    /// Whether the request behind `op` has yet to be applied, and its session may still write.
    pub(crate) fn is_new(&self, op: &Op) -> Result<bool> {
        op.origin().map_or(Ok(true), |origin| self.sessions.borrow().is_new(origin.id))
    }

    /// Where the punch that request `id` made began.
    pub(crate) fn reach_of(&self, id: RequestId) -> Option<u64> {
        self.sessions.borrow().reach_of(id)
    }

    /// The head's decision: whether `op` is to be made, rather than refused or taken for a duplicate.
    /// Nothing that overlaps it may be under way.
    pub(crate) async fn is_due(&self, op: &Op, epoch_stamp: EpochStamp) -> Result<bool> {
        self.check_healthy()?;
        let (Op::Write { object, .. }
        | Op::Punch { object, .. }
        | Op::Truncate { object, .. }
        | Op::Cut { object, .. }
        | Op::Destroy { object, .. }) = op
        else {
            return Ok(true);
        };
        let row = self.row(*object).await?;
        let absent = row == Object::default();
        match op {
            _ if !self.is_new(op)? => Ok(false),
            // Under a snapshot even deleting takes rows, and the index must keep the room to prune.
            _ if epoch_stamp.newest > Epoch(0) && !absent && self.is_overfull().await? => Err(Error::NoSpace),
            _ => self.admission.is_due(op, &row, self.usage(), || self.tombstone_cutoff()),
        }
    }

    async fn is_overfull(&self) -> Result<bool> {
        let over = || self.admission.is_overfull(self.usage());
        if over() {
            // What is not stored yet is only an upper estimate.
            Box::pin(self.checkpoint()).await?;
        }
        Ok(over())
    }

    /// The bytes from a chunk's first extent to its last, if it has too many.
    pub(crate) async fn shreds(&self, at: sheen_proto::scrub::Cursor) -> Result<Option<Range<usize>>> {
        self.with_chunk(at, |chunk| match chunk.extents() {
            all @ [first, .., last] if all.len() > SHREDDED => Some(first.live.start..last.live.end),
            _ => None,
        })
        .await
    }

    /// Sets aside the blocks that `op` needs.
    pub(crate) async fn make_room(&self, op: &Op, taker: Taker) -> Result<Room<'_>> {
        let &Op::Write { object: fid, chunk: number, ref pieces, .. } = op else {
            return self.space.allocate(0).await;
        };
        let object = self.objects.load(fid).await?;
        if fid.ver == 0
            && self.objects.load_chunk(&object, fid, number).await?.row().extents().len() > MAX_EXTENTS
        {
            // Whole checksum blocks add few extents, and may be what replaces the damage. So may another replica.
            let harmless = self.floor().term > 0
                || pieces
                    .iter()
                    .all(|(run, _)| (run.bytes.start | run.bytes.end).is_multiple_of(CHECKSUM_BLOCK));
            match self.rewrite(fid, number).await {
                Err(Error::Corrupt(_)) if harmless => {}
                outcome => drop(outcome?),
            }
        }
        self.admit(taker, op.payload().end.div_ceil(CHECKSUM_BLOCK) as u64).await
    }

    /// Makes `op` durably, whatever the state. `data` is its whole buffer, verified, with zeros
    /// between the pieces. It must be run to its end.
    pub(crate) async fn perform(
        &self,
        op: &Op,
        epoch_stamp: EpochStamp,
        step: Option<Step>,
        data: Bytes,
        room: Room<'_>,
    ) -> Result<()> {
        let note = |whole| step.map(|step| Note { step, logged_op: op.logged_op(), whole });
        // A repair preserves nothing, since the snapshot versions are repaired too.
        let epoch_stamp =
            if op.is_repair() { EpochStamp { newest: Epoch(0), ..epoch_stamp } } else { epoch_stamp };
        let commit = async |record, whole| {
            self.commit(self.load(Entry { record, epoch_stamp, note: note(whole) }).await?).await
        };
        let load = |object| self.objects.load(object);
        match *op {
            Op::Write { object, chunk, ref pieces, ref holes, source } => {
                let mut unused = room.runs().into();
                let extents =
                    pieces.iter().flat_map(|(run, checksums)| Extent::of_write(run, checksums, &mut unused));
                let record =
                    Record::Write { object, chunk, extents: extents.collect(), holes: holes.clone(), source };
                let held = load(object).await?;
                let loaded = self.place(Entry { record, epoch_stamp, note: note(true) }, data, room).await?;
                let _shared = held.lock.read().await;
                self.commit(loaded).await?;
                let counter = if source.origin().is_some() {
                    &self.counters.written_bytes
                } else {
                    &self.counters.restored_bytes
                };
                counter.update(|count| {
                    count + pieces.iter().map(|(run, _)| run.bytes.len() as u64).sum::<u64>()
                });
                Ok(())
            }
            Op::Punch { object, ref bytes, size, origin } => {
                let held = load(object).await?;
                let mut end = bytes.end;
                let _exclusive = held.lock.write().await;
                loop {
                    let (chunks, start) = self.last_step(object, &(bytes.start..end)).await?;
                    commit(
                        Record::Punch { object, bytes: start..end, chunks, size, origin },
                        start == bytes.start,
                    )
                    .await?;
                    if start == bytes.start {
                        return Ok(());
                    }
                    end = start;
                }
            }
            Op::Truncate { object, parent, size, generation } => {
                let held = load(object).await?;
                let _exclusive = held.lock.write().await;
                self.cut(object, &held, size, Some((parent, generation)), &commit).await
            }
            Op::Cut { object, size, .. } => {
                let held = load(object).await?;
                let _exclusive = held.lock.write().await;
                self.cut(object, &held, size, None, &commit).await
            }
            Op::Destroy { object, until } => commit(Record::Destroy { object, until }, true).await,
            Op::Restore { object, ref row } => {
                let held = load(object).await?;
                let _exclusive = held.lock.write().await;
                if object.ver == 0 && held.row().end() > row.end() {
                    self.cut(object, &held, row.end(), None, async |record, _| commit(record, false).await)
                        .await?;
                }
                commit(Record::Restore { object, row: row.clone() }, true).await
            }
            Op::Fence { session } => commit(Record::Fence { session }, true).await,
            Op::ClearSessions => commit(Record::ClearSessions, true).await,
            Op::MergeSessions(ref news) => commit(Record::MergeSessions(news.clone()), true).await,
        }
    }

    /// Writes the data of `entry` to `room`.
    pub(super) async fn place(&self, entry: Entry, data: Bytes, room: Room<'_>) -> Result<Loaded> {
        let mut at = 0;
        let segments = room.runs().into_iter().map(|run| {
            let start = at;
            at += run.clone().count() * CHECKSUM_BLOCK;
            Segment { buffer: start..at, disk_offset: self.disk_offset(run.start) }
        });
        self.watchdog().watch(self.disk.write(data, segments.collect())).await.map_err(device_error)?;
        self.load(entry).await.inspect(|_| room.keep())
    }

    /// Drops the data past `size` from the end down, a bounded step at a time. A crash leaves the
    /// object at some size in between, and the MDS asks again.
    async fn cut(
        &self,
        object: Fid,
        held: &Held<Object>,
        size: u64,
        completes: Option<(Parent, u32)>,
        commit: impl AsyncFn(Record, bool) -> Result<()>,
    ) -> Result<()> {
        loop {
            let doomed = size..held.row().end();
            let (chunks, start) = self.last_step(object, &doomed).await?;
            let completes = completes.filter(|_| start == size);
            commit(Record::Cut { object, size: start, chunks, completes }, start == size).await?;
            if start == size {
                return Ok(());
            }
        }
    }

    /// The chunks of the last step's worth of `bytes`, and where that step starts.
    pub(crate) async fn last_step(&self, fid: Fid, bytes: &Range<u64>) -> Result<(Vec<u64>, u64)> {
        self.objects.last_step(fid, bytes).await
    }

    /// Renews `session`'s grant, and returns it in bytes.
    pub(crate) fn grant(&self, session: SessionId, buffered_bytes: u64) -> Result<u64> {
        self.sessions.borrow().check_not_fenced(session)?;
        Ok(self.admission.grant(session, buffered_bytes, self.usage(), Instant::now()))
    }

    /// The operations that give another replica all that this one knows of sessions. There is at least one.
    pub(crate) fn export_sessions(&self) -> Vec<Op> {
        let news = self.sessions.borrow().export();
        news.chunks(32).chain([&[][..]]).map(|news| Op::MergeSessions(news.to_vec())).collect()
    }
}
