//! Copying anything but a directory. Small files go to a mount many at a time, and each appears whole in one commit.
//! Any other is made under a temporary name, and renamed when it is complete.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File, TryLockError};
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::{AtFlags, CWD, FileType, Mode, OFlags};
use sheen_client::{FileKind, Node, StripeSpec};
use sheen_fuse::control;
use sheen_proto::copy::{Likeness, NewFile, Original};
use sheen_proto::layout::StripeRules;
use sheen_proto::small::{Contents, MAX_SMALL};

use super::Copier;
use super::attributes::{self, Extras};
use super::data::{self, Transfer};
use crate::commands::tree::handle::{Handle, InodeId, Status, path_of};
use crate::commands::tree::walk::Entry;

const TEMPORARY_PREFIX: &str = ".sheen-cp.";
const TEMPORARY_DIGITS: usize = 24;
/// What the files of one question to the mount may weigh, and what each takes there besides.
const BATCH_BYTES: usize = 192 << 10;
const FILE_BYTES: usize = 64;
const CHANGED: &str = "it changed while it was being copied; run this again, or copy from a snapshot";
const SWAPPED: &str = "something else has taken the place of its copy; run this again";

/// A name in a directory.
#[derive(Clone, Copy)]
pub(super) struct Place<'a> {
    pub(super) directory: &'a Handle,
    pub(super) name: &'a OsStr,
}

impl Place<'_> {
    pub(super) fn path(&self) -> PathBuf {
        self.directory.join(self.name)
    }

    /// The name may be that of a mount point.
    pub(super) fn is_on_sheen(&self) -> bool {
        control::is_sheen(&self.path())
    }
}

/// The copy that further hard links are made from.
#[derive(Clone)]
pub(super) struct FirstCopy {
    path: PathBuf,
    id: InodeId,
}

impl FirstCopy {
    /// It is reached a name at a time, since the path may be too long for one call.
    fn hold(&self, directory: &Handle) -> Result<OwnedFd> {
        let mut names = self.path.iter().peekable();
        let mut held = None::<OwnedFd>;
        while let Some(name) = names.next() {
            let last = if names.peek().is_none() { OFlags::NOFOLLOW } else { OFlags::empty() };
            let above = held.as_ref().map_or(CWD, std::os::fd::AsFd::as_fd);
            held =
                Some(rustix::fs::openat(above, name, OFlags::PATH | OFlags::CLOEXEC | last, Mode::empty())?);
        }
        let held = held.context(SWAPPED)?;
        ensure!(directory.status_of(&held)?.id == self.id, SWAPPED);
        Ok(held)
    }
}

/// The copying of one file.
pub(super) struct Job<'a> {
    pub(super) copier: &'a Copier<'a>,
    pub(super) from: Place<'a>,
    pub(super) to: Place<'a>,
    pub(super) status: Status,
    pub(super) original: Option<Original>,
    /// Whether nothing can be at the destination.
    pub(super) is_fresh: bool,
    /// Whether the user has asked for it to be copied, whatever its size and mtime say.
    pub(super) is_listed: bool,
}

pub(super) fn is_temporary(name: &OsStr) -> bool {
    let digits = name.as_bytes().strip_prefix(TEMPORARY_PREFIX.as_bytes());
    digits.is_some_and(|digits| digits.len() == TEMPORARY_DIGITS && digits.iter().all(u8::is_ascii_hexdigit))
}

/// The same for each run, so that the next one finds what this one leaves.
fn temporary_name(name: &OsStr) -> OsString {
    format!("{TEMPORARY_PREFIX}{}", &blake3::hash(name.as_bytes()).to_hex()[..TEMPORARY_DIGITS]).into()
}

fn is_same_version(one: &Status, other: &Status) -> bool {
    (one.kind, one.size, one.mtime, one.rdev) == (other.kind, other.size, other.mtime, other.rdev)
}

fn remove_if_there(path: &Path) -> io::Result<()> {
    fs::remove_file(path)
        .or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

/// Makes the copies that inodes can hold and that are not there yet, and returns the other entries.
pub(super) fn copy_small_files(
    copier: &Copier<'_>,
    source: &Handle,
    destination: &Handle,
    is_fresh: bool,
    entries: Vec<Entry>,
) -> Vec<Entry> {
    let mut rest = Vec::new();
    let mut batch = Batch { node: Node::Fifo, files: Vec::new(), entries: Vec::new(), bytes: 0 };
    for entry in entries {
        let whole = entry
            .status
            .clone()
            .filter(|status| status.kind == FileKind::File && status.nlink == 1)
            .and_then(|status| {
                let from = Place { directory: source, name: &entry.name };
                let to = Place { directory: destination, name: &entry.name };
                let job = Job {
                    copier,
                    from,
                    to,
                    status,
                    original: entry.original.clone(),
                    is_fresh,
                    is_listed: false,
                };
                // Whatever fails here is tried again alone, and then reported.
                (job.is_small() && matches!(job.existing(), Ok(None)))
                    .then(|| job.whole(&job.extras().ok()?).ok()?)?
            });
        let Some((node, file)) = whole else {
            rest.push(entry);
            continue;
        };
        if node != batch.node || batch.bytes + file.weight() > BATCH_BYTES {
            rest.extend(batch.send(copier, destination));
            batch.node = node;
        }
        batch.bytes += FILE_BYTES + file.weight();
        batch.files.push(file);
        batch.entries.push(entry);
    }
    rest.extend(batch.send(copier, destination));
    rest
}

struct Batch {
    node: Node,
    files: Vec<NewFile>,
    entries: Vec<Entry>,
    bytes: usize,
}

impl Batch {
    /// Returns the entries that have not been copied.
    fn send(&mut self, copier: &Copier<'_>, destination: &Handle) -> Vec<Entry> {
        let files = std::mem::take(&mut self.files);
        let mut entries = std::mem::take(&mut self.entries);
        self.bytes = 0;
        if !files.is_empty() {
            let mut made = make_whole(copier, destination, self.node.clone(), files).into_iter();
            entries.retain(|_| made.next() != Some(true));
        }
        entries
    }
}

/// Returns which are complete. One that lacks its owner is not, if that is root's to report.
fn make_whole(copier: &Copier<'_>, directory: &Handle, node: Node, files: Vec<NewFile>) -> Vec<bool> {
    let sizes: Vec<_> = files.iter().map(|file| file.contents.data().len()).collect();
    let wanted: Vec<_> = files.iter().map(|file| (file.like.uid, file.like.gid)).collect();
    let is_root = rustix::process::geteuid().is_root();
    let owners = control::make_copies(&directory.path(), node, files).unwrap_or_default();
    let is_complete =
        |(owner, wanted): (Option<_>, _)| owner.is_some_and(|owner| owner == wanted || !is_root);
    let made: Vec<_> = owners.into_iter().zip(wanted).map(is_complete).collect();
    for (size, _) in sizes.into_iter().zip(&made).filter(|(_, made)| **made) {
        copier.progress.note_file();
        copier.progress.note_bytes(size);
    }
    made
}

impl Job<'_> {
    /// `path` gives the copy's whole path, which further hard links are made from.
    pub(super) fn run(self, path: impl FnOnce() -> PathBuf) -> Result<()> {
        if self.status.nlink < 2 {
            return self.copy()?;
        }
        let first =
            self.copier.links.lock().expect("nothing panics").entry(self.status.id).or_default().clone();
        let mut first = first.lock().expect("nothing panics");
        match first.clone() {
            Some(copy) => {
                drop(first);
                self.link(&copy)
            }
            None => {
                let to = self.to;
                let partly = self.copy()?;
                *first = Some(FirstCopy { path: path(), id: to.directory.status(to.name)?.id });
                partly
            }
        }
    }

    fn existing(&self) -> io::Result<Option<Status>> {
        if self.is_fresh { Ok(None) } else { self.to.directory.find(self.to.name) }
    }

    fn points_to_destination(&self) -> bool {
        let id = |found: fs::Metadata| (found.dev(), found.ino());
        self.status.kind == FileKind::Symlink
            && matches!(
                (self.from.path().metadata().map(id), self.to.path().symlink_metadata().map(id)),
                (Ok(target), Ok(destination)) if target == destination
            )
    }

    /// A file that has names which the original lacks is replaced, since new attributes would be theirs too.
    fn is_up_to_date(&self, existing: &Status) -> bool {
        is_same_version(existing, &self.status)
            && existing.nlink <= self.status.nlink
            && !self.is_listed
            && !self.copier.arguments.ignore_times
    }

    fn check_replaceable(&self, existing: Option<&Status>) -> Result<()> {
        let Some(existing) = existing else { return Ok(()) };
        ensure!(existing.kind != FileKind::Directory, "the destination is a directory");
        ensure!(existing.id != self.status.id, "the destination is the same file");
        ensure!(!self.points_to_destination(), "it is a symbolic link to the destination, which stays");
        ensure!(
            existing.kind == self.status.kind || self.copier.arguments.force,
            "the destination is another kind of file, and stays; --force replaces it"
        );
        let is_newer = existing.mtime > self.status.mtime;
        ensure!(
            !is_newer || self.copier.arguments.force,
            "the destination is newer, and stays; --force replaces it"
        );
        Ok(())
    }

    /// Puts the complete copy at `temporary` in its place, unless something newer has come there meanwhile.
    fn publish(&self, temporary: Place<'_>) -> Result<()> {
        self.check_replaceable(self.to.directory.find(self.to.name)?.as_ref())?;
        fs::rename(temporary.path(), self.to.path())?;
        self.copier.progress.note_file();
        Ok(())
    }

    fn link(&self, first: &FirstCopy) -> Result<()> {
        let existing = self.existing()?;
        let copy = first.hold(self.to.directory)?;
        let link = |at: Place<'_>| {
            rustix::fs::linkat(CWD, path_of(&copy), at.directory, at.name, AtFlags::SYMLINK_FOLLOW)
        };
        if existing.is_none() {
            link(self.to)?;
            self.copier.progress.note_file();
        } else if existing.as_ref().is_some_and(|existing| existing.id == first.id) {
            self.copier.progress.note_skipped();
        } else {
            self.check_replaceable(existing.as_ref())?;
            let temporary = Place { name: &temporary_name(self.to.name), ..self.to };
            remove_if_there(&temporary.path())?;
            link(temporary)?;
            self.publish(temporary).inspect_err(|_| drop(fs::remove_file(temporary.path())))?;
        }
        Ok(())
    }

    fn extras(&self) -> Result<Extras> {
        Extras::read(
            self.from,
            self.to.directory,
            &self.status,
            self.original.as_ref(),
            self.copier.arguments,
        )
    }

    /// The inner error is of a copy that lacks its owner or an extended attribute.
    fn copy(mut self) -> Result<Result<()>> {
        let existing = self.existing()?;
        if self.original.is_none() && !self.is_small() {
            // Its turn may have been long in coming.
            self.status = self.from.directory.status(self.from.name)?;
        }
        self.check_replaceable(existing.as_ref())?;
        let extras = self.extras()?;
        let directory = self.to.directory;
        if let Some(existing) = existing.as_ref().filter(|existing| self.is_up_to_date(existing)) {
            let copy = directory.hold(self.to.name)?;
            ensure!(directory.status_of(&copy)?.id == existing.id, SWAPPED);
            self.copier.progress.note_skipped();
            return attributes::apply(&copy, directory, &self.status, &extras);
        }
        if existing.is_none()
            && self.to.directory.is_on_sheen
            && let Some((node, file)) = self.whole(&extras)?
            && make_whole(self.copier, self.to.directory, node, vec![file]) == [true]
        {
            return Ok(Ok(()));
        }
        let temporary = Place { name: &temporary_name(self.to.name), ..self.to };
        let copy = match self.status.kind {
            FileKind::File => self.write(temporary, &extras, existing.is_some())?.into(),
            _ => self.make_special(temporary)?,
        };
        let finish = || {
            let partly = attributes::apply(&copy, directory, &self.status, &extras)?;
            let named = temporary.path().symlink_metadata()?;
            ensure!(named.ino() == path_of(&copy).metadata()?.ino(), SWAPPED);
            self.publish(temporary).map(|()| partly)
        };
        finish().inspect_err(|_| drop(fs::remove_file(temporary.path())))
    }

    fn is_small(&self) -> bool {
        self.status.kind != FileKind::File || self.status.size <= MAX_SMALL.into()
    }

    /// A small file's data, or a symbolic link's target.
    fn contents(&self) -> Result<Contents> {
        let mut data = Vec::new();
        match (&self.original, self.status.kind) {
            (Some(original), _) => return Ok(original.data.clone()),
            (_, FileKind::Symlink) => data = fs::read_link(self.from.path())?.into_os_string().into_vec(),
            (_, FileKind::File) => {
                data.reserve(usize::try_from(self.status.size)? + 1);
                let file = data::open(&self.from.path(), File::options().read(true))?;
                (&file).take(self.status.size + 1).read_to_end(&mut data)?;
                self.check_unchanged(&file.metadata()?)?;
                ensure!(data.len() as u64 == self.status.size, CHANGED);
            }
            _ => {}
        }
        Ok(Contents::new(data.into()))
    }

    fn check_unchanged(&self, now: &fs::Metadata) -> Result<()> {
        let Status { size, mtime, .. } = self.status;
        ensure!(
            (now.size(), now.mtime(), now.mtime_nsec()) == (size, mtime.secs, mtime.nanos.into()),
            CHANGED
        );
        Ok(())
    }

    /// What a mount can make it from in one step, if it is small enough.
    fn whole(&self, extras: &Extras) -> Result<Option<(Node, NewFile)>> {
        let Status { kind, mode, uid, gid, size, atime, mtime, .. } = self.status;
        let stripe = extras.layouts.as_ref().map(|layouts| layouts.stripe.clone()).unwrap_or_default();
        if kind == FileKind::File && size > stripe.small_up_to().into() {
            return Ok(None);
        }
        let mut contents = self.contents()?;
        let node = match kind {
            FileKind::File => Node::File(stripe),
            FileKind::Symlink => Node::Symlink(std::mem::take(&mut contents).data().to_vec()),
            FileKind::Fifo => Node::Fifo,
            FileKind::Socket => Node::Socket,
            FileKind::CharDevice | FileKind::BlockDevice => return Ok(None),
            FileKind::Directory => bail!(CHANGED),
        };
        let relaxed = extras.layouts.as_ref().map(|layouts| layouts.relaxed);
        let like = Likeness { uid, gid, atime, mtime, relaxed, xattrs: extras.xattrs.clone() };
        let file = NewFile { name: self.to.name.as_bytes().into(), mode, contents, like };
        Ok((file.weight() <= BATCH_BYTES).then_some((node, file)))
    }

    fn make_special(&self, temporary: Place<'_>) -> Result<OwnedFd> {
        let path = temporary.path();
        remove_if_there(&path)?;
        let make = |kind| rustix::fs::mknodat(CWD, &path, kind, Mode::RUSR | Mode::WUSR, self.status.rdev);
        match self.status.kind {
            FileKind::Symlink => rustix::fs::symlink(&self.contents()?.data()[..], &path),
            FileKind::Fifo => make(FileType::Fifo),
            FileKind::Socket => make(FileType::Socket),
            FileKind::CharDevice => make(FileType::CharacterDevice),
            FileKind::BlockDevice => make(FileType::BlockDevice),
            FileKind::File | FileKind::Directory => bail!(CHANGED),
        }?;
        let held = temporary.directory.hold(temporary.name)?;
        let Status { kind, nlink, rdev, .. } = temporary.directory.status_of(&held)?;
        ensure!((kind, nlink, rdev) == (self.status.kind, 1, self.status.rdev), SWAPPED);
        Ok(held)
    }

    /// Makes the file `temporary`, which must not exist.
    fn create(&self, temporary: Place<'_>, extras: &Extras) -> io::Result<File> {
        let path = temporary.path();
        let mut options = File::options();
        match extras.layouts.as_ref().filter(|layouts| layouts.stripe != StripeSpec::default()) {
            Some(layouts) => layouts.attempt(&self.copier.progress, |layouts| {
                control::make(
                    &temporary.directory.path(),
                    temporary.name,
                    0o600,
                    0,
                    Node::File(layouts.stripe.clone()),
                )
            })?,
            None => drop(options.create_new(true).mode(0o600)),
        }
        let file = data::open(&path, options.write(true))?;
        let found = file.metadata()?;
        let is_new = found.is_file() && (found.nlink(), found.size()) == (1, 0);
        if is_new { Ok(file) } else { Err(io::Error::other(SWAPPED)) }
    }

    /// Opens and locks `temporary`, and returns whether an earlier run has left it.
    fn open_temporary(&self, temporary: Place<'_>, extras: &Extras) -> Result<(File, bool)> {
        let path = temporary.path();
        let (file, is_left) = match self.create(temporary, extras) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                let is_own = |found: fs::Metadata| {
                    found.is_file()
                        && found.nlink() == 1
                        && found.uid() == rustix::process::geteuid().as_raw()
                };
                match data::open(&path, File::options().write(true)) {
                    Ok(left) if is_own(left.metadata()?) => (left, true),
                    _ => (fs::remove_file(&path).and_then(|()| self.create(temporary, extras))?, false),
                }
            }
            created => (created?, false),
        };
        // Another run may have finished with it between the open and the lock.
        let is_taken = matches!(file.try_lock(), Err(TryLockError::WouldBlock))
            || (is_left && path.symlink_metadata()?.ino() != file.metadata()?.ino());
        ensure!(!is_taken, "another `sheen cp` is copying it");
        Ok((file, is_left))
    }

    /// Fills `temporary`. It stays locked for as long as the result lives.
    fn write(&self, temporary: Place<'_>, extras: &Extras, replaces: bool) -> Result<File> {
        let source = &self.from.path();
        let partial = &temporary.path();
        let progress = &self.copier.progress;
        let transfer = Transfer { source, status: &self.status, progress };
        let (file, is_left) = self.open_temporary(temporary, extras)?;
        let fill = || {
            let start = if is_left { transfer.resume(&file)? } else { 0 };
            if self.is_small() && self.status.allocated >= self.status.size {
                let contents = self.contents()?;
                std::os::unix::fs::FileExt::write_all_at(&file, contents.data(), 0)?;
                progress.note_bytes(contents.data().len());
            } else {
                let copied = transfer.run(&file, start);
                self.check_unchanged(&source.symlink_metadata()?)?;
                copied?;
            }
            // After a crash, a small new file that lacks its data lacks its size too, and is copied again.
            if replaces || !self.is_small() || temporary.directory.is_on_sheen {
                file.sync_data().context("cannot write the copy")?;
            }
            anyhow::Ok(())
        };
        // What has a checkpoint stays for the next run, as after a full disk.
        fill().inspect_err(|_| drop((!transfer.has_checkpoint(&file)).then(|| fs::remove_file(partial))))?;
        Ok(file)
    }
}
