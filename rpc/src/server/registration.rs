//! A device's place in the cluster map: taking it, keeping it, and telling the MGS how far the
//! device has got, so that an older copy of it is refused.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join;
use sheen_lnet::{Lane, Nids};
use sheen_proto::map::DeviceId;
use sheen_proto::recovery::BackupArea;
use sheen_proto::{Error, Result, Target, mgs};
use tokio::time::{sleep, timeout};

use crate::ServerContext;
use crate::server::backups::KeptBackup;

/// How often a device that is being written to reports its mark.
const MARK_INTERVAL: Duration = Duration::from_millis(300);
/// How long a server that is stopping waits for the MGS.
const PARTING_PATIENCE: Duration = Duration::from_millis(500);

/// A device that the MGS has accepted.
pub struct Registration {
    node: ServerContext,
    device: DeviceId,
    nids: Vec<String>,
    backup: KeptBackup,
}

impl Registration {
    /// The mark of a device that has been checked already, or that will serve nothing.
    pub const UNCHECKED: u64 = u64::MAX;
    /// Registers `device` as served at `nids`, waiting for the MGS if need be. `mark` is the last
    /// batch of its journal, and `version` the newest chain that it knows of. Afterwards the map is at
    /// least as new as the registration.
    pub async fn take(
        node: &ServerContext,
        device: DeviceId,
        nids: &Nids,
        mark: u64,
        version: u64,
        backups: Arc<dyn BackupArea>,
    ) -> Result<Self> {
        if let Err(failure) = node.cluster.fetch_map().await
            && !failure.may_pass()
        {
            return Err(Error::invalid(format!("cannot register {device}: {failure}")));
        }
        let nids = nids.iter().map(ToString::to_string).collect();
        let registration =
            Self { node: node.clone(), device, nids, backup: KeptBackup::read(node, backups).await };
        tokio::select! {
            biased;
            registered = registration.register(mark, version) => registered?,
            never = registration.backup.offer(node, device) => match never {},
        }
        Ok(registration)
    }

    async fn register(&self, mark: u64, version: u64) -> Result<()> {
        let cluster = self.node.identity.id;
        let device = self.device;
        let nids = self.nids.clone();
        let request = mgs::Register { cluster, device, nids, mark, version, backup: self.backup.stamp() };
        let mut has_complained = false;
        let registered = loop {
            if let Some(registered) = self.node.cluster.call(Target::Mgt, Lane::Urgent, &request).await? {
                break registered;
            }
            if !std::mem::replace(&mut has_complained, true) {
                tracing::error!(
                    "{device} is intact, and waits: the MGT is new, or is a stale copy. \
                     Stop the MGS, and have `sheen recover NODE.toml MGT` rebuild it"
                );
            }
            sleep(MARK_INTERVAL).await;
        };
        self.node.cluster.map_where(|map| map.version >= registered).await;
        Ok(())
    }

    async fn report(&self, mark: u64, parting: bool) {
        let request = mgs::Mark { device: self.device, mark, parting };
        let _ = self.node.cluster.call(Target::Mgt, Lane::Urgent, &request).await;
    }

    /// Reports `mark` as it rises, and keeps the copy of the MGT, until the device has lost its place or has failed.
    pub async fn keep(&self, mark: impl Fn() -> u64) -> Error {
        let report = async {
            let mut reported = mark();
            loop {
                sleep(MARK_INTERVAL).await;
                if std::mem::replace(&mut reported, mark()) != reported {
                    self.report(reported, false).await;
                }
            }
        };
        let hold = async {
            loop {
                let moved = |map: &_| {
                    sheen_proto::map::ClusterMap::place_of(map, &self.device)
                        .is_none_or(|place| place.nids != self.nids)
                };
                let map = self.node.cluster.map_where(moved).await;
                match map.targets.get(&self.device.target).and_then(|chain| chain.get(self.device.replica)) {
                    None => return Error::Retired,
                    Some(place) if place.volume != Some(self.device.volume) => {
                        return Error::invalid("another device has replaced it");
                    }
                    Some(_) => {}
                }
                // A late copy of an earlier process's request has overtaken ours.
                sleep(MARK_INTERVAL).await;
                if let Err(refusal) = self.register(Self::UNCHECKED, 0).await {
                    return refusal;
                }
            }
        };
        let target = self.device.target;
        tokio::select! {
            biased;
            _ = self.node.cluster.map_where(|map| map.overlooks(target, self.backup.stamp())) => Error::invalid(
                "it has a newer copy of the MGT than was recovered; start its server again, stop the MGS, and recover the MGT again"
            ),
            cause = hold => cause,
            cause = self.backup.follow(&self.node, target), if target != Target::Mgt => cause,
            never = self.backup.offer(&self.node, self.device) => match never {},
            never = report => never,
        }
    }

    /// Reports the final mark and takes a last copy of the MGT, if the MGS is there.
    pub async fn leave(&self, mark: u64) {
        if self.device.target != Target::Mgt {
            let parting = join(self.report(mark, true), self.backup.update(&self.node, self.device.target));
            let _ = timeout(PARTING_PATIENCE, parting).await;
        }
    }
}
