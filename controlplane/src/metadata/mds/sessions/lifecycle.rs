//! Clients' sessions: their start, renewal, notices, reclaim after a restart, suspension and eviction.
//!
//! A session whose lease has lapsed is *suspended*: it loses its leases, watches and locks, and may come back for its
//! files. One that is *evicted* has ended.

use std::rc::Rc;
use std::time::Duration;

use sheen_lnet::Caller;
use sheen_proto::activity::Label;
use sheen_proto::mds::{Connect, Demand, Notice, Poll, Polled, Reclaim, Response, SessionReport};
use sheen_proto::{Error, Fid, Result, SessionId};
use sheen_volume::Key;
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep, timeout};

use crate::metadata::mds::service::Service;
use crate::metadata::mds::state::absences::Absences;
use crate::metadata::mds::state::sessions::{Overdue, POLL_TIME, Phase, Renewal, SetAside, orphan_holder};
use crate::metadata::mdt::Command;
use crate::metadata::mdt::rows::{Presence, SessionRow, Suspensions};
use crate::metadata::mdt::tables::{FENCES, OPEN_ORPHANS, SESSIONS, data_identity};

const WATCH_INTERVAL: Duration = Duration::from_millis(250);
const LAPSED: &str = "which has not renewed its lease";

impl Service {
    pub(crate) fn load_sessions(self: &Rc<Self>) -> Result<()> {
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
            self.sessions.load(
                id,
                row.owner,
                row.key,
                Suspensions { count, presence },
                self.node.env.lease_clock(),
            );
        }
        self.check_grace();
        Ok(())
    }

    fn check_grace(&self) {
        if self.sessions.try_end_grace() {
            self.absences.borrow_mut().release_old_orphans();
            self.progress.notify_waiters();
        }
    }

    /// Waits until the leases from before a restart are known.
    pub(crate) async fn after_grace(&self) {
        while self.sessions.in_grace() {
            self.progress.notified().await;
        }
    }

    pub(crate) async fn connect(self: &Rc<Self>, connect: Connect, caller: &Rc<Caller>) -> Result<u64> {
        let Connect { session: id, owner, inherits } = connect;
        self.sessions.check_room(id, caller, self.node.limits.sessions)?;
        self.propose(Command::Connect { session: id, owner, key: caller.claim.name.clone() }).await?;
        let row = self.group.rows().get::<SessionRow>(&Key::new(SESSIONS).u128(id.0))?;
        let row = row.filter(|row| !row.evicted).ok_or(Error::Evicted)?;
        // Others may have come in during the commit.
        if let Err(crowded) = self.sessions.check_room(id, caller, self.node.limits.sessions)
            && !self.sessions.contains(id)
        {
            self.see_off(id).await?;
            return Err(crowded);
        }
        let phase = self.sessions.connect(id, row, caller, self.node.env.lease_clock())?;
        let replaced = self.sessions.replaced_by(id, owner, &caller.claim.name);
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

    pub(crate) async fn poll(&self, poll: Poll, process: Label) -> Result<Polled> {
        let Poll { session: id, incarnation, after, suspensions, .. } = poll;
        let Renewal { phase, suspensions: count, overdue } =
            self.sessions.renew(&poll, process, self.node.env.lease_clock())?;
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
            self.propose(Command::Resume(id, Suspensions { count, presence: Presence::Returning })).await?;
            self.sessions.resume(id, count, self.node.env.lease_clock())?;
        }
        let due = || self.sessions.notices_after(id, after);
        // Otherwise the client's calls are waiting for this answer.
        if due()?.is_empty() && !overdue && phase != Phase::Suspended {
            let noticed = self.sessions.noticed(id)?;
            let _ = timeout(POLL_TIME, noticed.notified()).await;
        }
        due().map(Polled::Notices)
    }

    /// Sends a notice, and waits until the session has acted on it, or has lost its leases.
    pub(crate) async fn demand(&self, id: SessionId, fid: Fid, demand: Demand) -> Response {
        self.notify(id, fid, demand).await.unwrap_or_default()
    }

    /// Sends a notice. The receiver completes as [`Service::demand`] does.
    pub(crate) fn notify(&self, id: SessionId, fid: Fid, demand: Demand) -> oneshot::Receiver<Response> {
        self.sessions.notify(id, Notice { id: self.next_serial(), fid, demand })
    }

    pub(crate) fn reclaim(&self, reclaim: &Reclaim) -> Result<()> {
        let Reclaim { session: id, incarnation, ref live, ref claims, ref locks, last } = *reclaim;
        if self.sessions.is_evicted(id) {
            return Err(Error::Evicted);
        }
        if incarnation == self.incarnation
            && self.sessions.begin_reclaim(id, live, self.node.env.lease_clock())?
        {
            for claim in claims {
                self.leases.borrow_mut().reclaim(id, *claim);
            }
            for &(fid, lock) in locks {
                if lock.is_valid() && self.leases.borrow().opener(fid, id).is_some() {
                    self.note_lock_change(id, fid, self.locks.reclaim(id, fid, lock));
                }
            }
            if last {
                self.sessions.end_reclaim(id)?;
            }
        }
        self.check_grace();
        Ok(())
    }

    pub(crate) async fn evict(self: &Rc<Self>, id: SessionId) -> Result<()> {
        if self.sessions.leave(id).is_err() {
            return Ok(());
        }
        self.see_off(id).await
    }

    /// Frees what a lapsed session holds. It takes effect at once, before a poll that is already queued can renew the
    /// lease, and the result commits that.
    pub(crate) fn set_aside(self: &Rc<Self>, id: SessionId) -> impl Future<Output = Result<()>> + use<> {
        let verdict = self.sessions.describe(id).and_then(|holder| {
            let verdict = self.sessions.set_aside(id)?;
            let action = if verdict == SetAside::Evict { "evicting" } else { "suspending" };
            self.log_eviction(action, &holder, LAPSED);
            Ok(verdict)
        });
        let service = self.clone();
        async move {
            match verdict? {
                SetAside::Evict => service.see_off(id).await,
                SetAside::Suspend { before } => service.suspend(id, before).await,
            }
        }
    }

    async fn suspend(self: &Rc<Self>, id: SessionId, before: Phase) -> Result<()> {
        // Durable first, or after a restart the session could reclaim what others were given.
        self.propose(Command::Suspend(id)).await?;
        let count = self.tables().suspensions(id)?.count;
        let identity = data_identity(id, count.wrapping_sub(1));
        self.fence(identity, Command::Fenced(identity));
        if self.sessions.suspend(id, count).is_err() {
            // It is being evicted.
            return Ok(());
        }
        if before == Phase::Reclaiming {
            self.absences.borrow_mut().add_unknown(id);
        }
        let files = self.leases.borrow_mut().drop_session(id);
        for (fid, opener) in files {
            self.absences.borrow_mut().park(id, fid, opener, self.locks.of(id, fid));
            self.drop_locks(id, fid);
        }
        self.watchers.borrow_mut().drop_session(id);
        self.delegations.borrow_mut().end(id);
        self.check_grace();
        Ok(())
    }

    /// Has a session evicted against its will, once its client and its kernel can no longer answer from their caches.
    pub(crate) fn expel(&self, id: SessionId, why: &str) {
        if let Ok(holder) =
            self.sessions.describe(id).and_then(|holder| self.sessions.expel(id).map(|()| holder))
        {
            self.log_eviction("evicting", &holder, why);
        }
    }

    pub(crate) async fn until_gone(&self, id: SessionId) {
        while self.sessions.contains(id) {
            sleep(WATCH_INTERVAL / 10).await;
        }
    }

    /// A session's id is left out, since it is what a capability is bound to.
    fn log_eviction(&self, action: &str, holder: &str, why: &str) {
        tracing::warn!("{action} {holder}, {why}");
        self.counters.evictions.update(|count| count + 1);
    }

    pub(crate) fn report_sessions(&self, after: Option<SessionId>) -> Vec<SessionReport> {
        self.sessions.report(after, |id| self.leases.borrow().files_of(id))
    }

    async fn see_off(self: &Rc<Self>, id: SessionId) -> Result<()> {
        // Durable first, or after a restart the session could reclaim what others were given.
        self.propose(Command::Evict(id)).await?;
        self.fence(data_identity(id, self.tables().suspensions(id)?.count), Command::Forget(id));
        self.absences.borrow_mut().remove(id);
        // Whoever waits for one of its notices goes on once all that it held is free.
        let gone = self.sessions.remove(id);
        if let Some(orphan_holder) = gone.as_ref().and_then(|gone| gone.orphan_holder()) {
            self.transfer_locks(id, orphan_holder);
            self.locks.keep_orphaned(orphan_holder, self.node.env.lease_clock());
        }
        self.close_all(id);
        self.watchers.borrow_mut().drop_session(id);
        self.delegations.borrow_mut().end(id);
        self.check_grace();
        Ok(())
    }

    fn close_all(&self, id: SessionId) {
        let files = self.leases.borrow_mut().drop_session(id);
        files.into_iter().for_each(|(fid, _)| self.drop_locks(id, fid));
        self.reaper.wake();
    }

    pub(crate) async fn watch_sessions(self: Rc<Self>) {
        loop {
            let asleep = self.node.env.lease_clock();
            sleep(WATCH_INTERVAL).await;
            let now = self.node.env.lease_clock();
            // Time in which this server did not run is not held against its clients.
            let stalled = (now - asleep).saturating_sub(2 * WATCH_INTERVAL);
            self.locks.expire(now).into_iter().for_each(|orphan_holder| self.close_all(orphan_holder));
            let Overdue { lapsed, mut abandoned } =
                self.sessions.expire(now, stalled, |id| self.leases.borrow().shares_writing(id));
            abandoned.extend(self.absences.borrow_mut().take_too_costly());
            for id in lapsed {
                let commit = self.set_aside(id);
                self.node.env.spawn_local(async move { drop(commit.await) });
            }
            abandoned.into_iter().for_each(|id| self.abandon(id));
            let due = self.delegations.borrow().due(Instant::now());
            due.into_iter().for_each(|holder| _ = self.begin_recall(holder));
        }
    }

    fn abandon(self: &Rc<Self>, id: SessionId) {
        if let Ok(holder) = self.sessions.check(id).and_then(|()| self.sessions.describe(id)) {
            self.log_eviction("evicting", &holder, LAPSED);
        }
        if self.sessions.leave(id).is_ok() {
            let service = self.clone();
            self.node.env.spawn_local(async move { drop(service.see_off(id).await) });
        }
    }
}
