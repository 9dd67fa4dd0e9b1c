//! Going on with one member of an MDT, whose server is stopped, after the group has lost its majority.
//!
//! The MGS retires the other members, and one checkpoint then changes the member's device. A run that is interrupted
//! in between can be made again.

use std::rc::Rc;

use sheen_cluster::ServerContext;
use sheen_hw::disk::Disk;
use sheen_proto::mds::LEASE_TIME;
use sheen_proto::{Error, ReplicaIndex, Result, mgs};
use sheen_volume::Superblock;

use super::mdt;
use crate::raft::{Survivor, check_needed, nothing_to_recover};

/// A member of an MDT that can go on alone.
pub struct MdtRecovery {
    node: ServerContext,
    survivor: Survivor,
}

impl MdtRecovery {
    /// It changes nothing. The MGS must be running.
    pub async fn plan(node: &ServerContext, superblock: &Superblock, disk: Rc<dyn Disk>) -> Result<Self> {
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
        while let page = self.node.cluster.order(|_| mgs::Snapshots { after }).await?
            && let Some(last) = page.last()
        {
            after = last.epoch;
            names.extend(page.into_iter().map(|snapshot| snapshot.name));
        }
        Ok(names)
    }

    /// Makes it the only member, once the leases that the group gave have ended.
    pub async fn carry_out(self) -> Result<()> {
        let Survivor { device, mark, .. } = self.survivor;
        self.node.cluster.order(|nonce| mgs::Outlive { nonce, device, mark }).await?;
        // Every session is about to be evicted unasked, so no client may still trust its caches.
        tokio::time::sleep(LEASE_TIME).await;
        mdt::survivor::go_on_alone(self.survivor.rows(), &*self.node.cluster.current_map().await)?;
        self.survivor.lead_alone(self.node.now()).await
    }
}
