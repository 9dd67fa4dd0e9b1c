//! A member whose server is stopped, and that is to go on without the others.

use std::collections::BTreeSet;
use std::rc::Rc;

use futures_util::future::join_all;
use sheen_cluster::ServerContext;
use sheen_hw::disk::Disk;
use sheen_proto::map::DeviceId;
use sheen_proto::status::{Health, Role};
use sheen_proto::{Error, ReplicaIndex, Result, Target, Timestamp};
use sheen_volume::{Committer, Superblock, Volume};

use super::rows::Rows;
use super::server::PAGE_CACHE_BYTES;
use super::storage::Member;
use super::types::{Apply, member_id, replica_of};

/// Nobody knows which terms the lost members have reached. So the new one follows the clock, this many to a second.
const TERMS_PER_SECOND: u64 = 1 << 16;

pub(crate) struct Survivor {
    pub(crate) device: DeviceId,
    /// The group's voters, as far as it knows. A device that has never been in a group knows of none.
    pub(crate) voters: BTreeSet<ReplicaIndex>,
    pub(crate) is_alone: bool,
    /// The term and the index of its last entry.
    pub(crate) last_entry: (u64, u64),
    /// The last batch of its journal.
    pub(crate) mark: u64,
    member: Member,
    committer: Committer,
}

impl Survivor {
    /// Its rows show its whole log, since any entry may have been committed. Nothing is stored yet.
    pub(crate) async fn open(
        node: &ServerContext,
        superblock: &Superblock,
        disk: Rc<dyn Disk>,
        apply: Apply,
    ) -> Result<Self> {
        let device = superblock.label.device;
        let Volume { index, batches, last_batch, committer } =
            Volume::open(&node.env, disk, superblock, PAGE_CACHE_BYTES).await?;
        let member = Member::recover(Rows::new(index), &batches, last_batch, apply)?;
        let voters = member.apply_whole_log()?;
        Ok(Self {
            device,
            is_alone: voters.iter().eq([&member_id(device.replica, device.volume)]),
            voters: voters.into_iter().map(replica_of).collect(),
            last_entry: member.last_entry().map_or((0, 0), |last| (last.term, last.index)),
            mark: last_batch,
            member,
            committer,
        })
    }

    pub(crate) fn rows(&self) -> &Rows {
        &self.member.rows
    }

    /// Makes it the group's only member. One checkpoint stores that, with all that has been put in its rows.
    pub(crate) async fn lead_alone(mut self, now: Timestamp) -> Result<()> {
        let least_term = now.secs.clamp(0, 1 << 40).cast_unsigned() * TERMS_PER_SECOND;
        self.member.lead_alone(member_id(self.device.replica, self.device.volume), least_term);
        self.committer.checkpoint(&self.member).await
    }
}

/// The other members of the group of `device` that answer, and hold its rows.
async fn reach_others(node: &ServerContext, device: DeviceId) -> Vec<(ReplicaIndex, Health)> {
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
pub(crate) async fn check_needed(
    node: &ServerContext,
    survivor: Option<&Survivor>,
    device: DeviceId,
) -> Result<()> {
    let target = device.target;
    let reached = reach_others(node, device).await;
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

pub(crate) fn nothing_to_recover(device: DeviceId) -> Error {
    Error::invalid(format!("{device} is the only member, so there is nothing to recover; start its server"))
}
