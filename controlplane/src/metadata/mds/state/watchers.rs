//! Which sessions may have cached which inodes and names.
//!
//! No session begins to watch an inode while another's change of it is under way.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use sheen_proto::{Fid, SessionId};
use tokio::time::Instant;

/// A session that watches more inodes, or more than its share of them all, must forget everything.
const MAX_PER_SESSION: usize = 1 << 17;
const MAX_WATCHES: usize = 1 << 20;
/// A directory that was changed under a watcher is not watched for this long, so that clients who
/// all make files in it do not pay a notice for each.
const REST: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(crate) struct Watchers {
    by_inode: BTreeSet<(Fid, SessionId)>,
    by_session: BTreeMap<SessionId, BTreeSet<Fid>>,
    /// For each change under way, the session that needs no notice of it.
    changing: BTreeMap<Fid, Vec<Option<SessionId>>>,
    /// Sessions that are forgetting everything.
    emptying: BTreeSet<SessionId>,
    resting: BTreeSet<Fid>,
    rest_ends: VecDeque<(Instant, Fid)>,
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
        while let Some((_, rested)) = self.rest_ends.pop_front_if(|(end, _)| *end <= now) {
            self.resting.remove(&rested);
        }
        let allowed = self.changing.get(&fid).into_iter().flatten().all(|aware| *aware == Some(session))
            && !self.resting.contains(&fid)
            && !self.emptying.contains(&session);
        if allowed && self.by_inode.insert((fid, session)) {
            self.by_session.entry(session).or_default().insert(fid);
        }
        allowed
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
        if self.resting.insert(directory) {
            self.rest_ends.push_back((now + REST, directory));
        }
    }

    /// Whether the session has just become due to forget everything.
    pub(crate) fn overflows(&mut self, session: SessionId) -> bool {
        let share = MAX_PER_SESSION.min(MAX_WATCHES / self.by_session.len().max(1));
        self.by_session.get(&session).is_some_and(|fids| fids.len() > share) && self.emptying.insert(session)
    }

    pub(crate) fn drop_session(&mut self, session: SessionId) {
        for fid in self.by_session.remove(&session).into_iter().flatten() {
            self.by_inode.remove(&(fid, session));
        }
        self.emptying.remove(&session);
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
