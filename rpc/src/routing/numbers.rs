//! Numbering one session's mutations to one target.

use std::collections::BTreeSet;
use std::sync::Arc;

use rustix_futex_sync::Mutex;
use sheen_proto::{RequestId, SessionId};

/// Hands out request numbers, and knows which are unanswered.
pub struct Numbers {
    session: SessionId,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    next: u64,
    unanswered: BTreeSet<u64>,
}

/// A request number. Dropping it promises that the request will not be sent again.
pub struct Ticket {
    numbers: Arc<Numbers>,
    number: u64,
}

impl Numbers {
    /// Starts counting for `session`.
    pub fn new(session: SessionId) -> Arc<Self> {
        Arc::new(Self { session, state: Mutex::default() })
    }

    /// The lowest number that may still be sent.
    fn floor(&self) -> u64 {
        let state = self.state.lock();
        state.unanswered.first().copied().unwrap_or(state.next + 1)
    }

    /// The lowest `most` numbers that may still be sent, ending at the next one at the latest.
    pub fn live(&self, most: usize) -> Vec<u64> {
        let state = self.state.lock();
        state.unanswered.iter().copied().chain([state.next + 1]).take(most).collect()
    }

    /// The next number.
    pub fn take(self: &Arc<Self>) -> Ticket {
        let mut state = self.state.lock();
        state.next += 1;
        let number = state.next;
        state.unanswered.insert(number);
        Ticket { numbers: self.clone(), number }
    }
}

impl Ticket {
    /// The id to send, with the floor as it stands now.
    pub fn id(&self) -> RequestId {
        RequestId { session: self.numbers.session, number: self.number, floor: self.numbers.floor() }
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.numbers.state.lock().unanswered.remove(&self.number);
    }
}
