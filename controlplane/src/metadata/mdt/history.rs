//! The rows as each snapshot has them.
//!
//! The first command that changes a row after a snapshot saves its old value, or its absence, under that snapshot. So
//! snapshot *s* has the first value saved from *s* on, and else the live one. The live rows cost nothing more to read.

use std::collections::BTreeSet;
use std::ops::Range;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use sheen_proto::{Epoch, Fid, Result};
use sheen_volume::stored::decode;
use sheen_volume::{Changes, Key, Stored};

use super::tables::{CONTENTS, INODES, LINKS, LISTING, NAMES, Tables, UNSETTLED, XATTRS};

/// One row: the [`Clock`].
const CLOCK: u8 = b'f';
/// Snapshot → [`Kept`].
const KEPT: u8 = b'k';
/// A row's key, a zero byte, snapshot → the row's encoded value, if it had one.
const SAVED: u8 = b'h';
/// Snapshot, a row's key: the same in the order of pruning.
const SAVED_FOR: u8 = b'g';
/// The bytes that follow a row's key in a key of `SAVED`.
const SUFFIX: usize = 9;
/// One command prunes at most this many rows, and no more once they have this many bytes.
const PRUNED_ROWS: usize = 128;
const PRUNED_BYTES: u64 = 256 << 10;
/// How many rows a scan looks at in one step.
const STEP: usize = 256;

type Saved = Option<Bytes>;

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Clock {
    /// The epoch of the last command.
    pub(crate) epoch: Epoch,
    /// The last snapshot in `KEPT`, or else 0.
    pub(crate) newest: Epoch,
    /// What all saved values take.
    pub(crate) bytes: u64,
}

impl Stored for Clock {}

/// A snapshot that exists, or is still to be pruned.
#[derive(Serialize, Deserialize)]
pub(crate) struct Kept {
    /// The one before it, or else 0.
    previous: Epoch,
    /// It holds no FID from this one on, so the rows of those are never saved.
    pub(super) next_file: Fid,
    pub(crate) bytes: u64,
    pub(crate) deleted: bool,
}

impl Stored for Kept {}

fn kept_key(snapshot: Epoch) -> Key {
    Key::new(KEPT).u64(snapshot.0.into())
}

/// No name has a zero byte, so these keys are in the order of the rows' own.
fn saved_key(row: &Key, snapshot: Epoch) -> Key {
    Key::new(SAVED).key(row).bytes(&[0]).u64(snapshot.0.into())
}

pub(super) fn saved_for(snapshot: Epoch) -> Key {
    Key::new(SAVED_FOR).u64(snapshot.0.into())
}

/// The snapshot and the row that a key of `SAVED_FOR` names.
pub(super) fn split(key: &Key) -> Result<(Epoch, Key)> {
    let mut fields = key.fields();
    Ok((Epoch(fields.u64()?.try_into().unwrap_or(u32::MAX)), fields.key(0)))
}

fn cost(row: &Key, value: &Saved) -> u64 {
    (2 * row.suffix().len() + 40 + value.as_ref().map_or(0, Bytes::len)) as u64
}

impl Kept {
    /// Whether the snapshot can have had `row`.
    fn covers(&self, row: &Key) -> bool {
        [INODES, CONTENTS, NAMES, LISTING, LINKS, XATTRS, UNSETTLED].contains(&row.table())
            && row.fields().fid().is_ok_and(|fid| fid < self.next_file && !fid.is_read_only())
    }
}

impl Tables<'_> {
    pub(crate) fn clock(self) -> Result<Clock> {
        Ok(self.0.get(&Key::new(CLOCK))?.unwrap_or_default())
    }

    pub(crate) fn kept(self, snapshot: Epoch) -> Result<Option<Kept>> {
        if snapshot == Epoch(0) { Ok(None) } else { self.0.get(&kept_key(snapshot)) }
    }

    pub(crate) fn all_kept(self) -> Result<Vec<(Epoch, Kept)>> {
        let all = self.0.scan(Key::new(KEPT).and_extensions(), usize::MAX)?;
        all.into_iter().map(|(key, kept)| Ok((split(&key)?.0, kept))).collect()
    }

    /// Whether the snapshot of `fid` is whole, and can have had it.
    pub(super) fn may_hold(self, fid: Fid) -> Result<bool> {
        Ok(self.kept(Epoch(fid.ver))?.is_some_and(|kept| !kept.deleted && fid.live() < kept.next_file))
    }

    /// Some of the rows that have been saved, each with its snapshot, and the key that the next ones start from.
    pub(crate) fn saved_rows(self, from: &[u8], limit: usize) -> Result<Vec<(Epoch, Key, Vec<u8>)>> {
        let range = Key::new(SAVED_FOR).bytes(from)..Key::new(SAVED_FOR).and_extensions().end;
        let keys = self.0.scan::<()>(range, limit)?;
        keys.iter()
            .map(|(key, ())| split(key).map(|(snapshot, row)| (snapshot, row, [key.suffix(), &[0]].concat())))
            .collect()
    }

    fn first_saved(self, row: &Key, snapshot: Epoch) -> Result<Option<Saved>> {
        let range = saved_key(row, snapshot)..Key::new(SAVED).key(row).bytes(&[1]);
        Ok(self.0.scan(range, 1)?.pop().map(|(_, value)| value))
    }

    /// The encoded value that `snapshot` has, in a command that has not changed the live row.
    fn value_in(self, row: &Key, snapshot: Epoch) -> Result<Saved> {
        self.first_saved(row, snapshot)?.map_or_else(|| Ok(self.0.before(row)?.map(Bytes::from)), Ok)
    }

    /// The value of a live key in `snapshot`, or with epoch 0 now.
    pub(super) fn get_in<T: Stored>(self, row: &Key, snapshot: Epoch) -> Result<Option<T>> {
        match if snapshot == Epoch(0) { None } else { self.first_saved(row, snapshot)? } {
            Some(saved) => saved.as_deref().map(decode).transpose(),
            None => self.0.get(row),
        }
    }

    /// The same for the first `limit` rows of `range`.
    pub(super) fn scan_in<T: Stored>(
        self,
        mut range: Range<Key>,
        limit: usize,
        snapshot: Epoch,
    ) -> Result<Vec<(Key, T)>> {
        if snapshot == Epoch(0) {
            return self.0.scan(range, limit);
        }
        let mut found = Vec::new();
        let step = limit.clamp(1, STEP);
        while found.len() < limit {
            let live: Vec<_> =
                self.0.scan::<()>(range.clone(), step)?.into_iter().map(|(key, ())| key).collect();
            let saved = self
                .0
                .scan::<()>(Key::new(SAVED).key(&range.start)..Key::new(SAVED).key(&range.end), step)?;
            let saved: Vec<_> = saved.iter().map(|(key, ())| key.fields().key(SUFFIX)).collect();
            let last = live.get(step - 1).into_iter().chain(saved.get(step - 1)).min().cloned();
            let within = |key: &Key| range.contains(key) && last.as_ref().is_none_or(|last| key <= last);
            for key in live.into_iter().chain(saved).filter(within).collect::<BTreeSet<_>>() {
                found.extend(self.get_in(&key, snapshot)?.map(|value| (key, value)));
            }
            let Some(last) = last else { break };
            range.start = last.bytes(&[1]);
        }
        found.truncate(limit);
        Ok(found)
    }

    /// Starts a command of `epoch`, or of the last one's if that is higher.
    pub(super) fn enter(self, epoch: Epoch) -> Result<Clock> {
        let mut clock = self.clock()?;
        if epoch > clock.epoch {
            // Before its first start an MDT has nothing that a snapshot could hold.
            let next_file = self.counters()?.map_or(Fid::ROOT, |counters| counters.next_file);
            self.0
                .put(kept_key(epoch), &Kept { previous: clock.newest, next_file, bytes: 0, deleted: false });
            clock.epoch = epoch;
            clock.newest = epoch;
            self.0.put(Key::new(CLOCK), &clock);
        }
        Ok(clock)
    }

    /// Replaces what is saved of `row` under `snapshot`, and returns by how many bytes that has grown.
    fn save(self, row: &Key, snapshot: Epoch, old: Option<&Saved>, new: Option<&Saved>) -> i64 {
        if let Some(value) = new {
            self.0.put(saved_key(row, snapshot), value);
            self.0.put(saved_for(snapshot).key(row), &());
        } else {
            self.0.remove(saved_key(row, snapshot));
            self.0.remove(saved_for(snapshot).key(row));
        }
        let [old, new] = [old, new].map(|value| value.map_or(0, |value| cost(row, value).cast_signed()));
        new - old
    }

    fn charge(self, snapshot: Epoch, mut kept: Kept, bytes: i64) -> Result<()> {
        if bytes != 0 {
            let mut clock = self.clock()?;
            kept.bytes = kept.bytes.saturating_add_signed(bytes);
            clock.bytes = clock.bytes.saturating_add_signed(bytes);
            self.0.put(kept_key(snapshot), &kept);
            self.0.put(Key::new(CLOCK), &clock);
        }
        Ok(())
    }

    /// Runs `change`, and returns what it has written instead of keeping that.
    fn apart(self, given: Changes, change: impl FnOnce() -> Result<()>) -> Result<Changes> {
        let earlier = self.0.swap_staged(given);
        let outcome = change();
        let changes = self.0.swap_staged(earlier);
        outcome.map(|()| changes)
    }

    /// Ends a command: saves for the snapshot `newest` the rows that it is the first to change.
    pub(super) fn preserve(self, newest: Epoch) -> Result<()> {
        let Some(mut kept) = self.kept(newest)? else { return Ok(()) };
        let mut snapshot = newest;
        let mut changes = self.0.staged(|row| kept.covers(row));
        let mut bytes = 0;
        // One that is being pruned takes no more. What it has yet to pass on is older than these rows.
        while kept.deleted {
            let Some(heir) = self.kept(kept.previous)? else { return Ok(()) };
            for change in std::mem::take(&mut changes).into_iter().filter(|(row, _)| heir.covers(row)) {
                changes
                    .extend(self.0.get::<()>(&saved_key(&change.0, snapshot))?.is_none().then_some(change));
            }
            snapshot = kept.previous;
            kept = heir;
        }
        for (row, value) in changes {
            match self.0.get::<Saved>(&saved_key(&row, snapshot))? {
                // So a temporary name leaves nothing behind.
                Some(saved) if saved.as_deref() == value.as_deref() => {
                    bytes += self.save(&row, snapshot, Some(&saved), None)
                }
                Some(_) => {}
                None => {
                    let before = Some(self.0.before(&row)?).filter(|before| *before != value);
                    bytes += before
                        .map_or(0, |before| self.save(&row, snapshot, None, Some(&before.map(Bytes::from))));
                }
            }
        }
        self.charge(snapshot, kept, bytes)
    }

    /// Makes `change` as of `epoch`, which is before the snapshot `newest`: both now, and in that snapshot. Any other
    /// snapshot since `epoch` has been given up, since it waits for this before it counts as taken.
    pub(super) fn backdate(self, epoch: Epoch, newest: Epoch, change: impl Fn() -> Result<()>) -> Result<()> {
        let (live, Some(kept)) = (self.apart(Changes::new(), &change)?, self.kept(newest)?) else {
            return change();
        };
        // The rows that a change only reads are locked, so only those that it writes can differ in the snapshot.
        let then = live.keys().filter(|row| kept.covers(row));
        let then = then
            .map(|row| Ok((row.clone(), self.value_in(row, newest)?.map(Vec::from))))
            .collect::<Result<_>>()?;
        let mut then = self.apart(then, &change)?;
        then.retain(|row, _| kept.covers(row));

        let mut older = kept.previous;
        while let Some(between) = self.kept(older)?.filter(|_| older > epoch) {
            older = between.previous;
        }
        if let Some(earlier) = self.kept(older)? {
            let mut bytes = 0;
            for row in then.keys().filter(|row| earlier.covers(row)) {
                let saved = self.0.get(&saved_key(row, older))?;
                bytes += self.save(row, older, saved.as_ref(), Some(&self.value_in(row, older)?));
            }
            self.charge(older, earlier, bytes)?;
        }
        let mut bytes = 0;
        for (row, value) in then {
            let saved = self.0.get(&saved_key(&row, newest))?;
            bytes += self.save(&row, newest, saved.as_ref(), Some(&value.map(Bytes::from)));
        }
        let mut all = self.0.swap_staged(Changes::new());
        all.extend(live);
        self.0.swap_staged(all);
        self.charge(newest, kept, bytes)
    }

    /// Passes some of a deleted snapshot's rows to the one before it, unless that has no need of them.
    pub(super) fn prune(self, snapshot: Epoch) -> Result<()> {
        let Some(mut kept) = self.kept(snapshot)? else { return Ok(()) };
        let previous = kept.previous;
        let heir = self.kept(kept.previous)?;
        let rows = self.0.scan::<()>(saved_for(snapshot).and_extensions(), PRUNED_ROWS)?;
        let mut freed = 0;
        let mut passed = 0;
        for (key, ()) in &rows {
            let (_, row) = split(key)?;
            let value: Option<Saved> = self.0.get(&saved_key(&row, snapshot))?;
            freed += self.save(&row, snapshot, value.as_ref(), None);
            if heir.as_ref().is_some_and(|heir| heir.covers(&row)) {
                // It needs no value that it would find without, such as the absence of a name that has come and gone.
                let own = self.0.get::<Saved>(&saved_key(&row, previous))?;
                let later = self.value_in(&row, snapshot)?;
                let needed = own.as_ref().or(value.as_ref()).filter(|value| **value != later);
                if needed != own.as_ref() {
                    passed += self.save(&row, previous, own.as_ref(), needed);
                }
            }
            if freed.unsigned_abs() >= PRUNED_BYTES {
                break;
            }
        }
        heir.map_or(Ok(()), |heir| self.charge(previous, heir, passed))?;
        kept.deleted = true;
        self.0.put(kept_key(snapshot), &kept);
        self.charge(snapshot, kept, freed)?;
        if !self.0.scan::<()>(saved_for(snapshot).and_extensions(), 1)?.is_empty() {
            return Ok(());
        }
        self.0.remove(kept_key(snapshot));
        match self.0.scan::<Kept>(kept_key(snapshot)..Key::new(KEPT).and_extensions().end, 1)?.pop() {
            Some((key, next)) => self.0.put(key, &Kept { previous, ..next }),
            None => self.0.put(Key::new(CLOCK), &Clock { newest: previous, ..self.clock()? }),
        }
        Ok(())
    }
}
