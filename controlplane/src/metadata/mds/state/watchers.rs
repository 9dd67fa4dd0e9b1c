//! Which sessions may have cached which inodes and names.
//!
//! No session begins to watch an inode while another's change of it is under way.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use sheen_proto::{Fid, SessionId};
use tokio::time::Instant;

use super::rests::Rests;

/// A session that watches more inodes must forget an eighth, the oldest. So must the one that watches most, when all watch more.
const MAX_PER_SESSION: usize = 1 << 17;
const MAX_WATCHES: usize = 1 << 20;
/// A directory that was changed under a watcher is not watched for this long, so that clients who
/// all make files in it do not pay a notice for each.
const REST: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(crate) struct Watchers {
    by_inode: BTreeSet<(Fid, SessionId)>,
    /// Each with when the session was last told of it. It leaves out those that are being evicted.
    by_session: BTreeMap<SessionId, BTreeMap<Fid, u64>>,
    clock: u64,
    /// For each change under way, the session that needs no notice of it.
    changing: BTreeMap<Fid, Vec<Option<SessionId>>>,
    evicting: BTreeSet<(SessionId, Fid)>,
    /// How many evictions each session has yet to answer.
    evictions: BTreeMap<SessionId, usize>,
    rests: Rests,
}

impl Watchers {
    pub(crate) fn count(&self) -> usize {
        self.by_inode.len()
    }

    pub(crate) fn watches(&self, fid: Fid, session: SessionId) -> bool {
        self.by_inode.contains(&(fid, session))
    }

    fn of(&self, fid: Fid) -> Vec<SessionId> {
        self.by_inode
            .range((fid, SessionId(0))..=(fid, SessionId(u128::MAX)))
            .map(|(_, session)| *session)
            .collect()
    }

    /// Returns whether the session may watch the inode, which it then does.
    pub(crate) fn add(&mut self, fid: Fid, session: SessionId, now: Instant) -> bool {
        let allowed = self.changing.get(&fid).into_iter().flatten().all(|aware| *aware == Some(session))
            && !self.rests.has(fid, now)
            && !self.evicting.contains(&(session, fid))
            && !self.is_behind(session);
        if allowed {
            self.add_new(fid, session);
        }
        allowed
    }

    /// The session has made the inode, and has it cached already.
    pub(crate) fn add_new(&mut self, fid: Fid, session: SessionId) {
        self.clock += 1;
        self.by_inode.insert((fid, session));
        self.by_session.entry(session).or_default().insert(fid, self.clock);
    }

    /// Whether the session has yet to forget what was evicted before its room filled up again.
    pub(crate) fn is_behind(&self, session: SessionId) -> bool {
        self.evictions.get(&session).is_some_and(|under_way| *under_way > 1)
    }

    pub(crate) fn remove(&mut self, fid: Fid, session: SessionId) {
        self.by_inode.remove(&(fid, session));
        self.by_session.get_mut(&session).map(|fids| fids.remove(&fid));
    }

    /// Returns the watchers that must forget the inode first: all but the one that is `aware` of the change.
    pub(crate) fn begin_change(&mut self, fid: Fid, aware: Option<SessionId>) -> Vec<SessionId> {
        self.changing.entry(fid).or_default().push(aware);
        self.of(fid).into_iter().filter(|session| Some(*session) != aware).collect()
    }

    pub(crate) fn end_change(&mut self, fid: Fid, aware: Option<SessionId>) {
        let changes = self.changing.get_mut(&fid).expect("noted when it began");
        changes.iter().position(|other| *other == aware).map(|at| changes.swap_remove(at));
        if changes.is_empty() {
            self.changing.remove(&fid);
        }
    }

    /// Lets nobody watch `directory` for a while.
    pub(crate) fn rest(&mut self, directory: Fid, now: Instant) {
        self.rests.begin(directory, now + REST);
    }

    pub(crate) fn end_rest(&mut self, directory: Fid) {
        self.rests.cut_short(directory);
    }

    /// After `session` has begun to watch an inode: who must forget which, if there are too many now.
    pub(crate) fn begin_eviction(&mut self, session: SessionId) -> Option<(SessionId, Vec<Fid>)> {
        let staying = self.by_inode.len().saturating_sub(self.evicting.len());
        let (&session, watched) = match self.by_session.get_key_value(&session)? {
            own @ (_, watched) if watched.len() > MAX_PER_SESSION => own,
            _ if staying > MAX_WATCHES => self.by_session.iter().max_by_key(|(_, watched)| watched.len())?,
            _ => return None,
        };
        let mut by_age = Vec::from_iter(watched.iter().map(|(fid, told)| (*told, *fid)));
        by_age.sort_unstable();
        let oldest = Vec::from_iter(by_age[..by_age.len().div_ceil(8)].iter().map(|(_, fid)| *fid));
        for &fid in &oldest {
            self.by_session.entry(session).or_default().remove(&fid);
            self.evicting.insert((session, fid));
        }
        *self.evictions.entry(session).or_default() += 1;
        Some((session, oldest))
    }

    /// The session has forgotten those, or has lost its leases.
    pub(crate) fn end_eviction(&mut self, session: SessionId, inodes: &[Fid]) {
        for &fid in inodes {
            self.evicting.remove(&(session, fid));
            self.remove(fid, session);
        }
        self.evictions.entry(session).and_modify(|under_way| *under_way -= 1);
        self.evictions.extract_if(session..=session, |_, under_way| *under_way == 0).count();
    }

    pub(crate) fn drop_session(&mut self, session: SessionId) {
        for fid in self.by_session.remove(&session).into_iter().flat_map(BTreeMap::into_keys) {
            self.by_inode.remove(&(fid, session));
        }
    }

    /// The inode has lost its last name, and everyone has forgotten it.
    pub(crate) fn drop_inode(&mut self, fid: Fid) {
        self.of(fid).into_iter().for_each(|session| self.remove(fid, session));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_busy_session_forgets_only_its_oldest_inodes_and_nobody_else_forgets_any() {
        let mut watchers = Watchers::default();
        let now = Instant::now();
        let [busy, other] = [1, 2].map(SessionId);
        let fid = |oid| Fid { oid, ..Fid::ROOT };
        let last = u32::try_from(MAX_PER_SESSION).unwrap();
        assert!(watchers.add(fid(1), other, now));
        for oid in (0..last).chain([0]) {
            assert!(watchers.add(fid(oid), busy, now) && watchers.begin_eviction(busy).is_none());
        }
        assert!(watchers.add(fid(last), busy, now));
        let (session, oldest) = watchers.begin_eviction(busy).unwrap();
        assert_eq!((session, &oldest), (busy, &Vec::from_iter((1..=last / 8 + 1).map(fid))));
        assert!(
            watchers.watches(fid(1), busy)
                && !watchers.add(fid(1), busy, now)
                && watchers.add(fid(0), busy, now)
        );
        watchers.end_eviction(busy, &oldest);
        assert!(
            !watchers.watches(fid(1), busy)
                && watchers.watches(fid(1), other)
                && watchers.add(fid(1), busy, now)
        );
    }

    #[test]
    fn only_the_changer_may_watch_during_a_change_and_a_directory_then_rests() {
        let mut watchers = Watchers::default();
        let now = Instant::now();
        let [changer, other] = [1, 2].map(SessionId);
        assert!(watchers.add(Fid::ROOT, changer, now));
        assert!(watchers.begin_change(Fid::ROOT, Some(changer)).is_empty());
        assert!(watchers.add(Fid::ROOT, changer, now) && !watchers.add(Fid::ROOT, other, now));
        watchers.end_change(Fid::ROOT, Some(changer));
        assert!(watchers.add(Fid::ROOT, other, now));
        assert_eq!(watchers.begin_change(Fid::ROOT, Some(changer)), [other]);
        watchers.rest(Fid::ROOT, now);
        watchers.end_change(Fid::ROOT, Some(changer));
        assert!(!watchers.add(Fid::ROOT, other, now) && watchers.add(Fid::ROOT, other, now + REST));
    }
}
