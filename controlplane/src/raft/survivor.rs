//! A member whose server is stopped, and that is to go on without the others.

use std::collections::BTreeSet;
use std::rc::Rc;

use sheen_cluster::Node;
use sheen_hw::disk::Disk;
use sheen_proto::map::DeviceId;
use sheen_proto::{ReplicaIndex, Result, Timestamp};
use sheen_volume::{Committer, Superblock, Volume};

use super::server::PAGE_CACHE_BYTES;
use super::storage::Member;
use super::{Apply, Rows, member_id, replica_of};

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
        node: &Node,
        superblock: &Superblock,
        disk: Rc<dyn Disk>,
        apply: Apply,
    ) -> Result<Self> {
        let device = superblock.label.device;
        let Volume { index, batches, last_batch, committer } =
            Volume::open(&node.env, disk, superblock, PAGE_CACHE_BYTES).await?;
        let member = Member::recover(Rows::new(index), (&batches, last_batch), apply)?;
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
