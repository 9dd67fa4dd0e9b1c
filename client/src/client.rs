//! The handle to a file system.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, OnceLock};

use futures_util::future::join_all;
use rustix_futex_sync::Mutex;
use serde::{Deserialize, Serialize};
use sheen_cluster::{Cluster, Unreachable, job};
use sheen_hw::{Arena, Env, IoBuf};
use sheen_lnet::Net;
use sheen_lnet::driver::{self, Driver};
use sheen_proto::inode::Credentials;
use sheen_proto::key::{Power, Rank};
use sheen_proto::map::Replica;
use sheen_proto::pool::Pools;
use sheen_proto::status::Health;
use sheen_proto::{Error, Fid, MdtIndex, ReplicaIndex, Result, Target};

use crate::base::{Base, READ_BYTES, WRITE_BYTES};
use crate::file::OpenFile;
use crate::mount_point::MountPoint;
use crate::prefetch::PrefetchBudget;
use crate::session::{Registry, Session};
use crate::{Buffer, Config};

/// A connection to a file system. Clones share it.
///
/// A call that needs an absent server waits for it; drop the future to give up. A change or a
/// write that is given up may still take effect.
#[derive(Clone)]
pub struct Client(Arc<Inner>);

struct Inner {
    base: Arc<Base>,
    registry: Arc<Registry<OpenFile>>,
    credentials: Credentials,
    config: Config,
    links: Mutex<BTreeMap<MdtIndex, Link>>,
}

/// The way to one MDT.
#[derive(Clone, Default)]
struct Link {
    session: Option<Arc<Session<OpenFile>>>,
    connecting: Arc<tokio::sync::Mutex<()>>,
}

/// What a file system is made of.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Targets {
    /// The file system's name.
    pub name: String,
    /// The MGT, then the MDTs, then the OSTs.
    pub targets: Vec<Target>,
    /// The OSTs of each pool.
    pub pools: Pools,
    /// The OSTs that take no new files.
    pub closed: Vec<Target>,
    /// The replicas of OSTs that are out of their chains.
    pub stale: Vec<(Target, ReplicaIndex)>,
    /// The OSTs that wait for all of their replicas, after a recovery of the MGT.
    pub unconfirmed: Vec<Target>,
    /// The replicas that a target is formed with, and that have never been started.
    pub unstarted: Vec<(Target, ReplicaIndex)>,
}

impl Client {
    /// Connects, on the current tokio runtime, as the process's effective user or, with a user key, as that user.
    /// `sheen top` charges its requests to the job in `SLURM_JOB_ID`.
    pub async fn connect(config: &Config) -> Result<Self> {
        let groups = rustix::process::getgroups()
            .map_err(|error| Error::Io(format!("cannot list the groups: {error}")))?;
        let credentials = Credentials {
            uid: rustix::process::geteuid().as_raw(),
            gid: rustix::process::getegid().as_raw(),
            groups: groups.iter().map(|group| group.as_raw()).collect(),
        };
        let env = Env::real();
        let client = Self::connect_in(env.clone(), driver::host(&env), config, credentials).await?;
        client
            .base()
            .cluster
            .introduce(std::env::var_os(job::VARIABLE).unwrap_or_default().as_encoded_bytes());
        Ok(client)
    }

    pub(crate) async fn connect_in(
        env: Env,
        driver: Arc<dyn Driver>,
        config: &Config,
        credentials: Credentials,
    ) -> Result<Self> {
        let credentials =
            if let Power::User(user) = &config.key.claim().power { user.clone() } else { credentials };
        // Before any connection, so that too low a memlock limit shows as RDMA not working at all.
        let arena = |bytes| {
            let arena =
                Arena::new(bytes).map_err(|error| Error::Io(format!("cannot map buffer memory: {error}")))?;
            driver.register(arena.memory()).map(|()| arena).map_err(|error| Error::Io(error.to_string()))
        };
        let read_memory = arena(READ_BYTES)?;
        let write_memory = arena(WRITE_BYTES)?;
        let net = Net::new(env.clone(), driver.clone(), config.key.clone(), config.networks);
        let cluster = Cluster::new(env.clone(), net, &config.mgs);
        let began = tokio::time::Instant::now();
        let map = loop {
            match cluster.first_map().await {
                Err(failure) if failure.may_pass() && began.elapsed() < config.patience => {}
                map => break map,
            }
        };
        match map {
            Err(failure) if failure.may_pass() && !config.needs_map => {}
            map => drop(map.map_err(|failure| unreachable(&failure))??),
        }
        // Otherwise it would not learn where the MGS has moved to.
        cluster.watch_map();
        let base = Arc::new(Base {
            env,
            cluster,
            driver,
            read_memory,
            write_memory,
            has_kernel: config.has_kernel,
            logs_names: config.logs_names && config.key.claim().power.rank() >= Rank::Node,
            lazy_close: config.lazy_close,
            losses: Mutex::default(),
            lost_locks: AtomicU64::new(0),
            kernel: OnceLock::new(),
            contention: Mutex::default(),
            twin_bytes: Arc::default(),
            shedding: AtomicBool::new(false),
            shards: Mutex::default(),
            prefetch_budget: PrefetchBudget::default(),
            open_files: AtomicUsize::new(0),
            meters: Arc::default(),
        });
        Ok(Self(Arc::new(Inner {
            base,
            registry: Arc::new(Registry::new()),
            credentials,
            config: config.clone(),
            links: Mutex::default(),
        })))
    }

    /// Lists the targets, as the MGS knows them now or, if it is away, last did.
    pub async fn targets(&self) -> Targets {
        let map = self.0.base.cluster.refresh().await;
        let those = |wanted: fn(Target, &Replica) -> bool| {
            let places = map
                .targets
                .iter()
                .flat_map(|(target, chain)| chain.iter().map(move |place| (*target, place)));
            let places = places.filter(|(target, (_, place))| wanted(*target, place));
            places.map(|(target, (replica, _))| (target, replica)).collect()
        };
        Targets {
            stale: those(|target, place| matches!(target, Target::Ost(_)) && !place.in_sync),
            unstarted: those(|_, place| place.volume.is_none()),
            name: map.name.clone(),
            targets: [Target::Mgt]
                .into_iter()
                .chain(map.targets.keys().copied().filter(|target| *target != Target::Mgt))
                .collect(),
            pools: map.pools.clone(),
            unconfirmed: map
                .targets
                .iter()
                .filter(|(_, chain)| chain.unconfirmed)
                .map(|(ost, _)| *ost)
                .collect(),
            closed: map.targets.iter().filter(|(_, chain)| chain.closed).map(|(ost, _)| *ost).collect(),
        }
    }

    /// Asks a target's head or leader for its space and counters. It fails within seconds if the target is away.
    pub async fn health(&self, target: Target) -> Result<Health> {
        self.0.base.cluster.health(target).await
    }

    pub(crate) fn config(&self) -> &Config {
        &self.0.config
    }

    /// The mount that it was made from.
    pub(crate) fn mount_point(&self) -> Option<&MountPoint> {
        self.0.config.mount.as_ref()
    }

    /// Makes a buffer of the caller's own memory, for [`File::read_into`](crate::File::read_into).
    ///
    /// With RDMA this pins the memory, which takes a moment and counts against `ulimit -l`, so keep
    /// the buffer for many reads. `memory` is dropped with it.
    pub fn register(&self, memory: impl AsMut<[u8]> + Send + 'static) -> Result<Buffer> {
        let (buffer, memory) = IoBuf::adopt(memory);
        self.0.base.driver.register(&memory).map_err(|error| Error::Io(error.to_string()))?;
        Ok(Buffer(buffer))
    }

    /// Makes all that this client has written durable and visible, as `syncfs(2)` does.
    pub async fn sync(&self) -> Result<()> {
        let sessions: Vec<_> = self.0.links.lock().values().filter_map(|link| link.session.clone()).collect();
        let files: Vec<_> = sessions.iter().flat_map(|session| session.files()).collect();
        let synced: Result<()> = join_all(files.iter().map(|file| file.sync())).await.into_iter().collect();
        synced.and(self.sync_names().await)
    }

    /// Makes all names that this client has [logged](Config::log_names) durable, or reports a change that has been lost.
    pub async fn sync_names(&self) -> Result<()> {
        self.0.registry.backlog().drain().await;
        self.0.base.losses.lock().take()
    }

    /// Writes back all that is buffered, and gives up every lease. Files that are still open stop
    /// working. Without this, other clients may have to wait for this one's leases to run out.
    pub async fn shutdown(&self) -> Result<()> {
        let sessions: Vec<_> =
            self.0.links.lock().values_mut().filter_map(|link| link.session.take()).collect();
        let ended: Result<()> =
            join_all(sessions.iter().map(|session| session.end())).await.into_iter().collect();
        ended.and(self.sync_names().await)
    }

    /// The user who connected.
    pub(crate) fn credentials(&self) -> &Credentials {
        &self.0.credentials
    }

    pub(crate) fn base(&self) -> &Base {
        &self.0.base
    }

    /// The session with the MDT of `fid`, if that has heard from it lately.
    pub(crate) fn valid_session(&self, fid: Fid) -> Option<Arc<Session<OpenFile>>> {
        let session = self.0.links.lock().get(&fid.mdt())?.session.clone();
        session.filter(|session| session.is_valid())
    }

    /// As [`Client::valid_session`], but it waits for one. An evicted one is replaced.
    pub(crate) async fn session(&self, fid: Fid) -> Result<Arc<Session<OpenFile>>> {
        self.0.base.check_kept(fid)?;
        match self.valid_session(fid) {
            Some(session) => Ok(session),
            None => Box::pin(self.renew_session(fid.mdt())).await,
        }
    }

    async fn renew_session(&self, mdt: MdtIndex) -> Result<Arc<Session<OpenFile>>> {
        if mdt != Fid::ROOT.mdt() && !self.0.base.cluster.has(Target::Mdt(mdt)).await {
            return Err(Error::Stale);
        }
        let link = || self.0.links.lock().entry(mdt).or_default().clone();
        loop {
            let Link { session, connecting } = link();
            if let Some(session) = session
                && session.until_valid().await.is_ok()
            {
                return Ok(session);
            }
            let _one = connecting.lock().await;
            if link().session.is_none_or(|session| session.is_evicted()) {
                // Only a first session has a predecessor whose locks somebody may still count on.
                let owner = self.0.config.owner;
                let inherits = owner.is_some_and(|owner| owner.recovers_locks) && link().session.is_none();
                let session =
                    Session::begin(self.0.base.clone(), self.0.registry.clone(), mdt, owner, inherits)
                        .await?;
                self.0.links.lock().entry(mdt).or_default().session = Some(session);
            }
        }
    }
}

fn unreachable(failure: &Unreachable) -> Error {
    Error::Io(format!("cannot reach the file system: {failure}"))
}
