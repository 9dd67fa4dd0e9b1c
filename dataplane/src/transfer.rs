//! A core's memory for data in transit, and taking in the data of a write.

use bytes::Bytes;
use sheen_hw::{Arena, IoBuf, MAX_BUFFER};
use sheen_lnet::Request;
use sheen_proto::checksum_block::CHECKSUM_BLOCK;
use sheen_proto::oss::INLINE_BELOW;
use sheen_proto::{Error, Result};
use tokio::sync::{Semaphore, SemaphorePermit};

use crate::store::{Op, Store};

/// One arena, split so that no buffer waits for another of its own kind. Otherwise two servers that
/// pass writes to each other would deadlock.
#[derive(Clone)]
pub struct Buffers {
    pub(crate) clients: Arena,
    /// For writes that this server may have to pass on.
    pub(crate) second: Arena,
    /// For writes that end here.
    pub(crate) last: Arena,
    /// For what a head copies to a replica.
    pub(crate) repairs: Arena,
}

impl Buffers {
    /// The size of a core's arena. `replicated` says that any of its OSTs has several replicas.
    /// The others keep a little for when one is moved or gets a second.
    pub fn arena_bytes(replicated: bool) -> usize {
        if replicated { 96 << 20 } else { 72 << 20 }
    }

    /// Splits an unused `arena`, which has at least 7 MiB.
    pub fn new(arena: Arena, replicated: bool) -> Self {
        let whole = arena.capacity();
        let [second, last, repairs] = if replicated { [6, 6, 24] } else { [36, 18, 36] }
            .map(|fraction| arena.split_off(MAX_BUFFER.max(whole / fraction)));
        Self { second, last, repairs, clients: arena }
    }

    pub(crate) fn used_bytes(&self) -> usize {
        [&self.clients, &self.second, &self.last, &self.repairs].map(Arena::used_bytes).iter().sum()
    }
}

/// What one OST may hold of each arena, so that one that is stuck leaves the core's others some.
pub(crate) struct Shares {
    pub(crate) clients: Share,
    pub(crate) second: Share,
    pub(crate) last: Share,
}

pub(crate) struct Share {
    pub(crate) arena: Arena,
    blocks: Semaphore,
}

impl Shares {
    pub(crate) fn new(buffers: &Buffers) -> Self {
        let share = |arena: &Arena| Share {
            arena: arena.clone(),
            blocks: Semaphore::new(MAX_BUFFER.max(arena.capacity() * 3 / 4) / CHECKSUM_BLOCK),
        };
        Self { clients: share(&buffers.clients), second: share(&buffers.second), last: share(&buffers.last) }
    }
}

impl Share {
    /// Take it before a buffer of `len` bytes, and keep it for as long as the OST needs that.
    pub(crate) async fn take(&self, len: usize) -> SemaphorePermit<'_> {
        let blocks = u32::try_from(len.min(MAX_BUFFER).div_ceil(CHECKSUM_BLOCK).next_power_of_two())
            .expect("at most 256");
        self.blocks.acquire_many(if len == 0 { 0 } else { blocks }).await.expect("it is never closed")
    }
}

pub(crate) fn transfer_failed(error: sheen_lnet::Error) -> Error {
    Error::Io(format!("the bulk transfer failed: {error}"))
}

/// The verified buffer of a sound `op`, whose data is `inline` or else in the request's bulk buffer.
pub(crate) async fn receive(
    request: &Request,
    op: &Op,
    inline: &[u8],
    arena: &Arena,
    store: &Store,
) -> Result<Bytes> {
    let payload = op.payload();
    if payload.is_empty() {
        return Ok(Bytes::new());
    }
    let mut buffer = arena.alloc(payload.end.next_multiple_of(CHECKSUM_BLOCK)).await;
    if inline.len() == payload.len() && inline.len() < INLINE_BELOW {
        buffer[payload].copy_from_slice(inline);
        store.count_copied(inline.len());
    } else {
        buffer = request.fetch(buffer, payload).await.map_err(transfer_failed)?;
    }
    let mut pieces = op.pieces().iter().zip(op.places());
    match pieces.all(|((run, checksums), place)| checksums.verify(run.bytes.start, &buffer[place])) {
        true => Ok(seal(op, buffer)),
        false => Err(Error::Corrupt("the data was damaged on its way to the OSS".into())),
    }
}

/// Clears what lies between the pieces, since the buffer's last user may have been another file.
pub(crate) fn seal(op: &Op, mut buffer: IoBuf) -> Bytes {
    let mut filled_to = 0;
    for place in op.places() {
        buffer[filled_to..place.start].fill(0);
        filled_to = place.end;
    }
    buffer[filled_to..].fill(0);
    buffer.freeze()
}
