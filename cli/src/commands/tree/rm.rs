//! `sheen rm`.

use std::fs;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use sheen_client::FileKind;
use sheen_fuse::control;
use sheen_proto::mds::Depth;

use super::handle::Handle;
use super::walk::{Directory, Entry, THREADS, Visitor, Walker};

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// Remove directories with all that is in them
    #[arg(short, long, visible_short_alias = 'R')]
    recursive: bool,
    /// Pass over paths that do not exist
    #[arg(short, long)]
    force: bool,
    /// Paths in mounts. A symbolic link is removed, and not followed
    #[arg(required = true)]
    paths: Vec<PathBuf>,
}

/// It holds the directory that the top of the tree is in.
struct Remover(Handle);

/// Somebody else may be removing the tree too.
fn unless_gone(outcome: io::Result<()>) -> Result<()> {
    match outcome {
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error.into()),
        _ => Ok(()),
    }
}

fn check_same_mount(parent: &Handle, directory: &Handle) -> Result<()> {
    ensure!(directory.is_in_mount_of(parent), "it is a mount point, and is left alone");
    Ok(())
}

impl Visitor for Remover {
    type State = ();
    const DEPTH: Depth = Depth::Entry;

    fn visit(&self, directory: &Directory<()>, entries: Vec<Entry>) -> Result<Vec<Entry>> {
        let (mut rest, files): (Vec<_>, Vec<_>) =
            entries.into_iter().partition(|entry| entry.kind == FileKind::Directory);
        if !files.is_empty() {
            let names = files.iter().map(|file| file.name.as_bytes().into()).collect();
            let removed = control::unlink(&directory.handle.path(), names).unwrap_or_default();
            let removed = removed.into_iter().chain(std::iter::repeat(false));
            rest.extend(files.into_iter().zip(removed).filter(|(_, removed)| !removed).map(|(file, _)| file));
        }
        Ok(rest)
    }

    /// This tells why it was not removed with the others.
    fn visit_alone(&self, directory: &Directory<()>, entry: Entry) -> Result<()> {
        unless_gone(fs::remove_file(directory.handle.join(entry.name)))
    }

    fn enter(&self, parent: &Directory<()>, _: Entry, handle: &Handle) -> Result<()> {
        check_same_mount(&parent.handle, handle)
    }

    fn leave(&self, directory: &Directory<()>) -> Result<()> {
        let parent = directory.parent.as_ref().map_or(&self.0, |parent| &parent.handle);
        match Path::new(&directory.name).file_name() {
            Some(name) if !directory.has_failed() => unless_gone(fs::remove_dir(parent.join(name))),
            _ => Ok(()),
        }
    }
}

fn remove(walker: &Walker, path: &Path, arguments: &Arguments) -> Result<()> {
    let written = path.as_os_str().as_bytes();
    let last = written.rsplit(|byte| *byte == b'/').find(|name| !name.is_empty());
    ensure!(
        !matches!(last, None | Some(b"." | b"..")),
        "name a directory by its own name, and not as /, . or .."
    );
    let found = Handle::open_parent(path)
        .and_then(|(parent, name)| Ok((parent.join(&name).symlink_metadata()?, parent, name)));
    let (found, parent, name) = match found {
        Err(error) if error.kind() == io::ErrorKind::NotFound && arguments.force => return Ok(()),
        found => found?,
    };
    let directory = found.is_dir().then(|| parent.child(&name)).transpose()?;
    directory.iter().try_for_each(|directory| check_same_mount(&parent, directory))?;
    ensure!(parent.is_on_sheen, "it is not on a Sheen mount, and is left alone");
    match directory {
        None if written.ends_with(b"/") => bail!("it is not a directory"),
        None => Ok(fs::remove_file(parent.join(name))?),
        Some(_) if !arguments.recursive => bail!("it is a directory; -r removes it with all that is in it"),
        Some(_) if control::fid(&parent.join(&name))?.is_read_only() => {
            bail!("snapshots cannot be changed; `sheen snapshot delete` removes one")
        }
        Some(directory) => {
            walker.walk(&Remover(parent), path, directory, ());
            Ok(())
        }
    }
}

pub(crate) fn run(arguments: &Arguments) -> Result<()> {
    let walker = Walker::new(THREADS)?;
    arguments.paths.iter().for_each(|path| walker.note(remove(&walker, path, arguments), || path.clone()));
    walker.finish()
}
