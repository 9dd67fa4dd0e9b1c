//! Snapshots: which there are, and which a schedule keeps.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{Epoch, Error, Result, Timestamp};

/// The name in the root under which they appear.
pub const FOLDER: &[u8] = b".snapshots";
/// The most snapshots at once.
pub const MAX_SNAPSHOTS: usize = 4096;
/// The most that a schedule may keep.
const MAX_SCHEDULED: u32 = 2048;
/// How often a schedule may take one.
pub const INTERVALS: RangeInclusive<Duration> = Duration::from_secs(1)..=Duration::from_hours(24 * 366);
/// How long the targets have to seal a snapshot, which is more than a failover takes. It is then given up.
pub const SEAL_TIME: Duration = Duration::from_secs(13);
/// How long the MDTs have to recall their delegations before that. A client may not answer.
pub const QUIESCE_TIME: Duration = SHOW_TIME;
/// How long its name may take to show: a failover, and then the lease of a client that does not come back.
pub const SHOW_TIME: Duration = SEAL_TIME.saturating_add(crate::mds::LEASE_TIME);

const HOUR: i64 = 3600;
const DAY: i64 = 24 * HOUR;
/// The Unix epoch was on a Thursday.
const SINCE_MONDAY: i64 = 3 * DAY;

/// An epoch, with the servers' signature on it, so that no client can invent one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[expect(missing_docs, reason = "the names say it")]
pub struct Proven {
    pub epoch: Epoch,
    pub proof: [u8; 8],
}

/// What the map says of snapshots.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Snapshots {
    /// The current epoch.
    pub epoch: Epoch,
    /// Those that have been begun, and not deleted.
    pub kept: BTreeSet<Epoch>,
}

impl Snapshots {
    /// The newest snapshot up to `epoch`, or else epoch 0. One that is newer than the map is taken to exist.
    pub fn newest(&self, epoch: Epoch) -> Epoch {
        if epoch > self.epoch {
            epoch
        } else {
            self.kept.range(..=epoch).next_back().copied().unwrap_or_default()
        }
    }

    /// How many have been deleted so far.
    pub fn deletions(&self) -> u64 {
        u64::from(self.epoch.0).saturating_sub(self.kept.len() as u64)
    }

    /// Whether `snapshot` is known to have been deleted.
    pub fn is_deleted(&self, snapshot: Epoch) -> bool {
        self.newest(snapshot) != snapshot
    }
}

/// The bytes that a target has only for snapshots. Each counts for the newest snapshot that holds it.
pub type Retained = BTreeMap<Epoch, u64>;

/// One snapshot.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Snapshot {
    /// Its number.
    pub epoch: Epoch,
    /// Its name in `/.snapshots`.
    pub name: Vec<u8>,
    /// When it was taken.
    pub time: Timestamp,
    /// Whether the schedule took it, and so may prune it.
    pub scheduled: bool,
}

/// A schedule. A snapshot stays if any of the counts keeps it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Retention {
    /// The time between snapshots.
    pub every: Duration,
    /// How many of the newest stay.
    pub last: u32,
    /// For how many of the latest hours that have any the newest stays.
    pub hourly: u32,
    /// The same for days, in UTC.
    pub daily: u32,
    /// The same for weeks, which start on Monday.
    pub weekly: u32,
}

impl Retention {
    /// Refuses what the MGS cannot follow.
    pub fn validate(&self) -> Result<()> {
        match [self.last, self.hourly, self.daily, self.weekly].map(u64::from).iter().sum::<u64>() {
            _ if !INTERVALS.contains(&self.every) => {
                Err(Error::invalid("the time between snapshots must be from a second to a year"))
            }
            0 => Err(Error::invalid("the schedule would keep no snapshot")),
            count if count > MAX_SCHEDULED.into() => {
                Err(Error::invalid(format!("a schedule may keep at most {MAX_SCHEDULED} snapshots")))
            }
            _ => Ok(()),
        }
    }

    /// Which of `all`, given oldest first, are to go.
    pub fn surplus<'a>(&self, all: &'a [Snapshot]) -> Vec<&'a Snapshot> {
        let mut periods = [(self.hourly, HOUR), (self.daily, DAY), (self.weekly, 7 * DAY)]
            .map(|(count, length)| (count as usize, length, BTreeSet::new()));
        let mut is_kept = |age: u32, snapshot: &Snapshot| {
            let mut kept = age < self.last;
            // The times need not be in order: a clock may have stepped, or be another leader's.
            for (count, length, seen) in &mut periods {
                kept |= seen.len() < *count
                    && seen.insert(snapshot.time.secs.saturating_add(SINCE_MONDAY).div_euclid(*length));
            }
            kept
        };
        let scheduled = (0..).zip(all.iter().rev().filter(|snapshot| snapshot.scheduled));
        scheduled.filter(|(age, snapshot)| !is_kept(*age, snapshot)).map(|(_, snapshot)| snapshot).collect()
    }
}

/// Refuses what cannot be a snapshot's name.
pub fn check_name(name: &[u8]) -> Result<()> {
    crate::inode::check_name(name).map_err(|_| {
        Error::invalid("a snapshot's name must have 1 to 255 bytes and no `/`, and cannot be `.` or `..`")
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_schedule_keeps_the_newest_of_each_period_and_all_that_it_did_not_take() {
        let retention = Retention { every: Duration::from_mins(20), last: 2, hourly: 3, daily: 2, weekly: 3 };
        // From Monday 2024-01-01 for 17 days, to 23:40 on a Wednesday.
        let monday = 1_704_067_200;
        let mut all = Vec::new();
        for number in 0..17 * 72 {
            let time = Timestamp { secs: monday + i64::from(number) * 1200, nanos: 0 };
            all.push(Snapshot { epoch: Epoch(number), name: Vec::new(), time, scheduled: number != 5 });
            let surplus: Vec<_> = retention.surplus(&all).iter().map(|snapshot| snapshot.epoch).collect();
            all.retain(|snapshot| !surplus.contains(&snapshot.epoch));
        }
        let kept: Vec<_> =
            all.iter().map(|snapshot| (snapshot.epoch.0 / 72, snapshot.epoch.0 % 72)).collect();
        assert_eq!(kept, [(0, 5), (6, 71), (13, 71), (15, 71), (16, 65), (16, 68), (16, 70), (16, 71)]);
    }

    #[test]
    fn a_clock_that_steps_back_over_midnight_costs_no_day() {
        let times = [DAY / 2, 2 * DAY, 2 * DAY - 5, 2 * DAY + 5].map(|secs| Timestamp { secs, nanos: 0 });
        let all = times.map(|time| Snapshot { epoch: Epoch(1), name: Vec::new(), time, scheduled: true });
        assert_eq!(
            Retention { every: Duration::from_hours(1), last: 0, hourly: 0, daily: 3, weekly: 0 }
                .surplus(&all),
            [&all[1]]
        );
    }
}
