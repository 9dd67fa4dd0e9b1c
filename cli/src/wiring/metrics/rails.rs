//! The metrics of the rails by which a process calls servers.

use std::collections::{BTreeMap, BTreeSet};

use sheen_cluster::Cluster;
use sheen_lnet::{Nid, PathReport, PathState};

use super::page::{Metric, Page};

const UP: Metric =
    Metric::gauge("rail_up", "Whether a NID of a server worked when this process last used it.");
const REQUESTS: Metric = Metric::counter("rail_requests_total", "Requests that were answered over the rail.");
const BYTES: Metric = Metric::counter("rail_bulk_bytes_total", "The bytes of their bulk buffers.");
const OUTAGES: Metric = Metric::counter("rail_outages_total", "Times that the rail has gone down.");
const FALLBACK: Metric =
    Metric::gauge("rail_fallback", "Whether calls take TCP although the server has an o2ib NID.");

/// As all the cores of the process have found it.
#[derive(Default)]
struct Server {
    fallback: bool,
    rails: BTreeMap<Nid, Vec<PathReport>>,
}

/// Only NIDs that are in the map count, so those that a server has left do not stay down for ever.
pub(super) fn add<'a>(page: &mut Page, callers: impl Iterator<Item = &'a Cluster>) {
    let mut servers = BTreeMap::<Nid, Server>::new();
    for cluster in callers {
        let map = cluster.map();
        let mut seen = BTreeSet::new();
        for (target, replica) in
            map.targets.keys().flat_map(|target| cluster.replicas(*target).map(|replica| (*target, replica)))
        {
            let Some(first) = cluster.nids(target, replica).into_iter().min().filter(|nid| seen.insert(*nid))
            else {
                continue;
            };
            // An idle process would otherwise never learn that a rail is back.
            cluster.probe(target, replica);
            let route = cluster.route(target, Some(replica));
            for path in route.paths.iter().filter(|path| path.state != PathState::Unused) {
                let server = servers.entry(first).or_default();
                server.fallback |= route.is_fallback();
                server.rails.entry(path.nid).or_default().push(path.clone());
            }
        }
    }
    for (first, Server { fallback, rails }) in servers {
        let server = ("server", first.address.to_string());
        page.add(FALLBACK, std::slice::from_ref(&server), fallback.into());
        for (nid, paths) in rails {
            let labels = &[server.clone(), ("nid", nid.to_string())];
            page.add(UP, labels, paths.iter().all(|path| path.state == PathState::Up).into());
            page.add(REQUESTS, labels, paths.iter().map(|path| path.requests).sum());
            page.add(BYTES, labels, paths.iter().map(|path| path.bulk_bytes).sum());
            page.add(OUTAGES, labels, paths.iter().map(|path| path.outages).sum());
        }
    }
}
