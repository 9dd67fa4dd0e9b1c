//! Writing. Every write is copied into a buffer of its chunk and sent by a task of its own; a
//! write-through merely waits for that task. A buffer takes writes to its chunk in any order, so the
//! interleaved records of a client's ranks travel together.
//!
//! A buffer that may overtake earlier bytes of the file is [staged](super::sizes). Writes that overlap are sent in order, and a read first waits for the writes that it overlaps.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Weak};
use std::time::Duration;

use sheen_cluster::job;
use sheen_hw::IoBuf;
use sheen_proto::checksum_block::{CHECKSUM_BLOCK, CHUNK, intersect};
use sheen_proto::inode::{Attr, MAX_FILE_SIZE};
use sheen_proto::layout::Piece;
use sheen_proto::mds::Lease;
use sheen_proto::oss::WriteMode;
use sheen_proto::{Error, Result, Timestamp};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::objects::ChunkWrite;
use super::parts::Parts;
use super::sizes::{ObjectSizes, Sizes};
use super::{ChunkId, OpenFile, State};
use crate::ost_account::{OstAccount, Reservation};
use crate::session::Session;

/// A file is written back once no write has come between two looks, this far apart.
const IDLE: Duration = Duration::from_millis(8);
/// A file that is never idle is written back this often.
const LINGER: Duration = Duration::from_millis(500);
/// A writer that has waited this long for memory or space has all unfilled buffers sent.
const STARVED_AFTER: Duration = Duration::from_millis(20);
/// After this many such waits the memory is taken to be held by writes to an absent OST.
const STUCK_AFTER: usize = 10;
/// Each other OST then gets up to this many buffers from the heap.
const SPARE_BUFFERS: usize = 4;
/// The least room that is made at the start of a file, which is then likely to be written on.
const FIRST_BUFFER: usize = 64 << 10;

/// Signals that a write has ended, well or not.
pub(super) type Done = CancellationToken;

#[derive(Default)]
pub(super) struct WriteBehind {
    /// At most one buffer for each chunk is still open to further writes.
    filling: BTreeMap<ChunkId, Filling>,
    /// By chunk, in the order sent.
    in_flight: BTreeMap<(ChunkId, u64), (Range<usize>, Done)>,
    /// Where in the file the last write ended.
    last_end: u64,
    /// How many of the buffers hold a write that has returned.
    behind: usize,
    pub(super) sizes: Sizes,
    /// Since when it is waiting to be idle, and its count of changes at the last look.
    lingering: Option<(Instant, u64)>,
}

struct Filling {
    parts: Parts,
    /// Without one, every write in the buffer is waited for.
    reservation: Option<Reservation>,
    counted: Arc<()>,
    done: Done,
    /// Whether it holds a write that has returned.
    behind: bool,
    /// Whether it holds a piece whose call is waiting for an earlier one.
    follows: bool,
    /// How many writes had been lost when it was begun.
    failures: u64,
}

/// How a write's task is tracked.
#[derive(Default)]
pub(super) struct Launch {
    behind: bool,
    done: Done,
}

/// Where a call has got to.
#[derive(Clone, Copy)]
struct Call {
    /// Whether its next piece may be written behind.
    behind: bool,
    first: bool,
    /// How many writes had been lost when it began.
    failures: u64,
}

/// Forgets the size when it is dropped. A call that has failed, or been given up, has counted pieces that the objects do not.
struct Unsure<'a>(&'a OpenFile);

impl Drop for Unsure<'_> {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        if state.lease.caches() {
            state.forget_size();
        }
    }
}

/// What is known of a write.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Manner {
    Lone,
    /// It [`follows`] the caller's last one.
    Serial,
    /// Its caller waits for the objects, whatever the lease.
    Through,
}

/// Sends a chunk's open buffer when dropped.
struct Due<'a>(&'a Arc<OpenFile>, ChunkId);

impl Drop for Due<'_> {
    fn drop(&mut self) {
        self.0.send(&mut self.0.state.lock(), self.1);
    }
}

/// Whether a write at `offset` looks like the next of a series that has got to `last_end`.
pub(super) fn follows(last_end: u64, offset: u64) -> bool {
    offset.checked_sub(last_end).is_some_and(|gap| gap < CHUNK as u64)
}

impl WriteBehind {
    pub(super) fn is_empty(&self) -> bool {
        self.filling.is_empty() && self.in_flight.is_empty() && self.sizes.is_settled()
    }

    fn overlapping(&self, chunk: ChunkId, bytes: &Range<usize>) -> Vec<Done> {
        let sent = self.in_flight.range((chunk, 0)..=(chunk, u64::MAX)).map(|(_, write)| write);
        sent.filter(|(theirs, _)| !intersect(theirs, bytes).is_empty())
            .map(|(_, done)| done.clone())
            .collect()
    }
}

pub(super) async fn wait_for(writes: Vec<Done>) {
    for write in writes {
        write.cancelled().await;
    }
}

/// Runs for as long as the session has files with buffers.
async fn send_idle_files(session: Weak<Session<OpenFile>>) {
    loop {
        sleep(IDLE).await;
        let Some(session) = session.upgrade() else { return };
        let files = std::mem::take(&mut session.state.lock().unsent);
        let (due, lingering): (Vec<_>, Vec<_>) =
            files.values().filter_map(Weak::upgrade).partition(|file| file.is_due());
        for file in due {
            let job = file.state.lock().job;
            session.base.env.spawn(job::scope(job, async move { file.write_back().await }));
        }
        let mut state = session.state.lock();
        state.unsent.extend(lingering.iter().map(|file| (file.fid, Arc::downgrade(file))));
        state.sends_unsent = !state.unsent.is_empty();
        if !state.sends_unsent {
            return;
        }
    }
}

impl Session<OpenFile> {
    fn send_unsent(&self) {
        self.files().iter().for_each(|file| drop(file.send_all(&mut file.state.lock())));
    }

    /// Adds to what the MDS says of a file the writes that this client has buffered unseen.
    pub(crate) fn with_own_writes(&self, mut attr: Attr) -> Attr {
        if let Some(file) = self.open_file(attr.fid)
            && let state = file.state.lock()
            && state.lease == Lease::Relaxed
        {
            attr.size = attr.size.max(state.written_end);
            if !state.writes.is_empty() {
                attr.ctime = attr.ctime.max(state.stamp);
                attr.mtime = state.stamp;
            }
        }
        attr
    }

    pub(super) async fn write_buffer(&self, account: &OstAccount, len: usize) -> IoBuf {
        let mut wanted = std::pin::pin!(self.sending_meanwhile(self.base.write_memory.alloc(len)));
        let mut waits = 0;
        loop {
            let stuck = waits >= STUCK_AFTER || self.state.lock().memory_stuck;
            let spare = stuck && Arc::strong_count(&account.buffers) <= SPARE_BUFFERS;
            let outcome = timeout(if spare { Duration::ZERO } else { STARVED_AFTER }, &mut wanted).await;
            if stuck {
                self.state.lock().memory_stuck = outcome.is_err();
            }
            match outcome {
                Ok(buffer) => return buffer,
                Err(_) if spare => return IoBuf::zeroed(len),
                Err(_) => waits += 1,
            }
        }
    }

    /// Awaits something that unfilled buffers may be holding.
    pub(super) async fn sending_meanwhile<T>(&self, wanted: impl Future<Output = T>) -> T {
        let mut wanted = std::pin::pin!(wanted);
        loop {
            match timeout(STARVED_AFTER, &mut wanted).await {
                Ok(wanted) => return wanted,
                Err(_) => self.send_unsent(),
            }
        }
    }
}

impl OpenFile {
    pub(super) async fn write(self: &Arc<Self>, data: &[u8], offset: u64, manner: Manner) -> Result<()> {
        let _writing = self.begin_write().await?;
        self.regain_small().await;
        self.hope_for_lease();
        let _gate = self.gate.read().await;
        self.write_gated(data, offset, manner).await
    }

    pub(super) async fn write_gated(
        self: &Arc<Self>,
        data: &[u8],
        offset: u64,
        manner: Manner,
    ) -> Result<()> {
        let end = offset
            .checked_add(data.len() as u64)
            .filter(|end| *end <= MAX_FILE_SIZE)
            .ok_or(Error::TooLarge)?;
        let small = |all: &mut [u8]| {
            let start = usize::try_from(offset).expect("within the inode");
            all[start..][..data.len()].copy_from_slice(data);
        };
        if data.is_empty() || self.change_small(end, small).await? {
            return Ok(());
        }
        loop {
            match self.write_objects(data, offset..end, manner).await {
                // A truncate has come between its pieces and their size, and may have cut some of them.
                Err(Error::StaleCapability) => {}
                outcome => return outcome,
            }
        }
    }

    async fn write_objects(
        self: &Arc<Self>,
        mut data: &[u8],
        bytes: Range<u64>,
        manner: Manner,
    ) -> Result<()> {
        let behind = manner != Manner::Through && self.lease().writes_behind();
        let (mut call, generation) = {
            let state = self.state.lock();
            (Call { behind, first: true, failures: state.failures() }, state.generation)
        };
        let mut awaited = Vec::new();
        let mut sizes = ObjectSizes::new();
        let mut due = None;
        let unsure = Unsure(self);
        for piece in self.layout().pieces(bytes) {
            let chunk = (piece.stripe, piece.span.chunk);
            let part = data.split_off(..piece.span.bytes.len()).expect("the pieces add up to the data");
            drop(due.take());
            let wait = match self.extend(&piece, part, call) {
                Some(wait) => wait,
                None => self.start_buffer(&piece, part, call, manner == Manner::Serial).await,
            };
            call.first = false;
            if let Some(done) = wait {
                // If this piece fails, those after it must not count for the size.
                call.behind = false;
                due = Some(Due(self, chunk));
                awaited.push(done);
                sizes.insert(piece.stripe, piece.span.object_end());
            }
        }
        if behind {
            self.send_later();
        }
        if due.is_some() {
            // The caller's other writes that are ready now get to join this one.
            tokio::task::yield_now().await;
        }
        drop(due);
        wait_for(awaited).await;
        if !sizes.is_empty() && self.state.lock().writes.behind > 0 {
            Box::pin(self.write_back()).await;
        }
        self.failure_since(call.failures).map_or(Ok(()), |(_, error)| Err(error))?;
        if !sizes.is_empty() {
            self.raise_sizes(&sizes, generation).await?;
        }
        std::mem::forget(unsure);
        Ok(())
    }

    /// Returns the stamp of a change that is about to be made.
    pub(super) fn note_change(self: &Arc<Self>, state: &mut State) -> Timestamp {
        let now = Timestamp::from(self.session.base.env.wall_clock());
        state.job = job::current().or(state.job);
        state.stamp = state.stamp.plus(Duration::from_nanos(1)).max(now);
        self.note_unpublished(state);
        state.stamp
    }

    /// Makes a piece that has just been buffered show in the size and the stamp, and in no stale
    /// block. Returns what to wait for if it cannot be written behind.
    fn account(self: &Arc<Self>, state: &mut State, piece: &Piece, call: Call) -> Option<Done> {
        let chunk = (piece.stripe, piece.span.chunk);
        let end = piece.file_offset + piece.span.bytes.len() as u64;
        state.dense &= state.size().is_some_and(|size| piece.file_offset <= size);
        state.written_end = state.written_end.max(end);
        state.writes.last_end = end;
        self.note_change(state);
        state.blocks.remove(&chunk);
        let intact = state.failures() == call.failures;
        let writes = &mut state.writes;
        let open = writes.filling.get_mut(&chunk).expect("the piece is in it");
        let wait = (!call.behind || !intact || open.reservation.is_none()).then(|| open.done.clone());
        if wait.is_some() {
            open.follows |= !call.first || !intact;
        } else {
            writes.behind += usize::from(!std::mem::replace(&mut open.behind, true));
            writes.sizes.want(piece.stripe, piece.span.object_end());
        }
        if piece.span.bytes.end == CHUNK {
            self.send(state, chunk);
        }
        wait
    }

    /// Adds to the chunk's open buffer, if that can take the piece.
    fn extend(self: &Arc<Self>, piece: &Piece, data: &[u8], call: Call) -> Option<Option<Done>> {
        let mut state = self.state.lock();
        let open = state.writes.filling.get_mut(&(piece.stripe, piece.span.chunk))?;
        open.parts.add(&piece.span.bytes, data).then(|| self.account(&mut state, piece, call))
    }

    /// Puts a piece in a new buffer, unless another write makes one for it first.
    async fn start_buffer(
        self: &Arc<Self>,
        piece: &Piece,
        data: &[u8],
        call: Call,
        serial: bool,
    ) -> Option<Done> {
        let chunk = (piece.stripe, piece.span.chunk);
        let bytes = piece.span.bytes.clone();
        let serial = serial || follows(self.state.lock().writes.last_end, piece.file_offset);
        let roomy = match piece.file_offset {
            0 => data.len().max(FIRST_BUFFER),
            _ if serial => CHUNK - bytes.start,
            _ => data.len().next_multiple_of(CHECKSUM_BLOCK).min(CHUNK - bytes.start),
        };
        let account = self.session.ost(self.layout().object(piece.stripe).0);
        let turn = if serial && data.len() < CHUNK { Some(account.starting.lock().await) } else { None };
        if let Some(wait) = turn.as_ref().and_then(|_| self.extend(piece, data, call)) {
            return wait;
        }
        let reservation = if call.behind {
            self.reserve(piece.stripe, (roomy + 2 * CHECKSUM_BLOCK) as u64).await
        } else {
            None
        };
        let buffer = self.session.write_buffer(&account, roomy).await;
        let filling = Filling {
            parts: Parts::new(buffer, bytes, data),
            reservation,
            counted: account.buffers.clone(),
            done: Done::new(),
            behind: false,
            follows: false,
            failures: call.failures,
        };

        let mut state = self.state.lock();
        // A writer with gaps may never reach the end of a chunk, and shows that it is done by moving on.
        // One that trails it has moved on into its buffers, and so has left a chunk further back.
        (chunk.1.saturating_sub(2)..=chunk.1).for_each(|number| self.send(&mut state, (chunk.0, number)));
        state.writes.filling.insert(chunk, filling);
        self.account(&mut state, piece, call)
    }

    /// Has what is buffered written back once the file is idle.
    pub(super) fn send_later(self: &Arc<Self>) {
        {
            let mut state = self.state.lock();
            if state.writes.lingering.is_some() {
                return;
            }
            state.writes.lingering = Some((Instant::now(), state.pages.changes()));
        }
        let mut state = self.session.state.lock();
        state.unsent.insert(self.fid, Arc::downgrade(self));
        if !std::mem::replace(&mut state.sends_unsent, true) {
            self.session.base.env.spawn(send_idle_files(Arc::downgrade(&self.session)));
        }
    }

    /// Whether its buffers have lingered enough. If so, the next write has it lingering again.
    fn is_due(&self) -> bool {
        let state = &mut *self.state.lock();
        let changes = state.pages.changes();
        // A stream that waits for memory is not idle, and raising its sizes would cost the OSTs a commit each.
        let waits = state.writing > 0;
        let due = |(since, seen): &mut (Instant, u64)| {
            (std::mem::replace(seen, changes) == changes && !waits) || since.elapsed() >= LINGER
        };
        state.writes.lingering.take_if(due);
        state.writes.lingering.is_none()
    }

    /// Sends the chunk's open buffer, if it has one.
    pub(super) fn send(self: &Arc<Self>, state: &mut State, chunk: ChunkId) {
        let Some(open) = state.writes.filling.remove(&chunk) else { return };
        let Filling { parts, reservation, counted, done, behind, follows, failures } = open;
        let overtakes = follows || state.writes.behind > usize::from(behind) || failures != state.failures();
        let mode = if overtakes { WriteMode::Staged } else { WriteMode::Extending };
        let file = self.clone();
        let stamp = state.stamp;
        let bytes = parts.extent.clone();
        self.launch(state, chunk, bytes, Launch { behind, done }, async move {
            let (ranges, data) = parts.finish();
            let outcome = file.store(ChunkWrite { chunk, ranges, data, mode, stamp, generation: None }).await;
            drop((reservation, counted));
            outcome
        });
    }

    /// Runs `write` in a task of its own, after the writes that it overlaps.
    pub(super) fn launch(
        self: &Arc<Self>,
        state: &mut State,
        chunk: ChunkId,
        bytes: Range<usize>,
        Launch { behind, done }: Launch,
        write: impl Future<Output = Result<()>> + Send + 'static,
    ) {
        state.write_events += 1;
        let key = (chunk, state.write_events);
        let earlier = state.writes.overlapping(chunk, &bytes);
        let object_offset = chunk.1 * CHUNK as u64 + bytes.start as u64;
        state.writes.in_flight.insert(key, (bytes, done.clone()));
        let file = self.clone();
        self.session.base.env.spawn(job::scope(state.job, async move {
            wait_for(earlier).await;
            let outcome = write.await;
            let mut state = file.state.lock();
            state.writes.in_flight.remove(&key);
            state.writes.behind -= usize::from(behind);
            state.write_events += 1;
            if let Err(error) = outcome {
                if behind {
                    let offset = file.layout().file_size(chunk.0, object_offset + 1) - 1;
                    state.writes.sizes.withdraw_from(file.layout(), offset);
                }
                file.note_failure(&mut state, error);
            }
            drop(state);
            done.cancel();
        }));
    }

    pub(super) fn note_failure(&self, state: &mut State, error: Error) {
        if state.failure.is_none() {
            tracing::warn!("a write to file {} failed: {error}", self.fid);
        }
        state.failure = Some((state.failures() + 1, error));
        // The size may have counted on the lost write.
        state.forget_size();
    }

    /// Sends what overlaps `bytes` of `chunk`, and returns what a read of them has to wait for.
    pub(super) fn writes_before(
        self: &Arc<Self>,
        state: &mut State,
        chunk: ChunkId,
        bytes: &Range<usize>,
    ) -> Vec<Done> {
        if state
            .writes
            .filling
            .get(&chunk)
            .is_some_and(|open| !intersect(&open.parts.extent, bytes).is_empty())
        {
            self.send(state, chunk);
        }
        state.writes.overlapping(chunk, bytes)
    }

    fn send_all(self: &Arc<Self>, state: &mut State) -> Vec<Done> {
        while let Some(&chunk) = state.writes.filling.keys().next() {
            self.send(state, chunk);
        }
        state.writes.in_flight.values().map(|(_, done)| done.clone()).chain(self.send_small(state)).collect()
    }

    /// Waits until every write so far is durable and counts for the size, or has failed.
    pub(super) async fn write_back(self: &Arc<Self>) {
        let (writes, sizes, generation) = {
            let mut state = self.state.lock();
            (self.send_all(&mut state), state.writes.sizes.wanted(), state.generation)
        };
        wait_for(writes).await;
        if sizes.is_empty() {
            return;
        }
        let sizes = self.state.lock().writes.sizes.still_wanted(&sizes);
        let outcome = self.raise_sizes(&sizes, generation).await;
        let mut state = self.state.lock();
        match outcome {
            // Another call has raised them, since a truncate waits for that.
            Err(Error::StaleCapability) => {}
            Err(error) => self.note_failure(&mut state, error),
            Ok(()) => {}
        }
        if state.generation == generation || state.writes.behind == 0 {
            state.writes.sizes.settle(&sizes);
        }
    }

    /// Writes back what no recall would make other clients see.
    pub(crate) async fn send_relaxed(self: &Arc<Self>) {
        if self.state.lock().lease == Lease::Relaxed {
            self.write_back().await;
        }
    }
}
