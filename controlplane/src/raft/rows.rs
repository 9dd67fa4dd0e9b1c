//! A state machine's rows: the index's last checkpoint, under layers of newer changes in memory.
//!
//! A row that is in no layer is read from the index on the calling thread. That is the control
//! plane's own thread, never a data reactor.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;
use sheen_proto::{Error, Result, decode, encode};
use sheen_volume::{Change, Frozen, Index, Key, Order};
use tokio::sync::SetOnce;

/// Each row's encoded value, or `None` if it is removed.
pub(crate) type Changes = BTreeMap<Key, Option<Vec<u8>>>;
type Layer = RefCell<Changes>;

pub(crate) struct Rows {
    index: Arc<Index>,
    /// The last checkpoint, kept open between reads.
    stored: RefCell<Option<Frozen>>,
    /// How many commands have been applied.
    version: Cell<u64>,
    /// The command being applied.
    staged: Layer,
    /// Commands since the last capture.
    recent: Layer,
    /// The checkpoint being written.
    captured: Layer,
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

impl FrozenRows {
    /// About `bytes` of rows from `from` on, and where the rest starts. It blocks.
    pub(crate) fn page(&self, from: Key, bytes: usize) -> Result<(Page, Option<Key>)> {
        const STEP: usize = 64;
        let mut page = Vec::new();
        let mut size = 0;
        let mut next = Some(from);
        while let Some(from) = next.take_if(|_| size < bytes) {
            let stored = self.stored.scan(&(from.clone()..Key::all().end), Order::Ascending, STEP + 1)?;
            let newer = self.newer.range(from..).take(STEP + 1);
            next = stored
                .get(STEP)
                .map(|(key, _)| key)
                .into_iter()
                .chain(newer.clone().nth(STEP).map(|(key, _)| key))
                .min()
                .cloned();
            let mut merged: BTreeMap<_, _> =
                stored.into_iter().map(|(key, value)| (key, Some(value))).collect();
            merged.extend(newer.map(|(key, value)| (key.clone(), value.clone())));
            for (key, value) in
                merged.into_iter().take_while(|(key, _)| next.as_ref().is_none_or(|next| key < next))
            {
                size += key.suffix().len() + value.as_ref().map_or(0, Vec::len);
                page.extend(value.map(|value| (key, value)));
            }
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

    fn newest_first(&self) -> [&Layer; 3] {
        [&self.staged, &self.recent, &self.captured]
    }

    /// The encoded value that `key` had before this command.
    pub(crate) fn before(&self, key: &Key) -> Result<Option<Vec<u8>>> {
        let newer =
            [&self.recent, &self.captured].into_iter().find_map(|layer| layer.borrow().get(key).cloned());
        newer.map_or_else(|| self.read_stored(|stored| stored.get(key)), Ok)
    }

    pub(crate) fn get<T: DeserializeOwned>(&self, key: &Key) -> Result<Option<T>> {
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
    pub(crate) fn scan<T: DeserializeOwned>(
        &self,
        mut range: Range<Key>,
        limit: usize,
    ) -> Result<Vec<(Key, T)>> {
        let mut found = Vec::new();
        let step = limit.clamp(16, 1024);
        while found.len() < limit && !range.is_empty() {
            // Take a step's worth from every source, and trust the merge as far as all of them reach.
            let stored = self.read_stored(|stored| stored.scan(&range, Order::Ascending, step + 1))?;
            let mut sources =
                vec![stored.into_iter().map(|(key, value)| (key, Some(value))).collect::<Vec<_>>()];
            for layer in self.newest_first().into_iter().rev() {
                sources.push(
                    layer
                        .borrow()
                        .range(range.clone())
                        .take(step + 1)
                        .map(|(k, v)| (k.clone(), v.clone()))
                        .collect(),
                );
            }
            let reach = sources
                .iter()
                .filter_map(|source| Some(&source.get(step)?.0))
                .min()
                .unwrap_or(&range.end)
                .clone();
            let mut merged = BTreeMap::new();
            merged.extend(sources.into_iter().flatten().filter(|(key, _)| *key < reach));
            for (key, value) in
                merged.into_iter().filter_map(|(key, value)| Some((key, value?))).take(limit - found.len())
            {
                found.push((key, decode(&value)?));
            }
            range.start = reach;
        }
        Ok(found)
    }

    /// Only a command may call this.
    pub(crate) fn put(&self, key: Key, value: &impl Serialize) {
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
