//! The aligned buffer that disks and networks read into and write from.
#![allow(unsafe_code, reason = "a buffer is a view of raw, aligned memory")]

use std::alloc::{self, Layout};
use std::fmt;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;

use bytes::Bytes;

use crate::Memory;
use crate::arena::Slot;

/// The alignment of every buffer, and the unit of every disk transfer.
pub const BLOCK: usize = 4096;

/// Memory for I/O, with a single owner. Unless it was adopted, it is aligned for direct I/O.
///
/// A buffer from an arena holds whatever its last user left there.
pub struct IoBuf {
    start: NonNull<u8>,
    len: usize,
    home: Home,
}

enum Home {
    Arena(#[expect(dead_code, reason = "dropping it returns the memory")] Slot),
    Heap(Layout),
    Adopted(Memory),
}

/// A caller's memory for one request.
#[derive(Debug)]
pub enum Bulk {
    /// The server may read it.
    Source(Bytes),
    /// The server may fill it.
    Sink(IoBuf),
}

impl Deref for Bulk {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            Self::Source(data) => data,
            Self::Sink(buffer) => buffer,
        }
    }
}

/// A boxed value that is only ever dropped, so that a pointer into it stays valid.
struct Parked<T>(*mut T);

// SAFETY: it is a `Box<T>` in all but name.
unsafe impl<T: Send> Send for Parked<T> {}

impl<T> Drop for Parked<T> {
    fn drop(&mut self) {
        // SAFETY: the pointer came from `Box::into_raw`, and this is its only owner.
        drop(unsafe { Box::from_raw(self.0) });
    }
}

// SAFETY: the buffer is the only handle to its bytes, like a `Box<[u8]>`, and every kind of home may
// be released from any thread.
unsafe impl Send for IoBuf {}
// SAFETY: a shared reference only reads the bytes.
unsafe impl Sync for IoBuf {}

impl IoBuf {
    /// A zeroed buffer on the heap, for I/O off the data path.
    pub fn zeroed(len: usize) -> Self {
        let layout = Layout::from_size_align(len.max(1), BLOCK).expect("a buffer fits the address space");
        // SAFETY: the layout's size is at least one.
        let start = unsafe { alloc::alloc_zeroed(layout) };
        let start = NonNull::new(start).unwrap_or_else(|| alloc::handle_alloc_error(layout));
        Self { start, len, home: Home::Heap(layout) }
    }

    /// A heap buffer of whole blocks that holds `bytes` and then zeros.
    pub fn padded(bytes: &[u8]) -> Self {
        let mut buffer = Self::zeroed(bytes.len().next_multiple_of(BLOCK));
        buffer[..bytes.len()].copy_from_slice(bytes);
        buffer
    }

    pub(crate) fn in_arena(slot: Slot, len: usize) -> Self {
        assert!(len <= slot.capacity(), "the slot is too small");
        Self { start: slot.start(), len, home: Home::Arena(slot) }
    }

    /// A buffer of the bytes of `owner`, which is dropped with the last part of the buffer and the
    /// last clone of the [`Memory`].
    pub fn adopt<T: AsMut<[u8]> + Send + 'static>(owner: T) -> (Self, Memory) {
        let parked = Parked(Box::into_raw(Box::new(owner)));
        // SAFETY: the box is alive, and after this borrow nothing touches it until it is dropped.
        let bytes = NonNull::from(unsafe { &mut *parked.0 }.as_mut());
        let start = bytes.cast::<u8>();
        let len = bytes.len();
        let memory = Memory::new(start.as_ptr(), len, parked);
        (Self { start, len, home: Home::Adopted(memory.clone()) }, memory)
    }

    /// Cuts the first `len` bytes off an adopted buffer.
    #[must_use]
    pub fn split_to(&mut self, len: usize) -> Self {
        let Home::Adopted(memory) = &self.home else { panic!("only an adopted buffer can be split") };
        assert!(len <= self.len, "the cut lies outside the buffer");
        let front = Self { start: self.start, len, home: Home::Adopted(memory.clone()) };
        // SAFETY: `len` is within the buffer.
        self.start = unsafe { self.start.add(len) };
        self.len -= len;
        front
    }

    /// Undoes [`IoBuf::split_to`]: `next` must be the part that follows this one.
    pub fn join(&mut self, next: Self) {
        let same = matches!((&self.home, &next.home), (Home::Adopted(ours), Home::Adopted(theirs)) if ours.is(theirs));
        assert!(
            same && self.start.addr().get() + self.len == next.start.addr().get(),
            "the parts do not fit"
        );
        self.len += next.len;
    }

    /// Makes the buffer read-only and shareable, without a copy. It goes home with the last clone.
    pub fn freeze(self) -> Bytes {
        Bytes::from_owner(self)
    }
}

impl Deref for IoBuf {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: `home` keeps `len` bytes at `start` allocated, and they began as zeros or as a slice.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr(), self.len) }
    }
}

impl DerefMut for IoBuf {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`. No other buffer overlaps this one, and a device gets at a buffer
        // only while its operation owns it.
        unsafe { std::slice::from_raw_parts_mut(self.start.as_ptr(), self.len) }
    }
}

impl AsRef<[u8]> for IoBuf {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl Drop for IoBuf {
    fn drop(&mut self) {
        if let Home::Heap(layout) = self.home {
            // SAFETY: `zeroed` allocated `start` with this layout.
            unsafe { alloc::dealloc(self.start.as_ptr(), layout) };
        }
    }
}

impl fmt::Debug for IoBuf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "IoBuf({} bytes)", self.len)
    }
}
