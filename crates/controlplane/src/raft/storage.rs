//! A member's log and state machine on its volume.
//!
//! The log lives in the journal, so a commit costs one flush for however many entries wait. A
//! checkpoint stores the state machine's rows together with the vote and the entries not yet
//! applied, and so frees the journal. After a restart the log begins at the last applied entry.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::fmt::Debug;
use std::io;
use std::ops::RangeBounds;
use std::rc::Rc;

use futures_util::{Stream, TryStreamExt};
use openraft::storage::{EntryResponder, IOFlushed, RaftLogStorage, RaftStateMachine};
use openraft::type_config::alias::{
    EntryOf, LogIdOf, SnapshotMetaOf, SnapshotOf, StoredMembershipOf, VoteOf,
};
use openraft::{EntryPayload, LogState, RaftLogReader, RaftSnapshotBuilder};
use sheen_proto::{Error, Result, encode};
use sheen_volume::{Batch, Change, Flushed, Key, Owner};
use tokio::sync::{Notify, oneshot};

use super::stored::{Applied, Entry, EntryId, Record, Vote};
use super::{Apply, Proposal, Rows, Types};

/// The one row that is Raft's own. State machines use lower-case tables.
const RAFT_ROW: u8 = b'R';

#[derive(Clone, Default)]
struct Log {
    vote: Option<Vote>,
    entries: BTreeMap<u64, Entry>,
}

type OnFlushed = Box<dyn FnOnce()>;

pub(super) struct Member {
    pub(super) rows: Rows,
    pub(super) commits: Cell<u64>,
    pub(super) checkpoint_wanted: Cell<bool>,
    pub(super) checkpoint_done: Notify,
    pub(super) wake: Notify,
    apply: Apply,
    /// The log as `openraft` sees it, and the part of it that is durable and in no checkpoint's rows.
    log: RefCell<Log>,
    durable: RefCell<Log>,
    purged: Cell<Option<EntryId>>,
    applied: RefCell<Applied>,
    queue: RefCell<VecDeque<(Record, Option<OnFlushed>)>>,
}

/// What `openraft` holds.
#[derive(Clone)]
pub(super) struct Storage(pub(super) Rc<Member>);

impl Log {
    fn take(&mut self, record: &Record) {
        match record {
            Record::Vote(vote) => self.vote = Some(*vote),
            Record::Append(entry) => drop(self.entries.insert(entry.id.index, entry.clone())),
            Record::Truncate(from) => drop(self.entries.split_off(from)),
        }
    }

    fn drop_through(&mut self, last: Option<EntryId>) {
        self.entries = self.entries.split_off(&last.map_or(0, |last| last.index + 1));
    }
}

impl Member {
    pub(super) fn recover(rows: Rows, batches: &[Batch], apply: Apply) -> Result<Self> {
        let (vote, applied, entries): (_, Applied, _) = rows.get(&Key::new(RAFT_ROW))?.unwrap_or_default();
        let mut log = Log { vote, entries };
        for batch in batches {
            batch.decode()?.iter().for_each(|record| log.take(record));
        }
        log.drop_through(applied.last);
        let (commits, checkpoint_wanted, checkpoint_done, wake, queue) = Default::default();
        let (durable, log) = (RefCell::new(log.clone()), RefCell::new(log));
        let (purged, applied) = (Cell::new(applied.last), RefCell::new(applied));
        Ok(Self {
            rows,
            commits,
            checkpoint_wanted,
            checkpoint_done,
            wake,
            apply,
            log,
            durable,
            purged,
            applied,
            queue,
        })
    }

    fn journal(&self, record: Record, on_flushed: Option<OnFlushed>) {
        self.log.borrow_mut().take(&record);
        self.queue.borrow_mut().push_back((record, on_flushed));
        self.wake.notify_one();
    }

    async fn journal_and_wait(&self, record: Record) -> io::Result<()> {
        let (done, flushed) = oneshot::channel();
        self.journal(record, Some(Box::new(move || done.send(()).unwrap_or(()))));
        flushed.await.map_err(io::Error::other)
    }
}

impl Owner for Member {
    type Pending = Vec<(Record, Option<OnFlushed>)>;

    async fn changed(&self) {
        self.wake.notified().await;
    }

    fn take_batch(&self) -> Option<(Vec<u8>, Self::Pending)> {
        sheen_volume::fill_batch(&mut self.queue.borrow_mut(), |(record, _)| encode(record))
    }

    async fn committed(&self, pending: Self::Pending, _: Flushed) -> Result<()> {
        self.commits.update(|count| count + 1);
        for (record, on_flushed) in pending {
            self.durable.borrow_mut().take(&record);
            on_flushed.into_iter().for_each(|call| call());
        }
        Ok(())
    }

    fn dirty_pages(&self) -> usize {
        self.rows.dirty_rows()
    }

    fn wants_checkpoint(&self) -> bool {
        self.checkpoint_wanted.get()
    }

    fn capture(&self) -> Vec<Change> {
        let (mut durable, applied, mut changes) =
            (self.durable.borrow_mut(), self.applied.borrow(), self.rows.capture());
        durable.drop_through(applied.last);
        changes.push((Key::new(RAFT_ROW), Some(encode(&(durable.vote, &*applied, &durable.entries)))));
        self.checkpoint_wanted.set(false);
        changes
    }

    fn checkpointed(&self) {
        self.rows.checkpointed();
        self.checkpoint_done.notify_waiters();
    }
}

impl RaftLogReader<Types> for Storage {
    async fn try_get_log_entries<R: RangeBounds<u64> + Clone + Debug>(
        &mut self,
        range: R,
    ) -> io::Result<Vec<EntryOf<Types>>> {
        Ok(self.0.log.borrow().entries.range(range).map(|(_, entry)| entry.clone().into()).collect())
    }

    async fn read_vote(&mut self) -> io::Result<Option<VoteOf<Types>>> {
        Ok(self.0.log.borrow().vote.map(Into::into))
    }
}

impl RaftLogStorage<Types> for Storage {
    type LogReader = Self;

    async fn get_log_state(&mut self) -> io::Result<LogState<Types>> {
        let last =
            self.0.log.borrow().entries.last_key_value().map(|(_, entry)| entry.id).or(self.0.purged.get());
        Ok(LogState {
            last_purged_log_id: self.0.purged.get().map(Into::into),
            last_log_id: last.map(Into::into),
        })
    }

    async fn get_log_reader(&mut self) -> Self {
        self.clone()
    }

    async fn save_vote(&mut self, vote: &VoteOf<Types>) -> io::Result<()> {
        self.0.journal_and_wait(Record::Vote(vote.into())).await
    }

    async fn append<I: IntoIterator<Item = EntryOf<Types>>>(
        &mut self,
        entries: I,
        callback: IOFlushed<Types>,
    ) -> io::Result<()> {
        let (mut entries, mut callback) = (entries.into_iter().peekable(), Some(callback));
        while let Some(entry) = entries.next() {
            let last = callback.take_if(|_| entries.peek().is_none());
            let on_flushed = last.map(|callback| Box::new(|| callback.io_completed(Ok(()))) as OnFlushed);
            self.0.journal(Record::Append(entry.into()), on_flushed);
        }
        callback.into_iter().for_each(|callback| callback.io_completed(Ok(())));
        Ok(())
    }

    async fn truncate_after(&mut self, last: Option<LogIdOf<Types>>) -> io::Result<()> {
        self.0.journal_and_wait(Record::Truncate(last.map_or(0, |last| last.index + 1))).await
    }

    /// Frees only memory: checkpoints decide what the device forgets.
    async fn purge(&mut self, last: LogIdOf<Types>) -> io::Result<()> {
        self.0.purged.set(Some(last.into()));
        self.0.log.borrow_mut().drop_through(Some(last.into()));
        Ok(())
    }
}

impl RaftStateMachine<Types> for Storage {
    /// A snapshot is only a place in the log, which lets `openraft` purge. No member is ever sent one.
    type SnapshotData = ();
    type SnapshotBuilder = Self;

    async fn applied_state(&mut self) -> io::Result<(Option<LogIdOf<Types>>, StoredMembershipOf<Types>)> {
        let applied = self.0.applied.borrow();
        Ok((applied.last.map(Into::into), applied.membership()))
    }

    async fn apply<S: Stream<Item = io::Result<EntryResponder<Types>>> + Unpin>(
        &mut self,
        mut entries: S,
    ) -> io::Result<()> {
        let Member { rows, apply, applied, .. } = &*self.0;
        while let Some((entry, responder)) = entries.try_next().await? {
            let mut outcome = Ok(Vec::new());
            match &entry.payload {
                EntryPayload::Blank => {}
                EntryPayload::Normal(Proposal(command)) => outcome = rows.atomically(|| apply(rows, command)),
                EntryPayload::Membership(members) => {
                    applied.borrow_mut().members = Some((entry.log_id.into(), members.into()))
                }
            }
            // Any other error is the command's outcome, the same on every member. This one is ours.
            if let Err(fault @ Error::Io(_)) = outcome {
                return Err(fault.into());
            }
            rows.settle();
            applied.borrow_mut().last = Some(entry.log_id.into());
            responder.into_iter().for_each(|responder| responder.send(outcome.clone()));
        }
        Ok(())
    }

    async fn get_snapshot_builder(&mut self) -> Self {
        self.clone()
    }

    async fn install_snapshot(&mut self, _: &SnapshotMetaOf<Types>, (): ()) -> io::Result<()> {
        Err(io::Error::other("a group of one has no leader to take a snapshot from"))
    }

    async fn get_current_snapshot(&mut self) -> io::Result<Option<SnapshotOf<Types, ()>>> {
        Ok(None)
    }
}

impl RaftSnapshotBuilder<Types> for Storage {
    type SnapshotData = ();

    async fn build_snapshot(&mut self) -> io::Result<SnapshotOf<Types, ()>> {
        let (last_log_id, last_membership) = self.applied_state().await?;
        Ok(SnapshotOf::<Types, ()> {
            meta: SnapshotMetaOf::<Types> { last_log_id, last_membership },
            snapshot: (),
        })
    }
}
