//! A disk in memory that is as unkind at a power cut as a real one may be.

use std::collections::BTreeMap;
use std::fmt;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use rustix_futex_sync::{Mutex, MutexGuard};

use super::Device;
use super::flushes::Flushes;
use crate::{BLOCK, Env};

const SECTOR: usize = 512;

/// The medium and its volatile cache. It outlives the simulated processes that attach to it.
#[derive(Clone)]
pub struct FakeDisk(Arc<Mutex<State>>);

struct State {
    env: Env,
    size: u64,
    durable: Blocks,
    /// The newest contents of each block that was written since the last flush.
    cache: Blocks,
    unflushed: Vec<(u64, Vec<u8>)>,
    /// Counts power cuts. A device from before the latest one is dead.
    boot: u64,
    /// How many more writes and flushes succeed before the power fails.
    fuse: Option<u64>,
    fail_next_flush: bool,
    tally: [usize; 3],
}

type Blocks = BTreeMap<u64, Box<[u8; BLOCK]>>;

struct Attachment {
    disk: FakeDisk,
    boot: u64,
    flushes: Flushes,
}

impl FakeDisk {
    /// A blank disk whose faults are drawn from `env`.
    pub fn new(env: &Env, size: u64) -> Self {
        Self(Arc::new(Mutex::new(State {
            env: env.simulated_process(),
            size,
            durable: Blocks::new(),
            cache: Blocks::new(),
            unflushed: Vec::new(),
            boot: 0,
            fuse: None,
            fail_next_flush: false,
            tally: [0; 3],
        })))
    }

    /// A device that works until the next power cut.
    pub fn attach(&self) -> Arc<dyn Device> {
        Arc::new(Attachment { disk: self.clone(), boot: self.0.lock().boot, flushes: Flushes::default() })
    }

    /// Cuts the power. Each unflushed write is kept, dropped or torn, in a random order.
    pub fn cut_power(&self) {
        self.0.lock().cut_power();
    }

    /// Cuts the power after so many more writes and flushes, even within one piece of blocking work.
    pub fn cut_power_after(&self, operations: u64) {
        self.0.lock().fuse = Some(operations);
    }

    /// Makes the next flush fail and lose its writes.
    pub fn fail_next_flush(&self) {
        self.0.lock().fail_next_flush = true;
    }

    /// The bytes read, the bytes written and the flushes so far.
    pub fn tally(&self) -> [usize; 3] {
        self.0.lock().tally
    }

    /// A second disk with what is durable on this one.
    #[must_use]
    pub fn copy(&self) -> Self {
        let state = self.0.lock();
        let copy = Self::new(&state.env, state.size);
        copy.0.lock().durable.clone_from(&state.durable);
        copy
    }

    /// Inverts one bit of the medium.
    pub fn flip_bit(&self, offset: u64, bit: u8) {
        let mut state = self.0.lock();
        let within = usize::try_from(offset % BLOCK as u64).expect("less than a block");
        block_mut(&mut state.durable, offset)[within] ^= 1 << bit;
    }

    /// Calls `visit` with the offset and contents of each durable block in `range` that was written.
    pub fn visit(&self, range: Range<u64>, mut visit: impl FnMut(u64, &[u8])) {
        self.0.lock().durable.range(range).for_each(|(offset, block)| visit(*offset, &block[..]));
    }
}

fn block_mut(blocks: &mut Blocks, offset: u64) -> &mut [u8; BLOCK] {
    blocks.entry(offset - offset % BLOCK as u64).or_insert_with(|| Box::new([0; BLOCK]))
}

fn block_offsets(start: u64) -> impl Iterator<Item = u64> {
    (start..).step_by(BLOCK)
}

impl State {
    fn cut_power(&mut self) {
        let mut writes = std::mem::take(&mut self.unflushed);
        writes.sort_by_cached_key(|_| self.env.random::<u64>());
        for (start, data) in writes {
            let percent_kept = [0, 50, 95, 100][self.env.random::<u8>() as usize % 4];
            for (offset, block) in block_offsets(start).zip(data.chunks(BLOCK)) {
                for at in (0..BLOCK).step_by(SECTOR).filter(|_| self.env.below(100) < percent_kept) {
                    block_mut(&mut self.durable, offset)[at..][..SECTOR]
                        .copy_from_slice(&block[at..][..SECTOR]);
                }
            }
        }
        self.cache.clear();
        self.fuse = None;
        self.fail_next_flush = false;
        self.boot += 1;
    }

    fn burn_fuse(&mut self) -> io::Result<()> {
        match &mut self.fuse {
            Some(0) => {
                self.cut_power();
                return Err(no_power());
            }
            Some(left) => *left -= 1,
            None => {}
        }
        Ok(())
    }

    /// Refuses what `O_DIRECT` would.
    fn check(&self, buffer: &[u8], offset: u64) -> io::Result<()> {
        let aligned = (buffer.as_ptr() as u64 | buffer.len() as u64 | offset).is_multiple_of(BLOCK as u64);
        if aligned && offset.saturating_add(buffer.len() as u64) <= self.size {
            return Ok(());
        }
        Err(io::Error::new(io::ErrorKind::InvalidInput, "unaligned or out-of-range transfer"))
    }
}

fn no_power() -> io::Error {
    io::Error::other("the disk lost power")
}

impl Attachment {
    fn powered(&self) -> io::Result<MutexGuard<'_, State>> {
        Some(self.disk.0.lock()).filter(|state| state.boot == self.boot).ok_or_else(no_power)
    }
}

impl Device for Attachment {
    fn size(&self) -> u64 {
        self.disk.0.lock().size
    }

    fn sector_size(&self) -> u32 {
        512
    }

    fn read_at(&self, into: &mut [u8], start: u64) -> io::Result<()> {
        let mut state = self.powered()?;
        state.check(into, start)?;
        state.tally[0] += into.len();
        for (offset, block) in block_offsets(start).zip(into.chunks_mut(BLOCK)) {
            match state.cache.get(&offset).or_else(|| state.durable.get(&offset)) {
                Some(stored) => block.copy_from_slice(&stored[..]),
                None => block.fill(0),
            }
        }
        Ok(())
    }

    fn write_at(&self, data: &[u8], start: u64) -> io::Result<()> {
        let mut state = self.powered()?;
        state.check(data, start)?;
        state.tally[1] += data.len();
        for (offset, block) in block_offsets(start).zip(data.chunks(BLOCK)) {
            block_mut(&mut state.cache, offset).copy_from_slice(block);
        }
        state.unflushed.push((start, data.to_vec()));
        state.burn_fuse()
    }

    fn flush(&self) -> io::Result<()> {
        let mut state = self.powered()?;
        self.flushes.judge(|| {
            state.burn_fuse()?;
            state.unflushed.clear();
            state.tally[2] += 1;
            let cache = std::mem::take(&mut state.cache);
            if std::mem::take(&mut state.fail_next_flush) {
                return Err(io::Error::other("the flush failed"));
            }
            state.durable.extend(cache);
            Ok(())
        })
    }
}

impl fmt::Debug for Attachment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("FakeDisk")
    }
}
