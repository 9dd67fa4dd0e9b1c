//! Placing new files and directories, with a picture of the targets that is kept fresh.

use std::rc::Rc;
use std::time::Duration;

use futures_util::future::join_all;
use sheen_proto::layout::StripeSpec;
use sheen_proto::map::ClusterMap;
use sheen_proto::mds::Name;
use sheen_proto::shards::{MAX_SHARDS, ShardSpec};
use sheen_proto::{Error, Fid, MdtIndex, Result, Target};
use tokio::time::{Instant, sleep};

use super::Service;
use crate::plan::{Home, Placement};

/// A picture older than this is renewed before it is used. An idle MDS asks nobody.
const STALE_AFTER: Duration = Duration::from_secs(3);
/// While files are being made, it is renewed this often in the background.
const INTERVAL: Duration = Duration::from_secs(1);
/// How long a new file waits for the targets' answers.
const PATIENCE: Duration = Duration::from_millis(100);

/// What is known of the OSTs, or of the MDTs.
#[derive(Default)]
pub(super) struct Survey {
    ended: std::cell::Cell<Option<Instant>>,
    wake: tokio::sync::Notify,
}

impl Service {
    pub(super) async fn survey_osts(self: Rc<Self>) {
        self.survey(&self.ost_survey, |map| map.osts().map(Target::Ost).collect()).await
    }

    pub(super) async fn survey_mdts(self: Rc<Self>) {
        self.survey(&self.mdt_survey, |map| map.mdts().map(Target::Mdt).collect()).await
    }

    async fn survey(&self, survey: &Survey, targets: impl Fn(&ClusterMap) -> Vec<Target>) {
        loop {
            survey.wake.notified().await;
            let ask = async |target| {
                let health = self.node.cluster.health(target).await;
                self.allocator.borrow_mut().report(target, health.map_or(0, |health| health.available_bytes));
            };
            join_all(targets(&self.node.cluster.map()).into_iter().map(ask)).await;
            survey.ended.set(Some(Instant::now()));
            self.progress.notify_waiters();
            sleep(INTERVAL).await;
        }
    }

    async fn consult(&self, survey: &Survey) {
        survey.wake.notify_one();
        let stale = || survey.ended.get().is_none_or(|when| when.elapsed() > STALE_AFTER);
        let renewed = async {
            while stale() {
                self.progress.notified().await;
            }
        };
        if tokio::time::timeout(PATIENCE, renewed).await.is_err() {
            // Someone is slow to answer. Later files need not wait for it again.
            survey.ended.set(Some(Instant::now()));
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
