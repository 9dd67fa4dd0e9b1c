//! Raft's state as Sheen stores and sends it. `openraft`'s own types stay off the disk and the wire, so that its releases
//! cannot change the format.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use openraft::impls::leader_id_adv::LeaderId;
use openraft::type_config::alias::{EntryOf, LogIdOf, SnapshotMetaOf, StoredMembershipOf, VoteOf};
use openraft::{EntryPayload, Membership};
use serde::{Deserialize, Deserializer, Serialize, de};
use sheen_volume::Stored;

use super::types::{Proposal, Types};

/// `openraft` adds to terms and indexes without a check.
fn count<'de, D: Deserializer<'de>>(from: D) -> Result<u64, D::Error> {
    Some(u64::deserialize(from)?)
        .filter(|count| *count < 1 << 62)
        .ok_or(de::Error::custom("too high a count"))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Vote {
    #[serde(deserialize_with = "count")]
    pub(super) term: u64,
    member: u64,
    committed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct EntryId {
    #[serde(deserialize_with = "count")]
    pub(super) term: u64,
    leader: u64,
    #[serde(deserialize_with = "count")]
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
    Command(Bytes),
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

/// The row that a checkpoint keeps of Raft's own state.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Checkpoint {
    pub(super) vote: Option<Vote>,
    pub(super) applied: Applied,
    /// The log, by index.
    pub(super) entries: BTreeMap<u64, Entry>,
}

impl Stored for Checkpoint {}

/// A record of the journal.
#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Record {
    Vote(Vote),
    Append(Entry),
    /// Drops the entries from this index on.
    Truncate(u64),
}

impl Stored for Record {}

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

impl Vote {
    /// Whether a leader with this vote can have `entry` in its log.
    pub(super) fn covers(self, entry: Option<EntryId>) -> bool {
        self.committed && entry.is_none_or(|entry| (entry.term, entry.leader) <= (self.term, self.member))
    }
    /// Whether both are for the same member in the same term.
    pub(super) fn agrees(self, other: Self) -> bool {
        (self.term, self.member) == (other.term, other.member)
    }
}

impl EntryId {
    /// Whether one log can have both.
    pub(super) fn fits(self, other: Self) -> bool {
        let terms = (self.term, self.leader).cmp(&(other.term, other.leader));
        terms.is_eq() || terms == self.index.cmp(&other.index)
    }
}

impl Entry {
    /// Whether `entries` can come after `previous` in a log.
    pub(super) fn follow(previous: Option<EntryId>, entries: &[Self]) -> bool {
        let ids = previous.into_iter().chain(entries.iter().map(|entry| entry.id));
        ids.is_sorted_by(|a, b| {
            a.index.checked_add(1) == Some(b.index) && (a.term, a.leader) <= (b.term, b.leader)
        }) && (previous.is_some() || entries.first().is_none_or(|first| first.id.index == 0))
    }

    pub(super) fn command(&self) -> Option<&[u8]> {
        if let Payload::Command(command) = &self.payload { Some(command) } else { None }
    }

    /// At least as many bytes as it takes in a message.
    pub(super) fn weight(&self) -> usize {
        if let Payload::Command(command) = &self.payload { 40 + command.len() } else { 256 }
    }
}

impl From<&SnapshotMetaOf<Types>> for Applied {
    fn from(meta: &SnapshotMetaOf<Types>) -> Self {
        let members =
            meta.last_membership.log_id().map(|id| (id.into(), meta.last_membership.membership().into()));
        Self { last: meta.last_log_id.map(Into::into), members }
    }
}

impl Applied {
    pub(super) fn take(&mut self, entry: &Entry) {
        self.last = Some(entry.id);
        if let Payload::Members(members) = &entry.payload {
            self.members = Some((entry.id, members.clone()));
        }
    }

    /// Adds an entry of `term` that leaves only `member`, and returns the vote that it leads under.
    pub(super) fn found_anew(&mut self, member: u64, term: u64) -> Vote {
        let id = EntryId { term, leader: member, index: self.last.map_or(0, |last| last.index + 1) };
        let members = Members { voters: vec![[member].into()], all: [member].into() };
        self.take(&Entry { id, payload: Payload::Members(members) });
        Vote { term, member, committed: true }
    }

    pub(super) fn meta(&self) -> SnapshotMetaOf<Types> {
        SnapshotMetaOf::<Types> { last_log_id: self.last.map(Into::into), last_membership: self.membership() }
    }
    pub(super) fn membership(&self) -> StoredMembershipOf<Types> {
        let members = self.members.clone();
        members
            .map(|(id, members)| StoredMembershipOf::<Types>::new(Some(id.into()), members.into()))
            .unwrap_or_default()
    }
}

#[test]
fn ids_that_no_log_can_have_are_refused() {
    use sheen_proto::{decode, encode};
    let id = |term, index| EntryId { term, leader: 1, index };
    assert!(id(2, 5).fits(id(2, 9)) && id(2, 5).fits(id(3, 6)) && id(2, 5).fits(id(1, 4)));
    assert!(!id(2, 5).fits(id(3, 5)) && !id(2, 5).fits(id(3, 4)) && !id(2, 5).fits(id(1, 6)));
    assert_eq!(decode(&encode(&id(7, 1 << 61))), Ok(id(7, 1 << 61)));
    assert!([id(u64::MAX, 1), id(1, u64::MAX)].iter().all(|id| decode::<EntryId>(&encode(id)).is_err()));
}
