//! Which checkpoints have begun, have ended and are waited for. At most one is under way. No I/O.

use std::cell::Cell;
use std::pin::pin;

use sheen_proto::Result;
use tokio::sync::Notify;

use super::failure::Failure;

/// They are numbered from 1 since the store was opened.
#[derive(Default)]
pub(super) struct Checkpoints {
    begun: Cell<u64>,
    finished: Cell<u64>,
    wanted: Cell<u64>,
    changed: Notify,
}

impl Checkpoints {
    pub(super) fn finished(&self) -> u64 {
        self.finished.get()
    }

    pub(super) fn is_idle(&self) -> bool {
        self.begun.get() == self.finished.get()
    }

    pub(super) fn is_wanted(&self) -> bool {
        self.wanted.get() > self.finished.get()
    }

    /// Asks for a new one, since one that is under way may lack the latest changes. Returns its number.
    pub(super) fn request(&self) -> u64 {
        self.wanted.set(self.begun.get() + 1);
        self.wanted.get()
    }

    pub(super) fn begin(&self) {
        assert!(self.is_idle(), "a checkpoint began while another was under way");
        self.begun.update(|count| count + 1);
    }

    pub(super) fn finish(&self) {
        assert!(!self.is_idle(), "a checkpoint ended that had not begun");
        self.finished.update(|count| count + 1);
        self.changed.notify_waiters();
    }

    /// Has those who wait look at the [`Failure`] again.
    pub(super) fn interrupt(&self) {
        self.changed.notify_waiters();
    }

    pub(super) async fn wait_for(&self, number: u64, failure: &Failure) -> Result<()> {
        while self.finished.get() < number {
            let changed = pin!(self.changed.notified());
            failure.check()?;
            changed.await;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use sheen_proto::Error;

    use super::*;

    #[test]
    fn a_checkpoint_under_way_does_not_answer_a_later_request() {
        let checkpoints = Checkpoints::default();
        let failure = Failure::default();
        checkpoints.begin();
        let mut wait = pin!(checkpoints.wait_for(checkpoints.request(), &failure));
        checkpoints.finish();
        assert!(checkpoints.is_idle() && checkpoints.is_wanted());
        assert_eq!(wait.as_mut().now_or_never(), None);
        checkpoints.begin();
        checkpoints.finish();
        assert!(!checkpoints.is_wanted());
        assert_eq!(wait.now_or_never(), Some(Ok(())));
    }

    #[test]
    fn a_failure_ends_the_wait() {
        let checkpoints = Checkpoints::default();
        let failure = Failure::default();
        let mut wait = pin!(checkpoints.wait_for(checkpoints.request(), &failure));
        assert_eq!(wait.as_mut().now_or_never(), None);
        failure.record(Error::NotReady);
        checkpoints.interrupt();
        assert_eq!(wait.now_or_never(), Some(Err(Error::NotReady)));
    }
}
