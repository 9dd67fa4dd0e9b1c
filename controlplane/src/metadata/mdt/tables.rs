//! The rows of an MDT, and typed access to them. What is read of a FID in a snapshot is as that has it, with its FIDs.

use std::ops::Range;

use sheen_proto::inode::{Child, DirEntry, FileKind};
use sheen_proto::layout::StripeSpec;
use sheen_proto::mds::{Name, Outcomes};
use sheen_proto::recovery::Missed;
use sheen_proto::small::Contents;
use sheen_proto::{Epoch, Error, Fid, OstIndex, RequestId, Result, SessionId, encode};
use sheen_volume::{Fields, Key};

use super::inode::{Inode, WriteState};
use super::rows::{
    Answer, Counters, Entry, FidRange, Forfeit, Listed, MissedRow, Quiescence, RootDefault, SessionRow,
    Suspensions,
};
use crate::raft::Rows;

/// One row: [`Counters`].
const COUNTERS: u8 = b'n';
/// FID → [`Inode`].
pub(crate) const INODES: u8 = b'i';
/// FID → the data of a small file that has any.
pub(crate) const CONTENTS: u8 = b'c';
/// Shard, name → [`Entry`].
pub(crate) const NAMES: u8 = b'd';
/// Shard, cursor → [`Listed`]: the same entries in the order of a listing.
pub(crate) const LISTING: u8 = b'e';
/// FID, shard, name: the linkEA.
pub(crate) const LINKS: u8 = b'l';
/// FID, name → the value of an extended attribute.
pub(crate) const XATTRS: u8 = b'x';
/// FID: files that have lost their last name, and whose objects may still exist.
pub(crate) const ORPHANS: u8 = b'o';
/// FID: the orphans that somebody has kept open. After a restart they wait for the sessions that are absent.
pub(crate) const OPEN_ORPHANS: u8 = b'b';
/// FID: files whose truncate has not reached every object.
pub(crate) const TRUNCATES: u8 = b't';
/// FID: files whose write state is not clear. Their data can change while their inodes do not.
pub(crate) const UNSETTLED: u8 = b'j';
/// One row: the last snapshot that is older than that table.
pub(super) const UNSETTLED_AFTER: u8 = b'q';
/// OST, object → what was [`Missed`] of it, until all replicas of the OST are in sync again.
pub(crate) const MISSED: u8 = b'm';
/// One row, once the MDT has been recovered: its [`Doubts`](super::survivor::Doubts).
pub(super) const DOUBTS: u8 = b'V';
/// First object → [`Spare`](super::rows::Spare).
pub(crate) const SPARES: u8 = b'p';
/// Serial → [`TransactionIntent`](super::TransactionIntent).
pub(crate) const INTENTS: u8 = b'w';
/// Serial → [`Decision`](super::Decision).
pub(crate) const DECISIONS: u8 = b'y';
/// One row, on the MDTs without the root: [`RootDefault`].
pub(super) const ROOT_DEFAULT: u8 = b'r';
/// Session → [`SessionRow`].
pub(crate) const SESSIONS: u8 = b's';
/// Session, request number → [`Answer`].
const ANSWERS: u8 = b'a';
/// Session → [`Suspensions`], once it has had any.
const SUSPENSIONS: u8 = b'u';
/// Session, FID → the [`Forfeit`] of a session that has yet to resume.
const FORFEITS: u8 = b'v';
/// Session → the [`FidRange`] that its log has yet to use.
pub(super) const FID_RANGES: u8 = b'F';
/// One row: the latest [`Quiescence`].
pub(super) const QUIESCENCE: u8 = b'Q';
/// The identity that a session had towards the OSTs before a suspension, until they all refuse it.
pub(crate) const FENCES: u8 = b'z';

/// What the capabilities of `session` name it. Each suspension fences one identity and begins another.
pub(crate) fn data_identity(session: SessionId, suspensions: u32) -> SessionId {
    let hash = blake3::derive_key("sheen 2 data identity", &encode(&(session, suspensions)));
    SessionId(u128::from_le_bytes(*hash.first_chunk().expect("32 bytes")))
}

pub(super) fn suspensions_key(session: SessionId) -> Key {
    Key::new(SUSPENSIONS).u128(session.0)
}

pub(super) fn forfeit_key(session: SessionId, fid: Fid) -> Key {
    Key::new(FORFEITS).u128(session.0).fid(fid)
}

pub(crate) fn missed_of(ost: OstIndex) -> Key {
    Key::new(MISSED).u64(ost.0.into())
}

pub(super) fn xattr_key(fid: Fid, name: &[u8]) -> Key {
    Key::new(XATTRS).fid(fid.live()).bytes(name)
}

pub(super) fn name_key(at: &Name) -> Key {
    Key::new(NAMES).fid(at.parent.live()).bytes(&at.name)
}

pub(super) fn listing_key(shard: Fid, cursor: u64) -> Key {
    Key::new(LISTING).fid(shard.live()).u64(cursor)
}

/// The FID that has the linkEA of `fid`, and the snapshot to read it in. A snapshot's root has a live one of its own.
fn links_of(fid: Fid) -> (Fid, Epoch) {
    if fid.live() == Fid::ROOT { (fid, Epoch(0)) } else { (fid.live(), Epoch(fid.ver)) }
}

pub(super) fn link_key(fid: Fid, at: &Name) -> Key {
    Key::new(LINKS).fid(links_of(fid).0).fid(at.parent.live()).bytes(&at.name)
}

/// What an entry of `shard` leads to.
fn child_of(shard: Fid, child: Child) -> Child {
    Child { fid: Fid { ver: child.fid.ver.max(shard.ver), ..child.fid }, ..child }
}

pub(super) fn session_key(session: SessionId) -> Key {
    Key::new(SESSIONS).u128(session.0)
}

pub(super) fn answer_key(session: SessionId, number: u64) -> Key {
    Key::new(ANSWERS).u128(session.0).u64(number)
}

/// The name that a key ends with.
pub(crate) fn name_in(mut fields: Fields<'_>) -> Result<Name> {
    Ok(Name { parent: fields.fid()?, name: fields.rest() })
}

/// An MDT's rows.
#[derive(Clone, Copy)]
pub(crate) struct Tables<'a>(pub(crate) &'a Rows);

impl Tables<'_> {
    pub(crate) fn counters(self) -> Result<Option<Counters>> {
        self.0.get(&Key::new(COUNTERS))
    }

    pub(super) fn put_counters(self, counters: &Counters) {
        self.0.put(Key::new(COUNTERS), counters);
    }

    pub(super) fn count<T>(self, change: impl FnOnce(&mut Counters) -> T) -> Result<T> {
        let mut counters = self.counters()?.ok_or(Error::NotReady)?;
        let result = change(&mut counters);
        self.put_counters(&counters);
        Ok(result)
    }

    pub(crate) fn find(self, fid: Fid) -> Result<Option<Inode>> {
        if fid.ver > 0 && !self.may_hold(fid)? {
            return Ok(None);
        }
        let inode: Option<Inode> = self.get_in(&Key::new(INODES).fid(fid.live()), Epoch(fid.ver))?;
        Ok(match fid.snapshot() {
            Some(snapshot) => inode.map(|inode| inode.in_snapshot(snapshot)),
            None => inode,
        })
    }

    pub(crate) fn inode(self, fid: Fid) -> Result<Inode> {
        self.find(fid)?.ok_or(Error::Stale)
    }

    pub(super) fn put_inode(self, inode: &Inode) {
        let fid = inode.attr.fid;
        self.0.put(Key::new(INODES).fid(fid), inode);
        match inode.write_state() {
            WriteState::Clear if inode.layout().is_none() => {}
            WriteState::Clear => self.0.remove(Key::new(UNSETTLED).fid(fid)),
            _ => self.0.put(Key::new(UNSETTLED).fid(fid), &()),
        }
    }

    /// Format 1 has marked files that are not.
    pub(crate) fn is_listed_as_unsettled(self, fid: Fid) -> Result<bool> {
        Ok(self.0.get::<()>(&Key::new(UNSETTLED).fid(fid))?.is_some())
    }

    /// Up to `limit` objects of `ost` after `after`, with what was missed of them.
    pub(crate) fn missed(
        self,
        ost: OstIndex,
        after: Option<Fid>,
        limit: usize,
    ) -> Result<Vec<(Fid, Missed)>> {
        let all = missed_of(ost).and_extensions();
        let start = after.map_or(all.start, |after| missed_of(ost).fid(after).bytes(&[0]));
        let row = |(key, MissedRow(missed)): (Key, MissedRow)| {
            let mut fields = key.fields();
            Ok((fields.u64().and_then(|_| fields.fid())?, missed))
        };
        self.0.scan(start..all.end, limit)?.into_iter().map(row).collect()
    }

    /// Whatever data the FID has.
    pub(crate) fn stored_contents(self, fid: Fid) -> Result<Contents> {
        Ok(self.get_in(&Key::new(CONTENTS).fid(fid.live()), Epoch(fid.ver))?.unwrap_or_default())
    }

    /// A small file's data.
    pub(crate) fn contents(self, Inode { attr, .. }: &Inode) -> Result<Contents> {
        let contents = if attr.size == 0 { Contents::default() } else { self.stored_contents(attr.fid)? };
        let whole = contents.data().len() as u64 == attr.size;
        whole.then_some(contents).ok_or_else(|| Error::Corrupt(format!("in the size of {}", attr.fid)))
    }

    pub(crate) fn xattr(self, inode: &Inode, name: &[u8]) -> Result<Option<Vec<u8>>> {
        let fid = inode.attr.fid;
        if inode.xattr_bytes.0 == 0 { Ok(None) } else { self.get_in(&xattr_key(fid, name), Epoch(fid.ver)) }
    }

    pub(crate) fn xattr_names(self, inode: &Inode) -> Result<Vec<Vec<u8>>> {
        let all = xattr_key(inode.attr.fid, b"").and_extensions();
        let limit = inode.xattr_bytes.0;
        self.scan_in::<()>(all, limit, Epoch(inode.attr.fid.ver))?
            .iter()
            .map(|(key, ())| Ok(name_in(key.fields())?.name))
            .collect()
    }

    pub(super) fn drop_orphan(self, fid: Fid) -> Result<()> {
        self.0.remove(Key::new(ORPHANS).fid(fid));
        if self.is_open_orphan(fid)? {
            self.0.remove(Key::new(OPEN_ORPHANS).fid(fid));
        }
        Ok(())
    }

    pub(crate) fn is_open_orphan(self, fid: Fid) -> Result<bool> {
        Ok(self.0.get::<()>(&Key::new(OPEN_ORPHANS).fid(fid))?.is_some())
    }

    pub(super) fn remove_inode(self, fid: Fid) -> Result<()> {
        self.drop_orphan(fid)?;
        let Some(inode) = self.find(fid)? else { return Ok(()) };
        self.xattr_names(&inode)?.iter().for_each(|name| self.0.remove(xattr_key(fid, name)));
        let tables: &[u8] =
            if inode.small().is_some() { &[INODES, CONTENTS] } else { &[INODES, TRUNCATES, UNSETTLED] };
        tables.iter().for_each(|table| self.0.remove(Key::new(*table).fid(fid)));
        self.count(|counters| counters.inodes = counters.inodes.saturating_sub(1))
    }

    pub(crate) fn entry(self, at: &Name) -> Result<Option<Entry>> {
        if at.is_snapshots() {
            // No listing has it.
            return Ok(Some(Entry {
                child: Child { fid: Fid::SNAPSHOTS, kind: FileKind::Directory },
                cursor: 0,
            }));
        }
        let entry: Option<Entry> = self.get_in(&name_key(at), Epoch(at.parent.ver))?;
        Ok(entry.map(|entry| Entry { child: child_of(at.parent, entry.child), ..entry }))
    }

    pub(crate) fn listed(self, shard: Fid, cursor: u64) -> Result<Option<(Vec<u8>, Child)>> {
        Ok(self
            .get_in(&listing_key(shard, cursor), Epoch(shard.ver))?
            .map(|Listed { name, child }| (name, child_of(shard, child))))
    }

    /// Up to `limit` entries after `cursor`.
    pub(crate) fn listing(self, shard: Fid, cursor: u64, limit: usize) -> Result<Vec<DirEntry>> {
        let end = match shard.snapshot() {
            // This skips all that has been added since.
            Some(_) => listing_key(shard, self.inode(shard)?.directory()?.last_cursor.saturating_add(1)),
            None => Key::new(LISTING).fid(shard).and_extensions().end,
        };
        let rows =
            self.scan_in(listing_key(shard, cursor.saturating_add(1))..end, limit, Epoch(shard.ver))?;
        let entry = |(key, Listed { name, child }): (Key, Listed)| {
            let mut fields = key.fields();
            Ok(DirEntry::new(name, child_of(shard, child), fields.fid().and_then(|_| fields.u64())?))
        };
        rows.into_iter().map(entry).collect()
    }

    pub(crate) fn is_empty(self, shard: Fid) -> Result<bool> {
        Ok(self.0.scan::<()>(Key::new(NAMES).fid(shard).and_extensions(), 1)?.is_empty())
    }

    pub(crate) fn has_link(self, fid: Fid, at: &Name) -> Result<bool> {
        Ok(self.get_in::<()>(&link_key(fid, at), links_of(fid).1)?.is_some())
    }

    /// Up to `limit` names of the linkEA, after `after`.
    pub(crate) fn links(self, fid: Fid, after: Option<&Name>, limit: usize) -> Result<Vec<Name>> {
        let (holder, snapshot) = links_of(fid);
        let all = Key::new(LINKS).fid(holder).and_extensions();
        let start = after.map_or(all.start, |after| link_key(fid, after).bytes(&[1]));
        let name = |(key, ()): (Key, ())| {
            let mut fields = key.fields();
            fields.fid().and_then(|_| name_in(fields)).map(|at| Name { parent: at.parent.at(snapshot), ..at })
        };
        self.scan_in(start..all.end, limit, snapshot)?.into_iter().map(name).collect()
    }

    /// The FIDs after `after` in a table whose keys are FIDs.
    pub(crate) fn fids(self, table: u8, after: Option<Fid>, limit: usize) -> Result<Vec<Fid>> {
        let all = Key::new(table).and_extensions();
        let start = after.map_or(all.start, |after| Key::new(table).fid(after).bytes(&[0]));
        self.0.scan::<()>(start..all.end, limit)?.iter().map(|(key, ())| key.fields().fid()).collect()
    }

    /// The root's default layout, unless this MDT has yet to learn it.
    pub(crate) fn root_default(self) -> Result<Option<StripeSpec>> {
        match self.0.get::<RootDefault>(&Key::new(ROOT_DEFAULT))? {
            Some(copy) => Ok(Some(copy.spec)),
            None => self.find(Fid::ROOT)?.map(|root| Ok(root.directory()?.default.clone())).transpose(),
        }
    }

    pub(crate) fn suspensions(self, session: SessionId) -> Result<Suspensions> {
        Ok(self.0.get(&suspensions_key(session))?.unwrap_or_default())
    }

    pub(crate) fn fid_range(self, session: SessionId) -> Result<Option<Range<Fid>>> {
        Ok(self.0.get(&Key::new(FID_RANGES).u128(session.0))?.map(|FidRange(fids)| fids))
    }

    pub(super) fn put_fid_range(self, session: SessionId, fids: Range<Fid>) {
        self.0.put(Key::new(FID_RANGES).u128(session.0), &FidRange(fids));
    }

    pub(crate) fn quiescence(self) -> Result<Option<Quiescence>> {
        self.0.get(&Key::new(QUIESCENCE))
    }

    /// Runs `work`, which may apply effects, and then undoes those.
    pub(crate) fn rehearse<T>(self, work: impl FnOnce() -> T) -> T {
        let outcome = work();
        self.0.swap_staged(Default::default());
        outcome
    }

    pub(crate) fn forfeit(self, session: SessionId, fid: Fid) -> Result<Forfeit> {
        Ok(self.0.get(&forfeit_key(session, fid))?.unwrap_or_default())
    }

    pub(crate) fn forfeit_keys(self, session: SessionId) -> Result<Vec<Key>> {
        let rows = self.0.scan::<()>(Key::new(FORFEITS).u128(session.0).and_extensions(), usize::MAX)?;
        Ok(rows.into_iter().map(|(key, ())| key).collect())
    }

    /// The session's row, and the answer that request `id` has had. It fails if the request must not be made.
    pub(crate) fn answer(self, id: RequestId) -> Result<(SessionRow, Option<Outcomes>)> {
        let session = self.0.get::<SessionRow>(&session_key(id.session))?;
        let session = session.filter(|session| !session.evicted).ok_or(Error::Evicted)?;
        if id.number < session.floor.max(id.floor) {
            return Err(Error::invalid("the request's number is below its session's floor"));
        }
        Ok((session, self.0.get(&answer_key(id.session, id.number))?.map(|Answer(outcomes)| outcomes)))
    }
}
