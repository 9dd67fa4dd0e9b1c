//! `sheen ost`.

use std::path::PathBuf;

use anyhow::Result;
use sheen_client::OstIndex;
use sheen_fuse::control::Order;

use crate::commands::lfs::indexes;
use crate::reach::Reach;

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Keep new files off OSTs; the files that are there stay, and can grow
    Close(Osts),
    /// Let new files onto OSTs again
    Open(Osts),
}

#[derive(clap::Args)]
pub(crate) struct Osts {
    /// A mount point or a client.toml
    cluster: PathBuf,
    /// Indexes, ranges such as 0-3, or names such as OST000a
    #[arg(required = true)]
    osts: Vec<String>,
}

pub(crate) async fn run(command: Command) -> Result<()> {
    let (Osts { cluster, osts }, closed) = match command {
        Command::Close(osts) => (osts, true),
        Command::Open(osts) => (osts, false),
    };
    let osts = indexes(&osts.join(","), "OST")?.into_iter().map(OstIndex).collect();
    Reach::new(&cluster).await?.order(Order::Close(osts, closed)).await
}
