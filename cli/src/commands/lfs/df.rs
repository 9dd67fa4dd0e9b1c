//! `sheen df`.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use sheen_client::{Health, Space, Target, Usable};
use sheen_fuse::control::question;

use crate::commands::pool::bare_name;
use crate::config::size::Size;
use crate::output::{self, kind_and_index, say, target_name};
use crate::reach::{Answer, Reach, Survey};

#[derive(clap::Args)]
#[command(disable_help_flag = true)]
pub(crate) struct Arguments {
    /// Print sizes such as 3.7G
    #[arg(short, long)]
    human_readable: bool,
    /// Count inodes and objects instead of space
    #[arg(short, long)]
    inodes: bool,
    /// Show only the OSTs of this pool
    #[arg(short, long)]
    pool: Option<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Print help
    #[arg(long, action = clap::ArgAction::Help)]
    help: Option<bool>,
    /// Mount points or client.toml files [default: every mount]
    paths: Vec<PathBuf>,
}

/// Total, used and available.
type Usage = [u64; 3];

fn space(health: &Health) -> Usage {
    [health.total_bytes, health.used_bytes, health.available_bytes]
}

fn inodes(health: &Health) -> Usage {
    [health.inodes + health.free_inodes, health.inodes, health.free_inodes]
}

/// A file system's targets, and the OSTs whose free space counts.
struct Report {
    survey: Survey,
    usable: Usable,
}

impl Report {
    /// The bytes and the inodes.
    fn summary(&self) -> (Usage, Usage) {
        let healths = self
            .survey
            .targets
            .iter()
            .filter_map(|answer| Some((answer.target, answer.health.as_ref().ok()?)));
        let Space { total_bytes, used_bytes, free_bytes, total_inodes, free_inodes, .. } =
            Space::of(healths, &self.usable);
        ([total_bytes, used_bytes, free_bytes], [total_inodes, total_inodes - free_inodes, free_inodes])
    }

    fn is_left_out(&self, target: Target) -> bool {
        matches!(target, Target::Ost(ost) if !self.usable.osts.contains(&ost))
    }
}

fn rows(survey: &Survey) -> impl Iterator<Item = (String, &Answer)> {
    let targets = survey.targets.iter().filter(|answer| answer.target != Target::Mgt);
    targets.map(|answer| (target_name(&survey.name, answer.target) + "_UUID", answer))
}

fn to_json(report @ Report { survey, .. }: &Report) -> Value {
    let usage =
        |[total, used, available]: Usage| json!({ "total": total, "used": used, "available": available });
    let targets = rows(survey).map(|(uuid, Answer { target, closed, health, .. })| {
        let (kind, index) = kind_and_index(*target);
        match health {
            Ok(health) => json!({ "uuid": uuid, "kind": kind, "index": index, "closed": closed, "usable": !report.is_left_out(*target), "bytes": usage(space(health)), "inodes": usage(inodes(health)) }),
            Err(error) => json!({ "uuid": uuid, "kind": kind, "index": index, "closed": closed, "error": error.to_string() }),
        }
    });
    let (bytes, inodes) = report.summary();
    let bytes = usage(bytes);
    let inodes = usage(inodes);
    json!({ "name": survey.name, "mounted_on": survey.place, "targets": targets.collect::<Vec<_>>(), "bytes": bytes, "inodes": inodes, "snapshot_bytes": survey.count("snapshot_bytes") })
}

fn print(report @ Report { survey, .. }: &Report, arguments: &Arguments) -> Result<()> {
    let (all_bytes, all_inodes) = report.summary();
    let (heads, usage, summary): (_, fn(&Health) -> Usage, _) =
        match (arguments.inodes, arguments.human_readable) {
            (true, _) => (["Inodes", "IUsed", "IFree", "IUse%"], inodes, all_inodes),
            (false, true) => (["bytes", "Used", "Available", "Use%"], space, all_bytes),
            (false, false) => (["1K-blocks", "Used", "Available", "Use%"], space, all_bytes),
        };
    let line = |name: &str, [total, used, free, share]: [&str; 4], place: &str| {
        say!("{name:<20} {total:>11} {used:>11} {free:>11} {share:>4} {place}")
    };
    let row = |name: &str, usage @ [_, used, free]: Usage, place: &str| {
        let share = format!("{}%", (u128::from(used) * 100).div_ceil(u128::from(used + free).max(1)));
        let [total, used, free] = usage.map(|count| match (arguments.inodes, arguments.human_readable) {
            (true, false) => count.to_string(),
            (true, true) => Size(count).rounded().replace(".0B", ""),
            (false, false) => (count >> 10).to_string(),
            (false, true) => Size(count).rounded(),
        });
        line(name, [&total, &used, &free, &share], place)
    };
    line("UUID", heads, "Mounted on")?;
    for (uuid, Answer { target, closed, health, .. }) in rows(survey) {
        // `N` is the mark that `lfs df` has for an OST that makes no objects.
        let (kind, index) = kind_and_index(*target);
        let mark = if *closed { " N" } else { "" };
        match health {
            Ok(health) => {
                row(&uuid, usage(health), &format!("{}[{}:{index}]{mark}", survey.place, kind.to_uppercase()))
            }
            Err(error) => say!("{uuid:<20}: {error}"),
        }?;
    }
    say!("")?;
    row("filesystem_summary:", summary, &survey.place)?;
    let left_out = survey.targets.iter().filter(|answer| report.is_left_out(answer.target)).count();
    if left_out > 0 {
        say!(
            "The summary leaves out what is free on {left_out} OSTs, which new files with the default layout do not use."
        )?;
    }
    survey.snapshot_note().map_or(Ok(()), |note| say!("{note}"))?;
    Ok(say!("")?)
}

pub(crate) async fn run(arguments: Arguments) -> Result<()> {
    let mut reports = Vec::new();
    for reach in Reach::all(&arguments.paths).await? {
        let mut survey = reach.survey().await?;
        let mut usable: Usable = reach.ask(question::Usable).await?;
        reach.leave().await;
        if let Some(pool) = &arguments.pool {
            let members = sheen_proto::pool::members(&survey.pools, bare_name(pool, &survey.name))?;
            survey
                .targets
                .retain(|answer| !matches!(answer.target, Target::Ost(ost) if !members.contains(&ost)));
            let open = survey.targets.iter().filter(|answer| !answer.closed);
            usable.osts = open
                .filter_map(|answer| if let Target::Ost(ost) = answer.target { Some(ost) } else { None })
                .collect();
            usable.stripes = usable.stripes.min(usable.osts.len());
        }
        reports.push(Report { survey, usable });
    }
    match arguments.json {
        true => output::json(&reports.iter().map(to_json).collect())?,
        false => reports.iter().try_for_each(|report| print(report, &arguments))?,
    }
    ensure!(
        reports.iter().flat_map(|report| rows(&report.survey)).all(|(_, answer)| answer.health.is_ok()),
        "the summary leaves out the targets that are down"
    );
    Ok(())
}
