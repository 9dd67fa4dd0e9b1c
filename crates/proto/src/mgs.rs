//! Requests to the MGS.

use serde::{Deserialize, Serialize};

use crate::Target;
use crate::map::Replica;

/// A request to the MGS.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Request {
    /// Answered by a [`Health`](crate::status::Health). It comes first in every target's requests.
    Health,
    /// Answered by the [`ClusterMap`](crate::map::ClusterMap), or `None` unless it is newer than `known_version`.
    Map {
        /// The version that the sender has.
        known_version: u64,
    },
    /// Servers only: announces where a target is served. Answered by `()`.
    Register {
        /// The target.
        target: Target,
        /// The file system that its device was formatted for.
        cluster: u128,
        /// The device and its addresses.
        replica: Replica,
    },
}
