//! One version of the chain, as one replica sees it.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use sheen_cluster::{Numbers, Validity};
use sheen_proto::map::Chain;
use sheen_proto::status::{Condition, Role};
use sheen_proto::{Error, ReplicaIndex, Result, SessionId};
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use super::Site;
use super::link::Link;
use super::range_locks::RangeLocks;
use crate::store::Version;

/// Which replicas can answer a request.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Need {
    /// The head, while the chain has as many replicas as a write needs.
    Redundancy,
    Head,
    Any,
}

pub(crate) struct Term {
    pub(super) site: Rc<Site>,
    pub(super) chain: Chain,
    /// Counted from the head, if this replica is in the chain.
    position: Option<usize>,
    /// To each replica that comes after this one.
    pub(super) links: BTreeMap<ReplicaIndex, Rc<Link>>,
    /// To the replica that is being resynced, once it takes live writes.
    pub(super) joiner: RefCell<Option<Rc<Link>>>,
    /// How far that resync has got, in percent.
    pub(super) progress: Cell<Option<u8>>,
    pub(super) range_locks: RangeLocks,
    /// Numbers the writes that no client has asked for.
    pub(super) own_writes: Arc<Numbers>,
    /// The head's last number, and those that are not settled.
    pub(super) last_number: Cell<u64>,
    pub(super) open: RefCell<BTreeSet<u64>>,
    lease: Cell<Option<Validity>>,
    /// What a replica that is alone has in place of a lease and a floor in this term.
    reconciled_alone: Cell<bool>,
    pub(super) ended: CancellationToken,
    /// Signalled when the lease is renewed, the floor rises or the term ends.
    changed: Notify,
}

impl Term {
    pub(super) fn begin(site: Rc<Site>, chain: Chain) -> Rc<Self> {
        let position = chain.in_sync().position(|replica| replica == site.device.replica);
        let ended = CancellationToken::new();
        let after = chain.in_sync().filter(|replica| position.is_some() && *replica > site.device.replica);
        let links = after.map(|replica| (replica, Link::new(replica, &ended))).collect();
        let term = Rc::new(Self {
            own_writes: Numbers::new(SessionId(site.node.env.random())),
            site,
            chain,
            position,
            links,
            joiner: Default::default(),
            progress: Default::default(),
            range_locks: Default::default(),
            last_number: Default::default(),
            open: Default::default(),
            lease: Default::default(),
            reconciled_alone: Default::default(),
            ended,
            changed: Default::default(),
        });
        term.site.alone.set(term.is_alone());
        term.links.values().for_each(|link| term.watch(link));
        if term.is_head() {
            let own = term.clone();
            term.site.node.env.spawn_local(async move {
                if own.reconcile().await.is_ok() {
                    let _ = own.bring_back().await;
                }
            });
        }
        term
    }

    pub(super) fn end(&self) {
        self.ended.cancel();
        self.changed.notify_waiters();
    }

    pub(super) fn hold(&self, lease: Validity) {
        self.lease.set(Some(lease));
        self.changed.notify_waiters();
    }

    pub(super) fn is_alone(&self) -> bool {
        self.chain.replicas.len() == 1
    }

    pub(super) fn is_member(&self) -> bool {
        self.position.is_some()
    }

    pub(super) fn is_head(&self) -> bool {
        self.position == Some(0)
    }

    pub(super) fn may_serve(&self, need: Need) -> bool {
        match need {
            Need::Redundancy => self.is_head() && self.links.len() + 1 >= self.site.node.limits.min_replicas,
            Need::Head => self.is_head(),
            Need::Any => self.is_member(),
        }
    }

    fn has_lease(&self) -> bool {
        self.lease.get().is_some_and(|lease| lease.holds(&self.site.node.env))
    }

    /// Whether the replicas have reconciled, and no other chain can be serving.
    pub(super) fn is_fit(&self) -> bool {
        match self.is_alone() {
            true => self.reconciled_alone.get(),
            false => self.site.store.floor().term == self.chain.version && self.has_lease(),
        }
    }

    /// Settles all that earlier terms have left.
    pub(super) fn finish_reconciling(&self) {
        let floor = Version { term: self.chain.version, number: 0 };
        if self.is_alone() {
            self.site.store.settle_if_used(floor);
            self.reconciled_alone.set(true);
        }
        self.settle(floor);
    }

    pub(super) fn check_alive(&self) -> Result<()> {
        if self.ended.is_cancelled() { Err(Error::NotReady) } else { Ok(()) }
    }

    /// Waits for a change of the lease or the floor that makes `done` true.
    pub(super) async fn until(&self, done: impl Fn() -> bool) -> Result<()> {
        loop {
            let changed = pin!(self.changed.notified());
            self.check_alive()?;
            if done() {
                return Ok(());
            }
            changed.await;
        }
    }

    /// Awaits `work`, which must be safe to cancel, unless the term ends first.
    pub(super) async fn during<T>(&self, work: impl Future<Output = T>) -> Result<T> {
        self.ended.run_until_cancelled(work).await.ok_or(Error::NotReady)
    }

    pub(super) async fn pause(&self, duration: Duration) -> Result<()> {
        self.during(tokio::time::sleep(duration)).await
    }

    /// Notes that everything up to `floor` is settled. A head passes that on.
    pub(super) fn settle(&self, floor: Version) {
        if !self.is_alone() {
            self.site.store.settle(floor);
        }
        self.changed.notify_waiters();
        self.links.values().filter(|_| self.is_head()).for_each(|link| link.wake.notify_one());
    }

    /// Returns once what has been read, which shows operations up to `seen`, may be revealed.
    pub(crate) async fn vouch(&self, seen: Version) -> Result<()> {
        let settled = || seen <= self.site.store.floor();
        // The others hear of the floor too late to wait for it, so the reader turns to the head.
        self.until(|| settled() || !self.is_head()).await?;
        if settled() && self.is_fit() { Ok(()) } else { Err(Error::NotReady) }
    }

    pub(super) fn role(&self) -> Role {
        match self.position {
            None => Role::Joining,
            Some(0) => Role::Head,
            Some(_) if self.links.is_empty() => Role::Tail,
            Some(_) => Role::Middle,
        }
    }

    pub(super) fn condition(&self) -> Condition {
        let waiting = |cause: &str| Condition::Waiting(cause.into());
        match (self.position, self.progress.get()) {
            _ if self.site.store.watchdog().is_hung() => waiting("its device does not answer"),
            (None, Some(percent)) => Condition::Resyncing { percent },
            (None, None) => waiting("no replica that is in sync has begun to resync it"),
            _ if self.is_fit() => Condition::InSync,
            _ if self.has_lease() || self.is_alone() => waiting("the replicas are reconciling"),
            _ => waiting("it has no lease from the MGS"),
        }
    }
}
