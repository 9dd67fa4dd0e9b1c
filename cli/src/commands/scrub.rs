//! `sheen scrub`.

use std::cell::RefCell;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use futures_util::{StreamExt, TryStreamExt, stream};
use serde_json::{Value, json};
use sheen_client::Targets;
use sheen_fuse::control::{Order, question};
use sheen_proto::scrub::{Findings, INTERVALS, Schedule, Step};

use crate::config::duration::Interval;
use crate::config::size::Size;
use crate::output::{self, progress, say};
use crate::reach::Reach;

/// How many targets are scrubbed at once.
const AT_ONCE: usize = 16;

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// A mount point or a client.toml
    cluster: PathBuf,
    /// Only set how often the MGS scrubs by itself: a time such as 14d, or `never`
    #[arg(long, value_name = "TIME", value_parser = interval)]
    every: Option<Interval>,
    /// Only show that schedule, and what the last such scrub found
    #[arg(long, conflicts_with = "every")]
    schedule: bool,
    /// Print JSON
    #[arg(long, conflicts_with = "every")]
    json: bool,
}

fn interval(text: &str) -> Result<Interval> {
    let Interval(every) = text.parse()?;
    ensure!(every.is_none_or(|every| INTERVALS.contains(&every)), "it must be from a second to ten years");
    Ok(Interval(every))
}

async fn scrub(reach: &Reach) -> Result<Findings> {
    let Targets { targets, .. } = reach.ask(question::Targets).await?;
    let findings = RefCell::new(Findings::default());
    let walk = async |target| {
        let mut from = None;
        loop {
            let step: Step = reach.ask(question::Scrub { target, from }).await?;
            findings.borrow_mut().absorb(step.findings);
            progress(&format!("{} checked", Size(findings.borrow().checked_bytes).rounded()));
            from = step.next;
            if from.is_none() {
                return anyhow::Ok(());
            }
        }
    };
    let outcome = stream::iter(targets).map(walk).buffer_unordered(AT_ONCE).try_collect::<()>().await;
    progress("");
    outcome.map(|()| findings.into_inner())
}

/// Prints the findings, or else returns them as JSON.
async fn report(reach: &Reach, findings: &Findings, as_json: bool) -> Result<Value> {
    let Findings { checked_bytes, repaired_bytes, faults, .. } = findings;
    let lost = reach.name_all(findings.lost.iter().copied()).await;
    let lost: Vec<_> = findings.lost.iter().map(ToString::to_string).zip(lost).collect();
    if !as_json {
        say!(
            "Checked {}, and repaired {}.",
            Size(*checked_bytes).rounded(),
            Size(*repaired_bytes).rounded()
        )?;
        faults.iter().try_for_each(|fault| say!("{fault}"))?;
        for (fid, paths) in &lost {
            paths
                .iter()
                .chain(paths.is_empty().then_some(fid))
                .try_for_each(|name| say!("Cannot repair {name}"))?;
        }
    }
    let lost: Value = lost.into_iter().map(|(fid, paths)| json!({ "fid": fid, "paths": paths })).collect();
    Ok(
        json!({ "checked_bytes": checked_bytes, "repaired_bytes": repaired_bytes, "lost": lost, "faults": faults }),
    )
}

async fn show_schedule(reach: &Reach, as_json: bool) -> Result<(Value, Findings)> {
    let Schedule { every, running, last } = reach.ask(question::Schedule).await??;
    let mut value =
        json!({ "every_seconds": every.map(|every| every.as_secs()), "running": running, "last": null });
    if !as_json {
        let every = every.map_or("never scrubs".into(), |every| {
            format!("scrubs every {}", humantime::format_duration(every))
        });
        say!("The MGS {every}{}.", if running { ", and a scrub is under way" } else { "" })?;
    }
    let Some((ended, findings)) = last else { return Ok((value, Findings::default())) };
    let ended = ended.date();
    if !as_json {
        say!("The last one ended at {ended}.")?;
    }
    value["last"] = report(reach, &findings, as_json).await?;
    value["last"]["ended"] = ended.into();
    Ok((value, findings))
}

pub(crate) async fn run(arguments: Arguments) -> Result<()> {
    let reach = Reach::new(&arguments.cluster).await?;
    let (value, findings) = match arguments.every {
        Some(Interval(every)) => return reach.order(Order::ScrubEvery(every)).await,
        None if arguments.schedule => show_schedule(&reach, arguments.json).await?,
        None => {
            let findings = scrub(&reach).await?;
            (report(&reach, &findings, arguments.json).await?, findings)
        }
    };
    if arguments.json {
        output::json(&value)?;
    }
    reach.leave().await;
    ensure!(
        findings.lost.is_empty(),
        "some data has no intact copy; restore those files from a backup, or delete them"
    );
    ensure!(findings.faults.is_empty(), "not every replica could be verified");
    Ok(())
}
