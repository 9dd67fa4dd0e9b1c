//! The interface to a transport, shaped after an RDMA reliable connection: ordered messages, and
//! one-sided transfers to and from memory that the other end has exposed.

mod memory;
mod stream;
mod tcp;

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;
pub use memory::MemoryNetwork;
use sheen_hw::IoBuf;
pub use tcp::Tcp;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::{Error, Nid};

/// A transfer that takes longer than this ends its connection.
pub(crate) const STALL_LIMIT: Duration = Duration::from_secs(30);

/// Both halves of a new connection.
pub type Connected = (Arc<dyn Link>, Box<dyn Inbox>);

/// A caller's memory for one request.
#[derive(Debug)]
pub enum Bulk {
    /// The server may read it.
    Source(Bytes),
    /// The server may fill it.
    Sink(IoBuf),
}

impl Bulk {
    pub(crate) fn len(&self) -> usize {
        match self {
            Self::Source(data) => data.len(),
            Self::Sink(buffer) => buffer.len(),
        }
    }
}

/// Names exposed memory to the other end. Only the driver interprets the address and the key.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Window {
    address: U64,
    key: U32,
    len: U32,
}

impl Window {
    pub(crate) fn len(&self) -> usize {
        self.len.get() as usize
    }
}

/// A kind of network.
pub trait Driver: Send + Sync {
    /// Connects to a listener.
    fn connect(&self, nid: Nid) -> BoxFuture<'_, Result<Connected, Error>>;
    /// Listens at `nid`, on any free port if its port is 0.
    fn listen(&self, nid: Nid) -> Result<Box<dyn Listener>, Error>;
    /// How many bytes of bulk data this driver has received and then copied in user space.
    fn copied_bytes(&self) -> u64;
}

/// Accepts connections until it is dropped.
pub trait Listener {
    /// Where it listens.
    fn nid(&self) -> Nid;
    /// The next connection.
    fn accept(&mut self) -> BoxFuture<'_, Result<Connected, Error>>;
}

/// The sending half of a connection. After any error the connection is dead.
pub trait Link: Send + Sync {
    /// Queues a message. Messages and deliveries arrive in the order they were queued.
    fn send(&self, message: Bytes) -> Result<(), Error>;
    /// Opens `bulk` to the other end.
    fn expose(&self, bulk: Bulk) -> Window;
    /// Takes exposed memory back. Allowed only once its request is answered or the inbox has failed.
    fn retract(&self, window: Window) -> Option<Bulk>;
    /// Reads the start of `window` into `range` of `into`. The driver keeps the buffer for as long
    /// as it may still be written, even if the future is dropped.
    fn fetch(&self, window: Window, into: IoBuf, range: Range<usize>) -> BoxFuture<'_, Result<IoBuf, Error>>;
    /// Queues a write of `data` to the start of `window`.
    fn deliver(&self, window: Window, data: Bytes) -> Result<(), Error>;
    /// Ends the connection. The inbox reports the first reason given.
    fn close(&self, reason: Error);
    /// The other end, for logs.
    fn peer(&self) -> String;
}

/// The receiving half of a connection. Transfers progress only while it is being awaited.
pub trait Inbox: Send {
    /// The next message, which may be at most `limit` bytes. Once this fails, the driver no longer
    /// touches exposed memory. It must not be called again after its future was dropped.
    fn receive(&mut self, limit: usize) -> BoxFuture<'_, Result<Bytes, Error>>;
}
