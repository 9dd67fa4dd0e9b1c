//! How a target's replicas come and go in the map. No I/O.
//!
//! A replica counts as a copy only while it is settled, and one that is moved stays settled until its successor is.
//! A caller discards the chain if a change fails.

use sheen_proto::map::{Chain, ClusterMap, DeviceId, Phase, REPLICA_INDEXES, Replica};
use sheen_proto::mgs::Reshape;
use sheen_proto::{Error, ReplicaIndex, Result, Target};

/// With those that are joining or leaving.
const MAX_PLACES: usize = 7;

/// The chain, with its next version.
pub(super) fn next_chain(map: &mut ClusterMap, target: Target) -> Result<&mut Chain> {
    let chain =
        map.targets.get_mut(&target).ok_or_else(|| Error::invalid(format!("there is no {target}")))?;
    chain.version += 1;
    Ok(chain)
}

fn place(chain: &mut Chain, target: Target, replica: ReplicaIndex) -> Result<&mut Replica> {
    chain
        .replicas
        .get_mut(&replica)
        .ok_or_else(|| Error::invalid(format!("there is no {target}.{}", replica.0)))
}

/// A target keeps the replicas that it is formed with until all have been there.
fn check_formed(chain: &Chain, target: Target) -> Result<()> {
    match chain.iter().find(|(_, place)| place.volume.is_none()) {
        Some((absent, _)) => Err(Error::invalid(format!("{target}.{} has never been started", absent.0))),
        None => Ok(()),
    }
}

pub(super) fn register(
    map: &mut ClusterMap,
    device: DeviceId,
    nids: Vec<String>,
    version: u64,
) -> Result<()> {
    let first = !map.targets.contains_key(&device.target);
    let chain = map.targets.entry(device.target).or_insert_with(|| Chain {
        replicas: (0..device.replicas).map(|index| (ReplicaIndex(index), Replica::default())).collect(),
        ..Chain::default()
    });
    if version > chain.version || chain.replicas.is_empty() {
        return Err(Error::invalid(format!(
            "{device} knows of a newer map than the MGS does: the MGT is a stale copy, or is new"
        )));
    }
    chain.version += 1;
    let count = chain.replicas.len();
    let place = chain.replicas.get_mut(&device.replica);
    let place = place
        .filter(|place| place.volume.is_some() || count == usize::from(device.replicas))
        .ok_or_else(|| {
            Error::invalid(format!(
                "{device} has no place among the {count} replicas of {}; `sheen replica add` makes one",
                device.target
            ))
        })?;
    // Serving an empty device in place of the real one would turn its data into holes.
    if *place.volume.get_or_insert(device.volume) != device.volume {
        let remedy = match device.target {
            _ if count > 1 => "; name it to `sheen replace` to format it anew",
            Target::Ost(_) => "; if that is lost, `sheen replace --lose-data` gives up what it held",
            _ => "",
        };
        return Err(Error::invalid(format!("{device} already lives on another device{remedy}")));
    }
    place.nids = nids;
    place.in_sync = place.in_sync || first;
    Ok(())
}

/// Returns the volume that has lost its place, if one has.
pub(super) fn reshape(
    chain: &mut Chain,
    target: Target,
    replica: ReplicaIndex,
    change: Reshape,
) -> Result<Option<u128>> {
    let changed = place(chain, target, replica)?;
    match (change, changed.phase, changed.volume) {
        (Reshape::Forget, Phase::Leaving, volume) => return Ok(chain.replicas.remove(&replica).and(volume)),
        (Reshape::Forget, ..) | (_, Phase::Leaving, _) | (.., None) => {
            return Err(Error::invalid("the replica is in no state for that"));
        }
        (Reshape::Drop | Reshape::Distrust, ..) => changed.in_sync = false,
        (Reshape::Promote, phase, _) => {
            changed.in_sync = true;
            changed.phase = Phase::Settled;
            // In the same step, since a chain has at most three links.
            if let Phase::Joining { succeeds: Some(old) } = phase {
                let old = place(chain, target, old)?;
                old.in_sync = false;
                old.phase = Phase::Leaving;
            }
        }
    }
    chain.in_sync().next().map(|_| None).ok_or(Error::invalid("it is the last replica that is in sync"))
}

pub(super) fn join(chain: &mut Chain, device: DeviceId, succeeds: Option<ReplicaIndex>) -> Result<()> {
    let target = device.target;
    let phase = Phase::Joining { succeeds };
    let refuse = |cause: String| Err(Error::invalid(cause));
    check_formed(chain, target)?;
    // A command that was interrupted before it formatted its device has left a place that nothing will take.
    let is_abandoned =
        |place: &Replica| matches!(place.phase, Phase::Joining { .. }) && place.nids.is_empty();
    if chain.replicas.remove(&device.replica).is_some_and(|place| !is_abandoned(&place)) {
        return refuse(format!("there is a {device} already; choose another `replica`"));
    }
    if device.replica.0 >= REPLICA_INDEXES {
        return refuse(format!("the number of a replica must be below {REPLICA_INDEXES}"));
    }
    if chain.replicas.len() >= MAX_PLACES {
        return refuse(format!("too many replicas of {target} are joining or leaving; wait for them"));
    }
    let [.., most] = target.replica_counts();
    let rivals = chain.iter().filter(|(_, place)| place.phase == phase).count();
    match succeeds {
        Some(old) if place(chain, target, old)?.phase != Phase::Settled || rivals > 0 => {
            return refuse(format!("{target}.{} is being added, moved or removed already", old.0));
        }
        None if chain.settled().count() + rivals >= most.into() => {
            return refuse(format!("{target} has {most} replicas, which is the limit; move one instead"));
        }
        _ => {}
    }
    chain
        .replicas
        .insert(device.replica, Replica { volume: Some(device.volume), phase, ..Replica::default() });
    Ok(())
}

pub(super) fn remove(chain: &mut Chain, target: Target, replica: ReplicaIndex) -> Result<()> {
    check_formed(chain, target)?;
    let leaver = place(chain, target, replica)?;
    leaver.in_sync = false;
    leaver.phase = Phase::Leaving;
    cancel_succession(chain, replica);
    // A group's leader takes a vote away only when the others can do without it.
    match chain.settled().any(|(_, other)| other.in_sync || !matches!(target, Target::Ost(_))) {
        true => Ok(()),
        false => Err(Error::invalid(format!("{target}.{} is the only complete copy", replica.0))),
    }
}

/// Has `device` go on without the other members of its group, or without the replicas of its OST that are in sync.
/// Returns the volumes that have lost their places.
pub(super) fn outlive(chain: &mut Chain, device: DeviceId) -> Result<Vec<u128>> {
    let is_ost = matches!(device.target, Target::Ost(_));
    let own = place(chain, device.target, device.replica)?;
    if own.volume != Some(device.volume) || (is_ost && own.in_sync) {
        return Err(Error::invalid(format!("{device} has been replaced, or is in sync")));
    }
    own.phase = Phase::Settled;
    let is_lost = |replica: &ReplicaIndex, place: &mut Replica| {
        *replica != device.replica && (!is_ost || place.in_sync)
    };
    let lost: Vec<_> = chain.replicas.extract_if(.., is_lost).collect();
    for (replica, _) in &lost {
        cancel_succession(chain, *replica);
    }
    Ok(lost.into_iter().filter_map(|(_, place)| place.volume).collect())
}

fn cancel_succession(chain: &mut Chain, replica: ReplicaIndex) {
    for successor in chain.replicas.values_mut() {
        if successor.phase == (Phase::Joining { succeeds: Some(replica) }) {
            successor.phase = Phase::Joining { succeeds: None };
        }
    }
}

/// Returns the volume that has lost its place, if one has.
pub(super) fn replace(chain: &mut Chain, device: DeviceId) -> Result<Option<u128>> {
    let alone = chain.replicas.len() == 1;
    let copies = chain.settled().count();
    let old = place(chain, device.target, device.replica)?;
    if old.phase == Phase::Leaving {
        return Err(Error::Retired);
    }
    // An OST's only device is replaced by one that knows the earlier objects to be lost.
    let irreplaceable = match device.target {
        Target::Ost(_) => old.in_sync && !alone,
        Target::Mgt | Target::Mdt(_) => copies == 1 && old.phase == Phase::Settled,
    };
    if irreplaceable {
        return Err(Error::invalid(format!(
            "{device} is the only complete copy, so nothing could fill a new device"
        )));
    }
    old.nids = Vec::new();
    old.in_sync = alone;
    Ok(old.volume.replace(device.volume))
}
