//! Calling any server, over whichever of its NIDs serves best.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use bytes::Bytes;
use rustix_futex_sync::Mutex;
use sheen_hw::{Bulk, Env, topology};

use crate::connection::Patience;
use crate::driver::Driver;
use crate::packet::Kind;
use crate::path::{Dialler, Path};
use crate::rails::{self, Route};
use crate::{Error, Failure, Keyring, MAX_BULK, MAX_REQUEST, Network, Nid};

/// Traffic in different lanes shares neither a connection nor credits, so cannot queue behind each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Lane {
    /// Leases, heartbeats and whatever other requests wait for.
    Urgent,
    /// Requests that may take long.
    Normal,
    /// File data.
    Bulk,
    /// File data that a server passes on, and that calls in the `Bulk` lane may be waiting for.
    Relay,
}

/// Which networks a caller may use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Networks {
    /// RDMA where it works, and else TCP.
    Any,
    /// Never TCP.
    RdmaOnly,
}

impl Networks {
    /// The meaning of the setting `rdma_only`.
    pub fn from_rdma_only(rdma_only: bool) -> Self {
        if rdma_only { Self::RdmaOnly } else { Self::Any }
    }
}

/// One process's outgoing connections.
pub struct Net {
    dialler: Arc<Dialler>,
    networks: Networks,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    paths: BTreeMap<Nid, Arc<Path>>,
    /// By their NIDs.
    peers: BTreeMap<Vec<Nid>, Arc<Peer>>,
}

struct Peer {
    /// Those that may be used.
    paths: Vec<Arc<Path>>,
    turn: AtomicUsize,
    fallen_back: AtomicBool,
}

impl Net {
    /// Connects through `driver`, proving `key`. If that is refused and its file holds another by then, it takes that.
    pub fn new(env: Env, driver: Arc<dyn Driver>, key: Keyring, networks: Networks) -> Self {
        Self {
            dialler: Arc::new(Dialler { id: env.random(), env, driver, key: Mutex::new(key) }),
            networks,
            state: Mutex::default(),
        }
    }

    /// Sends a request to the server that listens at `nids`, and awaits its reply. If one NID fails
    /// it takes the next, so the request may be executed more than once, or after an error not at all.
    ///
    /// The server may transfer to or from `bulk`, which is back in place when the call returns.
    pub async fn call(
        &self,
        nids: &[Nid],
        lane: Lane,
        body: &[u8],
        bulk: &mut Option<Bulk>,
    ) -> Result<Bytes, Failure> {
        self.call_until(nids, lane, body, bulk, std::future::pending()).await
    }

    /// As [`Net::call`], but it fails once `give_up` completes. To get `bulk` back from a server that
    /// has stopped, it then closes the lane's connections.
    pub async fn call_until(
        &self,
        nids: &[Nid],
        lane: Lane,
        body: &[u8],
        bulk: &mut Option<Bulk>,
        give_up: impl Future<Output = ()>,
    ) -> Result<Bytes, Failure> {
        self.dialler.driver.overhear(nids, body, bulk.as_ref());
        self.send(nids, lane, Kind::Request, body, bulk, give_up).await
    }

    pub(crate) async fn send(
        &self,
        nids: &[Nid],
        lane: Lane,
        kind: Kind,
        body: &[u8],
        bulk: &mut Option<Bulk>,
        give_up: impl Future<Output = ()>,
    ) -> Result<Bytes, Failure> {
        let refuse = |cause: Error| Failure(nids.iter().map(|nid| (*nid, cause.clone())).collect());
        if body.len() > MAX_REQUEST || bulk.as_ref().is_some_and(|bulk| bulk.len() > MAX_BULK) {
            return Err(refuse(Error::TooLarge));
        }
        let peer = self.peer(nids);
        let lends = bulk.is_some();
        let mut give_up = std::pin::pin!(give_up);
        let mut untried: Vec<_> = peer.paths.iter().collect();
        let mut failures = Vec::new();
        while let Some((path, patience)) = peer.choose(&mut untried) {
            let mut call = std::pin::pin!(path.call(lane, kind, body, bulk, patience));
            let outcome = tokio::select! {
                biased;
                outcome = &mut call => outcome,
                () = &mut give_up => {
                    if lends {
                        path.hang_up(lane);
                        let _ = call.await;
                    }
                    return Err(Failure(vec![(path.nid, Error::Abandoned)]));
                }
            };
            match outcome {
                Ok(reply) => {
                    peer.answered_over(path.nid);
                    return Ok(reply);
                }
                Err(cause) => failures.push((path.nid, cause)),
            }
            // A passing fault, such as one connection that the server closed, is no reason to leave RDMA.
            if matches!(failures.last(), Some((_, Error::Closed | Error::Abandoned | Error::NoMemory(_))))
                && !path.candidate().down
            {
                break;
            }
        }
        Err(if failures.is_empty() { refuse(Error::TcpForbidden) } else { Failure(failures) })
    }

    /// Closes every connection of `lane`, which frees the buffers that calls that were dropped have lent.
    pub fn hang_up(&self, lane: Lane) {
        let paths: Vec<_> = self.state.lock().paths.values().cloned().collect();
        paths.iter().for_each(|path| path.hang_up(lane));
    }

    /// How calls to the server at `nids` have fared.
    pub fn route(&self, nids: &[Nid]) -> Route {
        let paths: Vec<_> = nids.iter().map(|nid| self.path(&mut self.state.lock(), *nid)).collect();
        Route { paths: paths.iter().map(|path| path.report()).collect() }
    }

    /// Tries those of `nids` again that are down, in the background, as the next call would.
    pub fn probe(&self, nids: &[Nid]) {
        let paths: Vec<_> = nids.iter().filter_map(|nid| self.state.lock().paths.get(nid).cloned()).collect();
        paths.iter().for_each(|path| path.probe(false));
    }

    fn path(&self, state: &mut State, nid: Nid) -> Arc<Path> {
        state.paths.entry(nid).or_insert_with(|| Path::new(nid, self.dialler.clone())).clone()
    }

    fn peer(&self, nids: &[Nid]) -> Arc<Peer> {
        let mut state = self.state.lock();
        if let Some(peer) = state.peers.get(nids) {
            return peer.clone();
        }
        let allowed =
            nids.iter().filter(|nid| self.networks == Networks::Any || nid.network == Network::O2ib);
        let paths: Vec<_> = allowed.map(|nid| self.path(&mut state, *nid)).collect();
        paths.iter().for_each(|path| path.meet(&paths));
        // So that clients which each send little do not all start on the same rail.
        let turn = AtomicUsize::new(self.dialler.env.random::<u8>().into());
        let peer = Arc::new(Peer { paths, turn, fallen_back: AtomicBool::new(false) });
        state.peers.insert(nids.to_vec(), peer.clone());
        peer
    }
}

impl Peer {
    /// Takes the best path out of `untried`.
    fn choose<'a>(&self, untried: &mut Vec<&'a Arc<Path>>) -> Option<(&'a Arc<Path>, Patience)> {
        if untried.len() < 2 {
            return untried.pop().map(|path| (path, Patience::Long));
        }
        let mut candidates: Vec<_> = untried.iter().map(|path| path.candidate()).collect();
        let here = candidates
            .iter()
            .any(|candidate| candidate.numa_node.is_some())
            .then(topology::current_node)
            .flatten();
        let best = rails::choose(&candidates, here, self.turn.fetch_add(1, Ordering::Relaxed))?;
        let chosen = candidates.remove(best);
        let path = untried.remove(best);
        untried.iter().for_each(|path| path.probe(false));
        let last_hope = !chosen.down && candidates.iter().all(|other| other.down);
        Some((path, if last_hope { Patience::Long } else { Patience::Short }))
    }

    fn answered_over(&self, nid: Nid) {
        if self.paths.len() < 2 {
            return;
        }
        self.paths.iter().filter(|path| path.nid != nid).for_each(|path| path.log_detour(nid));
        let mut rdma = self.paths.iter().filter(|path| path.nid.network == Network::O2ib).peekable();
        let fallback = nid.network == Network::Tcp && rdma.peek().is_some();
        // A straggler may still come in over TCP after RDMA is back.
        if fallback && rdma.any(|path| !path.candidate().down) {
            return;
        }
        if !self.fallen_back.swap(fallback, Ordering::Relaxed) && fallback {
            tracing::warn!("falling back to TCP, at {nid}: no RDMA rail reaches that server");
        }
    }
}
