//! `sheen snapshot`.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, ensure};
use serde_json::json;
use sheen_client::Error;
use sheen_fuse::control::{Order, Question};
use sheen_proto::snapshot::{Retained, Retention, Snapshot, check_name};

use crate::interval::Interval;
use crate::output::{self, say, text};
use crate::reach::Reach;
use crate::size::Size;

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
    /// Have the MGS take and prune snapshots; without --every, show how it does
    Schedule(Schedule),
}

#[derive(clap::Args)]
pub(crate) struct Named {
    /// A mount point or a client.toml
    cluster: PathBuf,
    name: OsString,
}

#[derive(clap::Args)]
pub(crate) struct Schedule {
    /// A mount point or a client.toml
    cluster: PathBuf,
    /// The time between snapshots, such as 15m, or `never`
    #[arg(long, visible_alias = "interval", value_name = "TIME")]
    every: Option<Interval>,
    /// Keep this many of the newest
    #[arg(long, value_name = "N", requires = "every", default_value = "0")]
    last: u32,
    /// Keep the newest of each of this many hours
    #[arg(long, value_name = "N", requires = "every", default_value = "0")]
    hourly: u32,
    /// The same for days, in UTC
    #[arg(long, value_name = "N", requires = "every", default_value = "0")]
    daily: u32,
    /// The same for weeks, from Monday
    #[arg(long, value_name = "N", requires = "every", default_value = "0")]
    weekly: u32,
    /// Print JSON
    #[arg(long, conflicts_with = "every")]
    json: bool,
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

async fn list(reach: &Reach, as_json: bool) -> Result<()> {
    let mut all: Vec<Snapshot> = Vec::new();
    while let next = Question::Snapshots(all.last().map(|last| last.epoch).unwrap_or_default())
        && let more @ [_, ..] = &reach.ask::<sheen_client::Result<Vec<Snapshot>>>(next).await??[..]
    {
        all.extend_from_slice(more);
    }
    let (retained, absent): (Retained, usize) = reach.ask(Question::Retained).await?;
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

impl Schedule {
    async fn run(self) -> Result<()> {
        let Self { last, hourly, daily, weekly, .. } = self;
        let reach = Reach::new(&self.cluster).await?;
        if let Some(Interval(every)) = self.every {
            let retention = every.map(|every| Retention { every, last, hourly, daily, weekly });
            let keeps = [last, hourly, daily, weekly] != [0; 4];
            ensure!(
                keeps || every.is_none(),
                "say how many to keep, with --hourly, --daily, --weekly or --last"
            );
            ensure!(
                !keeps || every.is_some(),
                "`--every never` ends the schedule, which then prunes nothing"
            );
            return reach.order(Order::Retention(retention)).await;
        }
        match (reach.ask::<sheen_client::Result<Option<Retention>>>(Question::Retention).await??, self.json) {
            (None, true) => output::json(&json!({ "every_seconds": null })),
            (None, false) => say!("The MGS takes no snapshots."),
            (Some(Retention { every, last, hourly, daily, weekly }), true) => output::json(
                &json!({ "every_seconds": every.as_secs_f64(), "last": last, "hourly": hourly, "daily": daily, "weekly": weekly }),
            ),
            (Some(Retention { every, last, hourly, daily, weekly }), false) => say!(
                "The MGS takes a snapshot every {}. It keeps the last {last}, {hourly} hourly, {daily} daily and {weekly} weekly.",
                humantime::format_duration(every)
            ),
        }?;
        Ok(())
    }
}

pub(crate) async fn run(command: Command) -> Result<()> {
    match command {
        Command::Create(named) => named.order(Order::TakeSnapshot).await,
        Command::Delete(named) => named.order(Order::DeleteSnapshot).await,
        Command::List { cluster, json } => list(&Reach::new(&cluster).await?, json).await,
        Command::Schedule(schedule) => schedule.run().await,
    }
}
