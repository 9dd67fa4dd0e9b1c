//! One core's io_uring, driven from inside its tokio runtime.
//!
//! Operations queue their entries and wake the driver task, which runs after the other runnable
//! tasks and so submits their entries with one system call. An operation's buffer stays in the
//! ring's table until its last completion has arrived, whatever happens to its future.
#![allow(unsafe_code, reason = "the kernel works on buffers behind the compiler's back")]

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::LocalBoxFuture;
use io_uring::{IoUring, opcode, squeue, types};
use slab::Slab;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::{Notify, oneshot};

use super::{Device, Disk, FileDevice, Segment};
use crate::{Arena, Env, IoBuf, Task};

/// Entries in the kernel at once. Further ones wait in the backlog.
const DEPTH: u32 = 512;
/// This many entries are submitted at once. If they waited for the driver, a device that completes its work in bursts
/// would stand idle while each burst is replaced.
const BATCH: usize = 4;
/// Devices on one core.
const MAX_FILES: u32 = 256;

/// The ring of the current thread.
pub struct Ring {
    env: Env,
    shared: Rc<Shared>,
    next_file: Cell<u32>,
    _driver: Task,
}

struct Shared {
    state: RefCell<State>,
    queued: Notify,
    /// The arena, if the kernel agreed to pin it as fixed buffer 0.
    fixed: Option<Arena>,
}

struct State {
    uring: IoUring,
    operations: Slab<Operation>,
    backlog: VecDeque<squeue::Entry>,
    in_kernel: u32,
}

struct Operation {
    buffer: Held,
    entries_left: usize,
    bytes_left: usize,
    error: Option<io::Error>,
    done: oneshot::Sender<io::Result<Held>>,
}

enum Held {
    Target(IoBuf),
    Source(#[expect(dead_code, reason = "held so that the kernel can read it")] Bytes),
}

struct RingDisk {
    ring: Rc<Ring>,
    device: Arc<FileDevice>,
    file: types::Fixed,
}

impl Ring {
    /// Sets up a ring. Buffers from `arena` become fixed buffers if the memlock limit allows.
    pub fn new(env: &Env, arena: Option<&Arena>) -> io::Result<Rc<Self>> {
        let uring = IoUring::builder().dontfork().build(DEPTH)?;
        uring.submitter().register_files(&[-1; MAX_FILES as usize])?;
        let fixed = arena.filter(|arena| register(&uring, arena)).cloned();
        // SAFETY: the `Driver` owns this beside a reference to the ring, and drops this first.
        let completions = unsafe { AsyncFd::register_with_interest(uring.as_raw_fd(), Interest::READABLE)? };
        let state = State { uring, operations: Slab::new(), backlog: VecDeque::new(), in_kernel: 0 };
        let shared = Rc::new(Shared { state: RefCell::new(state), queued: Notify::new(), fixed });
        let driver = env.local_task(Driver { completions, shared: shared.clone() }.run());
        Ok(Rc::new(Self { env: env.clone(), shared, next_file: Cell::new(0), _driver: driver }))
    }

    /// Registers `device` as a fixed file.
    pub fn attach(self: &Rc<Self>, device: Arc<FileDevice>) -> io::Result<Rc<dyn Disk>> {
        let file = self.next_file.get();
        if file == MAX_FILES {
            return Err(io::Error::other(format!("one core serves at most {MAX_FILES} devices")));
        }
        self.shared
            .state
            .borrow()
            .uring
            .submitter()
            .register_files_update(file, &[device.file.as_raw_fd()])?;
        self.next_file.set(file + 1);
        Ok(Rc::new(RingDisk { ring: self.clone(), device, file: types::Fixed(file) }))
    }
}

fn register(uring: &IoUring, arena: &Arena) -> bool {
    let span = arena.addresses();
    let len = span.end.addr() - span.start.addr();
    let whole = libc::iovec { iov_base: span.start.cast(), iov_len: len };
    // SAFETY: `Shared::fixed` keeps the mapping alive until after the ring is closed.
    let result = unsafe { uring.submitter().register_buffers(&[whole]) };
    if let Err(error) = &result {
        let mib = len >> 20;
        tracing::info!(
            "io_uring runs without fixed buffers ({error}); to use them, raise `ulimit -l` by {mib} MiB a core"
        );
    }
    result.is_ok()
}

/// The descriptor is declared first, so it leaves the reactor before the ring can close.
struct Driver {
    completions: AsyncFd<RawFd>,
    shared: Rc<Shared>,
}

impl Driver {
    async fn run(self) {
        loop {
            tokio::select! {
                biased;
                () = self.shared.queued.notified() => {}
                Ok(mut ready) = self.completions.readable() => ready.clear_ready(),
            }
            loop {
                let turned = self.shared.state.borrow_mut().turn();
                let Err(error) = turned else { break };
                // The kernel is short of memory. The entries stay queued, so try them again.
                tracing::warn!("io_uring did not take a submission: {error}");
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
        }
    }
}

impl State {
    /// Submits what fits and delivers what has completed.
    fn turn(&mut self) -> io::Result<()> {
        loop {
            self.reap();
            let mut queue = self.uring.submission();
            while self.in_kernel < DEPTH
                && let Some(entry) = self.backlog.pop_front()
            {
                // SAFETY: the entry points into a buffer that `operations` owns until the entry
                // completes, and moving an `IoBuf` or a `Bytes` does not move its bytes.
                unsafe { queue.push(&entry) }.expect("the queue holds DEPTH entries");
                self.in_kernel += 1;
            }
            if queue.is_empty() {
                return Ok(());
            }
            drop(queue);
            match self.uring.submit() {
                Err(error) if error.kind() != io::ErrorKind::Interrupted => return Err(error),
                _ => {}
            }
        }
    }

    fn reap(&mut self) {
        for completion in self.uring.completion() {
            self.in_kernel -= 1;
            let key = usize::try_from(completion.user_data()).expect("a key of the table");
            let operation = &mut self.operations[key];
            match usize::try_from(completion.result()) {
                Ok(bytes) => operation.bytes_left -= bytes,
                Err(_) => operation.error = Some(io::Error::from_raw_os_error(-completion.result())),
            }
            operation.entries_left -= 1;
            if operation.entries_left == 0 {
                let Operation { buffer, bytes_left, error, done, .. } = self.operations.remove(key);
                let short = || (bytes_left > 0).then(|| io::Error::other("the device cut a transfer short"));
                let _ = done.send(error.or_else(short).map_or(Ok(buffer), Err));
            }
        }
    }
}

impl Drop for State {
    fn drop(&mut self) {
        while self.in_kernel > 0 {
            match self.uring.submit_and_wait(1) {
                // The kernel may still use the buffers, so they must never be freed.
                Err(error) if error.kind() != io::ErrorKind::Interrupted => {
                    return std::mem::forget(std::mem::take(&mut self.operations));
                }
                _ => self.reap(),
            }
        }
        // Closing a ring releases its files only some time later, which would keep them locked.
        let _ = self.uring.submitter().unregister_files();
    }
}

impl RingDisk {
    fn is_fixed(&self, bytes: &[u8]) -> bool {
        self.ring
            .shared
            .fixed
            .as_ref()
            .is_some_and(|arena| arena.addresses().contains(&bytes.as_ptr().cast_mut()))
    }

    async fn perform(
        &self,
        buffer: Held,
        entries: Vec<squeue::Entry>,
        bytes_left: usize,
    ) -> io::Result<Held> {
        if entries.is_empty() {
            return Ok(buffer);
        }
        let (done, result) = oneshot::channel();
        {
            let mut state = self.ring.shared.state.borrow_mut();
            let operation = Operation { buffer, entries_left: entries.len(), bytes_left, error: None, done };
            let key = state.operations.insert(operation) as u64;
            state.backlog.extend(entries.into_iter().map(|entry| entry.user_data(key)));
            if state.backlog.len() >= BATCH {
                // The driver sees to a failure.
                let _ = state.turn();
            }
        }
        self.ring.shared.queued.notify_one();
        result.await.map_err(|_| io::Error::other("the ring was shut down"))?
    }
}

/// Builds an entry for each segment from its start, length and disk offset, and sums the lengths.
fn entries(
    segments: &[Segment],
    buffer_len: usize,
    entry: impl Fn(usize, u32, u64) -> squeue::Entry,
) -> (Vec<squeue::Entry>, usize) {
    let entries = segments.iter().map(|Segment { buffer, disk_offset }| {
        assert!(buffer.start <= buffer.end && buffer.end <= buffer_len, "a segment lies outside its buffer");
        entry(buffer.start, u32::try_from(buffer.len()).expect("a transfer is under 4 GiB"), *disk_offset)
    });
    (entries.collect(), segments.iter().map(|segment| segment.buffer.len()).sum())
}

impl Drop for RingDisk {
    /// Lets go of the device's lock. The slot is never used again, since queued entries may name it.
    fn drop(&mut self) {
        let _ = self.ring.shared.state.borrow().uring.submitter().register_files_update(self.file.0, &[-1]);
    }
}

impl Disk for RingDisk {
    fn read(&self, mut buffer: IoBuf, segments: Vec<Segment>) -> LocalBoxFuture<'_, io::Result<IoBuf>> {
        let (fixed, len, base) = (self.is_fixed(&buffer), buffer.len(), buffer.as_mut_ptr());
        let (entries, bytes) = entries(&segments, len, |start, len, at| match fixed {
            true => opcode::ReadFixed::new(self.file, base.wrapping_add(start), len, 0).offset(at).build(),
            false => opcode::Read::new(self.file, base.wrapping_add(start), len).offset(at).build(),
        });
        Box::pin(async move {
            match self.perform(Held::Target(buffer), entries, bytes).await? {
                Held::Target(buffer) => Ok(buffer),
                Held::Source(_) => unreachable!("an operation returns the buffer that it was given"),
            }
        })
    }

    fn write(&self, data: Bytes, segments: Vec<Segment>) -> LocalBoxFuture<'_, io::Result<()>> {
        let (fixed, base) = (self.is_fixed(&data), data.as_ptr());
        let (entries, bytes) = entries(&segments, data.len(), |start, len, at| match fixed {
            true => opcode::WriteFixed::new(self.file, base.wrapping_add(start), len, 0).offset(at).build(),
            false => opcode::Write::new(self.file, base.wrapping_add(start), len).offset(at).build(),
        });
        Box::pin(async move { self.perform(Held::Source(data), entries, bytes).await.map(drop) })
    }

    fn flush(&self) -> LocalBoxFuture<'_, io::Result<()>> {
        // The kernel would hand it to a thread as well. `flushes` says why it must be one of ours.
        let device = self.device();
        Box::pin(self.ring.env.blocking(move || device.flush()))
    }

    /// The flush's thread writes too, which spares the reactor a wake-up between the two.
    fn write_and_flush(&self, disk_offset: u64, data: IoBuf) -> LocalBoxFuture<'_, io::Result<()>> {
        let device = self.device();
        Box::pin(
            self.ring.env.blocking(move || device.write_at(&data, disk_offset).and_then(|()| device.flush())),
        )
    }

    fn device(&self) -> Arc<dyn Device> {
        self.device.clone()
    }

    fn engine(&self) -> &'static str {
        if self.ring.shared.fixed.is_some() { "io_uring, fixed buffers" } else { "io_uring" }
    }
}
