//! Noticing that the device has stopped answering. Time is counted in ticks, so that a process that
//! was itself held up does not blame its device.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::time::Duration;

use tokio::time::Instant;

/// The device is hung once it has kept something waiting for this many ticks, and answered nothing.
/// A saturated disk can be silent for several seconds.
const SILENT_TICKS: u64 = 25;
/// A device that answers others is only slow, until one wait has lasted this long.
const STUCK_TICKS: u64 = 75;

#[derive(Default)]
pub(crate) struct Watchdog {
    tick: Cell<u64>,
    answered: Cell<u64>,
    /// How many of the waits began in each tick.
    waits: RefCell<BTreeMap<u64, usize>>,
    /// The lengths of all reads and writes of data added up, and of all waits for a commit.
    pub(super) transferring: Cell<Duration>,
    pub(super) committing: Cell<Duration>,
    /// How many of both have ended.
    pub(super) timed: Cell<u64>,
}

struct Wait<'a>(&'a Watchdog, u64);

impl Watchdog {
    pub(super) async fn watch<T>(&self, io: impl Future<Output = T>) -> T {
        self.time(&self.transferring, io).await
    }

    pub(super) async fn time<T>(&self, total: &Cell<Duration>, io: impl Future<Output = T>) -> T {
        let began = Instant::now();
        let outcome = self.watch_index(io).await;
        self.answered.set(self.tick.get());
        total.update(|total| total + began.elapsed());
        self.timed.update(|count| count + 1);
        outcome
    }

    /// The index may answer from its cache, which says nothing of the device.
    pub(super) async fn watch_index<T>(&self, io: impl Future<Output = T>) -> T {
        *self.waits.borrow_mut().entry(self.tick.get()).or_default() += 1;
        let _wait = Wait(self, self.tick.get());
        io.await
    }

    pub(super) fn waiting(&self) -> u64 {
        self.waits.borrow().values().sum::<usize>() as u64
    }

    pub(crate) fn tick(&self) {
        self.tick.update(|tick| tick + 1);
    }

    pub(crate) fn is_hung(&self) -> bool {
        let since = |tick: u64| self.tick.get() - tick;
        let longest = self.waits.borrow().first_key_value().map_or(0, |(began, _)| since(*began));
        longest.min(since(self.answered.get())) >= SILENT_TICKS || longest >= STUCK_TICKS
    }
}

impl Drop for Wait<'_> {
    fn drop(&mut self) {
        let mut waits = self.0.waits.borrow_mut();
        let count = waits.get_mut(&self.1).expect("counted when it began");
        *count -= 1;
        if *count == 0 {
            waits.remove(&self.1);
        }
    }
}
