//! Classic verbs and rdma_cm, opened at run time, behind an interface that cannot free memory
//! which a NIC may still use.
//!
//! An [`Id`] finds a peer and the device that reaches it. A [`Nic`] is one user's share of that
//! device, and a [`QueuePair`] is one reliable connection on it.
#![allow(unsafe_code, reason = "verbs is a C library, and NICs work on memory behind the compiler's back")]

mod cm;
mod domain;
mod loader;
mod nic;
mod ports;
mod queue_pair;
mod send_queue;
#[allow(
    clippy::all,
    clippy::undocumented_unsafe_blocks,
    dead_code,
    nonstandard_style,
    unreachable_pub,
    unsafe_op_in_unsafe_fn,
    reason = "it is generated"
)]
mod sys;
mod windows;

use std::ffi::c_int;
use std::io;
use std::os::fd::{BorrowedFd, RawFd};
use std::ptr::NonNull;
use std::sync::atomic::AtomicU64;

pub use cm::{Event, Id, Offer};
pub use loader::check_library;
use loader::library;
pub use nic::{Completion, FRAGMENT, Nic};
pub use ports::{Port, explain, is_down, ports};
pub use queue_pair::{Fragment, QueuePair, Remote};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

/// What has been asked of the NICs.
#[derive(Debug, Default)]
pub struct Counters {
    /// SEND work requests.
    pub sends: AtomicU64,
    /// Those of them whose data went inside the work request.
    pub inline_sends: AtomicU64,
    /// Messages, or fragments of them, received.
    pub receives: AtomicU64,
    /// RDMA WRITEs of data.
    pub writes: AtomicU64,
    /// RDMA READs.
    pub reads: AtomicU64,
    /// The bytes of those WRITEs and READs.
    pub bulk_bytes: AtomicU64,
    /// Chains of work requests posted.
    pub posts: AtomicU64,
    /// Work requests that asked for a completion.
    pub signalled: AtomicU64,
    /// Memory regions registered.
    pub registrations: AtomicU64,
}

/// A verbs object, destroyed when this is dropped.
struct Owned<T> {
    object: NonNull<T>,
    destroy: unsafe extern "C" fn(*mut T) -> c_int,
}

// SAFETY: verbs objects may be used from any thread, and from several at once.
unsafe impl<T> Send for Owned<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Owned<T> {}

impl<T> Owned<T> {
    /// Takes what a verb returned, with `errno` still as that verb left it.
    ///
    /// # Safety
    /// `object` is null or new, `destroy` is its destructor, and what it was made from outlives it.
    unsafe fn new(
        what: &str,
        object: *mut T,
        destroy: unsafe extern "C" fn(*mut T) -> c_int,
    ) -> io::Result<Self> {
        NonNull::new(object).map(|object| Self { object, destroy }).ok_or_else(|| creation_failed(what))
    }

    fn as_ptr(&self) -> *mut T {
        self.object.as_ptr()
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: as promised to `new`. A refusal only leaks the object.
        unsafe { (self.destroy)(self.object.as_ptr()) };
    }
}

/// Queues are pinned as buffers are, so making anything can run into the memlock limit.
fn creation_failed(what: &str) -> io::Error {
    let error = io::Error::last_os_error();
    let limit = rustix::process::getrlimit(rustix::process::Resource::Memlock).current;
    match (error.raw_os_error(), limit) {
        (Some(libc::ENOMEM | libc::EPERM), Some(limit)) => io::Error::new(
            io::ErrorKind::OutOfMemory,
            format!(
                "cannot {what}, since the memlock limit of {} KiB is too low; raise it with `ulimit -l unlimited`, \
                 or with LimitMEMLOCK=infinity under systemd",
                limit >> 10
            ),
        ),
        _ => io::Error::other(format!("cannot {what}: {error}")),
    }
}

/// Checks a verb that returns 0, an error number, or -1 with the number in `errno`.
fn check(returned: c_int) -> io::Result<()> {
    match returned {
        0 => Ok(()),
        -1 => Err(io::Error::last_os_error()),
        number => Err(io::Error::from_raw_os_error(number.saturating_abs())),
    }
}

/// The provider's functions, which the headers call inline.
///
/// # Safety
/// `context` is open for as long as the result is used.
unsafe fn operations<'a>(context: *mut sys::ibv_context) -> &'a sys::ibv_context_ops {
    // SAFETY: the table does not change once a context is open.
    unsafe { &(*context).ops }
}

/// Makes a channel's descriptor non-blocking, and has the current runtime watch it.
///
/// # Safety
/// The descriptor stays open until the result is dropped.
unsafe fn watch(descriptor: RawFd) -> io::Result<AsyncFd<RawFd>> {
    // SAFETY: the caller's promise.
    unsafe {
        rustix::io::ioctl_fionbio(BorrowedFd::borrow_raw(descriptor), true)?;
        Ok(AsyncFd::register_with_interest(descriptor, Interest::READABLE)?)
    }
}
