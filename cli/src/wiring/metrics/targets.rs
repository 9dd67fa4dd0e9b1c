//! The metrics of a server's replicas, and of the map that an MGS holds.

use sheen_cluster::Meter;
use sheen_proto::map::{ClusterMap, DeviceId};
use sheen_proto::status::{Condition, Health, Role};
use sheen_proto::{ReplicaIndex, Target};

use super::page::{Metric, Page, Requests};
use crate::output::kind_and_index;

const REQUESTS: Requests = Requests {
    latency: Metric::histogram(
        "target_request_seconds",
        "The time from taking a request up to answering it.",
    ),
    failures: Metric::counter(
        "target_request_failures_total",
        "Requests that met an I/O error, a bad checksum, a full target or an eviction.",
    ),
    in_flight: Metric::gauge(
        "target_requests_in_flight",
        "Requests that are being served, or wait for their turn.",
    ),
};
const UP: Metric = Metric::gauge("target_up", "Whether the replica runs and its device works.");
const LEADS: Metric = Metric::gauge("target_leads", "Whether the replica is its target's head or leader.");
const IN_SYNC: Metric = Metric::gauge("target_in_sync", "Whether the replica is complete, and serves.");
const RESYNC: Metric =
    Metric::gauge("target_resync_ratio", "How far a resync has got. It is 1 when in sync.");
const SIZE: Metric = Metric::gauge("target_size_bytes", "Space that users can fill.");
const USED: Metric = Metric::gauge("target_used_bytes", "Space in use.");
const AVAILABLE: Metric = Metric::gauge("target_available_bytes", "Space that can still be written.");
const INODES: Metric = Metric::gauge("target_inodes", "Inodes on an MDT, objects on an OST.");
const FREE_INODES: Metric = Metric::gauge("target_free_inodes", "An estimate of how many more fit.");
const UNLISTED: Metric =
    Metric::gauge("target_detail", "Any other counter of `sheen status --json`, by its name there.");
const MAPPED: Metric =
    Metric::gauge("map_replica", "Always 1, for each replica that the file system should have.");

/// The metric for each of [`Health::counters`] that has one of its own.
#[rustfmt::skip]
const COUNTERS: &[(&str, Metric)] = &[
    ("commits", Metric::counter("target_commits_total", "Flushes of the journal.")),
    ("snapshot_bytes", Metric::gauge("target_snapshot_bytes", "Space that only snapshots hold.")),

    ("data_read_bytes", Metric::counter("ost_read_bytes_total", "File data read.")),
    ("data_written_bytes", Metric::counter("ost_written_bytes_total", "File data written.")),
    ("restored_bytes", Metric::counter("ost_restored_bytes_total", "Data that a resync or a scrub took from another replica.")),
    ("relocated_bytes", Metric::counter("ost_relocated_bytes_total", "Data rewritten to win back space.")),
    ("shadowed_bytes", Metric::counter("ost_shadowed_bytes_total", "Data that was overwritten or deleted, and kept for snapshots.")),
    ("prunable_bytes", Metric::gauge("ost_prunable_bytes", "Space of deleted snapshots that is yet to be freed.")),
    ("pruned_bytes", Metric::counter("ost_pruned_bytes_total", "Space of deleted snapshots that has been freed.")),
    ("checksum_errors", Metric::counter("ost_checksum_errors_total", "Stored data that failed its checksum.")),
    ("checkpoints", Metric::counter("ost_checkpoints_total", "Checkpoints of the index.")),
    ("transfer_micros", Metric::counter("ost_transfer_seconds_total", "Waits for the device to read or write data, added up.")),
    ("commit_micros", Metric::counter("ost_commit_seconds_total", "Waits for the journal, added up.")),
    ("device_waits", Metric::counter("ost_device_waits_total", "Waits for a transfer or for the journal that have ended.")),
    ("device_queue", Metric::gauge("ost_device_queue", "Waits for the device or the index that are under way.")),
    ("buffer_bytes", Metric::gauge("ost_buffer_bytes", "Transfer memory in use on the core that serves the OST.")),

    ("received_bytes", Metric::counter("mdt_received_bytes_total", "Bytes of requests, with the data of small files.")),
    ("sent_bytes", Metric::counter("mdt_sent_bytes_total", "Bytes of answers, with the data of small files.")),
    ("recalls", Metric::counter("mdt_recalls_total", "Leases recalled.")),
    ("forgets", Metric::counter("mdt_forgets_total", "Notices that had a client forget a cached inode.")),
    ("evictions", Metric::counter("mdt_evictions_total", "Sessions evicted.")),
    ("transactions", Metric::counter("mdt_transactions_total", "Changes that spanned several MDTs.")),
    ("sessions", Metric::gauge("mdt_sessions", "Sessions of clients.")),
    ("open_files", Metric::gauge("mdt_open_files", "Files that are open.")),
    ("locks", Metric::gauge("mdt_locks", "File locks held.")),
    ("watches", Metric::gauge("mdt_watches", "Inodes that clients cache.")),

    ("term", Metric::gauge("raft_term", "The Raft term, which rises with each election.")),
    ("log_entries", Metric::gauge("raft_log_entries", "Entries in the Raft log.")),
    ("snapshots_installed", Metric::counter("raft_copies_total", "Times that the member took a whole copy from its leader.")),
    ("map_version", Metric::gauge("map_version", "The version of the cluster map.")),
];

fn labels(target: Target, replica: ReplicaIndex) -> [(&'static str, String); 3] {
    [
        ("kind", kind_and_index(target).0.into()),
        ("target", target.to_string()),
        ("replica", replica.0.to_string()),
    ]
}

pub(super) fn add_replica(page: &mut Page, device: &DeviceId, meter: &Meter, health: Option<Health>) {
    let labels = &labels(device.target, device.replica)[..];
    page.add_requests(&REQUESTS, labels, meter);
    page.add(UP, labels, health.is_some().into());
    let Some(health) = health else { return };
    for (metric, value) in [
        (LEADS, matches!(health.role, Role::Head | Role::Leader).into()),
        (IN_SYNC, (health.condition == Condition::InSync).into()),
        (SIZE, health.total_bytes),
        (USED, health.used_bytes),
        (AVAILABLE, health.available_bytes),
        (INODES, health.inodes),
        (FREE_INODES, health.free_inodes),
    ] {
        page.add(metric, labels, value);
    }
    let percent = match health.condition {
        Condition::InSync => 100,
        Condition::Resyncing { percent } => percent,
        _ => 0,
    };
    page.add_real(RESYNC, labels, f64::from(percent) / 100.0);
    for (name, value) in health.counters {
        match COUNTERS.iter().find(|(known, _)| *known == name) {
            Some((_, metric)) if name.ends_with("_micros") => {
                page.add_real(*metric, labels, value as f64 / 1e6)
            }
            Some((_, metric)) => page.add(*metric, labels, value),
            None => page.add(UNLISTED, &[labels, &[("name", name)]].concat(), value),
        }
    }
}

/// A dead server reports nothing, so an alert needs this to name what is missing.
pub(super) fn add_map(page: &mut Page, map: &ClusterMap) {
    for (target, chain) in &map.targets {
        chain.iter().for_each(|(replica, _)| page.add(MAPPED, &labels(*target, replica), 1));
    }
}
