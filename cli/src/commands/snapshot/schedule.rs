//! `sheen snapshot schedule`.

use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use serde_json::json;
use sheen_fuse::control::{Order, question};
use sheen_proto::snapshot::Retention;

use super::shown;
use crate::config::duration::Interval;
use crate::output::{self, say};
use crate::reach::Reach;

#[derive(clap::Args)]
#[command(after_help = "What is not named stays as it is.")]
pub(crate) struct Arguments {
    /// A mount point or a client.toml
    cluster: PathBuf,
    /// The time between snapshots, such as 15m, or `never`
    #[arg(long, visible_alias = "interval", value_name = "TIME")]
    every: Option<Interval>,
    /// Keep this many of the newest
    #[arg(long, value_name = "N")]
    last: Option<u32>,
    /// Keep the newest of each of this many hours
    #[arg(long, value_name = "N")]
    hourly: Option<u32>,
    /// The same for days, in UTC
    #[arg(long, value_name = "N")]
    daily: Option<u32>,
    /// The same for weeks, from Monday
    #[arg(long, value_name = "N")]
    weekly: Option<u32>,
    /// Make a change that deletes snapshots
    #[arg(long)]
    force: bool,
    /// Print JSON
    #[arg(long, conflicts_with_all = ["every", "last", "hourly", "daily", "weekly"])]
    json: bool,
}

fn show(retention: Option<Retention>, as_json: bool) -> Result<()> {
    Ok(match (retention, as_json) {
        (None, true) => output::json(&json!({ "every_seconds": null })),
        (None, false) => say!("The MGS takes no snapshots."),
        (Some(Retention { every, last, hourly, daily, weekly }), true) => output::json(
            &json!({ "every_seconds": every.as_secs_f64(), "last": last, "hourly": hourly, "daily": daily, "weekly": weekly }),
        ),
        (Some(Retention { every, last, hourly, daily, weekly }), false) => say!(
            "The MGS takes a snapshot every {}. It keeps the last {last}, {hourly} hourly, {daily} daily and {weekly} weekly.",
            humantime::format_duration(every)
        ),
    }?)
}

/// Lists the snapshots that `new` deletes and `old` keeps, and returns how many there are.
async fn list_doomed(reach: &Reach, old: Option<Retention>, new: Retention) -> Result<usize> {
    let all = super::all(reach).await?;
    let going: BTreeSet<_> =
        old.iter().flat_map(|old| old.surplus(&all)).map(|snapshot| snapshot.epoch).collect();
    let mut doomed = new.surplus(&all);
    doomed.retain(|snapshot| !going.contains(&snapshot.epoch));
    if !doomed.is_empty() {
        let names: Vec<_> = doomed.iter().rev().map(|snapshot| shown(&snapshot.name)).collect();
        say!("That schedule does not keep:\n  {}", names.join("\n  "))?;
    }
    Ok(doomed.len())
}

pub(super) async fn run(arguments: Arguments) -> Result<()> {
    let Arguments { cluster, every, last, hourly, daily, weekly, force, json } = arguments;
    let reach = Reach::new(&cluster).await?;
    let old = reach.ask(question::Retention).await??;
    let counts = [last, hourly, daily, weekly];
    let every = match every {
        None if counts == [None; 4] => return show(old, json),
        None => old.context("there is no schedule; say how often, with --every")?.every,
        Some(Interval(Some(every))) => every,
        Some(Interval(None)) => {
            ensure!(counts == [None; 4], "`--every never` ends the schedule, which then prunes nothing");
            return reach.order(Order::Retention(None)).await;
        }
    };
    let kept = old.map_or([0; 4], |old| [old.last, old.hourly, old.daily, old.weekly]);
    let counts @ [last, hourly, daily, weekly] = std::array::from_fn(|at| counts[at].unwrap_or(kept[at]));
    ensure!(counts != [0; 4], "say how many to keep, with --hourly, --daily, --weekly or --last");
    let new = Retention { every, last, hourly, daily, weekly };
    new.validate()?;
    let doomed = list_doomed(&reach, old, new).await?;
    ensure!(
        doomed == 0 || force,
        "that would delete {doomed} snapshots, so nothing has changed; --force deletes them"
    );
    reach.order(Order::Retention(Some(new))).await
}
