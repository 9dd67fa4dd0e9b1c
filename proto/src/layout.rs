//! Layouts: how a file's bytes are dealt out to objects.

use std::ops::Range;

use easy_ext::ext;
use serde::{Deserialize, Serialize};

use crate::checksum_block::Span;
use crate::oss::Parent;
use crate::pool::{self, Pools};
use crate::small::MAX_SMALL;
use crate::{Error, Fid, OstIndex, Result};

/// Every stripe size is a multiple of this.
const STRIPE_UNIT: u64 = 64 << 10;
/// The stripe size where nothing sets another.
pub const DEFAULT_STRIPE_SIZE: u32 = 1 << 20;
/// Where nothing sets a count, a file is striped over up to this many OSTs.
pub const DEFAULT_STRIPE_COUNT: u16 = 8;
/// The most stripes that a file can have.
pub const MAX_STRIPE_COUNT: u16 = 2000;

/// How many OSTs a file should use.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum StripeCount {
    /// Every OST.
    All,
    /// This many, or every OST if there are fewer.
    Exactly(u16),
    /// This many stripes, with several on one OST if there are fewer OSTs.
    Overstriped(u16),
}

/// What a user asks of a layout. A field left at `None` is inherited.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct StripeSpec {
    /// Bytes that go to one OST before the next: a multiple of 64 KiB, below 4 GiB.
    pub size: Option<u64>,
    /// How many OSTs.
    pub count: Option<StripeCount>,
    /// The OST of the first stripe. Further stripes take the following OSTs.
    pub first_ost: Option<OstIndex>,
    /// The pool to take the OSTs from. With neither this nor a first OST, a file goes to the OSTs
    /// that have the most replicas.
    pub pool: Option<String>,
    /// The OST of each stripe, in order. Unless it is empty, it stands in for the count and the first OST.
    pub osts: Vec<OstIndex>,
    /// A file lives in its inode until it is larger than this: at most 64 KiB, and 0 for never. It is 0 if
    /// any other field is set, and where nothing sets it 64 KiB.
    pub small_limit: Option<u32>,
}

impl StripeSpec {
    fn own_small_limit(&self) -> Option<u32> {
        self.small_limit.or((*self != Self::default()).then_some(0))
    }
}

/// How an MDS makes a layout of it.
#[ext(StripeRules)]
pub impl StripeSpec {
    /// Fills what this leaves open from `parent`.
    fn or(self, parent: &Self) -> Self {
        // An inherited OST need not be in a pool that is asked for, nor the reverse.
        let names_osts = self.first_ost.is_some() || !self.osts.is_empty();
        let placed = names_osts || self.pool.is_some();
        Self {
            small_limit: self.own_small_limit().or(parent.own_small_limit()),
            osts: if placed || self.count.is_some() { self.osts } else { parent.osts.clone() },
            size: self.size.or(parent.size),
            count: self.count.or(parent.count),
            first_ost: self.first_ost.or(parent.first_ost.filter(|_| !placed)),
            pool: self.pool.or(parent.pool.clone().filter(|_| !names_osts)),
        }
    }

    /// The size up to which a file with this layout lives in its inode.
    fn small_up_to(&self) -> u32 {
        self.own_small_limit().unwrap_or(MAX_SMALL)
    }

    /// How many stripes a file gets where `osts` OSTs can take it.
    fn stripes_on(&self, osts: usize) -> usize {
        match self.count {
            _ if !self.osts.is_empty() => osts,
            Some(StripeCount::Overstriped(stripes)) => stripes.into(),
            Some(StripeCount::Exactly(count)) => osts.min(count.into()),
            Some(StripeCount::All) => osts.min(MAX_STRIPE_COUNT.into()),
            None => osts.min(DEFAULT_STRIPE_COUNT.into()),
        }
    }

    /// Checks the limits, and that the OSTs and the pool that it names exist. Returns the stripe size to use.
    fn validate(&self, osts: &[OstIndex], pools: &Pools) -> Result<u32> {
        if self.osts.len() > MAX_STRIPE_COUNT.into() {
            return Err(Error::invalid(format!("the list has more than {MAX_STRIPE_COUNT} OSTs")));
        }
        let named = || self.first_ost.iter().chain(&self.osts);
        pool::check_known(named(), osts)?;
        if let Some(name) = &self.pool {
            let members = pool::members(pools, name)?;
            if members.is_empty() {
                return Err(Error::invalid(format!("the pool {name} has no OSTs")));
            }
            if let Some(OstIndex(outside)) = named().find(|ost| !members.contains(ost)) {
                return Err(Error::invalid(format!("OST {outside} is not in the pool {name}")));
            }
        }
        if let Some(limit) = self.small_limit.filter(|limit| *limit > MAX_SMALL) {
            return Err(Error::invalid(format!("an inode holds at most 64 KiB (65536), not {limit}")));
        }
        if let Some(StripeCount::Exactly(count) | StripeCount::Overstriped(count)) = self.count
            && !(1..=MAX_STRIPE_COUNT).contains(&count)
        {
            return Err(Error::invalid(format!(
                "stripe count {count} is not between 1 and {MAX_STRIPE_COUNT}"
            )));
        }
        let size = self.size.unwrap_or(DEFAULT_STRIPE_SIZE.into());
        if size == 0 || !size.is_multiple_of(STRIPE_UNIT) {
            return Err(Error::invalid(format!("stripe size {size} is not a multiple of 64 KiB (65536)")));
        }
        u32::try_from(size).map_err(|_| Error::invalid(format!("stripe size {size} is not below 4 GiB")))
    }
}

/// A file's layout: RAID0 over objects on some OSTs.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Stored", into = "Stored")]
pub struct Layout {
    stripe_size: u32,
    osts: Vec<OstIndex>,
    first_object: Fid,
    generation: u32,
    pool: Option<String>,
}

/// The layout EA. The variant is its version, and decoding checks it, so arithmetic cannot panic.
#[derive(Serialize, Deserialize)]
enum Stored {
    Raid0 { stripe_size: u32, osts: Vec<OstIndex>, first_object: Fid, generation: u32, pool: Option<String> },
}

/// The part of a range of a file that one request can carry.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Piece {
    /// Where in the file it starts.
    pub file_offset: u64,
    /// Which of the file's objects holds it.
    pub stripe: u16,
    /// Where in that object.
    pub span: Span,
}

impl Layout {
    /// A layout whose objects are numbered consecutively from `first_object`.
    pub fn new(stripe_size: u32, osts: Vec<OstIndex>, first_object: Fid) -> Result<Self> {
        let count = u16::try_from(osts.len()).unwrap_or(u16::MAX);
        StripeSpec {
            size: Some(stripe_size.into()),
            count: Some(StripeCount::Exactly(count)),
            ..StripeSpec::default()
        }
        .validate(&[], &Pools::new())?;
        first_object.oid.checked_add(count.into()).ok_or(Error::invalid("the object numbers overflow"))?;
        Ok(Self { stripe_size, osts, first_object, generation: 0, pool: None })
    }

    /// Notes the pool that the OSTs were taken from.
    #[must_use]
    pub fn in_pool(self, pool: Option<String>) -> Self {
        Self { pool, ..self }
    }

    /// The pool that the OSTs were taken from.
    pub fn pool(&self) -> Option<&str> {
        self.pool.as_deref()
    }

    /// Bytes that go to one object before the next.
    pub fn stripe_size(&self) -> u32 {
        self.stripe_size
    }

    /// The number of objects.
    #[expect(clippy::cast_possible_truncation, reason = "`new` limits the count")]
    pub fn stripe_count(&self) -> u16 {
        self.osts.len() as u16
    }

    /// The OST of each stripe.
    pub fn osts(&self) -> &[OstIndex] {
        &self.osts
    }

    /// The OST and the object of `stripe`, which must be below the count.
    pub fn object(&self, stripe: u16) -> (OstIndex, Fid) {
        (
            self.osts[usize::from(stripe)],
            Fid { oid: self.first_object.oid + u32::from(stripe), ..self.first_object },
        )
    }

    /// What the object of `stripe` records of `file`.
    pub fn parent(&self, file: Fid, stripe: u16) -> Parent {
        Parent { file, stripe, stripe_count: self.stripe_count(), stripe_size: self.stripe_size }
    }

    /// Rises with every truncate.
    pub fn generation(&self) -> u32 {
        self.generation
    }

    /// The same layout in another generation.
    #[must_use]
    pub fn in_generation(self, generation: u32) -> Self {
        Self { generation, ..self }
    }

    /// The same objects, as a snapshot has them.
    pub fn move_to(&mut self, snapshot: crate::Epoch) {
        self.first_object = self.first_object.at(snapshot);
    }

    /// Starts the next generation.
    pub fn advance_generation(&mut self) -> Result<()> {
        self.generation =
            self.generation.checked_add(1).ok_or(Error::invalid("the file has been truncated 2^32 times"))?;
        Ok(())
    }

    /// Splits `range` of the file, in order, at stripe and chunk boundaries.
    pub fn pieces(&self, mut range: Range<u64>) -> impl Iterator<Item = Piece> {
        let size = u64::from(self.stripe_size);
        let count = u64::from(self.stripe_count());
        std::iter::from_fn(move || {
            let file_offset = Some(range.start).filter(|start| *start < range.end)?;
            let unit = file_offset / size;
            let within = file_offset % size;
            let left_in_unit = if count == 1 { u64::MAX } else { size - within };
            let span =
                Span::starting_at(unit / count * size + within, left_in_unit.min(range.end - file_offset));
            range.start += span.bytes.len() as u64;
            Some(Piece { file_offset, stripe: u16::try_from(unit % count).expect("below the count"), span })
        })
    }

    /// How long `stripe`'s object is in a file of `file_size` bytes.
    pub fn object_size(&self, stripe: u16, file_size: u64) -> u64 {
        let size = u64::from(self.stripe_size);
        let row = size * u64::from(self.stripe_count());
        file_size / row * size + (file_size % row).saturating_sub(u64::from(stripe) * size).min(size)
    }

    /// How long the file is at least, if `stripe`'s object has `object_size` bytes.
    pub fn file_size(&self, stripe: u16, object_size: u64) -> u64 {
        let Some(last) = object_size.checked_sub(1) else { return 0 };
        let size = u64::from(self.stripe_size);
        let unit = last / size * u64::from(self.stripe_count()) + u64::from(stripe);
        unit.saturating_mul(size).saturating_add(last % size + 1).min(crate::inode::MAX_FILE_SIZE)
    }
}

impl TryFrom<Stored> for Layout {
    type Error = Error;

    fn try_from(Stored::Raid0 { stripe_size, osts, first_object, generation, pool }: Stored) -> Result<Self> {
        Ok(Self { generation, pool, ..Self::new(stripe_size, osts, first_object)? })
    }
}

impl From<Layout> for Stored {
    fn from(Layout { stripe_size, osts, first_object, generation, pool }: Layout) -> Self {
        Self::Raid0 { stripe_size, osts, first_object, generation, pool }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::checksum_block::CHUNK;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn pieces_tile_a_range_and_agree_with_the_sizes(
            units in 1u32..50, count in 1u16..9, start in 0u64..1 << 40, len in 1u64..9 << 20,
        ) {
            let layout = Layout::new(units << 16, (0..count).map(OstIndex).collect(), Fid::ROOT).unwrap();
            let mut next = start;
            for Piece { file_offset, stripe, span } in layout.pieces(start..start + len) {
                prop_assert!(file_offset == next && span.is_valid());
                prop_assert_eq!(u64::from(stripe), next / u64::from(units << 16) % u64::from(count));
                let object_start = span.chunk * CHUNK as u64 + span.bytes.start as u64;
                prop_assert_eq!(layout.object_size(stripe, next), object_start);
                next += span.bytes.len() as u64;
                prop_assert_eq!(layout.file_size(stripe, span.object_end()), next);
            }
            prop_assert_eq!(next, start + len);
            prop_assert_eq!((0..count).map(|stripe| layout.object_size(stripe, next)).sum::<u64>(), next);
        }
    }

    #[test]
    fn only_a_file_with_no_explicit_ost_layout_starts_in_its_inode() {
        let plain = StripeSpec::default;
        let wide = StripeSpec { count: Some(StripeCount::All), ..StripeSpec::default() };
        let both = StripeSpec { small_limit: Some(4096), ..wide.clone() };
        let cases = [
            (plain(), plain()),
            (plain(), wide.clone()),
            (wide.clone(), both.clone()),
            (plain(), both.clone()),
            (both, wide),
        ];
        assert_eq!(cases.map(|(own, parent)| own.or(&parent).small_up_to()), [MAX_SMALL, 0, 0, 4096, 4096]);
    }

    #[test]
    fn a_layout_that_would_divide_by_zero_does_not_decode() {
        for (stripe_size, osts) in [(0, vec![OstIndex(0)]), (1 << 20, vec![])] {
            let bytes = crate::encode(&Stored::Raid0 {
                stripe_size,
                osts,
                first_object: Fid::ROOT,
                generation: 0,
                pool: None,
            });
            assert!(crate::decode::<Layout>(&bytes).is_err());
        }
    }
}
