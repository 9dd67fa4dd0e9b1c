//! Who has each file open, and under which lease. Decisions only: the caller carries out recalls.

use std::collections::{BTreeMap, BTreeSet};

use sheen_proto::capability::Access;
use sheen_proto::mds::{Lease, OpenIntent};
use sheen_proto::{Fid, SessionId};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Opener {
    pub(super) access: Access,
    pub(super) lease: Lease,
    /// Whether its kernel keeps pages of the file.
    pub(super) paged: bool,
    /// Whether it alone may keep them, among the writers.
    pub(super) page_token: bool,
    /// Whether some of them may be from a time when it held the exclusive lease.
    pub(super) was_exclusive: bool,
    /// Whether another session has had the file open for writing too, since its last grant without one.
    pub(super) shared: bool,
    /// If it has reopened the file after a suspension, whether that was contended.
    pub(super) reopened: Option<bool>,
    /// Whether it had opened the file from its cache.
    pub(super) adopted: bool,
    /// The number of the latest request that opened or locked it. A close or a lock with a lower one is a late copy.
    pub(super) latest: u64,
}

impl Opener {
    /// An opener that has been given nothing yet.
    pub(super) const NEW: Self = Self {
        access: Access::Read,
        lease: Lease::None,
        paged: false,
        page_token: false,
        was_exclusive: false,
        shared: false,
        reopened: None,
        adopted: false,
        latest: 0,
    };

    pub(super) fn writes(self) -> bool {
        self.access == Access::Write
    }
}

#[derive(Default)]
pub(super) struct Leases {
    openers: BTreeMap<Fid, BTreeMap<SessionId, Opener>>,
    files: BTreeMap<SessionId, BTreeSet<Fid>>,
    announced: BTreeMap<Fid, Announcement>,
}

/// A layout generation, and a size that every mount with the file open has been told of in it.
pub(super) type Announcement = (Option<u32>, u64);

impl Leases {
    pub(super) fn of(&self, fid: Fid) -> impl Iterator<Item = (SessionId, Opener)> {
        self.openers.get(&fid).into_iter().flatten().map(|(session, opener)| (*session, *opener))
    }

    pub(super) fn opener(&self, fid: Fid, session: SessionId) -> Option<Opener> {
        self.openers.get(&fid)?.get(&session).copied()
    }

    pub(super) fn is_open(&self, fid: Fid) -> bool {
        self.openers.contains_key(&fid)
    }

    pub(super) fn open_files(&self) -> usize {
        self.openers.len()
    }

    pub(super) fn files_of(&self, session: SessionId) -> usize {
        self.files.get(&session).map_or(0, BTreeSet::len)
    }

    pub(super) fn has_writer(&self, fid: Fid) -> bool {
        self.of(fid).any(|(_, opener)| opener.access == Access::Write)
    }

    pub(super) fn has_other_writer(&self, fid: Fid, session: SessionId) -> bool {
        self.of(fid).any(|(other, opener)| other != session && opener.writes())
    }

    pub(super) fn announced(&self, fid: Fid) -> Announcement {
        self.announced.get(&fid).copied().unwrap_or_default()
    }

    pub(super) fn announce(&mut self, fid: Fid, announcement: Announcement) {
        if self.is_open(fid) {
            self.announced.insert(fid, announcement);
        }
    }

    /// A small file has no generation to show that it has been cut.
    pub(super) fn forget_announcement(&mut self, fid: Fid) {
        self.announced.remove(&fid);
    }

    /// Whether `session` writes to a file that others can change without recalling anything from it.
    pub(super) fn shares_writing(&self, session: SessionId) -> bool {
        let mut openers =
            self.files.get(&session).into_iter().flatten().filter_map(|fid| self.opener(*fid, session));
        openers.any(|opener| opener.access == Access::Write && opener.lease != Lease::Exclusive)
    }

    pub(super) fn holders(&self, fid: Fid, wanted: impl Fn(Lease) -> bool) -> Vec<SessionId> {
        self.of(fid).filter(|(_, opener)| wanted(opener.lease)).map(|(session, _)| session).collect()
    }

    /// Sets or removes an opener.
    pub(super) fn set(&mut self, fid: Fid, session: SessionId, opener: Option<Opener>) {
        let openers = self.openers.entry(fid).or_default();
        let files = self.files.entry(session).or_default();
        if let Some(opener) = opener {
            openers.insert(session, opener);
            files.insert(fid);
            return;
        }
        openers.remove(&session);
        files.remove(&fid);
        if openers.is_empty() {
            self.openers.remove(&fid);
            self.announced.remove(&fid);
        }
        if files.is_empty() {
            self.files.remove(&session);
        }
    }

    /// Changes the opener, if `session` still has the file open.
    pub(super) fn update(
        &mut self,
        fid: Fid,
        session: SessionId,
        change: impl FnOnce(&mut Opener),
    ) -> Option<()> {
        self.openers.get_mut(&fid)?.get_mut(&session).map(change)
    }

    pub(super) fn set_lease(&mut self, fid: Fid, session: SessionId, lease: Lease) {
        self.update(fid, session, |opener| {
            opener.lease = lease;
            opener.was_exclusive |= lease == Lease::Exclusive;
        });
    }

    /// Notes whether the file has several writers, as one of them is granted a lease.
    pub(super) fn note_sharing(&mut self, fid: Fid, writer: SessionId) {
        let shared = self.has_other_writer(fid, writer);
        let openers = self.openers.get_mut(&fid).into_iter().flat_map(BTreeMap::values_mut);
        openers.filter(|opener| opener.writes()).for_each(|opener| opener.shared = shared);
    }

    /// Lowers `session`'s access to `keep`, and its lease to what a reader may hold.
    pub(super) fn close(&mut self, fid: Fid, session: SessionId, keep: Option<Access>) {
        let kept = self.opener(fid, session).zip(keep).map(|(opener, keep)| match keep {
            Access::Read => Opener { access: keep, lease: opener.lease.for_reading(), ..opener },
            Access::Write => opener,
        });
        self.set(fid, session, kept);
    }

    /// Closes everything that `session` has open, and returns how it had each file.
    pub(super) fn drop_session(&mut self, session: SessionId) -> Vec<(Fid, Opener)> {
        let files = self.files.get(&session).into_iter().flatten();
        let open: Vec<_> = files.filter_map(|fid| Some((*fid, self.opener(*fid, session)?))).collect();
        open.iter().for_each(|(fid, _)| self.set(*fid, session, None));
        open
    }

    /// The lease for `session`, which is among the openers, and whose leases must go first.
    pub(super) fn plan(
        &self,
        fid: Fid,
        session: SessionId,
        intent: OpenIntent,
        relaxed: bool,
    ) -> (Lease, Vec<SessionId>) {
        if !self.has_writer(fid) {
            return (Lease::Shared, Vec::new());
        }
        if self.of(fid).all(|(other, _)| other == session) {
            return (Lease::Exclusive, Vec::new());
        }
        let appending = self.opener(fid, session).is_some_and(|opener| opener.lease == Lease::Append);
        let takes_turn = intent == OpenIntent::Append && !appending;
        let writes = self.opener(fid, session).is_some_and(|opener| opener.access == Access::Write);
        let in_the_way = |&(other, opener): &(SessionId, Opener)| {
            // An appender that was the only writer has to learn that it no longer is.
            let has_news = writes && other != session && !opener.shared;
            opener.lease.caches() || (opener.lease == Lease::Append && (takes_turn || has_news))
        };
        let recalled = self.of(fid).filter(in_the_way).map(|(holder, _)| holder).collect();
        match (appending || takes_turn, relaxed && writes) {
            (true, _) => (Lease::Append, recalled),
            (_, true) => (Lease::Relaxed, recalled),
            _ => (Lease::None, recalled),
        }
    }
}

#[cfg(test)]
mod tests {
    use sheen_hw::Env;

    use super::*;

    #[tokio::test]
    async fn no_order_of_opens_and_closes_leaves_conflicting_leases() {
        let env = Env::simulated(1);
        let mut leases = Leases::default();
        let fid = Fid::ROOT;
        let mut seen = Vec::new();
        for _ in 0..20_000 {
            let session = SessionId(env.below(3).into());
            match env.random::<u8>() % 8 {
                0 => leases.close(fid, session, Some(Access::Read)),
                1..5 => leases.close(fid, session, None),
                choice => {
                    let intent =
                        [OpenIntent::Read, OpenIntent::Write, OpenIntent::Append][usize::from(choice - 5)];
                    let before = leases.opener(fid, session).unwrap_or(Opener::NEW);
                    leases.set(
                        fid,
                        session,
                        Some(Opener { access: before.access.max(intent.access()), ..before }),
                    );
                    let (lease, recalled) = leases.plan(fid, session, intent, env.random());
                    assert!(lease.caches() || !before.lease.caches() || recalled.contains(&session));
                    recalled.into_iter().for_each(|holder| leases.set_lease(fid, holder, Lease::None));
                    leases.set_lease(fid, session, lease);
                    seen.push(lease);
                }
            }
            let count = |wanted| leases.holders(fid, |lease| lease == wanted).len();
            assert!(count(Lease::Exclusive) == 0 || leases.of(fid).count() == 1);
            assert!(count(Lease::Shared) == 0 || !leases.has_writer(fid));
            assert!(count(Lease::Append) <= 1);
        }
        assert!(
            [Lease::None, Lease::Append, Lease::Relaxed, Lease::Shared, Lease::Exclusive]
                .iter()
                .all(|lease| seen.contains(lease))
        );
    }
}
