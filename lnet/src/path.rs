//! The connections to one NID. They are made when first needed, and again after they fail.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use bytes::Bytes;
use rustix_futex_sync::Mutex;
use sheen_hw::topology::NumaNode;
use sheen_hw::{Bulk, Env};
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, timeout};

use crate::connection::{Connection, Patience, TICK};
use crate::driver::Driver;
use crate::handshake::CallerId;
use crate::packet::Kind;
use crate::rails::{Candidate, Health, PathReport};
use crate::{Error, Keyring, Lane, Nid, handshake};

/// The most bulk connections to one NID.
const BULK_STREAMS: usize = 4;
/// A further bulk connection is used when each one before it has this many calls.
const CALLS_PER_STREAM: usize = 16;
/// After this many ticks of dialling, calls that have another way take it.
const SLOW_TICKS: u128 = 4;
/// A path is down once the server has hung up on this many connections' transfers, with none done between.
const MAX_HANG_UPS: u32 = 3;

/// What it takes to make a connection.
pub(crate) struct Dialler {
    pub(crate) env: Env,
    pub(crate) driver: Arc<dyn Driver>,
    pub(crate) key: Mutex<Keyring>,
    pub(crate) id: CallerId,
}

pub(crate) struct Path {
    pub(crate) nid: Nid,
    dialler: Arc<Dialler>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    streams: BTreeMap<(Lane, usize), Arc<Stream>>,
    /// The server's other NIDs.
    siblings: BTreeMap<Nid, Weak<Path>>,
    probe: Stream,
    /// How many connections in a row, and the last of them.
    hang_ups: (u32, Weak<Connection>),
    health: Health,
    numa_node: Option<NumaNode>,
    requests: u64,
    bulk_bytes: u64,
}

/// The place for a connection. Each call in progress holds a reference.
#[derive(Default)]
struct Stream {
    dial: Mutex<Option<watch::Receiver<Dial>>>,
    /// Sends away those who wait for the dial.
    hung_up: Notify,
}

/// An attempt to connect. It runs to its end even if all who wait for it give up.
#[derive(Clone)]
enum Dial {
    Begun,
    Slow,
    Ended(Result<Arc<Connection>, Error>),
}

impl Stream {
    fn dial(&self) -> Option<Dial> {
        self.dial.lock().as_ref().map(|dial| dial.borrow().clone())
    }

    fn calls(self: &Arc<Self>) -> usize {
        Arc::strong_count(self) - 1
    }
}

impl Path {
    pub(crate) fn new(nid: Nid, dialler: Arc<Dialler>) -> Arc<Self> {
        Arc::new(Self { nid, dialler, state: Mutex::default() })
    }

    pub(crate) fn meet(&self, paths: &[Arc<Self>]) {
        let others = paths.iter().filter(|path| path.nid != self.nid);
        self.state.lock().siblings.extend(others.map(|path| (path.nid, Arc::downgrade(path))));
    }

    fn siblings(&self) -> Vec<Arc<Self>> {
        self.state.lock().siblings.values().filter_map(Weak::upgrade).collect()
    }

    fn has_way_round(&self) -> bool {
        self.siblings().iter().any(|path| !path.candidate().down)
    }

    /// Rails often fail together. Finding that out from each in turn would outlast a lease.
    fn on_silence(&self) -> Patience {
        self.siblings().iter().for_each(|path| path.probe(true));
        if self.has_way_round() { Patience::Short } else { Patience::Long }
    }

    pub(crate) fn candidate(&self) -> Candidate {
        let state = self.state.lock();
        let calls = state
            .streams
            .iter()
            .filter(|((lane, _), _)| *lane >= Lane::Bulk)
            .map(|(_, stream)| stream.calls())
            .sum();
        Candidate {
            network: self.nid.network,
            down: state.health.outage.is_some(),
            calls,
            numa_node: state.numa_node,
        }
    }

    pub(crate) fn report(&self) -> PathReport {
        let State { health, requests, bulk_bytes, .. } = &*self.state.lock();
        PathReport {
            nid: self.nid,
            state: health.state(),
            requests: *requests,
            bulk_bytes: *bulk_bytes,
            outages: health.outages,
        }
    }

    pub(crate) async fn call(
        self: &Arc<Self>,
        lane: Lane,
        kind: Kind,
        body: &[u8],
        bulk: &mut Option<Bulk>,
        patience: Patience,
    ) -> Result<Bytes, Error> {
        let stream = self.pick(lane);
        let connection = self.connect(&stream, patience).await?;
        let outcome = connection.call(kind, body, bulk).await;
        match &outcome {
            Ok(_) => {
                let mut state = self.state.lock();
                state.requests += 1;
                if let Some(bulk) = bulk {
                    state.bulk_bytes += bulk.len() as u64;
                    state.hang_ups.0 = 0;
                }
            }
            Err(Error::Closed) if bulk.is_some() && self.keeps_hanging_up(&connection) => {
                self.fail(&Error::Closed)
            }
            // The rail works. Whether the server does, the next dial shows.
            Err(Error::Closed | Error::Abandoned | Error::NoMemory(_)) => {}
            Err(cause) => self.fail(cause),
        }
        outcome
    }

    /// A server whose NIC fails every transfer still takes connections.
    fn keeps_hanging_up(&self, connection: &Arc<Connection>) -> bool {
        let (count, last) = &mut self.state.lock().hang_ups;
        let connection = Arc::downgrade(connection);
        if !last.ptr_eq(&connection) {
            *count = count.saturating_add(1);
            *last = connection;
        }
        *count >= MAX_HANG_UPS
    }

    /// The other connections are on the same rail, so their calls need not find out for themselves.
    fn fail(&self, cause: &Error) {
        let mut state = self.state.lock();
        state.health.failed(cause.clone(), Instant::now());
        let dials: Vec<_> = state.streams.values().filter_map(|stream| stream.dial()).collect();
        drop(state);
        for dial in dials {
            if let Dial::Ended(Ok(connection)) = dial {
                connection.link().close(cause.clone());
            }
        }
    }

    /// Fails every call in `lane`, and holds nothing against the rail.
    pub(crate) fn hang_up(&self, lane: Lane) {
        let state = self.state.lock();
        let streams: Vec<_> =
            state.streams.range((lane, 0)..(lane, BULK_STREAMS)).map(|(_, stream)| stream.clone()).collect();
        drop(state);
        for stream in streams {
            stream.hung_up.notify_waiters();
            if let Some(Dial::Ended(Ok(connection))) = stream.dial() {
                connection.link().close(Error::Abandoned);
            }
        }
    }

    fn pick(&self, lane: Lane) -> Arc<Stream> {
        let streams = &mut self.state.lock().streams;
        let calls = |number| streams.get(&(lane, number)).map_or(0, Stream::calls);
        let number = match lane {
            Lane::Bulk | Lane::Relay => {
                (0..BULK_STREAMS).min_by_key(|number| calls(*number) / CALLS_PER_STREAM)
            }
            Lane::Urgent | Lane::Normal => None,
        };
        streams.entry((lane, number.unwrap_or(0))).or_default().clone()
    }

    async fn connect(
        self: &Arc<Self>,
        stream: &Stream,
        patience: Patience,
    ) -> Result<Arc<Connection>, Error> {
        let hung_up = stream.hung_up.notified();
        let mut dial = {
            let mut place = stream.dial.lock();
            match place.as_ref().map(|dial| (dial.borrow().clone(), dial)) {
                Some((Dial::Ended(Ok(connection)), _)) if connection.is_alive() => return Ok(connection),
                Some((Dial::Begun | Dial::Slow, dial)) => dial.clone(),
                _ => place.insert(self.start_dial()).clone(),
            }
        };
        let over =
            |dial: &Dial| matches!((dial, patience), (Dial::Ended(_), _) | (Dial::Slow, Patience::Short));
        let dial = tokio::select! {
            biased;
            () = hung_up => return Err(Error::Closed),
            dial = dial.wait_for(over) => dial.map_err(|_| Error::Closed)?,
        };
        match &*dial {
            Dial::Ended(outcome) => outcome.clone(),
            Dial::Begun | Dial::Slow => Err(Error::TimedOut),
        }
    }

    fn start_dial(self: &Arc<Self>) -> watch::Receiver<Dial> {
        let (progress, dial) = watch::channel(Dial::Begun);
        let path = self.clone();
        self.dialler.env.spawn(async move {
            let mut dialling = std::pin::pin!(path.dial());
            let mut outcome = Err(Error::TimedOut);
            // Counting ticks leaves out the time that a first connection spends pinning memory.
            for tick in 1..=handshake::DEADLINE.as_millis() / TICK.as_millis() {
                if let Ok(dialled) = timeout(TICK, &mut dialling).await {
                    outcome = dialled;
                    break;
                }
                if tick == SLOW_TICKS {
                    if path.has_way_round() {
                        path.fail(&Error::TimedOut);
                    } else {
                        path.state.lock().health.failed(Error::TimedOut, Instant::now());
                    }
                    progress.send_replace(Dial::Slow);
                }
            }
            path.note(&outcome);
            progress.send_replace(Dial::Ended(outcome));
        });
        dial
    }

    async fn dial(self: &Arc<Self>) -> Result<Arc<Connection>, Error> {
        let Dialler { env, driver, key, id } = &*self.dialler;
        let (link, inbox, credits) = loop {
            let (link, mut inbox) = driver.connect(self.nid).await?;
            let shown = key.lock().clone();
            match handshake::connect(env, &shown, *id, &*link, &mut *inbox).await {
                Err(refusal @ (Error::WrongKey | Error::Revoked)) => {
                    let successor = env.blocking(move || shown.successor()).await.ok_or(refusal)?;
                    *key.lock() = successor;
                }
                credits => break (link, inbox, credits?),
            }
        };
        let path = Arc::downgrade(self);
        let on_silence = move || path.upgrade().map_or(Patience::Long, |path| path.on_silence());
        Ok(Arc::new(Connection::start(env, link, inbox, credits, Box::new(on_silence))))
    }

    fn note(&self, dialled: &Result<Arc<Connection>, Error>) {
        let mut state = self.state.lock();
        let now = Instant::now();
        match dialled {
            Ok(connection) => {
                state.numa_node = connection.link().numa_node();
                if state.health.worked(now).is_some_and(|outage| outage.logged) {
                    tracing::info!("{} works again, and traffic returns to it", self.nid);
                }
                // Its one purpose is served, and so its connection may go.
                state.probe = Stream::default();
            }
            Err(cause) => state.health.failed(cause.clone(), now),
        }
    }

    /// Dials in the background, at no cost to any call, if the path is down and its pause is over, or
    /// if it seems up and is in `doubt`.
    pub(crate) fn probe(self: &Arc<Self>, doubt: bool) {
        let mut state = self.state.lock();
        let down = state.health.outage.is_some();
        if (down || doubt)
            && !matches!(state.probe.dial(), Some(Dial::Begun | Dial::Slow))
            && (!down || state.health.probe(Instant::now()))
        {
            state.probe = Stream { dial: Mutex::new(Some(self.start_dial())), hung_up: Notify::new() };
        }
    }

    /// Logs, once for each outage, that a call took the path `instead`.
    pub(crate) fn log_detour(&self, instead: Nid) {
        if let Some(outage) = self.state.lock().health.outage.as_mut().filter(|outage| !outage.logged) {
            outage.logged = true;
            tracing::warn!("{} is down ({}); using {instead}", self.nid, outage.cause);
        }
    }
}
