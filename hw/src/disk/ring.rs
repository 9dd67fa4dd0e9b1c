//! One core's io_uring, driven from inside its tokio runtime.
//!
//! Operations queue their entries and wake the driver task, which runs after the other runnable
//! tasks and so submits their entries with one system call. An operation's buffer stays in the
//! ring's table until its last completion has arrived, whatever happens to its future.
//!
//! A busy drive answers `EAGAIN` or `EINTR`, or does only part of a transfer. What is left is submitted again.
#![allow(unsafe_code, reason = "the kernel works on buffers behind the compiler's back")]

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::{LocalBoxFuture, OptionFuture};
use io_uring::{IoUring, opcode, squeue, types};
use rustix::io::Errno;
use slab::Slab;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::{Notify, oneshot};

use super::{Device, Disk, FileDevice, Segment};
use crate::{Arena, BLOCK, Env, IoBuf, Task};

/// Entries in the kernel at once. Further ones wait in the backlog.
const DEPTH: u32 = 512;
/// This many entries are submitted at once. If they waited for the driver, a device that completes its work in bursts
/// would stand idle while each burst is replaced.
const BATCH: usize = 4;
/// Devices on one core.
const MAX_FILES: u32 = 256;
/// A transfer that makes no progress is tried this often, with this pause in between.
const MAX_ATTEMPTS: u32 = 1000;
const PAUSE: Duration = Duration::from_millis(1);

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
    transfers: Slab<Transfer>,
    /// The transfers that are to be submitted now, and after a pause.
    backlog: VecDeque<usize>,
    postponed: Vec<usize>,
    in_kernel: u32,
    /// What the next submissions are to come to, in place of all their bytes.
    #[cfg(test)]
    faults: VecDeque<i32>,
}

/// What is left of one segment of an operation.
struct Transfer {
    operation: usize,
    file: types::Fixed,
    direction: Direction,
    is_fixed: bool,
    address: *mut u8,
    len: u32,
    disk_offset: u64,
    attempts: u32,
    #[cfg(test)]
    fault: Option<i32>,
}

#[derive(Clone, Copy)]
enum Direction {
    Read,
    Write,
}

/// What becomes of a transfer after a completion.
enum Next {
    Submit,
    Postpone,
    End(io::Result<()>),
}

struct Operation {
    buffer: Held,
    transfers_left: usize,
    error: Option<io::Error>,
    done: oneshot::Sender<io::Result<Held>>,
}

enum Held {
    Target(IoBuf),
    Source(Bytes),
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
        let state = State {
            uring,
            operations: Slab::new(),
            transfers: Slab::new(),
            backlog: VecDeque::new(),
            postponed: Vec::new(),
            in_kernel: 0,
            #[cfg(test)]
            faults: VecDeque::new(),
        };
        let shared = Rc::new(Shared { state: RefCell::new(state), queued: Notify::new(), fixed });
        let driver = env.local_task(Driver { completions, shared: shared.clone() }.run());
        Ok(Rc::new(Self { env: env.clone(), shared, next_file: Cell::new(0), _driver: driver }))
    }

    /// Has each of the next submissions transfer only this many bytes or, if it is negative, fail with that errno.
    #[cfg(test)]
    pub(super) fn inject(&self, faults: impl IntoIterator<Item = i32>) {
        self.shared.state.borrow_mut().faults.extend(faults);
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
        let mut resume = None;
        loop {
            if resume.is_none() && !self.shared.state.borrow().postponed.is_empty() {
                resume = Some(Box::pin(tokio::time::sleep(PAUSE)));
            }
            tokio::select! {
                biased;
                Some(()) = OptionFuture::from(resume.as_mut()) => {
                    resume = None;
                    let state = &mut *self.shared.state.borrow_mut();
                    state.backlog.extend(state.postponed.drain(..));
                }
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

impl Transfer {
    fn entry(&self) -> squeue::Entry {
        let Self { file, address, len, disk_offset, .. } = *self;
        #[cfg(test)]
        let len = self.fault.map_or(len, |fault| fault.max(0).cast_unsigned().min(len));
        let entry = match (self.direction, self.is_fixed) {
            (Direction::Read, true) => {
                opcode::ReadFixed::new(file, address, len, 0).offset(disk_offset).build()
            }
            (Direction::Read, false) => opcode::Read::new(file, address, len).offset(disk_offset).build(),
            (Direction::Write, true) => {
                opcode::WriteFixed::new(file, address, len, 0).offset(disk_offset).build()
            }
            (Direction::Write, false) => opcode::Write::new(file, address, len).offset(disk_offset).build(),
        };
        // A kernel thread waits for the drive's queue, where another direct attempt could find it full again.
        if self.attempts > 0 { entry.flags(squeue::Flags::ASYNC) } else { entry }
    }

    /// Takes in a completion: a number of bytes, or a negative errno.
    fn complete(&mut self, result: i32) -> Next {
        #[cfg(test)]
        let result = self.fault.filter(|fault| *fault < 0).unwrap_or(result);
        let cut_short = || io::Error::other("the device cut a transfer short");
        let stalled = match u32::try_from(result) {
            Ok(bytes) if bytes >= self.len => return Next::End(Ok(())),
            // The device ends here.
            Ok(0) => return Next::End(Err(cut_short())),
            Ok(bytes) if bytes as usize >= BLOCK => {
                // Direct I/O goes on from the start of a block.
                let done = bytes - bytes % u32::try_from(BLOCK).expect("4 KiB");
                self.address = self.address.wrapping_add(done as usize);
                self.len -= done;
                self.disk_offset += u64::from(done);
                return Next::Submit;
            }
            Ok(_) => cut_short(),
            Err(_) => match Errno::from_raw_os_error(-result) {
                errno @ (Errno::AGAIN | Errno::INTR) => errno.into(),
                errno => return Next::End(Err(errno.into())),
            },
        };
        self.attempts += 1;
        if self.attempts < MAX_ATTEMPTS { Next::Postpone } else { Next::End(Err(stalled)) }
    }
}

impl State {
    /// Submits what fits and delivers what has completed.
    fn turn(&mut self) -> io::Result<()> {
        loop {
            self.reap();
            let mut queue = self.uring.submission();
            while self.in_kernel < DEPTH
                && let Some(key) = self.backlog.pop_front()
            {
                #[cfg(test)]
                {
                    self.transfers[key].fault = self.faults.pop_front();
                }
                let entry = self.transfers[key].entry().user_data(key as u64);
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
            let outcome = match self.transfers[key].complete(completion.result()) {
                Next::Submit => {
                    self.backlog.push_back(key);
                    continue;
                }
                Next::Postpone => {
                    self.postponed.push(key);
                    continue;
                }
                Next::End(outcome) => outcome,
            };
            let key = self.transfers.remove(key).operation;
            let operation = &mut self.operations[key];
            operation.error = outcome.err().or(operation.error.take());
            operation.transfers_left -= 1;
            if operation.transfers_left == 0 {
                let Operation { buffer, error, done, .. } = self.operations.remove(key);
                let _ = done.send(error.map_or(Ok(buffer), Err));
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

    async fn perform(&self, mut buffer: Held, segments: Vec<Segment>) -> io::Result<Held> {
        if segments.is_empty() {
            return Ok(buffer);
        }
        let (direction, is_fixed, buffer_len, base) = match &mut buffer {
            Held::Target(target) => {
                (Direction::Read, self.is_fixed(target), target.len(), target.as_mut_ptr())
            }
            Held::Source(data) => {
                (Direction::Write, self.is_fixed(data), data.len(), data.as_ptr().cast_mut())
            }
        };
        let (done, result) = oneshot::channel();
        {
            let state = &mut *self.ring.shared.state.borrow_mut();
            let operation = state.operations.insert(Operation {
                buffer,
                transfers_left: segments.len(),
                error: None,
                done,
            });
            for Segment { buffer, disk_offset } in segments {
                assert!(
                    buffer.start <= buffer.end && buffer.end <= buffer_len,
                    "a segment lies outside its buffer"
                );
                state.backlog.push_back(state.transfers.insert(Transfer {
                    operation,
                    file: self.file,
                    direction,
                    is_fixed,
                    address: base.wrapping_add(buffer.start),
                    len: u32::try_from(buffer.len()).expect("a transfer is under 4 GiB"),
                    disk_offset,
                    attempts: 0,
                    #[cfg(test)]
                    fault: None,
                }));
            }
            if state.backlog.len() >= BATCH {
                // The driver sees to a failure.
                let _ = state.turn();
            }
        }
        self.ring.shared.queued.notify_one();
        result.await.map_err(|_| io::Error::other("the ring was shut down"))?
    }
}

impl Drop for RingDisk {
    /// Lets go of the device's lock. The slot is never used again, since queued entries may name it.
    fn drop(&mut self) {
        let _ = self.ring.shared.state.borrow().uring.submitter().register_files_update(self.file.0, &[-1]);
    }
}

impl Disk for RingDisk {
    fn read(&self, buffer: IoBuf, segments: Vec<Segment>) -> LocalBoxFuture<'_, io::Result<IoBuf>> {
        Box::pin(async move {
            match self.perform(Held::Target(buffer), segments).await? {
                Held::Target(buffer) => Ok(buffer),
                Held::Source(_) => unreachable!("an operation returns the buffer that it was given"),
            }
        })
    }

    fn write(&self, data: Bytes, segments: Vec<Segment>) -> LocalBoxFuture<'_, io::Result<()>> {
        Box::pin(async move { self.perform(Held::Source(data), segments).await.map(drop) })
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
