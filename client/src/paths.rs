//! The namespace, by path.
//!
//! A path starts at the file system's root, with or without a leading `/`. For a client that was made from a mount, an
//! absolute path or link target that leads into the mount means the file that it means there. If the file system has
//! the same leading path from its root, and that is another directory, the path is ambiguous and is refused.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use futures_util::future::{BoxFuture, FutureExt};
use sheen_proto::inode::{Child, FileKind, RenameMode};
use sheen_proto::mds::Node;
use sheen_proto::snapshot::FOLDER;
use sheen_proto::{Error, Fid, Result};

use crate::mount_point::{Crossing, MountPoint};
use crate::path_names::{MAX_SYMLINKS, Names, reversed};
use crate::{Attr, Client, DirEntry, File, Namespace, OpenOptions};

#[derive(Clone, Copy, PartialEq, Eq)]
enum LastLink {
    Follow,
    Keep,
}

fn joined(start: &Path, names: &[Vec<u8>]) -> PathBuf {
    names.iter().rev().fold(start.into(), |path, name| path.join(OsStr::from_bytes(name)))
}

/// The resolution of one path.
struct Walk<'a> {
    namespace: &'a Namespace,
    mount: Option<&'a MountPoint>,
    directory: Fid,
    /// What is still to be resolved.
    names: Names,
    last: LastLink,
    links: usize,
    /// Set while the walk is in a mount that it entered by the mount point.
    inside: Option<Inside>,
    /// Whether the last name was a symbolic link of the host, which had to be followed although it was to be kept.
    ends_in_host_link: bool,
}

struct Inside {
    mount_point: PathBuf,
    top: Fid,
    /// The directories from `top` down to the parent of the current one.
    above: Vec<Fid>,
}

impl<'a> Walk<'a> {
    fn new(namespace: &'a Namespace, directory: Fid, names: Names, last: LastLink) -> Self {
        Self {
            namespace,
            mount: None,
            directory,
            names,
            last,
            links: 0,
            inside: None,
            ends_in_host_link: false,
        }
    }

    /// The directory that holds the last name, and that name.
    async fn finish(mut self) -> Result<(Fid, Vec<u8>)> {
        while let Some(name) = self.names.pop() {
            if name == b".." && self.ascend_in_mount().await? {
                continue;
            }
            if let Some(directory) = self.snapshots_of_mount(&name).await? {
                self.descend(directory);
                continue;
            }
            let is_last = self.names.is_empty();
            if is_last && self.last == LastLink::Keep && !self.ends_in_host_link {
                return Ok((self.directory, name));
            }
            match self.namespace.resolve(self.directory, &name).await {
                Ok(link) if link.kind == FileKind::Symlink => self.follow(link.fid).await?,
                Ok(_) | Err(Error::NotFound) if is_last && !self.ends_in_host_link => {
                    return Ok((self.directory, name));
                }
                Ok(Child { kind: FileKind::Directory, .. }) if name == b"." => {}
                Ok(Child { kind: FileKind::Directory, fid }) => self.descend(fid),
                // Removing or renaming the host's link must not act on the file that it leads to.
                Ok(_) | Err(Error::NotFound) if is_last => return Err(Error::SymlinkLoop),
                Ok(_) => return Err(Error::NotDirectory),
                Err(error) => return Err(error),
            }
        }
        Ok((self.directory, b".".to_vec()))
    }

    /// What the names lead to, or `None` if they lead nowhere for this user.
    fn destination(self) -> BoxFuture<'a, Result<Option<Fid>>> {
        let namespace = self.namespace;
        let child = async move {
            let (parent, name) = self.finish().await?;
            namespace.resolve(parent, &name).await
        };
        let fid = child.map(|child| match child {
            Ok(child) => Ok(Some(child.fid)),
            Err(Error::NotFound | Error::NotDirectory | Error::SymlinkLoop | Error::Access) => Ok(None),
            Err(error) => Err(error),
        });
        fid.boxed()
    }

    fn descend(&mut self, directory: Fid) {
        if let Some(inside) = &mut self.inside {
            inside.above.push(self.directory);
        }
        self.directory = directory;
    }

    async fn follow(&mut self, link: Fid) -> Result<()> {
        self.links += 1;
        if self.links > MAX_SYMLINKS {
            return Err(Error::SymlinkLoop);
        }
        let target = self.namespace.read_link(link).await?;
        self.names.extend(reversed(&target));
        if target.starts_with(b"/") { self.start_absolute().await } else { Ok(()) }
    }

    /// Takes the remaining names for an absolute path.
    async fn start_absolute(&mut self) -> Result<()> {
        self.directory = Fid::ROOT;
        self.inside = None;
        if let Some(crossing) = self.crossing_from(Path::new("/")).await? {
            self.refuse_ambiguity(&crossing).await?;
            self.enter(crossing);
        }
        Ok(())
    }

    /// Where the remaining names enter a mount, if they start in the host's `directory`.
    async fn crossing_from(&self, directory: &Path) -> Result<Option<Crossing>> {
        match self.mount {
            Some(mount) => Box::pin(mount.cross(directory.into(), &self.names)).await,
            None => Ok(None),
        }
    }

    async fn refuse_ambiguity(&self, crossing: &Crossing) -> Result<()> {
        let (rest, leading) = self.names.split_at(self.names.len() - crossing.taken);
        let from_root = Walk::new(self.namespace, Fid::ROOT, leading.to_vec(), LastLink::Follow);
        let Some(from_root) = from_root.destination().await? else { return Ok(()) };
        let in_mount = Walk::new(self.namespace, crossing.top, crossing.below.clone(), LastLink::Follow);
        if in_mount.destination().await? == Some(from_root) {
            return Ok(());
        }
        let root = Path::new("/");
        Err(Error::invalid(format!(
            "the path is ambiguous: it may mean {in_mount:?} in the mount at {mount_point:?}, or {whole:?} from the \
             file system's root, which also has {leading:?}; rename that, or give a path from the root without \
             its leading slash",
            in_mount = joined(&joined(root, &crossing.below), rest),
            mount_point = crossing.mount_point,
            whole = joined(root, &self.names),
            leading = joined(root, leading),
        )))
    }

    fn enter(&mut self, Crossing { mount_point, top, taken, below }: Crossing) {
        self.names.truncate(self.names.len() - taken);
        self.ends_in_host_link |= self.names.is_empty() && self.last == LastLink::Keep;
        self.names.extend(below);
        self.directory = top;
        self.inside = Some(Inside { mount_point, top, above: Vec::new() });
    }

    /// Resolves a `..` as a mount does, or returns `false` if it is an ordinary name here.
    async fn ascend_in_mount(&mut self) -> Result<bool> {
        if let Some(parent) = self.inside.as_mut().and_then(|inside| inside.above.pop()) {
            self.directory = parent;
            return Ok(true);
        }
        let mount_point = match (&self.inside, self.mount) {
            (Some(inside), _) => &inside.mount_point,
            // A relative link may climb out of the mount and back in.
            (None, Some(mount))
                if self.links > 0 && self.directory == Fid::ROOT && mount.top() == Fid::ROOT =>
            {
                mount.path()
            }
            _ => return Ok(false),
        };
        match self.crossing_from(mount_point.parent().unwrap_or(mount_point)).await? {
            Some(crossing) => self.enter(crossing),
            None if self.inside.is_some() => return Err(Error::NotFound),
            None => return Ok(false),
        }
        Ok(true)
    }

    /// A mount of a subdirectory has its own `.snapshots`, whose entries are that subdirectory in each snapshot.
    async fn snapshots_of_mount(&self, name: &[u8]) -> Result<Option<Fid>> {
        let top = self.inside.as_ref().map(|inside| inside.top);
        let Some(top) = top.filter(|top| *top != Fid::ROOT && !top.is_read_only()) else { return Ok(None) };
        if self.directory == top && name == FOLDER {
            // An entry of that name comes first.
            let entry = self.namespace.resolve(top, name).await;
            return Ok(matches!(entry, Err(Error::NotFound)).then_some(Fid::SNAPSHOTS));
        }
        if self.directory != Fid::SNAPSHOTS || name == b"." {
            return Ok(None);
        }
        let root = self.namespace.resolve(Fid::SNAPSHOTS, name).await?.fid;
        match Box::pin(self.namespace.attr(Fid { ver: root.ver, ..top })).await {
            Err(Error::Stale) => Err(Error::NotFound),
            found => Ok(Some(found?.fid)),
        }
    }
}

impl Client {
    /// The directory that holds the last name of `path`, and that name.
    async fn locate(&self, path: &Path, last: LastLink) -> Result<(Fid, Vec<u8>)> {
        let namespace = self.namespace();
        let names = reversed(path.as_os_str().as_bytes()).collect();
        let mut walk = Walk { mount: self.mount_point(), ..Walk::new(&namespace, Fid::ROOT, names, last) };
        if path.is_absolute() {
            walk.start_absolute().await?;
        }
        walk.finish().await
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
        let outcome = match self.locate(path, LastLink::Keep).await {
            Ok((parent, name)) => attempt(parent, name).await,
            Err(error) => Err(error),
        };
        match outcome {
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
        let from = self.parent_and_name(from).await?;
        let to = self.parent_and_name(to).await?;
        self.namespace().rename((from.0, &from.1), (to.0, &to.1), RenameMode::Replace).await
    }
}
