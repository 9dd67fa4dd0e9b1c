//! The management server: it hands out the map, admits devices, keeps the chains whole, and takes snapshots.

mod keys;
mod leases;
mod scrubs;
mod snapshots;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{LocalBoxFuture, join_all};
use sheen_cluster::{Registration, ServerContext, refuse, reply, unpack};
use sheen_hw::disk::Disk;
use sheen_lnet::{Nids, Server};
use sheen_proto::key::Claim;
use sheen_proto::map::{Chain, ClusterMap, DeviceId, MAX_MDTS, MAX_OSTS, Phase};
use sheen_proto::mgs::{self, Request, Reshape};
use sheen_proto::recovery::Backup;
use sheen_proto::status::Health;
use sheen_proto::{Addressee, Call, Error, MdtIndex, OstIndex, ReplicaIndex, Result, Target, replica};
use sheen_volume::Superblock;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, timeout};

use crate::management::mgt::{self, Command, Order};
use crate::raft::{self, Group, Rows};

/// How long a request for a newer map waits for one.
const MAP_WAIT: Duration = Duration::from_secs(20);
const WATCH_INTERVAL: Duration = Duration::from_millis(200);
/// Marks are stored this long after they rise.
const MARK_DELAY: Duration = Duration::from_secs(5);
const MARKS_PER_COMMAND: usize = 1024;

/// A management server that is listening.
pub struct Mgs {
    node: ServerContext,
    server: Server,
}

struct Service {
    node: ServerContext,
    group: Group,
    map: watch::Sender<Arc<ClusterMap>>,
    leases: RefCell<leases::Leases>,
    /// By volume, those that are not stored yet.
    marks: RefCell<BTreeMap<u128, u64>>,
    marked: Notify,
    /// When a replica of each unconfirmed OST last came with a newer copy of the MGT.
    disputes: RefCell<BTreeMap<Target, Instant>>,
    rescheduled: Notify,
    snapshotting: tokio::sync::Mutex<()>,
    retention_changed: Notify,
    /// The newest copy of the MGT, and the version of the map that it was made or refused at.
    backup: RefCell<Option<(u64, Result<Backup>)>>,
}

impl Mgs {
    /// Listens at `nids`.
    pub fn bind(node: ServerContext, nids: &Nids) -> Result<Self> {
        Ok(Self { server: node.bind(nids)?, node })
    }

    /// Serves the MGT's replica on `disk` until `stop` completes, or the device is refused or fails.
    pub fn run<'a>(
        self,
        superblock: &'a Superblock,
        disk: Rc<dyn Disk>,
        stop: LocalBoxFuture<'a, ()>,
    ) -> LocalBoxFuture<'a, Result<()>> {
        // Boxed, the server's code is compiled here, and not again for each caller.
        Box::pin(self.serve(superblock, disk, stop))
    }

    /// In place of a member that has been moved or removed, it names the present ones to whoever still comes here.
    pub async fn redirect(self) {
        let Self { node, server } = self;
        node.cluster.watch_map();
        let answer = move |request: sheen_lnet::Request| {
            if node.receive(&request) != Ok((Target::Mgt, Addressee::Replica)) {
                return refuse(request, Error::NotReady);
            }
            let Some((request, envelope)) = unpack(request, replica::Request::<()>::needs) else { return };
            let asked = matches!(envelope.request, replica::Request::Members(_));
            reply::<replica::Members>(
                request,
                asked.then(|| node.cluster.mgs_members()).ok_or(Error::NotReady),
            );
        };
        server.serve(answer).await;
    }

    async fn serve(
        self,
        superblock: &Superblock,
        disk: Rc<dyn Disk>,
        stop: LocalBoxFuture<'_, ()>,
    ) -> Result<()> {
        let start = async |node: ServerContext, group| {
            let env = node.env.clone();
            let leases = RefCell::new(leases::Leases::new(env.lease_clock()));
            let service = Rc::new(Service {
                node,
                group,
                map: Default::default(),
                leases,
                marks: Default::default(),
                disputes: Default::default(),
                marked: Default::default(),
                rescheduled: Default::default(),
                snapshotting: Default::default(),
                retention_changed: Default::default(),
                backup: RefCell::default(),
            });
            service.load_map()?;
            env.spawn_local(service.clone().watch_chains());
            env.spawn_local(service.clone().keep_marks());
            env.spawn_local(service.clone().keep_schedule());
            env.spawn_local(service.clone().keep_retention());
            Ok(service)
        };
        raft::run(self.node, self.server, superblock, disk, start, stop).await
    }
}

impl raft::Service for Service {
    const APPLY: raft::Apply = mgt::apply;

    async fn answer(self: Rc<Self>, request: sheen_lnet::Request) {
        let Some((request, envelope)) = unpack(request, Request::needs) else { return };
        let request_span = self.node.request_span(&envelope, Request::op(&envelope.request));
        let answer = self.carry_out(&request.caller().claim, envelope.request).await;
        request_span.end(&request, &answer);
        self.node.answer(request, self.group.reply(answer));
    }

    fn mgs_members(rows: &Rows) -> Option<Chain> {
        mgt::map(rows).ok()?.targets.remove(&Target::Mgt)
    }

    fn describe(_: &Rows, leader: Option<&Self>, health: &mut Health) -> Result<()> {
        health.counters.extend(leader.map(|leader| ("map_version".into(), leader.map().version)));
        Ok(())
    }
}

impl Service {
    fn map(&self) -> Arc<ClusterMap> {
        self.map.borrow().clone()
    }

    fn load_map(&self) -> Result<()> {
        let map = ClusterMap { name: self.node.identity.name.clone(), ..mgt::map(self.group.rows())? };
        self.node.cluster.adopt(map.snapshots.epoch);
        if map.version > self.map().version {
            self.map.send_replace(Arc::new(map));
        }
        Ok(())
    }

    async fn change<T: serde::de::DeserializeOwned>(&self, command: Command) -> Result<T> {
        let outcome = self.group.propose(&command).await;
        self.load_map().and(outcome)
    }

    async fn order(&self, nonce: u128, order: Order) -> Result<()> {
        let in_map = !matches!(
            order,
            Order::Interval(_) | Order::Key(_) | Order::Snapshot(mgt::snapshots::Command::Retention(_))
        );
        self.change::<Result<()>>(Command::Order(nonce, order)).await??;
        if !in_map {
            self.change::<()>(Command::Touch).await?;
        }
        Ok(())
    }

    fn backup(&self) -> Result<Backup> {
        let version = self.map().version;
        let mut newest = self.backup.borrow_mut();
        newest.take_if(|(made_at, _)| *made_at < version);
        let make = || {
            let made = mgt::backup::make(self.group.rows(), self.node.now());
            (
                version,
                made.inspect_err(|error| {
                    tracing::warn!("the targets' copies of the MGT fall behind: {error}")
                }),
            )
        };
        newest.get_or_insert_with(make).1.clone()
    }

    /// How far the journal of `volume` is known to have got.
    fn mark_of(&self, volume: u128) -> Result<u64> {
        Ok(mgt::mark(self.group.rows(), volume)?.max(self.marks.borrow().get(&volume).copied().unwrap_or(0)))
    }

    /// Waits until the replicas that `device` is to outlive can hold no lease. It fails if they keep renewing theirs.
    async fn outwait(&self, device: &DeviceId, spared: &[ReplicaIndex]) -> Result<()> {
        let is_heard = || {
            let map = self.map();
            let now = self.node.env.lease_clock();
            let chain = map.targets.get(&device.target).filter(|_| matches!(device.target, Target::Ost(_)));
            let mut lost =
                chain.into_iter().flat_map(Chain::in_sync).filter(|replica| !spared.contains(replica));
            lost.any(|replica| self.leases.borrow().may_serve(device.target, replica, now))
        };
        let silence = async {
            while is_heard() {
                sleep(WATCH_INTERVAL).await;
            }
        };
        let refusal = |_| Error::invalid(format!("a replica of {} is in sync and running", device.target));
        timeout(2 * mgs::SILENCE, silence).await.map_err(refusal)
    }

    /// Any replica of an unconfirmed chain may be the only one that has the latest writes.
    fn check_confirmed(&self, target: Target, leaver: ReplicaIndex) -> Result<()> {
        match self.map().targets.get(&target) {
            Some(chain) if chain.unconfirmed && chain.get(leaver).is_some() => Err(Error::invalid(format!(
                "{target}.{} may be the only complete copy; start it, or run `sheen recover` for another replica",
                leaver.0
            ))),
            _ => Ok(()),
        }
    }

    fn check_undisputed(&self, target: Target) -> Result<()> {
        if self.disputes.borrow().get(&target).is_some_and(|last| last.elapsed() < mgs::SILENCE) {
            return Err(Error::invalid(format!(
                "a running replica of {target} has a newer copy of the MGT; stop the MGS, and recover the MGT again"
            )));
        }
        Ok(())
    }

    /// The replicas of an unconfirmed chain that are not given up: `device`, and the running ones. They count as stale.
    fn spared(&self, device: &DeviceId) -> Vec<ReplicaIndex> {
        let map = self.map();
        let chain = map.targets.get(&device.target).filter(|chain| chain.unconfirmed);
        let now = self.node.env.lease_clock();
        let is_left = |replica: &ReplicaIndex| {
            *replica == device.replica || self.leases.borrow().is_there(device.target, *replica, now)
        };
        chain.into_iter().flat_map(Chain::in_sync).filter(is_left).collect()
    }

    /// With fewer replicas than `min_replicas`, every write to an OST would wait.
    fn check_enough_remain(&self, target: Target, leaver: ReplicaIndex) -> Result<()> {
        let map = self.map();
        let least = self.node.limits.min_replicas;
        let chain = map.targets.get(&target).filter(|_| matches!(target, Target::Ost(_)) && least > 1);
        let settled: Vec<_> =
            chain.into_iter().flat_map(Chain::settled).map(|(replica, _)| replica).collect();
        if settled.contains(&leaver) && settled.len() <= least {
            return Err(Error::invalid(format!(
                "writes to {target} would wait, since `min_replicas` is {least}"
            )));
        }
        Ok(())
    }

    fn hear(&self, device: &DeviceId) {
        if self.map().place_of(device).is_some() {
            self.leases.borrow_mut().hear(device.target, device.replica, self.node.env.lease_clock());
        }
    }

    async fn carry_out(&self, caller: &Claim, request: Request) -> Result<Vec<u8>> {
        if let Request::Renew(mgs::Renew { device, .. }) = &request {
            self.hear(device);
        }
        self.group.confirm().await?;
        self.meet(caller).await?;
        match request {
            Request::Map(mgs::Map { known_version, wait }) => {
                if wait {
                    let _ =
                        timeout(MAP_WAIT, self.map.subscribe().wait_for(|map| map.version > known_version))
                            .await;
                }
                Ok(mgs::Map::ok(Some(self.map()).filter(|map| map.version > known_version)))
            }
            Request::Pool(mgs::Pool { nonce, name, change }) => {
                self.order(nonce, Order::Pool(name, change)).await.map(mgs::Pool::ok)
            }
            Request::Schedule(_) => self.schedule().map(mgs::Schedule::ok),
            Request::SetSchedule(mgs::SetSchedule { every: Some(every), .. })
                if !sheen_proto::scrub::INTERVALS.contains(&every) =>
            {
                Err(Error::invalid("the time between scrubs must be from a second to ten years"))
            }
            Request::SetSchedule(mgs::SetSchedule { nonce, every }) => self
                .order(nonce, Order::Interval(every))
                .await
                .inspect(|_| self.rescheduled.notify_one())
                .map(mgs::SetSchedule::ok),
            Request::TakeSnapshot(mgs::TakeSnapshot { nonce, name }) => {
                self.take_snapshot(nonce, name).await.map(mgs::TakeSnapshot::ok)
            }
            Request::DeleteSnapshot(mgs::DeleteSnapshot { nonce, name }) => {
                self.delete_snapshot(nonce, name).await.map(mgs::DeleteSnapshot::ok)
            }
            Request::Snapshots(mgs::Snapshots { after }) => {
                self.list_snapshots(after).map(mgs::Snapshots::ok)
            }
            Request::Retention(_) => self.retention().map(mgs::Retention::ok),
            Request::SetRetention(mgs::SetRetention { nonce, retention }) => {
                self.set_retention(nonce, retention).await.map(mgs::SetRetention::ok)
            }
            Request::Key(mgs::Key { nonce, name, change }) => {
                self.change_key(caller, nonce, name, change).await.map(mgs::Key::ok)
            }
            Request::Keys(mgs::Keys { after }) => {
                mgt::keys::list(self.group.rows(), &after).map(mgs::Keys::ok)
            }
            Request::Remove(mgs::Remove { nonce, target, replica }) => {
                self.check_enough_remain(target, replica)?;
                self.check_confirmed(target, replica)?;
                self.order(nonce, Order::Remove(target, replica)).await.map(mgs::Remove::ok)
            }
            Request::Close(mgs::Close { nonce, osts, closed }) => {
                self.order(nonce, Order::Close(osts, closed)).await.map(mgs::Close::ok)
            }
            Request::Register(mgs::Register { cluster, device, nids, mark, version, backup }) => {
                self.vet(cluster, &device, mark)?;
                let map = self.map();
                let is_used = backup.version > 0 || (1..Registration::UNCHECKED).contains(&mark);
                let is_unknown = device.target != Target::Mgt && !map.targets.contains_key(&device.target);
                if map.overlooks(device.target, backup) {
                    self.disputes.borrow_mut().insert(device.target, Instant::now());
                    return Ok(mgs::Register::ok(None));
                }
                let has_diverged =
                    mgt::backup::fork(self.group.rows())?.is_some_and(|fork| fork.has_diverged);
                let knows_more =
                    backup.version > map.version || (map.is_unheard(backup.version) && !has_diverged);
                if knows_more || (is_used && is_unknown) {
                    return Ok(mgs::Register::ok(None));
                }
                self.change::<()>(Command::Register { device, nids, version }).await?;
                self.hear(&device);
                Ok(mgs::Register::ok(Some(self.map().version)))
            }
            Request::Mark(mgs::Mark { device, mark, parting }) => {
                if self.map().place_of(&device).is_some() {
                    self.marks
                        .borrow_mut()
                        .entry(device.volume)
                        .and_modify(|known| *known = mark.max(*known))
                        .or_insert(mark);
                    self.marked.notify_one();
                }
                if parting { self.store_marks().await.map(mgs::Mark::ok) } else { Ok(mgs::Mark::ok(())) }
            }
            Request::Renew(mgs::Renew { device, version, reconciled }) => {
                let confirms = |chain: &Chain| {
                    chain.unconfirmed
                        && chain.version == version
                        && chain.in_sync().any(|replica| replica == device.replica)
                };
                if reconciled && self.map().targets.get(&device.target).is_some_and(confirms) {
                    self.change::<()>(Command::Confirm(device.target)).await?;
                }
                let map = self.map();
                let now = self.node.env.lease_clock();
                let chain = map.place_of(&device).and(map.targets.get(&device.target));
                Ok(mgs::Renew::ok(chain.is_some_and(|chain| {
                    self.leases.borrow_mut().renew(device.target, chain, device.replica, version, now)
                })))
            }
            Request::Part(mgs::Part { device, version }) => {
                // A restart raises the version, so a late copy of this cannot end a later lease.
                let map = self.map();
                if map.place_of(&device).is_some() && map.targets[&device.target].version == version {
                    self.leases.borrow_mut().part(device.target, device.replica, self.node.env.lease_clock());
                }
                Ok(mgs::Part::ok(()))
            }
            Request::ChangeChain(mgs::ChangeChain { target, version, replica, mut change }) => {
                // The head has been asking since the resync ended, maybe long ago. A drop has it start again.
                if matches!(change, Reshape::Promote) && !self.may_succeed(target, version, replica).await {
                    change = Reshape::Drop;
                }
                let is_member = |chain: &Chain| chain.in_sync().any(|member| member == replica);
                if matches!(change, Reshape::Drop) && self.map().targets.get(&target).is_some_and(is_member) {
                    self.check_confirmed(target, replica)?;
                }
                self.change::<()>(Command::Reshape { target, version, replica, change })
                    .await
                    .map(mgs::ChangeChain::ok)
            }
            Request::Join(mgs::Join { nonce, device, succeeds }) => {
                self.order(nonce, Order::Join(device, succeeds)).await.map(mgs::Join::ok)
            }
            Request::WasGivenUp(mgs::WasGivenUp { volume }) => {
                mgt::was_given_up(self.group.rows(), volume).map(mgs::WasGivenUp::ok)
            }
            Request::Backup(_) => self.backup().map(mgs::Backup::ok),
            Request::Departure(mgs::Departure { device, mark }) => {
                let is_newest_copy = mark >= self.mark_of(device.volume)?;
                let departure = match self.map().place_of(&device) {
                    Some(place) if place.in_sync => mgt::unseen_departure(self.group.rows(), device.target)?,
                    _ => mgt::departure(self.group.rows(), device.volume)?,
                };
                Ok(mgs::Departure::ok(departure.filter(|_| is_newest_copy)))
            }
            Request::Outlive(mgs::Outlive { nonce, device, mark }) => {
                let spared = self.spared(&device);
                self.outwait(&device, &spared).await?;
                self.check_undisputed(device.target)?;
                let is_older_copy = mark < self.mark_of(device.volume)?;
                let answer = self.order(nonce, Order::Outlive { device, is_older_copy, spared }).await;
                answer.inspect(|_| _ = self.marks.borrow_mut().remove(&device.volume)).map(mgs::Outlive::ok)
            }
            Request::Replace(mgs::Replace { nonce, device }) => {
                self.check_confirmed(device.target, device.replica)?;
                self.vacate(&device).await?;
                self.order(nonce, Order::Replace(device)).await.map(mgs::Replace::ok)
            }
        }
    }

    fn vet(&self, cluster: u128, device: &DeviceId, mark: u64) -> Result<()> {
        let known = self.mark_of(device.volume)?;
        let refusal = match device.target {
            _ if cluster != self.node.identity.id => "belongs to another file system".into(),
            _ if mgt::is_retired(self.group.rows(), device.volume)? => return Err(Error::Retired),
            Target::Mdt(MdtIndex(MAX_MDTS..)) | Target::Ost(OstIndex(MAX_OSTS..)) => {
                "has an index over the limit".into()
            }
            target
                if device.replicas != DeviceId::LATECOMER
                    && !target.replica_counts().contains(&device.replicas) =>
            {
                format!("cannot have {} replicas", device.replicas)
            }
            _ if mark < known => {
                format!("is a stale copy: its journal ends at batch {mark}, and had reached {known}")
            }
            _ => return Ok(()),
        };
        Err(Error::invalid(format!("{device} {refusal}")))
    }

    /// A replica of an OST costs its predecessor its place, so it must still be there.
    async fn may_succeed(&self, target: Target, version: u64, replica: ReplicaIndex) -> bool {
        let succeeds = |chain: &Chain| {
            let phase = chain.get(replica).map(|place| place.phase);
            chain.version == version && matches!(phase, Some(Phase::Joining { succeeds: Some(_) }))
        };
        let heard = async {
            while matches!(target, Target::Ost(_))
                && self.map().targets.get(&target).is_some_and(succeeds)
                && !self.leases.borrow().is_there(target, replica, self.node.env.lease_clock())
            {
                sleep(WATCH_INTERVAL).await;
            }
        };
        timeout(mgs::SILENCE, heard).await.is_ok()
    }

    /// Takes the device that is about to be replaced out of its chain, and waits for its lease to end.
    async fn vacate(&self, new: &DeviceId) -> Result<()> {
        while let (Target::Ost(_), map) = (new.target, self.map())
            && let Some(chain) = map.targets.get(&new.target).filter(|_| map.place_of(new).is_none())
        {
            if chain.in_sync().any(|replica| replica == new.replica) && chain.in_sync().count() > 1 {
                let target = new.target;
                let version = chain.version;
                self.change::<()>(Command::Reshape {
                    target,
                    version,
                    replica: new.replica,
                    change: Reshape::Drop,
                })
                .await?;
            } else if self.leases.borrow().is_contested(new.target, chain, self.node.env.lease_clock()) {
                sleep(WATCH_INTERVAL).await;
            } else {
                break;
            }
        }
        Ok(())
    }

    /// Drops replicas that have fallen silent from their chains, and forgets those that have left once their leases end.
    async fn watch_chains(self: Rc<Self>) {
        let is_chain = |(target, chain): &(&Target, &Chain)| {
            matches!(target, Target::Ost(_)) && chain.replicas.len() > 1
        };
        loop {
            let _ =
                self.map.subscribe().wait_for(|map| map.targets.iter().any(|entry| is_chain(&entry))).await;
            sleep(WATCH_INTERVAL).await;
            let map = self.map();
            let now = self.node.env.lease_clock();
            let changes = map.targets.iter().filter(is_chain).filter_map(|(&target, chain)| {
                let leases = self.leases.borrow();
                if chain.unconfirmed {
                    return None;
                }
                let (replica, change) = if let Some(replica) = leases.silent(target, chain, now) {
                    tracing::warn!("{target}.{} has fallen silent, and leaves its chain", replica.0);
                    (replica, Reshape::Drop)
                } else {
                    // The last replica of an OST serves with no lease, so nothing else would keep it waiting.
                    let (replica, _) = chain.iter().find(|(_, place)| place.phase == Phase::Leaving)?;
                    (!leases.is_contested(target, chain, now)).then_some((replica, Reshape::Forget))?
                };
                Some(self.change::<()>(Command::Reshape { target, version: chain.version, replica, change }))
            });
            join_all(changes).await;
        }
    }

    async fn store_marks(&self) -> Result<()> {
        let marks = Vec::from_iter(self.marks.borrow().clone());
        for marks in marks.chunks(MARKS_PER_COMMAND) {
            self.group.propose::<()>(&Command::Marks(marks.to_vec())).await?;
        }
        self.marks.borrow_mut().retain(|volume, mark| marks.binary_search(&(*volume, *mark)).is_err());
        Ok(())
    }

    async fn keep_marks(self: Rc<Self>) {
        loop {
            self.marked.notified().await;
            sleep(MARK_DELAY).await;
            let _ = self.store_marks().await;
        }
    }
}
