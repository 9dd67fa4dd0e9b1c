//! Reading: extents go from the disk straight to their place in the buffer that is sent.
//!
//! A checksum block that one extent supplies exactly as it was checksummed is passed on untouched, for the
//! client to verify. Any other checksum block is verified here, put together, and given a new checksum.

use std::ops::Range;

use futures_util::FutureExt;
use futures_util::future::join;
use sheen_hw::IoBuf;
use sheen_hw::disk::Segment;
use sheen_proto::checksum_block::{CHECKSUM_BLOCK, CHUNK, Checksums, Span, checksum_blocks, crc, part};
use sheen_proto::oss::{ObjectStat, ReadReply, Seek, Sought};
use sheen_proto::{Error, Fid, Result, SessionId};
use sheen_volume::device_error;

use super::Store;
use super::chunk::Extent;
use super::objects::CHUNKS_PER_STEP;
use super::op::{Footprint, Version};
use super::rows::Object;
use super::runs::Tag;
use super::table::Held;

/// How many blocks that hold only part of a checksum block are read at a time.
const SCRATCH_BLOCKS: usize = 64;

impl Store {
    pub(super) async fn readable(&self, session: Option<SessionId>, object: Fid) -> Result<Held<Object>> {
        self.check_healthy().and_then(|()| self.check_not_lost(object))?;
        session.map_or(Ok(()), |session| self.sessions.borrow().check_not_fenced(session))?;
        let live = self.objects.load(object.live()).await?;
        let destroyed = object.ver == 0 && live.row().destroyed_until.is_some();
        if destroyed {
            return Err(Error::Stale);
        }
        live.row().check_whole(object)?;
        Ok(live)
    }

    /// The row of an object, as it is or as its snapshot has it.
    pub(crate) async fn view_of_object(&self, object: Fid) -> Result<Object> {
        self.check_healthy()?;
        self.objects.view_of_object(object).await
    }

    /// The FIDs of an object's rows: its snapshot versions, and the live one.
    pub(crate) async fn versions_of(&self, object: Fid) -> Result<Vec<Fid>> {
        self.objects.versions_of(object).await
    }

    /// As [`Store::view_of_object`], unless that may lack writes.
    async fn whole_view(&self, object: Fid) -> Result<Object> {
        let view = self.view_of_object(object).await?;
        view.check_whole(object).map(|()| view)
    }

    /// For an object that is known to have been made. One that is gone must not pass for a hole.
    pub(crate) async fn check_exists(&self, object: Fid) -> Result<()> {
        match self.whole_view(object).await? {
            Object { destroyed_until: Some(_), .. } => Err(Error::Stale),
            Object { parent: None, .. } => {
                Err(Error::Io(format!("object {object} is missing; `sheen lfsck` names its file")))
            }
            _ => Ok(()),
        }
    }

    pub(crate) async fn stat(&self, session: Option<SessionId>, object: Fid) -> Result<ObjectStat> {
        self.readable(session, object).await?;
        Ok(self.whole_view(object).await?.stat)
    }

    /// The newest operation that shows in `seen` of `object`. All that a snapshot shows is settled.
    pub(crate) fn newest_in(&self, object: Fid, seen: impl FnOnce() -> Footprint) -> Version {
        if object.ver == 0 { self.tail.borrow().newest_in(seen) } else { Version::default() }
    }

    /// Reads `span` into `buffer`, which has a block for each of its checksum blocks. The answer holds once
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
            let chunk = self.objects.load_chunk(&object, fid, span.chunk).await?;
            (chunk.row().within(&span.bytes), object.row().stat.size, object.row().generation)
        } else {
            let size = Box::pin(self.whole_view(fid)).await?.stat.size;
            (
                Box::pin(self.objects.view_of_chunk(fid, span.chunk, &span.bytes)).await?.within(&span.bytes),
                size,
                0,
            )
        };
        let bytes = span.bytes.start..extents.last().map_or(span.bytes.start, |last| last.live.end);
        // A short read also shows the size, which a write anywhere may have changed. Any read shows that its bytes are no
        // longer staged, which rests on the change that reached the last byte.
        let seen = self.newest_in(fid, || match bytes == span.bytes {
            true => Footprint::in_chunk(fid, span.chunk, [bytes.clone()]).and_last_byte(object_size),
            false => Footprint::whole(fid),
        });
        let (buffer, checksums) = self.gather(&bytes, &extents, buffer).await?;
        self.counters.read_bytes.update(|count| count + bytes.len() as u64);
        Ok((buffer, ReadReply { len: bytes.len(), checksums, object_size, generation }, seen))
    }

    /// Where the next data, or the next hole, begins. It looks at a bounded number of chunks.
    pub(crate) async fn seek(&self, session: SessionId, fid: Fid, from: u64, what: Seek) -> Result<Sought> {
        let object = self.readable(Some(session), fid).await?;
        let first = from / CHUNK as u64;
        let (numbers, last) = match what {
            Seek::Data => self.objects.candidates(fid, from).await?,
            Seek::Hole => {
                ((first..).take(CHUNKS_PER_STEP).collect(), Some(first + CHUNKS_PER_STEP as u64 - 1))
            }
        };
        for number in numbers {
            let base = number * CHUNK as u64;
            let start = Span::starting_at(from.max(base), 1).bytes.start;
            let found = match fid.ver {
                0 => self
                    .objects
                    .load_chunk(&object, fid, number)
                    .await?
                    .row()
                    .find(start / CHECKSUM_BLOCK, what),
                _ => self
                    .objects
                    .view_of_chunk(fid, number, &(0..CHUNK))
                    .await?
                    .find(start / CHECKSUM_BLOCK, what),
            };
            if let Some(checksum_block) = found {
                return Ok(Sought {
                    offset: base + start.max(checksum_block * CHECKSUM_BLOCK) as u64,
                    found: true,
                });
            }
        }
        Ok(Sought { offset: last.map_or(u64::MAX, |last| (last + 1) * CHUNK as u64), found: false })
    }

    /// Assembles `bytes` of a chunk, whose first checksum block starts the buffer. `extents` must be clipped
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
        let first = bytes.start / CHECKSUM_BLOCK;
        let place =
            |range: Range<usize>| range.start - first * CHECKSUM_BLOCK..range.end - first * CHECKSUM_BLOCK;

        // The first extent to touch a checksum block has its block read in place, and any other aside.
        let mut own = Vec::with_capacity(extents.len());
        let mut aside = Vec::new();
        let mut next_checksum_block = 0;
        for extent in extents {
            let checksum_blocks = extent.checksum_blocks();
            aside.extend(
                (checksum_blocks.start < next_checksum_block).then_some((extent, checksum_blocks.start)),
            );
            own.extend(
                Some((extent, checksum_blocks.start.max(next_checksum_block)..checksum_blocks.end))
                    .filter(|(_, own)| !own.is_empty()),
            );
            next_checksum_block = checksum_blocks.end;
        }
        let in_place = own.iter().map(|(extent, checksum_blocks)| Segment {
            buffer: place(checksum_blocks.start * CHECKSUM_BLOCK..checksum_blocks.end * CHECKSUM_BLOCK),
            disk_offset: self.disk_offset(extent.block(checksum_blocks.start)),
        });
        let in_place = self.disk.read(buffer, in_place.collect());
        let (buffer, mut early) = match aside.chunks(SCRATCH_BLOCKS).next() {
            None => (self.watchdog().watch(in_place).await, None),
            Some(group) => {
                Box::pin(self.watchdog().watch(join(in_place, self.read_blocks(group).map(Some)))).await
            }
        };
        let mut buffer = buffer.map_err(device_error)?;

        let mut checksums = vec![None; checksum_blocks(bytes).len()];
        for (extent, checksum_blocks) in own {
            for checksum_block in checksum_blocks {
                let wanted = part(bytes, checksum_block);
                if part(&extent.live, checksum_block) == wanted
                    && part(&extent.stored, checksum_block) == wanted
                {
                    checksums[checksum_block - first] = Some(extent.checksum(checksum_block));
                } else {
                    self.verify(
                        extent,
                        checksum_block,
                        &buffer[(checksum_block - first) * CHECKSUM_BLOCK..],
                    )?;
                }
            }
        }
        let mut filled_to = bytes.start;
        for extent in extents {
            buffer[place(filled_to..extent.live.start)].fill(0);
            filled_to = extent.live.end;
        }
        for group in aside.chunks(SCRATCH_BLOCKS) {
            let scratch = match early.take() {
                Some(scratch) => scratch,
                None => Box::pin(self.watchdog().watch(self.read_blocks(group))).await,
            };
            for ((extent, checksum_block), block) in
                group.iter().zip(scratch.map_err(device_error)?.chunks(CHECKSUM_BLOCK))
            {
                self.verify(extent, *checksum_block, block)?;
                let wanted = part(&extent.live, *checksum_block);
                self.counters.copied_bytes.update(|count| count + wanted.len() as u64);
                buffer[place(wanted.clone())]
                    .copy_from_slice(&block[wanted.start % CHECKSUM_BLOCK..][..wanted.len()]);
            }
        }

        let checksums = checksum_blocks(bytes).zip(checksums).map(|(checksum_block, stored)| {
            stored.unwrap_or_else(|| crc(&buffer[place(part(bytes, checksum_block))]).to_le_bytes())
        });
        let checksums = Checksums(checksums.collect());
        Ok((buffer, checksums))
    }

    /// Reads the block in which each extent keeps that checksum block.
    async fn read_blocks(&self, blocks: &[(&Extent, usize)]) -> std::io::Result<IoBuf> {
        let segments =
            blocks.iter().zip((0..).step_by(CHECKSUM_BLOCK)).map(|((extent, checksum_block), at)| Segment {
                buffer: at..at + CHECKSUM_BLOCK,
                disk_offset: self.disk_offset(extent.block(*checksum_block)),
            });
        self.disk.read(IoBuf::zeroed(blocks.len() * CHECKSUM_BLOCK), segments.collect()).await
    }

    /// Checks `block`, which is where `extent` keeps `checksum_block`.
    pub(super) fn verify(&self, extent: &Extent, checksum_block: usize, block: &[u8]) -> Result<()> {
        let stored = part(&extent.stored, checksum_block);
        if crc(&block[stored.start % CHECKSUM_BLOCK..][..stored.len()]).to_le_bytes()
            == extent.checksum(checksum_block)
        {
            return Ok(());
        }
        self.counters.checksum_errors.update(|count| count + 1);
        Err(Error::Corrupt(format!(
            "at byte {} of the device",
            self.disk_offset(extent.block(checksum_block))
        )))
    }
}
