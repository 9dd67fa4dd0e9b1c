//! Latencies, and their percentiles as the measuring commands print them.

use std::fmt;
use std::time::Duration;

use hdrhistogram::Histogram;
use serde::{Serialize, Serializer};

const PERCENTILES: [(&str, f64); 5] =
    [("p50", 0.5), ("p95", 0.95), ("p99", 0.99), ("p99.9", 0.999), ("max", 1.0)];

/// In nanoseconds. They are printed in microseconds.
pub(crate) struct Latencies(Histogram<u64>);

impl Latencies {
    pub(crate) fn new() -> Self {
        Self(Histogram::new(3).expect("three digits are allowed"))
    }

    pub(crate) fn record(&mut self, latency: Duration) {
        let nanos = u64::try_from(latency.as_nanos()).unwrap_or(u64::MAX);
        self.0.record(nanos).unwrap_or_else(|_| self.0.saturating_record(nanos));
    }

    pub(crate) fn count(&self) -> u64 {
        self.0.len()
    }

    fn micros(&self) -> [(&'static str, f64); 5] {
        PERCENTILES.map(|(name, quantile)| (name, self.0.value_at_quantile(quantile) as f64 / 1e3))
    }
}

impl FromIterator<Self> for Latencies {
    fn from_iter<I: IntoIterator<Item = Self>>(parts: I) -> Self {
        let mut all = Self::new();
        parts.into_iter().for_each(|part| all.0 += part.0);
        all
    }
}

impl Serialize for Latencies {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.micros())
    }
}

impl fmt::Display for Latencies {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "latency in µs: {}",
            self.micros().map(|(name, value)| format!("{name} {value:.1}")).join(", ")
        )
    }
}
