//! `sheen bench`.

mod io;
mod shared;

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
}

fn scratch_name() -> String {
    format!(".sheen-bench.{:x}", rand::random::<u64>())
}

pub(crate) async fn run(command: Command) -> Result<()> {
    match command {
        Command::Io(io) => io::run(io).await,
        Command::Shared(shared) => shared.run().await,
    }
}
