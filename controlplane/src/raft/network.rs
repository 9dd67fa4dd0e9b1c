//! What the members of a group say to each other, and the end that asks.

use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::select_ok;
use openraft::errors::{RPCError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::{Backoff, RPCOption, RaftNetworkFactory, RaftNetworkV2};
use openraft::raft::{
    AppendEntriesRequest, AppendError, AppendResult, SnapshotResponse, TransferLeaderRequest,
    TransferLeaderResponse, VoteRequest, VoteResponse,
};
use openraft::type_config::alias::{SnapshotOf, VoteOf};
use serde::{Deserialize, Serialize};
use sheen_cluster::ServerContext;
use sheen_lnet::Lane;
use sheen_proto::{Call, Carrier, Error, Result, Target, encode, replica, requests};
use sheen_volume::Key;
use tokio::time::timeout;

use super::snapshot::{Contents, FRAGMENT_BYTES, PAGE_BYTES};
use super::storage::Member;
use super::stored::{Applied, Entry, EntryId, Vote};
use super::types::{Types, replica_of};

/// The pause before a member that did not answer is tried again.
const BACKOFF: Duration = Duration::from_millis(200);
/// `openraft` sends no heartbeat while one is unanswered. After this, the next still has the time to take another rail
/// before the lease ends.
const HEARTBEAT_PATIENCE: Duration = Duration::from_millis(450);
/// A member with a hung device must not keep the leader from compacting its log for longer than this.
const PATIENCE: Duration = Duration::from_secs(30);

#[derive(Serialize, Deserialize)]
pub(super) struct Peer {
    /// Another device may have taken the member's address.
    pub(super) member: u64,
    pub(super) message: Message,
}

requests! {
    #[derive(Serialize, Deserialize)]
    pub(super) enum Message {
        /// Asks for the device's member id, unless it is in a group already.
        Hello -> Option<u64>;
        Append { vote: Vote, previous: Option<EntryId>, entries: Vec<Entry>, committed: Option<EntryId> } -> Appended;
        /// A `trial` binds nobody, and the lease of the leader that this is the `heir_of` need not be waited for.
        RequestVote { vote: Vote, last: Option<EntryId>, trial: bool, heir_of: Option<Vote> } -> Voted;
        /// The leader has stopped serving, and `heir` is to stand once it has the entry `last`.
        HandOver { vote: Vote, heir: u64, last: Option<EntryId> } -> ();
        /// Part of a snapshot.
        Fragment {
            stream: u64,
            number: u64,
            bytes: Bytes,
            ends_page: bool,
            /// About how many bytes the whole snapshot has.
            total_bytes: u64,
        } -> ();
        /// Ends the snapshot `stream`. The reply is the member's vote.
        Install { stream: u64, vote: Vote, applied: Applied } -> Vote;
        /// Asks whether the member gets an answer from the target's head or leader.
        Reaches { target: Target } -> bool;
    }
}

impl Message {
    pub(super) fn vote(&self) -> Option<Vote> {
        match self {
            Self::Append(Append { vote, .. })
            | Self::RequestVote(RequestVote { vote, .. })
            | Self::HandOver(HandOver { vote, .. })
            | Self::Install(Install { vote, .. }) => Some(*vote),
            Self::Hello(_) | Self::Fragment(_) | Self::Reaches(_) => None,
        }
    }
}

#[derive(Serialize, Deserialize)]
pub(super) struct Voted {
    /// The member's own vote.
    pub(super) vote: Vote,
    /// Its last entry.
    pub(super) last: Option<EntryId>,
    pub(super) granted: bool,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Appended {
    All,
    Conflict,
    HigherVote(Vote),
}

/// The way to one member.
#[derive(Clone)]
pub(super) struct Network {
    pub(super) node: ServerContext,
    pub(super) target: Target,
    pub(super) member: u64,
    /// The member that calls.
    pub(super) own: Rc<Member>,
}

impl Network {
    pub(super) async fn call<C: Call + Into<Message>>(
        &self,
        request: C,
    ) -> Result<C::Reply, Unreachable<Types>> {
        let message = request.into();
        let lane = if let Message::Fragment(_) | Message::Install(_) | Message::Reaches(_) = message {
            Lane::Normal
        } else {
            Lane::Urgent
        };
        let cluster = &self.node.cluster;
        let replica = replica_of(self.member);
        let request = Carrier::new(replica::Request::Peer(Peer { member: self.member, message }));
        let ask = async |at| {
            let answer =
                cluster.ask(self.target, at, lane, &request, &mut None, tokio::time::sleep(PATIENCE)).await;
            if let Ok(Err(Error::Retired)) = answer {
                self.own.ousted.notify_one();
            }
            answer
                .map_err(|failure| Unreachable::new(&failure))?
                .map_err(|refusal| Unreachable::new(&refusal))
        };
        let others = if self.target == Target::Mgt { cluster.configured_mgs(replica) } else { Vec::new() };
        if others.is_empty() {
            return ask(replica).await;
        }
        Ok(select_ok([replica].into_iter().chain(others).map(|at| Box::pin(ask(at)))).await?.0)
    }

    async fn send_snapshot(
        &self,
        vote: Vote,
        Contents { applied, rows, sending: _sending }: Contents,
    ) -> Result<Vote, Unreachable<Types>> {
        let stream = self.node.env.random();
        let mut number = 0;
        let mut next = Some(Key::all().start);
        while let Some(from) = next {
            let (own, page);
            own = rows.clone();
            (page, next) = self
                .node
                .env
                .blocking(move || own.page(from, PAGE_BYTES))
                .await
                .map_err(|error| Unreachable::new(&error))?;
            let mut rest = Bytes::from(encode(&page));
            while !rest.is_empty() {
                let bytes = rest.split_to(rest.len().min(FRAGMENT_BYTES));
                let fragment = Fragment {
                    stream,
                    number,
                    bytes,
                    ends_page: rest.is_empty(),
                    total_bytes: rows.used_bytes,
                };
                self.call(fragment).await?;
                number += 1;
            }
        }
        self.call(Install { stream, vote, applied }).await
    }

    async fn ask_vote(
        &self,
        asked: VoteRequest<Types>,
        trial: bool,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        let message = RequestVote {
            vote: (&asked.vote).into(),
            last: asked.last_log_id.map(Into::into),
            trial,
            heir_of: asked.leadership_transfer_from.as_ref().map(Into::into),
        };
        let Voted { vote, last, granted } = self.call(message).await?;
        Ok(VoteResponse::new(VoteOf::<Types>::from(vote), last.map(Into::into), granted))
    }
}

impl RaftNetworkFactory<Types> for Network {
    type Network = Self;

    async fn new_client(&mut self, member: u64, (): &()) -> Self {
        Self { member, ..self.clone() }
    }
}

impl RaftNetworkV2<Types> for Network {
    type SnapshotData = Option<Contents>;

    async fn append_entries(
        &mut self,
        asked: AppendEntriesRequest<Types>,
        _: RPCOption,
    ) -> Result<AppendResult<Types>, RPCError<Types>> {
        let last = asked.entries.last().map(|entry| entry.log_id).or(asked.prev_log_id);
        let patience = if asked.entries.is_empty() { HEARTBEAT_PATIENCE } else { PATIENCE };
        let message = Append {
            vote: (&asked.vote).into(),
            previous: asked.prev_log_id.map(Into::into),
            entries: asked.entries.into_iter().map(Into::into).collect(),
            committed: asked.leader_commit.map(Into::into),
        };
        let answer = timeout(patience, self.call(message)).await.map_err(|late| Unreachable::new(&late))?;
        Ok(match answer? {
            Appended::All => Ok(last),
            Appended::Conflict => {
                let baseless = || Unreachable::new(&Error::invalid("a conflict with nothing"));
                Err(AppendError::Conflict { log_id: asked.prev_log_id.ok_or_else(baseless)?, hint: None })
            }
            Appended::HigherVote(vote) => Err(AppendError::HigherVote(vote.into())),
        })
    }

    async fn vote(
        &mut self,
        asked: VoteRequest<Types>,
        _: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        self.ask_vote(asked, false).await
    }

    async fn pre_vote(
        &mut self,
        asked: VoteRequest<Types>,
        _: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        self.ask_vote(asked, true).await
    }

    async fn full_snapshot(
        &mut self,
        vote: VoteOf<Types>,
        snapshot: SnapshotOf<Types, Option<Contents>>,
        cancel: impl Future<Output = ReplicationClosed> + 'static,
        _: RPCOption,
    ) -> Result<SnapshotResponse<Types>, StreamingError<Types>> {
        let contents = snapshot.snapshot.ok_or_else(|| Unreachable::new(&Error::NotReady))?;
        tokio::select! {
            biased;
            closed = cancel => Err(closed.into()),
            sent = self.send_snapshot((&vote).into(), contents) => Ok(SnapshotResponse::new(sent?.into())),
        }
    }

    async fn transfer_leader(
        &mut self,
        asked: TransferLeaderRequest<Types>,
        _: RPCOption,
    ) -> Result<TransferLeaderResponse<Types>, RPCError<Types>> {
        // The message frees the others from the promise behind this member's lease.
        self.own.end_tenure();
        let vote = asked.from_leader().into();
        let last = asked.last_log_id().copied().map(Into::into);
        Ok(Ok(self.call(HandOver { vote, heir: *asked.to_node_id(), last }).await?))
    }

    fn backoff(&self) -> Option<Backoff> {
        Some(Backoff::new(std::iter::repeat(BACKOFF)))
    }
}
