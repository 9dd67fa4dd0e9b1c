//! A bounded cache of one kind of row of the index.
//!
//! A row stays cached while anyone holds it, and the table itself holds each changed row until a
//! checkpoint has stored it. So a row that is not cached is exactly as the index has it.

use std::cell::{Cell, Ref, RefCell};
use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use sheen_hw::{BLOCK, Env};
use sheen_proto::{Error, Result};
use sheen_volume::stored::{decode, encode};
use sheen_volume::{Change, Index, Key, Order, Stored, merge_layers};
use tokio::sync::{OnceCell, RwLock};

/// What an entry costs in memory besides its row.
const ENTRY_BYTES: usize = 300;

/// A stored value. The default value is stored as no row at all.
pub(crate) trait Row: Default + PartialEq + Stored {
    /// About how many bytes it takes in memory.
    fn weight(&self) -> usize;
    /// A further key, with no value, that lets rows like this one be found.
    fn finder(&self, key: &Key) -> Option<Key>;
    /// Whether a value from the disk is safe to compute with.
    fn is_sound(&self, _block_count: u64) -> bool {
        true
    }
}

/// A row, pinned in the cache.
pub(crate) type Held<R> = Rc<Entry<R>>;

pub(crate) struct Entry<R> {
    pub(crate) key: Key,
    /// For the users of the row; the table does not take it.
    pub(crate) lock: RwLock<()>,
    row: RefCell<R>,
    loaded: OnceCell<()>,
    stored_finder: RefCell<Option<Key>>,
    dirty: Cell<bool>,
    used: Cell<bool>,
}

impl<R> Entry<R> {
    pub(crate) fn row(&self) -> Ref<'_, R> {
        self.row.borrow()
    }
}

/// The index, reached without blocking the reactor.
#[derive(Clone)]
pub(crate) struct Backing {
    pub(crate) env: Env,
    pub(crate) index: Arc<Index>,
    pub(crate) block_count: u64,
    pub(crate) watchdog: Rc<sheen_volume::Watchdog>,
}

impl Backing {
    pub(crate) async fn scan(
        &self,
        range: Range<Key>,
        order: Order,
        limit: usize,
    ) -> Result<Vec<(Key, Vec<u8>)>> {
        let index = self.index.clone();
        self.watchdog.watch_index(self.env.blocking(move || index.scan(&range, order, limit))).await
    }
}

pub(crate) struct Table<R> {
    backing: Backing,
    entries: RefCell<BTreeMap<Key, Held<R>>>,
    dirty: RefCell<Vec<Held<R>>>,
    being_stored: RefCell<Vec<Held<R>>>,
    dirty_pages: Cell<usize>,
    /// How many bytes the rows have grown by since the last capture, and in the capture being stored.
    growth: Cell<[usize; 2]>,
    budget_bytes: usize,
    /// Bytes added since the last sweep.
    added_bytes: Cell<usize>,
}

impl<R: Row> Table<R> {
    pub(crate) fn new(backing: Backing, budget_bytes: usize) -> Self {
        Self {
            backing,
            entries: Default::default(),
            dirty: Default::default(),
            being_stored: Default::default(),
            dirty_pages: Default::default(),
            growth: Default::default(),
            budget_bytes,
            added_bytes: Default::default(),
        }
    }

    fn decode(&self, bytes: &[u8]) -> Result<R> {
        let row = Some(decode::<R>(bytes)?).filter(|row| row.is_sound(self.backing.block_count));
        row.ok_or_else(|| Error::Io("the index holds an impossible row".into()))
    }

    pub(crate) async fn load(&self, key: Key) -> Result<Held<R>> {
        let entry = self.entry(key);
        let read = async || {
            let index = self.backing.index.clone();
            let key = entry.key.clone();
            if let Some(bytes) =
                self.backing.watchdog.watch_index(self.backing.env.blocking(move || index.get(&key))).await?
            {
                let row = self.decode(&bytes)?;
                self.added_bytes.update(|bytes| bytes + row.weight());
                entry.stored_finder.replace(row.finder(&entry.key));
                entry.row.replace(row);
            }
            Ok(())
        };
        entry.loaded.get_or_try_init(read).await?;
        Ok(entry)
    }

    /// As [`Table::load`], without a read, for a row that the caller knows to be empty now.
    pub(crate) async fn load_empty(&self, key: Key) -> Held<R> {
        let entry = self.entry(key);
        entry.loaded.get_or_init(async || ()).await;
        entry
    }

    fn entry(&self, key: Key) -> Held<R> {
        if let Some(entry) = self.entries.borrow().get(&key) {
            entry.used.set(true);
            return entry.clone();
        }
        self.added_bytes.update(|bytes| bytes + ENTRY_BYTES);
        if self.added_bytes.get() > self.budget_bytes / 4 {
            self.sweep();
        }
        let entry = Rc::new(Entry {
            key: key.clone(),
            lock: Default::default(),
            row: Default::default(),
            loaded: Default::default(),
            stored_finder: Default::default(),
            dirty: Default::default(),
            used: Cell::new(true),
        });
        self.entries.borrow_mut().insert(key, entry.clone());
        entry
    }

    /// Evicts down to the budget, taking first what has not been used since the last sweep.
    fn sweep(&self) {
        let mut entries = self.entries.borrow_mut();
        let weight = |entry: &Held<R>| ENTRY_BYTES + entry.row().weight();
        let mut bytes: usize = entries.values().map(weight).sum();
        for spare_used in [true, false] {
            entries.retain(|_, entry| {
                let spared = entry.used.take() && spare_used;
                let keep = spared || bytes <= self.budget_bytes || Rc::strong_count(entry) > 1;
                bytes -= if keep { 0 } else { weight(entry) };
                keep
            });
        }
        self.added_bytes.set(0);
    }

    pub(crate) fn update<T>(&self, entry: &Held<R>, change: impl FnOnce(&mut R) -> T) -> T {
        let mut row = entry.row.borrow_mut();
        let before = if *row == R::default() { 0 } else { row.weight() };
        let result = change(&mut row);
        let grown = row.weight().saturating_sub(before);
        self.added_bytes.update(|bytes| bytes + grown);
        self.growth.update(|[since, stored]| [since + grown, stored]);
        if !entry.dirty.replace(true) {
            self.dirty.borrow_mut().push(entry.clone());
            self.dirty_pages.update(|pages| pages + 1 + row.weight() / BLOCK);
        }
        result
    }

    /// The first `limit` keys of `range` that may have a row. It leaves out none before the last.
    pub(crate) async fn keys(&self, range: Range<Key>, order: Order, limit: usize) -> Result<Vec<Key>> {
        fn first<T>(all: impl DoubleEndedIterator<Item = T>, order: Order, limit: usize) -> Vec<T> {
            match order {
                Order::Ascending => all.take(limit).collect(),
                Order::Descending => all.rev().take(limit).collect(),
            }
        }
        // The cache first: a row that leaves it meanwhile is in the index by then.
        let cached =
            first(self.entries.borrow().range(range.clone()).map(|(key, _)| key.clone()), order, limit);
        let stored = self.backing.scan(range, order, limit).await?.into_iter().map(|(key, _)| key);
        Ok(first(stored.chain(cached).collect::<std::collections::BTreeSet<_>>().into_iter(), order, limit))
    }

    /// What `see` makes of about `limit` rows from the start of `range`, and where the rest starts.
    /// It leaves the cache as it is.
    pub(crate) async fn page<T>(
        &self,
        range: Range<Key>,
        limit: usize,
        see: impl Fn(&R) -> T,
    ) -> Result<(Vec<(Key, T)>, Option<Key>)> {
        let see = |row: &R| (*row != R::default()).then(|| see(row));
        let cached: Vec<_> = {
            let entries = self.entries.borrow();
            let loaded = entries.range(range.clone()).filter(|(_, entry)| entry.loaded.initialized());
            loaded.take(limit + 1).map(|(key, entry)| (key.clone(), see(&entry.row()))).collect()
        };
        let stored = self.backing.scan(range, Order::Ascending, limit + 1).await?;
        let stored = stored.into_iter().map(|(key, bytes)| Ok((key, see(&self.decode(&bytes)?))));
        Ok(merge_layers(vec![stored.collect::<Result<_>>()?, cached], limit))
    }

    /// The keys of the rows that are `wanted`, among those that the index does not have as they are.
    pub(crate) fn unstored(&self, wanted: impl Fn(&R) -> bool) -> Vec<Key> {
        let dirty = self.dirty.borrow();
        let being_stored = self.being_stored.borrow();
        let entries = dirty.iter().chain(being_stored.iter().filter(|entry| !entry.dirty.get()));
        entries.filter(|entry| wanted(&entry.row())).map(|entry| entry.key.clone()).collect()
    }

    pub(crate) fn dirty_pages(&self) -> usize {
        self.dirty_pages.get()
    }

    /// An upper estimate of the bytes that are still to be added to the index.
    pub(crate) fn unstored_bytes(&self) -> u64 {
        self.growth.get().iter().sum::<usize>() as u64
    }

    pub(crate) fn capture(&self, changes: &mut Vec<Change>) {
        let dirty = self.dirty.take();
        for entry in &dirty {
            entry.dirty.set(false);
            let row = entry.row();
            changes.push((entry.key.clone(), (*row != R::default()).then(|| encode(&*row))));
            let finder = row.finder(&entry.key);
            let stored = entry.stored_finder.replace(finder.clone());
            if stored != finder {
                changes.extend(stored.map(|key| (key, None)));
                changes.extend(finder.map(|key| (key, Some(Vec::new()))));
            }
        }
        let unstored = self.being_stored.replace(dirty);
        assert!(unstored.is_empty(), "rows were let go before a checkpoint had stored them");
        self.dirty_pages.set(0);
        self.growth.update(|[since, _]| [0, since]);
    }

    /// Rows that have been emptied leave the cache, which deleted files would otherwise fill.
    pub(crate) fn checkpointed(&self) {
        for entry in self.being_stored.take() {
            if Rc::strong_count(&entry) == 2 && *entry.row() == R::default() {
                self.entries.borrow_mut().remove(&entry.key);
            }
        }
        self.growth.update(|[since, _]| [since, 0]);
    }
}
