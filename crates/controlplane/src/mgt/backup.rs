//! The copy of the MGT that the other devices keep, and going on from it or from a member that may be behind.

use std::sync::Arc;

use sheen_proto::map::{Chain, ClusterMap, DeviceId, Replica};
use sheen_proto::recovery::{Backup, MAX_BACKUP};
use sheen_proto::{Epoch, Error, Result, Target, Timestamp, decode, encode};
use sheen_volume::Key;

use super::keys::KEYS;
use super::{DEPARTURES, INTERVAL, MAP, RETIRED, map, retire, snapshots};
use crate::raft::{Changes, Rows};

/// Servers and clients may have seen later versions and epochs than any that is left, though not this much later.
const VERSION_MARGIN: u64 = 1 << 20;
const EPOCH_MARGIN: u32 = 1 << 16;

/// The rows that a copy has. Marks and the state of a scrub come back by themselves.
fn copied_rows(rows: &Rows) -> Result<Changes> {
    let mut copied = Changes::new();
    for table in [MAP, RETIRED, DEPARTURES, INTERVAL, KEYS].into_iter().chain(snapshots::TABLES) {
        for (key, ()) in rows.scan(Key::new(table).and_extensions(), usize::MAX)? {
            let value = rows.before(&key)?;
            copied.insert(key, value);
        }
    }
    Ok(copied)
}

pub(crate) fn make(rows: &Rows, time: Timestamp) -> Result<Backup> {
    let (mut copied, mut map) = (copied_rows(rows)?, map(rows)?);
    let mut encoded = encode(&copied);
    if encoded.len() > MAX_BACKUP {
        // Servers register their addresses again, and keys work without being listed.
        map.targets
            .values_mut()
            .flat_map(|chain| chain.replicas.values_mut())
            .for_each(|place| place.nids.clear());
        copied.insert(Key::new(MAP), Some(encode(&map)));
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
    decode(&decode::<Changes>(&backup.rows)?.remove(&Key::new(MAP)).flatten().unwrap_or_default())
}

/// Puts the rows of `backup` in place of the MGT's own.
pub(crate) fn restore(rows: &Rows, backup: &Backup) -> Result<()> {
    let mut changes: Changes = copied_rows(rows)?.into_keys().map(|key| (key, None)).collect();
    changes.extend(decode::<Changes>(&backup.rows)?);
    rows.swap_staged(changes);
    Ok(())
}

/// Leaves `device` as the only member, and moves on past every version and epoch that anybody can have seen.
pub(crate) fn go_on_alone(rows: &Rows, device: DeviceId, nids: Vec<String>) -> Result<()> {
    let mut map = map(rows)?;
    let chain: &mut Chain = map.targets.entry(Target::Mgt).or_default();
    let own = Replica { volume: Some(device.volume), nids, in_sync: true, ..Replica::default() };
    let members = std::mem::replace(&mut chain.replicas, [(device.replica, own)].into());
    for volume in
        members.into_values().filter_map(|place| place.volume).filter(|volume| *volume != device.volume)
    {
        retire(rows, volume);
    }
    super::forget(rows, device.volume);
    map.version += VERSION_MARGIN;
    map.targets.values_mut().for_each(|chain| chain.version += VERSION_MARGIN);
    let epoch = &mut Arc::make_mut(&mut map.snapshots).epoch;
    *epoch = Epoch(epoch.0.saturating_add(EPOCH_MARGIN));
    rows.put(Key::new(MAP), &map);
    Ok(())
}
