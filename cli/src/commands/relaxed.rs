//! `sheen relaxed`.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use serde_json::json;
use sheen_fuse::control;

use crate::output::{self, Failures, say, text};

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Let clients that share a file buffer their writes until they sync, close or unlock it
    On(Paths),
    /// Have every write be seen by all clients as soon as it returns, which is the default
    Off(Paths),
    /// Print `on` or `off` for each path
    Show {
        #[command(flatten)]
        paths: Paths,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
}

#[derive(clap::Args)]
pub(crate) struct Paths {
    /// Files, or directories, whose new files and directories inherit the mark
    #[arg(required = true)]
    paths: Vec<PathBuf>,
}

pub(crate) fn run(command: &Command) -> Result<()> {
    let (Command::On(Paths { paths })
    | Command::Off(Paths { paths })
    | Command::Show { paths: Paths { paths }, .. }) = command;
    let mut failures = Failures::default();
    let mut rows = Vec::new();
    for path in paths {
        let mut apply = || {
            let kind = path.metadata()?.file_type();
            ensure!(kind.is_file() || kind.is_dir(), "it is neither a regular file nor a directory");
            match command {
                Command::Show { json: true, .. } => {
                    rows.push(json!({ "path": text(path), "relaxed": control::is_relaxed(path)? }))
                }
                Command::Show { .. } => {
                    say!("{} {}", if control::is_relaxed(path)? { "on " } else { "off" }, text(path))?
                }
                _ => control::set_relaxed(path, matches!(command, Command::On(_)))?,
            }
            Ok(())
        };
        failures.note(apply().with_context(|| text(path)));
    }
    if let Command::Show { json: true, .. } = command {
        output::json(&rows.into())?;
    }
    failures.finish()
}
