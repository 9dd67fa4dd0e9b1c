//! Threads that each run one single-threaded reactor.

use std::io;
use std::thread::JoinHandle;

use tokio::runtime::{Builder, LocalOptions};

use crate::Env;

/// How many cores this process may use.
pub fn available() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

/// Runs `main` on a new thread with a runtime of its own. Its other tasks end when it returns.
pub fn spawn<T: Send + 'static>(
    name: String,
    main: impl AsyncFnOnce(Env) -> T + Send + 'static,
) -> io::Result<JoinHandle<io::Result<T>>> {
    std::thread::Builder::new().name(name.clone()).spawn(move || {
        let runtime = Builder::new_current_thread()
            .enable_all()
            .thread_name(format!("{name}-block"))
            .max_blocking_threads(32)
            .build_local(LocalOptions::default())?;
        Ok(runtime.block_on(async { main(Env::real()).await }))
    })
}
