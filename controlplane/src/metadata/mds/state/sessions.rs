//! The table of sessions: each one's phase, lease, unanswered notices and order of requests, and the grace period.
//!
//! A session that is expelled or leaving counts as evicted for every request. The grace period ends once, when no session from
//! before the restart may still reclaim.

use std::cell::{Cell, RefCell};
use std::cmp::Ordering;
use std::collections::BTreeMap;
use std::ops::Bound;
use std::rc::Rc;
use std::time::Duration;

use sheen_lnet::{Caller, ConnectionState};
use sheen_proto::activity::Label;
use sheen_proto::mds::{BATCH, LEASE_TIME, Notice, Owner, Poll, Response, SessionReport};
use sheen_proto::{Error, Fid, RequestId, Result, SessionId, encode};
use tokio::sync::{Notify, oneshot};
use tokio::time::Instant;

use super::holder::Holder;
use super::walks::Walks;
use crate::metadata::mdt::rows::{Presence, SessionRow, Suspensions};
use crate::metadata::mdt::tables::data_identity;

/// How long a poll waits for a notice.
pub(crate) const POLL_TIME: Duration = Duration::from_secs(2);
/// A session whose lease has lapsed is suspended this much later, unless it is in someone's way. One whose client has
/// closed its connection, as a dead process does, is evicted this long after that.
const LENIENCE: Duration = Duration::from_secs(60);
/// How long a session outlasts its lease if its host cannot be reached, and if only its process is silent.
const MAX_OUTAGE: Duration = Duration::from_secs(15 * 60);
const MAX_PAUSE: Duration = Duration::from_secs(7 * 24 * 3600);
/// How many opens, closes and refusals are remembered while an earlier request of the session is unanswered.
const MAX_NOTED: usize = 1 << 21;

struct Session {
    owner: Option<Owner>,
    holder: Holder,
    process: Label,
    /// How many locks it has.
    locks: usize,
    phase: Phase,
    lease_ends: Instant,
    lapsed: bool,
    /// Since when its client's connection has been closed.
    hung_up: Option<Instant>,
    suspensions: u32,
    has_kernel: bool,
    floor: u64,
    /// The file that each unanswered request to open by name has opened, if any.
    opened_by_name: BTreeMap<u64, Option<Fid>>,
    /// As in its reclaim. The closes from before that are not known, and a request that is still unanswered holds the floor down.
    live: Vec<u64>,
    /// The closes from the floor up, by number.
    closed: BTreeMap<u64, Fid>,
    /// The refusals of changes from the floor up, by number.
    refused: BTreeMap<u64, Error>,
    walks: Walks,
    notices: BTreeMap<u64, (Notice, oneshot::Sender<Response>)>,
    noticed: Rc<Notify>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Phase {
    /// From before the restart, and yet to say what it has open.
    Reclaiming,
    Live,
    /// Its suspension is being committed.
    Suspending,
    /// Every request but a poll is refused.
    Suspended,
    /// It keeps what it holds until its client has dropped its caches, or its lease has ended.
    Expelled,
    /// Its eviction is being committed.
    Leaving,
}

/// How a poll has found its session.
pub(crate) struct Renewal {
    pub(crate) phase: Phase,
    pub(crate) suspensions: u32,
    /// Its lease would not have outlasted the wait for a notice.
    pub(crate) overdue: bool,
}

/// What must be committed for a lapsed session.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum SetAside {
    Evict,
    Suspend { before: Phase },
}

/// The sessions that are due to be set aside, and those whose clients are no longer expected back.
#[derive(Default)]
pub(crate) struct Overdue {
    pub(crate) lapsed: Vec<SessionId>,
    pub(crate) abandoned: Vec<SessionId>,
}

pub(crate) struct Sessions {
    table: RefCell<BTreeMap<SessionId, Session>>,
    in_grace: Cell<bool>,
}

/// Stands in for an evicted session as the holder of its locks. No other key can name it.
pub(crate) fn orphan_holder(key: &str, owner: Owner) -> SessionId {
    let hash = blake3::derive_key("sheen 1 estate", &encode(&(key, owner.id)));
    SessionId(u128::from_le_bytes(*hash.first_chunk().expect("32 bytes")))
}

impl Session {
    fn new(owner: Option<Owner>, key: String, phase: Phase, now: Instant) -> Self {
        Self {
            owner,
            holder: Holder::new(key),
            process: Label::NONE,
            locks: 0,
            phase,
            lease_ends: now + LEASE_TIME,
            lapsed: false,
            hung_up: None,
            suspensions: 0,
            has_kernel: false,
            floor: 0,
            live: Vec::new(),
            opened_by_name: BTreeMap::new(),
            closed: BTreeMap::new(),
            refused: BTreeMap::new(),
            walks: Walks::default(),
            notices: BTreeMap::new(),
            noticed: Rc::default(),
        }
    }

    fn is_active(&self) -> bool {
        matches!(self.phase, Phase::Reclaiming | Phase::Live)
    }

    /// Whether its client is no longer expected back.
    fn is_abandoned(&mut self, now: Instant) -> bool {
        let connection = self.holder.caller().map(|caller| caller.connection.get());
        self.hung_up = (connection == Some(ConnectionState::Closed)).then(|| self.hung_up.unwrap_or(now));
        let patience = if connection == Some(ConnectionState::Open) { MAX_PAUSE } else { MAX_OUTAGE };
        let given_up = self.hung_up.map_or(self.lease_ends + patience, |since| since + LENIENCE);
        self.lapsed && (now > given_up || self.phase == Phase::Expelled)
    }
}

impl Sessions {
    pub(crate) fn starting() -> Self {
        Self { table: RefCell::default(), in_grace: Cell::new(true) }
    }

    fn with<T>(&self, id: SessionId, work: impl FnOnce(&mut Session) -> T) -> Result<T> {
        self.table
            .borrow_mut()
            .get_mut(&id)
            .filter(|session| !matches!(session.phase, Phase::Expelled | Phase::Leaving))
            .map(work)
            .ok_or(Error::Evicted)
    }

    pub(crate) fn count(&self) -> usize {
        self.table.borrow().len()
    }

    /// One that is leaving counts too.
    pub(crate) fn contains(&self, id: SessionId) -> bool {
        self.table.borrow().contains_key(&id)
    }

    pub(crate) fn is_evicted(&self, id: SessionId) -> bool {
        self.with(id, |_| ()).is_err()
    }

    pub(crate) fn check(&self, id: SessionId) -> Result<()> {
        self.with(id, |session| session.is_active())?.then_some(()).ok_or(Error::Suspended)
    }

    /// Refuses a request from before the session's last suspension.
    pub(crate) fn check_suspensions(&self, id: SessionId, count: u32) -> Result<()> {
        self.check(id)?;
        self.with(id, |session| session.suspensions == count)?.then_some(()).ok_or(Error::Suspended)
    }

    /// What the session's capabilities name it.
    pub(crate) fn identity(&self, id: SessionId) -> Result<SessionId> {
        self.check(id)?;
        self.with(id, |session| data_identity(id, session.suspensions))
    }

    pub(crate) fn has_kernel(&self, id: SessionId) -> bool {
        self.with(id, |session| session.has_kernel).unwrap_or(false)
    }

    /// `work` must not use the sessions.
    pub(crate) fn with_walks<T>(&self, id: SessionId, work: impl FnOnce(&mut Walks) -> T) -> Result<T> {
        self.with(id, |session| work(&mut session.walks))
    }

    /// `work` must not use the sessions.
    pub(crate) fn with_holder<T>(&self, id: SessionId, work: impl FnOnce(&mut Holder) -> T) -> Result<T> {
        self.with(id, |session| work(&mut session.holder))
    }

    /// Refuses a caller that does not hold the session, if there is one.
    pub(crate) fn hear(&self, id: SessionId, caller: &Rc<Caller>) -> Result<()> {
        self.table.borrow_mut().get_mut(&id).map_or(Ok(()), |session| session.holder.hear(caller))
    }

    pub(crate) fn locks(&self, id: SessionId) -> Result<usize> {
        self.with(id, |session| session.locks)
    }

    /// The session has `after` locks where it had `before`.
    pub(crate) fn count_locks(&self, id: SessionId, before: usize, after: usize) {
        let _ = self.with(id, |session| session.locks = (session.locks + after).saturating_sub(before));
    }

    /// Notes what request `id` opens, and returns what was noted of it before.
    pub(crate) fn note_opened(&self, id: RequestId, fid: Option<Fid>) -> Result<Option<Option<Fid>>> {
        self.with(id.session, |session| {
            let earlier = session.opened_by_name.get(&id.number).copied();
            session.opened_by_name.insert(id.number, earlier.flatten().or(fid));
            earlier
        })
    }

    pub(crate) fn note_closed(&self, id: RequestId, fid: Fid) -> Result<()> {
        self.with(id.session, |session| _ = session.closed.insert(id.number, fid))
    }

    /// Whether a later request has closed the file. The floor does not show that while an earlier request is unanswered.
    pub(crate) fn is_closed_since(&self, id: RequestId, fid: Fid) -> Result<bool> {
        self.with(id.session, |session| session.closed.range(id.number..).any(|(_, closed)| *closed == fid))
    }

    pub(crate) fn note_refusal(&self, id: RequestId, refusal: Error) -> Result<()> {
        self.with(id.session, |session| _ = session.refused.insert(id.number, refusal))
    }

    /// The refusal that the request has had. It fails for a copy so late that this is no longer known.
    pub(crate) fn refusal(&self, id: RequestId) -> Result<Option<Error>> {
        self.check_order(id)?;
        self.with(id.session, |session| session.refused.get(&id.number).cloned())
    }

    /// Refuses a late copy of a request that has been answered, and holds off a session that is too far ahead.
    pub(crate) fn check_order(&self, id: RequestId) -> Result<()> {
        self.with(id.session, |session| {
            session.floor = session.floor.max(id.floor);
            session.closed.extract_if(..session.floor, |_, _| true).count();
            session.opened_by_name.extract_if(..session.floor, |_, _| true).count();
            session.refused.extract_if(..session.floor, |_, _| true).count();
            let noted = session.closed.len() + session.opened_by_name.len() + session.refused.len();
            if session.live.binary_search(&id.number).is_err_and(|place| place < session.live.len()) {
                return Err(Error::invalid("the request was answered before the MDS restarted"));
            }
            match id.number.cmp(&session.floor) {
                Ordering::Less => Err(Error::invalid("the request's number is below its session's floor")),
                Ordering::Greater if noted > MAX_NOTED => Err(Error::NotReady),
                _ => Ok(()),
            }
        })?
    }

    /// Adds a session from before the restart.
    pub(crate) fn load(
        &self,
        id: SessionId,
        owner: Option<Owner>,
        key: String,
        stored: Suspensions,
        now: Instant,
    ) {
        let phase = if stored.presence == Presence::Away { Phase::Suspended } else { Phase::Reclaiming };
        let session = Session { suspensions: stored.count, ..Session::new(owner, key, phase, now) };
        self.table.borrow_mut().insert(id, session);
    }

    pub(crate) fn in_grace(&self) -> bool {
        self.in_grace.get()
    }

    /// Ends the grace period if nobody is awaited, and returns whether this call has.
    pub(crate) fn try_end_grace(&self) -> bool {
        let is_known = |session: &Session| matches!(session.phase, Phase::Live | Phase::Suspended);
        let ends = self.in_grace.get() && self.table.borrow().values().all(is_known);
        if ends {
            self.in_grace.set(false);
        }
        ends
    }

    /// Returns whether the session's claims count, and then renews its lease.
    pub(crate) fn begin_reclaim(&self, id: SessionId, live: &[u64], now: Instant) -> Result<bool> {
        self.with(id, |session| {
            let reclaims = session.phase == Phase::Reclaiming;
            if reclaims {
                session.lease_ends = now + LEASE_TIME;
                session.live = live.iter().copied().take(BATCH).collect();
            }
            reclaims
        })
    }

    /// The session that [`Sessions::begin_reclaim`] has just admitted has no more claims.
    pub(crate) fn end_reclaim(&self, id: SessionId) -> Result<()> {
        self.with(id, |session| session.phase = Phase::Live)
    }

    /// Refuses `id` if its caller's host has `limit` other sessions with the same key.
    pub(crate) fn check_room(&self, id: SessionId, caller: &Caller, limit: usize) -> Result<()> {
        let table = self.table.borrow();
        let others = table.iter().filter(|(other, _)| **other != id);
        let callers = others.filter_map(|(_, session)| session.holder.caller());
        if callers.filter(|other| other.host == caller.host && other.claim.name == caller.claim.name).count()
            >= limit
        {
            return Err(Error::Io(format!(
                "this host already has {limit} clients with this key, which is the limit"
            )));
        }
        Ok(())
    }

    /// Adds the session unless it is known, and returns its phase.
    pub(crate) fn connect(
        &self,
        id: SessionId,
        row: SessionRow,
        caller: &Rc<Caller>,
        now: Instant,
    ) -> Result<Phase> {
        let mut table = self.table.borrow_mut();
        let session = table.entry(id).or_insert_with(|| Session::new(row.owner, row.key, Phase::Live, now));
        session.holder.hear(caller)?;
        Ok(session.phase)
    }

    /// The other sessions of `owner` under `key`.
    pub(crate) fn replaced_by(&self, id: SessionId, owner: Option<Owner>, key: &str) -> Vec<SessionId> {
        let replaced = |(other, session): (&SessionId, &Session)| {
            (*other != id && owner.is_some() && session.owner == owner && session.holder.key() == key)
                .then_some(*other)
        };
        self.table.borrow().iter().filter_map(replaced).collect()
    }

    pub(crate) fn renew(&self, poll: &Poll, process: Label, now: Instant) -> Result<Renewal> {
        self.with(poll.session, |session| {
            let overdue = session.lease_ends < now + POLL_TIME;
            session.lease_ends = now + LEASE_TIME;
            session.lapsed = false;
            session.process = process;
            session.has_kernel = poll.has_kernel;
            Renewal { phase: session.phase, suspensions: session.suspensions, overdue }
        })
    }

    /// Ends the session's suspension number `count`, unless a later one has begun.
    pub(crate) fn resume(&self, id: SessionId, count: u32, now: Instant) -> Result<()> {
        self.with(id, |session| {
            if session.phase == Phase::Suspended && session.suspensions == count {
                session.phase = Phase::Live;
                session.lease_ends = now + LEASE_TIME;
            }
        })
    }

    /// Queues a notice. The receiver completes when the session has acted on it, or has lost its leases.
    pub(crate) fn notify(&self, id: SessionId, notice: Notice) -> oneshot::Receiver<Response> {
        let (done, answer) = oneshot::channel();
        if let Some(session) = self.table.borrow_mut().get_mut(&id)
            && session.phase != Phase::Suspended
        {
            session.notices.insert(notice.id, (notice, done));
            session.noticed.notify_waiters();
        }
        answer
    }

    pub(crate) fn notices_after(&self, id: SessionId, after: u64) -> Result<Vec<Notice>> {
        self.with(id, |session| {
            let later = session.notices.range(after.saturating_add(1)..);
            later.map(|(_, (notice, _))| *notice).take(BATCH).collect()
        })
    }

    /// Signalled when the session gets a notice, or ends.
    pub(crate) fn noticed(&self, id: SessionId) -> Result<Rc<Notify>> {
        self.with(id, |session| session.noticed.clone())
    }

    pub(crate) fn acknowledge(&self, id: SessionId, notices: Vec<(u64, Response)>) -> Result<()> {
        self.with(id, |session| {
            for (notice, response) in notices {
                if let Some((_, done)) = session.notices.remove(&notice) {
                    let _ = done.send(response);
                }
            }
        })
    }

    /// Whether the session has missed its renewal by more than this server's own stalls could explain.
    pub(crate) fn has_lapsed(&self, id: SessionId) -> bool {
        self.with(id, |session| session.lapsed && session.is_active()).unwrap_or(false)
    }

    /// Notes whose leases have lapsed. This server did not run for `stalled`, which is not held against its clients.
    pub(crate) fn expire(
        &self,
        now: Instant,
        stalled: Duration,
        shares_writing: impl Fn(SessionId) -> bool,
    ) -> Overdue {
        let mut overdue = Overdue::default();
        for (&id, session) in self.table.borrow_mut().iter_mut() {
            session.lease_ends += stalled;
            session.lapsed = now > session.lease_ends;
            // What a writer without the exclusive lease has yet to send would land on newer data.
            let in_the_way = |session: &Session| {
                session.phase == Phase::Reclaiming
                    || session.notices.values().any(|(_, awaited)| !awaited.is_closed())
                    || shares_writing(id)
            };
            if session.is_abandoned(now) {
                overdue.abandoned.push(id);
            } else if session.lapsed
                && session.is_active()
                && (now > session.lease_ends + LENIENCE || in_the_way(session))
            {
                overdue.lapsed.push(id);
            }
        }
        overdue
    }

    /// Refuses a lapsed session's requests from now on.
    pub(crate) fn set_aside(&self, id: SessionId) -> Result<SetAside> {
        self.with(id, |session| {
            // Its locks stand for those of its own clients, who may go on without it.
            if session.owner.is_some_and(|owner| owner.recovers_locks) {
                session.phase = Phase::Leaving;
                SetAside::Evict
            } else {
                SetAside::Suspend { before: std::mem::replace(&mut session.phase, Phase::Suspending) }
            }
        })
    }

    /// Its suspension number `count` has been committed. Whoever waits for one of its notices goes on.
    pub(crate) fn suspend(&self, id: SessionId, count: u32) -> Result<()> {
        self.with(id, |session| {
            session.phase = Phase::Suspended;
            session.suspensions = count;
            session.notices.clear();
            session.opened_by_name.clear();
        })
    }

    /// Refuses the session's requests from now on, and so stops renewing its lease.
    pub(crate) fn expel(&self, id: SessionId) -> Result<()> {
        self.with(id, |session| {
            session.phase = Phase::Expelled;
            session.noticed.notify_waiters();
        })
    }

    /// Begins an eviction, unless one is under way.
    pub(crate) fn leave(&self, id: SessionId) -> Result<()> {
        let mut table = self.table.borrow_mut();
        let session = table.get_mut(&id).filter(|session| session.phase != Phase::Leaving);
        session.map(|session| session.phase = Phase::Leaving).ok_or(Error::Evicted)
    }

    /// Its eviction has been committed.
    pub(crate) fn remove(&self, id: SessionId) -> Option<Departed> {
        let session = self.table.borrow_mut().remove(&id)?;
        session.noticed.notify_waiters();
        Some(Departed(session))
    }

    /// Whose the session is, for the log.
    pub(crate) fn describe(&self, id: SessionId) -> Result<String> {
        self.with(id, |session| session.holder.to_string())
    }

    pub(crate) fn report(
        &self,
        after: Option<SessionId>,
        open_files: impl Fn(SessionId) -> usize,
    ) -> Vec<SessionReport> {
        let report = |(id, session): (&SessionId, &Session)| SessionReport {
            session: *id,
            key: session.holder.key().to_owned(),
            client: session.holder.caller().map(|caller| (caller.id, caller.host.clone())),
            process: session.process,
            open_files: open_files(*id) as u64,
            locks: session.locks as u64,
            lapsed: session.lapsed,
        };
        let rest = (after.map_or(Bound::Unbounded, Bound::Excluded), Bound::Unbounded);
        self.table.borrow().range(rest).map(report).take(BATCH).collect()
    }
}

/// A session that has ended. Whoever waits for one of its notices goes on when this is dropped.
pub(crate) struct Departed(Session);

impl Departed {
    /// Who keeps its locks for its successor, if its owner recovers them.
    pub(crate) fn orphan_holder(&self) -> Option<SessionId> {
        let owner = self.0.owner.filter(|owner| owner.recovers_locks)?;
        Some(orphan_holder(self.0.holder.key(), owner))
    }
}

#[cfg(test)]
mod tests {
    use sheen_proto::mds::Demand;
    use tokio::sync::oneshot::error::TryRecvError;

    use super::*;

    const ID: SessionId = SessionId(1);

    fn restarted(now: Instant) -> Sessions {
        let sessions = Sessions::starting();
        sessions.load(ID, None, "node".into(), Suspensions { count: 0, presence: Presence::Present }, now);
        sessions
    }

    #[test]
    fn the_grace_period_ends_once_when_the_last_session_has_reclaimed() {
        let now = Instant::now();
        let sessions = restarted(now);
        assert!(!sessions.try_end_grace() && sessions.in_grace());
        assert_eq!(sessions.begin_reclaim(ID, &[1], now), Ok(true));
        sessions.end_reclaim(ID).unwrap();
        assert!(sessions.try_end_grace() && !sessions.try_end_grace() && !sessions.in_grace());
        assert_eq!(sessions.begin_reclaim(ID, &[1], now), Ok(false));
    }

    #[test]
    fn a_late_copy_of_a_request_that_the_last_mds_answered_is_refused() {
        let now = Instant::now();
        let sessions = restarted(now);
        sessions.begin_reclaim(ID, &[2, 4, 7], now).unwrap();
        let is_admitted =
            |number: &u64| sessions.check_order(RequestId { session: ID, number: *number, floor: 1 }).is_ok();
        assert_eq!(Vec::from_iter((1..10).filter(is_admitted)), [2, 4, 7, 8, 9]);
    }

    #[test]
    fn a_lapsed_session_is_set_aside_early_only_if_it_is_in_the_way() {
        let start = Instant::now();
        let sessions = restarted(start);
        sessions.end_reclaim(ID).unwrap();
        let late = start + LEASE_TIME + Duration::from_secs(1);
        let lapsed = |now| sessions.expire(now, Duration::ZERO, |_| false).lapsed;
        assert!(lapsed(late).is_empty() && sessions.has_lapsed(ID));
        assert_eq!(lapsed(late + LENIENCE), [ID]);
        let _awaited = sessions.notify(ID, Notice { id: 1, fid: Fid::ROOT, demand: Demand::Recall });
        assert_eq!(lapsed(late), [ID]);
        assert!(sessions.expire(late, Duration::from_secs(2), |_| true).lapsed.is_empty(), "a stall");
    }

    #[test]
    fn a_suspension_releases_waiters_and_outdates_earlier_requests() {
        let now = Instant::now();
        let sessions = restarted(now);
        let mut awaited = sessions.notify(ID, Notice { id: 1, fid: Fid::ROOT, demand: Demand::Recall });
        assert_eq!(sessions.set_aside(ID), Ok(SetAside::Suspend { before: Phase::Reclaiming }));
        assert_eq!(sessions.check(ID), Err(Error::Suspended));
        assert!(matches!(awaited.try_recv(), Err(TryRecvError::Empty)));
        sessions.suspend(ID, 1).unwrap();
        assert!(matches!(awaited.try_recv(), Err(TryRecvError::Closed)));
        sessions.resume(ID, 1, now).unwrap();
        assert_eq!(sessions.check_suspensions(ID, 0), Err(Error::Suspended));
        assert_eq!(sessions.check_suspensions(ID, 1), Ok(()));
        sessions.leave(ID).unwrap();
        assert_eq!(sessions.check(ID), Err(Error::Evicted));
    }
}
