//! `sheen status`.

mod notes;

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use serde_json::json;
use sheen_client::gateway::ConfigExt;
use sheen_client::{Condition, Config, Fid, Health, Target};
use tokio::time::{Instant, sleep};

use crate::config::size::Size;
use crate::output::{self, condition, kind_and_index, say};
use crate::reach::{Answer, Reach, Survey};

/// With `--wait`, all must be well twice, this far apart: a replica that returns starts a new term for the others too.
const POLL: Duration = Duration::from_millis(250);
/// `--wait` waits no longer for a new target whose other servers have yet to be restarted.
const FORMING_TIME: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// A mount point or a client.toml
    cluster: PathBuf,
    /// Print JSON, with every counter
    #[arg(long)]
    json: bool,
    /// First wait for up to this long until all are up and in sync, and none is being added, moved or removed
    #[arg(long, value_name = "TIME", num_args = 0..=1, require_equals = true, default_missing_value = "10m")]
    #[arg(value_parser = crate::config::duration::parse)]
    wait: Option<Duration>,
}

pub(crate) async fn run(arguments: Arguments) -> Result<()> {
    let began = Instant::now();
    let mut was_well = false;
    let may_wait = || arguments.wait.is_some_and(|patience| began.elapsed() < patience);
    let reach = Reach::with(&arguments.cluster, Config::even_without_mgs).await?;
    let mut has_mgs_since = None;
    loop {
        let survey = reach.survey_replicas().await?;
        has_mgs_since = has_mgs_since.or((!survey.name.is_empty()).then(Instant::now));
        let is_patient =
            arguments.wait.is_some() && has_mgs_since.is_some_and(|since| since.elapsed() > FORMING_TIME);
        let verdict = judge(&survey, &if is_patient { additions(&survey) } else { BTreeSet::new() });
        if (std::mem::replace(&mut was_well, verdict.is_ok()) && was_well) || !may_wait() {
            let notes = notes::of(&survey, &reach);
            if arguments.json { print_json(&survey, &notes) } else { print_table(&survey, &notes) }?;
            return verdict;
        }
        sleep(POLL).await;
    }
}

/// The targets that are being added to a file system that works without them: some of their replicas are yet to be started.
fn additions(survey: &Survey) -> BTreeSet<Target> {
    let forming: BTreeSet<_> = survey.unstarted.iter().map(|(target, _)| *target).collect();
    let formed =
        || survey.targets.iter().map(|answer| answer.target).filter(|target| !forming.contains(target));
    let works = [Target::Mgt, Target::Mdt(Fid::ROOT.mdt())]
        .iter()
        .all(|needed| formed().any(|target| target == *needed))
        && formed().any(|target| matches!(target, Target::Ost(_)));
    if works { forming } else { BTreeSet::new() }
}

fn judge(survey: &Survey, excused: &BTreeSet<Target>) -> Result<()> {
    let fault = survey.targets.iter().find_map(|answer| answer.health.as_ref().err());
    let cause = fault.map(|error| format!(" ({error})")).unwrap_or_default();
    ensure!(!survey.name.is_empty(), "cannot reach the file system: no member of the MGT leads{cause}");
    let judged = || survey.targets.iter().filter(|answer| !excused.contains(&answer.target));
    let all = judged().count();
    let up = judged().flat_map(|answer| &answer.health);
    let down = all - up.clone().count();
    let behind = up.filter(|health| health.condition != Condition::InSync).count();
    let what =
        if survey.targets.iter().any(|answer| answer.replica.is_some()) { "replicas" } else { "targets" };
    ensure!(down == 0, "{down} of {all} {what} are down");
    ensure!(behind == 0, "{behind} of {all} {what} are not in sync");
    notes::lacking_kind(survey).map_or(Ok(()), |kind| Err(anyhow!("the file system has no {kind}")))
}

fn role_and_state(health: &Health) -> (String, &'static str) {
    let state = match health.condition {
        Condition::InSync => "up",
        Condition::Resyncing { .. } => "resyncing",
        _ => "waiting",
    };
    (format!("{:?}", health.role).to_lowercase(), state)
}

fn print_json(survey: &Survey, notes: &[String]) -> Result<()> {
    let targets = survey.targets.iter().map(|answer @ Answer { target, replica, closed, health, route }| {
        let name = answer.name(&survey.name);
        let (kind, index) = kind_and_index(*target);
        let replica = replica.unwrap_or(0);
        let health = match health {
            Ok(health) => health,
            Err(error) => return json!({ "name": name, "kind": kind, "index": index, "replica": replica, "closed": closed, "state": "down", "error": error.to_string() }),
        };
        let (role, state) = role_and_state(health);
        let mut row = json!({
            "name": name, "kind": kind, "index": index, "replica": replica, "closed": closed, "role": role, "state": state,
            "total_bytes": health.total_bytes, "used_bytes": health.used_bytes, "available_bytes": health.available_bytes,
            "inodes": health.inodes, "free_inodes": health.free_inodes,
            "engine": health.engine, "sector_size": health.sector_size, "counters": health.counters,
            "network": route.network().map(|network| network.to_string()), "fallback": route.is_fallback(),
        });
        match &health.condition {
            Condition::Resyncing { percent } => row["resync_percent"] = (*percent).into(),
            Condition::Waiting(cause) => row["error"] = cause.as_str().into(),
            _ => {}
        }
        row
    });
    Ok(output::json(
        &json!({ "name": survey.name, "snapshot_bytes": survey.count("snapshot_bytes"), "targets": targets.collect::<Vec<_>>(), "notes": notes }),
    )?)
}

fn print_table(survey: &Survey, notes: &[String]) -> Result<()> {
    let width = survey.targets.iter().map(|answer| answer.name(&survey.name).len()).max().unwrap_or(0);
    say!(
        "{:width$}  ROLE     STATE NET  {:>8} {:>8} {:>9} {:>9}  DISK I/O",
        "TARGET",
        "USED",
        "SIZE",
        "BYTES IN",
        "BYTES OUT"
    )?;
    for answer @ Answer { health, route, closed, .. } in &survey.targets {
        let name = answer.name(&survey.name);
        let (role, state) = health.as_ref().map_or(("-".into(), "down"), role_and_state);
        match health {
            Ok(Health { condition: now @ Condition::Resyncing { .. }, .. }) => {
                say!("{name:width$}  {role:8} {}", condition(now))?
            }
            Ok(Health { condition: Condition::Waiting(cause), .. }) => {
                say!("{name:width$}  {role:8} {state}: {cause}")?
            }
            Ok(health) => {
                let counter = |names: [&str; 2]| {
                    names
                        .iter()
                        .find_map(|name| health.counters.get(*name))
                        .map_or("-".into(), |bytes| Size(*bytes).rounded())
                };
                let received = counter(["data_written_bytes", "received_bytes"]);
                let sent = counter(["data_read_bytes", "sent_bytes"]);
                let used = Size(health.used_bytes).rounded();
                let size = Size(health.total_bytes).rounded();
                let network = route.network().map_or("-".into(), |network| network.to_string());
                let fallback =
                    if route.is_fallback() { "  (fallback to TCP: `sheen net show` says why)" } else { "" };
                let closed = if *closed { "  (closed to new files)" } else { "" };
                say!(
                    "{name:width$}  {role:8} {state:5} {network:4} {used:>8} {size:>8} {received:>9} {sent:>9}  O_DIRECT, {}{fallback}{closed}",
                    health.engine
                )?;
            }
            Err(error) => say!("{name:width$}  {role:8} {state:5} {error}")?,
        }
    }
    Ok(survey.snapshot_note().iter().chain(notes).try_for_each(|note| say!("{note}"))?)
}
