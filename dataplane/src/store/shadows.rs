//! What only snapshots hold, and reading a snapshot.
//!
//! What a change replaces moves to the *shadow* of its row for the newest snapshot, unless it is younger than that. No
//! data moves. So snapshot *s* is what is older than *s* in the live row, and in the shadows from *s* on.

use std::collections::BTreeMap;
use std::ops::Range;

use serde::{Deserialize, Serialize};
use sheen_proto::cell::CELL;
use sheen_proto::snapshot::Retained;
use sheen_proto::{Epoch, Fid, Result};
use sheen_volume::{Key, Order};

use super::Store;
use super::chunk::{Chunk, Heir, References};
use super::commit::Shadowed;
use super::op::Moment;
use super::rows::{Object, SHADOW_CHUNKS, SHADOW_OBJECTS, chunk_key, cursor_of, object_key, shadow_key};
use super::table::Held;

/// How many keys of shadows a reader asks the index for at a time.
const STEP: usize = 32;

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Tallies {
    /// For each keeper, how many shadows it has, and how many blocks they refer to.
    pub(super) by_keeper: BTreeMap<Epoch, (u64, u64)>,
    /// The newest shadow that has come from another replica.
    copied: Epoch,
}

impl Tallies {
    /// Notes that a shadow has changed its keeper, where 0 is none, or its number of blocks.
    fn transfer(&mut self, (old, lost): (Epoch, u64), (new, gained): (Epoch, u64)) {
        if new > Epoch(0) {
            let (rows, blocks) = self.by_keeper.entry(new).or_default();
            (*rows, *blocks) = (*rows + 1, *blocks + gained);
        }
        if let Some((rows, blocks)) = self.by_keeper.get_mut(&old) {
            (*rows, *blocks) = (rows.saturating_sub(1), blocks.saturating_sub(lost));
            if *rows == 0 {
                self.by_keeper.remove(&old);
            }
        }
    }
}

/// The keys of one row's shadows, from the snapshot of `object` on.
fn shadows_from(table: u8, object: Fid, chunk: u64) -> Range<Key> {
    shadow_key(table, object, chunk)..Key::new(table).fid(object.live()).u64(chunk).and_extensions().end
}

impl Store {
    pub(crate) fn retained(&self) -> Retained {
        self.tallies
            .borrow()
            .by_keeper
            .iter()
            .map(|(keeper, (_, blocks))| (*keeper, blocks * CELL as u64))
            .collect()
    }

    /// The shadow of `chunk` for the snapshot of `object`, if the chunk has anything that old.
    pub(super) async fn chunk_heir(
        &self,
        chunk: &Held<Chunk>,
        object: Fid,
        number: u64,
    ) -> Result<Option<Held<Chunk>>> {
        let snapshot = Epoch(object.ver);
        if object.ver == 0 || chunk.row().extents().iter().all(|extent| extent.epoch >= snapshot) {
            return Ok(None);
        }
        // This spares the first overwrite after a snapshot a read of the index.
        let is_first = snapshot > chunk.row().changed.max(self.tallies.borrow().copied);
        let key = chunk_key(object, number);
        Ok(Some(if is_first { self.chunks.load_empty(key).await } else { self.chunks.load(key).await? }))
    }

    /// The shadow of `row` for the snapshot of `object`, if the row is that old.
    pub(super) async fn object_heir(&self, row: &Held<Object>, object: Fid) -> Result<Option<Held<Object>>> {
        let is_old = row.row().changed < Epoch(object.ver) && *row.row() != Object::default();
        Ok(if is_old { Some(self.objects.load(object_key(object)).await?) } else { None })
    }

    pub(super) fn preserve_object(&self, (row, shadow): &Shadowed<Object>, moment: Moment) {
        if let Some(shadow) = shadow.as_ref().filter(|_| row.row().changed < moment.newest) {
            self.set_shadow_object(shadow, row.row().clone(), moment.newest);
        }
    }

    pub(super) fn set_shadow_object(&self, shadow: &Held<Object>, row: Object, keeper: Epoch) {
        let keeper = if row.comparable() == Object::default() { Epoch(0) } else { keeper };
        let row = if keeper == Epoch(0) { Object::default() } else { Object { keeper, ..row } };
        let old = self.objects.update(shadow, |shadow| std::mem::replace(shadow, row));
        self.tallies.borrow_mut().transfer((old.keeper, 0), (keeper, 0));
    }

    /// Returns by how many blocks the shadow has grown.
    fn change_shadow(&self, shadow: &Held<Chunk>, keeper: Epoch, change: impl FnOnce(&mut Chunk)) -> i64 {
        self.chunks.update(shadow, |shadow| {
            let old = (shadow.keeper, shadow.block_count());
            change(shadow);
            shadow.keeper = if shadow.extents().is_empty() { Epoch(0) } else { keeper };
            let new = (shadow.keeper, shadow.block_count());
            self.tallies.borrow_mut().transfer(old, new);
            new.1.cast_signed() - old.1.cast_signed()
        })
    }

    /// Changes a shadow as another replica has it.
    pub(super) fn mend_shadow(&self, shadow: &Held<Chunk>, snapshot: Epoch, change: impl FnOnce(&mut Chunk)) {
        self.change_shadow(shadow, snapshot, change);
        let copied = &mut self.tallies.borrow_mut().copied;
        *copied = snapshot.max(*copied);
    }

    pub(super) fn change_chunk(
        &self,
        (chunk, shadow): &Shadowed<Chunk>,
        Moment { epoch, newest }: Moment,
        change: impl FnOnce(&mut Chunk, Heir<'_>),
    ) {
        self.chunks.update(chunk, |chunk| {
            if let Some(shadow) = shadow {
                let grown =
                    self.change_shadow(shadow, newest, |shadow| change(chunk, Some((shadow, newest))));
                self.counters.shadowed_bytes.update(|count| count.saturating_add_signed(grown * CELL as i64));
            } else {
                change(chunk, None);
            }
            chunk.changed = if chunk.extents().is_empty() { Epoch(0) } else { chunk.changed.max(epoch) };
        });
    }

    pub(super) fn apply_prune(
        &self,
        heir: Epoch,
        (objects, chunks): (&[Shadowed<Object>], &[Shadowed<Chunk>]),
        references: &mut References,
    ) {
        for (shadow, _) in objects {
            let row = shadow.row().clone();
            let keeper = if row.changed < heir { heir } else { Epoch(0) };
            self.set_shadow_object(shadow, row, keeper);
        }
        for (shadow, _) in chunks {
            let grown = self.change_shadow(shadow, heir, |shadow| shadow.keep_for(heir, references));
            self.counters.pruned_bytes.update(|count| count + grown.unsigned_abs() * CELL as u64);
        }
    }

    /// The FIDs of an object's rows: its shadows, and the live one.
    pub(crate) async fn versions_of(&self, object: Fid) -> Result<Vec<Fid>> {
        let keys =
            self.objects.keys(shadows_from(SHADOW_OBJECTS, object, 0), Order::Ascending, usize::MAX).await?;
        keys.iter().map(|key| Ok(cursor_of(key)?.0)).chain([Ok(object)]).collect()
    }

    /// The row of an object, as it is or as its snapshot has it.
    pub(crate) async fn view_of_object(&self, object: Fid) -> Result<Object> {
        let live = self.row(object.live()).await?;
        let Some(snapshot) =
            object.snapshot().filter(|snapshot| live.changed >= *snapshot || live == Object::default())
        else {
            return Ok(live);
        };
        let mut rest = shadows_from(SHADOW_OBJECTS, object, 0);
        while let Some(key) = self.objects.keys(rest.clone(), Order::Ascending, 1).await?.pop() {
            rest.start = key.clone().bytes(&[0]);
            let shadow = self.objects.load(key).await?.row().clone();
            if shadow != Object::default() {
                return Ok(if shadow.changed < snapshot { shadow } else { Object::default() });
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
            && live.row().changed.max(self.tallies.borrow().copied) < Epoch(object.ver);
        let (mut whole, mut rest) =
            (add(&live.row()) || unchanged, shadows_from(SHADOW_CHUNKS, object, number));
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
}
