//! A Raft group of one to five members, each over a volume.
//!
//! The leader runs a [`Service`] for its *tenure*. When that ends, so do all the service's tasks, and
//! the next leader starts a new one from the rows.

mod members;
mod network;
mod reach;
mod rows;
mod runtime;
mod server;
mod snapshot;
mod storage;
mod stored;
mod survivor;
mod watchdog;

use std::cell::Cell;
use std::fmt;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use openraft::async_runtime::WatchReceiver;
use openraft::type_config::alias::WatchReceiverOf;
use openraft::{Config, Raft, RaftMetrics, ReadPolicy, SnapshotPolicy};
pub(crate) use rows::{Changes, Rows};
use serde::Serialize;
use serde::de::DeserializeOwned;
pub(crate) use server::{Service, run};
use sheen_cluster::Validity;
use sheen_hw::Env;
use sheen_proto::map::DeviceId;
use sheen_proto::{Error, ReplicaIndex, Result, decode, encode};
use sheen_volume::MAX_RECORD;
pub(crate) use survivor::{Survivor, check_needed, nothing_to_recover};

use self::storage::{Member, Storage};

/// A member that has heard from the leader votes for no other for this long.
const LEADER_LEASE: Duration = Duration::from_secs(1);

/// Applies an encoded command, and returns its encoded outcome. It must depend on nothing else.
pub(crate) type Apply = fn(&Rows, &[u8]) -> Result<Vec<u8>>;

#[derive(Clone, Debug)]
struct Proposal(Bytes);

impl fmt::Display for Proposal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a command of {} bytes", self.0.len())
    }
}

openraft::declare_raft_types!(
    Types: D = Proposal, R = Result<Vec<u8>>, Node = (), AsyncRuntime = runtime::Runtime,
);

/// A running group, seen from one member.
#[derive(Clone)]
pub(crate) struct Group {
    raft: Raft<Types, Storage>,
    metrics: WatchReceiverOf<Types, RaftMetrics<Types>>,
    member: Rc<Member>,
    device: DeviceId,
    env: Env,
    /// From when a majority was last asked to acknowledge this leader, and did.
    lease: Rc<Cell<Option<Validity>>>,
}

fn failed(cause: impl fmt::Display) -> Error {
    Error::Io(format!("the Raft group failed: {cause}"))
}

/// A device that replaces another has forgotten its votes, so it must be a different member.
fn member_id(replica: ReplicaIndex, volume: u128) -> u64 {
    u64::try_from(volume >> 72).expect("56 bits") << 8 | u64::from(replica.0)
}

fn replica_of(member: u64) -> ReplicaIndex {
    ReplicaIndex(member.to_le_bytes()[0])
}

/// `capacity` is how many bytes of rows the device can hold.
fn config(capacity: u64) -> Result<Config> {
    // Entries are also purged by their size, in `Host::trim_log`.
    let kept = (capacity >> 16).clamp(16, 5000);
    let lease = u64::try_from(LEADER_LEASE.as_millis()).expect("a second");
    let config = Config {
        heartbeat_interval: 250,
        election_timeout_min: lease / 2,
        election_timeout_max: lease,
        enable_elect: false,
        enable_pre_vote: Some(true),
        // A leader that can send and not receive falls silent, so that the others elect a new one.
        quorum_loss_probe_interval: Some(3 * lease),
        // The alternative is a panic of the leader. The MGS refuses the stale copy behind it.
        allow_log_reversion: Some(true),
        // A fresh term's first entry commits all before it, which a restored leader's would not.
        enable_leader_restore: Some(false),
        snapshot_policy: SnapshotPolicy::LogsSinceLast(kept),
        max_in_snapshot_log_to_keep: kept,
        ..Config::default()
    };
    config.validate().map_err(failed)
}

impl Group {
    /// Whether there is no other member, not even one that is still catching up.
    fn is_alone(&self) -> bool {
        let now = self.metrics.borrow_watched();
        now.membership_config.nodes().map(|(member, ())| *member).eq([now.id])
    }

    /// `openraft` publishes nothing new while it waits for the device to store a vote.
    fn leads(&self) -> bool {
        let now = self.metrics.borrow_watched();
        now.state.is_leader() && self.member.stands_by(&now.vote)
    }

    /// Commits `command` durably on a majority, applies it, and returns its outcome. Without a
    /// majority it waits, until the tenure ends.
    pub(crate) async fn propose<T: DeserializeOwned>(&self, command: &impl Serialize) -> Result<T> {
        let command = Bytes::from(encode(command));
        if command.len() > MAX_RECORD - 64 {
            return Err(Error::invalid("the request is too large"));
        }
        loop {
            match self.raft.client_write(Proposal(command.clone())).await {
                Ok(applied) => return decode(&applied.data?),
                // Within one tenure, what is refused has not been logged.
                Err(_) => tokio::time::sleep(Duration::from_millis(20)).await,
            }
        }
    }

    /// Succeeds only if no other member can have begun to lead, so that [`Group::rows`] holds every
    /// command that has been answered.
    pub(crate) async fn confirm(&self) -> Result<()> {
        if !self.is_alone() && !self.lease.get().is_some_and(|lease| lease.holds(&self.env)) {
            // The margin covers clocks that run at different rates.
            let asked = Validity::from_now(&self.env, LEADER_LEASE * 4 / 5);
            Box::pin(self.raft.ensure_linearizable(ReadPolicy::ReadIndex))
                .await
                .map_err(|_| Error::NotReady)?;
            self.lease.set(Some(asked));
        }
        Ok(())
    }

    /// An encoded answer. A member that cannot read its rows is about to leave them to another.
    pub(crate) fn reply(&self, answer: Result<Vec<u8>>) -> Vec<u8> {
        let unreliable = self.rows().fault.initialized() && !self.is_alone();
        if unreliable { Err(Error::NotReady) } else { answer }
            .unwrap_or_else(|error| encode(&Result::<()>::Err(error)))
    }

    pub(crate) fn rows(&self) -> &Rows {
        &self.member.rows
    }

    /// Whether there is room for more rows. Near the limit it takes a checkpoint to know.
    pub(crate) async fn has_room(&self) -> bool {
        if self.rows().most_used() < self.rows().limit_and_used().0 {
            return true;
        }
        if self.rows().dirty_rows() > 0 {
            self.member.checkpoint().await;
        }
        let (limit, used) = self.rows().limit_and_used();
        used < limit
    }
}
