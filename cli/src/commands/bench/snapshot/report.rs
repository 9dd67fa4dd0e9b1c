//! From calls and counters to a timeline and a table.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::{Duration, Instant};

use serde::Serialize;

use super::workload::Call;
use super::{Window, Workload};
use crate::config::size::Size;
use crate::output::say;
use crate::reach::Survey;

/// A snapshot being taken or deleted.
pub(super) struct Event {
    pub(super) kind: &'static str,
    pub(super) during: Range<Instant>,
}

/// The counters of all targets at one moment.
pub(super) struct Gauges {
    at: Instant,
    records: u64,
    commit_micros: u64,
    transfer_micros: u64,
    copied_bytes: u64,
    pruned_bytes: u64,
    held_bytes: u64,
    pub(super) prunable_bytes: u64,
    dirty_bytes: u64,
}

impl Gauges {
    pub(super) fn new(survey: &Survey, buffered_bytes: u64) -> Self {
        Self {
            at: Instant::now(),
            records: survey.count("records"),
            commit_micros: survey.count("commit_micros"),
            transfer_micros: survey.count("transfer_micros"),
            copied_bytes: survey.count("relocated_bytes"),
            pruned_bytes: survey.count("pruned_bytes"),
            held_bytes: survey.count("snapshot_bytes"),
            prunable_bytes: survey.count("prunable_bytes"),
            dirty_bytes: buffered_bytes + survey.count("unstored_bytes"),
        }
    }
}

/// All that was recorded in one window.
pub(super) struct Measured {
    pub(super) workload: Workload,
    pub(super) window: Window,
    pub(super) began: Instant,
    pub(super) calls: Vec<Call>,
    pub(super) gauges: Vec<Gauges>,
    pub(super) events: Vec<Event>,
    pub(super) backup_bytes: u64,
}

/// What happened in a stretch of time. Times count from the start of the timeline.
#[derive(Serialize)]
pub(super) struct Stretch {
    pub(super) start_s: f64,
    pub(super) end_s: f64,
    pub(super) calls_per_second: f64,
    pub(super) longest_pause_ms: Option<f64>,
    pub(super) read_p95_ms: Option<f64>,
    pub(super) read_p99_ms: Option<f64>,
    pub(super) write_p95_ms: Option<f64>,
    pub(super) write_p99_ms: Option<f64>,
    pub(super) commit_ms: Option<f64>,
    pub(super) queue_depth: f64,
    /// These two are the highest levels.
    pub(super) dirty_bytes: u64,
    pub(super) held_bytes: u64,
    pub(super) copied_bytes: u64,
    pub(super) pruned_bytes: u64,
}

#[derive(Serialize)]
pub(super) struct Summary {
    pub(super) workload: Workload,
    pub(super) window: Window,
    #[serde(flatten)]
    pub(super) whole: Stretch,
    backup_bytes: u64,
    longest_create_ms: Option<f64>,
}

#[derive(Serialize)]
pub(super) struct Marker {
    pub(super) kind: &'static str,
    pub(super) start_s: f64,
    pub(super) end_s: f64,
}

/// The windows lie end to end on the timeline.
#[derive(Default, Serialize)]
pub(super) struct Report {
    pub(super) windows: Vec<Summary>,
    pub(super) snapshots: Vec<Marker>,
    pub(super) timeline: Vec<Stretch>,
}

fn millis(during: &Range<Instant>) -> f64 {
    (during.end - during.start).as_secs_f64() * 1e3
}

fn quantile(values: impl Iterator<Item = f64>, percent: usize) -> Option<f64> {
    let mut values: Vec<_> = values.collect();
    let rank = (values.len() * percent).div_ceil(100).checked_sub(1)?;
    Some(*values.select_nth_unstable_by(rank, f64::total_cmp).1)
}

/// `calls` are those that ended between the first of `gauges` and the last.
fn stretch(calls: &[Call], gauges: &[Gauges], clock: impl Fn(Instant) -> f64) -> Stretch {
    let first = &gauges[0];
    let last = &gauges[gauges.len() - 1];
    let seconds = (last.at - first.at).max(Duration::from_micros(1)).as_secs_f64();
    let risen = |counter: fn(&Gauges) -> u64| counter(last).saturating_sub(counter(first));
    let highest = |level: fn(&Gauges) -> u64| gauges[1..].iter().map(level).max().unwrap_or(0);
    let latency = |writes, percent| {
        quantile(calls.iter().filter(|call| call.writes == writes).map(|call| millis(&call.during)), percent)
    };
    let records = Some(risen(|now| now.records)).filter(|records| *records > 0);
    Stretch {
        start_s: clock(first.at),
        end_s: clock(last.at),
        calls_per_second: calls.len() as f64 / seconds,
        longest_pause_ms: quantile(calls.iter().map(|call| millis(&call.during)), 100),
        read_p95_ms: latency(false, 95),
        read_p99_ms: latency(false, 99),
        write_p95_ms: latency(true, 95),
        write_p99_ms: latency(true, 99),
        commit_ms: records.map(|records| risen(|now| now.commit_micros) as f64 / 1e3 / records as f64),
        queue_depth: risen(|now| now.transfer_micros) as f64 / 1e6 / seconds,
        dirty_bytes: highest(|now| now.dirty_bytes),
        held_bytes: highest(|now| now.held_bytes),
        copied_bytes: risen(|now| now.copied_bytes),
        pruned_bytes: risen(|now| now.pruned_bytes),
    }
}

impl Report {
    pub(super) fn add(
        &mut self,
        Measured { workload, window, began, mut calls, gauges, events, backup_bytes }: Measured,
    ) {
        let start = self.windows.last().map_or(0.0, |last| last.whole.end_s);
        let clock = |at: Instant| start + at.saturating_duration_since(began).as_secs_f64();
        calls.sort_unstable_by_key(|call| call.during.end);
        let mut rest = &calls[..];
        for (number, pair) in (2..).zip(gauges.windows(2)) {
            // A pause that outlasts the window still counts.
            let count = rest.partition_point(|call| call.during.end <= pair[1].at || number == gauges.len());
            self.timeline.push(stretch(rest.split_off(..count).unwrap_or_default(), pair, clock));
        }
        let marker = |Event { kind, during }: &Event| Marker {
            kind,
            start_s: clock(during.start),
            end_s: clock(during.end),
        };
        self.snapshots.extend(events.iter().map(marker));
        let creates = events.iter().filter(|event| event.kind == "create").map(|event| millis(&event.during));
        let whole = stretch(&calls, &gauges, clock);
        let longest_create_ms = quantile(creates, 100);
        self.windows.push(Summary { workload, window, whole, backup_bytes, longest_create_ms });
    }

    /// A row for each workload and window, with the medians of its rounds, and the longest of its pauses.
    pub(super) fn print(&self) -> std::io::Result<()> {
        type Column = (&'static str, &'static str, fn(&Summary) -> Option<f64>);
        let columns: [Column; 13] = [
            ("calls", "/s", |row| Some(row.whole.calls_per_second)),
            ("read", "p95 ms", |row| row.whole.read_p95_ms),
            ("read", "p99 ms", |row| row.whole.read_p99_ms),
            ("write", "p95 ms", |row| row.whole.write_p95_ms),
            ("write", "p99 ms", |row| row.whole.write_p99_ms),
            ("pause", "max ms", |row| row.whole.longest_pause_ms),
            ("create", "max ms", |row| row.longest_create_ms),
            ("commit", "ms", |row| row.whole.commit_ms),
            ("queue", "depth", |row| Some(row.whole.queue_depth)),
            ("dirty", "bytes", |row| Some(row.whole.dirty_bytes as f64)),
            ("copied", "bytes", |row| Some(row.whole.copied_bytes as f64)),
            ("held", "bytes", |row| Some(row.whole.held_bytes as f64)),
            ("pruned", "bytes", |row| Some(row.whole.pruned_bytes as f64)),
        ];
        say!("{:15}{}", "", columns.map(|(name, ..)| format!("{name:>8}")).concat())?;
        say!("{:15}{}", "", columns.map(|(_, unit, _)| format!("{unit:>8}")).concat())?;
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        self.windows.iter().for_each(|row| groups.entry((row.workload, row.window)).or_default().push(row));
        for ((workload, window), rows) in groups {
            #[expect(clippy::cast_possible_truncation, reason = "the bytes were a `u64`")]
            let cell = |(_, unit, value): Column| match (
                quantile(rows.iter().filter_map(|row| value(row)), if unit == "max ms" { 100 } else { 50 }),
                unit,
            ) {
                (None, _) => "-".into(),
                (Some(bytes), "bytes") => Size(bytes as u64).rounded(),
                (Some(rate), "/s") => format!("{rate:.0}"),
                (Some(value), _) => format!("{value:.2}"),
            };
            let name = format!("{workload:?} {window:?}").to_lowercase();
            say!("{name:15}{}", columns.map(|column| format!("{:>8}", cell(column))).concat())?;
        }
        Ok(())
    }
}
