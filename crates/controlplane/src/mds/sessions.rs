//! Clients' sessions: their start, renewal, notices, reclaim after a restart, and eviction.
//!
//! An evicted session's leases go at once, but it may still have writes on their way. So each OST
//! is told to refuse it, and whoever needs a file that may have been written waits for the OSTs of
//! that file to have done so, or for the session's capabilities to expire.

use std::cmp::Ordering;
use std::collections::BTreeMap;
use std::ops::Bound;
use std::rc::Rc;
use std::time::Duration;

use futures_util::future::join_all;
use sheen_lnet::{Caller, Lane};
use sheen_proto::activity::Label;
use sheen_proto::capability::Access;
use sheen_proto::lock::Lock;
use sheen_proto::mds::{BATCH, Claim, Demand, ESTATE_TIME, LEASE_TIME, Notice, Owner, Polled, SessionReport};
use sheen_proto::oss::ObjectStat;
use sheen_proto::{Error, Fid, OstIndex, RequestId, Result, SessionId, Target, capability, encode, oss};
use sheen_volume::Key;
use tokio::sync::{Notify, oneshot};
use tokio::time::{Instant, sleep, timeout};

use super::Service;
use super::access::Holder;
use super::leases::Opener;
use super::walks::Walks;
use crate::mdt::Command;
use crate::mdt::tables::{SESSIONS, SessionRow};

/// How long a poll waits for a notice.
const POLL_TIME: Duration = Duration::from_secs(2);
const WATCH_INTERVAL: Duration = Duration::from_millis(250);
/// A session whose lease has lapsed is kept this much longer, unless it is in someone's way.
const LENIENCE: Duration = Duration::from_secs(60);
/// How far the servers' clocks may differ.
const CLOCK_SKEW: Duration = Duration::from_secs(30);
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
    /// Its eviction is being committed.
    Leaving,
}

/// The fences that an OST has yet to acknowledge, and its last error.
pub(super) type Fences = BTreeMap<(OstIndex, SessionId), Option<Error>>;

/// Stands in for an evicted session as the holder of its locks. No other key can name it.
fn estate(key: &str, owner: Owner) -> SessionId {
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
            floor: 0,
            opened_by_name: BTreeMap::new(),
            closed: BTreeMap::new(),
            walks: Walks::default(),
            notices: BTreeMap::new(),
            noticed: Rc::default(),
        }
    }
}

impl Service {
    pub(super) fn load_sessions(self: &Rc<Self>) -> Result<()> {
        for (key, row) in
            self.group.rows().scan::<SessionRow>(Key::new(SESSIONS).and_extensions(), usize::MAX)?
        {
            let id = SessionId(key.fields().u128()?);
            if row.evicted {
                self.fence(id);
            } else {
                self.sessions
                    .borrow_mut()
                    .insert(id, Session::new(row, Phase::Reclaiming, self.node.env.lease_clock()));
            }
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
        self.with_session(id, |_| ())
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
        if self.in_grace.get() && self.sessions.borrow().values().all(|session| session.phase == Phase::Live)
        {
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
            let (mut sessions, now) = (self.sessions.borrow_mut(), self.node.env.lease_clock());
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
        let estate = owner.map(|owner| estate(&caller.claim.name, owner));
        replaced
            .iter()
            .chain(&estate)
            .filter(|_| inherits)
            .for_each(|session| self.bequeath_locks(*session, id));
        for session in replaced {
            self.evict(session).await?;
        }
        // This may be a late copy, from before the session opened files. So it has to reclaim like any other.
        Ok(if phase == Phase::Reclaiming { 0 } else { self.incarnation })
    }

    pub(super) async fn poll(
        &self,
        (id, process): (SessionId, Label),
        incarnation: u64,
        after: u64,
    ) -> Result<Polled> {
        let noticed = self.with_session(id, |session| {
            (session.lease_ends, session.lapsed) = (self.node.env.lease_clock() + LEASE_TIME, false);
            session.process = process;
            session.noticed.clone()
        })?;
        if incarnation != self.incarnation {
            return Ok(Polled::Restarted(self.incarnation));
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
        if due()?.is_empty() {
            let _ = timeout(POLL_TIME, noticed.notified()).await;
        }
        due().map(Polled::Notices)
    }

    /// Sends a notice, and waits until the session has acted on it or is evicted.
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
        if let Some(session) = self.sessions.borrow_mut().get_mut(&id) {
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
        (claims, locks): (&[Claim], &[(Fid, Lock)]),
        last: bool,
    ) -> Result<()> {
        self.with_session(id, |session| {
            if incarnation == self.incarnation && session.phase == Phase::Reclaiming {
                session.lease_ends = self.node.env.lease_clock() + LEASE_TIME;
                session.floor = session.floor.max(floor);
                let possible = |claim: &&Claim| {
                    !claim.fid.is_read_only()
                        || (claim.access == Access::Read && !claim.lease.writes_behind())
                };
                for &Claim { fid, access, lease, paged } in claims.iter().filter(possible) {
                    self.leases.borrow_mut().set(
                        fid,
                        id,
                        Some(Opener { access, lease, paged, ..Opener::NEW }),
                    );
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
        self.with_session(id, |session| session.lapsed).unwrap_or(false)
    }

    pub(super) async fn evict_lapsed(self: &Rc<Self>, id: SessionId) -> Result<()> {
        self.expel(id, LAPSED).await
    }

    /// Evicts a session against its will.
    pub(super) async fn expel(self: &Rc<Self>, id: SessionId, why: &str) -> Result<()> {
        let _ = self.with_session(id, |session| self.log_eviction(session, why));
        self.evict(id).await
    }

    /// A session's id is left out, since it is what a capability is bound to.
    fn log_eviction(&self, session: &Session, why: &str) {
        tracing::warn!("evicting {}, {why}", session.holder);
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
        self.fence(id);
        let gone = self.sessions.borrow_mut().remove(&id);
        gone.iter().for_each(|session| session.noticed.notify_waiters());
        if let Some(Session { owner: Some(owner @ Owner { bequeaths: true, .. }), holder, .. }) = gone {
            let estate = estate(&holder.key, owner);
            self.bequeath_locks(id, estate);
            self.estates.borrow_mut().insert(estate, self.node.env.lease_clock() + ESTATE_TIME);
        }
        self.close_all(id);
        self.watchers.borrow_mut().drop_session(id);
        self.check_grace();
        Ok(())
    }

    fn close_all(&self, id: SessionId) {
        let files = self.leases.borrow_mut().drop_session(id);
        files.into_iter().for_each(|fid| self.drop_locks(id, fid));
        self.wake_reaper.notify_one();
    }

    fn fence(self: &Rc<Self>, session: SessionId) {
        // An OST that is new to the last leader may be in a layout before it is in this member's map.
        let service = self.clone();
        self.unlisted_fences.update(|count| count + 1);
        self.node.env.spawn_local(async move {
            let osts: Vec<_> = service.node.cluster.refresh().await.osts().collect();
            service.fences.borrow_mut().extend(osts.iter().map(|ost| ((*ost, session), None)));
            service.unlisted_fences.update(|count| count - 1);
            service.progress.notify_waiters();
            let fence = async |ost: &OstIndex| {
                let (target, request) = (Target::Ost(*ost), oss::Request::Fence { session });
                let insist = async {
                    while let Err(error) =
                        service.node.cluster.call::<()>(target, Lane::Urgent, &request).await
                    {
                        service.fences.borrow_mut().insert((*ost, session), Some(error));
                        service.progress.notify_waiters();
                        sleep(Duration::from_secs(1)).await;
                    }
                };
                let _ = timeout(capability::LIFETIME + CLOCK_SKEW, insist).await;
                service.fences.borrow_mut().remove(&(*ost, session));
                service.progress.notify_waiters();
            };
            join_all(osts.iter().map(fence)).await;
            let _ = service.propose(&Command::Forget(session)).await;
        });
    }

    /// Waits until no evicted session can change anything on `osts`.
    pub(super) async fn fenced(&self, osts: &[OstIndex]) -> Result<()> {
        while self.unlisted_fences.get() > 0 {
            self.progress.notified().await;
        }
        for ost in osts {
            let all = (*ost, SessionId(0))..=(*ost, SessionId(u128::MAX));
            let pending = || self.fences.borrow().range(all.clone()).next().map(|(_, error)| error.clone());
            while let Some(error) = pending() {
                error.map_or(Ok(()), Err)?;
                self.progress.notified().await;
            }
        }
        Ok(())
    }

    pub(super) async fn watch_sessions(self: Rc<Self>) {
        loop {
            let asleep = self.node.env.lease_clock();
            sleep(WATCH_INTERVAL).await;
            let now = self.node.env.lease_clock();
            // Time in which this server did not run is not held against its clients.
            let stalled = (now - asleep).saturating_sub(2 * WATCH_INTERVAL);
            self.estates
                .borrow_mut()
                .extract_if(.., |_, ends| now > *ends)
                .for_each(|(estate, _)| self.close_all(estate));
            for (&id, session) in self.sessions.borrow_mut().iter_mut() {
                session.lease_ends += stalled;
                session.lapsed = now > session.lease_ends;
                // What a writer without the exclusive lease has yet to send would land on newer data.
                let in_the_way = || {
                    session.phase == Phase::Reclaiming
                        || session.notices.values().any(|(_, awaited)| !awaited.is_closed())
                        || self.leases.borrow().shares_writing(id)
                };
                let due = session.lapsed && (now > session.lease_ends + LENIENCE || in_the_way());
                if due && session.phase != Phase::Leaving {
                    self.log_eviction(session, LAPSED);
                    // Now, before a poll that is already queued can renew the lease.
                    session.phase = Phase::Leaving;
                    let service = self.clone();
                    self.node.env.spawn_local(async move { drop(service.see_off(id).await) });
                }
            }
        }
    }
}
