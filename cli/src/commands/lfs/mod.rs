//! The verbs of Lustre's `lfs`, with its flags and its output.

mod df;
mod dirstripe;
mod fids;
mod find;
mod getstripe;
mod osts;
mod predicates;
mod setstripe;

use std::ffi::OsStr;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::fs::Mode;
use sheen_client::{OstIndex, Target, Targets};

use crate::output::Failures;

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Make a file with a given layout, or set a directory's default
    Setstripe(setstripe::Ordered),
    /// Show the layout of files and directories
    Getstripe(getstripe::Arguments),
    /// Make a directory on given MDTs, or set where its subdirectories go
    #[command(visible_alias = "setdirstripe")]
    Mkdir(dirstripe::Set),
    /// Show the MDTs of directories
    Getdirstripe(dirstripe::Get),
    /// Find files, filtering on the MDTs
    Find(find::Arguments),
    /// Show the FID of files
    Path2fid(fids::PathToFid),
    /// Show the path of each hard link of FIDs
    Fid2path(fids::FidToPath),
    /// Show the space on each target
    Df(df::Arguments),
    /// List the OSTs
    Osts(osts::Arguments),
}

pub(crate) async fn run(command: Command) -> Result<()> {
    match command {
        Command::Setstripe(arguments) => setstripe::run(&arguments),
        Command::Getstripe(arguments) => getstripe::run(&arguments),
        Command::Mkdir(arguments) => arguments.run(),
        Command::Getdirstripe(arguments) => arguments.run(),
        Command::Find(arguments) => find::run(&arguments),
        Command::Path2fid(arguments) => arguments.run().await,
        Command::Fid2path(arguments) => arguments.run().await,
        Command::Df(arguments) => df::run(arguments).await,
        Command::Osts(arguments) => osts::run(arguments).await,
    }
}

pub(crate) fn osts_of(targets: &Targets) -> Vec<OstIndex> {
    targets
        .targets
        .iter()
        .filter_map(|target| if let Target::Ost(index) = target { Some(*index) } else { None })
        .collect()
}

/// The indexes that a list such as `1,2-4,OST000a` means, in its order. `kind` is `OST` or `MDT`.
pub(crate) fn indexes(list: &str, kind: &str) -> Result<Vec<u16>> {
    let parse = |word: &str| -> Option<RangeInclusive<u16>> {
        if let Some((_, digits)) = word.trim_end_matches("_UUID").rsplit_once(kind) {
            return u16::from_str_radix(digits, 16).ok().map(|index| index..=index);
        }
        let (first, last) = word.split_once('-').unwrap_or((word, word));
        Some(first.parse().ok()?..=last.parse().ok()?).filter(|range| !range.is_empty())
    };
    let range = |word: &str| {
        parse(word.trim()).with_context(|| format!("{word:?} is not an {kind} such as 2, 0-3 or {kind}000a"))
    };
    let ranges = list.split(',').map(range).collect::<Result<Vec<_>>>()?;
    anyhow::ensure!(
        ranges.iter().map(ExactSizeIterator::len).sum::<usize>() <= 1 << 16,
        "the list of {kind}s is too long"
    );
    Ok(ranges.into_iter().flatten().collect())
}

/// Clears the process's umask, and returns it.
fn take_umask() -> u16 {
    u16::try_from(rustix::process::umask(Mode::empty()).bits()).expect("nine bits")
}

/// The directory that a new name is to be in, and that name.
fn split(path: &Path) -> Result<(PathBuf, &OsStr)> {
    Ok((path.with_file_name("."), path.file_name().context("it is not a new name")?))
}
