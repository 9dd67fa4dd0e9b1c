//! One replica of an OST, and its part in the chain.
//!
//! Each version of the chain is a `term`. Its `head` decides on every operation and passes it down
//! over a `link` to the next `peer`. A term starts with `reconcile`; `resync` brings a replica back,
//! and `scrub` repairs one. While the map has only one replica of an OST, that needs no lease and
//! stays in one term. No other can enter the chain but through it.
//!
//! No operation is ever cancelled. When a term ends, every wait in it fails instead.

mod copy;
mod head;
mod link;
mod peer;
mod range_locks;
mod reconcile;
mod resync;
mod scrub;
mod term;

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::rc::Rc;
use std::time::Duration;

pub(crate) use peer::Peer;
use sheen_cluster::{ServerContext, Validity};
use sheen_lnet::Lane;
use sheen_proto::map::{Chain, ClusterMap, DeviceId};
use sheen_proto::mgs::{self, CHAIN_LEASE};
use sheen_proto::status::Health;
use sheen_proto::{Error, Fid, ReplicaIndex, Result, Target};
pub(crate) use term::{Need, Term};
use tokio::sync::{Notify, RwLock, watch};
use tokio::time::{Instant, sleep_until, timeout};

use crate::Buffers;
use crate::store::{Store, Version};
use crate::transfer::Shares;

const RENEW_INTERVAL: Duration = Duration::from_millis(400);
/// A member of the chain that is refused a lease asks again this soon.
const RENEW_RETRY: Duration = Duration::from_millis(50);
/// How long a request waits for the replica to be fit for it. The sender then tries again.
const PATIENCE: Duration = Duration::from_millis(500);

/// What outlasts a term.
pub(crate) struct Site {
    node: ServerContext,
    device: DeviceId,
    /// Whether the current term has no other replica, in sync or not.
    alone: Cell<bool>,
    pub(crate) store: Store,
    buffers: Buffers,
    pub(crate) shares: Shares,
    /// Shared by each operation while it changes the store.
    busy: RwLock<()>,
    running: RefCell<BTreeSet<Version>>,
    /// Signalled when one of those ends.
    ran: Notify,
    /// The newest map that a head has acted on.
    needed_map: Cell<u64>,
    /// When this head last brought each replica back, and how long it had it wait first.
    rejoined: RefCell<BTreeMap<ReplicaIndex, (Instant, Duration)>>,
}

pub(crate) struct Ost {
    pub(crate) site: Rc<Site>,
    term: watch::Sender<Rc<Term>>,
}

/// Whether the OST can do without `device`, or has already. A replica that is still joining is no copy.
pub(crate) fn has_others(node: &ServerContext, device: DeviceId) -> bool {
    let map = node.cluster.map();
    map.targets
        .get(&device.target)
        .is_some_and(|chain| chain.settled().any(|(other, _)| other != device.replica))
}

impl Site {
    pub(crate) fn is_alone(&self) -> bool {
        self.alone.get()
    }

    fn end_run(&self, version: Version) {
        self.running.borrow_mut().remove(&version);
        self.ran.notify_waiters();
    }

    /// A replica that cannot follow must stop, so that the chain goes on without it.
    pub(crate) fn give_up(&self, cause: Error) -> Error {
        if self.is_alone() {
            return cause;
        }
        self.store.fail(cause);
        Error::NotReady
    }

    /// The same for a read, which changes nothing. An only copy goes on with the rest, also while another joins it.
    fn unreadable(&self, cause: Error) -> Error {
        if has_others(&self.node, self.device) { self.give_up(cause) } else { cause }
    }

    /// After a read of `object`, checks that nothing can have been dropped from its snapshot.
    pub(crate) fn check_kept(&self, object: Fid) -> Result<()> {
        match object.snapshot().map(|snapshot| (snapshot, self.node.cluster.map())) {
            Some((snapshot, map)) if map.snapshots.is_deleted(snapshot) => Err(Error::Stale),
            Some((_, map)) if map.version < self.needed_map.get() => Err(Error::NotReady),
            _ => Ok(()),
        }
    }

    async fn follow_snapshots(&self) -> Infallible {
        let mut version = 0;
        loop {
            let map = self.node.cluster.map_where(|map| map.version > version).await;
            version = map.version;
            self.store.set_snapshots(map.snapshots.clone());
        }
    }

    /// The chain, unless this device has lost its place in it.
    fn chain<'a>(&self, map: &'a ClusterMap) -> Option<&'a Chain> {
        map.place_of(&self.device).and(map.targets.get(&self.device.target))
    }
}

impl Ost {
    /// The device must have been registered.
    pub(crate) fn new(node: &ServerContext, device: DeviceId, store: Store, buffers: Buffers) -> Self {
        let shares = Shares::new(&buffers);
        let site = Rc::new(Site {
            node: node.clone(),
            device,
            alone: Default::default(),
            store,
            buffers,
            shares,
            busy: Default::default(),
            running: Default::default(),
            ran: Default::default(),
            needed_map: Default::default(),
            rejoined: Default::default(),
        });
        let term = Term::begin(site.clone(), site.chain(&node.cluster.map()).cloned().unwrap_or_default());
        Self { site, term: watch::Sender::new(term) }
    }

    fn current(&self) -> Rc<Term> {
        self.term.borrow().clone()
    }

    /// Follows the map.
    pub(crate) async fn run(&self) -> Infallible {
        tokio::join!(biased; self.site.follow_snapshots(), self.follow_chain()).0
    }

    async fn follow_chain(&self) -> Infallible {
        let site = &self.site;
        loop {
            let term = self.current();
            let ends_it = |chain: &Chain| {
                chain.version > term.chain.version && (chain.replicas.len() > 1 || !term.is_alone())
            };
            let newer = site.node.cluster.map_where(|map| site.chain(map).is_some_and(ends_it));
            let map = tokio::select! {
                biased;
                map = newer => map,
                never = self.renew(&term), if !term.is_alone() => match never {},
            };
            term.end();
            self.term.send_replace(Term::begin(site.clone(), site.chain(&map).cloned().unwrap_or_default()));
        }
    }

    pub(crate) fn end(&self) {
        self.current().end();
    }

    /// Ends the last term, and lets the others go on without waiting for its lease. [`Ost::run`] must have been dropped.
    pub(crate) async fn part(&self) {
        let term = self.current();
        term.end();
        if term.is_member() && term.chain.in_sync().count() > 1 {
            let request = mgs::Part { device: self.site.device, version: term.chain.version };
            let _ = timeout(PATIENCE, self.site.node.cluster.call(Target::Mgt, Lane::Urgent, &request)).await;
        }
    }

    async fn renew(&self, term: &Term) -> Infallible {
        let Site { node, device, store, .. } = &*self.site;
        loop {
            let asked = Instant::now();
            let lease = Validity::from_now(&node.env, CHAIN_LEASE);
            let version = term.chain.version;
            let request = mgs::Renew { device: *device, version, reconciled: store.floor().term == version };
            // Silence has the MGS drop this replica, unless it is the last.
            let hung = store.watchdog().is_hung();
            if !hung && node.cluster.call(Target::Mgt, Lane::Urgent, &request).await == Ok(true) {
                term.hold(lease);
            } else if !hung && term.is_member() {
                sleep_until(asked + RENEW_RETRY).await;
                continue;
            }
            sleep_until(asked + RENEW_INTERVAL).await;
            store.watchdog().tick(RENEW_INTERVAL);
        }
    }

    /// The current term, once this replica is fit for `need` in it.
    pub(crate) async fn serving(&self, need: Need) -> Result<Rc<Term>> {
        let fit = async {
            loop {
                let term = self.current();
                match term.until(|| term.is_fit() || !term.may_serve(need)).await {
                    Ok(()) => return term.may_serve(need).then_some(term),
                    Err(_) if Rc::ptr_eq(&term, &self.current()) => return None,
                    Err(_) => {}
                }
            }
        };
        timeout(PATIENCE, fit).await.ok().flatten().ok_or(Error::NotReady)
    }

    /// The term of that version, if it is or soon becomes the current one.
    async fn term(&self, version: u64) -> Result<Rc<Term>> {
        if self.current().chain.version < version {
            let _ =
                timeout(PATIENCE, self.term.subscribe().wait_for(|term| term.chain.version >= version)).await;
        }
        Some(self.current())
            .filter(|term| term.chain.version == version && !term.is_alone())
            .ok_or(Error::NotReady)
    }

    pub(crate) fn health(&self) -> Result<Health> {
        let mut health = self.site.store.health()?;
        let term = self.current();
        health.role = term.role();
        health.condition = term.condition();
        health.newest_term = self.site.store.tail().newest.term;
        health.counters.insert("min_replicas".into(), self.site.node.limits.min_replicas as u64);
        Ok(health)
    }
}
