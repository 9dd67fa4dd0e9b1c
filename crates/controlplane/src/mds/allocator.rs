//! Choosing the OSTs of a new file and the MDTs of a new directory: round-robin, weighted by free space. No I/O.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use sheen_proto::layout::{DEFAULT_STRIPE_COUNT, MAX_STRIPE_COUNT, StripeCount, StripeSpec};
use sheen_proto::map::ClusterMap;
use sheen_proto::shards::ShardSpec;
use sheen_proto::{Error, MdtIndex, OstIndex, Result, Target};

use crate::plan::Placement;

/// Free space counts in steps of this fraction of the roomiest OST's, so that OSTs that are about
/// equally full simply take turns.
const WEIGHT_STEPS: u64 = 8;
/// An OST with less than this free counts as full.
const FULL_BELOW: u64 = 1 << 20;

#[derive(Default)]
pub(super) struct Allocator {
    /// What each target last reported as available. One that did not answer has 0.
    available: BTreeMap<Target, u64>,
    /// Each file adds an OST's share to its credit, and takes a whole turn from those chosen.
    credit: BTreeMap<OstIndex, i64>,
    files: usize,
    directories: usize,
}

impl Allocator {
    pub(super) fn report(&mut self, target: Target, available_bytes: u64) {
        self.available.insert(target, available_bytes);
    }

    /// The first shard goes by turns to the MDTs that have at least half as much room as any.
    pub(super) fn place_shards(&mut self, spec: ShardSpec, map: &ClusterMap) -> Vec<MdtIndex> {
        let available = |mdt: &MdtIndex| self.available.get(&Target::Mdt(*mdt)).copied();
        let most = map.mdts().filter_map(|mdt| available(&mdt)).max().unwrap_or(0);
        let has = |least: u64| move |mdt: &MdtIndex| available(mdt).is_none_or(|bytes| bytes >= least);
        let roomy: Vec<_> = map.mdts().filter(has(most / 2)).collect();
        let first = spec.first_mdt.or_else(|| roomy.get(self.directories.checked_rem(roomy.len())?).copied());
        let mut mdts: Vec<_> = map.mdts().filter(|mdt| Some(*mdt) == first || has(1)(mdt)).collect();
        let skipped = mdts.partition_point(|mdt| Some(*mdt) < first);
        mdts.rotate_left(skipped);
        mdts.truncate(spec.count.into());
        self.directories += usize::from(spec.first_mdt.is_none());
        mdts
    }

    pub(super) fn place(&mut self, spec: &StripeSpec, map: &ClusterMap) -> Result<Placement> {
        let mut all: Vec<_> = map.osts().collect();
        let (stripe_size, pool) = (spec.validate(&all, &map.pools)?, spec.pool.clone());
        let chain = |ost: &OstIndex| &map.targets[&Target::Ost(*ost)];
        if !spec.osts.is_empty() {
            let osts: Vec<_> = spec.osts.iter().copied().filter(|ost| !chain(ost).closed).collect();
            return (!osts.is_empty()).then_some(Placement { stripe_size, osts, pool }).ok_or(Error::NoSpace);
        }
        // Nothing lands on a less protected OST unless it asks to.
        let copies = |ost: &OstIndex| chain(ost).settled().count();
        let least = spec.first_ost.as_ref().map(copies).or(all.iter().map(copies).max()).unwrap_or(0);
        all.retain(|ost| pool.as_ref().map_or(copies(ost) >= least, |pool| map.pools[pool].contains(ost)));
        all.retain(|ost| !chain(ost).closed);
        let available = |ost: &OstIndex| self.available.get(&Target::Ost(*ost)).copied();
        let usable = |ost: &OstIndex| {
            available(ost).is_none_or(|bytes| bytes >= FULL_BELOW) || spec.first_ost == Some(*ost)
        };
        let mut osts: Vec<_> = all.iter().copied().filter(usable).collect();
        if osts.is_empty() {
            // Making a file takes no space on an OST, and room may be back before it is written.
            osts = Some(all).filter(|all| !all.is_empty()).ok_or(Error::NoSpace)?;
        }
        let (count, stripes) = match spec.count {
            Some(StripeCount::Overstriped(stripes)) => (stripes, Some(usize::from(stripes))),
            Some(StripeCount::Exactly(count)) => (count, None),
            Some(_) => (MAX_STRIPE_COUNT, None),
            None => (DEFAULT_STRIPE_COUNT, None),
        };
        let count = osts.len().min(count.into());
        let deal = |osts: Vec<OstIndex>| {
            let osts = osts[..count].iter().copied().cycle().take(stripes.unwrap_or(count)).collect();
            Ok(Placement { stripe_size, osts, pool: pool.clone() })
        };
        if let Some(first) = osts.iter().position(|ost| spec.first_ost == Some(*ost)) {
            osts.rotate_left(first);
            return deal(osts);
        }

        let most = osts.iter().filter_map(available).max().unwrap_or(0).max(WEIGHT_STEPS);
        let weight = |ost| {
            available(ost).unwrap_or(most).div_ceil(most / WEIGHT_STEPS).clamp(1, WEIGHT_STEPS).cast_signed()
        };
        let weights: Vec<_> = osts.iter().map(weight).collect();
        let turn: i64 = weights.iter().sum();
        for (ost, weight) in osts.iter().zip(weights) {
            let credit = self.credit.entry(*ost).or_default();
            // Files that use every OST cannot follow the weights, and must not build up a debt.
            *credit = (*credit).clamp(-turn, turn) + weight * i64::try_from(count).expect("at most 2,000");
        }
        osts.sort_by_key(|ost| Reverse(self.credit[ost]));
        osts.truncate(count);
        osts.iter().for_each(|ost| *self.credit.entry(*ost).or_default() -= turn);
        // Small files fill only their first stripe, so that takes turns as well.
        osts.sort();
        osts.rotate_left(self.files % count);
        self.files += 1;
        deal(osts)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn first_stripes(available: [u64; 4], count: u16) -> [usize; 4] {
        let (mut allocator, all) = (Allocator::default(), [0, 1, 2, 3].map(OstIndex));
        all.into_iter().zip(available).for_each(|(ost, gib)| allocator.report(Target::Ost(ost), gib << 30));
        let map = ClusterMap {
            targets: all.map(|ost| (Target::Ost(ost), Default::default())).into(),
            ..ClusterMap::default()
        };
        let (mut spec, mut tally) = (StripeSpec::default(), [0; 4]);
        spec.count = Some(StripeCount::Exactly(count));
        (0..1200).for_each(|_| tally[usize::from(allocator.place(&spec, &map).unwrap().osts[0].0)] += 1);
        tally
    }

    #[test]
    fn osts_take_turns_in_proportion_to_their_free_space() {
        assert_eq!(first_stripes([100, 99, 98, 100], 1), [300; 4]);
        assert_eq!(first_stripes([100, 99, 98, 100], 4), [300; 4]);
        assert_eq!(first_stripes([80, 40, 40, 0], 1), [600, 300, 300, 0]);
    }
}
