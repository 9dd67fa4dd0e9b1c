//! Network identifiers: `ADDRESS[:PORT]@tcp[N]` and `ADDRESS[:PORT]@o2ib[N]`.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::ops::Deref;
use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize, de};

/// The most NIDs that one listener may have.
const MAX_NIDS: usize = 32;

/// A kind of network, the preferred one first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Network {
    /// InfiniBand or RoCE.
    O2ib,
    /// TCP.
    Tcp,
}

/// Where a server listens.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Nid {
    /// The address and port.
    pub address: SocketAddr,
    /// The kind of network.
    pub network: Network,
    /// Names the rail, for people. The address decides the route.
    pub rail: u16,
}

/// The NIDs of one listener: at least one, and none twice. They are written as a list, or in one
/// string with commas.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Nids(Vec<Nid>);

/// Text that is no NID, or a list of them that makes no sense.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it")]
pub enum NidError {
    #[error("\"{}\" is not a NID such as 10.0.0.1@tcp or 10.0.0.1:9880@o2ib1: {cause}", text.escape_debug())]
    Malformed { text: String, cause: &'static str },
    #[error("the list must name from 1 to {MAX_NIDS} NIDs")]
    Count,
    #[error("{0} is named twice")]
    Repeated(Nid),
}

impl Nid {
    /// The port of a NID that names none.
    pub const DEFAULT_PORT: u16 = 9880;

    /// `address` on the first TCP rail.
    pub fn tcp(address: impl Into<SocketAddr>) -> Self {
        Self { address: address.into(), network: Network::Tcp, rail: 0 }
    }

    /// Whether the two differ at most in the number of their rail.
    pub fn is_same_place(&self, other: &Self) -> bool {
        (self.address, self.network) == (other.address, other.network)
    }

    /// The same address and network at another port.
    #[must_use]
    pub fn with_port(mut self, port: u16) -> Self {
        self.address.set_port(port);
        self
    }
}

impl FromStr for Nid {
    type Err = NidError;

    fn from_str(text: &str) -> Result<Self, NidError> {
        let refuse = |cause| NidError::Malformed { text: text.to_owned(), cause };
        let (host, name) = text.trim().split_once('@').ok_or_else(|| refuse("it has no @"))?;
        let name = name.to_ascii_lowercase();
        let (network, rail) = [Network::O2ib, Network::Tcp]
            .into_iter()
            .find_map(|network| Some((network, name.strip_prefix(&network.to_string())?)))
            .ok_or_else(|| refuse("the network must be tcp, or o2ib for InfiniBand and RoCE"))?;
        let rail = if rail.is_empty() {
            0
        } else {
            rail.parse().map_err(|_| refuse("the network's number is malformed"))?
        };
        let address =
            host.parse().or_else(|_| host.parse::<IpAddr>().map(|ip| (ip, Self::DEFAULT_PORT).into()));
        Ok(Self {
            address: address.map_err(|_| refuse("it needs a numeric address and port"))?,
            network,
            rail,
        })
    }
}

impl fmt::Display for Network {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::O2ib => "o2ib",
            Self::Tcp => "tcp",
        })
    }
}

impl fmt::Display for Nid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.rail {
            0 => write!(f, "{}@{}", self.address, self.network),
            rail => write!(f, "{}@{}{rail}", self.address, self.network),
        }
    }
}

impl TryFrom<String> for Nid {
    type Error = NidError;

    fn try_from(text: String) -> Result<Self, NidError> {
        text.parse()
    }
}

impl From<Nid> for String {
    fn from(nid: Nid) -> Self {
        nid.to_string()
    }
}

impl TryFrom<Vec<Nid>> for Nids {
    type Error = NidError;

    fn try_from(nids: Vec<Nid>) -> Result<Self, NidError> {
        if !(1..=MAX_NIDS).contains(&nids.len()) {
            return Err(NidError::Count);
        }
        match nids
            .iter()
            .enumerate()
            .find(|(at, nid)| nids[..*at].iter().any(|earlier| earlier.is_same_place(nid)))
        {
            Some((_, nid)) => Err(NidError::Repeated(*nid)),
            None => Ok(Self(nids)),
        }
    }
}

impl From<Nid> for Nids {
    fn from(nid: Nid) -> Self {
        Self(vec![nid])
    }
}

impl Deref for Nids {
    type Target = [Nid];

    fn deref(&self) -> &[Nid] {
        &self.0
    }
}

impl FromStr for Nids {
    type Err = NidError;

    fn from_str(text: &str) -> Result<Self, NidError> {
        text.split(',').map(str::parse).collect::<Result<Vec<_>, _>>()?.try_into()
    }
}

impl fmt::Display for Nids {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.iter().map(Nid::to_string).collect::<Vec<_>>().join(","))
    }
}

/// Reads a setting that is one string of NIDs, or a list of such strings.
pub fn nid_texts<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<String>, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "expected a NID in quotes, or a list of them")]
    enum Written {
        One(String),
        Many(Vec<String>),
    }
    Ok(match Written::deserialize(deserializer)? {
        Written::One(text) => vec![text],
        Written::Many(texts) => texts,
    })
}

impl<'de> Deserialize<'de> for Nids {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let texts = nid_texts(deserializer)?;
        if texts.is_empty() { Err(NidError::Count) } else { texts.join(",").parse() }
            .map_err(de::Error::custom)
    }
}
