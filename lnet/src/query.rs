//! The requests that every listener answers by itself: for its NIDs, and to test the network.

use std::cell::RefCell;
use std::future::pending;
use std::sync::Arc;

use bytes::Bytes;
use sheen_hw::{Arena, Bulk};

use crate::driver::Driver;
use crate::packet::Kind;
use crate::{Error, Failure, Lane, MAX_BULK, Net, Nid, Nids, Request};

/// The body of a query. The reply to `NIDS` is their text, and to the others empty or a complaint.
const NIDS: &[u8] = b"n";
const DELIVER: &[u8] = b"d";
const FETCH: &[u8] = b"f";

/// Taken at the first test, by each listener.
const TEST_MEMORY_BYTES: usize = 32 << 20;

/// The bytes that a listener delivers in a test.
pub fn test_pattern() -> impl Iterator<Item = u8> {
    (0..=250).cycle()
}

impl Net {
    /// Asks the server at any of `nids` for all of its own.
    pub async fn discover(&self, nids: &[Nid]) -> Result<Nids, Failure> {
        let reply = self.send(nids, Lane::Urgent, Kind::Query, NIDS, &mut None, pending()).await?;
        String::from_utf8_lossy(&reply)
            .parse()
            .map_err(|_| Failure(vec![(nids[0], Error::Protocol("a bad list of NIDs"))]))
    }

    /// Has the server fill `bulk` with the [`test_pattern`], or fetch it, as for a read or a write
    /// but with no disk. Without a buffer it is a bare round trip.
    pub async fn test(&self, nids: &[Nid], bulk: &mut Option<Bulk>) -> Result<(), Failure> {
        let body = if let Some(Bulk::Source(_)) = bulk { FETCH } else { DELIVER };
        match self.send(nids, Lane::Bulk, Kind::Query, body, bulk, pending()).await? {
            complaint if complaint.is_empty() => Ok(()),
            complaint => {
                let cause =
                    format!("the server says: {}", String::from_utf8_lossy(&complaint).escape_debug());
                Err(Failure(vec![(nids[0], Error::Io(cause))]))
            }
        }
    }
}

/// The answering end.
pub(crate) struct Queries {
    nids: Nids,
    driver: Arc<dyn Driver>,
    memory: RefCell<Option<(Arena, Bytes)>>,
}

impl Queries {
    pub(crate) fn new(nids: Nids, driver: Arc<dyn Driver>) -> Self {
        Self { nids, driver, memory: RefCell::default() }
    }

    pub(crate) async fn answer(&self, request: Request) {
        let reply = match request.body() {
            NIDS => self.nids.to_string(),
            DELIVER | FETCH => {
                self.transfer(&request).await.err().map(|error| error.to_string()).unwrap_or_default()
            }
            _ => "an unknown query".into(),
        };
        request.reply(reply.as_bytes());
    }

    async fn transfer(&self, request: &Request) -> Result<(), Error> {
        let len = request.bulk_len().min(MAX_BULK);
        if len == 0 {
            return Ok(());
        }
        let (arena, pattern) = self.memory()?;
        let permit = request.reserve(len).await;
        match request.body() {
            DELIVER => request.deliver(pattern.slice(..len), permit),
            _ => request.fetch(arena.alloc(len).await, 0..len).await.map(drop),
        }
    }

    fn memory(&self) -> Result<(Arena, Bytes), Error> {
        if let Some(memory) = &*self.memory.borrow() {
            return Ok(memory.clone());
        }
        let arena = Arena::new(TEST_MEMORY_BYTES)?;
        self.driver.register(arena.memory())?;
        let mut pattern = arena.try_alloc(MAX_BULK).expect("the arena is new");
        pattern.iter_mut().zip(test_pattern()).for_each(|(byte, value)| *byte = value);
        Ok(self.memory.borrow_mut().insert((arena, pattern.freeze())).clone())
    }
}
