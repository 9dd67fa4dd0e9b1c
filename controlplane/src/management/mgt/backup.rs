//! The copy of the MGT that the other devices keep, and going on from it or from a member that may be behind.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use sheen_proto::map::{Chain, ClusterMap, DeviceId, Replica};
use sheen_proto::recovery::{Backup, BackupStamp, MAX_BACKUP};
use sheen_proto::{Epoch, Error, OstIndex, Result, Target, Timestamp, decode, encode};
use sheen_volume::{Changes, Key, Stored, stored};

use super::keys::KEYS;
use super::{
    DEPARTURES, DepartureRow, FORK, GIVEN_UP, INTERVAL, MAP, MapRow, REGROUPED, RETIRED, UNCONFIRMED,
    give_up, map, next_departure, snapshots, unconfirmed_key, was_given_up, with_doubts,
};
use crate::raft::Rows;

/// Servers and clients may have seen later versions and epochs than any that is left, though not this much later.
const VERSION_MARGIN: u64 = 1 << 20;
const EPOCH_MARGIN: u32 = 1 << 16;

/// What a recovery did not hear of, and what has happened since.
#[derive(Serialize, Deserialize)]
pub(crate) struct Fork {
    /// The versions of copies with later changes. Those of the recovery's own outcome lie beyond them.
    pub(super) unheard: Vec<Range<u64>>,
    /// When the recovery was made.
    pub(crate) time: Timestamp,
    /// Whether going back to such a copy would lose an order or a snapshot.
    pub(crate) has_diverged: bool,
    /// The OSTs that have gone on without a replica, which such a copy may take for the one in sync.
    pub(crate) dropped: BTreeSet<OstIndex>,
}

impl Stored for Fork {}

pub(crate) fn fork(rows: &Rows) -> Result<Option<Fork>> {
    rows.get(&Key::new(FORK))
}

pub(super) fn diverge(rows: &Rows) -> Result<()> {
    if let Some(fork) = fork(rows)?.filter(|fork| !fork.has_diverged) {
        rows.put(Key::new(FORK), &Fork { has_diverged: true, ..fork });
    }
    Ok(())
}

/// Notes what a recovery needs to know of a change of the OSTs' chains.
pub(super) fn note_chains(rows: &Rows, before: &BTreeMap<Target, Chain>, after: &ClusterMap) -> Result<()> {
    for ost in after.osts() {
        let Some(old) = before.get(&Target::Ost(ost)) else { continue };
        let new = &after.targets[&Target::Ost(ost)];
        if old.replicas.len() == 1 && new.replicas.len() > 1 {
            rows.put(Key::new(REGROUPED), &after.version);
        }
        if old.in_sync().any(|replica| !new.in_sync().any(|kept| kept == replica))
            && let Some(mut fork) = fork(rows)?
        {
            fork.dropped.insert(ost);
            rows.put(Key::new(FORK), &fork);
        }
    }
    Ok(())
}

/// The rows that a copy has. Marks and the state of a scrub come back by themselves.
fn copied_rows(rows: &Rows) -> Result<Changes> {
    let mut copied = Changes::new();
    for table in [MAP, FORK, REGROUPED, RETIRED, GIVEN_UP, DEPARTURES, UNCONFIRMED, INTERVAL, KEYS]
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
    let stamp = BackupStamp { version: map.version, regrouped: rows.get(&Key::new(REGROUPED))?.unwrap_or(0) };
    Ok(Backup { stamp, time, rows: encoded.into() })
}

pub(crate) fn map_of(backup: &Backup) -> Result<ClusterMap> {
    let rows = decode::<Changes>(&backup.rows)?;
    let row = |table| rows.get(&Key::new(table)).and_then(Option::as_deref);
    let MapRow(map) = stored::decode(row(MAP).unwrap_or_default())?;
    let unconfirmed = rows.range(Key::new(UNCONFIRMED).and_extensions()).map(|(key, _)| key);
    with_doubts(map, row(FORK).map(stored::decode).transpose()?, unconfirmed)
}

/// Puts the rows of `backup` in place of the MGT's own.
pub(crate) fn restore(rows: &Rows, backup: &Backup) -> Result<()> {
    let mut changes: Changes = copied_rows(rows)?.into_keys().map(|key| (key, None)).collect();
    changes.extend(decode::<Changes>(&backup.rows)?);
    rows.swap_staged(changes);
    Ok(())
}

/// After going back to an overlooked copy: these OSTs keep their replicas as `newest` has them, since writes have gone by that.
pub(crate) fn keep_chains(rows: &Rows, newest: &ClusterMap, osts: &BTreeSet<OstIndex>) -> Result<()> {
    let mut map = map(rows)?;
    for ost in osts.iter().copied().map(Target::Ost) {
        let (Some(chain), Some(later)) = (map.targets.get_mut(&ost), newest.targets.get(&ost)) else {
            continue;
        };
        let volumes = Vec::from_iter(later.iter().filter_map(|(_, place)| place.volume));
        // Otherwise the copy has gone on with a stale replica. The MDTs knew of that, and so have waited.
        if volumes.iter().all(|volume| was_given_up(rows, *volume) == Ok(false)) {
            let earlier = std::mem::replace(&mut chain.replicas, later.replicas.clone());
            let placeless = earlier.into_values().filter_map(|place| place.volume);
            placeless.filter(|volume| !volumes.contains(volume)).for_each(|volume| give_up(rows, volume));
            for volume in volumes {
                [DEPARTURES, RETIRED].into_iter().for_each(|table| rows.remove(Key::new(table).u128(volume)));
            }
        }
    }
    rows.put(Key::new(MAP), &MapRow(map));
    Ok(())
}

/// Notes a recovery at `time`. These OSTs wait for all of their replicas, since one may have gone on without the others.
/// The `kept` ones have gone on without a replica since the copy was made.
pub(crate) fn begin_fork(
    rows: &Rows,
    osts: &[Target],
    kept: BTreeSet<OstIndex>,
    time: Timestamp,
) -> Result<()> {
    let map = map(rows)?;
    // An OST that still waits after an earlier recovery needs what that did not hear of.
    let earlier = fork(rows)?.filter(|_| map.targets.values().any(|chain| chain.unconfirmed));
    let mut fork =
        earlier.unwrap_or(Fork { unheard: Vec::new(), time, has_diverged: false, dropped: BTreeSet::new() });
    fork.unheard.push(map.version + 1..map.version + VERSION_MARGIN / 2);
    fork.dropped.extend(kept);
    rows.put(Key::new(FORK), &fork);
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
) -> Result<()> {
    let mut map = map(rows)?;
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
