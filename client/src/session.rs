//! One session with one MDT: its lease time, its notices, and the files open under it.
//!
//! The lease is counted from when a renewal was *sent*, so it ends here before it ends at the MDS.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::pin::pin;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::future::{join, join_all};
use futures_util::{StreamExt, stream};
use rustix_futex_sync::Mutex;
use sheen_cluster::{Numbers, Validity, job};
use sheen_hw::Task;
use sheen_lnet::Lane;
use sheen_proto::loan::{Author, NameHash};
use sheen_proto::mds::{
    Attempt, BATCH, Demand, LEASE_TIME, Name, Notice, Owner, Polled, Request, Response, first_serial,
};
use sheen_proto::view::CacheGrants;
use sheen_proto::{Call, Error, Fid, MdtIndex, OstIndex, RequestId, Result, SessionId, Target, mds};
use tokio::sync::{Notify, oneshot};
use tokio::time::{Instant, sleep, timeout};

use crate::base::Base;
use crate::cache::{Cache, Sent};
use crate::log::sender::Signals;
use crate::ost_account::OstAccount;
use crate::recalls::Recalls;
use crate::session_file::SessionFile;

/// The margin covers clocks that run at different rates.
const VALIDITY: Duration = Duration::from_millis(LEASE_TIME.as_secs() * 900);

/// What a file can reach of its client's other sessions. It keeps nothing alive.
pub(crate) struct Registry<F> {
    pub(crate) sessions: Mutex<BTreeMap<MdtIndex, Weak<Session<F>>>>,
    /// The files that an unlock may have to publish.
    pub(crate) shared_files: Mutex<BTreeMap<Fid, Weak<F>>>,
}

impl<F> Registry<F> {
    pub(crate) fn new() -> Self {
        Self { sessions: Mutex::default(), shared_files: Mutex::default() }
    }

    fn is_author(&self, author: Author) -> bool {
        let sessions: Vec<_> = self.sessions.lock().values().filter_map(Weak::upgrade).collect();
        sessions.iter().any(|session| Author::of(session.id) == author)
    }
}

/// Each of its files, an `F`, keeps it alive.
pub(crate) struct Session<F> {
    pub(crate) id: SessionId,
    mdt: Target,
    pub(crate) base: Arc<Base>,
    pub(crate) registry: Arc<Registry<F>>,
    pub(crate) numbers: Arc<Numbers>,
    pub(crate) state: Mutex<State<F>>,
    pub(crate) cache: Mutex<Cache>,
    /// Signalled when the lease is renewed or ends, and when a file comes further after a suspension.
    pub(crate) changed: Notify,
    pub(crate) log_signals: Signals,
    poller: Mutex<Option<Task>>,
}

pub(crate) struct State<F> {
    /// `None` once the session has ended.
    lease: Option<Validity>,
    /// How often the MDS has suspended it.
    pub(crate) suspensions: u32,
    /// The latest of the MDS that it has heard of.
    incarnation: u64,
    pub(crate) files: BTreeMap<Fid, Weak<F>>,
    /// A grant with a lower serial may have been recalled, or forgotten, before it got here.
    pub(crate) lowest_serial: u64,
    /// The highest serial of any file that has since been closed.
    pub(crate) closed_serial: u64,
    osts: BTreeMap<OstIndex, Arc<OstAccount>>,
    /// Files with writes that have not been sent.
    pub(crate) unsent: BTreeMap<Fid, Weak<F>>,
    /// Whether a task is watching those.
    pub(crate) sends_unsent: bool,
    pub(crate) swept: Instant,
    /// Whether the memory for writes is all taken by ones that do not end.
    pub(crate) memory_stuck: bool,
    /// The notices that have been acted on since the last request that said so, if one is under way.
    acted_on: Option<Vec<(u64, Response)>>,
}

/// A change of this session's own. The cache sets its inodes aside for as long as this lives.
struct OwnChange<'a> {
    cache: &'a Mutex<Cache>,
    inodes: &'a [Fid],
    names: &'a [&'a Name],
    cache_grants: CacheGrants,
    sent: Sent,
}

impl Drop for OwnChange<'_> {
    fn drop(&mut self) {
        let cache_grants = std::mem::take(&mut self.cache_grants);
        self.cache.lock().end_change(self.inodes, self.names, cache_grants, self.sent);
    }
}

impl<F: SessionFile> Session<F> {
    pub(crate) async fn begin(
        base: Arc<Base>,
        registry: Arc<Registry<F>>,
        index: MdtIndex,
        owner: Option<Owner>,
        inherits: bool,
    ) -> Result<Arc<Self>> {
        let mdt = Target::Mdt(index);
        let cache = Mutex::new(Cache::new(base.cluster.map().mdts().count()));
        let id = SessionId(base.env.random());
        let lease = Some(Validity::from_now(&base.env, VALIDITY));
        let incarnation =
            base.cluster.call(mdt, Lane::Urgent, &mds::Connect { session: id, owner, inherits }).await?;
        let state = Mutex::new(State {
            lease,
            suspensions: 0,
            incarnation,
            files: BTreeMap::new(),
            lowest_serial: 0,
            closed_serial: 0,
            osts: BTreeMap::new(),
            unsent: BTreeMap::new(),
            sends_unsent: false,
            swept: Instant::now(),
            memory_stuck: false,
            acted_on: None,
        });
        let session = Arc::new(Self {
            id,
            mdt,
            base,
            registry,
            numbers: Numbers::new(id),
            state,
            cache,
            changed: Notify::new(),
            log_signals: Signals::default(),
            poller: Mutex::default(),
        });
        session.registry.sessions.lock().insert(index, Arc::downgrade(&session));
        let keep = keep(Arc::downgrade(&session), session.base.clone(), mdt, id, incarnation);
        *session.poller.lock() = Some(session.base.env.task(keep));
        Ok(session)
    }

    /// Sends a request, and again after a suspension. It has its answer only once.
    pub(crate) async fn call<C: Call<Family = Request>>(
        self: &Arc<Self>,
        lane: Lane,
        request: &C,
    ) -> Result<C::Reply> {
        loop {
            match self.call_once(lane, request).await {
                Err(Error::Suspended) => Box::pin(self.pause()).await,
                answer => return answer,
            }
        }
    }

    /// Gives a suspended session the time to poll.
    pub(crate) async fn pause(&self) {
        let _ = timeout(Duration::from_millis(100), self.changed.notified()).await;
    }

    pub(crate) fn attempt(&self, id: RequestId) -> Attempt {
        Attempt { id, incarnation: self.state.lock().incarnation }
    }

    pub(crate) fn suspensions(&self) -> u32 {
        self.state.lock().suspensions
    }

    pub(crate) async fn call_once<C: Call<Family = Request>>(
        self: &Arc<Self>,
        lane: Lane,
        request: &C,
    ) -> Result<C::Reply> {
        self.base.cluster.call(self.mdt, lane, request).await.inspect_err(|error| self.note(error))
    }

    /// Sends a request whose answer comes with cache grants, and caches those.
    pub(crate) async fn ask<T>(
        self: &Arc<Self>,
        request: &impl Call<Family = Request, Reply = (T, CacheGrants)>,
    ) -> Result<T> {
        let sent = self.cache.lock().now();
        let (answer, cache_grants) = self.call(Lane::Normal, request).await?;
        self.cache.lock().learn(cache_grants, sent);
        Ok(answer)
    }

    /// As [`Session::ask`], for a request that changes `inodes` and `names` with no notice to this
    /// session. It must be run [`Session::to_the_end`], unless its file is lost.
    pub(crate) async fn change<T, C: Call<Family = Request, Reply = (T, CacheGrants)>>(
        self: &Arc<Self>,
        request: impl Fn(Attempt) -> C,
        inodes: &[Fid],
        names: &[&Name],
    ) -> Result<T> {
        for at in names.iter().filter(|_| self.base.has_kernel) {
            self.base.contention.lock().note_change(at.parent, self.base.env.lease_clock());
        }
        let ticket = self.numbers.take();
        let sent = self.cache.lock().begin_change(inodes);
        let mut change =
            OwnChange { cache: &self.cache, inodes, names, cache_grants: CacheGrants::default(), sent };
        self.until_logged(inodes).await;
        self.recalls().attributes(inodes).await;
        let files: Vec<_> = inodes.iter().filter_map(|fid| self.open_file(*fid)).collect();
        for file in &files {
            file.adopt().await;
        }
        let (answer, cache_grants) = loop {
            let attempt = self.attempt(ticket.id());
            match self.call_once(Lane::Normal, &request(attempt)).await {
                // The MDS has restarted, and the session has reclaimed.
                Err(Error::Suspended) if self.attempt(attempt.id) != attempt => {}
                Err(Error::Suspended) => Box::pin(self.pause()).await,
                answer => break answer?,
            }
        };
        change.cache_grants = cache_grants;
        files.iter().for_each(|file| file.note_inode_change());
        Ok(answer)
    }

    pub(crate) fn recalls(&self) -> Recalls<'_> {
        Recalls { base: &self.base, cache: &self.cache }
    }

    /// Has the MDS recall these names from the kernel, although the session may not watch their shard.
    pub(crate) async fn report_lent(self: &Arc<Self>, shard: Fid, names: Vec<NameHash>) {
        let lend = mds::LendNames { session: self.id, shard, names };
        if !lend.names.is_empty() && self.call_once(Lane::Urgent, &lend).await.is_err() {
            self.recalls().wait_out_names().await;
        }
    }

    /// Runs `work` to its end even if the caller gives up.
    pub(crate) fn to_the_end<T: Send + 'static>(
        &self,
        work: impl Future<Output = Result<T>> + Send + 'static,
    ) -> impl Future<Output = Result<T>> {
        // Otherwise every caller's future would have room for it, and be copied with that.
        let work = Box::pin(work);
        async move {
            let (done, outcome) = oneshot::channel();
            self.base.env.spawn(job::carry(async move { drop(done.send(work.await)) }));
            outcome.await.unwrap_or_else(|_| Err(Error::Io("the runtime is shutting down".into())))
        }
    }

    /// Learns of an eviction from any server's answer.
    pub(crate) fn note(self: &Arc<Self>, error: &Error) {
        if matches!(error, Error::Evicted | Error::Revoked) && self.state.lock().lease.take().is_some() {
            self.base.meters.evictions.fetch_add(1, Ordering::Relaxed);
            tracing::warn!("this client was evicted; files that it had open now give errors");
            self.changed.notify_waiters();
            self.cache.lock().forget_all();
            self.recalls().attributes_at_once();
            self.files().iter().for_each(|file| file.note_lost_locks());
            self.base.env.spawn(self.clone().vacate());
        }
    }

    /// Takes back all that the kernel has, since no notice will come any more. The MDS need not wait out the lease then.
    async fn vacate(self: Arc<Self>) {
        join(self.recalls().all(), join_all(self.files().iter().map(|file| file.drop_pages()))).await;
        disconnect(&self.base, self.mdt, self.id).await;
    }

    pub(crate) fn is_evicted(&self) -> bool {
        self.state.lock().lease.is_none()
    }

    /// Whether the session's leases still hold.
    pub(crate) fn is_valid(&self) -> bool {
        let lease = self.state.lock().lease;
        lease.is_some_and(|lease| lease.holds(&self.base.env))
    }

    /// How long they still do.
    pub(crate) fn time_left(&self) -> Duration {
        let lease = self.state.lock().lease;
        lease.map_or(Duration::ZERO, |lease| lease.remaining(&self.base.env))
    }

    pub(crate) async fn until_valid(&self) -> Result<()> {
        loop {
            let changed = pin!(self.changed.notified());
            match (self.is_valid(), self.is_evicted()) {
                (true, _) => return Ok(()),
                (_, true) => return Err(Error::Evicted),
                _ => changed.await,
            }
        }
    }

    pub(crate) fn ost(&self, ost: OstIndex) -> Arc<OstAccount> {
        self.state.lock().osts.entry(ost).or_insert_with(|| Arc::new(OstAccount::new(self.id))).clone()
    }

    /// The one state of `fid` in this session, if the file is open.
    pub(crate) fn open_file(&self, fid: Fid) -> Option<Arc<F>> {
        self.state.lock().files.get(&fid).and_then(Weak::upgrade)
    }

    pub(crate) fn files(&self) -> Vec<Arc<F>> {
        self.state.lock().files.values().filter_map(Weak::upgrade).collect()
    }

    pub(crate) async fn end(self: &Arc<Self>) -> Result<()> {
        let lost: Vec<_> = join_all(self.files().iter().map(|file| file.finish())).await;
        self.cache.lock().end_delegation();
        self.drain_log().await;
        if self.state.lock().lease.take().is_some() {
            self.poller.lock().take();
            self.cache.lock().forget_all();
            self.recalls().attributes_at_once();
            self.changed.notify_waiters();
            match self.call(Lane::Urgent, &mds::Disconnect { session: self.id }).await {
                // The MDS has ended it already.
                Err(Error::Evicted | Error::Revoked) => {}
                outcome => outcome?,
            }
        }
        lost.into_iter().collect()
    }

    async fn obey(self: Arc<Self>, notice: Notice) {
        let file = {
            let mut state = self.state.lock();
            let file = state.files.get(&notice.fid).and_then(Weak::upgrade);
            if file.is_none() && notice.demand == Demand::Recall {
                // The grant may be in the answer to a create, whose FID is not known here yet.
                state.lowest_serial = state.lowest_serial.max(notice.id);
            }
            file
        };
        let mut response = Response::Done;
        match (notice.demand, file) {
            // Until the cache has forgotten a small file, it can be opened from there.
            (Demand::Forget, _) => {
                self.cache.lock().forget(notice.fid);
                self.recalls().attributes(&[notice.fid]).await;
                let lent = self.cache.lock().loans.names_in(notice.fid, self.base.env.lease_clock());
                self.report_lent(notice.fid, lent).await;
                if let Some(file) = self.open_file(notice.fid) {
                    file.adopt().await;
                }
            }
            (Demand::RecallName(name, author), _) => {
                // This client's own call holds the directory's lock, and its kernel knows of the change.
                if !self.registry.is_author(author) {
                    self.recalls().name(notice.fid, name).await;
                }
            }
            (Demand::ReturnDelegation, _) => {
                let directories = self.cache.lock().end_delegation();
                self.recalls().attributes(&directories).await;
                self.drain_log().await;
            }
            (demand, Some(file)) => response = file.obey(demand, notice.id).await,
            (_, None) => {}
        }
        self.acknowledge(notice.id, response).await;
    }

    /// Notices that come together are acknowledged together.
    async fn acknowledge(self: &Arc<Self>, notice: u64, response: Response) {
        {
            let acted_on = &mut self.state.lock().acted_on;
            let is_under_way = acted_on.is_some();
            acted_on.get_or_insert_default().push((notice, response));
            if is_under_way {
                return;
            }
        }
        loop {
            let notices = {
                let acted_on = &mut self.state.lock().acted_on;
                acted_on.take_if(|notices| notices.is_empty());
                let Some(notices) = acted_on else { return };
                notices.split_off(notices.len().saturating_sub(BATCH))
            };
            let _ = self.call(Lane::Urgent, &mds::Acknowledge { session: self.id, notices }).await;
        }
    }

    /// Gives up all that the MDS has taken, and returns the work of getting the files back. The client had lost
    /// `lost_locks` when it was last in contact.
    fn suspend(
        self: &Arc<Self>,
        suspensions: u32,
        serial: u64,
        lost_locks: u64,
    ) -> impl Future<Output = ()> + use<F> {
        self.base.meters.evictions.fetch_add(1, Ordering::Relaxed);
        tracing::warn!("this client has been out of contact with {}, and reopens its files", self.mdt);
        self.cache.lock().forget_all();
        self.cache.lock().log.outdate();
        self.recalls().attributes_at_once();
        let mut state = self.state.lock();
        state.lease.iter_mut().for_each(|lease| *lease = Validity::from_now(&self.base.env, Duration::ZERO));
        state.suspensions = suspensions;
        state.lowest_serial = state.lowest_serial.max(serial);
        let files: Vec<_> = state.files.values().filter_map(Weak::upgrade).collect();
        let suspended: Vec<_> = files.iter().filter(|file| file.suspend(lost_locks)).cloned().collect();
        // Dropping a file takes this lock.
        drop(state);
        let session = self.clone();
        async move {
            if session.until_valid().await.is_ok() {
                session.drain_log().await;
                let resume = |file: Arc<F>| async move { file.resume(suspensions).await };
                // The MDS holds other requests about these files until then, and a file may need those to come further.
                let report = async {
                    for file in &suspended {
                        file.until_reopened().await;
                    }
                    let resumed = mds::Resumed { session: session.id, suspensions };
                    let _ = session.call(Lane::Normal, &resumed).await;
                    session.changed.notify_waiters();
                };
                join(stream::iter(suspended.clone()).for_each_concurrent(None, resume), report).await;
            }
        }
    }

    async fn reclaim(self: &Arc<Self>, incarnation: u64) -> Result<()> {
        // Grants of the old MDS that arrive after this point are not in the claims, so they are void.
        self.state.lock().lowest_serial = first_serial(incarnation);
        self.state.lock().incarnation = incarnation;
        self.cache.lock().forget_all();
        // Nobody else changes anything until this session has reclaimed. A suspension has let them already.
        if !self.cache.lock().log.is_outdated() {
            timeout(LEASE_TIME / 4, self.drain_log()).await.map_err(|_| Error::NotReady)?;
        }
        self.recalls().all().await;
        let files = self.files();
        let claims: Vec<_> = files.iter().filter_map(|file| file.reclaim()).collect();
        let locks: Vec<_> = files.iter().flat_map(|file| file.held_locks()).collect();
        let claims = claims.chunks(BATCH).map(|claims| (claims, &[][..], false));
        let locks = locks.chunks(BATCH).map(|locks| (&[][..], locks, false));
        for (claims, locks, last) in claims.chain(locks).chain([(&[][..], &[][..], true)]).collect::<Vec<_>>()
        {
            let claims = claims.to_vec();
            let locks = locks.to_vec();
            self.call_once(
                Lane::Urgent,
                &mds::Reclaim {
                    session: self.id,
                    incarnation,
                    live: self.numbers.live(BATCH),
                    claims,
                    locks,
                    last,
                },
            )
            .await?;
        }
        Ok(())
    }
}

/// Polls the MDS for as long as the session lives.
async fn keep<F: SessionFile>(
    session: Weak<Session<F>>,
    base: Arc<Base>,
    mdt: Target,
    id: SessionId,
    mut incarnation: u64,
) {
    let mut after = 0;
    let mut suspensions = 0;
    let mut lost_locks = base.lost_locks.load(Ordering::Relaxed);
    // Dropping it ends it.
    let mut _resuming = None;
    loop {
        let validity = Validity::from_now(&base.env, VALIDITY);
        let lost_locks_now = base.lost_locks.load(Ordering::Relaxed);
        let poll = mds::Poll { session: id, incarnation, after, suspensions, has_kernel: base.has_kernel };
        let polled = tokio::select! {
            biased;
            polled = base.cluster.call(mdt, Lane::Urgent, &poll) => polled,
            never = drop_pages_at_lapse(&session), if base.has_kernel => match never {},
        };
        let Some(session) = session.upgrade() else { return };
        let outcome = match polled {
            Ok(Polled::Notices(notices)) => {
                session.state.lock().lease.iter_mut().for_each(|lease| *lease = validity);
                session.changed.notify_waiters();
                lost_locks = lost_locks_now;
                after = notices.last().map_or(after, |last| last.id);
                notices.into_iter().for_each(|notice| base.env.spawn(session.clone().obey(notice)));
                Ok(())
            }
            Ok(Polled::Restarted(new)) => session.reclaim(new).await.map(|()| incarnation = new),
            Ok(Polled::Suspended { suspensions: count, serial }) => {
                suspensions = count;
                _resuming = Some(base.env.task(session.suspend(count, serial, lost_locks)));
                Ok(())
            }
            Err(error) => Err(error),
        };
        match outcome {
            Ok(()) => {}
            Err(end @ (Error::Evicted | Error::Revoked)) => return session.note(&end),
            Err(error) => {
                tracing::warn!("cannot renew the lease: {error}");
                sleep(Duration::from_millis(500)).await;
            }
        }
    }
}

/// Pages have no timeout. Dropping one that has been stored to would wait for the servers.
async fn drop_pages_at_lapse<F: SessionFile>(session: &Weak<Session<F>>) -> Infallible {
    sleep(session.upgrade().map_or(Duration::ZERO, |session| session.time_left())).await;
    if let Some(session) = session.upgrade() {
        for file in session.files().into_iter().filter(|file| file.has_clean_pages()) {
            session.base.env.spawn(async move { file.drop_pages().await });
        }
    }
    std::future::pending().await
}

async fn disconnect(base: &Base, mdt: Target, session: SessionId) {
    let _ = timeout(LEASE_TIME, base.cluster.call(mdt, Lane::Urgent, &mds::Disconnect { session })).await;
}

impl<F> Drop for Session<F> {
    fn drop(&mut self) {
        if self.state.get_mut().lease.is_some() {
            let base = self.base.clone();
            let mdt = self.mdt;
            let id = self.id;
            self.base.env.spawn(async move { disconnect(&base, mdt, id).await });
        }
    }
}
