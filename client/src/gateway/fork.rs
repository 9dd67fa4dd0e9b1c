//! What a forked process inherits, and must leave alone.
//!
//! It has none of its parent's threads, and shares the parent's sockets, sessions and RDMA queues.

use std::io;
use std::ops::{Deref, DerefMut};

use once_cell::race::OnceBox;
use tokio::runtime::{Builder, Runtime};

/// A value that only the process that made it ever drops.
pub struct Own<T> {
    process: u32,
    value: Option<T>,
}

impl<T> Own<T> {
    /// It belongs to this process.
    pub fn new(value: T) -> Self {
        Self { process: std::process::id(), value: Some(value) }
    }

    fn is_ours(&self) -> bool {
        self.process == std::process::id()
    }

    /// Fails in a forked process, which has to connect anew.
    pub fn check(&self) -> io::Result<()> {
        self.is_ours()
            .then_some(())
            .ok_or_else(|| io::Error::other("the connection belongs to the parent process"))
    }
}

impl<T> Deref for Own<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.value.as_ref().expect("it is taken only when dropped")
    }
}

impl<T> DerefMut for Own<T> {
    fn deref_mut(&mut self) -> &mut T {
        self.value.as_mut().expect("it is taken only when dropped")
    }
}

impl<T> Drop for Own<T> {
    fn drop(&mut self) {
        if !self.is_ours() {
            std::mem::forget(self.value.take());
        }
    }
}

/// The runtime of one process, and that of the child that this memory has been passed on to.
struct Generation {
    runtime: Own<Runtime>,
    child: OnceBox<Generation>,
}

/// This process's runtime, for a gateway inside a program that has none. It takes no lock that a fork could leave held.
pub fn runtime() -> io::Result<&'static Runtime> {
    static FIRST: OnceBox<Generation> = OnceBox::new();
    let begin = || {
        let threads = std::thread::available_parallelism().map_or(1, usize::from).min(16);
        let runtime =
            Builder::new_multi_thread().worker_threads(threads).thread_name("sheen").enable_all().build()?;
        io::Result::Ok(Box::new(Generation { runtime: Own::new(runtime), child: OnceBox::new() }))
    };
    let mut generation = FIRST.get_or_try_init(begin)?;
    // An ancestor that has ended may have had this process's id.
    while generation.child.get().is_some() || !generation.runtime.is_ours() {
        generation = generation.child.get_or_try_init(begin)?;
    }
    Ok(&generation.runtime)
}
