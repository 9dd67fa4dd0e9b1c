//! The cluster map: which targets exist, and where they are served.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{Epoch, OstIndex, Target};

/// MDT indexes lie below this.
pub const MAX_MDTS: u16 = 1024;
/// OST indexes lie below this.
pub const MAX_OSTS: u16 = 8192;

/// The map, which the MGS owns.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ClusterMap {
    /// Rises with every change.
    pub version: u64,
    /// The file system's name, which starts the name of each target.
    pub name: String,
    /// The current epoch.
    pub epoch: Epoch,
    /// Every MDT and OST.
    pub targets: BTreeMap<Target, Chain>,
}

/// The copies of one target, head first.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Chain {
    /// Rises when the set or the order of replicas changes.
    pub version: u64,
    /// The replicas.
    pub replicas: Vec<Replica>,
}

/// One device that holds a target.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Replica {
    /// The random identity that the device got when it was formatted.
    pub volume: u128,
    /// The NIDs of the core that serves it.
    pub nids: Vec<String>,
}

impl ClusterMap {
    /// The OSTs, in order.
    pub fn osts(&self) -> impl Iterator<Item = OstIndex> {
        self.targets.keys().filter_map(|target| match target {
            Target::Ost(index) => Some(*index),
            Target::Mgt | Target::Mdt(_) => None,
        })
    }
}
