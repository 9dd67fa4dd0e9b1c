//! `NODE.toml`: what one server process runs.

mod check;
pub(crate) mod duration;
pub(crate) mod size;

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
pub(crate) use check::{check_name, require};
use serde::{Deserialize, Serialize};
use sheen_cluster::{Identity, MgsList, ServerContext, Source};
use sheen_hw::Env;
use sheen_lnet::{Networks, Nid, Nids, driver};
use sheen_nfs::{Export, Role};
use sheen_proto::map::DeviceId;
use sheen_proto::{MdtIndex, OstIndex, ReplicaIndex, Target};

use crate::config::size::Size;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct NodeConfig {
    pub(crate) name: String,
    /// The file system's identity: 32 hexadecimal digits.
    pub(crate) id: String,
    pub(crate) mgs: MgsList,
    pub(crate) key_file: PathBuf,
    /// The MGS takes these ports, and each further listener the next. With port 0, each takes any.
    pub(crate) listen: Option<Nids>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) rdma_only: bool,
    /// Writes to its OSTs wait while fewer replicas are in sync.
    pub(crate) min_replicas: Option<u8>,
    pub(crate) pid_file: Option<PathBuf>,
    /// Where Prometheus scrapes it.
    pub(crate) metrics: Option<SocketAddr>,
    /// Where its NFS metadata gateway listens.
    pub(crate) nfs: Option<SocketAddr>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) export: Vec<Export>,
    pub(crate) mgt: Option<DeviceConfig>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) mdt: Vec<DeviceConfig>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) ost: Vec<DeviceConfig>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct DeviceConfig {
    #[serde(default)]
    pub(crate) index: u16,
    /// Which of the target's replicas this is, from 0.
    pub(crate) replica: Option<u8>,
    /// How many it is formed with: by default, as many as `mgs` names for the MGT, and one for any other target.
    pub(crate) replicas: Option<u8>,
    /// Whether it comes to a target that exists, by `sheen replica`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) joins: bool,
    pub(crate) path: PathBuf,
    /// The size of the file that `format` makes, if there is nothing at `path`.
    pub(crate) size: Option<Size>,
    /// Where the NFS data server beside an OST listens.
    pub(crate) nfs: Option<SocketAddr>,
}

/// What a device of the configuration is to hold.
#[derive(Clone)]
pub(crate) struct Slot {
    /// With no volume.
    pub(crate) id: DeviceId,
    pub(crate) path: PathBuf,
    pub(crate) size: Option<Size>,
}

impl Slot {
    /// Checks that its target can be formed with it.
    pub(crate) fn check_founder(&self) -> Result<()> {
        let DeviceId { target, replica, replicas, .. } = self.id;
        let [few, more, most] = target.replica_counts();
        let hint = if target == Target::Mgt {
            "; `mgs` names each, with one server's NIDs in one string"
        } else {
            ""
        };
        ensure!(
            [few, more, most].contains(&replicas),
            "the `replicas` of {target} must be {few}, {more} or {most}{hint}"
        );
        ensure!(
            replica.0 < replicas,
            "the `replica` of {target} counts from 0, and must be below its `replicas`, {replicas}, unless it `joins`"
        );
        Ok(())
    }
}

impl NodeConfig {
    /// Reads and checks a file, and resolves its paths against its folder.
    pub(crate) fn load(path: &Path) -> Result<Self> {
        let source = Source::read(path)?;
        let mut config: Self = source.parse()?;
        let devices = config
            .mgt
            .iter_mut()
            .chain(&mut config.mdt)
            .chain(&mut config.ost)
            .map(|device| &mut device.path);
        for relative in devices.chain([&mut config.key_file]).chain(&mut config.pid_file) {
            *relative = path.with_file_name("").join(&relative);
        }
        config.check(&source)?;
        Ok(config)
    }

    /// The configurations of servers in the folder of `path`, such as the others of `sheen up`, each with its own path.
    pub(crate) fn beside(path: &Path) -> Vec<(PathBuf, Self)> {
        let entries = path.with_file_name(".").read_dir().into_iter().flatten().flatten();
        let files = entries.map(|entry| path.with_file_name(entry.file_name()));
        let files = files
            .filter(|file| file.extension().is_some_and(|extension| extension == "toml") && file.is_file());
        let mut found: Vec<_> =
            files.filter_map(|file| Some((file.clone(), Self::load(&file).ok()?))).collect();
        found.sort_by(|(one, _), (other, _)| one.cmp(other));
        found
    }

    /// Its devices, and those of its file system in the configurations beside its `path`.
    pub(crate) fn devices_at_hand(&self, path: &Path) -> Vec<Slot> {
        let others = Self::beside(path).into_iter().filter(|(_, other)| other.id == self.id);
        self.devices().chain(others.flat_map(|(_, other)| other.devices().collect::<Vec<_>>())).collect()
    }

    pub(crate) fn nfs_servers(&self) -> impl Iterator<Item = (Role, SocketAddr)> {
        let data = self.ost.iter().filter_map(|ost| Some((Role::Data, ost.nfs?)));
        self.nfs.map(|address| (Role::Metadata, address)).into_iter().chain(data)
    }

    /// Where the process's listener `number` is to be.
    pub(crate) fn listener(&self, number: u16) -> Result<Nids> {
        let shifted = |nid: &Nid| match nid.address.port() {
            0 => Some(*nid),
            port => port.checked_add(number).map(|port| nid.with_port(port)),
        };
        let nids: Option<Vec<_>> = self.listen.iter().flat_map(|nids| nids.iter()).map(shifted).collect();
        Ok(nids.context("a port in `listen` is too high")?.try_into()?)
    }

    pub(crate) fn identity(&self) -> Result<Identity> {
        let id = u128::from_str_radix(self.id.trim(), 16).ok().filter(|_| self.id.trim().len() == 32);
        Ok(Identity { name: self.name.clone(), id: id.context("`id` must be 32 hexadecimal digits")? })
    }

    pub(crate) fn devices(&self) -> impl Iterator<Item = Slot> {
        let mdts = self.mdt.iter().map(|device| (Target::Mdt(MdtIndex(device.index)), device));
        let osts = self.ost.iter().map(|device| (Target::Ost(OstIndex(device.index)), device));
        self.mgt.iter().map(|device| (Target::Mgt, device)).chain(mdts).chain(osts).map(|(target, device)| {
            let usual = if target == Target::Mgt {
                self.mgs.members().len().try_into().expect("at most 16")
            } else {
                1
            };
            let replica = ReplicaIndex(device.replica.unwrap_or(0));
            let replicas = if device.joins { DeviceId::LATECOMER } else { device.replicas.unwrap_or(usual) };
            Slot {
                id: DeviceId { target, replica, replicas, volume: 0 },
                path: device.path.clone(),
                size: device.size,
            }
        })
    }

    pub(crate) fn key(&self) -> Result<sheen_lnet::Keyring> {
        Ok(sheen_lnet::Keyring::read(&self.key_file)?.require_server()?)
    }

    /// The surroundings of a server, or of a command that acts as one, on the current runtime.
    pub(crate) fn node(&self, env: &Env) -> Result<ServerContext> {
        let networks = Networks::from_rdma_only(self.rdma_only);
        let mut node = ServerContext::new(
            env.clone(),
            driver::host(env),
            self.identity()?,
            self.key()?,
            self.mgs.clone(),
            networks,
        );
        node.cluster.introduce(b"(servers)");
        node.limits.min_replicas = self.min_replicas.unwrap_or(1).into();
        node.data_servers = Arc::new(
            self.ost.iter().filter_map(|ost| Some((Target::Ost(OstIndex(ost.index)), ost.nfs?))).collect(),
        );
        Ok(node)
    }
}

/// The text of a `client.toml`.
pub(crate) fn client_text(mgs: &MgsList, key_file: &str, rdma_only: bool) -> Result<String> {
    let mgs = toml::Value::try_from(mgs)?;
    let rdma_only = if rdma_only { "rdma_only = true\n" } else { "" };
    Ok(format!("mgs = {mgs}\nkey_file = \"{key_file}\"\n{rdma_only}"))
}
