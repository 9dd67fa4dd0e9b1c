//! The records that wait for the journal, and the batch that was applied last. No I/O.
//!
//! Records leave in the order in which they came. Recovery may verify the data of the last batch, so
//! blocks that it both wrote and freed stay intact until another batch follows it.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;

use sheen_volume::fill_batch;
use tokio::sync::{Notify, oneshot};

use super::chunk::{Blocks, Freed};

/// A record, and who is to hear once it is applied.
pub(super) type Waiting<R> = (R, oneshot::Sender<()>);

pub(super) struct Queue<R> {
    waiting: RefCell<VecDeque<Waiting<R>>>,
    awaiting_successor: RefCell<Vec<Blocks>>,
    wake_committer: Notify,
    last_batch: Cell<u64>,
    records: Cell<u64>,
    commits: Cell<u64>,
}

impl<R> Queue<R> {
    pub(super) fn after(last_batch: u64) -> Self {
        Self {
            waiting: RefCell::default(),
            awaiting_successor: RefCell::default(),
            wake_committer: Notify::new(),
            last_batch: Cell::new(last_batch),
            records: Cell::new(0),
            commits: Cell::new(0),
        }
    }

    /// The receiver fails if the record is abandoned.
    pub(super) fn push(&self, record: R) -> oneshot::Receiver<()> {
        let (done, result) = oneshot::channel();
        self.waiting.borrow_mut().push_back((record, done));
        self.wake_committer();
        self.records.update(|count| count + 1);
        result
    }

    pub(super) fn wake_committer(&self) {
        self.wake_committer.notify_one();
    }

    pub(super) fn woken(&self) -> impl Future<Output = ()> {
        self.wake_committer.notified()
    }

    /// The next batch. It is empty if only blocks wait for one.
    pub(super) fn take_batch(&self, encode: impl Fn(&R) -> Vec<u8>) -> Option<(Vec<u8>, Vec<Waiting<R>>)> {
        let batch = fill_batch(&mut self.waiting.borrow_mut(), |(record, _)| encode(record));
        batch.or_else(|| (!self.awaiting_successor.borrow().is_empty()).then(Default::default))
    }

    pub(super) fn note_applied(&self, batch: u64) {
        // The first follows whatever recovery found on the disk.
        assert!(
            self.commits.get() == 0 || batch == self.last_batch.get() + 1,
            "a batch was applied out of order"
        );
        self.last_batch.set(batch);
    }

    /// Recovery has dropped `batch`, whose data was not written.
    pub(super) fn note_dropped(&self, batch: u64) {
        self.last_batch.set(batch - 1);
    }

    /// Takes what the last batch has freed, and returns the blocks that no recovery can look at any more.
    pub(super) fn finish_batch(&self, freed: Vec<Freed>) -> Vec<Blocks> {
        let (own, older): (Vec<_>, Vec<_>) =
            freed.into_iter().partition(|freed| freed.version == self.last_batch.get());
        let mut unused = self.awaiting_successor.replace(own.into_iter().map(|freed| freed.blocks).collect());
        unused.extend(older.into_iter().map(|freed| freed.blocks));
        self.commits.update(|count| count + 1);
        unused
    }

    pub(super) fn abandon(&self) {
        self.waiting.take();
        self.awaiting_successor.take();
    }

    pub(super) fn last_batch(&self) -> u64 {
        self.last_batch.get()
    }

    /// How many records have come since the store was opened.
    pub(super) fn records(&self) -> u64 {
        self.records.get()
    }

    /// How many batches have been finished since the store was opened.
    pub(super) fn commits(&self) -> u64 {
        self.commits.get()
    }
}

#[cfg(test)]
mod tests {
    use tokio::sync::oneshot::error::TryRecvError;

    use super::*;

    fn next_batch(queue: &Queue<u8>) -> Option<Vec<u8>> {
        queue.take_batch(|byte| vec![*byte]).map(|(bytes, _)| bytes)
    }

    #[test]
    fn records_leave_in_order_and_once() {
        let queue = Queue::after(0);
        let _results = [3, 1, 2].map(|byte| queue.push(byte));
        assert_eq!(next_batch(&queue), Some(vec![3, 1, 2]));
        assert_eq!(next_batch(&queue), None);
    }

    #[test]
    fn blocks_that_a_batch_wrote_and_freed_wait_for_the_next_even_if_that_is_empty() {
        let queue = Queue::after(6);
        queue.note_applied(7);
        let freed = [(0..1, 7), (1..2, 6), (2..3, 5), (3..4, 7)];
        let freed = freed.map(|(blocks, version)| Freed { blocks, version });
        assert_eq!(queue.finish_batch(freed.into()), [1..2, 2..3]);
        assert_eq!(next_batch(&queue), Some(Vec::new()));
        queue.note_applied(8);
        assert_eq!(queue.finish_batch(Vec::new()), [0..1, 3..4]);
        assert_eq!(next_batch(&queue), None);
    }

    #[test]
    fn an_abandoned_record_fails_its_writer() {
        let queue = Queue::after(0);
        let mut result = queue.push(1);
        assert_eq!(result.try_recv(), Err(TryRecvError::Empty));
        queue.abandon();
        assert_eq!(result.try_recv(), Err(TryRecvError::Closed));
        assert_eq!(next_batch(&queue), None);
    }
}
