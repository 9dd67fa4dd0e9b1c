//! `sheen lfsck`: takes every MDT through the passes, and keeps how far it has got in a file on this host.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io::Write;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use futures_util::future::try_join_all;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use sheen_client::{MdtIndex, Target};
use sheen_fuse::control::question;
use sheen_proto::lfsck::{Damage, Finding, Order, Pass, Step};
use sheen_proto::{decode, encode};

use crate::output::{self, progress, say, text};
use crate::reach::Reach;
use crate::wiring::signals::Stop;

const VERSION: u32 = 1;
const SAVE_INTERVAL: Duration = Duration::from_secs(1);
/// What was checked longer ago than this is checked again.
const RESUME_WITHIN: Duration = Duration::from_hours(24);
/// A repair is followed by another round, until one finds nothing to repair.
const MAX_ROUNDS: u32 = 4;
/// Further findings are only counted.
const MAX_LISTED: usize = 10_000;

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// A mount point or a client.toml
    cluster: PathBuf,
    /// Repair what is found; without it, nothing is changed
    #[arg(long)]
    repair: bool,
    /// Start from the beginning, even if a run was interrupted
    #[arg(long)]
    restart: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

/// A run, as it is kept.
#[derive(Default, Serialize, Deserialize)]
struct Run {
    round: u32,
    pass: usize,
    /// Where each MDT that has begun the pass goes on, unless it is done.
    cursors: BTreeMap<MdtIndex, Option<Vec<u8>>>,
    checked: u64,
    /// Those that were repaired, and those of this round that were not.
    listed: Vec<Finding>,
    repaired: u64,
    repaired_before: u64,
    remaining: u64,
    /// Whether an object that a layout has may be labelled as another file's.
    mislabelled: bool,
}

impl Run {
    fn load(path: &std::path::Path) -> Option<Self> {
        let age =
            SystemTime::now().duration_since(path.metadata().ok()?.modified().ok()?).unwrap_or_default();
        let (version, run): (u32, Self) = decode(&std::fs::read(path).ok()?).ok()?;
        (version == VERSION && age < RESUME_WITHIN).then_some(run)
    }

    fn save(&self, path: &std::path::Path) -> std::io::Result<()> {
        let new = path.with_extension("new");
        path.parent().map_or(Ok(()), std::fs::create_dir_all)?;
        std::fs::write(&new, encode(&(VERSION, self))).and_then(|()| std::fs::rename(new, path))
    }

    fn absorb(&mut self, mdt: MdtIndex, step: Step) {
        self.checked += step.checked;
        self.cursors.insert(mdt, step.next);
        for finding in step.findings {
            *(if finding.repaired { &mut self.repaired } else { &mut self.remaining }) += 1;
            self.mislabelled |= finding.damage == Damage::MislabelledObject && !finding.repaired;
            if self.listed.len() < MAX_LISTED {
                self.listed.push(finding);
            }
        }
    }

    fn describe(&self) -> String {
        let round = if self.round > 0 { "checking the repairs, " } else { "" };
        let found = self.repaired + self.remaining;
        let pass =
            Pass::ALL.get(self.pass).map(|pass| format!("{pass:?}").to_lowercase()).unwrap_or_default();
        format!(
            "{round}pass {} of {} ({pass}): {} checked, {found} found",
            self.pass + 1,
            Pass::ALL.len(),
            self.checked
        )
    }
}

async fn check(reach: &Reach, mdts: &[MdtIndex], repair: bool, run: &RefCell<Run>) -> Result<()> {
    loop {
        let next = Pass::ALL.get(run.borrow().pass).copied();
        let Some(pass) = next else {
            let run = &mut *run.borrow_mut();
            if run.repaired == run.repaired_before {
                return Ok(());
            }
            run.listed.retain(|finding| finding.repaired);
            run.round += 1;
            run.pass = 0;
            run.remaining = 0;
            run.repaired_before = run.repaired;
            run.mislabelled = false;
            continue;
        };
        // A mislabelled object passes for an orphan, and must not be given to a second file.
        let repair = repair
            && run.borrow().round + 1 < MAX_ROUNDS
            && !(pass == Pass::Objects && run.borrow().mislabelled);
        let walk = async |&mdt: &MdtIndex| {
            let cursor = || run.borrow().cursors.get(&mdt).cloned().unwrap_or(Some(Vec::new()));
            while let Some(from) = cursor() {
                let step: sheen_client::Result<Step> =
                    reach.ask(question::Check { mdt, order: Order { pass, from, repair } }).await?;
                run.borrow_mut()
                    .absorb(mdt, step.with_context(|| format!("cannot check {}", Target::Mdt(mdt)))?);
                progress(&run.borrow().describe());
            }
            anyhow::Ok(())
        };
        try_join_all(mdts.iter().map(walk)).await?;
        progress("");
        let run = &mut *run.borrow_mut();
        let _ = writeln!(std::io::stderr(), "{}", run.describe());
        run.pass += 1;
        run.cursors.clear();
    }
}

async fn report(reach: &Reach, run: &Run, as_json: bool) -> Result<()> {
    let Run { checked, listed, repaired, remaining, .. } = run;
    let named = listed.iter().zip(reach.name_all(listed.iter().map(|finding| finding.fid)).await);
    if as_json {
        let one = |(Finding { damage, fid, detail, repaired }, paths): (&Finding, Vec<String>)| json!({ "kind": damage, "fid": fid.to_string(), "paths": paths, "detail": detail, "repaired": repaired });
        let findings: Value = named.map(one).collect();
        return Ok(output::json(
            &json!({ "clean": *remaining == 0, "checked": checked, "repaired": repaired, "remaining": remaining, "findings": findings }),
        )?);
    }
    for (Finding { fid, detail, repaired, .. }, paths) in named {
        let path = paths.first().map(|path| format!(" {path}")).unwrap_or_default();
        say!("{} {fid}{path}: {detail}", if *repaired { "Repaired" } else { "Found" })?;
    }
    let verdict = if *remaining == 0 {
        "The file system is clean.".into()
    } else {
        format!("Faults that remain: {remaining}.")
    };
    Ok(say!("Made {checked} checks and {repaired} repairs. {verdict}")?)
}

async fn check_all(reach: &Reach, arguments: &Arguments, stop: &mut Stop) -> Result<Run> {
    let survey = reach.survey().await?;
    let mut mdts = Vec::new();
    for answer in &survey.targets {
        answer
            .health
            .as_ref()
            .map_err(Clone::clone)
            .with_context(|| format!("{} must be up for a check", answer.name(&survey.name)))?;
        mdts.extend(if let Target::Mdt(mdt) = answer.target { Some(mdt) } else { None });
    }
    let born = reach.ask(question::Root).await??.btime;
    let folder = std::env::var_os("XDG_STATE_HOME")
        .map_or_else(|| std::env::home_dir().unwrap_or_default().join(".local/state"), PathBuf::from);
    let path = |kind| folder.join(format!("sheen/lfsck-{}-{}-{kind}", born.secs, born.nanos));
    if arguments.repair {
        reach.require_writable()?;
        // What an interrupted check has found is about to be out of date.
        let _ = std::fs::remove_file(path("check"));
    }
    let path = path(if arguments.repair { "repair" } else { "check" });
    let earlier = Run::load(&path).filter(|_| !arguments.restart);
    earlier.iter().for_each(|run| drop(writeln!(std::io::stderr(), "resuming at {}", run.describe())));
    let run = RefCell::new(earlier.unwrap_or_default());
    let keep = async {
        loop {
            tokio::time::sleep(SAVE_INTERVAL).await;
            let _ = run.borrow().save(&path);
        }
    };
    let outcome = tokio::select! {
        outcome = check(reach, &mdts, arguments.repair, &run) => outcome,
        () = stop.asked() => Err(anyhow::anyhow!("interrupted")),
        never = keep => never,
    };
    progress("");
    let run = run.into_inner();
    if let Err(error) = outcome {
        run.save(&path)
            .with_context(|| format!("{error:#}, and cannot keep the progress in {}", text(&path)))?;
        bail!("{error:#}; the same command goes on from here");
    }
    let _ = std::fs::remove_file(path);
    Ok(run)
}

pub(crate) async fn run(arguments: Arguments) -> Result<()> {
    let reach = Reach::new(&arguments.cluster).await?;
    let outcome = async {
        let run = check_all(&reach, &arguments, &mut Stop::listen()?).await?;
        report(&reach, &run, arguments.json).await?;
        let advice =
            if arguments.repair { "it cannot repair all of that" } else { "--repair repairs what it can" };
        ensure!(run.remaining == 0, "the file system is damaged; {advice}");
        Ok(())
    };
    let outcome = outcome.await;
    reach.leave().await;
    outcome
}
