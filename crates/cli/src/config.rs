//! `NODE.toml`: what one server process runs.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use sheen_cluster::Identity;
use sheen_lnet::{Network, Networks, Nid, Nids};
use sheen_proto::map::MAX_OSTS;
use sheen_proto::{MdtIndex, OstIndex, Target};

use crate::output::text;
use crate::size::Size;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct NodeConfig {
    pub(crate) name: String,
    /// The file system's identity: 32 hexadecimal digits.
    pub(crate) id: String,
    pub(crate) mgs: Nids,
    pub(crate) key_file: PathBuf,
    /// The MGS takes these ports, and each further listener the next. With port 0, each takes any.
    pub(crate) listen: Nids,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) rdma_only: bool,
    pub(crate) pid_file: Option<PathBuf>,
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
    pub(crate) path: PathBuf,
    /// The size of the file that `format` makes, if there is nothing at `path`.
    pub(crate) size: Option<Size>,
}

impl NodeConfig {
    /// Reads and checks a file, and resolves its paths against its folder.
    pub(crate) fn load(path: &Path) -> Result<Self> {
        let mut config: Self = sheen_cluster::read_config(path)?;
        let devices = config
            .mgt
            .iter_mut()
            .chain(&mut config.mdt)
            .chain(&mut config.ost)
            .map(|device| &mut device.path);
        for relative in devices.chain([&mut config.key_file]).chain(&mut config.pid_file) {
            *relative = path.with_file_name("").join(&relative);
        }
        config.check().with_context(|| text(path))?;
        Ok(config)
    }

    fn check(&self) -> Result<()> {
        let plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
        ensure!(
            (1..=32).contains(&self.name.len()) && self.name.bytes().all(plain),
            "`name` must be 1 to 32 letters, digits, - or _"
        );
        self.identity()?;
        for nid in self.listen.iter() {
            ensure!(
                !nid.address.ip().is_unspecified(),
                "`listen` must be an address that clients can reach, not {nid}"
            );
            ensure!(self.mgt.is_none() || nid.address.port() != 0, "an MGS needs a fixed port in `listen`");
        }
        ensure!(
            !self.rdma_only || self.mgs.iter().any(|nid| nid.network == Network::O2ib),
            "`rdma_only` forbids TCP, and `mgs` has no o2ib NID"
        );
        ensure!(self.devices().next().is_some(), "it names no [mgt], [[mdt]] or [[ost]]");
        let (mut targets, mut paths) = (BTreeSet::new(), BTreeSet::new());
        for (target, device) in self.devices() {
            let limit = match target {
                Target::Mgt | Target::Mdt(_) => 1,
                Target::Ost(_) => MAX_OSTS,
            };
            ensure!(device.index < limit, "the `index` of {target} must be below {limit}");
            ensure!(targets.insert(target), "{target} appears twice; give each its own `index`");
            ensure!(paths.insert(&device.path), "{} is used by two targets", text(&device.path));
        }
        Ok(())
    }

    /// Where the process's listener `number` is to be.
    pub(crate) fn listener(&self, number: u16) -> Result<Nids> {
        let shifted = |nid: &Nid| match nid.address.port() {
            0 => Some(*nid),
            port => port.checked_add(number).map(|port| nid.with_port(port)),
        };
        let nids: Option<Vec<_>> = self.listen.iter().map(shifted).collect();
        Ok(nids.context("a port in `listen` is too high")?.try_into()?)
    }

    /// Where the MGS is, and which networks may be used.
    pub(crate) fn uplink(&self) -> (Nids, Networks) {
        (self.mgs.clone(), Networks::from_rdma_only(self.rdma_only))
    }

    pub(crate) fn identity(&self) -> Result<Identity> {
        let id = u128::from_str_radix(self.id.trim(), 16).ok().filter(|_| self.id.trim().len() == 32);
        Ok(Identity { name: self.name.clone(), id: id.context("`id` must be 32 hexadecimal digits")? })
    }

    pub(crate) fn devices(&self) -> impl Iterator<Item = (Target, &DeviceConfig)> {
        let mdts = self.mdt.iter().map(|device| (Target::Mdt(MdtIndex(device.index)), device));
        let osts = self.ost.iter().map(|device| (Target::Ost(OstIndex(device.index)), device));
        self.mgt.iter().map(|device| (Target::Mgt, device)).chain(mdts).chain(osts)
    }
}
