//! One contiguous mapping, registered once with the ring and the NICs, and carved into buffers.
//!
//! An arena is also a budget: its users wait for memory instead of allocating more.
#![allow(unsafe_code, reason = "the arena owns an anonymous mapping")]

use std::collections::BTreeSet;
use std::io;
use std::ops::Range;
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use rustix_futex_sync::Mutex;
use tokio::sync::Notify;

use crate::{BLOCK, IoBuf, Memory};

const TOP_ORDER: usize = 8;
/// The largest buffer that an arena hands out.
pub const MAX_BUFFER: usize = BLOCK << TOP_ORDER;

/// A fixed amount of aligned memory. Clones share it.
#[derive(Clone)]
pub struct Arena(Arc<Mapping>);

struct Mapping {
    start: NonNull<u8>,
    len: usize,
    /// The part of `len` that has not been split off.
    capacity: AtomicUsize,
    memory: Memory,
    /// A buddy allocator: `free[k]` holds the offsets of the free pieces of `BLOCK << k` bytes.
    free: Mutex<[BTreeSet<usize>; TOP_ORDER + 1]>,
    /// Waiters queue here in order, so that small buffers cannot starve a large one.
    queue: tokio::sync::Mutex<()>,
    released: Notify,
}

// SAFETY: the mapping itself never touches the bytes; it hands disjoint pieces to `IoBuf`s.
unsafe impl Send for Mapping {}
// SAFETY: as above, and the free lists are behind a lock.
unsafe impl Sync for Mapping {}

/// The address and length of the mapping, which is unmapped when this is dropped.
struct Pages(usize, usize);

/// A piece of an arena, returned when dropped.
pub(crate) struct Slot {
    mapping: Arc<Mapping>,
    offset: usize,
    order: usize,
}

impl Arena {
    /// Maps `len` bytes, rounded up to a whole number of the largest buffers.
    pub fn new(len: usize) -> io::Result<Self> {
        let len = len.max(1).next_multiple_of(MAX_BUFFER);
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel chooses the address, so no existing memory is affected.
        let start = unsafe { mm::mmap_anonymous(ptr::null_mut(), len, access, MapFlags::PRIVATE)? };
        // Huge pages make pinning and copying cheaper, and a forked process has none of the threads that
        // use the arena. Neither is needed, so a refusal is ignored.
        for advice in [Advice::LinuxHugepage, Advice::LinuxDontFork] {
            // SAFETY: the range is the mapping just made, and this advice leaves its contents alone.
            let _ = unsafe { mm::madvise(start, len, advice) };
        }
        let memory = Memory::new(start.cast(), len, Pages(start.expose_provenance(), len));
        let start = NonNull::new(start.cast()).expect("mmap does not return null");
        Ok(Self::over(start, len, memory, (0..len).step_by(MAX_BUFFER).collect()))
    }

    fn over(start: NonNull<u8>, len: usize, memory: Memory, pieces: BTreeSet<usize>) -> Self {
        let capacity = AtomicUsize::new(pieces.len() * MAX_BUFFER);
        let mut free: [BTreeSet<usize>; TOP_ORDER + 1] = Default::default();
        free[TOP_ORDER] = pieces;
        let free = Mutex::new(free);
        let queue = tokio::sync::Mutex::new(());
        let released = Notify::new();
        Self(Arc::new(Mapping { start, len, capacity, memory, free, queue, released }))
    }

    /// Gives up to `len` unused bytes to a budget of their own. They stay registered as before.
    #[must_use]
    pub fn split_off(&self, len: usize) -> Self {
        let mut free = self.0.free.lock();
        let pieces = std::iter::from_fn(|| free[TOP_ORDER].pop_last()).take(len.div_ceil(MAX_BUFFER));
        let pieces: BTreeSet<_> = pieces.collect();
        self.0.capacity.fetch_sub(pieces.len() * MAX_BUFFER, Ordering::Relaxed);
        Self::over(self.0.start, self.0.len, self.0.memory.clone(), pieces)
    }

    /// How many bytes it has to hand out.
    pub fn capacity(&self) -> usize {
        self.0.capacity.load(Ordering::Relaxed)
    }

    /// A buffer of `len` bytes, at most [`MAX_BUFFER`], as soon as there is room.
    pub async fn alloc(&self, len: usize) -> IoBuf {
        if let Some(buffer) = self.try_alloc(len) {
            return buffer;
        }
        let _turn = self.0.queue.lock().await;
        loop {
            if let Some(buffer) = self.take(len) {
                return buffer;
            }
            self.0.released.notified().await;
        }
    }

    /// A buffer of `len` bytes, if there is room now and nobody is waiting.
    pub fn try_alloc(&self, len: usize) -> Option<IoBuf> {
        drop(self.0.queue.try_lock().ok()?);
        self.take(len)
    }

    fn take(&self, len: usize) -> Option<IoBuf> {
        assert!(len <= MAX_BUFFER, "a buffer of {len} bytes is over the limit");
        let order = len.div_ceil(BLOCK).next_power_of_two().trailing_zeros() as usize;
        let mut free = self.0.free.lock();
        // The lowest address first keeps the working set small and warm.
        let (found, offset) = (order..=TOP_ORDER).find_map(|k| Some((k, free[k].pop_first()?)))?;
        for k in order..found {
            free[k].insert(offset + (BLOCK << k));
        }
        Some(IoBuf::in_arena(Slot { mapping: self.0.clone(), offset, order }, len))
    }

    /// How many bytes are handed out.
    pub fn used_bytes(&self) -> usize {
        let free = self.0.free.lock();
        self.capacity()
            - free.iter().enumerate().map(|(k, pieces)| pieces.len() * (BLOCK << k)).sum::<usize>()
    }

    /// The whole arena, for registering with a NIC.
    pub fn memory(&self) -> &Memory {
        &self.0.memory
    }

    pub(crate) fn addresses(&self) -> Range<*mut u8> {
        self.0.start.as_ptr()..self.0.start.as_ptr().wrapping_add(self.0.len)
    }
}

impl Slot {
    pub(crate) fn start(&self) -> NonNull<u8> {
        // SAFETY: the allocator only makes offsets inside the mapping.
        unsafe { self.mapping.start.add(self.offset) }
    }

    pub(crate) fn capacity(&self) -> usize {
        BLOCK << self.order
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        let mut offset = self.offset;
        let mut order = self.order;
        let mut free = self.mapping.free.lock();
        while order < TOP_ORDER && free[order].remove(&(offset ^ (BLOCK << order))) {
            offset &= !(BLOCK << order);
            order += 1;
        }
        free[order].insert(offset);
        drop(free);
        self.mapping.released.notify_one();
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: every slot holds a reference to the mapping, so no buffer is left in it.
        let _ = unsafe { mm::munmap(ptr::with_exposed_provenance_mut(self.0), self.1) };
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;
    use crate::Env;

    #[tokio::test]
    async fn buffers_are_aligned_disjoint_and_merge_again() {
        let env = Env::simulated(1);
        let arena = Arena::new(4 * MAX_BUFFER).unwrap();
        let mut held: Vec<(u8, IoBuf)> = Vec::new();
        for mark in (0..=255).cycle().take(3000) {
            match arena.try_alloc(env.random::<u32>() as usize % (MAX_BUFFER >> env.below(9)) + 1) {
                Some(mut buffer) => {
                    assert_eq!(buffer.as_ptr() as usize % BLOCK, 0);
                    buffer.fill(mark);
                    held.push((mark, buffer));
                }
                None => {
                    let (mark, buffer) = held.swap_remove(env.random::<u32>() as usize % held.len());
                    assert!(buffer.iter().all(|byte| *byte == mark));
                }
            }
        }
        drop(held);
        let whole: Vec<_> = std::iter::from_fn(|| arena.try_alloc(MAX_BUFFER)).collect();
        assert_eq!((whole.len(), arena.used_bytes()), (4, 4 * MAX_BUFFER));
    }

    #[tokio::test]
    async fn a_waiting_large_buffer_is_not_overtaken() {
        let arena = Arena::new(MAX_BUFFER).unwrap();
        let small = arena.alloc(1).await;
        let mut large = Box::pin(arena.alloc(MAX_BUFFER));
        assert!((&mut large).now_or_never().is_none());
        assert!(arena.try_alloc(1).is_none());
        drop(small);
        assert_eq!(large.now_or_never().unwrap().len(), MAX_BUFFER);
    }
}
