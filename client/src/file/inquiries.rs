//! The questions to the MDS about one file's privileges. Writes that are under way together share an answer, but none
//! takes one to a question that was asked before it began.

use std::sync::atomic::{AtomicU64, Ordering};

use sheen_proto::Result;
use tokio::sync::Mutex;

/// What decides whether a change of the data takes anything away.
#[derive(Clone, Copy, Default)]
pub(super) struct Privileges {
    pub(super) mode: u16,
    pub(super) capable: bool,
}

#[derive(Default)]
pub(super) struct Inquiries {
    asked: AtomicU64,
    /// The last answer, and the number of its question. It is held while one is asked.
    last: Mutex<(u64, Privileges)>,
}

impl Inquiries {
    /// What is `cached` once it is this caller's turn, or else an answer that is new enough.
    pub(super) async fn answer<F: Future<Output = Result<Privileges>>>(
        &self,
        cached: impl FnOnce() -> Option<Privileges>,
        ask: impl FnOnce() -> F,
    ) -> Result<Privileges> {
        let asked_before = self.asked.load(Ordering::Relaxed);
        let mut last = self.last.lock().await;
        if let Some(known) = cached() {
            return Ok(known);
        }
        if last.0 <= asked_before {
            let number = self.asked.fetch_add(1, Ordering::Relaxed) + 1;
            *last = (number, ask().await?);
        }
        Ok(last.1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn callers_that_wait_together_share_the_next_answer() {
        let inquiries = Inquiries::default();
        let ask = async |mode| {
            let question = move || async move {
                tokio::task::yield_now().await;
                Ok(Privileges { mode, capable: false })
            };
            inquiries.answer(|| None, question).await.unwrap().mode
        };
        assert_eq!(tokio::join!(biased; ask(1), ask(2), ask(3)), (1, 2, 2));
    }
}
