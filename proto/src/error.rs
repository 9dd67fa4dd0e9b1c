//! The one error type that crosses the wire.

use serde::{Deserialize, Serialize};

/// The result of a file system operation.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why an operation failed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "the messages say it")]
pub enum Error {
    #[error("no such file or directory")]
    NotFound,
    #[error("the name already exists")]
    Exists,
    #[error("not a directory")]
    NotDirectory,
    #[error("is a directory")]
    IsDirectory,
    #[error("the directory is not empty")]
    NotEmpty,
    #[error("permission denied")]
    Access,
    #[error("operation not permitted")]
    NotPermitted,
    #[error("the name is too long")]
    NameTooLong,
    #[error("too many links")]
    TooManyLinks,
    #[error("too many levels of symbolic links")]
    SymlinkLoop,
    #[error("the file would be too large")]
    TooLarge,
    #[error("no space left on the target")]
    NoSpace,
    #[error("the file is not open for this kind of access")]
    BadHandle,
    #[error("no such extended attribute")]
    NoXattr,
    #[error("the name of the extended attribute is empty or too long")]
    XattrName,
    #[error("the value of the extended attribute is too large")]
    XattrTooLarge,
    #[error("operation not supported")]
    Unsupported,
    #[error("someone else holds a conflicting lock")]
    WouldBlock,
    #[error("the file or this client has too many locks")]
    TooManyLocks,
    #[error("the file no longer exists")]
    Stale,
    #[error("this client was evicted, or lost the file to another while it was out of contact")]
    Evicted,
    /// Between a client and a server. The client deals with it.
    #[error("the capability has expired or predates a truncate")]
    StaleCapability,
    /// Between a client and a server. The client deals with it.
    #[error("the target is not ready at this address")]
    NotReady,
    /// Between a client and a server. The client deals with it.
    #[error("the replica has been moved or removed")]
    Retired,
    /// Between a client and a server. The client deals with it.
    #[error("the name belongs to another shard of its directory")]
    WrongShard,
    /// Between a client and a server. The client deals with it.
    #[error("the inode cannot hold that data")]
    Outgrown,
    #[error("snapshots are read-only")]
    ReadOnly,
    #[error("that takes {0}")]
    NeedsKey(crate::key::Rank),
    #[error("this client's key has been revoked")]
    Revoked,
    #[error("this client has too many open files")]
    TooManyFiles,
    #[error("checksum mismatch: {0}")]
    Corrupt(String),
    #[error("{0}")]
    Invalid(String),
    #[error("{0}")]
    Io(String),
    /// Between a client and a server. The client deals with it.
    #[error("the session is suspended until its client polls")]
    Suspended,
    #[error("waiting for the lock would deadlock")]
    Deadlock,
}

impl Error {
    /// A refusal of bad input.
    pub fn invalid(cause: impl Into<String>) -> Self {
        Self::Invalid(cause.into())
    }

    /// The Linux error number that stands for this error.
    pub fn errno(&self) -> i32 {
        match self {
            Self::NotFound => libc::ENOENT,
            Self::Exists => libc::EEXIST,
            Self::NotDirectory => libc::ENOTDIR,
            Self::IsDirectory => libc::EISDIR,
            Self::NotEmpty => libc::ENOTEMPTY,
            Self::Access => libc::EACCES,
            Self::NotPermitted | Self::NeedsKey(_) => libc::EPERM,
            Self::Revoked => libc::EKEYREVOKED,
            Self::TooManyFiles => libc::ENFILE,
            Self::NameTooLong => libc::ENAMETOOLONG,
            Self::TooManyLinks => libc::EMLINK,
            Self::SymlinkLoop => libc::ELOOP,
            Self::TooLarge => libc::EFBIG,
            Self::NoSpace => libc::ENOSPC,
            Self::BadHandle => libc::EBADF,
            Self::NoXattr => libc::ENODATA,
            Self::XattrName => libc::ERANGE,
            Self::XattrTooLarge => libc::E2BIG,
            Self::Unsupported => libc::EOPNOTSUPP,
            Self::WouldBlock => libc::EAGAIN,
            Self::TooManyLocks => libc::ENOLCK,
            Self::Deadlock => libc::EDEADLK,
            Self::Stale => libc::ESTALE,
            Self::ReadOnly => libc::EROFS,
            Self::Invalid(_) => libc::EINVAL,
            Self::Evicted
            | Self::StaleCapability
            | Self::NotReady
            | Self::Retired
            | Self::WrongShard
            | Self::Outgrown
            | Self::Suspended
            | Self::Corrupt(_)
            | Self::Io(_) => libc::EIO,
        }
    }
}

impl From<Error> for std::io::Error {
    fn from(error: Error) -> Self {
        Self::new(Self::from_raw_os_error(error.errno()).kind(), error)
    }
}
