//! The folder that `sheen init` writes. `placement.toml` and the keys are its memory, and are only ever added to. All
//! else follows from those and the description, so a run that was interrupted is simply made again.

use std::fs::{self, DirBuilder, File};
use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::placement::Placed;
use crate::output::text;

const STATE: &str = "placement.toml";
pub(super) const SERVER_KEY: &str = "server.key";
const VERSION: u32 = 1;

/// What has been decided.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct State {
    version: u32,
    pub(super) name: String,
    pub(super) id: String,
    pub(super) placed: Vec<Placed>,
}

/// Locked against another `init` for as long as this lives.
pub(super) struct Folder {
    path: PathBuf,
    _lock: File,
}

impl State {
    pub(super) fn new(name: &str) -> Self {
        let id = format!("{:032x}", rand::random::<u128>());
        Self { version: VERSION, name: name.into(), id, placed: Vec::new() }
    }
}

impl Folder {
    /// Only its owner may enter a new one, since it holds every key.
    pub(super) fn lock(path: &Path) -> Result<Self> {
        let lock = DirBuilder::new().recursive(true).mode(0o700).create(path).and_then(|()| File::open(path));
        let lock = lock.with_context(|| format!("cannot use {} as a folder", text(path)))?;
        lock.try_lock().with_context(|| format!("{} is in use by another `sheen init`", text(path)))?;
        Ok(Self { path: path.into(), _lock: lock })
    }

    pub(super) fn join(&self, name: &str) -> PathBuf {
        self.path.join(name)
    }

    /// Nothing, if the folder is free for a new file system. It may hold the description.
    pub(super) fn state(&self, description: &Path) -> Result<Option<State>> {
        if self.join(STATE).try_exists()? {
            let state: State = sheen_cluster::read_config(&self.join(STATE))?;
            let file = text(&self.join(STATE));
            ensure!(
                state.version == VERSION,
                "{file} has version {}, and this program reads version {VERSION}",
                state.version
            );
            ensure!(
                state.placed.iter().all(|placed| placed.index < u16::MAX),
                "{file} has an impossible `index`"
            );
            return Ok(Some(state));
        }
        for entry in fs::read_dir(&self.path)? {
            let name = entry?.file_name();
            let own = [SERVER_KEY, "server.key.new", "placement.toml.new", "lost+found"];
            if own.iter().all(|own| name != *own) && description.file_name() != Some(&name) {
                let folder = text(&self.path);
                let name = text(name.as_ref());
                bail!(
                    "{folder} holds other data ({name}) and no {STATE}, so it is left untouched; name a new or empty folder"
                );
            }
        }
        Ok(None)
    }

    pub(super) fn keep(&self, state: &State) -> Result<()> {
        self.write(
            STATE,
            0o644,
            &format!(
                "# `sheen init` keeps this, and needs it to add to the file system.\n{}",
                toml::to_string(state)?
            ),
        )
        .map(drop)
    }

    /// Replaces a file atomically and durably, and returns whether that has changed it.
    pub(super) fn write(&self, name: &str, mode: u32, contents: &str) -> Result<bool> {
        let path = self.join(name);
        let new = self.join(&format!("{name}.new"));
        if fs::read(&path).is_ok_and(|present| present == contents.as_bytes()) {
            return Ok(false);
        }
        let write = || {
            fs::create_dir_all(path.with_file_name(""))?;
            let _ = fs::remove_file(&new);
            let mut file = File::options().write(true).create_new(true).mode(mode).open(&new)?;
            file.write_all(contents.as_bytes()).and_then(|()| file.sync_all())?;
            fs::rename(&new, &path).and_then(|()| File::open(path.with_file_name("."))?.sync_all())
        };
        write().map(|()| true).with_context(|| format!("cannot write {}", text(&path)))
    }
}
