//! Placing new files and directories, with a picture of the targets that is kept fresh.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Duration;

use futures_util::future::join_all;
use sheen_proto::layout::StripeSpec;
use sheen_proto::map::ClusterMap;
use sheen_proto::mds::Name;
use sheen_proto::shards::{MAX_SHARDS, ShardSpec};
use sheen_proto::{Error, Fid, MdtIndex, Result, Target};
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep, timeout};

use super::Service;
use super::allocator::Room;
use crate::metadata::plan::{Home, Placement};

/// A picture is renewed before it is used if an OST can have lost a quarter of its room since, at this many bytes a second.
const FILL_RATE: u64 = 8 << 30;
/// And if it is older than this. An idle MDS asks nobody.
const MAX_AGE: Duration = Duration::from_secs(3);
/// No target is asked more often than this, and no more than one a millisecond.
const MIN_AGE: Duration = Duration::from_millis(10);
/// How long a new file waits for the targets' answers.
const PATIENCE: Duration = Duration::from_millis(100);

/// What is known of the OSTs, or of the MDTs.
#[derive(Default)]
pub(super) struct Survey {
    /// When the last round ended, and for how long its figures are fresh.
    ended: Cell<Option<(Instant, Duration)>>,
    wake: tokio::sync::Notify,
    /// The targets that have yet to answer. No later round waits for them.
    awaited: Rc<RefCell<BTreeSet<Target>>>,
}

impl Service {
    pub(super) async fn survey_osts(self: Rc<Self>) {
        self.survey(&self.ost_survey, |map| map.osts().map(Target::Ost).collect()).await
    }

    pub(super) async fn survey_mdts(self: Rc<Self>) {
        self.survey(&self.mdt_survey, |map| map.mdts().map(Target::Mdt).collect()).await
    }

    async fn survey(self: &Rc<Self>, survey: &Survey, targets: impl Fn(&ClusterMap) -> Vec<Target>) {
        loop {
            survey.wake.notified().await;
            let targets = targets(&self.node.cluster.map());
            let ask = |target: Target| {
                let service = self.clone();
                let awaited = survey.awaited.clone();
                let (done, answered) = oneshot::channel();
                self.node.env.spawn_local(async move {
                    let health = service.node.cluster.health(target).await;
                    service.allocator.borrow_mut().report(target, health.map(Room::of).unwrap_or_default());
                    awaited.borrow_mut().remove(&target);
                    let _ = done.send(());
                });
                answered
            };
            let due = targets.iter().copied().filter(|target| survey.awaited.borrow_mut().insert(*target));
            let _ = timeout(PATIENCE, join_all(due.map(ask))).await;
            let least = self.allocator.borrow().least_room(&targets).unwrap_or(u64::MAX);
            let shortest = MIN_AGE.max(Duration::from_millis(targets.len() as u64));
            let fresh = Duration::from_millis(least / (4 * FILL_RATE / 1000)).max(shortest).min(MAX_AGE);
            survey.ended.set(Some((Instant::now(), fresh)));
            self.progress.notify_waiters();
            // While files are being made, it is so renewed in the background.
            sleep(fresh / 2).await;
        }
    }

    async fn consult(&self, survey: &Survey) {
        survey.wake.notify_one();
        let asked = Instant::now();
        while survey.ended.get().is_none_or(|(when, fresh)| when + fresh < asked) {
            self.progress.notified().await;
        }
    }

    /// The MGS is asked again before an OST or a pool is called unknown.
    pub(super) async fn validate(&self, spec: &StripeSpec) -> Result<()> {
        let validate =
            |map: &ClusterMap| spec.validate(&map.osts().collect::<Vec<_>>(), &map.pools).map(drop);
        match self.node.cluster.map() {
            map if map.osts().next().is_some() && validate(&map).is_ok() => Ok(()),
            _ => validate(&*Box::pin(self.node.cluster.refresh()).await),
        }
    }

    pub(super) async fn validate_shards(&self, ShardSpec { count, first_mdt, .. }: ShardSpec) -> Result<()> {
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
    pub(super) async fn layout_for(&self, at: &Name, asked: &StripeSpec) -> Result<StripeSpec> {
        if *asked != StripeSpec::default() {
            self.validate(asked).await?;
        }
        Ok(asked.clone().or(&self.inherited(at.parent).await?))
    }

    /// The inode as a new file's home, if the layout allows that and there is room.
    pub(super) fn small_home(&self, spec: &StripeSpec) -> Option<Home> {
        (spec.small_up_to() > 0 && self.takes_data()).then(|| Home::Inode(spec.clone()))
    }

    pub(super) async fn place_file(&self, at: &Name, asked: &StripeSpec) -> Result<Home> {
        let spec = self.layout_for(at, asked).await?;
        match self.small_home(&spec) {
            Some(home) => Ok(home),
            None => Box::pin(self.place_objects(spec, asked.pool.as_deref())).await.map(Home::Objects),
        }
    }

    /// `required` is a pool that was asked for just now.
    pub(super) async fn place_objects(
        &self,
        mut spec: StripeSpec,
        required: Option<&str>,
    ) -> Result<Placement> {
        self.consult(&self.ost_survey).await;
        match self.validate(&spec).await {
            // A directory stays usable after its pool has been destroyed or emptied.
            Err(_) if required.is_none() && spec.pool.is_some() => spec.pool = None,
            outcome => outcome?,
        }
        self.allocator.borrow_mut().place(&spec, &self.node.cluster.map())
    }

    /// The MDTs of a new directory's shards, or none if it stays with its name.
    pub(super) async fn place_directory(&self, at: &Name, asked: Option<ShardSpec>) -> Result<Vec<MdtIndex>> {
        let spread = (at.parent == Fid::ROOT).then_some(ShardSpec::new(1, None));
        let Some(spec) = asked.or(self.tables().inode(at.parent)?.directory()?.shard_default).or(spread)
        else {
            return Ok(Vec::new());
        };
        self.validate_shards(spec).await?;
        if self.node.cluster.map().mdts().nth(1).is_none() {
            return Ok(Vec::new());
        }
        Box::pin(self.consult(&self.mdt_survey)).await;
        Ok(self.allocator.borrow_mut().place_shards(spec, &self.node.cluster.map()))
    }
}
