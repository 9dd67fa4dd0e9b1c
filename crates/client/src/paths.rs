//! The namespace, by path. Paths start at the file system's root, with or without a leading `/`.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use sheen_proto::inode::{Attr, DirEntry, FileKind, RenameMode};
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
            match namespace.resolve(directory, &name).await {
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

    /// The directory that holds the last name of `path`, and that name, for a call of [`Namespace`](crate::Namespace).
    pub async fn parent_and_name(&self, path: impl AsRef<Path>) -> Result<(Fid, Vec<u8>)> {
        self.locate(path.as_ref(), LastLink::Keep).await
    }

    /// What `path` leads to, which is taken for a directory.
    pub(crate) async fn directory(&self, path: &Path) -> Result<Fid> {
        let (parent, name) = self.locate(path, LastLink::Follow).await?;
        Ok(self.namespace().resolve(parent, &name).await?.fid)
    }

    /// Opens or makes a regular file.
    pub async fn open(&self, path: impl AsRef<Path>, options: &OpenOptions) -> Result<File> {
        Ok(self
            .following(path.as_ref(), |parent, name| async move {
                self.namespace().open_at(parent, &name, options).await
            })
            .await?
            .1)
    }

    /// Runs `attempt` on the last name of `path`, and if that is a symbolic link on what it leads to.
    async fn following<T, F: Future<Output = Result<T>>>(
        &self,
        path: &Path,
        attempt: impl Fn(Fid, Vec<u8>) -> F,
    ) -> Result<T> {
        let (parent, name) = self.locate(path, LastLink::Keep).await?;
        match attempt(parent, name).await {
            Err(Error::SymlinkLoop) => {}
            outcome => return outcome,
        }
        let (parent, name) = self.locate(path, LastLink::Follow).await?;
        Box::pin(attempt(parent, name)).await
    }

    /// The attributes of what `path` leads to.
    pub async fn metadata(&self, path: impl AsRef<Path>) -> Result<Attr> {
        let lookup = |parent, name: Vec<u8>| async move {
            Some(self.namespace().lookup(parent, &name).await?)
                .filter(|attr| attr.kind != FileKind::Symlink)
                .ok_or(Error::SymlinkLoop)
        };
        self.following(path.as_ref(), lookup).await
    }

    /// Every entry of a directory. [`Namespace::read_dir`](crate::Namespace::read_dir) lists a large one in parts.
    pub async fn read_dir(&self, path: impl AsRef<Path>) -> Result<Vec<DirEntry>> {
        let mut listing = self.namespace().read_dir(self.directory(path.as_ref()).await?).await?;
        let mut entries: Vec<DirEntry> = Vec::new();
        while let more = listing.after(entries.last().map_or(0, |last| last.cursor)).await?
            && !more.is_empty()
        {
            entries.extend(more);
        }
        Ok(entries)
    }

    /// Makes a directory with the permission bits 0o755.
    pub async fn create_dir(&self, path: impl AsRef<Path>) -> Result<Attr> {
        let (parent, name) = self.parent_and_name(path).await?;
        self.namespace().make(parent, &name, 0o755, Node::Directory).await
    }

    /// Removes a name that is not a directory's.
    pub async fn remove_file(&self, path: impl AsRef<Path>) -> Result<()> {
        let (parent, name) = self.parent_and_name(path).await?;
        self.namespace().unlink(parent, &name).await.map(drop)
    }

    /// Removes an empty directory.
    pub async fn remove_dir(&self, path: impl AsRef<Path>) -> Result<()> {
        let (parent, name) = self.parent_and_name(path).await?;
        self.namespace().remove_dir(parent, &name).await.map(drop)
    }

    /// Moves a name atomically, replacing what `to` names.
    pub async fn rename(&self, from: impl AsRef<Path>, to: impl AsRef<Path>) -> Result<()> {
        let (from, to) = (self.parent_and_name(from).await?, self.parent_and_name(to).await?);
        self.namespace().rename((from.0, &from.1), (to.0, &to.1), RenameMode::Replace).await
    }
}
