//! Choosing the OSTs of a new file: round-robin, weighted by free space. No I/O.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use sheen_proto::layout::{DEFAULT_STRIPE_COUNT, MAX_STRIPE_COUNT, StripeCount, StripeSpec};
use sheen_proto::{Error, OstIndex, Result};

use crate::mdt::Placement;

/// Free space counts in steps of this fraction of the roomiest OST's, so that OSTs that are about
/// equally full simply take turns.
const WEIGHT_STEPS: u64 = 8;
/// An OST with less than this free counts as full.
const FULL_BELOW: u64 = 1 << 20;

#[derive(Default)]
pub(super) struct Allocator {
    /// What each OST last reported as available. One that did not answer has 0.
    available: BTreeMap<OstIndex, u64>,
    /// Each file adds an OST's share to its credit, and takes a whole turn from those chosen.
    credit: BTreeMap<OstIndex, i64>,
    files: usize,
}

impl Allocator {
    pub(super) fn report(&mut self, ost: OstIndex, available_bytes: u64) {
        self.available.insert(ost, available_bytes);
    }

    pub(super) fn place(&mut self, spec: &StripeSpec, all: &[OstIndex]) -> Result<Placement> {
        let stripe_size = spec.validate(all)?;
        let available = |ost: &OstIndex| self.available.get(ost).copied();
        let usable = |ost: &OstIndex| {
            available(ost).is_none_or(|bytes| bytes >= FULL_BELOW) || spec.first_ost == Some(*ost)
        };
        let mut osts: Vec<_> = all.iter().copied().filter(usable).collect();
        if osts.is_empty() {
            // Making a file takes no space on an OST, and room may be back before it is written.
            osts = Some(all.to_vec()).filter(|all| !all.is_empty()).ok_or(Error::NoSpace)?;
        }
        let count = osts.len().min(usize::from(match spec.count {
            Some(StripeCount::All) => MAX_STRIPE_COUNT,
            Some(StripeCount::Exactly(count)) => count,
            None => DEFAULT_STRIPE_COUNT,
        }));
        if let Some(first) = osts.iter().position(|ost| spec.first_ost == Some(*ost)) {
            osts.rotate_left(first);
            osts.truncate(count);
            return Ok(Placement { stripe_size, osts });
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
        Ok(Placement { stripe_size, osts })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn first_stripes(available: [u64; 4], count: u16) -> [usize; 4] {
        let (mut allocator, all) = (Allocator::default(), [0, 1, 2, 3].map(OstIndex));
        all.into_iter().zip(available).for_each(|(ost, gib)| allocator.report(ost, gib << 30));
        let (mut spec, mut tally) = (StripeSpec::default(), [0; 4]);
        spec.count = Some(StripeCount::Exactly(count));
        (0..1200).for_each(|_| tally[usize::from(allocator.place(&spec, &all).unwrap().osts[0].0)] += 1);
        tally
    }

    #[test]
    fn osts_take_turns_in_proportion_to_their_free_space() {
        assert_eq!(first_stripes([100, 99, 98, 100], 1), [300; 4]);
        assert_eq!(first_stripes([100, 99, 98, 100], 4), [300; 4]);
        assert_eq!(first_stripes([80, 40, 40, 0], 1), [600, 300, 300, 0]);
    }
}
