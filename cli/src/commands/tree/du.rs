//! `sheen du`.

use std::collections::BTreeSet;
use std::io::{self, BufWriter, Stdout, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::Result;
use serde_json::json;
use sheen_client::FileKind;
use sheen_proto::mds::Depth;

use super::handle::{Handle, InodeId, Status};
use super::walk::{Directory, Entry, THREADS, Visitor, Walker};
use crate::config::size::Size;
use crate::output::{for_stdout, text};

#[derive(clap::Args)]
#[command(disable_help_flag = true)]
pub(crate) struct Arguments {
    /// Show only each path that is named
    #[arg(short, long, conflicts_with = "max_depth")]
    summarize: bool,
    /// Show directories down to this many levels below those
    #[arg(short = 'd', long, value_name = "N")]
    max_depth: Option<u32>,
    /// End with the sum of all paths
    #[arg(short = 'c', long)]
    total: bool,
    /// Print sizes such as 3.7G
    #[arg(short, long)]
    human_readable: bool,
    /// Print KiB, as is the default
    #[arg(short, conflicts_with_all = ["human_readable", "bytes"])]
    kibibytes: bool,
    /// Count the lengths of files and links, and not the space that they take
    #[arg(long)]
    apparent_size: bool,
    /// Count those lengths, and print bytes
    #[arg(short, long)]
    bytes: bool,
    /// Count inodes
    #[arg(long)]
    inodes: bool,
    /// Print a line of JSON for each, with bytes or inodes
    #[arg(long)]
    json: bool,
    /// Print help
    #[arg(long, action = clap::ArgAction::Help)]
    help: Option<bool>,
    /// A file with several hard links counts once
    #[arg(default_value = ".")]
    paths: Vec<PathBuf>,
}

struct Counter<'a> {
    arguments: &'a Arguments,
    out: Mutex<BufWriter<Stdout>>,
    /// The inodes that could be met again.
    seen: Mutex<BTreeSet<InodeId>>,
    total: AtomicU64,
}

impl Counter<'_> {
    /// Whether it has not been counted yet. Trees that are named together may overlap.
    fn is_new(&self, status: &Status) -> bool {
        let is_shared = status.nlink > 1 && status.kind != FileKind::Directory;
        !(is_shared || self.arguments.paths.len() > 1)
            || self.seen.lock().expect("nothing panics").insert(status.id)
    }

    fn weight(&self, status: &Status) -> u64 {
        match status.kind {
            _ if self.arguments.inodes => 1,
            _ if !self.arguments.apparent_size && !self.arguments.bytes => status.allocated,
            FileKind::File | FileKind::Symlink => status.size,
            _ => 0,
        }
    }

    fn print(&self, count: u64, path: &Path) -> Result<()> {
        let Arguments { json, inodes, human_readable, bytes, .. } = *self.arguments;
        let out = &mut *self.out.lock().expect("nothing panics");
        if json {
            return Ok(writeln!(
                out,
                "{}",
                json!({ "path": text(path), if inodes { "inodes" } else { "bytes" }: count })
            )?);
        }
        let shown = match (human_readable, inodes || bytes) {
            (true, _) => Size(count).rounded().replace(".0B", ""),
            (_, true) => count.to_string(),
            _ => count.div_ceil(1024).to_string(),
        };
        Ok(out.write_all(&[shown.as_bytes(), b"\t", &for_stdout(path), b"\n"].concat())?)
    }

    fn count(&self, walker: &Walker, path: &Path) -> Result<()> {
        // As for any program, a slash at the end follows a symbolic link.
        let follows = path.as_os_str().as_bytes().ends_with(b"/") || path.ends_with(".");
        let (parent, name) =
            if follows { (Handle::open(path)?, ".".into()) } else { Handle::open_parent(path)? };
        let status = parent.status(&name)?;
        if !self.is_new(&status) {
            return Ok(());
        }
        if status.kind == FileKind::Directory {
            walker.walk(self, path, parent.child(&name)?, self.weight(&status).into());
            return Ok(());
        }
        self.total.fetch_add(self.weight(&status), Ordering::Relaxed);
        self.print(self.weight(&status), path)
    }
}

impl Visitor for Counter<'_> {
    /// The sum so far.
    type State = AtomicU64;
    const DEPTH: Depth = Depth::Inode;

    fn visit(&self, directory: &Directory<AtomicU64>, mut entries: Vec<Entry>) -> Result<Vec<Entry>> {
        entries.retain(|entry| entry.status.as_ref().is_some_and(|status| self.is_new(status)));
        let files = entries.extract_if(.., |entry| entry.kind != FileKind::Directory);
        let sum = files
            .filter_map(|file| file.status)
            .fold(0, |sum: u64, status| sum.saturating_add(self.weight(&status)));
        directory.state.fetch_add(sum, Ordering::Relaxed);
        Ok(entries)
    }

    fn enter(&self, _: &Directory<AtomicU64>, entry: Entry, _: &Handle) -> Result<AtomicU64> {
        Ok(entry.status.map_or(0, |status| self.weight(&status)).into())
    }

    fn leave(&self, directory: &Directory<AtomicU64>) -> Result<()> {
        let sum = directory.state.load(Ordering::Relaxed);
        directory
            .parent
            .as_ref()
            .map_or(&self.total, |parent| &parent.state)
            .fetch_add(sum, Ordering::Relaxed);
        let max_depth = if self.arguments.summarize { Some(0) } else { self.arguments.max_depth };
        if max_depth.is_none_or(|max| directory.depth <= max) {
            self.print(sum, &directory.path())
        } else {
            Ok(())
        }
    }
}

pub(crate) fn run(arguments: &Arguments) -> Result<()> {
    let walker = Walker::new(THREADS)?;
    let out = Mutex::new(BufWriter::new(io::stdout()));
    let counter = Counter { arguments, out, seen: Mutex::default(), total: AtomicU64::new(0) };
    arguments.paths.iter().for_each(|path| walker.note(counter.count(&walker, path), || path.clone()));
    if arguments.total {
        counter.print(counter.total.load(Ordering::Relaxed), Path::new("total"))?;
    }
    counter.out.into_inner().expect("nothing panics").flush()?;
    walker.finish()
}
