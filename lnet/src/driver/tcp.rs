//! The `tcp` driver. It uses the runtime's own reactor, so it works where io_uring is forbidden.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use futures_util::TryFutureExt;
use futures_util::future::BoxFuture;
use sheen_hw::{Env, topology};
use socket2::{SockRef, TcpKeepalive};
use tokio::net::{TcpListener, TcpSocket, TcpStream};

use super::{Connected, Driver, Listener, stream};
use crate::{Error, Nid};

/// TCP.
#[derive(Clone)]
pub(super) struct Tcp {
    env: Env,
    copied_bytes: Arc<AtomicU64>,
}

struct Listening {
    driver: Tcp,
    socket: TcpListener,
    nid: Nid,
}

impl Tcp {
    /// A driver whose connections live on `env`'s runtime.
    pub(super) fn new(env: Env) -> Self {
        Self { env, copied_bytes: Arc::default() }
    }

    fn link(&self, socket: TcpStream) -> Result<Connected, Error> {
        socket.set_nodelay(true)?;
        // Frees the connections of hosts that vanished while idle.
        let keepalive =
            TcpKeepalive::new().with_time(Duration::from_secs(60)).with_interval(Duration::from_secs(10));
        SockRef::from(&socket).set_tcp_keepalive(&keepalive)?;
        let peer = socket.peer_addr()?.to_string();
        let numa_node = topology::address_node(socket.local_addr()?.ip());
        let (reader, writer) = socket.into_split();
        Ok(stream::link(&self.env, peer, numa_node, reader, writer, self.copied_bytes.clone()))
    }
}

impl Driver for Tcp {
    fn connect(&self, nid: Nid) -> BoxFuture<'_, Result<Connected, Error>> {
        Box::pin(async move { self.link(TcpStream::connect(nid.address).await?) })
    }

    fn listen(&self, nid: Nid) -> Result<Box<dyn Listener>, Error> {
        let socket = if nid.address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.bind(nid.address)?;
        let socket = socket.listen(4096)?;
        Ok(Box::new(Listening {
            driver: self.clone(),
            nid: Nid { address: socket.local_addr()?, ..nid },
            socket,
        }))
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
        // One caller that has gone already says nothing about the listener.
        let accept = async move { self.driver.link(self.socket.accept().await?.0) };
        Box::pin(accept.map_err(|error| Error::Io(error.to_string())))
    }
}
