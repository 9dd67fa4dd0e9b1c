//! The Prometheus endpoint of a server or a mount. A scrape reads what is counted anyway, and asks no other process.

mod clients;
mod http;
mod page;
mod rails;
mod targets;

use std::net::{SocketAddr, TcpListener};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, ensure};
use futures_util::future::join_all;
use sheen_client::Client;
use sheen_client::admin::ClientAdmin;
use sheen_cluster::ServerContext;
use sheen_hw::Task;
use sheen_proto::map::{ClusterMap, DeviceId};

use self::page::{Metric, Page};

const INFO: Metric = Metric::gauge("info", "Always 1, with the program's version.");

/// It listens for as long as any clone lives. Without an address it does nothing.
#[derive(Clone)]
pub(crate) struct Endpoint(Option<Arc<(Arc<Mutex<Parts>>, Task)>>);

/// What the process has started so far.
#[derive(Clone, Default)]
struct Parts {
    /// Each core, with the replicas that it serves.
    cores: Vec<(ServerContext, Vec<DeviceId>)>,
    gateway: Option<(&'static str, Client)>,
}

impl Endpoint {
    pub(crate) fn bind(address: Option<SocketAddr>) -> Result<Self> {
        let Some(address) = address else { return Ok(Self(None)) };
        ensure!(address.port() != 0, "`metrics` needs a fixed port, for Prometheus to find it");
        let listener =
            TcpListener::bind(address).with_context(|| format!("cannot listen for metrics on {address}"))?;
        listener.set_nonblocking(true)?;
        let parts = Arc::<Mutex<Parts>>::default();
        let shown = parts.clone();
        let scrape = move || shown.lock().expect("no holder panics").clone().scrape();
        let task = Task::new(tokio::spawn(http::serve(listener.try_into()?, scrape)));
        Ok(Self(Some(Arc::new((parts, task)))))
    }

    fn add(&self, add: impl FnOnce(&mut Parts)) {
        if let Some((parts, _)) = self.0.as_deref() {
            add(&mut parts.lock().expect("no holder panics"));
        }
    }

    /// Reports on the replicas of a server's core, and on the rails by which it calls others.
    pub(crate) fn show_core(&self, node: &ServerContext, devices: impl Iterator<Item = DeviceId>) {
        self.add(|parts| {
            node.cluster.watch_map();
            parts.cores.push((node.clone(), devices.collect()));
        });
    }

    /// Reports on the process's client, and on the calls that it serves as `gateway`.
    pub(crate) fn show_gateway(&self, gateway: &'static str, client: &Client) {
        self.add(|parts| parts.gateway = Some((gateway, client.clone())));
    }
}

/// A replica that has left its target, or is yet to join, is not down.
fn is_unplaced(map: &ClusterMap, device: &DeviceId) -> bool {
    map.targets.get(&device.target).is_some_and(|chain| chain.get(device.replica).is_none())
}

impl Parts {
    async fn scrape(self) -> String {
        let of_client = || self.gateway.as_ref().map(|(_, client)| client.cluster().map().name.clone());
        let name = self.cores.first().map(|(node, _)| node.identity.name.clone()).or_else(of_client);
        let mut page = Page::new(name.unwrap_or_default());
        page.add(INFO, &[("version", env!("CARGO_PKG_VERSION").into())], 1);

        let replicas = self.cores.iter().flat_map(|(node, devices)| {
            let placed = devices.iter().filter(|device| !is_unplaced(&node.cluster.map(), device));
            placed.map(|device| (*device, node.target_stats(device.target)))
        });
        let replicas: Vec<_> = replicas.collect();
        let healths =
            join_all(replicas.iter().map(|(_, target_stats)| target_stats.health()).collect::<Vec<_>>())
                .await;
        for ((device, target_stats), health) in replicas.iter().zip(healths) {
            targets::add_replica(&mut page, device, &target_stats.meter, health.ok());
        }
        for (node, devices) in &self.cores {
            if devices.iter().any(|device| device.target == sheen_proto::Target::Mgt) {
                targets::add_map(&mut page, &node.cluster.map());
            }
        }
        if let Some((gateway, client)) = &self.gateway {
            clients::add(&mut page, gateway, client);
        }
        let of_cores = self.cores.iter().map(|(node, _)| &*node.cluster);
        rails::add(&mut page, of_cores.chain(self.gateway.iter().map(|(_, client)| client.cluster())));
        page.into_text()
    }
}
