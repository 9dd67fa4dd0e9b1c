//! Whether the store has failed, and why. The first cause stays for good. No I/O.

use std::cell::RefCell;

use sheen_proto::{Error, Result};
use tokio::sync::Notify;

#[derive(Default)]
pub(super) struct Failure {
    cause: RefCell<Option<Error>>,
    announced: Notify,
}

impl Failure {
    pub(super) fn check(&self) -> Result<()> {
        self.cause.borrow().clone().map_or(Ok(()), Err)
    }

    pub(super) fn record(&self, cause: Error) {
        self.cause.borrow_mut().get_or_insert(cause);
    }

    /// Wakes the one task that waits in [`Failure::announced`], now or later.
    pub(super) fn announce(&self) {
        self.announced.notify_one();
    }

    pub(super) fn announced(&self) -> impl Future<Output = ()> {
        self.announced.notified()
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn the_first_cause_stays() {
        let failure = Failure::default();
        assert_eq!(failure.check(), Ok(()));
        failure.record(Error::NoSpace);
        failure.record(Error::NotReady);
        assert_eq!(failure.check(), Err(Error::NoSpace));
    }

    #[test]
    fn an_announcement_reaches_a_task_that_waits_only_later() {
        let failure = Failure::default();
        assert!(failure.announced().now_or_never().is_none());
        failure.announce();
        assert!(failure.announced().now_or_never().is_some());
    }
}
