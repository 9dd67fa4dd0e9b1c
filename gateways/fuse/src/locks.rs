//! `flock` and `fcntl` locks, and interrupting a wait for one.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use fuser::{Errno, FileHandle, ReplyEmpty, Request, RequestId};
use rustix_futex_sync::Mutex;
use sheen_client::{Error, Lock, LockMode, LockOwner, Result};
use sheen_proto::activity::Op;
use tokio::sync::oneshot;

use crate::convert::errno;
use crate::gateway::Gateway;

/// The kernel reports a file's last close only after `close(2)` has returned. A program that takes
/// its turn right then must not find the old `flock` still in place.
const CLOSE_LAG: Duration = Duration::from_millis(50);

/// The requests that may be waiting. Removing one ends its wait.
#[derive(Clone, Default)]
pub(crate) struct Waiters(Arc<Mutex<BTreeMap<u64, oneshot::Sender<()>>>>);

impl Waiters {
    pub(crate) fn interrupt(&self, request: RequestId) {
        self.0.lock().remove(&request.0);
    }
}

impl Gateway {
    pub(crate) fn set_lock(
        &self,
        request: &Request,
        handle: FileHandle,
        lock: Result<Lock>,
        waits: bool,
        reply: ReplyEmpty,
    ) {
        let open = self.files.get(handle);
        let waiters = self.waiters.clone();
        let id = request.request_id();
        let (waiter, interrupted) = oneshot::channel();
        waiters.0.lock().insert(id.0, waiter);
        let calls = self.calls.clone();
        let caller = request.into();
        let thread = request.pid();
        self.run(async move {
            let give_up = async |owner| match (waits, owner) {
                (true, _) => drop(interrupted.await),
                (_, LockOwner::Flock(_)) => tokio::time::sleep(CLOSE_LAG).await,
                (_, LockOwner::Record(_)) => {}
            };
            let outcome = async {
                let open = open?;
                let lock = lock?;
                open.inode.appends.end_for(thread);
                open.file.lock(lock, give_up(lock.owner)).await?;
                if lock.mode != LockMode::Unlocked {
                    Box::pin(open.show_size()).await;
                }
                Ok(())
            };
            let outcome = calls.serve((!waits).then_some(Op::Lock), caller, std::pin::pin!(outcome)).await;
            waiters.interrupt(id);
            match outcome {
                Ok(()) => reply.ok(),
                Err(error) if waits && error == errno(&Error::WouldBlock) => reply.error(Errno::EINTR),
                Err(error) => reply.error(error),
            }
        });
    }
}
