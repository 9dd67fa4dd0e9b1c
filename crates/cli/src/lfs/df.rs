//! `sheen df`.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use sheen_client::{Health, Target};

use crate::output::{self, kind_and_index, say, target_name};
use crate::pool::bare_name;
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

/// Space is counted on the OSTs, and inodes on the MDTs.
fn summary(survey: &Survey, kind: &str, usage: fn(&Health) -> Usage) -> Usage {
    let counted = survey
        .targets
        .iter()
        .filter(|answer| kind_and_index(answer.target).0 == kind)
        .flat_map(|answer| &answer.health);
    counted.map(usage).fold([0; 3], |sum, usage| [0, 1, 2].map(|column| sum[column] + usage[column]))
}

fn rows(survey: &Survey) -> impl Iterator<Item = (String, &Answer)> {
    let targets = survey.targets.iter().filter(|answer| answer.target != Target::Mgt);
    targets.map(|answer| (target_name(&survey.name, answer.target) + "_UUID", answer))
}

fn to_json(survey: &Survey) -> Value {
    let usage =
        |[total, used, available]: Usage| json!({ "total": total, "used": used, "available": available });
    let targets = rows(survey).map(|(uuid, Answer { target, closed, health, .. })| {
        let (kind, index) = kind_and_index(*target);
        match health {
            Ok(health) => json!({ "uuid": uuid, "kind": kind, "index": index, "closed": closed, "bytes": usage(space(health)), "inodes": usage(inodes(health)) }),
            Err(error) => json!({ "uuid": uuid, "kind": kind, "index": index, "closed": closed, "error": error.to_string() }),
        }
    });
    let (bytes, inodes) = (usage(summary(survey, "ost", space)), usage(summary(survey, "mdt", inodes)));
    json!({ "name": survey.name, "mounted_on": survey.place, "targets": targets.collect::<Vec<_>>(), "bytes": bytes, "inodes": inodes, "snapshot_bytes": survey.count("snapshot_bytes") })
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
    for (uuid, Answer { target, closed, health, .. }) in rows(survey) {
        // `N` is the mark that `lfs df` has for an OST that makes no objects.
        let ((kind, index), mark) = (kind_and_index(*target), if *closed { " N" } else { "" });
        match health {
            Ok(health) => {
                row(&uuid, usage(health), &format!("{}[{}:{index}]{mark}", survey.place, kind.to_uppercase()))
            }
            Err(error) => say!("{uuid:<20}: {error}"),
        }?;
    }
    say!("")?;
    row("filesystem_summary:", summary(survey, summed, usage), &survey.place)?;
    survey.snapshot_note().map_or(Ok(()), |note| say!("{note}"))?;
    Ok(say!("")?)
}

pub(crate) async fn run(arguments: Arguments) -> Result<()> {
    let mut surveys = Vec::new();
    for reach in Reach::all(&arguments.paths).await? {
        let mut survey = reach.survey().await?;
        if let Some(pool) = &arguments.pool {
            let members = sheen_proto::pool::members(&survey.pools, bare_name(pool, &survey.name))?;
            survey
                .targets
                .retain(|answer| !matches!(answer.target, Target::Ost(ost) if !members.contains(&ost)));
        }
        surveys.push(survey);
    }
    match arguments.json {
        true => output::json(&surveys.iter().map(to_json).collect())?,
        false => surveys.iter().try_for_each(|survey| print(survey, &arguments))?,
    }
    ensure!(
        surveys.iter().flat_map(rows).all(|(_, answer)| answer.health.is_ok()),
        "the summary leaves out the targets that are down"
    );
    Ok(())
}
