//! A member's log and state machine on its volume.
//!
//! The log lives in the journal, so a commit costs one flush for however many entries wait. A
//! checkpoint stores the state machine's rows together with the vote and the entries not yet
//! applied, and so frees the journal. After a restart the log begins at the last applied entry.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fmt::Debug;
use std::io;
use std::ops::RangeBounds;
use std::rc::Rc;
use std::sync::Arc;

use futures_util::{Stream, TryStreamExt};
use openraft::storage::{EntryResponder, IOFlushed, RaftLogStorage, RaftStateMachine};
use openraft::type_config::alias::{
    EntryOf, LogIdOf, SnapshotMetaOf, SnapshotOf, StoredMembershipOf, VoteOf,
};
use openraft::{EntryPayload, LogState, RaftLogReader, RaftSnapshotBuilder};
use sheen_proto::{Error, Result};
use sheen_volume::stored::encode;
use sheen_volume::{Awaited, Batch, Changes, Flushed, Key, Owner, Watchdog};
use tokio::sync::{Notify, oneshot};
use tokio_util::sync::DropGuard;

use super::rows::Rows;
use super::snapshot::Contents;
use super::stored::{Applied, Checkpoint, Entry, EntryId, Record, Vote};
use super::types::{Apply, Proposal, Types};

/// This member's vote and log. Each checkpoint writes it, so one that comes with a snapshot is replaced.
const RAFT_ROW: u8 = b'R';
/// The term in which the group went on without the members that it had lost, if it ever has.
const FIRST_TERM: u8 = b'T';
/// One message carries entries up to this size, or else one.
const APPEND_BYTES: usize = 90 << 10;
/// How much of the log is kept in memory for a member that falls behind.
const KEPT_BYTES: usize = 32 << 20;

#[derive(Clone, Default)]
struct Log {
    vote: Option<Vote>,
    entries: BTreeMap<u64, Entry>,
}

type OnFlushed = Box<dyn FnOnce()>;

pub(super) struct Member {
    pub(super) rows: Rows,
    pub(super) commits: Cell<u64>,
    pub(super) watchdog: Watchdog,
    /// The last batch of the journal.
    pub(super) mark: Cell<u64>,
    pub(super) installed: Cell<u64>,
    /// Those who want a checkpoint, and those whose checkpoint is being written.
    waiting: RefCell<[Vec<oneshot::Sender<()>>; 2]>,
    /// The place of the snapshot that the next checkpoint is to adopt.
    adopting: RefCell<Option<Applied>>,
    /// The vote under which this member leads, and its service's tasks.
    tenure: RefCell<Option<(Vote, DropGuard)>>,
    tenure_ended: Notify,
    /// Signalled when a peer says that the group has gone on without this member.
    pub(super) ousted: Notify,
    /// Each snapshot that is being sent holds a clone.
    sending: Rc<()>,
    wake: Notify,
    /// The bytes appended since the log was last found long, and the signal for that.
    appended_bytes: Cell<usize>,
    grown: Notify,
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
    pub(super) fn recover(rows: Rows, batches: &[Batch], mark: u64, apply: Apply) -> Result<Self> {
        let Checkpoint { vote, applied, entries } = rows.get(&Key::new(RAFT_ROW))?.unwrap_or_default();
        let mut log = Log { vote, entries };
        for batch in batches {
            batch.decode()?.iter().for_each(|record| log.take(record));
        }
        log.drop_through(applied.last);
        let durable = RefCell::new(log.clone());
        let log = RefCell::new(log);
        let purged = Cell::new(applied.last);
        let applied = RefCell::new(applied);
        Ok(Self {
            rows,
            commits: Cell::new(0),
            watchdog: Watchdog::default(),
            mark: Cell::new(mark),
            installed: Cell::new(0),
            waiting: RefCell::default(),
            adopting: RefCell::default(),
            tenure: RefCell::default(),
            tenure_ended: Notify::new(),
            ousted: Notify::new(),
            sending: Rc::default(),
            wake: Notify::new(),
            appended_bytes: Cell::new(0),
            grown: Notify::new(),
            apply,
            log,
            durable,
            purged,
            applied,
            queue: RefCell::default(),
        })
    }

    /// Whether `vote` is on the device, and `entry` is too or is committed.
    pub(super) fn has_durably(&self, vote: Vote, entry: Option<EntryId>) -> bool {
        let durable = self.durable.borrow();
        let applied = self.applied.borrow().last;
        let has = |entry: EntryId| {
            applied.is_some_and(|last| entry.index <= last.index)
                || durable.entries.get(&entry.index).is_some_and(|own| own.id == entry)
        };
        durable.vote == Some(vote) && entry.is_none_or(has)
    }

    /// Whether a leader can have committed `entry`, given what has been applied here.
    pub(super) fn may_be_committed(&self, entry: EntryId) -> bool {
        self.applied.borrow().last.is_none_or(|last| last.fits(entry))
    }

    /// Looks at the rows as they will be if the whole log is committed.
    pub(super) fn foresee<T>(&self, look: impl FnOnce(&Rows) -> T) -> T {
        let next = self.applied.borrow().last.map_or(0, |last| last.index + 1);
        for command in self.log.borrow().entries.range(next..).filter_map(|(_, entry)| entry.command()) {
            let _ = self.rows.atomically(|| (self.apply)(&self.rows, command));
        }
        let seen = look(&self.rows);
        self.rows.swap_staged(Default::default());
        seen
    }

    /// The last entry of the log, committed or not.
    pub(super) fn last_entry(&self) -> Option<EntryId> {
        self.log.borrow().entries.last_key_value().map(|(_, entry)| entry.id).or(self.purged.get())
    }

    /// Whether only a member that the group has gone on without can have cast `vote`.
    pub(super) fn is_outlived(&self, vote: Vote) -> bool {
        matches!(self.rows.get::<u64>(&Key::new(FIRST_TERM)), Ok(Some(first)) if vote.term < first)
    }

    /// Takes the whole log for committed, and returns the voters that it ends with.
    pub(super) fn apply_whole_log(&self) -> Result<BTreeSet<u64>> {
        let applied = &mut *self.applied.borrow_mut();
        for entry in self.log.borrow().entries.values() {
            if let Some(Err(fault @ Error::Io(_))) =
                entry.command().map(|command| self.rows.atomically(|| (self.apply)(&self.rows, command)))
            {
                return Err(fault);
            }
            self.rows.settle();
            applied.take(entry);
        }
        Ok(applied.membership().voter_ids().collect())
    }

    /// Has `member` be the only one, in a term of at least `least_term`, from the next checkpoint on. The whole log has
    /// been applied.
    pub(super) fn lead_alone(&self, member: u64, least_term: u64) {
        let term = self.log.borrow().vote.map_or(0, |vote| vote.term + 1).max(least_term);
        let vote = self.applied.borrow_mut().found_anew(member, term);
        self.rows.put(Key::new(FIRST_TERM), &term);
        self.rows.settle();
        self.durable.replace(Log { vote: Some(vote), entries: BTreeMap::new() });
    }

    pub(super) fn log_len(&self) -> u64 {
        self.log.borrow().entries.len() as u64
    }

    /// Waits until the log has grown by much, and returns the last entry that is not worth keeping.
    pub(super) async fn surplus(&self) -> Option<u64> {
        self.grown.notified().await;
        let log = self.log.borrow();
        let mut bytes = 0;
        let mut newest_first = log.entries.iter().rev();
        let last = newest_first.find(|(_, entry)| {
            bytes += entry.weight();
            bytes > KEPT_BYTES
        });
        last.map(|(index, _)| *index)
    }

    /// Returns once the rows as they are now are in the index.
    pub(super) async fn checkpoint(&self) {
        let (done, stored) = oneshot::channel();
        self.waiting.borrow_mut()[0].push(done);
        self.wake.notify_one();
        let _ = stored.await;
    }

    /// Whether no other vote has been saved since, or is being saved.
    pub(super) fn stands_by(&self, vote: &VoteOf<Types>) -> bool {
        self.log.borrow().vote.is_some_and(|saved| saved.agrees(vote.into()))
    }

    /// Keeps `tasks` running until another vote is saved, which is before any other leader's entry is applied.
    pub(super) async fn hold_tenure(&self, vote: &VoteOf<Types>, tasks: DropGuard) {
        if self.stands_by(vote) {
            self.tenure.replace(Some((vote.into(), tasks)));
            self.tenure_ended.notified().await;
        }
    }

    pub(super) fn end_tenure(&self) {
        self.tenure.take();
        self.tenure_ended.notify_waiters();
    }

    fn journal(&self, record: Record, on_flushed: Option<OnFlushed>) {
        if let Record::Append(entry) = &record {
            self.appended_bytes.update(|bytes| bytes + entry.weight());
            if self.appended_bytes.get() > KEPT_BYTES / 4 {
                self.appended_bytes.set(0);
                self.grown.notify_one();
            }
        }
        self.log.borrow_mut().take(&record);
        self.queue.borrow_mut().push_back((record, on_flushed));
        self.watchdog.begin(Awaited::Record);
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

    async fn committed(&self, pending: Self::Pending, proof: Flushed) -> Result<()> {
        self.mark.set(proof.batch());
        self.commits.update(|count| count + 1);
        self.watchdog.finish(Awaited::Record, pending.len());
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
        !self.waiting.borrow()[0].is_empty()
    }

    fn capture(&self) -> Arc<Changes> {
        self.watchdog.begin(Awaited::Checkpoint);
        if let Some(snapshot) = self.adopting.take() {
            self.rows.adopt_staged();
            self.applied.replace(snapshot);
        }
        let mut durable = self.durable.borrow_mut();
        let applied = self.applied.borrow();
        durable.drop_through(applied.last);
        let row =
            Checkpoint { vote: durable.vote, applied: applied.clone(), entries: durable.entries.clone() };
        self.waiting.borrow_mut().swap(0, 1);
        self.rows.capture(Key::new(RAFT_ROW), encode(&row))
    }

    fn checkpointed(&self) {
        self.watchdog.finish(Awaited::Checkpoint, 1);
        self.rows.checkpointed();
        self.waiting.borrow_mut()[1].drain(..).for_each(|done| done.send(()).unwrap_or(()));
    }
}

impl RaftLogReader<Types> for Storage {
    async fn try_get_log_entries<R: RangeBounds<u64> + Clone + Debug>(
        &mut self,
        range: R,
    ) -> io::Result<Vec<EntryOf<Types>>> {
        Ok(self.0.log.borrow().entries.range(range).map(|(_, entry)| entry.clone().into()).collect())
    }

    async fn limited_get_log_entries(&mut self, start: u64, end: u64) -> io::Result<Vec<EntryOf<Types>>> {
        let log = self.0.log.borrow();
        let mut bytes = 0;
        let fitting = log.entries.range(start..end.max(start)).take_while(|(_, entry)| {
            bytes += entry.weight();
            bytes <= APPEND_BYTES.max(entry.weight())
        });
        Ok(fitting.map(|(_, entry)| entry.clone().into()).collect())
    }

    async fn read_vote(&mut self) -> io::Result<Option<VoteOf<Types>>> {
        Ok(self.0.log.borrow().vote.map(Into::into))
    }
}

impl RaftLogStorage<Types> for Storage {
    type LogReader = Self;

    async fn get_log_state(&mut self) -> io::Result<LogState<Types>> {
        Ok(LogState {
            last_purged_log_id: self.0.purged.get().map(Into::into),
            last_log_id: self.0.last_entry().map(Into::into),
        })
    }

    async fn get_log_reader(&mut self) -> Self {
        self.clone()
    }

    async fn save_vote(&mut self, vote: &VoteOf<Types>) -> io::Result<()> {
        if self.0.tenure.borrow().as_ref().is_some_and(|(own, _)| !own.agrees(vote.into())) {
            self.0.end_tenure();
        }
        self.0.journal_and_wait(Record::Vote(vote.into())).await
    }

    async fn append<I: IntoIterator<Item = EntryOf<Types>>>(
        &mut self,
        entries: I,
        callback: IOFlushed<Types>,
    ) -> io::Result<()> {
        let mut entries = entries.into_iter().peekable();
        let mut callback = Some(callback);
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
    /// Only one that is about to be sent has contents. One that is built merely lets `openraft` purge,
    /// and one that is installed has been staged.
    type SnapshotData = Option<Contents>;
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

    /// Purging while a snapshot is on its way would leave its receiver in need of the next.
    async fn try_create_snapshot_builder(&mut self, force: bool) -> Option<Self> {
        (force || Rc::strong_count(&self.0.sending) == 1).then(|| self.clone())
    }

    async fn get_snapshot_builder(&mut self) -> Self {
        self.clone()
    }

    async fn install_snapshot(
        &mut self,
        meta: &SnapshotMetaOf<Types>,
        _: Option<Contents>,
    ) -> io::Result<()> {
        self.0.adopting.replace(Some(meta.into()));
        self.0.checkpoint().await;
        self.0.installed.update(|count| count + 1);
        Ok(())
    }

    async fn get_current_snapshot(&mut self) -> io::Result<Option<SnapshotOf<Types, Option<Contents>>>> {
        let contents = Contents {
            applied: self.0.applied.borrow().clone(),
            rows: Arc::new(self.0.rows.freeze()?),
            sending: self.0.sending.clone(),
        };
        Ok(contents
            .applied
            .last
            .map(|_| SnapshotOf::<Types, _> { meta: contents.applied.meta(), snapshot: Some(contents) }))
    }
}

impl RaftSnapshotBuilder<Types> for Storage {
    type SnapshotData = Option<Contents>;

    async fn build_snapshot(&mut self) -> io::Result<SnapshotOf<Types, Option<Contents>>> {
        Ok(SnapshotOf::<Types, _> { meta: self.0.applied.borrow().meta(), snapshot: None })
    }
}
