//! `sheen cp`: what is copied where, and the walk.
//!
//! A file appears under its name only when it is whole and has its original's mtime. So a run that is made again skips
//! what is done, and a newer file at the destination is never this command's own.

mod attributes;
mod data;
mod file;
mod progress;
mod selection;

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{OsStr, OsString};
use std::fs::{self, DirBuilder, Permissions};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, bail, ensure};
use sheen_client::{FileKind, Node, ShardSpec};
use sheen_fuse::control::{self, Link};
use sheen_proto::mds::Depth;

use self::attributes::{Extras, Layouts};
use self::file::{FirstCopy, Job, Place};
use self::progress::Progress;
use self::selection::Selection;
use super::handle::{Handle, InodeId, Status};
use super::walk::{Directory, Entry, THREADS, Visitor, Walker};
use crate::output::text;

#[derive(clap::Args)]
#[command(after_help = "\
DST becomes a copy of SRC, and the same command resumes a run that was interrupted. SRC goes into DST if there are
several, if it is a file and DST a directory, or if only DST ends with a slash. Nothing is deleted from DST.")]
pub(crate) struct Arguments {
    /// Also replace files that are newer than their originals or of another kind, and always copy a file that is named
    #[arg(short, long)]
    force: bool,
    /// Also copy files whose copies have the same size and mtime
    #[arg(short = 'I', long)]
    ignore_times: bool,
    /// Copy only the paths below SRC in this file, or with - on standard input, each ended by a NUL
    #[arg(long, value_name = "FILE")]
    files_from: Option<PathBuf>,
    /// Outside Sheen, keep each layout in the attribute user.sheen.layout, which a copy back turns into a layout again
    #[arg(long)]
    save_layouts: bool,
    /// Give the copies the default layouts of DST
    #[arg(long, conflicts_with = "save_layouts")]
    no_layouts: bool,
    /// How many threads copy
    #[arg(short, long, value_name = "N", default_value_t = THREADS, value_parser = clap::value_parser!(u16).range(1..=1024))]
    jobs: u16,
    /// Show no progress and no summary
    #[arg(short, long)]
    quiet: bool,
    /// As in `cp`; they are always in force
    #[arg(short = 'a', short_aliases = ['r', 'R', 'p'], action = clap::ArgAction::Count, hide = true)]
    archive: u8,
    #[arg(value_name = "SRC", required = true)]
    sources: Vec<PathBuf>,
    #[arg(value_name = "DST")]
    destination: PathBuf,
}

/// What lasts through the whole command.
struct Copier<'a> {
    arguments: &'a Arguments,
    progress: Progress,
    /// For each inode with several links, the first of its copies.
    links: Mutex<BTreeMap<InodeId, Arc<Mutex<Option<FirstCopy>>>>>,
}

/// The copying of one directory that was named.
struct Tree<'a> {
    copier: &'a Copier<'a>,
    source: &'a Path,
    destination: &'a Path,
}

/// The copy of a directory.
struct Counterpart {
    handle: Handle,
    /// Whether this run has made it, so that it holds nothing else.
    is_fresh: bool,
    /// Whether it may have a default layout, of its own or inherited.
    may_have_defaults: bool,
    /// Those of the original, which it gets last.
    status: Status,
    extras: Extras,
    /// Unless all is copied.
    selection: Option<Arc<Selection>>,
}

fn ends_with_slash(path: &Path) -> bool {
    let bytes = path.as_os_str().as_bytes();
    bytes.ends_with(b"/") || bytes.ends_with(b"/.") || path.file_name().is_none()
}

/// The directory that `path` is in, and its name there. A slash at the end follows a symbolic link.
fn locate(path: &Path) -> Result<(Handle, OsString)> {
    let follows = ends_with_slash(path) && path.exists();
    Ok(if follows { (Handle::open(path)?, ".".into()) } else { Handle::open_parent(path)? })
}

/// `sheen cp data /scratch` must not turn `/scratch` into `data`, where `cp` would have made `/scratch/data`. It is taken
/// for an earlier copy only if it has no name that the source lacks.
fn check_meant_to_merge(source: &Path, destination: &Path) -> Result<()> {
    if ends_with_slash(source) || source.file_name() == destination.file_name() || !destination.is_dir() {
        return Ok(());
    }
    for entry in destination.read_dir()? {
        let name = entry?.file_name();
        if !file::is_temporary(&name) && source.join(&name).symlink_metadata().is_err() {
            let source = text(source);
            let destination = text(destination);
            let name = text(name.as_ref());
            bail!(
                "{destination} holds other files, such as {name}; write {destination}/ to copy into it, or {source}/ to merge the two"
            );
        }
    }
    Ok(())
}

fn check_apart(source: &Handle, parent: &Handle, name: &OsStr) -> Result<()> {
    // Two mounts of one file system are different devices.
    let id = |path: &Path| match control::attr(path, Link::Follow) {
        Ok(attr) => Some((Some((attr.fid, attr.btime)), None)),
        Err(_) => path.metadata().ok().map(|found| (None, Some((found.dev(), found.ino())))),
    };
    let own = id(&source.path());
    let inside = fs::read_link(parent.path())?.join(name);
    ensure!(
        inside.ancestors().all(|above| id(above) != own),
        "a directory cannot be copied onto or into itself"
    );
    Ok(())
}

impl Copier<'_> {
    fn copy(&self, walker: &Walker, source: &Path, selection: Option<Arc<Selection>>) -> Result<()> {
        let Arguments { sources, destination, .. } = self.arguments;
        let (parent, name) = locate(source)?;
        let status = parent.status(&name)?;
        let is_directory = status.kind == FileKind::Directory;
        let goes_inside = sources.len() > 1
            || (!is_directory && destination.is_dir())
            || (ends_with_slash(destination) && !ends_with_slash(source) && selection.is_none());
        let destination = match source.file_name().filter(|_| goes_inside) {
            Some(name) => &destination.join(name),
            None => destination,
        };
        // A directory that is named may be a symbolic link to one.
        let located = if is_directory && destination.is_dir() {
            locate(&destination.join("."))
        } else {
            locate(destination)
        };
        let (new_parent, new_name) = located.with_context(|| format!("cannot make {}", text(destination)))?;
        let from = Place { directory: &parent, name: &name };
        let to = Place { directory: &new_parent, name: &new_name };
        if is_directory {
            let handle = parent.child(&name)?;
            check_apart(&handle, &new_parent, &new_name)?;
            if selection.is_none() {
                check_meant_to_merge(source, destination)?;
            }
            let extras = Extras::read(from, &new_parent, &status, None, self.arguments)?;
            let mut counterpart = self.make_directory(to, false, status, extras)?;
            counterpart.selection = selection;
            if counterpart.is_fresh && counterpart.handle.is_on_sheen {
                counterpart.may_have_defaults =
                    Layouts::read(&counterpart.handle.join("."), &counterpart.status)?.has_defaults();
            }
            walker.walk(&Tree { copier: self, source, destination }, source, handle, counterpart);
        } else {
            ensure!(selection.is_none(), "--files-from needs a directory");
            let is_listed = self.arguments.force;
            let job = Job { copier: self, from, to, status, original: None, is_fresh: false, is_listed };
            job.run(|| destination.clone())?;
        }
        if !new_parent.is_on_sheen {
            // Small files have not been synced one by one.
            let written = if is_directory { destination.clone() } else { new_parent.path() };
            fs::File::open(written).iter().try_for_each(rustix::fs::syncfs)?;
        }
        Ok(())
    }

    /// Only its maker can enter a new one until it is complete.
    fn make_directory(
        &self,
        to: Place<'_>,
        is_fresh: bool,
        status: Status,
        extras: Extras,
    ) -> Result<Counterpart> {
        let existing = if is_fresh { None } else { to.directory.find(to.name)? };
        let is_fresh = match existing {
            Some(Status { kind: FileKind::Directory, .. }) => false,
            Some(_) if !self.arguments.force => {
                bail!("the destination is not a directory; --force replaces it")
            }
            existing => {
                existing.map_or(Ok(()), |_| fs::remove_file(to.path()))?;
                match extras.layouts.as_ref().filter(|layouts| layouts.shards > 1) {
                    Some(Layouts { shards, .. }) => {
                        let node = Node::PlacedDirectory(ShardSpec::new(*shards, None));
                        control::make(&to.directory.path(), to.name, 0o700, 0, node)
                    }
                    None => DirBuilder::new().mode(0o700).create(to.path()),
                }?;
                true
            }
        };
        let handle = to.directory.child(to.name)?;
        if !is_fresh
            && let Status { mode, uid, .. } = handle.status_of(&handle)?
            && mode & 0o700 != 0o700
            && uid == rustix::process::geteuid().as_raw()
        {
            fs::set_permissions(handle.path(), Permissions::from_mode(u32::from(mode | 0o700)))?;
        }
        Ok(Counterpart { handle, is_fresh, may_have_defaults: true, status, extras, selection: None })
    }
}

impl Visitor for Tree<'_> {
    type State = Counterpart;
    const DEPTH: Depth = Depth::Contents;

    fn only(&self, directory: &Directory<Counterpart>) -> Option<Vec<OsString>> {
        directory.state.selection.as_ref().map(|selection| selection.names())
    }

    fn visit(&self, directory: &Directory<Counterpart>, mut entries: Vec<Entry>) -> Result<Vec<Entry>> {
        // What an interrupted run has left in the source would land on the partial copy of another file.
        entries.retain(|entry| entry.kind == FileKind::Directory || !file::is_temporary(&entry.name));
        let Counterpart { handle, is_fresh, .. } = &directory.state;
        Ok(match handle.is_on_sheen {
            true => file::copy_small_files(self.copier, &directory.handle, handle, *is_fresh, entries),
            false => entries,
        })
    }

    fn visit_alone(&self, directory: &Directory<Counterpart>, entry: Entry) -> Result<()> {
        let Entry { name, status, original, .. } = entry;
        let Counterpart { handle, is_fresh, selection, .. } = &directory.state;
        let job = Job {
            copier: self.copier,
            from: Place { directory: &directory.handle, name: &name },
            to: Place { directory: handle, name: &name },
            status: status.context("it cannot be examined")?,
            original,
            is_fresh: *is_fresh,
            is_listed: selection.is_some(),
        };
        job.run(|| {
            let source = directory.path().join(&name);
            self.destination.join(source.strip_prefix(self.source).unwrap_or(&source))
        })
    }

    fn enter(&self, parent: &Directory<Counterpart>, entry: Entry, _: &Handle) -> Result<Counterpart> {
        let Entry { name, status, original, .. } = entry;
        let status = status.context("it cannot be examined")?;
        let above = &parent.state;
        let from = Place { directory: &parent.handle, name: &name };
        let extras = Extras::read(from, &above.handle, &status, original.as_ref(), self.copier.arguments)?;
        let to = Place { directory: &above.handle, name: &name };
        let made = self.copier.make_directory(to, above.is_fresh, status, extras)?;
        Ok(Counterpart {
            may_have_defaults: above.may_have_defaults || !made.is_fresh,
            selection: above.selection.as_ref().and_then(|selection| selection.below(&name)),
            ..made
        })
    }

    /// Its defaults and its default ACL come last too, so that nothing in it inherits them.
    fn leave(&self, directory: &Directory<Counterpart>) -> Result<()> {
        let Counterpart { handle, may_have_defaults, status, extras, .. } = &directory.state;
        let layouts = extras.layouts.as_ref().filter(|_| handle.is_on_sheen);
        let defaults = layouts.filter(|layouts| *may_have_defaults || layouts.has_defaults());
        let defaults =
            defaults.map_or(Ok(()), |layouts| layouts.set_defaults(&handle.path(), &self.copier.progress));
        self.copier.progress.note_directory();
        attributes::apply(handle, handle, status, extras)?.and(defaults)
    }
}

pub(crate) fn run(arguments: &Arguments) -> Result<()> {
    let Arguments { sources, destination, files_from, .. } = arguments;
    ensure!(
        sources.len() == 1 || destination.is_dir(),
        "several sources need a directory, and {} is none",
        text(destination)
    );
    ensure!(sources.len() == 1 || files_from.is_none(), "--files-from takes one source");
    let mut names = BTreeSet::new();
    if let Some(twice) = sources.iter().find(|source| !names.insert(source.file_name())) {
        bail!("{} would land on the copy of an earlier source", text(twice));
    }
    let selection = files_from.as_deref().map(Selection::read).transpose()?.flatten();
    let walker = Walker::new(arguments.jobs)?;
    let copier = Copier { arguments, progress: Progress::new(), links: Mutex::default() };
    let copy_all = || {
        for source in sources {
            walker.note(copier.copy(&walker, source, selection.clone()), || source.clone());
        }
    };
    if arguments.quiet {
        copy_all();
    } else {
        copier.progress.show_during(copy_all)?;
    }
    walker.finish()
}
