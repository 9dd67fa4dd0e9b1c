//! The rows of the objects and their chunks, live and in snapshots, and what each record does to them.
//!
//! Rows change only as a durable record is applied, or as a spent tombstone is forgotten. Applying never
//! waits, so nobody sees half of a record. The count of objects and the tallies are captured with the rows
//! that they sum up. Space is not kept here: a record's [`Effects`] say what became of which blocks.

use std::cell::Cell;
use std::ops::Range;

use sheen_proto::checksum_block::{CHECKSUM_BLOCK, CHUNK, Span};
use sheen_proto::oss::Parent;
use sheen_proto::{Epoch, Fid, Result, Timestamp};
use sheen_volume::stored::encode;
use sheen_volume::{Change, Key, Order};

use super::chunk::{Chunk, Effects, Extent, References};
use super::op::{EpochStamp, Source};
use super::record::Record;
use super::rows::{CHUNK_VERSIONS, OBJECT_VERSIONS, Object, chunk_key, cursor_of, object_key, version_key};
use super::snapshot_versions::{SnapshotVersions, Tallies, Versioned};
use super::table::{Backing, Held, Table};

const OBJECT_CACHE_BYTES: usize = 4 << 20;
const CHUNK_CACHE_BYTES: usize = 16 << 20;
/// How many chunks one record drops, and one search looks at.
pub(super) const CHUNKS_PER_STEP: usize = 256;
/// How many keys of snapshot versions a reader asks the index for at a time.
const STEP: usize = 32;

/// What was made of some rows, and the key at which the rest starts.
type Seen<T> = (Vec<(Key, T)>, Option<Key>);

pub(super) struct Objects {
    objects: Table<Object>,
    chunks: Table<Chunk>,
    /// How many live objects have a parent.
    count: Cell<u64>,
    versions: SnapshotVersions,
}

/// The rows that a record changes, pinned in the cache.
pub(super) struct Touched {
    objects: Vec<Versioned<Object>>,
    chunks: Vec<Versioned<Chunk>>,
}

/// The keys of one row's snapshot versions, from the snapshot of `object` on.
fn versions_from(table: u8, object: Fid, chunk: u64) -> Range<Key> {
    version_key(table, object, chunk)..Key::new(table).fid(object.live()).u64(chunk).and_extensions().end
}

impl Objects {
    pub(super) fn new(backing: &Backing, count: u64, tallies: Tallies) -> Self {
        Self {
            objects: Table::new(backing.clone(), OBJECT_CACHE_BYTES),
            chunks: Table::new(backing.clone(), CHUNK_CACHE_BYTES),
            count: Cell::new(count),
            versions: SnapshotVersions::new(tallies),
        }
    }

    pub(super) fn count(&self) -> u64 {
        self.count.get()
    }

    pub(super) fn versions(&self) -> &SnapshotVersions {
        &self.versions
    }

    /// The live row of an object or, with a FID of a snapshot, that snapshot version.
    pub(super) fn load(&self, object: Fid) -> impl Future<Output = Result<Held<Object>>> {
        self.objects.load(object_key(object))
    }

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

    /// Loads what `record` changes while `snapshot` is the newest.
    pub(super) async fn load_for(&self, record: &Record, snapshot: Epoch) -> Result<Touched> {
        let mut objects = Vec::new();
        let mut chunks = Vec::new();
        let (fid, numbers) = match record {
            Record::Write { object, chunk, .. } => (*object, std::slice::from_ref(chunk)),
            Record::Cut { object, chunks, .. } | Record::Punch { object, chunks, .. } => {
                (*object, &chunks[..])
            }
            Record::Destroy { object, .. } | Record::Restore { object, .. } => (*object, &[][..]),
            Record::Prune { snapshot_versions, .. } => {
                for key in snapshot_versions {
                    match key.table() {
                        CHUNK_VERSIONS => chunks.push(Versioned {
                            row: self.chunks.load(key.clone()).await?,
                            snapshot_version: None,
                        }),
                        _ => objects.push(Versioned {
                            row: self.objects.load(key.clone()).await?,
                            snapshot_version: None,
                        }),
                    }
                }
                return Ok(Touched { objects, chunks });
            }
            Record::Fence { .. } | Record::ClearSessions | Record::MergeSessions(_) => {
                return Ok(Touched { objects, chunks });
            }
        };
        let object = self.objects.load(object_key(fid)).await?;
        for number in numbers {
            let chunk = self.load_chunk(&object, fid, *number).await?;
            let snapshot_version =
                self.versions.chunk_heir(&self.chunks, &chunk, fid.at(snapshot), *number).await?;
            chunks.push(Versioned { row: chunk, snapshot_version });
        }
        let snapshot_version =
            SnapshotVersions::object_heir(&self.objects, &object, fid.at(snapshot)).await?;
        objects.push(Versioned { row: object, snapshot_version });
        Ok(Touched { objects, chunks })
    }

    fn set_parent(&self, object: &mut Object, parent: Option<Parent>) {
        self.count.update(|count| count + u64::from(parent.is_some()) - u64::from(object.parent.is_some()));
        object.parent = parent;
    }

    /// Notes a change that reaches to `end`.
    fn accept(&self, object: &Held<Object>, source: Source, end: u64) {
        self.objects.update(object, |object| {
            let size = if let Source::Extending(_) = source { end } else { 0 };
            object.resize(object.stat.size.max(size), object.end().max(end));
            if let Some(origin) = source.origin() {
                self.set_parent(object, Some(origin.parent));
                object.stat.stamp = object.stat.stamp.max(origin.stamp);
            }
        });
    }

    /// Makes the changes of a durable `record` in the `rows` that were loaded for it. `version` is its batch.
    pub(super) fn apply(
        &self,
        record: Record,
        rows: &Touched,
        version: u64,
        epoch_stamp: EpochStamp,
        effects: &mut Effects,
    ) {
        let Touched { objects, chunks } = rows;
        match record {
            Record::Prune { heir, .. } => {
                for object in objects {
                    self.versions.prune_object(&self.objects, &object.row, heir);
                }
                for chunk in chunks {
                    self.versions.prune_chunk(&self.chunks, &chunk.row, heir, &mut effects.references);
                }
            }
            Record::Write { object: Fid { ver: ver @ 1.., .. }, extents, holes, .. } => {
                effects.written.extend(extents.iter().map(Extent::blocks));
                self.versions.mend_chunk(&self.chunks, &chunks[0].row, Epoch(ver), |snapshot_version| {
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
                self.versions.set_object(&self.objects, &objects[0].row, row, Epoch(ver));
            }
            record => {
                let written = effects.written.len();
                let departed = effects.references.departed;
                let dates =
                    !matches!(record, Record::Write { source: Source::Repair, .. } | Record::Restore { .. });
                objects.iter().for_each(|object| {
                    self.versions.preserve_object(&self.objects, object, epoch_stamp.newest)
                });
                let object = objects.first().map(|object| &object.row);
                self.apply_to_live(record, rows, version, epoch_stamp, effects);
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

    fn apply_to_live(
        &self,
        record: Record,
        rows: &Touched,
        version: u64,
        epoch_stamp: EpochStamp,
        effects: &mut Effects,
    ) {
        let Effects { written, references } = effects;
        let chunks = &rows.chunks;
        let object = || &rows.objects.first().expect("loaded with the record").row;
        let mut drop_data = |bytes: Range<u64>, numbers: Vec<u64>| {
            for (number, chunk) in numbers.into_iter().zip(chunks) {
                let start = bytes.start.max(number * CHUNK as u64);
                let dropped = Span::starting_at(start, bytes.end.saturating_sub(start)).bytes;
                if !dropped.is_empty() {
                    self.versions.change_chunk(&self.chunks, chunk, epoch_stamp, |chunk, heir| {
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
                self.accept(object(), source, ends.max().unwrap_or(0));
                self.versions.change_chunk(&self.chunks, &chunks[0], epoch_stamp, |chunk, mut heir| {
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
                self.accept(object(), Source::Extending(origin), size);
                drop_data(bytes, numbers);
            }
            Record::Prune { .. } => unreachable!("it changes only snapshot versions"),
            Record::Destroy { until, .. } => self.objects.update(object(), |object| {
                self.set_parent(object, None);
                object.destroyed_until = Some(until);
            }),
            Record::Restore { row, .. } => self.objects.update(object(), |object| {
                self.set_parent(object, row.parent);
                let allocated = object.stat.allocated;
                *object = row.comparable();
                object.stat.allocated = allocated;
            }),
            // These concern only sessions.
            Record::Fence { .. } | Record::ClearSessions | Record::MergeSessions(_) => {}
        }
    }

    /// Forgets a tombstone that ended before `cutoff`, and returns whether `object` was one.
    pub(super) fn forget_if_spent(&self, object: &Held<Object>, cutoff: Timestamp) -> bool {
        // One that still has data awaits the MDS's retry.
        let spent =
            object.row().end() == 0 && object.row().destroyed_until.is_some_and(|until| until < cutoff);
        if spent {
            self.objects.update(object, |object| *object = Object::default());
        }
        spent
    }

    /// A step's worth of the chunks that may hold data within `bytes`.
    async fn chunks_in(&self, fid: Fid, bytes: &Range<u64>, order: Order) -> Result<Vec<u64>> {
        let first = bytes.start / CHUNK as u64;
        let end = bytes.end.div_ceil(CHUNK as u64);
        let keys =
            self.chunks.keys(chunk_key(fid, first)..chunk_key(fid, end.max(first)), order, CHUNKS_PER_STEP);
        keys.await?.iter().map(|key| Ok(cursor_of(key)?.1)).collect()
    }

    /// The chunks of the last step's worth of `bytes`, and where that step starts.
    pub(super) async fn last_step(&self, fid: Fid, bytes: &Range<u64>) -> Result<(Vec<u64>, u64)> {
        let chunks = self.chunks_in(fid, bytes, Order::Descending).await?;
        let start = chunks.get(CHUNKS_PER_STEP - 1).map_or(0, |lowest| lowest * CHUNK as u64);
        Ok((chunks, start.max(bytes.start)))
    }

    /// Some chunks from `from` on that may hold data, live or in the snapshot of `fid`, and the last unless there are no more.
    pub(super) async fn candidates(&self, fid: Fid, from: u64) -> Result<(Vec<u64>, Option<u64>)> {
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

    /// The FIDs of an object's rows: its snapshot versions, and the live one.
    pub(super) async fn versions_of(&self, object: Fid) -> Result<Vec<Fid>> {
        let keys = self
            .objects
            .keys(versions_from(OBJECT_VERSIONS, object, 0), Order::Ascending, usize::MAX)
            .await?;
        keys.iter().map(|key| Ok(cursor_of(key)?.0)).chain([Ok(object)]).collect()
    }

    /// The row of an object, as it is or as its snapshot has it.
    pub(super) async fn view_of_object(&self, object: Fid) -> Result<Object> {
        let live = self.load(object.live()).await?.row().clone();
        let Some(snapshot) =
            object.snapshot().filter(|snapshot| live.changed >= *snapshot || live == Object::default())
        else {
            return Ok(live);
        };
        let mut rest = versions_from(OBJECT_VERSIONS, object, 0);
        while let Some(key) = self.objects.keys(rest.clone(), Order::Ascending, 1).await?.pop() {
            rest.start = key.clone().bytes(&[0]);
            let snapshot_version = self.objects.load(key).await?.row().clone();
            if snapshot_version != Object::default() {
                return Ok(if snapshot_version.changed < snapshot {
                    snapshot_version
                } else {
                    Object::default()
                });
            }
        }
        Ok(Object::default())
    }

    /// The part `bytes` of a chunk of a snapshot. Its blocks last only if the caller was reading already.
    pub(super) async fn view_of_chunk(
        &self,
        object: Fid,
        number: u64,
        bytes: &Range<usize>,
    ) -> Result<Chunk> {
        let mut view = Chunk::default();
        let mut add = |row: &Chunk| {
            // An extent that moves meanwhile is seen twice.
            for extent in row.within(bytes).into_iter().filter(|extent| extent.epoch < Epoch(object.ver)) {
                view.overwrite(extent, None, &mut References::default());
            }
            view.extents().iter().map(|extent| extent.live.len()).sum::<usize>() == bytes.len()
        };
        let live = self.objects.load(object_key(object.live())).await?;
        let live = self.load_chunk(&live, object.live(), number).await?;
        let unchanged = !live.row().extents().is_empty()
            && self.versions.newest_possible(&live.row()) < Epoch(object.ver);
        let mut whole = add(&live.row()) || unchanged;
        let mut rest = versions_from(CHUNK_VERSIONS, object, number);
        while !whole {
            let keys = self.chunks.keys(rest.clone(), Order::Ascending, STEP).await?;
            whole = keys.len() < STEP;
            for key in keys {
                rest.start = key.clone().bytes(&[0]);
                if add(&self.chunks.load(key).await?.row()) {
                    whole = true;
                    break;
                }
            }
        }
        Ok(view)
    }

    pub(super) async fn page_of_objects<T>(
        &self,
        keys: Range<Key>,
        limit: usize,
        see: impl Fn(&Object) -> T,
    ) -> Result<Seen<T>> {
        self.objects.page(keys, limit, see).await
    }

    pub(super) async fn page_of_chunks<T>(
        &self,
        keys: Range<Key>,
        limit: usize,
        see: impl Fn(&Chunk) -> T,
    ) -> Result<Seen<T>> {
        self.chunks.page(keys, limit, see).await
    }

    pub(super) async fn load_object_version(&self, key: Key) -> Result<Held<Object>> {
        self.objects.load(key).await
    }

    pub(super) async fn load_chunk_version(&self, key: Key) -> Result<Held<Chunk>> {
        self.chunks.load(key).await
    }

    /// The snapshot versions that `snapshot` pins, among those that the index does not have as they are.
    pub(super) fn unstored_versions(&self, snapshot: Epoch) -> Vec<Key> {
        let mut found = self.objects.unstored(|row| row.pinned_by == snapshot);
        found.extend(self.chunks.unstored(|row| row.pinned_by == snapshot));
        found
    }

    pub(super) fn unstored_bytes(&self) -> u64 {
        self.objects.unstored_bytes() + self.chunks.unstored_bytes()
    }

    pub(super) fn dirty_pages(&self) -> usize {
        self.objects.dirty_pages() + self.chunks.dirty_pages()
    }

    pub(super) fn encode_count(&self) -> Vec<u8> {
        encode(&self.count.get())
    }

    pub(super) fn capture(&self, changes: &mut Vec<Change>) {
        self.objects.capture(changes);
        self.chunks.capture(changes);
    }

    pub(super) fn checkpointed(&self) {
        self.objects.checkpointed();
        self.chunks.checkpointed();
    }
}

#[cfg(test)]
mod tests;
