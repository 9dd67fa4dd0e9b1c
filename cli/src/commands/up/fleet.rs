//! The servers of `sheen up`: threads of this process, or child processes.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use futures_util::future::{join_all, select_all};
use rustix::process::{Pid, Signal};
use tokio::process::{Child, Command};

use crate::config::NodeConfig;
use crate::wiring::servers::Servers;

/// How long a child gets to checkpoint before it is killed, which is safe too.
const STOP_PATIENCE: Duration = Duration::from_secs(20);

/// One server's configuration.
pub(super) struct Member {
    pub(super) name: String,
    pub(super) path: PathBuf,
    pub(super) config: NodeConfig,
}

/// By name.
#[derive(Default)]
pub(super) struct Fleet {
    threads: Vec<(String, Servers)>,
    children: Vec<(String, Child)>,
}

impl Fleet {
    /// The OSTs go to one OSS for each replica, so that they share a thread for each core. With
    /// `replicated`, a server that cannot start is left out.
    pub(super) fn start_threads(&mut self, members: &[Member], replicated: bool) -> Result<()> {
        let mut configs: BTreeMap<_, NodeConfig> = BTreeMap::new();
        for Member { name, config, .. } in members {
            if config.ost.is_empty() {
                configs.insert((name.clone(), None), config.clone());
            }
            for ost in &config.ost {
                let namesake = format!("oss{}", ost.replica.unwrap_or(0));
                let metrics = members
                    .iter()
                    .find(|member| member.name == namesake)
                    .and_then(|member| member.config.metrics);
                let empty = || NodeConfig { ost: Vec::new(), metrics, ..config.clone() };
                configs.entry(("oss".into(), ost.replica)).or_insert_with(empty).ost.push(ost.clone());
            }
        }
        for ((name, _), config) in configs {
            match Servers::start(&config) {
                Err(error) if replicated => tracing::warn!("{error:#}"),
                started => self.threads.push((name, started?)),
            }
        }
        Ok(())
    }

    pub(super) fn is_empty(&self) -> bool {
        self.threads.is_empty() && self.children.is_empty()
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
            let (failure, number, _) =
                select_all(self.threads.iter_mut().map(|(_, servers)| Box::pin(servers.failure()))).await;
            let _ = self.threads.remove(number).1.stop().await;
            return failure;
        }
        if self.children.is_empty() {
            return std::future::pending().await;
        }
        let (status, number, _) =
            select_all(self.children.iter_mut().map(|(_, child)| Box::pin(child.wait()))).await;
        let (name, _) = self.children.remove(number);
        status.map_or_else(Into::into, |status| anyhow!("{name} ended ({status})"))
    }

    /// Any order is safe. NFS servers end their sessions while there is an MDS, and the MGS goes last, so that it learns
    /// how far each device has got.
    pub(super) async fn stop(mut self) -> Result<()> {
        let mut outcome = Ok(());
        for role in ["nfs", "oss", "mds", "mgs"] {
            let some = Self {
                threads: self.threads.extract_if(.., |(name, _)| name.starts_with(role)).collect(),
                children: self.children.extract_if(.., |(name, _)| name.starts_with(role)).collect(),
            };
            outcome = outcome.and(some.stop_together().await);
        }
        outcome
    }

    async fn stop_together(self) -> Result<()> {
        let mut outcome: Result<()> =
            join_all(self.threads.into_iter().map(|(_, servers)| servers.stop())).await.into_iter().collect();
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
