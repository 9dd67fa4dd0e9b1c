//! What a service may ask of its group: to commit a command, and to read rows that lack nothing that has been answered.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use openraft::async_runtime::WatchReceiver;
use openraft::type_config::alias::WatchReceiverOf;
use openraft::{Raft, RaftMetrics, ReadPolicy};
use serde::de::DeserializeOwned;
use sheen_cluster::Validity;
use sheen_hw::Env;
use sheen_proto::map::DeviceId;
use sheen_proto::{Error, Result, decode, encode};
use sheen_volume::{MAX_RECORD, Stored, stored};

use super::rows::Rows;
use super::storage::{Member, Storage};
use super::types::{LEADER_LEASE, Proposal, Types};

/// A running group, seen from one member.
#[derive(Clone)]
pub(crate) struct Group {
    pub(super) raft: Raft<Types, Storage>,
    pub(super) metrics: WatchReceiverOf<Types, RaftMetrics<Types>>,
    pub(super) member: Rc<Member>,
    pub(super) device: DeviceId,
    pub(super) env: Env,
    /// From when a majority was last asked to acknowledge this leader, and did.
    pub(super) lease: Rc<Cell<Option<Validity>>>,
}

impl Group {
    /// Whether there is no other member, not even one that is still catching up.
    pub(super) fn is_alone(&self) -> bool {
        let now = self.metrics.borrow_watched();
        now.membership_config.nodes().map(|(member, ())| *member).eq([now.id])
    }

    /// `openraft` publishes nothing new while it waits for the device to store a vote.
    pub(super) fn leads(&self) -> bool {
        let now = self.metrics.borrow_watched();
        now.state.is_leader() && self.member.stands_by(&now.vote)
    }

    /// Commits `command` durably on a majority, applies it, and returns its outcome. Without a
    /// majority it waits, until the tenure ends.
    pub(crate) async fn propose<T: DeserializeOwned>(&self, command: &impl Stored) -> Result<T> {
        let command = Bytes::from(stored::encode(command));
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
