//! The commands' end.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::XattrFlags;
use rustix::io::Errno;
use serde::de::DeserializeOwned;
use sheen_client::{Fid, Node, ShardSpec, Sharding, StripeSpec, Striping, Targets};
use sheen_proto::find::{Filter, Sifted};
use sheen_proto::{decode, encode};

use super::{ARM, CONFIG, Get, PREFIX, Question, Set};

/// The kernel's limit on a value.
const MAX_VALUE: usize = 64 << 10;
/// How much of a question fits in a name.
const PIECE: usize = 110;

fn explain(errno: Errno) -> io::Error {
    match errno {
        Errno::OPNOTSUPP | Errno::NODATA => io::Error::other("not on a Sheen mount of this version"),
        other => other.into(),
    }
}

fn get<T: DeserializeOwned>(path: &Path, asked: &Get) -> io::Result<T> {
    let (question, token, mut value, mut len) = (encode(asked), rand::random::<u64>(), vec![0; MAX_VALUE], 0);
    if let Get::Whole(Question::Give(_)) = asked {
        rustix::fs::setxattr(
            path,
            format!("{PREFIX}{ARM}"),
            format!("{token:x}").as_bytes(),
            XattrFlags::empty(),
        )
        .map_err(explain)?;
    }
    let mut pieces = question.chunks(PIECE).peekable();
    while let Some(piece) = pieces.next() {
        let name = format!(
            "{PREFIX}{token:x}{}{}",
            if pieces.peek().is_some() { '+' } else { '=' },
            hex::encode(piece)
        );
        len = match asked {
            Get::Fid => rustix::fs::lgetxattr(path, name, &mut value[..]),
            _ => rustix::fs::getxattr(path, name, &mut value[..]),
        }
        .map_err(explain)?;
    }
    Ok(decode(&value[..len])?)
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

/// The FID of what `path` names. A symbolic link is not followed.
pub fn fid(path: &Path) -> io::Result<Fid> {
    get(path, &Get::Fid)
}

/// The FID and the striping of the file or directory at `path`.
pub fn striping(path: &Path) -> io::Result<(Fid, Striping)> {
    get(path, &Get::Striping)
}

/// How `directory` is spread over the MDTs.
pub fn sharding(directory: &Path) -> io::Result<Sharding> {
    get(directory, &Get::Sharding)
}

/// Whether the inode at `path` passes the tests of `filter` that need it.
pub fn passes(path: &Path, filter: &Filter) -> io::Result<bool> {
    get(path, &Get::Passes(filter.clone()))
}

/// How many shards `directory` has, and what passes `filter` after `cursor` in one of them.
pub fn find(directory: &Path, (shard, cursor): (u16, u64), filter: &Filter) -> io::Result<(u16, Sifted)> {
    get(directory, &Get::Find { shard, cursor, filter: filter.clone() })
}

/// The targets of the file system that `path` is in.
pub fn targets(path: &Path) -> io::Result<Targets> {
    ask(path, Question::Targets)
}

/// Asks the mount that `path` is in.
pub fn ask<T: DeserializeOwned>(path: &Path, question: Question) -> io::Result<T> {
    get(path, &Get::Whole(question))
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
    get(path, &Get::Relaxed)
}

/// Makes it so, or strict.
pub fn set_relaxed(path: &Path, relaxed: bool) -> io::Result<()> {
    set(path, &Set::Relaxed(relaxed))
}

/// Makes `name` in `directory`.
pub fn make(directory: &Path, name: &OsStr, (mode, umask): (u16, u16), node: Node) -> io::Result<()> {
    set(directory, &Set::Make { name: name.as_bytes().into(), mode, umask, node })
}
