//! The in-memory driver, for tests and the simulation. It carries the same frames as TCP.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use sheen_hw::Env;
use tokio::io::DuplexStream;
use tokio::sync::mpsc;

use super::{Connected, Driver, Link, Listener, stream};
use crate::{Error, Nid};

/// Smaller than a bulk transfer, so that a connection can break in the middle of one.
const PIPE_BYTES: usize = 200_000;

/// A network that exists only in this process. Clones share it.
#[derive(Clone, Default)]
pub struct MemoryNetwork(Arc<Mutex<Switch>>);

#[derive(Default)]
struct Switch {
    listeners: BTreeMap<Nid, mpsc::UnboundedSender<DuplexStream>>,
    links: Vec<Weak<dyn Link>>,
    last_port: u16,
}

#[derive(Clone)]
struct Host {
    env: Env,
    network: MemoryNetwork,
    copied_bytes: Arc<AtomicU64>,
}

struct Listening {
    host: Host,
    nid: Nid,
    callers: mpsc::UnboundedReceiver<DuplexStream>,
}

impl MemoryNetwork {
    /// The driver of the process `env`.
    pub fn driver(&self, env: &Env) -> Arc<dyn Driver> {
        Arc::new(Host { env: env.clone(), network: self.clone(), copied_bytes: Arc::default() })
    }

    /// Breaks each end of a connection for which `choose` says so, losing what it had queued.
    pub fn sever(&self, mut choose: impl FnMut() -> bool) {
        let links: Vec<_> = self.0.lock().links.iter().filter_map(Weak::upgrade).collect();
        links.iter().filter(|_| choose()).for_each(|link| link.close(Error::Closed));
    }
}

impl Host {
    fn link(&self, pipe: DuplexStream) -> Connected {
        let (reader, writer) = tokio::io::split(pipe);
        let connected =
            stream::link(&self.env, ("memory".into(), None), reader, writer, self.copied_bytes.clone());
        let links = &mut self.network.0.lock().links;
        links.retain(|link| link.strong_count() > 0);
        links.push(Arc::downgrade(&connected.0));
        connected
    }
}

impl Driver for Host {
    fn connect(&self, nid: Nid) -> BoxFuture<'_, Result<Connected, Error>> {
        Box::pin(async move {
            self.env.jitter().await;
            let (near, far) = tokio::io::duplex(PIPE_BYTES);
            let taken =
                self.network.0.lock().listeners.get(&nid).and_then(|listener| listener.send(far).ok());
            taken.map(|()| self.link(near)).ok_or_else(|| Error::Io("connection refused".into()))
        })
    }

    fn listen(&self, mut nid: Nid) -> Result<Box<dyn Listener>, Error> {
        let mut switch = self.network.0.lock();
        if nid.address.port() == 0 {
            switch.last_port = switch.last_port.wrapping_add(1) | 0x8000;
            nid.address.set_port(switch.last_port);
        }
        if switch.listeners.get(&nid).is_some_and(|listener| !listener.is_closed()) {
            return Err(Error::InUse);
        }
        let (listener, callers) = mpsc::unbounded_channel();
        switch.listeners.insert(nid, listener);
        Ok(Box::new(Listening { host: self.clone(), nid, callers }))
    }

    fn counters(&self) -> Vec<(&'static str, u64)> {
        vec![(stream::COPIED_BYTES, self.copied_bytes.load(Ordering::Relaxed))]
    }
}

impl Listener for Listening {
    fn nid(&self) -> Nid {
        self.nid
    }

    fn accept(&mut self) -> BoxFuture<'_, Result<Connected, Error>> {
        Box::pin(async move { Ok(self.host.link(self.callers.recv().await.ok_or(Error::Closed)?)) })
    }
}
