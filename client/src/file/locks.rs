//! Advisory locks. The MDS decides, and the client keeps a copy of its own to reclaim them from.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use sheen_lnet::Lane;
use sheen_proto::lock::{Lock, LockMode, LockOwner};
use sheen_proto::mds::Lease;
use sheen_proto::{Error, Fid, Result, mds};
use tokio::time::timeout;

use super::OpenFile;
use super::state::handles::{HandleId, Handles};

/// A waiter asks again this often even without a notice: that is how the MDS learns that a dead
/// holder is in the way, and how waiting outlasts a restart.
const RETRY: Duration = Duration::from_millis(500);

impl OpenFile {
    pub(super) fn held_locks(&self) -> Vec<(Fid, Lock)> {
        self.state.lock().locks.all().map(|lock| (self.fid, lock)).collect()
    }

    fn changes_nothing(&self, lock: &Lock) -> bool {
        lock.mode == LockMode::Unlocked && !self.state.lock().locks.holds_any_of(lock)
    }

    pub(super) async fn set_lock(
        self: &Arc<Self>,
        handles: &mut Handles,
        handle: HandleId,
        lock: Lock,
        waits: bool,
    ) -> Result<()> {
        if self.changes_nothing(&lock) {
            return Ok(());
        }
        self.adopt().await;
        // Also a write that its caller gave up must not land under the next holder's lock.
        if lock.mode != LockMode::Exclusive && self.lease() != Lease::Exclusive {
            self.write_back().await;
        }
        loop {
            let serial =
                self.ask_mds(Lane::Normal, |id| mds::SetLock { id, fid: self.fid, lock, waits }).await?;
            if self.take_up(serial, |state| state.locks.granted(lock)) {
                handles.note_lock(handle, lock);
                return Ok(());
            }
        }
    }

    async fn try_lock(self: &Arc<Self>, handle: HandleId, lock: Lock, waits: bool) -> Result<()> {
        let file = self.clone();
        let counted = self.state.lock().locks.begin_attempt();
        let attempt = async move {
            let _counted = counted;
            let mut handles = file.handles.lock().await;
            let outcome = file.set_lock(&mut handles, handle, lock, waits).await;
            // As on Linux, a conversion that has to wait lets go first, or two of them would deadlock.
            if let (Err(Error::WouldBlock), LockOwner::Flock(_)) = (&outcome, lock.owner) {
                file.set_lock(&mut handles, handle, Lock::new(lock.owner, LockMode::Unlocked), false).await?;
            }
            outcome
        };
        self.session.to_the_end(attempt).await
    }

    pub(super) async fn lock(
        self: &Arc<Self>,
        handle: HandleId,
        lock: Lock,
        give_up: impl Future<Output = ()>,
    ) -> Result<()> {
        if !lock.is_valid() {
            return Err(Error::invalid("the range of the lock is empty or too large"));
        }
        let mut give_up = pin!(give_up);
        let waits = give_up.as_mut().now_or_never().is_none();
        if self.state.lock().locks.may_release(&lock) {
            Box::pin(self.session.registry.publish_shared_files()).await;
        }
        // An attempt that its caller gave up may yet take what is to be unlocked.
        while !self.changes_nothing(&lock) || self.state.lock().locks.has_attempts() {
            let unlocked = self.unlocked.notified();
            match self.try_lock(handle, lock, waits).await {
                Err(Error::WouldBlock) if waits => tokio::select! {
                    biased;
                    () = &mut give_up => return self.stop_waiting(lock.owner).await,
                    _ = timeout(RETRY, unlocked) => {}
                },
                Ok(()) if lock.mode != LockMode::Unlocked => {
                    Box::pin(self.refresh_mapping()).await;
                    return Ok(());
                }
                outcome => return outcome,
            }
        }
        Ok(())
    }

    async fn stop_waiting(&self, owner: LockOwner) -> Result<()> {
        if let LockOwner::Record(_) = owner {
            let request = mds::StopWaiting { session: self.session.id, owner };
            // The MDS forgets a waiter by itself before long.
            let _ = timeout(RETRY, self.session.call(Lane::Urgent, &request)).await;
        }
        Err(Error::WouldBlock)
    }

    pub(super) async fn test_lock(&self, lock: Lock) -> Result<Option<Lock>> {
        self.session.until_logged(&[self.fid]).await;
        self.session
            .call(Lane::Normal, &mds::TestLock { session: self.session.id, fid: self.fid, lock })
            .await
    }
}
