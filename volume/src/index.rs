//! The ordered rows of the last checkpoint. Every call here may block.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use redb::{Database, ReadOnlyTable, ReadableDatabase, ReadableTable, TableDefinition, WriteTransaction};
use rustix_futex_sync::Mutex;
use sheen_hw::disk::Device;
use sheen_proto::{Error, Result};

use crate::backend::Backend;
use crate::overlay::Overlay;
use crate::{Key, Superblock, device_error};

/// Two tables that hold one set of rows. A large value is in the second, and the first has `None` for it. Beside a large
/// value `redb` would give each of a run of ascending keys a page of its own.
#[derive(Clone, Copy)]
struct Tables(
    TableDefinition<'static, &'static [u8], Option<&'static [u8]>>,
    TableDefinition<'static, &'static [u8], &'static [u8]>,
);

const ROWS: Tables = Tables(TableDefinition::new("rows"), TableDefinition::new("large"));
/// Rows that are to take the place of all of `ROWS`.
const STAGED: Tables = Tables(TableDefinition::new("staged rows"), TableDefinition::new("staged large"));
/// A longer value is large. This is a little over half a page.
const MAX_SMALL: usize = 2200;
/// One row: the first batch that the checkpoint does not cover, and the bytes in `ROWS`.
const CHECKPOINT: TableDefinition<(), (u64, u64)> = TableDefinition::new("checkpoint");
/// What `redb` spends on a row besides its key and value.
const ROW_OVERHEAD: usize = 8;

/// A row's new value, or `None` to remove it.
pub type Change = (Key, Option<Vec<u8>>);
/// The latest [`Change`] of each of some rows.
pub type Changes = BTreeMap<Key, Option<Vec<u8>>>;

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
    device: Arc<dyn Device>,
    superblock: Superblock,
    used_bytes: AtomicU64,
    limit_bytes: u64,
    /// Held by whoever writes.
    staging: Mutex<Staging>,
}

#[derive(Default)]
struct Staging {
    bytes: u64,
    /// The next checkpoint starts from the staged rows.
    adopted: bool,
    /// Any staged rows are this process's own.
    swept: bool,
}

/// The rows as they were at one moment. While it lives, the pages that hold them are not reused.
pub struct Frozen(
    ReadOnlyTable<&'static [u8], Option<&'static [u8]>>,
    ReadOnlyTable<&'static [u8], &'static [u8]>,
);

impl Frozen {
    fn value(&self, key: &[u8], small: Option<&[u8]>) -> Result<Vec<u8>, redb::Error> {
        let lost = || redb::Error::Corrupted("a large value is missing".into());
        small.map_or_else(
            || Ok(self.1.get(key)?.ok_or_else(lost)?.value().to_vec()),
            |value| Ok(value.to_vec()),
        )
    }

    /// The value of `key`.
    pub fn get(&self, Key(key): &Key) -> Result<Option<Vec<u8>>> {
        attempt(|| self.0.get(&key[..])?.map(|row| self.value(key, row.value())).transpose())
    }

    /// Up to `limit` rows of `range`.
    pub fn scan(&self, range: &Range<Key>, order: Order, limit: usize) -> Result<Vec<(Key, Vec<u8>)>> {
        if range.is_empty() {
            return Ok(Vec::new());
        }
        attempt(|| {
            let mut rows = self.0.range(&range.start.0[..]..&range.end.0[..])?;
            let rows =
                std::iter::from_fn(|| if order == Order::Ascending { rows.next() } else { rows.next_back() });
            let mut found = Vec::new();
            for row in rows.take(limit) {
                let (key, value) = row?;
                found.push((Key::from_bytes(key.value()), self.value(key.value(), value.value())?));
            }
            Ok(found)
        })
    }
}

impl Tables {
    fn delete(self, transaction: &WriteTransaction) -> Result<(), redb::Error> {
        Ok(transaction.delete_table(self.0).and(transaction.delete_table(self.1)).map(drop)?)
    }

    /// Makes `changes` to rows that take `bytes`, and returns what they take then.
    fn change<'a>(
        self,
        transaction: &WriteTransaction,
        changes: impl Iterator<Item = (&'a Key, Option<&'a [u8]>)>,
        mut bytes: u64,
    ) -> Result<u64, redb::Error> {
        let mut rows = transaction.open_table(self.0)?;
        let mut large = transaction.open_table(self.1)?;
        for (Key(key), value) in changes {
            let key = &key[..];
            let oversized = value.filter(|value| value.len() > MAX_SMALL);
            let old = match value {
                Some(value) => rows.insert(key, oversized.is_none().then_some(value))?,
                None => rows.remove(key)?,
            };
            let old = old.map(|old| old.value().map(|value| cost(key, value)));
            let old_large = match (oversized, old) {
                (Some(value), _) => large.insert(key, value)?,
                (None, Some(None)) => large.remove(key)?,
                _ => None,
            };
            let old = old.flatten().or(old_large.map(|old| cost(key, old.value())));
            bytes = (bytes + value.map_or(0, |value| cost(key, value))).saturating_sub(old.unwrap_or(0));
        }
        Ok(bytes)
    }
}

fn cost(key: &[u8], value: &[u8]) -> u64 {
    (key.len() + value.len() + ROW_OVERHEAD) as u64
}

/// `redb` grows by doubling, so only half the region is certain to be reachable. A checkpoint needs
/// room to copy the pages that it changes, and a page may be only two-fifths full.
pub(crate) fn row_limit(region_bytes: u64) -> u64 {
    let half = region_bytes / 2;
    (half - (half / 2).min(256 << 20)) * 2 / 5
}

fn attempt<T>(work: impl FnOnce() -> Result<T, redb::Error>) -> Result<T> {
    work().map_err(|error| Error::Io(format!("the index failed: {error}")))
}

impl Index {
    fn on(
        backend: Backend,
        device: Arc<dyn Device>,
        superblock: &Superblock,
        cache_bytes: usize,
    ) -> Result<Self> {
        let limit_bytes = row_limit(backend.capacity());
        let database =
            attempt(|| Ok(Database::builder().set_cache_size(cache_bytes).create_with_backend(backend)?))?;
        let superblock = superblock.clone();
        Ok(Self {
            database,
            device,
            superblock,
            used_bytes: Default::default(),
            limit_bytes,
            staging: Default::default(),
        })
    }

    pub(crate) fn create(device: Arc<dyn Device>, superblock: &Superblock) -> Result<()> {
        let index = Self::on(Backend::empty(device.clone(), superblock), device, superblock, 1 << 20)?;
        index.commit(&Changes::new(), 1)
    }

    /// Also returns the number of the first batch to replay.
    pub(crate) fn open(
        device: Arc<dyn Device>,
        superblock: &Superblock,
        cache_bytes: usize,
    ) -> Result<(Self, u64)> {
        let backend = Backend::open(device.clone(), superblock).map_err(device_error)?;
        let index = Self::on(backend, device, superblock, cache_bytes)?;
        let row = attempt(|| {
            Ok(index.database.begin_read()?.open_table(CHECKPOINT)?.get(())?.map(|row| row.value()))
        })?;
        let (next_batch, used_bytes) = row.ok_or(Error::Io("the index holds no checkpoint".into()))?;
        index.used_bytes.store(used_bytes, Ordering::Relaxed);
        Ok((index, next_batch))
    }

    /// The value of `key`.
    pub fn get(&self, key: &Key) -> Result<Option<Vec<u8>>> {
        self.freeze()?.get(key)
    }

    /// Up to `limit` rows of `range`.
    pub fn scan(&self, range: &Range<Key>, order: Order, limit: usize) -> Result<Vec<(Key, Vec<u8>)>> {
        self.freeze()?.scan(range, order, limit)
    }

    /// The rows as they are now.
    pub fn freeze(&self) -> Result<Frozen> {
        attempt(|| {
            let transaction = self.database.begin_read()?;
            Ok(Frozen(transaction.open_table(ROWS.0)?, transaction.open_table(ROWS.1)?))
        })
    }

    /// Reads every row from the device, past the cache, and rewrites a damaged copy of the superblock.
    pub fn verify(&self) -> Result<()> {
        self.superblock.mend(&*self.device).map_err(device_error)?;
        let writers = self.staging.lock();
        // A second database on the same pages, which `_pinned` keeps as they are.
        let _pinned = self.freeze()?;
        let device = Arc::new(Overlay::new(self.device.clone()));
        let (twin, _) = Self::open(device, &self.superblock, 1 << 20)?;
        drop(writers);
        let Frozen(rows, large) = twin.freeze()?;
        attempt(|| {
            rows.iter()?.try_for_each(|row| row.map(drop))?;
            Ok(large.iter()?.try_for_each(|row| row.map(drop))?)
        })
    }

    /// Adds to the rows that [`Index::adopt_staged`] will put in place of all others. The `first` drop any before.
    pub fn stage(&self, rows: &[(Key, Vec<u8>)], first: bool) -> Result<()> {
        let mut staging = self.staging.lock();
        attempt(|| {
            let mut transaction = self.database.begin_write()?;
            transaction.set_quick_repair(true);
            if first {
                staging.swept = true;
                STAGED.delete(&transaction)?;
                staging.bytes = 0;
            }
            let rows = rows.iter().map(|(key, value)| (key, Some(&value[..])));
            staging.bytes = STAGED.change(&transaction, rows, staging.bytes)?;
            Ok(transaction.commit()?)
        })
    }

    /// Makes the checkpoint that is being captured start from the staged rows.
    pub fn adopt_staged(&self) {
        self.staging.lock().adopted = true;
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

    pub(crate) fn commit(&self, changes: &Changes, next_batch: u64) -> Result<()> {
        let mut staging = self.staging.lock();
        attempt(|| {
            let mut used_bytes = self.used_bytes();
            let mut transaction = self.database.begin_write()?;
            // Without this, opening after a crash would walk every page.
            transaction.set_quick_repair(true);
            if !std::mem::replace(&mut staging.swept, true) {
                STAGED.delete(&transaction)?;
            }
            if std::mem::take(&mut staging.adopted) {
                ROWS.delete(&transaction)?;
                transaction.rename_table(STAGED.0, ROWS.0)?;
                transaction.rename_table(STAGED.1, ROWS.1)?;
                used_bytes = staging.bytes;
            }
            let changes = changes.iter().map(|(key, value)| (key, value.as_deref()));
            let used_bytes = ROWS.change(&transaction, changes, used_bytes)?;
            transaction.open_table(CHECKPOINT)?.insert((), (next_batch, used_bytes))?;
            transaction.commit()?;
            self.used_bytes.store(used_bytes, Ordering::Relaxed);
            Ok(())
        })
    }
}
