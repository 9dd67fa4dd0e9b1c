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
use sheen_proto::{Result, decode, encode};
use sheen_volume::{Change, Index, Key, Order};

type Layer = RefCell<BTreeMap<Key, Option<Vec<u8>>>>;

pub(crate) struct Rows {
    index: Arc<Index>,
    /// The command being applied.
    staged: Layer,
    /// Commands since the last capture.
    recent: Layer,
    /// The checkpoint being written.
    captured: Layer,
    /// The bytes put into `recent` and into `captured`.
    unstored_bytes: Cell<[u64; 2]>,
}

impl Rows {
    pub(super) fn new(index: Arc<Index>) -> Self {
        let (staged, recent, captured, unstored_bytes) = Default::default();
        Self { index, staged, recent, captured, unstored_bytes }
    }

    fn newest_first(&self) -> [&Layer; 3] {
        [&self.staged, &self.recent, &self.captured]
    }

    pub(crate) fn get<T: DeserializeOwned>(&self, key: &Key) -> Result<Option<T>> {
        for layer in self.newest_first() {
            if let Some(value) = layer.borrow().get(key) {
                return value.as_deref().map(decode).transpose();
            }
        }
        self.index.get(key)?.as_deref().map(decode).transpose()
    }

    /// The first `limit` rows of `range`.
    pub(crate) fn scan<T: DeserializeOwned>(
        &self,
        mut range: Range<Key>,
        limit: usize,
    ) -> Result<Vec<(Key, T)>> {
        let (mut found, step) = (Vec::new(), limit.clamp(16, 1024));
        while found.len() < limit && !range.is_empty() {
            // Take a step's worth from every source, and trust the merge as far as all of them reach.
            let stored = self.index.scan(&range, Order::Ascending, step + 1)?;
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
        self.captured.take();
        self.unstored_bytes.update(|[recent, _]| [recent, 0]);
    }

    /// The bytes that rows may take, and the bytes that they took at the last checkpoint.
    pub(crate) fn limit_and_used(&self) -> (u64, u64) {
        (self.index.limit_bytes(), self.index.used_bytes())
    }

    /// Whether the rows might be at their limit. Unstored changes count as if all of them were new rows.
    pub(crate) fn may_be_full(&self) -> bool {
        self.index.used_bytes() + self.unstored_bytes.get().iter().sum::<u64>() >= self.index.limit_bytes()
    }
}
