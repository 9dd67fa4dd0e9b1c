//! A long-lived stretch of memory that buffers are cut from, and that NICs may have registered.

use std::ops::Range;
use std::sync::{Arc, Weak};

use rustix_futex_sync::Mutex;

/// Keeps the memory allocated and registered. It gives no access to the bytes. Clones share it.
#[derive(Clone)]
pub struct Memory(Arc<Inner>);

/// Refers to a [`Memory`] without keeping it.
pub struct WeakMemory(Weak<Inner>);

struct Inner {
    addresses: Range<usize>,
    /// Declared before the owner, so that every registration ends before the memory is freed.
    registrations: Mutex<Vec<Box<dyn Send>>>,
    _owner: Mutex<Box<dyn Send>>,
}

impl Memory {
    /// The `len` writable bytes at `start`, which stay allocated until `owner` is dropped.
    pub(crate) fn new(start: *mut u8, len: usize, owner: impl Send + 'static) -> Self {
        let start = start.expose_provenance();
        let registrations = Mutex::default();
        let _owner = Mutex::new(Box::new(owner) as Box<dyn Send>);
        Self(Arc::new(Inner { addresses: start..start + len, registrations, _owner }))
    }

    pub(crate) fn addresses(&self) -> Range<usize> {
        self.0.addresses.clone()
    }

    /// Has `registration` dropped just before the memory is freed.
    pub(crate) fn keep(&self, registration: impl Send + 'static) {
        self.0.registrations.lock().push(Box::new(registration));
    }

    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// A reference that does not keep the memory.
    pub fn downgrade(&self) -> WeakMemory {
        WeakMemory(Arc::downgrade(&self.0))
    }
}

impl WeakMemory {
    /// The memory, unless it has been freed.
    pub fn upgrade(&self) -> Option<Memory> {
        self.0.upgrade().map(Memory)
    }
}
