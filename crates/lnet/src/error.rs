//! Why a connection failed.

use std::io;

/// Why a connection could not be made, or ended.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it")]
pub enum Error {
    #[error("{0}")]
    Io(String),
    #[error("the connection was closed")]
    Closed,
    #[error("the peer did not answer in time")]
    TimedOut,
    #[error("the peer does not speak Sheen's protocol ({0})")]
    Protocol(&'static str),
    #[error("the peer speaks protocol version {theirs}, and this program version {ours}")]
    Version { ours: u16, theirs: u16 },
    #[error("wrong key: the peer does not hold the same one")]
    WrongKey,
    #[error("the message or transfer is over the size limit")]
    TooLarge,
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::UnexpectedEof | io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset => {
                Self::Closed
            }
            _ => Self::Io(error.to_string()),
        }
    }
}

impl From<tokio::time::error::Elapsed> for Error {
    fn from(_: tokio::time::error::Elapsed) -> Self {
        Self::TimedOut
    }
}
