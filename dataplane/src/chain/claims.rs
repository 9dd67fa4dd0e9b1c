//! Makes operations that overlap take turns, in the order in which they came. So do those of one object at different
//! moments, so that every replica takes the object through the epochs in order.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;

use sheen_proto::{Epoch, Fid};
use tokio_util::sync::CancellationToken;

use crate::store::{Footprint, Moment};

/// A claim, with the signal of its end.
type Queued = (Footprint, Moment, CancellationToken);

#[derive(Default)]
pub(super) struct Claims {
    queue: RefCell<BTreeMap<(Fid, u64), Queued>>,
    count: Cell<u64>,
}

pub(super) struct Claim<'a> {
    claims: &'a Claims,
    key: (Fid, u64),
    pub(super) moment: Moment,
}

impl Claims {
    pub(super) async fn take(&self, wanted: Footprint, moment: Moment) -> Claim<'_> {
        self.count.update(|count| count + 1);
        let claim = Claim { claims: self, key: (wanted.object, self.count.get()), moment };
        let earlier: Vec<_> = {
            let mut queue = self.queue.borrow_mut();
            let in_the_way = queue
                .range((wanted.object, 0)..claim.key)
                .filter(|(_, (held, then, _))| *then != moment || held.overlaps(&wanted));
            let ends = in_the_way.map(|(_, (.., end))| end.clone()).collect();
            queue.insert(claim.key, (wanted, moment, CancellationToken::new()));
            ends
        };
        for end in earlier.iter().rev() {
            end.cancelled().await;
        }
        claim
    }

    /// Waits for those from before `epoch`.
    pub(super) async fn until_past(&self, epoch: Epoch) {
        let older = |(_, then, end): &Queued| (then.epoch < epoch).then(|| end.clone());
        let ends: Vec<_> = self.queue.borrow().values().filter_map(older).collect();
        for end in ends {
            end.cancelled().await;
        }
    }
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        self.claims.queue.borrow_mut().remove(&self.key).into_iter().for_each(|(.., end)| end.cancel());
    }
}
