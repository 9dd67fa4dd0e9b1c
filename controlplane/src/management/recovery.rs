//! Going on with one member of the MGT, or with a copy of it, while the MGS is stopped. One checkpoint changes the device.

use std::collections::BTreeSet;
use std::rc::Rc;

use sheen_cluster::{Collection, ServerContext};
use sheen_hw::disk::Disk;
use sheen_lnet::Nids;
use sheen_proto::map::{Chain, ClusterMap, DeviceId};
use sheen_proto::recovery::Backup;
use sheen_proto::{Error, OstIndex, ReplicaIndex, Result, Target, Timestamp};
use sheen_volume::Superblock;

use super::mgt;
use super::mgt::backup::Fork;
use crate::raft::{Survivor, check_needed, nothing_to_recover};

/// The newest copy that the recovery at `fork` did not hear of, if its device waits for that reason.
fn overlooked<'a>(fork: &Fork, copies: &'a Collection, present: &ClusterMap) -> Result<Option<&'a Backup>> {
    let is_unheard = |backup: &&Backup| present.is_unheard(backup.stamp.version);
    let Some(backup) = copies.by_version.values().rfind(is_unheard) else { return Ok(None) };
    let has_more_targets =
        mgt::backup::map_of(backup)?.targets.keys().any(|target| !present.targets.contains_key(target));
    let is_in_doubt = present.targets.keys().any(|target| present.overlooks(*target, backup.stamp));
    Ok((!fork.has_diverged || has_more_targets || is_in_doubt).then_some(backup))
}

/// The newest that is left of the MGT: one of its members, or a copy that another device has kept.
pub struct MgtRecovery {
    node: ServerContext,
    nids: Vec<String>,
    survivor: Option<Survivor>,
    /// The copy, if the member is older or is new.
    pub backup: Option<Backup>,
    /// The map that it goes on from.
    pub map: ClusterMap,
    newest: ClusterMap,
    /// The OSTs that have gone on without a replica since the recovery that this one undoes.
    dropped: BTreeSet<OstIndex>,
    /// The time of an earlier recovery that did not hear of the copy, if changes have been made since. Those are lost.
    pub undoes: Option<Timestamp>,
    /// The devices whose copies have not been seen, and may be newer.
    pub unheard: Vec<(Target, ReplicaIndex)>,
    /// The OSTs of which it is not known which replicas are in sync. Each waits for all that may be.
    pub unconfirmed: Vec<Target>,
}

impl MgtRecovery {
    /// Adds to `copies` those that running servers offer at the NIDs of `place`, where the member is to be served. Its
    /// device may be blank, and then there is no `member`. It changes nothing.
    pub async fn plan(
        node: &ServerContext,
        place: (DeviceId, &Nids),
        member: Option<(&Superblock, Rc<dyn Disk>)>,
        copies: Collection,
    ) -> Result<Self> {
        let (device, nids) = place;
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
        let last =
            last.filter(|backup| own_map.as_ref().is_none_or(|map| map.version < backup.stamp.version));
        let newest =
            last.map(mgt::backup::map_of).transpose()?.or_else(|| own_map.clone()).unwrap_or_default();
        let fork =
            survivor.as_ref().map(|survivor| mgt::backup::fork(survivor.rows())).transpose()?.flatten();
        let overlooked = fork.as_ref().map(|fork| overlooked(fork, &copies, &newest)).transpose()?.flatten();
        let undone = fork.filter(|_| overlooked.is_some());
        let undoes = undone.as_ref().filter(|fork| fork.has_diverged).map(|fork| fork.time);
        let dropped = undone.map(|fork| fork.dropped).unwrap_or_default();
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
        let is_in_doubt = |target: &Target, replica| {
            let has_left = |later: &Chain| !later.in_sync().any(|other| other == replica);
            unheard.contains(&(*target, replica)) || newest.targets.get(target).is_some_and(has_left)
        };
        let unconfirmed = map.osts().map(Target::Ost).filter(|ost| {
            let chain = &map.targets[ost];
            chain.replicas.len() > 1 && chain.in_sync().any(|replica| is_in_doubt(ost, replica))
        });
        let unconfirmed = unconfirmed.collect();
        let nids = nids.iter().map(ToString::to_string).collect();
        Ok(Self {
            node: node.clone(),
            nids,
            survivor,
            backup,
            map,
            newest,
            dropped,
            undoes,
            unheard,
            unconfirmed,
        })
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
        mgt::backup::keep_chains(survivor.rows(), &self.newest, &self.dropped)?;
        mgt::backup::begin_fork(survivor.rows(), &self.unconfirmed, self.dropped, self.node.now())?;
        mgt::backup::go_on_alone(survivor.rows(), survivor.device, self.nids, &self.newest)?;
        survivor.lead_alone(self.node.now()).await
    }
}
