//! A session's standing with one OST: its request numbers, and the space that the OST has granted. No I/O.
//!
//! A write is written behind only under a [`Reservation`], and none is made that would exceed the grant.

use std::sync::Arc;

use rustix_futex_sync::Mutex;
use sheen_cluster::Numbers;
use sheen_proto::SessionId;
use sheen_proto::oss::GRANT_LIFETIME;
use tokio::sync::Notify;
use tokio::sync::futures::Notified;
use tokio::time::Instant;

pub(crate) struct OstAccount {
    pub(crate) numbers: Arc<Numbers>,
    /// Keeps small writes in their order while one of them waits for a buffer that the others may join.
    pub(crate) starting: tokio::sync::Mutex<()>,
    /// Each buffer of writes to the OST holds a clone.
    pub(crate) buffers: Arc<()>,
    space: Mutex<Space>,
    released: Notify,
}

#[derive(Default)]
struct Space {
    granted_bytes: u64,
    grant_ends: Option<Instant>,
    buffered_bytes: u64,
}

/// Part of an OST's grant, taken until this is dropped.
pub(crate) struct Reservation {
    account: Arc<OstAccount>,
    bytes: u64,
}

/// Why no space was reserved.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Shortage {
    /// The whole grant is smaller.
    Grant,
    /// Earlier writes hold it, until they are [released](OstAccount::released).
    InUse,
}

impl OstAccount {
    pub(crate) fn new(session: SessionId) -> Self {
        Self {
            numbers: Numbers::new(session),
            starting: tokio::sync::Mutex::default(),
            buffers: Arc::default(),
            space: Mutex::default(),
            released: Notify::new(),
        }
    }

    pub(crate) fn granted(&self, bytes: u64, asked: Instant) {
        let mut space = self.space.lock();
        // Half the lifetime leaves what is buffered at the last moment the time to arrive.
        space.granted_bytes = bytes;
        space.grant_ends = Some(asked + GRANT_LIFETIME / 2);
    }

    pub(crate) fn needs_grant(&self, now: Instant) -> bool {
        self.space.lock().grant_ends.is_none_or(|ends| ends <= now)
    }

    pub(crate) fn buffered_bytes(&self) -> u64 {
        self.space.lock().buffered_bytes
    }

    /// Completes when a reservation is next dropped.
    pub(crate) fn released(&self) -> Notified<'_> {
        self.released.notified()
    }

    pub(crate) fn reserve(self: &Arc<Self>, bytes: u64) -> Result<Reservation, Shortage> {
        let mut space = self.space.lock();
        if bytes > space.granted_bytes {
            return Err(Shortage::Grant);
        }
        if space.buffered_bytes + bytes > space.granted_bytes {
            return Err(Shortage::InUse);
        }
        space.buffered_bytes += bytes;
        Ok(Reservation { account: self.clone(), bytes })
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.account.space.lock().buffered_bytes -= self.bytes;
        self.account.released.notify_waiters();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reservations_stay_within_the_grant() {
        let account = Arc::new(OstAccount::new(SessionId(1)));
        let now = Instant::now();
        assert!(account.needs_grant(now));
        account.granted(100, now);
        assert!(!account.needs_grant(now) && account.needs_grant(now + GRANT_LIFETIME / 2));
        assert_eq!(account.reserve(101).err(), Some(Shortage::Grant));
        let first = account.reserve(60).unwrap();
        assert_eq!(account.reserve(41).err(), Some(Shortage::InUse));
        drop(first);
        assert!(account.reserve(100).is_ok());
        assert_eq!(account.buffered_bytes(), 0);
    }
}
