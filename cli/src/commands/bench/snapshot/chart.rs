//! The timeline as an SVG picture: panels above each other, on one axis of time.

use anyhow::Result;
use plotters::prelude::*;

use super::report::{Report, Stretch};

const WIDTH: u32 = 1200;
const PANEL_HEIGHT: u32 = 170;
const MIB: f64 = (1 << 20) as f64;
/// These stay apart for readers who cannot tell red from green.
const COLOURS: [RGBColor; 4] =
    [RGBColor(0, 114, 178), RGBColor(213, 94, 0), RGBColor(86, 180, 233), RGBColor(230, 159, 0)];
const SNAPSHOT: RGBColor = RGBColor(0, 158, 115);

type Line = (&'static str, fn(&Stretch) -> Option<f64>);

const PANELS: [(&str, &[Line]); 6] = [
    ("Calls a second. A green line is a snapshot being taken.", &[("calls", |at| Some(at.calls_per_second))]),
    (
        "Latency, in ms",
        &[
            ("read p99", |at| at.read_p99_ms),
            ("write p99", |at| at.write_p99_ms),
            ("read p95", |at| at.read_p95_ms),
            ("write p95", |at| at.write_p95_ms),
        ],
    ),
    ("The longest call, in ms", &[("pause", |at| at.longest_pause_ms)]),
    ("The OSTs' disks", &[("queue depth", |at| Some(at.queue_depth)), ("commit, in ms", |at| at.commit_ms)]),
    (
        "MiB",
        &[
            ("held by snapshots", |at| Some(at.held_bytes as f64 / MIB)),
            ("dirty", |at| Some(at.dirty_bytes as f64 / MIB)),
        ],
    ),
    (
        "MiB a second",
        &[
            ("freed by clean-up", |at| Some(at.pruned_bytes as f64 / MIB / (at.end_s - at.start_s))),
            ("copied", |at| Some(at.copied_bytes as f64 / MIB / (at.end_s - at.start_s))),
        ],
    ),
];

pub(super) fn draw(Report { windows, snapshots, timeline }: &Report) -> Result<String> {
    let mut picture = String::new();
    let end = timeline.last().map_or(1.0, |last| last.end_s);
    let whole = SVGBackend::with_string(&mut picture, (WIDTH, PANEL_HEIGHT * u32::try_from(PANELS.len())?))
        .into_drawing_area();
    whole.fill(&WHITE)?;
    for (number, (area, (title, lines))) in
        whole.split_evenly((PANELS.len(), 1)).iter().zip(PANELS).enumerate()
    {
        let points = |value: fn(&Stretch) -> Option<f64>| {
            timeline.iter().filter_map(move |at| {
                Some(((at.start_s + at.end_s) / 2.0, value(at).filter(|value| value.is_finite())?))
            })
        };
        let top =
            1.25 * lines.iter().flat_map(|(_, value)| points(*value)).map(|(_, y)| y).fold(0.1, f64::max);
        let mut chart = ChartBuilder::on(area)
            .caption(title, ("sans-serif", 16))
            .margin(6)
            .x_label_area_size(20)
            .y_label_area_size(56)
            .build_cartesian_2d(0.0..end, 0.0..top)?;
        let shaded = windows.iter().skip(1).step_by(2).map(|row| &row.whole);
        chart.draw_series(
            shaded.map(|at| Rectangle::new([(at.start_s, 0.0), (at.end_s, top)], BLACK.mix(0.06).filled())),
        )?;
        chart
            .configure_mesh()
            .disable_mesh()
            .y_labels(4)
            .x_label_formatter(&|second| format!("{second:.0} s"))
            .draw()?;
        for snapshot in snapshots.iter().filter(|snapshot| snapshot.kind == "create") {
            let edges = [snapshot.start_s, snapshot.end_s].map(|at| [(at, 0.0), (at, top * 0.86)]);
            chart.draw_series(edges.map(|edge| PathElement::new(edge, SNAPSHOT.mix(0.4))))?;
        }
        for ((name, value), colour) in lines.iter().zip(COLOURS) {
            let series = chart.draw_series(LineSeries::new(points(*value), colour.stroke_width(2)))?;
            series
                .label(*name)
                .legend(move |(x, y)| PathElement::new([(x, y), (x + 16, y)], colour.stroke_width(2)));
        }
        if number == 0 {
            let name = |row: &super::report::Summary| {
                format!(" {:?}, {:?}", row.workload, row.window).to_lowercase()
            };
            chart.draw_series(
                windows
                    .iter()
                    .map(|row| Text::new(name(row), (row.whole.start_s, top * 0.98), ("sans-serif", 14))),
            )?;
        } else if lines.len() > 1 {
            chart
                .configure_series_labels()
                .position(SeriesLabelPosition::UpperLeft)
                .background_style(WHITE.mix(0.7))
                .draw()?;
        }
    }
    whole.present()?;
    drop(whole);
    Ok(picture)
}
