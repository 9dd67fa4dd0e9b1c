//! Calling another replica, and giving up on one that does not answer.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use sheen_lnet::{Bulk, Lane};
use sheen_proto::mgs::{self, Reshape, SILENCE};
use sheen_proto::oss::INLINE_BELOW;
use sheen_proto::{Call, Carrier, Error, ReplicaIndex, Result, Target, replica};
use tokio::sync::Notify;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::Term;
use super::peer::{Apply, Hop, Message, Peer, Settle};
use crate::store::{Op, Step};

/// Silence is counted in ticks, so that a server that was itself held up does not blame its peer.
const TICK: Duration = Duration::from_millis(100);
const SILENT_TICKS: u128 = SILENCE.as_millis() / TICK.as_millis();
/// A stream of writes shares one message about the floor for this long.
const SETTLE_DELAY: Duration = Duration::from_millis(20);

pub(super) struct Link {
    pub(super) replica: ReplicaIndex,
    /// Every call fails from then on.
    pub(super) over: CancellationToken,
    /// The replica is or may be in the chain, so that only the MGS can take it out.
    pub(super) binding: Cell<bool>,
    pub(super) wake: Notify,
    calls: Cell<usize>,
    broken: Notify,
    last_fault: Cell<Option<String>>,
}

impl Link {
    pub(super) fn new(replica: ReplicaIndex, ended: &CancellationToken) -> Rc<Self> {
        Rc::new(Self {
            replica,
            over: ended.child_token(),
            binding: Cell::new(true),
            wake: Default::default(),
            calls: Default::default(),
            broken: Default::default(),
            last_fault: Default::default(),
        })
    }

    pub(super) fn fault(&self) -> String {
        self.last_fault.take().unwrap_or_else(|| "it does not answer".into())
    }
}

impl Term {
    /// Sends `message` until it succeeds or the link is over.
    async fn insist<C: Call + Into<Message>>(
        &self,
        link: &Link,
        lane: Lane,
        message: C,
        mut bulk: Option<Bulk>,
    ) -> Result<C::Reply> {
        let target = self.site.device.target;
        let cluster = &self.site.node.cluster;
        let request =
            Carrier::new(replica::Request::Peer(Peer { term: self.chain.version, message: message.into() }));
        for attempt in (0..).take_while(|_| !link.over.is_cancelled()) {
            let answer =
                cluster.ask(target, link.replica, lane, &request, &mut bulk, link.over.cancelled()).await;
            let full = matches!(answer, Ok(Err(Error::NoSpace)));
            let fault = match answer {
                Ok(Ok(answer)) => return Ok(answer),
                Ok(Err(refusal)) => refusal.to_string(),
                Err(failure) => failure.to_string(),
            };
            if attempt == SILENT_TICKS || full {
                link.last_fault.set(Some(fault));
                link.broken.notify_one();
            }
            link.over.run_until_cancelled(sleep(if attempt == 0 { TICK / 20 } else { TICK })).await;
        }
        Err(Error::NotReady)
    }

    async fn call_with<C: Call + Into<Message>>(
        &self,
        link: &Link,
        lane: Lane,
        message: C,
        bulk: Option<Bulk>,
    ) -> Result<C::Reply> {
        link.calls.update(|calls| calls + 1);
        link.wake.notify_one();
        let outcome = self.insist(link, lane, message, bulk).await;
        link.calls.update(|calls| calls - 1);
        outcome
    }

    pub(super) async fn call<C: Call + Into<Message>>(&self, link: &Link, message: C) -> Result<C::Reply> {
        self.call_with(link, Lane::Normal, message, None).await
    }

    /// Returns once `op` is durable on the replica, and on any that it passes it on to.
    pub(super) async fn pass(
        &self,
        link: &Link,
        hop: Hop,
        step: Step,
        op: &Rc<Op>,
        data: &Bytes,
    ) -> Result<()> {
        let payload = data.slice(op.payload());
        let (inline, bulk) = if payload.len() < INLINE_BELOW {
            (payload, None)
        } else {
            (Bytes::new(), Some(Bulk::Source(payload)))
        };
        let lane = if hop == Hop::Second { Lane::Bulk } else { Lane::Relay };
        self.call_with(link, lane, Apply { step, op: op.clone(), inline, hop }, bulk).await
    }

    /// Tells the replica of the floor while there is anything to tell or to wait for. That also
    /// shows whether it is there.
    pub(super) fn watch(self: &Rc<Self>, link: &Rc<Link>) {
        let term = self.clone();
        let link = link.clone();
        self.site.node.env.spawn_local(async move {
            let watch = async {
                tokio::select! {
                    biased;
                    () = link.broken.notified() => {}
                    () = term.until_silent(&link) => {}
                }
                if link.binding.get() && term.chain.get(link.replica).is_some_and(|place| place.in_sync) {
                    tracing::warn!(
                        "{}.{} is to leave its chain: {}",
                        term.site.device.target,
                        link.replica.0,
                        link.fault()
                    );
                    term.reshape(link.replica, Reshape::Drop).await;
                } else if !link.binding.get() {
                    link.over.cancel();
                }
            };
            link.over.run_until_cancelled(watch).await;
        });
    }

    async fn until_silent(&self, link: &Link) {
        loop {
            if link.calls.get() == 0 {
                link.wake.notified().await;
            }
            sleep(SETTLE_DELAY).await;
            let message = Settle { floor: self.site.store.floor(), progress: self.progress.get() };
            let silence = async {
                for _ in 0..SILENT_TICKS {
                    sleep(TICK).await;
                }
            };
            tokio::select! {
                biased;
                _ = self.insist(link, Lane::Urgent, message, None) => {}
                () = silence => return,
            }
        }
    }

    /// Asks the MGS to change the chain. Whatever the answer, the term is about to end.
    pub(super) async fn reshape(&self, replica: ReplicaIndex, change: Reshape) {
        let request = mgs::ChangeChain {
            target: self.site.device.target,
            version: self.chain.version,
            replica,
            change,
        };
        let ask = async {
            while self.site.node.cluster.call(Target::Mgt, Lane::Urgent, &request).await.is_err() {
                sleep(TICK).await;
            }
        };
        let _ = self.during(ask).await;
    }
}
