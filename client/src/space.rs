//! How much a file with the default layout can still take, for `statfs(2)` and `df`.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::Duration;

use futures_util::future::join_all;
use serde::{Deserialize, Serialize};
use sheen_proto::layout::{Layout, StripeRules, StripeSpec};
use sheen_proto::status::Health;
use sheen_proto::{Error, Fid, OstIndex, Result, Target};
use tokio::time::timeout;

use crate::{Client, Striping};

/// How long the root's default layout is waited for. `df` must also work while the MDS is away.
const PATIENCE: Duration = Duration::from_secs(1);

/// The OSTs that new files may use.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Usable {
    /// Their indexes.
    pub osts: BTreeSet<OstIndex>,
    /// How many objects each file takes there.
    pub stripes: usize,
}

/// The sums over the targets that answer. All that is used counts, and of what is free only what is usable.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
#[expect(missing_docs, reason = "the fields are those of `statfs(2)`")]
pub struct Space {
    pub total_bytes: u64,
    pub used_bytes: u64,
    pub free_bytes: u64,
    pub total_inodes: u64,
    pub free_inodes: u64,
}

impl Space {
    /// Adds up these answers.
    pub fn of<'a>(healths: impl IntoIterator<Item = (Target, &'a Health)>, usable: &Usable) -> Self {
        let mut space = Self::default();
        let mut inodes = 0;
        let mut free_objects = None;
        for (target, health) in healths {
            match target {
                Target::Ost(ost) => {
                    let is_usable = usable.osts.contains(&ost);
                    space.used_bytes += health.used_bytes;
                    space.total_bytes += if is_usable { health.total_bytes } else { health.used_bytes };
                    if is_usable {
                        // An OST whose index is full takes no data either.
                        space.free_bytes += if health.free_inodes > 0 { health.available_bytes } else { 0 };
                        *free_objects.get_or_insert(0) += health.free_inodes;
                    }
                }
                Target::Mdt(_) => {
                    inodes += health.inodes;
                    space.free_inodes += health.free_inodes;
                }
                Target::Mgt => {}
            }
        }
        let files = free_objects.map_or(u64::MAX, |objects| objects / usable.stripes.max(1) as u64);
        space.free_inodes = space.free_inodes.min(files);
        Self { total_inodes: inodes + space.free_inodes, ..space }
    }
}

impl Client {
    /// The OSTs that new files may use, by the root's default layout.
    pub async fn usable_osts(&self) -> Usable {
        let spec = match timeout(PATIENCE, self.namespace().striping(Fid::ROOT)).await {
            Ok(Ok(Striping::Directory(spec))) => spec,
            _ => StripeSpec::default(),
        };
        let osts = self.base().cluster.map().osts_for(&spec);
        Usable { stripes: spec.stripes_on(osts.len()), osts: osts.into_iter().collect() }
    }

    /// Fails unless each OST that answers has room for its share of `bytes`, of which `present` take room already.
    pub(crate) async fn check_room(&self, layout: &Layout, bytes: Range<u64>, present: u64) -> Result<()> {
        let mut needs = BTreeMap::<OstIndex, u64>::new();
        for stripe in 0..layout.stripe_count() {
            let share = layout.object_size(stripe, bytes.end) - layout.object_size(stripe, bytes.start);
            *needs.entry(layout.object(stripe).0).or_default() +=
                share.saturating_sub(present.div_ceil(layout.stripe_count().into()));
        }
        let lacks = async |(ost, need): (OstIndex, u64)| {
            need > 0 && self.health(Target::Ost(ost)).await.is_ok_and(|health| health.available_bytes < need)
        };
        if join_all(needs.into_iter().map(lacks)).await.contains(&true) {
            Err(Error::NoSpace)
        } else {
            Ok(())
        }
    }

    /// The space of the whole file system, as `statfs(2)` gives it.
    pub async fn space(&self) -> Space {
        let targets = self.targets().await.targets;
        let asked = join_all(targets.iter().map(|target| self.health(*target)).collect::<Vec<_>>());
        let (healths, usable) = tokio::join!(biased; asked, self.usable_osts());
        let answers = targets.iter().zip(&healths);
        Space::of(answers.filter_map(|(target, health)| Some((*target, health.as_ref().ok()?))), &usable)
    }
}
