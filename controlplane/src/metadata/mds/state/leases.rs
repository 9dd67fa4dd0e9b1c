//! Who has each file open, and under which lease. Decisions only: the caller carries out recalls.

use std::collections::{BTreeMap, BTreeSet};

use sheen_proto::capability::Access;
use sheen_proto::mds::{HeldFile, Lease, OpenIntent};
use sheen_proto::{Error, Fid, RequestId, Result, SessionId};

/// With more readers, one of them is hardly ever idle, and asking would cost the MDS too much.
const MAX_ASKED_ASIDE: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Opener {
    pub(crate) access: Access,
    pub(crate) lease: Lease,
    /// Whether its kernel keeps pages of the file.
    pub(crate) paged: bool,
    /// Whether it alone may keep them, among the writers.
    pub(crate) page_token: bool,
    /// Whether some of them may be from a time when it held the exclusive lease.
    pub(crate) was_exclusive: bool,
    /// Whether another session has the file open for writing too, or has had and left it `crossed`.
    pub(crate) shared: bool,
    /// Whether such a session may have changed the file, since this one's last grant without one.
    crossed: bool,
    /// If it has reopened the file after a suspension, whether that was contended.
    pub(crate) reopened: Option<bool>,
    /// Whether it had opened the file from its cache.
    pub(crate) adopted: bool,
    /// The number of the latest request that opened or locked it. A close or a lock with a lower one is a late copy.
    pub(crate) latest: u64,
}

impl Opener {
    /// An opener that has been given nothing yet.
    pub(crate) const NEW: Self = Self {
        access: Access::Read,
        lease: Lease::None,
        paged: false,
        page_token: false,
        was_exclusive: false,
        shared: false,
        crossed: false,
        reopened: None,
        adopted: false,
        latest: 0,
    };

    pub(crate) fn writes(self) -> bool {
        self.access == Access::Write
    }
}

#[derive(Default)]
pub(crate) struct Leases {
    openers: BTreeMap<Fid, BTreeMap<SessionId, Opener>>,
    files: BTreeMap<SessionId, BTreeSet<Fid>>,
    announced: BTreeMap<Fid, Announcement>,
}

/// A layout generation, and a size that every mount with the file open has been told of in it.
pub(crate) type Announcement = (Option<u32>, u64);

impl Leases {
    fn of(&self, fid: Fid) -> impl Iterator<Item = (SessionId, Opener)> {
        self.openers.get(&fid).into_iter().flatten().map(|(session, opener)| (*session, *opener))
    }

    pub(crate) fn opener(&self, fid: Fid, session: SessionId) -> Option<Opener> {
        self.openers.get(&fid)?.get(&session).copied()
    }

    pub(crate) fn is_open(&self, fid: Fid) -> bool {
        self.openers.contains_key(&fid)
    }

    pub(crate) fn open_files(&self) -> usize {
        self.openers.len()
    }

    pub(crate) fn files_of(&self, session: SessionId) -> usize {
        self.files.get(&session).map_or(0, BTreeSet::len)
    }

    pub(crate) fn has_writer(&self, fid: Fid) -> bool {
        self.of(fid).any(|(_, opener)| opener.access == Access::Write)
    }

    pub(crate) fn has_other_writer(&self, fid: Fid, session: SessionId) -> bool {
        self.of(fid).any(|(other, opener)| other != session && opener.writes())
    }

    /// The other readers, if `session` could have the exclusive lease once they are idle. A kernel with pages reads unseen.
    pub(crate) fn readers_to_ask_aside(&self, fid: Fid, session: SessionId) -> Vec<SessionId> {
        let others =
            || self.of(fid).filter(|(other, opener)| *other != session && opener.lease != Lease::Idle);
        let helps = self.opener(fid, session).is_some_and(Opener::writes)
            && others().nth(MAX_ASKED_ASIDE).is_none()
            && others().all(|(_, opener)| !opener.writes() && !opener.paged);
        if helps { others().map(|(reader, _)| reader).collect() } else { Vec::new() }
    }

    pub(crate) fn announced(&self, fid: Fid) -> Announcement {
        self.announced.get(&fid).copied().unwrap_or_default()
    }

    pub(crate) fn announce(&mut self, fid: Fid, announcement: Announcement) {
        if self.is_open(fid) {
            self.announced.insert(fid, announcement);
        }
    }

    /// A small file has no generation to show that it has been cut.
    pub(crate) fn forget_announcement(&mut self, fid: Fid) {
        self.announced.remove(&fid);
    }

    /// Whether `session` writes to a file that others can change without recalling anything from it.
    pub(crate) fn shares_writing(&self, session: SessionId) -> bool {
        let mut openers =
            self.files.get(&session).into_iter().flatten().filter_map(|fid| self.opener(*fid, session));
        openers.any(|opener| opener.access == Access::Write && opener.lease != Lease::Exclusive)
    }

    pub(crate) fn holders(&self, fid: Fid, wanted: impl Fn(Lease) -> bool) -> Vec<SessionId> {
        self.of(fid).filter(|(_, opener)| wanted(opener.lease)).map(|(session, _)| session).collect()
    }

    /// Sets or removes an opener.
    pub(crate) fn set(&mut self, fid: Fid, session: SessionId, opener: Option<Opener>) {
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

    /// Counts the file as open for `access`, before any lease is granted.
    pub(crate) fn open(&mut self, id: RequestId, fid: Fid, access: Access) {
        let before = self.opener(fid, id.session).unwrap_or(Opener::NEW);
        let opener =
            Opener { access: before.access.max(access), latest: before.latest.max(id.number), ..before };
        self.set(fid, id.session, Some(opener));
    }

    /// As [`Leases::open`], after a suspension.
    pub(crate) fn reopen(&mut self, id: RequestId, claim: HeldFile) {
        let before = self.opener(claim.fid, id.session).unwrap_or(Opener::NEW);
        let opener = Opener {
            access: before.access.max(claim.access),
            paged: claim.paged,
            latest: id.number,
            ..before
        };
        self.set(claim.fid, id.session, Some(opener));
    }

    /// Takes a session's word, after a restart, for how it has a file open. Nobody writes to a snapshot.
    pub(crate) fn reclaim(&mut self, session: SessionId, claim: HeldFile) {
        let HeldFile { fid, access, lease, paged, page_token } = claim;
        if fid.is_read_only() && (access != Access::Read || lease.writes_behind()) {
            return;
        }
        let opener =
            Opener { access, lease, paged, page_token, was_exclusive: true, crossed: true, ..Opener::NEW };
        self.set(fid, session, Some(opener));
        if opener.writes() {
            self.note_sharing(fid, session);
        }
    }

    /// The session has opened the file from its cache, which is valid if it has the file open or still `watches` it.
    pub(crate) fn adopt(&mut self, id: RequestId, fid: Fid, watches: bool) -> Result<()> {
        let before =
            self.opener(fid, id.session).or(watches.then_some(Opener::NEW)).ok_or(Error::BadHandle)?;
        let lease =
            if matches!(before.lease, Lease::None | Lease::Idle) { Lease::Shared } else { before.lease };
        let opener = Opener { lease, adopted: true, latest: before.latest.max(id.number), ..before };
        self.set(fid, id.session, Some(opener));
        Ok(())
    }

    /// Refuses a request for a lock if the file is not open, or if it is a late copy.
    pub(crate) fn admit_lock(&mut self, id: RequestId, fid: Fid) -> Result<()> {
        let opener = self.opener(fid, id.session).ok_or(Error::BadHandle)?;
        if id.number < opener.latest {
            return Err(Error::invalid("a newer request about the file has been answered"));
        }
        self.set(fid, id.session, Some(Opener { latest: id.number, ..opener }));
        Ok(())
    }

    /// The openers that are `wanted`, but for `own`.
    pub(crate) fn others(&self, own: SessionId, fid: Fid, wanted: impl Fn(Opener) -> bool) -> Vec<SessionId> {
        let others = self.of(fid).filter(|(session, opener)| *session != own && wanted(*opener));
        others.map(|(session, _)| session).collect()
    }

    /// The session's kernel keeps pages of the file, and with `token` is the only writer that may.
    pub(crate) fn note_paged(&mut self, fid: Fid, session: SessionId, token: bool) -> Result<()> {
        let note = |opener: &mut Opener| {
            opener.paged = true;
            opener.page_token |= token;
        };
        self.update(fid, session, note).ok_or(Error::BadHandle)
    }

    /// `holder` has yielded its pages.
    pub(crate) fn take_page_token(&mut self, fid: Fid, holder: SessionId) {
        self.update(fid, holder, |opener| opener.page_token = false);
    }

    /// `holder` has written out the pages that it kept under any earlier exclusive lease.
    pub(crate) fn note_flushed(&mut self, fid: Fid, holder: SessionId) {
        self.update(fid, holder, |opener| opener.was_exclusive = opener.lease == Lease::Exclusive);
    }

    /// The session has the file again after a suspension, and may have `unfinished` writes.
    pub(crate) fn note_reopened(&mut self, fid: Fid, session: SessionId, unfinished: bool, contended: bool) {
        self.update(fid, session, |opener| {
            // The next opener's recall then waits for those writes.
            opener.lease = if unfinished { Lease::Exclusive } else { Lease::None };
            opener.was_exclusive = true;
            opener.reopened = Some(contended);
        });
    }

    /// Changes the opener, if `session` still has the file open.
    fn update(&mut self, fid: Fid, session: SessionId, change: impl FnOnce(&mut Opener)) -> Option<()> {
        self.openers.get_mut(&fid)?.get_mut(&session).map(change)
    }

    pub(crate) fn set_lease(&mut self, fid: Fid, session: SessionId, lease: Lease) {
        self.update(fid, session, |opener| {
            opener.lease = lease;
            opener.was_exclusive |= lease == Lease::Exclusive;
        });
    }

    /// Notes whether the file has several writers, as one of them is granted a lease.
    pub(crate) fn note_sharing(&mut self, fid: Fid, writer: SessionId) {
        let shared = self.has_other_writer(fid, writer);
        for (_, opener) in self.writers(fid) {
            opener.shared = shared;
            opener.crossed &= shared;
        }
    }

    /// `writer` may have changed the file under its other writers.
    pub(crate) fn note_change(&mut self, fid: Fid, writer: SessionId) {
        self.writers(fid).filter(|(other, _)| **other != writer).for_each(|(_, other)| other.crossed = true);
    }

    /// A writer has left. Linux reports a close late, so the last one may never have shared the file with a program.
    pub(crate) fn end_sharing(&mut self, fid: Fid) {
        let mut writers = self.writers(fid);
        if let (Some((_, last)), None) = (writers.next(), writers.next()) {
            last.shared &= last.crossed;
        }
    }

    fn writers(&mut self, fid: Fid) -> impl Iterator<Item = (&SessionId, &mut Opener)> {
        self.openers.get_mut(&fid).into_iter().flatten().filter(|(_, opener)| opener.writes())
    }

    /// Lowers `session`'s access to `keep`, and its lease to what a reader may hold.
    pub(crate) fn close(&mut self, fid: Fid, session: SessionId, keep: Option<Access>) {
        let kept = self.opener(fid, session).zip(keep).map(|(opener, keep)| match keep {
            Access::Read => Opener { access: keep, lease: opener.lease.for_reading(), ..opener },
            Access::Write => opener,
        });
        self.set(fid, session, kept);
    }

    /// Closes everything that `session` has open, and returns how it had each file.
    pub(crate) fn drop_session(&mut self, session: SessionId) -> Vec<(Fid, Opener)> {
        let files = self.files.get(&session).into_iter().flatten();
        let open: Vec<_> = files.filter_map(|fid| Some((*fid, self.opener(*fid, session)?))).collect();
        for &(fid, opener) in &open {
            if opener.writes() {
                self.note_change(fid, session);
            }
            self.set(fid, session, None);
        }
        open
    }

    /// The lease for `session`, which is among the openers, and whose leases must go first.
    pub(crate) fn plan(
        &self,
        fid: Fid,
        session: SessionId,
        intent: OpenIntent,
        relaxed: bool,
    ) -> (Lease, Vec<SessionId>) {
        if !self.has_writer(fid) {
            return (Lease::Shared, Vec::new());
        }
        let stands_aside = |opener: Opener| opener.lease == Lease::Idle && !opener.writes();
        if self.of(fid).all(|(other, opener)| other == session || stands_aside(opener)) {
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

    #[test]
    fn a_lock_needs_the_file_open_and_no_newer_request() {
        let mut leases = Leases::default();
        let id = |number| RequestId { session: SessionId(1), number, floor: 0 };
        assert_eq!(leases.admit_lock(id(1), Fid::ROOT), Err(Error::BadHandle));
        assert_eq!(leases.adopt(id(2), Fid::ROOT, false), Err(Error::BadHandle));
        assert_eq!(leases.adopt(id(2), Fid::ROOT, true), Ok(()));
        assert!(leases.admit_lock(id(1), Fid::ROOT).is_err());
        assert_eq!(leases.admit_lock(id(3), Fid::ROOT), Ok(()));
    }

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
                    for reader in
                        leases.readers_to_ask_aside(fid, session).into_iter().filter(|_| env.random())
                    {
                        leases.set_lease(fid, reader, Lease::Idle);
                    }
                    let (lease, recalled) = leases.plan(fid, session, intent, env.random());
                    assert!(lease.caches() || !before.lease.caches() || recalled.contains(&session));
                    recalled.into_iter().for_each(|holder| leases.set_lease(fid, holder, Lease::None));
                    leases.set_lease(fid, session, lease);
                    seen.push(lease);
                }
            }
            let count = |wanted| leases.holders(fid, |lease| lease == wanted).len();
            assert!(count(Lease::Exclusive) == 0 || leases.of(fid).count() == 1 + count(Lease::Idle));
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
