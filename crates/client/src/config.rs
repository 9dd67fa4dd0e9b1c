//! `client.toml`.

use std::path::{Path, PathBuf};

use serde::Deserialize;
use sheen_lnet::{Key, Nid};
use sheen_proto::{Error, Result};

/// How to reach a file system.
#[derive(Clone, Debug)]
pub struct Config {
    pub(crate) mgs: Vec<Nid>,
    pub(crate) key: Key,
    pub(crate) owner: Option<u128>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Text {
    mgs: Vec<Nid>,
    key_file: PathBuf,
}

impl Config {
    /// Reads a `client.toml`, and the key file that it names relative to itself.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let Text { mgs, key_file } = sheen_cluster::read_config(path)?;
        if mgs.is_empty() {
            return Err(Error::invalid(format!("{}: `mgs` names no NID", path.display())));
        }
        Ok(Self::new(mgs, sheen_cluster::read_key(&path.with_file_name("").join(key_file))?))
    }

    #[doc(hidden)]
    pub fn new(mgs: Vec<Nid>, key: Key) -> Self {
        Self { mgs, key, owner: None }
    }

    /// Has the MDS evict any earlier client of the same `owner` at once, without waiting out its
    /// lease. The caller must know that client to be dead.
    #[doc(hidden)]
    #[must_use]
    pub fn succeeding(self, owner: u128) -> Self {
        Self { owner: Some(owner), ..self }
    }
}
