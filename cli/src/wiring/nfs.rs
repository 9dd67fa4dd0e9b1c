//! Runs a configuration's NFS servers, which share one client.

use std::net::{SocketAddr, TcpListener};
use std::time::Duration;

use anyhow::{Context, Result};
use sheen_client::gateway::ConfigExt;
use sheen_client::{Client, Config};
use sheen_cluster::keys::{Claim, Power};
use sheen_hw::Env;
use sheen_nfs::{Role, Server, Settings};
use tokio::time::{sleep, timeout};

use crate::config::NodeConfig;
use crate::wiring::metrics::Endpoint;

/// How long stopping waits for the MDS. Nothing is buffered, so this only spares others a lease.
const PARTING_PATIENCE: Duration = Duration::from_secs(2);

/// Servers that listen, and do not answer yet.
pub(crate) struct Bound {
    client: Config,
    servers: Vec<(Settings, TcpListener)>,
    metrics: Endpoint,
}

/// What tells a listener from those of other hosts. One with an address of its own may move to another host.
fn place(address: SocketAddr) -> Result<String> {
    if !address.ip().is_loopback() && !address.ip().is_unspecified() {
        return Ok(address.to_string());
    }
    // Cloned hosts share a name, and containers a kernel.
    let boot =
        std::fs::read_to_string("/proc/sys/kernel/random/boot_id").context("cannot read the boot id")?;
    Ok(format!("{address} {} {}", rustix::system::uname().nodename().to_string_lossy(), boot.trim()))
}

impl Bound {
    pub(crate) fn new(config: &NodeConfig, metrics: Endpoint) -> Result<Option<Self>> {
        let Some((_, first)) = config.nfs_servers().next() else { return Ok(None) };
        let id = config.identity()?.id;
        let key = config.key()?;
        let bind = |(role, address)| {
            let listener =
                TcpListener::bind(address).with_context(|| format!("cannot listen for NFS on {address}"))?;
            let name = format!("sheen {id:x} {}", place(address)?);
            let key = key.lasting(&format!("sheen 1 nfs of {id:x}"));
            anyhow::Ok((Settings { role, name, key, exports: config.export.clone() }, listener))
        };
        let servers = config.nfs_servers().map(bind).collect::<Result<Vec<_>>>()?;
        // Having its port proves that any earlier process of this place is dead.
        let owner = u128::from_be_bytes(
            *blake3::hash(place(first)?.as_bytes()).as_bytes().first_chunk().expect("32 bytes"),
        );
        let client = Config::new(
            config.mgs.clone(),
            key.issue(Claim::of_server("nfs", Power::Node { squash: false })),
        );
        let client = if config.rdma_only { client.rdma_only() } else { client };
        let client = if servers[0].0.role == Role::Metadata {
            client.inheriting(owner)
        } else {
            client.succeeding(owner)
        };
        Ok(Some(Self { client, servers, metrics }))
    }

    async fn connect(&self) -> Client {
        loop {
            match Client::connect(&self.client).await {
                Ok(client) => return client,
                Err(error) => tracing::warn!("NFS is not served yet: {error}"),
            }
            sleep(Duration::from_secs(1)).await;
        }
    }

    pub(crate) async fn run(self, stop: impl Future<Output = ()>) -> Result<()> {
        let mut stop = std::pin::pin!(stop);
        let env = Env::real();
        let mut servers = Vec::new();
        let client = tokio::select! {
            () = &mut stop => return Ok(()),
            client = self.connect() => client,
        };
        self.metrics.show_gateway("nfs", &client);
        for (settings, listener) in self.servers {
            listener.set_nonblocking(true)?;
            let server = Server::new(env.clone(), client.clone(), settings);
            env.spawn(server.clone().listen(listener.try_into()?));
            servers.push(server);
        }
        stop.await;
        if servers.iter().filter(|server| server.stop()).count() > 0 {
            // The process is about to end. Its sessions keep the locks for a successor.
            std::mem::forget(servers);
        } else {
            let _ = timeout(PARTING_PATIENCE, client.shutdown()).await;
        }
        Ok(())
    }
}
