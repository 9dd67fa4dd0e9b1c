//! A small NFSv4.1 client with one request in flight, for benchmarks and tests.

use std::io;
use std::net::{IpAddr, SocketAddr};

use bytes::Bytes;
use sheen_client::gateway::Credentials;
use tokio::io::{AsyncRead, AsyncWrite, BufReader};

use crate::protocol::{FILES_LAYOUT, MAX_MESSAGE, Status, op};
use crate::rpc::{self, Fragment};
use crate::xdr::{Reader, Writer};

/// A stateid, as it is sent.
pub type StateId = [u8; 16];

/// Why a call failed.
#[derive(Debug, PartialEq, Eq)]
pub enum Failure {
    /// The server answered with this status, or its answer is malformed.
    Status(u32),
    /// The server did not take the call, or the connection broke.
    Other(String),
}

/// The outcome of a call.
pub type Result<T> = std::result::Result<T, Failure>;

impl From<Status> for Failure {
    fn from(status: Status) -> Self {
        Self::Status(status as u32)
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::Other(error.to_string())
    }
}

impl std::fmt::Display for Failure {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Status(status) if *status == Status::Access as u32 => {
                f.write_str("NFS denied access; the export may squash root")
            }
            Self::Status(status) if *status == Status::Layoutunavailable as u32 => {
                f.write_str("NFS has no layout for the file; its OSTs may have no data server")
            }
            Self::Status(status) => write!(f, "the NFS error {status}"),
            Self::Other(cause) => f.write_str(cause),
        }
    }
}

impl std::error::Error for Failure {}

/// A file that is open.
#[derive(Clone, Debug)]
pub struct Opened {
    /// Its handle.
    pub handle: Bytes,
    /// The open's stateid.
    pub stateid: StateId,
}

/// A layout.
#[derive(Clone, Debug)]
pub struct Striping {
    /// Its stateid.
    pub stateid: StateId,
    /// The handle for the data servers.
    pub handle: Bytes,
    /// The bytes that go to one server before the next.
    pub unit: u32,
    /// The server of each stripe, from the file's first.
    pub servers: Vec<SocketAddr>,
}

/// A connection, and a session on it.
pub struct Probe<S> {
    stream: BufReader<S>,
    /// Whom it calls as.
    pub who: Credentials,
    /// The session.
    pub session: [u8; 16],
    /// The number of the slot's last request.
    pub sequence: u32,
    /// The operation of each callback so far, with its arguments.
    pub callbacks: Vec<Reader>,
}

/// Passes over the operation and the status of the next result.
pub fn next(results: &mut Reader) -> Result<&mut Reader> {
    results.u64()?;
    Ok(results)
}

impl<S: AsyncRead + AsyncWrite + Unpin> Probe<S> {
    /// It has no session yet.
    pub fn new(stream: S, who: Credentials) -> Self {
        Self {
            stream: BufReader::with_capacity(512, stream),
            who,
            session: [0; 16],
            sequence: 0,
            callbacks: Vec::new(),
        }
    }

    /// Sends a message as it is, and returns the reply after its xid and its type. It answers callbacks meanwhile.
    pub async fn exchange(&mut self, message: &Writer) -> Result<Reader> {
        rpc::send(&mut self.stream, &[message]).await?;
        loop {
            let mut reply = Reader(
                Fragment::read(&mut self.stream).await?.record(&mut self.stream, MAX_MESSAGE).await?.0,
            );
            let (xid, rpc::CALL) = (reply.u32()?, reply.u32()?) else { return Ok(reply) };
            let _header = (reply.fixed::<20>()?, reply.opaque(400)?, reply.u32()?, reply.opaque(400)?);
            let _tag = reply.opaque(0)?;
            let _counts = reply.fixed::<16>()?;
            let slot = reply.fixed::<24>()?;
            let _rest = reply.fixed::<12>()?;
            let mut answer = rpc::accepted(xid);
            answer
                .u32(0)
                .opaque(&[])
                .u32(2)
                .u32(11)
                .u32(0)
                .fixed(&slot)
                .u64(0)
                .u32(reply.clone().u32()?)
                .u32(0);
            self.callbacks.push(reply);
            rpc::send(&mut self.stream, &[&answer]).await?;
        }
    }

    /// The start of a COMPOUND of `count` operations.
    pub fn header(&self, count: u32) -> Writer {
        let mut message = rpc::compound_call(self.sequence, rpc::NFS_PROGRAM, 4, Some(&self.who));
        message.opaque(&[]).u32(1).u32(count);
        message
    }

    /// The start of the slot's next request, which has `count` more operations.
    pub fn request(&self, count: u32) -> Writer {
        let mut message = self.header(count + 1);
        message
            .u32(op::SEQUENCE)
            .fixed(&self.session)
            .u32(self.sequence.wrapping_add(1))
            .u32(0)
            .u32(0)
            .bool(false);
        message
    }

    /// Sends a COMPOUND, and returns its results, after any of SEQUENCE, if all went well.
    pub async fn send(&mut self, message: &Writer) -> Result<Reader> {
        let mut reply = self.exchange(message).await?;
        rpc::reply(&mut reply)
            .map_err(|_| Failure::Other("the server refuses the call; see its log and its exports".into()))?;
        let status = reply.u32()?;
        let _tag = reply.opaque(MAX_MESSAGE)?;
        let _count = reply.u32()?;
        if reply.clone().u64() == Ok(u64::from(op::SEQUENCE) << 32) {
            let _session = next(&mut reply)?.fixed::<16>()?;
            let sequence = reply.u32()?;
            let slot = reply.u32()?;
            self.sequence = if slot == 0 { sequence } else { self.sequence };
            reply.fixed::<12>()?;
        }
        if status == 0 { Ok(reply) } else { Err(Failure::Status(status)) }
    }

    /// Sends `count` operations on a file, or with an empty handle on the root. Returns their results.
    pub async fn call(
        &mut self,
        handle: &[u8],
        count: u32,
        fill: impl FnOnce(&mut Writer) -> &mut Writer,
    ) -> Result<Reader> {
        let mut message = self.request(count + 1);
        fill(if handle.is_empty() {
            message.u32(op::PUTROOTFH)
        } else {
            message.u32(op::PUTFH).opaque(handle)
        });
        let mut results = self.send(&message).await?;
        next(&mut results)?;
        Ok(results)
    }

    /// Makes a session, as the client `name`, which may then reclaim.
    pub async fn start(&mut self, name: &str) -> Result<u64> {
        let mut message = self.header(1);
        message.u32(op::EXCHANGE_ID).u64(0).opaque(name.as_bytes()).u32(0).u32(0).u32(0);
        let mut results = self.send(&message).await?;
        let client = next(&mut results)?.u64()?;
        let sequence = results.u32()?;
        let mut message = self.header(1);
        message.u32(op::CREATE_SESSION).u64(client).u32(sequence).u32(2);
        for _direction in 0..2 {
            message.u32(0).size(MAX_MESSAGE).size(MAX_MESSAGE).u32(4096).u32(8).u32(4).u32(0);
        }
        message.u32(0x4000_0000).u32(1).u32(rpc::AUTH_NONE);
        self.session = next(&mut self.send(&message).await?)?.fixed()?;
        self.sequence = 0;
        Ok(client)
    }

    /// Says that it has nothing more to reclaim.
    pub async fn settle(&mut self) -> Result<()> {
        self.send(self.request(1).u32(op::RECLAIM_COMPLETE).bool(false)).await.map(drop)
    }

    /// Ends the session, and the client, which must have nothing open.
    pub async fn end(mut self, client: u64) -> Result<()> {
        self.send(self.header(1).u32(op::DESTROY_SESSION).fixed(&self.session)).await?;
        self.send(self.header(1).u32(op::DESTROY_CLIENTID).u64(client)).await.map(drop)
    }

    /// Opens a name in the root for reading, or for writing too, and then makes it if need be.
    pub async fn open(&mut self, name: &str, writes: bool) -> Result<Opened> {
        let mut results = self
            .call(&[], 2, |out| {
                out.u32(op::OPEN)
                    .u32(0)
                    .u32(if writes { 3 } else { 1 })
                    .u32(0)
                    .u64(0)
                    .opaque(b"probe")
                    .bool(writes);
                if writes {
                    out.u32(0).bitmap(1 << 33).nested(|mode| _ = mode.u32(0o644));
                }
                out.u32(0).opaque(name.as_bytes()).u32(op::GETFH)
            })
            .await?;
        let stateid = next(&mut results)?.fixed()?;
        let _rest = (results.fixed::<24>()?, results.bitmap()?, results.u32()?);
        Ok(Opened { handle: next(&mut results)?.opaque(128)?, stateid })
    }

    /// Closes a file.
    pub async fn close(&mut self, file: &Opened) -> Result<()> {
        self.call(&file.handle, 1, |out| out.u32(op::CLOSE).u32(0).fixed(&file.stateid)).await.map(drop)
    }

    /// Removes a name from the root.
    pub async fn remove(&mut self, name: &str) -> Result<()> {
        self.call(&[], 1, |out| out.u32(op::REMOVE).opaque(name.as_bytes())).await.map(drop)
    }

    /// Reads.
    pub async fn read(&mut self, file: &Opened, offset: u64, len: usize) -> Result<Bytes> {
        let mut results = self
            .call(&file.handle, 1, |out| out.u32(op::READ).fixed(&file.stateid).u64(offset).size(len))
            .await?;
        next(&mut results)?.bool()?;
        Ok(results.opaque(len)?)
    }

    /// Writes all of `data`, durably.
    pub async fn write(&mut self, file: &Opened, offset: u64, data: Bytes) -> Result<()> {
        let len = data.len();
        let write = self.call(&file.handle, 1, |out| {
            out.u32(op::WRITE).fixed(&file.stateid).u64(offset).u32(1).spliced(vec![data])
        });
        Ok(Status::Io.unless(next(&mut write.await?)?.size()? == len)?)
    }

    /// Gets a layout, and its device.
    pub async fn layout(&mut self, file: &Opened, writes: bool) -> Result<Striping> {
        let get = self.call(&file.handle, 1, |out| {
            out.u32(op::LAYOUTGET)
                .bool(false)
                .u32(FILES_LAYOUT)
                .u32(1 + u32::from(writes))
                .u64(0)
                .u64(u64::MAX)
                .u64(0)
                .fixed(&file.stateid)
                .u32(4096)
        });
        let mut results = get.await?;
        let _on_close = next(&mut results)?.bool()?;
        let stateid = results.fixed()?;
        let _range = results.fixed::<28>()?;
        let mut body = Reader(results.opaque(MAX_MESSAGE)?);
        let device = body.fixed::<16>()?;
        let unit = body.u32()?;
        let first = body.size()?;
        let _rest = body.fixed::<12>()?;
        let handle = body.opaque(128)?;

        let mut results = self
            .call(&[], 1, |out| {
                out.u32(op::GETDEVICEINFO).fixed(&device).u32(FILES_LAYOUT).u32(1 << 20).bitmap(0)
            })
            .await?;
        next(&mut results)?.u32()?;
        let mut body = Reader(results.opaque(MAX_MESSAGE)?);
        let mut addresses = Vec::new();
        let stripes = (0..body.u32()?).map(|_| body.size()).collect::<std::result::Result<Vec<_>, _>>()?;
        for _ in 0..body.u32()? {
            let _paths = body.below(2)?;
            let _network = body.opaque(8)?;
            addresses.push(socket_address(&body.opaque(64)?));
        }
        let server = |stripe: usize| *addresses.get(stripes[(first + stripe) % stripes.len()])?;
        let servers = (0..stripes.len())
            .map(server)
            .collect::<Option<Vec<_>>>()
            .filter(|servers| !servers.is_empty() && unit > 0);
        Ok(Striping { stateid, handle, unit, servers: servers.ok_or(Status::Badlayout)? })
    }
}

/// A universal address ends with the two bytes of its port.
fn socket_address(text: &[u8]) -> Option<SocketAddr> {
    let (rest, low) = str::from_utf8(text).ok()?.rsplit_once('.')?;
    let (host, high) = rest.rsplit_once('.')?;
    Some((host.parse::<IpAddr>().ok()?, u16::from_be_bytes([high.parse().ok()?, low.parse().ok()?])).into())
}
