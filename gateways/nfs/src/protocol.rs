//! The numbers of RFC 8881, under its names.
#![expect(missing_docs, reason = "the RFC describes them")]

use sheen_client::Error;

/// The most bytes in a READ or a WRITE.
pub const MAX_IO: usize = 1 << 20;
/// The longest request or reply.
pub const MAX_MESSAGE: usize = MAX_IO + (8 << 10);
/// The longest name of a client or an owner.
pub(crate) const OPAQUE_LIMIT: usize = 1024;
pub(crate) const FILES_LAYOUT: u32 = 1;

/// The operations that are served.
pub mod op {
    pub const ACCESS: u32 = 3;
    pub const CLOSE: u32 = 4;
    pub const COMMIT: u32 = 5;
    pub const CREATE: u32 = 6;
    pub const GETATTR: u32 = 9;
    pub const GETFH: u32 = 10;
    pub const LINK: u32 = 11;
    pub const LOCK: u32 = 12;
    pub const LOCKT: u32 = 13;
    pub const LOCKU: u32 = 14;
    pub const LOOKUP: u32 = 15;
    pub const LOOKUPP: u32 = 16;
    pub const NVERIFY: u32 = 17;
    pub const OPEN: u32 = 18;
    pub const OPEN_DOWNGRADE: u32 = 21;
    pub const PUTFH: u32 = 22;
    pub const PUTPUBFH: u32 = 23;
    pub const PUTROOTFH: u32 = 24;
    pub const READ: u32 = 25;
    pub const READDIR: u32 = 26;
    pub const READLINK: u32 = 27;
    pub const REMOVE: u32 = 28;
    pub const RENAME: u32 = 29;
    pub const RESTOREFH: u32 = 31;
    pub const SAVEFH: u32 = 32;
    pub const SECINFO: u32 = 33;
    pub const SETATTR: u32 = 34;
    pub const VERIFY: u32 = 37;
    pub const WRITE: u32 = 38;
    pub const BACKCHANNEL_CTL: u32 = 40;
    pub const BIND_CONN_TO_SESSION: u32 = 41;
    pub const EXCHANGE_ID: u32 = 42;
    pub const CREATE_SESSION: u32 = 43;
    pub const DESTROY_SESSION: u32 = 44;
    pub const FREE_STATEID: u32 = 45;
    pub const GETDEVICEINFO: u32 = 47;
    pub const LAYOUTCOMMIT: u32 = 49;
    pub const LAYOUTGET: u32 = 50;
    pub const LAYOUTRETURN: u32 = 51;
    pub const SECINFO_NO_NAME: u32 = 52;
    pub const SEQUENCE: u32 = 53;
    pub const SET_SSV: u32 = 54;
    pub const TEST_STATEID: u32 = 55;
    pub const DESTROY_CLIENTID: u32 = 57;
    pub const RECLAIM_COMPLETE: u32 = 58;
    pub const ILLEGAL: u32 = 10044;
}

pub type Result<T, E = Status> = std::result::Result<T, E>;

/// The errors that are given.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    Perm = 1,
    Noent = 2,
    Io = 5,
    Access = 13,
    Exist = 17,
    Notdir = 20,
    Isdir = 21,
    Inval = 22,
    Fbig = 27,
    Nospc = 28,
    Rofs = 30,
    Mlink = 31,
    Nametoolong = 63,
    Notempty = 66,
    Stale = 70,
    Badhandle = 10001,
    BadCookie = 10003,
    Notsupp = 10004,
    Toosmall = 10005,
    Badtype = 10007,
    Delay = 10008,
    Same = 10009,
    Denied = 10010,
    Locked = 10012,
    Grace = 10013,
    ShareDenied = 10015,
    ClidInuse = 10017,
    Nofilehandle = 10020,
    MinorVersMismatch = 10021,
    StaleClientid = 10022,
    OldStateid = 10024,
    BadStateid = 10025,
    NotSame = 10027,
    Symlink = 10029,
    Attrnotsupp = 10032,
    NoGrace = 10033,
    ReclaimBad = 10034,
    Badxdr = 10036,
    LocksHeld = 10037,
    Openmode = 10038,
    Badowner = 10039,
    Badchar = 10040,
    Badname = 10041,
    OpIllegal = 10044,
    Badiomode = 10049,
    Badlayout = 10050,
    Badsession = 10052,
    Badslot = 10053,
    CompleteAlready = 10054,
    Layoutunavailable = 10059,
    NomatchingLayout = 10060,
    Recallconflict = 10061,
    UnknownLayouttype = 10062,
    SeqMisordered = 10063,
    SequencePos = 10064,
    ReqTooBig = 10065,
    RepTooBig = 10066,
    RepTooBigToCache = 10067,
    RetryUncachedRep = 10068,
    TooManyOps = 10070,
    OpNotInSession = 10071,
    ClientidBusy = 10074,
    SeqFalseRetry = 10076,
    EncrAlgUnsupp = 10079,
    NotOnlyOp = 10081,
    WrongType = 10083,
}

impl Status {
    /// Fails with this unless `sound`.
    pub(crate) fn unless(self, sound: bool) -> Result<()> {
        if sound { Ok(()) } else { Err(self) }
    }
}

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        match error {
            Error::NotFound => Self::Noent,
            Error::Exists => Self::Exist,
            Error::NotDirectory => Self::Notdir,
            Error::IsDirectory => Self::Isdir,
            Error::NotEmpty => Self::Notempty,
            Error::Access => Self::Access,
            Error::NotPermitted => Self::Perm,
            Error::NameTooLong => Self::Nametoolong,
            Error::TooManyLinks => Self::Mlink,
            Error::SymlinkLoop => Self::Symlink,
            Error::TooLarge => Self::Fbig,
            Error::NoSpace => Self::Nospc,
            Error::BadHandle => Self::Openmode,
            Error::Unsupported => Self::Notsupp,
            Error::Stale => Self::Stale,
            Error::ReadOnly => Self::Rofs,
            Error::Invalid(_) => Self::Inval,
            // The sweep drops what was open in an evicted session, and the client then recovers as after a restart.
            Error::Evicted | Error::TooManyLocks | Error::WouldBlock => Self::Delay,
            other => {
                tracing::debug!("answering NFS4ERR_IO: {other}");
                Self::Io
            }
        }
    }
}
