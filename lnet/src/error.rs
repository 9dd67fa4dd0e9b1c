//! Why a connection failed.

use std::{fmt, io};

use crate::Nid;

/// Why a connection could not be made, or ended.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it")]
pub enum Error {
    #[error("{0}")]
    Io(String),
    #[error("{0}")]
    NoMemory(String),
    #[error("the connection was closed")]
    Closed,
    #[error("the peer did not answer in time")]
    TimedOut,
    #[error("the call was given up for another server")]
    Abandoned,
    #[error("the peer does not speak Sheen's protocol ({0})")]
    Protocol(&'static str),
    #[error("the peer speaks protocol version {theirs}, and this program version {ours}")]
    Version { ours: u16, theirs: u16 },
    #[error("wrong key: it was not issued with the server's")]
    WrongKey,
    #[error("the key has been revoked")]
    Revoked,
    #[error("too many connections: the server takes no more from this host with this key")]
    Crowded,
    #[error("the message or transfer is over the size limit")]
    TooLarge,
    #[error("the address is already in use")]
    InUse,
    #[error("TCP is forbidden by `rdma_only`, and the server has no o2ib NID")]
    TcpForbidden,
}

/// Why a call failed: each NID that was tried, with what went wrong there.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub struct Failure(pub(crate) Vec<(Nid, Error)>);

impl Failure {
    /// What went wrong at each NID.
    pub fn causes(&self) -> impl Iterator<Item = &Error> {
        self.0.iter().map(|(_, cause)| cause)
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(
            &self.0.iter().map(|(nid, cause)| format!("{nid}: {cause}")).collect::<Vec<_>>().join("; "),
        )
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::UnexpectedEof | io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset => {
                Self::Closed
            }
            io::ErrorKind::OutOfMemory => Self::NoMemory(error.to_string()),
            io::ErrorKind::AddrInUse => Self::InUse,
            _ => Self::Io(error.to_string()),
        }
    }
}

impl From<tokio::time::error::Elapsed> for Error {
    fn from(_: tokio::time::error::Elapsed) -> Self {
        Self::TimedOut
    }
}
