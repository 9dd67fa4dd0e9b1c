//! What `openraft` is instantiated with, and how members are numbered.

use std::fmt;
use std::time::Duration;

use bytes::Bytes;
use sheen_proto::{Error, ReplicaIndex, Result};

use super::rows::Rows;
use super::runtime::Runtime;

/// A member that has heard from the leader votes for no other for this long.
pub(super) const LEADER_LEASE: Duration = Duration::from_secs(1);

/// Applies an encoded command, and returns its encoded outcome. It must depend on nothing else.
pub(crate) type Apply = fn(&Rows, &[u8]) -> Result<Vec<u8>>;

#[derive(Clone, Debug)]
pub(super) struct Proposal(pub(super) Bytes);

impl fmt::Display for Proposal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a command of {} bytes", self.0.len())
    }
}

openraft::declare_raft_types!(
    pub(super) Types: D = Proposal, R = Result<Vec<u8>>, Node = (), AsyncRuntime = Runtime,
);

pub(super) fn failed(cause: impl fmt::Display) -> Error {
    Error::Io(format!("the Raft group failed: {cause}"))
}

/// A device that replaces another has forgotten its votes, so it must be a different member.
pub(super) fn member_id(replica: ReplicaIndex, volume: u128) -> u64 {
    u64::try_from(volume >> 72).expect("56 bits") << 8 | u64::from(replica.0)
}

pub(super) fn replica_of(member: u64) -> ReplicaIndex {
    ReplicaIndex(member.to_le_bytes()[0])
}
