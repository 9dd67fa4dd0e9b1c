//! What a device is, where its regions lie, and formatting it.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use sheen_hw::disk::Device;
use sheen_hw::{BLOCK, IoBuf};
use sheen_proto::map::{DeviceId, REPLICA_INDEXES};
use sheen_proto::{Error, Fid, Result, Target, decode, encode};

use crate::frame::{self, Place};
use crate::index::row_limit;
use crate::{Index, device_error};

const MIB: u64 = 1 << 20;
/// The smallest device.
pub const MIN_SIZE: u64 = 32 * MIB;
pub(crate) const MAGIC: frame::Magic = *b"SHEENVOL";
pub(crate) const COPIES: [u64; 2] = [0, MIB - BLOCK as u64];
/// Stands in the place of the first copy while a format is under way.
const BEGUN: &[u8] = b"SHEENNEW";
/// File systems, partition tables, LVM and RAID sign a device within this distance of one of its ends.
const SIGNED: u64 = 8 * MIB;
/// Where the journal notes how far it is flushed.
pub(crate) const JOURNAL_MARK: u64 = 64 << 10;
/// The two copies of the index's first page.
pub(crate) const INDEX_ROOTS: [u64; 2] = [128 << 10, 192 << 10];
/// Where the copies of the MGT start. They end at the second superblock.
pub(crate) const BACKUPS: u64 = 256 << 10;

/// Whose a device is.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Label {
    /// The file system's identity.
    pub cluster: u128,
    /// The file system's name.
    pub name: String,
    /// The device's identity, and what it holds.
    pub device: DeviceId,
    /// If it replaced an OST's only device: for each MDT, the first object that was not lost with that.
    pub lost_below: Vec<Fid>,
    /// Random, and never sent anywhere. Checksums cover it, so a client cannot make bytes that pass for a frame.
    pub salt: u128,
}

/// The regions of a device, in bytes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Geometry {
    /// The journal's ring.
    pub journal: Range<u64>,
    /// A checksum for each page of the index.
    pub checksums: Range<u64>,
    /// The index's pages.
    pub index: Range<u64>,
    /// File data. Only an OST has any.
    pub data: Range<u64>,
}

/// What format wrote. It never changes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Superblock {
    /// Whose the device is.
    pub label: Label,
    /// Its regions.
    pub geometry: Geometry,
}

/// Why a device is not taken for a Sheen target. The caller adds the path.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it")]
pub enum Refusal {
    #[error(
        "it has never been formatted; `sheen format` does that, or `sheen replace` if it takes a lost one's place"
    )]
    Blank,
    #[error("its format was interrupted; `sheen format` does it again")]
    Unfinished,
    #[error("it holds data that is not a Sheen target, and is left untouched")]
    Foreign,
    #[error("both copies of its superblock are damaged")]
    Damaged,
    #[error("it has format version {0}, and this program reads versions up to {ours}", ours = frame::VERSION)]
    Version(u32),
    #[error("it was formatted with {formatted} bytes, but now has only {actual}")]
    Shrunk { formatted: u64, actual: u64 },
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl Geometry {
    fn plan(target: Target, size: u64) -> Self {
        let size = size / MIB * MIB;
        let journal = MIB..MIB + (size / 128 / MIB).clamp(2, 32) * MIB;
        let index_region = match target {
            Target::Ost(_) => (size / 16).clamp(12 * MIB, 512 * MIB).max(size / 32) / MIB * MIB,
            Target::Mgt | Target::Mdt(_) => size - journal.end,
        };
        let checksums = journal.end..journal.end + (index_region / 1024).next_multiple_of(BLOCK as u64);
        let index = checksums.end..journal.end + index_region;
        Self { data: index.end..size, journal, checksums, index }
    }

    fn is_sound(&self) -> bool {
        let Self { journal, checksums, index, data } = self;
        let edges = [journal, checksums, index, data].map(|region| [region.start, region.end]).concat();
        edges.is_sorted()
            && edges.iter().all(|edge| *edge >= MIB && edge.is_multiple_of(BLOCK as u64))
            && (2 * MIB..=32 * MIB).contains(&(journal.end - journal.start))
            && checksums.end - checksums.start >= (index.end - index.start) / 1024
    }
}

impl Superblock {
    /// Reads the first intact copy.
    pub fn read(device: &dyn Device) -> Result<Self, Refusal> {
        let mut saw_magic = false;
        let mut unreadable = Ok(());
        for offset in COPIES.into_iter().filter(|offset| *offset < device.size()) {
            let mut block = IoBuf::zeroed(BLOCK);
            unreadable = device.read_at(&mut block, offset).and(unreadable);
            saw_magic |= block.starts_with(&MAGIC);
            let Some((version, payload)) = frame::unseal(MAGIC, Place { salt: 0, offset }, &block) else {
                continue;
            };
            if !(frame::OLDEST_VERSION..=frame::VERSION).contains(&version) {
                return Err(Refusal::Version(version));
            }
            let found = decode::<Self>(payload)
                .ok()
                .filter(|found| found.geometry.is_sound() && found.label.device.replica.0 < REPLICA_INDEXES)
                .ok_or(Refusal::Damaged)?;
            if found.geometry.data.end > device.size() {
                return Err(Refusal::Shrunk { formatted: found.geometry.data.end, actual: device.size() });
            }
            return Ok(found);
        }
        unreadable?;
        Err(match saw_magic {
            _ if is_unfinished(device)? => Refusal::Unfinished,
            true => Refusal::Damaged,
            false if is_blank(device)? => Refusal::Blank,
            false => Refusal::Foreign,
        })
    }

    /// Writes each copy that is not as it should be. The first is last, since it may replace [`BEGUN`].
    pub(crate) fn mend(&self, device: &dyn Device) -> io::Result<()> {
        for offset in COPIES.into_iter().rev() {
            let wanted = frame::seal(MAGIC, Place { salt: 0, offset }, &encode(self));
            let mut found = IoBuf::zeroed(BLOCK);
            if device.read_at(&mut found, offset).is_err() || found[..] != wanted[..] {
                device.write_at(&wanted, offset)?;
                device.flush()?;
            }
        }
        Ok(())
    }

    pub(crate) fn place(&self, offset: u64) -> Place {
        Place { salt: self.label.salt, offset }
    }
}

fn is_zeros(device: &dyn Device, range: Range<u64>) -> io::Result<bool> {
    let mut buffer = IoBuf::zeroed(usize::try_from(range.end - range.start).expect("at most 8 MiB"));
    device.read_at(&mut buffer, range.start).map(|()| buffer.chunks(BLOCK).all(|block| block == [0; BLOCK]))
}

/// Whether nothing has signed the device.
fn is_blank(device: &dyn Device) -> io::Result<bool> {
    let size = device.size();
    let len = device.size().min(SIGNED);
    Ok(is_zeros(device, 0..len)? && is_zeros(device, size - len..size)?)
}

/// Whether a format was begun, and nothing else has signed the device since. RAID leaves the first block alone.
fn is_unfinished(device: &dyn Device) -> io::Result<bool> {
    let size = device.size();
    let mut first = IoBuf::zeroed(BLOCK);
    Ok(size >= MIN_SIZE
        && device.read_at(&mut first, 0).map(|()| first[..] == IoBuf::padded(BEGUN)[..])?
        && is_zeros(device, BLOCK as u64..JOURNAL_MARK)?
        && is_zeros(device, size - SIGNED..size)?)
}

fn zero(device: &dyn Device, range: Range<u64>) -> io::Result<()> {
    let zeros = IoBuf::zeroed(1 << 20);
    for offset in range.clone().step_by(zeros.len()) {
        let len = usize::try_from(MIB.min(range.end - offset)).expect("at most 1 MiB");
        device.write_at(&zeros[..len], offset)?;
    }
    device.flush()
}

/// Removes every signature, so that neither Sheen nor the host takes the device for what it was. It blocks.
pub fn wipe(device: &dyn Device) -> io::Result<()> {
    if device.size() < MIN_SIZE || is_blank(device)? {
        return Ok(());
    }
    // The superblocks go first, so that none outlives what it describes.
    [0..MIB, MIB..SIGNED, device.size() - SIGNED..device.size()]
        .into_iter()
        .try_for_each(|range| zero(device, range))
}

/// Whether a device of `size` bytes can hold `used_bytes` of an OST's data, or of another target's rows.
pub fn holds(target: Target, size: u64, used_bytes: u64) -> bool {
    size >= MIN_SIZE && {
        let Geometry { index, data, .. } = Geometry::plan(target, size);
        let room = if let Target::Ost(_) = target {
            data.end - data.start
        } else {
            row_limit(index.end - index.start) * 5 / 4
        };
        used_bytes < room
    }
}

/// Makes `device` an empty target, whatever it held. It blocks.
pub fn format(device: &Arc<dyn Device>, label: Label) -> Result<Superblock> {
    if device.size() < MIN_SIZE {
        return Err(Error::invalid(format!("{} bytes is too small: a target needs 32 MiB", device.size())));
    }
    let superblock = Superblock { geometry: Geometry::plan(label.device.target, device.size()), label };
    device.write_at(&IoBuf::padded(BEGUN), 0).and_then(|()| device.flush()).map_err(device_error)?;
    // In a preallocated file, the first write to a block makes the next flush commit the host's
    // journal too. Writing our journal once now spares every commit that.
    zero(&**device, BLOCK as u64..superblock.geometry.journal.end).map_err(device_error)?;
    Index::create(device.clone(), &superblock)?;
    // Last, so that a device with a superblock is always complete.
    superblock.mend(&**device).map_err(device_error)?;
    Ok(superblock)
}
