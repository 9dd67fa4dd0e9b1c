//! How the MGT stores what is also sent. A message may so change, and leave the devices as they are.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_with::{As, Same};
use sheen_proto::key::{Claim, KeyChange, Power, Record};
use sheen_proto::map::{Chain, ClusterMap, Phase, Replica};
use sheen_proto::mgs::Reshape;
use sheen_proto::pool::PoolChange;
use sheen_proto::recovery::Departure;
use sheen_proto::scrub::Findings;
use sheen_proto::snapshot::{Retention, Snapshot, Snapshots};
use sheen_proto::{Epoch, Fid, OstIndex, ReplicaIndex, Target, Timestamp};

use crate::stored_as::stored_as;

stored_as! {
    ClusterMap => StoredClusterMap,
    Snapshots => StoredSnapshots,
    Chain => StoredChain,
    Replica => StoredReplica,
    Phase => StoredPhase,
    Reshape => StoredReshape,
    Departure => StoredDeparture,
    PoolChange => StoredPoolChange,
    Record => StoredRecord,
    KeyChange => StoredKeyChange,
    Snapshot => StoredSnapshot,
    Retention => StoredRetention,
    Findings => StoredFindings,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "ClusterMap")]
pub(super) struct StoredClusterMap {
    version: u64,
    name: String,
    #[serde(with = "As::<Arc<StoredSnapshots>>")]
    snapshots: Arc<Snapshots>,
    #[serde(with = "As::<BTreeMap<Same, StoredChain>>")]
    targets: BTreeMap<Target, Chain>,
    pools: BTreeMap<String, BTreeSet<OstIndex>>,
    revoked: BTreeMap<String, u64>,
    /// It has a row of its own.
    #[serde(skip)]
    unheard: Vec<std::ops::Range<u64>>,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Snapshots")]
pub(super) struct StoredSnapshots {
    epoch: Epoch,
    kept: BTreeSet<Epoch>,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Chain")]
pub(super) struct StoredChain {
    version: u64,
    #[serde(with = "As::<BTreeMap<Same, StoredReplica>>")]
    replicas: BTreeMap<ReplicaIndex, Replica>,
    closed: bool,
    /// It has a row of its own.
    #[serde(skip)]
    unconfirmed: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Replica")]
pub(super) struct StoredReplica {
    volume: Option<u128>,
    nids: Vec<String>,
    in_sync: bool,
    #[serde(with = "As::<StoredPhase>")]
    phase: Phase,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Phase")]
pub(super) enum StoredPhase {
    Joining { succeeds: Option<ReplicaIndex> },
    Settled,
    Leaving,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Reshape")]
pub(super) enum StoredReshape {
    Distrust,
    Promote,
    Forget,
    Drop,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Departure")]
pub(super) struct StoredDeparture {
    version: u64,
    chain: u64,
    epoch: Epoch,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "PoolChange")]
pub(super) enum StoredPoolChange {
    New(BTreeSet<OstIndex>),
    Add(BTreeSet<OstIndex>),
    Remove(BTreeSet<OstIndex>),
    Destroy,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Record")]
pub(super) struct StoredRecord {
    claim: Claim,
    oldest: u64,
    since: Timestamp,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "KeyChange")]
pub(super) enum StoredKeyChange {
    Issue(Power),
    Rotate,
    RevokeOld,
    Revoke { unknown: bool },
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Snapshot")]
pub(super) struct StoredSnapshot {
    epoch: Epoch,
    name: Vec<u8>,
    time: Timestamp,
    scheduled: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Retention")]
pub(super) struct StoredRetention {
    every: Duration,
    last: u32,
    hourly: u32,
    daily: u32,
    weekly: u32,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Findings")]
pub(super) struct StoredFindings {
    checked_bytes: u64,
    repaired_bytes: u64,
    lost: BTreeSet<Fid>,
    faults: Vec<String>,
}
