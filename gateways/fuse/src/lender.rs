//! Answers with names and attributes, and how long the kernel may keep each.

use std::sync::Arc;
use std::time::{Duration, Instant};

use fuser::{FileHandle, ReplyAttr, ReplyCreate, ReplyEntry};
use sheen_client::gateway::{Kernel, LendingExt};
use sheen_client::{Attr, Fid, Namespace, Result};
use sheen_proto::xattr::{ACCESS_ACL, DEFAULT_ACL};

use crate::convert::file_attr;
use crate::file::OpenFile;
use crate::held::Held;
use crate::inodes::{generation, node};
use crate::kernel::MountKernel;
use crate::uptake::Told;

pub(crate) const UNCACHED: &Duration = &Duration::ZERO;
/// A loan is taken back if this process has stalled for longer between making it and answering.
const STALL: Duration = Duration::from_millis(100);

pub(crate) struct Lender {
    pub(crate) namespace: Namespace,
    held: Arc<Held>,
    kernel: Arc<MountKernel>,
    /// Whether the kernel checks permissions, which it does on root's mounts. Only then may it walk a path alone.
    checks_permissions: bool,
    /// From Linux 6.13, an answer to a lookup that a recall has overtaken is discarded also if the inode was evicted meanwhile.
    guards_lookups: bool,
}

/// A name in a request.
pub(crate) struct Entry {
    pub(crate) directory: Fid,
    pub(crate) name: Vec<u8>,
}

impl Lender {
    pub(crate) fn new(namespace: Namespace, held: Arc<Held>, kernel: Arc<MountKernel>) -> Self {
        let checks_permissions = crate::mount::is_root();
        Self {
            namespace,
            held,
            kernel,
            checks_permissions,
            guards_lookups: crate::attach::is_linux_from([6, 13]),
        }
    }

    /// Answers a lookup.
    pub(crate) fn found(&self, reply: ReplyEntry, entry: Entry, attr: &Attr) {
        self.answer_entry(reply, entry, attr, self.guards_lookups);
    }

    /// Answers a request that has made a name. The kernel would take up its attributes even after a recall, so those are not lent.
    pub(crate) fn made(&self, reply: ReplyEntry, entry: Entry, attr: &Attr) {
        self.answer_entry(reply, entry, attr, false);
    }

    fn answer_entry(&self, reply: ReplyEntry, entry: Entry, attr: &Attr, is_guarded: bool) {
        let began = Instant::now();
        let lends = self.held.tell(attr, Told::Entry) && is_guarded;
        let attr_time = if lends { self.namespace.lend_attributes(attr) } else { Duration::ZERO };
        let mut told = file_attr(attr);
        told.ino = node(attr.fid);
        reply.entry_with_ttls(&attr_time, &self.lend_name(&entry, attr), &told, generation(attr.fid));
        self.undo_if_stalled(began, attr, Some(entry));
    }

    /// As [`Lender::made`], for a file that is also opened, and may have no name.
    pub(crate) fn created(
        &self,
        reply: ReplyCreate,
        entry: Option<Entry>,
        attr: &Attr,
        open: impl FnOnce() -> (FileHandle, Arc<OpenFile>),
    ) {
        let began = Instant::now();
        self.held.tell(attr, Told::Entry);
        let (handle, open) = open();
        let name_time = entry.as_ref().map_or(Duration::ZERO, |entry| self.lend_name(entry, attr));
        reply.created_with_ttls(
            UNCACHED,
            &name_time,
            &file_attr(attr),
            generation(attr.fid),
            handle,
            open.mode,
        );
        self.undo_if_stalled(began, attr, entry);
    }

    /// Answers a GETATTR.
    pub(crate) fn attributes(&self, reply: ReplyAttr, attr: &Attr) {
        let began = Instant::now();
        let time = if self.held.tell(attr, Told::GetAttr) {
            self.namespace.lend_attributes(attr)
        } else {
            Duration::ZERO
        };
        reply.attr(&time, &file_attr(attr));
        self.undo_if_stalled(began, attr, None);
    }

    /// Answers a SETATTR, which is as little guarded as [`Lender::made`].
    pub(crate) fn changed(&self, reply: ReplyAttr, attr: &Attr) {
        self.held.tell(attr, Told::Change);
        reply.attr(UNCACHED, &file_attr(attr));
    }

    /// An extended attribute. The kernel keeps an ACL, or its absence, for as long as the attributes.
    pub(crate) async fn xattr(&self, namespace: &Namespace, fid: Fid, name: &[u8]) -> Result<Vec<u8>> {
        let answer = namespace.xattr(fid, name).await;
        let is_kept = self.checks_permissions && [ACCESS_ACL, DEFAULT_ACL].contains(&name);
        if is_kept && !namespace.lend_acl(fid, name, &answer).await {
            self.held.note_unlent_acl(fid);
        }
        answer
    }

    fn lend_name(&self, entry: &Entry, attr: &Attr) -> Duration {
        match self.checks_permissions {
            true => self.namespace.lend_name(entry.directory, &entry.name, attr.fid),
            false => Duration::ZERO,
        }
    }

    fn undo_if_stalled(&self, began: Instant, attr: &Attr, entry: Option<Entry>) {
        if began.elapsed() > STALL {
            self.kernel.drop_attributes(attr.fid);
            let kernel = self.kernel.clone();
            if let Some(Entry { directory, name }) = entry {
                tokio::task::spawn_blocking(move || kernel.expire_name(directory, &name));
            }
        }
    }
}
