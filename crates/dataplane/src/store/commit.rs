//! The journal's records and their effect.
//!
//! A record is applied only once it is durable, so a reader never sees what a crash could take
//! back. Whether it is refused is decided when it is applied, from stored state alone, so replay
//! decides the same.

use std::collections::VecDeque;
use std::ops::Range;

use serde::{Deserialize, Serialize};
use sheen_proto::cell::{CELL, CHUNK, Span};
use sheen_proto::{Error, Fid, RequestId, Result, SessionId, Timestamp, encode};
use sheen_volume::{Change, Flushed, Key, Owner, fill_batch};
use tokio::sync::oneshot;

use super::Store;
use super::chunk::{Blocks, Chunk, Extent, Freed};
use super::rows::{OBJECT_COUNT, Object, Parent, chunk_key, object_key};
use super::table::Held;

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Record {
    /// Maps extents of one chunk. Without an origin it only moves data that was already there.
    Write {
        object: Fid,
        chunk: u64,
        extents: Vec<Extent>,
        origin: Option<Origin>,
    },
    /// Sets the size. `chunks` names every chunk that holds data past it. The last step of a
    /// truncate also sets the parent and the generation.
    Cut {
        object: Fid,
        size: u64,
        chunks: Vec<u64>,
        completes: Option<(Parent, u32)>,
    },
    /// Leaves a tombstone. Cuts then free the data.
    Destroy {
        object: Fid,
        until: Timestamp,
    },
    Fence {
        session: SessionId,
    },
    /// Makes a hole of `bytes`, whose data is all in `chunks`, and grows the object to at least `size`.
    Punch {
        object: Fid,
        bytes: Range<u64>,
        chunks: Vec<u64>,
        size: u64,
        origin: Origin,
    },
}

/// The request behind a write.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Origin {
    pub(crate) id: RequestId,
    pub(crate) parent: Parent,
    pub(crate) generation: u32,
    pub(crate) stamp: Timestamp,
}

/// A record with the rows that it changes, loaded beforehand so that a commit need not wait for them.
pub(crate) struct Loaded {
    record: Record,
    object: Option<Held<Object>>,
    chunks: Vec<Held<Chunk>>,
}

#[derive(Default)]
pub(super) struct Queue {
    waiting: VecDeque<(Loaded, oneshot::Sender<Result<()>>)>,
    /// Blocks that the last batch both wrote and freed. Recovery may verify that batch's data, so
    /// they stay intact until another batch follows it.
    awaiting_successor: Vec<Blocks>,
}

/// What a batch did to the data region.
#[derive(Default)]
pub(super) struct Effects {
    written: Vec<Blocks>,
    freed: Vec<Freed>,
}

impl Store {
    pub(super) async fn load_chunk(
        &self,
        object: &Held<Object>,
        fid: Fid,
        chunk: u64,
    ) -> Result<Held<Chunk>> {
        if chunk >= object.row().stat.size.div_ceil(CHUNK as u64) {
            return Ok(self.chunks.load_empty(chunk_key(fid, chunk)).await);
        }
        self.chunks.load(chunk_key(fid, chunk)).await
    }

    pub(super) async fn load(&self, record: Record) -> Result<Loaded> {
        let (fid, numbers) = match &record {
            Record::Write { object, chunk, .. } => (*object, std::slice::from_ref(chunk)),
            Record::Cut { object, chunks, .. } | Record::Punch { object, chunks, .. } => {
                (*object, &chunks[..])
            }
            Record::Destroy { object, .. } => (*object, &[][..]),
            Record::Fence { .. } => return Ok(Loaded { record, object: None, chunks: Vec::new() }),
        };
        let (object, mut chunks) = (self.objects.load(object_key(fid)).await?, Vec::new());
        for number in numbers {
            chunks.push(self.load_chunk(&object, fid, *number).await?);
        }
        Ok(Loaded { record, object: Some(object), chunks })
    }

    /// Returns once `loaded` is durable and applied. The data that it maps must have been written.
    pub(super) async fn commit(&self, loaded: Loaded) -> Result<()> {
        self.check_healthy()?;
        let (done, result) = oneshot::channel();
        self.queue.borrow_mut().waiting.push_back((loaded, done));
        self.wake_committer.notify_one();
        result.await.unwrap_or_else(|_| self.check_healthy().and(Err(Error::NotReady)))
    }

    /// Refuses all further requests with `cause`.
    pub(super) fn fail(&self, cause: Error) {
        self.failure.replace(Some(cause));
        self.queue.take();
        self.space.settled.notify_waiters();
        self.checkpoint_done.notify_waiters();
    }

    /// Whether a client's write is to be applied, rather than taken for a duplicate.
    pub(super) fn judge(&self, object: &Object, origin: &Origin) -> Result<bool> {
        if !self.sessions.borrow().is_new(origin.id)? {
            return Ok(false);
        }
        if object.destroyed_until.is_some() {
            return Err(Error::Stale);
        }
        if origin.generation < object.generation { Err(Error::StaleCapability) } else { Ok(true) }
    }

    fn set_parent(&self, object: &mut Object, parent: Option<Parent>) {
        self.object_count
            .update(|count| count + u64::from(parent.is_some()) - u64::from(object.parent.is_some()));
        object.parent = parent;
    }

    /// Notes a client's request that is being applied, and that reaches to `end`.
    fn accept(&self, object: &Held<Object>, origin: Origin, end: u64) {
        self.sessions.borrow_mut().note_applied(origin.id, self.now());
        self.objects.update(object, |object| {
            self.set_parent(object, Some(origin.parent));
            object.stat.size = object.stat.size.max(end);
            object.stat.stamp = object.stat.stamp.max(origin.stamp);
        });
    }

    fn drop_data(&self, bytes: Range<u64>, numbers: Vec<u64>, chunks: &[Held<Chunk>], effects: &mut Effects) {
        for (number, chunk) in numbers.into_iter().zip(chunks) {
            let start = bytes.start.max(number * CHUNK as u64);
            let dropped = Span::starting_at(start, bytes.end.saturating_sub(start)).bytes;
            if !dropped.is_empty() {
                self.chunks.update(chunk, |chunk| chunk.punch(&dropped, &mut effects.freed));
            }
        }
    }

    pub(super) fn apply(&self, loaded: Loaded, version: u64, effects: &mut Effects) -> Result<()> {
        let (written, freed) = (effects.written.len(), effects.freed.len());
        let Loaded { record, object, chunks } = loaded;
        let outcome = self.apply_record(record, (object.as_ref(), &chunks), version, effects);
        let bytes = |blocks: &Blocks| (blocks.end - blocks.start) * CELL as u64;
        let gained: u64 = effects.written[written..].iter().map(bytes).sum();
        let lost: u64 = effects.freed[freed..].iter().map(|freed| bytes(&freed.blocks)).sum();
        if let Some(object) = object.filter(|_| gained != lost) {
            self.objects.update(&object, |object| {
                object.stat.allocated = (object.stat.allocated + gained).saturating_sub(lost);
            });
        }
        outcome
    }

    fn apply_record(
        &self,
        record: Record,
        (object, chunks): (Option<&Held<Object>>, &[Held<Chunk>]),
        version: u64,
        effects: &mut Effects,
    ) -> Result<()> {
        let object = || object.expect("loaded with the record");
        match record {
            Record::Write { chunk, extents, origin, .. } => {
                effects.written.extend(extents.iter().map(Extent::blocks));
                if let Some(origin) = origin {
                    let verdict = self.judge(&object().row(), &origin);
                    if verdict != Ok(true) {
                        effects
                            .freed
                            .extend(extents.iter().map(|extent| Freed { blocks: extent.blocks(), version }));
                        return verdict.map(drop);
                    }
                    let ends =
                        extents.iter().map(|extent| Span { chunk, bytes: extent.live.clone() }.object_end());
                    self.accept(object(), origin, ends.max().unwrap_or(0));
                }
                self.chunks.update(&chunks[0], |chunk| {
                    extents
                        .into_iter()
                        .for_each(|extent| chunk.overwrite(Extent { version, ..extent }, &mut effects.freed));
                });
            }
            Record::Cut { size, chunks: numbers, completes, .. } => {
                self.drop_data(size..u64::MAX, numbers, chunks, effects);
                self.objects.update(object(), |object| {
                    object.stat.size = size;
                    if let Some((parent, generation)) = completes {
                        self.set_parent(object, Some(parent));
                        object.generation = generation;
                    }
                });
            }
            Record::Punch { bytes, chunks: numbers, size, origin, .. } => {
                if self.judge(&object().row(), &origin)? {
                    self.accept(object(), origin, size);
                    self.drop_data(bytes, numbers, chunks, effects);
                }
            }
            Record::Destroy { until, .. } => self.objects.update(object(), |object| {
                self.set_parent(object, None);
                object.destroyed_until = Some(until);
            }),
            Record::Fence { session } => {
                self.sessions.borrow_mut().fence(session, self.now());
                self.grants.borrow_mut().set(session, 0, tokio::time::Instant::now());
            }
        }
        Ok(())
    }

    /// Brings the space map in line with `effects`. The freed blocks are left held, and returned.
    pub(super) async fn account(&self, effects: Effects) -> Result<Vec<Freed>> {
        for blocks in &effects.written {
            self.space.set_used(blocks, true).await?;
        }
        for freed in &effects.freed {
            self.space.set_used(&freed.blocks, false).await?;
        }
        Ok(effects.freed)
    }
}

impl Owner for Store {
    type Pending = Vec<(Loaded, oneshot::Sender<Result<()>>)>;

    async fn changed(&self) {
        self.wake_committer.notified().await;
    }

    fn take_batch(&self) -> Option<(Vec<u8>, Self::Pending)> {
        let mut queue = self.queue.borrow_mut();
        let batch = fill_batch(&mut queue.waiting, |(loaded, _)| encode(&loaded.record));
        batch.or_else(|| (!queue.awaiting_successor.is_empty()).then(Default::default))
    }

    async fn committed(&self, pending: Self::Pending, proof: Flushed) -> Result<()> {
        let (mut effects, version) = (Effects::default(), proof.batch());
        let answers: Vec<_> = pending
            .into_iter()
            .map(|(loaded, done)| (done, self.apply(loaded, version, &mut effects)))
            .collect();
        let (own, older): (Vec<_>, Vec<_>) =
            self.account(effects).await?.into_iter().partition(|freed| freed.version == version);
        let own = own.into_iter().map(|freed| freed.blocks).collect();
        let mut unused = std::mem::replace(&mut self.queue.borrow_mut().awaiting_successor, own);
        unused.extend(older.into_iter().map(|freed| freed.blocks));
        self.space.retire(unused);
        self.space.settled.notify_waiters();
        self.counters.commits.update(|count| count + 1);
        answers.into_iter().for_each(|(done, answer)| drop(done.send(answer)));
        Ok(())
    }

    fn dirty_pages(&self) -> usize {
        self.objects.dirty_pages() + self.chunks.dirty_pages() + self.space.bitmaps.dirty_pages()
    }

    fn wants_checkpoint(&self) -> bool {
        self.checkpoints_wanted.get() > self.counters.checkpoints.get()
    }

    fn capture(&self) -> Vec<Change> {
        let mut changes = vec![(Key::new(OBJECT_COUNT), Some(encode(&self.object_count.get())))];
        self.objects.capture(&mut changes);
        self.chunks.capture(&mut changes);
        self.space.bitmaps.capture(&mut changes);
        self.sessions.borrow_mut().capture(&mut changes);
        self.checkpoints_begun.update(|count| count + 1);
        changes
    }

    fn checkpointed(&self) {
        self.objects.checkpointed();
        self.chunks.checkpointed();
        self.space.bitmaps.checkpointed();
        self.counters.checkpoints.update(|count| count + 1);
        self.checkpoint_done.notify_waiters();
    }
}
