//! `sheen df`.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use sheen_client::{Health, Target};

use super::refuse;
use crate::output::{self, kind_and_index, say, target_name};
use crate::reach::{Answer, Reach, Survey};
use crate::size::Size;

#[derive(clap::Args)]
#[command(disable_help_flag = true)]
pub(crate) struct Arguments {
    /// Print sizes such as 3.7G
    #[arg(short, long)]
    human_readable: bool,
    /// Count inodes and objects instead of space
    #[arg(short, long)]
    inodes: bool,
    #[arg(short, long, hide = true)]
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

/// Space is counted on the OSTs, and inodes on the MDTs.
fn summary(survey: &Survey, kind: &str, usage: fn(&Health) -> Usage) -> Usage {
    let counted = survey
        .targets
        .iter()
        .filter(|answer| kind_and_index(answer.target).0 == kind)
        .flat_map(|answer| &answer.health);
    counted.map(usage).fold([0; 3], |sum, usage| [0, 1, 2].map(|column| sum[column] + usage[column]))
}

fn rows(survey: &Survey) -> impl Iterator<Item = (Target, String, &sheen_client::Result<Health>)> {
    let targets = survey.targets.iter().filter(|answer| answer.target != Target::Mgt);
    targets
        .map(|Answer { target, health, .. }| (*target, target_name(&survey.name, *target) + "_UUID", health))
}

fn to_json(survey: &Survey) -> Value {
    let usage =
        |[total, used, available]: Usage| json!({ "total": total, "used": used, "available": available });
    let targets = rows(survey).map(|(target, uuid, health)| {
        let (kind, index) = kind_and_index(target);
        match health {
            Ok(health) => json!({ "uuid": uuid, "kind": kind, "index": index, "bytes": usage(space(health)), "inodes": usage(inodes(health)) }),
            Err(error) => json!({ "uuid": uuid, "kind": kind, "index": index, "error": error.to_string() }),
        }
    });
    let (bytes, inodes) = (usage(summary(survey, "ost", space)), usage(summary(survey, "mdt", inodes)));
    json!({ "name": survey.name, "mounted_on": survey.place, "targets": targets.collect::<Vec<_>>(), "bytes": bytes, "inodes": inodes })
}

fn print(survey: &Survey, arguments: &Arguments) -> Result<()> {
    let (heads, usage, summed): (_, fn(&Health) -> Usage, _) =
        match (arguments.inodes, arguments.human_readable) {
            (true, _) => (["Inodes", "IUsed", "IFree", "IUse%"], inodes, "mdt"),
            (false, true) => (["bytes", "Used", "Available", "Use%"], space, "ost"),
            (false, false) => (["1K-blocks", "Used", "Available", "Use%"], space, "ost"),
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
    for (target, uuid, health) in rows(survey) {
        let (kind, index) = kind_and_index(target);
        match health {
            Ok(health) => {
                row(&uuid, usage(health), &format!("{}[{}:{index}]", survey.place, kind.to_uppercase()))
            }
            Err(error) => say!("{uuid:<20}: {error}"),
        }?;
    }
    say!()?;
    row("filesystem_summary:", summary(survey, summed, usage), &survey.place)?;
    Ok(say!()?)
}

pub(crate) async fn run(arguments: Arguments) -> Result<()> {
    refuse("-p/--pool", arguments.pool.as_ref())?;
    let mut surveys = Vec::new();
    for reach in Reach::all(&arguments.paths).await? {
        surveys.push(reach.survey().await?);
    }
    match arguments.json {
        true => output::json(&surveys.iter().map(to_json).collect())?,
        false => surveys.iter().try_for_each(|survey| print(survey, &arguments))?,
    }
    ensure!(
        surveys.iter().flat_map(rows).all(|(.., health)| health.is_ok()),
        "the summary leaves out the targets that are down"
    );
    Ok(())
}
