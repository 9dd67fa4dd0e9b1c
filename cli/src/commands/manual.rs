//! Man pages and shell completions, from the definitions that also parse the command line.

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::CommandFactory;
use clap_complete::Shell;
use clap_mangen::Man;

use crate::output::text;

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Print the script with which a shell completes commands
    Completions {
        shell: Shell,
        /// Complete `lfs`, and not `sheen`
        #[arg(long)]
        lfs: bool,
    },
    /// Write the man pages into a folder
    Man { folder: PathBuf },
}

pub(crate) fn run(command: &Command) -> Result<()> {
    let sheen = super::Arguments::command();
    let verbs = super::LfsArguments::command();
    match command {
        Command::Completions { shell, lfs } => {
            // The generator panics if its writer fails.
            let (name, mut program) = if *lfs { ("lfs", verbs) } else { ("sheen", sheen) };
            let mut script = Vec::new();
            clap_complete::generate(*shell, &mut program, name, &mut script);
            Ok(std::io::stdout().write_all(&script)?)
        }
        Command::Man { folder } => std::fs::create_dir_all(folder)
            .and_then(|()| clap_mangen::generate_to(sheen, folder))
            .and_then(|()| clap_mangen::generate_to(verbs, folder))
            .and_then(|()| {
                Man::new(crate::commands::fstab::Arguments::command())
                    .section("8")
                    .generate_to(folder)
                    .map(drop)
            })
            .with_context(|| format!("cannot write into {}", text(folder))),
    }
}
