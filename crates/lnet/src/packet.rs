//! The header of each message on an authenticated connection.

use bytes::Bytes;
use zerocopy::little_endian::U64;
use zerocopy::{Immutable, IntoBytes, KnownLayout, TryFromBytes};

use crate::Error;
use crate::driver::Window;

#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(u8)]
pub(crate) enum Kind {
    Request = 1,
    Reply = 2,
    /// Asks whether the server is alive. It takes no credit.
    Ping = 3,
    Pong = 4,
    /// A request that LNet answers itself.
    Query = 5,
}

#[derive(Clone, Copy, TryFromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(crate) struct Header {
    pub(crate) kind: Kind,
    pub(crate) id: U64,
    /// The request's bulk buffer, of length zero if it has none.
    pub(crate) window: Window,
}

impl Header {
    pub(crate) fn new(kind: Kind, id: u64) -> Self {
        Self { kind, id: id.into(), window: Window::default() }
    }

    pub(crate) fn with_body(&self, body: &[u8]) -> Bytes {
        [self.as_bytes(), body].concat().into()
    }

    pub(crate) fn split(packet: &Bytes) -> Result<(Self, Bytes), Error> {
        let (header, _) = Self::try_read_from_prefix(packet).map_err(|_| Error::Protocol("a bad packet"))?;
        Ok((header, packet.slice(size_of::<Self>()..)))
    }
}
