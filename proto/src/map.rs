//! The cluster map: which targets exist, and where they are served.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::key::Revocations;
use crate::layout::StripeSpec;
use crate::pool::Pools;
use crate::recovery::BackupStamp;
use crate::snapshot::Snapshots;
use crate::{MdtIndex, OstIndex, ReplicaIndex, Target};

/// MDT indexes lie below this.
pub const MAX_MDTS: u16 = 1024;
/// OST indexes lie below this.
pub const MAX_OSTS: u16 = 8192;
/// The indexes of replicas lie below this.
pub const REPLICA_INDEXES: u8 = 16;

/// The map, which the MGS owns.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ClusterMap {
    /// Rises with every change.
    pub version: u64,
    /// The file system's name, which starts the name of each target.
    pub name: String,
    /// The snapshots.
    pub snapshots: Arc<Snapshots>,
    /// Every target.
    pub targets: BTreeMap<Target, Chain>,
    /// The pools.
    pub pools: Pools,
    /// The keys that no server takes any more.
    pub revoked: Revocations,
    /// After a recovery of the MGT, the versions that copies can have of which it did not hear.
    pub unheard: Vec<Range<u64>>,
}

/// The replicas of one target. Those of an OST that are in sync form its chain, head first.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Chain {
    /// Rises when a replica starts, leaves, returns or is replaced, or its [`Phase`] changes.
    pub version: u64,
    /// An index is only a name, and there may be gaps.
    pub replicas: BTreeMap<ReplicaIndex, Replica>,
    /// Whether new files keep off this OST.
    pub closed: bool,
    /// Whether the MGT has been recovered without knowing which replicas are in sync. None leaves until they have reconciled.
    pub unconfirmed: bool,
}

/// The place of one device that holds a target.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Replica {
    /// The random identity that the device got when it was formatted, once there is one.
    pub volume: Option<u128>,
    /// The NIDs of the core that serves it.
    pub nids: Vec<String>,
    /// Whether it holds every write to the OST that was acknowledged. Raft groups keep their own count.
    pub in_sync: bool,
    /// Whether it is being added or removed.
    pub phase: Phase,
}

/// Where a replica is in its life.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Phase {
    /// It has been added, and has yet to catch up.
    Joining {
        /// The replica that leaves once it has.
        succeeds: Option<ReplicaIndex>,
    },
    /// It counts as one of the target's copies.
    #[default]
    Settled,
    /// It stays in the map until it can hold no lease and no vote.
    Leaving,
}

/// Says which device is speaking, or is spoken of.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeviceId {
    /// The target that it holds.
    pub target: Target,
    /// Which of the target's replicas it is.
    pub replica: ReplicaIndex,
    /// How many the target is formed with, or [`DeviceId::LATECOMER`]. The map says how many it has now.
    pub replicas: u8,
    /// Its own random identity.
    pub volume: u128,
}

impl DeviceId {
    /// The `replicas` of a device that comes to a target that exists, and so must never form it.
    pub const LATECOMER: u8 = 0;
}

impl fmt::Display for DeviceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.replicas {
            1 => write!(f, "{}", self.target),
            _ => write!(f, "{}.{}", self.target, self.replica.0),
        }
    }
}

impl Chain {
    /// The replicas, with their indexes.
    pub fn iter(&self) -> impl Iterator<Item = (ReplicaIndex, &Replica)> + Clone {
        self.replicas.iter().map(|(index, replica)| (*index, replica))
    }

    /// One replica.
    pub fn get(&self, index: ReplicaIndex) -> Option<&Replica> {
        self.replicas.get(&index)
    }

    /// The replicas that are neither joining nor leaving.
    pub fn settled(&self) -> impl Iterator<Item = (ReplicaIndex, &Replica)> + Clone {
        self.iter().filter(|(_, replica)| replica.phase == Phase::Settled)
    }

    /// Whether a replica of an OST that counts as a copy is out of sync.
    pub fn has_stale(&self) -> bool {
        self.settled().any(|(_, replica)| !replica.in_sync)
    }

    /// Whether every such replica is known to be in sync.
    pub fn is_whole(&self) -> bool {
        !self.unconfirmed && !self.has_stale()
    }

    /// The replicas that are in sync, head first.
    pub fn in_sync(&self) -> impl Iterator<Item = ReplicaIndex> + Clone {
        self.iter().filter(|(_, replica)| replica.in_sync).map(|(index, _)| index)
    }
}

impl ClusterMap {
    /// Whether that is the version of a copy of the MGT that a recovery did not hear of.
    pub fn is_unheard(&self, version: u64) -> bool {
        self.unheard.iter().any(|versions| versions.contains(&version))
    }

    /// Whether a device of `target` with that copy of the MGT knows better which replicas of an OST are in sync.
    pub fn overlooks(&self, target: Target, copy: BackupStamp) -> bool {
        let is_unconfirmed = self.targets.get(&target).is_some_and(|chain| chain.unconfirmed);
        self.is_unheard(if is_unconfirmed { copy.version } else { copy.regrouped })
    }

    /// The place of `device`, unless it has none or another device has taken it.
    pub fn place_of(&self, device: &DeviceId) -> Option<&Replica> {
        self.targets
            .get(&device.target)?
            .get(device.replica)
            .filter(|place| place.volume == Some(device.volume))
    }

    /// The MDTs, in order.
    pub fn mdts(&self) -> impl Iterator<Item = MdtIndex> {
        self.targets.keys().filter_map(|target| match target {
            Target::Mdt(index) => Some(*index),
            Target::Mgt | Target::Ost(_) => None,
        })
    }

    /// The OSTs that a new file with this layout may use. Nothing lands on a less protected OST unless it asks to.
    pub fn osts_for(&self, spec: &StripeSpec) -> Vec<OstIndex> {
        let chain = |ost: &OstIndex| self.targets.get(&Target::Ost(*ost));
        let copies = |ost: &OstIndex| chain(ost).map_or(0, |chain| chain.settled().count());
        let mut osts: Vec<_> = self.osts().collect();
        if !spec.osts.is_empty() {
            osts.clone_from(&spec.osts);
        } else if let Some(pool) =
            spec.pool.as_ref().and_then(|name| self.pools.get(name)).filter(|pool| !pool.is_empty())
        {
            osts.retain(|ost| pool.contains(ost));
        } else {
            let least = spec.first_ost.as_ref().map(copies).or(osts.iter().map(copies).max()).unwrap_or(0);
            osts.retain(|ost| copies(ost) >= least);
        }
        osts.retain(|ost| chain(ost).is_some_and(|chain| !chain.closed));
        osts
    }

    /// The OSTs, in order.
    pub fn osts(&self) -> impl Iterator<Item = OstIndex> {
        self.targets.keys().filter_map(|target| match target {
            Target::Ost(index) => Some(*index),
            Target::Mgt | Target::Mdt(_) => None,
        })
    }
}
