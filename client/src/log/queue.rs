//! The records that the MDS has yet to commit, in order. No I/O.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use sheen_proto::activity::Label;
use sheen_proto::mds::log::Record;
use sheen_proto::mds::{MAX_AT_ONCE, Storage};
use sheen_proto::{Fid, Result, Timestamp, encoded_len};
use tokio::sync::oneshot;

/// The most bytes of records in a request.
const REQUEST_BYTES: usize = 88 << 10;
/// With this many records, a further call waits.
const MAX_RECORDS: u64 = 4 * MAX_AT_ONCE as u64;

/// The place after a record: how many the log has had up to there.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Position(u64);

/// A record's outcome, and for a spill where the file now is.
pub(crate) type Answer = Result<Option<Storage>>;

pub(crate) struct Entry {
    pub(crate) record: Record,
    job: Label,
    /// Whoever does it another way if it is refused.
    pub(crate) waiter: Option<oneshot::Sender<Answer>>,
}

#[derive(Default)]
pub(crate) struct Queue {
    entries: VecDeque<Entry>,
    answered: Position,
    /// Of the last record that concerns each inode.
    latest: BTreeMap<Fid, Position>,
    awaited: Position,
    /// The records up to here are from before a suspension.
    outdated: Position,
    has_sender: bool,
    last_time: Timestamp,
}

impl Queue {
    pub(crate) fn end(&self) -> Position {
        Position(self.answered.0 + self.entries.len() as u64)
    }

    /// The time of the next record. No two have the same, so each changes its directory's mtime.
    pub(crate) fn next_time(&mut self, now: Timestamp) -> Timestamp {
        let next = self.last_time.plus(Duration::from_nanos(1));
        let was_set_back = now.plus(Duration::from_secs(1)) < next;
        self.last_time = if was_set_back { now } else { now.max(next) };
        self.last_time
    }

    pub(crate) fn push(&mut self, record: Record, waiter: Option<oneshot::Sender<Answer>>) {
        let position = Position(self.end().0 + 1);
        self.latest.extend(record.inodes().map(|fid| (fid, position)));
        self.entries.push_back(Entry { record, job: sheen_cluster::job::current(), waiter });
    }

    /// Adds a record whose call waits for the answer.
    pub(crate) fn push_awaited(&mut self, record: Record) -> oneshot::Receiver<Answer> {
        let (waiter, answer) = oneshot::channel();
        self.push(record, Some(waiter));
        answer
    }

    pub(crate) fn concerns(&self, fid: Fid) -> bool {
        self.latest.contains_key(&fid)
    }

    /// What must be committed before the MDS knows these inodes as they are.
    pub(crate) fn latest_of(&self, inodes: &[Fid]) -> Position {
        inodes.iter().filter_map(|fid| self.latest.get(fid).copied()).max().unwrap_or_default()
    }

    /// What must be committed before there is room for another record.
    pub(crate) fn room(&self) -> Position {
        Position(self.end().0.saturating_sub(MAX_RECORDS))
    }

    /// Returns whether `position` is still to be reached, which is then urgent.
    pub(crate) fn wait_for(&mut self, position: Position) -> bool {
        self.awaited = self.awaited.max(position);
        self.answered < position
    }

    pub(crate) fn is_urgent(&self) -> bool {
        self.answered < self.awaited || self.entries.len() >= MAX_AT_ONCE
    }

    pub(crate) fn outdate(&mut self) {
        self.outdated = self.end();
    }

    pub(crate) fn is_outdated(&self) -> bool {
        self.answered < self.outdated
    }

    /// Returns whether the caller has to start the sender.
    pub(crate) fn begin_sending(&mut self) -> bool {
        !self.entries.is_empty() && !std::mem::replace(&mut self.has_sender, true)
    }

    /// Returns whether the sender is done.
    pub(crate) fn end_sending(&mut self) -> bool {
        self.has_sender = !self.entries.is_empty();
        !self.has_sender
    }

    /// The records of the next request, and the job to charge with it.
    pub(crate) fn batch(&self) -> (Vec<Record>, Label) {
        let mut bytes = 0;
        let fits = |entry: &&Entry| {
            let is_first = bytes == 0;
            bytes += encoded_len(&entry.record);
            is_first || bytes <= REQUEST_BYTES
        };
        let entries = self.entries.iter().take(MAX_AT_ONCE).take_while(fits);
        let is_work = |entry: &&Entry| !matches!(entry.record, Record::Close(..));
        let job = self.entries.iter().find(is_work).map(|entry| entry.job).unwrap_or_default();
        (entries.map(|entry| entry.record.clone()).collect(), job)
    }

    pub(crate) fn first(&self) -> Option<&Record> {
        self.entries.front().map(|entry| &entry.record)
    }

    /// Takes out the first record, which has had its answer.
    pub(crate) fn pop(&mut self) -> Option<Entry> {
        let entry = self.entries.pop_front()?;
        self.answered.0 += 1;
        for fid in entry.record.inodes() {
            self.latest.extract_if(fid..=fid, |_, latest| *latest == self.answered).count();
        }
        Some(entry)
    }
}

#[cfg(test)]
mod tests {
    use sheen_proto::small::{Contents, MAX_SMALL};

    use super::*;

    #[test]
    fn a_request_waits_only_for_its_inodes_and_a_batch_has_a_bound() {
        let mut queue = Queue::default();
        let [one, other] = [10, 11].map(|oid| Fid { oid, ..Fid::ROOT });
        let contents = Contents::new(vec![0; MAX_SMALL as usize].into());
        let store = |fid| Record::Store { fid, contents: contents.clone(), stamp: Timestamp::default() };
        [store(one), Record::Close(one, None), store(other)]
            .into_iter()
            .for_each(|record| queue.push(record, None));
        assert!(!queue.wait_for(queue.latest_of(&[Fid::ROOT])) && !queue.is_urgent());
        assert!(queue.wait_for(queue.latest_of(&[one])) && queue.is_urgent());
        assert_eq!(queue.batch().0.len(), 2);
        queue.pop();
        assert!(queue.concerns(one));
        queue.pop();
        assert!(!queue.concerns(one) && queue.concerns(other) && !queue.is_urgent());
    }
}
