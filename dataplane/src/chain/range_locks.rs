//! Makes operations that overlap take turns, in the order in which they came. So do those of one object at different
//! moments, so that every replica takes the object through the epochs in order.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;

use sheen_proto::{Epoch, Fid};
use tokio_util::sync::CancellationToken;

use crate::store::{EpochStamp, Footprint};

/// A range lock, with the signal of its end.
type Queued = (Footprint, EpochStamp, CancellationToken);

#[derive(Default)]
pub(super) struct RangeLocks {
    queue: RefCell<BTreeMap<(Fid, u64), Queued>>,
    count: Cell<u64>,
}

pub(super) struct RangeLock<'a> {
    range_locks: &'a RangeLocks,
    key: (Fid, u64),
    pub(super) epoch_stamp: EpochStamp,
}

impl RangeLocks {
    pub(super) async fn take(&self, wanted: Footprint, epoch_stamp: EpochStamp) -> RangeLock<'_> {
        self.count.update(|count| count + 1);
        let lock_range = RangeLock { range_locks: self, key: (wanted.object, self.count.get()), epoch_stamp };
        let earlier: Vec<_> = {
            let mut queue = self.queue.borrow_mut();
            let in_the_way = queue
                .range((wanted.object, 0)..lock_range.key)
                .filter(|(_, (held, then, _))| *then != epoch_stamp || held.overlaps(&wanted));
            let ends = in_the_way.map(|(_, (.., end))| end.clone()).collect();
            queue.insert(lock_range.key, (wanted, epoch_stamp, CancellationToken::new()));
            ends
        };
        for end in earlier.iter().rev() {
            end.cancelled().await;
        }
        lock_range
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

impl Drop for RangeLock<'_> {
    fn drop(&mut self) {
        self.range_locks.queue.borrow_mut().remove(&self.key).into_iter().for_each(|(.., end)| end.cancel());
    }
}
