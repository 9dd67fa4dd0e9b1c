//! ONC RPC (RFC 5531): records on a stream, and the headers of calls and replies.

use std::io::{self, IoSlice};

use bytes::{BufMut, Bytes};
use sheen_client::gateway::Credentials;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::protocol::{Result, Status};
use crate::xdr::{Reader, Writer};

pub(crate) const NFS_PROGRAM: u32 = 100_003;
pub(crate) const CALL: u32 = 0;
pub(crate) const REPLY: u32 = 1;
pub(crate) const AUTH_NONE: u32 = 0;
pub(crate) const AUTH_SYS: u32 = 1;
/// What [`accepted`] writes.
pub(crate) const REPLY_HEADER: usize = 24;
const MAX_AUTH: usize = 400;
const LAST_FRAGMENT: u32 = 1 << 31;

/// The start of a record, or of a further part of one.
#[derive(Clone, Copy)]
pub(crate) struct Fragment {
    pub(crate) len: usize,
    pub(crate) last: bool,
}

impl Fragment {
    pub(crate) async fn read(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<Self> {
        let word = stream.read_u32().await?;
        Ok(Self { len: (word & !LAST_FRAGMENT) as usize, last: word & LAST_FRAGMENT != 0 })
    }

    /// Reads the record that this starts. Returns up to `limit` bytes of it, and its whole length.
    pub(crate) async fn record(
        mut self,
        stream: &mut (impl AsyncRead + Unpin),
        limit: usize,
    ) -> io::Result<(Bytes, usize)> {
        let mut kept = Vec::with_capacity(if self.last { self.len.min(limit) } else { limit });
        let mut total = 0usize;
        loop {
            let keep = self.len.min(limit - kept.len());
            let mut room = (&mut kept).limit(keep);
            while room.has_remaining_mut() {
                if stream.read_buf(&mut room).await? == 0 {
                    return Err(io::ErrorKind::UnexpectedEof.into());
                }
            }
            let excess = (self.len - keep) as u64;
            if excess > 0 && tokio::io::copy(&mut stream.take(excess), &mut tokio::io::sink()).await? < excess
            {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            total = total.saturating_add(self.len);
            if self.last {
                return Ok((kept.into(), total));
            }
            self = Self::read(stream).await?;
        }
    }
}

/// Sends each message as a record.
pub(crate) async fn send(stream: &mut (impl AsyncWrite + Unpin), messages: &[&Writer]) -> io::Result<()> {
    let mark = |message: &&Writer| {
        (u32::try_from(message.byte_count()).expect("it is bounded") | LAST_FRAGMENT).to_be_bytes()
    };
    let marks: Vec<_> = messages.iter().map(mark).collect();
    let mut parts = Vec::new();
    for (mark, message) in marks.iter().zip(messages) {
        parts.extend([&mark[..]].into_iter().chain(message.parts()).map(IoSlice::new));
    }
    let mut parts = &mut parts[..];
    while !parts.is_empty() {
        match stream.write_vectored(parts).await? {
            0 => return Err(io::ErrorKind::WriteZero.into()),
            written => IoSlice::advance_slices(&mut parts, written),
        }
    }
    Ok(())
}

/// Why a call is not carried out.
#[derive(Clone, Copy)]
pub(crate) enum Refusal {
    RpcVersion,
    Program,
    ProgramVersion,
    Procedure,
    Garbage,
    BadCredentials,
    /// Also for a client that no export admits, which Linux reports as a denied access.
    WeakCredentials,
}

pub(crate) enum Procedure {
    Null,
    /// With no credentials, the caller is nobody.
    Compound(Option<Credentials>),
}

pub(crate) fn system_credentials(body: &mut Reader) -> Result<Credentials> {
    let _stamp = body.u32()?;
    let _machine = body.opaque(255)?;
    let uid = body.u32()?;
    let gid = body.u32()?;
    Ok(Credentials { uid, gid, groups: (0..body.below(17)?).map(|_| body.u32()).collect::<Result<_>>()? })
}

/// Reads the header of a call, after its xid and its type.
pub(crate) fn call(message: &mut Reader) -> Result<Procedure, Refusal> {
    let mut word = || message.u32().map_err(|_| Refusal::Garbage);
    if word()? != 2 {
        return Err(Refusal::RpcVersion);
    }
    let program = word()?;
    let version = word()?;
    let procedure = word()?;
    let mut auth = || Result::<_>::Ok((message.u32()?, Reader(message.opaque(MAX_AUTH)?)));
    let ((flavour, mut body), _verifier) =
        auth().and_then(|credentials| Ok((credentials, auth()?))).map_err(|_| Refusal::BadCredentials)?;
    let who = match flavour {
        AUTH_NONE => None,
        AUTH_SYS => Some(system_credentials(&mut body).map_err(|_| Refusal::BadCredentials)?),
        _ => return Err(Refusal::BadCredentials),
    };
    match (program, version, procedure) {
        (NFS_PROGRAM, 4, 0) => Ok(Procedure::Null),
        (NFS_PROGRAM, 4, 1) => Ok(Procedure::Compound(who)),
        (NFS_PROGRAM, 4, _) => Err(Refusal::Procedure),
        (NFS_PROGRAM, ..) => Err(Refusal::ProgramVersion),
        _ => Err(Refusal::Program),
    }
}

/// The header of a call to the COMPOUND procedure of a program.
pub(crate) fn compound_call(xid: u32, program: u32, version: u32, who: Option<&Credentials>) -> Writer {
    let mut out = Writer::default();
    out.u32(xid).u32(CALL).u32(2).u32(program).u32(version).u32(1).u32(if who.is_some() {
        AUTH_SYS
    } else {
        AUTH_NONE
    });
    out.nested(|body| {
        if let Some(Credentials { uid, gid, groups }) = who {
            body.u32(0).opaque(b"sheen").u32(*uid).u32(*gid).size(groups.len());
            groups.iter().for_each(|group| _ = body.u32(*group));
        }
    });
    out.u32(AUTH_NONE).opaque(&[]);
    out
}

/// Reads the header of a reply, after its xid and its type, and fails unless the call was carried out.
pub(crate) fn reply(message: &mut Reader) -> Result<()> {
    Status::Access.unless(message.u32()? == 0)?;
    let _verifier = (message.u32()?, message.opaque(MAX_AUTH)?);
    Status::Notsupp.unless(message.u32()? == 0)
}

fn answer(xid: u32, words: &[u32]) -> Writer {
    let mut out = Writer::default();
    [xid, REPLY].iter().chain(words).for_each(|word| _ = out.u32(*word));
    out
}

/// The header of a reply to a call that is carried out.
pub(crate) fn accepted(xid: u32) -> Writer {
    answer(xid, &[0, AUTH_NONE, 0, 0])
}

pub(crate) fn refused(xid: u32, refusal: Refusal) -> Writer {
    answer(
        xid,
        match refusal {
            Refusal::RpcVersion => &[1, 0, 2, 2],
            Refusal::BadCredentials => &[1, 1, 1],
            Refusal::WeakCredentials => &[1, 1, 5],
            Refusal::Program => &[0, AUTH_NONE, 0, 1],
            Refusal::ProgramVersion => &[0, AUTH_NONE, 0, 2, 4, 4],
            Refusal::Procedure => &[0, AUTH_NONE, 0, 3],
            Refusal::Garbage => &[0, AUTH_NONE, 0, 4],
        },
    )
}
