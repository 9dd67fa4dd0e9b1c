//! A report as three tables.

use super::report::{Report, SenderRow, State, TargetRow};
use crate::config::size::Size;

/// The title, and each table's blank line, heading and count of further rows.
const FIXED_LINES: usize = 1 + 3 * 3;

/// The most rows of each table with which all fit in `height` lines.
pub(super) fn rows_that_fit(report: &Report, height: usize) -> usize {
    let lengths = [report.jobs.len(), report.clients.len(), report.targets.len()];
    let fits =
        |rows: &usize| FIXED_LINES + lengths.iter().map(|length| length.min(rows)).sum::<usize>() <= height;
    (1..=height).take_while(fits).last().unwrap_or(1)
}

fn time(seconds: Option<f64>) -> String {
    match seconds {
        None => "-".into(),
        Some(seconds @ ..0.001) => format!("{:.0}us", seconds * 1e6),
        Some(seconds @ ..1.0) => format!("{:.1}ms", seconds * 1e3),
        Some(seconds) => format!("{seconds:.1}s"),
    }
}

#[expect(clippy::cast_possible_truncation, reason = "a part of a byte does not show")]
fn bytes(rate: f64) -> String {
    Size(rate as u64).rounded()
}

fn sender(row: &SenderRow) -> (&str, [String; 6], String) {
    let cells = [
        format!("{:.0}%", row.share * 100.0),
        format!("{:.0}", row.metadata_per_second),
        format!("{:.0}", row.data_per_second),
        bytes(row.read_bytes_per_second),
        bytes(row.written_bytes_per_second),
        time(row.mean_seconds),
    ];
    (&row.name, cells, row.busiest_target.clone())
}

fn target(row: &TargetRow) -> (&str, [String; 7], String) {
    let cells = [
        format!("{:.0}", row.requests_per_second),
        bytes(row.read_bytes_per_second),
        bytes(row.written_bytes_per_second),
        time(row.mean_seconds),
        time(row.p99_seconds),
        time(row.device_seconds),
        row.in_flight.to_string(),
    ];
    let commonest = row.ops_per_second.iter().max_by(|a, b| a.1.total_cmp(b.1)).map(|(op, _)| *op);
    match (row.state, row.note.as_deref()) {
        (State::Down, note) => {
            (&row.name, cells.map(|_| "-".into()), format!("DOWN: {}", note.unwrap_or_default()))
        }
        (State::Stuck, note) => {
            (&row.name, cells, format!("STUCK: {}", note.unwrap_or("it has answered nothing")))
        }
        (State::Up, note) => (&row.name, cells, note.or(commonest).unwrap_or_default().into()),
    }
}

struct Headings<const N: usize> {
    name: &'static str,
    figures: [&'static str; N],
    remark: &'static str,
}

/// A row is a name, figures, and a remark.
fn table<'a, const N: usize>(
    Headings { name, figures, remark }: Headings<N>,
    all: impl ExactSizeIterator<Item = (&'a str, [String; N], String)>,
    most: usize,
) -> Vec<String> {
    let hidden = all.len().saturating_sub(most);
    let rows: Vec<_> =
        [(name, figures.map(String::from), remark.into())].into_iter().chain(all.take(most)).collect();
    let width = rows.iter().map(|(name, ..)| name.len()).max().unwrap_or(0).max(9);
    let line = |(name, figures, remark): &(&str, [String; N], String)| {
        let figures = figures.each_ref().map(|figure| format!(" {figure:>7}")).concat();
        format!("{name:width$}{figures}  {}", remark.replace(char::is_control, " ")).trim_end().into()
    };
    let more = (hidden > 0).then(|| format!("and {hidden} more"));
    [String::new()].into_iter().chain(rows.iter().map(line)).chain(more).collect()
}

pub(super) fn lines(report: &Report, rows: usize) -> Vec<String> {
    let Report { name, seconds, answered, targets, jobs, clients } = report;
    let of_senders = |name| Headings {
        name,
        figures: ["SHARE", "META/S", "DATA/S", "READ/S", "WRITE/S", "MEAN"],
        remark: "MOSTLY ON",
    };
    let of_targets = Headings {
        name: "TARGET",
        figures: ["REQ/S", "READ/S", "WRITE/S", "MEAN", "P99", "DEVICE", "QUEUE"],
        remark: "MOSTLY",
    };
    [
        vec![format!("{name}, over {seconds} s: {answered} of {} replicas answered", targets.len())],
        table(of_senders("JOB"), jobs.iter().map(sender), rows),
        table(of_senders("CLIENT"), clients.iter().map(sender), rows),
        table(of_targets, targets.iter().map(target), rows),
    ]
    .concat()
}
