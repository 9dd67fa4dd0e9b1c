//! The files that are being truncated again and again. A truncate makes writes start over, so the next waits if one has,
//! and twice as long for each further time. No I/O.

use std::collections::BTreeMap;
use std::time::Duration;

use sheen_proto::Fid;
use tokio::time::Instant;

const LONGEST_PAUSE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(crate) struct Cuts(BTreeMap<Fid, Cut>);

/// A file's latest truncate.
struct Cut {
    began: Instant,
    /// The same while it is under way.
    ended: Instant,
    /// The most that a writer has reported since the truncate before.
    setbacks: u8,
}

impl Cuts {
    /// Returns until when a truncate has to wait.
    pub(crate) fn begin(&mut self, fid: Fid, now: Instant) -> Instant {
        let pause = |last: &Cut| (last.ended - last.began).saturating_mul(1 << last.setbacks.min(16));
        let last = self.0.get(&fid).filter(|last| last.setbacks > 0);
        let began = last.map_or(now, |last| now.max(last.ended + pause(last).min(LONGEST_PAUSE)));
        let is_new = self.0.insert(fid, Cut { began, ended: began, setbacks: 0 }).is_none();
        // This is often enough to bound it, and seldom enough to cost little.
        if is_new && self.0.len().is_power_of_two() {
            self.0.retain(|_, cut| cut.ended + LONGEST_PAUSE > now);
        }
        began
    }

    pub(crate) fn end(&mut self, fid: Fid, now: Instant) {
        self.0.entry(fid).and_modify(|cut| cut.ended = now.max(cut.began));
    }

    pub(crate) fn note_setbacks(&mut self, fid: Fid, setbacks: u8) {
        self.0.entry(fid).and_modify(|cut| cut.setbacks = cut.setbacks.max(setbacks));
    }
}
