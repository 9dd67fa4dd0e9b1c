//! Which batch job a calling thread belongs to.
//!
//! Reading a process's environment takes locks that it may hold while it waits for this mount, as in a page fault or an
//! `execve`. So another thread reads it, and a request waits for that only briefly.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read};
use std::sync::Arc;
use std::time::Duration;

use rustix_futex_sync::RwLock;
use sheen_cluster::job;
use sheen_proto::activity::Label;
use tokio::sync::Semaphore;
use tokio::time::{Instant, timeout};

const PATIENCE: Duration = Duration::from_millis(20);
/// An answer is kept twice as long as the last, between these. A new thread is the likeliest to `execve`.
const FIRST_LIFE: Duration = Duration::from_millis(16);
const LONGEST_LIFE: Duration = Duration::from_secs(1);
const MAX_THREADS: usize = 4096;
const MAX_READERS: usize = 32;
const MAX_ENVIRONMENT_BYTES: u64 = 2 << 20;

pub(crate) struct Jobs {
    known: RwLock<BTreeMap<u32, Known>>,
    readers: Arc<Semaphore>,
}

#[derive(Clone, Copy)]
struct Known {
    job: Label,
    life: Duration,
    ends: Instant,
}

fn read(thread: u32) -> Option<Label> {
    let environment = std::fs::File::open(format!("/proc/{thread}/environ")).ok()?;
    let mut variables =
        BufReader::new(environment.take(MAX_ENVIRONMENT_BYTES)).split(0).map_while(Result::ok);
    variables
        .find_map(|text| Some(Label::new(text.strip_prefix(job::VARIABLE.as_bytes())?.strip_prefix(b"=")?)))
}

impl Jobs {
    pub(crate) fn new() -> Self {
        Self { known: RwLock::default(), readers: Arc::new(Semaphore::new(MAX_READERS)) }
    }

    /// The kernel's own requests, and those from outside the mount's PID namespace, have thread 0.
    pub(crate) async fn of(self: &Arc<Self>, thread: u32) -> Label {
        let known = self.known.read().get(&thread).copied();
        let now = Instant::now();
        let (job, life) = match known {
            _ if thread == 0 => return Label::NONE,
            Some(known) if now < known.ends => return known.job,
            Some(known) if now < known.ends + LONGEST_LIFE => (known.job, LONGEST_LIFE.min(known.life * 2)),
            // The number may have gone to another thread since.
            _ => (Label::NONE, FIRST_LIFE),
        };
        let Ok(reader) = self.readers.clone().try_acquire_owned() else { return job };
        self.remember(thread, Known { job, life, ends: now + life });
        let jobs = self.clone();
        let fresh = tokio::task::spawn_blocking(move || {
            let _reader = reader;
            let job = read(thread).unwrap_or_default();
            jobs.remember(thread, Known { job, life, ends: Instant::now() + life });
            job
        });
        timeout(PATIENCE, fresh).await.ok().and_then(Result::ok).unwrap_or(job)
    }

    /// What was last read of it, lately.
    pub(crate) fn known(&self, thread: u32) -> Label {
        let known = self.known.read().get(&thread).copied();
        known
            .filter(|known| Instant::now() < known.ends + LONGEST_LIFE)
            .map_or(Label::NONE, |known| known.job)
    }

    fn remember(&self, thread: u32, known: Known) {
        let mut all = self.known.write();
        if all.len() >= MAX_THREADS {
            all.clear();
        }
        all.insert(thread, known);
    }
}
