//! `client.toml`.

use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::Deserialize;
use sheen_cluster::MgsList;
use sheen_lnet::{Keyring, Networks};
use sheen_proto::mds::Owner;
use sheen_proto::{Error, Result};

use crate::mount_point::MountPoint;

/// How to reach a file system.
#[derive(Clone, Debug)]
pub struct Config {
    pub(crate) mgs: MgsList,
    pub(crate) networks: Networks,
    pub(crate) key: Keyring,
    pub(crate) owner: Option<Owner>,
    pub(crate) path: Option<PathBuf>,
    pub(crate) patience: Duration,
    pub(crate) needs_map: bool,
    pub(crate) has_kernel: bool,
    pub(crate) logs_names: bool,
    pub(crate) lazy_close: bool,
    pub(crate) mount: Option<MountPoint>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Text {
    mgs: MgsList,
    key_file: PathBuf,
    #[serde(default)]
    rdma_only: bool,
}

impl Config {
    /// Reads a `client.toml`, and the key file that it names relative to itself.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let Text { mgs, key_file, rdma_only } = sheen_cluster::read_config(path)?;
        let key = Keyring::read(&path.with_file_name("").join(key_file))?;
        let networks = Networks::from_rdma_only(rdma_only);
        let path = std::path::absolute(path).ok();
        Ok(Self { networks, path, ..Self::of_parts(mgs, key) })
    }

    /// Reads the `client.toml` of the mount that `path` is in.
    ///
    /// Its client also takes paths under the mount point, in calls and in the targets of symbolic links. Other paths
    /// start at the file system's root. One that can be read both ways is refused with [`Error::Invalid`].
    pub fn of_mount(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        match MountPoint::find(path) {
            Ok(Some(mount)) => Self::of_found_mount(mount),
            Ok(None) => Err(Error::invalid(format!("{} is not in a Sheen mount", path.display()))),
            Err(error) => Err(Error::Io(format!("{}: {error}", path.display()))),
        }
    }

    pub(crate) fn of_found_mount(mount: MountPoint) -> Result<Self> {
        let config = Self::load(mount.config())?;
        Ok(Self { mount: Some(mount), ..config })
    }

    pub(crate) fn of_parts(mgs: MgsList, key: Keyring) -> Self {
        Self {
            mgs,
            networks: Networks::Any,
            key,
            owner: None,
            path: None,
            patience: Duration::ZERO,
            needs_map: true,
            has_kernel: false,
            logs_names: false,
            lazy_close: false,
            mount: None,
        }
    }

    /// Forbids TCP, as `rdma_only = true` in the file does.
    #[must_use]
    pub fn rdma_only(self) -> Self {
        Self { networks: Networks::RdmaOnly, ..self }
    }

    /// Has names made and removed as on a mount: in a directory that no other client is using, the call returns at once.
    /// The change is durable within milliseconds, and before any later close of a file that is open for writing, sync,
    /// rename or link returns. End with [`Client::shutdown`](crate::Client::shutdown). A user key ignores this.
    #[must_use]
    pub fn log_names(self) -> Self {
        Self { logs_names: true, ..self }
    }

    /// Has connecting wait this long for an MGS that is away, and not just a few seconds.
    #[must_use]
    pub fn waiting(self, patience: Duration) -> Self {
        Self { patience, ..self }
    }
}
