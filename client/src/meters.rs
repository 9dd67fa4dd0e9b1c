//! What a client counts, for the metrics of the gateway that it serves.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use sheen_cluster::Meter;

/// A client's counters.
#[derive(Default)]
#[expect(missing_docs, reason = "each is the metric of its name")]
pub struct Meters {
    /// The gateway keeps these three.
    pub calls: Arc<Meter>,
    pub read_bytes: AtomicU64,
    pub written_bytes: AtomicU64,
    pub recalls: AtomicU64,
    pub evictions: AtomicU64,
}
