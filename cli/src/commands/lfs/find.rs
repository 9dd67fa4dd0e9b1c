//! `sheen find`. The MDTs filter, and many directories and shards are searched at once, so the order varies.

use std::ffi::OsString;
use std::io::{self, BufWriter, Stdout, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Mutex;
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};
use sheen_client::{Attr, FileKind, Timestamp};
use sheen_fuse::control::{self, Link};
use sheen_proto::find::Filter;
use sheen_proto::inode::Child;
use sheen_proto::mds::Depth;

use super::predicates::{Form, Search};
use crate::commands::tree::handle::{Handle, kind_of};
use crate::commands::tree::walk::{Directory, Entry, THREADS, Visitor, Walker};
use crate::output::{for_stdout, text};

#[derive(clap::Args)]
#[command(
    override_usage = "find PATH... [[!] TEST]... [-maxdepth N] [-print0 | --json]",
    after_help = "\
Tests, where +N means more than N and -N less:
  -name PATTERN   -type f|d|l|p|s|c|b   -uid [+-]N   -gid [+-]N
  -size [+-]N[c|w|b|k|M|G|T|P|E]   in 512-byte blocks without a unit
  -mtime [+-]TIME                  such as 90m or 1d12h, and in days without a unit
  --mdt LIST   --ost LIST   --pool NAME   --stripe-count [+-]N   --stripe-size [+-]N[k|M|G]"
)]
pub(crate) struct Arguments {
    /// Paths in mounts, and tests that must all hold
    #[arg(required = true, allow_hyphen_values = true, trailing_var_arg = true, value_name = "WORD")]
    words: Vec<OsString>,
}

struct Finder {
    printer: Mutex<Printer>,
    filter: Filter,
    max_depth: Option<u32>,
}

struct Printer {
    out: BufWriter<Stdout>,
    form: Form,
    any: bool,
}

impl Printer {
    fn print(&mut self, path: &Path) -> io::Result<()> {
        let first = !std::mem::replace(&mut self.any, true);
        match self.form {
            Form::Lines => self.out.write_all(&for_stdout(path)).and_then(|()| self.out.write_all(b"\n")),
            Form::Nul => {
                self.out.write_all(path.as_os_str().as_bytes()).and_then(|()| self.out.write_all(b"\0"))
            }
            Form::Json => write!(
                self.out,
                "{}\n  {}",
                if first { '[' } else { ',' },
                serde_json::Value::from(text(path))
            ),
        }
    }

    fn finish(mut self) -> io::Result<()> {
        if self.form == Form::Json {
            writeln!(self.out, "{}]", if self.any { '\n' } else { '[' })?;
        }
        self.out.flush()
    }
}

impl Finder {
    /// Prints a path that was named if it passes, and returns whether it is a directory. A symbolic link is followed.
    fn judge(&self, path: &Path) -> Result<bool> {
        let kind = kind_of(rustix::fs::stat(path)?.st_mode);
        let filter = &self.filter;
        // Only a link is resolved, since that takes the right to search every directory above.
        let fid = if path.is_symlink() { control::fid(&path.canonicalize()?)? } else { control::fid(path)? };
        let name = path.file_name().unwrap_or(path.as_os_str());
        if filter.passes_entry(name.as_bytes(), Child { fid, kind }, sheen_hw::fits_pattern)
            && (!filter.needs_inode() || control::passes(path, Link::Follow, filter)?)
        {
            self.printer.lock().expect("nothing panics").print(path)?;
        }
        Ok(kind == FileKind::Directory)
    }

    fn lists(&self, depth: u32) -> bool {
        self.max_depth.is_none_or(|max| depth < max)
    }
}

impl Visitor for Finder {
    type State = ();
    const DEPTH: Depth = Depth::Entry;

    fn filter(&self) -> Filter {
        self.filter.clone()
    }

    fn visit(&self, directory: &Directory<()>, entries: Vec<Entry>) -> Result<Vec<Entry>> {
        let mut hits = entries.iter().filter(|entry| entry.passes == Some(true)).peekable();
        if hits.peek().is_some() {
            let path = directory.path();
            let mut printer = self.printer.lock().expect("nothing panics");
            hits.try_for_each(|hit| printer.print(&path.join(&hit.name)))?;
        }
        let mut rest = Vec::new();
        for entry in entries {
            if entry.passes.is_none() {
                // It is judged alone as a file would be, and still searched if it is a directory.
                rest.push(Entry {
                    name: entry.name.clone(),
                    kind: FileKind::File,
                    passes: None,
                    status: None,
                    original: None,
                });
            }
            rest.extend(
                (entry.kind == FileKind::Directory && self.lists(directory.depth + 1)).then_some(entry),
            );
        }
        Ok(rest)
    }

    fn visit_alone(&self, directory: &Directory<()>, Entry { name, .. }: Entry) -> Result<()> {
        let path = directory.handle.join(&name);
        let filter = &self.filter;
        let Attr { fid, kind, .. } = match control::attr(&path, Link::Keep) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
            attr => attr.context("it cannot be examined")?,
        };
        if filter.passes_entry(name.as_bytes(), Child { fid, kind }, sheen_hw::fits_pattern)
            && (!filter.needs_inode() || control::passes(&path, Link::Keep, filter)?)
        {
            self.printer.lock().expect("nothing panics").print(&directory.path().join(name))?;
        }
        Ok(())
    }

    fn enter(&self, _: &Directory<()>, _: Entry, handle: &Handle) -> Result<()> {
        ensure!(handle.is_on_sheen, "not on a Sheen mount of this version");
        Ok(())
    }
}

pub(crate) fn run(arguments: &Arguments) -> Result<()> {
    let Search { paths, filter, max_depth, form } =
        Search::parse(&arguments.words, Timestamp::from(SystemTime::now()).secs)?;
    let printer = Mutex::new(Printer { out: BufWriter::new(io::stdout()), form, any: false });
    let finder = Finder { printer, filter, max_depth };
    let walker = Walker::new(THREADS)?;
    for path in paths {
        let search = || {
            if finder.judge(&path)? && finder.lists(0) {
                walker.walk(&finder, &path, Handle::open(&path)?, ());
            }
            Ok(())
        };
        walker.note(search(), || path.clone());
    }
    finder.printer.into_inner().expect("nothing panics").finish()?;
    walker.finish()
}
