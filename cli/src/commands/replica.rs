//! `sheen replica`. A command only orders a change and watches it: the servers carry it out.

use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use futures_util::future::join_all;
use sheen_cluster::ServerContext;
use sheen_fuse::control::{Order, question};
use sheen_hw::Env;
use sheen_hw::disk::{FileDevice, OpenError};
use sheen_proto::map::{Chain, DeviceId, Phase};
use sheen_proto::{MdtIndex, OstIndex, ReplicaIndex, Target, mgs};
use sheen_volume::{Refusal, Superblock};
use tokio::time::{Instant, sleep, timeout};

use crate::commands::replace;
use crate::config::{NodeConfig, Slot};
use crate::output::{say, text};
use crate::reach::Reach;
use crate::wiring::devices;

const POLL: Duration = Duration::from_millis(200);
/// How long a command waits for a replica to leave.
const PATIENCE: Duration = Duration::from_secs(60);

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Give targets one more replica, on this server's devices that have `joins = true` or whose replicas have been given up
    Add {
        #[arg(value_name = "NODE.toml")]
        config: PathBuf,
        /// Targets such as MGT or OST0002 [default: that of each device with `joins`]
        targets: Vec<Name>,
        /// Wipe a device that still holds a replica that has been given up
        #[arg(long)]
        force: bool,
    },
    /// Move replicas to this server's devices that have `joins = true`
    Move {
        #[arg(value_name = "NODE.toml")]
        config: PathBuf,
        /// The replicas to give up, such as OST0002.1; a target's name will do if it has one
        #[arg(required = true)]
        replicas: Vec<Name>,
    },
    /// Take replicas from their targets; this also cancels an `add` or a `move`
    Remove {
        /// A mount point or a client.toml
        cluster: PathBuf,
        /// Replicas such as MDT0000.2
        #[arg(required = true)]
        replicas: Vec<Name>,
    },
}

/// A target, or one of its replicas, as `sheen status` writes it.
#[derive(Clone, Copy)]
pub(crate) struct Name(pub(crate) Target, pub(crate) Option<ReplicaIndex>);

impl FromStr for Name {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parse = |bare: String| {
            let (target, replica) = match bare.split_once('.') {
                Some((target, replica)) => (target, Some(ReplicaIndex(replica.parse().ok()?))),
                None => (&*bare, None),
            };
            let index = |digits| u16::from_str_radix(digits, 16).ok();
            let target = match target.split_at_checked(3)? {
                ("MGT", "") => Target::Mgt,
                ("MDT", digits) => Target::Mdt(MdtIndex(index(digits)?)),
                ("OST", digits) => Target::Ost(OstIndex(index(digits)?)),
                _ => return None,
            };
            Some(Self(target, replica))
        };
        text.rsplit('-')
            .next()
            .map(str::to_ascii_uppercase)
            .and_then(parse)
            .ok_or("write a name such as OST0002.1 or MGT.0")
    }
}

/// The replica that a move to `new` gives up, unless an earlier run has seen it leave.
fn predecessor(chain: &Chain, new: DeviceId, named: Option<ReplicaIndex>) -> Result<Option<ReplicaIndex>> {
    let target = new.target;
    let phase = chain.get(new.replica).map(|place| place.phase);
    let others: Vec<_> = chain.iter().map(|(other, _)| other).filter(|other| *other != new.replica).collect();
    let old = match (named, &others[..]) {
        (Some(old), _) | (None, &[old]) => old,
        (None, []) => return Ok(None),
        (None, _) => bail!("{target} has several replicas; name one, such as {target}.{}", others[0].0),
    };
    match (phase, chain.get(old).map(|place| place.phase)) {
        (Some(Phase::Settled), None) => Ok(None),
        (_, None) => bail!("there is no {target}.{}", old.0),
        (Some(Phase::Settled), Some(Phase::Settled)) => {
            bail!("there is a {new} already; choose another `replica`")
        }
        _ => Ok(Some(old)),
    }
}

/// The volume on `device`, if an earlier run has formatted it. Otherwise it must hold nothing that is needed.
fn earlier_volume(
    node: &ServerContext,
    chain: &Chain,
    slot: &Slot,
    device: &FileDevice,
) -> Result<Option<u128>> {
    let is_written_file = slot.path.is_file() && !devices::has_no_data(&slot.path)?;
    let label = match Superblock::read(device) {
        Ok(Superblock { label, .. }) => label,
        Err(Refusal::Blank) if is_written_file => {
            bail!("the file holds data; if none of it is needed, `sheen format --force` wipes it")
        }
        Err(Refusal::Blank | Refusal::Unfinished) => return Ok(None),
        Err(Refusal::Io(error)) => return Err(error.into()),
        Err(refusal) => bail!("{refusal}; if nothing on it is needed, `sheen format --force` wipes it"),
    };
    let is_placed = chain.iter().any(|(_, place)| place.volume == Some(label.device.volume));
    if (label.cluster, label.device.target) == (node.identity.id, slot.id.target) && !is_placed {
        return Ok(None);
    }
    devices::check_label(&label, &node.identity, slot).map(|()| Some(label.device.volume))
}

/// Gives the slot's device its place, unless it has it. With `moved`, it succeeds that replica.
async fn begin(
    node: &ServerContext,
    slot: &Slot,
    moved: Option<Name>,
) -> Result<(DeviceId, Option<ReplicaIndex>)> {
    let map = node.cluster.map();
    let target = slot.id.target;
    let chain = map
        .targets
        .get(&target)
        .with_context(|| format!("there is no {target}; a new target needs no `joins`"))?;
    let succeeds = moved.map_or(Ok(None), |Name(_, named)| predecessor(chain, slot.id, named))?;
    let place = chain.get(slot.id.replica);
    let (device, volume) = match replace::open(slot).await {
        Err(OpenError::InUse) if place.is_some() => (None, place.and_then(|place| place.volume)),
        opened => match opened? {
            Some(device) => {
                earlier_volume(node, chain, slot, &device).map(|volume| (Some(device), volume))?
            }
            None => (None, None),
        },
    };
    if let (Some(volume), Some(place)) = (volume, place) {
        ensure!(
            [Phase::Settled, Phase::Joining { succeeds }].contains(&place.phase),
            "another change of it is under way; `sheen replica remove` cancels that"
        );
        return Ok((DeviceId { volume, ..slot.id }, succeeds));
    }
    let id = DeviceId { volume: rand::random(), ..slot.id };
    let contents = replace::to_copy(node, id).await?;
    replace::install(node, slot, device, id, contents, |nonce| mgs::Join { nonce, device: id, succeeds })
        .await?;
    say!("{id}: {} formatted", text(&slot.path))?;
    Ok((id, succeeds))
}

async fn follow(
    node: &ServerContext,
    id: DeviceId,
    succeeds: Option<ReplicaIndex>,
    config: &str,
) -> Result<()> {
    let (true, Some(old)) = (replace::follow(node, id, config).await?, succeeds) else { return Ok(()) };
    let gone = node
        .cluster
        .map_where(|map| map.targets.get(&id.target).is_none_or(|chain| chain.get(old).is_none()));
    timeout(PATIENCE, gone).await.map_err(|_| still_leaving(id.target, old))?;
    Ok(say!("{}.{}: removed", id.target, old.0)?)
}

fn still_leaving(target: Target, replica: ReplicaIndex) -> anyhow::Error {
    anyhow!(
        "{target}.{} has not left yet, and will once the others can do without it; see `sheen status`",
        replica.0
    )
}

/// What a recovery went on without may be on the device of a replica that it gave up.
async fn check_not_given_up(node: &ServerContext, slot: &Slot) -> Result<()> {
    if let Ok(Some(device)) = replace::open(slot).await
        && let Ok(Superblock { label, .. }) = Superblock::read(&device)
        && node.cluster.order(|_| mgs::WasGivenUp { volume: label.device.volume }).await?
    {
        bail!(
            "{} still holds {}, and may have changes that no other replica has; `sheen replica add --force` wipes it",
            text(&slot.path),
            label.device
        );
    }
    Ok(())
}

async fn join(path: &Path, names: Vec<Name>, moving: bool, force: bool) -> Result<()> {
    let config = NodeConfig::load(path)?;
    let file = text(path);
    let joiners = || config.devices().filter(|slot| slot.id.replicas == DeviceId::LATECOMER);
    let names =
        if names.is_empty() { joiners().map(|slot| Name(slot.id.target, None)).collect() } else { names };
    ensure!(
        !names.is_empty(),
        "no entry of {file} has `joins = true`; to bring back a replica that has been given up, name its target"
    );
    let node = config.node(&Env::real())?;
    let has_founders = |Name(target, _): &Name| {
        config.devices().any(|slot| slot.id.target == *target && slot.id.replicas != DeviceId::LATECOMER)
    };
    if !moving && names.iter().any(has_founders) {
        node.cluster.first_map().await.context("cannot reach the MGS")??;
    }
    // An entry whose replica has been given up, as by `sheen recover`, serves as it is.
    let has_left = |slot: &Slot| {
        node.cluster.map().targets.get(&slot.id.target).is_some_and(|chain| {
            chain.get(slot.id.replica).is_none_or(|place| matches!(place.phase, Phase::Joining { .. }))
        })
    };
    let returners = || {
        config
            .devices()
            .filter(has_left)
            .map(|slot| Slot { id: DeviceId { replicas: DeviceId::LATECOMER, ..slot.id }, ..slot })
    };
    let mut work: Vec<(Slot, _)> = Vec::new();
    for name @ Name(target, replica) in names {
        let slot = joiners().chain(returners()).find(|slot| slot.id.target == target);
        let slot = slot.with_context(|| format!("{file} has no entry for {target} with `joins = true`"))?;
        ensure!(
            moving || replica.is_none_or(|replica| replica == slot.id.replica),
            "the entry in {file} is {}",
            slot.id
        );
        ensure!(
            !moving || replica != Some(slot.id.replica),
            "a replica that moves needs a new number; change `replica` in {file}"
        );
        ensure!(work.iter().all(|(other, _)| other.id != slot.id), "{target} is named twice");
        work.push((slot, moving.then_some(name)));
    }
    let mut begun = Vec::new();
    node.cluster.first_map().await.context("cannot reach the MGS")??;
    for (slot, _) in work.iter().filter(|_| !force) {
        check_not_given_up(&node, slot).await?;
    }
    for (slot, moved) in work {
        let outcome = begin(&node, &slot, moved).await;
        begun.push(outcome.with_context(|| format!("cannot make {} {}", text(&slot.path), slot.id))?);
    }
    join_all(begun.into_iter().map(|(id, succeeds)| follow(&node, id, succeeds, &file)))
        .await
        .into_iter()
        .collect()
}

async fn remove(cluster: &Path, names: Vec<Name>) -> Result<()> {
    let numbered = |Name(target, replica)| {
        replica
            .map(|replica| (target, replica))
            .with_context(|| format!("name a replica of {target}, such as {target}.1"))
    };
    let replicas = names.into_iter().map(numbered).collect::<Result<Vec<_>>>()?;
    let reach = Reach::new(cluster).await?;
    for (target, replica) in replicas {
        let name = format!("{target}.{}", replica.0);
        let began = Instant::now();
        reach
            .order(Order::RemoveReplica(target, replica))
            .await
            .with_context(|| format!("cannot remove {name}"))?;
        loop {
            // That brings the map up to date.
            reach.ask(question::Targets).await?;
            if reach.ask(question::Replicas { target }).await?.iter().all(|(other, _)| *other != replica) {
                break;
            }
            ensure!(began.elapsed() < PATIENCE, still_leaving(target, replica));
            sleep(POLL).await;
        }
        say!("{name}: removed")?;
    }
    Ok(())
}

pub(crate) async fn run(command: Command) -> Result<()> {
    match command {
        Command::Add { config, targets, force } => join(&config, targets, false, force).await,
        Command::Move { config, replicas } => join(&config, replicas, true, false).await,
        Command::Remove { cluster, replicas } => remove(&cluster, replicas).await,
    }
}
