//! Noticing that a session goes through a directory in the order in which its names were made. No I/O.

use std::collections::VecDeque;

use sheen_proto::Fid;
use sheen_proto::mds::Depth;

/// How many walks of one session are followed.
const WALKS: usize = 16;
/// A walk may skip this many names, since several processes may have made them, or be sharing the walk.
const SLACK: u64 = 64;
const FIRST_WINDOW: usize = 8;
const LAST_WINDOW: usize = 512;

struct Walk {
    of: (Fid, Depth),
    /// The cursor of the last name that the session has been told.
    end: u64,
    window: usize,
}

/// The most recent first.
#[derive(Default)]
pub(crate) struct Walks(VecDeque<Walk>);

impl Walks {
    /// Notes a request for the name at `cursor`. If that continues a walk, it returns after which cursor to tell how many.
    pub(crate) fn observe(&mut self, of: (Fid, Depth), cursor: u64) -> Option<(u64, usize)> {
        // A request may have been sent before the answer that covers it arrived.
        let near = |walk: &Walk| {
            walk.of == of
                && (walk.end.saturating_sub(walk.window as u64)..=walk.end.saturating_add(SLACK))
                    .contains(&cursor)
        };
        let found = self.0.iter().position(near).and_then(|at| self.0.remove(at));
        let mut walk = found.unwrap_or(Walk { of, end: cursor, window: 0 });
        let ahead = (cursor > walk.end).then(|| {
            walk.window = (walk.window * 4).clamp(FIRST_WINDOW, LAST_WINDOW);
            let skipped = usize::try_from(cursor - walk.end).unwrap_or(0);
            (std::mem::replace(&mut walk.end, cursor), skipped + walk.window)
        });
        self.0.truncate(WALKS - 1);
        self.0.push_front(walk);
        ahead
    }

    /// The walk that was observed last has been told every name up to `cursor`.
    pub(crate) fn told(&mut self, cursor: u64) {
        self.0.front_mut().into_iter().for_each(|walk| walk.end = walk.end.max(cursor));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many requests it takes, and how many names they are told ahead.
    fn cost(cursors: impl Iterator<Item = u64>) -> (usize, usize) {
        let mut walks = Walks::default();
        let mut known = 0..0;
        let mut cost = (0, 0);
        for cursor in cursors {
            if !known.contains(&cursor) {
                let (after, count) = walks.observe((Fid::ROOT, Depth::Inode), cursor).unwrap_or((cursor, 0));
                walks.told(after + count as u64);
                known = after + 1..after + 1 + count as u64;
                cost = (cost.0 + 1, cost.1 + count);
            }
        }
        cost
    }

    #[test]
    fn a_walk_takes_few_requests_and_random_access_is_told_little() {
        assert!(cost(1..10_000).0 < 30);
        assert!(cost((1..10_000).step_by(4)).0 < 30);
        assert!(cost((1..10_000).map(|number| number * 618_033 % 1_000_003)).1 < 1000);
    }
}
