//! `sheen snapshot`.

mod diff;
mod schedule;

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, ensure};
use serde_json::json;
use sheen_client::Error;
use sheen_fuse::control::{Order, question};
use sheen_proto::snapshot::{Retained, Snapshot, check_name};

use crate::config::size::Size;
use crate::output::{self, say, text};
use crate::reach::Reach;

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Take a snapshot of the whole file system, as /.snapshots/NAME
    Create(Named),
    /// Delete a snapshot; its space comes back in the background
    Delete(Named),
    /// List the snapshots, with the time of each and the space that it holds
    List {
        /// A mount point or a client.toml
        cluster: PathBuf,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Have the MGS take and prune snapshots; without options, show how it does
    Schedule(schedule::Arguments),
    /// List what has been added, removed, modified and moved between two snapshots
    Diff(diff::Arguments),
}

#[derive(clap::Args)]
pub(crate) struct Named {
    /// A mount point or a client.toml
    cluster: PathBuf,
    name: OsString,
}

fn shown(name: &[u8]) -> String {
    text(Path::new(OsStr::from_bytes(name)))
}

impl Named {
    async fn order(self, order: fn(Vec<u8>) -> Order) -> Result<()> {
        let name = self.name.into_vec();
        check_name(&name)?;
        let outcome = Reach::new(&self.cluster).await?.order(order(name.clone())).await;
        outcome.map_err(|error| match error.downcast_ref() {
            Some(Error::Exists) => anyhow!("there is already a snapshot named {}", shown(&name)),
            Some(Error::NotFound) => anyhow!("there is no snapshot named {}", shown(&name)),
            _ => error,
        })
    }
}

/// Oldest first.
async fn all(reach: &Reach) -> Result<Vec<Snapshot>> {
    let mut all: Vec<Snapshot> = Vec::new();
    while let next = (question::Snapshots { after: all.last().map(|last| last.epoch).unwrap_or_default() })
        && let more @ [_, ..] = &reach.ask(next).await??[..]
    {
        all.extend_from_slice(more);
    }
    Ok(all)
}

async fn list(reach: &Reach, as_json: bool) -> Result<()> {
    let all = all(reach).await?;
    let (retained, absent): (Retained, usize) = reach.ask(question::Retained).await?;
    let held = |snapshot: &Snapshot| retained.get(&snapshot.epoch).copied().unwrap_or(0);
    if as_json {
        let row = |one: &Snapshot| json!({ "name": shown(&one.name), "time": one.time.date(), "scheduled": one.scheduled, "held_bytes": held(one) });
        output::json(&all.iter().map(row).collect())?;
    } else {
        say!("{:20}  {:8} {:>8}  NAME", "TIME", "MADE BY", "HOLDS")?;
        for one in &all {
            let maker = if one.scheduled { "schedule" } else { "hand" };
            say!("{}  {maker:8} {:>8}  {}", one.time.date(), Size(held(one)).rounded(), shown(&one.name))?;
        }
    }
    ensure!(absent == 0, "the space leaves out {absent} targets that are down");
    Ok(())
}

pub(crate) async fn run(command: Command) -> Result<()> {
    match command {
        Command::Create(named) => named.order(Order::TakeSnapshot).await,
        Command::Delete(named) => named.order(Order::DeleteSnapshot).await,
        Command::List { cluster, json } => list(&Reach::new(&cluster).await?, json).await,
        Command::Schedule(arguments) => schedule::run(arguments).await,
        Command::Diff(arguments) => diff::run(arguments).await,
    }
}
