//! Raft's state as Sheen stores it. `openraft`'s own types stay off the disk, so that its releases
//! cannot change the format.

use std::collections::BTreeSet;

use openraft::impls::leader_id_adv::LeaderId;
use openraft::type_config::alias::{EntryOf, LogIdOf, StoredMembershipOf, VoteOf};
use openraft::{EntryPayload, Membership};
use serde::{Deserialize, Serialize};

use super::{Proposal, Types};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Vote {
    term: u64,
    member: u64,
    committed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct EntryId {
    term: u64,
    leader: u64,
    pub(super) index: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Members {
    /// Two sets during a change of members, else one.
    voters: Vec<BTreeSet<u64>>,
    all: BTreeSet<u64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
enum Payload {
    Blank,
    Command(Vec<u8>),
    Members(Members),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Entry {
    pub(super) id: EntryId,
    payload: Payload,
}

/// How far the state machine has come.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Applied {
    pub(super) last: Option<EntryId>,
    pub(super) members: Option<(EntryId, Members)>,
}

/// A record of the journal.
#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Record {
    Vote(Vote),
    Append(Entry),
    /// Drops the entries from this index on.
    Truncate(u64),
}

impl From<&VoteOf<Types>> for Vote {
    fn from(vote: &VoteOf<Types>) -> Self {
        Self { term: vote.leader_id.term, member: vote.leader_id.node_id, committed: vote.committed }
    }
}

impl From<Vote> for VoteOf<Types> {
    fn from(vote: Vote) -> Self {
        Self { leader_id: LeaderId { term: vote.term, node_id: vote.member }, committed: vote.committed }
    }
}

impl From<LogIdOf<Types>> for EntryId {
    fn from(id: LogIdOf<Types>) -> Self {
        Self { term: id.leader_id.term, leader: id.leader_id.node_id, index: id.index }
    }
}

impl From<EntryId> for LogIdOf<Types> {
    fn from(id: EntryId) -> Self {
        Self::new(LeaderId { term: id.term, node_id: id.leader }, id.index)
    }
}

impl From<&Membership<u64, ()>> for Members {
    fn from(membership: &Membership<u64, ()>) -> Self {
        Self {
            voters: membership.get_joint_config().to_vec(),
            all: membership.nodes().map(|(id, ())| *id).collect(),
        }
    }
}

impl From<Members> for Membership<u64, ()> {
    fn from(members: Members) -> Self {
        Self::new_with_defaults(members.voters, members.all)
    }
}

impl From<EntryOf<Types>> for Entry {
    fn from(entry: EntryOf<Types>) -> Self {
        let payload = match entry.payload {
            EntryPayload::Blank => Payload::Blank,
            EntryPayload::Normal(Proposal(command)) => Payload::Command(command),
            EntryPayload::Membership(membership) => Payload::Members((&membership).into()),
        };
        Self { id: entry.log_id.into(), payload }
    }
}

impl From<Entry> for EntryOf<Types> {
    fn from(entry: Entry) -> Self {
        let payload = match entry.payload {
            Payload::Blank => EntryPayload::Blank,
            Payload::Command(command) => EntryPayload::Normal(Proposal(command)),
            Payload::Members(members) => EntryPayload::Membership(members.into()),
        };
        Self { log_id: entry.id.into(), payload }
    }
}

impl Applied {
    pub(super) fn membership(&self) -> StoredMembershipOf<Types> {
        let members = self.members.clone();
        members
            .map(|(id, members)| StoredMembershipOf::<Types>::new(Some(id.into()), members.into()))
            .unwrap_or_default()
    }
}
