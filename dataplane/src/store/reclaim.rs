//! Winning space back.
//!
//! A block that is wholly overwritten frees itself. One that is partly overwritten stays, beside
//! the block that holds the rest of its checksum block, until the stretch around it is rewritten in one piece.
//! That happens in the background once space is short, and on demand before a write is refused.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use sheen_hw::IoBuf;
use sheen_proto::checksum_block::{CHECKSUM_BLOCK, checksum_blocks};
use sheen_proto::snapshot::Snapshots;
use sheen_proto::{Epoch, Error, Fid, Result, Timestamp, capability};
use sheen_volume::{Key, Order};
use tokio::time::{Instant, sleep};

use super::Store;
use super::admission::Taker;
use super::chunk::Extent;
use super::op::Source;
use super::record::{Entry, Record};
use super::rows::{TOMBSTONES, UNTIDY, tombstones_before};
use super::runs::{Run, Tag, digest_of, joined};
use super::space::Room;

const TIDY_INTERVAL: Duration = Duration::from_secs(5);
/// How many chunks, or tombstones, one pass looks at.
const PASS: usize = 64;
/// The background makes no more passes before it sees to the tombstones again.
const PASSES: usize = 64;

/// The chunks that a rewrite could not improve. They are passed over until a snapshot that may be the cause is deleted.
#[derive(Default)]
pub(super) struct Hopeless {
    /// Each with the epoch of its last change.
    chunks: BTreeMap<Key, Epoch>,
    snapshots: Arc<Snapshots>,
}

impl Hopeless {
    /// Takes the newest `snapshots`, and gives another chance to the chunks that a deleted one may have kept untidy.
    fn follow(&mut self, snapshots: Arc<Snapshots>) {
        let earlier = std::mem::replace(&mut self.snapshots, snapshots);
        if let Some(deleted) = earlier.kept.difference(&self.snapshots.kept).next() {
            self.chunks.retain(|_, changed| *changed < *deleted);
        }
    }

    fn may_blame_snapshots(&self) -> bool {
        !self.snapshots.kept.is_empty()
    }

    fn len(&self) -> usize {
        self.chunks.len()
    }

    fn contains(&self, key: &Key) -> bool {
        self.chunks.contains_key(key)
    }

    fn insert(&mut self, key: Key, changed: Epoch) {
        self.chunks.insert(key, changed);
    }
}

impl Store {
    /// Allocates `count` blocks. It fails only when nothing in flight and nothing that could be
    /// reclaimed would make room.
    pub(super) async fn admit(&self, taker: Taker, count: u64) -> Result<Room<'_>> {
        let fits = || self.admission.fits(taker, count, self.usage());
        let _turn = self.admission.turn().await;
        let mut exhausted = false;
        loop {
            self.check_healthy()?;
            if fits() {
                return self.space.allocate(count).await;
            }
            self.admission.expire_grants(Instant::now());
            if fits() {
                continue;
            } else if self.space.held_blocks() > 0 {
                self.space.settled().await;
            } else if exhausted {
                return Err(Error::NoSpace);
            } else {
                exhausted =
                    !Box::pin(self.prune_some()).await? && !self.reclaim(|| !fits(), Duration::ZERO).await?;
            }
        }
    }

    /// Rewrites the most wasteful chunks, `pause` apart. Returns whether that, or anything else,
    /// made progress against `short`.
    async fn reclaim(&self, short: impl Fn() -> bool, pause: Duration) -> Result<bool> {
        let hopeless = &mut *self.reclaimer.lock().await;
        hopeless.follow(self.snapshots.borrow().clone());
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
            if hopeless.contains(&key) {
                continue;
            }
            match self.rewrite(object, chunk).await {
                Ok(true) => gained = true,
                // Snapshots keep its extents apart.
                Ok(false) if hopeless.may_blame_snapshots() => {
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
        let object = self.objects.load(fid).await?;
        let _exclusive = object.lock.write().await;
        let chunk = self.objects.load_chunk(&object, fid, number).await?;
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
            self.commit(self.place(Entry::local(record), buffer.freeze(), room).await?).await?;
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
                let object = self.objects.load(fields.u64().and_then(|_| fields.fid())?).await?;
                if self.objects.forget_if_spent(&object, cutoff) {
                    self.queue.wake_committer();
                }
            }
        }
        Ok(())
    }

    pub(super) async fn tidy(&self) -> Infallible {
        let short = || self.admission.is_short(self.usage());
        loop {
            sleep(TIDY_INTERVAL).await;
            self.admission.expire_grants(Instant::now());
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn deleting_a_snapshot_gives_the_chunks_changed_since_another_chance() {
        let kept = |epochs: &[u32]| {
            let mut snapshots = Snapshots::default();
            snapshots.kept.extend(epochs.iter().copied().map(Epoch));
            Arc::new(snapshots)
        };
        let key = |number| Key::new(UNTIDY).u64(number);
        let mut hopeless = Hopeless::default();
        hopeless.follow(kept(&[2, 5]));
        hopeless.insert(key(1), Epoch(4));
        hopeless.insert(key(2), Epoch(5));
        hopeless.follow(kept(&[2, 5, 7]));
        assert_eq!(hopeless.len(), 2);
        hopeless.follow(kept(&[2, 7]));
        assert!(hopeless.contains(&key(1)) && !hopeless.contains(&key(2)));
    }
}
