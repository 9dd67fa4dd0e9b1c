//! What absent sessions had open and locked when they were suspended. No I/O.
//!
//! It is in nobody's way. It tells whom another session's write or lock overtakes, and keeps unlinked files.

use std::collections::{BTreeMap, BTreeSet};

use sheen_proto::capability::Access;
use sheen_proto::lock::{Lock, Table};
use sheen_proto::{Fid, SessionId};

use super::leases::Opener;

/// The most forfeits that are stored for sessions whose files are unknown. Beyond that those are evicted.
const MAX_GUESSES: usize = 1 << 16;

/// One file of an absent session.
struct Parked {
    opener: Opener,
    locks: Table<SessionId>,
}

#[derive(Default)]
pub(crate) struct Absences {
    parked: BTreeMap<Fid, BTreeMap<SessionId, Parked>>,
    files: BTreeMap<SessionId, BTreeSet<Fid>>,
    /// Those that were away when this MDS started. They may have any file that existed then.
    unknown: BTreeSet<SessionId>,
    /// The first FID that did not, and the orphans that were open then.
    first_new: Option<Fid>,
    old_orphans: BTreeSet<Fid>,
    /// How many forfeits have been stored for the unknown ones.
    guesses: usize,
}

impl Absences {
    pub(crate) fn start(first_new: Fid, old_orphans: BTreeSet<Fid>) -> Self {
        Self { first_new: Some(first_new), old_orphans, ..Self::default() }
    }

    pub(crate) fn park(&mut self, session: SessionId, fid: Fid, opener: Opener, held: Vec<Lock>) {
        let mut locks = Table::default();
        held.into_iter().for_each(|lock| locks.set(session, lock));
        self.parked.entry(fid).or_default().insert(session, Parked { opener, locks });
        self.files.entry(session).or_default().insert(fid);
    }

    pub(crate) fn add_unknown(&mut self, session: SessionId) {
        self.unknown.insert(session);
    }

    /// A forfeit of the file is being stored for `session`.
    pub(crate) fn note_forfeit(&mut self, session: SessionId, fid: Fid) {
        self.guesses += usize::from(self.opener(fid, session).is_none());
    }

    /// The sessions to evict, because too many forfeits have been stored for them.
    pub(crate) fn take_too_costly(&mut self) -> Vec<SessionId> {
        if self.guesses <= MAX_GUESSES {
            return Vec::new();
        }
        self.guesses = 0;
        self.unknown.iter().copied().collect()
    }

    /// The session has resumed, or ended.
    pub(crate) fn remove(&mut self, session: SessionId) {
        for fid in self.files.remove(&session).into_iter().flatten() {
            self.parked.entry(fid).or_default().remove(&session);
            self.parked.extract_if(fid..=fid, |_, sessions| sessions.is_empty()).count();
        }
        self.unknown.remove(&session);
    }

    /// After the grace period no further session can become unknown.
    pub(crate) fn release_old_orphans(&mut self) {
        if self.unknown.is_empty() {
            self.old_orphans.clear();
        }
    }

    pub(crate) fn opener(&self, fid: Fid, session: SessionId) -> Option<Opener> {
        Some(self.parked.get(&fid)?.get(&session)?.opener)
    }

    pub(crate) fn is_unknown(&self, session: SessionId) -> bool {
        self.unknown.contains(&session)
    }

    /// Whether `session` is absent, and may have had the file open.
    pub(crate) fn may_have(&self, session: SessionId, fid: Fid) -> bool {
        self.opener(fid, session).is_some() || (self.is_unknown(session) && self.is_old(fid))
    }

    fn is_old(&self, fid: Fid) -> bool {
        self.first_new.is_some_and(|first| fid < first)
    }

    /// Whether an absent session may have this orphan open.
    pub(crate) fn keeps(&self, orphan: Fid) -> bool {
        self.parked.contains_key(&orphan) || (!self.unknown.is_empty() && self.old_orphans.contains(&orphan))
    }

    /// The sessions that may have the file open for writing.
    pub(crate) fn writers(&self, fid: Fid) -> BTreeSet<SessionId> {
        self.matching(fid, |parked| parked.opener.access == Access::Write)
    }

    /// The sessions that may have a lock that conflicts with this one of `taker`.
    pub(crate) fn lockers(&self, fid: Fid, taker: SessionId, lock: Lock) -> BTreeSet<SessionId> {
        self.matching(fid, |parked| parked.locks.conflicts(taker, lock).next().is_some())
    }

    fn matching(&self, fid: Fid, wanted: impl Fn(&Parked) -> bool) -> BTreeSet<SessionId> {
        let known = self.parked.get(&fid).into_iter().flatten().filter(|(_, parked)| wanted(parked));
        let is_old = self.is_old(fid);
        known.map(|(session, _)| session).chain(self.unknown.iter().filter(|_| is_old)).copied().collect()
    }
}

#[cfg(test)]
mod tests {
    use sheen_proto::lock::{LockMode, LockOwner};
    use sheen_proto::{FidSequences, MdtIndex};

    use super::*;

    #[test]
    fn a_known_session_is_overtaken_only_where_it_was_and_an_unknown_one_in_any_old_file() {
        let old = Fid::first_file(MdtIndex(0));
        let new = Fid { oid: old.oid + 1, ..old };
        let [known, unknown, other] = [1, 2, 3].map(SessionId);
        let lock = |mode| Lock::new(LockOwner::Record(7), mode);
        let mut absences = Absences::start(new, [old].into());
        absences.park(known, new, Opener::NEW, vec![lock(LockMode::Shared)]);
        assert_eq!([absences.keeps(old), absences.keeps(new)], [false, true]);
        absences.add_unknown(unknown);
        assert!(absences.keeps(old));
        assert_eq!([absences.writers(old), absences.writers(new)], [[unknown].into(), [].into()]);
        assert_eq!(absences.lockers(new, other, lock(LockMode::Shared)), [].into());
        assert_eq!(absences.lockers(new, other, lock(LockMode::Exclusive)), [known].into());
        [known, unknown].into_iter().for_each(|session| absences.remove(session));
        assert!(!absences.keeps(old) && !absences.keeps(new) && absences.writers(old).is_empty());
    }
}
