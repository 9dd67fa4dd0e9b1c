//! What the state of a target's replicas means, and which command comes next.

use sheen_client::admin::ClientAdmin;
use sheen_client::gateway::ConfigExt;
use sheen_client::{Condition, Role, Target};
use sheen_fuse::control;
use sheen_proto::ReplicaIndex;

use crate::config::NodeConfig;
use crate::output::text;
use crate::reach::{Answer, Reach, Survey};

/// The replicas of one target.
struct Replicas<'a> {
    target: Target,
    all: &'a [Answer],
    survey: &'a Survey,
}

fn index(answer: &Answer) -> ReplicaIndex {
    ReplicaIndex(answer.replica.unwrap_or(0))
}

fn names<'a>(answers: impl IntoIterator<Item = &'a Answer>) -> String {
    answers.into_iter().map(|answer| answer.name("")).collect::<Vec<_>>().join(", ")
}

fn is_in_sync(answer: &&Answer) -> bool {
    answer.health.as_ref().is_ok_and(|health| health.condition == Condition::InSync)
}

impl Replicas<'_> {
    fn note(&self) -> Option<String> {
        let is_unstarted = |answer: &&Answer| self.survey.unstarted.contains(&(self.target, index(answer)));
        let unstarted = names(self.all.iter().filter(is_unstarted));
        match self.target {
            target if !unstarted.is_empty() => Some(format!(
                "{target} is being added, and still needs {unstarted}. Run `sheen format` there, and start or restart the server."
            )),
            Target::Ost(_) => self.of_chain(),
            Target::Mgt | Target::Mdt(_) => self.of_group(),
        }
    }

    fn of_group(&self) -> Option<String> {
        let target = self.target;
        let is_voter =
            |answer: &&Answer| !answer.health.as_ref().is_ok_and(|health| health.role == Role::Joining);
        let (reached, missed): (Vec<_>, Vec<_>) =
            self.all.iter().filter(is_voter).partition(|answer| answer.health.is_ok());
        let voters = reached.len() + missed.len();
        let missed = names(missed);
        let majority = voters / 2 + 1;
        Some(match reached.first() {
            None if missed.is_empty() => return None,
            None if target == Target::Mgt => format!(
                "No member of the MGT answers: {missed}. Start their servers. If no majority of their devices is left, \
                 run `sheen recover NODE.toml MGT` for one that is, or for any if none is."
            ),
            None if voters == 1 => return None,
            None => format!(
                "No member of {target} answers: {missed}. Start their servers. If no majority of their devices is left, \
                 run `sheen recover NODE.toml {target}` for one that is."
            ),
            Some(only) if voters == 1 && !is_in_sync(only) => format!(
                "{} is the only member, and does not lead yet. If `sheen recover NODE.toml {target}` was interrupted, \
                 stop its server, and run that again.",
                only.name("")
            ),
            Some(survivor) if reached.len() < majority && !reached.iter().any(is_in_sync) => format!(
                "{target} has no majority: of its {voters} members this reached {}, and not {missed}. Start their servers. \
                 If their devices are lost, stop the server of {}, and run `sheen recover NODE.toml {target}` there.",
                names(reached.iter().copied()),
                survivor.name("")
            ),
            Some(_) if reached.len() == majority && !missed.is_empty() => format!(
                "{target} has no redundancy: it stops if one more member does. Start the server of {missed}, \
                 or run `sheen replace` there."
            ),
            Some(_) => return None,
        })
    }

    fn of_chain(&self) -> Option<String> {
        let target = self.target;
        let (stale, chain): (Vec<_>, Vec<_>) =
            self.all.iter().partition(|answer| self.survey.stale.contains(&(target, index(answer))));
        let running: Vec<_> = chain.iter().copied().filter(|answer| answer.health.is_ok()).collect();
        let needed =
            running.iter().find_map(|answer| answer.health.as_ref().ok()?.counters.get("min_replicas"));
        let needed = needed.map_or(1, |needed| usize::try_from(*needed).unwrap_or(usize::MAX));
        let waits = match running.len() < needed {
            true => format!(" Writes to it wait, since `min_replicas` is {needed}."),
            false => String::new(),
        };
        Some(match (&running[..], stale.first()) {
            ([survivor, ..], _)
                if running.len() < chain.len() && self.survey.unconfirmed.contains(&target) =>
            {
                format!(
                    "{target} waits for {}, which may have gone on alone before the MGT was recovered. Start the servers. If the \
                 devices are lost, stop the server of {}, and run `sheen recover NODE.toml {target}` there.",
                    names(chain.iter().copied().filter(|answer| answer.health.is_err())),
                    survivor.name("")
                )
            }
            ([], Some(candidate)) => format!(
                "No replica of {target} that is in sync answers{}{}. Start their servers. If their devices are lost, stop the \
                 server of {}, which is stale, and run `sheen recover NODE.toml {target}` there.",
                if chain.is_empty() { "" } else { ": " },
                names(chain),
                stale.iter().find(|answer| answer.health.is_ok()).unwrap_or(candidate).name("")
            ),
            ([only], _) if self.all.len() > 1 => format!(
                "{target} has no redundancy: only {} is in sync.{waits} Start the other servers, or run `sheen replace` there.",
                only.name("")
            ),
            ([_, ..], _) if !waits.is_empty() => format!("{target} has too few replicas in sync.{waits}"),
            _ => return None,
        })
    }
}

/// The kind of target that the file system has none of.
pub(super) fn lacking_kind(survey: &Survey) -> Option<&'static str> {
    let has = |is_kind: fn(&Target) -> bool| survey.targets.iter().any(|answer| is_kind(&answer.target));
    let kinds = [
        ("MDT", has(|target| matches!(target, Target::Mdt(_)))),
        ("OST", has(|target| matches!(target, Target::Ost(_)))),
    ];
    kinds.into_iter().find(|(_, present)| !present && !survey.name.is_empty()).map(|(kind, _)| kind)
}

/// The devices that are down and missing, of the servers whose configurations lie beside the client's.
fn missing_devices(survey: &Survey, reach: &Reach) -> Option<Vec<String>> {
    let path = match reach {
        Reach::Mount(mount) => control::config_path(mount).ok()?,
        Reach::Library(client) => client.config_path()?.into(),
    };
    let (mgs, ..) = sheen_client::Config::load(&path).ok()?.parts();
    let mut notes = Vec::new();
    for (file, config) in NodeConfig::beside(&path).into_iter().filter(|(_, config)| config.mgs == mgs) {
        for slot in config.devices().filter(|slot| !slot.path.exists()) {
            let is_its =
                |answer: &&Answer| (answer.target, index(answer)) == (slot.id.target, slot.id.replica);
            if survey
                .targets
                .iter()
                .find(is_its)
                .map_or(survey.name.is_empty(), |answer| answer.health.is_err())
            {
                notes.push(format!(
                    "The device of {} is missing: {}, in {}.",
                    slot.id,
                    text(&slot.path),
                    text(&file)
                ));
            }
        }
    }
    Some(notes)
}

pub(super) fn of(survey: &Survey, reach: &Reach) -> Vec<String> {
    let targets = survey.targets.chunk_by(|one, next| one.target == next.target);
    let mut notes: Vec<_> =
        targets.filter_map(|all| Replicas { target: all[0].target, all, survey }.note()).collect();
    if survey.targets.iter().any(|answer| answer.health.is_err()) {
        notes.extend(missing_devices(survey, reach).into_iter().flatten());
    }
    notes.extend(lacking_kind(survey).map(|kind| {
        format!("No {kind} has registered. Start its server. If the MGT was formatted anew, stop the MGS, and run `sheen recover NODE.toml MGT`.")
    }));
    notes
}
