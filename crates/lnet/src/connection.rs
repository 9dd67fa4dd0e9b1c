//! The calling end of one connection.
//!
//! A request keeps its credit and its bulk buffer until it is answered or the link is dead, even
//! if its caller has gone: until then the server may still be working on the buffer.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use sheen_hw::{Env, Task};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};

use crate::Error;
use crate::driver::{Bulk, Inbox, Link, Window};
use crate::packet::{Header, Kind};

const PING_INTERVAL: Duration = Duration::from_secs(2);
/// Unanswered pings after which the server counts as dead. Pings are counted, not time, so that a
/// client that was itself suspended does not blame the server.
const MAX_SILENT_PINGS: u32 = 8;

pub(crate) struct Connection {
    shared: Arc<Shared>,
    _receiver: Task,
}

struct Shared {
    link: Arc<dyn Link>,
    credits: Arc<Semaphore>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    next_id: u64,
    pending: BTreeMap<u64, Pending>,
    silent_pings: u32,
    failure: Option<Error>,
}

struct Pending {
    window: Option<Window>,
    answer: oneshot::Sender<(Result<Bytes, Error>, Option<Bulk>)>,
    _credit: OwnedSemaphorePermit,
}

impl Connection {
    pub(crate) fn start(env: &Env, link: Arc<dyn Link>, inbox: Box<dyn Inbox>, credits: usize) -> Self {
        let shared =
            Arc::new(Shared { link, credits: Arc::new(Semaphore::new(credits)), state: Mutex::default() });
        Self { _receiver: env.task(shared.clone().run(inbox)), shared }
    }

    pub(crate) fn is_alive(&self) -> bool {
        !self.shared.credits.is_closed()
    }

    /// Sends `body` and awaits the reply. `bulk` comes back whether or not the call succeeds.
    pub(crate) async fn call(&self, body: &[u8], bulk: &mut Option<Bulk>) -> Result<Bytes, Error> {
        let Shared { link, credits, state } = &*self.shared;
        let credit = credits.clone().acquire_owned().await.map_err(|_| Error::Closed)?;
        let (answer, answered) = oneshot::channel();
        let mut header;
        {
            let mut state = state.lock();
            if let Some(failure) = &state.failure {
                return Err(failure.clone());
            }
            state.next_id += 1;
            header = Header::new(Kind::Request, state.next_id);
            let window = bulk.take().map(|bulk| link.expose(bulk));
            header.window = window.unwrap_or_default();
            state.pending.insert(header.id.get(), Pending { window, answer, _credit: credit });
        }
        // A link that cannot send is dead, and the receiver then fails every pending request.
        let _ = link.send(header.with_body(body));
        let result;
        (result, *bulk) = answered.await.map_err(|_| Error::Closed)?;
        result
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.shared.link.close(Error::Closed);
    }
}

impl Shared {
    async fn run(self: Arc<Self>, mut inbox: Box<dyn Inbox>) {
        let failure = tokio::select! {
            biased;
            failure = self.receive(&mut *inbox) => failure,
            never = self.watch() => never,
        };
        let pending = {
            let mut state = self.state.lock();
            state.failure = Some(failure.clone());
            std::mem::take(&mut state.pending)
        };
        self.credits.close();
        pending.into_values().for_each(|request| self.complete(request, Err(failure.clone())));
    }

    /// Returns only once the inbox has failed, which is when the driver is done with the buffers.
    async fn receive(&self, inbox: &mut dyn Inbox) -> Error {
        loop {
            match inbox.receive(size_of::<Header>() + crate::MAX_REPLY).await {
                Ok(message) => self.dispatch(&message).unwrap_or_else(|error| self.link.close(error)),
                Err(failure) => return failure,
            }
        }
    }

    fn dispatch(&self, message: &Bytes) -> Result<(), Error> {
        let (header, body) = Header::split(message)?;
        let mut state = self.state.lock();
        state.silent_pings = 0;
        match header.kind {
            Kind::Reply => {
                let request =
                    state.pending.remove(&header.id.get()).ok_or(Error::Protocol("a stray reply"))?;
                drop(state);
                self.complete(request, Ok(body));
                Ok(())
            }
            Kind::Pong => Ok(()),
            Kind::Request | Kind::Ping => Err(Error::Protocol("a request from a server")),
        }
    }

    fn complete(&self, request: Pending, result: Result<Bytes, Error>) {
        let bulk = request.window.and_then(|window| self.link.retract(window));
        let _ = request.answer.send((result, bulk));
    }

    async fn watch(&self) -> Error {
        loop {
            tokio::time::sleep(PING_INTERVAL).await;
            let mut state = self.state.lock();
            state.silent_pings = if state.pending.is_empty() { 0 } else { state.silent_pings + 1 };
            match state.silent_pings {
                0 | 1 => {}
                2..=MAX_SILENT_PINGS => drop(self.link.send(Header::new(Kind::Ping, 0).with_body(&[]))),
                _ => self.link.close(Error::TimedOut),
            }
        }
    }
}
