//! Where a path of this host enters a mount of the file system.
//!
//! The mount that a client was made from is recognised by its path alone. So that mount is never waited for, and its
//! paths keep their meaning once it is gone, or on a host that lacks it. Symbolic links outside it, and other mounts
//! of the same `client.toml`, are looked up on the host.

use std::ffi::{OsStr, OsString};
use std::io;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use sheen_proto::{Error, Fid, Result};

use crate::path_names::{MAX_SYMLINKS, Names, reversed};

/// The attribute in which every file of a mount shows the path of the mount's `client.toml`.
pub const CONFIG_XATTR: &str = "system.sheen.config";
/// The attribute in which every file of a mount shows its FID, as text.
pub const FID_XATTR: &str = "system.sheen.fid";

/// A mount, as it was when it was found.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MountPoint {
    config: OsString,
    /// It has no symbolic links.
    path: OsString,
    top: Fid,
    /// The host's symbolic links through which it was found, each with its target.
    links: Vec<(OsString, OsString)>,
}

/// Where a path enters a mount.
pub(crate) struct Crossing {
    pub(crate) mount_point: PathBuf,
    /// The directory that is mounted there.
    pub(crate) top: Fid,
    /// How many of the path's names lead to the mount.
    pub(crate) taken: usize,
    /// Where they lead below `top`, if the last of them is a symbolic link.
    pub(crate) below: Names,
}

/// What the host has at a path.
enum HostEntry {
    Missing,
    Link(OsString),
    Mount(Fid),
    Other,
}

/// One of a mount's own attributes, or `None` outside a mount. A mount answers these even if the MDS is down.
fn attribute(path: &Path, name: &str) -> io::Result<Option<OsString>> {
    let mut value = [0; 4096];
    match rustix::fs::getxattr(path, name, &mut value[..]) {
        Ok(len) => Ok(Some(OsStr::from_bytes(&value[..len]).into())),
        Err(Errno::OPNOTSUPP | Errno::NODATA) => Ok(None),
        Err(errno) => Err(errno.into()),
    }
}

fn fid_of(path: &Path) -> io::Result<Fid> {
    let fid = attribute(path, FID_XATTR)?.and_then(|text| text.to_str()?.parse().ok());
    fid.ok_or_else(|| io::Error::other(format!("{} is a mount of another version of Sheen", path.display())))
}

fn is_in_mount(path: &Path, config: &OsStr) -> bool {
    let Ok(Some(other)) = attribute(path, CONFIG_XATTR) else { return false };
    let real = |path: &OsStr| Path::new(path).canonicalize().ok();
    other == config || real(&other).is_some_and(|other| Some(other) == real(config))
}

fn inspect(path: &Path, config: &OsStr) -> io::Result<HostEntry> {
    Ok(match path.read_link() {
        Ok(target) => HostEntry::Link(target.into()),
        Err(error) if error.kind() != io::ErrorKind::InvalidInput => HostEntry::Missing,
        Err(_) if is_in_mount(path, config) => HostEntry::Mount(fid_of(path)?),
        Err(_) => HostEntry::Other,
    })
}

impl MountPoint {
    /// The mount that `path` is in, if it is in one. This blocks.
    pub fn find(path: &Path) -> io::Result<Option<Self>> {
        let Some(config) = attribute(path, CONFIG_XATTR)? else { return Ok(None) };
        let real = path.canonicalize()?;
        let inside = real.ancestors().take_while(|directory| is_in_mount(directory, &config));
        let mount_point = inside.last().unwrap_or(&real);

        let mut links = Vec::new();
        for link in std::path::absolute(path)?.ancestors() {
            let Some((parent, name)) = link.parent().zip(link.file_name()) else { continue };
            let link = parent.canonicalize()?.join(name);
            if !link.starts_with(mount_point) && link.is_symlink() {
                let target = link.canonicalize()?;
                links.push((link.into(), target.into()));
            }
        }
        Ok(Some(Self { config, path: mount_point.into(), top: fid_of(mount_point)?, links }))
    }

    /// The mount's `client.toml`.
    pub fn config(&self) -> &Path {
        Path::new(&self.config)
    }

    /// For another process, which calls [`MountPoint::from_bytes`].
    pub fn to_bytes(&self) -> Vec<u8> {
        sheen_proto::encode(self)
    }

    /// The inverse of [`MountPoint::to_bytes`].
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        sheen_proto::decode(bytes).map_err(|_| Error::invalid("the description of the mount is malformed"))
    }

    pub(crate) fn path(&self) -> &Path {
        Path::new(&self.path)
    }

    pub(crate) fn top(&self) -> Fid {
        self.top
    }

    /// Follows `names` on the host from the directory `at`, until they enter a mount.
    pub(crate) async fn cross(&self, mut at: PathBuf, names: &[Vec<u8>]) -> Result<Option<Crossing>> {
        let mut given = names.iter().rev();
        let mut below = Names::new();
        let mut links = 0;
        while let Some(name) = below.pop().or_else(|| given.next().cloned()) {
            match &name[..] {
                b"." => continue,
                b".." => {
                    at.pop();
                    continue;
                }
                _ => at.push(OsString::from_vec(name)),
            }
            match self.entry(&at).await? {
                HostEntry::Mount(top) => {
                    return Ok(Some(Crossing {
                        mount_point: at,
                        top,
                        taken: names.len() - given.len(),
                        below,
                    }));
                }
                HostEntry::Link(target) if links < MAX_SYMLINKS => {
                    links += 1;
                    at.pop();
                    if target.as_bytes().starts_with(b"/") {
                        at = "/".into();
                    }
                    below.extend(reversed(target.as_bytes()));
                }
                HostEntry::Other => {}
                HostEntry::Link(_) | HostEntry::Missing => break,
            }
        }
        Ok(None)
    }

    async fn entry(&self, path: &Path) -> Result<HostEntry> {
        if path == self.path() {
            return Ok(HostEntry::Mount(self.top));
        }
        if self.path().starts_with(path) {
            return Ok(HostEntry::Other);
        }
        match self.ask_host(path).await? {
            HostEntry::Missing => Ok(self.remembered(path)),
            entry => Ok(entry),
        }
    }

    async fn ask_host(&self, path: &Path) -> Result<HostEntry> {
        // Most paths from the file system's root end here. The host's root is local, so this does not wait.
        if path.parent() == Some(Path::new("/"))
            && path.read_link().is_err_and(|error| error.kind() == io::ErrorKind::NotFound)
        {
            return Ok(HostEntry::Missing);
        }
        // Anything deeper may be on a server that does not answer.
        let own = path.to_owned();
        let config = self.config.clone();
        let entry = tokio::task::spawn_blocking(move || inspect(&own, &config)).await;
        entry.unwrap_or_else(|error| Err(error.into())).map_err(|error| Error::Io(error.to_string()))
    }

    /// What the host on which the mount was found had at `path`.
    fn remembered(&self, path: &Path) -> HostEntry {
        match self.links.iter().find(|(link, _)| Path::new(link).starts_with(path)) {
            Some((link, target)) if link == path => HostEntry::Link(target.clone()),
            Some(_) => HostEntry::Other,
            None => HostEntry::Missing,
        }
    }
}
