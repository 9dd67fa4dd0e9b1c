//! The tables of an OST's index, and the row of an object.

use serde::{Deserialize, Serialize};
use sheen_proto::oss::ObjectStat;
use sheen_proto::{Fid, Timestamp};
use sheen_volume::Key;

use super::chunk::{Chunk, Extent};
use super::table::Row;

/// FID → [`Object`].
pub(super) const OBJECTS: u8 = b'o';
/// Expiry, FID: the tombstones.
pub(super) const TOMBSTONES: u8 = b't';
/// FID, chunk number → [`Chunk`].
pub(super) const CHUNKS: u8 = b'c';
/// Gain, FID, chunk number: the chunks worth rewriting.
pub(super) const UNTIDY: u8 = b'u';
/// Group number → its bitmap of used blocks.
pub(super) const GROUPS: u8 = b'g';
/// Group number, used blocks: all that is read of the bitmaps at start.
pub(super) const GROUP_COUNTS: u8 = b'h';
/// Session → the requests that it has had answered.
pub(super) const SESSIONS: u8 = b's';
/// One row: the number of objects.
pub(super) const OBJECT_COUNT: u8 = b'n';

/// The file that an object belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Parent {
    pub(crate) file: Fid,
    pub(crate) stripe: u16,
}

/// An object has no chunk that starts at or past its size.
#[derive(Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Object {
    /// Set by the first write or truncate, and cleared by destruction.
    pub(super) parent: Option<Parent>,
    pub(super) stat: ObjectStat,
    /// Writes of older layout generations are refused.
    pub(super) generation: u32,
    /// The object is gone, and may be forgotten after this time.
    pub(super) destroyed_until: Option<Timestamp>,
}

pub(super) fn object_key(object: Fid) -> Key {
    Key::new(OBJECTS).fid(object)
}

pub(super) fn chunk_key(object: Fid, chunk: u64) -> Key {
    Key::new(CHUNKS).fid(object).u64(chunk)
}

pub(super) fn tombstones_before(time: Timestamp) -> Key {
    Key::new(TOMBSTONES).u64(time.secs.try_into().unwrap_or(0))
}

impl Row for Object {
    fn weight(&self) -> usize {
        96
    }

    fn finder(&self, key: &Key) -> Option<Key> {
        self.destroyed_until.map(|until| tombstones_before(until).bytes(key.suffix()))
    }
}

impl Row for Chunk {
    fn weight(&self) -> usize {
        let extents = self.extents().iter().map(|extent| size_of::<Extent>() + 4 * extent.checksums.0.len());
        extents.sum()
    }

    fn finder(&self, key: &Key) -> Option<Key> {
        Some(self.gain())
            .filter(|gain| *gain > 0)
            .map(|gain| Key::new(UNTIDY).u64(gain as u64).bytes(key.suffix()))
    }

    fn is_sound(&self, block_count: u64) -> bool {
        self.extents().iter().all(|extent| extent.is_sound(block_count))
            && self.extents().is_sorted_by(|a, b| a.live.end <= b.live.start)
    }
}
