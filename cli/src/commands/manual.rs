//! Man pages, the manual's page of commands and shell completions, from the definitions that also parse the command line.

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::CommandFactory;
use clap_complete::Shell;
use clap_mangen::Man;

use crate::output::text;

const PREFACE: &str = "\
# Commands

<!-- `sheen man --markdown` prints this page. Change the argument definitions, and not this file. -->

CLUSTER is a directory in a mount, or a `client.toml`. [Conventions](conventions.md) has units, rights, exit codes and the fields that `--json` prints.
";

/// The help of most `CLUSTER` arguments, which the preface gives once.
const CLUSTER_HELP: &str = "A mount point or a client.toml";
/// The same for `--json`.
const JSON_HELP: &str = "Print JSON";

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
    Man {
        #[arg(required_unless_present = "markdown")]
        folder: Option<PathBuf>,
        /// Print all commands as one Markdown page instead
        #[arg(long, conflicts_with = "folder")]
        markdown: bool,
    },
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
        Command::Man { folder: None, .. } => Ok(std::io::stdout().write_all(markdown(sheen).as_bytes())?),
        Command::Man { folder: Some(folder), .. } => std::fs::create_dir_all(folder)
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

/// An index of the commands, and then a section for each.
fn markdown(program: clap::Command) -> String {
    let mut program = program.disable_help_subcommand(true);
    // Building gives each command its full name, and each argument its number of values.
    program.build();
    let mut page = format!("{PREFACE}\n");
    for command in subcommands(&program) {
        let name = command.get_name();
        let about = command.get_about().map(ToString::to_string).unwrap_or_default();
        page += &format!("- [`{name}`](#sheen-{name}): {about}\n");
    }
    for command in subcommands(&program) {
        page += &section(command, "##");
    }
    page
}

fn subcommands(command: &clap::Command) -> impl Iterator<Item = &clap::Command> {
    command.get_subcommands().filter(|command| !command.is_hide_set() && command.get_name() != "help")
}

/// A command, followed by those below it. `level` is the Markdown for its heading.
fn section(command: &clap::Command, level: &str) -> String {
    let mut page = format!("\n{level} {}\n", command.get_bin_name().unwrap_or(command.get_name()));
    // The index already has the summaries of the top level.
    if let Some(about) = command.get_long_about().or(command.get_about().filter(|_| level != "##")) {
        page += &format!("\n{about}\n");
    }
    for alias in command.get_visible_aliases() {
        page += &format!("\nAlso named `{alias}`.\n");
    }
    if !command.has_subcommands() {
        let usage = command.clone().render_usage().to_string();
        page += &format!("\n`{}`\n", usage.trim_start_matches("Usage: ").trim_end());
    }
    let items: String = command.get_arguments().filter_map(list_item).collect();
    if !items.is_empty() {
        page += &format!("\n{items}");
    }
    if let Some(notes) = command.get_after_help() {
        page += &format!("\n```text\n{}\n```\n", notes.to_string().trim_end());
    }
    for below in subcommands(command) {
        page += &section(below, &format!("{level}#"));
    }
    page
}

/// `None` if the usage line and the preface say all that there is to say.
fn list_item(argument: &clap::Arg) -> Option<String> {
    let help = argument.get_long_help().or(argument.get_help()).map(ToString::to_string).unwrap_or_default();
    let takes_values = argument.get_action().takes_values();
    let values = if takes_values { argument.get_possible_values() } else { Vec::new() };
    let is_obvious =
        argument.is_positional() && values.is_empty() && (help.is_empty() || help == CLUSTER_HELP);
    if is_obvious || argument.is_hide_set() || argument.get_id() == "help" {
        return None;
    }
    let mut item = match (argument.get_short(), argument.get_long()) {
        (Some(short), Some(_)) => format!("- `-{short}, {argument}`"),
        _ => format!("- `{argument}`"),
    };
    if !help.is_empty() && help != JSON_HELP {
        item += &format!(": {}", help.replace('\n', " "));
    }
    let defaults: Vec<_> =
        argument.get_default_values().iter().map(|value| value.to_string_lossy()).collect();
    if takes_values && !defaults.is_empty() && !argument.is_hide_default_value_set() {
        item += &format!(" [default: {}]", defaults.join(","));
    }
    for value in values.iter().filter(|value| !value.is_hide_set()) {
        let help = value.get_help().map(|help| format!(": {help}")).unwrap_or_default();
        item += &format!("\n  - `{}`{help}", value.get_name());
    }
    Some(item + "\n")
}
