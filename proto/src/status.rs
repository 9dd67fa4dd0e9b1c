//! What a target reports about itself.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

/// What a replica does for its target.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Role {
    /// It leads the Raft group of the MGT or an MDT.
    Leader,
    /// It is another member of such a group.
    Follower,
    /// It takes an OST's writes.
    Head,
    /// It lies between the head and the tail.
    Middle,
    /// It is the last of several in the chain.
    Tail,
    /// It is not part of the chain or the group yet.
    #[default]
    Joining,
}

/// How far a replica can be relied on.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Condition {
    /// It is complete, and serves.
    #[default]
    InSync,
    /// It is copying what it lacks.
    Resyncing {
        /// How far it has got, from 0 to 99.
        percent: u8,
    },
    /// It cannot serve, for this reason.
    Waiting(String),
}

impl Condition {
    /// A resync that has got through `done` of `total`.
    pub fn resyncing(done: u64, total: u64) -> Self {
        let percent = u128::from(done) * 100 / u128::from(total.max(1));
        Self::Resyncing { percent: u8::try_from(percent.min(99)).expect("at most 99") }
    }
}

/// A running replica's state, space and counters.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Health {
    /// What it does.
    pub role: Role,
    /// Whether it is in sync.
    pub condition: Condition,
    /// Bytes that users can fill.
    pub total_bytes: u64,
    /// Bytes in use.
    pub used_bytes: u64,
    /// Bytes that can still be written.
    pub available_bytes: u64,
    /// Inodes on an MDT, objects on an OST.
    pub inodes: u64,
    /// An estimate of how many more fit.
    pub free_inodes: u64,
    /// How I/O reaches the device.
    pub engine: String,
    /// The device's sector size in bytes.
    pub sector_size: u32,
    /// Where the NFS data server beside this replica of an OST listens.
    pub data_server: Option<SocketAddr>,
    /// The version of the chain in which this replica of an OST had its newest operation.
    pub newest_term: u64,
    /// Counters since the server started, and current levels, by name.
    pub counters: BTreeMap<String, u64>,
}
