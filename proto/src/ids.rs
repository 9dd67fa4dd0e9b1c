//! The small identifiers, each a type of its own.

use std::fmt;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};

/// The number of an object storage target.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct OstIndex(pub u16);

/// The number of a metadata target.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct MdtIndex(pub u16);

/// The number of one of a target's replicas. It stays when the device is replaced.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ReplicaIndex(pub u8);

/// Something that stores state and answers requests.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Target {
    /// The management target, which holds the cluster map.
    Mgt,
    /// A metadata target.
    Mdt(MdtIndex),
    /// An object storage target.
    Ost(OstIndex),
}

impl Target {
    /// The numbers of replicas that it may be formed with. The last is the most that it may grow to.
    pub fn replica_counts(self) -> [u8; 3] {
        if let Self::Ost(_) = self { [1, 2, 3] } else { [1, 3, 5] }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Mgt => f.write_str("MGT"),
            Self::Mdt(index) => write!(f, "MDT{:04x}", index.0),
            Self::Ost(index) => write!(f, "OST{:04x}", index.0),
        }
    }
}

/// The interval between two snapshots. Snapshot *n* starts epoch *n*, and holds what was done in all earlier ones.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Epoch(pub u32);

/// One client's life, from connecting until it leaves or is evicted. Random, and never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct SessionId(pub u128);

impl fmt::Display for SessionId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:032x}", self.0)
    }
}

/// Names a mutation, so that it takes effect once however often it is sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RequestId {
    /// The sender.
    pub session: SessionId,
    /// Counts the sender's requests to one target.
    pub number: u64,
    /// The lowest number that the sender still awaits. The target refuses and forgets lower ones.
    pub floor: u64,
}

/// A point in wall-clock time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Timestamp {
    /// Seconds since the Unix epoch, negative before it.
    pub secs: i64,
    /// Nanoseconds after `secs`.
    pub nanos: u32,
}

impl Timestamp {
    /// Its nanoseconds since the epoch, as far as they fit.
    pub fn wrapping_nanos(self) -> u64 {
        self.secs.cast_unsigned().wrapping_mul(1_000_000_000).wrapping_add(self.nanos.into())
    }

    /// In UTC, as RFC 3339 writes it.
    pub fn date(self) -> String {
        // `humantime` takes only the years from 1970 to 9999.
        let time = UNIX_EPOCH + Duration::from_secs(self.secs.clamp(0, 1 << 37).cast_unsigned());
        humantime::format_rfc3339_seconds(time).to_string()
    }

    /// The time that lies `duration` later.
    #[must_use]
    pub fn plus(self, duration: Duration) -> Self {
        let total = duration.saturating_add(Duration::from_nanos(self.nanos.into()));
        Self { secs: self.secs.saturating_add_unsigned(total.as_secs()), nanos: total.subsec_nanos() }
    }
}

impl From<Duration> for Timestamp {
    fn from(since_epoch: Duration) -> Self {
        Self::default().plus(since_epoch)
    }
}

impl From<SystemTime> for Timestamp {
    fn from(time: SystemTime) -> Self {
        match time.duration_since(UNIX_EPOCH) {
            Ok(after) => after.into(),
            Err(before) => {
                let before = before.duration();
                let secs = (-1i64).saturating_sub_unsigned(before.as_secs());
                Self { secs, nanos: 0 }.plus(Duration::new(0, 1_000_000_000 - before.subsec_nanos()))
            }
        }
    }
}

impl From<Timestamp> for SystemTime {
    fn from(time: Timestamp) -> Self {
        let whole = Duration::from_secs(time.secs.unsigned_abs());
        let secs = if time.secs < 0 { UNIX_EPOCH.checked_sub(whole) } else { UNIX_EPOCH.checked_add(whole) };
        secs.and_then(|secs| secs.checked_add(Duration::from_nanos(time.nanos.into()))).unwrap_or(UNIX_EPOCH)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_before_1970_keep_their_nanoseconds() {
        for time in [Timestamp { secs: -2, nanos: 250 }, Timestamp { secs: -2, nanos: 0 }] {
            assert_eq!(Timestamp::from(SystemTime::from(time)), time);
        }
        let just_before = UNIX_EPOCH - Duration::from_nanos(1);
        assert_eq!(Timestamp::from(just_before), Timestamp { secs: -1, nanos: 999_999_999 });
    }
}
