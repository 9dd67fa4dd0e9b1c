//! The I/O watchdog: what waits for a device, and whether the device has stopped answering. Its owner tells it the time,
//! so that a process that was itself held up does not blame its device.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::time::Duration;

use tokio::time::Instant;

/// A device is hung once it has kept something waiting for this long, and answered nothing. A saturated disk can be
/// silent for several seconds.
const SILENT: Duration = Duration::from_secs(10);
/// A device that answers others is only slow, until one request has waited this long. A checkpoint gets as long.
const STUCK: Duration = Duration::from_secs(30);

/// What can wait for a device.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Awaited {
    /// A read, a write or a commit that somebody waits for.
    Request,
    /// A record of the journal. It may wait behind any number of checkpoints.
    Record,
    /// A checkpoint: many writes, of which only the end is seen.
    Checkpoint,
}

/// The watchdog of one device.
#[derive(Default)]
pub struct Watchdog {
    now: Cell<Duration>,
    answered: Cell<Duration>,
    /// How many of the waits began at each time.
    waits: RefCell<BTreeMap<(Duration, Awaited), usize>>,
    /// The lengths of all reads and writes of data, added up.
    pub transferring: Cell<Duration>,
    /// The same of all waits for a commit.
    pub committing: Cell<Duration>,
    /// How many of both have ended.
    pub timed: Cell<u64>,
}

/// A request that is waiting, since this time.
struct Wait<'a>(&'a Watchdog, Duration);

impl Watchdog {
    /// Notes that one more of `what` waits.
    pub fn begin(&self, what: Awaited) {
        *self.waits.borrow_mut().entry((self.now.get(), what)).or_default() += 1;
    }

    /// Notes that the device has stored the oldest `count` of `what`.
    pub fn finish(&self, what: Awaited, count: usize) {
        for _ in 0..count {
            let Some(began) = self.oldest(what) else { break };
            self.end(began, what);
        }
        self.answered.set(self.now.get());
    }

    fn oldest(&self, what: Awaited) -> Option<Duration> {
        self.waits.borrow().keys().find(|(_, kind)| *kind == what).map(|(began, _)| *began)
    }

    fn end(&self, began: Duration, what: Awaited) {
        let mut waits = self.waits.borrow_mut();
        let count = waits.get_mut(&(began, what)).expect("counted when it began");
        *count -= 1;
        if *count == 0 {
            waits.remove(&(began, what));
        }
    }

    /// Watches a read or a write of data.
    pub async fn watch<T>(&self, io: impl Future<Output = T>) -> T {
        self.time(&self.transferring, io).await
    }

    /// Watches a request, and adds its length to `total`.
    pub async fn time<T>(&self, total: &Cell<Duration>, io: impl Future<Output = T>) -> T {
        let began = Instant::now();
        let outcome = self.watch_index(io).await;
        self.answered.set(self.now.get());
        total.update(|total| total + began.elapsed());
        self.timed.update(|count| count + 1);
        outcome
    }

    /// Watches a request to the index. That may answer from its cache, which says nothing of the device.
    pub async fn watch_index<T>(&self, io: impl Future<Output = T>) -> T {
        self.begin(Awaited::Request);
        let _wait = Wait(self, self.now.get());
        io.await
    }

    /// How many are waiting.
    pub fn waiting(&self) -> u64 {
        self.waits.borrow().values().sum::<usize>() as u64
    }

    /// Moves its time on by the `interval` that the owner meant to sleep for.
    pub fn tick(&self, interval: Duration) {
        self.now.update(|now| now + interval);
    }

    /// Whether the device has stopped answering.
    pub fn is_hung(&self) -> bool {
        let since = |time: Duration| self.now.get() - time;
        let longest =
            self.waits.borrow().first_key_value().map_or(Duration::ZERO, |((began, _), _)| since(*began));
        let patience = if self.oldest(Awaited::Checkpoint).is_some() { STUCK } else { SILENT };
        longest.min(since(self.answered.get())) >= patience
            || self.oldest(Awaited::Request).is_some_and(|began| since(began) >= STUCK)
    }
}

impl Drop for Wait<'_> {
    fn drop(&mut self) {
        self.0.end(self.1, Awaited::Request);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn checkpoints_that_end_are_progress_and_one_that_does_not_is_a_hang() {
        let watchdog = Watchdog::default();
        let is_hung_after = |seconds| {
            watchdog.tick(Duration::from_secs(seconds));
            watchdog.is_hung()
        };
        assert!(!is_hung_after(100));
        watchdog.begin(Awaited::Record);
        for _ in 0..3 {
            watchdog.begin(Awaited::Checkpoint);
            assert!(!is_hung_after(29));
            watchdog.finish(Awaited::Checkpoint, 1);
        }
        assert!(!is_hung_after(9) && is_hung_after(1));
        watchdog.finish(Awaited::Record, 1);
        watchdog.begin(Awaited::Checkpoint);
        assert!(!is_hung_after(29) && is_hung_after(1));
    }
}
