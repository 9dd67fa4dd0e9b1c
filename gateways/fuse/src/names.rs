//! The kernel's requests that find, make or move a name.

use std::ffi::OsStr;

use fuser::{INodeNo, RenameFlags, ReplyCreate, ReplyEmpty, ReplyEntry, Request};
use rustix::fs::OFlags;
use sheen_client::gateway::posix::{self, in_directory, permission_bits};
use sheen_client::gateway::{LendingExt, NamespaceExt};
use sheen_client::{Error, Fid, Node, RenameMode, Result};

use crate::convert::{self, file_attr};
use crate::file::OpenFile;
use crate::gateway::Gateway;
use crate::inodes::{fid, generation};
use crate::interrupts::repeatable;
use crate::lender::{Entry, UNCACHED};
use crate::replies::{answer, bytes};
use crate::subtree;

pub(crate) struct CreateMode {
    pub(crate) mode: u32,
    pub(crate) umask: u32,
}

pub(crate) fn entry(parent: INodeNo, name: &OsStr) -> Entry {
    Entry { directory: fid(parent), name: bytes(name) }
}

impl Gateway {
    pub(crate) fn look_up(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        if let Some(attr) =
            self.kernel.resolve_alias(parent, name).and_then(|inode| self.held.look_up(fid(inode)))
        {
            return reply.entry(UNCACHED, &file_attr(&attr), generation(attr.fid));
        }
        let namespace = self.namespace(request);
        let at = entry(parent, name);
        let lender = self.lender.clone();
        let retries = self.retries.clone();
        let thread = request.pid();
        let look_up = async move {
            let found = subtree::lookup(&namespace, at.directory, &at.name).await;
            Ok((in_directory(at.directory, found).inspect_err(|_| retries.end(thread))?, at))
        };
        answer!(self, Lookup, repeatable(request), reply, look_up.await, |(attr, at)| lender
            .found(reply, at, &attr));
    }

    pub(crate) fn make(
        &self,
        request: &Request,
        at: Entry,
        mode: CreateMode,
        node: Result<Node>,
        reply: ReplyEntry,
    ) {
        let namespace = self.namespace(request).with_umask(permission_bits(mode.umask));
        let lender = self.lender.clone();
        let make = async move {
            let made = namespace.make(at.directory, &at.name, permission_bits(mode.mode), node?).await;
            Ok((in_directory(at.directory, made)?, at))
        };
        answer!(self, Create, request, reply, make.await, |(attr, at)| lender.made(reply, at, &attr));
    }

    pub(crate) fn add_link(&self, request: &Request, fid: Fid, at: Entry, reply: ReplyEntry) {
        let namespace = self.namespace(request);
        let lender = self.lender.clone();
        let unnamed = self.held.handle(fid, OpenFile::is_unnamed);
        let link = async move {
            let linked = match unnamed {
                Some(open) => namespace.link_unnamed(&open.file, at.directory, &at.name).await,
                None => namespace.link(fid, at.directory, &at.name).await,
            };
            Ok((in_directory(at.directory, linked)?, at))
        };
        answer!(self, Link, request, reply, link.await, |(attr, at)| lender.made(reply, at, &attr));
    }

    pub(crate) fn move_entry(
        &self,
        request: &Request,
        from: Entry,
        to: Entry,
        flags: RenameFlags,
        reply: ReplyEmpty,
    ) {
        let namespace = self.namespace(request);
        let directory = from.directory;
        let rename = async move {
            let from = (from.directory, &from.name[..]);
            let to = (to.directory, &to.name[..]);
            let mode = posix::rename_mode(rustix::fs::RenameFlags::from_bits_retain(flags.bits()))?;
            let there = namespace.move_loan(from, to).await?;
            let back =
                if mode == RenameMode::Exchange { Some(namespace.move_loan(to, from).await?) } else { None };
            namespace.rename_leaving(from, to, mode, flags.contains(RenameFlags::RENAME_WHITEOUT)).await?;
            Ok((there, back))
        };
        answer!(self, Rename, request, reply, in_directory(directory, rename.await), |_withheld| reply.ok());
    }

    /// Opens a name that the kernel takes not to exist.
    pub(crate) fn open_entry(
        &self,
        request: &Request,
        at: Entry,
        mode: CreateMode,
        flags: OFlags,
        reply: ReplyCreate,
    ) {
        let namespace = self.namespace(request).with_umask(permission_bits(mode.umask));
        let lender = self.lender.clone();
        let retries = self.retries.clone();
        let thread = request.pid();
        let opener = self.opener(flags);
        let options = convert::open_options(flags).create(true).mode(permission_bits(mode.mode));
        let create = async move {
            let (attr, file) = match namespace.open_at(at.directory, &at.name, &options).await {
                // Another client has made a symbolic link since the kernel looked.
                Err(Error::SymlinkLoop) => retries.once(thread, at.directory, Err(Error::Stale)),
                outcome => in_directory(at.directory, outcome),
            }?;
            Ok((attr, file, at))
        };
        answer!(self, Create, request, reply, create.await, |(attr, file, at)| {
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
