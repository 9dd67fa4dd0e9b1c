//! The header of each message on an authenticated connection.
//!
//! Its checksum covers the whole message. TCP's is too weak to keep a damaged offset, name or vote from being acted on.

use bytes::Bytes;
use sheen_proto::checksum_block::crc;
use zerocopy::little_endian::{U32, U64};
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
    /// Of all that follows it.
    crc: U32,
    pub(crate) kind: Kind,
    pub(crate) id: U64,
    /// The request's bulk buffer, of length zero if it has none.
    pub(crate) window: Window,
}

impl Header {
    pub(crate) fn new(kind: Kind, id: u64) -> Self {
        Self { crc: U32::ZERO, kind, id: id.into(), window: Window::default() }
    }

    pub(crate) fn with_body(&self, body: &[u8]) -> Bytes {
        let mut packet = [self.as_bytes(), body].concat();
        let (sum, rest) = packet.split_at_mut(size_of::<U32>());
        sum.copy_from_slice(&crc(rest).to_le_bytes());
        packet.into()
    }

    pub(crate) fn split(packet: &Bytes) -> Result<(Self, Bytes), Error> {
        if packet.split_first_chunk().is_none_or(|(sum, rest)| u32::from_le_bytes(*sum) != crc(rest)) {
            return Err(Error::Io("a message was damaged on its way".into()));
        }
        let (header, _) = Self::try_read_from_prefix(packet).map_err(|_| Error::Protocol("a bad packet"))?;
        Ok((header, packet.slice(size_of::<Self>()..)))
    }
}

#[test]
fn every_flipped_bit_is_noticed() {
    let packet = Header::new(Kind::Request, 7).with_body(b"body");
    assert_eq!(Header::split(&packet).unwrap().1, "body");
    for bit in 0..packet.len() * 8 {
        let mut damaged = packet.to_vec();
        damaged[bit / 8] ^= 1 << (bit % 8);
        assert!(Header::split(&damaged.into()).is_err());
    }
}
