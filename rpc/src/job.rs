//! The batch job that a task works for. Each request that the task sends is charged to it, or else to the process's.

use sheen_proto::activity::{Label, Sender};

use crate::Cluster;

/// The environment variable that names a process's job.
pub const VARIABLE: &str = "SLURM_JOB_ID";

tokio::task_local! {
    static JOB: Label;
}

/// The job of the running task, if it was given one.
pub fn current() -> Label {
    JOB.try_with(|job| *job).unwrap_or_default()
}

/// Runs `work` for `job`.
pub fn scope<F: Future>(job: Label, work: F) -> impl Future<Output = F::Output> {
    JOB.scope(job, work)
}

/// Keeps the running task's job for `work`, which is about to become a task of its own.
pub fn carry<F: Future>(work: F) -> impl Future<Output = F::Output> {
    scope(current(), work)
}

impl Cluster {
    /// Has requests name this host and process, and `job`. A simulated process stays nameless.
    pub fn introduce(&self, job: &[u8]) {
        let system = rustix::system::uname();
        let pid = format!(":{}", std::process::id());
        let host = system.nodename().to_bytes().iter().copied().take(Label::MAX_BYTES - pid.len());
        let client = Label::new(&host.chain(pid.bytes()).collect::<Vec<_>>());
        self.router.sender.get_or_init(|| Sender { client, job: Label::new(job) });
    }
}
