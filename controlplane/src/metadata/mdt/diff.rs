//! What differs between two snapshots, from the rows that have been saved between them and not from the whole tree.

use serde::{Deserialize, Serialize};
use sheen_proto::diff::{Difference, Page};
use sheen_proto::inode::Child;
use sheen_proto::mds::Name;
use sheen_proto::{Epoch, Error, Fid, Result, decode, diff, encode};
use sheen_volume::Key;

use super::history::{saved_for, split};
use super::inode::WriteState;
use super::tables::{INODES, NAMES, Tables, UNSETTLED, UNSETTLED_AFTER, name_in};

/// The rows of one page. With the longest names their differences take 45 KiB.
const ROWS: usize = 128;

/// Where a comparison has got to, with the key that it goes on from.
#[derive(Serialize, Deserialize)]
enum Stage {
    /// The rows that were saved under this snapshot. The newest comes first, since pruning passes rows to older ones.
    Saved(Epoch, Key),
    /// The names in directories that were made after the old snapshot.
    NewNames(Key),
    /// The files that are being written in the new snapshot.
    Unsettled(Key),
}

/// Where the rows after a full page of `keys` start.
fn rest<'a>(mut keys: impl Iterator<Item = &'a Key>) -> Option<Key> {
    keys.nth(ROWS - 1).map(|last| last.clone().bytes(&[0]))
}

impl Tables<'_> {
    pub(crate) fn diff(self, diff::Between { old, new, from }: diff::Between) -> Result<Page> {
        if old >= new {
            return Err(Error::invalid("the old snapshot must be the earlier one"));
        }
        // An MDT that was added later has neither, or only the new one.
        let Some(kept) = self.kept(new)? else { return Ok(Page::default()) };
        let first_new = self.kept(old)?.map_or(Fid::ROOT, |kept| kept.next_file);
        let saved_before = |snapshot: Epoch| {
            let earlier =
                self.all_kept()?.into_iter().map(|(epoch, _)| epoch).rfind(|epoch| *epoch < snapshot);
            Result::<_>::Ok(match earlier.filter(|earlier| *earlier >= old) {
                Some(earlier) => Stage::Saved(earlier, saved_for(earlier)),
                None => Stage::NewNames(Key::new(NAMES).fid(first_new)),
            })
        };
        let mut differences = Vec::new();
        let next = match if from.is_empty() { saved_before(new)? } else { decode(&from)? } {
            Stage::Saved(snapshot, from) => {
                let rows = self.0.scan::<()>(from..saved_for(snapshot).and_extensions().end, ROWS)?;
                for (key, ()) in &rows {
                    differences.extend(self.compare(&split(key)?.1, old, new)?);
                }
                let more = rest(rows.iter().map(|(key, ())| key));
                Some(more.map_or_else(|| saved_before(snapshot), |from| Ok(Stage::Saved(snapshot, from)))?)
            }
            Stage::NewNames(from) => {
                let rows = self.scan_in::<()>(from..Key::new(NAMES).fid(kept.next_file), ROWS, new)?;
                for (key, ()) in &rows {
                    differences.extend(self.compare(key, old, new)?);
                }
                let is_listed =
                    self.0.get::<Epoch>(&Key::new(UNSETTLED_AFTER))?.is_some_and(|last| last < new);
                let unsettled = Stage::Unsettled(Key::new(if is_listed { UNSETTLED } else { INODES }));
                Some(rest(rows.iter().map(|(key, ())| key)).map_or(unsettled, Stage::NewNames))
            }
            Stage::Unsettled(from) => {
                let end = Key::new(from.table()).fid(first_new);
                let rows = self.scan_in::<()>(from..end, ROWS, new)?;
                for (key, ()) in &rows {
                    differences.extend(self.compare_inode(key.fields().fid()?, old, new)?);
                }
                rest(rows.iter().map(|(key, ())| key)).map(Stage::Unsettled)
            }
        };
        Ok(Page { differences, next: next.map(|next| encode(&next)) })
    }

    /// Any other row changes with its inode, or with a name.
    fn compare(self, row: &Key, old: Epoch, new: Epoch) -> Result<Option<Difference>> {
        match row.table() {
            INODES => self.compare_inode(row.fields().fid()?, old, new),
            NAMES => {
                let at = name_in(row.fields())?;
                let child_in = |snapshot| {
                    let at = Name { parent: at.parent.at(snapshot), ..at.clone() };
                    let entry = if self.may_hold(at.parent)? { self.entry(&at)? } else { None };
                    Result::<_>::Ok(entry.map(|entry| Child { fid: entry.child.fid.live(), ..entry.child }))
                };
                let old = child_in(old)?;
                let new = child_in(new)?;
                Ok((old != new).then_some(Difference::Entry { at, old, new }))
            }
            _ => Ok(None),
        }
    }

    fn compare_inode(self, fid: Fid, old: Epoch, new: Epoch) -> Result<Option<Difference>> {
        let (Some(mut before), Some(after)) = (self.find(fid.at(old))?, self.find(fid.at(new))?) else {
            return Ok(None);
        };
        before.attr.fid = after.attr.fid;
        if before.attr == after.attr
            && before.stat() == after.stat()
            && after.write_state() == WriteState::Clear
        {
            return Ok(None);
        }
        let name = match &self.links(after.attr.fid, None, 2)?[..] {
            [only] if fid != Fid::ROOT => Some(Name { parent: only.parent.live(), ..only.clone() }),
            _ => None,
        };
        Ok(Some(Difference::Inode { fid: after.whole().live(), name }))
    }
}
