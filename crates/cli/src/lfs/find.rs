//! `sheen find`. The MDTs filter, and many directories and shards are searched at once, so the order varies.

use std::ffi::{OsStr, OsString};
use std::io::{self, BufWriter, Stdout, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use anyhow::{Context, Result, anyhow};
use sheen_client::{FileKind, Timestamp};
use sheen_fuse::control;
use sheen_proto::find::{Filter, Sifted};
use sheen_proto::inode::Child;
use tokio::task::JoinSet;

use super::Failures;
use super::predicates::{Form, Search};
use crate::output::{for_stdout, text};

/// How many requests are in flight.
const AT_ONCE: usize = 16;

#[derive(clap::Args)]
#[command(
    override_usage = "find PATH... [[!] TEST]... [-maxdepth N] [-print0 | --json]",
    after_help = "\
Tests, where +N means more than N and -N less:
  -name PATTERN   -type f|d|l|p|s|c|b   -uid [+-]N   -gid [+-]N
  -size [+-]N[c|w|b|k|M|G|T|P|E]   in 512-byte blocks without a unit
  -mtime [+-]N[s|m|h|d|w|y]        in days without a unit
  --mdt LIST   --ost LIST   --pool NAME   --stripe-count [+-]N   --stripe-size [+-]N[k|M|G]"
)]
pub(crate) struct Arguments {
    /// Paths in mounts, and tests that must all hold
    #[arg(required = true, allow_hyphen_values = true, trailing_var_arg = true, value_name = "WORD")]
    words: Vec<OsString>,
}

/// Part of one shard.
#[derive(Clone)]
struct Job {
    directory: Arc<Path>,
    /// That of its entries.
    depth: u32,
    at: (u16, u64),
    /// The shard's highest cursor when it was begun.
    end: Option<u64>,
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

/// Whether a path that was named passes, and whether it is a directory. A symbolic link is followed.
fn judge(path: &Path, filter: &Filter) -> Result<(bool, bool)> {
    use rustix::fs::FileType::*;
    let kind = match rustix::fs::FileType::from_raw_mode(rustix::fs::stat(path)?.st_mode) {
        Directory => FileKind::Directory,
        Fifo => FileKind::Fifo,
        Socket => FileKind::Socket,
        CharacterDevice => FileKind::CharDevice,
        BlockDevice => FileKind::BlockDevice,
        _ => FileKind::File,
    };
    // Only a link is resolved, since that takes the right to search every directory above.
    let fid = if path.is_symlink() { control::fid(&path.canonicalize()?)? } else { control::fid(path)? };
    let (child, name) = (Child { fid, kind }, path.file_name().unwrap_or(path.as_os_str()));
    let passes = filter.passes_entry(name.as_bytes(), child, sheen_hw::fits_pattern)
        && (!filter.needs_inode() || control::passes(path, filter)?);
    Ok((passes, kind == FileKind::Directory))
}

pub(crate) async fn run(arguments: Arguments) -> Result<()> {
    let Search { paths, filter, max_depth, form } =
        Search::parse(&arguments.words, Timestamp::from(SystemTime::now()).secs)?;
    let (mut printer, mut failures) =
        (Printer { out: BufWriter::new(io::stdout()), form, any: false }, Failures::default());
    let begin = |directory: PathBuf, depth| {
        max_depth.is_none_or(|max| depth <= max).then(|| Job {
            directory: directory.into(),
            depth,
            at: (0, 0),
            end: None,
        })
    };
    // The newest first, so that it holds little more than one page of each level of a tree.
    let (mut jobs, mut running, filter) = (Vec::new(), JoinSet::new(), Arc::new(filter));
    for path in paths {
        match judge(&path, &filter).with_context(|| text(&path)) {
            Ok((passes, is_directory)) => {
                if passes {
                    printer.print(&path)?;
                }
                jobs.extend(begin(path, 1).filter(|_| is_directory));
            }
            Err(error) => failures.note(Err(error)),
        }
    }
    loop {
        while let Some(job) = jobs.pop_if(|_| running.len() < AT_ONCE) {
            let filter = filter.clone();
            running.spawn_blocking(move || (control::find(&job.directory, job.at, &filter), job));
        }
        let Some(done) = running.join_next().await else { break };
        let ((shards, Sifted { hits, next, newest }), job) = match done? {
            (Ok(found), job) => (found, job),
            (Err(error), job) => {
                failures.note(Err(error).with_context(|| text(&job.directory)));
                continue;
            }
        };
        if job.at == (0, 0) {
            jobs.extend((1..shards).map(|shard| Job { at: (shard, 0), ..job.clone() }));
        }
        let end = job.end.unwrap_or(newest);
        jobs.extend(next.filter(|next| *next < end).map(|next| Job {
            at: (job.at.0, next),
            end: Some(end),
            ..job.clone()
        }));
        for hit in hits {
            let path = job.directory.join(OsStr::from_bytes(&hit.name));
            match hit.passes {
                Some(true) => printer.print(&path)?,
                Some(false) => {}
                None => failures.note(Err(anyhow!("{}: it cannot be examined", text(&path)))),
            }
            if hit.child.kind == FileKind::Directory {
                jobs.extend(begin(path, job.depth + 1));
            }
        }
    }
    printer.finish()?;
    failures.finish()
}
