//! The MGT's state machine: the cluster map, each device's mark, the schedule of scrubs, the keys and the snapshots.

pub(crate) mod keys;
mod replicas;
pub(crate) mod snapshots;

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use sheen_lnet::MAX_REPLY;
use sheen_proto::key::Record;
use sheen_proto::map::{ClusterMap, DeviceId};
use sheen_proto::mgs::Reshape;
use sheen_proto::pool::PoolChange;
use sheen_proto::scrub::{Cursor, DEFAULT_INTERVAL, Findings};
use sheen_proto::{Error, OstIndex, ReplicaIndex, Result, Target, Timestamp, decode, encode};
use sheen_volume::Key;

use self::replicas::next_chain;
use crate::raft::Rows;

/// One row: the map.
const MAP: u8 = b'm';
/// Volume → the highest mark stored for it.
const MARKS: u8 = b'k';
/// Volume → nothing, for each device whose replica has been moved or removed.
const RETIRED: u8 = b'x';
/// One row: the latest orders' nonces and outcomes.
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
        change: Reshape,
    },
    /// Carried out once for each nonce.
    Order(u128, Order),
    Scrubs(Scrubs),
    Snapshot(snapshots::Command),
    /// A key that was made without the MGS has been used.
    Meet(Record),
}

/// What an operator asks for.
#[derive(Serialize, Deserialize)]
pub(crate) enum Order {
    Pool(String, PoolChange),
    Interval(Option<Duration>),
    Replace(DeviceId),
    Key(keys::Order),
    /// With the replica that it succeeds.
    Join(DeviceId, Option<ReplicaIndex>),
    Remove(Target, ReplicaIndex),
    /// Or opens them, with `false`.
    Close(BTreeSet<OstIndex>, bool),
    Snapshot(snapshots::Command),
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Scrubs {
    /// When the last one ended, or else the file system first ran.
    pub(crate) since: Timestamp,
    pub(crate) last: Option<Findings>,
    /// Where the one under way has got to, and what it has found.
    pub(crate) running: Option<(Target, Option<Cursor>, Findings)>,
}

pub(crate) fn map(rows: &Rows) -> Result<ClusterMap> {
    // A caller that knows nothing has version 0, and must still be sent the map.
    Ok(rows.get(&Key::new(MAP))?.unwrap_or(ClusterMap { version: 1, ..ClusterMap::default() }))
}

pub(crate) fn mark(rows: &Rows, volume: u128) -> Result<u64> {
    Ok(rows.get(&Key::new(MARKS).u128(volume))?.unwrap_or(0))
}

pub(crate) fn is_retired(rows: &Rows, volume: u128) -> Result<bool> {
    Ok(rows.get::<()>(&Key::new(RETIRED).u128(volume))?.is_some())
}

pub(crate) fn interval(rows: &Rows) -> Result<Option<Duration>> {
    Ok(rows.get(&Key::new(INTERVAL))?.unwrap_or(Some(DEFAULT_INTERVAL)))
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
                let gone = change_map(rows, |map| {
                    replicas::reshape(next_chain(map, target)?, (target, replica), change)
                })?;
                if let Some(volume) = gone {
                    rows.remove(Key::new(MARKS).u128(volume));
                    rows.put(Key::new(RETIRED).u128(volume), &());
                }
            }
        }
        Command::Order(nonce, order) => {
            let mut done: VecDeque<(u128, Result<()>)> = rows.get(&Key::new(NONCES))?.unwrap_or_default();
            if let Some((_, outcome)) = done.iter().find(|(known, _)| *known == nonce) {
                return Ok(encode(outcome));
            }
            let outcome = rows.atomically(|| carry_out(rows, order));
            if let Err(fault @ Error::Io(_)) = outcome {
                return Err(fault);
            }
            done.truncate(MAX_NONCES - 1);
            done.push_front((nonce, outcome.clone()));
            rows.put(Key::new(NONCES), &done);
            return Ok(encode(&outcome));
        }
        Command::Meet(record) => keys::meet(rows, &record)?,
        Command::Scrubs(scrubs) => rows.put(Key::new(SCRUBS), &scrubs),
        Command::Snapshot(command) => snapshots::apply(rows, command)?,
    }
    Ok(encode(&()))
}

fn change_map<T>(rows: &Rows, change: impl FnOnce(&mut ClusterMap) -> Result<T>) -> Result<T> {
    let mut map = map(rows)?;
    let outcome = change(&mut map)?;
    map.version += 1;
    if encode(&map).len() > MAX_REPLY - 1024 {
        return Err(Error::invalid(format!(
            "that does not fit in the cluster map, which is limited to {MAX_REPLY} bytes"
        )));
    }
    rows.put(Key::new(MAP), &map);
    Ok(outcome)
}

fn carry_out(rows: &Rows, order: Order) -> Result<()> {
    match order {
        Order::Pool(name, change) => change_map(rows, |map| {
            let osts: Vec<_> = map.osts().collect();
            change.apply(&mut map.pools, &name, &osts)
        }),
        Order::Snapshot(command) => snapshots::apply(rows, command),
        Order::Key(order) => keys::carry_out(rows, order),
        Order::Interval(every) => {
            rows.put(Key::new(INTERVAL), &every);
            Ok(())
        }
        Order::Replace(device) => {
            let old = change_map(rows, |map| replicas::replace(next_chain(map, device.target)?, device))?;
            old.into_iter().for_each(|volume| rows.remove(Key::new(MARKS).u128(volume)));
            Ok(())
        }
        Order::Join(device, succeeds) => {
            change_map(rows, |map| replicas::join(next_chain(map, device.target)?, device, succeeds))
        }
        Order::Remove(target, replica) => {
            change_map(rows, |map| replicas::remove(next_chain(map, target)?, (target, replica)))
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
