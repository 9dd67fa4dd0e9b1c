//! Catching up a member that the log no longer reaches. The leader sends all its rows, a page at a
//! time. The member stages them in its index, and one checkpoint puts them in place of its own.

use std::rc::Rc;
use std::sync::Arc;

use super::rows::FrozenRows;
use super::stored::Applied;

/// A page takes no more rows once it has this many bytes. A member refuses one of eight times as many.
pub(super) const PAGE_BYTES: usize = 2 << 20;
pub(super) const FRAGMENT_BYTES: usize = 60 << 10;

/// The state machine at one place in the log.
pub(super) struct Contents {
    pub(super) applied: Applied,
    pub(super) rows: Arc<FrozenRows>,
    pub(super) sending: Rc<()>,
}

/// The snapshot that a member is being sent.
#[derive(Default)]
pub(super) struct Incoming {
    pub(super) stream: u64,
    pub(super) fragments: u64,
    pub(super) page: Vec<u8>,
    pub(super) staged_bytes: u64,
}
