//! Counting and timing requests, from any thread and with no lock.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use sheen_proto::activity::{BOUNDS, Op, Tally};
use tokio::time::Instant;

/// The requests that one replica or one gateway has served.
#[derive(Default)]
pub struct Meter {
    ops: [Counters; Op::ALL.len()],
    in_flight: AtomicU64,
}

#[derive(Default)]
struct Counters {
    buckets: [AtomicU64; BOUNDS.len() + 1],
    nanos: AtomicU64,
    failures: AtomicU64,
}

/// A request that is under way until this is dropped.
pub struct Timer {
    meter: Arc<Meter>,
    op: Op,
    began: Instant,
}

impl Meter {
    /// Starts timing a request.
    pub fn begin(self: &Arc<Self>, op: Op) -> Timer {
        self.in_flight.fetch_add(1, Relaxed);
        Timer { meter: self.clone(), op, began: Instant::now() }
    }

    /// How many are under way.
    pub fn in_flight(&self) -> u64 {
        self.in_flight.load(Relaxed)
    }

    /// Those that have ended, of each kind that has any.
    pub fn tallies(&self) -> BTreeMap<Op, Tally> {
        let tallies = self.ops.iter().map(|Counters { buckets, nanos, failures }| Tally {
            buckets: buckets.each_ref().map(|count| count.load(Relaxed)),
            nanos: nanos.load(Relaxed),
            failures: failures.load(Relaxed),
        });
        Op::ALL.iter().copied().zip(tallies).filter(|(_, tally)| tally.count() > 0).collect()
    }
}

impl Timer {
    /// Counts it as one of the [`Tally::failures`].
    pub fn fail(&self) {
        self.meter.ops[self.op as usize].failures.fetch_add(1, Relaxed);
    }

    pub(crate) fn nanos(&self) -> u64 {
        self.began.elapsed().as_nanos().try_into().unwrap_or(u64::MAX)
    }
}

impl Drop for Timer {
    fn drop(&mut self) {
        let counters = &self.meter.ops[self.op as usize];
        let nanos = self.nanos();
        counters.buckets[BOUNDS.partition_point(|micros| micros * 1000 < nanos)].fetch_add(1, Relaxed);
        counters.nanos.fetch_add(nanos, Relaxed);
        self.meter.in_flight.fetch_sub(1, Relaxed);
    }
}
