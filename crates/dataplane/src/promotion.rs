//! Making a stale replica of an OST its only one in sync, after those that were in sync are lost. Its server is stopped.
//!
//! The MGS retires the lost replicas, the device marks each object that it may lack writes to, and the MGS then puts it
//! in the chain. Nobody serves the OST between the first step and the last, and each step can be made again.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::join_all;
use futures_util::{StreamExt, TryStreamExt, stream};
use serde::de::DeserializeOwned;
use sheen_cluster::Node;
use sheen_hw::disk::Disk;
use sheen_lnet::Lane;
use sheen_proto::map::{Chain, DeviceId, Phase};
use sheen_proto::mgs::Reshape;
use sheen_proto::recovery::{Departure, Missed, OwnedObject};
use sheen_proto::{Error, Fid, OstIndex, ReplicaIndex, Result, Target, capability, mds, mgs};
use sheen_volume::{Committer, Superblock};
use tokio::sync::Notify;
use tokio::time::timeout;

use crate::store::{Moment, Object, Op, Store, Taker};

/// Longer than a failover.
const PATIENCE: Duration = Duration::from_secs(15);
/// How many objects share a commit.
const AT_ONCE: usize = 64;

/// A stale replica that can take over.
pub struct Promotion {
    node: Node,
    device: DeviceId,
    ost: OstIndex,
    store: Store,
    committer: Committer,
    /// The replicas that it gives up.
    pub lost: Vec<ReplicaIndex>,
}

/// What the replica has missed.
#[derive(Default)]
pub struct Gap {
    /// Whether it is unknown when it was last in sync, so that every object is in doubt.
    pub is_total: bool,
    departure: Departure,
    /// Each object that may lack writes, with its file.
    written: BTreeMap<Fid, Fid>,
    destroyed: BTreeSet<Fid>,
}

impl Gap {
    /// The files that may lack writes, and have not been deleted.
    pub fn files(&self) -> BTreeSet<Fid> {
        self.written
            .iter()
            .filter(|(object, _)| !self.destroyed.contains(object))
            .map(|(_, file)| *file)
            .collect()
    }
}

async fn ask<T: DeserializeOwned>(node: &Node, target: Target, request: &impl serde::Serialize) -> Result<T> {
    let answer = timeout(PATIENCE, node.cluster.call(target, Lane::Normal, request)).await;
    answer.map_err(|_| Error::Io(format!("{target} does not answer; start it, or recover it first")))?
}

async fn departure(node: &Node, device: DeviceId, mark: u64) -> Result<Option<Departure>> {
    ask(node, Target::Mgt, &mgs::Request::Departure { device, mark }).await
}

/// Fails if the OST has a better replica than `device`, which left at `left`.
async fn check_best(node: &Node, chain: &Chain, device: DeviceId, left: Option<Departure>) -> Result<()> {
    let target = device.target;
    let version = |departure: Option<Departure>| departure.map(|departure| departure.version);
    let others: Vec<_> = chain.iter().filter(|(other, _)| *other != device.replica).collect();
    let healths = join_all(others.iter().map(|(other, _)| node.cluster.replica_health(target, *other))).await;
    for ((replica, place), _) in others.into_iter().zip(healths).filter(|(_, health)| health.is_ok()) {
        let other = DeviceId { replica, volume: place.volume.unwrap_or(0), ..device };
        if place.in_sync {
            return Err(Error::invalid(format!(
                "{other} is in sync and running; start this server, and it resyncs"
            )));
        }
        if version(departure(node, other, u64::MAX).await?) > version(left) {
            return Err(Error::invalid(format!("{other} was in sync for longer; recover that one instead")));
        }
    }
    Ok(())
}

impl Promotion {
    /// Checks that the replica on `disk` is the best that is left. It changes nothing.
    pub async fn plan(node: &Node, superblock: &Superblock, disk: Rc<dyn Disk>) -> Result<Self> {
        let device = superblock.label.device;
        let Target::Ost(ost) = device.target else {
            return Err(Error::invalid(format!("{device} is not an OST")));
        };
        let map = node.cluster.refresh().await;
        let place =
            map.place_of(&device).filter(|place| place.phase != Phase::Leaving).ok_or(Error::Retired)?;
        if place.in_sync {
            return Err(Error::invalid(format!(
                "{device} is in sync, so there is nothing to recover; start its server"
            )));
        }
        let chain = &map.targets[&device.target];
        let (store, committer) = Store::open(&node.env, disk, superblock).await?;
        check_best(node, chain, device, departure(node, device, store.mark.get()).await?).await?;
        Ok(Self { node: node.clone(), device, ost, store, committer, lost: chain.in_sync().collect() })
    }

    /// Asks every MDT what the replica has missed.
    pub async fn gap(&self) -> Result<Gap> {
        let (node, ost) = (&self.node, self.ost);
        let known = departure(node, self.device, self.store.mark.get()).await?;
        let mut gap =
            Gap { is_total: known.is_none(), departure: known.unwrap_or_default(), ..Gap::default() };
        let since = gap.departure.version.max(1);
        let mut owned = Vec::new();
        for mdt in node.cluster.map().mdts().map(Target::Mdt).collect::<Vec<_>>() {
            // These come first, since a file that is settled meanwhile is among the missed ones by then.
            let mut after = None;
            loop {
                let page: Vec<OwnedObject>;
                (page, after) = ask(node, mdt, &mds::Request::OwnedObjects { ost, after }).await?;
                owned.extend(page);
                if after.is_none() {
                    break;
                }
            }
            while let page =
                ask::<Vec<(Fid, Missed)>>(node, mdt, &mds::Request::Missed { ost, after }).await?
                && let Some((last, _)) = page.last()
            {
                after = Some(*last);
                for (object, Missed { file, written, destroyed }) in page {
                    if object == Missed::EVERY_OBJECT {
                        gap.is_total |= written >= since;
                        continue;
                    }
                    gap.written.extend((written >= since).then_some((object, file)));
                    gap.destroyed.extend((destroyed >= since).then_some(object));
                }
            }
        }
        let doubtful = owned.into_iter().filter(|owned| owned.unsettled || gap.is_total);
        gap.written.extend(doubtful.map(|owned| (owned.object, owned.file)).collect::<Vec<_>>());
        Ok(gap)
    }

    /// Has the replica serve from its next start, and returns what it has missed.
    pub async fn carry_out(self) -> Result<Gap> {
        let (device, mark) = (self.device, self.store.mark.get());
        self.node.cluster.order::<()>(|nonce| mgs::Request::Outlive { nonce, device, mark }).await?;
        // Only now can nothing more be written.
        let gap = self.gap().await?;
        let Self { node, store, committer, .. } = self;
        let amended = Notify::new();
        let amend = async {
            let outcome = amend(&node, &store, &gap).await;
            amended.notify_one();
            outcome
        };
        let (outcome, committed) = tokio::join!(biased; amend, store.run(committer, amended.notified()));
        committed.and(outcome)?;
        loop {
            let map = node.cluster.current_map().await;
            if map.place_of(&device).ok_or(Error::Retired)?.in_sync {
                return Ok(gap);
            }
            let DeviceId { target, replica, .. } = device;
            let version = map.targets[&target].version;
            let promote = mgs::Request::Reshape { target, version, replica, change: Reshape::Promote };
            ask::<()>(&node, Target::Mgt, &promote).await?;
        }
    }
}

async fn amend(node: &Node, store: &Store, gap: &Gap) -> Result<()> {
    let snapshots = node.cluster.current_map().await.snapshots.clone();
    let epoch = node.cluster.epoch();
    let moment = Moment { epoch, newest: snapshots.newest(epoch) };
    store.snapshots.send_replace(snapshots);
    let perform = async |op: Op| {
        store.perform(&op, (moment, None), Bytes::new(), store.make_room(&op, Taker::Chain).await?).await
    };
    let mut doubtful: BTreeSet<_> = gap.written.keys().copied().collect();
    if gap.is_total {
        // Snapshots may hold files that no MDT lists any more.
        let end = Fid { seq: u64::MAX, ..Fid::ROOT };
        let mut next = Some(Fid::ROOT);
        while let Some(from) = next {
            let census = store.census(from..end, 1024).await?;
            doubtful.extend(census.objects.iter().map(|object| object.fid));
            next = census.next;
        }
    }
    let mark_lost = async |object| {
        let mut row = store.row(object).await?;
        row.lost_after = row.lost_after.into_iter().chain([gap.departure.epoch]).min();
        perform(Op::Restore { object, row }).await
    };
    stream::iter(doubtful).map(Ok).try_for_each_concurrent(AT_ONCE, mark_lost).await?;
    let until = node.now().plus(capability::LIFETIME);
    let destroy = async |object| {
        if store.row(object).await? == Object::default() {
            return Ok(());
        }
        perform(Op::Destroy { object, until }).await?;
        perform(Op::Cut { object, size: 0, generation: None }).await
    };
    stream::iter(gap.destroyed.iter().copied()).map(Ok).try_for_each_concurrent(AT_ONCE, destroy).await
}
