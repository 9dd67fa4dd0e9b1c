//! Where one chunk of an object lies on the disk. No I/O.
//!
//! A write takes one disk block for each checksum block that it touches, and its bytes keep their place
//! within the checksum block. So a block belongs to one checksum block of one chunk, and only that chunk's extents can
//! refer to it: those of the live chunk, and of its snapshot versions.

use std::collections::{BTreeSet, VecDeque};
use std::ops::Range;

use serde::{Deserialize, Serialize};
use sheen_proto::Epoch;
use sheen_proto::checksum_block::{CHECKSUM_BLOCK, CHUNK, Checksums, checksum_blocks, intersect};
use sheen_proto::oss::Seek;
use sheen_volume::Stored;

use super::runs::{Run, Tag, joined};

/// This many needless extents are as bad as one wasted block.
const EXTENTS_PER_BLOCK: usize = 32;

/// Numbers of blocks of the data region.
pub(crate) type Blocks = Range<u64>;

/// What is left of one write, in consecutive blocks. Offsets are from the start of the chunk.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Extent {
    /// The bytes that nothing has overwritten.
    pub(crate) live: Range<usize>,
    /// The bytes that the checksums cover: `live`, and whatever else was written in its first and last checksum block.
    pub(crate) stored: Range<usize>,
    pub(crate) first_block: u64,
    pub(crate) checksums: Checksums,
    /// Only later snapshots hold it.
    pub(crate) epoch: Epoch,
    pub(crate) tag: Tag,
    /// The journal batch that made it.
    pub(crate) version: u64,
}

/// Disjoint extents in order. What they leave out is a hole.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Chunk {
    extents: Vec<Extent>,
    /// Of a live chunk, the epoch of its last change. No snapshot version of it is newer.
    pub(super) changed: Epoch,
    /// Of a snapshot version, the newest snapshot that pins it.
    pub(super) pinned_by: Epoch,
}

impl Stored for Chunk {}

/// Blocks that a row refers to no more.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Freed {
    pub(crate) blocks: Blocks,
    pub(crate) version: u64,
}

/// What changes of chunks have done to the number of rows that refer to each block.
#[derive(Default)]
pub(crate) struct References {
    pub(crate) dropped: Vec<Freed>,
    /// Blocks that a snapshot version has come to share with the live chunk.
    pub(crate) shared: Vec<u64>,
    /// How many blocks have left the chunks that were changed, for a snapshot version or for good.
    pub(crate) departed: u64,
}

/// What a batch did to the data region.
#[derive(Default)]
pub(super) struct Effects {
    pub(super) written: Vec<Blocks>,
    pub(super) references: References,
}

/// A snapshot version, which takes what is replaced if that is older than this snapshot.
pub(crate) type Heir<'a> = Option<(&'a mut Chunk, Epoch)>;

impl Extent {
    /// The extents of a write of `bytes`, which takes a block for each of its checksum blocks from the front of `runs`.
    pub(crate) fn of_write(
        &Run { ref bytes, tag, epoch }: &Run,
        checksums: &Checksums,
        runs: &mut VecDeque<Blocks>,
    ) -> Vec<Self> {
        let mut extents = Vec::new();
        let mut sums = &checksums.0[..];
        let mut first = bytes.start / CHECKSUM_BLOCK;
        while !sums.is_empty() {
            let run = runs.pop_front().expect("a block for each cell");
            let (taken, rest) = sums.split_at(sums.len().min(run.clone().count()));
            let live = intersect(bytes, &(first * CHECKSUM_BLOCK..(first + taken.len()) * CHECKSUM_BLOCK));
            let checksums = Checksums(taken.to_vec());
            extents.push(Self {
                stored: live.clone(),
                live,
                first_block: run.start,
                checksums,
                epoch,
                tag,
                version: 0,
            });
            sums = rest;
            first += taken.len();
            if run.start + (taken.len() as u64) < run.end {
                runs.push_front(run.start + taken.len() as u64..run.end);
            }
        }
        extents
    }

    pub(crate) fn run(&self) -> Run {
        Run { bytes: self.live.clone(), tag: self.tag, epoch: self.epoch }
    }

    pub(crate) fn checksum_blocks(&self) -> Range<usize> {
        checksum_blocks(&self.live)
    }

    pub(crate) fn block(&self, checksum_block: usize) -> u64 {
        self.first_block + (checksum_block - self.checksum_blocks().start) as u64
    }

    pub(crate) fn blocks(&self) -> Blocks {
        self.first_block..self.block(self.checksum_blocks().end)
    }

    pub(crate) fn checksum(&self, checksum_block: usize) -> [u8; 4] {
        self.checksums.0[checksum_block - self.checksum_blocks().start]
    }

    /// The part of this extent within `bytes`.
    pub(crate) fn clip(&self, bytes: &Range<usize>) -> Option<Self> {
        let live = Some(intersect(&self.live, bytes)).filter(|live| !live.is_empty())?;
        let kept = checksum_blocks(&live);
        let first = self.checksum_blocks().start;
        Some(Self {
            stored: intersect(&self.stored, &(kept.start * CHECKSUM_BLOCK..kept.end * CHECKSUM_BLOCK)),
            first_block: self.block(kept.start),
            checksums: Checksums(self.checksums.0[kept.start - first..kept.end - first].to_vec()),
            live,
            ..*self
        })
    }

    /// Takes in `next`, if that is the rest of the same write.
    fn absorb(&mut self, next: &Self) -> bool {
        let first = next.checksum_blocks().start;
        let continues = self.live.end == next.live.start
            && (self.tag, self.epoch, self.version) == (next.tag, next.epoch, next.version)
            && self.block(first) == next.first_block;
        if continues {
            self.checksums.0.truncate(first - self.checksum_blocks().start);
            self.checksums.0.extend(&next.checksums.0);
            self.live.end = next.live.end;
            self.stored.end = next.stored.end;
        }
        continues
    }

    /// Whether the fields agree with each other and with a data region of `block_count` blocks.
    pub(crate) fn is_sound(&self, block_count: u64) -> bool {
        !self.live.is_empty()
            && self.live.end <= CHUNK
            && intersect(&self.stored, &self.live) == self.live
            && checksum_blocks(&self.stored) == self.checksum_blocks()
            && self.checksums.0.len() == self.checksum_blocks().len()
            && self.first_block.saturating_add(self.checksums.0.len() as u64) <= block_count
    }
}

impl Chunk {
    pub(crate) fn extents(&self) -> &[Extent] {
        &self.extents
    }

    pub(crate) fn runs(&self) -> Vec<Run> {
        joined(self.extents.iter().map(Extent::run))
    }

    fn overlap(&self, bytes: &Range<usize>) -> Range<usize> {
        let first = self.extents.partition_point(|extent| extent.live.end <= bytes.start);
        first..self.extents.partition_point(|extent| extent.live.start < bytes.end).max(first)
    }

    /// The extents within `bytes`, clipped to it.
    pub(crate) fn within(&self, bytes: &Range<usize>) -> Vec<Extent> {
        self.extents[self.overlap(bytes)].iter().filter_map(|extent| extent.clip(bytes)).collect()
    }

    /// The first checksum block from `checksum_block` on that holds any data, or none, as `what` says.
    pub(crate) fn find(&self, mut checksum_block: usize, what: Seek) -> Option<usize> {
        let ahead = self.extents[self.overlap(&(checksum_block * CHECKSUM_BLOCK..CHUNK))]
            .iter()
            .map(Extent::checksum_blocks);
        for checksum_blocks in ahead {
            match what {
                Seek::Data => return Some(checksum_blocks.start.max(checksum_block)),
                Seek::Hole if checksum_blocks.start > checksum_block => break,
                Seek::Hole => checksum_block = checksum_blocks.end,
            }
        }
        (what == Seek::Hole && checksum_block < CHUNK / CHECKSUM_BLOCK).then_some(checksum_block)
    }

    fn refers_to(&self, checksum_block: usize, block: u64) -> bool {
        self.extents[self.overlap(&(checksum_block * CHECKSUM_BLOCK..(checksum_block + 1) * CHECKSUM_BLOCK))]
            .iter()
            .any(|extent| extent.block(checksum_block) == block)
    }

    /// How many blocks it refers to.
    pub(crate) fn block_count(&self) -> u64 {
        let mut whole = 0;
        let mut partial = BTreeSet::new();
        for extent @ Extent { live, .. } in &self.extents {
            whole += (live.end / CHECKSUM_BLOCK).saturating_sub(live.start.div_ceil(CHECKSUM_BLOCK));
            let edges =
                [live.start, live.end].into_iter().filter(|edge| !edge.is_multiple_of(CHECKSUM_BLOCK));
            partial.extend(edges.map(|edge| extent.block(edge / CHECKSUM_BLOCK)));
        }
        (whole + partial.len()) as u64
    }

    /// Whether to check that a change of `bytes` leaves the extents in order. That takes a walk, so only debug
    /// builds do. A damaged journal can bring a range that runs backwards, and that is no fault of this module.
    fn must_stay_ordered(&self, bytes: &Range<usize>) -> bool {
        cfg!(debug_assertions) && !bytes.is_empty() && self.is_ordered()
    }

    fn is_ordered(&self) -> bool {
        self.extents.iter().all(|extent| !extent.live.is_empty())
            && self.extents.is_sorted_by(|a, b| a.live.end <= b.live.start)
    }

    /// Makes `bytes` a hole.
    pub(crate) fn punch(&mut self, bytes: &Range<usize>, mut heir: Heir<'_>, references: &mut References) {
        let checked = self.must_stay_ordered(bytes);
        let hit = self.overlap(bytes);
        let ends = [0..bytes.start, bytes.end..CHUNK];
        let left = self.extents[hit.clone()]
            .iter()
            .flat_map(|extent| ends.iter().filter_map(|end| extent.clip(end)));
        let left: Vec<_> = left.collect();
        let gone: Vec<_> = self.extents.splice(hit, left).filter_map(|extent| extent.clip(bytes)).collect();
        assert!(
            !checked || (self.is_ordered() && self.overlap(bytes).is_empty()),
            "a punch left data, or disorder"
        );
        let snapshot = heir.as_ref().map_or(Epoch(0), |(_, snapshot)| *snapshot);

        // The block of a first or last checksum block may also hold other pieces of the same write.
        let mut edges = BTreeSet::new();
        for extent in &gone {
            let checksum_blocks = extent.checksum_blocks();
            let version = extent.version;
            let kept = extent.epoch < snapshot;
            edges.extend(
                [checksum_blocks.start, checksum_blocks.end - 1]
                    .map(|checksum_block| (checksum_block, extent.block(checksum_block), version, kept)),
            );
            references.departed += checksum_blocks.len().saturating_sub(2) as u64;
            if checksum_blocks.len() > 2 && !kept {
                let blocks = extent.block(checksum_blocks.start + 1)..extent.block(checksum_blocks.end - 1);
                references.dropped.push(Freed { blocks, version });
            }
        }
        for (checksum_block, block, version, kept) in edges {
            let stays = self.refers_to(checksum_block, block);
            references.departed += u64::from(!stays);
            match (
                stays,
                kept && heir.as_ref().is_some_and(|(heir, _)| !heir.refers_to(checksum_block, block)),
            ) {
                (true, true) => references.shared.push(block),
                (false, false) => references.dropped.push(Freed { blocks: block..block + 1, version }),
                _ => {}
            }
        }
        if let Some((heir, _)) = &mut heir {
            // Only a replica that is being resynced can have something there already.
            let departed = references.departed;
            let kept = gone.into_iter().filter(|extent| extent.epoch < snapshot);
            let kept: Vec<_> = kept.collect();
            kept.iter().for_each(|extent| heir.punch(&extent.live, None, references));
            kept.into_iter().for_each(|extent| heir.insert(extent));
            references.departed = departed;
        }
    }

    /// Fills a hole, and joins what was one extent before.
    fn insert(&mut self, mut extent: Extent) {
        let at = self.overlap(&extent.live).start;
        if self.extents.get(at).is_some_and(|next| extent.absorb(next)) {
            self.extents.remove(at);
        }
        if !self.extents[..at].last_mut().is_some_and(|previous| previous.absorb(&extent)) {
            self.extents.insert(at, extent);
        }
    }

    pub(crate) fn overwrite(&mut self, extent: Extent, heir: Heir<'_>, references: &mut References) {
        let checked = self.must_stay_ordered(&extent.live);
        self.punch(&extent.live, heir, references);
        self.extents.insert(self.overlap(&extent.live).start, extent);
        assert!(!checked || self.is_ordered(), "a write left the extents out of order");
    }

    /// Drops what `snapshot` does not hold.
    pub(crate) fn keep_for(&mut self, snapshot: Epoch, references: &mut References) {
        let newer =
            self.extents.iter().filter(|extent| extent.epoch >= snapshot).map(|extent| extent.live.clone());
        newer.rev().collect::<Vec<_>>().iter().for_each(|bytes| self.punch(bytes, None, references));
    }

    /// Each stretch of occupied checksum blocks that would gain from being rewritten as one extent, with the
    /// gain in blocks. `may_join` says whether two neighbours can become one.
    pub(crate) fn untidy(
        &self,
        may_join: impl Fn(&Extent, &Extent) -> bool,
    ) -> impl Iterator<Item = (Range<usize>, usize)> {
        let stretches = self
            .extents
            .chunk_by(move |a, b| a.checksum_blocks().end >= b.checksum_blocks().start && may_join(a, b));
        stretches.filter_map(|stretch| {
            let bytes = stretch.first()?.live.start..stretch.last()?.live.end;
            let inner: usize =
                stretch.iter().map(|extent| extent.checksum_blocks().len().saturating_sub(2)).sum();
            let edges: BTreeSet<_> =
                stretch.iter().flat_map(|e| [e.first_block, e.blocks().end - 1]).collect();
            let gain = (inner + edges.len()).saturating_sub(checksum_blocks(&bytes).len())
                + stretch.len() / EXTENTS_PER_BLOCK;
            (gain > 0).then_some((bytes, gain))
        })
    }

    /// What rewriting would gain if there were no snapshots.
    pub(crate) fn gain(&self) -> usize {
        self.untidy(|_, _| true).map(|(_, gain)| gain).sum()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const SPAN: usize = 6 * CHECKSUM_BLOCK;

    fn range() -> impl Strategy<Value = Range<usize>> {
        (0..SPAN, prop_oneof![1..40usize, 1..SPAN]).prop_map(|(start, len)| start..SPAN.min(start + len))
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        /// The model is the block of each byte, live and in each snapshot.
        #[test]
        fn a_block_is_freed_exactly_when_its_last_byte_goes(steps in prop::collection::vec((range(), 0..7u8), 1..30)) {
            let mut chunk = Chunk::default();
            let mut model = vec![None; SPAN];
            let mut snapshot_versions = vec![Chunk::default()];
            let mut snapshots = Vec::new();
            let mut counts = BTreeMap::<u64, u32>::new();
            let mut next = 0;
            for (bytes, kind) in steps {
                let mut references = References::default();
                let epoch = Epoch(snapshots.len().try_into().unwrap());
                let before = chunk.block_count();
                let heir = snapshot_versions.last_mut().map(|snapshot_version| (snapshot_version, epoch));
                let first = next;
                match kind {
                    0 => {
                        snapshots.push(model.clone());
                        snapshot_versions.push(Chunk::default());
                    }
                    1 => {
                        chunk.punch(&bytes, heir, &mut references);
                        model[bytes].fill(None);
                    }
                    _ => {
                        next += checksum_blocks(&bytes).len() as u64;
                        let run = first..next;
                        let checksums = Checksums(vec![[0; 4]; checksum_blocks(&bytes).len()]);
                        let written = Run { bytes: bytes.clone(), tag: Tag::new(first + 1), epoch };
                        let extent = Extent::of_write(&written, &checksums, &mut [run].into()).remove(0);
                        chunk.overwrite(extent, heir, &mut references);
                        bytes.clone().for_each(|at| model[at] = Some(first + (at / CHECKSUM_BLOCK - bytes.start / CHECKSUM_BLOCK) as u64));
                    }
                }
                prop_assert_eq!(chunk.block_count(), before + next - first - references.departed);
                (first..next).chain(references.shared).for_each(|block| *counts.entry(block).or_default() += 1);
                references.dropped.into_iter().flat_map(|freed| freed.blocks).for_each(|block| *counts.get_mut(&block).unwrap() -= 1);
                counts.retain(|_, count| *count > 0);

                let mut held = BTreeSet::new();
                for (number, wanted) in (1..).zip(snapshots.iter().chain([&model])) {
                    let mut actual = vec![None; SPAN];
                    let rows = snapshot_versions.iter().skip(number as usize).chain([&chunk]);
                    for extent in rows.flat_map(Chunk::extents).filter(|extent| extent.epoch < Epoch(number)) {
                        prop_assert!(extent.is_sound(next));
                        extent.live.clone().for_each(|at| actual[at] = Some(extent.block(at / CHECKSUM_BLOCK)));
                    }
                    prop_assert!(actual == *wanted);
                    held.extend(actual.into_iter().flatten());
                }
                prop_assert!(counts.keys().eq(&held));
                let rows: u64 = snapshot_versions.iter().chain([&chunk]).map(Chunk::block_count).sum();
                prop_assert_eq!(u64::from(counts.values().sum::<u32>()), rows);
                let occupied = model.chunks(CHECKSUM_BLOCK).filter(|checksum_block| checksum_block.iter().any(Option::is_some)).count();
                prop_assert!((0..=1).contains(&(chunk.gain() as u64 - (chunk.block_count() - occupied as u64))));
            }
        }
    }
}
