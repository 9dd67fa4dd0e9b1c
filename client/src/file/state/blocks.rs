//! The chunks that read-ahead has asked for, and when each is dropped.
//!
//! A block reaches as far as the file did when it was asked for, so the caller removes one that a write touches, and
//! clears all when the size is forgotten.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::{BoxFuture, Shared};
use tokio::time::Instant;

use super::chunk::ChunkId;

/// Of a larger file, a block is dropped as soon as it has been read to its end.
const KEEP_WHOLE: u64 = 8 << 20;
/// When memory is short, a block that nobody has come for in this long is dropped.
const ABANDONED_AFTER: Duration = Duration::from_secs(2);

/// The chunk up to where only zeros follow, or `None` if it could not be read. Dropping the last clone cancels the read.
pub(crate) type BlockData = Shared<BoxFuture<'static, Option<Bytes>>>;

/// One chunk, being read or read.
struct Block {
    data: BlockData,
    used: Instant,
    consumed: bool,
}

#[derive(Default)]
pub(crate) struct Blocks(BTreeMap<ChunkId, Block>);

impl Blocks {
    pub(crate) fn contains(&self, chunk: ChunkId) -> bool {
        self.0.contains_key(&chunk)
    }

    pub(crate) fn insert(&mut self, chunk: ChunkId, data: BlockData, now: Instant) {
        self.0.insert(chunk, Block { data, used: now, consumed: false });
    }

    /// The chunk's data, for a read in a file of `size` bytes. Only a hit asks for the time, and whether the read
    /// `reaches_end` of the block.
    pub(crate) fn read(
        &mut self,
        chunk: ChunkId,
        size: u64,
        clock: impl FnOnce() -> Instant,
        reaches_end: impl FnOnce() -> bool,
    ) -> Option<BlockData> {
        let block = self.0.get_mut(&chunk)?;
        block.used = clock();
        block.consumed |= reaches_end();
        let data = block.data.clone();
        if block.consumed && size > KEEP_WHOLE {
            self.0.remove(&chunk);
        }
        Some(data)
    }

    /// Memory is short: drops the blocks that have been read, and those that nobody has come for.
    pub(crate) fn sweep(&mut self, now: Instant) {
        self.0.retain(|_, block| !block.consumed && now < block.used + ABANDONED_AFTER);
    }

    pub(crate) fn remove(&mut self, chunk: ChunkId) {
        self.0.remove(&chunk);
    }

    pub(crate) fn clear(&mut self) {
        self.0.clear();
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    fn three_blocks(now: Instant) -> Blocks {
        let mut blocks = Blocks::default();
        (0..3).for_each(|number| blocks.insert((0, number), async { None }.boxed().shared(), now));
        blocks
    }

    fn kept(blocks: &Blocks) -> [bool; 3] {
        [0, 1, 2].map(|number| blocks.contains((0, number)))
    }

    #[test]
    fn only_a_large_file_drops_a_block_that_has_been_read_to_its_end() {
        let now = Instant::now();
        let mut blocks = three_blocks(now);
        assert!(blocks.read((0, 0), KEEP_WHOLE, || now, || true).is_some());
        assert!(blocks.read((0, 1), KEEP_WHOLE + 1, || now, || false).is_some());
        assert!(blocks.read((0, 2), KEEP_WHOLE + 1, || now, || true).is_some());
        assert_eq!(kept(&blocks), [true, true, false]);
    }

    #[test]
    fn a_sweep_spares_only_a_block_that_is_being_read() {
        let now = Instant::now();
        let later = now + ABANDONED_AFTER;
        let mut blocks = three_blocks(now);
        assert!(blocks.read((0, 0), 1, || later, || true).is_some());
        assert!(blocks.read((0, 1), 1, || later, || false).is_some());
        blocks.sweep(later);
        assert_eq!(kept(&blocks), [false, true, false]);
    }
}
