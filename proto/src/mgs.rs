//! Requests to the MGS.

use std::collections::BTreeSet;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::key::{KeyChange, Rank};
use crate::map::DeviceId;
use crate::pool::PoolChange;
use crate::snapshot::Retention;
use crate::{Epoch, OstIndex, ReplicaIndex, Target};

/// A replica of an OST may serve for this long from when it asked for a renewal that was granted.
pub const CHAIN_LEASE: Duration = Duration::from_secs(2);
/// A replica that has been silent for this long leaves its chain. The margin over the lease covers
/// clocks that run at different rates.
pub const SILENCE: Duration = Duration::from_millis(2400);

/// A request to the MGS.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[expect(missing_docs, reason = "each variant explains its fields")]
pub enum Request {
    /// Answered by the [`ClusterMap`](crate::map::ClusterMap), or `None` unless it is newer than
    /// `known_version`. With `wait`, the MGS waits a while for a newer one.
    Map { known_version: u64, wait: bool },
    /// Changes a pool, once for each random `nonce`. Answered by `()`.
    Pool { nonce: u128, name: String, change: PoolChange },
    /// Answered by the [`Schedule`](crate::scrub::Schedule).
    Schedule,
    /// Sets how often the MGS scrubs, once for each `nonce`. Answered by `()`.
    SetSchedule { nonce: u128, every: Option<Duration> },
    /// Takes a snapshot, once for each `nonce`. Answered by `()`.
    TakeSnapshot { nonce: u128, name: Vec<u8> },
    /// Deletes a snapshot, once for each `nonce`. Answered by `()`.
    DeleteSnapshot { nonce: u128, name: Vec<u8> },
    /// Answered by some [`Snapshot`](crate::snapshot::Snapshot)s that are newer than `after`, and none at the end.
    Snapshots { after: Epoch },
    /// Answered by the [`Retention`], if there is one.
    Retention,
    /// Sets or drops it, once for each `nonce`. Answered by `()`.
    SetRetention { nonce: u128, retention: Option<Retention> },
    /// Changes the keys of `name`, once for each `nonce`. Answered by the newest as a
    /// [`Wrapped`](crate::key::Wrapped), if the change makes one.
    Key { nonce: u128, name: String, change: KeyChange },
    /// Answered by some [`Record`](crate::key::Record)s whose names come after this one, and none at the end.
    Keys { after: String },
    /// Has a replica leave its target, once for each `nonce`. Answered by `()`, before it has left.
    Remove { nonce: u128, target: Target, replica: ReplicaIndex },
    /// Closes OSTs to new files or opens them, once for each `nonce`. Answered by `()`.
    Close { nonce: u128, osts: BTreeSet<OstIndex>, closed: bool },
    /// Servers only: announces where a device of the file system `cluster` is served. `mark` is the
    /// last batch in its journal, `version` the newest chain that it knows of, and `backup` the version of its copy of
    /// the MGT. Answered by the version of the map that has it, or `None` if it has been used with a newer MGT.
    Register { cluster: u128, device: DeviceId, nids: Vec<String>, mark: u64, version: u64, backup: u64 },
    /// Servers only: the device's journal has got to `mark`, so a copy without that batch is stale.
    /// With `parting` the MGS stores that at once. Answered by `()`.
    Mark { device: DeviceId, mark: u64, parting: bool },
    /// Servers only: asks for a lease on `version` of an OST's chain, and gives up any on an older
    /// one. Answered by whether it is granted.
    Renew { device: DeviceId, version: u64 },
    /// Servers only: the device's server is stopping, and has given up its lease on `version`. Answered by `()`.
    Part { device: DeviceId, version: u64 },
    /// Servers only: changes a target's chain, if it is still at `version`. Answered by `()`.
    Reshape { target: Target, version: u64, replica: ReplicaIndex, change: Reshape },
    /// Servers only: gives a replica's place to a new, empty device, once for each `nonce`. Answered by `()`.
    Replace { nonce: u128, device: DeviceId },
    /// Servers only: adds a new, empty device to its target, once for each `nonce`. The replica that it `succeeds`
    /// leaves when it has caught up. Answered by `()`, before that.
    Join { nonce: u128, device: DeviceId, succeeds: Option<ReplicaIndex> },
    /// Servers only: answered by the newest [`Backup`](crate::recovery::Backup).
    Backup,
    /// Servers only: answered by the [`Departure`](crate::recovery::Departure) of a replica of an OST whose journal ends
    /// at `mark`, if it is known to have all that came before.
    Departure { device: DeviceId, mark: u64 },
    /// Servers only: retires the other members of the device's group, or the replicas of its OST that are in sync,
    /// once for each `nonce`. Answered by `()`.
    Outlive { nonce: u128, device: DeviceId, mark: u64 },
    /// Servers only: answered by whether a recovery has gone on without the device that has this volume.
    WasGivenUp(u128),
}

impl Request {
    /// The least key that may ask for it.
    pub fn needs(&self) -> Rank {
        match self {
            Self::Map { .. } | Self::Schedule | Self::Snapshots { .. } | Self::Retention => Rank::User,
            Self::Pool { .. }
            | Self::SetSchedule { .. }
            | Self::TakeSnapshot { .. }
            | Self::DeleteSnapshot { .. }
            | Self::SetRetention { .. }
            | Self::Remove { .. }
            | Self::Close { .. }
            | Self::Key { .. }
            | Self::Keys { .. } => Rank::Admin,
            Self::Register { .. }
            | Self::Mark { .. }
            | Self::Renew { .. }
            | Self::Part { .. }
            | Self::Join { .. }
            | Self::Reshape { .. }
            | Self::Backup
            | Self::Departure { .. }
            | Self::Outlive { .. }
            | Self::WasGivenUp(_)
            | Self::Replace { .. } => Rank::Server,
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
