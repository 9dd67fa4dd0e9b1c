//! One RDMA connection, from the first event of rdma_cm to the queue pair's destruction.
//!
//! However a connection ends, its inbox fails only after that destruction. So whoever waits for a
//! buffer gets it back only when no NIC can touch it.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use rustix_futex_sync::Mutex;
use sheen_hw::rdma::{Completion, Event, Fragment, Id, QueuePair, Remote};
use sheen_hw::topology::NumaNode;
use sheen_hw::{Bulk, Env, IoBuf};
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::device::Device;
use super::{closes_windows, port_is_down};
use crate::driver::{Connected, Inbox, Link, MAX_BACKLOG, STALL_LIMIT, Window};
use crate::{CREDITS, Error, MAX_REPLY};

/// Time for the NIC to flush a receive that was under way, before the last request is posted.
const FLUSH_PAUSE: Duration = Duration::from_millis(10);
const PORT_INTERVAL: Duration = Duration::from_millis(500);
const DRAIN_PATIENCE: Duration = Duration::from_secs(1);
/// What a fragment costs in the inbox, beside its bytes.
const FRAGMENT_OVERHEAD: usize = 64;

#[derive(Clone, Copy)]
pub(super) enum Side {
    Caller,
    Listener { peer_closes: bool },
}

pub(super) struct RdmaLink {
    peer: String,
    state: Mutex<State>,
    arrived: Notify,
    drained: Notify,
    closed: CancellationToken,
    destroyed: CancellationToken,
    device: Arc<Device>,
}

struct State {
    queue_pair: QueuePair,
    established: bool,
    inbox: VecDeque<Fragment>,
    inbox_bytes: usize,
    /// The longest message that may be expected, which with the credits bounds the inbox.
    longest: usize,
    failure: Option<Error>,
}

struct Receiver(Arc<RdmaLink>);

/// Gives `id` a queue pair, and has `begin` connect it. Messages wait until the connection stands.
pub(super) fn start(
    env: &Env,
    device: Arc<Device>,
    id: Arc<Id>,
    side: Side,
    begin: impl FnOnce() -> io::Result<()>,
) -> Result<Connected, Error> {
    let queue_pair = QueuePair::new(&device.nic, id.clone())?;
    let number = queue_pair.number();
    let longest = if let Side::Caller = side { MAX_REPLY } else { 0 };
    let state = State {
        queue_pair,
        established: false,
        inbox: VecDeque::new(),
        inbox_bytes: 0,
        longest,
        failure: None,
    };
    let peer =
        id.peer_address().map_or_else(|| "an RDMA peer".into(), |address| format!("{address} over RDMA"));
    let link = Arc::new(RdmaLink {
        peer,
        state: Mutex::new(state),
        arrived: Default::default(),
        drained: Default::default(),
        closed: Default::default(),
        destroyed: Default::default(),
        device,
    });
    link.device.links.lock().insert(number, Arc::downgrade(&link));
    if let Err(error) = begin() {
        link.destroy();
        return Err(error.into());
    }
    env.spawn(link.clone().run(env.clone(), id, side));
    Ok((link.clone(), Box::new(Receiver(link))))
}

/// Tells the peer, as soon as the port is up. A link that `broke` may have done so before its port shows it.
async fn hang_up(env: &Env, id: &Id, broke: bool) {
    if broke {
        sleep(PORT_INTERVAL).await;
    }
    while port_is_down(env, id).await {
        sleep(PORT_INTERVAL).await;
    }
    id.disconnect();
}

impl From<Window> for Remote {
    fn from(window: Window) -> Self {
        Self { address: window.address.get(), key: window.key.get(), closable: window.closable == 1 }
    }
}

impl RdmaLink {
    async fn run(self: Arc<Self>, env: Env, id: Arc<Id>, side: Side) {
        tokio::select! {
            () = self.closed.cancelled() => {}
            Err(failure) = self.follow(&id, side) => self.close(failure),
            Err(failure) = self.watch() => self.close(failure),
        }
        let broke = matches!(self.state.lock().failure, Some(Error::Io(_)));
        tokio::join!(self.wind_down(), hang_up(&env, &id, broke));
    }

    async fn wind_down(self: Arc<Self>) {
        if self.state.lock().established {
            sleep(FLUSH_PAUSE).await;
            if self.state.lock().queue_pair.drain().is_ok() {
                let _ = timeout(DRAIN_PATIENCE, self.drained.notified()).await;
            }
        }
        self.destroy();
    }

    fn destroy(&self) {
        let number = self.state.lock().queue_pair.number();
        self.device.links.lock().remove(&number);
        self.state.lock().queue_pair.destroy();
        self.destroyed.cancel();
    }

    async fn follow(&self, id: &Id, side: Side) -> Result<Infallible, Error> {
        loop {
            let peer_closes = match (id.event().await?, side) {
                (Event::Established(_), Side::Listener { peer_closes }) => peer_closes,
                (Event::Established(offer), Side::Caller) => closes_windows(&offer)?,
                _ => return Err(Error::Closed),
            };
            let mut state = self.state.lock();
            state.established = true;
            state.queue_pair.open(peer_closes)?;
        }
    }

    /// A peer whose process is frozen makes the NIC retry for ever, and one whose host has gone
    /// goes unnoticed until something is sent.
    async fn watch(&self) -> Result<Infallible, Error> {
        let mut before = None;
        loop {
            sleep(STALL_LIMIT / 2).await;
            let awaited = self.state.lock().queue_pair.awaited();
            before = match (before, awaited) {
                (Some((oldest, 1)), Some(awaited)) if oldest == awaited => return Err(Error::TimedOut),
                (Some((oldest, 0)), Some(awaited)) if oldest == awaited => Some((awaited, 1)),
                (_, Some(awaited)) => Some((awaited, 0)),
                (_, None) => self.post(|queue_pair| {
                    queue_pair.probe();
                    Ok(None)
                })?,
            };
        }
    }

    /// Queues work. Any error ends the connection.
    fn queue<T>(&self, work: impl FnOnce(&mut QueuePair) -> io::Result<T>) -> Result<T, Error> {
        let mut state = self.state.lock();
        if let Some(failure) = &state.failure {
            return Err(failure.clone());
        }
        let outcome = match work(&mut state.queue_pair) {
            Ok(_) if state.queue_pair.backlog() > MAX_BACKLOG => {
                Err(Error::Protocol("it sends without reading"))
            }
            outcome => outcome.map_err(Error::from),
        };
        drop(state);
        outcome.inspect_err(|failure| self.close(failure.clone()))
    }

    /// Queues work, and starts it in one chain with all that was queued before.
    fn post<T>(&self, work: impl FnOnce(&mut QueuePair) -> io::Result<T>) -> Result<T, Error> {
        self.queue(|queue_pair| work(queue_pair).and_then(|made| queue_pair.post().map(|()| made)))
    }

    pub(super) fn complete(&self, completion: Completion) {
        let mut state = self.state.lock();
        let outcome = match state.queue_pair.complete(completion) {
            Ok(Some(fragment)) => {
                state.inbox_bytes += fragment.data.len() + FRAGMENT_OVERHEAD;
                state.inbox.push_back(fragment);
                self.arrived.notify_one();
                let overfull = state.inbox_bytes > 2 * CREDITS * (state.longest + FRAGMENT_OVERHEAD);
                if overfull { Err(Error::Protocol("more messages than credits")) } else { Ok(()) }
            }
            Ok(None) => state.queue_pair.post().map_err(Error::from),
            Err(error) => Err(error.into()),
        };
        if state.queue_pair.is_drained() {
            self.drained.notify_one();
        }
        drop(state);
        outcome.unwrap_or_else(|failure| self.close(failure));
    }

    /// Adds what has arrived to `message`, and says whether that completes it.
    fn gather(&self, message: &mut Vec<u8>, limit: usize) -> Result<bool, Error> {
        let mut state = self.state.lock();
        state.longest = state.longest.max(limit);
        // What a peer sent before it hung up still counts.
        if let Some(failure) = state.failure.clone().filter(|failure| *failure != Error::Closed) {
            return Err(failure);
        }
        while let Some(Fragment { data, last }) = state.inbox.pop_front() {
            state.inbox_bytes -= data.len() + FRAGMENT_OVERHEAD;
            if message.len() + data.len() > limit {
                return Err(Error::Protocol("an oversized message"));
            }
            if message.is_empty() {
                *message = data
            } else {
                message.extend(data)
            }
            if last {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

impl Link for RdmaLink {
    fn send(&self, message: Bytes) -> Result<(), Error> {
        self.finish(Window::default(), message)
    }

    fn finish(&self, window: Window, reply: Bytes) -> Result<(), Error> {
        self.post(|queue_pair| {
            queue_pair.send(reply, Some(window.into()));
            Ok(())
        })
    }

    fn expose(&self, bulk: &mut Option<Bulk>) -> Result<Window, Error> {
        let len = u32::try_from(bulk.as_deref().map_or(0, <[u8]>::len)).map_err(|_| Error::TooLarge)?;
        // A buffer that cannot be pinned just now is no fault of the connection.
        let Remote { address, key, closable } =
            self.queue(|queue_pair| match queue_pair.expose(bulk) {
                Err(error) if error.kind() != io::ErrorKind::OutOfMemory => Err(error),
                exposed => Ok(exposed),
            })??;
        Ok(Window { address: address.into(), key: key.into(), len: len.into(), closable: closable.into() })
    }

    fn retract(&self, window: Window) -> Option<Bulk> {
        self.state.lock().queue_pair.retract(window.key.get())
    }

    fn fetch(&self, window: Window, into: IoBuf, range: Range<usize>) -> BoxFuture<'_, Result<IoBuf, Error>> {
        let filled = self.post(|queue_pair| queue_pair.read(into, range, window.into()));
        Box::pin(async move { filled?.await.map_err(|_| Error::Closed) })
    }

    fn deliver(&self, window: Window, data: Bytes) -> Result<(), Error> {
        self.queue(|queue_pair| queue_pair.write(data, window.into()))
    }

    fn close(&self, reason: Error) {
        let mut state = self.state.lock();
        state.failure.get_or_insert(reason);
        state.queue_pair.stop();
        self.closed.cancel();
    }

    fn peer(&self) -> String {
        self.peer.clone()
    }

    fn numa_node(&self) -> Option<NumaNode> {
        self.device.nic.numa_node()
    }
}

impl Inbox for Receiver {
    fn receive(&mut self, limit: usize) -> BoxFuture<'_, Result<Bytes, Error>> {
        Box::pin(async move {
            let link = &*self.0;
            let mut message = Vec::new();
            loop {
                let destroyed = link.destroyed.is_cancelled();
                match link.gather(&mut message, limit) {
                    Ok(true) => return Ok(message.into()),
                    Ok(false) if destroyed => return Err(Error::Closed),
                    Ok(false) => drop(link.destroyed.run_until_cancelled(link.arrived.notified()).await),
                    Err(failure) => {
                        link.close(failure.clone());
                        link.destroyed.cancelled().await;
                        return Err(failure);
                    }
                }
            }
        })
    }
}

impl Drop for Receiver {
    fn drop(&mut self) {
        self.0.close(Error::Closed);
    }
}
