//! The ordered rows of the last checkpoint. Every call here may block.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use redb::{Database, ReadableDatabase, ReadableTable, TableDefinition};
use sheen_hw::disk::Device;
use sheen_proto::{Error, Result};

use crate::backend::Backend;
use crate::{Key, Superblock, device_error};

const ROWS: TableDefinition<&[u8], &[u8]> = TableDefinition::new("rows");
/// One row: the first batch that the checkpoint does not cover, and the bytes in `ROWS`.
const CHECKPOINT: TableDefinition<(), (u64, u64)> = TableDefinition::new("checkpoint");
/// What `redb` spends on a row besides its key and value.
const ROW_OVERHEAD: usize = 8;

/// A row's new value, or `None` to remove it.
pub type Change = (Key, Option<Vec<u8>>);

/// Which end of a range a scan starts from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    /// The lowest key first.
    Ascending,
    /// The highest key first.
    Descending,
}

/// The index of one volume.
pub struct Index {
    database: Database,
    used_bytes: AtomicU64,
    limit_bytes: u64,
}

fn attempt<T>(work: impl FnOnce() -> Result<T, redb::Error>) -> Result<T> {
    work().map_err(|error| Error::Io(format!("the index failed: {error}")))
}

impl Index {
    fn on(backend: Backend, cache_bytes: usize) -> Result<Self> {
        // `redb` grows by doubling, so only half the region is certain to be reachable. A checkpoint
        // needs room to copy the pages that it changes, and a page may be only two-fifths full.
        let half = backend.capacity() / 2;
        let limit_bytes = (half - (half / 2).min(256 << 20)) * 2 / 5;
        let database =
            attempt(|| Ok(Database::builder().set_cache_size(cache_bytes).create_with_backend(backend)?))?;
        Ok(Self { database, used_bytes: AtomicU64::new(0), limit_bytes })
    }

    pub(crate) fn create(device: Arc<dyn Device>, superblock: &Superblock) -> Result<()> {
        let index = Self::on(Backend::empty(device, superblock), 1 << 20)?;
        index.commit(Vec::new(), 1)
    }

    /// Also returns the number of the first batch to replay.
    pub(crate) fn open(
        device: Arc<dyn Device>,
        superblock: &Superblock,
        cache_bytes: usize,
    ) -> Result<(Self, u64)> {
        let index = Self::on(Backend::open(device, superblock).map_err(device_error)?, cache_bytes)?;
        let row = attempt(|| {
            Ok(index.database.begin_read()?.open_table(CHECKPOINT)?.get(())?.map(|row| row.value()))
        })?;
        let (next_batch, used_bytes) = row.ok_or(Error::Io("the index holds no checkpoint".into()))?;
        index.used_bytes.store(used_bytes, Ordering::Relaxed);
        Ok((index, next_batch))
    }

    /// The value of `key`.
    pub fn get(&self, key: &Key) -> Result<Option<Vec<u8>>> {
        attempt(|| {
            Ok(self.database.begin_read()?.open_table(ROWS)?.get(&key.0[..])?.map(|row| row.value().to_vec()))
        })
    }

    /// Up to `limit` rows of `range`.
    pub fn scan(&self, range: &Range<Key>, order: Order, limit: usize) -> Result<Vec<(Key, Vec<u8>)>> {
        if range.is_empty() {
            return Ok(Vec::new());
        }
        attempt(|| {
            let table = self.database.begin_read()?.open_table(ROWS)?;
            let mut rows = table.range(&range.start.0[..]..&range.end.0[..])?;
            let rows =
                std::iter::from_fn(|| if order == Order::Ascending { rows.next() } else { rows.next_back() });
            let rows =
                rows.map(|row| row.map(|(key, value)| (Key(key.value().to_vec()), value.value().to_vec())));
            Ok(rows.take(limit).collect::<Result<_, _>>()?)
        })
    }

    /// The bytes that the rows take.
    pub fn used_bytes(&self) -> u64 {
        self.used_bytes.load(Ordering::Relaxed)
    }

    /// Above this, the owner must refuse whatever adds rows. The rest of the region is what lets a
    /// full target still checkpoint and delete.
    pub fn limit_bytes(&self) -> u64 {
        self.limit_bytes
    }

    pub(crate) fn commit(&self, changes: Vec<Change>, next_batch: u64) -> Result<()> {
        attempt(|| {
            let mut used_bytes = self.used_bytes();
            let mut transaction = self.database.begin_write()?;
            // Without this, opening after a crash would walk every page.
            transaction.set_quick_repair(true);
            let mut rows = transaction.open_table(ROWS)?;
            for (Key(key), value) in &changes {
                let cost = |value: &[u8]| (key.len() + value.len() + ROW_OVERHEAD) as u64;
                let old = match value {
                    Some(value) => rows.insert(&key[..], &value[..])?,
                    None => rows.remove(&key[..])?,
                };
                used_bytes += value.as_deref().map_or(0, cost);
                used_bytes = used_bytes.saturating_sub(old.map_or(0, |old| cost(old.value())));
            }
            drop(rows);
            transaction.open_table(CHECKPOINT)?.insert((), (next_batch, used_bytes))?;
            transaction.commit()?;
            self.used_bytes.store(used_bytes, Ordering::Relaxed);
            Ok(())
        })
    }
}
