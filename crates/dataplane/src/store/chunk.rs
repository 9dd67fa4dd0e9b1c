//! Where one chunk of an object lies on the disk. No I/O.
//!
//! A write takes one disk block for each cell that it touches, and its bytes keep their place
//! within the cell. So a block belongs to one cell of one chunk, and only that chunk's extents can
//! refer to it.

use std::collections::{BTreeSet, VecDeque};
use std::ops::Range;

use serde::{Deserialize, Serialize};
use sheen_proto::Epoch;
use sheen_proto::cell::{CELL, CHUNK, Checksums, cells, intersect};
use sheen_proto::oss::Seek;

/// This many needless extents are as bad as one wasted block.
const EXTENTS_PER_BLOCK: usize = 32;

/// Numbers of blocks of the data region.
pub(crate) type Blocks = Range<u64>;

/// What is left of one write, in consecutive blocks. Offsets are from the start of the chunk.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Extent {
    /// The bytes that nothing has overwritten.
    pub(crate) live: Range<usize>,
    /// The bytes that the checksums cover: `live`, and whatever else was written in its first and last cell.
    pub(crate) stored: Range<usize>,
    pub(crate) first_block: u64,
    pub(crate) checksums: Checksums,
    pub(crate) epoch: Epoch,
    /// The journal batch that made it.
    pub(crate) version: u64,
}

/// Disjoint extents in order. What they leave out is a hole.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Chunk {
    extents: Vec<Extent>,
}

/// Blocks that nothing refers to any more.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Freed {
    pub(crate) blocks: Blocks,
    pub(crate) version: u64,
}

impl Extent {
    /// The extents of a write of `bytes`, which takes a block for each of its cells from the front of `runs`.
    pub(crate) fn of_write(
        bytes: &Range<usize>,
        checksums: &Checksums,
        runs: &mut VecDeque<Blocks>,
        epoch: Epoch,
    ) -> Vec<Self> {
        let (mut extents, mut sums, mut first) = (Vec::new(), &checksums.0[..], bytes.start / CELL);
        while !sums.is_empty() {
            let run = runs.pop_front().expect("a block for each cell");
            let (taken, rest) = sums.split_at(sums.len().min(run.clone().count()));
            let live = intersect(bytes, &(first * CELL..(first + taken.len()) * CELL));
            let checksums = Checksums(taken.to_vec());
            extents.push(Self {
                stored: live.clone(),
                live,
                first_block: run.start,
                checksums,
                epoch,
                version: 0,
            });
            (sums, first) = (rest, first + taken.len());
            if run.start + (taken.len() as u64) < run.end {
                runs.push_front(run.start + taken.len() as u64..run.end);
            }
        }
        extents
    }

    pub(crate) fn cells(&self) -> Range<usize> {
        cells(&self.live)
    }

    pub(crate) fn block(&self, cell: usize) -> u64 {
        self.first_block + (cell - self.cells().start) as u64
    }

    pub(crate) fn blocks(&self) -> Blocks {
        self.first_block..self.block(self.cells().end)
    }

    pub(crate) fn checksum(&self, cell: usize) -> [u8; 4] {
        self.checksums.0[cell - self.cells().start]
    }

    /// The part of this extent within `bytes`.
    pub(crate) fn clip(&self, bytes: &Range<usize>) -> Option<Self> {
        let live = Some(intersect(&self.live, bytes)).filter(|live| !live.is_empty())?;
        let (kept, first) = (cells(&live), self.cells().start);
        Some(Self {
            stored: intersect(&self.stored, &(kept.start * CELL..kept.end * CELL)),
            first_block: self.block(kept.start),
            checksums: Checksums(self.checksums.0[kept.start - first..kept.end - first].to_vec()),
            live,
            ..*self
        })
    }

    /// Whether the fields agree with each other and with a data region of `block_count` blocks.
    pub(crate) fn is_sound(&self, block_count: u64) -> bool {
        !self.live.is_empty()
            && self.live.end <= CHUNK
            && intersect(&self.stored, &self.live) == self.live
            && cells(&self.stored) == self.cells()
            && self.checksums.0.len() == self.cells().len()
            && self.first_block.saturating_add(self.checksums.0.len() as u64) <= block_count
    }
}

impl Chunk {
    pub(crate) fn extents(&self) -> &[Extent] {
        &self.extents
    }

    fn overlap(&self, bytes: &Range<usize>) -> Range<usize> {
        let first = self.extents.partition_point(|extent| extent.live.end <= bytes.start);
        first..self.extents.partition_point(|extent| extent.live.start < bytes.end).max(first)
    }

    /// The extents within `bytes`, clipped to it.
    pub(crate) fn within(&self, bytes: &Range<usize>) -> Vec<Extent> {
        self.extents[self.overlap(bytes)].iter().filter_map(|extent| extent.clip(bytes)).collect()
    }

    /// The first cell from `cell` on that holds any data, or none, as `what` says.
    pub(crate) fn find(&self, mut cell: usize, what: Seek) -> Option<usize> {
        let ahead = self.extents[self.overlap(&(cell * CELL..CHUNK))].iter().map(Extent::cells);
        for cells in ahead {
            match what {
                Seek::Data => return Some(cells.start.max(cell)),
                Seek::Hole if cells.start > cell => break,
                Seek::Hole => cell = cells.end,
            }
        }
        (what == Seek::Hole && cell < CHUNK / CELL).then_some(cell)
    }

    /// Makes `bytes` a hole.
    pub(crate) fn punch(&mut self, bytes: &Range<usize>, freed: &mut Vec<Freed>) {
        let hit = self.overlap(bytes);
        let ends = [0..bytes.start, bytes.end..CHUNK];
        let left = self.extents[hit.clone()]
            .iter()
            .flat_map(|extent| ends.iter().filter_map(|end| extent.clip(end)));
        let left: Vec<_> = left.collect();
        let gone: Vec<_> = self.extents.splice(hit, left).filter_map(|extent| extent.clip(bytes)).collect();

        // The block of a first or last cell may also hold other pieces of the same write.
        let mut edges = BTreeSet::new();
        for extent in &gone {
            let (cells, version) = (extent.cells(), extent.version);
            edges.extend([cells.start, cells.end - 1].map(|cell| (cell, extent.block(cell), version)));
            if cells.len() > 2 {
                freed.push(Freed {
                    blocks: extent.block(cells.start + 1)..extent.block(cells.end - 1),
                    version,
                });
            }
        }
        for (cell, block, version) in edges {
            let neighbours = &self.extents[self.overlap(&(cell * CELL..(cell + 1) * CELL))];
            if !neighbours.iter().any(|extent| extent.block(cell) == block) {
                freed.push(Freed { blocks: block..block + 1, version });
            }
        }
    }

    pub(crate) fn overwrite(&mut self, extent: Extent, freed: &mut Vec<Freed>) {
        self.punch(&extent.live, freed);
        self.extents.insert(self.overlap(&extent.live).start, extent);
    }

    /// Each stretch of occupied cells that would gain from being rewritten as one extent, with the
    /// gain in blocks.
    pub(crate) fn untidy(&self) -> impl Iterator<Item = (Range<usize>, usize)> {
        self.extents.chunk_by(|a, b| a.cells().end >= b.cells().start).filter_map(|stretch| {
            let bytes = stretch.first()?.live.start..stretch.last()?.live.end;
            let inner: usize = stretch.iter().map(|extent| extent.cells().len().saturating_sub(2)).sum();
            let edges: BTreeSet<_> =
                stretch.iter().flat_map(|e| [e.first_block, e.blocks().end - 1]).collect();
            let gain =
                (inner + edges.len()).saturating_sub(cells(&bytes).len()) + stretch.len() / EXTENTS_PER_BLOCK;
            (gain > 0).then_some((bytes, gain))
        })
    }

    pub(crate) fn gain(&self) -> usize {
        self.untidy().map(|(_, gain)| gain).sum()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const SPAN: usize = 6 * CELL;

    fn range() -> impl Strategy<Value = Range<usize>> {
        (0..SPAN, prop_oneof![1..40usize, 1..SPAN]).prop_map(|(start, len)| start..SPAN.min(start + len))
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        /// The model is the block of each byte.
        #[test]
        fn a_block_is_freed_exactly_when_its_last_byte_goes(steps in prop::collection::vec((range(), 0..5u8), 1..30)) {
            let (mut chunk, mut model) = (Chunk::default(), vec![None; SPAN]);
            let (mut allocated, mut next) = (BTreeSet::new(), 0);
            for (bytes, kind) in steps {
                let mut freed = Vec::new();
                if kind == 0 {
                    chunk.punch(&bytes, &mut freed);
                    model[bytes].fill(None);
                } else {
                    let run = next..next + cells(&bytes).len() as u64;
                    let checksums = Checksums(vec![[0; 4]; cells(&bytes).len()]);
                    let extent = Extent::of_write(&bytes, &checksums, &mut [run.clone()].into(), Epoch(0)).remove(0);
                    chunk.overwrite(extent, &mut freed);
                    bytes.clone().for_each(|at| model[at] = Some(next + (at / CELL - bytes.start / CELL) as u64));
                    next = run.end;
                    allocated.extend(run);
                }
                for block in freed.into_iter().flat_map(|freed| freed.blocks) {
                    prop_assert!(allocated.remove(&block), "block {} was freed twice", block);
                }
                let mut actual = vec![None; SPAN];
                for extent in chunk.extents() {
                    prop_assert!(extent.is_sound(next));
                    extent.live.clone().for_each(|at| actual[at] = Some(extent.block(at / CELL)));
                }
                prop_assert!(actual == model);
                prop_assert_eq!(&allocated, &model.iter().flatten().copied().collect());
                let occupied = model.chunks(CELL).filter(|cell| cell.iter().any(Option::is_some)).count();
                prop_assert!((0..=1).contains(&(chunk.gain() - (allocated.len() - occupied))));
            }
        }
    }
}
