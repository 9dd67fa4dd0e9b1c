//! Keeping the pieces of one append, or of one write that makes the file longer, in order.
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

/// One file's unfinished pieces. The kernel lets only one such write to a file be under way.
#[derive(Default)]
pub(crate) struct Pieces {
    state: Mutex<State>,
    ended: Notify,
}

#[derive(Default)]
struct State {
    /// Their offsets and ids.
    pieces: BTreeSet<(u64, u64)>,
    last_id: u64,
    /// Where the last piece to end would have ended, if it failed.
    gap_end: Option<u64>,
}

/// What is known of a piece's place in its write.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Place {
    /// It is part of an append, and must not land after a gap.
    Appended,
    /// It starts within the file, so nothing that comes before it is missing.
    AtEnd,
    PastEnd,
}

/// The pieces behind this one wait until it is dropped. Those of an append fail unless it has [`Piece::landed`].
pub(crate) struct Piece {
    pieces: Arc<Pieces>,
    key: (u64, u64),
    place: Place,
    gap_end: Option<u64>,
    /// Unless the request just before was this file's too, an earlier piece may be with one of these.
    readers: Option<Arc<Readers>>,
}

impl Pieces {
    /// The thread that took the piece calls this before it tells `readers` that it has shown it.
    pub(crate) fn add(
        self: &Arc<Self>,
        RequestId(id): RequestId,
        offset: u64,
        len: u32,
        place: Place,
        readers: &Arc<Readers>,
    ) -> Piece {
        let mut state = self.state.lock();
        state.pieces.insert((offset, id));
        let follows = std::mem::replace(&mut state.last_id, id).wrapping_add(ID_STEP) == id;
        Piece {
            pieces: self.clone(),
            key: (offset, id),
            place,
            gap_end: offset.checked_add(len.into()).filter(|_| place == Place::Appended),
            readers: (readers.visible && !follows && place != Place::AtEnd).then(|| readers.clone()),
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
            let ended = pin!(self.pieces.ended.notified());
            match &*self.pieces.state.lock() {
                state if state.pieces.first() != Some(&self.key) => {}
                state if state.gap_end == Some(self.key.0) && self.place == Place::Appended => {
                    return Err(Error::Io("the start of this append has failed".into()));
                }
                _ => return Ok(()),
            }
            ended.await;
        }
    }

    pub(crate) fn landed(mut self) {
        self.gap_end = None;
    }
}

impl Drop for Piece {
    fn drop(&mut self) {
        let mut state = self.pieces.state.lock();
        state.pieces.remove(&self.key);
        state.gap_end = self.gap_end;
        self.pieces.ended.notify_waiters();
    }
}

#[tokio::test]
async fn a_piece_waits_for_those_before_it_and_fails_with_them() {
    use futures_util::FutureExt;

    let pieces = Arc::<Pieces>::default();
    let readers = Arc::new(Readers::new(0));
    let add = |id, offset| pieces.add(RequestId(id), offset, 10, Place::Appended, &readers);
    let turn = |piece: &Piece| piece.wait_for_turn().now_or_never().map(|turn| turn.is_ok());
    let [second, first, third, fourth] = [add(6, 10), add(4, 0), add(8, 20), add(10, 30)];
    assert_eq!([turn(&first), turn(&second)], [Some(true), None]);
    first.landed();
    assert_eq!([turn(&second), turn(&third)], [Some(true), None]);
    drop(second);
    assert_eq!(turn(&third), Some(false));
    drop(third);
    assert_eq!(turn(&fourth), Some(false));
    drop(fourth);
    assert_eq!(turn(&add(12, 0)), Some(true));
}
