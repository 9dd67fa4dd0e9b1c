//! Issuing, rotating and revoking keys.

use sheen_proto::key::{Claim, KeyChange, Power, Record, Wrapped};
use sheen_proto::{Error, Result};

use super::Service;
use crate::management::mgt::{Command, Order, keys};

impl Service {
    /// Lists a key at its first use, and refuses one that the listener does not yet know to be revoked.
    pub(super) async fn meet(&self, claim: &Claim) -> Result<()> {
        if claim.is_among(&self.map().revoked) {
            return Err(Error::NotReady);
        }
        let is_new = claim.serial == 1
            && keys::record(self.group.rows(), &claim.name)?.is_none_or(|known| known.oldest > 1);
        if is_new && self.group.has_room().await {
            let record = Record { claim: claim.clone(), oldest: claim.serial, since: self.node.now() };
            self.group.propose::<()>(&Command::Meet(record)).await?;
        }
        Ok(())
    }

    pub(super) async fn change_key(
        &self,
        caller: &Claim,
        nonce: u128,
        name: String,
        change: KeyChange,
    ) -> Result<Option<Wrapped>> {
        let power = if let KeyChange::Issue(power) = &change { power.clone() } else { Power::Admin };
        Claim::new(&name, 0, power).check()?;
        // An MGT that has been formatted anew knows of no revocation, so the caller's key may be a revoked one.
        if self.map().mdts().next().is_none() {
            return Err(Error::invalid("keys cannot change until an MDT has registered"));
        }
        if matches!(change, KeyChange::Issue(_)) && !self.group.has_room().await {
            return Err(Error::NoSpace);
        }
        let makes_one = matches!(change, KeyChange::Issue(_) | KeyChange::Rotate);
        let issuer = self.node.key.claim().issuer;
        let now = self.node.now();
        self.order(nonce, Order::Key(keys::Order { name: name.clone(), change, issuer, now })).await?;
        let newest = keys::record(self.group.rows(), &name)?.filter(|_| makes_one);
        Ok(newest.and_then(|record| self.node.key.wrap(record.claim, caller)))
    }
}
