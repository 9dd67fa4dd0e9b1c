//! The copy of the MGT that the other devices keep, and going on from it or from a member that may be behind.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use sheen_proto::map::{Chain, ClusterMap, DeviceId, Replica};
use sheen_proto::recovery::{Backup, MAX_BACKUP};
use sheen_proto::{Epoch, Error, Result, Target, Timestamp, decode, encode};
use sheen_volume::{Changes, Key, Stored, stored};

use super::keys::KEYS;
use super::{
    DEPARTURES, DepartureRow, FORK, GIVEN_UP, INTERVAL, MAP, MapRow, RETIRED, UNCONFIRMED, give_up, map,
    next_departure, snapshots, unconfirmed_key,
};
use crate::raft::Rows;

/// Servers and clients may have seen later versions and epochs than any that is left, though not this much later.
const VERSION_MARGIN: u64 = 1 << 20;
const EPOCH_MARGIN: u32 = 1 << 16;

/// Where a recovery went on from. A copy that it did not hear of may have later changes.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Fork {
    version: u64,
    /// When the recovery was made.
    pub(crate) time: Timestamp,
    /// Whether going back to such a copy would lose an order or a snapshot.
    pub(crate) has_diverged: bool,
    /// Whether an OST has gone on without a replica, which such a copy may take for the one in sync.
    pub(crate) has_dropped: bool,
}

impl Stored for Fork {}

impl Fork {
    /// The versions of such copies. Those of an earlier recovery's outcome lie beyond them.
    pub(crate) fn unheard(self) -> std::ops::Range<u64> {
        self.version + 1..self.version + VERSION_MARGIN / 2
    }
}

pub(crate) fn fork(rows: &Rows) -> Result<Option<Fork>> {
    rows.get(&Key::new(FORK))
}

pub(super) fn diverge(rows: &Rows) -> Result<()> {
    if let Some(fork) = fork(rows)?.filter(|fork| !fork.has_diverged) {
        rows.put(Key::new(FORK), &Fork { has_diverged: true, ..fork });
    }
    Ok(())
}

pub(super) fn note_drop(rows: &Rows) -> Result<()> {
    fork(rows)?.into_iter().for_each(|fork| rows.put(Key::new(FORK), &Fork { has_dropped: true, ..fork }));
    Ok(())
}

/// The rows that a copy has. Marks and the state of a scrub come back by themselves.
fn copied_rows(rows: &Rows) -> Result<Changes> {
    let mut copied = Changes::new();
    for table in [MAP, FORK, RETIRED, GIVEN_UP, DEPARTURES, UNCONFIRMED, INTERVAL, KEYS]
        .into_iter()
        .chain(snapshots::TABLES)
    {
        for (key, ()) in rows.scan(Key::new(table).and_extensions(), usize::MAX)? {
            let value = rows.before(&key)?;
            copied.insert(key, value);
        }
    }
    Ok(copied)
}

pub(crate) fn make(rows: &Rows, time: Timestamp) -> Result<Backup> {
    let mut copied = copied_rows(rows)?;
    let mut map = map(rows)?;
    let mut encoded = encode(&copied);
    if encoded.len() > MAX_BACKUP {
        // Servers register their addresses again, and keys work without being listed.
        map.targets
            .values_mut()
            .flat_map(|chain| chain.replicas.values_mut())
            .for_each(|place| place.nids.clear());
        copied.insert(Key::new(MAP), Some(stored::encode(&MapRow(map.clone()))));
        copied.retain(|key, _| key.table() != KEYS);
        encoded = encode(&copied);
    }
    if encoded.len() > MAX_BACKUP {
        return Err(Error::invalid(format!(
            "it has {} bytes, and a device keeps {MAX_BACKUP}",
            encoded.len()
        )));
    }
    Ok(Backup { version: map.version, time, rows: encoded.into() })
}

pub(crate) fn map_of(backup: &Backup) -> Result<ClusterMap> {
    let row = decode::<Changes>(&backup.rows)?.remove(&Key::new(MAP)).flatten().unwrap_or_default();
    stored::decode(&row).map(|MapRow(map)| map)
}

/// Puts the rows of `backup` in place of the MGT's own.
pub(crate) fn restore(rows: &Rows, backup: &Backup) -> Result<()> {
    let mut changes: Changes = copied_rows(rows)?.into_keys().map(|key| (key, None)).collect();
    changes.extend(decode::<Changes>(&backup.rows)?);
    rows.swap_staged(changes);
    Ok(())
}

/// Has these OSTs wait for all of their replicas, since one may have gone on without the others.
pub(crate) fn doubt(rows: &Rows, osts: &[Target]) -> Result<()> {
    let map = map(rows)?;
    for &ost in osts {
        rows.put(unconfirmed_key(ost), &DepartureRow(next_departure(rows, &map, ost)?));
    }
    Ok(())
}

/// Leaves `device` as the only member, and moves on past every version and epoch that anybody can have seen.
/// `newest` is the newest map that has been found, which an earlier recovery may have made.
pub(crate) fn go_on_alone(
    rows: &Rows,
    device: DeviceId,
    nids: Vec<String>,
    newest: &ClusterMap,
    time: Timestamp,
) -> Result<()> {
    let mut map = map(rows)?;
    rows.put(Key::new(FORK), &Fork { version: map.version, time, has_diverged: false, has_dropped: false });
    let chain: &mut Chain = map.targets.entry(Target::Mgt).or_default();
    let own = Replica { volume: Some(device.volume), nids, in_sync: true, ..Replica::default() };
    let members = std::mem::replace(&mut chain.replicas, [(device.replica, own)].into());
    for volume in
        members.into_values().filter_map(|place| place.volume).filter(|volume| *volume != device.volume)
    {
        give_up(rows, volume);
    }
    super::forget(rows, device.volume);
    map.version = map.version.max(newest.version) + VERSION_MARGIN;
    for (target, chain) in &mut map.targets {
        let seen = newest.targets.get(target).map_or(0, |chain| chain.version);
        chain.version = chain.version.max(seen) + VERSION_MARGIN;
    }
    let epoch = &mut Arc::make_mut(&mut map.snapshots).epoch;
    *epoch = Epoch(epoch.0.max(newest.snapshots.epoch.0).saturating_add(EPOCH_MARGIN));
    rows.put(Key::new(MAP), &MapRow(map));
    Ok(())
}
