//! Scrubbing: a walk over one target in steps, each of which verifies and repairs a little.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{Fid, Timestamp};

/// How often the MGS scrubs unless it is told otherwise.
pub const DEFAULT_INTERVAL: Duration = Duration::from_secs(14 * 24 * 3600);
/// What it can be told.
pub const INTERVALS: RangeInclusive<Duration> = Duration::from_secs(1)..=Duration::from_hours(24 * 3653);
/// The most files, and the most faults, that the MGS remembers of a scheduled scrub.
pub const MAX_REMEMBERED: usize = 100;

/// An object and a chunk of it, at which a step starts. The chunks that only snapshots hold come last.
pub type Cursor = (Fid, u64);
/// The lowest one.
pub const START: Cursor = (Fid { seq: 0, oid: 0, ver: 0 }, 0);

/// What a step, or a whole scrub, found.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Findings {
    /// Bytes of file data that were verified, on all replicas together.
    pub checked_bytes: u64,
    /// Bytes that were damaged, and have been rewritten from another replica.
    pub repaired_bytes: u64,
    /// The files with bytes that no replica has intact.
    pub lost: BTreeSet<Fid>,
    /// Replicas that could not be checked or whose own structures are damaged, each with the cause.
    pub faults: Vec<String>,
}

/// The outcome of one step.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Step {
    /// What it found.
    pub findings: Findings,
    /// Where the next one starts, unless the target is done.
    pub next: Option<Cursor>,
}

/// The scrubs that the MGS runs.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Schedule {
    /// The time from the end of one to the start of the next.
    pub every: Option<Duration>,
    /// Whether one is under way.
    pub running: bool,
    /// When the last one ended, and what it found.
    pub last: Option<(Timestamp, Findings)>,
}

impl Findings {
    /// Adds what a further step found.
    pub fn absorb(&mut self, more: Self) {
        self.checked_bytes = self.checked_bytes.saturating_add(more.checked_bytes);
        self.repaired_bytes = self.repaired_bytes.saturating_add(more.repaired_bytes);
        self.lost.extend(more.lost);
        self.faults.extend(more.faults);
    }
}
