//! The NFS clients, and the state that each holds. Dropping a peer closes its files, which frees its locks.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use rustix_futex_sync::Mutex;
use sheen_client::Fid;
use sheen_client::gateway::FileExt;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::Instant;

use crate::Server;
use crate::layouts::Grant;
use crate::locks::Locker;
use crate::opens::Open;
use crate::protocol::{Result, Status};
use crate::seals::{Other, StateId, Use};
use crate::server::LEASE;
use crate::slots::{Session, SessionId};
use crate::xdr::Writer;

pub(crate) const MAX_PEERS: usize = 16_384;
pub(crate) const MAX_SESSIONS: usize = 16_384;
pub(crate) const MAX_SESSIONS_OF_ONE: usize = 16;
/// The opens, lock owners and layouts of all clients, and of one.
pub(crate) const MAX_STATEIDS: usize = 1 << 20;
const MAX_STATEIDS_OF_ONE: usize = 1 << 18;
const MAX_WATCHES: usize = 256;

#[derive(Default)]
pub(crate) struct Peers {
    by_id: BTreeMap<u64, Arc<Peer>>,
    /// By the client's name, and whether a session has confirmed it.
    by_name: BTreeMap<(Vec<u8>, bool), u64>,
    /// An id starts with that of its client.
    pub(crate) sessions: BTreeMap<SessionId, Arc<Session>>,
}

pub(crate) struct Peer {
    pub(crate) id: u64,
    pub(crate) name: Vec<u8>,
    /// It changes when the client restarts.
    pub(crate) verifier: u64,
    pub(crate) uid: u32,
    renewed: Mutex<Instant>,
    pub(crate) state: Mutex<State>,
    /// How many more locks may be watched for it.
    pub(crate) watches: Arc<Semaphore>,
}

#[derive(Default)]
pub(crate) struct State {
    /// The number of the last CREATE_SESSION, and its result.
    pub(crate) created: (u32, Option<Vec<u8>>),
    pub(crate) has_reclaimed: bool,
    entries: BTreeMap<Other, Entry>,
    by_key: BTreeMap<Key, Other>,
}

/// What a stateid stands for.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Key(pub(crate) Fid, pub(crate) Owner);

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Owner {
    Layout,
    Open(Vec<u8>),
    /// With the open that it locks through.
    Lock(Other, Vec<u8>),
}

pub(crate) struct Entry {
    pub(crate) key: Key,
    /// Its seqid is 0 until the client has been given it.
    pub(crate) stateid: StateId,
    pub(crate) held: Held,
    _place: OwnedSemaphorePermit,
}

pub(crate) enum Held {
    Open(Open),
    Lock(Arc<Locker>),
    Layout(Grant),
}

impl Entry {
    /// The stateid after a change.
    pub(crate) fn advance(&mut self) -> StateId {
        self.stateid.seqid = self.stateid.seqid.checked_add(1).unwrap_or(1);
        self.stateid
    }
}

impl State {
    /// A client's first session confirms it.
    pub(crate) fn is_confirmed(&self) -> bool {
        self.created.1.is_some()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub(crate) fn entries(&mut self) -> impl Iterator<Item = &mut Entry> {
        self.entries.values_mut()
    }

    pub(crate) fn of_file(&self, fid: Fid) -> impl Iterator<Item = &Entry> {
        self.by_key
            .range(Key(fid, Owner::Layout)..)
            .take_while(move |(key, _)| key.0 == fid)
            .map(|(_, other)| &self.entries[other])
    }

    pub(crate) fn get(&mut self, other: Other) -> Option<&mut Entry> {
        self.entries.get_mut(&other)
    }

    pub(crate) fn keyed(&mut self, key: &Key) -> Option<&mut Entry> {
        self.entries.get_mut(self.by_key.get(key)?)
    }

    /// What a stateid names, if it is the latest and, with a `fid`, of that file.
    pub(crate) fn named(&mut self, stateid: StateId, fid: Option<Fid>) -> Result<&mut Entry> {
        let entry = self
            .get(stateid.other)
            .filter(|entry| fid.is_none_or(|fid| fid == entry.key.0))
            .ok_or(Status::BadStateid)?;
        match stateid.seqid.wrapping_sub(entry.stateid.seqid).cast_signed() {
            _ if stateid.seqid == 0 => Ok(entry),
            0 => Ok(entry),
            1.. => Err(Status::BadStateid),
            _ => Err(Status::OldStateid),
        }
    }

    /// The key must be new.
    pub(crate) fn add(&mut self, server: &Server, key: Key, held: Held) -> Result<&mut Entry> {
        Status::Nospc.unless(self.entries.len() < MAX_STATEIDS_OF_ONE)?;
        let _place = server.stateids.clone().try_acquire_owned().map_err(|_| Status::Nospc)?;
        let purpose = if key.1 == Owner::Layout { Use::Layout } else { Use::Io };
        let mut fresh = std::iter::repeat_with(|| server.seals.other(purpose, key.0, server.env.random()));
        let other = fresh.find(|other| !self.entries.contains_key(other)).expect("it never ends");
        self.by_key.insert(key.clone(), other);
        Ok(self.entries.entry(other).or_insert(Entry {
            key,
            stateid: StateId { seqid: 0, other },
            held,
            _place,
        }))
    }

    pub(crate) fn remove(&mut self, other: Other) -> Option<Held> {
        let Entry { key, held, .. } = self.entries.remove(&other)?;
        self.by_key.remove(&key);
        Some(held)
    }
}

impl Peer {
    pub(crate) fn new(id: u64, name: Vec<u8>, verifier: u64, uid: u32) -> Arc<Self> {
        let renewed = Mutex::new(Instant::now());
        let watches = Arc::new(Semaphore::new(MAX_WATCHES));
        Arc::new(Self { id, name, verifier, uid, renewed, state: Mutex::default(), watches })
    }

    /// A number for something that this client has named. It is the same after the gateway has restarted.
    pub(crate) fn name_for(&self, thing: &[u8]) -> u64 {
        let name = Writer::default().u64(self.verifier).opaque(&self.name).opaque(thing).to_vec();
        u64::from_be_bytes(*blake3::hash(&name).as_bytes().first_chunk().expect("32 bytes"))
    }

    pub(crate) fn renew(&self) {
        *self.renewed.lock() = Instant::now();
    }

    pub(crate) fn holds_locks(&self) -> bool {
        self.state
            .lock()
            .entries()
            .any(|entry| matches!(&entry.held, Held::Lock(locker) if locker.holds_any()))
    }

    /// Whether Sheen has evicted a session that it has files open in.
    fn has_lost_files(&self) -> bool {
        self.state.lock().entries().any(|entry| match &entry.held {
            Held::Open(open) => open.file.check_session().is_err(),
            Held::Lock(locker) => locker.file.check_session().is_err(),
            Held::Layout(_) => false,
        })
    }
}

impl Peers {
    pub(crate) fn all(&self) -> impl ExactSizeIterator<Item = &Arc<Peer>> {
        self.by_id.values()
    }

    pub(crate) fn with_id(&self, id: u64) -> Result<Arc<Peer>> {
        self.by_id.get(&id).cloned().ok_or(Status::StaleClientid)
    }

    pub(crate) fn with_name(&self, name: &[u8], confirmed: bool) -> Option<Arc<Peer>> {
        self.by_id.get(self.by_name.get(&(name.to_vec(), confirmed))?).cloned()
    }

    pub(crate) fn session(&self, id: SessionId) -> Result<Arc<Session>> {
        self.sessions.get(&id).cloned().ok_or(Status::Badsession)
    }

    pub(crate) fn sessions_of(&self, peer: u64) -> impl Iterator<Item = &Arc<Session>> {
        let bound = |low: u64| (u128::from(peer) << 64 | u128::from(low)).to_be_bytes();
        self.sessions.range(bound(0)..=bound(u64::MAX)).map(|(_, session)| session)
    }

    /// Whether a client has a session, an open, a lock or a layout.
    pub(crate) fn has_state(&self, peer: &Peer) -> bool {
        self.sessions_of(peer.id).next().is_some() || !peer.state.lock().is_empty()
    }

    /// Enters or confirms a client, in the place of any other of its name.
    pub(crate) fn enter(&mut self, peer: &Arc<Peer>, confirmed: bool) {
        self.unname(peer);
        if let Some(other) = self.with_name(&peer.name, confirmed) {
            self.remove(&other);
        }
        self.by_name.insert((peer.name.clone(), confirmed), peer.id);
        self.by_id.insert(peer.id, peer.clone());
    }

    fn unname(&mut self, peer: &Peer) {
        let names = (peer.name.clone(), false)..=(peer.name.clone(), true);
        self.by_name.extract_if(names, |_, id| *id == peer.id).count();
    }

    pub(crate) fn remove(&mut self, peer: &Peer) {
        self.unname(peer);
        self.by_id.remove(&peer.id);
        let ids: Vec<_> = self.sessions_of(peer.id).map(|session| session.id).collect();
        ids.iter().for_each(|id| drop(self.sessions.remove(id)));
    }

    /// Drops the clients whose lease has ended or whose files are lost, and returns the others.
    pub(crate) fn sweep(&mut self, stalled: Duration) -> Vec<Arc<Peer>> {
        let mut living: Vec<_> = self.all().cloned().collect();
        living.retain(|peer| {
            *peer.renewed.lock() += stalled;
            let silent = peer.renewed.lock().elapsed() > LEASE
                && !self.sessions_of(peer.id).any(|session| session.is_busy());
            let cause = if silent {
                Some("it has not renewed its lease")
            } else {
                peer.has_lost_files().then_some("this gateway was evicted")
            };
            if let Some(cause) = cause {
                if !peer.state.lock().is_empty() {
                    tracing::warn!(
                        "the NFS client \"{}\" has lost its open files: {cause}",
                        peer.name.escape_ascii()
                    );
                }
                self.remove(peer);
            }
            cause.is_none()
        });
        living
    }
}
