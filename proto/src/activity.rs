//! What is counted of requests: their kinds, their latencies, and who sent them.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::RangeInclusive;
use std::time::Duration;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::mds::log::Record;
use crate::mds::{Change, Query};
use crate::status::Health;
use crate::{mds, mgs, oss};

/// How long a replica can be asked to watch its requests.
pub const WINDOWS: RangeInclusive<Duration> = Duration::from_millis(100)..=Duration::from_secs(60);
/// The upper ends of a histogram's buckets, in microseconds. One more bucket takes the rest.
pub const BOUNDS: [u64; 18] = [
    25, 50, 100, 250, 500, 1_000, 2_500, 5_000, 10_000, 25_000, 50_000, 100_000, 250_000, 500_000, 1_000_000,
    2_500_000, 5_000_000, 10_000_000,
];
/// Moving this many bytes counts as much as one request.
const BYTES_PER_REQUEST: u64 = 64 << 10;

/// A short name in printable ASCII, and so safe in any report, whoever chose it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Label([u8; Self::MAX_BYTES]);

impl Label {
    /// A longer name is cut.
    pub const MAX_BYTES: usize = 48;
    /// No name.
    pub const NONE: Self = Self([0; Self::MAX_BYTES]);

    /// Any other byte becomes `?`.
    pub fn new(name: &[u8]) -> Self {
        let mut label = Self::NONE;
        for (to, from) in label.0.iter_mut().zip(name) {
            *to = if (b' '..=b'~').contains(from) { *from } else { b'?' };
        }
        label
    }

    /// The name.
    pub fn as_str(&self) -> &str {
        std::str::from_utf8(&self.0[..self.0.partition_point(|byte| *byte != 0)]).expect("it is ASCII")
    }

    /// This name, or `other` if there is none.
    #[must_use]
    pub fn or(self, other: Self) -> Self {
        if self.0[0] == 0 { other } else { self }
    }
}

impl Default for Label {
    fn default() -> Self {
        Self::NONE
    }
}

impl fmt::Debug for Label {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.as_str().fmt(f)
    }
}

impl Serialize for Label {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(self.as_str().as_bytes())
    }
}

impl<'de> Deserialize<'de> for Label {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        <&[u8]>::deserialize(deserializer).map(Self::new)
    }
}

/// Whom a request is charged to. It is the sender's own word, and grants nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sender {
    /// The process, as `HOST:PID`.
    pub client: Label,
    /// The batch job that it works for.
    pub job: Label,
}

macro_rules! ops {
    ($($op:ident $name:literal,)*) => {
        /// A kind of request, to a target or to a gateway.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
        #[expect(missing_docs, reason = "docs/reference/metrics.md lists them")]
        pub enum Op {
            $($op,)*
        }

        impl Op {
            /// In the order of their numbers.
            pub const ALL: &[Self] = &[$(Self::$op,)*];

            /// Its name in reports.
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$op => $name,)*
                }
            }
        }
    };
}

ops! {
    Lookup "lookup",
    GetAttr "getattr",
    SetAttr "setattr",
    ReadDir "readdir",
    Xattr "xattr",
    Open "open",
    Create "create",
    Close "close",
    Link "link",
    Remove "remove",
    Rename "rename",
    Lock "lock",
    Read "read",
    Write "write",
    Sync "sync",
    Allocate "allocate",
    Session "session",
    Replicate "replicate",
    Maintenance "maintenance",
    Other "other",
}

impl mds::Request {
    /// Its kind, unless it is meant to wait.
    pub fn op(&self) -> Option<Op> {
        Some(match self {
            Self::Poll(_) => return None,
            Self::Query { query, .. } => match query {
                Query::Lookup(_) | Query::Many(_) => Op::Lookup,
                Query::ReadDir(_) | Query::Find(_) => Op::ReadDir,
                Query::GetXattr(_) | Query::ListXattrs(_) => Op::Xattr,
                _ => Op::GetAttr,
            },
            Self::Modify(mds::Modify { changes, .. }) => match changes.first() {
                Some(Change::Make { .. } | Change::MakeUnnamed { .. }) => Op::Create,
                Some(Change::Link { .. }) => Op::Link,
                Some(Change::Unlink(_) | Change::RemoveDir(_)) => Op::Remove,
                Some(Change::Rename { .. }) => Op::Rename,
                Some(Change::SetXattr { .. }) => Op::Xattr,
                _ => Op::SetAttr,
            },
            Self::Open(_) | Self::OpenAt(_) | Self::Adopt(_) | Self::Fetch(_) => Op::Open,
            Self::Create(_) => Op::Create,
            Self::Log(mds::Log { records, .. }) => {
                let op = |record: &Record| match record {
                    Record::Make { .. } => Some(Op::Create),
                    Record::Remove { .. } => Some(Op::Remove),
                    Record::SetAttr { .. } => Some(Op::SetAttr),
                    Record::Store { .. } => Some(Op::Write),
                    Record::Link { .. } => Some(Op::Link),
                    Record::Rename { .. } => Some(Op::Rename),
                    Record::Spill(_) | Record::Close(..) => None,
                };
                records.iter().find_map(op).unwrap_or(Op::Close)
            }
            Self::Close(_) => Op::Close,
            Self::Store(_) | Self::Spill(_) => Op::Write,
            Self::SetLock(_) | Self::StopWaiting(_) | Self::TestLock(_) | Self::HeldLocks(_) => Op::Lock,
            Self::Publish(_) => Op::Sync,
            Self::Connect(_)
            | Self::Disconnect(_)
            | Self::Acknowledge(_)
            | Self::LendNames(_)
            | Self::Delegate(_)
            | Self::Reclaim(_)
            | Self::Reopen(_)
            | Self::Resumed(_) => Op::Session,
            Self::Page(_) | Self::Peer(_) => Op::Other,
            _ => Op::Maintenance,
        })
    }
}

impl oss::Request {
    /// Its kind.
    pub fn op(&self) -> Op {
        match self {
            Self::Read(_) => Op::Read,
            Self::Write(_) => Op::Write,
            Self::Stat(_) | Self::Search(_) | Self::Inspect(_) => Op::GetAttr,
            Self::Grant(_) | Self::Punch(_) => Op::Allocate,
            Self::Truncate(_) => Op::SetAttr,
            Self::Destroy(_) => Op::Remove,
            Self::Fence(_) => Op::Session,
            _ => Op::Maintenance,
        }
    }
}

impl mgs::Request {
    /// Its kind, unless it is meant to wait.
    pub fn op(&self) -> Option<Op> {
        match self {
            Self::Map(mgs::Map { wait, .. }) => (!wait).then_some(Op::Lookup),
            Self::Register(_) | Self::Mark(_) | Self::Renew(_) => Some(Op::Session),
            _ => Some(Op::Maintenance),
        }
    }
}

/// Some requests that have ended.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tally {
    /// How many took up to each of the [`BOUNDS`], and longer than the one before.
    pub buckets: [u64; BOUNDS.len() + 1],
    /// Their latencies added up.
    pub nanos: u64,
    /// How many met an I/O error, a bad checksum, a full target or an eviction.
    pub failures: u64,
}

impl Tally {
    /// How many there are.
    pub fn count(&self) -> u64 {
        self.buckets.iter().fold(0, |sum, count| sum.saturating_add(*count))
    }

    /// Combines each number with that of `other`.
    #[must_use]
    pub fn zip(&self, other: &Self, combine: fn(u64, u64) -> u64) -> Self {
        Self {
            buckets: std::array::from_fn(|at| combine(self.buckets[at], other.buckets[at])),
            nanos: combine(self.nanos, other.nanos),
            failures: combine(self.failures, other.failures),
        }
    }

    /// The end of the bucket that holds this percentile, or the last of the [`BOUNDS`].
    pub fn percentile(&self, percent: u8) -> Option<Duration> {
        let wanted = (u128::from(self.count()) * u128::from(percent)).div_ceil(100).max(1);
        let mut seen = 0;
        let at = self.buckets.iter().position(|count| {
            seen += u128::from(*count);
            seen >= wanted
        })?;
        Some(Duration::from_micros(BOUNDS[at.min(BOUNDS.len() - 1)]))
    }
}

/// What one client or job has asked of one replica.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage {
    /// Requests that were answered.
    pub requests: u64,
    /// The bytes of the answers and their data.
    pub read_bytes: u64,
    /// The bytes of the requests and their data.
    pub written_bytes: u64,
    /// Their latencies added up.
    pub nanos: u64,
}

impl Usage {
    /// Adds `other`.
    pub fn add(&mut self, other: &Self) {
        self.requests = self.requests.saturating_add(other.requests);
        self.read_bytes = self.read_bytes.saturating_add(other.read_bytes);
        self.written_bytes = self.written_bytes.saturating_add(other.written_bytes);
        self.nanos = self.nanos.saturating_add(other.nanos);
    }

    /// One measure for requests and bytes, by which senders are ranked.
    pub fn weight(&self) -> u64 {
        let bytes = self.read_bytes.saturating_add(self.written_bytes);
        self.requests.saturating_mul(BYTES_PER_REQUEST).saturating_add(bytes)
    }
}

/// The usage of the heaviest senders, in bounded memory.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Ranking {
    /// Up to [`Ranking::MAX_NAMES`]. One that lost its place and came back counts from then.
    pub named: BTreeMap<Label, Usage>,
    /// Everything else.
    pub others: Usage,
}

impl Ranking {
    /// At this many names the lighter half makes room.
    pub const MAX_NAMES: usize = 1024;

    /// Charges `usage` to `name`.
    pub fn add(&mut self, name: Label, usage: &Usage) {
        if self.named.len() >= Self::MAX_NAMES && !self.named.contains_key(&name) {
            let mut all: Vec<_> = std::mem::take(&mut self.named).into_iter().collect();
            all.sort_by_key(|(_, usage)| usage.weight());
            all.drain(..all.len() / 2).for_each(|(_, usage)| self.others.add(&usage));
            self.named = all.into_iter().collect();
        }
        self.named.entry(name).or_default().add(usage);
    }
}

/// What one replica did while it was watched.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Activity {
    /// How long that was.
    pub elapsed: Duration,
    /// Its health at the start.
    pub before: Health,
    /// And at the end.
    pub after: Health,
    /// The requests that ended.
    pub ops: BTreeMap<Op, Tally>,
    /// How many were under way at the start, and at the end.
    pub in_flight: [u64; 2],
    /// By client.
    pub clients: Ranking,
    /// By job.
    pub jobs: Ranking,
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{decode, encode};

    #[test]
    fn a_label_from_a_peer_is_short_and_printable() {
        let label: Label = decode(&encode(&[b"a\x1b[2J\0\xff".as_slice(), &[b'z'; 100]].concat())).unwrap();
        assert_eq!(label.as_str(), format!("a?[2J??{}", "z".repeat(Label::MAX_BYTES - 7)));
        assert_eq!(decode(&encode(&label)), Ok(label));
    }

    #[test]
    fn a_ranking_stays_small_loses_nothing_and_finds_a_latecomer_in_a_crowd() {
        let mut ranking = Ranking::default();
        let one = Usage { requests: 1, ..Usage::default() };
        for number in 0..100_000 {
            ranking.add(Label::new(number.to_string().as_bytes()), &one);
            if number >= 50_000 && number % 50 == 0 {
                ranking.add(Label::new(b"noisy"), &one);
            }
            assert!(ranking.named.len() <= Ranking::MAX_NAMES);
        }
        assert!(ranking.named[&Label::new(b"noisy")].requests >= 990);
        let named: u64 = ranking.named.values().map(|usage| usage.requests).sum();
        assert_eq!(named + ranking.others.requests, 101_000);
    }

    #[test]
    fn a_percentile_is_the_end_of_its_bucket() {
        let mut tally = Tally::default();
        assert_eq!(tally.percentile(99), None);
        tally.buckets[2] = 99;
        tally.buckets[8] = 1;
        assert_eq!(tally.percentile(99), Some(Duration::from_micros(100)));
        tally.buckets[8] = 2;
        assert_eq!(tally.percentile(99), Some(Duration::from_millis(10)));
    }
}
