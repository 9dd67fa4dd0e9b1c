//! The mount's state, and how its requests are run without tying up the threads that read them.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use fuser::{FileHandle, FopenFlags, Request};
use futures_util::FutureExt;
use parking_lot::{Mutex, RwLock};
use rustix::fs::OFlags;
use sheen_client::{Attr, Client, Error, File, Namespace, Result, SetAttr};
use slab::Slab;
use tokio::runtime::Handle;

use crate::convert::credentials;
use crate::directory::OpenDirectory;
use crate::rollback::Rollback;

const SETUID_OR_SETGID: u16 = 0o6000;

pub(crate) struct Gateway {
    pub(crate) client: Client,
    pub(crate) files: Arc<Handles<OpenFile>>,
    pub(crate) directories: Arc<Handles<OpenDirectory>>,
    runtime: Handle,
    /// How many more threads may wait inside a write. One always stays free for other requests.
    spare_threads: AtomicUsize,
}

pub(crate) struct Handles<T>(RwLock<Slab<Arc<T>>>);

pub(crate) struct OpenFile {
    pub(crate) file: File,
    /// The file is setuid or setgid, which an unprivileged write must clear.
    privileged: AtomicBool,
    namespace: Namespace,
    pub(crate) writable: bool,
    rollback: Mutex<Rollback>,
}

/// A write, apart from its data.
#[derive(Clone, Copy)]
pub(crate) struct Write {
    pub(crate) offset: u64,
    /// Ignore the offset: the kernel's idea of the end may be out of date.
    pub(crate) append: bool,
    pub(crate) durable: bool,
    pub(crate) unprivileged: bool,
}

impl<T> Handles<T> {
    pub(crate) fn insert(&self, open: T) -> FileHandle {
        FileHandle(self.0.write().insert(Arc::new(open)) as u64)
    }

    pub(crate) fn get(&self, handle: FileHandle) -> Result<Arc<T>> {
        usize::try_from(handle.0).ok().and_then(|key| self.0.read().get(key).cloned()).ok_or(Error::BadHandle)
    }

    pub(crate) fn remove(&self, handle: FileHandle) -> Option<Arc<T>> {
        self.0.write().try_remove(usize::try_from(handle.0).ok()?)
    }
}

impl Handles<OpenFile> {
    pub(crate) fn opened(
        &self,
        namespace: Namespace,
        attr: &Attr,
        file: File,
        flags: OFlags,
    ) -> (FileHandle, FopenFlags) {
        let (privileged, writable) =
            (AtomicBool::new(attr.mode & SETUID_OR_SETGID != 0), flags & OFlags::ACCMODE != OFlags::RDONLY);
        let handle = self.insert(OpenFile {
            file,
            privileged,
            namespace,
            writable,
            rollback: Mutex::new(Rollback::new(attr.size)),
        });
        let mode =
            if writable { FopenFlags::FOPEN_PARALLEL_DIRECT_WRITES } else { FopenFlags::FOPEN_NOFLUSH };
        (handle, FopenFlags::FOPEN_DIRECT_IO | mode)
    }

    pub(crate) fn mode_changed(&self, attr: &Attr) {
        if attr.mode & SETUID_OR_SETGID != 0 {
            let handles = self.0.read();
            let same = handles.iter().filter(|(_, open)| open.file.fid() == attr.fid);
            same.for_each(|(_, open)| open.privileged.store(true, Ordering::Relaxed));
        }
    }
}

impl OpenFile {
    pub(crate) async fn set_attr(&self, namespace: &Namespace, set: SetAttr) -> Result<Attr> {
        let failed = set.size.and_then(|size| self.rollback.lock().undoes(size));
        if let (Some(failed), Some(size)) = (failed, set.size)
            && failed.would_cut_more(size, self.file.metadata().await?.size)
        {
            return Err(Error::Io("refusing to undo a failed write by cutting off other data".into()));
        }
        let attr = namespace.set_attr(self.file.fid(), set, Some(&self.file)).await?;
        self.rollback.lock().resized(attr.size);
        Ok(attr)
    }

    async fn write(&self, write: Write, data: &[u8]) -> Result<()> {
        let outcome = self.store(write, data).await;
        self.rollback.lock().wrote(write.offset..write.offset.saturating_add(data.len() as u64), &outcome);
        outcome
    }

    async fn store(&self, write: Write, data: &[u8]) -> Result<()> {
        if write.unprivileged && self.privileged.load(Ordering::Relaxed) {
            let mut set = SetAttr::default();
            set.drop_privileges = true;
            Box::pin(self.namespace.set_attr(self.file.fid(), set, Some(&self.file))).await?;
            self.privileged.store(false, Ordering::Relaxed);
        }
        match write.append {
            false => self.file.write_at(data, write.offset).await?,
            true => drop(Box::pin(self.file.append(data)).await?),
        }
        if write.durable { self.file.sync().await } else { Ok(()) }
    }
}

impl Gateway {
    pub(crate) fn new(client: Client, threads: usize) -> Self {
        let (files, directories) =
            (Arc::new(Handles(RwLock::default())), Arc::new(Handles(RwLock::default())));
        Self {
            client,
            files,
            directories,
            runtime: Handle::current(),
            spare_threads: AtomicUsize::new(threads - 1),
        }
    }

    pub(crate) fn namespace(&self, request: &Request) -> Namespace {
        self.client.namespace_for(credentials(request))
    }

    /// Starts `work` on this thread, which finishes whatever the client's caches can answer, and
    /// leaves the rest to the runtime.
    pub(crate) fn run(&self, work: impl Future<Output = ()> + Send + 'static) {
        let (_inside, mut work) = (self.runtime.enter(), Box::pin(work));
        if (&mut work).now_or_never().is_none() {
            self.runtime.spawn(work);
        }
    }

    /// `data` lives in this thread's buffer, so either the thread waits or the data is copied once more.
    pub(crate) fn write(
        &self,
        open: Arc<OpenFile>,
        write: Write,
        data: &[u8],
        reply: impl FnOnce(Result<()>) + Send + 'static,
    ) {
        if self
            .spare_threads
            .fetch_update(Ordering::Relaxed, Ordering::Relaxed, |spare| spare.checked_sub(1))
            .is_ok()
        {
            let outcome = self.runtime.block_on(open.write(write, data));
            self.spare_threads.fetch_add(1, Ordering::Relaxed);
            reply(outcome);
        } else {
            let data = data.to_vec();
            self.run(async move { reply(open.write(write, &data).await) });
        }
    }
}
