//! The source of time, randomness, tasks and blocking work.
//!
//! Code that takes these only from an [`Env`], and its timers only from `tokio::time`, runs
//! unchanged in a deterministic simulation.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Poll, ready};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use rand::distr::{Distribution, StandardUniform};
use rand::rngs::{StdRng, SysRng};
use rand::{RngExt, SeedableRng};
use rustix_futex_sync::Mutex;
use tokio::runtime::Handle;
use tokio::time::Instant;
use tokio_util::sync::{CancellationToken, DropGuard};
use tokio_util::task::AbortOnDropHandle;

/// A background task that ends when this handle is dropped.
pub type Task = AbortOnDropHandle<()>;

/// One process's view of the world, real or simulated.
#[derive(Clone, Debug)]
pub struct Env {
    shared: Arc<Shared>,
    /// Cancelling it ends every task that was started through this handle.
    alive: Option<CancellationToken>,
}

#[derive(Debug)]
struct Shared {
    runtime: Handle,
    rng: Mutex<StdRng>,
    simulation: Option<Simulation>,
}

#[derive(Debug)]
struct Simulation {
    /// The wall clock read `wall_at_origin` at `origin`.
    origin: Instant,
    wall_at_origin: Duration,
    /// How fast both clocks run.
    rate: f64,
    frozen_until: Mutex<Instant>,
}

impl Simulation {
    fn elapsed(&self) -> Duration {
        self.origin.elapsed().mul_f64(self.rate)
    }
}

impl Env {
    /// The real machine, on the current tokio runtime.
    pub fn real() -> Self {
        // Not from the thread's generator, whose state a forked process shares with its siblings.
        let rng = Mutex::new(StdRng::try_from_rng(&mut SysRng).expect("the kernel gives random bytes"));
        Self { shared: Arc::new(Shared { runtime: Handle::current(), rng, simulation: None }), alive: None }
    }

    /// A simulated machine on the current runtime, which must have one thread and paused time.
    pub fn simulated(seed: u64) -> Self {
        Self::simulate(seed, Duration::from_secs(1_800_000_000), 1.0)
    }

    fn simulate(seed: u64, wall_at_origin: Duration, rate: f64) -> Self {
        let origin = Instant::now();
        let simulation = Some(Simulation { origin, wall_at_origin, rate, frozen_until: Mutex::new(origin) });
        let shared =
            Shared { runtime: Handle::current(), rng: Mutex::new(StdRng::seed_from_u64(seed)), simulation };
        Self { shared: Arc::new(shared), alive: Some(CancellationToken::new()) }
    }

    /// A further simulated process, with this one's clock, that can be killed on its own.
    pub fn simulated_process(&self) -> Self {
        self.drifting_process(Duration::ZERO, 1.0)
    }

    /// The same with a wall clock that is `ahead`, and with clocks that run at `rate`. Timers keep true time.
    pub fn drifting_process(&self, ahead: Duration, rate: f64) -> Self {
        Self::simulate(self.random(), self.wall_clock() + ahead, rate)
    }

    /// A handle to the same process, whose tasks all end when the guard is dropped.
    pub fn scope(&self) -> (Self, DropGuard) {
        let alive = self.alive.as_ref().map_or_else(CancellationToken::new, CancellationToken::child_token);
        (Self { shared: self.shared.clone(), alive: Some(alive.clone()) }, alive.drop_guard())
    }

    /// Ends every task of a simulated process where it stands, as `kill -9` would.
    pub fn kill(&self) {
        self.alive.as_ref().expect("only a simulated process can be killed").cancel();
    }

    /// Holds every task of a simulated process for a while, as `SIGSTOP` would.
    pub fn freeze(&self, duration: Duration) {
        let simulation = self.shared.simulation.as_ref().expect("only a simulated process can be frozen");
        *simulation.frozen_until.lock() = Instant::now() + duration;
    }

    /// Time since the Unix epoch. It may step, so deadlines use `tokio::time` instead.
    pub fn wall_clock(&self) -> Duration {
        match &self.shared.simulation {
            Some(simulation) => simulation.wall_at_origin + simulation.elapsed(),
            None => SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default(),
        }
    }

    /// The clock for leases, which a simulation lets drift. Compare its readings only with each other.
    pub fn lease_clock(&self) -> Instant {
        let drifted = |simulation: &Simulation| simulation.origin + simulation.elapsed();
        self.shared.simulation.as_ref().map_or_else(Instant::now, drifted)
    }

    /// A random value. On the real machine it is fit for keys and nonces.
    pub fn random<T>(&self) -> T
    where
        StandardUniform: Distribution<T>,
    {
        self.shared.rng.lock().random()
    }

    /// A random number from 0 up to, but not including, `bound`.
    pub fn below(&self, bound: u64) -> u64 {
        self.shared.rng.lock().random_range(0..bound)
    }

    /// Runs `work` to its end in the background. Any thread may call this.
    pub fn spawn(&self, work: impl Future<Output = ()> + Send + 'static) {
        self.task(work).detach();
    }

    /// Runs `work` in the background for as long as the handle lives.
    pub fn task(&self, work: impl Future<Output = ()> + Send + 'static) -> Task {
        Task::new(match &self.alive {
            Some(alive) => {
                self.shared.runtime.spawn(supervise(self.shared.clone(), alive.clone(), Box::pin(work)))
            }
            None => self.shared.runtime.spawn(work),
        })
    }

    /// Like [`Env::spawn`], for work that stays on the calling thread's local runtime.
    #[inline]
    pub fn spawn_local(&self, work: impl Future<Output = ()> + 'static) {
        // A request's work takes several KiB, which the runtime would move several times.
        self.local_task(Box::pin(work)).detach();
    }

    /// Like [`Env::task`], for work that stays on the calling thread's local runtime.
    pub fn local_task(&self, work: impl Future<Output = ()> + 'static) -> Task {
        Task::new(match &self.alive {
            Some(alive) => {
                tokio::task::spawn_local(supervise(self.shared.clone(), alive.clone(), Box::pin(work)))
            }
            None => tokio::task::spawn_local(work),
        })
    }

    /// Runs `work`, which may block, away from the reactor.
    pub async fn blocking<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> T {
        if self.shared.simulation.is_some() {
            // Other tasks run on both sides of the work, as they would beside a real thread.
            self.jitter().await;
            let result = work();
            self.jitter().await;
            return result;
        }
        match self.shared.runtime.spawn_blocking(work).await {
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

async fn supervise(
    shared: Arc<Shared>,
    alive: CancellationToken,
    mut work: impl Future<Output = ()> + Unpin,
) {
    let mut killed = pin!(alive.cancelled());
    let mut thaw = None;
    let supervised = poll_fn(|context| {
        if killed.as_mut().poll(context).is_ready() {
            return Poll::Ready(());
        }
        while let Some(simulation) = &shared.simulation
            && let until = *simulation.frozen_until.lock()
            && until > Instant::now()
        {
            ready!(thaw.insert(Box::pin(tokio::time::sleep_until(until))).as_mut().poll(context));
        }
        std::pin::Pin::new(&mut work).poll(context)
    });
    supervised.await;
}
