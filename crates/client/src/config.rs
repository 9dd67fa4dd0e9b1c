//! `client.toml`.

use std::path::{Path, PathBuf};

use serde::Deserialize;
use sheen_lnet::{Key, Networks, Nids};
use sheen_proto::Result;

/// How to reach a file system.
#[derive(Clone, Debug)]
pub struct Config {
    pub(crate) mgs: Nids,
    pub(crate) networks: Networks,
    pub(crate) key: Key,
    pub(crate) owner: Option<u128>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Text {
    mgs: Nids,
    key_file: PathBuf,
    #[serde(default)]
    rdma_only: bool,
}

impl Config {
    /// Reads a `client.toml`, and the key file that it names relative to itself.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let Text { mgs, key_file, rdma_only } = sheen_cluster::read_config(path)?;
        let key = sheen_cluster::read_key(&path.with_file_name("").join(key_file))?;
        Ok(Self { networks: Networks::from_rdma_only(rdma_only), ..Self::new(mgs, key) })
    }

    #[doc(hidden)]
    pub fn new(mgs: Nids, key: Key) -> Self {
        Self { mgs, networks: Networks::Any, key, owner: None }
    }

    /// Forbids TCP, as `rdma_only = true` in the file does.
    #[must_use]
    pub fn rdma_only(self) -> Self {
        Self { networks: Networks::RdmaOnly, ..self }
    }

    #[doc(hidden)]
    pub fn parts(&self) -> (Nids, Key, Networks) {
        (self.mgs.clone(), self.key.clone(), self.networks)
    }

    /// Has the MDS evict any earlier client of the same `owner` at once, without waiting out its
    /// lease. The caller must know that client to be dead.
    #[doc(hidden)]
    #[must_use]
    pub fn succeeding(self, owner: u128) -> Self {
        Self { owner: Some(owner), ..self }
    }
}
