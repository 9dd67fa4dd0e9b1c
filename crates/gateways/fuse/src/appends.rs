//! Keeping the pieces of one append in order.
//!
//! The kernel queues all the pieces of an asynchronous write at once, and different threads take them. Their offsets
//! give their order, but not which is the first, since the kernel's idea of the end may be out of date.

use std::collections::BTreeSet;
use std::pin::pin;
use std::sync::Arc;

use fuser::RequestId;
use rustix_futex_sync::Mutex;
use sheen_client::{Error, Result};
use tokio::sync::Notify;

use crate::readers::Readers;

/// The kernel numbers its requests in steps of this.
const ID_STEP: u64 = 2;

/// One handle's unfinished pieces. The kernel lets only one append to a file be under way.
#[derive(Default)]
pub(crate) struct Appends {
    /// Their offsets and ids, and the id of the last to come.
    state: Mutex<(BTreeSet<(u64, u64)>, u64)>,
    ended: Notify,
}

/// The pieces behind this one wait until it is dropped.
pub(crate) struct Piece {
    appends: Arc<Appends>,
    key: (u64, u64),
    /// Unless the request just before was this handle's too, an earlier piece may be with one of these.
    readers: Option<Arc<Readers>>,
}

impl Appends {
    /// The thread that took the piece calls this before it tells `readers` that it has shown it.
    pub(crate) fn add(
        self: &Arc<Self>,
        RequestId(id): RequestId,
        offset: u64,
        readers: &Arc<Readers>,
    ) -> Piece {
        let (pieces, last) = &mut *self.state.lock();
        pieces.insert((offset, id));
        let follows = std::mem::replace(last, id).wrapping_add(ID_STEP) == id;
        Piece {
            appends: self.clone(),
            key: (offset, id),
            readers: (readers.visible && !follows).then(|| readers.clone()),
        }
    }
}

impl Piece {
    pub(crate) async fn wait_for_turn(&self) -> Result<()> {
        if let Some(readers) = &self.readers {
            let blind = |error| Error::Io(format!("cannot look at the mount's threads in /proc: {error}"));
            readers.catch_up().await.map_err(blind)?;
        }
        loop {
            let ended = pin!(self.appends.ended.notified());
            if self.appends.state.lock().0.first() == Some(&self.key) {
                return Ok(());
            }
            ended.await;
        }
    }
}

impl Drop for Piece {
    fn drop(&mut self) {
        self.appends.state.lock().0.remove(&self.key);
        self.appends.ended.notify_waiters();
    }
}
