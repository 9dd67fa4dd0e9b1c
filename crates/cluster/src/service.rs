//! What every kind of server needs: its place in the cluster, and the two ends of a request.

use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;
use sheen_hw::Env;
use sheen_lnet::driver::Driver;
use sheen_lnet::{Key, Lane, Net, Networks, Nids, Request, Role, Server};
use sheen_proto::capability::Signer;
use sheen_proto::map::Replica;
use sheen_proto::{Envelope, Error, Result, Target, Timestamp, decode, encode, mgs};

use crate::Cluster;

/// A file system's name and its random identity, which all of its devices carry.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Identity {
    /// The name.
    pub name: String,
    /// The identity.
    pub id: u128,
}

/// A server's surroundings on one core.
#[derive(Clone)]
pub struct Node {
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
    key: Key,
}

impl Node {
    /// `key` is the server key.
    pub fn new(
        env: Env,
        driver: Arc<dyn Driver>,
        identity: Identity,
        key: Key,
        (mgs, networks): (Nids, Networks),
    ) -> Self {
        let net = Net::new(env.clone(), driver.clone(), Role::Server, key.clone(), networks);
        let cluster = Arc::new(Cluster::new(env.clone(), net, mgs));
        Self { env, driver, identity, cluster, signer: Signer::new(key.derive("sheen 1 capabilities")), key }
    }

    /// The wall clock.
    pub fn now(&self) -> Timestamp {
        self.env.wall_clock().into()
    }

    /// Starts listening.
    pub fn bind(&self, nids: &Nids) -> Result<Server> {
        Server::bind(self.env.clone(), self.driver.clone(), nids, self.key.clone())
            .map_err(|failure| Error::Io(format!("cannot listen on {failure}")))
    }

    /// Tells the MGS that the device `volume` holds `target` and is served at `nids`, waiting for
    /// the MGS if need be. A target must not answer requests until this succeeds.
    pub async fn register(&self, target: Target, volume: u128, nids: &Nids) -> Result<()> {
        if let Err(failure) = self.cluster.fetch_map().await
            && !failure.may_pass()
        {
            return Err(Error::invalid(format!("cannot register {target}: {failure}")));
        }
        let replica = Replica { volume, nids: nids.iter().map(ToString::to_string).collect() };
        let request = mgs::Request::Register { target, cluster: self.identity.id, replica };
        self.cluster.call(Target::Mgt, Lane::Urgent, &request).await
    }
}

/// Decodes a request and finds what serves its target, or else answers it with the error.
///
/// The target is looked up first, since a request for another kind of target would not decode.
pub fn unpack<R: DeserializeOwned, S>(
    request: Request,
    find: impl FnOnce(Target) -> Option<S>,
) -> Option<(Request, S, Envelope<R>)> {
    let found =
        decode::<Envelope<()>>(request.body()).and_then(|head| find(head.target).ok_or(Error::NotReady));
    match found.and_then(|service| Ok((service, decode(request.body())?))) {
        Ok((service, envelope)) => Some((request, service, envelope)),
        Err(error) => {
            reply::<()>(request, &Err(error));
            None
        }
    }
}

/// Answers `request`.
pub fn reply<T: Serialize>(request: Request, answer: &Result<T>) {
    request.reply(&encode(answer));
}
