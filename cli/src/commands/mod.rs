//! The commands: for each, its arguments, its work and its output.

mod bench;
mod clients;
mod doctor;
mod format;
mod fstab;
mod init;
mod key;
mod lfs;
mod lfsck;
mod manual;
mod mount;
mod net;
mod ost;
mod pool;
mod recover;
mod relaxed;
mod replace;
mod replica;
mod scrub;
mod serve;
mod snapshot;
mod status;
mod top;
mod tree;
mod up;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, Subcommand};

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
pub(crate) enum Command {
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

impl Command {
    /// The command line's. The program's own name may choose one.
    pub(crate) fn parse() -> Self {
        let program = PathBuf::from(std::env::args_os().next().unwrap_or_default());
        if program.ends_with("lfs") {
            Self::Lfs(LfsArguments::parse().command)
        } else if program.ends_with(fstab::PROGRAM)
            || fstab::ALIASES.iter().any(|alias| program.ends_with(alias))
        {
            Self::Fstab(fstab::Arguments::parse())
        } else {
            Arguments::parse().command
        }
    }

    /// What the process exits with if it fails.
    pub(crate) fn failure(&self) -> ExitCode {
        if let Self::Fstab(_) = self { fstab::FAILURE.into() } else { ExitCode::FAILURE }
    }

    pub(crate) async fn run(self) -> Result<()> {
        match self {
            Self::Up(arguments) => up::run(arguments).await,
            Self::Init(arguments) => init::run(&arguments),
            Self::Serve(arguments) => serve::run(arguments).await,
            Self::Format(arguments) => format::run(&arguments),
            Self::Mount(arguments) => mount::run(arguments).await,
            Self::Status(arguments) => status::run(arguments).await,
            Self::Top(arguments) => top::run(arguments).await,
            Self::Scrub(arguments) => scrub::run(arguments).await,
            Self::Replace(arguments) => replace::run(arguments).await,
            Self::Recover(arguments) => recover::run(arguments).await,
            Self::Cp(arguments) => tree::cp::run(&arguments),
            Self::Rm(arguments) => tree::rm::run(&arguments),
            Self::Du(arguments) => tree::du::run(&arguments),
            Self::Replica(command) => replica::run(command).await,
            Self::Ost(command) => ost::run(command).await,
            Self::Snapshot(command) => snapshot::run(command).await,
            Self::Key(command) => key::run(command).await,
            Self::Clients(arguments) => clients::list(arguments).await,
            Self::Evict(arguments) => clients::evict(arguments).await,
            Self::Pool(command) => pool::run(command).await,
            Self::Lfsck(arguments) => lfsck::run(arguments).await,
            Self::Lfs(command) => lfs::run(command).await,
            Self::Relaxed(command) => relaxed::run(&command),
            Self::Bench(command) => bench::run(command).await,
            Self::Net(command) => net::run(command).await,
            Self::Doctor(arguments) => doctor::run(&arguments),
            Self::Manual(command) => manual::run(&command),
            Self::Fstab(arguments) => fstab::run(arguments).await,
        }
    }
}
