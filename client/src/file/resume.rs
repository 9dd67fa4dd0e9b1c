//! A file's way back after the MDS has suspended its session, and the requests that have to wait for that.

use std::pin::pin;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};

use sheen_lnet::Lane;
use sheen_proto::capability::Access;
use sheen_proto::mds::{BATCH, HeldFile, Lease, Reopened, Request};
use sheen_proto::{Call, Error, RequestId, Result, mds};

use super::OpenFile;
use super::state::lease::Standing;

/// A call that changes the data. One that began before a suspension may land only if nobody has written since.
pub(crate) struct Writing<'a>(&'a OpenFile);

impl Drop for Writing<'_> {
    fn drop(&mut self) {
        self.0.state.lock().writes.end_call();
    }
}

impl OpenFile {
    pub(crate) fn check_not_lost(&self) -> Result<()> {
        if self.lost.is_cancelled() || self.session.is_evicted() { Err(Error::Evicted) } else { Ok(()) }
    }

    pub(super) fn is_ready(&self) -> bool {
        self.session.is_valid() && self.state.lock().lease.is_ready()
    }

    async fn until_standing(&self, wanted: impl Fn(Standing) -> bool) -> Result<()> {
        loop {
            let changed = pin!(self.session.changed.notified());
            self.check_not_lost()?;
            if wanted(self.state.lock().lease.standing()) {
                return Ok(());
            }
            changed.await;
        }
    }

    /// Waits until the MDS has the file open again, or it is lost.
    pub(super) async fn until_reopened(&self) {
        let _ = self.until_standing(|standing| standing != Standing::Suspended).await;
    }

    /// Waits out a suspension that is known of. The caller does not hold the gate.
    pub(super) async fn until_resumed(&self) -> Result<()> {
        if self.state.lock().lease.is_ready() {
            return Ok(());
        }
        Box::pin(self.until_standing(|standing| standing == Standing::Ready)).await
    }

    /// Also waits until it is known that there has been none.
    pub(super) async fn until_ready(&self) -> Result<()> {
        while !self.is_ready() {
            Box::pin(self.session.until_valid()).await?;
            self.until_resumed().await?;
        }
        Ok(())
    }

    pub(super) fn try_begin_write(&self) -> Option<Writing<'_>> {
        let valid = self.session.is_valid();
        let mut state = self.state.lock();
        (valid && state.lease.is_ready()).then(|| {
            state.writes.begin_call();
            Writing(self)
        })
    }

    pub(crate) async fn begin_write(&self) -> Result<Writing<'_>> {
        loop {
            match self.try_begin_write() {
                Some(writing) => return Ok(writing),
                None => self.until_ready().await?,
            }
        }
    }

    /// Runs `attempt`, which needs the file to be open at the MDS, and again if a suspension may have made it fail.
    pub(crate) async fn while_open<T, F: Future<Output = Result<T>>>(
        &self,
        attempt: impl Fn() -> F,
    ) -> Result<T> {
        loop {
            let suspensions = self.session.suspensions();
            self.until_standing(|standing| standing != Standing::Suspended).await?;
            // A retry must not get through once the file has been opened anew.
            match self.lost.run_until_cancelled(Box::pin(attempt())).await.unwrap_or(Err(Error::Evicted)) {
                Err(Error::Suspended) => self.session.pause().await,
                Err(_) if self.session.suspensions() != suspensions => {}
                outcome => return outcome,
            }
        }
    }

    /// Sends a request about the open file. Each attempt has a new number, so it must do no harm twice.
    pub(super) async fn ask_mds<C: Call<Family = Request>>(
        &self,
        lane: Lane,
        request: impl Fn(RequestId) -> C,
    ) -> Result<C::Reply> {
        let attempt = || async {
            self.session.stop_logging(self.fid).await;
            let ticket = self.session.numbers.take();
            self.session.call_once(lane, &request(ticket.id())).await
        };
        self.while_open(attempt).await
    }

    /// Stops using what the session's leases covered. Returns whether the file has to be reopened.
    pub(super) fn suspend(&self, lost_locks: u64) -> bool {
        self.state.lock().suspend(lost_locks)
    }

    pub(super) async fn resume(self: &Arc<Self>, suspensions: u32) {
        let reopen = async {
            let contended = self.reopen(suspensions).await?;
            if contended { self.check_locks_elsewhere().await } else { Ok(()) }
        };
        if let Err(error) = reopen.await {
            tracing::warn!("file {} cannot be reopened, and now gives errors: {error}", self.fid);
            return self.lose();
        }
        self.recall(0).await;
        self.note_resumed(suspensions);
        let size = if self.session.base.kernel.get().is_some() { self.current_size().await } else { Ok(0) };
        self.refresh_kernel(size.unwrap_or(0)).await;
        self.state.lock().pages.note_refreshed();
        self.hope_for_lease();
    }

    /// A lock on any file may have guarded this one, which others may have written since.
    async fn check_locks_elsewhere(&self) -> Result<()> {
        let base = &self.session.base;
        let sessions: Vec<_> =
            self.session.registry.sessions.lock().values().filter_map(Weak::upgrade).collect();
        for file in sessions.iter().flat_map(|session| session.files()).collect::<Vec<_>>() {
            if file.has_locks() && file.session.until_valid().await.is_ok() {
                file.until_reopened().await;
            }
        }
        if base.lost_locks.load(Ordering::Relaxed) > self.state.lock().lease.lost_locks_before() {
            return Err(Error::invalid("it has other writers, and a lock that may guard it has been lost"));
        }
        Ok(())
    }

    fn has_locks(&self) -> bool {
        !self.state.lock().locks.is_empty()
    }

    pub(super) fn note_lost_locks(&self) {
        self.session.base.lost_locks.fetch_add(self.has_locks().into(), Ordering::Relaxed);
    }

    /// Returns whether another client may have written meanwhile.
    async fn reopen(&self, suspensions: u32) -> Result<bool> {
        loop {
            let (claim, locks, unfinished) = {
                let state = self.state.lock();
                (
                    state.claim(self.fid, state.lease.held()),
                    state.locks.all().collect::<Vec<_>>(),
                    state.has_unfinished_writes(),
                )
            };
            let Some(claim) = claim else { return Ok(false) };
            let mut answers = Vec::new();
            for batch in 0..locks.len().div_ceil(BATCH).max(1) {
                let locks = locks.iter().skip(batch * BATCH).take(BATCH).copied().collect();
                let ticket = self.session.numbers.take();
                let request = mds::Reopen { id: ticket.id(), suspensions, claim, locks, unfinished };
                answers.push(self.session.call(Lane::Normal, &request).await?);
            }
            let Reopened { serial, contended } = answers[0];
            let lease =
                if unfinished && claim.access == Access::Write { Lease::Exclusive } else { Lease::None };
            let reopened = self.take_up(serial, |state| {
                state.lease.reopened(serial, lease);
                if contended {
                    state.pages.note_contended();
                }
            });
            if reopened {
                self.session.changed.notify_waiters();
                return Ok(contended);
            }
        }
    }

    fn note_resumed(&self, suspensions: u32) {
        let session = self.session.state.lock();
        let mut state = self.state.lock();
        if session.suspensions == suspensions {
            state.lease.resumed();
        }
        self.session.changed.notify_waiters();
    }

    pub(super) fn lose(self: &Arc<Self>) {
        self.note_lost_locks();
        let was_open = {
            let mut session = self.session.state.lock();
            let mut state = self.state.lock();
            session
                .files
                .extract_if(self.fid..=self.fid, |_, file| file.as_ptr() == Arc::as_ptr(self))
                .count();
            state.blocks.clear();
            state.lease.lose()
        };
        // Numbered now, so that it cannot undo a new open.
        let ticket = was_open.then(|| self.session.numbers.take());
        self.lost.cancel();
        self.session.changed.notify_waiters();
        let file = self.clone();
        self.session.base.env.spawn(async move {
            if let Some(ticket) = ticket {
                let close = file.close_request(ticket.id(), None, None, 0);
                let _ = file.session.call(Lane::Normal, &close).await;
            }
            file.drop_pages().await;
        });
    }

    /// What an MDS that has restarted is told of the file.
    pub(super) fn reclaim(&self) -> Option<HeldFile> {
        let mut state = self.state.lock();
        state.small.end_unadopted();
        state.claim(self.fid, state.lease.to_reclaim()?)
    }
}
