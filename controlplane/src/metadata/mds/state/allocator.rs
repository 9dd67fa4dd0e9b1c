//! Choosing the OSTs of a new file and the MDTs of a new directory: round-robin, weighted by free space. No I/O.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use sheen_proto::layout::{StripeCount, StripeRules, StripeSpec};
use sheen_proto::map::ClusterMap;
use sheen_proto::shards::ShardSpec;
use sheen_proto::status::Health;
use sheen_proto::{Error, MdtIndex, OstIndex, Result, Target};

use crate::metadata::plan::Placement;

/// Free space counts in steps of this fraction of the roomiest OST's, so that OSTs that are about
/// equally full simply take turns.
const WEIGHT_STEPS: u64 = 8;
/// An OST with less than this free counts as full.
const FULL_BELOW: u64 = 1 << 20;

/// What a target has reported. One that did not answer has none.
#[derive(Clone, Copy, Default)]
pub(crate) struct Room {
    available_bytes: u64,
    is_half_empty: bool,
}

impl Room {
    pub(crate) fn of(health: Health) -> Self {
        let available_bytes = if health.free_inodes == 0 { 0 } else { health.available_bytes };
        Self { available_bytes, is_half_empty: available_bytes > health.total_bytes / 2 }
    }
}

#[derive(Default)]
pub(crate) struct Allocator {
    rooms: BTreeMap<Target, Room>,
    /// Each file adds an OST's share to its credit, and takes a whole turn from those chosen.
    credit: BTreeMap<OstIndex, i64>,
    files: usize,
    directories: usize,
}

impl Allocator {
    pub(crate) fn report(&mut self, target: Target, room: Room) {
        self.rooms.insert(target, room);
    }

    /// The available bytes of the fullest of `targets` that is not full.
    pub(crate) fn least_room(&self, targets: &[Target]) -> Option<u64> {
        let rooms = targets.iter().filter_map(|target| self.rooms.get(target));
        rooms.map(|room| room.available_bytes).filter(|bytes| *bytes >= FULL_BELOW).min()
    }

    /// Drops those of `osts` that are much fuller than the rest, and returns on how many of them the file is to be.
    ///
    /// A file is full when one of its OSTs is. So one that `may_narrow` gets fewer than `count` if it can then grow a
    /// quarter larger. An OST that is half empty is never left out: it may just be smaller.
    fn leave_out_full(&self, osts: &mut Vec<OstIndex>, count: usize, may_narrow: bool) -> usize {
        let unknown = Room { available_bytes: 0, is_half_empty: true };
        let room = |ost: &OstIndex| self.rooms.get(&Target::Ost(*ost)).copied().unwrap_or(unknown);
        let mut roomiest: Vec<_> = osts.iter().map(room).collect();
        roomiest.sort_unstable_by_key(|room| Reverse(room.available_bytes));
        let capacity = |count: usize| u128::from(roomiest[count - 1].available_bytes) * count as u128;
        let most = (1..=count).map(capacity).max().unwrap_or(0);
        let is_wide_enough = |count: &usize| {
            !may_narrow || roomiest[count - 1].is_half_empty || capacity(*count) * 5 > most * 4
        };
        let count = (1..=count).rfind(is_wide_enough).unwrap_or(count);
        let least = roomiest[count - 1].available_bytes / 2;
        osts.retain(|ost| room(ost).is_half_empty || room(ost).available_bytes >= least);
        count
    }

    /// The first shard goes by turns to the MDTs that have at least half as much room as any.
    pub(crate) fn place_shards(&mut self, spec: ShardSpec, map: &ClusterMap) -> Vec<MdtIndex> {
        let available = |mdt: &MdtIndex| self.rooms.get(&Target::Mdt(*mdt)).map(|room| room.available_bytes);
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

    pub(crate) fn place(&mut self, spec: &StripeSpec, map: &ClusterMap) -> Result<Placement> {
        let stripe_size = spec.validate(&map.osts().collect::<Vec<_>>(), &map.pools)?;
        let pool = spec.pool.clone();
        let all = Some(map.osts_for(spec)).filter(|all| !all.is_empty()).ok_or(Error::NoSpace)?;
        if !spec.osts.is_empty() {
            return Ok(Placement { stripe_size, osts: all, pool });
        }
        let available = |ost: &OstIndex| self.rooms.get(&Target::Ost(*ost)).map(|room| room.available_bytes);
        let usable = |ost: &OstIndex| {
            available(ost).is_none_or(|bytes| bytes >= FULL_BELOW) || spec.first_ost == Some(*ost)
        };
        let mut osts: Vec<_> = all.iter().copied().filter(usable).collect();
        if osts.is_empty() {
            // Making a file takes no space on an OST, and room may be back before it is written.
            osts = all;
        }
        let mut count = spec.stripes_on(osts.len()).min(osts.len());
        let first = osts.iter().position(|ost| spec.first_ost == Some(*ost));
        if first.is_none() {
            count = self.leave_out_full(&mut osts, count, spec.count.is_none());
        }
        let stripes =
            if let Some(StripeCount::Overstriped(stripes)) = spec.count { stripes.into() } else { count };
        let deal = |osts: Vec<OstIndex>| {
            let osts = osts[..count].iter().copied().cycle().take(stripes).collect();
            Ok(Placement { stripe_size, osts, pool: pool.clone() })
        };
        if let Some(first) = first {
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

    /// The OSTs of many files, where each OST has 100 GiB and this many are available.
    fn placements(available: &[u64], count: Option<u16>) -> Vec<Vec<OstIndex>> {
        let mut allocator = Allocator::default();
        let mut map = ClusterMap::default();
        for (ost, gib) in (0..).map(|index| Target::Ost(OstIndex(index))).zip(available) {
            allocator.report(ost, Room { available_bytes: gib << 30, is_half_empty: *gib > 50 });
            map.targets.insert(ost, Default::default());
        }
        let mut spec = StripeSpec::default();
        spec.count = count.map(StripeCount::Exactly);
        (0..1200).map(|_| allocator.place(&spec, &map).unwrap().osts).collect()
    }

    fn first_stripes(available: [u64; 4], count: u16) -> [usize; 4] {
        let mut tally = [0; 4];
        placements(&available, Some(count)).iter().for_each(|osts| tally[usize::from(osts[0].0)] += 1);
        tally
    }

    #[test]
    fn an_ost_that_is_much_fuller_is_left_out_unless_the_layout_needs_it() {
        let used = |available: &[u64], count| {
            let all = placements(available, count);
            (all[0].len(), all.concat().into_iter().collect::<std::collections::BTreeSet<_>>().len())
        };
        assert_eq!(used(&[100, 100, 100, 15], None), (3, 3));
        assert_eq!(used(&[100, 100, 100, 15], Some(4)), (4, 4));
        assert_eq!(used(&[100, 100, 100, 15], Some(1)), (1, 3));
        assert_eq!(used(&[100, 100, 100, 55], None), (4, 4));
        assert_eq!(used(&[20, 18, 19, 17], None), (4, 4));
        assert_eq!(used(&[10, 10, 10, 10, 90], None), (1, 1));
    }

    #[test]
    fn osts_take_turns_in_proportion_to_their_free_space() {
        assert_eq!(first_stripes([100, 99, 98, 100], 1), [300; 4]);
        assert_eq!(first_stripes([100, 99, 98, 100], 4), [300; 4]);
        assert_eq!(first_stripes([80, 40, 40, 0], 1), [600, 300, 300, 0]);
    }
}
