//! Taking data from one replica and writing it again. Only a head does this.

use std::ops::Range;
use std::rc::Rc;

use bytes::Bytes;
use sheen_hw::IoBuf;
use sheen_proto::checksum_block::{CHECKSUM_BLOCK, CHUNK, Checksums, checksum_blocks};
use sheen_proto::oss::Mask;
use sheen_proto::scrub::Cursor;
use sheen_proto::{Error, Result};
use tokio::time::Instant;

use super::Term;
use super::link::Link;
use super::peer::{Hop, ReadImage};
use crate::store::runs::{Run, Tag, select, within};
use crate::store::{EpochStamp, Footprint, Image, Op, Origin, Source, Step};
use crate::transfer::seal;

/// The most holes in one operation.
const MAX_HOLES: usize = 256;

/// Another replica, or else this one.
pub(super) type Place<'a> = Option<&'a Link>;

impl Term {
    /// Every replica of the chain, this one first.
    pub(super) fn members(&self) -> impl Iterator<Item = Place<'_>> + Clone {
        [None].into_iter().chain(self.links.values().map(|link| Some(&**link)))
    }

    pub(super) async fn image(&self, from: Place<'_>, chunk: Cursor, bytes: &Range<usize>) -> Result<Image> {
        let Some(link) = from else {
            return self
                .site
                .store
                .image(chunk, bytes.clone())
                .await
                .map_err(|cause| self.site.unreadable(cause));
        };
        let image = self.call(link, ReadImage { chunk, bytes: bytes.clone() }).await?;
        Some(image)
            .filter(|image| image.is_sound(bytes))
            .ok_or(Error::Io("a replica sent an impossible image".into()))
    }

    /// The first replica's image, with what is damaged in it taken from the others.
    pub(super) async fn best_image(
        &self,
        mut from: impl Iterator<Item = Place<'_>>,
        chunk: Cursor,
        bytes: &Range<usize>,
    ) -> Result<Image> {
        let mut image = self.image(from.next().flatten(), chunk, bytes).await?;
        while let Some(other) = from.next().filter(|_| image.is_damaged()) {
            image.patch(&self.image(other, chunk, bytes).await?);
        }
        Ok(image)
    }

    /// The operation that writes `runs` of `image`, which take at most a chunk's worth of blocks, and its buffer.
    pub(super) async fn write_of(
        &self,
        at: Cursor,
        image: &Image,
        runs: Vec<Run>,
        holes: Vec<Range<usize>>,
        source: Source,
    ) -> (Op, Bytes) {
        let (object, chunk) = at;
        let pieces =
            runs.into_iter().map(|run| (run.clone(), Checksums::of(run.bytes.start, image.data(&run.bytes))));
        let op = Op::Write { object, chunk, pieces: pieces.collect(), holes, source };
        let len = op.payload().end.next_multiple_of(CHECKSUM_BLOCK);
        let mut buffer =
            if self.is_alone() { IoBuf::zeroed(len) } else { self.site.buffers.repairs.alloc(len).await };
        for ((run, _), place) in op.pieces().iter().zip(op.places()) {
            buffer[place].copy_from_slice(image.data(&run.bytes));
        }
        let data = seal(&op, buffer);
        (op, data)
    }

    pub(super) async fn give(&self, to: Place<'_>, step: Step, op: &Rc<Op>, data: &Bytes) -> Result<()> {
        match to {
            Some(link) => self.pass(link, Hop::Last, step, op, data).await,
            None => self.follow(step, op, data).await,
        }
    }

    /// Makes a repair on one replica. The caller has claimed what it changes.
    pub(super) async fn repair(&self, to: Place<'_>, op: Op, data: Bytes) -> Result<()> {
        self.within_window().await?;
        let step =
            self.open_step(EpochStamp { epoch: self.site.node.cluster.epoch(), ..EpochStamp::default() });
        let outcome = self.give(to, step, &Rc::new(op), &data).await;
        self.close_step(step).and(outcome)
    }

    /// Makes `ranges` of a claimed chunk on one replica as `image` has them.
    pub(super) async fn copy(
        &self,
        to: Place<'_>,
        at: Cursor,
        image: &Image,
        ranges: &[Range<usize>],
    ) -> Result<()> {
        let mut runs: Vec<_> = ranges.iter().flat_map(|bytes| within(&image.runs, bytes)).collect();
        let wanted =
            |bytes: &Range<usize>| Run { bytes: bytes.clone(), tag: Tag::LOST, epoch: Default::default() };
        let mut holes = select(&ranges.iter().map(wanted).collect::<Vec<_>>(), &runs, |_, tag| tag.is_none());
        while !runs.is_empty() || !holes.is_empty() {
            let blocks = runs.iter().scan(0, |blocks, run| {
                *blocks += checksum_blocks(&run.bytes).len();
                Some(*blocks)
            });
            let count = blocks.take_while(|blocks| *blocks <= CHUNK / CHECKSUM_BLOCK).count();
            let some_runs = runs.drain(..count).collect();
            let some_holes = holes.drain(..holes.len().min(MAX_HOLES)).collect();
            let (op, data) = self.write_of(at, image, some_runs, some_holes, Source::Repair).await;
            self.repair(to, op, data).await?;
        }
        Ok(())
    }

    pub(super) async fn consolidate_if_shredded(&self, at: Cursor) -> Result<()> {
        if self.site.store.shreds(at).await.is_ok_and(|shreds| shreds.is_some()) {
            Box::pin(self.consolidate(at)).await?;
        }
        Ok(())
    }

    /// Writes a chunk over with its own data, in one extent, if it has too many. The snapshots keep the old ones.
    async fn consolidate(&self, at: Cursor) -> Result<()> {
        let (object, chunk) = at;
        let store = &self.site.store;
        let lock_range = self.lock_range(Footprint::in_chunk(object, chunk, Some(0..CHUNK))).await;
        let (Some(bytes), row) = (store.shreds(at).await?, store.row(object).await?) else { return Ok(()) };
        let image = self.best_image(self.members(), at, &bytes).await?;
        let ticket = self.own_writes.take();
        let Some(parent) = row.parent.filter(|_| !image.is_damaged()) else { return Ok(()) };
        let origin = Origin { id: ticket.id(), parent, generation: u32::MAX, stamp: row.stat.stamp };
        let run =
            Run { bytes, tag: Tag::new(self.site.node.env.random()), epoch: lock_range.epoch_stamp.epoch };
        let (op, data) = self.write_of(at, &image, vec![run], Vec::new(), Source::Staged(origin)).await;
        match self.decide(op, data, lock_range.epoch_stamp, || Ok(())).await {
            // The client's own write may have a grant.
            Err(Error::NoSpace) => Ok(()),
            outcome => outcome.map(drop),
        }
    }

    /// Makes a client's write of one piece, but leaves the bytes that `mask` does not select as they are. As
    /// separate writes, each run of selected bytes would take a block.
    pub(crate) async fn merge(
        &self,
        op: Op,
        data: Bytes,
        mask: &Mask,
        allowed: impl Fn() -> Result<()>,
    ) -> Result<bool> {
        let (&Op::Write { object, chunk, source, .. }, [(run, _)]) = (&op, op.pieces()) else {
            return Err(Error::invalid("a masked write has one part"));
        };
        let at = (object, chunk);
        self.consolidate_if_shredded(at).await?;
        let lock_range = self.lock_range(Footprint::in_chunk(object, chunk, Some(run.bytes.clone()))).await;
        let mut image = self.best_image(self.members(), at, &run.bytes).await?;
        if image.is_damaged() {
            return Err(Error::Corrupt("in data that no replica had intact".into()));
        }
        image.overlay(&data[op.payload()], mask);
        let (merged, merged_data) = self.write_of(at, &image, vec![run.clone()], Vec::new(), source).await;
        self.decide(merged, merged_data, lock_range.epoch_stamp, allowed).await
    }

    /// Runs background `work`, and rests as long afterwards if clients were busy meanwhile.
    pub(super) async fn paced<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let began = Instant::now();
        let traffic = self.site.store.traffic();
        let outcome = work.await?;
        if self.site.store.traffic() != traffic {
            self.pause(began.elapsed().min(std::time::Duration::from_secs(1))).await?;
        }
        Ok(outcome)
    }
}
