//! The `sheen` command: configuration, wiring and output.

mod bench;
mod clients;
mod config;
mod devices;
mod doctor;
mod duration;
mod format;
mod fstab;
mod init;
mod key;
mod latency;
mod lfs;
mod lfsck;
mod manual;
mod memlock;
mod metrics;
mod mount;
mod net;
mod nfs;
mod ost;
mod output;
mod pool;
mod reach;
mod recover;
mod relaxed;
mod replace;
mod replica;
mod scrub;
mod serve;
mod servers;
mod signals;
mod size;
mod snapshot;
mod status;
mod subtree;
mod systemd;
mod top;
mod tree;
mod up;

use std::io::IsTerminal;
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

/// The verbs of Lustre's `lfs`, for Sheen.
#[derive(Parser)]
#[command(name = "lfs", version)]
struct LfsArguments {
    #[command(subcommand)]
    command: lfs::Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a whole file system from one folder, and mount it
    Up(up::Arguments),
    /// Turn a description of hosts and devices into the configuration and keys of each
    Init(init::Arguments),
    /// Run the MGS, MDS, OSS and NFS roles that a configuration file names
    Serve(serve::Arguments),
    /// Format the blank devices that a configuration file names
    Format(format::Arguments),
    /// Mount a file system
    Mount(mount::Arguments),
    /// Show each replica's role and state; exits 0 only when all are up and in sync
    Status(status::Arguments),
    /// Show which jobs and clients load the file system, and which targets are slow
    Top(top::Arguments),
    /// Verify every checksum, and repair from replicas
    Scrub(scrub::Arguments),
    /// Check the namespace and the layouts, and repair them; exits 0 only when all is clean
    Lfsck(lfsck::Arguments),
    /// Take, list, compare and delete snapshots, and schedule them
    #[command(subcommand)]
    Snapshot(snapshot::Command),
    /// Put a blank device in the place of a replica that has failed
    Replace(replace::Arguments),
    /// Go on without lost devices: a group's majority, all of the MGT, or an OST's replicas that were in sync
    Recover(recover::Arguments),
    /// Copy trees in parallel, with ACLs, attributes, holes, layouts and hard links
    Cp(tree::cp::Arguments),
    /// Remove files and trees in parallel
    Rm(tree::rm::Arguments),
    /// Show the space that trees take
    Du(tree::du::Arguments),
    /// Issue, rotate, revoke and list keys
    #[command(subcommand)]
    Key(key::Command),
    /// List the clients, with their keys, open files and locks
    Clients(clients::List),
    /// End a client's sessions, which frees its leases and locks
    Evict(clients::Evict),
    /// Add, move and remove replicas while the file system runs
    #[command(subcommand)]
    Replica(replica::Command),
    /// Close OSTs to new files, and open them
    #[command(subcommand)]
    Ost(ost::Command),
    /// Manage pools: named sets of OSTs for `setstripe -p`
    #[command(subcommand)]
    Pool(pool::Command),
    #[command(flatten)]
    Lfs(lfs::Command),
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
    #[command(flatten)]
    Manual(manual::Command),
    #[command(skip)]
    Fstab(fstab::Arguments),
}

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
    let outcome = runtime.block_on(async {
        match command {
            Command::Up(arguments) => up::run(arguments).await,
            Command::Init(arguments) => init::run(&arguments),
            Command::Serve(arguments) => serve::run(arguments).await,
            Command::Format(arguments) => format::run(&arguments),
            Command::Mount(arguments) => mount::run(arguments).await,
            Command::Status(arguments) => status::run(arguments).await,
            Command::Top(arguments) => top::run(arguments).await,
            Command::Scrub(arguments) => scrub::run(arguments).await,
            Command::Replace(arguments) => replace::run(arguments).await,
            Command::Recover(arguments) => recover::run(arguments).await,
            Command::Cp(arguments) => tree::cp::run(&arguments),
            Command::Rm(arguments) => tree::rm::run(&arguments),
            Command::Du(arguments) => tree::du::run(&arguments),
            Command::Replica(command) => replica::run(command).await,
            Command::Ost(command) => ost::run(command).await,
            Command::Snapshot(command) => snapshot::run(command).await,
            Command::Key(command) => key::run(command).await,
            Command::Clients(arguments) => clients::list(arguments).await,
            Command::Evict(arguments) => clients::evict(arguments).await,
            Command::Pool(command) => pool::run(command).await,
            Command::Lfsck(arguments) => lfsck::run(arguments).await,
            Command::Lfs(command) => lfs::run(command).await,
            Command::Relaxed(command) => relaxed::run(&command),
            Command::Bench(command) => bench::run(command).await,
            Command::Net(command) => net::run(command).await,
            Command::Doctor(arguments) => doctor::run(&arguments),
            Command::Manual(command) => manual::run(&command),
            Command::Fstab(arguments) => fstab::run(arguments).await,
        }
    });
    runtime.shutdown_background();
    outcome
}

fn main() -> ExitCode {
    let program = PathBuf::from(std::env::args_os().next().unwrap_or_default());
    let command = if program.ends_with("lfs") {
        Command::Lfs(LfsArguments::parse().command)
    } else if program.ends_with(fstab::PROGRAM) || fstab::ALIASES.iter().any(|alias| program.ends_with(alias))
    {
        Command::Fstab(fstab::Arguments::parse())
    } else {
        Arguments::parse().command
    };
    let failure = if let Command::Fstab(_) = command { fstab::FAILURE.into() } else { ExitCode::FAILURE };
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
