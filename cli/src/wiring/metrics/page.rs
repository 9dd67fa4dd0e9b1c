//! The samples of one scrape, and their text.

use std::collections::BTreeMap;
use std::fmt;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, NoLabelSet, prometheus_text};
use prometheus_client::metrics::MetricType;
use prometheus_client::registry::Registry;
use sheen_cluster::Meter;
use sheen_proto::activity::{BOUNDS, Tally};

pub(super) type Labels = [(&'static str, String)];

/// The name lacks its prefix, `sheen_`.
#[derive(Clone, Copy, Debug)]
pub(super) struct Metric {
    name: &'static str,
    help: &'static str,
    kind: MetricType,
}

/// The metrics of a [`Meter`].
pub(super) struct Requests {
    pub(super) latency: Metric,
    pub(super) failures: Metric,
    pub(super) in_flight: Metric,
}

#[derive(Debug)]
pub(super) struct Page {
    file_system: String,
    families: BTreeMap<&'static str, (Metric, Vec<Sample>)>,
}

type Sample = (Vec<(&'static str, String)>, Value);

#[derive(Debug)]
enum Value {
    Number(f64),
    Histogram(Box<Tally>),
}

impl Metric {
    pub(super) const fn gauge(name: &'static str, help: &'static str) -> Self {
        Self { name, help, kind: MetricType::Gauge }
    }

    pub(super) const fn counter(name: &'static str, help: &'static str) -> Self {
        Self { name, help, kind: MetricType::Counter }
    }

    pub(super) const fn histogram(name: &'static str, help: &'static str) -> Self {
        Self { name, help, kind: MetricType::Histogram }
    }
}

impl Page {
    pub(super) fn new(file_system: String) -> Self {
        Self { file_system, families: BTreeMap::new() }
    }

    fn push(&mut self, metric: Metric, labels: &Labels, value: Value) {
        let labels = [&[("fs", self.file_system.clone())], labels].concat();
        self.families.entry(metric.name).or_insert((metric, Vec::new())).1.push((labels, value));
    }

    pub(super) fn add(&mut self, metric: Metric, labels: &Labels, value: u64) {
        self.add_real(metric, labels, value as f64);
    }

    pub(super) fn add_real(&mut self, metric: Metric, labels: &Labels, value: f64) {
        self.push(metric, labels, Value::Number(value));
    }

    pub(super) fn add_requests(&mut self, metrics: &Requests, labels: &Labels, meter: &Meter) {
        let mut failures = 0;
        for (op, tally) in meter.tallies() {
            failures += tally.failures;
            let labels = [labels, &[("op", op.name().into())]].concat();
            self.push(metrics.latency, &labels, Value::Histogram(Box::new(tally)));
        }
        // Not by kind: a series that is born at 1 shows no increase.
        self.add(metrics.failures, labels, failures);
        self.add(metrics.in_flight, labels, meter.in_flight());
    }

    /// In Prometheus's own text format: `promtool` refuses the counters of OpenMetrics.
    pub(super) fn into_text(self) -> String {
        let mut registry = Registry::with_prefix("sheen");
        let mut page = String::new();
        registry.register_collector(Box::new(self));
        prometheus_text::encode(&mut page, &registry).expect("a string takes anything");
        page
    }
}

impl Collector for Page {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        for (Metric { name, help, kind }, samples) in self.families.values() {
            // The encoder adds it again.
            let name = name.trim_end_matches("_total");
            let mut family = encoder.encode_descriptor(name, help, None, *kind)?;
            for (labels, value) in samples {
                let mut sample = family.encode_family(labels)?;
                match value {
                    Value::Number(count) if *kind == MetricType::Counter => {
                        sample.encode_counter::<NoLabelSet, _, f64>(count, None)?
                    }
                    Value::Number(number) => sample.encode_gauge(number)?,
                    Value::Histogram(tally) => {
                        let bounds = BOUNDS.iter().map(|micros| *micros as f64 / 1e6).chain([f64::INFINITY]);
                        let seconds = tally.nanos as f64 / 1e9;
                        let buckets = Vec::from_iter(bounds.zip(tally.buckets));
                        sample.encode_histogram::<NoLabelSet>(seconds, tally.count(), &buckets, None)?;
                    }
                }
            }
        }
        Ok(())
    }
}
