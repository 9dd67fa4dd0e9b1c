//! The namespace, by path. Paths start at the file system's root, with or without a leading `/`.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use sheen_proto::inode::{Attr, DirEntry, FileKind, Listing, RenameMode};
use sheen_proto::mds::Node;
use sheen_proto::{Error, Fid, Result};

use crate::{Client, File, OpenOptions};

/// As on Linux.
const MAX_SYMLINKS: usize = 40;

#[derive(Clone, Copy, PartialEq, Eq)]
enum LastLink {
    Follow,
    Keep,
}

/// The names in `path`, last first.
fn reversed(path: &[u8]) -> impl Iterator<Item = Vec<u8>> {
    path.rsplit(|byte| *byte == b'/').filter(|name| !name.is_empty()).map(<[u8]>::to_vec)
}

impl Client {
    /// The directory that holds the last name of `path`, and that name.
    async fn locate(&self, path: &Path, last: LastLink) -> Result<(Fid, Vec<u8>)> {
        let (namespace, mut names) =
            (self.namespace(), reversed(path.as_os_str().as_bytes()).collect::<Vec<_>>());
        let (mut directory, mut links) = (Fid::ROOT, 0);
        while let Some(name) = names.pop() {
            if names.is_empty() && last == LastLink::Keep {
                return Ok((directory, name));
            }
            match namespace.lookup(directory, &name).await {
                Ok(link) if link.kind == FileKind::Symlink => {
                    links += 1;
                    let target = if links > MAX_SYMLINKS {
                        Err(Error::SymlinkLoop)
                    } else {
                        namespace.read_link(link.fid).await
                    }?;
                    directory = if target.starts_with(b"/") { Fid::ROOT } else { directory };
                    names.extend(reversed(&target));
                }
                Ok(_) | Err(Error::NotFound) if names.is_empty() => return Ok((directory, name)),
                found => directory = found?.fid,
            }
        }
        Ok((directory, b".".to_vec()))
    }

    /// Opens or makes a regular file.
    pub async fn open(&self, path: impl AsRef<Path>, options: &OpenOptions) -> Result<File> {
        let (parent, name) = self
            .locate(path.as_ref(), if options.create_new { LastLink::Keep } else { LastLink::Follow })
            .await?;
        Ok(self.namespace().open_at(parent, &name, options).await?.1)
    }

    /// The attributes of what `path` leads to.
    pub async fn metadata(&self, path: impl AsRef<Path>) -> Result<Attr> {
        let (parent, name) = self.locate(path.as_ref(), LastLink::Follow).await?;
        self.namespace().lookup(parent, &name).await
    }

    /// Every entry of a directory. [`Namespace::read_dir`](crate::Namespace::read_dir) lists a large one in parts.
    pub async fn read_dir(&self, path: impl AsRef<Path>) -> Result<Vec<DirEntry>> {
        let (fid, namespace) = (self.metadata(path).await?.fid, self.namespace());
        let Listing { mut entries, newest, .. } = namespace.read_dir(fid, 0).await?;
        while let Some(last) = entries.last().filter(|last| last.cursor < newest)
            && let more = namespace.read_dir(fid, last.cursor).await?.entries
            && !more.is_empty()
        {
            entries.extend(more);
        }
        Ok(entries)
    }

    /// Makes a directory with the permission bits 0o755.
    pub async fn create_dir(&self, path: impl AsRef<Path>) -> Result<Attr> {
        let (parent, name) = self.locate(path.as_ref(), LastLink::Keep).await?;
        self.namespace().make(parent, &name, 0o755, Node::Directory).await
    }

    /// Removes a name that is not a directory's.
    pub async fn remove_file(&self, path: impl AsRef<Path>) -> Result<()> {
        let (parent, name) = self.locate(path.as_ref(), LastLink::Keep).await?;
        self.namespace().unlink(parent, &name).await.map(drop)
    }

    /// Removes an empty directory.
    pub async fn remove_dir(&self, path: impl AsRef<Path>) -> Result<()> {
        let (parent, name) = self.locate(path.as_ref(), LastLink::Keep).await?;
        self.namespace().remove_dir(parent, &name).await.map(drop)
    }

    /// Moves a name atomically, replacing what `to` names.
    pub async fn rename(&self, from: impl AsRef<Path>, to: impl AsRef<Path>) -> Result<()> {
        let (from, to) = (
            self.locate(from.as_ref(), LastLink::Keep).await?,
            self.locate(to.as_ref(), LastLink::Keep).await?,
        );
        self.namespace().rename((from.0, &from.1), (to.0, &to.1), RenameMode::Replace).await
    }
}
