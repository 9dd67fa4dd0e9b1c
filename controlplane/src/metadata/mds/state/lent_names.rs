//! The names that kernels may still use in directories that their sessions no longer watch.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use sheen_proto::loan::{NameHash, RECALL_TIME};
use sheen_proto::{Fid, SessionId};
use tokio::time::Instant;

type Loan = (Fid, NameHash, SessionId);

#[derive(Default)]
pub(crate) struct LentNames {
    ends: BTreeMap<Loan, Instant>,
    /// Each time that one was noted, oldest first.
    order: VecDeque<(Instant, Loan)>,
}

impl LentNames {
    pub(crate) fn add(&mut self, shard: Fid, name: NameHash, session: SessionId, now: Instant) {
        self.expire(now);
        let loan = (shard, name, session);
        self.ends.insert(loan, now + RECALL_TIME);
        self.order.push_back((now + RECALL_TIME, loan));
    }

    /// Whether any name of the shard is lent.
    pub(crate) fn has_any(&mut self, shard: Fid, now: Instant) -> bool {
        self.expire(now);
        let first = self.ends.range((shard, NameHash::EVERY, SessionId(0))..).next();
        first.is_some_and(|((lent, ..), _)| *lent == shard)
    }

    /// The sessions whose kernels must drop the name before it changes.
    pub(crate) fn lenders(&self, shard: Fid, name: NameHash) -> BTreeSet<SessionId> {
        let of = |name| self.ends.range((shard, name, SessionId(0))..=(shard, name, SessionId(u128::MAX)));
        of(name).chain(of(NameHash::EVERY)).map(|((.., session), _)| *session).collect()
    }

    fn expire(&mut self, now: Instant) {
        while let Some((end, loan)) = self.order.pop_front_if(|(end, _)| *end <= now) {
            self.ends.extract_if(loan..=loan, |_, latest| *latest == end).count();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_lent_until_its_latest_loan_ends() {
        let mut lent = LentNames::default();
        let now = Instant::now();
        let [one, all] = [1, 2].map(SessionId);
        let [a, b] = [b"a", b"b"].map(|name| NameHash::of(name));
        lent.add(Fid::ROOT, a, one, now);
        lent.add(Fid::ROOT, NameHash::EVERY, all, now);
        lent.add(Fid::ROOT, a, one, now + RECALL_TIME / 2);
        assert_eq!(
            (lent.lenders(Fid::ROOT, a), lent.lenders(Fid::ROOT, b)),
            ([one, all].into(), [all].into())
        );
        assert!(!lent.has_any(Fid::SNAPSHOTS, now) && lent.has_any(Fid::ROOT, now + RECALL_TIME));
        assert_eq!(lent.lenders(Fid::ROOT, a), [one].into());
        assert!(!lent.has_any(Fid::ROOT, now + 2 * RECALL_TIME));
    }
}
