//! The metrics of a mount or an NFS server.

use std::sync::atomic::Ordering::Relaxed;

use sheen_client::Client;
use sheen_client::gateway::ClientExt;

use super::page::{Metric, Page, Requests};

const CALLS: Requests = Requests {
    latency: Metric::histogram(
        "client_call_seconds",
        "The time to serve a request of the kernel or of an NFS client.",
    ),
    failures: Metric::counter(
        "client_call_failures_total",
        "Calls that ended in an I/O error, or for lack of space.",
    ),
    in_flight: Metric::gauge(
        "client_calls_in_flight",
        "Calls that are being served, apart from waits for a lock.",
    ),
};
const READ: Metric = Metric::counter("client_read_bytes_total", "Data that programs have read.");
const WRITTEN: Metric =
    Metric::counter("client_written_bytes_total", "Data that programs have asked to write.");
const DIRTY: Metric = Metric::gauge("client_dirty_bytes", "Buffers whose writes are not durable yet.");
const CACHED: Metric =
    Metric::gauge("client_cached_bytes", "Buffers that hold cached data, or are being read into.");
const OPEN: Metric = Metric::gauge("client_open_files", "Files that are open.");
const RECALLS: Metric = Metric::counter("client_recalls_total", "Leases that an MDS has recalled.");
const EVICTIONS: Metric = Metric::counter("client_evictions_total", "Sessions lost to an eviction.");

pub(super) fn add(page: &mut Page, gateway: &str, client: &Client) {
    let labels = &[("gateway", gateway.into())];
    let meters = client.meters();
    page.add_requests(&CALLS, labels, &meters.calls);
    for (metric, value) in [
        (READ, meters.read_bytes.load(Relaxed)),
        (WRITTEN, meters.written_bytes.load(Relaxed)),
        (DIRTY, client.dirty_bytes()),
        (CACHED, client.cached_bytes()),
        (OPEN, client.open_files()),
        (RECALLS, meters.recalls.load(Relaxed)),
        (EVICTIONS, meters.evictions.load(Relaxed)),
    ] {
        page.add(metric, labels, value);
    }
}
