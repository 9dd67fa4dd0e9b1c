//! Sending a request to a target, wherever it is.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use rustix_futex_sync::Mutex;
use sheen_hw::{Env, Task};
use sheen_lnet::{Bulk, Failure, Lane, Net, Nid, Route};
use sheen_proto::activity::Sender;
use sheen_proto::map::{Chain, ClusterMap};
use sheen_proto::{
    Addressee, Call, Envelope, Epoch, Error, ReplicaIndex, Result, Target, decode, encode, mgs, replica,
};
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, timeout};

use crate::routing::epochs::Epochs;
use crate::routing::view::{MgsList, View};

const FIRST_PAUSE: Duration = Duration::from_millis(2);
pub(crate) const LONGEST_PAUSE: Duration = Duration::from_millis(250);
/// An absent target is logged once a request has waited this long for it, which is longer than a failover.
const COMPLAIN_AFTER: Duration = Duration::from_secs(5);
/// How long a request waits for the MGS before it goes on with the map that it has.
const REFRESH_PATIENCE: Duration = Duration::from_secs(1);
/// Reads keep away for this long from a replica that did not answer, unless its chain changes.
const SHUN: Duration = Duration::from_secs(30);

/// Why one attempt did not reach a target.
#[derive(Clone, Debug, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it")]
pub enum Unreachable {
    #[error("{0} at {1}")]
    Network(Target, Failure),
    #[error("{0} is not ready")]
    NotReady(Target),
    #[error("{0} has not registered with the MGS")]
    Unknown(Target),
}

impl Unreachable {
    /// Whether waiting may help. It will not if the peer has another key, speaks another protocol, or is full.
    pub fn may_pass(&self) -> bool {
        use sheen_lnet::Error::{Crowded, Protocol, Version, WrongKey};
        let lasting = |cause: &_| matches!(cause, WrongKey | Crowded | Version { .. } | Protocol(_));
        !matches!(self, Self::Network(_, failure) if failure.causes().any(lasting))
    }
}

/// One process's way to every target.
pub struct Cluster {
    pub(crate) router: Arc<Router>,
    /// One for the map, one for the MGT, and one for each MDT of several members that has been called.
    watchers: Mutex<BTreeMap<Option<Target>, Task>>,
}

/// All of it that the watchers share.
pub(crate) struct Router {
    pub(crate) env: Env,
    net: Net,
    pub(crate) epochs: Epochs,
    pub(crate) sender: OnceLock<Sender>,
    pub(crate) view: watch::Sender<View>,
    /// Held while the map is fetched; it holds when the last fetch began.
    refreshing: tokio::sync::Mutex<Option<Instant>>,
    complained: Mutex<Option<Instant>>,
    /// Signalled when the MGS was not where it was looked for.
    pub(crate) missed_mgs: Notify,
    /// Whether it has been missed since it last handed out the map.
    pub(crate) lacks_mgs: AtomicBool,
    /// The targets that an attempt has failed to reach.
    missed: Mutex<BTreeSet<Target>>,
    /// With the chain's version then, and when it ends.
    shunned: Mutex<BTreeMap<(Target, ReplicaIndex), (u64, Instant)>>,
}

/// Which of an OST's replicas a read may use.
#[derive(Debug, Default)]
pub struct Spread {
    key: u64,
    ruled_out: Vec<ReplicaIndex>,
    /// The one that was asked last.
    pub asked: ReplicaIndex,
}

impl Spread {
    /// Reads with consecutive keys start with different replicas.
    pub fn new(key: u64) -> Self {
        Self { key, ..Self::default() }
    }
}

/// Where one attempt goes.
#[derive(Clone, Copy)]
pub(crate) struct Destination {
    target: Target,
    replica: ReplicaIndex,
    addressee: Addressee,
    lane: Lane,
}

impl Destination {
    /// The target as a whole, through one of its replicas.
    fn target(target: Target, replica: ReplicaIndex, lane: Lane) -> Self {
        Self { target, replica, addressee: Addressee::Target, lane }
    }

    /// The replica itself.
    pub(crate) fn replica(target: Target, replica: ReplicaIndex, lane: Lane) -> Self {
        Self { target, replica, addressee: Addressee::Replica, lane }
    }
}

/// The pauses between the attempts of one request.
struct Retry {
    count: usize,
    pause: Duration,
    since: Option<Instant>,
}

impl Retry {
    const NEW: Self = Self { count: 0, pause: FIRST_PAUSE, since: None };

    async fn wait(&mut self, router: &Router, target: Target, failure: &Unreachable) {
        if self.since.get_or_insert_with(Instant::now).elapsed() > COMPLAIN_AFTER {
            let mut complained = router.complained.lock();
            if complained.is_none_or(|when| when.elapsed() > 6 * COMPLAIN_AFTER) {
                *complained = Some(Instant::now());
                tracing::warn!("still trying: {failure}");
            }
        }
        router.miss(target);
        sleep(self.pause.mul_f32(0.5 + router.env.random::<f32>())).await;
        self.count += 1;
        self.pause = LONGEST_PAUSE.min(self.pause * 2);
        // The map is watched as soon as any target has replicas.
        if target != Target::Mgt && !router.view.borrow().has_several_endpoints(target) {
            Box::pin(router.refresh()).await;
        }
    }
}

impl Router {
    fn sender(&self) -> Sender {
        let process = self.sender.get().copied().unwrap_or_default();
        Sender { job: crate::job::current().or(process.job), ..process }
    }

    fn miss(&self, target: Target) {
        self.missed.lock().insert(target);
        if target == Target::Mgt {
            self.lacks_mgs.store(true, Ordering::Relaxed);
            self.missed_mgs.notify_one();
        }
    }

    /// Tries each address of one replica once. The inner result is the replica's own answer.
    pub(crate) async fn attempt<C: Call>(
        &self,
        Destination { target, replica, addressee, lane }: Destination,
        request: &C,
        bulk: &mut Option<Bulk>,
        give_up: impl Future<Output = ()>,
    ) -> Result<Result<C::Reply>, Unreachable> {
        let epoch = self.epochs.known();
        let nids = self.view.borrow().nids(target, replica);
        if nids.is_empty() {
            return Err(Unreachable::Unknown(target));
        }
        let body = encode(&Envelope {
            epoch,
            target,
            addressee,
            sender: self.sender(),
            request: request.in_family(),
        });
        match self.net.call_until(&nids, lane, &body, bulk, give_up).await {
            Ok(reply) => match decode::<Result<C::Reply>>(self.epochs.take_from(&reply)).flatten() {
                Err(Error::NotReady) => Err(Unreachable::NotReady(target)),
                answer => Ok(answer),
            },
            Err(failure) if failure.causes().any(|cause| *cause == sheen_lnet::Error::Revoked) => {
                Ok(Err(Error::Revoked))
            }
            Err(failure) => match failure.causes().next() {
                Some(sheen_lnet::Error::TooLarge) => Ok(Err(Error::invalid("the request is too large"))),
                Some(sheen_lnet::Error::TcpForbidden) => Ok(Err(Error::Io(format!("{target} at {failure}")))),
                _ => Err(Unreachable::Network(target, failure.clone())),
            },
        }
    }

    /// Completes once `replica` is known to have left its chain, or another member to lead its group.
    pub(crate) async fn departure(&self, target: Target, replica: ReplicaIndex) {
        if !self.view.borrow().has_several_endpoints(target) {
            return std::future::pending().await;
        }
        let _ = self.view.subscribe().wait_for(|view| view.has_left(target, replica)).await;
    }

    /// The head or the leader. While that is not known, the members take turns.
    pub(crate) fn front(&self, target: Target, turn: usize) -> ReplicaIndex {
        let view = self.view.borrow();
        let any = || {
            let endpoints = view.endpoints(target);
            turn.checked_rem(endpoints.len()).map(|at| endpoints[at])
        };
        view.front(target).or_else(any).unwrap_or_default()
    }

    async fn fetch_map(&self, turn: usize, wait: bool) -> Result<Result<()>, Unreachable> {
        let target = Target::Mgt;
        let member = self.front(Target::Mgt, turn);
        let request = mgs::Map { known_version: self.view.borrow().map.version, wait };
        let to = Destination::target(target, member, Lane::Urgent);
        let departure = self.departure(target, member);
        let answer = self.attempt(to, &request, &mut None, departure).await;
        let newer = answer.inspect_err(|_| self.miss(target))?;
        self.lacks_mgs.store(false, Ordering::Relaxed);
        Ok(newer.map(|newer| {
            newer.iter().for_each(|newer| self.epochs.hear_of_map(newer.version));
            self.view.send_if_modified(|view| {
                newer.is_some_and(|newer| view.take_map(Arc::unwrap_or_clone(newer)))
            });
        }))
    }

    async fn refresh(&self) {
        let asked = Instant::now();
        let fetch = async {
            let mut began = self.refreshing.lock().await;
            if began.is_none_or(|began| began <= asked) {
                *began = Some(Instant::now());
                let _ = self.fetch_map(self.env.random::<u8>().into(), false).await;
            }
        };
        let _ = timeout(REFRESH_PATIENCE, fetch).await;
    }

    /// Keeps a request at the MGS that the next change of the map answers.
    async fn watch_map(self: Arc<Self>) {
        for turn in 0.. {
            let mut changes = self.view.subscribe();
            if !matches!(self.fetch_map(turn, true).await, Ok(Ok(()))) {
                let _ = timeout(LONGEST_PAUSE, changes.changed()).await;
            }
        }
    }

    /// The replica for a read's attempt `turn`. The second goes to the head, since the others
    /// turn away a read that meets a write in progress.
    fn reader(&self, target: Target, spread: &Spread, turn: usize) -> Option<ReplicaIndex> {
        let view = self.view.borrow();
        let Some(chain) = view.map.targets.get(&target) else { return Some(ReplicaIndex(0)) };
        let mut usable: Vec<_> =
            chain.in_sync().filter(|replica| !spread.ruled_out.contains(replica)).collect();
        if usable.len() > 1 && turn < 2 {
            let shunned = self.shunned.lock();
            let is_shunned = |replica: &ReplicaIndex| {
                shunned
                    .get(&(target, *replica))
                    .is_some_and(|(version, ends)| *version == chain.version && Instant::now() < *ends)
            };
            if !usable.iter().all(is_shunned) {
                usable.retain(|replica| !is_shunned(replica));
            }
        }
        let place = if turn == 0 { spread.key } else { turn as u64 - 1 };
        usable.get(usize::try_from(place.checked_rem(usable.len() as u64)?).ok()?).copied()
    }
}

impl Cluster {
    /// Starts with an empty map, and contacts nobody yet.
    pub fn new(env: Env, net: Net, mgs: &MgsList) -> Self {
        let router = Router {
            env,
            net,
            epochs: Default::default(),
            sender: OnceLock::new(),
            view: watch::Sender::new(View::new(mgs)),
            refreshing: Default::default(),
            complained: Default::default(),
            missed_mgs: Default::default(),
            lacks_mgs: AtomicBool::new(false),
            missed: Default::default(),
            shunned: Default::default(),
        };
        Self { router: Arc::new(router), watchers: Mutex::default() }
    }

    /// The newest map seen.
    pub fn map(&self) -> Arc<ClusterMap> {
        self.router.view.borrow().map.clone()
    }

    /// The highest epoch heard of. The map may not have it yet.
    pub fn epoch(&self) -> Epoch {
        self.router.epochs.known().epoch
    }

    /// The highest version of the map that any server has answered under. This process may not have that map yet.
    pub fn newest_map_version(&self) -> u64 {
        self.router.epochs.map_version()
    }

    /// For a server that has read `epoch` from its own device.
    pub fn adopt(&self, epoch: Epoch) {
        self.router.epochs.prove(epoch).into_iter().for_each(|proven| self.router.epochs.adopt(proven));
    }

    /// Has every change of the map fetched from now on.
    pub fn watch_map(&self) {
        self.watch(Target::Mgt);
        self.watchers
            .lock()
            .entry(None)
            .or_insert_with(|| self.router.env.task(self.router.clone().watch_map()));
    }

    /// Waits for a map that `wanted` accepts.
    pub async fn map_where(&self, wanted: impl Fn(&ClusterMap) -> bool) -> Arc<ClusterMap> {
        self.watch_map();
        let mut views = self.router.view.subscribe();
        views.wait_for(|view| wanted(&view.map)).await.expect("the sender is in `self`").map.clone()
    }

    /// Makes sure that a failover of `target` will be noticed.
    pub(crate) fn watch(&self, target: Target) {
        if target != Target::Mgt {
            if !self.router.view.borrow().has_several_endpoints(target) {
                return;
            }
            self.watch_map();
        }
        if !matches!(target, Target::Ost(_)) {
            let watch = || self.router.env.task(self.router.clone().watch_group(target));
            self.watchers.lock().entry(Some(target)).or_insert_with(watch);
        }
    }

    /// The MGT's members, as far as this process has heard.
    pub fn mgs_members(&self) -> Chain {
        self.router.view.borrow().mgt.clone()
    }

    /// Looks for the MGS at these members from now on, unless newer ones are known.
    pub fn suggest_mgs(&self, members: Chain) {
        self.router.suggest_mgs(members);
    }

    /// Further places to [`ask`](Cluster::ask) for a member of the MGT: those in the setting `mgs` that are news.
    /// When all members get new addresses at once, only that setting knows, and not which member is at which.
    pub fn configured_mgs(&self, member: ReplicaIndex) -> Vec<ReplicaIndex> {
        self.router.view.borrow().seed_endpoints(member)
    }

    /// Asks the MGS for its map, once.
    pub(crate) async fn fetch_map(&self) -> Result<Result<Arc<ClusterMap>>, Unreachable> {
        self.watch(Target::Mgt);
        Ok(self.router.fetch_map(self.router.env.random::<u8>().into(), false).await?.map(|()| self.map()))
    }

    /// Asks the MGS for its map until it answers, or for as long as an election may take.
    pub async fn first_map(&self) -> Result<Result<Arc<ClusterMap>>, Unreachable> {
        let patience = if self.replicas(Target::Mgt).len() > 1 { 6 } else { 3 };
        let deadline = Instant::now() + Duration::from_secs(patience);
        loop {
            match self.fetch_map().await {
                Err(failure) if failure.may_pass() && Instant::now() < deadline => {
                    sleep(Duration::from_millis(10)).await
                }
                outcome => return outcome,
            }
        }
    }

    /// Brings the map up to date if the MGS answers soon. Callers that arrive together share one fetch.
    pub async fn refresh(&self) -> Arc<ClusterMap> {
        self.watch(Target::Mgt);
        self.router.refresh().await;
        self.map()
    }

    /// The map as it is now. It waits for the MGS.
    pub async fn current_map(&self) -> Arc<ClusterMap> {
        while !matches!(self.fetch_map().await, Ok(Ok(_))) {
            sleep(LONGEST_PAUSE).await;
        }
        self.map()
    }

    /// Whether there is such a target. Only the MGS can say that there is not.
    pub async fn has(&self, target: Target) -> bool {
        self.map().targets.contains_key(&target)
            || Box::pin(self.current_map()).await.targets.contains_key(&target)
    }

    /// The replicas that `target` has in the map.
    pub fn replicas(&self, target: Target) -> impl ExactSizeIterator<Item = ReplicaIndex> + use<> {
        self.router.view.borrow().replicas(target).into_iter()
    }

    /// Where a replica is served, as far as is known.
    pub fn nids(&self, target: Target, replica: ReplicaIndex) -> Vec<Nid> {
        self.router.view.borrow().nids(target, replica)
    }

    /// How calls to a replica, or else to the target's head or leader, have fared on each NID.
    pub fn route(&self, target: Target, replica: Option<ReplicaIndex>) -> Route {
        self.router.net.route(&self.nids(target, replica.unwrap_or_else(|| self.router.front(target, 0))))
    }

    /// The targets that an attempt has failed to reach since this was last called.
    pub fn take_missed(&self) -> BTreeSet<Target> {
        std::mem::take(&mut self.router.missed.lock())
    }

    /// As [`Net::probe`], for a replica's NIDs.
    pub fn probe(&self, target: Target, replica: ReplicaIndex) {
        self.router.net.probe(&self.nids(target, replica));
    }

    /// As [`Net::hang_up`]. The calls that are still awaited are sent again.
    pub fn hang_up(&self, lane: Lane) {
        self.router.net.hang_up(lane);
    }

    /// Sends `request` until `target` answers, however long that takes. It may so be executed
    /// more than once. Drop the future to give up.
    pub async fn call<C: Call>(&self, target: Target, lane: Lane, request: &C) -> Result<C::Reply> {
        self.call_with(target, lane, request, &mut None).await
    }

    /// As [`Cluster::call`], with a buffer that the target may transfer to or from.
    pub async fn call_with<C: Call>(
        &self,
        target: Target,
        lane: Lane,
        request: &C,
        bulk: &mut Option<Bulk>,
    ) -> Result<C::Reply> {
        let router = &*self.router;
        let mut retry = Retry::NEW;
        loop {
            self.watch(target);
            let front = router.front(target, retry.count);
            let to = Destination::target(target, front, lane);
            let departure = router.departure(target, front);
            match router.attempt(to, request, bulk, departure).await {
                Ok(answer) => return answer,
                Err(failure) => retry.wait(router, target, &failure).await,
            }
        }
    }

    /// As [`Cluster::call_with`], for a read that any replica of an OST can answer. A further call with
    /// the same `spread` goes to another, and gives `None` when all that are in sync have answered.
    pub async fn read<C: Call>(
        &self,
        target: Target,
        spread: &mut Spread,
        request: &C,
        bulk: &mut Option<Bulk>,
    ) -> Option<Result<C::Reply>> {
        let router = &*self.router;
        let mut retry = Retry::NEW;
        for turn in 0.. {
            self.watch(target);
            let replica = router.reader(target, spread, turn)?;
            let to = Destination::target(target, replica, Lane::Bulk);
            let departure = router.departure(target, replica);
            let failure = match router.attempt(to, request, bulk, departure).await {
                Ok(answer) => {
                    spread.asked = replica;
                    // Those refusals are about the capability, and a new one may do.
                    if !matches!(answer, Err(Error::StaleCapability | Error::Evicted)) {
                        spread.ruled_out.push(replica);
                    }
                    return Some(answer);
                }
                Err(failure) => failure,
            };
            if let (Unreachable::Network(..), Some(chain)) = (&failure, self.map().targets.get(&target)) {
                router.shunned.lock().insert((target, replica), (chain.version, Instant::now() + SHUN));
            }
            if turn > 0 {
                retry.wait(router, target, &failure).await;
            }
        }
        None
    }

    /// Sends `request` to one replica, once, and fails if `give_up` completes first.
    pub async fn ask<P, C: Call<Family = replica::Request<P>>>(
        &self,
        target: Target,
        replica: ReplicaIndex,
        lane: Lane,
        request: &C,
        bulk: &mut Option<Bulk>,
        give_up: impl Future<Output = ()>,
    ) -> Result<Result<C::Reply>, Unreachable> {
        self.router.attempt(Destination::replica(target, replica, lane), request, bulk, give_up).await
    }
}
