//! `CLUSTER.toml`: the hosts and their devices, with no word of which target goes where.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;

use anyhow::{Result, bail};
use serde::{Deserialize, Deserializer, Serialize, de};
use sheen_cluster::Source;
use sheen_lnet::{Network, Nids};
use sheen_nfs::Export;
use sheen_volume::MIN_SIZE;

use crate::config::size::Size;
use crate::config::{check_name, require};
use crate::output::text;

/// Just below the ports that a server takes by default.
const METRICS_PORT: u16 = 9879;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Description {
    pub(super) name: String,
    /// Of each new OST.
    pub(super) replicas: u8,
    /// Of each new MDT. By default as many as the MGT has.
    pub(super) mdt_replicas: Option<u8>,
    /// Writes to an OST wait while it has fewer replicas in sync.
    pub(super) min_replicas: Option<u8>,
    #[serde(default)]
    pub(super) rdma_only: bool,
    /// Replicas that `sheen replica remove` has dropped.
    #[serde(default)]
    pub(super) removed: Vec<String>,
    #[serde(default)]
    pub(super) export: Vec<Export>,
    pub(super) server: Vec<Server>,
    #[serde(default)]
    pub(super) client: Vec<Client>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Server {
    pub(super) host: String,
    pub(super) nids: Nids,
    metrics: Option<SocketAddr>,
    pub(super) nfs: Option<SocketAddr>,
    mgt: Option<Written>,
    #[serde(default)]
    mdts: Vec<Written>,
    #[serde(default)]
    osts: Vec<Written>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Client {
    pub(super) host: String,
    #[serde(default)]
    pub(super) root_squash: bool,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Device {
    pub(super) path: PathBuf,
    pub(super) size: Option<Size>,
    pub(super) nfs: Option<SocketAddr>,
    /// The replica that is to move here.
    pub(super) takes: Option<String>,
    /// The target that it is to be one more replica of.
    pub(super) joins: Option<String>,
    /// The path that its replica has had on this host.
    pub(super) was: Option<PathBuf>,
}

/// A path, or a table.
struct Written(Device);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Kind {
    Mgt,
    Mdt,
    Ost,
}

/// A device, with where it is described.
pub(super) struct Listed<'a> {
    pub(super) key: String,
    pub(super) host: &'a str,
    pub(super) kind: Kind,
    pub(super) device: &'a Device,
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_uppercase())
    }
}

impl<'de> Deserialize<'de> for Written {
    // `untagged` would hide an unknown key, and its line.
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Either;
        impl<'de> de::Visitor<'de> for Either {
            type Value = Device;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a path in quotes, or a table with `path`")
            }

            fn visit_str<E>(self, path: &str) -> Result<Device, E> {
                Ok(Device { path: path.into(), ..Device::default() })
            }

            fn visit_map<A: de::MapAccess<'de>>(self, map: A) -> Result<Device, A::Error> {
                Device::deserialize(de::value::MapAccessDeserializer::new(map))
            }
        }
        deserializer.deserialize_any(Either).map(Self)
    }
}

impl Server {
    /// Its first TCP address, or else its first.
    fn address(&self) -> IpAddr {
        self.nids.iter().find(|nid| nid.network == Network::Tcp).unwrap_or(&self.nids[0]).address.ip()
    }

    pub(super) fn metrics(&self) -> SocketAddr {
        self.metrics.unwrap_or((self.address(), METRICS_PORT).into())
    }

    /// Where Prometheus finds [`Server::metrics`].
    pub(super) fn scraped_at(&self) -> SocketAddr {
        let metrics = self.metrics();
        if is_reachable(metrics) { metrics } else { (self.address(), metrics.port()).into() }
    }
}

fn is_reachable(address: SocketAddr) -> bool {
    !address.ip().is_unspecified() && address.port() != 0
}

/// A host's name becomes that of a folder and of a key.
fn check_hosts<'a>(source: &Source, list: &str, hosts: impl Iterator<Item = &'a String>) -> Result<()> {
    let mut seen = BTreeMap::new();
    for (at, host) in hosts.enumerate() {
        let key = format!("{list}.{at}.host");
        let plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
        let sound = host.len() <= 64 && host.starts_with(char::is_alphanumeric) && host.bytes().all(plain);
        require!(sound, source, key, "`host` must be 1 to 64 letters, digits, -, _ or ., such as node17.lab");
        let taken = list == "client" && host == super::ADMIN;
        require!(!taken, source, key, "a client's key is named after it, and the name {host} is taken");
        if let Some(first) = seen.insert(host.to_lowercase(), key.clone()) {
            bail!(
                "{}: the {list} {host} appears twice, first on line {}",
                source.place(&key),
                source.line(&first)
            );
        }
    }
    Ok(())
}

impl Description {
    pub(super) fn parse(source: &Source) -> Result<Self> {
        let description: Self = source.parse()?;
        check_name(&description.name, source)?;
        require!((1..=3).contains(&description.replicas), source, "replicas", "`replicas` must be 1, 2 or 3");
        let possible =
            description.min_replicas.is_none_or(|count| (1..=description.replicas).contains(&count));
        require!(possible, source, "min_replicas", "`min_replicas` must be from 1 to `replicas`");
        let odd = description.mdt_replicas.is_none_or(|count| [1, 3, 5].contains(&count));
        require!(odd, source, "mdt_replicas", "`mdt_replicas` must be 1, 3 or 5");
        check_hosts(source, "server", description.server.iter().map(|server| &server.host))?;
        check_hosts(source, "client", description.client.iter().map(|client| &client.host))?;
        description.check_addresses(source)?;
        description.check_devices(source).map(|()| description)
    }

    pub(super) fn devices(&self) -> impl Iterator<Item = Listed<'_>> {
        self.server.iter().enumerate().flat_map(|(number, server)| {
            let lists = [
                (Kind::Mgt, "mgt", server.mgt.as_slice()),
                (Kind::Mdt, "mdts", &server.mdts),
                (Kind::Ost, "osts", &server.osts),
            ];
            lists.into_iter().flat_map(move |(kind, list, devices)| {
                devices.iter().enumerate().map(move |(at, Written(device))| Listed {
                    key: format!("server.{number}.{list}.{at}"),
                    host: &server.host,
                    kind,
                    device,
                })
            })
        })
    }

    fn check_addresses(&self, source: &Source) -> Result<()> {
        let mut owners = BTreeMap::new();
        for (number, Server { host, nids, nfs, metrics, .. }) in self.server.iter().enumerate() {
            for (name, address) in [("nfs", nfs), ("metrics", metrics)] {
                let fixed = address.is_none_or(|address| address.port() != 0);
                require!(fixed, source, format!("server.{number}.{name}"), "`{name}` needs a fixed port");
            }
            let key = format!("server.{number}.nids");
            for nid in nids.iter() {
                let sound = is_reachable(nid.address);
                require!(sound, source, key, "{nid} must be an address and a port that clients can reach");
                let owner = *owners.entry(nid.address).or_insert(host);
                require!(owner == host, source, key, "{} is also the address of {owner}", nid.address);
            }
            let rdma = nids.iter().any(|nid| nid.network == Network::O2ib);
            require!(
                !self.rdma_only || rdma,
                source,
                key,
                "`rdma_only` forbids TCP, and {host} has no o2ib NID"
            );
            require!(
                nfs.is_none() || !self.export.is_empty(),
                source,
                format!("server.{number}.nfs"),
                "`nfs` needs an [[export]] that names the clients' `networks`"
            );
            let busy = nfs.is_some() || self.devices().any(|listed| listed.host == host);
            require!(
                busy,
                source,
                format!("server.{number}"),
                "{host} has no `mgt`, `mdts`, `osts` or `nfs`"
            );
        }
        Ok(())
    }

    /// Whether two names lead to one device shows only on its host, where `sheen format` checks it.
    fn check_devices(&self, source: &Source) -> Result<()> {
        let mut seen = BTreeSet::new();
        for Listed { key, host, kind, device: Device { path, size, nfs, takes, joins, .. } } in self.devices()
        {
            require!(
                path.is_absolute(),
                source,
                key,
                "a device's path must start with /, and {} does not",
                text(path)
            );
            require!(seen.insert((host, path)), source, key, "{} of {host} is used twice", text(path));
            let roomy = size.is_none_or(|size| size.0 >= MIN_SIZE);
            require!(roomy, source, key, "that `size` is too little: a target needs {}", Size(MIN_SIZE));
            require!(
                takes.is_none() || joins.is_none(),
                source,
                key,
                "a device has `takes` or `joins`, not both"
            );
            let fixed = nfs.is_none_or(is_reachable);
            require!(
                fixed,
                source,
                key,
                "the `nfs` of an OST must be an address and a port that clients can reach"
            );
            let exported = nfs.is_none() || (kind == Kind::Ost && !self.export.is_empty());
            require!(exported, source, key, "only an OST can have `nfs`, and it needs an [[export]]");
        }
        Ok(())
    }
}
