//! `sheen bench`.

mod files;
mod io;
mod meta;
mod nfs;
mod shared;
mod snapshot;

use anyhow::Result;

/// Each request in flight has a block of memory, and through a mount a thread.
const MAX_IN_FLIGHT: u64 = 1024;
const MAX_BUFFER_BYTES: u64 = 4 << 30;

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Measure the throughput and latency of reads or writes
    Io(io::Io),
    /// Measure several ranks writing interleaved records to one file, and verify it
    Shared(shared::Shared),
    /// Measure the rates of creating, looking up, reading and deleting small files
    Meta(meta::Meta),
    /// Measure streaming through the pNFS data servers, with no kernel client
    Nfs(nfs::Nfs),
    /// Replay one workload with and without snapshots, and chart what each costs
    Snapshot(snapshot::Arguments),
}

fn scratch_name() -> String {
    format!(".sheen-bench.{:x}", rand::random::<u64>())
}

pub(crate) async fn run(command: Command) -> Result<()> {
    match command {
        Command::Io(io) => io::run(io).await,
        Command::Shared(shared) => shared.run().await,
        Command::Meta(meta) => meta.run().await,
        Command::Nfs(nfs) => nfs.run().await,
        Command::Snapshot(arguments) => snapshot::run(arguments).await,
    }
}
