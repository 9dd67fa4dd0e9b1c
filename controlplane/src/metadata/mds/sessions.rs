//! Clients' sessions: their start, renewal, notices, reclaim after a restart, suspension and eviction.
//!
//! A session whose lease has lapsed is *suspended*: it loses its leases, watches and locks, and may come back for its
//! files. One that is *evicted* has ended.

use std::cmp::Ordering;
use std::collections::BTreeMap;
use std::ops::Bound;
use std::rc::Rc;
use std::time::Duration;

use sheen_lnet::{Caller, ConnectionState};
use sheen_proto::activity::Label;
use sheen_proto::capability::Access;
use sheen_proto::lock::Lock;
use sheen_proto::mds::{
    BATCH, Demand, LEASE_TIME, Notice, ORPHANED_LOCK_TIME, Owner, Polled, Reclaim, SessionReport,
};
use sheen_proto::oss::ObjectStat;
use sheen_proto::{Error, Fid, RequestId, Result, SessionId, encode};
use sheen_volume::Key;
use tokio::sync::{Notify, oneshot};
use tokio::time::{Instant, sleep, timeout};

use super::Service;
use super::absences::Absences;
use super::access::Holder;
use super::leases::Opener;
use super::resume::MAX_GUESSES;
use super::walks::Walks;
use crate::metadata::mdt::Command;
use crate::metadata::mdt::tables::{
    FENCES, OPEN_ORPHANS, Presence, SESSIONS, SessionRow, Suspensions, data_identity,
};

/// How long a poll waits for a notice.
const POLL_TIME: Duration = Duration::from_secs(2);
const WATCH_INTERVAL: Duration = Duration::from_millis(250);
/// A session whose lease has lapsed is suspended this much later, unless it is in someone's way. One whose client has
/// closed its connection, as a dead process does, is evicted this long after that.
const LENIENCE: Duration = Duration::from_secs(60);
/// How long a session outlasts its lease if its host cannot be reached, and if only its process is silent.
const MAX_OUTAGE: Duration = Duration::from_secs(15 * 60);
const MAX_PAUSE: Duration = Duration::from_secs(7 * 24 * 3600);
/// How many opens and closes are remembered while an earlier request of the session is unanswered.
const MAX_NOTED: usize = 1 << 21;
const LAPSED: &str = "which has not renewed its lease";

pub(super) struct Session {
    owner: Option<Owner>,
    pub(super) holder: Holder,
    process: Label,
    /// How many locks it has.
    pub(super) locks: usize,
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
    /// The closes from the floor up, by number.
    closed: BTreeMap<u64, Fid>,
    walks: Walks,
    notices: BTreeMap<u64, (Notice, oneshot::Sender<Option<ObjectStat>>)>,
    noticed: Rc<Notify>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    /// From before the restart, and yet to say what it has open.
    Reclaiming,
    Live,
    /// Its suspension is being committed.
    Suspending,
    /// Every request but a poll is refused.
    Suspended,
    /// Its eviction is being committed.
    Leaving,
}

/// What a poll says of its sender.
pub(super) struct Poll {
    pub(super) process: Label,
    pub(super) incarnation: u64,
    pub(super) after: u64,
    pub(super) suspensions: u32,
    pub(super) has_kernel: bool,
}

/// Stands in for an evicted session as the holder of its locks. No other key can name it.
fn orphan_holder(key: &str, owner: Owner) -> SessionId {
    let hash = blake3::derive_key("sheen 1 estate", &encode(&(key, owner.id)));
    SessionId(u128::from_le_bytes(*hash.first_chunk().expect("32 bytes")))
}

impl Session {
    fn new(SessionRow { owner, key, .. }: SessionRow, phase: Phase, now: Instant) -> Self {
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
            opened_by_name: BTreeMap::new(),
            closed: BTreeMap::new(),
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
        let connection = self.holder.caller.as_ref().map(|caller| caller.connection.get());
        self.hung_up = (connection == Some(ConnectionState::Closed)).then(|| self.hung_up.unwrap_or(now));
        let patience = if connection == Some(ConnectionState::Open) { MAX_PAUSE } else { MAX_OUTAGE };
        self.lapsed && now > self.hung_up.map_or(self.lease_ends + patience, |since| since + LENIENCE)
    }
}

impl Service {
    pub(super) fn load_sessions(self: &Rc<Self>) -> Result<()> {
        let tables = self.tables();
        let first_new = tables.counters()?.ok_or(Error::NotReady)?.next_file;
        let orphans = tables.fids(OPEN_ORPHANS, None, usize::MAX)?;
        self.absences.replace(Absences::start(first_new, orphans.into_iter().collect()));
        for (key, ()) in tables.0.scan(Key::new(FENCES).and_extensions(), usize::MAX)? {
            let identity = SessionId(key.fields().u128()?);
            self.fence(identity, Command::Fenced(identity));
        }
        for (key, row) in tables.0.scan::<SessionRow>(Key::new(SESSIONS).and_extensions(), usize::MAX)? {
            let id = SessionId(key.fields().u128()?);
            let Suspensions { count, presence } = tables.suspensions(id)?;
            if row.evicted {
                self.fence(data_identity(id, count), Command::Forget(id));
                continue;
            }
            if presence < Presence::Present {
                self.absences.borrow_mut().add_unknown(id);
            }
            let phase = if presence == Presence::Away { Phase::Suspended } else { Phase::Reclaiming };
            let session =
                Session { suspensions: count, ..Session::new(row, phase, self.node.env.lease_clock()) };
            self.sessions.borrow_mut().insert(id, session);
        }
        self.check_grace();
        Ok(())
    }

    pub(super) fn with_session<T>(&self, id: SessionId, work: impl FnOnce(&mut Session) -> T) -> Result<T> {
        self.sessions
            .borrow_mut()
            .get_mut(&id)
            .filter(|session| session.phase != Phase::Leaving)
            .map(work)
            .ok_or(Error::Evicted)
    }

    pub(super) fn check_session(&self, id: SessionId) -> Result<()> {
        self.with_session(id, |session| session.is_active())?.then_some(()).ok_or(Error::Suspended)
    }

    /// Refuses a request from before the session's last suspension.
    pub(super) fn check_suspensions(&self, id: SessionId, count: u32) -> Result<()> {
        self.check_session(id)?;
        self.with_session(id, |session| session.suspensions == count)?.then_some(()).ok_or(Error::Suspended)
    }

    /// What the session's capabilities name it.
    pub(super) fn identity(&self, id: SessionId) -> Result<SessionId> {
        self.check_session(id)?;
        self.with_session(id, |session| data_identity(id, session.suspensions))
    }

    pub(super) fn has_kernel(&self, id: SessionId) -> bool {
        self.with_session(id, |session| session.has_kernel).unwrap_or(false)
    }

    pub(super) fn with_walks<T>(&self, id: SessionId, work: impl FnOnce(&mut Walks) -> T) -> Result<T> {
        self.with_session(id, |session| work(&mut session.walks))
    }

    /// Notes what request `id` opens, and returns what was noted of it before.
    pub(super) fn note_opened(&self, id: RequestId, fid: Option<Fid>) -> Result<Option<Option<Fid>>> {
        self.with_session(id.session, |session| {
            let earlier = session.opened_by_name.get(&id.number).copied();
            session.opened_by_name.insert(id.number, earlier.flatten().or(fid));
            earlier
        })
    }

    pub(super) fn note_closed(&self, id: RequestId, fid: Fid) -> Result<()> {
        self.with_session(id.session, |session| _ = session.closed.insert(id.number, fid))
    }

    /// Whether a later request has closed the file. The floor does not show that while an earlier request is unanswered.
    pub(super) fn is_closed_since(&self, id: RequestId, fid: Fid) -> Result<bool> {
        self.with_session(id.session, |session| {
            session.closed.range(id.number..).any(|(_, closed)| *closed == fid)
        })
    }

    /// Refuses a late copy of an open or a close that has been answered, and holds off a session that is too far ahead.
    pub(super) fn check_order(&self, id: RequestId) -> Result<()> {
        self.with_session(id.session, |session| {
            session.floor = session.floor.max(id.floor);
            session.closed.extract_if(..session.floor, |_, _| true).count();
            session.opened_by_name.extract_if(..session.floor, |_, _| true).count();
            match id.number.cmp(&session.floor) {
                Ordering::Less => Err(Error::invalid("the request's number is below its session's floor")),
                Ordering::Greater if session.closed.len() + session.opened_by_name.len() > MAX_NOTED => {
                    Err(Error::NotReady)
                }
                _ => Ok(()),
            }
        })?
    }

    fn check_grace(&self) {
        let is_known = |session: &Session| matches!(session.phase, Phase::Live | Phase::Suspended);
        if self.in_grace.get() && self.sessions.borrow().values().all(is_known) {
            self.absences.borrow_mut().release_old_orphans();
            self.in_grace.set(false);
            self.progress.notify_waiters();
        }
    }

    /// Waits until the leases from before a restart are known.
    pub(super) async fn after_grace(&self) {
        while self.in_grace.get() {
            self.progress.notified().await;
        }
    }

    pub(super) async fn connect(
        self: &Rc<Self>,
        (id, caller): (SessionId, &Rc<Caller>),
        owner: Option<Owner>,
        inherits: bool,
    ) -> Result<u64> {
        self.check_room_for_session(id, caller)?;
        self.propose(&Command::Connect { session: id, owner, key: caller.claim.name.clone() }).await?;
        let row = self.group.rows().get::<SessionRow>(&Key::new(SESSIONS).u128(id.0))?;
        let row = row.filter(|row| !row.evicted).ok_or(Error::Evicted)?;
        // Others may have come in during the commit.
        if let Err(crowded) = self.check_room_for_session(id, caller)
            && !self.sessions.borrow().contains_key(&id)
        {
            self.see_off(id).await?;
            return Err(crowded);
        }
        let (phase, replaced) = {
            let mut sessions = self.sessions.borrow_mut();
            let now = self.node.env.lease_clock();
            let session = sessions.entry(id).or_insert_with(|| Session::new(row, Phase::Live, now));
            session.holder.hear(caller)?;
            let phase = session.phase;
            let replaced = |(other, session): (&SessionId, &Session)| {
                (*other != id
                    && owner.is_some()
                    && session.owner == owner
                    && session.holder.key == caller.claim.name)
                    .then_some(*other)
            };
            (phase, sessions.iter().filter_map(replaced).collect::<Vec<_>>())
        };
        let orphan_holder = owner.map(|owner| orphan_holder(&caller.claim.name, owner));
        replaced
            .iter()
            .chain(&orphan_holder)
            .filter(|_| inherits)
            .for_each(|session| self.transfer_locks(*session, id));
        for session in replaced {
            self.evict(session).await?;
        }
        // This may be a late copy, from before the session opened files. So it has to reclaim like any other.
        Ok(if phase == Phase::Reclaiming { 0 } else { self.incarnation })
    }

    pub(super) async fn poll(&self, id: SessionId, poll: Poll) -> Result<Polled> {
        let Poll { process, incarnation, after, suspensions, has_kernel } = poll;
        let now = self.node.env.lease_clock();
        let (phase, count, overdue) = self.with_session(id, |session| {
            let overdue = session.lease_ends < now + POLL_TIME;
            session.lease_ends = now + LEASE_TIME;
            session.lapsed = false;
            session.process = process;
            session.has_kernel = has_kernel;
            (session.phase, session.suspensions, overdue)
        })?;
        if phase == Phase::Suspending {
            return Err(Error::NotReady);
        }
        if suspensions != count {
            return Ok(Polled::Suspended { suspensions: count, serial: self.next_serial() });
        }
        if incarnation != self.incarnation {
            return Ok(Polled::Restarted(self.incarnation));
        }
        if phase == Phase::Suspended {
            self.propose(&Command::Resume(id, Suspensions { count, presence: Presence::Returning })).await?;
            self.with_session(id, |session| {
                if session.phase == Phase::Suspended && session.suspensions == count {
                    session.phase = Phase::Live;
                    session.lease_ends = self.node.env.lease_clock() + LEASE_TIME;
                }
            })?;
        }
        let due = || {
            self.with_session(id, |session| {
                session
                    .notices
                    .range(after.saturating_add(1)..)
                    .map(|(_, (notice, _))| *notice)
                    .take(BATCH)
                    .collect::<Vec<_>>()
            })
        };
        // Otherwise the client's calls are waiting for this answer.
        if due()?.is_empty() && !overdue && phase != Phase::Suspended {
            let noticed = self.with_session(id, |session| session.noticed.clone())?;
            let _ = timeout(POLL_TIME, noticed.notified()).await;
        }
        due().map(Polled::Notices)
    }

    /// Sends a notice, and waits until the session has acted on it, or has lost its leases.
    pub(super) async fn demand(&self, id: SessionId, fid: Fid, demand: Demand) -> Option<ObjectStat> {
        self.notify(id, fid, demand).await.ok().flatten()
    }

    /// Sends a notice. The receiver completes as [`Service::demand`] does.
    pub(super) fn notify(
        &self,
        id: SessionId,
        fid: Fid,
        demand: Demand,
    ) -> oneshot::Receiver<Option<ObjectStat>> {
        let (done, answer) = oneshot::channel();
        let notice = Notice { id: self.next_serial(), fid, demand };
        if let Some(session) = self.sessions.borrow_mut().get_mut(&id)
            && session.phase != Phase::Suspended
        {
            session.notices.insert(notice.id, (notice, done));
            session.noticed.notify_waiters();
        }
        answer
    }

    pub(super) fn acknowledge(&self, id: SessionId, notice: u64, written: Option<ObjectStat>) -> Result<()> {
        if let Some((_, done)) = self.with_session(id, |session| session.notices.remove(&notice))? {
            let _ = done.send(written);
        }
        Ok(())
    }

    pub(super) fn reclaim(
        &self,
        id: SessionId,
        (incarnation, floor): (u64, u64),
        (claims, locks): (&[Reclaim], &[(Fid, Lock)]),
        last: bool,
    ) -> Result<()> {
        self.with_session(id, |session| {
            if incarnation == self.incarnation && session.phase == Phase::Reclaiming {
                session.lease_ends = self.node.env.lease_clock() + LEASE_TIME;
                session.floor = session.floor.max(floor);
                let possible = |claim: &&Reclaim| {
                    !claim.fid.is_read_only()
                        || (claim.access == Access::Read && !claim.lease.writes_behind())
                };
                for &Reclaim { fid, access, lease, paged, page_token } in claims.iter().filter(possible) {
                    let opener =
                        Opener { access, lease, paged, page_token, was_exclusive: true, ..Opener::NEW };
                    let mut leases = self.leases.borrow_mut();
                    leases.set(fid, id, Some(opener));
                    if opener.writes() {
                        leases.note_sharing(fid, id);
                    }
                }
                for (fid, lock) in locks
                    .iter()
                    .filter(|(fid, lock)| lock.is_valid() && self.leases.borrow().opener(*fid, id).is_some())
                {
                    let mut all = self.locks.borrow_mut();
                    let table = &mut all.entry(*fid).or_default().table;
                    let before = table.count();
                    table.set(id, *lock);
                    session.locks = (session.locks + table.count()).saturating_sub(before);
                }
                session.phase = if last { Phase::Live } else { Phase::Reclaiming };
            }
        })?;
        self.check_grace();
        Ok(())
    }

    pub(super) async fn evict(self: &Rc<Self>, id: SessionId) -> Result<()> {
        if self.with_session(id, |session| session.phase = Phase::Leaving).is_err() {
            return Ok(());
        }
        self.see_off(id).await
    }

    /// Whether the session has missed its renewal by more than this server's own stalls could explain.
    pub(super) fn has_lapsed(&self, id: SessionId) -> bool {
        self.with_session(id, |session| session.lapsed && session.is_active()).unwrap_or(false)
    }

    /// Frees what a lapsed session holds. It takes effect at once, before a poll that is already queued can renew the
    /// lease, and the result commits that.
    pub(super) fn set_aside(self: &Rc<Self>, id: SessionId) -> impl Future<Output = Result<()>> + use<> {
        let phases = self.with_session(id, |session| {
            // Its locks stand for those of its own clients, who may go on without it.
            let recovers_locks = session.owner.is_some_and(|owner| owner.recovers_locks);
            self.log_eviction(if recovers_locks { "evicting" } else { "suspending" }, session, LAPSED);
            let before = session.phase;
            session.phase = if recovers_locks { Phase::Leaving } else { Phase::Suspending };
            (before, session.phase)
        });
        let service = self.clone();
        async move {
            match phases? {
                (_, Phase::Leaving) => service.see_off(id).await,
                (before, _) => service.suspend(id, before).await,
            }
        }
    }

    async fn suspend(self: &Rc<Self>, id: SessionId, before: Phase) -> Result<()> {
        // Durable first, or after a restart the session could reclaim what others were given.
        self.propose(&Command::Suspend(id)).await?;
        let count = self.tables().suspensions(id)?.count;
        let identity = data_identity(id, count.wrapping_sub(1));
        self.fence(identity, Command::Fenced(identity));
        let suspended = self.with_session(id, |session| {
            session.phase = Phase::Suspended;
            session.suspensions = count;
            session.notices.clear();
            session.opened_by_name.clear();
        });
        if suspended.is_err() {
            // It is being evicted.
            return Ok(());
        }
        if before == Phase::Reclaiming {
            self.absences.borrow_mut().add_unknown(id);
        }
        let files = self.leases.borrow_mut().drop_session(id);
        for (fid, opener) in files {
            let locks = self.locks.borrow().get(&fid).map(|locks| locks.table.locks_of(id).collect());
            self.absences.borrow_mut().park(id, fid, opener, locks.unwrap_or_default());
            self.drop_locks(id, fid);
        }
        self.watchers.borrow_mut().drop_session(id);
        self.check_grace();
        Ok(())
    }

    /// Evicts a session against its will.
    pub(super) async fn expel(self: &Rc<Self>, id: SessionId, why: &str) -> Result<()> {
        let _ = self.with_session(id, |session| self.log_eviction("evicting", session, why));
        self.evict(id).await
    }

    /// A session's id is left out, since it is what a capability is bound to.
    fn log_eviction(&self, action: &str, session: &Session, why: &str) {
        tracing::warn!("{action} {}, {why}", session.holder);
        self.counters.evictions.update(|count| count + 1);
    }

    pub(super) fn report_sessions(&self, after: Option<SessionId>) -> Vec<SessionReport> {
        let report = |(id, session): (&SessionId, &Session)| SessionReport {
            session: *id,
            key: session.holder.key.clone(),
            client: session.holder.caller.as_ref().map(|caller| (caller.id, caller.host.clone())),
            process: session.process,
            open_files: self.leases.borrow().files_of(*id) as u64,
            locks: session.locks as u64,
            lapsed: session.lapsed,
        };
        let rest = (after.map_or(Bound::Unbounded, Bound::Excluded), Bound::Unbounded);
        self.sessions.borrow().range(rest).map(report).take(BATCH).collect()
    }

    async fn see_off(self: &Rc<Self>, id: SessionId) -> Result<()> {
        // Durable first, or after a restart the session could reclaim what others were given.
        self.propose(&Command::Evict(id)).await?;
        self.fence(data_identity(id, self.tables().suspensions(id)?.count), Command::Forget(id));
        self.absences.borrow_mut().remove(id);
        let gone = self.sessions.borrow_mut().remove(&id);
        gone.iter().for_each(|session| session.noticed.notify_waiters());
        if let Some(Session { owner: Some(owner @ Owner { recovers_locks: true, .. }), holder, .. }) = gone {
            let orphan_holder = orphan_holder(&holder.key, owner);
            self.transfer_locks(id, orphan_holder);
            self.orphaned_locks
                .borrow_mut()
                .insert(orphan_holder, self.node.env.lease_clock() + ORPHANED_LOCK_TIME);
        }
        self.close_all(id);
        self.watchers.borrow_mut().drop_session(id);
        self.check_grace();
        Ok(())
    }

    fn close_all(&self, id: SessionId) {
        let files = self.leases.borrow_mut().drop_session(id);
        files.into_iter().for_each(|(fid, _)| self.drop_locks(id, fid));
        self.wake_reaper.notify_one();
    }

    pub(super) async fn watch_sessions(self: Rc<Self>) {
        loop {
            let asleep = self.node.env.lease_clock();
            sleep(WATCH_INTERVAL).await;
            let now = self.node.env.lease_clock();
            // Time in which this server did not run is not held against its clients.
            let stalled = (now - asleep).saturating_sub(2 * WATCH_INTERVAL);
            self.orphaned_locks
                .borrow_mut()
                .extract_if(.., |_, ends| now > *ends)
                .for_each(|(orphan_holder, _)| self.close_all(orphan_holder));
            self.waits.borrow_mut().expire(now);
            let mut lapsed = Vec::new();
            let mut abandoned = Vec::new();
            for (&id, session) in self.sessions.borrow_mut().iter_mut() {
                session.lease_ends += stalled;
                session.lapsed = now > session.lease_ends;
                // What a writer without the exclusive lease has yet to send would land on newer data.
                let in_the_way = |session: &Session| {
                    session.phase == Phase::Reclaiming
                        || session.notices.values().any(|(_, awaited)| !awaited.is_closed())
                        || self.leases.borrow().shares_writing(id)
                };
                if session.is_abandoned(now) {
                    abandoned.push(id);
                } else if session.lapsed
                    && session.is_active()
                    && (now > session.lease_ends + LENIENCE || in_the_way(session))
                {
                    lapsed.push(id);
                }
            }
            if self.absences.borrow().guesses > MAX_GUESSES {
                abandoned.extend(self.absences.borrow().unknown());
                self.absences.borrow_mut().guesses = 0;
            }
            for id in lapsed {
                let commit = self.set_aside(id);
                self.node.env.spawn_local(async move { drop(commit.await) });
            }
            abandoned.into_iter().for_each(|id| self.abandon(id));
        }
    }

    fn abandon(self: &Rc<Self>, id: SessionId) {
        let leaves = self.with_session(id, |session| {
            if session.is_active() {
                self.log_eviction("evicting", session, LAPSED);
            }
            session.phase = Phase::Leaving;
        });
        if leaves.is_ok() {
            let service = self.clone();
            self.node.env.spawn_local(async move { drop(service.see_off(id).await) });
        }
    }
}
