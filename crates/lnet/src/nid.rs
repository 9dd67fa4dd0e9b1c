//! Network identifiers: `ADDRESS[:PORT]@tcp[N]`.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;

use serde::{Deserialize, Serialize};

const DEFAULT_PORT: u16 = 9880;

/// Where a server listens.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Nid {
    /// The address and port.
    pub address: SocketAddr,
    /// Which of the TCP networks.
    pub network: u16,
}

/// Text that is no NID.
#[derive(Debug, thiserror::Error)]
#[error("\"{text}\" is not a NID such as 10.0.0.1@tcp or 10.0.0.1:9880@tcp1: {cause}")]
pub struct NidError {
    text: String,
    cause: &'static str,
}

impl Nid {
    /// `address` on the first TCP network.
    pub fn tcp(address: impl Into<SocketAddr>) -> Self {
        Self { address: address.into(), network: 0 }
    }
}

impl FromStr for Nid {
    type Err = NidError;

    fn from_str(text: &str) -> Result<Self, NidError> {
        let refuse = |cause| NidError { text: text.to_owned(), cause };
        let (host, network) = text.trim().split_once('@').ok_or_else(|| refuse("it has no @"))?;
        let network = match network.strip_prefix("tcp") {
            Some("") => 0,
            Some(number) => number.parse().map_err(|_| refuse("the network's number is malformed"))?,
            None => return Err(refuse("the only kind of network is tcp")),
        };
        let address = host.parse().or_else(|_| host.parse::<IpAddr>().map(|ip| (ip, DEFAULT_PORT).into()));
        Ok(Self { address: address.map_err(|_| refuse("it needs a numeric address and port"))?, network })
    }
}

impl fmt::Display for Nid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.network {
            0 => write!(f, "{}@tcp", self.address),
            number => write!(f, "{}@tcp{number}", self.address),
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
