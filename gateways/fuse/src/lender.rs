//! Answers with names and attributes, and how long the kernel may keep each.

use std::sync::Arc;
use std::time::{Duration, Instant};

use fuser::{FileAttr, FileHandle, INodeNo, ReplyAttr, ReplyCreate, ReplyEntry};
use sheen_client::gateway::{Kernel, LendingExt, Withheld};
use sheen_client::{Attr, Fid, FileKind, Namespace, Result};
use sheen_proto::xattr::{ACCESS_ACL, DEFAULT_ACL};

use crate::convert::file_attr;
use crate::dentries::{Asker, Place};
use crate::file::OpenFile;
use crate::held::Held;
use crate::inodes::{generation, node};
use crate::kernel::MountKernel;
use crate::uptake::Told;

pub(crate) const UNCACHED: &Duration = &Duration::ZERO;
/// A loan is taken back if this process has stalled for longer between making it and answering.
const STALL: Duration = Duration::from_millis(100);
/// A directory's lock that stays taken for longer is probably held by the call that is being answered.
const PROBE_PATIENCE: Duration = Duration::from_millis(50);

pub(crate) struct Lender {
    pub(crate) namespace: Namespace,
    held: Arc<Held>,
    kernel: Arc<MountKernel>,
    /// Whether the kernel checks permissions, which it does on root's mounts. Only then may it walk a path alone.
    pub(crate) checks_permissions: bool,
    /// From Linux 6.13, an answer to a lookup that a recall has overtaken is discarded also if the inode was evicted meanwhile.
    guards_lookups: bool,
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
    pub(crate) async fn found(&self, reply: ReplyEntry, place: Place, attr: &Attr, asker: Asker) {
        let is_directory = attr.kind == FileKind::Directory;
        let doubt = self.held.dentries.lock().doubt(attr.fid, place.parent, asker.now);
        if let Some((node, place)) = doubt.filter(|_| is_directory) {
            Box::pin(self.settle_move(node, place, asker)).await;
        }
        self.answer_entry(reply, place, attr, asker, Told::Entry);
    }

    /// Finds out whether the kernel has moved `node` to `place`. If it has, it is mostly asking without the parent's lock.
    async fn settle_move(&self, node: INodeNo, place: Place, asker: Asker) {
        let kernel = self.kernel.clone();
        let probe = tokio::task::spawn_blocking(move || kernel.expire_name(&place));
        let answer = tokio::time::timeout(PROBE_PATIENCE, probe).await;
        let mut dentries = self.held.dentries.lock();
        let has_moved = match answer {
            Ok(Ok(has_name)) => has_name.unwrap_or_else(|| !dentries.is_unused(node)),
            _ => false,
        };
        dentries.settle(node, has_moved, asker);
    }

    /// Answers a request that has made a name. The kernel would take up its attributes even after a recall, so those are not lent.
    pub(crate) fn made(&self, reply: ReplyEntry, place: Place, attr: &Attr, asker: Asker) {
        self.answer_entry(reply, place, attr, asker, Told::Made);
    }

    fn answer_entry(&self, reply: ReplyEntry, place: Place, attr: &Attr, asker: Asker, told: Told) {
        let began = Instant::now();
        let is_guarded = told == Told::Entry && self.guards_lookups;
        let node = self.choose_node(&place, attr, asker);
        // A use of a node that has moved then shows.
        let is_doubted = self.held.dentries.lock().is_doubted(node, asker.now);
        let lends = self.held.tell(attr, told, asker.thread) && is_guarded && !is_doubted;
        let attr_time = if lends { self.lend_attributes(attr) } else { Duration::ZERO };
        let answer = FileAttr { ino: node, ..file_attr(attr) };
        reply.entry_with_ttls(&attr_time, &self.lend_name(&place, attr), &answer, generation(node));
        self.undo_if_stalled(began, attr, Some(place));
    }

    fn choose_node(&self, place: &Place, attr: &Attr, asker: Asker) -> INodeNo {
        let first = node(attr.fid);
        let mut dentries = self.held.dentries.lock();
        if attr.kind != FileKind::Directory {
            dentries.vacate(place);
            return first;
        }
        let node = match &place.name[..] {
            b"." => dentries.hold(place.parent),
            b".." => dentries.look_up_parent(attr.fid, place.parent),
            _ => dentries.look_up(attr.fid, place.clone(), asker),
        };
        drop(dentries);
        if node != first {
            self.kernel.drop_attributes(attr.fid);
        }
        node
    }

    /// As [`Lender::made`], for a file that is also opened, and may have no name.
    pub(crate) fn created(
        &self,
        reply: ReplyCreate,
        place: Option<Place>,
        attr: &Attr,
        open: impl FnOnce() -> (FileHandle, Arc<OpenFile>),
    ) {
        let began = Instant::now();
        self.held.tell(attr, Told::Made, 0);
        let (handle, open) = open();
        place.iter().for_each(|place| self.held.dentries.lock().vacate(place));
        let name_time = place.as_ref().map_or(Duration::ZERO, |place| self.lend_name(place, attr));
        reply.created_with_ttls(
            UNCACHED,
            &name_time,
            &file_attr(attr),
            generation(node(attr.fid)),
            handle,
            open.mode,
        );
        self.undo_if_stalled(began, attr, place);
    }

    /// Answers a GETATTR.
    pub(crate) fn attributes(&self, reply: ReplyAttr, attr: &Attr, thread: u32) {
        let began = Instant::now();
        let time = if self.held.tell(attr, Told::GetAttr, thread) {
            self.lend_attributes(attr)
        } else {
            Duration::ZERO
        };
        reply.attr(&time, &file_attr(attr));
        self.undo_if_stalled(began, attr, None);
    }

    /// Answers a SETATTR, which is as little guarded as [`Lender::made`].
    pub(crate) fn changed(&self, reply: ReplyAttr, attr: &Attr) {
        self.held.tell(attr, Told::Change, 0);
        reply.attr(UNCACHED, &file_attr(attr));
    }

    /// Call it before answering that `thread` has made or removed a name. The kernel then drops the directory's times by itself,
    /// but would take up an answer that is still on its way.
    pub(crate) fn note_change(&self, directory: Fid, thread: u32) {
        if self.held.note_change(directory, thread) {
            self.kernel.drop_attributes(directory);
        }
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

    fn has_copy(&self, fid: Fid) -> bool {
        self.held.dentries.lock().has_copy(fid)
    }

    fn lend_attributes(&self, attr: &Attr) -> Duration {
        if self.has_copy(attr.fid) { Duration::ZERO } else { self.namespace.lend_attributes(attr) }
    }

    fn lend_name(&self, place: &Place, attr: &Attr) -> Duration {
        match self.checks_permissions && !self.has_copy(place.directory()) {
            true => self.namespace.lend_name(place.directory(), &place.name, attr.fid),
            false => Duration::ZERO,
        }
    }

    /// Call it before these names change. If a directory has a copy, it waits until the kernel uses none of them under any node.
    pub(crate) async fn withhold_from_copies(&self, places: &[&Place]) -> Result<Vec<Withheld>> {
        let mut withheld = Vec::new();
        if places.iter().any(|place| self.has_copy(place.directory())) {
            for place in places {
                let names = [&place.name[..]];
                withheld.extend(Box::pin(self.namespace.withhold_names(place.directory(), &names)).await?);
            }
        }
        Ok(withheld)
    }

    fn undo_if_stalled(&self, began: Instant, attr: &Attr, place: Option<Place>) {
        if began.elapsed() > STALL {
            self.kernel.drop_attributes(attr.fid);
            let kernel = self.kernel.clone();
            if let Some(place) = place {
                tokio::task::spawn_blocking(move || kernel.expire_name(&place));
            }
        }
    }
}
