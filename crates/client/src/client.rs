//! The handle to a file system.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use sheen_cluster::{Cluster, Unreachable};
use sheen_hw::{Arena, Env, IoBuf};
use sheen_lnet::driver::{self, Driver};
use sheen_lnet::{Net, Role, Route};
use sheen_proto::inode::Credentials;
use sheen_proto::status::Health;
use sheen_proto::{Error, Fid, Result, Target};
use tokio::time::Instant;

use crate::session::Session;
use crate::{Buffer, Config, Namespace};

/// Memory for data that has been read, or is being read ahead.
pub(crate) const READ_BYTES: usize = 128 << 20;
/// Memory for data that is being written.
const WRITE_BYTES: usize = 64 << 20;
#[doc(hidden)]
pub const BUFFER_BYTES: usize = READ_BYTES + WRITE_BYTES;
/// How long connecting waits for an MGS that may just be starting.
const CONNECT_PATIENCE: Duration = Duration::from_secs(3);

/// A connection to a file system. Clones share it.
///
/// A call that needs an absent server waits for it; drop the future to give up. A change or a
/// write that is given up may still take effect.
#[derive(Clone)]
pub struct Client(Arc<Inner>);

struct Inner {
    base: Arc<Base>,
    credentials: Credentials,
    owner: Option<u128>,
    session: Mutex<Option<Arc<Session>>>,
    connecting: tokio::sync::Mutex<()>,
}

/// What outlasts a session.
pub(crate) struct Base {
    pub(crate) env: Env,
    pub(crate) cluster: Cluster,
    driver: Arc<dyn Driver>,
    pub(crate) read_memory: Arena,
    pub(crate) write_memory: Arena,
    pub(crate) drop_pages: OnceLock<Arc<dyn Fn(Fid) + Send + Sync>>,
}

/// What a file system is made of.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Targets {
    /// The file system's name.
    pub name: String,
    /// The MGT, then the MDTs, then the OSTs.
    pub targets: Vec<Target>,
}

impl Client {
    /// Connects, on the current tokio runtime, as the process's effective user.
    pub async fn connect(config: &Config) -> Result<Self> {
        let groups = rustix::process::getgroups()
            .map_err(|error| Error::Io(format!("cannot list the groups: {error}")))?;
        let credentials = Credentials {
            uid: rustix::process::geteuid().as_raw(),
            gid: rustix::process::getegid().as_raw(),
            groups: groups.iter().map(|group| group.as_raw()).collect(),
        };
        let env = Env::real();
        Self::connect_through(env.clone(), driver::host(&env), config, credentials).await
    }

    #[doc(hidden)]
    pub async fn connect_through(
        env: Env,
        driver: Arc<dyn Driver>,
        config: &Config,
        credentials: Credentials,
    ) -> Result<Self> {
        // Before any connection, so that too low a memlock limit shows as RDMA not working at all.
        let arena = |bytes| {
            let arena =
                Arena::new(bytes).map_err(|error| Error::Io(format!("cannot map buffer memory: {error}")))?;
            driver.register(arena.memory()).map(|()| arena).map_err(|error| Error::Io(error.to_string()))
        };
        let (read_memory, write_memory) = (arena(READ_BYTES)?, arena(WRITE_BYTES)?);
        let net = Net::new(env.clone(), driver.clone(), Role::Client, config.key.clone(), config.networks);
        let (cluster, deadline) =
            (Cluster::new(env.clone(), net, config.mgs.clone()), Instant::now() + CONNECT_PATIENCE);
        loop {
            match cluster.fetch_map().await {
                Ok(map) => break drop(map?),
                Err(failure) if failure.may_pass() && Instant::now() < deadline => {
                    tokio::time::sleep(Duration::from_millis(10)).await
                }
                Err(failure) => return Err(unreachable(&failure)),
            }
        }
        let base =
            Arc::new(Base { env, cluster, driver, read_memory, write_memory, drop_pages: OnceLock::new() });
        let (session, connecting) = Default::default();
        Ok(Self(Arc::new(Inner { base, credentials, owner: config.owner, session, connecting })))
    }

    /// The namespace by FID, as the connecting user.
    pub fn namespace(&self) -> Namespace {
        self.namespace_for(self.0.credentials.clone())
    }

    /// The namespace by FID, on behalf of another user. This is what a gateway needs.
    pub fn namespace_for(&self, credentials: Credentials) -> Namespace {
        Namespace { client: self.clone(), credentials, umask: 0 }
    }

    /// For a gateway whose kernel keeps pages: `drop_pages`, which may block, is called when another
    /// client has synced or closed a file after [`File::note_paged`](crate::File::note_paged).
    #[doc(hidden)]
    pub fn on_stale_pages(&self, drop_pages: impl Fn(Fid) + Send + Sync + 'static) {
        self.0.base.drop_pages.get_or_init(|| Arc::new(drop_pages));
    }

    /// Lists the targets, as the MGS knows them now or, if it is away, last did.
    pub async fn targets(&self) -> Targets {
        let map = self.0.base.cluster.refresh().await;
        Targets {
            name: map.name.clone(),
            targets: [Target::Mgt].into_iter().chain(map.targets.keys().copied()).collect(),
        }
    }

    /// Asks one target for its space and counters. It fails within seconds if the target is away.
    pub async fn health(&self, target: Target) -> Result<Health> {
        self.0.base.cluster.health(target).await
    }

    /// How this client has fared on each of a target's NIDs, and whether it has fallen back to TCP.
    pub fn route(&self, target: Target) -> Route {
        self.0.base.cluster.route(target)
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

    /// Writes back all that is buffered, and gives up every lease. Files that are still open stop
    /// working. Without this, other clients may have to wait for this one's leases to run out.
    pub async fn shutdown(&self) -> Result<()> {
        let session = self.0.session.lock().take();
        if let Some(session) = session { session.end().await } else { Ok(()) }
    }

    /// A session that the MDS has heard from lately. An evicted one is replaced.
    pub(crate) async fn session(&self) -> Result<Arc<Session>> {
        loop {
            let current = self.0.session.lock().clone();
            if let Some(session) = &current
                && session.until_valid().await.is_ok()
            {
                return Ok(session.clone());
            }
            let _one = self.0.connecting.lock().await;
            if self.0.session.lock().as_ref().is_none_or(|session| session.is_evicted()) {
                let session = Box::pin(Session::begin(self.0.base.clone(), self.0.owner)).await?;
                *self.0.session.lock() = Some(session);
            }
        }
    }
}

fn unreachable(failure: &Unreachable) -> Error {
    Error::Io(format!("cannot reach the file system: {failure}"))
}
