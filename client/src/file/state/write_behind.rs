//! A file's writes that have not landed: the buffers that are filling, those in flight, and the sizes that they need.
//!
//! A chunk has at most one open buffer. A buffer that may overtake earlier bytes of the file is [staged](super::sizes),
//! and a write is given the earlier ones that it overlaps, to wait for.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use sheen_proto::checksum_block::{CHUNK, intersect};
use sheen_proto::layout::Piece;
use sheen_proto::oss::WriteMode;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::chunk::ChunkId;
use super::parts::Parts;
use super::sizes::Sizes;
use crate::ost_account::Reservation;

/// A file that is never idle is written back this often.
const LINGER: Duration = Duration::from_millis(500);

/// Signals that a write has ended, well or not.
pub(crate) type Done = CancellationToken;

#[derive(Default)]
pub(crate) struct WriteBehind {
    filling: BTreeMap<ChunkId, Filling>,
    /// By chunk, in the order sent.
    in_flight: BTreeMap<(ChunkId, u64), (Range<usize>, Done)>,
    /// Where in the file the last write ended.
    last_end: u64,
    /// How many of the buffers hold a write that has returned.
    behind: usize,
    pub(crate) sizes: Sizes,
    /// Since when it is waiting to be idle, and its count of changes at the last look.
    lingering: Option<(Instant, u64)>,
    /// Counts writes as they are sent and as they end.
    events: u64,
    /// How many calls are changing the data.
    calls: usize,
    /// The stripes that this client has written to.
    stored_stripes: BTreeSet<u16>,
}

/// Data for one chunk, and what it holds until it has landed.
pub(crate) struct WriteBuffer {
    pub(crate) parts: Parts,
    /// Without one, every write in the buffer is waited for.
    pub(crate) reservation: Option<Reservation>,
    /// Counts it among its OST's buffers.
    pub(crate) counted: Arc<()>,
}

struct Filling {
    buffer: WriteBuffer,
    done: Done,
    /// Whether it holds a write that has returned.
    behind: bool,
    /// Whether it holds a piece whose call is waiting for an earlier one.
    follows: bool,
    /// How many writes had been lost when it was begun.
    failures: u64,
}

/// A buffer that takes no more writes, and has to be sent.
pub(crate) struct Sealed {
    pub(crate) buffer: WriteBuffer,
    pub(crate) mode: WriteMode,
    pub(crate) launch: Launch,
}

/// How a write's task is tracked.
#[derive(Default)]
pub(crate) struct Launch {
    /// Whether it holds a write that has returned.
    pub(crate) behind: bool,
    pub(crate) done: Done,
}

/// Names a write until it has [ended](WriteBehind::end_flight).
pub(crate) struct Flight {
    key: (ChunkId, u64),
    behind: bool,
}

/// Where a call has got to.
#[derive(Clone, Copy)]
pub(crate) struct Call {
    /// Whether its next piece may be written behind.
    pub(crate) behind: bool,
    pub(crate) first: bool,
    /// How many writes had been lost when it began.
    pub(crate) failures: u64,
}

/// Whether a write at `offset` looks like the next of a series that has got to `last_end`.
pub(crate) fn follows(last_end: u64, offset: u64) -> bool {
    offset.checked_sub(last_end).is_some_and(|gap| gap < CHUNK as u64)
}

impl WriteBehind {
    pub(crate) fn is_empty(&self) -> bool {
        self.filling.is_empty() && self.in_flight.is_empty() && self.sizes.is_settled()
    }

    /// Whether a write that has returned is yet to land.
    pub(crate) fn is_behind(&self) -> bool {
        self.behind > 0
    }

    /// Whether a call that has begun may still change the objects.
    pub(crate) fn is_unfinished(&self) -> bool {
        self.calls > 0 || !self.is_empty()
    }

    pub(crate) fn begin_call(&mut self) {
        self.calls += 1;
    }

    pub(crate) fn end_call(&mut self) {
        self.calls -= 1;
    }

    /// While this stays the same, no write has been sent and none has ended.
    pub(crate) fn events(&self) -> u64 {
        self.events
    }

    /// A change of the objects that is not a write has begun or ended.
    pub(crate) fn note_event(&mut self) {
        self.events += 1;
    }

    /// Whether a write at `offset` [`follows`] the last one.
    pub(crate) fn is_serial(&self, offset: u64) -> bool {
        follows(self.last_end, offset)
    }

    /// Gives a chunk that has no open buffer one, with the first piece of `call` for it. That has to be
    /// [admitted](Self::admit).
    pub(crate) fn open(&mut self, chunk: ChunkId, buffer: WriteBuffer, call: Call) {
        let filling =
            Filling { buffer, done: Done::new(), behind: false, follows: false, failures: call.failures };
        self.filling.insert(chunk, filling);
    }

    /// Copies a piece into its chunk's open buffer, if that can take it. Then it has to be [admitted](Self::admit).
    pub(crate) fn extend(&mut self, piece: &Piece, data: &[u8]) -> bool {
        let open = self.filling.get_mut(&(piece.stripe, piece.span.chunk));
        open.is_some_and(|open| open.buffer.parts.add(&piece.span.bytes, data))
    }

    /// Decides whether a piece that has just been buffered is written behind, now that `failures` writes have been
    /// lost. If not, it returns what to wait for.
    pub(crate) fn admit(&mut self, piece: &Piece, call: Call, failures: u64) -> Option<Done> {
        self.last_end = piece.file_offset + piece.span.bytes.len() as u64;
        let intact = failures == call.failures;
        let open = self.filling.get_mut(&(piece.stripe, piece.span.chunk)).expect("the piece is in it");
        let wait = (!call.behind || !intact || open.buffer.reservation.is_none()).then(|| open.done.clone());
        if wait.is_some() {
            open.follows |= !call.first || !intact;
        } else {
            self.behind += usize::from(!std::mem::replace(&mut open.behind, true));
            self.sizes.want(piece.stripe, piece.span.object_end());
        }
        wait
    }

    pub(crate) fn first_open(&self) -> Option<ChunkId> {
        self.filling.keys().next().copied()
    }

    pub(crate) fn open_buffer_overlaps(&self, chunk: ChunkId, bytes: &Range<usize>) -> bool {
        self.filling.get(&chunk).is_some_and(|open| !intersect(&open.buffer.parts.extent, bytes).is_empty())
    }

    /// Closes the chunk's open buffer, if it has one, now that `failures` writes have been lost.
    pub(crate) fn seal(&mut self, chunk: ChunkId, failures: u64) -> Option<Sealed> {
        let open = self.filling.remove(&chunk)?;
        let overtakes = open.follows || self.behind > usize::from(open.behind) || open.failures != failures;
        let mode = if overtakes { WriteMode::Staged } else { WriteMode::Extending };
        Some(Sealed { buffer: open.buffer, mode, launch: Launch { behind: open.behind, done: open.done } })
    }

    /// Notes a write that is about to be sent, and returns the earlier ones that it has to wait for.
    pub(crate) fn begin_flight(
        &mut self,
        chunk: ChunkId,
        bytes: Range<usize>,
        launch: &Launch,
    ) -> (Flight, Vec<Done>) {
        self.events += 1;
        let key = (chunk, self.events);
        let earlier = self.overlapping(chunk, &bytes);
        self.in_flight.insert(key, (bytes, launch.done.clone()));
        (Flight { key, behind: launch.behind }, earlier)
    }

    pub(crate) fn end_flight(&mut self, flight: Flight) {
        self.in_flight.remove(&flight.key);
        self.behind -= usize::from(flight.behind);
        self.events += 1;
    }

    pub(crate) fn in_flight(&self) -> impl Iterator<Item = Done> {
        self.in_flight.values().map(|(_, done)| done.clone())
    }

    /// The writes in flight to `bytes` of `chunk`.
    pub(crate) fn overlapping(&self, chunk: ChunkId, bytes: &Range<usize>) -> Vec<Done> {
        let sent = self.in_flight.range((chunk, 0)..=(chunk, u64::MAX)).map(|(_, write)| write);
        sent.filter(|(theirs, _)| !intersect(theirs, bytes).is_empty())
            .map(|(_, done)| done.clone())
            .collect()
    }

    /// Starts waiting for the file, which has had `changes`, to be idle. Returns false if it is waiting already.
    pub(crate) fn linger(&mut self, changes: u64, clock: impl FnOnce() -> Instant) -> bool {
        let starts = self.lingering.is_none();
        if starts {
            self.lingering = Some((clock(), changes));
        }
        starts
    }

    /// Whether the buffers have lingered enough. If so, the next write has them lingering again.
    pub(crate) fn is_due(&mut self, changes: u64, now: Instant) -> bool {
        // A stream that waits for memory is not idle, and raising its sizes would cost the OSTs a commit each.
        let waits = self.calls > 0;
        let due = |(since, seen): &mut (Instant, u64)| {
            (std::mem::replace(seen, changes) == changes && !waits) || now.duration_since(*since) >= LINGER
        };
        self.lingering.take_if(due);
        self.lingering.is_none()
    }

    pub(crate) fn note_stored(&mut self, stripe: u16) {
        self.stored_stripes.insert(stripe);
    }

    /// How many stripes, from the first on, this client has written to.
    pub(crate) fn leading_stripes_stored(&self) -> u16 {
        (0..u16::MAX).find(|stripe| !self.stored_stripes.contains(stripe)).unwrap_or(0)
    }
}

#[cfg(test)]
mod tests {
    use sheen_hw::IoBuf;
    use sheen_proto::SessionId;
    use sheen_proto::checksum_block::Span;

    use super::*;
    use crate::ost_account::OstAccount;

    const CALL: Call = Call { behind: true, first: true, failures: 0 };

    /// Buffers ten bytes at the start of a chunk of the only stripe, and returns whether they are written behind.
    fn write(writes: &mut WriteBehind, chunk: u64, granted_bytes: u64, failures: u64) -> bool {
        let account = Arc::new(OstAccount::new(SessionId(1)));
        account.granted(granted_bytes, Instant::now());
        let parts = Parts::new(IoBuf::zeroed(4096), 0..10, &[1; 10]);
        writes.open(
            (0, chunk),
            WriteBuffer { parts, reservation: account.reserve(10).ok(), counted: Arc::default() },
            CALL,
        );
        let piece =
            Piece { file_offset: chunk * CHUNK as u64, stripe: 0, span: Span { chunk, bytes: 0..10 } };
        writes.admit(&piece, CALL, failures).is_none()
    }

    #[test]
    fn a_write_waits_without_a_reservation_and_after_a_failure() {
        let mut writes = WriteBehind::default();
        assert!(!write(&mut writes, 0, 0, 0));
        assert!(!write(&mut writes, 1, 10, 1));
        assert!(!writes.is_behind() && writes.sizes.is_settled());
        assert!(write(&mut writes, 2, 10, 0));
        assert!(writes.is_behind() && !writes.sizes.is_settled());
    }

    #[test]
    fn a_buffer_is_staged_while_another_is_behind() {
        let mut writes = WriteBehind::default();
        assert!(write(&mut writes, 0, 10, 0));
        let first = writes.seal((0, 0), 0).unwrap();
        assert!(first.mode == WriteMode::Extending);
        let (flight, _) = writes.begin_flight((0, 0), 0..10, &first.launch);
        assert!(write(&mut writes, 1, 10, 0));
        assert!(writes.seal((0, 1), 0).unwrap().mode == WriteMode::Staged);
        assert_eq!([9..20, 10..20].map(|bytes| writes.overlapping((0, 0), &bytes).len()), [1, 0]);
        writes.end_flight(flight);
        assert_eq!(writes.in_flight().count(), 0);
    }

    #[test]
    fn buffers_are_due_once_the_file_is_idle_or_they_have_lingered() {
        let mut writes = WriteBehind::default();
        let now = Instant::now();
        assert!(writes.linger(1, || now) && !writes.linger(2, || now));
        assert!(!writes.is_due(2, now) && writes.is_due(2, now));
        assert!(writes.linger(3, || now));
        writes.begin_call();
        assert!(!writes.is_due(3, now) && writes.is_due(4, now + LINGER));
    }
}
