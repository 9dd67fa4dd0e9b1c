//! What every kind of server needs: its place in the cluster, and the two ends of a request.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;

use rustix_futex_sync::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;
use sheen_hw::Env;
use sheen_lnet::driver::Driver;
use sheen_lnet::{ConnectionLimits, Keyring, Net, Networks, Nids, Request, Server};
use sheen_proto::capability::Signer;
use sheen_proto::key::Rank;
use sheen_proto::{Addressee, Call, Envelope, Error, Result, Target, Timestamp, decode, encode, replica};

use crate::routing::epochs::TRAILER;
use crate::{Cluster, MgsList, TargetStats};

/// A file system's name and its random identity, which all of its devices carry.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Identity {
    /// The name.
    pub name: String,
    /// The identity.
    pub id: u128,
}

/// What a server lets one client hold, and do.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// Connections to each listener.
    pub connections: ConnectionLimits,
    /// Sessions with one MDT, of one key's name from one address.
    pub sessions: usize,
    /// The open files of a session.
    pub open_files: usize,
    /// Its locks.
    pub locks: usize,
    /// A write waits while its OST has fewer replicas in sync.
    pub min_replicas: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            connections: ConnectionLimits::default(),
            sessions: 4096,
            open_files: 1 << 20,
            locks: 1 << 20,
            min_replicas: 1,
        }
    }
}

/// A server's surroundings on one core.
#[derive(Clone)]
pub struct ServerContext {
    /// Time, randomness and tasks.
    pub env: Env,
    /// The network.
    pub driver: Arc<dyn Driver>,
    /// The file system that it belongs to.
    pub identity: Identity,
    /// The way to other targets.
    pub cluster: Arc<Cluster>,
    /// Signs and checks capabilities.
    pub signer: Signer,
    /// The NFS data servers beside this process's OSTs.
    pub data_servers: Arc<BTreeMap<Target, SocketAddr>>,
    /// What one client may hold.
    pub limits: Limits,
    /// The server key.
    pub key: Keyring,
    pub(crate) all_target_stats: Arc<Mutex<BTreeMap<Target, Arc<TargetStats>>>>,
}

impl ServerContext {
    /// `key` is the server key.
    pub fn new(
        env: Env,
        driver: Arc<dyn Driver>,
        identity: Identity,
        key: Keyring,
        mgs: MgsList,
        networks: Networks,
    ) -> Self {
        let net = Net::new(env.clone(), driver.clone(), key.clone(), networks);
        let cluster = Arc::new(Cluster::new(env.clone(), net, &mgs));
        let epoch_keys = key.derive(&format!("sheen 1 epochs of {:x}", identity.id));
        cluster.router.epochs.keys.get_or_init(|| epoch_keys.into_iter().map(|(_, key)| key).collect());
        let signer = Signer::new(key.derive("sheen 1 capabilities"));
        Self {
            env,
            driver,
            identity,
            cluster,
            signer,
            data_servers: Default::default(),
            limits: Default::default(),
            all_target_stats: Default::default(),
            key,
        }
    }

    /// The same surroundings, with tasks started through `env`.
    #[must_use]
    pub fn within(&self, env: Env) -> Self {
        Self { env, ..self.clone() }
    }

    /// The wall clock.
    pub fn now(&self) -> Timestamp {
        self.env.wall_clock().into()
    }

    /// Starts listening.
    pub fn bind(&self, nids: &Nids) -> Result<Server> {
        let server = Server::bind(self.env.clone(), self.driver.clone(), nids, self.key.clone())
            .map_err(|failure| Error::Io(format!("cannot listen on {failure}")))?;
        let view = self.cluster.router.view.subscribe();
        Ok(server.guarded(self.limits.connections, move |claim| claim.is_among(&view.borrow().map.revoked)))
    }

    /// Adopts the sender's epoch, and returns the target that a request is for and which kind of request it is.
    pub fn receive(&self, request: &Request) -> Result<(Target, Addressee)> {
        let head = decode::<Envelope<()>>(request.body())?;
        self.cluster.router.epochs.adopt(head.epoch);
        Ok((head.target, head.addressee))
    }

    /// Stands in for a replica that cannot be served, and tells whoever asks for its health why.
    pub async fn excuse(&self, server: Server, cause: Error) {
        let node = self.clone();
        let answer = move |request: Request| match node.receive(&request) {
            Ok((_, Addressee::Replica)) => excuse(request, cause.clone()),
            _ => refuse(request, Error::NotReady),
        };
        server.serve(answer).await;
    }

    /// Sends an encoded answer, with this server's epoch.
    pub fn answer(&self, request: Request, mut answer: Vec<u8>) {
        self.cluster.router.epochs.append_to(&mut answer);
        request.reply(&answer);
    }
}

/// Decodes a request and checks that its sender has the key that it `needs`, or else answers it with the error.
pub fn unpack<R: DeserializeOwned>(
    request: Request,
    needs: fn(&R) -> Rank,
) -> Option<(Request, Envelope<R>)> {
    let allow = |envelope: Envelope<R>| {
        request.caller().claim.power.require(needs(&envelope.request)).map(|()| envelope)
    };
    match decode(request.body()).and_then(allow) {
        Ok(envelope) => Some((request, envelope)),
        Err(error) => {
            refuse(request, error);
            None
        }
    }
}

/// Answers a request to a replica that cannot be served.
pub fn excuse(request: Request, cause: Error) {
    let asked = decode::<Envelope<replica::Request>>(request.body()).map(|envelope| envelope.request);
    refuse(request, if let Ok(replica::Request::Health(_)) = asked { cause } else { Error::NotReady });
}

/// Answers a `C` with what no client can take for the cause of a change, and so needs no epoch.
pub fn reply<C: Call>(request: Request, answer: Result<C::Reply>) {
    reply_without_epoch(request, answer);
}

/// Answers a request of any kind with an error.
pub fn refuse(request: Request, error: Error) {
    reply_without_epoch::<()>(request, Err(error));
}

fn reply_without_epoch<T: Serialize>(request: Request, answer: Result<T>) {
    request.reply(&encode(&(answer, [0u8; TRAILER])));
}
