//! The kernel's requests that find, make, move or remove a name.

use std::ffi::OsStr;
use std::time::Instant;

use fuser::{INodeNo, RenameFlags, ReplyCreate, ReplyEmpty, ReplyEntry, Request};
use rustix::fs::OFlags;
use sheen_client::gateway::posix::{self, in_directory, permission_bits};
use sheen_client::gateway::{LendingExt, NamespaceExt};
use sheen_client::{Error, Fid, FileKind, Namespace, Node, RenameMode, Result};
use sheen_proto::inode::SETGID;

use crate::convert::{self, file_attr};
use crate::dentries::{Asker, Place};
use crate::file::OpenFile;
use crate::gateway::Gateway;
use crate::inodes::{fid, generation, node};
use crate::interrupts::repeatable;
use crate::lender::UNCACHED;
use crate::replies::{answer, bytes};
use crate::subtree;

pub(crate) struct CreateMode {
    pub(crate) mode: u32,
    pub(crate) umask: u32,
}

pub(crate) fn entry(parent: INodeNo, name: &OsStr) -> Place {
    Place { parent, name: bytes(name) }
}

impl Gateway {
    fn asker(&self, request: &Request) -> Asker {
        let thread = request.pid();
        Asker { thread, is_retrying: self.retries.has(thread), now: Instant::now() }
    }

    pub(crate) fn look_up(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        if let Some(attr) =
            self.kernel.resolve_alias(parent, name).and_then(|inode| self.held.look_up(fid(inode)))
        {
            return reply.entry(UNCACHED, &file_attr(&attr), generation(node(attr.fid)));
        }
        let user = self.user(request, fid(parent));
        let at = entry(parent, name);
        let lender = self.lender.clone();
        let retries = self.retries.clone();
        let thread = request.pid();
        let asker = self.asker(request);
        self.held.dentries.lock().note_use(thread, parent);
        let look_up = async move {
            let place = &at;
            let found =
                user.call(|namespace| async move {
                    subtree::lookup(&namespace, place.directory(), &place.name).await
                })
                .await;
            Ok((in_directory(at.directory(), found).inspect_err(|_| retries.end(thread))?, at))
        };
        answer!(self, Lookup, repeatable(request), reply, look_up.await, |(attr, at)| lender
            .found(reply, at, &attr, asker)
            .await);
    }

    pub(crate) fn make(
        &self,
        request: &Request,
        at: Place,
        mode: CreateMode,
        node: Result<Node>,
        reply: ReplyEntry,
    ) {
        let namespace = self.namespace(request).with_umask(permission_bits(mode.umask)).for_kernel();
        let lender = self.lender.clone();
        let asker = self.asker(request);
        let make = async move {
            let made = namespace.make(at.directory(), &at.name, permission_bits(mode.mode), node?).await;
            Ok((in_directory(at.directory(), made)?, at))
        };
        answer!(self, Create, request, reply, make.await, |(attr, at)| {
            lender.note_change(at.directory(), asker.thread);
            lender.made(reply, at, &attr, asker);
        });
    }

    pub(crate) fn add_link(&self, request: &Request, fid: Fid, at: Place, reply: ReplyEntry) {
        let namespace = self.namespace(request);
        let lender = self.lender.clone();
        let unnamed = self.held.handle(fid, OpenFile::is_unnamed);
        let asker = self.asker(request);
        let link = async move {
            let linked = match unnamed {
                Some(open) => namespace.link_unnamed(&open.file, at.directory(), &at.name).await,
                None => namespace.link(fid, at.directory(), &at.name).await,
            };
            Ok((in_directory(at.directory(), linked)?, at))
        };
        answer!(self, Link, request, reply, link.await, |(attr, at)| lender.made(reply, at, &attr, asker));
    }

    pub(crate) fn move_entry(
        &self,
        request: &Request,
        from: Place,
        to: Place,
        flags: RenameFlags,
        reply: ReplyEmpty,
    ) {
        let namespace = self.namespace(request);
        let directory = from.directory();
        let lender = self.lender.clone();
        let held = self.held.clone();
        held.dentries.lock().end_call(request.pid());
        let [moved, replaced] = [&from, &to].map(|place| held.dentries.lock().at(place));
        let rename = async move {
            let mode = posix::rename_mode(rustix::fs::RenameFlags::from_bits_retain(flags.bits()))?;
            let is_exchange = mode == RenameMode::Exchange;
            let from_copies = lender.withhold_from_copies(&[&from, &to]).await?;
            let old = (from.directory(), &from.name[..]);
            let new = (to.directory(), &to.name[..]);
            let there = namespace.move_loan(old, new).await?;
            let back = if is_exchange { Some(namespace.move_loan(new, old).await?) } else { None };
            namespace.rename_leaving(old, new, mode, flags.contains(RenameFlags::RENAME_WHITEOUT)).await?;
            let mut dentries = held.dentries.lock();
            moved.into_iter().for_each(|node| dentries.rename(node, to.clone(), Instant::now()));
            replaced
                .filter(|_| is_exchange)
                .into_iter()
                .for_each(|node| dentries.rename(node, from.clone(), Instant::now()));
            Ok((from_copies, there, back))
        };
        answer!(self, Rename, request, reply, in_directory(directory, rename.await), |_withheld| reply.ok());
    }

    /// Removes a name, which must be a directory's exactly if `kind` says so.
    pub(crate) fn remove(&self, request: &Request, at: Place, kind: FileKind, reply: ReplyEmpty) {
        let user = self.user(request, at.directory());
        let lender = self.lender.clone();
        let thread = request.pid();
        self.held.dentries.lock().end_call(thread);
        let remove = async move {
            let _withheld = lender.withhold_from_copies(&[&at]).await?;
            let at = &at;
            let remove = |namespace: Namespace| async move {
                match kind {
                    FileKind::Directory => {
                        namespace.for_kernel().remove_dir(at.directory(), &at.name).await.map(drop)
                    }
                    _ => namespace.for_kernel().unlink(at.directory(), &at.name).await.map(drop),
                }
            };
            let removed = user.call(remove).await;
            in_directory(at.directory(), removed).inspect(|()| lender.note_change(at.directory(), thread))
        };
        answer!(self, Remove, request, reply, remove.await, |()| reply.ok());
    }

    /// Opens a name that the kernel takes not to exist.
    pub(crate) fn open_entry(
        &self,
        request: &Request,
        at: Place,
        mode: CreateMode,
        flags: OFlags,
        reply: ReplyCreate,
    ) {
        let user =
            self.user(request, at.directory()).with_groups_if(permission_bits(mode.mode) & SETGID != 0);
        let umask = permission_bits(mode.umask);
        let lender = self.lender.clone();
        let retries = self.retries.clone();
        let thread = request.pid();
        let opener = self.opener(flags);
        let options = convert::open_options(flags).create(true).mode(permission_bits(mode.mode));
        let create = async move {
            let (attr, file) = match user.create(&at, options, umask).await {
                // Another client has made a symbolic link since the kernel looked.
                Err(Error::SymlinkLoop) => retries.once(thread, at.directory(), Err(Error::Stale)),
                outcome => in_directory(at.directory(), outcome),
            }?;
            Ok((attr, file, at))
        };
        answer!(self, Create, request, reply, create.await, |(attr, file, at)| {
            lender.note_change(at.directory(), thread);
            lender.created(reply, Some(at), &attr, || opener(&attr, file))
        });
    }

    pub(crate) fn open_unnamed(
        &self,
        request: &Request,
        directory: Fid,
        mode: CreateMode,
        flags: OFlags,
        reply: ReplyCreate,
    ) {
        let namespace = self.namespace(request).with_umask(permission_bits(mode.umask));
        let lender = self.lender.clone();
        let opener = self.opener(flags | OFlags::TMPFILE);
        let options = convert::open_options(flags).mode(permission_bits(mode.mode));
        let create =
            async move { in_directory(directory, namespace.open_unnamed(directory, &options).await) };
        answer!(self, Create, request, reply, create.await, |(attr, file)| {
            lender.created(reply, None, &attr, || opener(&attr, file))
        });
    }
}
