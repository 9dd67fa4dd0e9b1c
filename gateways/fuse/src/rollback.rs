//! When an asynchronous write past the end fails, the kernel truncates the file to the size that it
//! last saw, which would cut off whatever other clients have added since. That request looks like
//! any `ftruncate`, so it is recognised by what came before it. No I/O.

use std::collections::VecDeque;
use std::ops::Range;

/// The pieces of one write leave fewer gaps than this, since the kernel has no more of them in flight.
const MAX_RUNS: usize = crate::gateway::MAX_BACKGROUND as usize + 1;

/// What one handle has shown the kernel.
pub(crate) struct Rollback {
    /// The kernel believes the file to be at least this long.
    size: u64,
    /// The stretches that it has lately written without a gap, or tried to. The latest is last.
    runs: VecDeque<Run>,
    /// Where the kernel takes a failed write to end.
    failed_end: Option<u64>,
}

struct Run {
    bytes: Range<u64>,
    /// Whether all of it has succeeded, at the kernel's offsets.
    as_asked: bool,
}

/// What may be cut off all the same, since this handle wrote it.
#[derive(Default)]
pub(crate) struct Own(Range<u64>);

impl Rollback {
    pub(crate) fn new(size: u64) -> Self {
        Self { size, runs: VecDeque::new(), failed_end: None }
    }

    /// The kernel has asked for a write to `asked`. It is `in_place` unless it is an append that did not go there.
    pub(crate) fn wrote(&mut self, asked: Range<u64>, in_place: bool, succeeded: bool) {
        if !succeeded {
            self.failed_end = self.failed_end.max(Some(asked.end));
        }
        let mut bytes = if in_place { asked } else { asked.start..asked.start };
        let mut as_asked = in_place && succeeded;
        self.runs.retain(|run| {
            let apart = run.bytes.end < bytes.start || bytes.end < run.bytes.start;
            if !apart {
                bytes = run.bytes.start.min(bytes.start)..run.bytes.end.max(bytes.end);
                as_asked &= run.as_asked;
            }
            apart
        });
        self.runs.push_back(Run { bytes, as_asked });
        if self.runs.len() > MAX_RUNS {
            self.size = self.size.max(self.runs.pop_front().map_or(0, |run| run.known_end()));
        }
    }

    /// Whether a truncate to `size` may be the kernel's undoing of a write. Only the first can be.
    pub(crate) fn undoes(&mut self, size: u64) -> Option<Own> {
        let end = self.failed_end.take()?;
        // All the pieces of that write have been here, so those that succeeded share a run with the one that did not.
        let known = self.runs.iter().map(Run::known_end).fold(self.size, u64::max);
        (known..end).contains(&size).then(|| Own(self.runs.back().map_or(0..0, |run| run.bytes.clone())))
    }
}

impl Run {
    fn known_end(&self) -> u64 {
        if self.as_asked { self.bytes.end } else { 0 }
    }
}

impl Own {
    /// Whether cutting a file from `actual` to `size` bytes drops any others.
    pub(crate) fn would_cut_more(&self, size: u64, actual: u64) -> bool {
        size < actual && (size < self.0.start || actual > self.0.end)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The file was empty when it was opened, and the last of `writes` has failed.
    fn refuses(writes: &[Range<u64>], size: u64, actual: u64) -> bool {
        let mut rollback = Rollback::new(0);
        let (failed, earlier) = writes.split_last().unwrap();
        earlier.iter().for_each(|bytes| rollback.wrote(bytes.clone(), true, true));
        rollback.wrote(failed.clone(), true, false);
        let refused = rollback.undoes(size).is_some_and(|own| own.would_cut_more(size, actual));
        assert!(rollback.undoes(size).is_none());
        refused
    }

    #[test]
    fn pieces_that_succeeded_do_not_hide_the_undoing_of_their_write() {
        assert!(refuses(&[0..10, 20..30, 10..20], 0, 100));
        assert!(!refuses(&[0..10, 20..30, 10..20], 0, 30));
        assert!(refuses(&[0..10, 50..60, 60..70], 10, 60));
    }

    #[test]
    fn a_truncate_below_what_the_kernel_has_written_is_the_programs_own() {
        assert!(!refuses(&[0..10, 50..60], 0, 100));
        let scattered: Vec<_> = (0..1000).map(|at| at * 10..at * 10 + 5).collect();
        assert!(!refuses(&scattered, 9984, 20_000));
        assert!(refuses(&scattered, 9985, 20_000));
    }

    #[test]
    fn only_appends_that_went_where_the_kernel_thinks_may_be_cut() {
        for (in_place, actual, refused) in [(true, 20, false), (true, 25, true), (false, 25, true)] {
            let mut rollback = Rollback::new(0);
            rollback.wrote(0..10, true, true);
            rollback.wrote(10..20, in_place, true);
            rollback.wrote(20..30, false, false);
            assert_eq!(rollback.undoes(5).unwrap().would_cut_more(5, actual), refused);
        }
    }
}
