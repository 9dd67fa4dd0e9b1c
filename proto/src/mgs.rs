//! Requests to the MGS.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::key::{KeyChange, Rank, Record, Wrapped};
use crate::map::{ClusterMap, DeviceId};
use crate::pool::PoolChange;
use crate::snapshot::{self, Snapshot};
use crate::{Epoch, OstIndex, ReplicaIndex, Target, recovery, requests, scrub};

/// A replica of an OST may serve for this long from when it asked for a renewal that was granted.
pub const CHAIN_LEASE: Duration = Duration::from_secs(2);
/// A replica that has been silent for this long leaves its chain. The margin over the lease covers
/// clocks that run at different rates.
pub const SILENCE: Duration = Duration::from_millis(2400);

requests! {
    /// A request to the MGS. One with a `nonce` takes effect once for each random value of that.
    #[derive(Clone, Debug, Serialize, Deserialize)]
    pub enum Request {
        /// Asks for the map, if it is newer than `known_version`. With `wait`, the MGS waits a while for a newer one.
        Map { known_version: u64, wait: bool } -> Option<Arc<ClusterMap>>;
        /// Changes a pool.
        Pool { nonce: u128, name: String, change: PoolChange } -> ();
        /// Asks when the MGS scrubs, and what it last found.
        Schedule -> scrub::Schedule;
        /// Sets how often it scrubs.
        SetSchedule { nonce: u128, every: Option<Duration> } -> ();
        /// Takes a snapshot.
        TakeSnapshot { nonce: u128, name: Vec<u8> } -> ();
        /// Deletes a snapshot.
        DeleteSnapshot { nonce: u128, name: Vec<u8> } -> ();
        /// Lists some snapshots that are newer than `after`, and none at the end.
        Snapshots { after: Epoch } -> Vec<Snapshot>;
        /// Asks for the schedule of snapshots.
        Retention -> Option<snapshot::Retention>;
        /// Sets or drops it.
        SetRetention { nonce: u128, retention: Option<snapshot::Retention> } -> ();
        /// Changes the keys of `name`. The reply is the newest, if the change makes one.
        Key { nonce: u128, name: String, change: KeyChange } -> Option<Wrapped>;
        /// Lists some keys whose names come after this one, and none at the end.
        Keys { after: String } -> Vec<Record>;
        /// Has a replica leave its target. It is answered before the replica has left.
        Remove { nonce: u128, target: Target, replica: ReplicaIndex } -> ();
        /// Closes OSTs to new files, or opens them.
        Close { nonce: u128, osts: BTreeSet<OstIndex>, closed: bool } -> ();
        /// Servers only: announces where a device of the file system `cluster` is served. `mark` is the last batch in
        /// its journal, `version` the newest chain that it knows of, and `backup` the stamp of its copy of the MGT.
        /// The reply is the version of the map that has it, or `None` if it has been used with a newer MGT.
        Register {
            cluster: u128,
            device: DeviceId,
            nids: Vec<String>,
            mark: u64,
            version: u64,
            backup: recovery::BackupStamp,
        } -> Option<u64>;
        /// Servers only: the device's journal has got to `mark`, so a copy without that batch is stale.
        /// With `parting` the MGS stores that at once.
        Mark { device: DeviceId, mark: u64, parting: bool } -> ();
        /// Servers only: asks whether it may have a lease on `version` of an OST's chain, and gives up any on an older one.
        /// It tells whether the chain has `reconciled` in that version.
        Renew { device: DeviceId, version: u64, reconciled: bool } -> bool;
        /// Servers only: the device's server is stopping, and has given up its lease on `version`.
        Part { device: DeviceId, version: u64 } -> ();
        /// Servers only: changes a target's chain, if it is still at `version`.
        ChangeChain { target: Target, version: u64, replica: ReplicaIndex, change: Reshape } -> ();
        /// Servers only: gives a replica's place to a new, empty device.
        Replace { nonce: u128, device: DeviceId } -> ();
        /// Servers only: adds a new, empty device to its target. The replica that it `succeeds` leaves when it has
        /// caught up. It is answered before that.
        Join { nonce: u128, device: DeviceId, succeeds: Option<ReplicaIndex> } -> ();
        /// Servers only: asks for the newest copy of the MGT.
        Backup -> recovery::Backup;
        /// Servers only: asks when a replica of an OST left, if its journal, which ends at `mark`, is known to have
        /// all that came before.
        Departure { device: DeviceId, mark: u64 } -> Option<recovery::Departure>;
        /// Servers only: retires the other members of the device's group, or the replicas of its OST that are in sync.
        Outlive { nonce: u128, device: DeviceId, mark: u64 } -> ();
        /// Servers only: asks whether a recovery has gone on without the device that has this volume.
        WasGivenUp { volume: u128 } -> bool;
    }
}

impl Request {
    /// The least key that may ask for it.
    pub fn needs(&self) -> Rank {
        match self {
            Self::Map(_) | Self::Schedule(_) | Self::Snapshots(_) | Self::Retention(_) => Rank::User,
            Self::Pool(_)
            | Self::SetSchedule(_)
            | Self::TakeSnapshot(_)
            | Self::DeleteSnapshot(_)
            | Self::SetRetention(_)
            | Self::Remove(_)
            | Self::Close(_)
            | Self::Key(_)
            | Self::Keys(_) => Rank::Admin,
            Self::Register(_)
            | Self::Mark(_)
            | Self::Renew(_)
            | Self::Part(_)
            | Self::Join(_)
            | Self::ChangeChain(_)
            | Self::Backup(_)
            | Self::Departure(_)
            | Self::Outlive(_)
            | Self::WasGivenUp(_)
            | Self::Replace(_) => Rank::Server,
        }
    }
}

/// What becomes of a replica.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reshape {
    /// It leaves the chain, and may lack writes that it had.
    Distrust,
    /// It has caught up, and joins the chain or has got its vote.
    Promote,
    /// It was leaving, and holds no lease or vote any more.
    Forget,
    /// It leaves the chain, with all that has been written so far.
    Drop,
}
