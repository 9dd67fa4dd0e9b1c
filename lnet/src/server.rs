//! The listening end: admits peers, holds them to their credits, and hands their requests on.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::join_all;
use sheen_hw::{BLOCK, Env, IoBuf};
use sheen_proto::key::Claim;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, sleep, timeout};

use crate::admission::{Admission, PendingConnection};
use crate::driver::{Connected, Driver, Inbox, Link, Listener, STALL_LIMIT, Window};
use crate::handshake::CallerId;
use crate::packet::{Header, Kind};
use crate::query::Queries;
use crate::{
    CREDITS, Caller, ConnectionLimits, ConnectionState, Error, Failure, Keyring, MAX_BULK, MAX_REPLY,
    MAX_REQUEST, Nid, Nids, handshake,
};

/// A flood of bad connections is logged no more often than this.
const COMPLAINT_INTERVAL: Duration = Duration::from_millis(100);
/// The server memory that one connection's transfers may hold, so that a stalled peer cannot take it all.
const BULK_BYTES_PER_CONNECTION: usize = 8 * MAX_BULK;
/// The same for all of a caller's connections. It is more than those of one rail can hold.
const BULK_BYTES_PER_CALLER: usize = 40 * MAX_BULK;
/// How often a NID that cannot be listened at is tried again.
const LISTEN_INTERVAL: Duration = Duration::from_secs(2);

/// Listens at several NIDs for one service.
pub struct Server {
    env: Env,
    driver: Arc<dyn Driver>,
    key: Keyring,
    admission: Admission,
    nids: Nids,
    /// One for each NID, unless its rail is down.
    listeners: Vec<Option<Box<dyn Listener>>>,
}

/// What the connections of a running server share.
struct Service {
    env: Env,
    driver: Arc<dyn Driver>,
    key: Keyring,
    queries: Rc<Queries>,
    admission: Rc<Admission>,
    complained: Cell<Option<Instant>>,
    /// Each caller's connections, and its share of the memory.
    callers: RefCell<BTreeMap<CallerId, (usize, Arc<Semaphore>)>>,
    handle: Box<dyn Fn(Request)>,
}

struct Peer {
    link: Arc<dyn Link>,
    caller: Rc<Caller>,
    unanswered: Cell<usize>,
    /// The connection's, and the caller's.
    bulk_blocks: [Arc<Semaphore>; 2],
}

/// A request that awaits its reply. Dropping it unanswered closes the connection.
pub struct Request {
    peer: Rc<Peer>,
    header: Header,
    body: Bytes,
    answered: bool,
    fetched: Cell<usize>,
    delivered: Cell<usize>,
}

/// A share of the connection's bulk memory. Take it before the buffer, and keep it as long.
pub struct BulkPermit(
    #[expect(dead_code, reason = "dropping it returns the share")] [OwnedSemaphorePermit; 2],
);

impl Server {
    /// Listens at `nids`, on a free port where the port is 0. `key` is the server key.
    ///
    /// One rail that is down must not keep a server from starting, so it is enough that some NID
    /// works and none is taken. The others are logged, and join when they can.
    pub fn bind(env: Env, driver: Arc<dyn Driver>, nids: &Nids, key: Keyring) -> Result<Self, Failure> {
        let mut nids = nids.to_vec();
        let mut listeners = Vec::new();
        let mut failures = Vec::new();
        let mut chosen_port = 0;
        // RDMA first, so that a caller who finds TCP open need not fall back to it.
        nids.sort_by_key(|nid| nid.network);
        let or_port = |nid: Nid, port| if nid.address.port() == 0 { nid.with_port(port) } else { nid };
        for nid in &mut nids {
            let listener = match driver.listen(or_port(*nid, chosen_port)) {
                Err(Error::InUse) if nid.address.port() == 0 => driver.listen(*nid),
                listener => listener,
            };
            match &listener {
                Ok(listener) => (*nid, chosen_port) = (listener.nid(), listener.nid().address.port()),
                Err(cause) => failures.push((*nid, cause.clone())),
            }
            listeners.push(listener.ok());
        }
        let failure = Failure(failures);
        if failure.0.len() == nids.len() || failure.causes().any(|cause| *cause == Error::InUse) {
            return Err(failure);
        }
        if !failure.0.is_empty() {
            tracing::warn!("cannot listen yet on {failure}");
        }
        let nids: Vec<_> = nids.into_iter().map(|nid| or_port(nid, chosen_port)).collect();
        let nids = nids.clone().try_into().map_err(|_| Failure(vec![(nids[0], Error::InUse)]))?;
        Ok(Self { env, driver, key, admission: Admission::new(), nids, listeners })
    }

    /// Sets the limits, and what is asked about a key at the handshake and at each request.
    #[must_use]
    pub fn guarded(
        mut self,
        limits: ConnectionLimits,
        is_revoked: impl Fn(&Claim) -> bool + 'static,
    ) -> Self {
        self.admission.limits = limits;
        self.admission.is_revoked = Box::new(is_revoked);
        self
    }

    /// Where the server listens, or will once the rail is up.
    pub fn nids(&self) -> &Nids {
        &self.nids
    }

    /// Calls `handle` with every request, for ever, on the current thread's local runtime.
    pub async fn serve(self, handle: impl Fn(Request) + 'static) {
        let Self { env, driver, key, admission, nids, listeners } = self;
        let queries = Rc::new(Queries::new(nids.clone(), driver.clone()));
        let service = Rc::new(Service {
            env,
            driver,
            key,
            queries,
            admission: Rc::new(admission),
            complained: Cell::default(),
            callers: RefCell::default(),
            handle: Box::new(handle),
        });
        join_all(nids.iter().zip(listeners).map(|(nid, listener)| service.listen(*nid, listener))).await;
    }
}

impl Service {
    async fn listen(self: &Rc<Self>, nid: Nid, mut listener: Option<Box<dyn Listener>>) {
        loop {
            let Some(listening) = &mut listener else {
                sleep(LISTEN_INTERVAL).await;
                listener = self.driver.listen(nid).ok().inspect(|_| tracing::info!("now listening on {nid}"));
                continue;
            };
            match listening.accept().await {
                Ok(connected) => {
                    self.admission.make_room().await;
                    let pending = self.admission.arrive(connected.0.clone());
                    self.env.spawn_local(self.clone().converse(connected, pending));
                }
                Err(Error::Closed) => listener = None,
                Err(error) => {
                    tracing::warn!("cannot accept a connection on {nid}: {error}");
                    sleep(Duration::from_millis(100)).await;
                }
            }
        }
    }

    async fn converse(self: Rc<Self>, (link, mut inbox): Connected, pending: PendingConnection) {
        let greet = handshake::accept(&self.env, &self.key, &*link, &mut *inbox, |caller| {
            self.admission.admit(caller)
        });
        let failure = match timeout(handshake::DEADLINE, greet).await.unwrap_or(Err(Error::TimedOut)) {
            Ok((caller, _authenticated)) => {
                drop(pending);
                let bulk_blocks =
                    [Arc::new(Semaphore::new(BULK_BYTES_PER_CONNECTION / BLOCK)), self.join(caller.id)];
                let caller = Rc::new(caller);
                let unanswered = Cell::new(0);
                let peer = Rc::new(Peer { link: link.clone(), caller, unanswered, bulk_blocks });
                let Err(failure) = self.receive(&peer, &mut *inbox).await;
                let closed = failure == Error::Closed;
                peer.caller.connection.set(if closed {
                    ConnectionState::Closed
                } else {
                    ConnectionState::Lost
                });
                self.leave(peer.caller.id);
                failure
            }
            Err(failure) => {
                // Give the peer a moment to read why.
                sleep(Duration::from_millis(100)).await;
                failure
            }
        };
        if failure != Error::Closed
            && self.complained.get().is_none_or(|last| last.elapsed() > COMPLAINT_INTERVAL)
        {
            self.complained.set(Some(Instant::now()));
            tracing::warn!("dropped the connection from {}: {failure}", link.peer());
        }
        link.close(failure);
    }

    fn join(&self, caller: CallerId) -> Arc<Semaphore> {
        let mut callers = self.callers.borrow_mut();
        let (connections, blocks) = callers
            .entry(caller)
            .or_insert_with(|| (0, Arc::new(Semaphore::new(BULK_BYTES_PER_CALLER / BLOCK))));
        *connections += 1;
        blocks.clone()
    }

    fn leave(&self, caller: CallerId) {
        if let Entry::Occupied(mut entry) = self.callers.borrow_mut().entry(caller) {
            entry.get_mut().0 -= 1;
            if entry.get().0 == 0 {
                entry.remove();
            }
        }
    }

    async fn receive(
        &self,
        peer: &Rc<Peer>,
        inbox: &mut dyn Inbox,
    ) -> Result<std::convert::Infallible, Error> {
        loop {
            let (header, body) = Header::split(&inbox.receive(size_of::<Header>() + MAX_REQUEST).await?)?;
            if (self.admission.is_revoked)(&peer.caller.claim) {
                return Err(Error::Revoked);
            }
            let admit = || {
                if peer.unanswered.get() == CREDITS {
                    return Err(Error::Protocol("more requests than credits"));
                }
                peer.unanswered.set(peer.unanswered.get() + 1);
                Ok(Request {
                    peer: peer.clone(),
                    header,
                    body,
                    answered: false,
                    fetched: Default::default(),
                    delivered: Default::default(),
                })
            };
            match header.kind {
                Kind::Request => (self.handle)(admit()?),
                Kind::Query => {
                    let queries = self.queries.clone();
                    let request = admit()?;
                    self.env.spawn_local(async move { queries.answer(request).await });
                }
                Kind::Ping => peer.link.send(Header::new(Kind::Pong, 0).with_body(&[]))?,
                Kind::Reply | Kind::Pong => return Err(Error::Protocol("a reply from a client")),
            }
        }
    }
}

impl Request {
    /// What the caller sent.
    pub fn body(&self) -> &[u8] {
        &self.body
    }

    /// Who sent it.
    pub fn caller(&self) -> &Rc<Caller> {
        &self.peer.caller
    }

    /// Waits until this connection may hold `len` more bytes of the server's memory.
    pub async fn reserve(&self, len: usize) -> BulkPermit {
        // An arena rounds up like this.
        let blocks =
            u32::try_from(len.min(MAX_BULK).div_ceil(BLOCK).next_power_of_two()).expect("at most MAX_BULK");
        let take = async |share: &Arc<Semaphore>| {
            share.clone().acquire_many_owned(blocks).await.expect("it is never closed")
        };
        let [connection, caller] = &self.peer.bulk_blocks;
        BulkPermit([take(connection).await, take(caller).await])
    }

    pub(crate) fn bulk_len(&self) -> usize {
        self.header.window.len()
    }

    fn window(&self, len: usize) -> Result<Window, Error> {
        Some(self.header.window)
            .filter(|window| len <= window.len())
            .ok_or(Error::Protocol("a short bulk buffer"))
    }

    /// Fills `range` of `into` from the start of the caller's buffer.
    pub async fn fetch(&self, into: IoBuf, range: Range<usize>) -> Result<IoBuf, Error> {
        if range.is_empty() {
            return Ok(into);
        }
        self.fetched.update(|bytes| bytes + range.len());
        let link = &self.peer.link;
        let fetched = timeout(STALL_LIMIT, link.fetch(self.window(range.len())?, into, range)).await;
        fetched.unwrap_or(Err(Error::TimedOut)).inspect_err(|failure| link.close(failure.clone()))
    }

    /// Sends `data` to the start of the caller's buffer. It arrives before the reply.
    pub fn deliver(&self, data: Bytes, permit: BulkPermit) -> Result<(), Error> {
        struct Charged(Bytes, #[expect(dead_code, reason = "held until the data has left")] BulkPermit);
        impl AsRef<[u8]> for Charged {
            fn as_ref(&self) -> &[u8] {
                &self.0
            }
        }
        if data.is_empty() {
            return Ok(());
        }
        self.delivered.update(|bytes| bytes + data.len());
        self.peer.link.deliver(self.window(data.len())?, Bytes::from_owner(Charged(data, permit)))
    }

    /// How many bytes have been fetched from the caller's buffer, and how many delivered to it.
    pub fn bulk_bytes(&self) -> (usize, usize) {
        (self.fetched.get(), self.delivered.get())
    }

    /// Answers the request. If the connection has failed, the caller will send it again.
    pub fn reply(mut self, body: &[u8]) {
        if body.len() > MAX_REPLY {
            return tracing::error!(
                "dropped a connection, since a reply of {} bytes is over the limit",
                body.len()
            );
        }
        let reply = Header::new(Kind::Reply, self.header.id.get()).with_body(body);
        self.answered = self.peer.link.finish(self.header.window, reply).is_ok();
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        self.peer.unanswered.set(self.peer.unanswered.get() - 1);
        if !self.answered {
            self.peer.link.close(Error::Closed);
        }
    }
}
