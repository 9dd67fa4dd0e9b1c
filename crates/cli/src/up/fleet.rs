//! The servers of `sheen up`: threads of this process, or child processes.

use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use futures_util::future::select_all;
use rustix::process::{Pid, Signal};
use tokio::process::{Child, Command};

use crate::config::NodeConfig;
use crate::servers::Servers;

/// How long a child gets to checkpoint before it is killed, which is safe too.
const STOP_PATIENCE: Duration = Duration::from_secs(20);

/// One server's configuration.
pub(super) struct Member {
    pub(super) name: String,
    pub(super) path: PathBuf,
    pub(super) config: NodeConfig,
}

/// In the order started.
#[derive(Default)]
pub(super) struct Fleet {
    threads: Vec<Servers>,
    children: Vec<(String, Child)>,
}

impl Fleet {
    /// All the OSTs go to one OSS, so that they share a thread for each core.
    pub(super) fn start_threads(&mut self, members: &[Member]) -> Result<()> {
        let mut configs: Vec<NodeConfig> = Vec::new();
        for Member { config, .. } in members {
            match configs.last_mut() {
                Some(oss) if !oss.ost.is_empty() => oss.ost.extend(config.ost.iter().cloned()),
                _ => configs.push(config.clone()),
            }
        }
        configs.iter().try_for_each(|config| Servers::start(config).map(|servers| self.threads.push(servers)))
    }

    /// The children have process groups of their own, so that Ctrl-C reaches only `up`, which
    /// unmounts before it stops them.
    pub(super) fn start_processes(&mut self, members: &[Member]) -> Result<()> {
        for Member { name, path, .. } in members {
            let mut command = Command::new(std::env::current_exe()?);
            command
                .arg("serve")
                .arg(std::path::absolute(path)?)
                .arg("--parent")
                .arg(std::process::id().to_string());
            let child = command.stdin(Stdio::null()).process_group(0).spawn();
            self.children.push((name.clone(), child.with_context(|| format!("cannot start {name}"))?));
        }
        Ok(())
    }

    /// Waits until a server ends of its own accord.
    pub(super) async fn failure(&mut self) -> anyhow::Error {
        if !self.threads.is_empty() {
            return select_all(self.threads.iter_mut().map(|servers| Box::pin(servers.failure()))).await.0;
        }
        if self.children.is_empty() {
            return std::future::pending().await;
        }
        let (status, number, _) =
            select_all(self.children.iter_mut().map(|(_, child)| Box::pin(child.wait()))).await;
        let (name, _) = self.children.remove(number);
        status.map_or_else(Into::into, |status| anyhow!("{name} ended ({status})"))
    }

    /// Any order is safe: what a server has not finished is recorded, and resumed at the next start.
    pub(super) async fn stop(self) -> Result<()> {
        let mut outcome = Ok(());
        for servers in self.threads {
            outcome = outcome.and(servers.stop().await);
        }
        let pids = self.children.iter().filter_map(|(_, child)| Pid::from_raw(child.id()?.cast_signed()));
        pids.for_each(|pid| {
            [Signal::TERM, Signal::CONT]
                .into_iter()
                .for_each(|signal| rustix::process::kill_process(pid, signal).unwrap_or(()))
        });
        for (name, mut child) in self.children {
            let stopped = async {
                let Ok(status) = tokio::time::timeout(STOP_PATIENCE, child.wait()).await else {
                    child.kill().await?;
                    return Err(anyhow!("{name} did not stop in time, and was killed"));
                };
                let status = status?;
                ensure!(status.success(), "{name} ended ({status})");
                Ok(())
            };
            outcome = outcome.and(stopped.await);
        }
        outcome
    }
}
