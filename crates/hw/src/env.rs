//! The source of time, randomness, tasks and blocking work.
//!
//! Code that takes these only from an [`Env`], and its timers only from `tokio::time`, runs
//! unchanged in a deterministic simulation.

use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use parking_lot::Mutex;
use rand::distr::{Distribution, StandardUniform};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tokio::runtime::Handle;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

/// A background task that ends when this handle is dropped.
pub type Task = AbortOnDropHandle<()>;

/// One process's view of the world, real or simulated.
#[derive(Clone, Debug)]
pub struct Env(Arc<Inner>);

#[derive(Debug)]
struct Inner {
    runtime: Handle,
    rng: Mutex<StdRng>,
    simulation: Option<Simulation>,
}

#[derive(Debug)]
struct Simulation {
    /// The wall clock read `wall_at_origin` at `origin`.
    origin: Instant,
    wall_at_origin: Duration,
    alive: CancellationToken,
}

impl Env {
    /// The real machine, on the current tokio runtime.
    pub fn real() -> Self {
        let rng = Mutex::new(StdRng::from_rng(&mut rand::rng()));
        Self(Arc::new(Inner { runtime: Handle::current(), rng, simulation: None }))
    }

    /// A simulated machine on the current runtime, which must have one thread and paused time.
    pub fn simulated(seed: u64) -> Self {
        Self::simulate(seed, Duration::from_secs(1_800_000_000))
    }

    fn simulate(seed: u64, wall_at_origin: Duration) -> Self {
        let simulation =
            Simulation { origin: Instant::now(), wall_at_origin, alive: CancellationToken::new() };
        let rng = Mutex::new(StdRng::seed_from_u64(seed));
        Self(Arc::new(Inner { runtime: Handle::current(), rng, simulation: Some(simulation) }))
    }

    /// A further simulated process, with this one's clock, that can be killed on its own.
    pub fn simulated_process(&self) -> Self {
        Self::simulate(self.random(), self.wall_clock())
    }

    /// Ends every task of a simulated process where it stands, as `kill -9` would.
    pub fn kill(&self) {
        self.0.simulation.as_ref().expect("only a simulated process can be killed").alive.cancel();
    }

    /// Time since the Unix epoch. It may step, so deadlines use `tokio::time` instead.
    pub fn wall_clock(&self) -> Duration {
        match &self.0.simulation {
            Some(simulation) => simulation.wall_at_origin + simulation.origin.elapsed(),
            None => SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default(),
        }
    }

    /// A random value. On the real machine it is fit for keys and nonces.
    pub fn random<T>(&self) -> T
    where
        StandardUniform: Distribution<T>,
    {
        self.0.rng.lock().random()
    }

    /// A random number from 0 up to, but not including, `bound`.
    pub fn below(&self, bound: u64) -> u64 {
        self.0.rng.lock().random_range(0..bound)
    }

    /// Runs `work` to its end in the background. Any thread may call this.
    pub fn spawn(&self, work: impl Future<Output = ()> + Send + 'static) {
        self.task(work).detach();
    }

    /// Runs `work` in the background for as long as the handle lives.
    pub fn task(&self, work: impl Future<Output = ()> + Send + 'static) -> Task {
        Task::new(match &self.0.simulation {
            Some(simulation) => self.0.runtime.spawn(until_killed(simulation.alive.clone(), Box::pin(work))),
            None => self.0.runtime.spawn(work),
        })
    }

    /// Like [`Env::spawn`], for work that stays on the calling thread's local runtime.
    pub fn spawn_local(&self, work: impl Future<Output = ()> + 'static) {
        self.local_task(work).detach();
    }

    /// Like [`Env::task`], for work that stays on the calling thread's local runtime.
    pub fn local_task(&self, work: impl Future<Output = ()> + 'static) -> Task {
        Task::new(match &self.0.simulation {
            Some(simulation) => {
                tokio::task::spawn_local(until_killed(simulation.alive.clone(), Box::pin(work)))
            }
            None => tokio::task::spawn_local(work),
        })
    }

    /// Runs `work`, which may block, away from the reactor.
    pub async fn blocking<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> T {
        if self.0.simulation.is_some() {
            // Other tasks run on both sides of the work, as they would beside a real thread.
            self.jitter().await;
            let result = work();
            self.jitter().await;
            return result;
        }
        match self.0.runtime.spawn_blocking(work).await {
            Ok(result) => result,
            Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
            // The runtime is shutting down, and is about to drop the calling task.
            Err(_) => std::future::pending().await,
        }
    }

    /// A short random pause, with which simulated devices shuffle the order of events.
    pub async fn jitter(&self) {
        match self.below(8) {
            millis @ 1..=2 => tokio::time::sleep(Duration::from_millis(millis)).await,
            _ => tokio::task::yield_now().await,
        }
    }
}

async fn until_killed(alive: CancellationToken, work: impl Future<Output = ()>) {
    tokio::select! {
        biased;
        () = alive.cancelled() => {}
        () = work => {}
    }
}
