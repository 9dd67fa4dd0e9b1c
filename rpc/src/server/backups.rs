//! A device's copy of the MGT: keeping it up to date, offering it while there is no MGS, and collecting such offers.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures_util::future::join_all;
use sheen_lnet::{Lane, Request, Server};
use sheen_proto::map::DeviceId;
use sheen_proto::recovery::{Backup, BackupArea, BackupStamp, MAX_BACKUP};
use sheen_proto::replica::Offer;
use sheen_proto::{Addressee, Error, ReplicaIndex, Result, Target, mgs, replica};
use tokio::time::sleep;

use crate::{ServerContext, refuse, reply, unpack};

/// Changes of the map within this time cost one write.
const REST: Duration = Duration::from_millis(100);
const OFFER_INTERVAL: Duration = Duration::from_secs(1);
/// Every server that is running offers its copies within this time.
const COLLECT_TIME: Duration = Duration::from_secs(4);
const PART_BYTES: usize = 64 << 10;

pub(crate) struct KeptBackup {
    area: Arc<dyn BackupArea>,
    newest: RefCell<Option<Backup>>,
}

impl KeptBackup {
    pub(crate) async fn read(node: &ServerContext, area: Arc<dyn BackupArea>) -> Self {
        let own = area.clone();
        let newest = RefCell::new(node.env.blocking(move || own.read()).await);
        Self { area, newest }
    }

    pub(crate) fn stamp(&self) -> BackupStamp {
        self.newest.borrow().as_ref().map(|backup| backup.stamp).unwrap_or_default()
    }

    /// Stores the MGS's copy if that is newer. It fails only with the device, which is one of `target`.
    pub(crate) async fn update(&self, node: &ServerContext, target: Target) -> Result<()> {
        if let Ok(backup) = node.cluster.call(Target::Mgt, Lane::Normal, &mgs::Backup).await
            && let version = backup.stamp.version
            && version > self.stamp().version
            && !node.cluster.map_where(|map| map.version >= version).await.overlooks(target, self.stamp())
        {
            let area = self.area.clone();
            let stored = node.env.blocking(move || area.write(&backup).map(|()| backup)).await?;
            self.newest.replace(Some(stored));
        }
        Ok(())
    }

    /// Stores a new copy whenever the map changes, until the device fails.
    pub(crate) async fn follow(&self, node: &ServerContext, target: Target) -> Error {
        let mut seen = 0;
        loop {
            let known = self.stamp().version.max(seen);
            seen = node.cluster.map_where(|map| map.version > known).await.version;
            if let Err(failure) = self.update(node, target).await {
                return failure;
            }
            sleep(REST).await;
        }
    }

    /// While the MGS is away, offers the copy at each of its addresses.
    pub(crate) async fn offer(&self, node: &ServerContext, device: DeviceId) -> Infallible {
        let router = &node.cluster.router;
        loop {
            sleep(OFFER_INTERVAL).await;
            let backup = self.newest.borrow().clone();
            if let Some(backup) = backup.filter(|_| router.lacks_mgs.load(Ordering::Relaxed)) {
                let endpoints = router.view.borrow().endpoints(Target::Mgt);
                join_all(endpoints.into_iter().map(|endpoint| offer_at(node, endpoint, device, &backup)))
                    .await;
            }
        }
    }
}

async fn offer_at(node: &ServerContext, endpoint: ReplicaIndex, device: DeviceId, backup: &Backup) {
    let len = backup.rows.len();
    // The first part is empty, since an MGS that is only failing over wants none.
    let mut bytes = 0..0;
    loop {
        let part = Backup { rows: backup.rows.slice(bytes.clone()), ..*backup };
        let request = Offer { device, part, offset: bytes.start, len };
        match node
            .cluster
            .ask(Target::Mgt, endpoint, Lane::Urgent, &request, &mut None, sleep(OFFER_INTERVAL))
            .await
        {
            Ok(Ok(Some(next))) if (bytes.end..len).contains(&next) => {
                bytes = next..len.min(next + PART_BYTES)
            }
            _ => return,
        }
    }
}

/// The copies of the MGT that have been found.
#[derive(Default)]
pub struct Collection {
    /// One of each version.
    pub by_version: BTreeMap<u64, Backup>,
    /// The volumes that they are from.
    pub volumes: BTreeSet<u128>,
    /// By volume, the start of each copy that is being sent.
    arriving: BTreeMap<u128, Vec<u8>>,
}

impl Collection {
    /// Adds the copy of `device`.
    pub fn add(&mut self, device: DeviceId, backup: Backup) {
        self.volumes.insert(device.volume);
        self.by_version.entry(backup.stamp.version).or_insert(backup);
    }

    /// Returns where the part that is wanted next starts.
    fn take(&mut self, Offer { device, part, offset, len }: Offer) -> Option<usize> {
        let mut rows = self.arriving.remove(&device.volume).filter(|_| offset > 0).unwrap_or_default();
        if rows.len() != offset || len > MAX_BACKUP {
            return None;
        }
        rows.extend(&part.rows);
        if rows.len() >= len || self.by_version.contains_key(&part.stamp.version) {
            self.add(device, Backup { rows: rows.into(), ..part });
            return None;
        }
        let next = rows.len();
        self.arriving.insert(device.volume, rows);
        Some(next)
    }

    /// Listens in the place of the MGS for a few seconds, and adds what the running servers offer.
    pub async fn listen(self, node: &ServerContext, server: Server) -> Self {
        let collection = std::rc::Rc::new(RefCell::new(self));
        let own = collection.clone();
        let node = node.clone();
        let answer = move |request: Request| {
            if node.receive(&request) != Ok((Target::Mgt, Addressee::Replica)) {
                return refuse(request, Error::NotReady);
            }
            let Some((request, envelope)) = unpack(request, replica::Request::<()>::needs) else { return };
            let answer = match envelope.request {
                replica::Request::Offer(offer) => Ok(own.borrow_mut().take(offer)),
                _ => Err(Error::NotReady),
            };
            reply::<Offer>(request, answer);
        };
        let _ = tokio::time::timeout(COLLECT_TIME, server.serve(answer)).await;
        collection.take()
    }
}
