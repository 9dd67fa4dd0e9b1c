//! Runs a configuration's roles in this process: a thread for the MGS, one for each MDS, and one
//! for each core of the OSS.

use std::rc::Rc;

use anyhow::{Context, Result, anyhow};
use sheen_cluster::Node;
use sheen_controlplane::{Mds, Mgs};
use sheen_dataplane::{ARENA_BYTES, Oss};
use sheen_hw::disk::{Disk, Ring, ThreadedDisk};
use sheen_hw::{Arena, Env, cores};
use sheen_lnet::{Nids, driver};
use sheen_proto::Target;
use sheen_volume::Superblock;
use tokio::sync::{mpsc, watch};

use crate::config::NodeConfig;
use crate::devices::{self, Opened};
use crate::doctor::IO_URING_REMEDY;

/// Running servers. Dropping this tells them to stop, without waiting.
pub(crate) struct Servers {
    stop: watch::Sender<()>,
    /// Each thread sends its outcome as it ends.
    outcomes: mpsc::UnboundedReceiver<Result<()>>,
}

impl Servers {
    /// Opens every device before it starts anything.
    pub(crate) fn start(config: &NodeConfig) -> Result<Self> {
        let (identity, key) = (config.identity()?, sheen_cluster::read_key(&config.key_file)?);
        let opened = config.devices().map(|(target, device)| devices::open(&identity, target, device));
        let (osts, control): (Vec<_>, Vec<_>) = opened
            .collect::<Result<Vec<_>>>()?
            .into_iter()
            .partition(|opened| matches!(opened.superblock.label.target, Target::Ost(_)));

        let mut threads: Vec<Vec<Opened>> = control.into_iter().map(|opened| vec![opened]).collect();
        let (first_core, cores) = (threads.len(), cores::available().min(osts.len()));
        threads.resize_with(first_core + cores, Vec::new);
        osts.into_iter().enumerate().for_each(|(number, ost)| threads[first_core + number % cores].push(ost));

        let ((stop, stopped), (ended, outcomes)) = (watch::channel(()), mpsc::unbounded_channel());
        for (number, devices) in (0..).zip(threads) {
            let nids = config.listener(number)?;
            let (identity, key, mgs, mut stopped, ended) =
                (identity.clone(), key.clone(), config.uplink(), stopped.clone(), ended.clone());
            let first = devices[0].superblock.label.target;
            let role = match first {
                Target::Mgt => "MGS",
                Target::Mdt(_) => "MDS",
                Target::Ost(_) => "OSS",
            };
            cores::spawn(format!("{}{number}", role.to_lowercase()), async move |env: Env| {
                let node = Node::new(env.clone(), driver::host(&env), identity, key, mgs);
                let outcome = run(node, &nids, devices, async move { drop(stopped.changed().await) }).await;
                let _ = ended.send(outcome.with_context(|| format!("the {role} of {first} stopped")));
            })?;
        }
        Ok(Self { stop, outcomes })
    }

    /// Waits until a server ends of its own accord.
    pub(crate) async fn failure(&mut self) -> anyhow::Error {
        self.outcomes
            .recv()
            .await
            .and_then(Result::err)
            .unwrap_or_else(|| anyhow!("a server's thread ended unexpectedly"))
    }

    /// Waits for every server to checkpoint and end.
    pub(crate) async fn stop(mut self) -> Result<()> {
        drop(self.stop);
        let mut all = Ok(());
        while let Some(outcome) = self.outcomes.recv().await {
            all = all.and(outcome);
        }
        all
    }
}

fn attach(env: &Env, arena: Option<&Arena>, devices: Vec<Opened>) -> Result<Vec<(Superblock, Rc<dyn Disk>)>> {
    let ring = Ring::new(env, arena).inspect_err(|error| {
        tracing::warn!(
            "io_uring is not available ({error}), so disk I/O takes a slower path; {IO_URING_REMEDY}"
        );
    });
    let attach = |Opened { device, superblock }| match &ring {
        Ok(ring) => Ok((superblock, ring.attach(device)?)),
        Err(_) => Ok((superblock, Rc::new(ThreadedDisk::new(env.clone(), device)) as Rc<dyn Disk>)),
    };
    devices.into_iter().map(attach).collect()
}

async fn run(node: Node, nids: &Nids, devices: Vec<Opened>, stop: impl Future<Output = ()>) -> Result<()> {
    let target = devices[0].superblock.label.target;
    if let Target::Ost(_) = target {
        let arena = Arena::new(ARENA_BYTES).context("cannot map buffer memory")?;
        let osts = attach(&node.env, Some(&arena), devices)?;
        return Ok(Oss::bind(node, nids, arena)?.run(osts, stop).await?);
    }
    let (superblock, disk) = attach(&node.env, None, devices)?.remove(0);
    if target == Target::Mgt {
        return Ok(Mgs::bind(node, nids)?.run(superblock, disk, stop).await?);
    }
    let owner = (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
    Ok(Mds::bind(node, nids, owner)?.run(superblock, disk, stop).await?)
}
