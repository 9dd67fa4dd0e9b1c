//! The tables of an OST's index, and the row of an object.

use serde::{Deserialize, Serialize};
use sheen_proto::oss::{ObjectStat, Parent};
use sheen_proto::scrub::Cursor;
use sheen_proto::{Epoch, Error, Fid, Result, Timestamp};
use sheen_volume::{Key, Stored};

use super::chunk::{Chunk, Extent};
use super::table::Row;

/// FID → [`Object`].
pub(super) const OBJECTS: u8 = b'o';
/// Expiry, FID: the tombstones.
pub(super) const TOMBSTONES: u8 = b't';
/// FID, chunk number → [`Chunk`].
pub(super) const CHUNKS: u8 = b'c';
/// FID, chunk number, snapshot → the [`Chunk`] of the extents that were replaced while that was the newest.
pub(super) const CHUNK_VERSIONS: u8 = b'd';
/// FID, 0, snapshot → the [`Object`] before its first change while that was the newest.
pub(super) const OBJECT_VERSIONS: u8 = b'p';
/// Pinning snapshot, and the key of a snapshot version.
pub(super) const PINNED: u8 = b'k';
/// One row: what the snapshot versions of each pinning snapshot add up to.
pub(super) const TALLIES: u8 = b'r';
/// Gain, FID, chunk number: the chunks worth rewriting.
pub(super) const UNTIDY: u8 = b'u';
/// Group number → its bitmap of used blocks.
pub(super) const GROUPS: u8 = b'g';
/// Group number, used blocks: all that is read of the bitmaps at start.
pub(super) const GROUP_COUNTS: u8 = b'h';
/// Session → the requests that it has had answered.
pub(super) const SESSIONS: u8 = b's';
/// One row: the operations that are not known to be settled.
pub(super) const TAIL: u8 = b'l';
/// One row: the number of objects.
pub(super) const OBJECT_COUNT: u8 = b'n';

/// An object has no chunk that starts at or past its [end](Object::end).
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "StoredObject", into = "StoredObject")]
pub(crate) struct Object {
    /// Set by the first write or truncate, and cleared by destruction.
    pub(crate) parent: Option<Parent>,
    pub(crate) stat: ObjectStat,
    /// How far staged data reaches past the size.
    pub(crate) staged: u64,
    /// Writes of older layout generations are refused.
    pub(crate) generation: u32,
    /// The object is gone, and may be forgotten after this time.
    pub(super) destroyed_until: Option<Timestamp>,
    /// The epoch of its last change.
    pub(super) changed: Epoch,
    /// Of a snapshot version, the newest snapshot that pins it.
    pub(super) pinned_by: Epoch,
    /// It may lack writes, as may its snapshots after this one. Truncating it to nothing ends that.
    pub(crate) lost_after: Option<Epoch>,
}

impl Stored for Object {}

/// Format 1 has only the first two.
#[derive(Serialize, Deserialize)]
enum StoredObject {
    Parentless(StoredFields),
    Plain(Parent, StoredFields),
    Staged(Option<Parent>, u64, StoredFields),
    Lost(Epoch, Option<Parent>, u64, StoredFields),
}

#[derive(Serialize, Deserialize)]
struct StoredFields {
    stat: ObjectStat,
    generation: u32,
    destroyed_until: Option<Timestamp>,
    changed: Epoch,
    pinned_by: Epoch,
}

impl From<Object> for StoredObject {
    fn from(object: Object) -> Self {
        let Object { parent, stat, staged, generation, destroyed_until, changed, pinned_by, lost_after } =
            object;
        let fields = StoredFields { stat, generation, destroyed_until, changed, pinned_by };
        match (lost_after, parent, staged) {
            (Some(epoch), ..) => Self::Lost(epoch, parent, staged, fields),
            (_, None, 0) => Self::Parentless(fields),
            (_, Some(parent), 0) => Self::Plain(parent, fields),
            _ => Self::Staged(parent, staged, fields),
        }
    }
}

impl From<StoredObject> for Object {
    fn from(stored: StoredObject) -> Self {
        let (lost_after, parent, staged, fields) = match stored {
            StoredObject::Parentless(fields) => (None, None, 0, fields),
            StoredObject::Plain(parent, fields) => (None, Some(parent), 0, fields),
            StoredObject::Staged(parent, staged, fields) => (None, parent, staged, fields),
            StoredObject::Lost(epoch, parent, staged, fields) => (Some(epoch), parent, staged, fields),
        };
        let StoredFields { stat, generation, destroyed_until, changed, pinned_by } = fields;
        Self { parent, stat, staged, generation, destroyed_until, changed, pinned_by, lost_after }
    }
}

impl Object {
    /// Whether it has never been made, or has been forgotten.
    pub(crate) fn is_absent(&self) -> bool {
        self.parent.is_none() && self.destroyed_until.is_none()
    }

    /// Where its data ends, staged or not.
    pub(crate) fn end(&self) -> u64 {
        self.stat.size.saturating_add(self.staged)
    }

    /// The row with the mark that it may lack writes, as may its snapshots after `epoch`.
    pub(crate) fn lost_after(mut self, epoch: Epoch) -> Self {
        self.lost_after = self.lost_after.into_iter().chain([epoch]).min();
        // A resync may have brought these, and the mark must reach, and outlast, every such snapshot.
        self.changed = self.changed.min(epoch);
        self.destroyed_until = None;
        self
    }

    /// Fails if `object`, which this is a row of, may lack writes.
    pub(crate) fn check_whole(&self, object: Fid) -> Result<()> {
        match self.lost_after {
            Some(epoch) if object.snapshot().is_none_or(|snapshot| snapshot > epoch) => {
                Err(Error::Io("the data may lack writes that were lost with the OST's other replicas".into()))
            }
            _ => Ok(()),
        }
    }

    pub(super) fn resize(&mut self, size: u64, end: u64) {
        self.stat.size = size;
        self.staged = end.saturating_sub(size);
    }

    /// Without the fields in which replicas may differ.
    pub(super) fn comparable(&self) -> Self {
        Self { stat: ObjectStat { allocated: 0, ..self.stat }, pinned_by: Epoch(0), ..self.clone() }
    }
}

pub(super) fn version_key(table: u8, object: Fid, chunk: u64) -> Key {
    Key::new(table).fid(object.live()).u64(chunk).u64(object.ver.into())
}

/// With a FID of a snapshot, this and [`chunk_key`] name that snapshot version.
pub(super) fn object_key(object: Fid) -> Key {
    if object.ver == 0 { Key::new(OBJECTS).fid(object) } else { version_key(OBJECT_VERSIONS, object, 0) }
}

pub(super) fn chunk_key(object: Fid, chunk: u64) -> Key {
    if object.ver == 0 {
        Key::new(CHUNKS).fid(object).u64(chunk)
    } else {
        version_key(CHUNK_VERSIONS, object, chunk)
    }
}

/// The object and the chunk that any of those keys names.
pub(super) fn cursor_of(key: &Key) -> Result<Cursor> {
    let mut fields = key.fields();
    let object = fields.fid()?;
    let chunk = fields.u64().unwrap_or(0);
    let snapshot = fields.u64().unwrap_or(0);
    Ok((object.at(Epoch(snapshot.try_into().unwrap_or(u32::MAX))), chunk))
}

pub(super) fn pinned_key(pinned_by: Epoch) -> Key {
    Key::new(PINNED).u64(pinned_by.0.into())
}

pub(super) fn tombstones_before(time: Timestamp) -> Key {
    Key::new(TOMBSTONES).u64(time.secs.try_into().unwrap_or(0))
}

impl Row for Object {
    fn weight(&self) -> usize {
        96
    }

    fn finder(&self, key: &Key) -> Option<Key> {
        if self.pinned_by > Epoch(0) {
            return Some(pinned_key(self.pinned_by).key(key));
        }
        self.destroyed_until.map(|until| tombstones_before(until).bytes(key.suffix()))
    }
}

impl Row for Chunk {
    fn weight(&self) -> usize {
        let extents = self.extents().iter().map(|extent| size_of::<Extent>() + 4 * extent.checksums.0.len());
        extents.sum()
    }

    fn finder(&self, key: &Key) -> Option<Key> {
        if self.pinned_by > Epoch(0) {
            return Some(pinned_key(self.pinned_by).key(key));
        }
        Some(self.gain())
            .filter(|gain| *gain > 0)
            .map(|gain| Key::new(UNTIDY).u64(gain as u64).bytes(key.suffix()))
    }

    fn is_sound(&self, block_count: u64) -> bool {
        self.extents().iter().all(|extent| extent.is_sound(block_count))
            && self.extents().is_sorted_by(|a, b| a.live.end <= b.live.start)
    }
}
