//! When the kernel can be trusted to have taken up an inode's attributes, so that they may be lent. No I/O.
//!
//! A recall makes the kernel discard the answers that are on their way. The call that asked then goes on with the mode, the owner and
//! the size that the kernel had before. So news of those is not lent, and nothing recalls it, until it has had time to arrive.

use std::time::{Duration, Instant};

/// How long an answer is taken to be on its way.
const TRANSIT: Duration = Duration::from_millis(200);

/// What attributes are the answer to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Told {
    /// A request about a name. The kernel gets a further reference to the inode.
    Entry,
    /// The same, if the request has made the name. The kernel never discards that answer.
    Made,
    GetAttr,
    Change,
}

/// The threads that may have yet to take up lent attributes.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Borrowers {
    Nobody,
    One(u32),
    Several,
}

pub(crate) struct Uptake {
    borrowers: Borrowers,
    /// When the kernel was first told of the inode. That is lent at once, or no first look would gain.
    /// It is `None` once no recall can overtake that.
    first: Option<Instant>,
    /// Whether a recall may have overtaken that.
    first_in_doubt: bool,
    lends_from: Instant,
    /// Whether the kernel may have an ACL that was not lent. It drops those before a GETATTR, and not before every lookup.
    has_unlent_acl: bool,
}

impl Uptake {
    pub(crate) fn new(now: Instant) -> Self {
        Self {
            borrowers: Borrowers::Nobody,
            first: Some(now),
            first_in_doubt: false,
            lends_from: now,
            has_unlent_acl: false,
        }
    }

    /// Returns whether this answer may be lent.
    pub(crate) fn tell(&mut self, is_news: bool, told: Told, now: Instant) -> bool {
        self.first.take_if(|_| told == Told::Made);
        if std::mem::take(&mut self.first_in_doubt) || is_news {
            self.lends_from = now + TRANSIT;
        }
        let has_arrived = now >= self.lends_from;
        self.has_unlent_acl &= told != Told::GetAttr || !has_arrived;
        has_arrived && !self.has_unlent_acl
    }

    /// An answer that may be lent goes to `thread`. All threads of other PID namespaces are 0.
    pub(crate) fn note_borrower(&mut self, thread: u32) {
        let is_only = [Borrowers::Nobody, Borrowers::One(thread)].contains(&self.borrowers) && thread != 0;
        self.borrowers = if is_only { Borrowers::One(thread) } else { Borrowers::Several };
    }

    /// `thread` has changed the directory. Returns whether an older answer could arrive after that. The caller then recalls it.
    pub(crate) fn note_change(&mut self, thread: u32) -> bool {
        let borrowers = std::mem::replace(&mut self.borrowers, Borrowers::Nobody);
        ![Borrowers::Nobody, Borrowers::One(thread)].contains(&borrowers)
    }

    pub(crate) fn recall(&mut self, now: Instant) {
        self.first_in_doubt |= self.first.is_some_and(|first| now < first + TRANSIT);
    }

    pub(crate) fn give_unlent_acl(&mut self, now: Instant) {
        self.has_unlent_acl = true;
        self.lends_from = now + TRANSIT;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn news_and_a_first_answer_that_was_recalled_are_lent_only_once_they_have_arrived() {
        let now = Instant::now();
        let mut uptake = Uptake::new(now);
        assert!(uptake.tell(false, Told::Entry, now));
        uptake.recall(now);
        let later = now + 10 * TRANSIT;
        assert!(
            !uptake.tell(false, Told::GetAttr, later) && uptake.tell(false, Told::GetAttr, later + TRANSIT)
        );
        uptake.recall(later);
        assert!(uptake.tell(false, Told::GetAttr, later + TRANSIT));
        assert!(
            !uptake.tell(true, Told::GetAttr, later + TRANSIT)
                && !uptake.tell(false, Told::GetAttr, later + TRANSIT)
        );
    }

    #[test]
    fn a_change_needs_a_recall_only_after_an_answer_to_another_thread() {
        for (borrowers, recalls) in [(&[][..], false), (&[7, 7], false), (&[8], true), (&[8, 7], true)] {
            let mut uptake = Uptake::new(Instant::now());
            borrowers.iter().for_each(|thread| uptake.note_borrower(*thread));
            assert_eq!([uptake.note_change(7), uptake.note_change(8)], [recalls, false]);
        }
    }

    #[test]
    fn after_an_unlent_acl_only_a_later_getattr_lends() {
        let now = Instant::now();
        let mut uptake = Uptake::new(now);
        uptake.give_unlent_acl(now);
        assert!(!uptake.tell(false, Told::GetAttr, now) && !uptake.tell(false, Told::Entry, now + TRANSIT));
        assert!(
            uptake.tell(false, Told::GetAttr, now + TRANSIT)
                && uptake.tell(false, Told::Entry, now + TRANSIT)
        );
    }
}
