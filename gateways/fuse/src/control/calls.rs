//! The commands' end.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::buffer::spare_capacity;
use rustix::fs::XattrFlags;
use rustix::io::Errno;
use serde::de::DeserializeOwned;
use sheen_client::{Attr, Fid, Node, ShardSpec, Sharding, StripeSpec, Striping, Targets};
use sheen_proto::copy::NewFile;
use sheen_proto::find::{Filter, Sifted};
use sheen_proto::mds::Depth;
use sheen_proto::{Call, decode, encode};

use super::{CONFIG, Get, PREFIX, PUT, Question, Set, get, question};

/// The kernel's limit on a value.
const MAX_VALUE: usize = 64 << 10;
/// How much of a question fits in a name.
const PIECE: usize = 104;

fn explain(errno: Errno) -> io::Error {
    match errno {
        Errno::OPNOTSUPP | Errno::NODATA => io::Error::other("not on a Sheen mount of this version"),
        other => other.into(),
    }
}

/// What is done about a symbolic link at the end of a path.
#[derive(Clone, Copy)]
pub enum Link {
    /// The question is about its target.
    Follow,
    /// It is about the link.
    Keep,
}

fn get<C: Call + Into<Get>>(path: &Path, asked: C) -> io::Result<C::Reply> {
    get_of(path, Link::Follow, asked)
}

fn get_of<C: Call + Into<Get>>(path: &Path, link: Link, asked: C) -> io::Result<C::Reply> {
    exchange(path, link, &asked.into())
}

fn exchange<T: DeserializeOwned>(path: &Path, link: Link, asked: &Get) -> io::Result<T> {
    let question = encode(asked);
    let token = rand::random::<u64>();
    let mut sent = 0;
    if asked.changes() {
        for piece in question.chunks(MAX_VALUE) {
            rustix::fs::setxattr(path, format!("{PREFIX}{PUT}{token:x}.{sent}"), piece, XattrFlags::empty())
                .map_err(explain)?;
            sent += piece.len();
        }
    }
    let mut value = Vec::with_capacity(MAX_VALUE);
    loop {
        let end = question.len().min(sent + PIECE);
        let sign = if end == question.len() { '=' } else { '+' };
        let name = format!("{PREFIX}{token:x}.{sent}{sign}{}", hex::encode(&question[sent..end]));
        match link {
            Link::Keep => rustix::fs::lgetxattr(path, name, spare_capacity(&mut value)),
            Link::Follow => rustix::fs::getxattr(path, name, spare_capacity(&mut value)),
        }
        .map_err(explain)?;
        if end == question.len() {
            return Ok(decode::<sheen_proto::Result<T>>(&value)??);
        }
        sent = end;
    }
}

fn set(path: &Path, change: &Set) -> io::Result<()> {
    rustix::fs::setxattr(path, format!("{PREFIX}set"), &encode(change), XattrFlags::empty()).map_err(explain)
}

/// The `client.toml` of the mount that `path` is in.
pub fn config_path(path: &Path) -> io::Result<PathBuf> {
    let mut value = vec![0; MAX_VALUE];
    let len = rustix::fs::getxattr(path, CONFIG, &mut value[..]).map_err(explain)?;
    Ok(OsStr::from_bytes(&value[..len]).into())
}

/// Whether `path` is in a mount of this version. It needs no server.
pub fn is_sheen(path: &Path) -> bool {
    ask(path, question::Dirty).is_ok()
}

/// The FID of what `path` names. A symbolic link is not followed.
pub fn fid(path: &Path) -> io::Result<Fid> {
    get_of(path, Link::Keep, get::Fid)
}

/// The FID and the striping of the file or directory at `path`.
pub fn striping(path: &Path) -> io::Result<(Fid, Striping)> {
    get(path, get::Striping)
}

/// How `directory` is spread over the MDTs.
pub fn sharding(directory: &Path) -> io::Result<Sharding> {
    get(directory, get::Sharding)
}

/// Whether the inode at `path` passes the tests of `filter` that need it.
pub fn passes(path: &Path, link: Link, filter: &Filter) -> io::Result<bool> {
    get_of(path, link, get::Passes { filter: filter.clone() })
}

/// How many shards `directory` has, and what passes `filter` after `cursor` in one of them.
pub fn find(
    directory: &Path,
    shard: u16,
    cursor: u64,
    filter: &Filter,
    depth: Depth,
) -> io::Result<(u16, Sifted)> {
    get(directory, get::Find { shard, cursor, filter: filter.clone(), depth })
}

/// The attributes of what `path` names.
pub fn attr(path: &Path, link: Link) -> io::Result<Attr> {
    get_of(path, link, get::Attr)
}

/// The default layout of `directory`, without what the root's adds to it.
pub fn own_default(directory: &Path) -> io::Result<StripeSpec> {
    get(directory, get::OwnDefault)
}

/// Makes copies in `directory` that are each a `node`, and returns the owner and the group of each that has been
/// made. They may weigh up to 256 KiB.
pub fn make_copies(
    directory: &Path,
    node: Node,
    copies: Vec<NewFile>,
) -> io::Result<Vec<Option<(u32, u32)>>> {
    get(directory, get::MakeCopies { node, copies })
}

/// Removes names from `directory`, and returns which have been removed.
pub fn unlink(directory: &Path, names: Vec<Vec<u8>>) -> io::Result<Vec<bool>> {
    get(directory, get::Unlink { names })
}

/// The targets of the file system that `path` is in.
pub fn targets(path: &Path) -> io::Result<Targets> {
    ask(path, question::Targets)
}

/// Asks the mount that `path` is in.
pub fn ask<C: Call + Into<Question>>(path: &Path, question: C) -> io::Result<C::Reply> {
    exchange(path, Link::Follow, &Get::Whole(question.into()))
}

/// Sets the default layout of `directory`.
pub fn set_default(directory: &Path, stripe: StripeSpec) -> io::Result<()> {
    set(directory, &Set::Default(stripe))
}

/// Sets or drops where the subdirectories of `directory` go.
pub fn set_default_shards(directory: &Path, spec: Option<ShardSpec>) -> io::Result<()> {
    set(directory, &Set::DefaultShards(spec))
}

/// Whether the file or directory at `path` is relaxed.
pub fn is_relaxed(path: &Path) -> io::Result<bool> {
    get(path, get::Relaxed)
}

/// Makes it so, or strict.
pub fn set_relaxed(path: &Path, relaxed: bool) -> io::Result<()> {
    set(path, &Set::Relaxed(relaxed))
}

/// Makes `name` in `directory`.
pub fn make(directory: &Path, name: &OsStr, mode: u16, umask: u16, node: Node) -> io::Result<()> {
    set(directory, &Set::Make { name: name.as_bytes().into(), mode, umask, node })
}
