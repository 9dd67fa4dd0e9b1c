//! How `sheen` commands ask a mount about layouts and targets: through hidden extended attributes.
//! So they work for any user of the mount, with that user's permissions, and need no key.
//!
//! Both ends are here. The attributes are private to the binary, and their names carry a version.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::XattrFlags;
use rustix::io::Errno;
use serde::Serialize;
use serde::de::DeserializeOwned;
use sheen_client::{
    Client, Error, Fid, Health, MdtIndex, Namespace, Node, OstIndex, Result, Route, SetAttr, StripeSpec,
    Striping, Target, Targets,
};

/// Under `system.` the kernel checks no permission, for which it would need the MDS to be up.
const PREFIX: &str = "system.sheen.1.";
/// The kernel's limit on a value.
const MAX_VALUE: usize = 64 << 10;

fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(value).expect("plain data always encodes")
}

fn explain(errno: Errno) -> io::Error {
    match errno {
        Errno::OPNOTSUPP | Errno::NODATA => io::Error::other("not on a Sheen mount of this version"),
        other => other.into(),
    }
}

fn get<T: DeserializeOwned>(path: &Path, verb: &str) -> io::Result<T> {
    let mut value = vec![0; MAX_VALUE];
    let len = rustix::fs::getxattr(path, format!("{PREFIX}{verb}"), &mut value[..]).map_err(explain)?;
    postcard::from_bytes(&value[..len]).map_err(io::Error::other)
}

fn set(path: &Path, verb: &str, value: &impl Serialize) -> io::Result<()> {
    rustix::fs::setxattr(path, format!("{PREFIX}{verb}"), &encode(value), XattrFlags::empty())
        .map_err(explain)
}

/// The FID and the striping of the file or directory at `path`.
pub fn striping(path: &Path) -> io::Result<(Fid, Striping)> {
    get(path, "striping")
}

/// The targets of the file system that `path` is in.
pub fn targets(path: &Path) -> io::Result<Targets> {
    get(path, "targets")
}

/// The health of one of them, or else its error, and how the mount reaches it.
pub fn health(path: &Path, target: Target) -> io::Result<(Result<Health>, Route)> {
    match target {
        Target::Mgt => get(path, "health.mgt.0"),
        Target::Mdt(MdtIndex(index)) => get(path, &format!("health.mdt.{index}")),
        Target::Ost(OstIndex(index)) => get(path, &format!("health.ost.{index}")),
    }
}

/// Sets the default layout of `directory`.
pub fn set_default(directory: &Path, stripe: &StripeSpec) -> io::Result<()> {
    set(directory, "default", stripe)
}

/// Whether the file or directory at `path` is relaxed.
pub fn is_relaxed(path: &Path) -> io::Result<bool> {
    get(path, "relaxed")
}

/// Makes it so, or strict.
pub fn set_relaxed(path: &Path, relaxed: bool) -> io::Result<()> {
    set(path, "relaxed", &relaxed)
}

/// Makes the empty file `name` in `directory`.
pub fn create(directory: &Path, name: &OsStr, umask: u16, stripe: &StripeSpec) -> io::Result<()> {
    set(directory, "create", &(name.as_bytes(), umask, stripe))
}

pub(crate) fn verb(name: &OsStr) -> Option<String> {
    Some(name.to_str()?.strip_prefix(PREFIX)?.to_owned())
}

fn unknown() -> Error {
    Error::invalid("an unknown control attribute")
}

pub(crate) async fn answer_get(client: &Client, fid: Fid, verb: &str) -> Result<Vec<u8>> {
    let target = match verb.split('.').collect::<Vec<_>>()[..] {
        ["striping"] => return Ok(encode(&(fid, client.namespace().striping(fid).await?))),
        ["relaxed"] => return Ok(encode(&client.namespace().attr(fid).await?.relaxed)),
        ["targets"] => return Ok(encode(&client.targets().await)),
        ["health", "mgt", _] => Target::Mgt,
        ["health", "mdt", index] => Target::Mdt(MdtIndex(index.parse().map_err(|_| unknown())?)),
        ["health", "ost", index] => Target::Ost(OstIndex(index.parse().map_err(|_| unknown())?)),
        _ => return Err(unknown()),
    };
    Ok(encode(&(client.health(target).await, client.route(target))))
}

pub(crate) async fn answer_set(namespace: &Namespace, fid: Fid, verb: &str, value: &[u8]) -> Result<()> {
    match verb {
        "default" => {
            namespace.set_default_stripe(fid, postcard::from_bytes(value).map_err(|_| unknown())?).await
        }
        "relaxed" => {
            let mut set = SetAttr::default();
            set.relaxed = Some(postcard::from_bytes(value).map_err(|_| unknown())?);
            namespace.set_attr(fid, set, None).await.map(drop)
        }
        "create" => {
            let (name, umask, stripe) = postcard::from_bytes(value).map_err(|_| unknown())?;
            namespace.clone().with_umask(umask).make(fid, name, 0o666, Node::File(stripe)).await.map(drop)
        }
        _ => Err(unknown()),
    }
}
