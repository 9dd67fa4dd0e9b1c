//! Who may use the file system, and how.

use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use sheen_client::gateway::Credentials;

const NOBODY: u32 = 65_534;

/// What some clients may do. The first export that names a client's network applies.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Export {
    networks: Vec<Network>,
    #[serde(default)]
    pub(crate) read_only: bool,
    #[serde(default = "yes")]
    root_squash: bool,
    /// Whether a connection must come from a port below 1024, which only root can use.
    #[serde(default = "yes")]
    privileged_ports: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
struct Network(IpNet);

fn yes() -> bool {
    true
}

impl TryFrom<String> for Network {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let network = text.trim().parse().or_else(|_| text.trim().parse::<IpAddr>().map(IpNet::from));
        network.map(Self).map_err(|_| format!("{text:?} is no address, and no network such as 10.0.0.0/24"))
    }
}

impl From<Network> for String {
    fn from(network: Network) -> Self {
        network.0.to_string()
    }
}

impl Export {
    /// For root on this host.
    pub fn loopback() -> Self {
        let networks = vec![Network("127.0.0.0/8".parse().expect("it is a network"))];
        Self { networks, read_only: false, root_squash: false, privileged_ports: true }
    }

    /// The export for a client, or why it has none.
    pub(crate) fn find(exports: &[Self], peer: SocketAddr) -> Result<&Self, &'static str> {
        let names = |export: &&Self| {
            export.networks.iter().any(|network| network.0.contains(&peer.ip().to_canonical()))
        };
        match exports.iter().find(names) {
            None => Err("no export names its network"),
            Some(export) if export.privileged_ports && peer.port() >= 1024 => {
                Err("its port is not below 1024, and its export has privileged_ports")
            }
            Some(export) => Ok(export),
        }
    }

    /// Whom a caller counts as.
    pub(crate) fn squash(&self, claimed: Option<Credentials>) -> Credentials {
        let id = |id| if id == u32::MAX || (id == 0 && self.root_squash) { NOBODY } else { id };
        let Credentials { uid, gid, groups } =
            claimed.unwrap_or(Credentials { uid: NOBODY, gid: NOBODY, groups: Vec::new() });
        Credentials { uid: id(uid), gid: id(gid), groups: groups.into_iter().map(id).collect() }
    }
}
