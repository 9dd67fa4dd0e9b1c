//! Answering the other members of the group.

use std::time::Duration;

use openraft::raft::{AppendEntriesRequest, AppendError, TransferLeaderRequest, VoteRequest};
use openraft::type_config::alias::SnapshotOf;
use sheen_cluster::{refuse, reply};
use sheen_lnet::Request;
use sheen_proto::status::Condition;
use sheen_proto::{Error, Result, decode};
use tokio::time::Instant;

use super::host::Host;
use super::network::{
    Append, Appended, Fragment, HandOver, Hello, Install, Message, Peer, Reaches, RequestVote, Voted,
};
use super::snapshot::{Incoming, PAGE_BYTES};
use super::stored::{Entry, EntryId, Vote};
use super::types::Types;

const SLOW_FLUSH: Duration = Duration::from_millis(30);

impl<S> Host<S> {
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
            Message::Hello(_) => {
                let known = raft.is_initialized().await.map_err(|_| Error::NotReady);
                reply::<Hello>(request, known.map(|known| (!known).then_some(*raft.node_id())));
            }
            _ if message.vote().is_some_and(|vote| self.group.member.is_outlived(vote)) => {
                refuse(request, Error::Retired)
            }
            _ if member != *raft.node_id() => refuse(request, Error::NotReady),
            // Entries after a snapshot that is not durable yet would leave a gap in the log. A heartbeat must still
            // be answered: a leader that loses its majority drops the snapshot, and later sends it all again.
            Message::Append(Append { vote, previous, entries, committed })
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
                    return refuse(request, Error::invalid("no log can have those entries"));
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
                reply::<Append>(request, appended);
            }
            Message::RequestVote(RequestVote { vote, last, trial, heir_of })
                if Instant::now() >= self.votes_from =>
            {
                let asked = VoteRequest {
                    leadership_transfer_from: heir_of.map(Into::into),
                    ..VoteRequest::new(vote.into(), last.map(Into::into))
                };
                let answer =
                    if trial { raft.pre_vote(asked).await } else { raft.vote(asked).await }.map_err(stopped);
                let voted = answer.map(|answer| Voted {
                    vote: Vote::from(&answer.vote),
                    last: answer.last_log_id.map(EntryId::from),
                    granted: answer.vote_granted,
                });
                reply::<RequestVote>(request, voted);
            }
            Message::HandOver(HandOver { vote, heir, last }) => {
                let asked = TransferLeaderRequest::new(vote.into(), heir, last.map(Into::into));
                let answer = raft.handle_transfer_leader(asked).await;
                reply::<HandOver>(request, answer.map(drop).map_err(|_| Error::NotReady));
            }
            Message::Fragment(fragment) => reply::<Fragment>(request, self.take_fragment(fragment).await),
            Message::Install(install) => reply::<Install>(request, self.install(install).await),
            Message::Reaches(Reaches { target }) => {
                reply::<Reaches>(request, Ok(Box::pin(self.reaches(target)).await))
            }
            Message::Append(_) | Message::RequestVote(_) => refuse(request, Error::NotReady),
        }
    }

    async fn take_fragment(
        &self,
        Fragment { stream, number, bytes, ends_page, total_bytes }: Fragment,
    ) -> Result<()> {
        let mut incoming = self.incoming.lock().await;
        if incoming.stream != stream && number == 0 {
            *incoming = Incoming { stream, ..Incoming::default() };
        }
        if incoming.stream != stream || number > incoming.fragments || incoming.page.len() > 8 * PAGE_BYTES {
            return Err(Error::NotReady);
        }
        if number < incoming.fragments {
            return Ok(());
        }
        // Until the fragment has been taken, nothing can continue the stream.
        let mut taken = std::mem::take(&mut *incoming);
        taken.page.extend(bytes);
        if ends_page {
            let page = std::mem::take(&mut taken.page);
            let index = self.group.rows().index();
            let first = taken.staged_bytes == 0;
            taken.staged_bytes += page.len() as u64;
            self.node.env.blocking(move || index.stage(&decode::<Vec<_>>(&page)?, first)).await?;
        }
        self.receiving.replace(Some(Condition::resyncing(taken.staged_bytes, total_bytes)));
        *incoming = Incoming { fragments: number + 1, ..taken };
        Ok(())
    }

    async fn install(&self, Install { stream, vote, applied }: Install) -> Result<Vote> {
        let mut incoming = self.incoming.lock().await;
        if incoming.stream != stream
            || incoming.staged_bytes == 0
            || !incoming.page.is_empty()
            || !vote.covers(applied.last)
        {
            return Err(Error::NotReady);
        }
        *incoming = Incoming::default();
        self.installing.set(true);
        let snapshot = SnapshotOf::<Types, _> { meta: applied.meta(), snapshot: None };
        let answer = self.group.raft.install_full_snapshot(vote.into(), snapshot).await;
        self.installing.set(false);
        self.receiving.take();
        answer.map(|answer| (&answer.vote).into()).map_err(|_| Error::NotReady)
    }
}
