//! The transactions across MDTs that are under way: those that this MDT has yet to decide, and those that it has prepared.
//!
//! A transaction of this MDT that is neither undecided nor has a stored decision is aborted.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};

use sheen_proto::{Epoch, Fid, MdtIndex};
use tokio_util::sync::CancellationToken;

use crate::metadata::mdt::effects::Effect;
use crate::metadata::mdt::{Decision, Transaction, TransactionIntent};
use crate::metadata::plan::{Item, Mode};

/// An intent that is stored.
pub(crate) struct PreparedTransaction {
    transaction: Transaction,
    changes: Vec<Item>,
    removals: Vec<(Fid, bool)>,
    ended: CancellationToken,
}

/// Both by serial.
#[derive(Default)]
pub(crate) struct Transactions {
    undecided: RefCell<BTreeSet<u64>>,
    prepared: RefCell<BTreeMap<u64, PreparedTransaction>>,
}

/// The inodes that may lose their last name by `effects`, and whether each lingers.
pub(crate) fn removals<'a>(effects: impl Iterator<Item = &'a Effect>) -> Vec<(Fid, bool)> {
    let removal = |effect: &Effect| match *effect {
        Effect::Count { fid, by: ..0, lingers } => Some((fid, lingers)),
        Effect::Discard(fid) => Some((fid, false)),
        _ => None,
    };
    effects.filter_map(removal).collect()
}

impl PreparedTransaction {
    /// `ended` is cancelled when it is committed or aborted.
    pub(crate) fn new(intent: &TransactionIntent, ended: CancellationToken) -> Self {
        let sole = intent.locks.iter().filter(|(_, mode)| **mode == Mode::Sole);
        Self {
            transaction: intent.transaction,
            changes: sole.map(|(item, _)| item.clone()).collect(),
            removals: removals(intent.effects.iter()),
            ended,
        }
    }
}

impl Transactions {
    pub(crate) fn begin(&self, serial: u64) {
        self.undecided.borrow_mut().insert(serial);
    }

    /// Its decision is stored, or never will be.
    pub(crate) fn end(&self, serial: u64) {
        self.undecided.borrow_mut().remove(&serial);
    }

    /// The epoch in which a participant's intent commits, `Some(None)` if it aborts, or `None` while that is open.
    pub(crate) fn verdict(
        &self,
        serial: u64,
        stored: Option<Decision>,
        intent: (MdtIndex, u64),
    ) -> Option<Option<Epoch>> {
        // A late copy of a request to prepare makes an intent that the decision does not name.
        match stored {
            Some(decision) => Some(decision.intents.contains(&intent).then_some(decision.epoch)),
            None => (!self.undecided.borrow().contains(&serial)).then_some(None),
        }
    }

    pub(crate) fn prepared_count(&self) -> usize {
        self.prepared.borrow().len()
    }

    /// The serial of this MDT's intent in `transaction`.
    pub(crate) fn prepared_as(&self, transaction: Transaction) -> Option<u64> {
        let all = self.prepared.borrow();
        all.iter().find(|(_, prepared)| prepared.transaction == transaction).map(|(serial, _)| *serial)
    }

    pub(crate) fn add_prepared(&self, serial: u64, prepared: PreparedTransaction) {
        self.prepared.borrow_mut().insert(serial, prepared);
    }

    /// The [`removals`] of an intent that has not ended.
    pub(crate) fn removals_of(&self, serial: u64) -> Option<Vec<(Fid, bool)>> {
        self.prepared.borrow().get(&serial).map(|prepared| prepared.removals.clone())
    }

    pub(crate) fn end_prepared(&self, serial: u64) {
        self.prepared.borrow_mut().remove(&serial).inspect(|prepared| prepared.ended.cancel());
    }

    /// Whether an intent changes an item that is `wanted`.
    pub(crate) fn is_in_doubt(&self, wanted: impl Fn(&Item) -> bool) -> bool {
        self.prepared.borrow().values().any(|prepared| prepared.changes.iter().any(&wanted))
    }

    /// The end of each intent that does.
    pub(crate) fn endings(&self, wanted: impl Fn(&Item) -> bool) -> Vec<CancellationToken> {
        let concerned = |prepared: &PreparedTransaction| {
            prepared.changes.iter().any(&wanted).then(|| prepared.ended.clone())
        };
        self.prepared.borrow().values().filter_map(concerned).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_intent_that_the_decision_names_commits() {
        let transactions = Transactions::default();
        let named = (MdtIndex(1), 5);
        let decision = || Some(Decision { request: None, intents: vec![named], epoch: Epoch(3) });
        transactions.begin(9);
        assert_eq!(transactions.verdict(9, None, named), None);
        assert_eq!(transactions.verdict(9, decision(), named), Some(Some(Epoch(3))));
        assert_eq!(transactions.verdict(9, decision(), (MdtIndex(1), 6)), Some(None));
        transactions.end(9);
        assert_eq!(transactions.verdict(9, None, named), Some(None));
    }

    #[test]
    fn what_an_intent_changes_is_in_doubt_until_it_ends() {
        let transactions = Transactions::default();
        let transaction = (MdtIndex(1), 9);
        let locks = [(Item::Inode(Fid::ROOT), Mode::Sole)].into();
        let intent = TransactionIntent { transaction, locks, effects: Vec::new() };
        transactions.add_prepared(5, PreparedTransaction::new(&intent, CancellationToken::new()));
        let is_root = |item: &Item| *item == Item::Inode(Fid::ROOT);
        assert_eq!(transactions.prepared_as(transaction), Some(5));
        assert!(transactions.is_in_doubt(is_root) && !transactions.is_in_doubt(|item| !is_root(item)));
        let endings = transactions.endings(is_root);
        transactions.end_prepared(5);
        assert!(endings[0].is_cancelled() && !transactions.is_in_doubt(is_root));
    }
}
