//! Finding where an object's data and its holes begin.

use std::ops::Range;

use sheen_proto::checksum_block::{CHECKSUM_BLOCK, CHUNK, Span};
use sheen_proto::oss::{Seek, Sought};
use sheen_proto::{Fid, Result, SessionId};
use sheen_volume::{Key, Order};

use super::Store;
use super::rows::{CHUNK_VERSIONS, chunk_key, cursor_of, version_key};

/// How many chunks one record drops, and one search looks at.
pub(super) const CHUNKS_PER_STEP: usize = 256;

impl Store {
    /// A step's worth of the chunks that may hold data within `bytes`.
    pub(super) async fn chunks_in(&self, fid: Fid, bytes: &Range<u64>, order: Order) -> Result<Vec<u64>> {
        let first = bytes.start / CHUNK as u64;
        let end = bytes.end.div_ceil(CHUNK as u64);
        let keys =
            self.chunks.keys(chunk_key(fid, first)..chunk_key(fid, end.max(first)), order, CHUNKS_PER_STEP);
        keys.await?.iter().map(|key| Ok(cursor_of(key)?.1)).collect()
    }

    /// The chunks of the last step's worth of `bytes`, and where that step starts.
    pub(crate) async fn last_step(&self, fid: Fid, bytes: &Range<u64>) -> Result<(Vec<u64>, u64)> {
        let chunks = self.chunks_in(fid, bytes, Order::Descending).await?;
        let start = chunks.get(CHUNKS_PER_STEP - 1).map_or(0, |lowest| lowest * CHUNK as u64);
        Ok((chunks, start.max(bytes.start)))
    }

    /// Some chunks from `from` on that may hold data, live or in the snapshot of `fid`, and the last unless there are no more.
    async fn candidates(&self, fid: Fid, from: u64) -> Result<(Vec<u64>, Option<u64>)> {
        let mut numbers = self.chunks_in(fid.live(), &(from..u64::MAX), Order::Ascending).await?;
        let mut last = numbers.get(CHUNKS_PER_STEP - 1).copied();
        if fid.ver > 0 {
            let end = Key::new(CHUNK_VERSIONS).fid(fid.live()).and_extensions().end;
            let range = version_key(CHUNK_VERSIONS, fid, from / CHUNK as u64)..end;
            let keys = self.chunks.keys(range, Order::Ascending, CHUNKS_PER_STEP).await?;
            let snapshot_versions =
                keys.iter().map(|key| Ok(cursor_of(key)?.1)).collect::<Result<Vec<_>>>()?;
            last = last.into_iter().chain(snapshot_versions.get(CHUNKS_PER_STEP - 1).copied()).min();
            numbers.extend(snapshot_versions);
            numbers.retain(|number| last.is_none_or(|last| *number <= last));
            numbers.sort_unstable();
            numbers.dedup();
        }
        Ok((numbers, last))
    }

    pub(crate) async fn seek(&self, session: SessionId, fid: Fid, from: u64, what: Seek) -> Result<Sought> {
        let object = self.readable(Some(session), fid).await?;
        let first = from / CHUNK as u64;
        let (numbers, last) = match what {
            Seek::Data => self.candidates(fid, from).await?,
            Seek::Hole => {
                ((first..).take(CHUNKS_PER_STEP).collect(), Some(first + CHUNKS_PER_STEP as u64 - 1))
            }
        };
        for number in numbers {
            let base = number * CHUNK as u64;
            let start = Span::starting_at(from.max(base), 1).bytes.start;
            let found = match fid.ver {
                0 => self.load_chunk(&object, fid, number).await?.row().find(start / CHECKSUM_BLOCK, what),
                _ => self.view_of_chunk(fid, number, &(0..CHUNK)).await?.find(start / CHECKSUM_BLOCK, what),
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
}
