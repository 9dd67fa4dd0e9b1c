//! Runs a configuration's roles in this process: a thread for the MGS, one for each MDS, and one
//! for each core of the OSS. NFS is served on the current runtime.

use std::cell::Cell;
use std::convert::Infallible;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use futures_util::future::try_join_all;
use sheen_cluster::ServerContext;
use sheen_controlplane::{Mds, Mgs};
use sheen_dataplane::{Buffers, Oss};
use sheen_hw::disk::{Disk, Ring, ThreadedDisk};
use sheen_hw::{Arena, Env, cores};
use sheen_lnet::Nids;
use sheen_proto::map::DeviceId;
use sheen_proto::{Error, Target};
use sheen_volume::Superblock;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::{sleep, timeout};

use crate::config::{NodeConfig, Slot};
use crate::output::text;
use crate::wiring::devices::{self, Opened};
use crate::wiring::metrics::Endpoint;

pub(crate) const IO_URING_REMEDY: &str =
    "allow it in the container's seccomp profile, or with `sysctl kernel.io_uring_disabled=0`";

/// How often the path of a replica that is out is checked for a new device.
const LOOK_INTERVAL: Duration = Duration::from_millis(500);

/// Running servers. Dropping this tells them to stop, without waiting.
pub(crate) struct Servers {
    stop: watch::Sender<()>,
    /// Each thread sends its outcome as it ends.
    outcomes: mpsc::UnboundedReceiver<Result<()>>,
    starting: Vec<oneshot::Receiver<()>>,
    _metrics: Endpoint,
}

/// What a thread needs to serve its devices.
struct Core {
    node: ServerContext,
    stopped: watch::Receiver<()>,
    /// How many of the process's devices were not refused at the start.
    usable: Arc<AtomicUsize>,
    started: Cell<Option<oneshot::Sender<()>>>,
}

impl Servers {
    /// Opens every device before it starts anything. It goes on without one that has other replicas.
    pub(crate) fn start(config: &NodeConfig) -> Result<Self> {
        let identity = config.identity()?;
        let _ = config.key()?;
        let mut opened: Vec<_> =
            config.devices().map(|slot| (devices::open(&identity, &slot), slot)).collect();
        let hopeless = opened.iter().all(|(device, _)| device.is_err());
        if let Some(at) =
            opened.iter().position(|(device, slot)| device.is_err() && (hopeless || slot.id.replicas == 1))
        {
            opened.swap_remove(at).0?;
        }
        let metrics = Endpoint::bind(config.metrics)?;
        let usable = Arc::new(AtomicUsize::new(opened.len()));
        let (osts, control): (Vec<_>, Vec<_>) =
            opened.into_iter().partition(|(_, slot)| matches!(slot.id.target, Target::Ost(_)));

        let mut threads: Vec<Vec<_>> = control.into_iter().map(|opened| vec![opened]).collect();
        let first_core = threads.len();
        let cores = cores::available().min(osts.len());
        threads.resize_with(first_core + cores, Vec::new);
        osts.into_iter().enumerate().for_each(|(number, ost)| threads[first_core + number % cores].push(ost));

        let (mut stop, stopped) = watch::channel(());
        let (ended, outcomes) = mpsc::unbounded_channel();
        if let Some(nfs) = crate::wiring::nfs::Bound::new(config, metrics.clone())? {
            // It stops first, so that it can end its sessions with this process's MDTs.
            let (first, mut told) = watch::channel(());
            let ended = ended.clone();
            let others = std::mem::replace(&mut stop, first);
            tokio::spawn(async move {
                let _ = ended.send(nfs.run(async { drop(told.changed().await) }).await);
                drop(others);
            });
        }
        let (senders, starting): (Vec<_>, _) = threads.iter().map(|_| oneshot::channel()).unzip();
        for ((number, devices), started) in (0..).zip(threads).zip(senders) {
            let started = Cell::new(Some(started));
            let nids = config.listener(number)?;
            let first = devices[0].1.id;
            let config = config.clone();
            let stopped = stopped.clone();
            let usable = usable.clone();
            let ended = ended.clone();
            let metrics = metrics.clone();
            let role = match first.target {
                Target::Mgt => "MGS",
                Target::Mdt(_) => "MDS",
                Target::Ost(_) => "OSS",
            };
            cores::spawn(format!("{}{number}", role.to_lowercase()), async move |env: Env| {
                let outcome = async {
                    let node = config.node(&env)?;
                    metrics.show_core(&node, devices.iter().map(|(_, slot)| slot.id));
                    Core { node, stopped, usable, started }.run(&nids, devices).await
                };
                let _ = ended.send(outcome.await.with_context(|| format!("the {role} of {first} stopped")));
            })?;
        }
        Ok(Self { stop, outcomes, starting, _metrics: metrics })
    }

    /// Waits until every thread listens. That takes no other server, so hosts can start one by one.
    pub(crate) async fn listening(&mut self) -> Result<()> {
        if try_join_all(std::mem::take(&mut self.starting)).await.is_ok() {
            Ok(())
        } else {
            Err(self.failure().await)
        }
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

impl Core {
    async fn stop(&self) {
        let _ = self.stopped.clone().changed().await;
    }

    fn note_started(&self) {
        self.started.take().map(|started| started.send(()));
    }

    fn ring(&self, arena: Option<&Arena>) -> Option<Rc<Ring>> {
        let slow = |error: &_| {
            tracing::warn!(
                "io_uring is not available ({error}), so disk I/O takes a slower path; {IO_URING_REMEDY}"
            )
        };
        Ring::new(&self.node.env, arena).inspect_err(slow).ok()
    }

    async fn run(&self, nids: &Nids, mut devices: Vec<(Result<Opened>, Slot)>) -> Result<()> {
        let node = || self.node.clone();
        let target = devices[0].1.id.target;
        if let Target::Ost(_) = target {
            let replicated = devices.iter().any(|(_, slot)| slot.id.replicas != 1);
            let arena = Arena::new(Buffers::arena_bytes(replicated)).context("cannot map buffer memory")?;
            let ring = self.ring(Some(&arena));
            let oss = Oss::bind(node(), nids, Buffers::new(arena, replicated))?;
            self.note_started();
            let serve = async |superblock: &Superblock, disk| {
                Ok(oss.serve(superblock, disk, Box::pin(self.stop())).await)
            };
            let excuse = async |target, cause| {
                oss.excuse(target, cause);
                std::future::pending().await
            };
            let tend = |(opened, slot)| self.tend(opened, slot, ring.as_ref(), &serve, &excuse);
            return try_join_all(devices.into_iter().map(tend)).await.map(drop);
        }
        let owner = (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
        let serve = async |superblock: &Superblock, disk| {
            Ok(match target {
                Target::Mgt => {
                    Mgs::bind(node(), nids)
                        .inspect(|_| self.note_started())?
                        .run(superblock, disk, Box::pin(self.stop()))
                        .await
                }
                _ => {
                    Mds::bind(node(), nids, owner)
                        .inspect(|_| self.note_started())?
                        .run(superblock, disk, Box::pin(self.stop()))
                        .await
                }
            })
        };
        let excuse = async |_, cause| {
            // The listener of a replica that has failed closes meanwhile.
            sleep(LOOK_INTERVAL).await;
            if let Ok(server) = self.node.bind(nids) {
                self.node.excuse(server, cause).await;
            }
            std::future::pending().await
        };
        let (opened, slot) = devices.remove(0);
        self.tend(opened, slot, self.ring(None).as_ref(), &serve, &excuse).await?;
        // Unless the server is stopping, the replica has been retired. Its listener closes meanwhile.
        if timeout(LOOK_INTERVAL, self.stop()).await.is_err() {
            tokio::select! {
                () = Mgs::bind(node(), nids)?.redirect() => {}
                () = self.stop() => {}
            }
        }
        Ok(())
    }

    /// Serves one slot. When one of several replicas is refused or fails, it waits for `sheen replace`.
    /// It returns early only for a member of the MGT that has been retired.
    /// The outer error of `serve` is no fault of the device. While there is none to serve, `excuse` tells why.
    async fn tend(
        &self,
        mut opened: Result<Opened>,
        slot: Slot,
        ring: Option<&Rc<Ring>>,
        serve: &impl AsyncFn(&Superblock, Rc<dyn Disk>) -> Result<sheen_proto::Result<()>>,
        excuse: &impl AsyncFn(Target, Error) -> Infallible,
    ) -> Result<()> {
        let env = &self.node.env;
        let mut first = true;
        loop {
            let tried = opened.as_ref().ok().map(|opened| opened.superblock.label.device);
            let attached = opened.and_then(|Opened { device, superblock }| match ring {
                Some(ring) => Ok((superblock, ring.attach(device)?)),
                None => Ok((superblock, Rc::new(ThreadedDisk::new(env.clone(), device)) as Rc<dyn Disk>)),
            });
            let outcome = match attached {
                Ok((superblock, disk)) => serve(&superblock, disk).await?.map_err(anyhow::Error::from),
                Err(cause) => Err(cause),
            };
            let Err(cause) = outcome else { return Ok(()) };
            let refused = std::mem::take(&mut first)
                && (tried.is_none() || matches!(cause.downcast_ref(), Some(Error::Invalid(_))));
            let is_only_copy = slot.id.replicas == 1 && self.node.cluster.replicas(slot.id.target).len() < 2;
            if cause.downcast_ref() == Some(&Error::Retired) {
                tracing::warn!(
                    "{} has been moved or removed, so {} is unused; delete its entry",
                    slot.id,
                    text(&slot.path)
                );
                if slot.id.target == Target::Mgt {
                    return Ok(());
                }
            } else if is_only_copy || (refused && self.usable.fetch_sub(1, Ordering::Relaxed) == 1) {
                return Err(cause);
            } else if tried.is_none() && slot.id.replicas == DeviceId::LATECOMER {
                tracing::error!("{cause:#}; {} waits for `sheen replica` or `sheen replace`", slot.id);
            } else {
                tracing::error!("{cause:#}; {} is out until `sheen replace` gives it a new device", slot.id);
            }
            self.note_started();
            tokio::select! {
                () = self.stop() => return Ok(()),
                new = self.next_device(&slot, tried) => opened = Ok(new),
                never = excuse(slot.id.target, Error::Io(format!("{cause:#}"))) => match never {},
            }
            // The excuse's listener closes meanwhile.
            sleep(LOOK_INTERVAL).await;
        }
    }

    /// Waits until the slot has a device other than the one that has been `tried`.
    async fn next_device(&self, slot: &Slot, tried: Option<DeviceId>) -> Opened {
        loop {
            sleep(LOOK_INTERVAL).await;
            let identity = self.node.identity.clone();
            let slot = slot.clone();
            if let Ok(new) = self.node.env.blocking(move || devices::open(&identity, &slot)).await
                && Some(new.superblock.label.device) != tried
            {
                return new;
            }
        }
    }
}
