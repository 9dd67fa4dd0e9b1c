//! The `sheen` command: configuration, wiring and output.

mod commands;
mod config;
mod latency;
mod output;
mod reach;
mod subtree;
mod wiring;

use std::io::IsTerminal;
use std::process::ExitCode;

use anyhow::{Context, Result};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use self::commands::Command;

fn start_log() -> Result<()> {
    let filter = std::env::var("SHEEN_LOG").unwrap_or_else(|_| "info".into());
    // `openraft` narrates every step at `info`, and every absent peer as an error. What stops it is reported.
    let filter: Targets = format!("openraft=off,{filter}").parse().context("cannot understand SHEEN_LOG")?;
    let lines = tracing_subscriber::fmt::layer()
        .with_writer(std::io::stderr)
        .with_target(false)
        .log_internal_errors(false);
    tracing_subscriber::registry().with(lines.with_ansi(std::io::stderr().is_terminal())).with(filter).init();
    Ok(())
}

fn run(command: Command) -> Result<()> {
    start_log()?;
    // A server needs a descriptor for each connection, and RDMA pins its buffers.
    for resource in [Resource::Nofile, Resource::Memlock] {
        let limit = getrlimit(resource);
        let _ = setrlimit(resource, Rlimit { current: limit.maximum, ..limit });
    }
    sheen_hw::heap::keep_trimmed()?;
    let workers = sheen_hw::cores::available().min(16);
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(workers)
        .thread_name("client")
        .enable_all()
        .build()?;
    let outcome = runtime.block_on(command.run());
    runtime.shutdown_background();
    outcome
}

fn main() -> ExitCode {
    let command = Command::parse();
    let failure = command.failure();
    match run(command) {
        Ok(()) => ExitCode::SUCCESS,
        // What a shell reports for a program that SIGPIPE has ended.
        Err(error) if output::is_closed_pipe(&error) => ExitCode::from(141),
        Err(error) => {
            output::complain(&error);
            failure
        }
    }
}
