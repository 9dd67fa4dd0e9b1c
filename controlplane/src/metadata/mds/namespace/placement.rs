//! Placing new files and directories, with a picture of the targets that is kept fresh.

use std::rc::Rc;
use std::time::Duration;

use futures_util::future::join_all;
use sheen_proto::layout::{StripeRules, StripeSpec};
use sheen_proto::map::ClusterMap;
use sheen_proto::mds::Name;
use sheen_proto::shards::{MAX_SHARDS, ShardSpec};
use sheen_proto::{Error, Fid, MdtIndex, Result, Target};
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep, timeout};

use crate::metadata::mds::service::Service;
use crate::metadata::mds::state::allocator::Room;
use crate::metadata::mds::state::placer::Surveyed;
use crate::metadata::plan::{Home, Placement};

/// How long a new file waits for the targets' answers.
const PATIENCE: Duration = Duration::from_millis(100);

impl Service {
    pub(crate) async fn survey(self: Rc<Self>, which: Surveyed) {
        loop {
            self.placer.round_wanted(which).await;
            let targets = which.targets(&self.node.cluster.map());
            let ask = |target: Target| {
                let service = self.clone();
                let (done, answered) = oneshot::channel();
                self.node.env.spawn_local(async move {
                    let health = service.node.cluster.health(target).await;
                    service.placer.report(target, health.map(Room::of).unwrap_or_default());
                    let _ = done.send(());
                });
                answered
            };
            let due = targets.iter().copied().filter(|target| self.placer.begin_asking(*target));
            let _ = timeout(PATIENCE, join_all(due.map(ask))).await;
            let fresh = self.placer.end_round(which, &targets, Instant::now());
            self.progress.notify_waiters();
            // While files are being made, it is so renewed in the background.
            sleep(fresh / 2).await;
        }
    }

    pub(super) async fn consult(&self, which: Surveyed) {
        self.placer.want_round(which);
        let asked = Instant::now();
        while self.placer.is_stale(which, asked) {
            self.progress.notified().await;
        }
    }

    /// The MGS is asked again before an OST or a pool is called unknown.
    pub(crate) async fn validate(&self, spec: &StripeSpec) -> Result<()> {
        let validate =
            |map: &ClusterMap| spec.validate(&map.osts().collect::<Vec<_>>(), &map.pools).map(drop);
        match self.node.cluster.map() {
            map if map.osts().next().is_some() && validate(&map).is_ok() => Ok(()),
            _ => validate(&*Box::pin(self.node.cluster.refresh()).await),
        }
    }

    pub(crate) async fn validate_shards(&self, ShardSpec { count, first_mdt, .. }: ShardSpec) -> Result<()> {
        match first_mdt {
            _ if !(1..=MAX_SHARDS).contains(&count) => {
                Err(Error::invalid(format!("a directory has from 1 to {MAX_SHARDS} shards")))
            }
            Some(mdt) if !self.node.cluster.has(Target::Mdt(mdt)).await => {
                Err(Error::invalid(format!("there is no MDT {}", mdt.0)))
            }
            _ => Ok(()),
        }
    }

    /// The layout that a new file at `at` asks for.
    pub(crate) async fn layout_for(&self, at: &Name, asked: &StripeSpec) -> Result<StripeSpec> {
        if *asked != StripeSpec::default() {
            self.validate(asked).await?;
        }
        Ok(asked.clone().or(&self.inherited(at.parent).await?))
    }

    /// The inode as a new file's home, if the layout allows that and there is room.
    pub(crate) fn small_home(&self, spec: &StripeSpec) -> Option<Home> {
        (spec.small_up_to() > 0 && self.takes_data()).then(|| Home::Inode(spec.clone()))
    }

    pub(crate) async fn place_file(&self, at: &Name, asked: &StripeSpec) -> Result<Home> {
        let spec = self.layout_for(at, asked).await?;
        match self.small_home(&spec) {
            Some(home) => Ok(home),
            None => Box::pin(self.place_objects(spec, asked.pool.as_deref())).await.map(Home::Objects),
        }
    }

    /// `required` is a pool that was asked for just now.
    pub(crate) async fn place_objects(
        &self,
        mut spec: StripeSpec,
        required: Option<&str>,
    ) -> Result<Placement> {
        self.consult(Surveyed::Osts).await;
        match self.validate(&spec).await {
            // A directory stays usable after its pool has been destroyed or emptied.
            Err(_) if required.is_none() && spec.pool.is_some() => spec.pool = None,
            outcome => outcome?,
        }
        self.placer.place(&spec, &self.node.cluster.map())
    }

    /// The MDTs of a new directory's shards, or none if it stays with its name.
    pub(crate) async fn place_directory(&self, at: &Name, asked: Option<ShardSpec>) -> Result<Vec<MdtIndex>> {
        let spread = (at.parent == Fid::ROOT).then_some(ShardSpec::new(1, None));
        let Some(spec) = asked.or(self.tables().inode(at.parent)?.directory()?.shard_default).or(spread)
        else {
            return Ok(Vec::new());
        };
        self.validate_shards(spec).await?;
        if self.node.cluster.map().mdts().nth(1).is_none() {
            return Ok(Vec::new());
        }
        Box::pin(self.consult(Surveyed::Mdts)).await;
        Ok(self.placer.place_shards(spec, &self.node.cluster.map()))
    }
}
