//! What a replica shows of itself so that it can be compared, verified and copied from.

use std::ops::Range;

use bytes::Bytes;
use futures_util::future::join_all;
use serde::{Deserialize, Serialize};
use sheen_proto::checksum_block::{CHECKSUM_BLOCK, CHUNK, part};
use sheen_proto::oss::{self, Mask, ObjectListing};
use sheen_proto::scrub::Cursor;
use sheen_proto::{Fid, Result};
use sheen_volume::Key;

use super::Store;
use super::chunk::{Chunk, Extent};
use super::rows::{
    CHUNK_VERSIONS, CHUNKS, OBJECT_VERSIONS, OBJECTS, Object, chunk_key, cursor_of, object_key, version_key,
};
use super::runs::{self, Run, Tag, joined, within};

/// Rows in a page.
const PAGE: usize = 256;
/// How many extents are read at once.
const AT_ONCE: usize = 32;

/// Verified data from part of a chunk.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Image {
    /// What is damaged has the tag `LOST`.
    pub(crate) runs: Vec<Run>,
    start: usize,
    data: Bytes,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Listed {
    Objects,
    Chunks,
    ObjectVersions,
    ChunkVersions,
}

/// Some rows in the order of object, chunk and snapshot, each with its digest and the bytes of data that it has.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Page {
    pub(crate) rows: Vec<(Cursor, (u64, u64))>,
    pub(crate) next: Option<Cursor>,
}

impl Image {
    pub(crate) fn data(&self, bytes: &Range<usize>) -> &[u8] {
        &self.data[bytes.start - self.start..bytes.end - self.start]
    }

    pub(crate) fn is_damaged(&self) -> bool {
        self.runs.iter().any(|run| run.tag == Tag::LOST)
    }

    /// Whether it is safe to compute with as an image of `asked`.
    pub(crate) fn is_sound(&self, asked: &Range<usize>) -> bool {
        let edges = self.runs.iter().flat_map(|run| [run.bytes.start, run.bytes.end]);
        (self.start, self.data.len()) == (asked.start, asked.len())
            && [asked.start].into_iter().chain(edges).chain([asked.end]).is_sorted()
    }

    /// Takes the bytes of `data` that `mask` selects.
    pub(crate) fn overlay(&mut self, data: &[u8], mask: &Mask) {
        let mut merged = self.data.to_vec();
        mask.apply(data, &mut merged);
        self.data = merged.into();
    }

    /// Replaces what is damaged by what `other`, an image of the same bytes, has there.
    pub(crate) fn patch(&mut self, other: &Self) {
        let mut runs = Vec::new();
        let mut data = self.data.to_vec();
        for run in &self.runs {
            if run.tag == Tag::LOST {
                data[run.bytes.start - self.start..][..run.bytes.len()]
                    .copy_from_slice(other.data(&run.bytes));
                runs.extend(within(&other.runs, &run.bytes));
            } else {
                runs.push(run.clone());
            }
        }
        self.runs = joined(runs);
        self.data = data.into();
    }
}

impl Store {
    pub(crate) async fn row(&self, object: Fid) -> Result<Object> {
        self.check_healthy()?;
        Ok(self.objects.load(object).await?.row().clone())
    }

    pub(super) async fn with_chunk<T>(&self, at: Cursor, see: impl FnOnce(&Chunk) -> T) -> Result<T> {
        self.check_healthy()?;
        let (fid, number) = at;
        let object = self.objects.load(fid).await?;
        Ok(see(&self.objects.load_chunk(&object, fid, number).await?.row()))
    }

    pub(crate) async fn runs(&self, chunk: Cursor) -> Result<Vec<Run>> {
        self.with_chunk(chunk, Chunk::runs).await
    }

    /// Reads `bytes` of a chunk. A checksum block that is unreadable or fails its checksum is no error.
    pub(crate) async fn image(&self, chunk: Cursor, bytes: Range<usize>) -> Result<Image> {
        let bytes = bytes.start.min(CHUNK)..bytes.end.min(CHUNK);
        let (extents, _reading) =
            self.with_chunk(chunk, |chunk| (chunk.within(&bytes), self.space.begin_reading())).await?;
        let mut runs = Vec::new();
        let mut data = vec![0; bytes.len()];
        let read = async |extent: &Extent, checksum_blocks: Range<usize>| {
            self.watchdog()
                .watch(self.disk.read_at(
                    self.disk_offset(extent.block(checksum_blocks.start)),
                    checksum_blocks.len() * CHECKSUM_BLOCK,
                ))
                .await
                .ok()
        };
        for group in extents.chunks(AT_ONCE) {
            for (extent, all) in group
                .iter()
                .zip(join_all(group.iter().map(|extent| read(extent, extent.checksum_blocks()))).await)
            {
                for (at, checksum_block) in (0..).step_by(CHECKSUM_BLOCK).zip(extent.checksum_blocks()) {
                    let alone = if all.is_none() {
                        read(extent, checksum_block..checksum_block + 1).await
                    } else {
                        None
                    };
                    let block = all.as_ref().map(|all| &all[at..]).or(alone.as_deref());
                    if block.is_none() {
                        self.check_device().await?;
                    }
                    let live = part(&extent.live, checksum_block);
                    let intact = block.filter(|block| self.verify(extent, checksum_block, block).is_ok());
                    if let Some(block) = intact {
                        data[live.start - bytes.start..][..live.len()]
                            .copy_from_slice(&block[live.start % CHECKSUM_BLOCK..][..live.len()]);
                    }
                    runs.push(Run {
                        bytes: live,
                        tag: intact.map_or(Tag::LOST, |_| extent.tag),
                        epoch: extent.epoch,
                    });
                }
            }
        }
        Ok(Image { runs: joined(runs), start: bytes.start, data: data.into() })
    }

    pub(crate) async fn page(&self, listed: Listed, from: Cursor) -> Result<Page> {
        self.check_healthy()?;
        let (object, chunk) = from;
        let (table, start) = match listed {
            Listed::Objects => (OBJECTS, object_key(object.live())),
            Listed::Chunks => (CHUNKS, chunk_key(object.live(), chunk)),
            Listed::ObjectVersions => (OBJECT_VERSIONS, version_key(OBJECT_VERSIONS, object, 0)),
            Listed::ChunkVersions => (CHUNK_VERSIONS, version_key(CHUNK_VERSIONS, object, chunk)),
        };
        let keys = start..Key::new(table).and_extensions().end;
        let (rows, next) = if let Listed::Objects | Listed::ObjectVersions = listed {
            let see = |row: &Object| (runs::digest([sheen_proto::encode(&row.comparable())]), 0);
            self.objects.page_of_objects(keys, PAGE, see).await?
        } else {
            let bytes = |row: &Chunk| row.extents().iter().map(|extent| extent.live.len() as u64).sum();
            self.objects.page_of_chunks(keys, PAGE, |row| (runs::digest_of(&row.runs()), bytes(row))).await?
        };
        let rows = rows.into_iter().map(|(key, seen)| Ok((cursor_of(&key)?, seen))).collect::<Result<_>>()?;
        Ok(Page { rows, next: next.as_ref().map(cursor_of).transpose()? })
    }

    /// The file whose data is in this row, in the newest snapshot that holds it if it is a snapshot version.
    pub(crate) async fn file_of(&self, object: Fid) -> Result<Option<Fid>> {
        let snapshot = self.snapshots.borrow().newest(sheen_proto::Epoch(object.ver));
        let file =
            self.view_of_object(object.at(snapshot)).await?.parent.map(|parent| parent.file.at(snapshot));
        Ok(file.filter(|file| (file.ver == 0) == (object.ver == 0)))
    }

    /// The objects of `range` that hold a file's data, from about `limit` rows.
    pub(crate) async fn object_listing(&self, range: Range<Fid>, limit: usize) -> Result<ObjectListing> {
        self.check_healthy()?;
        let (rows, next) = if range.start.ver == 0 {
            let keys = object_key(range.start)..Key::new(OBJECTS).fid(range.end.max(range.start));
            self.objects.page_of_objects(keys, limit, Object::clone).await?
        } else {
            (vec![(object_key(range.start), self.view_of_object(range.start).await?)], None)
        };
        let mut objects = Vec::new();
        for (key, Object { parent, stat, generation, .. }) in rows {
            let (fid, _) = cursor_of(&key)?;
            let parent =
                parent.map(|parent| oss::Parent { file: Fid { ver: fid.ver, ..parent.file }, ..parent });
            objects.extend(parent.map(|parent| oss::Object { fid, parent, stat, generation }));
        }
        let next = next.map(|key| key.fields().fid()).transpose()?;
        let first = self.view_of_object(range.start).await?;
        let lost = self.check_not_lost(range.start).and(first.check_whole(range.start)).is_err();
        Ok(ObjectListing { objects, next, lost })
    }

    /// After a read has failed, tells a dead device from a bad sector.
    pub(crate) async fn check_device(&self) -> Result<()> {
        self.watchdog()
            .watch(self.disk.read_at(0, CHECKSUM_BLOCK))
            .await
            .map(drop)
            .map_err(sheen_volume::device_error)
    }

    /// Verifies the superblocks and the index.
    pub(crate) async fn check(&self) -> Result<()> {
        self.check_healthy()?;
        let index = self.backing.index.clone();
        self.backing.env.blocking(move || index.verify()).await
    }
}
