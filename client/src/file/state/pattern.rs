//! How far one handle reads ahead, from what its reads have looked like.

use std::ops::Range;

/// The furthest that one handle reads ahead.
const MAX_WINDOW: u64 = 16 << 20;

#[derive(Default)]
pub(crate) struct Pattern {
    /// Where the furthest read of the current run ended.
    next: u64,
    /// How many bytes the run has read.
    run: u64,
    /// Everything before this has been asked for.
    requested_to: u64,
}

impl Pattern {
    pub(crate) fn note_requested(&mut self, end: u64) {
        self.requested_to = end;
    }

    /// Notes a read, and returns what should be asked for now.
    pub(crate) fn observe(&mut self, read: &Range<u64>) -> Range<u64> {
        // Several threads, or an asynchronous reader, take a stream slightly out of order.
        let slack = if self.requested_to > self.next { self.run.min(MAX_WINDOW / 4) } else { 0 };
        let continues = read.start.abs_diff(self.next) <= slack;
        if !continues {
            *self = Self { next: read.end, run: read.end - read.start, requested_to: 0 };
            return 0..0;
        }
        self.run += read.end.saturating_sub(self.next);
        self.next = self.next.max(read.end);
        // The window grows with the evidence, so a short run wastes little.
        self.requested_to.max(read.start)
            ..self.next.saturating_add(self.run.saturating_mul(2).min(MAX_WINDOW))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_window_opens_for_a_stream_and_stays_shut_for_random_reads() {
        let mut pattern = Pattern::default();
        let step = 128 << 10;
        let mut ahead = |start: u64| {
            let wanted = pattern.observe(&(start..start + step));
            pattern.requested_to = wanted.end;
            wanted.end.saturating_sub(start + step)
        };
        assert_eq!([9, 500, 3, 77].map(|at| ahead(at << 20)), [0; 4]);
        let stream: Vec<_> = (0..200).map(|at| ahead((1 << 30) + at * step)).collect();
        assert!(stream.is_sorted() && stream[1] <= 4 * step && stream[199] == MAX_WINDOW);
        assert_eq!(ahead((1 << 30) + 203 * step), MAX_WINDOW, "slightly out of order");
        assert_eq!(ahead(0), 0);
    }
}
