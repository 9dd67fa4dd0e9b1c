//! `sheen net`: the network by itself.

mod peers;
mod ping;
mod selftest;
mod show;

use anyhow::Result;
use sheen_hw::rdma::{self, Port};
use sheen_lnet::{Network, Nid};

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Show this host's RDMA ports and NIDs, and how a file system's servers are reached
    Show(show::Arguments),
    /// Check that each of a server's NIDs answers
    Ping(ping::Arguments),
    /// Measure bandwidth and latency to another node, with no disk
    Selftest(selftest::Arguments),
}

/// Every RDMA port, with its NID if it has an address. The ports are numbered as rails.
pub(crate) fn rdma_ports() -> Vec<(Port, Option<Nid>)> {
    let with_nid = |(rail, port): (u16, Port)| {
        let nid = |ip: &_| Nid { address: (*ip, Nid::DEFAULT_PORT).into(), network: Network::O2ib, rail };
        let nid = port.addresses.first().map(nid);
        (port, nid)
    };
    (0..).zip(rdma::ports()).map(with_nid).collect()
}

pub(crate) async fn run(command: Command) -> Result<()> {
    match command {
        Command::Show(arguments) => show::run(arguments).await,
        Command::Ping(arguments) => ping::run(arguments).await,
        Command::Selftest(arguments) => selftest::run(arguments).await,
    }
}
