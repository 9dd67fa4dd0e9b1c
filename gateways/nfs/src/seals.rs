//! File handles and stateids, which carry their own proof. Any server of the file system can check them.
//!
//! | | Bytes |
//! |---|---|
//! | A gateway's handle | 1, the FID (16), the seal (11) |
//! | A data server's | 2, the FID, 1 if it allows writing, the second at which it ends (8), the seal (14) |
//! | A stateid's `other` | A number (4), and the seal (8) of that, the FID and the stateid's use |

use sheen_client::{Fid, Timestamp};

use crate::protocol::{Result, Status};
use crate::xdr::{Reader, Writer};

pub(crate) const MAX_HANDLE: usize = 128;

pub(crate) struct Seals(pub(crate) [u8; 32]);

pub(crate) type Other = [u8; 12];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct StateId {
    pub(crate) seqid: u32,
    pub(crate) other: Other,
}

/// A data server takes only the stateids of opens and locks.
#[derive(Clone, Copy)]
pub(crate) enum Use {
    Io = 3,
    Layout = 4,
}

/// What a layout lets its holder do at a data server.
#[derive(Clone, Copy)]
pub(crate) struct Ticket {
    pub(crate) fid: Fid,
    pub(crate) writable: bool,
    pub(crate) ends: i64,
}

impl StateId {
    pub(crate) const ANONYMOUS: Self = Self { seqid: 0, other: [0; 12] };
    pub(crate) const BYPASS: Self = Self { seqid: u32::MAX, other: [0xff; 12] };
    pub(crate) const CURRENT: Self = Self { seqid: 1, other: [0; 12] };
    pub(crate) const INVALID: Self = Self { seqid: u32::MAX, other: [0; 12] };

    pub(crate) fn read(args: &mut Reader) -> Result<Self> {
        Ok(Self { seqid: args.u32()?, other: args.fixed()? })
    }

    pub(crate) fn write(self, out: &mut Writer) -> &mut Writer {
        out.u32(self.seqid).fixed(&self.other)
    }
}

fn about(kind: u8, fid: Fid) -> Writer {
    let mut body = Writer::default();
    body.fixed(&[kind]).u64(fid.seq).u32(fid.oid).u32(fid.ver);
    body
}

/// Every byte is compared, so the time tells nothing of where they differ.
fn same(ours: &[u8], theirs: &[u8]) -> bool {
    ours.len() == theirs.len() && ours.iter().zip(theirs).fold(0, |differs, (a, b)| differs | (a ^ b)) == 0
}

fn fid_in(handle: &mut Reader) -> Result<Fid> {
    handle.fixed::<1>()?;
    Ok(Fid { seq: handle.u64()?, oid: handle.u32()?, ver: handle.u32()? })
}

impl Seals {
    fn sealed(&self, body: &Writer, len: usize) -> Vec<u8> {
        let mut bytes = body.to_vec();
        bytes.extend(blake3::keyed_hash(&self.0, &bytes).as_bytes());
        bytes.truncate(len);
        bytes
    }

    pub(crate) fn handle(&self, fid: Fid) -> Vec<u8> {
        self.sealed(&about(1, fid), 28)
    }

    pub(crate) fn open_handle(&self, handle: Reader) -> Result<Fid> {
        fid_in(&mut handle.clone())
            .ok()
            .filter(|fid| same(&self.handle(*fid), &handle.0))
            .ok_or(Status::Badhandle)
    }

    pub(crate) fn data_handle(&self, Ticket { fid, writable, ends }: &Ticket) -> Vec<u8> {
        self.sealed(about(2, *fid).fixed(&[(*writable).into()]).u64(ends.cast_unsigned()), 40)
    }

    pub(crate) fn open_data_handle(&self, handle: Reader, now: Timestamp) -> Result<Ticket> {
        let read = |mut body: Reader| {
            Result::<_>::Ok(Ticket {
                fid: fid_in(&mut body)?,
                writable: body.fixed()? == [1],
                ends: body.u64()?.cast_signed(),
            })
        };
        let ticket = read(handle.clone())
            .ok()
            .filter(|ticket| same(&self.data_handle(ticket), &handle.0))
            .ok_or(Status::Badhandle)?;
        Status::Stale.unless(now.secs < ticket.ends).map(|()| ticket)
    }

    pub(crate) fn other(&self, purpose: Use, fid: Fid, number: [u8; 4]) -> Other {
        self.sealed(about(purpose as u8, fid).fixed(&number), 29)[17..].try_into().expect("12 bytes")
    }

    pub(crate) fn check_io(&self, fid: Fid, other: Other) -> Result<()> {
        let [a, b, c, d, ..] = other;
        Status::BadStateid.unless(same(&self.other(Use::Io, fid, [a, b, c, d]), &other))
    }
}
