//! The MGT's state machine: the cluster map, each device's mark, the schedule of scrubs, the keys and the snapshots.

pub(crate) mod backup;
pub(crate) mod keys;
mod replicas;
pub(crate) mod snapshots;
mod stored;

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_with::{As, Same};
use sheen_lnet::MAX_REPLY;
use sheen_proto::key::Record;
use sheen_proto::map::{ClusterMap, DeviceId, Replica};
use sheen_proto::mgs::Reshape;
use sheen_proto::pool::PoolChange;
use sheen_proto::recovery::Departure;
use sheen_proto::scrub::{Cursor, DEFAULT_INTERVAL, Findings};
use sheen_proto::{Epoch, Error, OstIndex, ReplicaIndex, Result, Target, Timestamp, encode};
use sheen_volume::stored::decode;
use sheen_volume::{Key, Stored};

use self::replicas::next_chain;
use self::stored::{
    StoredClusterMap, StoredDeparture, StoredFindings, StoredPoolChange, StoredRecord, StoredReshape,
};
use crate::raft::Rows;

/// One row: the map.
const MAP: u8 = b'm';
/// Volume → the highest mark stored for it.
const MARKS: u8 = b'k';
/// Volume → nothing, for each device whose replica has been moved or removed.
const RETIRED: u8 = b'x';
/// Volume → nothing, for each of those that a recovery has gone on without.
const GIVEN_UP: u8 = b'g';
/// Volume → [`Departure`], for each replica of an OST that was in sync, and has left its chain.
const DEPARTURES: u8 = b'd';
/// OST → the earliest [`Departure`] that a replica of an [unconfirmed](sheen_proto::map::Chain::unconfirmed) chain can have had.
const UNCONFIRMED: u8 = b'u';
/// One row, once the MGT has been recovered: the last [`backup::Fork`].
const FORK: u8 = b'f';
/// One row: the version in which an OST was last [regrouped](sheen_proto::recovery::BackupStamp::regrouped).
const REGROUPED: u8 = b'e';
/// One row: [`Nonces`].
const NONCES: u8 = b'n';
const MAX_NONCES: usize = 256;
/// One row: the time between scrubs.
const INTERVAL: u8 = b'i';
/// One row: [`Scrubs`].
const SCRUBS: u8 = b's';

#[derive(Serialize, Deserialize)]
pub(crate) enum Command {
    Register {
        device: DeviceId,
        nids: Vec<String>,
        version: u64,
    },
    Marks(Vec<(u128, u64)>),
    Reshape {
        target: Target,
        version: u64,
        replica: ReplicaIndex,
        #[serde(with = "As::<StoredReshape>")]
        change: Reshape,
    },
    /// Carried out once for each nonce.
    Order(u128, Order),
    Scrubs(Scrubs),
    Snapshot(snapshots::Command),
    /// A key that was made without the MGS has been used.
    Meet(#[serde(with = "As::<StoredRecord>")] Record),
    /// Raises the map's version, so that every device takes a new copy of the MGT.
    Touch,
    /// The replicas of this OST that count as in sync have reconciled.
    Confirm(Target),
}

impl Stored for Command {}

/// What an operator asks for.
#[derive(Serialize, Deserialize)]
pub(crate) enum Order {
    Pool(String, #[serde(with = "As::<StoredPoolChange>")] PoolChange),
    Interval(Option<Duration>),
    Replace(DeviceId),
    Key(keys::Order),
    /// With the replica that it succeeds.
    Join(DeviceId, Option<ReplicaIndex>),
    Remove(Target, ReplicaIndex),
    /// Or opens them, with `false`.
    Close(BTreeSet<OstIndex>, bool),
    Snapshot(snapshots::Command),
    /// The device may be an older copy of itself. The `spared` replicas count as in sync, and become stale.
    Outlive {
        device: DeviceId,
        is_older_copy: bool,
        spared: Vec<ReplicaIndex>,
    },
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Scrubs {
    /// When the last one ended, or else the file system first ran.
    pub(crate) since: Timestamp,
    #[serde(with = "As::<Option<StoredFindings>>")]
    pub(crate) last: Option<Findings>,
    /// Where the one under way has got to, and what it has found.
    #[serde(with = "As::<Option<(Same, Same, StoredFindings)>>")]
    pub(crate) running: Option<(Target, Option<Cursor>, Findings)>,
}

impl Stored for Scrubs {}

#[derive(Serialize, Deserialize)]
struct MapRow(#[serde(with = "As::<StoredClusterMap>")] ClusterMap);

impl Stored for MapRow {}

#[derive(Serialize, Deserialize)]
struct DepartureRow(#[serde(with = "As::<StoredDeparture>")] Departure);

impl Stored for DepartureRow {}

#[derive(Serialize, Deserialize)]
struct Interval(Option<Duration>);

impl Stored for Interval {}

/// The latest orders' nonces, each with its outcome.
#[derive(Default, Serialize, Deserialize)]
struct Nonces(VecDeque<(u128, Result<()>)>);

impl Stored for Nonces {}

pub(crate) fn map(rows: &Rows) -> Result<ClusterMap> {
    // A caller that knows nothing has version 0, and must still be sent the map.
    let first = ClusterMap { version: 1, ..ClusterMap::default() };
    let map = rows.get(&Key::new(MAP))?.map_or(first, |MapRow(map)| map);
    let unconfirmed = rows.scan::<()>(Key::new(UNCONFIRMED).and_extensions(), usize::MAX)?;
    with_doubts(map, backup::fork(rows)?, unconfirmed.iter().map(|(key, ())| key))
}

/// Adds to a stored map what a recovery has left in doubt.
fn with_doubts<'a>(
    mut map: ClusterMap,
    fork: Option<backup::Fork>,
    unconfirmed: impl Iterator<Item = &'a Key>,
) -> Result<ClusterMap> {
    map.unheard = fork.map(|fork| fork.unheard).unwrap_or_default();
    for key in unconfirmed {
        let ost = Target::Ost(OstIndex(key.fields().u64()?.try_into().unwrap_or(u16::MAX)));
        if let Some(chain) = map.targets.get_mut(&ost).filter(|chain| chain.replicas.len() > 1) {
            chain.unconfirmed = true;
        }
    }
    Ok(map)
}

fn unconfirmed_key(target: Target) -> Key {
    Key::new(UNCONFIRMED).u64(if let Target::Ost(ost) = target { ost.0.into() } else { u64::MAX })
}

/// When a replica of `target` that counts as in sync may have left its chain, if that is unconfirmed.
pub(crate) fn unseen_departure(rows: &Rows, target: Target) -> Result<Option<Departure>> {
    Ok(rows.get(&unconfirmed_key(target))?.map(|DepartureRow(departure)| departure))
}

/// That of a replica that leaves the chain of `target` in the version after `map`.
fn next_departure(rows: &Rows, map: &ClusterMap, target: Target) -> Result<Departure> {
    // A snapshot that is not sealed yet may take in writes that this replica has stalled.
    let unsealed = u32::from(snapshots::pending(rows)?.is_some());
    let epoch = Epoch(map.snapshots.epoch.0.saturating_sub(unsealed));
    let next = Departure { version: map.version + 1, chain: map.targets[&target].version + 1, epoch };
    Ok(unseen_departure(rows, target)?.unwrap_or(next))
}

pub(crate) fn mark(rows: &Rows, volume: u128) -> Result<u64> {
    Ok(rows.get(&Key::new(MARKS).u128(volume))?.unwrap_or(0))
}

pub(crate) fn is_retired(rows: &Rows, volume: u128) -> Result<bool> {
    Ok(rows.get::<()>(&Key::new(RETIRED).u128(volume))?.is_some())
}

pub(crate) fn was_given_up(rows: &Rows, volume: u128) -> Result<bool> {
    Ok(rows.get::<()>(&Key::new(GIVEN_UP).u128(volume))?.is_some())
}

pub(crate) fn departure(rows: &Rows, volume: u128) -> Result<Option<Departure>> {
    Ok(rows.get(&Key::new(DEPARTURES).u128(volume))?.map(|DepartureRow(departure)| departure))
}

pub(crate) fn interval(rows: &Rows) -> Result<Option<Duration>> {
    Ok(rows.get(&Key::new(INTERVAL))?.map_or(Some(DEFAULT_INTERVAL), |Interval(every)| every))
}

pub(crate) fn scrubs(rows: &Rows) -> Result<Option<Scrubs>> {
    rows.get(&Key::new(SCRUBS))
}

pub(crate) fn apply(rows: &Rows, command: &[u8]) -> Result<Vec<u8>> {
    match decode(command)? {
        // Its removal was committed after the MGS had vetted it.
        Command::Register { device, .. } if is_retired(rows, device.volume)? => return Err(Error::Retired),
        Command::Register { device, nids, version } => {
            change_map(rows, |map| replicas::register(map, device, nids, version))?
        }
        Command::Marks(marks) => {
            for (volume, newer) in marks {
                rows.put(Key::new(MARKS).u128(volume), &mark(rows, volume)?.max(newer));
            }
        }
        Command::Reshape { target, version, replica, change } => {
            if map(rows)?.targets.get(&target).is_some_and(|chain| chain.version == version) {
                reshape(rows, target, replica, change)?;
            }
        }
        Command::Order(nonce, order) => {
            let Nonces(mut done) = rows.get(&Key::new(NONCES))?.unwrap_or_default();
            if let Some((_, outcome)) = done.iter().find(|(known, _)| *known == nonce) {
                return Ok(encode(outcome));
            }
            let outcome = rows.atomically(|| carry_out(rows, order).and_then(|()| backup::diverge(rows)));
            if let Err(fault @ Error::Io(_)) = outcome {
                return Err(fault);
            }
            done.truncate(MAX_NONCES - 1);
            done.push_front((nonce, outcome.clone()));
            rows.put(Key::new(NONCES), &Nonces(done));
            return Ok(encode(&outcome));
        }
        Command::Touch => change_map(rows, |_| Ok(()))?,
        Command::Confirm(target) => {
            rows.remove(unconfirmed_key(target));
            change_map(rows, |_| Ok(()))?
        }
        Command::Meet(record) => keys::meet(rows, &record)?,
        Command::Scrubs(scrubs) => rows.put(Key::new(SCRUBS), &scrubs),
        Command::Snapshot(command) => snapshots::apply(rows, command)?,
    }
    Ok(encode(&()))
}

fn reshape(rows: &Rows, target: Target, replica: ReplicaIndex, change: Reshape) -> Result<()> {
    let before = map(rows)?;
    let gone = change_map(rows, |map| replicas::reshape(next_chain(map, target)?, target, replica, change))?;
    gone.into_iter().for_each(|volume| retire(rows, volume));
    if let Some(Replica { volume: Some(volume), in_sync, .. }) = before.targets[&target].get(replica) {
        let key = Key::new(DEPARTURES).u128(*volume);
        match change {
            Reshape::Drop if *in_sync => rows.put(key, &DepartureRow(next_departure(rows, &before, target)?)),
            Reshape::Drop => {}
            Reshape::Promote | Reshape::Forget | Reshape::Distrust => rows.remove(key),
        }
    }
    Ok(())
}

fn forget(rows: &Rows, volume: u128) {
    rows.remove(Key::new(MARKS).u128(volume));
    rows.remove(Key::new(DEPARTURES).u128(volume));
}

fn retire(rows: &Rows, volume: u128) {
    forget(rows, volume);
    rows.put(Key::new(RETIRED).u128(volume), &());
}

fn give_up(rows: &Rows, volume: u128) {
    retire(rows, volume);
    rows.put(Key::new(GIVEN_UP).u128(volume), &());
}

fn outlive(rows: &Rows, device: DeviceId, is_older_copy: bool) -> Result<()> {
    let (lost, others) = change_map(rows, |map| {
        let chain = next_chain(map, device.target)?;
        let lost = replicas::outlive(chain, device)?;
        Ok((lost, Vec::from_iter(chain.iter().filter_map(|(_, place)| place.volume))))
    })?;
    lost.into_iter().for_each(|volume| give_up(rows, volume));
    rows.remove(unconfirmed_key(device.target));
    if let Target::Ost(_) = device.target {
        rows.put(Key::new(REGROUPED), &map(rows)?.version);
    }
    // What the others lack is no longer just what has been written since they left.
    for volume in others.into_iter().filter(|volume| *volume != device.volume) {
        rows.remove(Key::new(DEPARTURES).u128(volume));
    }
    if is_older_copy {
        forget(rows, device.volume);
    }
    Ok(())
}

fn change_map<T>(rows: &Rows, change: impl FnOnce(&mut ClusterMap) -> Result<T>) -> Result<T> {
    let mut map = map(rows)?;
    let before = map.targets.clone();
    let outcome = change(&mut map)?;
    map.version += 1;
    backup::note_chains(rows, &before, &map)?;
    if encode(&map).len() > MAX_REPLY - 1024 {
        return Err(Error::invalid(format!(
            "that does not fit in the cluster map, which is limited to {MAX_REPLY} bytes"
        )));
    }
    rows.put(Key::new(MAP), &MapRow(map));
    Ok(outcome)
}

fn carry_out(rows: &Rows, order: Order) -> Result<()> {
    match order {
        Order::Pool(name, change) => change_map(rows, |map| {
            let osts: Vec<_> = map.osts().collect();
            change.apply(&mut map.pools, &name, &osts)
        }),
        Order::Snapshot(command) => snapshots::apply(rows, command),
        Order::Outlive { device, is_older_copy, spared } => {
            spared
                .into_iter()
                .try_for_each(|replica| reshape(rows, device.target, replica, Reshape::Drop))?;
            outlive(rows, device, is_older_copy)
        }
        Order::Key(order) => keys::carry_out(rows, order),
        Order::Interval(every) => {
            rows.put(Key::new(INTERVAL), &Interval(every));
            Ok(())
        }
        Order::Replace(device) => {
            let old = change_map(rows, |map| replicas::replace(next_chain(map, device.target)?, device))?;
            old.into_iter().for_each(|volume| forget(rows, volume));
            Ok(())
        }
        Order::Join(device, succeeds) => {
            change_map(rows, |map| replicas::join(next_chain(map, device.target)?, device, succeeds))
        }
        Order::Remove(target, replica) => {
            change_map(rows, |map| replicas::remove(next_chain(map, target)?, target, replica))
        }
        Order::Close(osts, closed) => change_map(rows, |map| {
            osts.into_iter().map(Target::Ost).try_for_each(|ost| {
                let chain =
                    map.targets.get_mut(&ost).ok_or_else(|| Error::invalid(format!("there is no {ost}")))?;
                chain.closed = closed;
                Ok(())
            })
        }),
    }
}
