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
use sheen_volume::{Change, Changes, Frozen, Index, Key, Layer, Order, Stored, merge_layers};
use tokio::sync::SetOnce;

/// A change reads its rows when it is decided on, and again when it is applied. So this many are kept, of up to this size.
const READ_ROWS: usize = 8192;
const READ_ROW_BYTES: usize = 512;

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
    captured: RefCell<Arc<Changes>>,
    /// Rows that have been read from the checkpoint, and that no command has changed since.
    read: RefCell<BTreeMap<Key, Vec<u8>>>,
    /// Whether the checkpoint being written replaces all rows.
    is_replaced: Cell<bool>,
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
        let mut newer = Changes::clone(&self.captured.borrow());
        newer.extend(self.recent.borrow().clone());
        let used_bytes = self.most_used();
        Ok(FrozenRows { stored: self.index.freeze()?, newer, used_bytes })
    }

    /// Has the capture that follows replace all rows by the staged ones.
    pub(super) fn adopt_staged(&self) {
        self.recent.take();
        self.is_replaced.set(true);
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
            read: Default::default(),
            is_replaced: Default::default(),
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

    /// Shows `look` the encoded value that `key` had before this command.
    fn look_up<T>(&self, key: &Key, look: impl FnOnce(Option<&[u8]>) -> T) -> Result<T> {
        let mut read = self.read.borrow_mut();
        if let Some(value) = read.get(key) {
            return Ok(look(Some(value)));
        }
        let recent = self.recent.borrow();
        let captured = self.captured.borrow();
        if let Some(value) = recent.get(key).or_else(|| captured.get(key)) {
            return Ok(look(value.as_deref()));
        }
        let value = self.read_stored(|stored| stored.get(key))?;
        let seen = look(value.as_deref());
        if read.len() == READ_ROWS {
            read.clear();
        }
        read.extend(value.filter(|value| value.len() <= READ_ROW_BYTES).map(|value| (key.clone(), value)));
        Ok(seen)
    }

    /// The encoded value that `key` had before this command.
    pub(crate) fn before(&self, key: &Key) -> Result<Option<Vec<u8>>> {
        self.look_up(key, |value| value.map(<[u8]>::to_vec))
    }

    pub(crate) fn get<T: Stored>(&self, key: &Key) -> Result<Option<T>> {
        match self.staged.borrow().get(key) {
            Some(value) => value.as_deref().map(decode).transpose(),
            None => self.look_up(key, |value| value.map(decode).transpose())?,
        }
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
            let newer = [&**self.captured.borrow(), &self.recent.borrow(), &self.staged.borrow()]
                .map(|layer| start_of(layer, range.clone(), step));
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
        let mut read = self.read.borrow_mut();
        staged.keys().for_each(|key| drop(read.remove(key)));
        self.recent.borrow_mut().extend(staged);
    }

    pub(super) fn dirty_rows(&self) -> usize {
        self.recent.borrow().len()
    }

    /// All changes since the last capture, and a row that only checkpoints write.
    pub(super) fn capture(&self, key: Key, value: Vec<u8>) -> Arc<Changes> {
        let mut changes = self.recent.take();
        self.read.borrow_mut().remove(&key);
        changes.insert(key, Some(value));
        self.captured.replace(Arc::new(changes));
        self.unstored_bytes.update(|[recent, _]| [0, recent]);
        self.captured.borrow().clone()
    }

    pub(super) fn checkpointed(&self) {
        self.stored.take();
        self.captured.take();
        if self.is_replaced.take() {
            self.read.take();
        }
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

#[cfg(test)]
mod tests {
    use std::rc::Rc;

    use sheen_hw::Env;
    use sheen_hw::disk::{FakeDisk, ThreadedDisk};
    use sheen_proto::Target;
    use sheen_proto::map::DeviceId;
    use sheen_volume::{Label, MIN_SIZE, Volume, format};

    use super::*;
    use crate::raft::storage::Member;

    #[test]
    fn a_row_that_has_been_read_follows_a_command_and_a_snapshot() {
        let runtime =
            tokio::runtime::Builder::new_current_thread().enable_time().build_local(Default::default());
        runtime.unwrap().block_on(async {
            let env = Env::simulated(1);
            let disk = FakeDisk::new(&env, MIN_SIZE);
            let device =
                DeviceId { target: Target::Mgt, replica: Default::default(), replicas: 1, volume: 1 };
            let label = Label { cluster: 1, lost_below: Vec::new(), name: "test".into(), device, salt: 1 };
            let superblock = format(&disk.attach(), label).unwrap();
            let disk = Rc::new(ThreadedDisk::new(env.clone(), disk.attach()));
            let Volume { index, mut committer, .. } = Volume::open(&env, disk, &superblock, 0).await.unwrap();
            let member = Member::recover(Rows::new(index.clone()), &[], 0, |_, _| unreachable!()).unwrap();
            let key = Key::new(b't');
            for value in [1u64, 2] {
                member.rows.put(key.clone(), &value);
                member.rows.settle();
                committer.checkpoint(&member).await.unwrap();
                assert_eq!(member.rows.get(&key), Ok(Some(value)));
            }
            index.stage(&[(key.clone(), encode(&3u64))], true).unwrap();
            member.rows.adopt_staged();
            committer.checkpoint(&member).await.unwrap();
            assert_eq!(member.rows.get(&key), Ok(Some(3u64)));
        });
    }
}
