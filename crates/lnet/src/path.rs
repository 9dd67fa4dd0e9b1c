//! The connections to one NID. They are made when first needed, and again after they fail.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;
use sheen_hw::topology::NumaNode;
use sheen_hw::{Bulk, Env};
use tokio::sync::watch;
use tokio::time::{Instant, timeout};

use crate::connection::{Connection, Patience, TICK};
use crate::driver::Driver;
use crate::packet::Kind;
use crate::rails::{Candidate, Health, PathReport};
use crate::{Error, Key, Lane, Nid, Role, handshake};

/// The most bulk connections to one NID.
const BULK_STREAMS: usize = 4;
/// A further bulk connection is used when each one before it has this many calls.
const CALLS_PER_STREAM: usize = 16;
/// After this many ticks of dialling, calls that have another way take it.
const SLOW_TICKS: u128 = 4;

/// What it takes to make a connection.
pub(crate) struct Dialler {
    pub(crate) env: Env,
    pub(crate) driver: Arc<dyn Driver>,
    pub(crate) role: Role,
    pub(crate) key: Key,
}

pub(crate) struct Path {
    pub(crate) nid: Nid,
    dialler: Arc<Dialler>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    streams: BTreeMap<(Lane, usize), Arc<Stream>>,
    probe: Stream,
    health: Health,
    numa_node: Option<NumaNode>,
    requests: u64,
    bulk_bytes: u64,
}

/// The place for a connection. Each call in progress holds a reference.
#[derive(Default)]
struct Stream(Mutex<Option<watch::Receiver<Dial>>>);

/// An attempt to connect. It runs to its end even if all who wait for it give up.
#[derive(Clone)]
enum Dial {
    Begun,
    Slow,
    Ended(Result<Arc<Connection>, Error>),
}

impl Stream {
    fn dial(&self) -> Option<Dial> {
        self.0.lock().as_ref().map(|dial| dial.borrow().clone())
    }

    fn calls(self: &Arc<Self>) -> usize {
        Arc::strong_count(self) - 1
    }
}

impl Path {
    pub(crate) fn new(nid: Nid, dialler: Arc<Dialler>) -> Arc<Self> {
        Arc::new(Self { nid, dialler, state: Mutex::default() })
    }

    pub(crate) fn candidate(&self) -> Candidate {
        let state = self.state.lock();
        let calls = state
            .streams
            .iter()
            .filter(|((lane, _), _)| *lane == Lane::Bulk)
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
        (lane, kind): (Lane, Kind),
        body: &[u8],
        bulk: &mut Option<Bulk>,
        patience: Patience,
    ) -> Result<Bytes, Error> {
        let stream = self.pick(lane);
        let connection = self.connect(&stream, patience).await?;
        let outcome = connection.call(kind, body, bulk, patience).await;
        match &outcome {
            Ok(_) => {
                let mut state = self.state.lock();
                state.requests += 1;
                state.bulk_bytes += bulk.as_ref().map_or(0, |bulk| bulk.len() as u64);
            }
            // The server hung up, so the rail works. Whether the server does, the next dial shows.
            Err(Error::Closed) => {}
            Err(cause) => self.fail(cause),
        }
        outcome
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

    fn pick(&self, lane: Lane) -> Arc<Stream> {
        let streams = &mut self.state.lock().streams;
        let calls = |number| streams.get(&(lane, number)).map_or(0, Stream::calls);
        let number = match lane {
            Lane::Bulk => (0..BULK_STREAMS).min_by_key(|number| calls(*number) / CALLS_PER_STREAM),
            Lane::Urgent | Lane::Normal => None,
        };
        streams.entry((lane, number.unwrap_or(0))).or_default().clone()
    }

    async fn connect(
        self: &Arc<Self>,
        stream: &Stream,
        patience: Patience,
    ) -> Result<Arc<Connection>, Error> {
        let mut dial = {
            let mut place = stream.0.lock();
            match place.as_ref().map(|dial| (dial.borrow().clone(), dial)) {
                Some((Dial::Ended(Ok(connection)), _)) if connection.is_alive() => return Ok(connection),
                Some((Dial::Begun | Dial::Slow, dial)) => dial.clone(),
                _ => place.insert(self.start_dial()).clone(),
            }
        };
        let over =
            |dial: &Dial| matches!((dial, patience), (Dial::Ended(_), _) | (Dial::Slow, Patience::Short));
        match &*dial.wait_for(over).await.map_err(|_| Error::Closed)? {
            Dial::Ended(outcome) => outcome.clone(),
            Dial::Begun | Dial::Slow => Err(Error::TimedOut),
        }
    }

    fn start_dial(self: &Arc<Self>) -> watch::Receiver<Dial> {
        let ((progress, dial), path) = (watch::channel(Dial::Begun), self.clone());
        self.dialler.env.spawn(async move {
            let (mut dialling, mut outcome) = (std::pin::pin!(path.dial()), Err(Error::TimedOut));
            // Counting ticks leaves out the time that a first connection spends pinning memory.
            for tick in 1..=handshake::DEADLINE.as_millis() / TICK.as_millis() {
                if let Ok(dialled) = timeout(TICK, &mut dialling).await {
                    outcome = dialled;
                    break;
                }
                if tick == SLOW_TICKS {
                    path.state.lock().health.failed(Error::TimedOut, Instant::now());
                    progress.send_replace(Dial::Slow);
                }
            }
            path.note(&outcome);
            progress.send_replace(Dial::Ended(outcome));
        });
        dial
    }

    async fn dial(&self) -> Result<Arc<Connection>, Error> {
        let Dialler { env, driver, role, key } = &*self.dialler;
        let (link, mut inbox) = driver.connect(self.nid).await?;
        let credits = handshake::connect(env, (*role, key), &*link, &mut *inbox).await?;
        Ok(Arc::new(Connection::start(env, link, inbox, credits)))
    }

    fn note(&self, dialled: &Result<Arc<Connection>, Error>) {
        let (mut state, now) = (self.state.lock(), Instant::now());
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

    /// If the path is down and its pause is over, tries it in the background, at no cost to any call.
    pub(crate) fn probe(self: &Arc<Self>) {
        let mut state = self.state.lock();
        if state.health.outage.is_some()
            && !matches!(state.probe.dial(), Some(Dial::Begun | Dial::Slow))
            && state.health.probe(Instant::now())
        {
            state.probe = Stream(Mutex::new(Some(self.start_dial())));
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
