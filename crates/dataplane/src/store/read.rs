//! Reading: extents go from the disk straight to their place in the buffer that is sent.
//!
//! A cell that one extent supplies exactly as it was checksummed is passed on untouched, for the
//! client to verify. Any other cell is verified here, put together, and given a new checksum.

use std::ops::Range;

use sheen_hw::IoBuf;
use sheen_hw::disk::Segment;
use sheen_proto::cell::{CELL, Checksums, Span, cells, crc, part};
use sheen_proto::oss::{ObjectStat, ReadReply};
use sheen_proto::{Error, Fid, Result, SessionId};
use sheen_volume::device_error;

use super::Store;
use super::chunk::Extent;
use super::op::{Footprint, Version};
use super::rows::{Object, object_key};
use super::runs::Tag;
use super::table::Held;

/// How many blocks that hold only part of a cell are read at a time.
const SCRATCH_BLOCKS: usize = 64;

impl Store {
    pub(super) async fn readable(&self, session: Option<SessionId>, object: Fid) -> Result<Held<Object>> {
        self.check_healthy().and_then(|()| self.check_not_lost(object))?;
        session.map_or(Ok(()), |session| self.sessions.borrow().check_not_fenced(session))?;
        let live = self.objects.load(object_key(object.live())).await?;
        let destroyed = object.ver == 0 && live.row().destroyed_until.is_some();
        if destroyed { Err(Error::Stale) } else { Ok(live) }
    }

    pub(crate) async fn stat(&self, session: Option<SessionId>, object: Fid) -> Result<ObjectStat> {
        self.readable(session, object).await?;
        Ok(self.view_of_object(object).await?.stat)
    }

    /// The newest operation that shows in `seen` of `object`. All that a snapshot shows is settled.
    pub(crate) fn newest_in(&self, object: Fid, seen: impl FnOnce() -> Footprint) -> Version {
        if object.ver == 0 { self.tail.borrow().newest_in(seen) } else { Version::default() }
    }

    /// Reads `span` into `buffer`, which has a block for each of its cells. The answer holds once
    /// the version that comes with it is settled.
    pub(crate) async fn read(
        &self,
        session: SessionId,
        fid: Fid,
        span: &Span,
        buffer: IoBuf,
    ) -> Result<(IoBuf, ReadReply, Version)> {
        let object = self.readable(Some(session), fid).await?;
        let _reading = fid.snapshot().map(|_| self.space.begin_reading());
        let (extents, object_size, generation) = if fid.ver == 0 {
            let chunk = self.load_chunk(&object, fid, span.chunk).await?;
            (chunk.row().within(&span.bytes), object.row().stat.size, object.row().generation)
        } else {
            let size = Box::pin(self.view_of_object(fid)).await?.stat.size;
            (Box::pin(self.view_of_chunk(fid, span.chunk, &span.bytes)).await?.within(&span.bytes), size, 0)
        };
        let bytes = span.bytes.start..extents.last().map_or(span.bytes.start, |last| last.live.end);
        // A short read also shows the size, which a write anywhere may have changed.
        let seen = self.newest_in(fid, || match bytes == span.bytes {
            true => Footprint::in_chunk(fid, span.chunk, [bytes.clone()]),
            false => Footprint::whole(fid),
        });
        let (buffer, checksums) = self.gather(&bytes, &extents, buffer).await?;
        self.counters.read_bytes.update(|count| count + bytes.len() as u64);
        Ok((buffer, ReadReply { len: bytes.len(), checksums, object_size, generation }, seen))
    }

    /// Assembles `bytes` of a chunk, whose first cell starts the buffer. `extents` must be clipped
    /// to `bytes`, and have been taken from the chunk since the caller last waited.
    pub(super) async fn gather(
        &self,
        bytes: &Range<usize>,
        extents: &[Extent],
        buffer: IoBuf,
    ) -> Result<(IoBuf, Checksums)> {
        if extents.iter().any(|extent| extent.tag == Tag::LOST) {
            return Err(Error::Corrupt("in data that no replica had intact".into()));
        }
        let _reading = self.space.begin_reading();
        let first = bytes.start / CELL;
        let place = |range: Range<usize>| range.start - first * CELL..range.end - first * CELL;
        let mut checksums = vec![None; cells(bytes).len()];

        // An extent that supplies all that is wanted of a cell is read in place; others, aside.
        let (mut in_place, mut aside) = (Vec::new(), Vec::new());
        for extent in extents {
            let supplies_all = |cell: &usize| part(&extent.live, *cell) == part(bytes, *cell);
            let whole: Vec<_> = extent.cells().filter(supplies_all).collect();
            if let (Some(&start), Some(&last)) = (whole.first(), whole.last()) {
                let disk_offset = self.disk_offset(extent.block(start));
                in_place.push(Segment { buffer: place(start * CELL..(last + 1) * CELL), disk_offset });
            }
            aside.extend(extent.cells().filter(|cell| !supplies_all(cell)).map(|cell| (extent, cell)));
        }
        let mut buffer = self.pulse().watch(self.disk.read(buffer, in_place)).await.map_err(device_error)?;

        let mut filled_to = bytes.start;
        for extent in extents {
            buffer[place(filled_to..extent.live.start)].fill(0);
            filled_to = extent.live.end;
            for cell in extent.cells().filter(|cell| part(&extent.live, *cell) == part(bytes, *cell)) {
                if part(&extent.stored, cell) == part(bytes, cell) {
                    checksums[cell - first] = Some(extent.checksum(cell));
                } else {
                    self.verify(extent, cell, &buffer[(cell - first) * CELL..])?;
                }
            }
        }

        for group in aside.chunks(SCRATCH_BLOCKS) {
            let segments = group.iter().zip((0..).step_by(CELL)).map(|((extent, cell), at)| Segment {
                buffer: at..at + CELL,
                disk_offset: self.disk_offset(extent.block(*cell)),
            });
            let scratch = self
                .pulse()
                .watch(self.disk.read(IoBuf::zeroed(group.len() * CELL), segments.collect()))
                .await;
            for ((extent, cell), block) in group.iter().zip(scratch.map_err(device_error)?.chunks(CELL)) {
                self.verify(extent, *cell, block)?;
                let wanted = part(&extent.live, *cell);
                self.counters.copied_bytes.update(|count| count + wanted.len() as u64);
                buffer[place(wanted.clone())].copy_from_slice(&block[wanted.start % CELL..][..wanted.len()]);
            }
        }

        let checksums = cells(bytes).zip(checksums).map(|(cell, stored)| {
            stored.unwrap_or_else(|| crc(&buffer[place(part(bytes, cell))]).to_le_bytes())
        });
        let checksums = Checksums(checksums.collect());
        Ok((buffer, checksums))
    }

    /// Checks `block`, which is where `extent` keeps `cell`.
    pub(super) fn verify(&self, extent: &Extent, cell: usize, block: &[u8]) -> Result<()> {
        let stored = part(&extent.stored, cell);
        if crc(&block[stored.start % CELL..][..stored.len()]).to_le_bytes() == extent.checksum(cell) {
            return Ok(());
        }
        self.counters.checksum_errors.update(|count| count + 1);
        Err(Error::Corrupt(format!("at byte {} of the device", self.disk_offset(extent.block(cell)))))
    }
}
