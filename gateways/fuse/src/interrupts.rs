//! Ending a request that waits for an absent server.
//!
//! The kernel cannot end a request that has been read, not even for `SIGKILL`. It sends one interrupt,
//! for the first signal, which may be a harmless timer. So a slow request looks at its caller itself.

use std::collections::BTreeMap;
use std::time::Duration;

use fuser::{Errno, Request, RequestId};
use futures_util::FutureExt;
use rustix_futex_sync::Mutex;
use sheen_client::{Error, Result};
use sheen_cluster::job;
use sheen_proto::mds::LEASE_TIME;
use tokio::time::{Instant, sleep};

use crate::convert::errno;

const INTERVAL: Duration = Duration::from_millis(250);
/// A caller that will live on sits out this long, so that a failover never shows as `EINTR`, even
/// one that waits for a dead client's lease.
const FAILOVER: Duration = Duration::from_secs(LEASE_TIME.as_secs() + 3);
/// `PF_EXITING` in the flags of `/proc/PID/stat`.
const EXITING: u64 = 4;

/// The requests that were interrupted lately.
#[derive(Default)]
pub(crate) struct Interrupts(Mutex<BTreeMap<u64, Instant>>);

/// Who waits for a request.
#[derive(Clone, Copy)]
pub(crate) struct Caller {
    request: u64,
    pub(crate) thread: u32,
    repeatable: bool,
}

impl From<&Request> for Caller {
    fn from(request: &Request) -> Self {
        Self { request: request.request_id().0, thread: request.pid(), repeatable: false }
    }
}

impl Caller {
    pub(crate) fn is_killed(self) -> bool {
        fate(self.thread).is_some_and(|(killed, _)| killed)
    }
}

/// The caller of a request that does no harm if it is given up and made again. Any signal ends that.
pub(crate) fn repeatable(request: &Request) -> Caller {
    Caller { repeatable: true, ..request.into() }
}

/// Runs `work` on, even if the request is given up.
pub(crate) async fn to_the_end(work: impl Future<Output = Result<()>> + Send + 'static) -> Result<()> {
    let mut work = Box::pin(work);
    match (&mut work).now_or_never() {
        Some(outcome) => outcome,
        None => {
            tokio::spawn(job::carry(work)).await.unwrap_or_else(|error| Err(Error::Io(error.to_string())))
        }
    }
}

/// Whether the thread has `SIGKILL` pending, as it has after any fatal signal, and whether it is exiting.
fn fate(thread: u32) -> Option<(bool, bool)> {
    let stat = std::fs::read(format!("/proc/{thread}/task/{thread}/stat")).ok()?;
    let after_name = std::str::from_utf8(stat.rsplit(|byte| *byte == b')').next()?).ok()?;
    let field = |number: usize| after_name.split_whitespace().nth(number - 3)?.parse::<u64>().ok();
    Some((field(31)? >> (libc::SIGKILL - 1) & 1 == 1, field(9)? & EXITING != 0))
}

impl Interrupts {
    pub(crate) fn note(&self, request: RequestId) {
        let mut all = self.0.lock();
        while let Some(oldest) = all.first_entry().filter(|oldest| oldest.get().elapsed() > FAILOVER) {
            oldest.remove();
        }
        all.insert(request.0, Instant::now());
    }

    /// Runs `work` unless its caller gives up.
    pub(crate) async fn guard<T>(
        &self,
        caller: Caller,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T, Errno> {
        let given_up = async {
            let began = Instant::now();
            let mut interrupted = false;
            loop {
                sleep(INTERVAL).await;
                interrupted |= self.0.lock().remove(&caller.request).is_some();
                let (killed, exiting) = fate(caller.thread).unwrap_or_default();
                if killed || (began.elapsed() > FAILOVER && (exiting || (interrupted && caller.repeatable))) {
                    return;
                }
            }
        };
        tokio::select! {
            biased;
            outcome = work => outcome.map_err(|error| errno(&error)),
            () = given_up => Err(Errno::EINTR),
        }
    }
}
