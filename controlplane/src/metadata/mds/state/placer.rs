//! The allocator, and how fresh its picture of the targets is.
//!
//! A target is asked one question at a time, so one that does not answer delays only one round of a survey.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::time::Duration;

use sheen_proto::layout::StripeSpec;
use sheen_proto::map::ClusterMap;
use sheen_proto::shards::ShardSpec;
use sheen_proto::{MdtIndex, Result, Target};
use tokio::sync::Notify;
use tokio::sync::futures::Notified;
use tokio::time::Instant;

use super::allocator::{Allocator, Room};
use crate::metadata::plan::Placement;

/// A picture is renewed before it is used if an OST can have lost a quarter of its room since, at this many bytes a second.
const FILL_RATE: u64 = 8 << 30;
/// And if it is older than this. An idle MDS asks nobody.
const MAX_AGE: Duration = Duration::from_secs(3);
/// No target is asked more often than this, and no more than one a millisecond.
const MIN_AGE: Duration = Duration::from_millis(10);

/// The targets that one survey covers.
#[derive(Clone, Copy)]
pub(crate) enum Surveyed {
    Osts,
    Mdts,
}

#[derive(Default)]
struct Survey {
    /// When the last round ended, and for how long its figures are fresh.
    ended: Cell<Option<(Instant, Duration)>>,
    wanted: Notify,
}

#[derive(Default)]
pub(crate) struct Placer {
    allocator: RefCell<Allocator>,
    osts: Survey,
    mdts: Survey,
    /// The targets that have yet to answer.
    awaited: RefCell<BTreeSet<Target>>,
}

impl Surveyed {
    pub(crate) fn targets(self, map: &ClusterMap) -> Vec<Target> {
        match self {
            Self::Osts => map.osts().map(Target::Ost).collect(),
            Self::Mdts => map.mdts().map(Target::Mdt).collect(),
        }
    }
}

impl Placer {
    fn survey(&self, which: Surveyed) -> &Survey {
        match which {
            Surveyed::Osts => &self.osts,
            Surveyed::Mdts => &self.mdts,
        }
    }

    pub(crate) fn want_round(&self, which: Surveyed) {
        self.survey(which).wanted.notify_one();
    }

    pub(crate) fn round_wanted(&self, which: Surveyed) -> Notified<'_> {
        self.survey(which).wanted.notified()
    }

    /// Returns whether `target` is to be asked. It then is awaited until its [`Placer::report`].
    pub(crate) fn begin_asking(&self, target: Target) -> bool {
        self.awaited.borrow_mut().insert(target)
    }

    pub(crate) fn report(&self, target: Target, room: Room) {
        self.allocator.borrow_mut().report(target, room);
        self.awaited.borrow_mut().remove(&target);
    }

    /// Returns for how long the figures are fresh.
    pub(crate) fn end_round(&self, which: Surveyed, targets: &[Target], now: Instant) -> Duration {
        let least = self.allocator.borrow().least_room(targets).unwrap_or(u64::MAX);
        let shortest = MIN_AGE.max(Duration::from_millis(targets.len() as u64));
        let fresh = Duration::from_millis(least / (4 * FILL_RATE / 1000)).max(shortest).min(MAX_AGE);
        self.survey(which).ended.set(Some((now, fresh)));
        fresh
    }

    pub(crate) fn is_stale(&self, which: Surveyed, at: Instant) -> bool {
        self.survey(which).ended.get().is_none_or(|(when, fresh)| when + fresh < at)
    }

    pub(crate) fn place(&self, spec: &StripeSpec, map: &ClusterMap) -> Result<Placement> {
        self.allocator.borrow_mut().place(spec, map)
    }

    pub(crate) fn place_shards(&self, spec: ShardSpec, map: &ClusterMap) -> Vec<MdtIndex> {
        self.allocator.borrow_mut().place_shards(spec, map)
    }
}

#[cfg(test)]
mod tests {
    use sheen_proto::OstIndex;
    use sheen_proto::status::Health;

    use super::*;

    #[test]
    fn figures_go_stale_sooner_when_an_ost_is_nearly_full() {
        let placer = Placer::default();
        let ost = Target::Ost(OstIndex(0));
        let now = Instant::now();
        let round = |available_bytes| {
            let mut health = Health::default();
            health.available_bytes = available_bytes;
            health.free_inodes = 1;
            assert!(placer.begin_asking(ost) && !placer.begin_asking(ost));
            placer.report(ost, Room::of(health));
            placer.end_round(Surveyed::Osts, &[ost], now)
        };
        assert_eq!([round(1 << 40), round(16 << 20)], [MAX_AGE, MIN_AGE]);
        assert!(!placer.is_stale(Surveyed::Osts, now + MIN_AGE));
        assert!(placer.is_stale(Surveyed::Osts, now + 2 * MIN_AGE) && placer.is_stale(Surveyed::Mdts, now));
    }
}
