//! Looking out for the kernel's next request for a moment, instead of going to sleep.
//!
//! A program that works through files one by one makes its next request within microseconds. Waking a thread on an idle
//! core takes longer than answering it, above all in a virtual machine.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

const WINDOW: Duration = Duration::from_micros(100);

/// Only one thread polls at a time, and it gives way to any other that has work.
#[derive(Default)]
pub(crate) struct BusyPoll(AtomicBool);

impl BusyPoll {
    pub(crate) fn until(&self, has_request: impl Fn() -> bool) {
        if self.0.swap(true, Ordering::Relaxed) {
            return;
        }
        let began = Instant::now();
        while !has_request() && began.elapsed() < WINDOW {
            std::thread::yield_now();
        }
        self.0.store(false, Ordering::Relaxed);
    }
}
