//! From what each replica saw to rates by target, job and client. The fields are those of `--json`.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::Serialize;
use sheen_proto::activity::{Activity, Op, Ranking, Tally, Usage};
use sheen_proto::status::Condition;
use sheen_proto::{ReplicaIndex, Result, Target};

use crate::output::condition;

#[derive(Clone, Copy, Default, clap::ValueEnum)]
pub(super) enum Order {
    /// Requests and bytes together, with 64 KiB counting as one request
    #[default]
    Share,
    /// Requests to MDTs
    Metadata,
    /// Requests to OSTs
    Data,
    /// Bytes read
    Read,
    /// Bytes written
    Write,
}

pub(super) struct Watched {
    pub(super) target: Target,
    /// Which of several.
    pub(super) replica: Option<ReplicaIndex>,
    pub(super) activity: Result<Activity>,
}

#[derive(Serialize)]
pub(super) struct Report {
    pub(super) name: String,
    pub(super) seconds: f64,
    /// How many replicas the rates cover.
    pub(super) answered: usize,
    /// The slowest first.
    pub(super) targets: Vec<TargetRow>,
    pub(super) jobs: Vec<SenderRow>,
    pub(super) clients: Vec<SenderRow>,
}

/// The worst first.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum State {
    #[default]
    Down,
    /// It had requests at both ends of the interval, and answered none.
    Stuck,
    Up,
}

#[derive(Default, Serialize)]
pub(super) struct TargetRow {
    pub(super) name: String,
    pub(super) state: State,
    /// Why it is down, or not in sync.
    pub(super) note: Option<String>,
    pub(super) requests_per_second: f64,
    pub(super) ops_per_second: BTreeMap<&'static str, f64>,
    pub(super) read_bytes_per_second: f64,
    pub(super) written_bytes_per_second: f64,
    pub(super) mean_seconds: Option<f64>,
    pub(super) p99_seconds: Option<f64>,
    pub(super) device_seconds: Option<f64>,
    pub(super) in_flight: u64,
}

#[derive(Default, Serialize)]
pub(super) struct SenderRow {
    pub(super) name: String,
    /// Of the weight of all requests, from 0 to 1.
    pub(super) share: f64,
    pub(super) metadata_per_second: f64,
    pub(super) data_per_second: f64,
    pub(super) read_bytes_per_second: f64,
    pub(super) written_bytes_per_second: f64,
    pub(super) mean_seconds: Option<f64>,
    /// The replica that bears most of it.
    pub(super) busiest_target: String,
}

fn mean(nanos: u64, count: u64) -> Option<f64> {
    (count > 0).then(|| nanos as f64 / 1e9 / count as f64)
}

fn rate(activity: &Activity, count: u64) -> f64 {
    count as f64 / activity.elapsed.as_secs_f64().max(1e-3)
}

impl Watched {
    fn name(&self) -> String {
        self.replica
            .map_or_else(|| self.target.to_string(), |replica| format!("{}.{}", self.target, replica.0))
    }

    fn row(&self) -> TargetRow {
        let activity = match &self.activity {
            Ok(activity) => activity,
            Err(error) => {
                return TargetRow { name: self.name(), note: Some(error.to_string()), ..Default::default() };
            }
        };
        let Activity { before, after, ops, in_flight, .. } = activity;
        // A counter starts again when its member becomes the leader.
        let grown = |names: &[&str]| {
            let each = names.iter().filter_map(|name| {
                after.counters.get(*name)?.checked_sub(before.counters.get(*name).copied().unwrap_or(0))
            });
            each.fold(0, u64::saturating_add)
        };
        let sum = |sum: Tally, tally| sum.zip(tally, u64::saturating_add);
        let all = ops.values().fold(Tally::default(), sum);
        // A step of a scrub or of LFSCK is long by design.
        let timed = ops.iter().filter(|(op, _)| **op != Op::Maintenance).map(|(_, tally)| tally);
        let timed = timed.fold(Tally::default(), sum);
        let device_nanos = grown(&["transfer_micros", "commit_micros"]).saturating_mul(1000);
        TargetRow {
            name: self.name(),
            state: if all.count() == 0 && !in_flight.contains(&0) { State::Stuck } else { State::Up },
            note: (after.condition != Condition::InSync).then(|| condition(&after.condition)),
            requests_per_second: rate(activity, all.count()),
            ops_per_second: ops
                .iter()
                .map(|(op, tally)| (op.name(), rate(activity, tally.count())))
                .collect(),
            read_bytes_per_second: rate(activity, grown(&["data_read_bytes", "sent_bytes"])),
            written_bytes_per_second: rate(activity, grown(&["data_written_bytes", "received_bytes"])),
            mean_seconds: mean(timed.nanos, timed.count()),
            p99_seconds: timed.percentile(99).map(|time| time.as_secs_f64()),
            device_seconds: mean(device_nanos, grown(&["device_waits"])),
            in_flight: in_flight[1],
        }
    }
}

fn senders(watched: &[Watched], ranking: fn(&Activity) -> &Ranking, order: Order) -> Vec<SenderRow> {
    // With each row, its whole usage and its weight on its busiest target.
    let mut rows = BTreeMap::<&str, (SenderRow, Usage, u64)>::new();
    for (replica, activity) in watched.iter().filter_map(|one| Some((one, one.activity.as_ref().ok()?))) {
        let Ranking { named, others } = ranking(activity);
        let named = named.iter().map(|(name, usage)| (name.as_str(), usage));
        for (name, usage) in named.chain([("(others)", others)]).filter(|(_, usage)| usage.requests > 0) {
            let (row, total, most) = rows.entry(if name.is_empty() { "(none)" } else { name }).or_default();
            match replica.target {
                Target::Ost(_) => row.data_per_second += rate(activity, usage.requests),
                Target::Mdt(_) => row.metadata_per_second += rate(activity, usage.requests),
                Target::Mgt => {}
            }
            row.read_bytes_per_second += rate(activity, usage.read_bytes);
            row.written_bytes_per_second += rate(activity, usage.written_bytes);
            total.add(usage);
            if usage.weight() > *most {
                *most = usage.weight();
                row.busiest_target = replica.name();
            }
        }
    }
    let whole: f64 = rows.values().map(|(_, total, _)| total.weight() as f64).sum();
    let finish = |(name, (row, total, _)): (&str, (SenderRow, Usage, u64))| SenderRow {
        name: name.into(),
        share: total.weight() as f64 / whole,
        mean_seconds: mean(total.nanos, total.requests),
        ..row
    };
    let key = |row: &SenderRow| match order {
        Order::Share => row.share,
        Order::Metadata => row.metadata_per_second,
        Order::Data => row.data_per_second,
        Order::Read => row.read_bytes_per_second,
        Order::Write => row.written_bytes_per_second,
    };
    let mut rows: Vec<_> = rows.into_iter().map(finish).collect();
    rows.sort_by(|a, b| key(b).total_cmp(&key(a)));
    rows
}

impl Report {
    pub(super) fn new(name: String, interval: Duration, watched: &[Watched], order: Order) -> Self {
        let mut targets = Vec::from_iter(watched.iter().map(Watched::row));
        let latency = |row: &TargetRow| row.mean_seconds.unwrap_or(0.0);
        targets.sort_by(|a, b| a.state.cmp(&b.state).then(latency(b).total_cmp(&latency(a))));
        Self {
            name,
            seconds: interval.as_secs_f64(),
            answered: watched.iter().filter(|one| one.activity.is_ok()).count(),
            targets,
            jobs: senders(watched, |activity| &activity.jobs, order),
            clients: senders(watched, |activity| &activity.clients, order),
        }
    }

    pub(super) fn truncate(&mut self, rows: usize) {
        self.targets.truncate(rows);
        self.jobs.truncate(rows);
        self.clients.truncate(rows);
    }
}

#[cfg(test)]
mod tests {
    use sheen_proto::{Error, OstIndex};

    use super::*;

    #[test]
    fn targets_that_are_down_stuck_or_slow_come_first() {
        let served = |op, millis: u64| {
            let mut tally = Tally { nanos: 10 * millis * 1_000_000, ..Tally::default() };
            tally.buckets[0] = 10;
            Ok(Activity { ops: [(op, tally)].into(), in_flight: [4, 4], ..Activity::default() })
        };
        let activities = [
            served(Op::Maintenance, 900),
            served(Op::Read, 1),
            served(Op::Read, 80),
            Ok(Activity { in_flight: [3, 9], ..Activity::default() }),
            Err(Error::NotReady),
            Ok(Activity { in_flight: [0, 1], ..Activity::default() }),
        ];
        let watched = (0..).zip(activities).map(|(index, activity)| Watched {
            target: Target::Ost(OstIndex(index)),
            replica: None,
            activity,
        });
        let report = Report::new("fs".into(), Duration::from_secs(1), &Vec::from_iter(watched), Order::Share);
        let names = Vec::from_iter(report.targets.iter().map(|row| &row.name[6..]));
        assert_eq!(names, ["4", "3", "2", "1", "0", "5"]);
        assert_eq!(report.targets[2].mean_seconds, Some(0.08));
    }
}
