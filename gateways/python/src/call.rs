//! Waiting for the library without the GIL, until it answers, a signal's handler raises, or nothing has happened
//! for too long.
//!
//! However a call ends, it returns only when nothing can touch the memory that it was lent. Otherwise the late
//! answer to a read that was given up could land on the data of the next.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::{BoxFuture, FutureExt};
use pyo3::exceptions::PyTimeoutError;
use pyo3::prelude::*;
use rustix::io::Errno;
use rustix_futex_sync::Mutex;
use sheen_client::Client;
use sheen_client::gateway::ClientExt;
use sheen_client::gateway::fork::Own;
use tokio::runtime::Runtime;
use tokio::time::timeout;
use tokio_util::task::task_tracker::TaskTrackerToken;
use tokio_util::task::{AbortOnDropHandle, TaskTracker};

/// How often signals are looked for.
const TICK: Duration = Duration::from_millis(50);

#[derive(Clone)]
pub(crate) struct Caller {
    pub(crate) runtime: &'static Runtime,
    /// There is none while connecting.
    pub(crate) client: Option<Client>,
    pub(crate) patience: Option<Duration>,
}

/// One call. The memory that it lends out must outlive it.
pub(crate) struct Call<'a> {
    py: Python<'a>,
    caller: &'a Own<Caller>,
    loans: TaskTracker,
    progressed: Watchdog,
}

/// When a call last got further.
#[derive(Clone)]
pub(crate) struct Watchdog(Arc<Mutex<Instant>>);

impl Watchdog {
    pub(crate) fn beat(&self) {
        *self.0.lock() = Instant::now();
    }
}

impl<'a> Call<'a> {
    pub(crate) fn new(py: Python<'a>, caller: &'a Own<Caller>) -> PyResult<Self> {
        caller.check()?;
        Ok(Self {
            py,
            caller,
            loans: TaskTracker::new(),
            progressed: Watchdog(Arc::new(Mutex::new(Instant::now()))),
        })
    }

    pub(crate) fn watchdog(&self) -> Watchdog {
        self.progressed.clone()
    }

    /// The call does not end while the token lives.
    pub(crate) fn token(&self) -> TaskTrackerToken {
        self.loans.token()
    }

    /// Starts `work` on this thread, which saves what the caches answer the trip to another.
    pub(crate) fn run<T: Send + 'static>(
        self,
        work: impl Future<Output = T> + Send + 'static,
    ) -> PyResult<T> {
        let runtime = self.caller.runtime;
        let mut work = work.boxed();
        match self.py.detach(|| runtime.block_on(async { timeout(TICK, &mut work).await })) {
            Ok(outcome) => Ok(outcome),
            // It may hold locks that a signal's handler needs, so it must go on while that runs.
            Err(_) => self.spawn(work),
        }
    }

    /// Runs `work` beside the connections, which saves each of many answers that trip.
    pub(crate) fn spawn<T: Send + 'static>(self, work: BoxFuture<'static, T>) -> PyResult<T> {
        let Caller { runtime, patience, .. } = **self.caller;
        let mut task = Own::new(AbortOnDropHandle::new(runtime.spawn(work)));
        let mut looked = Instant::now();
        loop {
            let waited = &mut *task;
            if let Ok(outcome) = self.py.detach(|| runtime.block_on(async { timeout(TICK, waited).await })) {
                return Ok(outcome.map_err(std::io::Error::from)?);
            }
            self.py.check_signals()?;
            self.caller.check()?;
            // Time in which this process was stopped is not held against the servers.
            let away = std::mem::replace(&mut looked, Instant::now()).elapsed().saturating_sub(20 * TICK);
            let mut progressed = self.progressed.0.lock();
            *progressed = (*progressed + away).min(looked);
            if let Some(patience) = patience.filter(|patience| progressed.elapsed() > *patience) {
                let message = format!(
                    "the file system has not answered for {} s; `sheen status` shows which target is down",
                    patience.as_secs_f64()
                );
                return Err(PyTimeoutError::new_err((Errno::TIMEDOUT.raw_os_error(), message)));
            }
        }
    }
}

impl Drop for Call<'_> {
    fn drop(&mut self) {
        if self.loans.is_empty() || self.caller.check().is_err() {
            return;
        }
        let Caller { runtime, client, .. } = &**self.caller;
        let loans = &self.loans;
        loans.close();
        let returned = async {
            while timeout(2 * TICK, loans.wait()).await.is_err() {
                client.iter().for_each(Client::take_back_buffers);
            }
        };
        self.py.detach(|| runtime.block_on(returned));
    }
}
