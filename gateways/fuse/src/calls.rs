//! What surrounds the work of each request: it is timed, charged to its caller's job, and may be given up.

use std::pin::Pin;
use std::sync::Arc;

use fuser::Errno;
use sheen_client::Result;
use sheen_client::gateway::Meters;
use sheen_cluster::job;
use sheen_proto::activity::Op;

use crate::interrupts::{Caller, Interrupts};
use crate::jobs::Jobs;

pub(crate) struct Calls {
    pub(crate) interrupts: Interrupts,
    pub(crate) meters: Arc<Meters>,
    jobs: Arc<Jobs>,
}

impl Calls {
    pub(crate) fn new(meters: Arc<Meters>) -> Self {
        Self { interrupts: Interrupts::default(), meters, jobs: Arc::new(Jobs::new()) }
    }

    /// A call that is meant to wait has no `op`. `work` is borrowed, so that no layer holds a copy of it.
    pub(crate) async fn serve<T>(
        &self,
        op: Option<Op>,
        caller: Caller,
        work: Pin<&mut impl Future<Output = Result<T>>>,
    ) -> Result<T, Errno> {
        let timer = op.map(|op| self.meters.calls.begin(op));
        let job = match op {
            // An `execve` may be closing the file, and hold the lock on the environment until that is done.
            Some(Op::Close) => self.jobs.known(caller.thread),
            _ => self.jobs.of(caller.thread).await,
        };
        let outcome = self.interrupts.guard(caller, job::scope(job, work)).await;
        if let Some(timer) = timer
            && outcome.as_ref().is_err_and(|errno| [Errno::EIO, Errno::ENOSPC].contains(errno))
        {
            timer.fail();
        }
        outcome
    }
}
