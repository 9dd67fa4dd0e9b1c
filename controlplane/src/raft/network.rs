//! What the members of a group say to each other, at both ends.

use std::rc::Rc;
use std::time::Duration;

use futures_util::future::select_ok;
use openraft::errors::{RPCError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::{Backoff, RPCOption, RaftNetworkFactory, RaftNetworkV2};
use openraft::raft::{
    AppendEntriesRequest, AppendError, AppendResult, SnapshotResponse, TransferLeaderRequest,
    TransferLeaderResponse, VoteRequest, VoteResponse,
};
use openraft::type_config::alias::{SnapshotOf, VoteOf};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use sheen_cluster::{ServerContext, reply};
use sheen_lnet::{Lane, Request};
use sheen_proto::{Error, Result, Target, replica};
use tokio::time::{Instant, timeout};

use super::server::Host;
use super::snapshot::{Contents, Fragment};
use super::storage::Member;
use super::stored::{Applied, Entry, EntryId, Vote};
use super::{Types, replica_of};

/// The pause before a member that did not answer is tried again.
const BACKOFF: Duration = Duration::from_millis(200);
/// `openraft` sends no heartbeat while one is unanswered. After this, the next still has the time to take another rail
/// before the lease ends.
const HEARTBEAT_PATIENCE: Duration = Duration::from_millis(450);
const SLOW_FLUSH: Duration = Duration::from_millis(30);
/// A member with a hung device must not keep the leader from compacting its log for longer than this.
const PATIENCE: Duration = Duration::from_secs(30);

#[derive(Serialize, Deserialize)]
pub(super) struct Peer {
    /// Another device may have taken the member's address.
    member: u64,
    message: Message,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Message {
    /// Answered by the device's member id, unless it is in a group already.
    Hello,
    /// Answered by an [`Appended`].
    Append {
        vote: Vote,
        previous: Option<EntryId>,
        entries: Vec<Entry>,
        committed: Option<EntryId>,
    },
    /// Answered by the member's vote, its last entry, and whether it agrees. A `trial` binds nobody, and
    /// the lease of the leader that this is the `heir_of` need not be waited for.
    Vote {
        vote: Vote,
        last: Option<EntryId>,
        trial: bool,
        heir_of: Option<Vote>,
    },
    /// The leader has stopped serving, and `heir` is to stand once it has the entry `last`. Answered by `()`.
    HandOver {
        vote: Vote,
        heir: u64,
        last: Option<EntryId>,
    },
    Fragment(Fragment),
    /// Ends the snapshot `stream`. Answered by the member's vote.
    Install {
        stream: u64,
        vote: Vote,
        applied: Applied,
    },
    /// Answered by whether the member gets an answer from the target's head or leader.
    Reaches(Target),
}

impl Message {
    fn vote(&self) -> Option<Vote> {
        match self {
            Self::Append { vote, .. }
            | Self::Vote { vote, .. }
            | Self::HandOver { vote, .. }
            | Self::Install { vote, .. } => Some(*vote),
            Self::Hello | Self::Fragment(_) | Self::Reaches(_) => None,
        }
    }
}

#[derive(Serialize, Deserialize)]
enum Appended {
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
    pub(super) async fn call<R: DeserializeOwned>(&self, message: Message) -> Result<R, Unreachable<Types>> {
        let lane = if let Message::Fragment(_) | Message::Install { .. } | Message::Reaches(_) = message {
            Lane::Normal
        } else {
            Lane::Urgent
        };
        let cluster = &self.node.cluster;
        let replica = replica_of(self.member);
        let request = replica::Request::Peer(Peer { member: self.member, message });
        let ask = async |at| {
            let answer = cluster
                .ask((self.target, at), (lane, &request), &mut None, tokio::time::sleep(PATIENCE))
                .await;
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

    async fn ask_vote(
        &self,
        asked: VoteRequest<Types>,
        trial: bool,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        let message = Message::Vote {
            vote: (&asked.vote).into(),
            last: asked.last_log_id.map(Into::into),
            trial,
            heir_of: asked.leadership_transfer_from.as_ref().map(Into::into),
        };
        let (vote, last, granted): (Vote, Option<EntryId>, bool) = self.call(message).await?;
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
        let message = Message::Append {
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
        Ok(Ok(self.call(Message::HandOver { vote, heir: *asked.to_node_id(), last }).await?))
    }

    fn backoff(&self) -> Option<Backoff> {
        Some(Backoff::new(std::iter::repeat(BACKOFF)))
    }
}

impl<S> Host<S> {
    pub(super) fn network(&self, member: u64) -> Network {
        Network {
            node: self.node.clone(),
            target: self.group.device.target,
            member,
            own: self.group.member.clone(),
        }
    }

    /// `openraft` may hold a heartbeat's answer back behind work on the disk, which would cost the leader its
    /// majority. It has renewed its promise to the leader by the time it shows its vote.
    async fn has_taken_heartbeat(&self, vote: Vote, previous: Option<EntryId>) -> bool {
        tokio::time::sleep(SLOW_FLUSH).await;
        let current = self.group.raft.with_raft_state(|state| Vote::from(state.vote_ref())).await;
        current.is_ok_and(|current| current == vote) && self.group.member.has_durably(vote, previous)
    }

    pub(super) async fn answer_peer(&self, request: Request, Peer { member, message }: Peer) {
        let raft = &self.group.raft;
        let stopped = |_| Error::NotReady;
        match message {
            Message::Hello => reply(
                request,
                &raft
                    .is_initialized()
                    .await
                    .map(|known| (!known).then_some(*raft.node_id()))
                    .map_err(|_| Error::NotReady),
            ),
            _ if message.vote().is_some_and(|vote| self.group.member.is_outlived(vote)) => {
                reply::<()>(request, &Err(Error::Retired))
            }
            _ if member != *raft.node_id() => reply::<()>(request, &Err(Error::NotReady)),
            // Entries after a snapshot that is not durable yet would leave a gap in the log. A heartbeat must still
            // be answered: a leader that loses its majority drops the snapshot, and later sends it all again.
            Message::Append { vote, previous, entries, committed }
                if !self.installing.get()
                    || (entries.is_empty() && self.group.member.has_durably(vote, previous)) =>
            {
                let sent = || previous.into_iter().chain(entries.iter().map(|entry| entry.id));
                let is_possible = |committed: EntryId| {
                    self.group.member.may_be_committed(committed) && sent().all(|id| id.fits(committed))
                };
                let is_sound = Entry::follow(previous, &entries)
                    && vote.covers(sent().last())
                    && vote.covers(committed)
                    && committed.is_none_or(is_possible);
                if !is_sound {
                    return reply::<()>(request, &Err(Error::invalid("no log can have those entries")));
                }
                let is_heartbeat = entries.is_empty();
                let asked = AppendEntriesRequest {
                    vote: vote.into(),
                    prev_log_id: previous.map(Into::into),
                    entries: entries.into_iter().map(Into::into).collect(),
                    leader_commit: committed.map(Into::into),
                };
                let answer = tokio::select! {
                    biased;
                    answer = raft.append_entries(asked) => answer.map(|answer| answer.map(drop)),
                    true = self.has_taken_heartbeat(vote, previous), if is_heartbeat => Ok(Ok(())),
                };
                let appended = answer.map_err(stopped).map(|answer| match answer {
                    Ok(()) => Appended::All,
                    Err(AppendError::Conflict { .. }) => Appended::Conflict,
                    Err(AppendError::HigherVote(vote)) => Appended::HigherVote((&vote).into()),
                });
                if !matches!(appended, Ok(Appended::HigherVote(_))) {
                    self.heard.set(Some((Instant::now(), committed.map_or(0, |last| last.index))));
                }
                // A snapshot that broke off is not needed if the log has got through.
                if matches!(appended, Ok(Appended::All)) && previous.is_some() && previous == committed {
                    self.receiving.take();
                }
                reply(request, &appended);
            }
            Message::Vote { vote, last, trial, heir_of } if Instant::now() >= self.votes_from => {
                let asked = VoteRequest {
                    leadership_transfer_from: heir_of.map(Into::into),
                    ..VoteRequest::new(vote.into(), last.map(Into::into))
                };
                let answer =
                    if trial { raft.pre_vote(asked).await } else { raft.vote(asked).await }.map_err(stopped);
                reply(
                    request,
                    &answer.map(|answer| {
                        (Vote::from(&answer.vote), answer.last_log_id.map(EntryId::from), answer.vote_granted)
                    }),
                );
            }
            Message::HandOver { vote, heir, last } => {
                let asked = TransferLeaderRequest::new(vote.into(), heir, last.map(Into::into));
                reply(
                    request,
                    &raft.handle_transfer_leader(asked).await.map(drop).map_err(|_| Error::NotReady),
                );
            }
            Message::Fragment(fragment) => reply(request, &self.take_fragment(fragment).await),
            Message::Install { stream, vote, applied } => {
                reply(request, &self.install(stream, vote, applied).await)
            }
            Message::Reaches(target) => reply(request, &Ok(Box::pin(self.reaches(target)).await)),
            Message::Append { .. } | Message::Vote { .. } => reply::<()>(request, &Err(Error::NotReady)),
        }
    }
}
