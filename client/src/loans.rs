//! The attributes and the names that a session has lent to its kernel. No I/O.
//!
//! A loan is made only of what the cache holds, and outlasts that: the kernel has it until it is recalled.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use sheen_proto::Fid;
use sheen_proto::loan::{MAX_LENT_NAMES, NAME_TIME, NameHash, RECALL_TIME};
use sheen_proto::mds::Name;
use tokio::time::Instant;

/// How late a kernel may start to count a name's time.
const LATENESS: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(crate) struct Loans {
    /// Each with the serial of its latest loan. They have no end, since a kernel's ACLs have none.
    attributes: BTreeMap<Fid, u64>,
    last_serial: u64,
    /// Names that share a hash take turns.
    names: BTreeMap<(Fid, NameHash), NameLoan>,
    /// Each time that a name was lent, oldest first.
    order: VecDeque<(Instant, Fid, NameHash)>,
    /// For each name that this client is changing and must not lend, how many calls do that.
    withheld: BTreeMap<(Fid, NameHash), usize>,
}

#[derive(Clone)]
pub(crate) struct NameLoan {
    /// What the kernel knows in place of the shard.
    pub(crate) directory: Fid,
    pub(crate) name: Vec<u8>,
    made: Instant,
}

impl NameLoan {
    /// When the kernel stops using the name by itself.
    pub(crate) fn end(&self) -> Instant {
        self.made + NAME_TIME + LATENESS
    }
}

impl Loans {
    pub(crate) fn lend_attributes(&mut self, fid: Fid) {
        self.last_serial += 1;
        self.attributes.insert(fid, self.last_serial);
    }

    /// The serial of the inode's loan, if it has one.
    pub(crate) fn of_attributes(&self, fid: Fid) -> Option<u64> {
        self.attributes.get(&fid).copied()
    }

    pub(crate) fn lent_inodes(&self) -> Vec<Fid> {
        self.attributes.keys().copied().collect()
    }

    /// The kernel has given back loan `serial`. A later one stays.
    pub(crate) fn end_attributes(&mut self, fid: Fid, serial: u64) {
        self.attributes.extract_if(fid..=fid, |_, latest| *latest == serial).count();
    }

    /// Returns whether the name may be lent, which it then is.
    pub(crate) fn lend_name(&mut self, directory: Fid, at: &Name, now: Instant) -> bool {
        self.expire(now);
        let key = (at.parent, NameHash::of(&at.name));
        let allowed =
            !self.is_withheld(key.0, key.1) && self.names.get(&key).is_none_or(|loan| loan.name == at.name);
        if allowed {
            self.note_name(directory, at, now);
        }
        allowed
    }

    /// The kernel may use the name from `now` on, for as long as a loan lasts.
    pub(crate) fn note_name(&mut self, directory: Fid, at: &Name, now: Instant) {
        let hash = NameHash::of(&at.name);
        self.names.insert((at.parent, hash), NameLoan { directory, name: at.name.clone(), made: now });
        self.order.push_back((now, at.parent, hash));
    }

    pub(crate) fn of_name(&mut self, shard: Fid, name: NameHash, now: Instant) -> Option<NameLoan> {
        self.expire(now);
        self.names.get(&(shard, name)).cloned()
    }

    /// What the MDS must know before the session stops watching `shard`.
    pub(crate) fn names_in(&mut self, shard: Fid, now: Instant) -> Vec<NameHash> {
        self.expire(now);
        let lent = self.names.range((shard, NameHash::EVERY)..=(shard, NameHash::LAST));
        let names: Vec<_> = lent.take(MAX_LENT_NAMES + 1).map(|((_, name), _)| *name).collect();
        if names.len() > MAX_LENT_NAMES { vec![NameHash::EVERY] } else { names }
    }

    /// When the kernel stops using the last of the names by itself.
    pub(crate) fn end_of_names(&self) -> Option<Instant> {
        self.order.back().map(|(made, ..)| *made + NAME_TIME + LATENESS)
    }

    /// Keeps a name from being lent until [`Loans::release`].
    pub(crate) fn withhold(&mut self, shard: Fid, name: NameHash) {
        *self.withheld.entry((shard, name)).or_default() += 1;
    }

    pub(crate) fn is_withheld(&self, shard: Fid, name: NameHash) -> bool {
        self.withheld.contains_key(&(shard, name))
    }

    pub(crate) fn release(&mut self, shard: Fid, name: NameHash) {
        let key = (shard, name);
        self.withheld.entry(key).and_modify(|calls| *calls -= 1);
        self.withheld.extract_if(key..=key, |_, calls| *calls == 0).count();
    }

    fn expire(&mut self, now: Instant) {
        while let Some((made, shard, name)) = self.order.pop_front_if(|(made, ..)| *made + RECALL_TIME <= now)
        {
            let key = (shard, name);
            self.names.extract_if(key..=key, |_, loan| loan.made == made).count();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(name: impl ToString) -> Name {
        Name { parent: Fid::ROOT, name: name.to_string().into() }
    }

    #[test]
    fn giving_back_an_earlier_loan_of_attributes_leaves_a_later_one() {
        let mut loans = Loans::default();
        loans.lend_attributes(Fid::ROOT);
        let earlier = loans.of_attributes(Fid::ROOT).unwrap();
        loans.lend_attributes(Fid::ROOT);
        loans.end_attributes(Fid::ROOT, earlier);
        loans.end_attributes(Fid::ROOT, loans.of_attributes(Fid::ROOT).unwrap());
        assert_eq!(loans.lent_inodes(), []);
    }

    #[test]
    fn names_are_reported_until_their_latest_loans_end_and_many_as_every_name() {
        let mut loans = Loans::default();
        let now = Instant::now();
        assert!((0..=MAX_LENT_NAMES).all(|name| loans.lend_name(Fid::ROOT, &at(name), now)));
        assert!(loans.lend_name(Fid::ROOT, &at(7), now + NAME_TIME));
        assert_eq!(loans.names_in(Fid::ROOT, now + NAME_TIME), [NameHash::EVERY]);
        assert_eq!(loans.names_in(Fid::ROOT, now + RECALL_TIME), [NameHash::of(b"7")]);
        assert_eq!(loans.names_in(Fid::ROOT, now + 2 * RECALL_TIME), []);
    }

    #[test]
    fn no_name_is_lent_while_it_is_withheld() {
        let mut loans = Loans::default();
        let now = Instant::now();
        loans.withhold(Fid::ROOT, NameHash::of(b"a"));
        assert!(!loans.lend_name(Fid::ROOT, &at("a"), now) && loans.lend_name(Fid::ROOT, &at("b"), now));
        loans.release(Fid::ROOT, NameHash::of(b"a"));
        assert!(loans.lend_name(Fid::ROOT, &at("a"), now));
    }
}
