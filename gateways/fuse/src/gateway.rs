//! The mount's state, and how its requests are run without tying up the threads that read them.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use fuser::{Errno, FileHandle, FopenFlags, Request};
use rustix::fs::OFlags;
use rustix_futex_sync::RwLock;
use sheen_client::gateway::ClientExt;
use sheen_client::{Attr, Client, Error, File, Namespace, Result};
use sheen_proto::activity::Op;
use slab::Slab;
use tokio::runtime::Handle;

use crate::busy_poll::BusyPoll;
use crate::calls::Calls;
use crate::control::Questions;
use crate::convert::credentials;
use crate::directory::OpenDirectory;
use crate::file::{OpenFile, Write};
use crate::held::Held;
use crate::interrupts::Caller;
use crate::kernel::MountKernel;
use crate::lender::Lender;
use crate::locks::Waiters;
use crate::readers::Readers;
use crate::removed::Retries;

/// How many asynchronous requests the kernel may have in flight.
pub(crate) const MAX_BACKGROUND: u16 = 128;
/// The most data in a request.
pub(crate) const MAX_REQUEST: u32 = 1 << 20;

pub(crate) struct Gateway {
    pub(crate) client: Client,
    pub(crate) files: Arc<Handles<OpenFile>>,
    pub(crate) directories: Arc<Handles<OpenDirectory>>,
    pub(crate) held: Arc<Held>,
    pub(crate) kernel: Arc<MountKernel>,
    pub(crate) lender: Arc<Lender>,
    pub(crate) retries: Arc<Retries>,
    pub(crate) waiters: Waiters,
    pub(crate) questions: Questions,
    pub(crate) calls: Arc<Calls>,
    pub(crate) readers: Arc<Readers>,
    /// Whether the kernel lets a file that bypasses the page cache be mapped shared, as from Linux 6.6.
    pub(crate) maps_direct_files: bool,
    runtime: Handle,
    busy_poll: BusyPoll,
    /// How many more threads may wait inside a write. One always stays free for other requests.
    spare_threads: AtomicUsize,
}

pub(crate) struct Handles<T>(RwLock<Slab<Arc<T>>>);

impl<T> Handles<T> {
    pub(crate) fn insert(&self, open: Arc<T>) -> FileHandle {
        FileHandle(self.0.write().insert(open) as u64)
    }

    pub(crate) fn get(&self, handle: FileHandle) -> Result<Arc<T>> {
        usize::try_from(handle.0).ok().and_then(|key| self.0.read().get(key).cloned()).ok_or(Error::BadHandle)
    }

    pub(crate) fn remove(&self, handle: FileHandle) -> Option<Arc<T>> {
        self.0.write().try_remove(usize::try_from(handle.0).ok()?)
    }
}

impl Gateway {
    pub(crate) fn new(client: Client, threads: usize) -> Self {
        let files = Arc::new(Handles(RwLock::default()));
        let directories = Arc::new(Handles(RwLock::default()));
        let held = Arc::<Held>::default();
        let kernel = Arc::new(MountKernel::new(held.clone()));
        Self {
            lender: Arc::new(Lender::new(client.namespace(), held.clone(), kernel.clone())),
            calls: Arc::new(Calls::new(client.meters().clone())),
            client,
            files,
            directories,
            kernel,
            held,
            retries: Arc::default(),
            waiters: Waiters::default(),
            questions: Questions::default(),
            readers: Arc::new(Readers::new(threads)),
            maps_direct_files: false,
            runtime: Handle::current(),
            busy_poll: BusyPoll::default(),
            spare_threads: AtomicUsize::new(threads - 1),
        }
    }

    pub(crate) fn namespace(&self, request: &Request) -> Namespace {
        self.client.namespace_for(credentials(request))
    }

    /// What makes a handle of a file that is opened with `flags`.
    pub(crate) fn opener(
        &self,
        flags: OFlags,
    ) -> impl FnOnce(&Attr, File) -> (FileHandle, Arc<OpenFile>) + use<> {
        let files = self.files.clone();
        let held = self.held.clone();
        let kernel = self.kernel.clone();
        let mode = self.open_mode(flags);
        move |attr, file| {
            held.add_handle(attr, |inode| {
                let open = Arc::new(OpenFile::new(attr, file, flags, mode, inode, kernel));
                (files.insert(open.clone()), open)
            })
        }
    }

    /// How the kernel is to treat a file that is opened with `flags`.
    fn open_mode(&self, flags: OFlags) -> FopenFlags {
        let never_mapped =
            flags & OFlags::ACCMODE == OFlags::WRONLY || flags.intersects(OFlags::DIRECT | OFlags::APPEND);
        match self.maps_direct_files || never_mapped {
            true => FopenFlags::FOPEN_DIRECT_IO | FopenFlags::FOPEN_PARALLEL_DIRECT_WRITES,
            // The kernel then checks the size and the mtime before each read.
            false => FopenFlags::empty(),
        }
    }

    /// Starts `work` on this thread, which finishes whatever the client's caches can answer, and
    /// leaves the rest to the runtime.
    pub(crate) fn run(&self, work: impl Future<Output = ()> + Send + 'static) {
        self.readers.shown();
        crate::handover::start(&self.runtime, work);
        self.expect_request();
    }

    /// This thread is done with a request, whose caller may be about to make another.
    pub(crate) fn expect_request(&self) {
        self.readers.shown_while(|| self.busy_poll.until(|| self.kernel.has_request()));
    }

    /// `data` lives in this thread's buffer, so either the thread waits or the data is copied once more.
    pub(crate) fn write(
        &self,
        caller: Caller,
        open: Arc<OpenFile>,
        write: Write,
        data: &[u8],
        reply: impl FnOnce(Result<(), Errno>) + Send + 'static,
    ) {
        self.calls.meters.written_bytes.fetch_add(data.len() as u64, Ordering::Relaxed);
        if self
            .spare_threads
            .fetch_update(Ordering::Relaxed, Ordering::Relaxed, |spare| spare.checked_sub(1))
            .is_ok()
        {
            let wait = || {
                self.runtime.block_on(self.calls.serve(
                    Some(Op::Write),
                    caller,
                    pin!(open.write(write, data)),
                ))
            };
            let outcome = self.readers.shown_while(wait);
            self.spare_threads.fetch_add(1, Ordering::Relaxed);
            reply(outcome);
            self.expect_request();
        } else {
            let data = data.to_vec();
            let calls = self.calls.clone();
            self.run(async move {
                reply(calls.serve(Some(Op::Write), caller, pin!(open.write(write, &data))).await)
            });
        }
    }
}
