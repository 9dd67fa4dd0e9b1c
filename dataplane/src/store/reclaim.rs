//! Winning space back.
//!
//! A block that is wholly overwritten frees itself. One that is partly overwritten stays, beside
//! the block that holds the rest of its checksum block, until the stretch around it is rewritten in one piece.
//! That happens in the background once space is short, and on demand before a write is refused.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use sheen_hw::IoBuf;
use sheen_proto::checksum_block::{CHECKSUM_BLOCK, checksum_blocks};
use sheen_proto::snapshot::Snapshots;
use sheen_proto::{Epoch, Error, Fid, Result, Timestamp, capability};
use sheen_volume::{Key, Order};
use tokio::time::{Instant, sleep};

use super::Store;
use super::chunk::Extent;
use super::commit::Record;
use super::op::{EpochStamp, Source};
use super::rows::{Object, TOMBSTONES, UNTIDY, object_key, tombstones_before};
use super::runs::{Run, Tag, digest_of, joined};
use super::space::Room;
use super::write::Taker;

const TIDY_INTERVAL: Duration = Duration::from_secs(5);
/// How many chunks, or tombstones, one pass looks at.
const PASS: usize = 64;
/// The background makes no more passes before it sees to the tombstones again.
const PASSES: usize = 64;

/// The chunks that could not be improved, each with the epoch of its last change, and the snapshots at the time.
pub(super) type Hopeless = (BTreeMap<Key, Epoch>, Arc<Snapshots>);

impl Store {
    /// Allocates `count` blocks. It fails only when nothing in flight and nothing that could be
    /// reclaimed would make room.
    pub(super) async fn admit(&self, taker: Taker, count: u64) -> Result<Room<'_>> {
        let fits = || match taker {
            Taker::Client(session) => count <= self.available_to(session) && self.index_room() > 0,
            Taker::Chain => count + self.headroom() / 2 <= self.space.free_blocks(),
        };
        // While one write waits here nothing else is admitted, so what is in flight drains.
        let _turn = self.admission.lock().await;
        let mut exhausted = false;
        loop {
            self.check_healthy()?;
            if fits() {
                return self.space.allocate(count).await;
            }
            self.grants.borrow_mut().expire(Instant::now());
            if fits() {
                continue;
            } else if self.space.held_blocks() > 0 {
                self.space.settled.notified().await;
            } else if exhausted {
                return Err(Error::NoSpace);
            } else {
                exhausted =
                    !Box::pin(self.prune_some()).await? && !self.reclaim(|| !fits(), Duration::ZERO).await?;
            }
        }
    }

    /// Returns once everything applied so far is in the index.
    pub(super) async fn checkpoint(&self) -> Result<()> {
        let idle = self.checkpoints_begun.get() == self.counters.checkpoints.get();
        if idle && self.objects.dirty_pages() + self.chunks.dirty_pages() == 0 {
            return Ok(());
        }
        let wanted = self.checkpoints_begun.get() + 1;
        self.checkpoints_wanted.set(wanted);
        self.wake_committer.notify_one();
        while self.counters.checkpoints.get() < wanted {
            let done = pin!(self.checkpoint_done.notified());
            self.check_healthy()?;
            done.await;
        }
        Ok(())
    }

    /// Rewrites the most wasteful chunks, `pause` apart. Returns whether that, or anything else,
    /// made progress against `short`.
    async fn reclaim(&self, short: impl Fn() -> bool, pause: Duration) -> Result<bool> {
        let (hopeless, snapshots) = &mut *self.reclaimer.lock().await;
        let earlier = std::mem::replace(snapshots, self.snapshots.borrow().clone());
        if let Some(deleted) = earlier.kept.difference(&snapshots.kept).next() {
            hopeless.retain(|_, changed| *changed < *deleted);
        }
        if short() {
            self.checkpoint().await?;
        }
        if !short() {
            return Ok(true);
        }
        let mut gained = false;
        let worst =
            self.backing.scan(Key::new(UNTIDY).and_extensions(), Order::Descending, PASS + hopeless.len());
        for (key, _) in worst.await? {
            let mut fields = key.fields();
            let _ = fields.u64()?;
            let object = fields.fid()?;
            let chunk = fields.u64()?;
            if hopeless.contains_key(&key) {
                continue;
            }
            match self.rewrite(object, chunk).await {
                Ok(true) => gained = true,
                // Snapshots keep its extents apart.
                Ok(false) if !snapshots.kept.is_empty() => {
                    hopeless.insert(key, self.with_chunk((object, chunk), |chunk| chunk.changed).await?);
                    gained = true;
                }
                Ok(false) => {}
                Err(Error::Corrupt(cause)) => {
                    tracing::warn!("cannot tidy object {object}: checksum mismatch {cause}");
                    hopeless.insert(key, Epoch(0));
                    gained = true;
                }
                Err(error) => return Err(error),
            }
            if !pause.is_zero() {
                sleep(pause).await;
            }
        }
        Ok(gained)
    }

    /// Rewrites each untidy stretch of a chunk, and returns whether the chunk is better for it.
    pub(super) async fn rewrite(&self, fid: Fid, number: u64) -> Result<bool> {
        let object = self.objects.load(object_key(fid)).await?;
        let _exclusive = object.lock.write().await;
        let chunk = self.load_chunk(&object, fid, number).await?;
        let snapshots = self.snapshots.borrow().clone();
        let changed = object.row().changed;
        // Each snapshot must hold both or neither. A hole between them may hide older data that a snapshot holds.
        let may_join = |a: &Extent, b: &Extent| {
            let since = snapshots.newest(a.epoch);
            since == snapshots.newest(b.epoch)
                && (a.live.end == b.live.start || since >= snapshots.newest(changed))
        };
        let before = chunk.row().gain();
        let stretches = chunk.row().untidy(may_join).collect::<Vec<_>>();
        for (bytes, _) in stretches {
            let old = chunk.row().within(&bytes);
            let count = checksum_blocks(&bytes).len();
            let (mut buffer, checksums) = self
                .gather(&bytes, &old, IoBuf::zeroed(count * CHECKSUM_BLOCK))
                .await
                .map_err(|error| match error {
                    Error::Io(cause) => Error::Corrupt(format!("in chunk {number}: {cause}")),
                    other => other,
                })?;
            if !checksums.verify(bytes.start, &buffer[bytes.start % CHECKSUM_BLOCK..][..bytes.len()]) {
                self.counters.checksum_errors.update(|count| count + 1);
                return Err(Error::Corrupt(format!("in chunk {number}")));
            }
            if count as u64 > self.space.free_blocks() {
                break;
            }
            let room = self.space.allocate(count as u64).await?;
            let epoch = old.iter().map(|extent| extent.epoch).max().unwrap_or_default();
            let tag = match &joined(old.iter().map(Extent::run))[..] {
                [only] => only.tag,
                several => Tag::new(digest_of(several)),
            };
            let extents = Extent::of_write(
                &Run { bytes: bytes.clone(), tag, epoch },
                &checksums,
                &mut room.runs().into(),
            );
            let record = Record::Write {
                object: fid,
                chunk: number,
                extents,
                holes: Vec::new(),
                source: Source::Repair,
            };
            buffer[..bytes.start % CHECKSUM_BLOCK].fill(0);
            buffer[bytes.start % CHECKSUM_BLOCK + bytes.len()..].fill(0);
            self.commit(self.place((record, EpochStamp::default(), None), buffer.freeze(), room).await?)
                .await?;
            self.counters.relocated_bytes.update(|count| count + bytes.len() as u64);
        }
        Ok(chunk.row().gain() < before)
    }

    /// A tombstone that ends before this has outlived every capability, and any write that one let in.
    pub(super) fn tombstone_cutoff(&self) -> Timestamp {
        self.backing.env.wall_clock().saturating_sub(capability::LIFETIME).into()
    }

    async fn forget_tombstones(&self) -> Result<()> {
        let cutoff = self.tombstone_cutoff();
        let mut expired = Key::new(TOMBSTONES)..tombstones_before(cutoff);
        while let rows = self.backing.scan(expired.clone(), Order::Ascending, PASS).await?
            && let Some((last, _)) = rows.last()
        {
            expired.start = last.clone().bytes(&[0]);
            for (key, _) in rows {
                let mut fields = key.fields();
                let object = self.objects.load(object_key(fields.u64().and_then(|_| fields.fid())?)).await?;
                // One that still has data awaits the MDS's retry.
                let spent = object.row().end() == 0
                    && object.row().destroyed_until.is_some_and(|until| until < cutoff);
                if spent {
                    self.objects.update(&object, |object| *object = Object::default());
                    self.wake_committer.notify_one();
                }
            }
        }
        Ok(())
    }

    pub(super) async fn tidy(&self) -> Infallible {
        let short = || {
            self.space.free_blocks() < self.headroom() + self.backing.block_count / 16
                || self.index_room() < self.usable.get().1 / 8
        };
        loop {
            sleep(TIDY_INTERVAL).await;
            self.grants.borrow_mut().expire(Instant::now());
            self.sessions.borrow_mut().forget_old(self.now());
            let round = async {
                self.forget_tombstones().await?;
                for _ in 0..PASSES {
                    if !short() || !self.reclaim(short, Duration::from_millis(2)).await? {
                        break;
                    }
                }
                Result::<()>::Ok(())
            };
            if let Err(error) = round.await {
                tracing::warn!("cannot reclaim space: {error}");
            }
        }
    }
}
