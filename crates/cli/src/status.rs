//! `sheen status`.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use serde_json::json;

use crate::output::{self, kind_and_index, say, target_name};
use crate::reach::{Answer, Reach, Survey};
use crate::size::Size;

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// A mount point or a client.toml
    cluster: PathBuf,
    /// Print JSON, with every counter
    #[arg(long)]
    json: bool,
}

pub(crate) async fn run(arguments: Arguments) -> Result<()> {
    let survey = Reach::new(&arguments.cluster).await?.survey().await?;
    if arguments.json { print_json(&survey) } else { print_table(&survey) }?;
    let down = survey.targets.iter().filter(|answer| answer.health.is_err()).count();
    ensure!(down == 0, "{down} of {} targets are down", survey.targets.len());
    Ok(())
}

fn print_json(survey: &Survey) -> Result<()> {
    let targets = survey.targets.iter().map(|Answer { target, health, route }| {
        let (name, (kind, index)) = (target_name(&survey.name, *target), kind_and_index(*target));
        match health {
            Ok(health) => json!({
                "name": name, "kind": kind, "index": index, "state": "up",
                "total_bytes": health.total_bytes, "used_bytes": health.used_bytes, "available_bytes": health.available_bytes,
                "inodes": health.inodes, "free_inodes": health.free_inodes,
                "engine": health.engine, "sector_size": health.sector_size, "counters": health.counters,
                "network": route.network().map(|network| network.to_string()), "fallback": route.is_fallback(),
            }),
            Err(error) => json!({ "name": name, "kind": kind, "index": index, "state": "down", "error": error.to_string() }),
        }
    });
    Ok(output::json(&json!({ "name": survey.name, "targets": targets.collect::<Vec<_>>() }))?)
}

fn print_table(survey: &Survey) -> Result<()> {
    let width = survey.name.len() + "-OST0000".len();
    say!(
        "{:width$}  STATE NET  {:>8} {:>8} {:>9} {:>9}  DISK I/O",
        "TARGET",
        "USED",
        "SIZE",
        "BYTES IN",
        "BYTES OUT"
    )?;
    for Answer { target, health, route } in &survey.targets {
        let name = target_name(&survey.name, *target);
        match health {
            Ok(health) => {
                let counter = |names: [&str; 2]| {
                    names
                        .iter()
                        .find_map(|name| health.counters.get(*name))
                        .map_or("-".into(), |bytes| Size(*bytes).rounded())
                };
                let (received, sent) = (
                    counter(["data_written_bytes", "received_bytes"]),
                    counter(["data_read_bytes", "sent_bytes"]),
                );
                let (used, size) = (Size(health.used_bytes).rounded(), Size(health.total_bytes).rounded());
                let network = route.network().map_or("-".into(), |network| network.to_string());
                let fallback =
                    if route.is_fallback() { "  (fallback to TCP: `sheen net show` says why)" } else { "" };
                say!(
                    "{name:width$}  up    {network:4} {used:>8} {size:>8} {received:>9} {sent:>9}  O_DIRECT, {}{fallback}",
                    health.engine
                )?;
            }
            Err(error) => say!("{name:width$}  down  {error}")?,
        }
    }
    Ok(())
}
