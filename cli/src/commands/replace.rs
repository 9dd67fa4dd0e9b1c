//! `sheen replace`, and the steps that it shares with `sheen replica`.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use futures_util::future::join_all;
use sheen_cluster::ServerContext;
use sheen_hw::Env;
use sheen_hw::disk::{Device, FileDevice, OpenError};
use sheen_lnet::Lane;
use sheen_proto::map::DeviceId;
use sheen_proto::status::Condition;
use sheen_proto::{Call, Fid, Target, mds, mgs, oss};
use sheen_volume::{Refusal, Superblock};
use tokio::time::{Instant, sleep, timeout};

use crate::config::size::Size;
use crate::config::{NodeConfig, Slot};
use crate::output::{condition, say, text};
use crate::wiring::devices;

const POLL: Duration = Duration::from_millis(200);
/// A running server takes up a new device within this time.
const PICK_UP: Duration = Duration::from_secs(5);
/// The command stops following a resync that has shown no sign of life for this long.
const STALL: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
pub(crate) struct Arguments {
    #[arg(value_name = "NODE.toml")]
    config: PathBuf,
    /// A replica such as OST0002.1, to replace even if its device still holds it [default: each whose device is missing or blank]
    replica: Option<String>,
    /// Replace the named OST although it has no other replica; files with a stripe on it then give EIO there
    #[arg(long, requires = "replica")]
    lose_data: bool,
}

/// What a new device starts from.
pub(crate) struct Contents {
    /// What the other replicas will fill it with.
    used: Size,
    lost_below: Vec<Fid>,
}

/// The slot's device, unless its file is missing. A server that waits for a new one holds it for moments.
pub(crate) async fn open(slot: &Slot) -> Result<Option<FileDevice>, OpenError> {
    if !slot.path.exists() {
        return Ok(None);
    }
    if let Ok(device) = FileDevice::open(&slot.path) {
        return Ok(Some(device));
    }
    sleep(POLL / 2).await;
    FileDevice::open(&slot.path).map(Some)
}

/// Whether `device` is to be formatted.
fn is_due(node: &ServerContext, slot: &Slot, device: &FileDevice, named: bool) -> Result<bool> {
    match Superblock::read(device) {
        Ok(Superblock { label, .. }) => devices::check_label(&label, &node.identity, slot).map(|()| named),
        // A file may hold data anywhere.
        Err(Refusal::Blank) => Ok(named || !slot.path.is_file()),
        Err(Refusal::Unfinished) => Ok(true),
        Err(Refusal::Damaged) => Ok(named),
        Err(Refusal::Io(error)) => Err(error.into()),
        Err(refusal) => bail!("{refusal}; if nothing on it is needed, remove the file or zero the device"),
    }
}

/// The first object of each MDT that the OST's lost device cannot have held. `new` is the device at its path.
async fn give_up(
    node: &ServerContext,
    id: DeviceId,
    new: Option<&FileDevice>,
    lose_data: bool,
) -> Result<Vec<Fid>> {
    let remedy = if id.target == Target::Mgt { "; `sheen recover` rebuilds the MGT" } else { "" };
    ensure!(
        matches!(id.target, Target::Ost(_)),
        "it is the only copy, so nothing could fill a new device{remedy}"
    );
    ensure!(lose_data, "it is the only copy; to give up the data that it held, name it and add --lose-data");
    ensure!(
        node.cluster.replica_health(id.target, id.replica).await.is_err(),
        "it is still being served; stop its server first"
    );
    // A wrong number or a repeated run must not cost an OST that is only stopped.
    ensure!(
        new.is_none_or(|device| Superblock::read(device).is_err()),
        "that device still holds it; if nothing on it is needed, remove the file or zero the device"
    );
    let mut first = Vec::new();
    for &mdt in node.cluster.map().targets.keys().filter(|target| matches!(target, Target::Mdt(_))) {
        let asked = timeout(STALL, node.cluster.call(mdt, Lane::Normal, &mds::NextObject)).await;
        first.push(asked.with_context(|| format!("{mdt} does not answer"))??);
    }
    ensure!(!first.is_empty(), "the MGS knows of no MDT");
    Ok(first)
}

/// Fails unless the other replicas can fill a new device.
pub(crate) async fn to_copy(node: &ServerContext, id: DeviceId) -> Result<Contents> {
    let votes = node.cluster.map().targets.get(&id.target).map_or(0, |chain| chain.settled().count());
    let used = Size(node.cluster.check_others(id.target, id.replica, votes).await?.used_bytes);
    let Target::Ost(_) = id.target else { return Ok(Contents { used, lost_below: Vec::new() }) };
    let asked = timeout(STALL, node.cluster.call(id.target, Lane::Normal, &oss::Losses)).await;
    Ok(Contents { used, lost_below: asked.with_context(|| format!("{} does not answer", id.target))?? })
}

async fn replace(
    node: &ServerContext,
    slot: &Slot,
    device: Option<FileDevice>,
    lose_data: bool,
) -> Result<DeviceId> {
    let has_place = node.cluster.replicas(slot.id.target).any(|replica| replica == slot.id.replica);
    ensure!(has_place, "the cluster has no such replica; `sheen replica add` makes one");
    let replicas = if let Target::Ost(_) = slot.id.target { slot.id.replicas } else { DeviceId::LATECOMER };
    let id = DeviceId { volume: rand::random(), replicas, ..slot.id };
    let contents = match node.cluster.replicas(id.target).len() {
        1 => Contents { used: Size(0), lost_below: give_up(node, id, device.as_ref(), lose_data).await? },
        _ => to_copy(node, id).await?,
    };
    install(node, slot, device, id, contents, |nonce| mgs::Replace { nonce, device: id }).await.map(|()| id)
}

/// Formats the device once the MGS has taken the `order`, so that a server that finds it has a place for it.
pub(crate) async fn install<C: Call<Family = mgs::Request, Reply = ()>>(
    node: &ServerContext,
    slot: &Slot,
    device: Option<FileDevice>,
    id: DeviceId,
    Contents { used, lost_below }: Contents,
    order: impl FnOnce(u128) -> C,
) -> Result<()> {
    devices::check_no_loop(&slot.path)?;
    let device = device.map_or_else(|| devices::create(slot), Ok)?;
    let size = Size(device.size());
    ensure!(
        sheen_volume::holds(id.target, size.0, used.0),
        "a device of {} is too small for the {} in use",
        size.rounded(),
        used.rounded()
    );
    node.cluster.order(order).await?;
    devices::overwrite(&node.identity, id, lost_below, device)
}

/// Returns false if no server has the device.
pub(crate) async fn follow(node: &ServerContext, id: DeviceId, config: &str) -> Result<bool> {
    let served = node.cluster.map_where(|map| map.place_of(&id).is_some_and(|place| !place.nids.is_empty()));
    if timeout(PICK_UP, served).await.is_err() {
        say!("{id}: no server has taken it up; run `sheen serve {config}`")?;
        return Ok(false);
    }
    let mut shown = String::new();
    let mut alive = Instant::now();
    loop {
        match node.cluster.replica_health(id.target, id.replica).await.map(|health| health.condition) {
            Ok(Condition::InSync) => return Ok(say!("{id}: in sync").map(|()| true)?),
            Ok(now @ Condition::Resyncing { .. }) => {
                alive = Instant::now();
                if std::mem::replace(&mut shown, condition(&now)) != shown {
                    say!("{id}: {shown}")?;
                }
            }
            other if alive.elapsed() > STALL => {
                bail!(
                    "{id} is not resyncing: {}",
                    other.map_or_else(|error| error.to_string(), |now| condition(&now))
                )
            }
            _ => {}
        }
        sleep(POLL).await;
    }
}

pub(crate) async fn run(arguments: Arguments) -> Result<()> {
    let config = NodeConfig::load(&arguments.config)?;
    let name = text(&arguments.config);
    let wanted = arguments.replica.as_deref().map(|replica| replica.rsplit('-').next().unwrap_or(replica));
    let slots: Vec<_> = config
        .devices()
        .filter(|slot| wanted.is_none_or(|wanted| wanted.eq_ignore_ascii_case(&slot.id.to_string())))
        .collect();
    let all = config.devices().map(|slot| slot.id.to_string()).collect::<Vec<_>>().join(", ");
    ensure!(!slots.is_empty(), "{name} has no such replica, only {all}");
    let node = config.node(&Env::real())?;
    node.cluster.first_map().await.context("cannot reach the MGS; `sheen status` says what to do")??;
    let mut replaced = Vec::new();
    for slot in slots {
        let attempt = async {
            let device = match open(&slot).await {
                Err(OpenError::InUse) if wanted.is_none() => return Ok(None),
                device => device?,
            };
            match &device {
                Some(device) if !is_due(&node, &slot, device, wanted.is_some())? => Ok(None),
                _ => replace(&node, &slot, device, arguments.lose_data).await.map(Some),
            }
        };
        if let Some(id) =
            attempt.await.with_context(|| format!("cannot replace {} by {}", slot.id, text(&slot.path)))?
        {
            say!("{id}: {} formatted", text(&slot.path))?;
            replaced.push(id);
        }
    }
    ensure!(
        !replaced.is_empty(),
        "no device of {name} is missing or blank; to format one anew, name it: {all}"
    );
    join_all(replaced.into_iter().map(|id| follow(&node, id, &name)))
        .await
        .into_iter()
        .try_for_each(|outcome| outcome.map(drop))
}
