//! What a `NODE.toml` must satisfy beyond its syntax. Each fault is given its file and line.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use sheen_cluster::Source;
use sheen_lnet::Network;
use sheen_proto::Target;
use sheen_proto::map::{DeviceId, MAX_MDTS, MAX_OSTS, REPLICA_INDEXES};

use super::{DeviceConfig, NodeConfig, Slot};
use crate::output::text;

/// Like `ensure!`, with the place of a key of a [`Source`] before the message.
macro_rules! require {
    ($condition:expr, $source:expr, $key:expr, $($message:tt)*) => {
        anyhow::ensure!($condition, "{}: {}", $source.place(&$key), format_args!($($message)*))
    };
}
pub(crate) use require;

/// As on Linux.
const MAX_SYMLINKS: usize = 40;

/// What a path leads to, under whichever name.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Medium {
    Block(u64),
    File(u64, u64),
    Missing(PathBuf),
}

impl Medium {
    fn of(path: &Path) -> Self {
        match path.metadata() {
            Ok(found) if found.file_type().is_block_device() => Self::Block(found.rdev()),
            Ok(found) => Self::File(found.dev(), found.ino()),
            Err(_) => {
                let follow = |path: &PathBuf| Some(path.with_file_name("").join(path.read_link().ok()?));
                let end = std::iter::successors(Some(path.to_owned()), follow).take(MAX_SYMLINKS).last();
                let end = end.unwrap_or_default();
                let folder = end.with_file_name(".").canonicalize();
                Self::Missing(
                    folder.map_or(end.clone(), |folder| folder.join(end.file_name().unwrap_or_default())),
                )
            }
        }
    }
}

pub(crate) fn check_name(name: &str, source: &Source) -> Result<()> {
    let plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
    let sound = (1..=32).contains(&name.len()) && name.bytes().all(plain);
    require!(sound, source, "name", "`name` must be 1 to 32 letters, digits, - or _");
    Ok(())
}

impl NodeConfig {
    /// Each device with the key of its table, in the order of [`NodeConfig::devices`].
    fn tables(&self) -> impl Iterator<Item = (String, &DeviceConfig)> {
        let lists = [("mdt", &self.mdt), ("ost", &self.ost)].into_iter().flat_map(|(kind, devices)| {
            devices.iter().enumerate().map(move |(at, device)| (format!("{kind}.{at}"), device))
        });
        self.mgt.iter().map(|device| ("mgt".into(), device)).chain(lists)
    }

    pub(super) fn check(&self, source: &Source) -> Result<()> {
        check_name(&self.name, source)?;
        self.identity().with_context(|| source.place("id"))?;
        if let (None, Some((table, _))) = (&self.listen, self.tables().next()) {
            bail!("{}: a target needs `listen`, before the first table", source.place(&table));
        }
        for nid in self.listen.iter().flat_map(|nids| nids.iter()) {
            let reachable = !nid.address.ip().is_unspecified();
            let fixed = nid.address.port() != 0;
            require!(
                reachable,
                source,
                "listen",
                "`listen` must be an address that clients can reach, not {nid}"
            );
            require!(self.mgt.is_none() || fixed, source, "listen", "an MGS needs a fixed port in `listen`");
        }
        let rdma = self.mgs.members().iter().all(|nids| nids.iter().any(|nid| nid.network == Network::O2ib));
        require!(
            !self.rdma_only || rdma,
            source,
            "rdma_only",
            "`rdma_only` forbids TCP, and `mgs` has no o2ib NID"
        );
        let fixed = self.metrics.is_none_or(|address| address.port() != 0);
        require!(fixed, source, "metrics", "`metrics` needs a fixed port, for Prometheus to find it");
        let possible = self.min_replicas.is_none_or(|count| (1..=3).contains(&count));
        require!(possible, source, "min_replicas", "`min_replicas` must be 1, 2 or 3");
        let busy = self.devices().next().is_some() || self.nfs.is_some();
        require!(busy, source, "", "it names no [mgt], [[mdt]], [[ost]] or `nfs`");
        self.check_nfs(source)?;
        self.check_devices(source)
    }

    fn check_devices(&self, source: &Source) -> Result<()> {
        let mut targets = BTreeMap::new();
        let mut media = BTreeMap::new();
        for ((table, device), ref slot @ Slot { id, ref path, .. }) in self.tables().zip(self.devices()) {
            let DeviceId { target, replica, .. } = id;
            let key = |key| format!("{table}.{key}");
            let limit = match target {
                Target::Mgt => 1,
                Target::Mdt(_) => MAX_MDTS,
                Target::Ost(_) => MAX_OSTS,
            };
            require!(device.index < limit, source, key("index"), "this `index` must be below {limit}");
            require!(
                replica.0 < REPLICA_INDEXES,
                source,
                key("replica"),
                "`replica` must be below {REPLICA_INDEXES}"
            );
            require!(
                !device.joins || (device.replica.is_some() && device.replicas.is_none()),
                source,
                key("joins"),
                "an entry with `joins` needs an unused number as its `replica`, and no `replicas`"
            );
            require!(
                target != Target::Mgt
                    || device.replicas.is_none_or(|count| usize::from(count) == self.mgs.members().len()),
                source,
                key("replicas"),
                "`mgs` must name as many servers as the MGT has `replicas`; once it runs, `replicas` can be left out"
            );
            // Once the MGT has been formed, `mgs` may name any servers, so `sheen format` checks that.
            if target != Target::Mgt && !device.joins {
                let blamed = if device.replicas.is_some_and(|count| !target.replica_counts().contains(&count))
                {
                    "replicas"
                } else {
                    "replica"
                };
                slot.check_founder().with_context(|| source.place(&key(blamed)))?;
            }
            if let Some(first) = targets.insert(target, key("index")) {
                bail!(
                    "{}: {target} appears twice, first on line {}; give each its own `index`, and each replica its own server",
                    source.place(&key("index")),
                    source.line(&first)
                );
            }
            if let Some((first, other, name)) = media.insert(Medium::of(path), (key("path"), id, text(path)))
            {
                bail!(
                    "{}: {} is used twice: {other} has it on line {}, as {name}",
                    source.place(&key("path")),
                    text(path),
                    source.line(&first)
                );
            }
        }
        Ok(())
    }

    fn check_nfs(&self, source: &Source) -> Result<()> {
        let beside = self.tables().filter_map(|(table, device)| Some((format!("{table}.nfs"), device.nfs?)));
        let mut addresses = BTreeSet::new();
        for (key, address) in self.nfs.map(|address| ("nfs".to_owned(), address)).into_iter().chain(beside) {
            require!(
                key == "nfs" || key.starts_with("ost"),
                source,
                key,
                "only an [[ost]] can have `nfs`; that of a metadata gateway goes before the first table"
            );
            require!(
                address.port() != 0,
                source,
                key,
                "`nfs` needs a fixed port, which clients come back to after a restart"
            );
            require!(
                key == "nfs" || !address.ip().is_unspecified(),
                source,
                key,
                "the `nfs` of an OST must be an address that clients can reach, not {address}"
            );
            require!(addresses.insert(address), source, key, "two NFS servers listen on {address}");
            require!(
                !self.export.is_empty(),
                source,
                key,
                "`nfs` needs an [[export]] that names the clients' `networks`"
            );
        }
        Ok(())
    }
}
