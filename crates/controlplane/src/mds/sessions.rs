//! Clients' sessions: their start, renewal, notices, reclaim after a restart, and eviction.
//!
//! An evicted session's leases go at once, but it may still have writes on their way. So each OST
//! is told to refuse it, and whoever needs a file that may have been written waits for the OSTs of
//! that file to have done so, or for the session's capabilities to expire.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use futures_util::future::join_all;
use sheen_lnet::Lane;
use sheen_proto::lock::Lock;
use sheen_proto::mds::{BATCH, Claim, Demand, LEASE_TIME, Notice, Polled};
use sheen_proto::oss::ObjectStat;
use sheen_proto::{Error, Fid, OstIndex, RequestId, Result, SessionId, Target, capability, oss};
use sheen_volume::Key;
use tokio::sync::{Notify, oneshot};
use tokio::time::{Instant, sleep, timeout};

use super::Service;
use super::leases::Opener;
use crate::mdt::Command;
use crate::mdt::tables::{SESSIONS, SessionRow};

/// How long a poll waits for a notice.
const POLL_TIME: Duration = Duration::from_secs(2);
const WATCH_INTERVAL: Duration = Duration::from_millis(250);
/// A session whose lease has lapsed is kept this much longer, unless it is in someone's way.
const LENIENCE: Duration = Duration::from_secs(60);
/// How far the servers' clocks may differ.
const CLOCK_SKEW: Duration = Duration::from_secs(30);

pub(super) struct Session {
    owner: Option<u128>,
    phase: Phase,
    lease_ends: Instant,
    lapsed: bool,
    floor: u64,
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

impl Session {
    fn new(owner: Option<u128>, phase: Phase) -> Self {
        Self {
            owner,
            phase,
            lease_ends: Instant::now() + LEASE_TIME,
            lapsed: false,
            floor: 0,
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
                self.sessions.borrow_mut().insert(id, Session::new(row.owner, Phase::Reclaiming));
            }
        }
        self.check_grace();
        Ok(())
    }

    fn with_session<T>(&self, id: SessionId, work: impl FnOnce(&mut Session) -> T) -> Result<T> {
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

    /// Refuses a late copy of an open or a close that has been answered.
    pub(super) fn check_order(&self, id: RequestId) -> Result<()> {
        let floor = self.with_session(id.session, |session| {
            session.floor = session.floor.max(id.floor);
            session.floor
        })?;
        if id.number < floor {
            Err(Error::invalid("the request's number is below its session's floor"))
        } else {
            Ok(())
        }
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

    pub(super) async fn connect(self: &Rc<Self>, id: SessionId, owner: Option<u128>) -> Result<u64> {
        let replaced = |(other, session): (&SessionId, &Session)| {
            (*other != id && owner.is_some() && session.owner == owner).then_some(*other)
        };
        let replaced: Vec<_> = self.sessions.borrow().iter().filter_map(replaced).collect();
        for session in replaced {
            self.evict(session).await?;
        }
        self.group.propose::<()>(&Command::Connect { session: id, owner }).await?;
        let row = self.group.rows().get::<SessionRow>(&Key::new(SESSIONS).u128(id.0))?;
        row.filter(|row| !row.evicted).ok_or(Error::Evicted)?;
        // A retry may find the session awaiting reclaim, if the MDS restarted. It has nothing open.
        self.sessions.borrow_mut().entry(id).or_insert_with(|| Session::new(owner, Phase::Live));
        self.reclaim(id, self.incarnation, (&[], &[]), true)?;
        Ok(self.incarnation)
    }

    pub(super) async fn poll(&self, id: SessionId, incarnation: u64, after: u64) -> Result<Polled> {
        let noticed = self.with_session(id, |session| {
            (session.lease_ends, session.lapsed) = (Instant::now() + LEASE_TIME, false);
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
        incarnation: u64,
        (claims, locks): (&[Claim], &[(Fid, Lock)]),
        last: bool,
    ) -> Result<()> {
        self.with_session(id, |session| {
            if incarnation == self.incarnation && session.phase == Phase::Reclaiming {
                session.lease_ends = Instant::now() + LEASE_TIME;
                for &Claim { fid, access, lease, paged } in claims {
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
                    self.locks.borrow_mut().entry(*fid).or_default().table.set(id, *lock);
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
        self.log_eviction(id);
        self.evict(id).await
    }

    fn log_eviction(&self, id: SessionId) {
        tracing::warn!("evicting client {id}, which has not renewed its lease");
        self.counters.evictions.update(|count| count + 1);
    }

    async fn see_off(self: &Rc<Self>, id: SessionId) -> Result<()> {
        // Durable first, or after a restart the session could reclaim what others were given.
        self.group.propose::<()>(&Command::Evict(id)).await?;
        self.fence(id);
        self.sessions
            .borrow_mut()
            .remove(&id)
            .into_iter()
            .for_each(|session| session.noticed.notify_waiters());
        let files = self.leases.borrow_mut().drop_session(id);
        files.into_iter().for_each(|fid| self.drop_locks(id, fid));
        self.watchers.borrow_mut().drop_session(id);
        self.check_grace();
        self.wake_reaper.notify_one();
        Ok(())
    }

    fn fence(self: &Rc<Self>, session: SessionId) {
        let (service, osts) = (self.clone(), self.osts());
        self.fences.borrow_mut().extend(osts.iter().map(|ost| ((*ost, session), None)));
        self.node.env.spawn_local(async move {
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
            let _ = service.group.propose::<()>(&Command::Forget(session)).await;
        });
    }

    /// Waits until no evicted session can change anything on `osts`.
    pub(super) async fn fenced(&self, osts: &[OstIndex]) -> Result<()> {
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
            let asleep = Instant::now();
            sleep(WATCH_INTERVAL).await;
            let now = Instant::now();
            // Time in which this server did not run is not held against its clients.
            let stalled = (now - asleep).saturating_sub(2 * WATCH_INTERVAL);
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
                    self.log_eviction(id);
                    // Now, before a poll that is already queued can renew the lease.
                    session.phase = Phase::Leaving;
                    let service = self.clone();
                    self.node.env.spawn_local(async move { drop(service.see_off(id).await) });
                }
            }
        }
    }
}
