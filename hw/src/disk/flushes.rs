//! The verdict on a device's flushes.
//!
//! The kernel reports a lost write to only one flush. So a flush counts as a success only if none
//! has failed before it or beside it, and it waits for those beside it to end.
//!
//! That is why every flush has a thread, and none goes through a ring: `redb` flushes with a lock
//! held that its readers need, and a reactor that waits for the lock would never end its own flush.

use std::collections::BTreeSet;
use std::io;

use rustix_futex_sync::{Condvar, Mutex};

#[derive(Debug, Default)]
pub(super) struct Flushes {
    state: Mutex<State>,
    ended: Condvar,
}

#[derive(Debug, Default)]
struct State {
    begun: u64,
    running: BTreeSet<u64>,
    failed: bool,
}

impl Flushes {
    pub(super) fn judge(&self, flush: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
        let mut state = self.state.lock();
        state.begun += 1;
        let number = state.begun;
        state.running.insert(number);
        let result = rustix_futex_sync::MutexGuard::unlocked(&mut state, flush);
        state.running.remove(&number);
        state.failed |= result.is_err();
        self.ended.notify_all();
        result?;
        let begun = state.begun;
        let state = self.ended.wait_while(state, |state| {
            !state.failed && state.running.first().is_some_and(|oldest| *oldest <= begun)
        });
        if state.failed { Err(io::Error::other("another flush failed")) } else { Ok(()) }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;
    use std::time::{Duration, Instant};

    use super::*;

    #[test]
    fn a_flush_fails_with_one_beside_it_or_before_it() {
        let flushes = Flushes::default();
        let (judged, verdict) = mpsc::channel();
        flushes.judge(|| Ok(())).unwrap();
        std::thread::scope(|scope| {
            let slow = || {
                scope.spawn(|| judged.send(flushes.judge(|| Ok(()))));
                let deadline = Instant::now() + Duration::from_secs(20);
                while Some(flushes.state.lock())
                    .is_none_or(|state| state.begun < 3 || state.running.len() > 1)
                {
                    assert!(Instant::now() < deadline);
                    std::thread::yield_now();
                }
                Err(io::Error::other("lost"))
            };
            flushes.judge(slow).unwrap_err();
        });
        verdict.try_recv().unwrap().unwrap_err();
        flushes.judge(|| Ok(())).unwrap_err();
    }
}
