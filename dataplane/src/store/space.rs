//! The allocator of the data region.
//!
//! A block is *used* if a committed extent refers to it; that is stored, as one bitmap for each
//! group. It is *held* while a write to it is in flight, or while a reader may still be reading
//! what it had; that is only in memory. It can be handed out when it is neither. A block that was partly overwritten
//! after a snapshot is *shared* by several rows, and stays used until the last has dropped it.

use std::cell::{Cell, RefCell};
use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use serde::{Deserialize, Serialize};
use sheen_proto::{Error, Result};
use sheen_volume::{Change, Key, Order, Stored};
use tokio::sync::Notify;

use super::chunk::{Blocks, Effects, Freed};
use super::readers::{Era, Readers};
use super::rows::{GROUP_COUNTS, GROUPS};
use super::table::{Backing, Row, Table};

const GROUP_BLOCKS: u64 = 16_384;
const WORDS: usize = 256;
const CACHE_BYTES: usize = 4 << 20;

/// A bit for each block of a group. It has no words while no bit is set.
#[derive(Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Bitmap(Vec<[u8; 8]>, Sharers);

impl Stored for Bitmap {}

/// For each bit of a shared block, how many further rows refer to it.
type Sharers = BTreeMap<u64, u32>;

impl Bitmap {
    fn word(&self, number: usize) -> u64 {
        self.0.get(number).map_or(0, |word| u64::from_le_bytes(*word))
    }

    fn is_set(&self, bit: u64) -> bool {
        self.word(usize::try_from(bit / 64).expect("within a group")) >> (bit % 64) & 1 == 1
    }

    /// Sets the bits to `value`, and returns whether all of them had the other value.
    fn flip(&mut self, bits: Range<u64>, value: bool) -> bool {
        self.0.resize(WORDS, [0; 8]);
        let mut all_flipped = true;
        for (base, word) in (0..).step_by(64).zip(&mut self.0) {
            let start = bits.start.max(base);
            let end = bits.end.min(base + 64);
            if start < end {
                let mask = u64::MAX >> (64 - (end - start)) << (start - base);
                let old = u64::from_le_bytes(*word);
                all_flipped &= old & mask == if value { 0 } else { mask };
                *word = if value { old | mask } else { old & !mask }.to_le_bytes();
            }
        }
        if !value && self.0.iter().all(|word| *word == [0; 8]) {
            self.0 = Vec::new();
        }
        all_flipped
    }
}

impl Row for Bitmap {
    fn weight(&self) -> usize {
        8 * self.0.len() + 16 * self.1.len()
    }

    fn finder(&self, key: &Key) -> Option<Key> {
        let used: u32 = (0..WORDS).map(|word| self.word(word).count_ones()).sum();
        (used > 0).then(|| Key::new(GROUP_COUNTS).bytes(key.suffix()).u64(used.into()))
    }
}

/// The runs of clear bits below `limit`, given each word.
fn clear_runs(word: impl Fn(usize) -> u64, limit: u64) -> impl Iterator<Item = Range<u64>> {
    let next = move |mut bit: u64, set: bool| {
        while bit < limit {
            let word = word(usize::try_from(bit / 64).expect("within a group"));
            match (if set { word } else { !word }) >> (bit % 64) {
                0 => bit = (bit + 1).next_multiple_of(64),
                rest => return limit.min(bit + u64::from(rest.trailing_zeros())),
            }
        }
        limit
    };
    let mut end = 0;
    std::iter::from_fn(move || {
        let start = next(end, false);
        end = next(start, true);
        (start < end).then_some(start..end)
    })
}

/// Splits `blocks` into each group's number and bits.
fn by_group(blocks: &Blocks) -> impl Iterator<Item = (u64, Range<u64>)> {
    (blocks.start / GROUP_BLOCKS..blocks.end.div_ceil(GROUP_BLOCKS)).map(|group| {
        let base = group * GROUP_BLOCKS;
        (group, blocks.start.saturating_sub(base)..GROUP_BLOCKS.min(blocks.end - base))
    })
}

pub(super) struct Space {
    bitmaps: Table<Bitmap>,
    /// Signalled when held blocks become used or free.
    settled: Notify,
    block_count: u64,
    used: Cell<u64>,
    /// Held blocks, and those that an allocation in progress is about to hold.
    held: Cell<u64>,
    state: RefCell<State>,
    readers: RefCell<Readers>,
}

#[derive(Default)]
struct State {
    /// The free blocks of each group, by group and by count.
    free: BTreeMap<u64, u64>,
    roomiest: BTreeSet<(Reverse<u64>, u64)>,
    current: u64,
    held: BTreeMap<u64, Bitmap>,
}

/// While it lives, no block that was used when it was made is handed out again.
pub(super) struct Reading<'a> {
    space: &'a Space,
    era: Era,
}

/// Held blocks, which are freed again unless they are kept.
pub(crate) struct Room<'a> {
    space: &'a Space,
    runs: Vec<Blocks>,
}

impl Room<'_> {
    pub(super) fn runs(&self) -> Vec<Blocks> {
        self.runs.clone()
    }

    /// The blocks are about to become used.
    pub(super) fn keep(mut self) {
        self.runs.clear();
    }
}

impl Drop for Room<'_> {
    fn drop(&mut self) {
        if !self.runs.is_empty() {
            self.space.release(&self.runs);
        }
    }
}

impl State {
    fn set_free(&mut self, group: u64, change: impl FnOnce(u64) -> u64) {
        let free = self.free.entry(group).or_default();
        self.roomiest.remove(&(Reverse(*free), group));
        *free = change(*free);
        self.roomiest.insert((Reverse(*free), group));
    }

    fn hold(&mut self, group: u64, bits: Range<u64>, value: bool) {
        let bitmap = self.held.entry(group).or_default();
        assert!(bitmap.flip(bits, value), "a block was held or released twice");
        if bitmap.0.is_empty() {
            self.held.remove(&group);
        }
    }
}

impl Space {
    pub(super) async fn open(backing: &Backing) -> Result<Self> {
        let block_count = backing.block_count;
        let mut state = State::default();
        let mut used = 0;
        for (group, bits) in by_group(&(0..block_count)) {
            state.set_free(group, |_| bits.end);
        }
        for (key, _) in
            backing.scan(Key::new(GROUP_COUNTS).and_extensions(), Order::Ascending, usize::MAX).await?
        {
            let mut fields = key.fields();
            let group = fields.u64()?;
            let count = fields.u64()?;
            let free =
                state.free.get(&group).and_then(|free| free.checked_sub(count)).ok_or_else(inconsistent)?;
            state.set_free(group, |_| free);
            used += count;
        }
        let bitmaps = Table::new(backing.clone(), CACHE_BYTES);
        let used = Cell::new(used);
        let held = Cell::new(0);
        let state = RefCell::new(state);
        Ok(Self {
            bitmaps,
            settled: Notify::new(),
            block_count,
            used,
            held,
            state,
            readers: RefCell::default(),
        })
    }

    /// Waits until held blocks have become used or free, or [`Space::wake_waiters`] is called.
    pub(super) fn settled(&self) -> impl Future<Output = ()> {
        self.settled.notified()
    }

    pub(super) fn wake_waiters(&self) {
        self.settled.notify_waiters();
    }

    pub(super) fn dirty_pages(&self) -> usize {
        self.bitmaps.dirty_pages()
    }

    pub(super) fn capture(&self, changes: &mut Vec<Change>) {
        self.bitmaps.capture(changes);
    }

    pub(super) fn checkpointed(&self) {
        self.bitmaps.checkpointed();
    }

    pub(super) fn used_blocks(&self) -> u64 {
        self.used.get()
    }

    pub(super) fn held_blocks(&self) -> u64 {
        self.held.get()
    }

    pub(super) fn free_blocks(&self) -> u64 {
        self.block_count.saturating_sub(self.used.get() + self.held.get())
    }

    /// Holds `count` blocks, in as few runs as is easy. The caller has just seen that they are free.
    pub(super) async fn allocate(&self, count: u64) -> Result<Room<'_>> {
        assert!(count <= self.free_blocks(), "allocating more than is free");
        self.held.update(|held| held + count);
        let mut runs = Vec::new();
        let mut needed = count;
        let mut may_scatter = false;
        while needed > 0 {
            let group = self.state.borrow().current;
            let used = match self.bitmaps.load(Key::new(GROUPS).u64(group)).await {
                Ok(used) => used,
                Err(error) => {
                    self.held.update(|held| held - needed);
                    self.release(&runs);
                    return Err(error);
                }
            };
            let used = used.row();
            let mut state = self.state.borrow_mut();
            let base = group * GROUP_BLOCKS;
            let held = state.held.get(&group);
            let taken = |word| used.word(word) | held.map_or(0, |held| held.word(word));
            let clear = || clear_runs(taken, GROUP_BLOCKS.min(self.block_count - base));
            let mut found: Vec<_> = clear().find(|run| run.end - run.start >= needed).into_iter().collect();
            if found.is_empty() && may_scatter {
                found.extend(clear());
                found.sort_by_key(|run| Reverse(run.end - run.start));
            }
            for run in found {
                let len = needed.min(run.end - run.start);
                if len > 0 {
                    debug_assert!(
                        !(run.start..run.start + len).any(|bit| used.is_set(bit)),
                        "allocated a used block"
                    );
                    state.hold(group, run.start..run.start + len, true);
                    state.set_free(group, |free| free - len);
                    runs.push(base + run.start..base + run.start + len);
                    needed -= len;
                }
            }
            if needed > 0 {
                state.current = state.roomiest.first().map_or(0, |(_, group)| *group);
                may_scatter = true;
            }
        }
        debug_assert_eq!(
            runs.iter().map(|run| run.end - run.start).sum::<u64>(),
            count,
            "held other than what was asked for"
        );
        Ok(Room { space: self, runs })
    }

    /// Holds blocks that the journal says were allocated. Only for replay.
    pub(super) fn reclaim(&self, blocks: &Blocks) -> Result<()> {
        for (group, bits) in by_group(blocks) {
            let mut state = self.state.borrow_mut();
            state.set_free(group, |free| free.saturating_sub(bits.end - bits.start));
            if !state.held.entry(group).or_default().flip(bits, true) {
                return Err(inconsistent());
            }
        }
        self.held.update(|held| held + (blocks.end - blocks.start));
        Ok(())
    }

    /// Brings the space map in line with `effects`. The freed blocks are left held, and returned.
    pub(super) async fn account(&self, effects: Effects) -> Result<Vec<Freed>> {
        for blocks in &effects.written {
            self.set_used(blocks, true).await?;
        }
        for block in effects.references.shared {
            self.share(block).await?;
        }
        let mut unused = Vec::new();
        for Freed { blocks, version } in effects.references.dropped {
            unused.extend(self.drop_reference(&blocks).await?.map(|blocks| Freed { blocks, version }));
        }
        Ok(unused)
    }

    /// Makes held blocks used, or used blocks held.
    async fn set_used(&self, blocks: &Blocks, used: bool) -> Result<()> {
        for (group, bits) in by_group(blocks) {
            let bitmap = self.bitmaps.load(Key::new(GROUPS).u64(group)).await?;
            if !self.bitmaps.update(&bitmap, |bitmap| bitmap.flip(bits.clone(), used)) {
                return Err(inconsistent());
            }
            let (from, to) = if used { (&self.held, &self.used) } else { (&self.used, &self.held) };
            from.update(|count| count - (bits.end - bits.start));
            to.update(|count| count + (bits.end - bits.start));
            self.state.borrow_mut().hold(group, bits, !used);
        }
        Ok(())
    }

    /// Notes that a further row refers to a used block.
    async fn share(&self, block: u64) -> Result<()> {
        let bitmap = self.bitmaps.load(Key::new(GROUPS).u64(block / GROUP_BLOCKS)).await?;
        self.bitmaps.update(&bitmap, |bitmap| *bitmap.1.entry(block % GROUP_BLOCKS).or_default() += 1);
        Ok(())
    }

    /// Notes that a row refers to `blocks` no more. Those that no other row does are made held, and returned.
    async fn drop_reference(&self, blocks: &Blocks) -> Result<Option<Blocks>> {
        // Only the first or last block of an extent can be shared, and those are dropped one by one.
        if blocks.end - blocks.start == 1 {
            let key = Key::new(GROUPS).u64(blocks.start / GROUP_BLOCKS);
            let bit = blocks.start % GROUP_BLOCKS;
            let bitmap = self.bitmaps.load(key).await?;
            let sharers = bitmap.row().1.get(&bit).copied();
            if let Some(count) = sharers {
                self.bitmaps.update(&bitmap, |Bitmap(_, sharers)| match count {
                    ..=1 => sharers.remove(&bit),
                    _ => sharers.insert(bit, count - 1),
                });
                return Ok(None);
            }
        }
        self.set_used(blocks, false).await.map(|()| Some(blocks.clone()))
    }

    /// Frees held blocks that no reader can know of.
    pub(super) fn release(&self, runs: &[Blocks]) {
        let mut state = self.state.borrow_mut();
        for (group, bits) in runs.iter().flat_map(by_group) {
            self.held.update(|held| held - (bits.end - bits.start));
            state.set_free(group, |free| free + (bits.end - bits.start));
            state.hold(group, bits, false);
        }
        self.settled.notify_waiters();
    }

    /// Frees held blocks once every reader that is reading now has finished.
    pub(super) fn retire(&self, runs: Vec<Blocks>) {
        self.readers.borrow_mut().retire(runs);
        self.release_retired();
    }

    fn release_retired(&self) {
        loop {
            let Some(runs) = self.readers.borrow_mut().pop_unread() else { return };
            self.release(&runs);
        }
    }

    pub(super) fn begin_reading(&self) -> Reading<'_> {
        Reading { space: self, era: self.readers.borrow_mut().begin() }
    }
}

impl Drop for Reading<'_> {
    fn drop(&mut self) {
        let was_last = self.space.readers.borrow_mut().end(self.era);
        if was_last {
            self.space.release_retired();
        }
    }
}

fn inconsistent() -> Error {
    Error::Io("the space map disagrees with the extents".into())
}
