//! The listening end: admits peers, holds them to their credits, and hands their requests on.

use std::cell::Cell;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use sheen_hw::{BLOCK, Env, IoBuf};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

use crate::driver::{Driver, Inbox, Link, Listener, STALL_LIMIT, Window};
use crate::packet::{Header, Kind};
use crate::{CREDITS, Error, Key, MAX_BULK, MAX_REPLY, MAX_REQUEST, Nid, Role, handshake};

/// Peers that may be in the handshake at once. Further ones wait in the listen queue.
const MAX_STRANGERS: usize = 1024;
/// The server memory that one connection's transfers may hold, so that a stalled peer cannot take it all.
const BULK_BYTES_PER_CONNECTION: usize = 8 * MAX_BULK;

/// A bound address.
pub struct Server {
    env: Env,
    key: Key,
    listener: Box<dyn Listener>,
}

struct Peer {
    link: Arc<dyn Link>,
    role: Role,
    unanswered: Cell<usize>,
    bulk_blocks: Arc<Semaphore>,
}

/// A request that awaits its reply. Dropping it unanswered closes the connection.
pub struct Request {
    peer: Rc<Peer>,
    header: Header,
    body: Bytes,
    answered: bool,
}

/// A share of the connection's bulk memory. Take it before the buffer, and keep it as long.
pub struct BulkPermit(#[expect(dead_code, reason = "dropping it returns the share")] OwnedSemaphorePermit);

impl Server {
    /// Listens at `nid`, on any free port if its port is 0. `key` is the server key.
    pub fn bind(env: Env, driver: &dyn Driver, nid: Nid, key: Key) -> Result<Self, Error> {
        Ok(Self { env, key, listener: driver.listen(nid)? })
    }

    /// Where the server listens.
    pub fn nid(&self) -> Nid {
        self.listener.nid()
    }

    /// Calls `handle` with every request, for ever, on the current thread's local runtime.
    pub async fn serve(mut self, handle: impl Fn(Request) + 'static) {
        let (handle, strangers) = (Rc::new(handle), Arc::new(Semaphore::new(MAX_STRANGERS)));
        while let Ok(stranger) = strangers.clone().acquire_owned().await {
            let (link, mut inbox) = match self.listener.accept().await {
                Ok(accepted) => accepted,
                Err(error) => {
                    tracing::warn!("cannot accept a connection on {}: {error}", self.nid());
                    tokio::time::sleep(Duration::from_millis(100)).await;
                    continue;
                }
            };
            let (env, key, handle) = (self.env.clone(), self.key.clone(), handle.clone());
            self.env.spawn_local(async move {
                let greeted =
                    timeout(handshake::DEADLINE, handshake::accept(&env, &key, &*link, &mut *inbox)).await;
                let failure = match greeted.unwrap_or(Err(Error::TimedOut)) {
                    Ok(role) => {
                        drop(stranger);
                        let bulk_blocks = Arc::new(Semaphore::new(BULK_BYTES_PER_CONNECTION / BLOCK));
                        let peer = Peer { link: link.clone(), role, unanswered: Cell::new(0), bulk_blocks };
                        let Err(failure) = Rc::new(peer).receive(&mut *inbox, &*handle).await;
                        failure
                    }
                    Err(failure) => {
                        // Give the peer a moment to read why.
                        tokio::time::sleep(Duration::from_millis(100)).await;
                        failure
                    }
                };
                if failure != Error::Closed {
                    tracing::warn!("dropped the connection from {}: {failure}", link.peer());
                }
                link.close(failure);
            });
        }
    }
}

impl Peer {
    async fn receive(
        self: Rc<Self>,
        inbox: &mut dyn Inbox,
        handle: &dyn Fn(Request),
    ) -> Result<std::convert::Infallible, Error> {
        loop {
            let (header, body) = Header::split(&inbox.receive(size_of::<Header>() + MAX_REQUEST).await?)?;
            match header.kind {
                Kind::Request if self.unanswered.get() < CREDITS => {
                    self.unanswered.set(self.unanswered.get() + 1);
                    handle(Request { peer: self.clone(), header, body, answered: false });
                }
                Kind::Request => return Err(Error::Protocol("more requests than credits")),
                Kind::Ping => self.link.send(Header::new(Kind::Pong, 0).with_body(&[]))?,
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

    /// What the caller has proved itself to be.
    pub fn role(&self) -> Role {
        self.peer.role
    }

    /// Waits until this connection may hold `len` more bytes of the server's memory.
    pub async fn reserve(&self, len: usize) -> BulkPermit {
        // An arena rounds up like this.
        let blocks =
            u32::try_from(len.min(MAX_BULK).div_ceil(BLOCK).next_power_of_two()).expect("at most MAX_BULK");
        BulkPermit(
            self.peer.bulk_blocks.clone().acquire_many_owned(blocks).await.expect("it is never closed"),
        )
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
        self.peer.link.deliver(self.window(data.len())?, Bytes::from_owner(Charged(data, permit)))
    }

    /// Answers the request. If the connection has failed, the caller will send it again.
    pub fn reply(mut self, body: &[u8]) {
        assert!(body.len() <= MAX_REPLY, "a reply of {} bytes is over the limit", body.len());
        self.answered =
            self.peer.link.send(Header::new(Kind::Reply, self.header.id.get()).with_body(body)).is_ok();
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
