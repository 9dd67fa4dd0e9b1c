//! Noticing that a member's device has stopped answering. A leader can commit without its own, but cannot checkpoint, so
//! it would run out of memory or of room.

use std::cell::Cell;
use std::time::Duration;

/// Time is counted in ticks, so that a process that was itself held up does not blame its device.
pub(super) const TICK: Duration = Duration::from_secs(1);
/// A saturated disk can be silent for several seconds.
const SILENT_TICKS: u32 = 10;
/// A checkpoint is many writes, of which only the end is seen.
const CHECKPOINT_TICKS: u32 = 30;

/// What a device has yet to store, and for how long it has stored nothing.
#[derive(Default)]
pub(super) struct Watchdog {
    records: Cell<usize>,
    checkpoint: Cell<bool>,
    silent_ticks: Cell<u32>,
}

impl Watchdog {
    pub(super) fn awaits_record(&self) {
        self.records.update(|count| count + 1);
    }

    pub(super) fn has_stored(&self, records: usize) {
        self.records.update(|count| count - records);
        self.silent_ticks.set(0);
    }

    pub(super) fn awaits_checkpoint(&self) {
        self.checkpoint.set(true);
    }

    pub(super) fn has_checkpointed(&self) {
        self.checkpoint.set(false);
        self.silent_ticks.set(0);
    }

    pub(super) fn tick(&self) {
        let is_awaited = self.records.get() > 0 || self.checkpoint.get();
        self.silent_ticks.update(|ticks| ticks.saturating_add(is_awaited.into()));
    }

    pub(super) fn is_hung(&self) -> bool {
        self.silent_ticks.get() >= if self.checkpoint.get() { CHECKPOINT_TICKS } else { SILENT_TICKS }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn checkpoints_that_end_are_progress_and_one_that_does_not_is_a_hang() {
        let watchdog = Watchdog::default();
        let is_hung_after = |ticks| {
            (0..ticks).for_each(|_| watchdog.tick());
            watchdog.is_hung()
        };
        assert!(!is_hung_after(100));
        watchdog.awaits_record();
        for _ in 0..3 {
            watchdog.awaits_checkpoint();
            assert!(!is_hung_after(29));
            watchdog.has_checkpointed();
        }
        assert!(!is_hung_after(9) && is_hung_after(1));
        watchdog.has_stored(1);
        watchdog.awaits_checkpoint();
        assert!(!is_hung_after(29) && is_hung_after(1));
    }
}
