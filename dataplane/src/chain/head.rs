//! The head's part: deciding on an operation, numbering it, and seeing it made on every replica.
//!
//! An operation keeps its range lock until all replicas have it. So of two that overlap, the later is sent
//! only once the earlier is everywhere, and the replicas need no order of their own.

use std::rc::Rc;

use bytes::Bytes;
use futures_util::future::OptionFuture;
use sheen_proto::{Fid, Result};

use super::Term;
use super::peer::Hop;
use super::range_locks::RangeLock;
use crate::store::{EpochStamp, Footprint, Op, Room, Step, Taker, Version};

/// How far the numbers may run ahead of the floor. It bounds each replica's tail.
const WINDOW: u64 = 4096;

impl Term {
    fn floor(&self) -> Version {
        let number = self.open.borrow().first().map_or(self.last_number.get(), |first| first - 1);
        Version { term: self.chain.version, number }
    }

    pub(super) async fn within_window(&self) -> Result<()> {
        self.until(|| self.last_number.get() - self.floor().number < WINDOW).await
    }

    fn epoch_stamp(&self) -> EpochStamp {
        let cluster = &self.site.node.cluster;
        let epoch = cluster.epoch();
        EpochStamp { epoch, newest: cluster.map().snapshots.newest(epoch) }
    }

    pub(super) async fn lock_range(&self, footprint: Footprint) -> RangeLock<'_> {
        self.range_locks.take(footprint, self.epoch_stamp()).await
    }

    /// Returns once nothing more can join the snapshot of this server's epoch.
    pub(crate) async fn seal(&self) -> Result<()> {
        self.during(self.range_locks.until_past(self.site.node.cluster.epoch())).await?;
        // With the lease, any later head hears of the epoch first: from the MGS, or as it reconciles with this one.
        self.vouch(Version::default()).await
    }

    pub(super) fn open_step(&self, epoch_stamp: EpochStamp) -> Step {
        let floor = self.floor();
        self.last_number.update(|number| number + 1);
        self.open.borrow_mut().insert(self.last_number.get());
        assert!(self.floor() == floor, "the floor passed a step that is open");
        Step {
            version: Version { number: self.last_number.get(), ..floor },
            floor,
            epoch_stamp,
            map: self.site.node.cluster.map().version,
        }
    }

    /// Notes that the operation is on every replica that it was meant for, unless the term has ended.
    pub(super) fn close_step(&self, step: Step) -> Result<()> {
        self.check_alive()?;
        let floor = self.floor();
        let was_open = self.open.borrow_mut().remove(&step.version.number);
        assert!(was_open, "a step was closed twice");
        assert!(self.floor() >= floor, "the head's floor fell");
        self.settle(self.floor());
        Ok(())
    }

    /// Waits until every operation so far is settled.
    pub(crate) async fn drain(&self) -> Result<()> {
        let last = self.last_number.get();
        self.until(|| self.floor().number >= last).await
    }

    /// Makes `op` on this replica. The caller shares `busy`.
    pub(super) async fn perform(&self, step: Step, op: &Op, data: &Bytes, room: Room<'_>) -> Result<()> {
        let site = &self.site;
        site.running.borrow_mut().insert(step.version);
        site.needed_map.update(|version| version.max(step.map));
        // A replica that is alone must still note that it has finished what an earlier term began.
        let noted = !self.is_alone() || step.version.term < self.chain.version;
        let outcome =
            site.store.perform(op, step.epoch_stamp, noted.then_some(step), data.clone(), room).await;
        site.end_run(step.version);
        outcome.map_err(|cause| site.give_up(cause))
    }

    /// Frees an object's data past `size` a step at a time, as [`Op::Cut`] says. A truncate makes the last step itself.
    pub(crate) async fn shrink(&self, object: Fid, size: u64, generation: Option<u32>) -> Result<()> {
        let store = &self.site.store;
        while let end = store.row(object).await?.end()
            && end > size
        {
            let (_, start) = store.last_step(object, &(size..end)).await?;
            let step = Op::Cut { object, size: start, generation };
            if start == size && generation.is_some() {
                break;
            }
            // A copy of the request may have made this step.
            if !self.submit(step, Bytes::new(), || Ok(())).await? && store.row(object).await?.end() >= end {
                break;
            }
        }
        Ok(())
    }

    /// Makes `op` on every replica, unless it is a duplicate, and returns whether it did. `allowed`
    /// is asked last, after any wait.
    pub(crate) async fn submit(&self, op: Op, data: Bytes, allowed: impl Fn() -> Result<()>) -> Result<bool> {
        if let Op::Write { object, chunk, .. } = op {
            self.consolidate_if_shredded((object, chunk)).await?;
        }
        let lock_range = OptionFuture::from(op.footprint().map(|footprint| self.lock_range(footprint))).await;
        self.decide(
            op,
            data,
            lock_range.as_ref().map(|lock_range| lock_range.epoch_stamp).unwrap_or_default(),
            allowed,
        )
        .await
    }

    /// As [`Term::submit`], for an operation that the caller has claimed.
    pub(super) async fn decide(
        &self,
        mut op: Op,
        data: Bytes,
        epoch_stamp: EpochStamp,
        allowed: impl Fn() -> Result<()>,
    ) -> Result<bool> {
        let blame =
            |cause| if let sheen_proto::Error::Io(_) = cause { self.site.unreadable(cause) } else { cause };
        if let Op::Write { object, .. } | Op::Punch { object, .. } = op {
            self.site.store.check_not_lost(object)?;
            self.site.store.row(object).await.map_err(blame)?.check_whole(object)?;
        }
        op.date(epoch_stamp.epoch);
        let store = &self.site.store;
        let op = Rc::new(op);
        self.within_window().await?;
        let busy = self.site.busy.read().await;
        if !store.is_due(&op, epoch_stamp).await.map_err(blame)? {
            return self.check_alive().map(|()| false);
        }
        let taker = op.origin().map_or(Taker::Chain, |origin| Taker::Client(origin.id.session));
        let room = store.make_room(&op, taker).await.map_err(blame)?;
        // A fence counts on every write that it did not stop having a number by the time it is applied.
        self.check_alive().and_then(|()| allowed()).and_then(|()| store.is_new(&op))?;

        let step = self.open_step(epoch_stamp);
        let joiner = self.joiner.borrow().clone();
        let here = async {
            let outcome = self.perform(step, &op, &data, room).await;
            drop(busy);
            outcome
        };
        if self.is_alone() {
            let outcome = here.await;
            let _ = self.close_step(step);
            return outcome.map(|()| true);
        }
        let pass = |link, hop| self.pass(link, hop, step, &op, &data);
        let onward =
            OptionFuture::from(self.links.values().next().map(|link| Box::pin(pass(link, Hop::Second))));
        let aside = OptionFuture::from(joiner.as_ref().map(|link| Box::pin(pass(link, Hop::Last))));
        // A joiner that fails has been let go.
        let (onward, _, here) = tokio::join!(biased; onward, aside, here);
        match here.and(onward.unwrap_or(Ok(()))) {
            Ok(()) => self.close_step(step).map(|()| true),
            // The range lock must outlast the term, or a retry would be told that the operation is done.
            Err(cause) => self.until(|| false).await.and(Err(cause)),
        }
    }
}
