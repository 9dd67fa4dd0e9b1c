//! Going on with one member of the MGT or of an MDT, whose server is stopped, after the group has lost its majority.
//!
//! One checkpoint changes the member's device. For an MDT the MGS retires the other members first, and a run that is
//! interrupted in between can be made again.

use std::rc::Rc;

use futures_util::future::join_all;
use sheen_cluster::{Collection, Node};
use sheen_hw::disk::Disk;
use sheen_lnet::Nids;
use sheen_proto::map::{ClusterMap, DeviceId};
use sheen_proto::recovery::Backup;
use sheen_proto::snapshot::Snapshot;
use sheen_proto::status::{Health, Role};
use sheen_proto::{Error, ReplicaIndex, Result, Target, Timestamp, mgs};
use sheen_volume::Superblock;

use crate::mgt::backup::Fork;
use crate::raft::Survivor;
use crate::{mdt, mgt};

/// The other members of the group of `device` that answer, and hold its rows.
async fn reach_others(node: &Node, device: DeviceId) -> Vec<(ReplicaIndex, Health)> {
    let cluster = &node.cluster;
    let mut others: Vec<_> = cluster.replicas(device.target).collect();
    if device.target == Target::Mgt {
        let members = cluster.mgs_members();
        others = if members.replicas.is_empty() { others } else { members.replicas.into_keys().collect() };
    }
    others.retain(|other| *other != device.replica);
    let healths = join_all(others.iter().map(|other| cluster.replica_health(device.target, *other))).await;
    let reached = others.into_iter().zip(healths).filter_map(|(other, health)| Some((other, health.ok()?)));
    reached.filter(|(_, health)| health.role != Role::Joining).collect()
}

/// Fails unless the group needs `survivor` to go on alone, and has no better member for that.
async fn check_needed(node: &Node, survivor: Option<&Survivor>, device: DeviceId) -> Result<()> {
    let (target, reached) = (device.target, reach_others(node, device).await);
    let voters = survivor.map_or(0, |survivor| survivor.voters.len());
    let name = |replica: &ReplicaIndex| format!("{target}.{}", replica.0);
    if voters > 0 && !reached.is_empty() && 2 * (reached.len() + 1) > voters {
        let names: Vec<_> = reached.iter().map(|(replica, _)| name(replica)).collect();
        return Err(Error::invalid(format!(
            "{target} has a majority with {}; start this server, and use `sheen replace` for members that are lost",
            names.join(" and ")
        )));
    }
    let own = survivor.map_or((0, 0), |survivor| survivor.last_entry);
    let last_entry = |health: &Health| {
        let counter = |name| health.counters.get(name).copied().unwrap_or(0);
        (counter("last_entry_term"), counter("last_entry"))
    };
    match reached
        .iter()
        .max_by_key(|(_, health)| last_entry(health))
        .filter(|(_, health)| last_entry(health) > own)
    {
        Some((better, _)) => Err(Error::invalid(format!(
            "{} is running, and is further on; if {target} has no majority, stop that one and recover it instead",
            name(better)
        ))),
        None => Ok(()),
    }
}

fn nothing_to_recover(device: DeviceId) -> Error {
    Error::invalid(format!("{device} is the only member, so there is nothing to recover; start its server"))
}

/// A member of an MDT that can go on alone.
pub struct MdtRecovery {
    node: Node,
    survivor: Survivor,
}

impl MdtRecovery {
    /// It changes nothing. The MGS must be running.
    pub async fn plan(node: &Node, superblock: &Superblock, disk: Rc<dyn Disk>) -> Result<Self> {
        let device = superblock.label.device;
        node.cluster.current_map().await.place_of(&device).ok_or(Error::Retired)?;
        let survivor = Survivor::open(node, superblock, disk, mdt::apply).await?;
        if survivor.is_alone {
            return Err(nothing_to_recover(device));
        }
        if mdt::tables::Tables(survivor.rows()).counters()?.is_none() {
            return Err(Error::invalid(format!("{device} is empty; recover another member")));
        }
        check_needed(node, Some(&survivor), device).await?;
        Ok(Self { node: node.clone(), survivor })
    }

    /// The members that it gives up.
    pub fn lost(&self) -> Vec<ReplicaIndex> {
        self.survivor.voters.iter().copied().filter(|voter| *voter != self.survivor.device.replica).collect()
    }

    /// The names of the snapshots that it has not taken part in.
    pub async fn missed_snapshots(&self) -> Result<Vec<Vec<u8>>> {
        let mut after = mdt::tables::Tables(self.survivor.rows()).clock()?.epoch;
        let mut names = Vec::new();
        while let page =
            self.node.cluster.order::<Vec<Snapshot>>(|_| mgs::Request::Snapshots { after }).await?
            && let Some(last) = page.last()
        {
            after = last.epoch;
            names.extend(page.into_iter().map(|snapshot| snapshot.name));
        }
        Ok(names)
    }

    /// Makes it the only member.
    pub async fn carry_out(self) -> Result<()> {
        let Survivor { device, mark, .. } = self.survivor;
        self.node.cluster.order::<()>(|nonce| mgs::Request::Outlive { nonce, device, mark }).await?;
        mdt::survivor::go_on_alone(self.survivor.rows(), &*self.node.cluster.current_map().await)?;
        self.survivor.lead_alone(self.node.now()).await
    }
}

/// The newest copy that the recovery at `fork` did not hear of, if its device waits for that reason.
fn overlooked<'a>(fork: Fork, copies: &'a Collection, present: &ClusterMap) -> Result<Option<&'a Backup>> {
    let Some((_, backup)) = copies.by_version.range(fork.unheard()).next_back() else { return Ok(None) };
    let has_more_targets =
        mgt::backup::map_of(backup)?.targets.keys().any(|target| !present.targets.contains_key(target));
    Ok((!fork.has_diverged || has_more_targets).then_some(backup))
}

/// The newest that is left of the MGT: one of its members, or a copy that another device has kept.
pub struct MgtRecovery {
    node: Node,
    nids: Vec<String>,
    survivor: Option<Survivor>,
    /// The copy, if the member is older or is new.
    pub backup: Option<Backup>,
    /// The map that it goes on from.
    pub map: ClusterMap,
    newest: ClusterMap,
    /// The time of an earlier recovery that did not hear of the copy, if changes have been made since. Those are lost.
    pub undoes: Option<Timestamp>,
    /// The devices whose copies have not been seen, and may be newer.
    pub unheard: Vec<(Target, ReplicaIndex)>,
}

impl MgtRecovery {
    /// Adds to `copies` those that running servers offer at `nids`, where the member is to be served. Its device may
    /// be blank, and then there is no `member`. It changes nothing.
    pub async fn plan(
        node: &Node,
        (device, nids): (DeviceId, &Nids),
        member: Option<(&Superblock, Rc<dyn Disk>)>,
        copies: Collection,
    ) -> Result<Self> {
        let server = node.bind(nids)?;
        let survivor = match member {
            Some((superblock, disk)) => Some(Survivor::open(node, superblock, disk, mgt::apply).await?),
            None => None,
        };
        let own_map = survivor.as_ref().map(|survivor| mgt::map(survivor.rows())).transpose()?;
        // One that was formatted anew has had no target register.
        let own_map = own_map.filter(|map| map.mdts().next().is_some() || map.osts().next().is_some());
        if let Some(members) = own_map.as_ref().and_then(|map| map.targets.get(&Target::Mgt)) {
            node.cluster.suggest_mgs(members.clone());
        }
        let (needed, copies) =
            tokio::join!(biased; check_needed(node, survivor.as_ref(), device), copies.listen(node, server));
        needed?;
        let last = copies.by_version.values().next_back();
        let last = last.filter(|backup| own_map.as_ref().is_none_or(|map| map.version < backup.version));
        let newest =
            last.map(mgt::backup::map_of).transpose()?.or_else(|| own_map.clone()).unwrap_or_default();
        let fork =
            survivor.as_ref().map(|survivor| mgt::backup::fork(survivor.rows())).transpose()?.flatten();
        let overlooked = fork.map(|fork| overlooked(fork, &copies, &newest)).transpose()?.flatten();
        let undoes = fork
            .filter(|fork| (fork.has_diverged || fork.has_dropped) && overlooked.is_some())
            .map(|fork| fork.time);
        let backup = overlooked.or(last).cloned();
        let map = match (&backup, own_map) {
            (Some(backup), _) => mgt::backup::map_of(backup)?,
            (None, Some(_)) if survivor.as_ref().is_some_and(|survivor| survivor.is_alone) => {
                return Err(nothing_to_recover(device));
            }
            (None, Some(map)) => map,
            (None, None) => {
                return Err(Error::invalid(
                    "no copy of the MGT was found; start the servers of the MDTs and OSTs, which offer theirs",
                ));
            }
        };
        let mut unheard = Vec::new();
        for (target, chain) in map.targets.iter().filter(|(target, _)| **target != Target::Mgt) {
            let silent = chain
                .iter()
                .filter(|(_, place)| place.volume.is_some_and(|volume| !copies.volumes.contains(&volume)));
            unheard.extend(silent.map(|(replica, _)| (*target, replica)));
        }
        let nids = nids.iter().map(ToString::to_string).collect();
        Ok(Self { node: node.clone(), nids, survivor, backup, map, newest, undoes, unheard })
    }

    /// Takes the device that has just been formatted for a plan with no member.
    pub async fn use_blank(&mut self, superblock: &Superblock, disk: Rc<dyn Disk>) -> Result<()> {
        self.survivor = Some(Survivor::open(&self.node, superblock, disk, mgt::apply).await?);
        Ok(())
    }

    /// Makes the device the only member.
    pub async fn carry_out(self) -> Result<()> {
        let survivor = self.survivor.ok_or(Error::invalid("the MGT has no device"))?;
        if let Some(backup) = &self.backup {
            mgt::backup::restore(survivor.rows(), backup)?;
        }
        mgt::backup::go_on_alone(
            survivor.rows(),
            (survivor.device, self.nids),
            &self.newest,
            self.node.now(),
        )?;
        survivor.lead_alone(self.node.now()).await
    }
}
