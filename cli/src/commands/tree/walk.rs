//! Going through trees with many threads. Directories, shards and pages of one directory are visited at once, so the
//! order varies. Each thread takes its newest work first, and so holds little more than a page of each level.

use std::ffi::OsString;
use std::fs::ReadDir;
use std::io;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use rayon::{Scope, ThreadPool, ThreadPoolBuilder};
use rustix::io::Errno;
use sheen_client::FileKind;
use sheen_fuse::control;
use sheen_proto::copy::Original;
use sheen_proto::find::{Filter, Hit, Sifted};
use sheen_proto::mds::Depth;

use super::handle::{Handle, Status};
use crate::output::{Failures, is_closed_pipe, text};

/// The threads mostly wait for servers, so there are more of them than cores.
pub(crate) const THREADS: u16 = 16;
/// Entries of another file system that are visited together.
const PAGE: usize = 256;

/// A directory that is being gone through. Its descriptor stays open until all below it is done.
pub(crate) struct Directory<S> {
    pub(crate) handle: Handle,
    /// For the top of a tree, its whole path.
    pub(crate) name: OsString,
    pub(crate) parent: Option<Arc<Self>>,
    /// The top's is 0.
    pub(crate) depth: u32,
    pub(crate) state: S,
    has_failed: AtomicBool,
}

/// A name in a directory.
pub(crate) struct Entry {
    pub(crate) name: OsString,
    pub(crate) kind: FileKind,
    /// Whether it passes the filter, if that is known.
    pub(crate) passes: Option<bool>,
    /// There is one if the visitor asks for inodes.
    pub(crate) status: Option<Status>,
    pub(crate) original: Option<Original>,
}

/// What is done to a tree.
pub(crate) trait Visitor: Sync {
    type State: Send + Sync;
    /// How much is to be known of each entry.
    const DEPTH: Depth;

    /// What the MDTs leave out, apart from directories.
    fn filter(&self) -> Filter {
        Filter::default()
    }

    /// The only names to visit in a directory, if it is not to be listed.
    fn only(&self, _: &Directory<Self::State>) -> Option<Vec<OsString>> {
        None
    }

    /// Takes a page of entries, and returns the directories to enter and the files to visit alone.
    fn visit(&self, directory: &Directory<Self::State>, entries: Vec<Entry>) -> Result<Vec<Entry>>;

    fn visit_alone(&self, _: &Directory<Self::State>, _: Entry) -> Result<()> {
        Ok(())
    }

    /// `handle` is that of the subdirectory `entry`.
    fn enter(&self, parent: &Directory<Self::State>, entry: Entry, handle: &Handle) -> Result<Self::State>;

    /// All below the directory is done.
    fn leave(&self, _: &Directory<Self::State>) -> Result<()> {
        Ok(())
    }
}

/// Threads, and what has failed on them. A walk goes on after a failure, unless its output has been closed.
pub(crate) struct Walker {
    pool: ThreadPool,
    failures: Mutex<Failures>,
    is_stopped: AtomicBool,
}

/// Where a listing goes on.
enum Cursor {
    /// A shard of Sheen and a place in it, and the highest place that it had when it was begun.
    Shard((u16, u64), Option<u64>),
    Stream(ReadDir),
    Names(std::vec::IntoIter<OsString>),
}

struct Walk<'a, V> {
    walker: &'a Walker,
    visitor: &'a V,
    filter: Filter,
}

fn is_left_to_kernel(error: &io::Error) -> bool {
    Errno::from_io_error(error) == Some(Errno::PERM)
}

impl<S> Directory<S> {
    /// As the user would write it.
    pub(crate) fn path(&self) -> PathBuf {
        let upwards: Vec<_> =
            std::iter::successors(Some(self), |directory| directory.parent.as_deref()).collect();
        upwards.into_iter().rev().map(|directory| &directory.name).collect()
    }

    /// Whether anything in it or below it has failed.
    pub(crate) fn has_failed(&self) -> bool {
        self.has_failed.load(Ordering::Relaxed)
    }
}

impl Walker {
    pub(crate) fn new(threads: u16) -> Result<Self> {
        let pool =
            ThreadPoolBuilder::new().num_threads(threads.into()).build().context("cannot start threads")?;
        Ok(Self { pool, failures: Mutex::default(), is_stopped: AtomicBool::new(false) })
    }

    /// Notes a failure of `path`.
    pub(crate) fn note(&self, outcome: Result<()>, path: impl FnOnce() -> PathBuf) {
        let Err(error) = outcome else { return };
        self.is_stopped.fetch_or(is_closed_pipe(&error), Ordering::Relaxed);
        self.failures.lock().expect("nothing panics").note(Err(error.context(text(&path()))));
    }

    /// Goes through the directory `handle`, which the user has called `path`.
    pub(crate) fn walk<V: Visitor>(&self, visitor: &V, path: &Path, handle: Handle, state: V::State) {
        let top =
            Directory { handle, name: path.into(), parent: None, depth: 0, state, has_failed: false.into() };
        let walk = Walk { walker: self, visitor, filter: visitor.filter() };
        self.pool.scope(|scope| walk.begin(scope, top));
    }

    pub(crate) fn finish(self) -> Result<()> {
        self.failures.into_inner().expect("nothing panics").finish()
    }
}

impl<'a, V: Visitor> Walk<'a, V> {
    /// Runs `work` on some thread. A failure is that of the name that it comes with, or else of the directory.
    fn spawn(
        &'a self,
        scope: &Scope<'a>,
        directory: &Arc<Directory<V::State>>,
        name: Option<OsString>,
        work: impl FnOnce(&Scope<'a>, &Arc<Directory<V::State>>) -> Result<()> + Send + 'a,
    ) {
        let directory = directory.clone();
        scope.spawn(move |scope| {
            if !self.walker.is_stopped.load(Ordering::Relaxed) {
                self.note(&directory, name, work(scope, &directory));
            }
            self.release(directory);
        });
    }

    fn note(&self, directory: &Directory<V::State>, name: Option<OsString>, outcome: Result<()>) {
        directory.has_failed.fetch_or(outcome.is_err(), Ordering::Relaxed);
        self.walker.note(outcome, || [directory.path().into()].into_iter().chain(name).collect());
    }

    /// Leaves each directory whose last work this was.
    fn release(&self, directory: Arc<Directory<V::State>>) {
        let mut next = Some(directory);
        while let Some(mut done) = next.and_then(Arc::into_inner) {
            if !self.walker.is_stopped.load(Ordering::Relaxed) {
                self.note(&done, None, self.visitor.leave(&done));
            }
            next = done.parent.take();
            next.iter()
                .for_each(|parent| _ = parent.has_failed.fetch_or(done.has_failed(), Ordering::Relaxed));
        }
    }

    fn begin(&'a self, scope: &Scope<'a>, directory: Directory<V::State>) {
        let directory = Arc::new(directory);
        self.spawn(scope, &directory, None, |scope, directory| {
            let cursor = match self.visitor.only(directory) {
                Some(names) => Cursor::Names(names.into_iter()),
                None if directory.handle.is_on_sheen => Cursor::Shard((0, 0), None),
                None => Cursor::Stream(directory.handle.path().read_dir()?),
            };
            self.visit_page(scope, directory, cursor)
        });
        self.release(directory);
    }

    fn visit_page(
        &'a self,
        scope: &Scope<'a>,
        directory: &Arc<Directory<V::State>>,
        cursor: Cursor,
    ) -> Result<()> {
        let go_on = |cursor| {
            self.spawn(scope, directory, None, |scope, directory| self.visit_page(scope, directory, cursor))
        };
        let handle = &directory.handle;
        let unknown = |name| Entry { name, kind: FileKind::File, passes: None, status: None, original: None };
        // A name that the user has listed must be there. Any other may have gone since the listing.
        let is_listed = matches!(cursor, Cursor::Names(_));
        let knows_kinds = matches!(cursor, Cursor::Shard(..));
        let mut entries: Vec<_> = match cursor {
            Cursor::Shard(at, end) => {
                let (shard, cursor) = at;
                let found = control::find(&handle.path(), shard, cursor, &self.filter, V::DEPTH);
                // The mount leaves it to the kernel to judge a root that lacks capabilities.
                if at == (0, 0) && found.as_ref().is_err_and(is_left_to_kernel) {
                    return self.visit_page(scope, directory, Cursor::Stream(handle.path().read_dir()?));
                }
                let (shards, Sifted { hits, next, newest }) = found?;
                if at == (0, 0) {
                    (1..shards).for_each(|shard| go_on(Cursor::Shard((shard, 0), None)));
                }
                let end = end.unwrap_or(newest);
                next.filter(|next| *next < end)
                    .into_iter()
                    .for_each(|next| go_on(Cursor::Shard((at.0, next), Some(end))));
                let entry = |Hit { name, child, passes, attr, original }| {
                    let status = attr.map(|attr| handle.status_from(&attr.into()));
                    Entry { name: OsString::from_vec(name), kind: child.kind, passes, status, original }
                };
                hits.into_iter().map(entry).collect()
            }
            Cursor::Stream(mut stream) => {
                let page = stream.by_ref().take(PAGE).map(|entry| Ok(unknown(entry?.file_name())));
                let page = page.collect::<io::Result<Vec<_>>>()?;
                if page.len() == PAGE {
                    go_on(Cursor::Stream(stream));
                }
                page
            }
            Cursor::Names(mut names) => {
                let page = names.by_ref().take(PAGE).map(unknown).collect();
                if names.len() > 0 {
                    go_on(Cursor::Names(names));
                }
                page
            }
        };
        entries.retain_mut(|entry| {
            if entry.status.is_some() || (knows_kinds && V::DEPTH == Depth::Entry) {
                return true;
            }
            match handle.status(&entry.name) {
                Ok(status) => (entry.kind, entry.status) = (status.kind, Some(status)),
                Err(error) if error.kind() == io::ErrorKind::NotFound && !is_listed => {}
                Err(error) => self.note(directory, Some(entry.name.clone()), Err(error.into())),
            }
            entry.status.is_some()
        });
        for entry in self.visitor.visit(directory, entries)? {
            self.spawn(scope, directory, Some(entry.name.clone()), |scope, parent| {
                if entry.kind != FileKind::Directory {
                    return self.visitor.visit_alone(parent, entry);
                }
                let handle = parent.handle.child(&entry.name)?;
                let name = entry.name.clone();
                let state = self.visitor.enter(parent, entry, &handle)?;
                let depth = parent.depth + 1;
                let parent = Some(parent.clone());
                self.begin(scope, Directory { handle, name, parent, depth, state, has_failed: false.into() });
                Ok(())
            });
        }
        Ok(())
    }
}
