//! Which inodes are delegated to which session. No I/O.
//!
//! An inode is delegated to at most one. A session has one delegation, which only grows, and is recalled whole.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{Bound, Range};
use std::time::Duration;

use sheen_proto::{Fid, SessionId};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::rests::Rests;

/// A delegation is recalled when it has been unused for this long, since a frozen holder would stall even readers.
const IDLE: Duration = Duration::from_secs(1);
/// It is also recalled when it has this many inodes.
const MAX_INODES: usize = 1 << 16;
/// A delegation that has lasted this long has saved more than its recall costs.
const WORTHWHILE: Duration = Duration::from_millis(250);
/// An inode that another session has needed sooner is not delegated for this long.
const REST: Duration = Duration::from_secs(5);

struct Delegation {
    inodes: BTreeSet<Fid>,
    /// Where the session's FIDs end.
    last_fid: Option<Fid>,
    began: Instant,
    used: Instant,
    is_recalled: bool,
    ended: CancellationToken,
}

#[derive(Default)]
pub(crate) struct Delegations {
    sessions: BTreeMap<SessionId, Delegation>,
    holders: BTreeMap<Fid, SessionId>,
    /// For the end of each session's FIDs, their start.
    ranges: BTreeMap<Fid, (Fid, SessionId)>,
    rests: Rests,
}

impl Delegations {
    pub(crate) fn is_empty(&self) -> bool {
        self.sessions.is_empty()
    }

    pub(crate) fn sessions(&self) -> Vec<SessionId> {
        self.sessions.keys().copied().collect()
    }

    pub(crate) fn holder(&self, fid: Fid) -> Option<SessionId> {
        self.holders.get(&fid).copied()
    }

    /// The session whose log may have made an inode with this FID.
    pub(crate) fn maker(&self, fid: Fid) -> Option<SessionId> {
        let (_, (start, session)) = self.ranges.range((Bound::Excluded(fid), Bound::Unbounded)).next()?;
        (*start <= fid).then_some(*session)
    }

    /// Whether the inode may be added to the session's delegation.
    pub(crate) fn is_free(&mut self, fid: Fid, session: SessionId, now: Instant) -> bool {
        self.holder(fid).map_or_else(|| !self.rests.has(fid, now), |holder| holder == session)
    }

    pub(crate) fn is_recalled(&self, session: SessionId) -> bool {
        self.sessions.get(&session).is_some_and(|delegation| delegation.is_recalled)
    }

    /// Adds inodes that are free or new. The token is cancelled when the delegation has ended.
    pub(crate) fn add(&mut self, session: SessionId, inodes: &[Fid], now: Instant) -> CancellationToken {
        let delegation = self.sessions.entry(session).or_insert_with(|| Delegation {
            inodes: BTreeSet::new(),
            last_fid: None,
            began: now,
            used: now,
            is_recalled: false,
            ended: CancellationToken::new(),
        });
        delegation.used = now;
        for &fid in inodes {
            let before = self.holders.insert(fid, session);
            assert!(before.is_none_or(|holder| holder == session), "{fid} is delegated twice");
            delegation.inodes.insert(fid);
        }
        delegation.ended.clone()
    }

    /// The session, which has a delegation, makes inodes with these FIDs.
    pub(crate) fn set_fids(&mut self, session: SessionId, fids: Range<Fid>) {
        let Some(delegation) = self.sessions.get_mut(&session) else { return };
        if let Some(end) = delegation.last_fid.replace(fids.end) {
            self.ranges.remove(&end);
        }
        self.ranges.insert(fids.end, (fids.start, session));
    }

    /// The inode has gone.
    pub(crate) fn remove(&mut self, fid: Fid) {
        if let Some(delegation) =
            self.holders.remove(&fid).and_then(|session| self.sessions.get_mut(&session))
        {
            delegation.inodes.remove(&fid);
        }
    }

    /// Whether the session's delegation has yet to save more than its recall costs.
    pub(crate) fn is_young(&self, session: SessionId, now: Instant) -> bool {
        self.sessions.get(&session).is_some_and(|delegation| now < delegation.began + WORTHWHILE)
    }

    pub(crate) fn rest(&mut self, fid: Fid, now: Instant) {
        self.rests.begin(fid, now + REST);
    }

    /// Returns the delegation's end, and whether the session has yet to be told.
    pub(crate) fn recall(&mut self, session: SessionId) -> Option<(CancellationToken, bool)> {
        let delegation = self.sessions.get_mut(&session)?;
        Some((delegation.ended.clone(), !std::mem::replace(&mut delegation.is_recalled, true)))
    }

    /// The sessions whose delegations are idle, or too large.
    pub(crate) fn due(&self, now: Instant) -> Vec<SessionId> {
        let is_due =
            |delegation: &Delegation| delegation.used + IDLE < now || delegation.inodes.len() > MAX_INODES;
        self.sessions
            .iter()
            .filter(|(_, delegation)| is_due(delegation))
            .map(|(session, _)| *session)
            .collect()
    }

    pub(crate) fn end(&mut self, session: SessionId) {
        let Some(Delegation { inodes, last_fid, ended, .. }) = self.sessions.remove(&session) else { return };
        inodes.iter().for_each(|fid| _ = self.holders.remove(fid));
        last_fid.iter().for_each(|end| _ = self.ranges.remove(end));
        ended.cancel();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_delegation_ends_whole_and_a_contended_inode_then_rests() {
        let mut delegations = Delegations::default();
        let now = Instant::now();
        let [holder, other] = [1, 2].map(SessionId);
        let [first, second, end] = [10, 11, 12].map(|oid| Fid { oid, ..Fid::ROOT });
        let ended = delegations.add(holder, &[Fid::ROOT, first], now);
        delegations.set_fids(holder, second..end);
        assert_eq!([first, second, end].map(|fid| delegations.maker(fid)), [None, Some(holder), None]);
        delegations.add(other, &[], now);
        delegations.set_fids(other, first..second);
        assert_eq!([first, second].map(|fid| delegations.maker(fid)), [Some(other), Some(holder)]);
        delegations.end(other);
        assert!(delegations.is_free(first, holder, now) && !delegations.is_free(first, other, now));
        assert!(delegations.due(now + IDLE).is_empty() && delegations.due(now + 2 * IDLE) == [holder]);

        assert!(delegations.is_young(holder, now) && !delegations.is_young(holder, now + WORTHWHILE));
        delegations.rest(Fid::ROOT, now);
        assert_eq!([(); 2].map(|()| delegations.recall(holder).unwrap().1), [true, false]);
        delegations.end(holder);
        assert!(ended.is_cancelled() && delegations.is_empty() && delegations.maker(second).is_none());
        assert!(delegations.is_free(first, other, now) && !delegations.is_free(Fid::ROOT, other, now));
        assert!(delegations.is_free(Fid::ROOT, other, now + REST));
    }
}
