//! Turning queued work into chains of work requests, and keeping its memory until it completes.
//!
//! Completions come in order, so one vouches for all before it. Only a request that somebody waits
//! for asks for one, and enough others that a full queue or staging ring always drains.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};

use bytes::Bytes;
use tokio::sync::oneshot;

use super::domain::{Domain, Region, addresses};
use super::windows::Windows;
use super::{FRAGMENT, Remote, check, operations, sys};
use crate::IoBuf;

/// Registered memory that messages too long to go inline are sent from.
const STAGING_BYTES: usize = 8 * FRAGMENT;

pub(super) enum Work {
    /// A message, and the peer's window to close with it.
    Send(Bytes, Option<u32>),
    Write(Local, #[expect(dead_code, reason = "held so that the NIC can read it")] Bytes, Remote),
    Read(Local, IoBuf, Remote, oneshot::Sender<IoBuf>),
    /// Opens the window with this key.
    Bind(u32),
    /// An empty write, which the peer's NIC acknowledges.
    Probe,
}

/// This end of a transfer. Memory outside the long-lived regions is registered for just that long.
pub(super) struct Local {
    part: sys::ibv_sge,
    _region: Option<Region>,
}

pub(super) struct SendQueue {
    waiting: VecDeque<Work>,
    posted: VecDeque<Posted>,
    /// The id of the next work request: this queue's own number, then a count that wraps.
    tag: u64,
    next: u32,
    depth: usize,
    max_inline: usize,
    /// How many requests, and from where in the ring, since the last one that was signalled.
    unsignalled: (usize, usize),
    staging: Staging,
    domain: Arc<Domain>,
}

struct Posted {
    id: u64,
    signalled: bool,
    staged_to: usize,
    work: Work,
}

/// A ring, used from `used.start` to `used.end`. Both only grow.
struct Staging {
    region: Region,
    start: usize,
    used: Range<usize>,
    _memory: IoBuf,
}

fn part(addresses: &Range<usize>, lkey: u32) -> sys::ibv_sge {
    sys::ibv_sge {
        addr: addresses.start as u64,
        length: addresses.len().try_into().expect("under 4 GiB"),
        lkey,
    }
}

impl Local {
    /// # Safety
    /// The memory stays allocated until this is dropped.
    pub(super) unsafe fn new(domain: &Arc<Domain>, addresses: Range<usize>, access: u32) -> io::Result<Self> {
        if let Some(keys) = domain.find(&addresses) {
            return Ok(Self { part: part(&addresses, keys.local), _region: None });
        }
        // SAFETY: the caller's promise, and peers get no access.
        let region = unsafe { domain.region(addresses.clone(), access & sys::IBV_ACCESS_LOCAL_WRITE)? };
        Ok(Self { part: part(&addresses, region.keys.local), _region: Some(region) })
    }
}

impl Staging {
    fn stage(&mut self, data: &[u8]) -> Option<sys::ibv_sge> {
        let wraps = self.used.end % STAGING_BYTES + data.len() > STAGING_BYTES;
        let at = if wraps { self.used.end.next_multiple_of(STAGING_BYTES) } else { self.used.end };
        if at + data.len() - self.used.start > STAGING_BYTES {
            return None;
        }
        self.used.end = at + data.len();
        let start = self.start + at % STAGING_BYTES;
        // SAFETY: the range lies within the ring, and in the part that no posted request refers to.
        unsafe {
            ptr::copy_nonoverlapping(data.as_ptr(), ptr::with_exposed_provenance_mut(start), data.len())
        };
        Some(part(&(start..start + data.len()), self.region.keys.local))
    }
}

fn count(counter: &AtomicU64, more: impl Into<u64>) {
    counter.fetch_add(more.into(), Relaxed);
}

impl SendQueue {
    /// One of the `depth` entries is kept for [`SendQueue::post_last`].
    pub(super) fn new(domain: Arc<Domain>, depth: u32) -> io::Result<Self> {
        static QUEUES: AtomicU32 = AtomicU32::new(0);
        let mut memory = IoBuf::zeroed(STAGING_BYTES);
        let start = memory.as_mut_ptr().expose_provenance();
        // SAFETY: `Staging` drops the region before the memory, and peers get no access.
        let region = unsafe { domain.region(start..start + STAGING_BYTES, 0)? };
        Ok(Self {
            waiting: VecDeque::new(),
            posted: VecDeque::new(),
            tag: u64::from(QUEUES.fetch_add(1, Relaxed) & u32::MAX >> 2) << 33,
            next: 0,
            depth: depth as usize - 1,
            max_inline: 0,
            unsignalled: (0, 0),
            staging: Staging { region, start, used: 0..0, _memory: memory },
            domain,
        })
    }

    pub(super) fn allow_inline(&mut self, bytes: u32) {
        self.max_inline = bytes as usize;
    }

    pub(super) fn push(&mut self, work: Work) {
        self.waiting.push_back(work);
    }

    pub(super) fn waiting(&self) -> usize {
        self.waiting.len()
    }

    /// The id of the oldest posted request, if a completion is due.
    pub(super) fn awaited(&self) -> Option<u64> {
        self.posted.iter().any(|posted| posted.signalled).then(|| self.posted[0].id)
    }

    /// The next work request and its memory, if there is one and room for it.
    fn next_request(
        &mut self,
        windows: &Windows,
    ) -> io::Result<Option<(sys::ibv_send_wr, sys::ibv_sge, Work)>> {
        let Some(work) = self.waiting.front_mut().filter(|_| self.posted.len() < self.depth) else {
            return Ok(None);
        };
        let mut request = sys::ibv_send_wr::default();
        let mut memory = sys::ibv_sge::default();
        let counters = &self.domain.counters;
        let mut aim = |opcode, remote: &Remote| {
            request.opcode = opcode;
            request.wr.rdma = sys::ibv_send_wr__bindgen_ty_2__bindgen_ty_1 {
                remote_addr: remote.address,
                rkey: remote.key,
            };
        };
        match work {
            Work::Send(message, close) => {
                // A full fragment says that more follows, so the last one may be empty.
                let fragment = message.slice(..message.len().min(FRAGMENT));
                let more = message.len() >= FRAGMENT;
                if fragment.len() <= self.max_inline {
                    memory = part(&addresses(&fragment), 0);
                    request.send_flags = sys::IBV_SEND_INLINE;
                    count(&counters.inline_sends, 1u8);
                } else {
                    let Some(staged) = self.staging.stage(&fragment) else { return Ok(None) };
                    memory = staged;
                }
                count(&counters.sends, 1u8);
                request.opcode = sys::IBV_WR_SEND;
                if more {
                    *message = message.slice(FRAGMENT..);
                    return Ok(Some((request, memory, Work::Send(fragment, None))));
                }
                if let Some(key) = close {
                    request.opcode = sys::IBV_WR_SEND_WITH_INV;
                    request.__bindgen_anon_1.invalidate_rkey = *key;
                }
            }
            Work::Write(local, _, to) => {
                aim(sys::IBV_WR_RDMA_WRITE, to);
                memory = local.part;
                count(&counters.writes, 1u8);
                count(&counters.bulk_bytes, memory.length);
            }
            Work::Read(local, _, from, _) => {
                aim(sys::IBV_WR_RDMA_READ, from);
                memory = local.part;
                count(&counters.reads, 1u8);
                count(&counters.bulk_bytes, memory.length);
            }
            Work::Bind(key) => {
                let binding = windows
                    .binding(*key)
                    .ok_or_else(|| io::Error::other("the peer closed a window before it was open"))?;
                request.opcode = sys::IBV_WR_BIND_MW;
                request.__bindgen_anon_2.bind_mw = binding;
            }
            Work::Probe => request.opcode = sys::IBV_WR_RDMA_WRITE,
        }
        Ok(self.waiting.pop_front().map(|work| (request, memory, work)))
    }

    /// Posts all that fits, as one chain. After an error the queue pair must be destroyed.
    ///
    /// # Safety
    /// `queue_pair` is this queue's, and is destroyed before this queue or `windows` is dropped.
    pub(super) unsafe fn post(&mut self, queue_pair: *mut sys::ibv_qp, windows: &Windows) -> io::Result<()> {
        let mut chain = Vec::new();
        let mut parts = Vec::new();
        while let Some((mut request, memory, work)) = self.next_request(windows)? {
            let staged_to = self.staging.used.end;
            self.unsignalled.0 += 1;
            // A write's buffer is freed by the completion of the reply that follows it.
            let signalled = self.posted.back().is_some_and(|last| matches!(last.work, Work::Write(..)))
                || matches!(work, Work::Write(..)) && self.waiting.is_empty()
                || matches!(work, Work::Read(..) | Work::Probe)
                || self.unsignalled.0 >= self.depth / 4
                || staged_to - self.unsignalled.1 >= STAGING_BYTES / 4;
            if signalled {
                request.send_flags |= sys::IBV_SEND_SIGNALED;
                self.unsignalled = (0, staged_to);
                count(&self.domain.counters.signalled, 1u8);
            }
            request.wr_id = self.tag | u64::from(self.next);
            self.next = self.next.wrapping_add(1);
            self.posted.push_back(Posted { id: request.wr_id, signalled, staged_to, work });
            chain.push(request);
            parts.push(memory);
        }
        // SAFETY: `posted` holds all that the requests point to until they complete, or else for
        // as long as the queue pair exists.
        unsafe { self.post_chain(queue_pair, &mut chain, &mut parts) }
    }

    /// # Safety
    /// `queue_pair` is alive, there is a part for each request, and its memory outlives the request.
    unsafe fn post_chain(
        &self,
        queue_pair: *mut sys::ibv_qp,
        chain: &mut [sys::ibv_send_wr],
        parts: &mut [sys::ibv_sge],
    ) -> io::Result<()> {
        if chain.is_empty() {
            return Ok(());
        }
        count(&self.domain.counters.posts, 1u8);
        let len = chain.len();
        let first = chain.as_mut_ptr();
        let parts = parts.as_mut_ptr();
        // SAFETY: the caller's promise, and every index is below `len`.
        unsafe {
            for at in 0..len {
                let request = first.add(at);
                (*request).next = if at + 1 < len { request.add(1) } else { ptr::null_mut() };
                // Some devices take a length of 0 to mean 2 GiB.
                (*request).sg_list = parts.add(at);
                (*request).num_sge = i32::from((*parts.add(at)).length > 0);
            }
            let post = operations(self.domain.context()).post_send.ok_or(io::ErrorKind::Unsupported)?;
            check(post(queue_pair, first, &mut ptr::null_mut()))?;
            // The provider takes a window's present key from here, and leaves updating it to us.
            for request in chain.iter().filter(|request| request.opcode == sys::IBV_WR_BIND_MW) {
                let binding = request.__bindgen_anon_2.bind_mw;
                (*binding.mw).rkey = binding.rkey;
            }
        }
        Ok(())
    }

    /// The id of the request of [`SendQueue::post_last`].
    pub(super) fn last_id(&self) -> u64 {
        self.tag | 1 << 32
    }

    /// Posts a request whose completion shows that a failed queue pair has flushed all others.
    ///
    /// # Safety
    /// `queue_pair` is this queue's, and alive.
    pub(super) unsafe fn post_last(&self, queue_pair: *mut sys::ibv_qp) -> io::Result<()> {
        let wr_id = self.last_id();
        let opcode = sys::IBV_WR_RDMA_WRITE;
        let send_flags = sys::IBV_SEND_SIGNALED;
        let request = sys::ibv_send_wr { wr_id, opcode, send_flags, ..Default::default() };
        // SAFETY: the caller's promise, and the request points to no memory.
        unsafe { self.post_chain(queue_pair, &mut [request], &mut [sys::ibv_sge::default()]) }
    }

    /// Releases the request `id`, which has succeeded, and all before it.
    pub(super) fn complete(&mut self, id: u64) {
        let done = self.posted.iter().position(|posted| posted.id == id).map_or(0, |at| at + 1);
        for Posted { staged_to, work, .. } in self.posted.drain(..done) {
            self.staging.used.start = staged_to;
            if let Work::Read(local, into, _, reader) = work {
                drop(local);
                let _ = reader.send(into);
            }
        }
    }
}
