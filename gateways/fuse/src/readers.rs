//! The threads that take requests from the kernel, and waiting until none holds one that it has not yet shown.
//!
//! The kernel hands requests out in order, but a thread may be slow to bring its own here. `fuser` does not say when a
//! thread has taken one, so a thread that shows nothing new is looked up in `/proc`.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicU64, Ordering};

use tokio::sync::OnceCell;

pub(crate) struct Readers {
    /// How far each thread has come. It is odd while the thread waits for a request that it has shown, or polls for one.
    steps: Box<[AtomicU64]>,
    threads: OnceCell<Vec<Thread>>,
    /// Whether `/proc` shows this process what its threads do. It does not if the program has file capabilities.
    pub(crate) visible: bool,
}

struct Thread {
    index: usize,
    stat: File,
    system_call: File,
}

fn index(name: &str) -> Option<usize> {
    name.trim_end().strip_prefix("fuser-")?.parse().ok()
}

async fn let_others_run() {
    std::thread::yield_now();
    tokio::task::yield_now().await;
}

impl Thread {
    fn all() -> io::Result<Vec<Self>> {
        let mut threads = Vec::new();
        for task in std::fs::read_dir("/proc/self/task")? {
            let task = task?.path();
            // Other threads may end meanwhile.
            if let Some(index) = std::fs::read_to_string(task.join("comm")).ok().as_deref().and_then(index) {
                let stat = File::open(task.join("stat"))?;
                let system_call = File::open(task.join("syscall"))?;
                threads.push(Self { index, stat, system_call });
            }
        }
        Ok(threads)
    }

    /// Whether it has waited for a request during this call. One that is copying a request never sleeps interruptibly,
    /// and one that sleeps for a lock is not in `read` until it has shown what it holds. So the order matters.
    fn was_idle(&self) -> io::Result<bool> {
        let start = |file: &File| {
            let mut bytes = [0; 40];
            file.read_at(&mut bytes, 0).map(|len| String::from_utf8_lossy(&bytes[..len]).into_owned())
        };
        Ok(start(&self.stat)?.contains(") S ")
            && start(&self.system_call)?.split(' ').next().map(str::parse) == Some(Ok(libc::SYS_read)))
    }
}

impl Readers {
    pub(crate) fn new(count: usize) -> Self {
        let visible = std::fs::read("/proc/thread-self/syscall").is_ok();
        Self { steps: (0..count).map(|_| AtomicU64::new(0)).collect(), threads: OnceCell::new(), visible }
    }

    fn step(&self, by: u64) {
        thread_local!(static INDEX: Option<usize> = std::thread::current().name().and_then(index));
        if let Some(steps) = INDEX.with(|index| self.steps.get((*index)?)) {
            steps.fetch_add(by, Ordering::Release);
        }
    }

    /// The calling thread has shown its request.
    pub(crate) fn shown(&self) {
        self.step(2);
    }

    /// The same, and it takes no other until `wait` returns.
    pub(crate) fn shown_while<T>(&self, wait: impl FnOnce() -> T) -> T {
        self.step(1);
        let outcome = wait();
        self.step(1);
        outcome
    }

    /// Returns once every request that was taken before this call has been shown.
    pub(crate) async fn catch_up(&self) -> io::Result<()> {
        let before: Vec<_> = self.steps.iter().map(|steps| steps.load(Ordering::Acquire)).collect();
        let find = async || loop {
            match Thread::all()? {
                threads if threads.len() == self.steps.len() => return io::Result::Ok(threads),
                // They are still starting.
                _ => let_others_run().await,
            }
        };
        for thread in self.threads.get_or_try_init(find).await? {
            let steps = &self.steps[thread.index];
            let before = before[thread.index];
            while before.is_multiple_of(2) && steps.load(Ordering::Acquire) == before && !thread.was_idle()? {
                let_others_run().await;
            }
        }
        Ok(())
    }
}
