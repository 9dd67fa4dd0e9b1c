//! The inodes that the kernel holds: what it was last told of each, and which handles it has of a file.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Instant;

use fuser::{FileHandle, INodeNo};
use rustix_futex_sync::Mutex;
use sheen_client::{Attr, Fid};

use crate::appends::Appends;
use crate::dentries::Dentries;
use crate::file::OpenFile;
use crate::pieces::Pieces;
use crate::uptake::{Told, Uptake};

#[derive(Default)]
pub(crate) struct Held {
    inodes: Mutex<BTreeMap<Fid, Inode>>,
    pub(crate) dentries: Mutex<Dentries>,
}

struct Inode {
    /// How often it has been the answer to a lookup, less what the kernel has forgotten.
    lookups: u64,
    attr: Attr,
    open: Option<Box<Open>>,
    uptake: Uptake,
}

impl Inode {
    fn new(attr: &Attr) -> Self {
        Self { lookups: 0, attr: attr.clone(), open: None, uptake: Uptake::new(Instant::now()) }
    }
}

struct Open {
    shared: Arc<OpenInode>,
    handles: BTreeMap<u64, Arc<OpenFile>>,
}

/// What all handles of a file share.
#[derive(Default)]
pub(crate) struct OpenInode {
    /// What the kernel takes the size to be, unless it has discarded an answer.
    size: AtomicU64,
    /// Whether the kernel is being made to ask for the size.
    pub(crate) refetching: AtomicBool,
    pub(crate) pieces: Arc<Pieces>,
    pub(crate) appends: Arc<Appends>,
}

impl OpenInode {
    pub(crate) fn kernel_size(&self) -> u64 {
        self.size.load(Ordering::Relaxed)
    }

    /// The kernel knows the file to reach this far.
    pub(crate) fn note_end(&self, end: u64) {
        self.size.fetch_max(end, Ordering::Relaxed);
    }

    pub(crate) fn note_size(&self, size: u64) {
        self.size.store(size, Ordering::Relaxed);
    }
}

impl Held {
    /// Notes attributes that the kernel is about to be given. Returns whether they may be lent.
    pub(crate) fn tell(&self, attr: &Attr, told: Told, thread: u32) -> bool {
        let mut all = self.inodes.lock();
        let inode = all.entry(attr.fid).or_insert_with(|| Inode::new(attr));
        inode.lookups += u64::from(matches!(told, Told::Entry | Told::Made));
        let kept = |attr: &Attr| (attr.mode, attr.uid, attr.gid, attr.size);
        let is_news = kept(&inode.attr) != kept(attr);
        inode.attr.clone_from(attr);
        inode.open.iter().for_each(|open| open.shared.note_size(attr.size));
        inode.uptake.note_borrower(thread);
        inode.uptake.tell(is_news, told, Instant::now())
    }

    /// As [`Uptake::note_change`].
    pub(crate) fn note_change(&self, directory: Fid, thread: u32) -> bool {
        self.inodes.lock().get_mut(&directory).is_none_or(|inode| inode.uptake.note_change(thread))
    }

    /// The kernel has been made to drop the attributes. Returns whether it holds the inode, and no copy of it.
    pub(crate) fn note_recall(&self, fid: Fid) -> bool {
        let has_copy = self.dentries.lock().has_copy(fid);
        let mut all = self.inodes.lock();
        let Some(inode) = all.get_mut(&fid) else { return false };
        inode.uptake.recall(Instant::now());
        inode.lookups > 0 && !has_copy
    }

    /// The kernel is about to be given an ACL that no recall will take back.
    pub(crate) fn note_unlent_acl(&self, fid: Fid) {
        self.inodes.lock().entry(fid).and_modify(|inode| inode.uptake.give_unlent_acl(Instant::now()));
    }

    /// One more reference, with what the kernel was last told.
    pub(crate) fn look_up(&self, fid: Fid) -> Option<Attr> {
        let mut all = self.inodes.lock();
        let inode = all.get_mut(&fid)?;
        inode.lookups += 1;
        Some(inode.attr.clone())
    }

    pub(crate) fn forget(&self, node: INodeNo, lookups: u64) {
        self.dentries.lock().forget(node, lookups);
        let fid = crate::inodes::fid(node);
        let mut all = self.inodes.lock();
        let is_forgotten = |_: &Fid, inode: &mut Inode| {
            inode.lookups = inode.lookups.saturating_sub(lookups);
            inode.lookups == 0 && inode.open.is_none()
        };
        all.extract_if(fid..=fid, is_forgotten).count();
    }

    pub(crate) fn last_told(&self, fid: Fid) -> Option<Attr> {
        Some(self.inodes.lock().get(&fid)?.attr.clone())
    }

    /// Adds the handle that `open` makes.
    pub(crate) fn add_handle(
        &self,
        attr: &Attr,
        open: impl FnOnce(Arc<OpenInode>) -> (FileHandle, Arc<OpenFile>),
    ) -> (FileHandle, Arc<OpenFile>) {
        let mut all = self.inodes.lock();
        let inode = all.entry(attr.fid).or_insert_with(|| Inode::new(attr));
        let size = AtomicU64::new(inode.attr.size);
        let first = || Open {
            shared: Arc::new(OpenInode { size, ..OpenInode::default() }),
            handles: BTreeMap::new(),
        };
        let Open { shared, handles } = &mut **inode.open.get_or_insert_with(|| Box::new(first()));
        let (handle, file) = open(shared.clone());
        handles.insert(handle.0, file.clone());
        (handle, file)
    }

    pub(crate) fn remove_handle(&self, fid: Fid, handle: FileHandle) {
        let mut all = self.inodes.lock();
        let is_forgotten = |_: &Fid, inode: &mut Inode| {
            if let Some(open) = &mut inode.open {
                open.handles.remove(&handle.0);
                inode.attr.size = open.shared.kernel_size();
                if open.handles.values().all(|file| !file.writable) {
                    open.shared.appends.end();
                }
            }
            inode.open.take_if(|open| open.handles.is_empty());
            inode.lookups == 0 && inode.open.is_none()
        };
        all.extract_if(fid..=fid, is_forgotten).count();
    }

    pub(crate) fn open_inode(&self, fid: Fid) -> Option<Arc<OpenInode>> {
        Some(self.inodes.lock().get(&fid)?.open.as_ref()?.shared.clone())
    }

    /// A handle of the file that is `wanted`.
    pub(crate) fn handle(&self, fid: Fid, wanted: impl Fn(&OpenFile) -> bool) -> Option<Arc<OpenFile>> {
        self.inodes.lock().get(&fid)?.open.as_ref()?.handles.values().find(|file| wanted(file)).cloned()
    }

    /// For a request that the kernel makes under the inode's lock.
    pub(crate) fn end_appends(&self, fid: Fid) {
        self.open_inode(fid).inspect(|inode| inode.appends.end());
    }
}
