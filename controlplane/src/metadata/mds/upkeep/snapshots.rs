//! This MDT's part in taking and deleting snapshots. The one with the root also keeps their names.

use std::rc::Rc;
use std::time::Duration;

use sheen_proto::inode::{Child, FileKind};
use sheen_proto::mds::Name;
use sheen_proto::snapshot::Retained;
use sheen_proto::{Epoch, Error, Fid, Result, diff};
use sheen_volume::Key;
use tokio::time::{Instant, sleep, timeout};

use crate::metadata::mds::service::Service;
use crate::metadata::mds::transactions::coordinator::Terms;
use crate::metadata::mdt::Command;
use crate::metadata::mdt::effects::Effect;
use crate::metadata::mdt::tables::INTENTS;
use crate::metadata::plan::Planner;

/// With all room free and clients busy, pruning rests this many times as long as it works.
const MAX_REST: f64 = 8.0;
/// A late request can bring back a snapshot that the map has dropped.
const LOOK_AGAIN: Duration = Duration::from_secs(5);

fn set_name(plan: &Planner<'_>, at: &Name, fid: Fid, present: bool) {
    let child = Child { fid, kind: FileKind::Directory };
    plan.add(if present { Effect::Enter(at.clone(), child) } else { Effect::Erase(at.clone()) });
    plan.add(Effect::Link { fid, at: at.clone(), present });
}

impl Service {
    pub(crate) fn retained(&self) -> Result<Retained> {
        Ok(self.tables().all_kept()?.into_iter().map(|(snapshot, kept)| (snapshot, kept.bytes)).collect())
    }

    pub(crate) fn diff(&self, request: diff::Between) -> Result<diff::Page> {
        for snapshot in [request.old, request.new] {
            let is_pruned = self.tables().kept(snapshot)?.is_some_and(|kept| kept.deleted);
            if is_pruned || self.node.cluster.map().snapshots.is_deleted(snapshot) {
                return Err(Error::Stale);
            }
        }
        self.tables().diff(request)
    }

    /// Under a snapshot any change takes rows, a delete too. Some room must be left to prune in.
    pub(crate) async fn check_room_for_history(&self) -> Result<()> {
        let rows = self.tables().0;
        if rows.most_used() < rows.limit_and_used().0 * 5 / 4 || self.group.has_room().await {
            return Ok(());
        }
        let (limit, used) = rows.limit_and_used();
        if used >= limit * 5 / 4 && self.tables().clock()?.newest > Epoch(0) {
            Err(Error::NoSpace)
        } else {
            Ok(())
        }
    }

    /// An intent that is here already may yet commit in an earlier epoch.
    pub(crate) async fn seal(&self) -> Result<()> {
        if self.recheck.is_under_way() || self.recheck.doubts(Fid::ROOT.at(self.node.cluster.epoch())) {
            return Err(Error::invalid("it is comparing its files with their objects, after a recovery"));
        }
        self.propose(Command::Seal).await?;
        for (key, ()) in self.tables().0.scan(Key::new(INTENTS).and_extensions(), usize::MAX)? {
            let mut pause = Duration::from_millis(1);
            while self.tables().0.get::<()>(&key)?.is_some() {
                sleep(pause).await;
                pause = (pause * 5 / 4).min(Duration::from_secs(1));
            }
        }
        Ok(())
    }

    pub(crate) async fn show(self: &Rc<Self>, name: Vec<u8>, snapshot: Epoch) -> Result<()> {
        self.after_grace().await;
        let at = Name { parent: Fid::SNAPSHOTS, name };
        let root = Fid::ROOT.at(snapshot);
        let show = |plan: &Planner<'_>| {
            let old = plan.entry(&at)?.map(|entry| entry.child.fid);
            if old < Some(root) && !self.node.cluster.map().snapshots.is_deleted(snapshot) {
                old.into_iter().for_each(|old| set_name(plan, &at, old, false));
                set_name(plan, &at, root, true);
            }
            Ok(())
        };
        self.hold(Terms::default(), show).await?.commit(None).await?
    }

    pub(crate) async fn hide(self: &Rc<Self>, snapshot: Epoch) -> Result<()> {
        self.after_grace().await;
        let root = Fid::ROOT.at(snapshot);
        let hide = |plan: &Planner<'_>| {
            let at = plan.links(root)?.map(|(_, at)| at);
            Ok(at.map(|at| plan.entry(&at).map(|_| set_name(plan, &at, root, false))).transpose()?.is_some())
        };
        let held = self.hold(Terms::default(), hide).await?;
        if held.outcome.clone()? { held.commit(None).await?.map(drop) } else { Ok(()) }
    }

    async fn prune_deleted(self: &Rc<Self>) -> Result<()> {
        let snapshots = self.node.cluster.map().snapshots.clone();
        let mut requests = self.counters.requests.get();
        for entry in self.tables().listing(Fid::SNAPSHOTS, 0, usize::MAX)? {
            if snapshots.is_deleted(Epoch(entry.fid.ver)) {
                self.hide(Epoch(entry.fid.ver)).await?;
            }
        }
        // Oldest first, so that no row is passed to one that is deleted too.
        for (snapshot, _) in self.tables().all_kept()? {
            while snapshots.is_deleted(snapshot) && self.tables().kept(snapshot)?.is_some() {
                let began = Instant::now();
                self.propose(Command::Prune(snapshot)).await?;
                if std::mem::replace(&mut requests, self.counters.requests.get()) != requests {
                    // Small files stop fitting once half of the room is taken.
                    let (limit, used) = self.tables().0.limit_and_used();
                    let slack = (1.0 - 2.0 * used as f64 / limit.max(1) as f64).max(0.0);
                    sleep(began.elapsed().mul_f64(MAX_REST * slack).min(LOOK_AGAIN)).await;
                }
            }
        }
        Ok(())
    }

    pub(crate) async fn prune(self: Rc<Self>) {
        loop {
            let seen = self.node.cluster.map().snapshots.deletions();
            if let Err(error) = self.prune_deleted().await {
                tracing::warn!("cannot free the space of deleted snapshots: {error}");
            }
            let deleted = self.node.cluster.map_where(|map| map.snapshots.deletions() != seen);
            let _ = timeout(LOOK_AGAIN, deleted).await;
        }
    }
}
