//! The servers that a PEER argument means, and the key to show them.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, anyhow, ensure};
use sheen_client::Config;
use sheen_client::gateway::ConfigExt;
use sheen_cluster::Cluster;
use sheen_hw::Env;
use sheen_lnet::driver::{self, Driver};
use sheen_lnet::{Error, Failure, Keyring, Net, Networks, Nid, Nids};
use sheen_proto::Target;

#[derive(clap::Args)]
#[group(id = "peers")]
pub(super) struct Arguments {
    /// One server's NIDs with commas between them, or a client.toml for all of its servers
    pub(super) peer: Option<PathBuf>,
    /// A key for the server at those NIDs; `selftest --listen` needs none
    #[arg(long, value_name = "FILE")]
    key_file: Option<PathBuf>,
    /// Never use TCP
    #[arg(long)]
    rdma_only: bool,
}

#[derive(Clone)]
pub(super) struct Caller {
    key: Keyring,
    pub(super) networks: Networks,
}

/// The server key of `selftest --listen`, which serves nothing but the test and so is open to all.
pub(super) fn public_key() -> Keyring {
    Keyring::generate([0; 32])
}

pub(super) fn explain(failure: Failure) -> anyhow::Error {
    if failure.causes().any(|cause| *cause == Error::WrongKey) {
        return anyhow!("{failure}; a file system's server needs its client.toml, or --key-file");
    }
    failure.into()
}

impl Caller {
    pub(super) fn net(&self, env: &Env, driver: Arc<dyn Driver>) -> Net {
        Net::new(env.clone(), driver, self.key.clone(), self.networks)
    }
}

impl Arguments {
    /// The caller, and the NIDs of each server.
    pub(super) async fn resolve(&self) -> Result<(Caller, Vec<Vec<Nid>>)> {
        let peer = self.peer.as_deref().ok_or_else(|| anyhow!("name a peer: its NIDs, or a client.toml"))?;
        if peer.extension().is_some_and(|extension| extension == "toml") || peer.is_file() {
            return self.cluster(peer).await;
        }
        ensure!(!peer.is_dir(), "a mount does not hand out its key; name its client.toml");
        let nids: Nids = peer.to_string_lossy().parse()?;
        let key = match &self.key_file {
            Some(path) => Keyring::read(path)?,
            None => public_key(),
        };
        Ok((Caller { key, networks: Networks::from_rdma_only(self.rdma_only) }, vec![nids.to_vec()]))
    }

    async fn cluster(&self, path: &Path) -> Result<(Caller, Vec<Vec<Nid>>)> {
        ensure!(self.key_file.is_none(), "a client.toml names its own key; leave out --key-file");
        let config = Config::load(path)?;
        let env = Env::real();
        let (mgs, key, networks) = if self.rdma_only { config.rdma_only() } else { config }.parts();
        let caller = Caller { key, networks };
        let cluster = Cluster::new(env.clone(), caller.net(&env, driver::host(&env)), &mgs);
        let map = cluster.first_map().await??;
        let mut servers = Vec::new();
        let targets = [Target::Mgt].into_iter().chain(map.targets.keys().copied());
        for (target, replica) in
            targets.flat_map(|target| cluster.replicas(target).map(move |replica| (target, replica)))
        {
            let nids = cluster.nids(target, replica);
            if !nids.is_empty() && !servers.contains(&nids) {
                servers.push(nids);
            }
        }
        Ok((caller, servers))
    }
}
