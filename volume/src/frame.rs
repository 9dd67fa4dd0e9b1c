//! The envelope of every structure that the volume writes itself.
//!
//! The checksum covers the volume's salt and the frame's place, so an intact frame in the
//! wrong place, or from an earlier format of the device, is refused like a damaged one.

use crc_fast::{CrcAlgorithm, Digest};
use sheen_hw::{BLOCK, IoBuf};
use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// The version of everything on the device, rows and records included.
pub(crate) const VERSION: u32 = 2;
/// Version 2 only adds variants and tables, so this one's rows and records are read as they are.
pub(crate) const OLDEST_VERSION: u32 = 1;

pub(crate) type Magic = [u8; 8];

/// The same in every version.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Header {
    magic: Magic,
    version: U32,
    len: U32,
    crc: U32,
}

/// Where a frame or a page belongs.
#[derive(Clone, Copy)]
pub(crate) struct Place {
    pub(crate) salt: u128,
    pub(crate) offset: u64,
}

impl Place {
    pub(crate) fn crc(self, parts: &[&[u8]]) -> u32 {
        let mut digest = Digest::new(CrcAlgorithm::Crc32Iscsi);
        digest.update(&self.salt.to_le_bytes());
        digest.update(&self.offset.to_le_bytes());
        parts.iter().for_each(|part| digest.update(part));
        u32::try_from(digest.finalize()).expect("a 32-bit checksum")
    }
}

impl Header {
    fn expected_crc(&self, place: Place, payload: &[u8]) -> u32 {
        place.crc(&[&self.magic, self.version.as_bytes(), payload])
    }
}

/// The bytes that a frame with this much payload takes on the device.
pub(crate) fn size(payload_len: usize) -> usize {
    (size_of::<Header>() + payload_len).next_multiple_of(BLOCK)
}

pub(crate) fn seal(magic: Magic, place: Place, payload: &[u8]) -> IoBuf {
    seal_version(magic, VERSION, place, payload)
}

pub(crate) fn seal_version(magic: Magic, version: u32, place: Place, payload: &[u8]) -> IoBuf {
    let len = u32::try_from(payload.len()).expect("a frame is under 4 GiB");
    let mut header = Header { magic, version: version.into(), len: len.into(), crc: 0.into() };
    header.crc = header.expected_crc(place, payload).into();
    IoBuf::padded(&[header.as_bytes(), payload].concat())
}

/// The version and the payload of the intact frame that `bytes` starts with, if there is one.
pub(crate) fn unseal(magic: Magic, place: Place, bytes: &[u8]) -> Option<(u32, &[u8])> {
    let (header, rest) = Header::ref_from_prefix(bytes).ok().filter(|(header, _)| header.magic == magic)?;
    let payload = rest.get(..header.len.get() as usize)?;
    (header.expected_crc(place, payload) == header.crc.get()).then_some((header.version.get(), payload))
}
