//! One listener's state, and the sweep that ends what has had its time.

use std::net::SocketAddr;
use std::sync::{Arc, Weak};
use std::time::Duration;

use rustix_futex_sync::Mutex;
use sheen_client::{Client, Timestamp};
use sheen_hw::Env;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use crate::Export;
use crate::connection::{self, Budgets};
use crate::devices::Devices;
use crate::lock_recovery::LockRecovery;
use crate::peers::{MAX_STATEIDS, Peers};
use crate::seals::Seals;
use crate::shares::Shares;
use crate::transient::Transient;

/// A client that has not been heard from for this long loses its state. After a restart, it has as long to reclaim that.
pub(crate) const LEASE: Duration = Duration::from_secs(90);
const SWEEP: Duration = Duration::from_secs(1);

/// What a server does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// It serves names, opens, locks and layouts, and the data that clients send it.
    Metadata,
    /// It serves READ, WRITE and COMMIT to the holders of layouts.
    Data,
}

/// What a server needs besides its client.
pub struct Settings {
    /// What it does.
    pub role: Role,
    /// Tells it from every other NFS server, and outlasts restarts.
    pub name: String,
    /// The same on every server of the file system, and known to no client.
    pub key: [u8; 32],
    /// Whom it serves.
    pub exports: Vec<Export>,
}

/// An NFS server.
pub struct Server {
    pub(crate) env: Env,
    pub(crate) client: Client,
    pub(crate) role: Role,
    pub(crate) name: String,
    pub(crate) exports: Vec<Export>,
    pub(crate) seals: Seals,
    /// The major half of every fsid.
    pub(crate) fsid: u64,
    pub(crate) verifier: u64,
    started: Instant,
    pub(crate) budgets: Budgets,
    pub(crate) peers: Mutex<Peers>,
    pub(crate) stateids: Arc<Semaphore>,
    pub(crate) shares: Arc<Shares>,
    pub(crate) transient: Transient,
    pub(crate) devices: Devices,
    pub(crate) lock_recovery: LockRecovery,
    pub(crate) stopped: CancellationToken,
}

impl Server {
    /// A metadata gateway's `client` must have [inherited](sheen_client::Config::inheriting) from its predecessor.
    pub fn new(env: Env, client: Client, Settings { role, name, key, exports }: Settings) -> Arc<Self> {
        let fsid = u64::from_be_bytes(
            *blake3::keyed_hash(&key, b"fsid").as_bytes().first_chunk().expect("32 bytes"),
        );
        let verifier = env.random();
        let started = Instant::now();
        let seals = Seals(key);
        let server = Arc::new(Self {
            env,
            client,
            role,
            name,
            exports,
            seals,
            fsid,
            verifier,
            started,
            budgets: Default::default(),
            peers: Default::default(),
            stateids: Arc::new(Semaphore::new(MAX_STATEIDS)),
            shares: Default::default(),
            transient: Default::default(),
            devices: Default::default(),
            lock_recovery: Default::default(),
            stopped: Default::default(),
        });
        server.env.spawn(Self::sweep(Arc::downgrade(&server)));
        if role == Role::Metadata {
            server.recover_locks();
        }
        server
    }

    pub(crate) fn now(&self) -> Timestamp {
        self.env.wall_clock().into()
    }

    /// Nothing has to wait for its end, since the locks that may be reclaimed are still held.
    pub(crate) fn in_grace(&self) -> bool {
        self.started.elapsed() < LEASE
    }

    async fn sweep(server: Weak<Self>) {
        loop {
            let asleep = Instant::now();
            sleep(SWEEP).await;
            let Some(server) = server.upgrade().filter(|server| !server.stopped.is_cancelled()) else {
                return;
            };
            // Time in which this server did not run, or could not read their calls, is not held against its clients.
            let attentive = if server.budgets.is_exhausted() { Duration::ZERO } else { 2 * SWEEP };
            let living = server.peers.lock().sweep(asleep.elapsed().saturating_sub(attentive));
            living.iter().for_each(|peer| server.recall_old_layouts(peer));
            server.transient.sweep();
            if !server.in_grace() {
                server.lock_recovery.give_up();
            }
        }
    }

    /// Serves one connection until it ends.
    pub async fn serve(
        self: Arc<Self>,
        peer: SocketAddr,
        reader: impl AsyncRead + Unpin,
        writer: impl AsyncWrite + Unpin,
    ) {
        if let Some(Err(error)) =
            self.stopped.run_until_cancelled(connection::serve(&self, peer, reader, writer)).await
        {
            tracing::debug!("the NFS connection from {peer} ended: {error}");
        }
    }

    /// Serves connections until it is stopped.
    pub async fn listen(self: Arc<Self>, listener: TcpListener) {
        while let Some(accepted) = self.stopped.run_until_cancelled(listener.accept()).await {
            match accepted
                .and_then(|(socket, peer)| socket.set_nodelay(true).map(|()| (socket.into_split(), peer)))
            {
                Ok(((reader, writer), peer)) => self.env.spawn(self.clone().serve(peer, reader, writer)),
                Err(error) => {
                    tracing::warn!("cannot accept an NFS connection: {error}");
                    sleep(SWEEP / 10).await;
                }
            }
        }
    }

    /// Closes every connection. Returns whether clients hold locks, for which the server's sessions should be left to a
    /// successor: then it must be neither dropped nor have its client shut down.
    pub fn stop(&self) -> bool {
        self.stopped.cancel();
        self.lock_recovery.holds_locks() || self.peers.lock().all().any(|peer| peer.holds_locks())
    }
}
