//! What the replicas of an OST say to each other, and a replica's answers.

use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;

use bytes::Bytes;
use futures_util::future::OptionFuture;
use serde::{Deserialize, Serialize};
use sheen_cluster::{refuse, reply};
use sheen_lnet::Request;
use sheen_proto::checksum_block::CHUNK;
use sheen_proto::scrub::Cursor;
use sheen_proto::{Call, Error, Result, activity, requests};

use super::{Ost, Term};
use crate::store::runs::Run;
use crate::store::{Capacity, Image, Listed, Op, Page, Step, Taker, Version};
use crate::transfer::receive;

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Peer {
    /// The version of the chain. A replica answers only in that one.
    pub(super) term: u64,
    pub(super) message: Message,
}

requests! {
    #[derive(Debug, Serialize, Deserialize)]
    pub(super) enum Message {
        /// It is answered once no earlier operation is under way.
        Begin { floor: Version } -> Standing;
        Settle { floor: Version, progress: Option<u8> } -> ();
        /// It is answered once the operation is durable. Short data is `inline`.
        Apply { step: Step, op: Rc<Op>, inline: Bytes, hop: Hop } -> ();
        /// Asks for an operation of the tail, without its data.
        LoggedOp { version: Version } -> (Step, Op);
        /// Asks for a page of digests.
        Digests { listed: Listed, from: Cursor } -> Page;
        Runs { chunk: Cursor } -> Vec<Run>;
        ReadImage { chunk: Cursor, bytes: Range<usize> } -> Image;
        /// Asks whether each chunk is damaged.
        Verify { chunks: Vec<Cursor> } -> Vec<bool>;
    }
}

/// Whether the receiver passes an operation on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Hop {
    /// It does, if the chain has a third replica.
    Second,
    Last,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Standing {
    pub(super) floor: Version,
    /// The tail, and whether each operation has been applied in full.
    pub(super) logged_ops: BTreeMap<Version, bool>,
    pub(super) newest: Version,
    pub(super) newest_shared: Version,
    pub(super) dropped: Option<Version>,
    pub(super) capacity: Capacity,
}

impl Ost {
    pub(crate) async fn answer(&self, request: Request, Peer { term, message }: Peer) {
        let (term, store) = match self.term(term).await {
            Ok(term) => (term, &self.site.store),
            Err(error) => return refuse(request, error),
        };
        let blame = |cause| self.site.give_up(cause);
        let in_range =
            |(_, chunk): &Cursor| sheen_proto::checksum_block::Span { chunk: *chunk, bytes: 0..1 }.is_valid();
        match message {
            Message::Apply(Apply { step, op, inline, hop }) if op.is_sound() => {
                let _timer =
                    self.site.node.target_stats(self.site.device.target).meter.begin(activity::Op::Replicate);
                let share =
                    if hop == Hop::Second { &self.site.shares.second } else { &self.site.shares.last };
                let take = async {
                    (
                        share.take(op.payload().end).await,
                        receive(&request, &op, &inline, &share.arena, store).await,
                    )
                };
                // Dropping the request closes the connection, which gets the buffer back from a stopped sender.
                let Ok((_share, received)) = term.during(take).await else {
                    return;
                };
                let follow = async {
                    let data = &received?;
                    let next = term
                        .links
                        .values()
                        .next()
                        .filter(|_| hop == Hop::Second && step.version > store.floor());
                    let onward =
                        OptionFuture::from(next.map(|link| term.pass(link, Hop::Last, step, &op, data)));
                    let (onward, here) = tokio::join!(biased; onward, term.follow(step, &op, data));
                    here.and(onward.unwrap_or(Ok(())))
                };
                reply::<Apply>(request, follow.await);
            }
            Message::Begin(Begin { floor }) => match term.check_responsive() {
                // A new head so learns of any epoch that the last one has sealed.
                Ok(()) => self.site.node.answer(request, Begin::encode(term.standing(floor).await)),
                Err(cause) => refuse(request, cause),
            },
            Message::Settle(Settle { floor, progress }) => {
                term.settle(floor);
                term.progress.set(progress);
                reply::<Settle>(request, term.check_responsive());
            }
            Message::LoggedOp(LoggedOp { version }) => reply::<LoggedOp>(request, term.logged_op(version)),
            Message::Digests(Digests { listed, from }) => {
                reply::<Digests>(request, Box::pin(store.page(listed, from)).await.map_err(blame))
            }
            Message::Runs(Runs { chunk }) if in_range(&chunk) => {
                reply::<Runs>(request, Box::pin(store.runs(chunk)).await.map_err(blame))
            }
            Message::ReadImage(ReadImage { chunk, bytes }) if in_range(&chunk) && bytes.start < bytes.end => {
                reply::<ReadImage>(request, Box::pin(store.image(chunk, bytes)).await.map_err(blame));
            }
            Message::Verify(Verify { chunks }) if chunks.iter().all(in_range) => {
                reply::<Verify>(request, Box::pin(term.verify(&chunks)).await)
            }
            _ => refuse(request, Error::invalid("the request is out of range")),
        }
    }
}

impl Term {
    /// A hung member is left to the MGS, which sees whether the others are any better.
    fn check_responsive(&self) -> Result<()> {
        self.site.store.check_healthy()?;
        match !self.is_member() && self.site.store.watchdog().is_hung() {
            true => Err(Error::Io("its device does not answer".into())),
            false => Ok(()),
        }
    }
    pub(super) async fn standing(&self, floor: Version) -> Result<Standing> {
        let store = &self.site.store;
        let dropped = self.site.store.tail().dropped;

        self.settle(floor);
        let _idle = self.site.busy.write().await;
        store.check_healthy().map_err(|_| Error::NotReady)?;
        let tail = store.tail();
        Ok(Standing {
            floor: tail.floor(),
            logged_ops: tail.logged_ops(),
            newest: tail.newest,
            newest_shared: tail.newest_shared,
            dropped,
            capacity: store.capacity(),
        })
    }

    pub(super) fn logged_op(&self, version: Version) -> Result<(Step, Op)> {
        self.site.store.tail().logged_op(version).ok_or(Error::NotReady)
    }

    /// Makes an operation that the head has decided on, once however often it comes.
    pub(super) async fn follow(&self, step: Step, op: &Rc<Op>, data: &Bytes) -> Result<()> {
        let site = &self.site;
        let store = &self.site.store;
        let _busy = site.busy.read().await;
        while site.running.borrow().contains(&step.version) {
            self.during(site.ran.notified()).await?;
        }
        self.check_alive()?;
        if store.tail().has(step.version) {
            return Ok(());
        }
        site.running.borrow_mut().insert(step.version);
        match store.make_room(op, Taker::Chain).await {
            Ok(room) => self.perform(step, op, data, room).await,
            Err(cause) => {
                site.end_run(step.version);
                Err(match cause {
                    // The head may know of a deleted snapshot, whose space this replica is about to free too.
                    Error::NoSpace if step.map > site.node.cluster.map().version => Error::NotReady,
                    Error::NoSpace => cause,
                    _ => site.give_up(cause),
                })
            }
        }
    }

    pub(super) async fn verify(&self, chunks: &[Cursor]) -> Result<Vec<bool>> {
        let mut damaged = Vec::new();
        for chunk in chunks {
            let image = self.site.store.image(*chunk, 0..CHUNK).await;
            damaged.push(image.map_err(|cause| self.site.unreadable(cause))?.is_damaged());
        }
        Ok(damaged)
    }
}
