//! The calling end of one connection.
//!
//! A request keeps its credit and its bulk buffer until it is answered or the link is dead, even
//! if its caller has gone: until then the server may still be working on the buffer.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use rustix_futex_sync::Mutex;
use sheen_hw::{Bulk, Env, Task};
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore, oneshot};

use crate::Error;
use crate::driver::{Inbox, Link, Window};
use crate::packet::{Header, Kind};

/// Silence is counted in ticks, not time, so that a client that was itself suspended does not blame
/// the server.
pub(crate) const TICK: Duration = Duration::from_millis(500);
/// The server is pinged at each tick of silence after these.
const QUIET_TICKS: u32 = 2;

/// How many ticks of silence end a connection.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Patience {
    /// There is another way to the server, and a lease may depend on taking it in time.
    Short = 6,
    Long = 36,
}

/// Called at each tick while a ping goes unanswered.
pub(crate) type OnSilence = Box<dyn Fn() -> Patience + Send + Sync>;

pub(crate) struct Connection {
    shared: Arc<Shared>,
    _receiver: Task,
}

struct Shared {
    link: Arc<dyn Link>,
    credits: Arc<Semaphore>,
    state: Mutex<State>,
    /// Wakes the watch.
    busy: Notify,
    on_silence: OnSilence,
}

#[derive(Default)]
struct State {
    next_id: u64,
    pending: BTreeMap<u64, Pending>,
    silent_ticks: u32,
    watching: bool,
    failure: Option<Error>,
}

struct Pending {
    window: Option<Window>,
    answer: oneshot::Sender<(Result<Bytes, Error>, Option<Bulk>)>,
    _credit: OwnedSemaphorePermit,
}

impl Connection {
    pub(crate) fn start(
        env: &Env,
        link: Arc<dyn Link>,
        inbox: Box<dyn Inbox>,
        credits: usize,
        on_silence: OnSilence,
    ) -> Self {
        let shared = Arc::new(Shared {
            link,
            credits: Arc::new(Semaphore::new(credits)),
            state: Mutex::default(),
            busy: Notify::new(),
            on_silence,
        });
        Self { _receiver: env.task(shared.clone().run(inbox)), shared }
    }

    pub(crate) fn is_alive(&self) -> bool {
        !self.shared.credits.is_closed()
    }

    pub(crate) fn link(&self) -> &dyn Link {
        &*self.shared.link
    }

    /// Sends `body` and awaits the reply. `bulk` comes back whether or not the call succeeds.
    pub(crate) async fn call(
        &self,
        kind: Kind,
        body: &[u8],
        bulk: &mut Option<Bulk>,
    ) -> Result<Bytes, Error> {
        let Shared { link, credits, state, busy, .. } = &*self.shared;
        let credit = credits.clone().acquire_owned().await;
        let (answer, answered) = oneshot::channel();
        let mut header;
        {
            let mut state = state.lock();
            let (Ok(credit), None) = (credit, &state.failure) else {
                return Err(state.failure.clone().unwrap_or(Error::Closed));
            };
            state.next_id += 1;
            header = Header::new(kind, state.next_id);
            let window =
                bulk.as_ref().is_some_and(|bulk| !bulk.is_empty()).then(|| link.expose(bulk)).transpose()?;
            header.window = window.unwrap_or_default();
            state.pending.insert(header.id.get(), Pending { window, answer, _credit: credit });
            if !std::mem::replace(&mut state.watching, true) {
                busy.notify_one();
            }
        }
        // A link that cannot send is dead, and the receiver then fails every pending request.
        let _ = link.send(header.with_body(body));
        let (result, returned) = answered.await.map_err(|_| Error::Closed)?;
        *bulk = returned.or(bulk.take());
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
        for Pending { window, answer, .. } in pending.into_values() {
            let _ = answer.send((Err(failure.clone()), window.and_then(|window| self.link.retract(window))));
        }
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
        state.silent_ticks = 0;
        match header.kind {
            Kind::Reply => {
                let Entry::Occupied(request) = state.pending.entry(header.id.get()) else {
                    return Err(Error::Protocol("a stray reply"));
                };
                let retract = |window| {
                    self.link.retract(window).ok_or(Error::Protocol("a reply that left its buffer open"))
                };
                let bulk = request.get().window.map(retract).transpose()?;
                let request = request.remove();
                drop(state);
                let _ = request.answer.send((Ok(body), bulk));
                Ok(())
            }
            Kind::Pong => Ok(()),
            Kind::Request | Kind::Query | Kind::Ping => Err(Error::Protocol("a request from a server")),
        }
    }

    async fn watch(&self) -> Error {
        loop {
            self.busy.notified().await;
            while self.state.lock().watching {
                tokio::time::sleep(TICK).await;
                self.tick();
            }
        }
    }

    fn tick(&self) {
        let mut state = self.state.lock();
        state.watching = !state.pending.is_empty();
        state.silent_ticks = if state.watching { state.silent_ticks + 1 } else { 0 };
        let silent_ticks = state.silent_ticks;
        drop(state);
        if silent_ticks > QUIET_TICKS + 1 && silent_ticks > (self.on_silence)() as u32 {
            self.link.close(Error::TimedOut);
        } else if silent_ticks > QUIET_TICKS {
            let _ = self.link.send(Header::new(Kind::Ping, 0).with_body(&[]));
        }
    }
}
