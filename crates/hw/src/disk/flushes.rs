//! The verdict on a device's flushes.
//!
//! The kernel reports a lost write to only one flush. So a flush counts as a success only if none
//! has failed before it or beside it, and it waits for those beside it to end.

use std::collections::BTreeSet;
use std::io;

use parking_lot::{Condvar, Mutex};
use tokio::sync::Notify;

#[derive(Debug, Default)]
pub(super) struct Flushes {
    state: Mutex<State>,
    ended_for_threads: Condvar,
    ended_for_tasks: Notify,
}

#[derive(Debug, Default)]
struct State {
    begun: u64,
    running: BTreeSet<u64>,
    failed: bool,
}

/// If it is dropped before it has a result, the flush counts as failed.
struct Running<'a> {
    flushes: &'a Flushes,
    number: u64,
    failed: bool,
}

impl State {
    fn verdict(&self, begun: u64) -> Option<io::Result<()>> {
        match self.running.first() {
            _ if self.failed => Some(Err(io::Error::other("another flush failed"))),
            Some(oldest) if *oldest <= begun => None,
            _ => Some(Ok(())),
        }
    }
}

impl Running<'_> {
    /// Returns how many flushes have begun.
    fn end(mut self, result: io::Result<()>) -> io::Result<u64> {
        self.failed = result.is_err();
        result.map(|()| self.flushes.state.lock().begun)
    }
}

impl Drop for Running<'_> {
    fn drop(&mut self) {
        let mut state = self.flushes.state.lock();
        state.running.remove(&self.number);
        state.failed |= self.failed;
        self.flushes.ended_for_threads.notify_all();
        self.flushes.ended_for_tasks.notify_waiters();
    }
}

impl Flushes {
    fn begin(&self) -> Running<'_> {
        let mut state = self.state.lock();
        state.begun += 1;
        let number = state.begun;
        state.running.insert(number);
        Running { flushes: self, number, failed: true }
    }

    pub(super) fn judge_blocking(&self, flush: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
        let begun = self.begin().end(flush())?;
        let mut state = self.state.lock();
        loop {
            if let Some(verdict) = state.verdict(begun) {
                return verdict;
            }
            self.ended_for_threads.wait(&mut state);
        }
    }

    pub(super) async fn judge(&self, flush: impl Future<Output = io::Result<()>>) -> io::Result<()> {
        let begun = self.begin().end(flush.await)?;
        loop {
            let ended = self.ended_for_tasks.notified();
            if let Some(verdict) = self.state.lock().verdict(begun) {
                return verdict;
            }
            ended.await;
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn a_flush_fails_with_one_beside_it_or_before_it() {
        let flushes = Flushes::default();
        flushes.judge_blocking(|| Ok(())).unwrap();
        let (slow, mut quick) = (flushes.begin(), Box::pin(flushes.judge(async { Ok(()) })));
        assert!((&mut quick).now_or_never().is_none());
        slow.end(Err(io::Error::other("lost"))).unwrap_err();
        quick.now_or_never().unwrap().unwrap_err();
        flushes.judge_blocking(|| Ok(())).unwrap_err();
    }
}
