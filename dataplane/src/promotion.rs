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
use sheen_cluster::ServerContext;
use sheen_hw::disk::Disk;
use sheen_lnet::Lane;
use sheen_proto::map::{Chain, DeviceId, Phase};
use sheen_proto::mgs::Reshape;
use sheen_proto::recovery::{BackupArea, Departure, Missed, OwnedObject};
use sheen_proto::scrub::START;
use sheen_proto::{Call, Epoch, Error, Fid, OstIndex, ReplicaIndex, Result, Target, capability, mds, mgs};
use sheen_volume::{Backups, Committer, Superblock};
use tokio::sync::Notify;
use tokio::time::timeout;

use crate::store::{EpochStamp, Listed, Object, Op, Store, Taker};

/// Longer than a failover.
const PATIENCE: Duration = Duration::from_secs(15);
/// How many objects share a commit.
const AT_ONCE: usize = 64;

/// A stale replica that can take over.
pub struct Promotion {
    node: ServerContext,
    device: DeviceId,
    ost: OstIndex,
    store: Store,
    committer: Committer,
    /// The replicas that it gives up.
    pub lost: Vec<ReplicaIndex>,
    /// The stale replicas that may have been in sync for longer, and do not answer. They will be overwritten.
    pub better: Vec<ReplicaIndex>,
}

/// What the replica has missed.
#[derive(Default)]
pub struct Gap {
    /// Whether it is unknown when it was last in sync, so that every object is in doubt.
    pub is_total: bool,
    departure: Departure,
    /// Whether a resync has begun to change those objects. It copies what their snapshots need last.
    pub is_torn: bool,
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

async fn ask<C: Call>(node: &ServerContext, target: Target, request: &C) -> Result<C::Reply> {
    let answer = timeout(PATIENCE, node.cluster.call(target, Lane::Normal, request)).await;
    answer.map_err(|_| Error::Io(format!("{target} does not answer; start it, or recover it first")))?
}

async fn departure(node: &ServerContext, device: DeviceId, mark: u64) -> Result<Option<Departure>> {
    ask(node, Target::Mgt, &mgs::Departure { device, mark }).await
}

/// Fails if the OST has a better replica running than `device`, which left at `left`, and was last written in `term`.
/// Returns those that are in sync, and those that are better and stale too. None of them answers.
async fn check_best(
    node: &ServerContext,
    chain: &Chain,
    device: DeviceId,
    left: Option<Departure>,
    term: u64,
) -> Result<[Vec<ReplicaIndex>; 2]> {
    let version = |departure: Option<Departure>| departure.map(|departure| departure.version);
    let others: Vec<_> = chain.iter().filter(|(other, _)| *other != device.replica).collect();
    let ask = |(other, _): &(ReplicaIndex, _)| node.cluster.replica_health(device.target, *other);
    let healths = join_all(others.iter().map(ask)).await;
    let mut lost = Vec::new();
    let mut silent = Vec::new();
    for ((replica, place), health) in others.into_iter().zip(healths) {
        let other = DeviceId { replica, volume: place.volume.unwrap_or(0), ..device };
        if place.in_sync && health.is_err() {
            lost.push(replica);
        } else if place.in_sync && !chain.unconfirmed {
            return Err(Error::invalid(format!(
                "{other} is in sync and running; start this server, and it resyncs"
            )));
        }
        let went_on = place.in_sync && health.as_ref().is_ok_and(|health| health.newest_term > term);
        if went_on || version(departure(node, other, u64::MAX).await?) > version(left) {
            if health.is_ok() {
                return Err(Error::invalid(format!(
                    "{other} was in sync for longer; recover that one instead"
                )));
            }
            silent.push(replica);
        } else if chain.unconfirmed && !place.in_sync && place.volume.is_some() && health.is_err() {
            silent.push(replica);
        }
    }
    Ok([lost, silent])
}

impl Promotion {
    /// Checks that the replica on `disk` is the best that is left. It changes nothing.
    pub async fn plan(node: &ServerContext, superblock: &Superblock, disk: Rc<dyn Disk>) -> Result<Self> {
        let device = superblock.label.device;
        let Target::Ost(ost) = device.target else {
            return Err(Error::invalid(format!("{device} is not an OST")));
        };
        let map = node.cluster.current_map().await;
        let place =
            map.place_of(&device).filter(|place| place.phase != Phase::Leaving).ok_or(Error::Retired)?;
        let in_sync =
            Error::invalid(format!("{device} is in sync, so there is nothing to recover; start its server"));
        let chain = &map.targets[&device.target];
        if place.in_sync && !chain.unconfirmed {
            return Err(in_sync);
        }
        let backups = Backups::new(disk.device(), superblock);
        let copy = node.env.blocking(move || backups.read()).await;
        if copy.is_some_and(|copy| map.overlooks(device.target, copy.stamp)) {
            return Err(Error::invalid(format!(
                "{device} has a newer copy of the MGT; start its server, stop the MGS, and recover the MGT again"
            )));
        }
        let (store, committer) = Store::open(&node.env, disk, superblock).await?;
        let left = departure(node, device, store.last_batch()).await?;
        let term = store.tail().newest.term;
        let [lost, better] = check_best(node, chain, device, left, term).await?;
        if place.in_sync && lost.is_empty() {
            return Err(in_sync);
        }
        Ok(Self { node: node.clone(), device, ost, store, committer, lost, better })
    }

    /// Asks every MDT what the replica has missed.
    pub async fn gap(&self) -> Result<Gap> {
        let node = &self.node;
        let ost = self.ost;
        let known = departure(node, self.device, self.store.last_batch()).await?;
        let mut gap =
            Gap { is_total: known.is_none(), departure: known.unwrap_or_default(), ..Gap::default() };
        gap.is_torn = self.store.floor().term >= gap.departure.chain;
        let since = gap.departure.version.max(1);
        let mut owned = Vec::new();
        for mdt in node.cluster.map().mdts().map(Target::Mdt).collect::<Vec<_>>() {
            // These come first, since a file that is settled meanwhile is among the missed ones by then.
            let mut after = None;
            loop {
                let page: Vec<OwnedObject>;
                (page, after) = ask(node, mdt, &mds::OwnedObjects { ost, after }).await?;
                owned.extend(page);
                if after.is_none() {
                    break;
                }
            }
            while let page = ask(node, mdt, &mds::Missed { ost, after }).await?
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
        let device = self.device;
        let mark = self.store.last_batch();
        // Nothing is given up unless every MDT answers.
        self.gap().await?;
        self.node.cluster.order(|nonce| mgs::Outlive { nonce, device, mark }).await?;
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
            let promote = mgs::ChangeChain { target, version, replica, change: Reshape::Promote };
            ask(&node, Target::Mgt, &promote).await?;
        }
    }
}

async fn amend(node: &ServerContext, store: &Store, gap: &Gap) -> Result<()> {
    let snapshots = node.cluster.current_map().await.snapshots.clone();
    let epoch = node.cluster.epoch();
    let epoch_stamp = EpochStamp { epoch, newest: snapshots.newest(epoch) };
    store.set_snapshots(snapshots);
    let perform = async |op: Op, epoch_stamp| {
        store.perform(&op, epoch_stamp, None, Bytes::new(), store.make_room(&op, Taker::Chain).await?).await
    };
    let mut doubtful: BTreeSet<_> = gap.written.keys().copied().collect();
    doubtful.extend(gap.destroyed.iter().filter(|_| gap.is_torn));
    if gap.is_total {
        // Snapshots may hold files that no MDT lists any more.
        for listed in [Listed::Objects, Listed::ObjectVersions] {
            let mut next = Some(START);
            while let Some(from) = next {
                let page = store.page(listed, from).await?;
                doubtful.extend(page.rows.iter().map(|((object, _), _)| object.live()));
                next = page.next;
            }
        }
    }
    let whole_until = if gap.is_torn { Epoch(0) } else { gap.departure.epoch };
    let mark_lost = async |object| {
        let mut versions = store.versions_of(object).await?;
        // A live row would hide the snapshot versions of an object that was destroyed before the replica left.
        if !gap.is_torn && versions.len() > 1 && store.row(object).await? == Object::default() {
            versions.pop();
        }
        for object in versions {
            let row = store.row(object).await?.lost_after(whole_until);
            // With no snapshot to keep it for, the row that lacks the mark is not kept.
            perform(Op::Restore { object, row }, EpochStamp { newest: Epoch(0), ..epoch_stamp }).await?;
        }
        Ok(())
    };
    stream::iter(doubtful).map(Ok).try_for_each_concurrent(AT_ONCE, mark_lost).await?;
    let until = node.now().plus(capability::LIFETIME);
    let destroy = async |object| {
        if store.row(object).await? == Object::default() {
            return Ok(());
        }
        perform(Op::Destroy { object, until }, epoch_stamp).await?;
        perform(Op::Cut { object, size: 0, generation: None }, epoch_stamp).await
    };
    stream::iter(gap.destroyed.iter().copied()).map(Ok).try_for_each_concurrent(AT_ONCE, destroy).await
}
