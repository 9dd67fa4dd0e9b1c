//! A state machine's rows: the index's last checkpoint, under layers of newer changes in memory.
//!
//! A row that is in no layer is read from the index on the calling thread. That is the control
//! plane's own thread, never a data reactor.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::ops::{Range, RangeBounds};
use std::sync::Arc;

use sheen_proto::{Error, Result};
use sheen_volume::stored::{decode, encode};
use sheen_volume::{Change, Frozen, Index, Key, Layer, Order, Stored, merge_layers};
use tokio::sync::SetOnce;

/// Each row's encoded value, or `None` if it is removed.
pub(crate) type Changes = BTreeMap<Key, Option<Vec<u8>>>;

pub(crate) struct Rows {
    index: Arc<Index>,
    /// The last checkpoint, kept open between reads.
    stored: RefCell<Option<Frozen>>,
    /// How many commands have been applied.
    version: Cell<u64>,
    /// The command being applied.
    staged: RefCell<Changes>,
    /// Commands since the last capture.
    recent: RefCell<Changes>,
    /// The checkpoint being written.
    captured: RefCell<Changes>,
    /// The bytes put into `recent` and into `captured`.
    unstored_bytes: Cell<[u64; 2]>,
    /// The first failure to read the index.
    pub(super) fault: SetOnce<Error>,
}

/// The rows as they were at one moment.
pub(crate) struct FrozenRows {
    stored: Frozen,
    newer: Changes,
    pub(super) used_bytes: u64,
}

type Page = Vec<(Key, Vec<u8>)>;

fn as_layer(stored: Page) -> Layer<Vec<u8>> {
    stored.into_iter().map(|(key, value)| (key, Some(value))).collect()
}

fn start_of(changes: &Changes, range: impl RangeBounds<Key>, step: usize) -> Layer<Vec<u8>> {
    changes.range(range).take(step + 1).map(|(key, value)| (key.clone(), value.clone())).collect()
}

impl FrozenRows {
    /// About `bytes` of rows from `from` on, and where the rest starts. It blocks.
    pub(crate) fn page(&self, from: Key, bytes: usize) -> Result<(Page, Option<Key>)> {
        const STEP: usize = 64;
        let mut page = Vec::new();
        let mut size = 0;
        let mut next = Some(from);
        while let Some(from) = next.take_if(|_| size < bytes) {
            let stored = self.stored.scan(&(from.clone()..Key::all().end), Order::Ascending, STEP + 1)?;
            let newer = start_of(&self.newer, from.., STEP);
            let rows;
            (rows, next) = merge_layers(vec![as_layer(stored), newer], STEP);
            size += rows.iter().map(|(key, value)| key.suffix().len() + value.len()).sum::<usize>();
            page.extend(rows);
        }
        Ok((page, next))
    }
}

impl Rows {
    pub(super) fn index(&self) -> Arc<Index> {
        self.index.clone()
    }

    pub(crate) fn freeze(&self) -> Result<FrozenRows> {
        let mut newer = self.captured.borrow().clone();
        newer.extend(self.recent.borrow().clone());
        let used_bytes = self.most_used();
        Ok(FrozenRows { stored: self.index.freeze()?, newer, used_bytes })
    }

    /// Has the capture that follows replace all rows by the staged ones.
    pub(super) fn adopt_staged(&self) {
        self.recent.take();
        self.index.adopt_staged();
    }

    pub(super) fn new(index: Arc<Index>) -> Self {
        Self {
            index,
            stored: Default::default(),
            version: Default::default(),
            staged: Default::default(),
            recent: Default::default(),
            captured: Default::default(),
            unstored_bytes: Default::default(),
            fault: Default::default(),
        }
    }

    fn read_stored<T>(&self, read: impl FnOnce(&Frozen) -> Result<T>) -> Result<T> {
        let mut kept = self.stored.borrow_mut();
        let stored = kept.take().map_or_else(|| self.index.freeze(), Ok);
        stored
            .and_then(|stored| read(kept.insert(stored)))
            .inspect_err(|fault| drop(self.fault.set(fault.clone())))
    }

    /// Changes whenever the rows may have.
    pub(crate) fn version(&self) -> u64 {
        self.version.get()
    }

    fn newest_first(&self) -> [&RefCell<Changes>; 3] {
        [&self.staged, &self.recent, &self.captured]
    }

    /// The encoded value that `key` had before this command.
    pub(crate) fn before(&self, key: &Key) -> Result<Option<Vec<u8>>> {
        let newer =
            [&self.recent, &self.captured].into_iter().find_map(|layer| layer.borrow().get(key).cloned());
        newer.map_or_else(|| self.read_stored(|stored| stored.get(key)), Ok)
    }

    pub(crate) fn get<T: Stored>(&self, key: &Key) -> Result<Option<T>> {
        for layer in self.newest_first() {
            if let Some(value) = layer.borrow().get(key) {
                return value.as_deref().map(decode).transpose();
            }
        }
        self.read_stored(|stored| stored.get(key))?.as_deref().map(decode).transpose()
    }

    /// What this command has written so far to the rows that are `wanted`.
    pub(crate) fn staged(&self, wanted: impl Fn(&Key) -> bool) -> Vec<Change> {
        self.staged
            .borrow()
            .iter()
            .filter(|(key, _)| wanted(key))
            .map(|(key, value)| (key.clone(), value.clone()))
            .collect()
    }

    /// Replaces all that this command has written so far, and returns that.
    pub(crate) fn swap_staged(&self, changes: Changes) -> Changes {
        self.staged.replace(changes)
    }

    /// The first `limit` rows of `range`.
    pub(crate) fn scan<T: Stored>(&self, mut range: Range<Key>, limit: usize) -> Result<Vec<(Key, T)>> {
        let mut found = Vec::new();
        let step = limit.clamp(16, 1024);
        while found.len() < limit && !range.is_empty() {
            let stored = self.read_stored(|stored| stored.scan(&range, Order::Ascending, step + 1))?;
            let newer = self.newest_first().into_iter().rev();
            let newer = newer.map(|layer| start_of(&layer.borrow(), range.clone(), step));
            let (rows, next) = merge_layers([as_layer(stored)].into_iter().chain(newer).collect(), step);
            for (key, value) in rows.into_iter().take(limit - found.len()) {
                found.push((key, decode(&value)?));
            }
            let Some(next) = next else { break };
            range.start = next;
        }
        Ok(found)
    }

    /// Only a command may call this.
    pub(crate) fn put(&self, key: Key, value: &impl Stored) {
        self.staged.borrow_mut().insert(key, Some(encode(value)));
    }

    /// Only a command may call this.
    pub(crate) fn remove(&self, key: Key) {
        self.staged.borrow_mut().insert(key, None);
    }

    /// Runs `change`, and keeps what it wrote only if it succeeds. Calls may nest.
    pub(crate) fn atomically<T>(&self, change: impl FnOnce() -> Result<T>) -> Result<T> {
        let before = self.staged.borrow().clone();
        change().inspect_err(|_| drop(self.staged.replace(before)))
    }

    /// Ends a command.
    pub(super) fn settle(&self) {
        self.version.update(|version| version + 1);
        let staged = self.staged.take();
        let bytes: usize =
            staged.iter().filter_map(|(key, value)| Some(key.suffix().len() + value.as_ref()?.len())).sum();
        self.unstored_bytes.update(|[recent, captured]| [recent + bytes as u64, captured]);
        self.recent.borrow_mut().extend(staged);
    }

    pub(super) fn dirty_rows(&self) -> usize {
        self.recent.borrow().len()
    }

    pub(super) fn capture(&self) -> Vec<Change> {
        self.captured.replace(self.recent.take());
        self.unstored_bytes.update(|[recent, _]| [0, recent]);
        self.captured.borrow().clone().into_iter().collect()
    }

    pub(super) fn checkpointed(&self) {
        self.stored.take();
        self.captured.take();
        self.unstored_bytes.update(|[recent, _]| [recent, 0]);
    }

    /// The bytes that rows may take, and the bytes that they took at the last checkpoint.
    pub(crate) fn limit_and_used(&self) -> (u64, u64) {
        (self.index.limit_bytes(), self.index.used_bytes())
    }

    /// The bytes that the rows take at most. Unstored changes count as if all of them were new rows.
    pub(crate) fn most_used(&self) -> u64 {
        self.index.used_bytes() + self.unstored_bytes.get().iter().sum::<u64>()
    }
}
