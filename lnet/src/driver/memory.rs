//! The in-memory driver, for tests and the simulation. It carries the same frames as TCP.

use std::collections::BTreeMap;
use std::io;
use std::pin::Pin;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use futures_util::future::BoxFuture;
use rustix_futex_sync::Mutex;
use sheen_hw::Env;
use tokio::io::{AsyncRead, DuplexStream, ReadBuf, ReadHalf};
use tokio::sync::mpsc;
use tokio::time::{Sleep, sleep};

use super::{Connected, Driver, Link, Listener, stream};
use crate::{Error, Nid};

/// Smaller than a bulk transfer, so that a connection can break in the middle of one.
const PIPE_BYTES: usize = 200_000;

/// A network that exists only in this process. Clones share it.
#[derive(Clone, Default)]
pub struct MemoryNetwork(Arc<Mutex<Switch>>);

#[derive(Default)]
struct Switch {
    listeners: BTreeMap<Nid, (HostId, mpsc::UnboundedSender<(HostId, DuplexStream)>)>,
    /// By sender and receiver.
    hindrances: BTreeMap<(HostId, HostId), Hindrance>,
    /// Readers that wait for a cut to heal.
    stalled: Vec<Waker>,
    links: Vec<Weak<dyn Link>>,
    last_port: u16,
}

/// Names a machine on a [`MemoryNetwork`].
pub type HostId = usize;

/// What befalls the bytes that go one way between two hosts. As with TCP, they are late and never lost.
#[derive(Clone, Copy, Debug)]
pub enum Hindrance {
    /// They wait until the network heals.
    Cut,
    /// Each read waits for up to so many milliseconds.
    Delay(u64),
}

/// The receiving end of a pipe.
struct Inlet {
    pipe: ReadHalf<DuplexStream>,
    host: Host,
    from: HostId,
    /// Bytes that have arrived and are being held back, and for how long.
    held: io::Cursor<Vec<u8>>,
    delay: Option<Pin<Box<Sleep>>>,
}

#[derive(Clone)]
struct Host {
    id: HostId,
    env: Env,
    network: MemoryNetwork,
    copied_bytes: Arc<AtomicU64>,
}

struct Listening {
    host: Host,
    nid: Nid,
    callers: mpsc::UnboundedReceiver<(HostId, DuplexStream)>,
}

impl MemoryNetwork {
    /// The driver of the process `env`, on the machine `id`.
    pub fn driver(&self, env: &Env, id: HostId) -> Arc<dyn Driver> {
        Arc::new(Host { id, env: env.clone(), network: self.clone(), copied_bytes: Arc::default() })
    }

    /// Hinders what `from` sends to `to`.
    pub fn hinder(&self, from: HostId, to: HostId, hindrance: Hindrance) {
        self.0.lock().hindrances.insert((from, to), hindrance);
    }

    /// Ends every hindrance.
    pub fn heal(&self) {
        let mut switch = self.0.lock();
        switch.hindrances.clear();
        let stalled = std::mem::take(&mut switch.stalled);
        drop(switch);
        stalled.into_iter().for_each(Waker::wake);
    }

    /// Breaks each end of a connection for which `choose` says so, losing what it had queued.
    pub fn sever(&self, mut choose: impl FnMut() -> bool) {
        let links: Vec<_> = self.0.lock().links.iter().filter_map(Weak::upgrade).collect();
        links.iter().filter(|_| choose()).for_each(|link| link.close(Error::Closed));
    }
}

impl AsyncRead for Inlet {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        into: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let Self { pipe, host, from, held, delay } = self.get_mut();
        let mut switch = host.network.0.lock();
        let hindrance = switch.hindrances.get(&(*from, host.id)).copied();
        if let Some(Hindrance::Cut) = hindrance {
            switch.stalled.push(context.waker().clone());
            return Poll::Pending;
        }
        drop(switch);
        if held.position() == held.get_ref().len() as u64 {
            let Some(Hindrance::Delay(millis)) = hindrance else {
                return Pin::new(pipe).poll_read(context, into);
            };
            let mut space = [std::mem::MaybeUninit::uninit(); PIPE_BYTES];
            let mut arrived = ReadBuf::uninit(&mut space);
            ready!(Pin::new(pipe).poll_read(context, &mut arrived))?;
            *held = io::Cursor::new(arrived.filled().to_vec());
            *delay = Some(Box::pin(sleep(Duration::from_millis(host.env.below(millis + 1)))));
        }
        if let Some(running) = delay {
            ready!(running.as_mut().poll(context));
            *delay = None;
        }
        Pin::new(held).poll_read(context, into)
    }
}

impl Host {
    fn link(&self, from: HostId, pipe: DuplexStream) -> Connected {
        let (pipe, writer) = tokio::io::split(pipe);
        let reader = Inlet { pipe, host: self.clone(), from, held: io::Cursor::default(), delay: None };
        let connected =
            stream::link(&self.env, "memory".into(), None, reader, writer, self.copied_bytes.clone());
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
            let call = |(id, listener): &(HostId, mpsc::UnboundedSender<_>)| {
                listener.send((self.id, far)).ok().map(|()| *id)
            };
            let taken = self.network.0.lock().listeners.get(&nid).and_then(call);
            taken.map(|id| self.link(id, near)).ok_or_else(|| Error::Io("connection refused".into()))
        })
    }

    fn listen(&self, mut nid: Nid) -> Result<Box<dyn Listener>, Error> {
        let mut switch = self.network.0.lock();
        if nid.address.port() == 0 {
            switch.last_port = switch.last_port.wrapping_add(1) | 0x8000;
            nid.address.set_port(switch.last_port);
        }
        if switch.listeners.get(&nid).is_some_and(|(_, listener)| !listener.is_closed()) {
            return Err(Error::InUse);
        }
        let (listener, callers) = mpsc::unbounded_channel();
        switch.listeners.insert(nid, (self.id, listener));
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
        Box::pin(async move {
            let (from, pipe) = self.callers.recv().await.ok_or(Error::Closed)?;
            Ok(self.host.link(from, pipe))
        })
    }
}
