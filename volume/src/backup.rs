//! The device's copy of the MGT. It lies outside the journal and the index, so it can be read while those are in use.
//!
//! Two slots take turns, so a torn write leaves the copy before. One that is too long for a slot takes both.

use std::sync::{Arc, Mutex};

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use sheen_hw::IoBuf;
use sheen_hw::disk::Device;
use sheen_proto::recovery::{Backup, BackupArea, BackupStamp, MAX_BACKUP};
use sheen_proto::{Error, Result, Timestamp};

use crate::stored::{Stored, decode, encode};
use crate::superblock::BACKUPS;
use crate::{Superblock, device_error, frame};

const MAGIC: frame::Magic = *b"SHEENMGT";
const AREA_BYTES: usize = 764 << 10;
const SLOT_BYTES: usize = 380 << 10;

/// What a slot holds: a [`Backup`].
#[derive(Serialize, Deserialize)]
struct Slot {
    version: u64,
    regrouped: u64,
    time: Timestamp,
    rows: Bytes,
}

impl Stored for Slot {}

/// The place of the copy on one device.
pub struct Backups {
    device: Arc<dyn Device>,
    superblock: Superblock,
    /// A write goes on when its caller has given up, and the next must not overlap it.
    writing: Mutex<()>,
}

impl Backups {
    /// It reads nothing yet.
    pub fn new(device: Arc<dyn Device>, superblock: &Superblock) -> Self {
        Self { device, superblock: superblock.clone(), writing: Mutex::default() }
    }

    /// The newest copy, and where in the area it starts.
    fn newest(&self) -> Option<(Backup, usize)> {
        let mut area = IoBuf::zeroed(AREA_BYTES);
        self.device.read_at(&mut area, BACKUPS).ok()?;
        let slot = |start: usize| {
            let (_, payload) =
                frame::unseal(MAGIC, self.superblock.place(BACKUPS + start as u64), &area[start..])?;
            let Slot { version, regrouped, time, rows } = decode(payload).ok()?;
            Some((Backup { stamp: BackupStamp { version, regrouped }, time, rows }, start))
        };
        [0, SLOT_BYTES].into_iter().filter_map(slot).max_by_key(|(backup, _)| backup.stamp.version)
    }
}

impl BackupArea for Backups {
    fn read(&self) -> Option<Backup> {
        self.newest().map(|(backup, _)| backup)
    }

    fn write(&self, backup: &Backup) -> Result<()> {
        let _turn = self.writing.lock();
        if backup.rows.len() > MAX_BACKUP {
            return Err(Error::TooLarge);
        }
        let BackupStamp { version, regrouped } = backup.stamp;
        let payload = encode(&Slot { version, regrouped, time: backup.time, rows: backup.rows.clone() });
        let fits = frame::size(payload.len()) <= SLOT_BYTES;
        let start = if fits && matches!(self.newest(), Some((_, 0))) { SLOT_BYTES } else { 0 };
        let offset = BACKUPS + start as u64;
        let sealed = frame::seal(MAGIC, self.superblock.place(offset), &payload);
        self.device.write_at(&sealed, offset).and_then(|()| self.device.flush()).map_err(device_error)
    }
}
