//! A chunk as replicas compare it: which write each byte came from, wherever it lies on the disk. No I/O.

use std::collections::BTreeSet;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;

use serde::{Deserialize, Serialize};
use sheen_proto::Epoch;
use sheen_proto::checksum_block::intersect;

/// Names a write. Wherever two replicas have the same tag at the same byte, they have the same data.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Tag([u8; 8]);

/// Bytes of a chunk with one tag.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Run {
    pub(crate) bytes: Range<usize>,
    pub(crate) tag: Tag,
    pub(crate) epoch: Epoch,
}

impl Tag {
    /// Bytes that were damaged wherever they could be copied from. Reading them is an error.
    pub(crate) const LOST: Self = Self([0; 8]);

    pub(crate) fn new(random: u64) -> Self {
        Self(random.max(1).to_le_bytes())
    }
}

/// Joins neighbours that have the same tag and epoch.
pub(super) fn joined(runs: impl IntoIterator<Item = Run>) -> Vec<Run> {
    let mut runs: Vec<_> = runs.into_iter().collect();
    runs.dedup_by(|next, run| {
        let continues = run.bytes.end == next.bytes.start && (run.tag, run.epoch) == (next.tag, next.epoch);
        run.bytes.end = if continues { next.bytes.end } else { run.bytes.end };
        continues
    });
    runs
}

/// Builds that hash differently cost a closer comparison or a needless copy, never a wrong one.
pub(super) fn digest(items: impl IntoIterator<Item = impl Hash>) -> u64 {
    let mut hasher = DefaultHasher::new();
    items.into_iter().for_each(|item| item.hash(&mut hasher));
    hasher.finish()
}

pub(super) fn digest_of(runs: &[Run]) -> u64 {
    digest(runs.iter().map(|run| (&run.bytes, run.tag, run.epoch)))
}

/// The parts of `runs` within `bytes`.
pub(crate) fn within<'a>(runs: &'a [Run], bytes: &'a Range<usize>) -> impl Iterator<Item = Run> + 'a {
    let rest = runs[runs.partition_point(|run| run.bytes.end <= bytes.start)..].iter();
    rest.take_while(|run| run.bytes.start < bytes.end)
        .map(|run| Run { bytes: intersect(&run.bytes, bytes), ..run.clone() })
}

/// The bytes at which `wanted` holds for the tags of two chunks. A hole has no tag, and bytes that
/// are a hole in both are left out.
pub(crate) fn select(
    a: &[Run],
    b: &[Run],
    wanted: impl Fn(Option<Tag>, Option<Tag>) -> bool,
) -> Vec<Range<usize>> {
    let edges: BTreeSet<_> = a.iter().chain(b).flat_map(|run| [run.bytes.start, run.bytes.end]).collect();
    let mut chosen: Vec<Range<usize>> = Vec::new();
    for bytes in edges.iter().zip(edges.iter().skip(1)).map(|(start, end)| *start..*end) {
        let [ours, theirs] = [a, b].map(|runs| within(runs, &bytes).next().map(|run| run.tag));
        match chosen.last_mut() {
            _ if ours.or(theirs).is_none() || !wanted(ours, theirs) => {}
            Some(last) if last.end == bytes.start => last.end = bytes.end,
            _ => chosen.push(bytes),
        }
    }
    chosen
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn chunks_differ_only_where_their_tags_do() {
        let runs = |runs: &[(Range<usize>, u64)]| {
            joined(runs.iter().map(|(bytes, tag)| Run {
                bytes: bytes.clone(),
                tag: Tag::new(*tag),
                epoch: Epoch(0),
            }))
        };
        let ours = runs(&[(0..4, 1), (4..10, 1), (10..12, 2), (12..20, 1), (40..50, 3)]);
        assert_eq!(select(&ours, &runs(&[(0..30, 1)]), |a, b| a != b), [10..12, 20..30, 40..50]);
        assert_eq!(digest_of(&ours[..1]), digest_of(&runs(&[(0..10, 1)])));
    }
}
