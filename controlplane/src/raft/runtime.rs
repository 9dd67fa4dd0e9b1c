//! Makes `openraft` take its tasks and its randomness from an [`Env`].

use std::time::Duration;

use openraft::AsyncRuntime;
use openraft::impls::TokioRuntime as Tokio;
use rand::SeedableRng;
use rand::rngs::StdRng;
use sheen_hw::Env;
use tokio::sync::oneshot;

tokio::task_local! {
    /// `openraft` calls its runtime without an instance, so each of its tasks carries the `Env`.
    static ENV: Env;
}

/// Runs `work`, which may call into `openraft`, under `env`.
pub(super) async fn under<T>(env: &Env, work: impl Future<Output = T>) -> T {
    ENV.scope(env.clone(), work).await
}

#[derive(Debug)]
pub(super) struct Runtime(Tokio);

impl AsyncRuntime for Runtime {
    type JoinError = oneshot::error::RecvError;
    type JoinHandle<T: 'static> = oneshot::Receiver<T>;
    type ThreadLocalRng = StdRng;
    type Sleep = <Tokio as AsyncRuntime>::Sleep;
    type Instant = <Tokio as AsyncRuntime>::Instant;
    type TimeoutError = <Tokio as AsyncRuntime>::TimeoutError;
    type Timeout<R, T: Future<Output = R>> = <Tokio as AsyncRuntime>::Timeout<R, T>;
    type Mpsc = <Tokio as AsyncRuntime>::Mpsc;
    type Watch = <Tokio as AsyncRuntime>::Watch;
    type Oneshot = <Tokio as AsyncRuntime>::Oneshot;
    type Mutex<T: 'static> = <Tokio as AsyncRuntime>::Mutex<T>;

    fn spawn<T: Future + 'static>(work: T) -> Self::JoinHandle<T::Output> {
        let (done, handle) = oneshot::channel();
        // Outside a scope there are only destructors, whose tasks need not run.
        let _ = ENV
            .try_with(|env| env.spawn_local(ENV.scope(env.clone(), async { drop(done.send(work.await)) })));
        handle
    }

    fn thread_rng() -> StdRng {
        StdRng::from_seed(ENV.with(Env::random))
    }

    fn is_panic(_: &Self::JoinError) -> bool {
        false
    }

    fn sleep(duration: Duration) -> Self::Sleep {
        Tokio::sleep(duration)
    }

    fn sleep_until(deadline: Self::Instant) -> Self::Sleep {
        Tokio::sleep_until(deadline)
    }

    fn timeout<R, F: Future<Output = R>>(duration: Duration, work: F) -> Self::Timeout<R, F> {
        Tokio::timeout(duration, work)
    }

    fn timeout_at<R, F: Future<Output = R>>(deadline: Self::Instant, work: F) -> Self::Timeout<R, F> {
        Tokio::timeout_at(deadline, work)
    }

    fn new(threads: usize) -> Self {
        Self(Tokio::new(threads))
    }

    fn block_on<F: Future<Output = T>, T>(&mut self, work: F) -> T {
        self.0.block_on(work)
    }
}
