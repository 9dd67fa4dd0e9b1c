//! What a forked process inherits, and must leave alone.
//!
//! It has none of its parent's threads, and shares the parent's sockets, sessions and RDMA queues.

use std::ops::Deref;

use pyo3::exceptions::PyOSError;
use pyo3::prelude::*;
use rustix_futex_sync::Mutex;
use tokio::runtime::{Builder, Runtime};

/// A value that only the process that made it ever drops.
pub(crate) struct Own<T> {
    process: u32,
    value: Option<T>,
}

impl<T> Own<T> {
    pub(crate) fn new(value: T) -> Self {
        Self { process: std::process::id(), value: Some(value) }
    }

    fn is_ours(&self) -> bool {
        self.process == std::process::id()
    }

    pub(crate) fn as_mut(&mut self) -> &mut T {
        self.value.as_mut().expect("it is taken only when dropped")
    }

    /// The package reconnects after a fork, so this fails only for a call that the fork has cut in two.
    pub(crate) fn check(&self) -> PyResult<()> {
        self.is_ours()
            .then_some(())
            .ok_or_else(|| PyOSError::new_err("the connection belongs to the parent process"))
    }
}

impl<T> Deref for Own<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.value.as_ref().expect("it is taken only when dropped")
    }
}

impl<T> Drop for Own<T> {
    fn drop(&mut self) {
        if !self.is_ours() {
            std::mem::forget(self.value.take());
        }
    }
}

/// This process's runtime. The lock is held only with the GIL, and so never during a fork.
pub(crate) fn runtime(_: Python<'_>) -> PyResult<&'static Runtime> {
    static RUNTIME: Mutex<Option<Own<&'static Runtime>>> = Mutex::new(None);
    let mut place = RUNTIME.lock();
    if let Some(runtime) = place.as_ref().filter(|runtime| runtime.is_ours()) {
        return Ok(runtime);
    }
    let threads = std::thread::available_parallelism().map_or(1, usize::from).min(16);
    let runtime =
        Builder::new_multi_thread().worker_threads(threads).thread_name("sheen").enable_all().build()?;
    Ok(place.insert(Own::new(Box::leak(Box::new(runtime)))))
}
