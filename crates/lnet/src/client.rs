//! Calling any server: connections are made when first needed, and again after they fail.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;
use sheen_hw::Env;

use crate::connection::Connection;
use crate::driver::{Bulk, Driver};
use crate::{Error, Key, MAX_BULK, MAX_REQUEST, Nid, Role, handshake};

/// The most bulk connections to one server.
const BULK_STREAMS: usize = 4;
/// A further bulk connection is used when each one before it has this many calls.
const CALLS_PER_STREAM: usize = 16;

/// Traffic in different lanes shares neither a connection nor credits, so cannot queue behind each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Lane {
    /// Leases, heartbeats and whatever other requests wait for.
    Urgent,
    /// Requests that may take long.
    Normal,
    /// File data.
    Bulk,
}

/// One process's outgoing connections.
pub struct Net {
    env: Env,
    driver: Arc<dyn Driver>,
    role: Role,
    key: Key,
    streams: Mutex<BTreeMap<(Nid, Lane, usize), Arc<Stream>>>,
}

/// A connection, or the place for one. Each call in progress holds a reference.
#[derive(Default)]
struct Stream {
    connection: Mutex<Option<Arc<Connection>>>,
    /// Held while dialling. With `failures`, it lets all who waited share the fate of one attempt.
    dialling: tokio::sync::Mutex<Option<Error>>,
    failures: Mutex<u64>,
}

impl Net {
    /// Connects through `driver`, proving `role` with `key`.
    pub fn new(env: Env, driver: Arc<dyn Driver>, role: Role, key: Key) -> Self {
        Self { env, driver, role, key, streams: Mutex::default() }
    }

    /// Sends one request and awaits its reply. After an error it may or may not have been executed.
    ///
    /// The server may transfer to or from `bulk`, which is back in place when the call returns.
    pub async fn call(
        &self,
        nid: Nid,
        lane: Lane,
        body: &[u8],
        bulk: &mut Option<Bulk>,
    ) -> Result<Bytes, Error> {
        if body.len() > MAX_REQUEST || bulk.as_ref().is_some_and(|bulk| bulk.len() > MAX_BULK) {
            return Err(Error::TooLarge);
        }
        let stream = self.pick(nid, lane);
        self.connect(nid, &stream).await?.call(body, bulk).await
    }

    fn pick(&self, nid: Nid, lane: Lane) -> Arc<Stream> {
        let mut streams = self.streams.lock();
        let calls =
            |number| streams.get(&(nid, lane, number)).map_or(0, |stream| Arc::strong_count(stream) - 1);
        let number = match lane {
            Lane::Bulk => (0..BULK_STREAMS).min_by_key(|number| calls(*number) / CALLS_PER_STREAM),
            Lane::Urgent | Lane::Normal => None,
        };
        streams.entry((nid, lane, number.unwrap_or(0))).or_default().clone()
    }

    async fn connect(&self, nid: Nid, stream: &Stream) -> Result<Arc<Connection>, Error> {
        let alive = || stream.connection.lock().clone().filter(|connection| connection.is_alive());
        if let Some(connection) = alive() {
            return Ok(connection);
        }
        let failures_before = *stream.failures.lock();
        let mut last_failure = stream.dialling.lock().await;
        if let Some(connection) = alive() {
            return Ok(connection);
        }
        if let Some(failure) = last_failure.as_ref().filter(|_| *stream.failures.lock() > failures_before) {
            return Err(failure.clone());
        }
        let dialled =
            tokio::time::timeout(handshake::DEADLINE, self.dial(nid)).await.unwrap_or(Err(Error::TimedOut));
        *stream.connection.lock() = dialled.clone().ok();
        dialled.inspect_err(|failure| {
            *last_failure = Some(failure.clone());
            *stream.failures.lock() += 1;
        })
    }

    async fn dial(&self, nid: Nid) -> Result<Arc<Connection>, Error> {
        let (link, mut inbox) = self.driver.connect(nid).await?;
        let credits = handshake::connect(&self.env, (self.role, &self.key), &*link, &mut *inbox).await?;
        Ok(Arc::new(Connection::start(&self.env, link, inbox, credits)))
    }
}
