//! What a device is, where its regions lie, and formatting it.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use sheen_hw::disk::Device;
use sheen_hw::{BLOCK, IoBuf};
use sheen_proto::{Error, Result, Target, decode, encode};

use crate::frame::{self, Place};
use crate::{Index, device_error};

const MIB: u64 = 1 << 20;
/// The smallest device.
pub const MIN_SIZE: u64 = 32 * MIB;
pub(crate) const MAGIC: frame::Magic = *b"SHEENVOL";
pub(crate) const COPIES: [u64; 2] = [0, MIB - BLOCK as u64];
/// Where the journal notes how far it is flushed.
pub(crate) const JOURNAL_MARK: u64 = 64 << 10;
/// The two copies of the index's first page.
pub(crate) const INDEX_ROOTS: [u64; 2] = [128 << 10, 192 << 10];

/// Whose a device is.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Label {
    /// The file system's identity.
    pub cluster: u128,
    /// The file system's name.
    pub name: String,
    /// The target that the device holds.
    pub target: Target,
    /// This device's own random identity.
    pub volume: u128,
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
    #[error("it has never been formatted; `sheen format` does that")]
    Blank,
    #[error("it holds data that is not a Sheen target, and is left untouched")]
    Foreign,
    #[error("both copies of its superblock are damaged")]
    Damaged,
    #[error("it has format version {0}, and this program reads version {ours}", ours = frame::VERSION)]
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
        let (mut saw_magic, mut unreadable) = (false, Ok(()));
        for offset in COPIES.into_iter().filter(|offset| *offset < device.size()) {
            let mut block = IoBuf::zeroed(BLOCK);
            unreadable = device.read_at(&mut block, offset).and(unreadable);
            saw_magic |= block.starts_with(&MAGIC);
            let Some((version, payload)) = frame::unseal(MAGIC, Place { salt: 0, offset }, &block) else {
                continue;
            };
            if version != frame::VERSION {
                return Err(Refusal::Version(version));
            }
            let found = decode::<Self>(payload)
                .ok()
                .filter(|found| found.geometry.is_sound())
                .ok_or(Refusal::Damaged)?;
            if found.geometry.data.end > device.size() {
                return Err(Refusal::Shrunk { formatted: found.geometry.data.end, actual: device.size() });
            }
            return Ok(found);
        }
        unreadable?;
        Err(match saw_magic {
            true => Refusal::Damaged,
            false if is_blank(device)? => Refusal::Blank,
            false => Refusal::Foreign,
        })
    }

    pub(crate) fn place(&self, offset: u64) -> Place {
        Place { salt: self.label.salt, offset }
    }
}

/// Whether the first and last 8 MiB, where file systems, partition tables and RAID sign, are zeros.
pub fn is_blank(device: &dyn Device) -> io::Result<bool> {
    let len = device.size().min(8 * MIB);
    let mut buffer = IoBuf::zeroed(usize::try_from(len).expect("at most 8 MiB"));
    for offset in [0, device.size() - len] {
        device.read_at(&mut buffer, offset)?;
        if buffer.iter().any(|byte| *byte != 0) {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Makes `device` an empty target, whatever it held. It blocks.
pub fn format(device: &Arc<dyn Device>, label: Label) -> Result<Superblock> {
    if device.size() < MIN_SIZE {
        return Err(Error::invalid(format!("{} bytes is too small: a target needs 32 MiB", device.size())));
    }
    let superblock = Superblock { geometry: Geometry::plan(label.target, device.size()), label };
    // In a preallocated file, the first write to a block makes the next flush commit the host's
    // journal too. Writing our journal once now spares every commit that.
    let zeros = IoBuf::zeroed(1 << 20);
    for offset in (0..superblock.geometry.journal.end).step_by(zeros.len()) {
        device.write_at(&zeros, offset).map_err(device_error)?;
    }
    Index::create(device.clone(), &superblock)?;
    // Last, so that a device with a superblock is always complete.
    for offset in COPIES {
        let block = frame::seal(MAGIC, Place { salt: 0, offset }, &encode(&superblock));
        device.write_at(&block, offset).map_err(device_error)?;
    }
    device.flush().map_err(device_error)?;
    Ok(superblock)
}
