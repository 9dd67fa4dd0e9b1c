//! The fences that OSTs have yet to acknowledge.
//!
//! Until a fence's OSTs are listed, it may concern any OST.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;

use sheen_proto::{Error, OstIndex, Result, SessionId};

#[derive(Default)]
pub(crate) struct Fences {
    /// Each with its OST's last error.
    pending: RefCell<BTreeMap<(OstIndex, SessionId), Option<Error>>>,
    unlisted: Cell<usize>,
}

impl Fences {
    /// An identity is to be fenced, on OSTs that [`Fences::list`] will name.
    pub(crate) fn begin(&self) {
        self.unlisted.update(|count| count + 1);
    }

    pub(crate) fn list(&self, identity: SessionId, osts: &[OstIndex]) {
        self.pending.borrow_mut().extend(osts.iter().map(|ost| ((*ost, identity), None)));
        self.unlisted.update(|count| count - 1);
    }

    pub(crate) fn are_listed(&self) -> bool {
        self.unlisted.get() == 0
    }

    pub(crate) fn fail(&self, ost: OstIndex, identity: SessionId, error: Error) {
        self.pending.borrow_mut().insert((ost, identity), Some(error));
    }

    pub(crate) fn end(&self, ost: OstIndex, identity: SessionId) {
        self.pending.borrow_mut().remove(&(ost, identity));
    }

    /// Whether `ost` has a fence to acknowledge. It fails as the first of those last did.
    pub(crate) fn awaits(&self, ost: OstIndex) -> Result<bool> {
        match self.pending.borrow().range((ost, SessionId(0))..=(ost, SessionId(u128::MAX))).next() {
            None => Ok(false),
            Some((_, None)) => Ok(true),
            Some((_, Some(error))) => Err(error.clone()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failing_ost_holds_up_only_itself() {
        let fences = Fences::default();
        let identity = SessionId(1);
        let osts = [0, 1].map(OstIndex);
        fences.begin();
        assert!(!fences.are_listed());
        fences.list(identity, &osts);
        assert!(fences.are_listed());
        assert_eq!(osts.map(|ost| fences.awaits(ost)), [Ok(true), Ok(true)]);
        fences.end(osts[0], identity);
        fences.fail(osts[1], identity, Error::NoSpace);
        assert_eq!(osts.map(|ost| fences.awaits(ost)), [Ok(false), Err(Error::NoSpace)]);
    }
}
