//! The MGT's list of snapshots, and their schedule. At most one snapshot is being taken at a time.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_with::As;
use sheen_proto::snapshot::{MAX_SNAPSHOTS, Retention, Snapshot};
use sheen_proto::{Epoch, Error, Result, Timestamp};
use sheen_volume::{Key, Stored};

use super::change_map;
use super::stored::{StoredRetention, StoredSnapshot};
use crate::raft::Rows;

/// Epoch → a [`Snapshot`] that has been taken.
const SNAPSHOTS: u8 = b'p';
/// Name → [`Named`].
const NAMES: u8 = b'q';
/// One row: [`Pending`].
const PENDING: u8 = b'b';
/// One row: [`Schedule`].
const RETENTION: u8 = b'r';
pub(super) const TABLES: [u8; 4] = [SNAPSHOTS, NAMES, PENDING, RETENTION];

#[derive(Serialize, Deserialize)]
pub(crate) enum Command {
    /// Starts the next epoch.
    Begin {
        nonce: u128,
        name: Vec<u8>,
        time: Timestamp,
        scheduled: bool,
    },
    /// Every target has sealed the pending snapshot.
    Finish(Epoch),
    /// Drops it instead.
    Abandon(Epoch),
    /// With an epoch, only if that is the snapshot's.
    Delete(Vec<u8>, Option<Epoch>),
    Retention(#[serde(with = "As::<Option<StoredRetention>>")] Option<Retention>),
}

#[derive(Serialize, Deserialize)]
struct SnapshotRow(#[serde(with = "As::<StoredSnapshot>")] Snapshot);

impl Stored for SnapshotRow {}

#[derive(Serialize, Deserialize)]
pub(crate) struct Named {
    pub(crate) epoch: Epoch,
    /// That of the order to take it.
    pub(crate) nonce: u128,
}

impl Stored for Named {}

/// The snapshot that is being taken.
#[derive(Serialize, Deserialize)]
pub(crate) struct Pending {
    #[serde(with = "As::<StoredSnapshot>")]
    pub(crate) snapshot: Snapshot,
    nonce: u128,
}

impl Stored for Pending {}

#[derive(Serialize, Deserialize)]
pub(crate) struct Schedule {
    #[serde(with = "As::<StoredRetention>")]
    pub(crate) retention: Retention,
    /// When it last took a snapshot.
    pub(crate) last: Option<Timestamp>,
}

impl Stored for Schedule {}

fn key(snapshot: Epoch) -> Key {
    Key::new(SNAPSHOTS).u64(snapshot.0.into())
}

/// Up to `limit` snapshots after `after`, oldest first.
pub(crate) fn list(rows: &Rows, after: Epoch, limit: usize) -> Result<Vec<Snapshot>> {
    let range = key(after).bytes(&[0])..Key::new(SNAPSHOTS).and_extensions().end;
    Ok(rows.scan(range, limit)?.into_iter().map(|(_, SnapshotRow(snapshot))| snapshot).collect())
}

pub(crate) fn named(rows: &Rows, name: &[u8]) -> Result<Option<Named>> {
    rows.get(&Key::new(NAMES).bytes(name))
}

pub(crate) fn pending(rows: &Rows) -> Result<Option<Pending>> {
    rows.get(&Key::new(PENDING))
}

pub(crate) fn retention(rows: &Rows) -> Result<Option<Schedule>> {
    rows.get(&Key::new(RETENTION))
}

fn drop_from_map(rows: &Rows, snapshot: Epoch) -> Result<()> {
    change_map(rows, |map| {
        Arc::make_mut(&mut map.snapshots).kept.remove(&snapshot);
        Ok(())
    })
}

fn begin(rows: &Rows, mut snapshot: Snapshot, nonce: u128) -> Result<()> {
    if named(rows, &snapshot.name)?.is_some() {
        return Err(Error::Exists);
    }
    pending(rows)?.map_or(Ok(()), |_| Err(Error::invalid("another snapshot is being taken")))?;
    change_map(rows, |map| {
        let snapshots = Arc::make_mut(&mut map.snapshots);
        if snapshots.kept.len() >= MAX_SNAPSHOTS {
            return Err(Error::invalid(format!(
                "there are {MAX_SNAPSHOTS} snapshots, which is the limit; delete some"
            )));
        }
        snapshot.epoch =
            Epoch(snapshots.epoch.0.checked_add(1).ok_or(Error::invalid("all epochs have been used"))?);
        snapshots.epoch = snapshot.epoch;
        snapshots.kept.insert(snapshot.epoch);
        Ok(())
    })?;
    rows.put(Key::new(PENDING), &Pending { snapshot, nonce });
    Ok(())
}

pub(super) fn apply(rows: &Rows, command: Command) -> Result<()> {
    match command {
        Command::Begin { nonce, name, time, scheduled } => {
            begin(rows, Snapshot { epoch: Epoch(0), name, time, scheduled }, nonce)?
        }
        Command::Finish(epoch) | Command::Abandon(epoch) => {
            let Some(Pending { snapshot, nonce }) =
                pending(rows)?.filter(|pending| pending.snapshot.epoch == epoch)
            else {
                return Ok(());
            };
            rows.remove(Key::new(PENDING));
            if let Command::Abandon(_) = command {
                return drop_from_map(rows, epoch);
            }
            rows.put(Key::new(NAMES).bytes(&snapshot.name), &Named { epoch, nonce });
            rows.put(key(epoch), &SnapshotRow(snapshot.clone()));
            super::backup::diverge(rows)?;
            if let Some(schedule) = retention(rows)?.filter(|_| snapshot.scheduled) {
                rows.put(Key::new(RETENTION), &Schedule { last: Some(snapshot.time), ..schedule });
            }
        }
        Command::Delete(name, only) => {
            let found = named(rows, &name)?.filter(|named| only.is_none_or(|only| only == named.epoch));
            let epoch = found.ok_or(Error::NotFound)?.epoch;
            rows.remove(Key::new(NAMES).bytes(&name));
            rows.remove(key(epoch));
            drop_from_map(rows, epoch)?;
        }
        Command::Retention(Some(new)) => {
            let last = retention(rows)?.and_then(|schedule| schedule.last);
            rows.put(Key::new(RETENTION), &Schedule { retention: new, last })
        }
        Command::Retention(None) => rows.remove(Key::new(RETENTION)),
    }
    Ok(())
}
