//! The interface to a transport, shaped after an RDMA reliable connection: ordered messages, and
//! one-sided transfers to and from memory that the other end has exposed.

mod host;
mod memory;
mod rdma;
mod stream;
mod tcp;

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;
pub use host::host;
pub use memory::{Hindrance, HostId, MemoryNetwork};
use sheen_hw::topology::NumaNode;
use sheen_hw::{Bulk, IoBuf, Memory};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::{CREDITS, Error, Nid};

/// A transfer that takes longer than this ends its connection.
pub(crate) const STALL_LIMIT: Duration = Duration::from_secs(30);
/// A peer that keeps to its credits never has more queued: a message and a transfer for each.
const MAX_BACKLOG: usize = 4 * CREDITS;

/// Both halves of a new connection.
pub type Connected = (Arc<dyn Link>, Box<dyn Inbox>);

/// Names exposed memory to the other end. Only the driver interprets the address and the key.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Window {
    address: U64,
    key: U32,
    len: U32,
    /// 1 if the reply must close the window.
    closable: u8,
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
    /// Prepares `memory` for transfers, on the NICs in use now or later, for as long as it lives.
    /// Other memory works too, but RDMA must then register it for each transfer.
    fn register(&self, _memory: &Memory) -> Result<(), Error> {
        Ok(())
    }
    /// What the driver has done so far, by name.
    fn counters(&self) -> Vec<(&'static str, u64)>;
    /// Sees each request as it is sent. A simulation sends copies of some later.
    fn overhear(&self, _nids: &[Nid], _body: &[u8], _bulk: Option<&Bulk>) {}
}

/// Accepts connections until it is dropped.
pub trait Listener {
    /// Where it listens.
    fn nid(&self) -> Nid;
    /// The next connection. After [`Error::Closed`] there will be no more.
    fn accept(&mut self) -> BoxFuture<'_, Result<Connected, Error>>;
}

/// The sending half of a connection. After any error the connection is dead.
pub trait Link: Send + Sync {
    /// Queues a message. Messages and deliveries arrive in the order they were queued.
    fn send(&self, message: Bytes) -> Result<(), Error>;
    /// Queues the reply to a request, after which its `window` must not be used.
    fn finish(&self, _window: Window, reply: Bytes) -> Result<(), Error> {
        self.send(reply)
    }
    /// Takes `bulk`, which is not empty, and opens it to the other end. After an error it is still in place.
    fn expose(&self, bulk: &mut Option<Bulk>) -> Result<Window, Error>;
    /// Takes exposed memory back once its request is answered, unless the other end can still
    /// reach it. After the inbox has failed it cannot.
    fn retract(&self, window: Window) -> Option<Bulk>;
    /// Reads the start of `window` into `range` of `into`. The driver keeps the buffer for as long
    /// as it may still be written, even if the future is dropped.
    fn fetch(&self, window: Window, into: IoBuf, range: Range<usize>) -> BoxFuture<'_, Result<IoBuf, Error>>;
    /// Queues a write of `data` to the start of `window`. It may wait for the next message.
    fn deliver(&self, window: Window, data: Bytes) -> Result<(), Error>;
    /// Ends the connection. The inbox reports the first reason given.
    fn close(&self, reason: Error);
    /// The other end, for logs.
    fn peer(&self) -> String;
    /// The same without its port.
    fn host(&self) -> String {
        let peer = self.peer();
        peer.rsplit_once(':').map_or(&*peer, |(host, _)| host).into()
    }
    /// Where this end's NIC sits.
    fn numa_node(&self) -> Option<NumaNode>;
}

/// The receiving half of a connection. Transfers may progress only while it is being awaited.
pub trait Inbox: Send {
    /// The next message, which may be at most `limit` bytes. Once this fails, the driver no longer
    /// touches exposed memory. It must not be called again after its future was dropped.
    fn receive(&mut self, limit: usize) -> BoxFuture<'_, Result<Bytes, Error>>;
}
