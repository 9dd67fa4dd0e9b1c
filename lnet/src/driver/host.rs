//! All of a real host's networks behind one driver.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use sheen_hw::{Env, Memory};

use super::rdma::Rdma;
use super::tcp::Tcp;
use super::{Connected, Driver, Listener};
use crate::{Error, Network, Nid};

struct Host {
    rdma: Rdma,
    tcp: Tcp,
}

/// TCP and RDMA, on `env`'s runtime. The RDMA libraries are opened at the first `o2ib` NID.
pub fn host(env: &Env) -> Arc<dyn Driver> {
    Arc::new(Host { rdma: Rdma::new(env.clone()), tcp: Tcp::new(env.clone()) })
}

impl Host {
    fn driver(&self, nid: Nid) -> &dyn Driver {
        match nid.network {
            Network::O2ib => &self.rdma,
            Network::Tcp => &self.tcp,
        }
    }
}

impl Driver for Host {
    fn connect(&self, nid: Nid) -> BoxFuture<'_, Result<Connected, Error>> {
        self.driver(nid).connect(nid)
    }

    fn listen(&self, nid: Nid) -> Result<Box<dyn Listener>, Error> {
        self.driver(nid).listen(nid)
    }

    fn register(&self, memory: &Memory) -> Result<(), Error> {
        self.rdma.register(memory)
    }

    fn counters(&self) -> Vec<(&'static str, u64)> {
        [self.tcp.counters(), self.rdma.counters()].concat()
    }
}
