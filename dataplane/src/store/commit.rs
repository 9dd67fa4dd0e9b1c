//! The journal's records and their effect.
//!
//! A record is applied only once it is durable, so a reader never sees what a crash could take
//! back. It is never refused then: the head has decided that beforehand.

use std::collections::VecDeque;
use std::ops::Range;

use serde::{Deserialize, Serialize};
use sheen_proto::checksum_block::{CHECKSUM_BLOCK, CHUNK, Span};
use sheen_proto::oss::Parent;
use sheen_proto::{Epoch, Error, Fid, Result, SessionId, Timestamp, encode};
use sheen_volume::{Change, Flushed, Key, Owner, fill_batch};
use tokio::sync::oneshot;

use super::Store;
use super::chunk::{Blocks, Chunk, Extent, Freed, References};
use super::op::{EpochStamp, Origin, Source};
use super::rows::{CHUNK_VERSIONS, OBJECT_COUNT, Object, TAIL, TALLIES, chunk_key, object_key};
use super::sessions::Session;
use super::table::Held;
use super::tail::Note;

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Record {
    /// Maps extents of one chunk.
    Write {
        object: Fid,
        chunk: u64,
        extents: Vec<Extent>,
        holes: Vec<Range<usize>>,
        source: Source,
    },
    /// Ends the object at `size`. `chunks` names every chunk that holds data past it. Only the last step
    /// of a truncate can raise the size, and it also sets the parent and the generation.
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
    /// Replaces the row of an object that has no data past its new size.
    Restore {
        object: Fid,
        row: Object,
    },
    ClearSessions,
    MergeSessions(Vec<(SessionId, Session)>),
    /// Leaves in these snapshot versions only what the snapshot `heir` holds. It concerns only this replica.
    Prune {
        snapshot_versions: Vec<Key>,
        heir: Epoch,
    },
}

/// What the journal holds. Only an OST with several replicas makes notes.
pub(super) type Entry = (Record, EpochStamp, Option<Note>);

/// An entry with the rows that it changes, loaded beforehand so that a commit need not wait for them.
pub(crate) struct Loaded {
    entry: Entry,
    objects: Vec<Versioned<Object>>,
    chunks: Vec<Versioned<Chunk>>,
}

/// A row, and the snapshot version that takes what a snapshot holds of it, if that may be anything.
pub(super) type Versioned<R> = (Held<R>, Option<Held<R>>);

#[derive(Default)]
pub(super) struct Queue {
    waiting: VecDeque<(Loaded, oneshot::Sender<()>)>,
    /// Blocks that the last batch both wrote and freed. Recovery may verify that batch's data, so
    /// they stay intact until another batch follows it.
    awaiting_successor: Vec<Blocks>,
}

/// What a batch did to the data region.
#[derive(Default)]
pub(super) struct Effects {
    written: Vec<Blocks>,
    references: References,
}

impl Store {
    pub(super) async fn load_chunk(
        &self,
        object: &Held<Object>,
        fid: Fid,
        chunk: u64,
    ) -> Result<Held<Chunk>> {
        if fid.ver == 0 && chunk >= object.row().end().div_ceil(CHUNK as u64) {
            return Ok(self.chunks.load_empty(chunk_key(fid, chunk)).await);
        }
        self.chunks.load(chunk_key(fid, chunk)).await
    }

    pub(super) async fn load(&self, entry: Entry) -> Result<Loaded> {
        let mut objects = Vec::new();
        let mut chunks = Vec::new();
        let snapshot = entry.1.newest;
        let (fid, numbers) = match &entry.0 {
            Record::Write { object, chunk, .. } => (*object, std::slice::from_ref(chunk)),
            Record::Cut { object, chunks, .. } | Record::Punch { object, chunks, .. } => {
                (*object, &chunks[..])
            }
            Record::Destroy { object, .. } | Record::Restore { object, .. } => (*object, &[][..]),
            Record::Prune { snapshot_versions, .. } => {
                for key in snapshot_versions {
                    match key.table() {
                        CHUNK_VERSIONS => chunks.push((self.chunks.load(key.clone()).await?, None)),
                        _ => objects.push((self.objects.load(key.clone()).await?, None)),
                    }
                }
                return Ok(Loaded { entry, objects, chunks });
            }
            Record::Fence { .. } | Record::ClearSessions | Record::MergeSessions(_) => {
                return Ok(Loaded { entry, objects, chunks });
            }
        };
        let object = self.objects.load(object_key(fid)).await?;
        for number in numbers {
            let chunk = self.load_chunk(&object, fid, *number).await?;
            let snapshot_version = self.chunk_heir(&chunk, fid.at(snapshot), *number).await?;
            chunks.push((chunk, snapshot_version));
        }
        let snapshot_version = self.object_heir(&object, fid.at(snapshot)).await?;
        objects.push((object, snapshot_version));
        Ok(Loaded { entry, objects, chunks })
    }

    /// Returns once `loaded` is durable and applied. The data that it maps must have been written.
    pub(super) async fn commit(&self, loaded: Loaded) -> Result<()> {
        self.check_healthy()?;
        let (done, result) = oneshot::channel();
        self.queue.borrow_mut().waiting.push_back((loaded, done));
        self.wake_committer.notify_one();
        self.counters.records.update(|count| count + 1);
        self.watchdog()
            .time(&self.watchdog().committing, result)
            .await
            .or_else(|_| self.check_healthy().and(Err(Error::NotReady)))
    }

    /// Refuses all further requests with `cause`.
    pub(crate) fn fail(&self, cause: Error) {
        self.failure.borrow_mut().get_or_insert(cause);
        self.queue.take();
        self.failed.notify_one();
        self.space.settled.notify_waiters();
        self.checkpoint_done.notify_waiters();
    }

    fn set_parent(&self, object: &mut Object, parent: Option<Parent>) {
        self.object_count
            .update(|count| count + u64::from(parent.is_some()) - u64::from(object.parent.is_some()));
        object.parent = parent;
    }

    /// Notes a change that reaches to `end`, and the client's request behind it.
    fn accept(&self, object: &Held<Object>, source: Source, reach: u64, end: u64) {
        self.objects.update(object, |object| {
            let size = if let Source::Extending(_) = source { end } else { 0 };
            object.resize(object.stat.size.max(size), object.end().max(end));
            if let Some(origin) = source.origin() {
                self.sessions.borrow_mut().note_applied(origin.id, reach, self.now());
                self.set_parent(object, Some(origin.parent));
                object.stat.stamp = object.stat.stamp.max(origin.stamp);
            }
        });
    }

    pub(super) fn apply(&self, loaded: Loaded, version: u64, effects: &mut Effects) {
        let Loaded { entry: (record, epoch_stamp, note), objects, chunks } = loaded;
        note.into_iter().for_each(|note| self.tail.borrow_mut().note(note));
        match record {
            Record::Prune { heir, .. } => {
                self.apply_prune(heir, (&objects, &chunks), &mut effects.references)
            }
            Record::Write { object: Fid { ver: ver @ 1.., .. }, extents, holes, .. } => {
                effects.written.extend(extents.iter().map(Extent::blocks));
                self.mend_version(&chunks[0].0, Epoch(ver), |snapshot_version| {
                    holes.iter().for_each(|hole| snapshot_version.punch(hole, None, &mut effects.references));
                    for extent in extents {
                        snapshot_version.overwrite(
                            Extent { version, ..extent },
                            None,
                            &mut effects.references,
                        );
                    }
                });
            }
            Record::Restore { object: Fid { ver: ver @ 1.., .. }, row } => {
                self.set_object_version(&objects[0].0, row, Epoch(ver));
            }
            record => {
                let written = effects.written.len();
                let departed = effects.references.departed;
                let dates =
                    !matches!(record, Record::Write { source: Source::Repair, .. } | Record::Restore { .. });
                objects.iter().for_each(|object| self.preserve_object(object, epoch_stamp));
                let object = objects.first().map(|(object, _)| object);
                self.apply_record(record, (object, &chunks), (version, epoch_stamp), effects);
                let gained: u64 =
                    effects.written[written..].iter().map(|blocks| blocks.end - blocks.start).sum();
                let lost = effects.references.departed - departed;
                if let Some(object) = object.filter(|object| *object.row() != Object::default()) {
                    self.objects.update(object, |object| {
                        let allocated = object.stat.allocated + gained * CHECKSUM_BLOCK as u64;
                        object.stat.allocated = allocated.saturating_sub(lost * CHECKSUM_BLOCK as u64);
                        object.changed = if dates { epoch_stamp.epoch } else { object.changed };
                    });
                }
            }
        }
    }

    fn apply_record(
        &self,
        record: Record,
        (object, chunks): (Option<&Held<Object>>, &[Versioned<Chunk>]),
        (version, epoch_stamp): (u64, EpochStamp),
        Effects { written, references }: &mut Effects,
    ) {
        let object = || object.expect("loaded with the record");
        let mut drop_data = |bytes: Range<u64>, numbers: Vec<u64>| {
            for (number, chunk) in numbers.into_iter().zip(chunks) {
                let start = bytes.start.max(number * CHUNK as u64);
                let dropped = Span::starting_at(start, bytes.end.saturating_sub(start)).bytes;
                if !dropped.is_empty() {
                    self.change_chunk(chunk, epoch_stamp, |chunk, heir| {
                        chunk.punch(&dropped, heir, references)
                    });
                }
            }
        };
        match record {
            Record::Write { chunk, extents, holes, source, .. } => {
                written.extend(extents.iter().map(Extent::blocks));
                let ends =
                    extents.iter().map(|extent| Span { chunk, bytes: extent.live.clone() }.object_end());
                self.accept(object(), source, 0, ends.max().unwrap_or(0));
                self.change_chunk(&chunks[0], epoch_stamp, |chunk, mut heir| {
                    holes.iter().for_each(|hole| chunk.punch(hole, None, references));
                    for extent in extents {
                        let heir = heir
                            .as_mut()
                            .map(|(snapshot_version, snapshot)| (&mut **snapshot_version, *snapshot));
                        chunk.overwrite(Extent { version, ..extent }, heir, references);
                    }
                });
            }
            Record::Cut { size, chunks: numbers, completes, .. } => {
                drop_data(size..u64::MAX, numbers);
                self.objects.update(object(), |object| {
                    object.resize(if completes.is_some() { size } else { object.stat.size.min(size) }, size);
                    if let Some((parent, generation)) = completes {
                        self.set_parent(object, Some(parent));
                        object.generation = generation;
                        object.lost_after.take_if(|_| size == 0);
                    }
                });
            }
            Record::Punch { bytes, chunks: numbers, size, origin, .. } => {
                self.accept(object(), Source::Extending(origin), bytes.start, size);
                drop_data(bytes, numbers);
            }
            Record::Prune { .. } => unreachable!("it changes only shadows"),
            Record::Destroy { until, .. } => self.objects.update(object(), |object| {
                self.set_parent(object, None);
                object.destroyed_until = Some(until);
            }),
            Record::Fence { session } => {
                self.sessions.borrow_mut().fence(session, self.now());
                self.grants.borrow_mut().set(session, 0, tokio::time::Instant::now());
            }
            Record::Restore { row, .. } => self.objects.update(object(), |object| {
                self.set_parent(object, row.parent);
                let allocated = object.stat.allocated;
                *object = row.comparable();
                object.stat.allocated = allocated;
            }),
            Record::ClearSessions => {
                self.sessions.borrow_mut().clear();
                // This starts a resync, and the chain may have gone on without this replica's last operations.
                self.tail.borrow_mut().newest_shared = Default::default();
            }
            Record::MergeSessions(news) => {
                news.into_iter().for_each(|(id, session)| self.sessions.borrow_mut().merge(id, session));
            }
        }
    }

    /// Brings the space map in line with `effects`. The freed blocks are left held, and returned.
    pub(super) async fn account(&self, effects: Effects) -> Result<Vec<Freed>> {
        for blocks in &effects.written {
            self.space.set_used(blocks, true).await?;
        }
        for block in effects.references.shared {
            self.space.share(block).await?;
        }
        let mut unused = Vec::new();
        for Freed { blocks, version } in effects.references.dropped {
            unused.extend(self.space.drop_reference(&blocks).await?.map(|blocks| Freed { blocks, version }));
        }
        Ok(unused)
    }
}

impl Owner for Store {
    type Pending = Vec<(Loaded, oneshot::Sender<()>)>;

    async fn changed(&self) {
        self.wake_committer.notified().await;
    }

    fn take_batch(&self) -> Option<(Vec<u8>, Self::Pending)> {
        let mut queue = self.queue.borrow_mut();
        let batch = fill_batch(&mut queue.waiting, |(loaded, _)| encode(&loaded.entry));
        batch.or_else(|| (!queue.awaiting_successor.is_empty()).then(Default::default))
    }

    async fn committed(&self, pending: Self::Pending, proof: Flushed) -> Result<()> {
        let mut effects = Effects::default();
        let version = proof.batch();
        let (entries, waiters): (Vec<_>, Vec<_>) = pending.into_iter().unzip();
        entries.into_iter().for_each(|loaded| self.apply(loaded, version, &mut effects));
        self.mark.set(version);
        let (own, older): (Vec<_>, Vec<_>) =
            self.account(effects).await?.into_iter().partition(|freed| freed.version == version);
        let own = own.into_iter().map(|freed| freed.blocks).collect();
        let mut unused = std::mem::replace(&mut self.queue.borrow_mut().awaiting_successor, own);
        unused.extend(older.into_iter().map(|freed| freed.blocks));
        self.space.retire(unused);
        self.space.settled.notify_waiters();
        self.counters.commits.update(|count| count + 1);
        waiters.into_iter().for_each(|done| done.send(()).unwrap_or(()));
        Ok(())
    }

    fn dirty_pages(&self) -> usize {
        self.objects.dirty_pages() + self.chunks.dirty_pages() + self.space.bitmaps.dirty_pages()
    }

    fn wants_checkpoint(&self) -> bool {
        self.checkpoints_wanted.get() > self.counters.checkpoints.get()
    }

    fn capture(&self) -> Vec<Change> {
        let mut changes = vec![
            (Key::new(OBJECT_COUNT), Some(encode(&self.object_count.get()))),
            (Key::new(TAIL), Some(encode(&*self.tail.borrow()))),
            (Key::new(TALLIES), Some(encode(&*self.tallies.borrow()))),
        ];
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
