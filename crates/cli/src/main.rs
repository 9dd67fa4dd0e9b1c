//! The `sheen` command: configuration, wiring and output.

mod bench;
mod config;
mod devices;
mod doctor;
mod latency;
mod lfs;
mod memlock;
mod mount;
mod net;
mod output;
mod reach;
mod relaxed;
mod serve;
mod servers;
mod signals;
mod size;
mod status;
mod up;

use std::io::{ErrorKind, IsTerminal};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::{Parser, Subcommand};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

/// A parallel file system in one binary.
#[derive(Parser)]
#[command(name = "sheen", version, after_help = "Set SHEEN_LOG=debug for more detail in the log.")]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a whole file system from one folder, and mount it
    Up(up::Arguments),
    /// Run the MGS, MDS and OSS roles that a configuration file names
    Serve(serve::Arguments),
    /// Format the blank devices that a configuration file names
    Format {
        #[arg(value_name = "NODE.toml")]
        config: PathBuf,
    },
    /// Mount a file system
    Mount(mount::Arguments),
    /// Show each target's state; exits 0 only when all are up
    Status(status::Arguments),
    /// Make a file with a given layout, or set a directory's default
    Setstripe(lfs::setstripe::Arguments),
    /// Show the layout of files and directories
    Getstripe(lfs::getstripe::Arguments),
    /// Show the space on each target
    Df(lfs::df::Arguments),
    /// List the OSTs
    Osts(lfs::osts::Arguments),
    /// Trade strict coherence for speed on files that many clients write at once
    #[command(subcommand)]
    Relaxed(relaxed::Command),
    /// Measure a file system
    #[command(subcommand)]
    Bench(bench::Command),
    /// Show and test the network
    #[command(subcommand)]
    Net(net::Command),
    /// Check this host, and say what to change
    Doctor(doctor::Arguments),
}

fn start_log() -> Result<()> {
    let filter = std::env::var("SHEEN_LOG").unwrap_or_else(|_| "info".into());
    // `openraft` narrates every step at `info`, and logs an error for a request that arrives as it stops.
    let filter: Targets = format!("openraft=error,openraft::raft::raft_inner=off,{filter}")
        .parse()
        .context("cannot understand SHEEN_LOG")?;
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
    let workers = sheen_hw::cores::available().min(16);
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(workers)
        .thread_name("client")
        .enable_all()
        .build()?;
    let outcome = runtime.block_on(async {
        match command {
            Command::Up(arguments) => up::run(arguments).await,
            Command::Serve(arguments) => serve::run(arguments).await,
            Command::Format { config } => devices::format_node(&config::NodeConfig::load(&config)?),
            Command::Mount(arguments) => mount::run(arguments).await,
            Command::Status(arguments) => status::run(arguments).await,
            Command::Setstripe(arguments) => lfs::setstripe::run(&arguments),
            Command::Getstripe(arguments) => lfs::getstripe::run(&arguments),
            Command::Df(arguments) => lfs::df::run(arguments).await,
            Command::Osts(arguments) => lfs::osts::run(arguments).await,
            Command::Relaxed(command) => relaxed::run(&command),
            Command::Bench(command) => bench::run(command).await,
            Command::Net(command) => net::run(command).await,
            Command::Doctor(arguments) => doctor::run(&arguments),
        }
    });
    runtime.shutdown_background();
    outcome
}

fn main() -> ExitCode {
    match run(Arguments::parse().command) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            // A reader such as `head` has seen enough.
            if error
                .downcast_ref::<std::io::Error>()
                .is_none_or(|error| error.kind() != ErrorKind::BrokenPipe)
            {
                output::complain(&error);
            }
            ExitCode::FAILURE
        }
    }
}
