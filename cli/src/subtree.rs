//! Commands on a mount that shows only one directory, or is read-only.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rustix::fs::Access;
use rustix::io::Errno;
use sheen_client::Fid;
use sheen_fuse::control;
use sheen_proto::snapshot::FOLDER;

use crate::output::text;
use crate::reach::Reach;

pub(crate) enum Found {
    Inside(PathBuf),
    /// From the file system's root.
    Outside(PathBuf),
}

impl Reach {
    async fn paths_from_root(&self, fid: Fid) -> Result<Vec<PathBuf>> {
        if fid == Fid::ROOT {
            return Ok(vec![PathBuf::new()]);
        }
        Ok(self.hard_links(fid).await?.iter().map(|link| OsStr::from_bytes(&link.path).into()).collect())
    }

    /// For a change that the kernel does not see as one.
    pub(crate) fn require_writable(&self) -> Result<()> {
        let refused = |mount| rustix::fs::access(mount, Access::WRITE_OK) == Err(Errno::ROFS);
        ensure!(
            !matches!(self, Self::Mount(mount) if refused(mount)),
            "{} is mounted read-only",
            text(self.top())
        );
        Ok(())
    }

    /// Where each hard link is.
    pub(crate) async fn paths(&self, fid: Fid) -> Result<Vec<Found>> {
        let top = match self {
            Self::Mount(mount) => {
                let mount = mount.clone();
                tokio::task::spawn_blocking(move || control::fid(&mount)).await??
            }
            Self::Library(_) => Fid::ROOT,
        };
        let mut prefix = top;
        let mut place = self.top().to_owned();
        let paths = self.paths_from_root(fid).await?;
        if let Some(path) = paths.first().filter(|_| fid.ver > 0 && top != Fid::ROOT && !top.is_read_only()) {
            // The mount shows its directory as `.snapshots/NAME`, whatever that was called then.
            prefix.ver = fid.ver;
            place.extend([OsStr::from_bytes(FOLDER)].into_iter().chain(path.iter().nth(1)));
        }
        let prefix = match self.paths_from_root(prefix).await {
            Err(_) if prefix != top => None,
            found => Some(found?.pop().context("the mounted directory has been removed")?),
        };
        let locate = |path: PathBuf| match prefix.as_ref().and_then(|prefix| path.strip_prefix(prefix).ok()) {
            Some(rest) => Found::Inside(place.join(rest)),
            None => Found::Outside(Path::new("/").join(path)),
        };
        Ok(paths.into_iter().map(locate).collect())
    }
}
