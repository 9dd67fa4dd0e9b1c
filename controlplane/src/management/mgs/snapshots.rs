//! Taking and deleting snapshots, on an operator's order or by the schedule. A new leader finishes what the last began.

use std::rc::Rc;
use std::time::{Duration, SystemTime};

use futures_util::future::try_join_all;
use sheen_lnet::Lane;
use sheen_proto::snapshot::{QUIESCE_TIME, Retention, SEAL_TIME, SHOW_TIME, Snapshot, check_name};
use sheen_proto::{Call, Epoch, Error, Fid, Result, Target, Timestamp, mds, oss};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::Service;
use crate::management::mgt::snapshots::{self, Command, Pending, Schedule};
use crate::management::mgt::{self, Order};

/// A delete waits no longer for the name to go. The MDT also learns of it from the map.
const HIDE_PATIENCE: Duration = Duration::from_secs(1);
/// The wall clock may step, so a long wait is made in parts.
const LONGEST_WAIT: Duration = Duration::from_secs(60);
/// Snapshots in one answer, which must fit through a mount.
const PAGE: usize = 128;

impl Service {
    async fn tell(&self, target: Target, request: &impl Call<Reply = ()>, deadline: Instant) -> Result<()> {
        let answer = timeout_at(deadline, self.node.cluster.call(target, Lane::Urgent, request)).await;
        let cause = |cause: String| Error::invalid(format!("no snapshot was taken, since {target} {cause}"));
        answer.map_err(|_| cause("is not ready".into()))?.map_err(|error| cause(format!("failed: {error}")))
    }

    /// Has every client's log committed. No client logs again before it has heard of the next epoch.
    async fn quiesce(&self) -> Result<()> {
        let deadline = Instant::now() + QUIESCE_TIME;
        let map = self.map();
        try_join_all(map.mdts().map(|mdt| self.tell(Target::Mdt(mdt), &mds::Quiesce, deadline)))
            .await
            .map(drop)
    }

    /// Finishes the snapshot that is being taken, or else abandons it. The caller has the lock.
    async fn finish_pending(&self) -> Result<()> {
        let Some(Pending { snapshot: Snapshot { epoch, name, .. }, .. }) =
            snapshots::pending(self.group.rows())?
        else {
            return Ok(());
        };
        let deadline = Instant::now() + SEAL_TIME;
        let map = self.map();
        let seal = async |&target: &Target| match target {
            Target::Mgt => Ok(()),
            Target::Mdt(_) => self.tell(target, &mds::Seal, deadline).await,
            Target::Ost(_) => self.tell(target, &oss::Seal, deadline).await,
        };
        let finish = async {
            try_join_all(map.targets.keys().map(seal)).await?;
            let show = mds::ShowSnapshot { name, snapshot: epoch };
            self.tell(Target::Mdt(Fid::ROOT.mdt()), &show, Instant::now() + SHOW_TIME).await
        };
        let outcome = finish.await;
        let command = if outcome.is_ok() { Command::Finish(epoch) } else { Command::Abandon(epoch) };
        self.change::<()>(mgt::Command::Snapshot(command)).await.and(outcome)?;
        self.change(mgt::Command::Touch).await
    }

    /// The lock for taking a snapshot, once any that an earlier leader began has ended.
    async fn lock_snapshots(&self) -> tokio::sync::MutexGuard<'_, ()> {
        let guard = self.snapshotting.lock().await;
        self.finish_pending().await.unwrap_or_else(|error| tracing::warn!("{error}"));
        guard
    }

    pub(super) async fn take_snapshot(&self, nonce: u128, name: Vec<u8>) -> Result<()> {
        check_name(&name)?;
        let _guard = self.lock_snapshots().await;
        if snapshots::named(self.group.rows(), &name)?.is_none() {
            self.quiesce().await?;
        }
        let begin = Command::Begin { nonce, name: name.clone(), time: self.node.now(), scheduled: false };
        self.order(nonce, Order::Snapshot(begin)).await?;
        self.finish_pending().await?;
        let taken = snapshots::named(self.group.rows(), &name)?.filter(|named| named.nonce == nonce);
        taken.map(drop).ok_or_else(|| Error::invalid("the snapshot was given up, or has been deleted"))
    }

    pub(super) async fn delete_snapshot(&self, nonce: u128, name: Vec<u8>) -> Result<()> {
        let doomed = snapshots::named(self.group.rows(), &name)?.map(|named| named.epoch);
        self.order(nonce, Order::Snapshot(Command::Delete(name, None))).await?;
        if let Some(snapshot) = doomed.filter(|snapshot| self.map().snapshots.is_deleted(*snapshot)) {
            let root = Target::Mdt(Fid::ROOT.mdt());
            let hide = mds::HideSnapshot { snapshot };
            let _ = self.tell(root, &hide, Instant::now() + HIDE_PATIENCE).await;
        }
        Ok(())
    }

    pub(super) fn list_snapshots(&self, after: Epoch) -> Result<Vec<Snapshot>> {
        snapshots::list(self.group.rows(), after, PAGE)
    }

    pub(super) fn retention(&self) -> Result<Option<Retention>> {
        Ok(snapshots::retention(self.group.rows())?.map(|schedule| schedule.retention))
    }

    pub(super) async fn set_retention(&self, nonce: u128, retention: Option<Retention>) -> Result<()> {
        retention.as_ref().map_or(Ok(()), Retention::validate)?;
        self.order(nonce, Order::Snapshot(Command::Retention(retention))).await?;
        self.retention_changed.notify_one();
        Ok(())
    }

    /// Takes a snapshot if this period has had none, prunes, and returns how long to wait.
    async fn follow_retention(&self) -> Result<Duration> {
        let guard = self.lock_snapshots().await;
        let Some(Schedule { retention, last }) = snapshots::retention(self.group.rows())? else {
            return Ok(LONGEST_WAIT);
        };
        let since_1970 = |time: Timestamp| {
            SystemTime::from(time).duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default()
        };
        let period = |time| since_1970(time).as_nanos() / retention.every.as_nanos().max(1);
        let time = self.node.now();
        let mut outcome = Ok(());
        if last.map(period) != Some(period(time)) {
            let name = format!("auto-{}", time.date()).replace(':', "-").into();
            let begin = Command::Begin { nonce: 0, name, time, scheduled: true };
            outcome = self.quiesce().await;
            if outcome.is_ok() {
                outcome =
                    self.change::<()>(mgt::Command::Snapshot(begin)).await.and(self.finish_pending().await);
            }
        }
        drop(guard);
        let all = snapshots::list(self.group.rows(), Epoch(0), usize::MAX)?;
        for Snapshot { epoch, name, .. } in
            self.retention()?.iter().flat_map(|retention| retention.surplus(&all))
        {
            let _ =
                self.change::<()>(mgt::Command::Snapshot(Command::Delete(name.clone(), Some(*epoch)))).await;
        }
        let next = Duration::from_nanos_u128((period(time) + 1) * retention.every.as_nanos());
        outcome.map(|()| next.saturating_sub(since_1970(self.node.now())).min(LONGEST_WAIT))
    }

    pub(super) async fn keep_retention(self: Rc<Self>) {
        loop {
            match self.follow_retention().await {
                Ok(wait) => drop(timeout(wait, self.retention_changed.notified()).await),
                Err(error) => {
                    tracing::warn!("cannot take a scheduled snapshot: {error}");
                    let every =
                        self.retention().ok().flatten().map_or(LONGEST_WAIT, |retention| retention.every);
                    sleep(every.min(LONGEST_WAIT)).await;
                }
            }
        }
    }
}
