//! Files for a benchmark's threads: through the kernel if CLUSTER is in a mount, and through the library if it is a
//! `client.toml`. Every call blocks.

use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use sheen_client::{Client, OpenOptions};
use tokio::runtime::Handle;

use crate::output::text;
use crate::reach::Reach;

/// The directory that names are in.
pub(super) enum Place {
    Kernel(PathBuf),
    Library(PathBuf, Client, Handle),
}

pub(super) enum Open {
    Kernel(std::fs::File),
    Library(sheen_client::File, Handle),
}

impl Place {
    /// `directory` in a mount, or else the root.
    pub(super) fn new(reach: &Reach, directory: &Path) -> Self {
        match reach {
            Reach::Mount(_) => Self::Kernel(directory.into()),
            Reach::Library(client) => Self::Library("/".into(), client.clone(), Handle::current()),
        }
    }

    pub(super) fn join(&self, path: impl AsRef<Path>) -> Self {
        match self {
            Self::Kernel(top) => Self::Kernel(top.join(path)),
            Self::Library(top, client, runtime) => {
                Self::Library(top.join(path), client.clone(), runtime.clone())
            }
        }
    }

    /// Makes a file, or else opens one for reading.
    pub(super) fn open(&self, name: &str, new: bool) -> Result<Open> {
        let (Self::Kernel(top) | Self::Library(top, ..)) = self;
        let path = top.join(name);
        let options = OpenOptions::new().write(new).create_new(new);
        let open = || match self {
            Self::Kernel(_) => anyhow::Ok(Open::Kernel(
                std::fs::File::options().read(true).write(new).create_new(new).open(&path)?,
            )),
            Self::Library(_, client, runtime) => {
                Ok(Open::Library(runtime.block_on(client.open(&path, &options))?, runtime.clone()))
            }
        };
        open().with_context(|| format!("cannot {} {}", if new { "make" } else { "open" }, text(&path)))
    }

    pub(super) fn remove(&self, name: &str) -> Result<()> {
        match self {
            Self::Kernel(top) => Ok(std::fs::remove_file(top.join(name))?),
            Self::Library(top, client, runtime) => Ok(runtime.block_on(client.remove_file(top.join(name)))?),
        }
    }

    /// Makes the directory itself.
    pub(super) fn make(&self) -> Result<()> {
        match self {
            Self::Kernel(top) => std::fs::create_dir(top).with_context(|| text(top)),
            Self::Library(top, client, runtime) => {
                runtime.block_on(client.create_dir(top)).map(drop).with_context(|| text(top))
            }
        }
    }

    /// Removes the directory, and the files in it.
    pub(super) fn clear(&self) -> Result<()> {
        let Self::Library(top, client, runtime) = self else {
            let (Self::Kernel(top) | Self::Library(top, ..)) = self;
            return Ok(std::fs::remove_dir_all(top)?);
        };
        for entry in runtime.block_on(client.read_dir(top))? {
            self.remove(&String::from_utf8(entry.name)?)?;
        }
        Ok(runtime.block_on(client.remove_dir(top))?)
    }
}

impl Open {
    pub(super) fn read(&self, block: &mut [u8], offset: u64) -> Result<()> {
        match self {
            Self::Kernel(file) => file.read_exact_at(block, offset)?,
            Self::Library(file, runtime) => {
                ensure!(runtime.block_on(file.read_at(block, offset))? == block.len(), "a read was short")
            }
        }
        Ok(())
    }

    pub(super) fn write(&self, block: &[u8], offset: u64) -> Result<()> {
        match self {
            Self::Kernel(file) => Ok(file.write_all_at(block, offset)?),
            Self::Library(file, runtime) => Ok(runtime.block_on(file.write_at(block, offset))?),
        }
    }

    pub(super) fn sync(&self) -> Result<()> {
        match self {
            Self::Kernel(file) => Ok(file.sync_data()?),
            Self::Library(file, runtime) => Ok(runtime.block_on(file.sync())?),
        }
    }
}
