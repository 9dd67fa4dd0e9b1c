//! One user's share of a device: a domain, a shared receive queue, and completion queues.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::RawFd;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use rustix_futex_sync::Mutex;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::domain::{Domain, Region};
use super::{Counters, Id, Owned, check, library, operations, sys, watch};
use crate::topology::{self, NumaNode};
use crate::{IoBuf, Memory};

/// The size of a receive buffer, and so the longest SEND. Both ends must agree on it.
pub const FRAGMENT: usize = 8192;
/// Receive buffers for all connections together. When they run out, senders' NICs wait and retry.
const SLOTS: u32 = 512;
const COMPLETION_QUEUE_ENTRIES: u32 = 8192;
/// Work requests that one queue pair may have posted.
const SEND_DEPTH: u32 = 128;
const MAX_READS: i32 = 16;
const POLL_BATCH: usize = 64;
const SOFT_ROCE_VENDOR: u32 = 0xff_ffff;
/// Marks a work request's id as that of a receive. The rest is its slot.
const RECEIVE: u64 = 1 << 63;

/// A device, ready for connections. The fields are in the order in which they must be destroyed.
pub struct Nic {
    /// A queue that overflows breaks all its users, so each serves only as many queue pairs as
    /// could all fail at once. Each queue pair holds a reference to its queue.
    completion_queues: Mutex<Vec<Arc<Owned<sys::ibv_cq>>>>,
    wakeups: AsyncFd<RawFd>,
    channel: Owned<sys::ibv_comp_channel>,
    pub(super) receive_queue: Owned<sys::ibv_srq>,
    slots: Slots,
    pub(super) domain: Arc<Domain>,
    name: String,
    numa_node: Option<NumaNode>,
}

struct Slots {
    region: Region,
    start: usize,
    count: u32,
    _memory: IoBuf,
}

/// The end of a work request. It goes to [`QueuePair::complete`](super::QueuePair::complete).
pub struct Completion {
    pub(super) queue_pair: u32,
    pub(super) status: sys::ibv_wc_status,
    pub(super) work: Finished,
}

pub(super) enum Finished {
    Sent { id: u64 },
    Received { data: Vec<u8>, closed_window: Option<u32> },
}

impl Completion {
    /// The number of the queue pair that it belongs to.
    pub fn queue_pair(&self) -> u32 {
        self.queue_pair
    }
}

/// What the device allows of `wanted`.
fn within(wanted: u32, limit: i32) -> u32 {
    wanted.min(limit.try_into().unwrap_or(0))
}

impl Nic {
    /// Sets up the device of `id`. The current runtime watches for its completions.
    pub fn open(id: &Id, counters: Arc<Counters>) -> io::Result<Arc<Self>> {
        let domain = Domain::new(id, counters)?;
        let name = id.port()?.0;
        let count = within(SLOTS, domain.limits.max_srq_wr)
            .min(within(COMPLETION_QUEUE_ENTRIES, domain.limits.max_cqe) / 2);
        if count == 0 || domain.limits.max_srq == 0 || domain.limits.max_qp_wr < 16 {
            return Err(io::Error::other(format!(
                "{name} lacks reliable connections with a shared receive queue; use tcp"
            )));
        }
        let mut memory = IoBuf::zeroed(count as usize * FRAGMENT);
        let start = memory.as_mut_ptr().expose_provenance();
        let mut sizes = sys::ibv_srq_init_attr::default();
        sizes.attr.max_wr = count;
        sizes.attr.max_sge = 1;
        // SAFETY: each object is new, and the order of the fields has it dropped before what it uses.
        let nic = unsafe {
            let region = domain.region(start..start + memory.len(), sys::IBV_ACCESS_LOCAL_WRITE)?;
            let queue = library().ibv_create_srq(domain.pd(), &mut sizes);
            let receive_queue = Owned::new("make a shared receive queue", queue, library().ibv_destroy_srq)?;
            let channel = library().ibv_create_comp_channel(domain.context());
            let channel =
                Owned::new("make a completion channel", channel, library().ibv_destroy_comp_channel)?;
            Self {
                completion_queues: Mutex::default(),
                wakeups: watch((*channel.as_ptr()).fd)?,
                channel,
                receive_queue,
                slots: Slots { region, start, count, _memory: memory },
                domain,
                numa_node: topology::device_node("infiniband", &name),
                name,
            }
        };
        nic.post_receives(&(0..u64::from(count)).collect::<Vec<_>>())?;
        Ok(Arc::new(nic))
    }

    /// The device's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Where the device sits.
    pub fn numa_node(&self) -> Option<NumaNode> {
        self.numa_node
    }

    /// How many RDMA READs a connection can have under way.
    pub fn reads(&self) -> u8 {
        let limits = &self.domain.limits;
        MAX_READS.min(limits.max_qp_rd_atom).min(limits.max_qp_init_rd_atom).try_into().unwrap_or(0)
    }

    /// Whether a SEND from this device can close a peer's memory window.
    pub fn closes_windows(&self) -> bool {
        self.domain.has_windows
    }

    /// Pins all of `memories` or none, for as long as they live, so that transfers need not. Peers get no access.
    pub fn register(&self, memories: &[Memory]) -> io::Result<()> {
        self.domain.register(memories)
    }

    pub(super) fn send_depth(&self) -> u32 {
        within(SEND_DEPTH, self.domain.limits.max_qp_wr).min(self.completion_entries() - self.slots.count)
    }

    fn completion_entries(&self) -> u32 {
        within(COMPLETION_QUEUE_ENTRIES, self.domain.limits.max_cqe)
    }

    /// A completion queue with room for one more queue pair.
    pub(super) fn completion_queue(&self) -> io::Result<Arc<Owned<sys::ibv_cq>>> {
        let room = (self.completion_entries() - self.slots.count) / self.send_depth();
        let mut queues = self.completion_queues.lock();
        if let Some(queue) = queues.iter().find(|queue| Arc::strong_count(queue) <= room as usize) {
            return Ok(queue.clone());
        }
        let context = self.domain.context();
        let entries = self.completion_entries().cast_signed();
        // SAFETY: the queue is new, and its other holders, the queue pairs, also hold this `Nic`.
        let queue = unsafe {
            let vector = rand::random_range(0..(*context).num_comp_vectors.max(1));
            let queue =
                library().ibv_create_cq(context, entries, ptr::null_mut(), self.channel.as_ptr(), vector);
            Arc::new(Owned::new("make a completion queue", queue, library().ibv_destroy_cq)?)
        };
        // The poller may be asleep.
        self.request_wakeup(&queue)?;
        queues.push(queue.clone());
        Ok(queue)
    }

    fn slot_address(&self, slot: u64) -> u64 {
        assert!(slot < self.slots.count.into(), "the device returned a receive that was never posted");
        self.slots.start as u64 + slot * FRAGMENT as u64
    }

    fn post_receives(&self, slots: &[u64]) -> io::Result<()> {
        if slots.is_empty() {
            return Ok(());
        }
        let length = FRAGMENT.try_into().expect("a small constant");
        let lkey = self.slots.region.keys.local;
        let mut parts: Vec<_> =
            slots.iter().map(|slot| sys::ibv_sge { addr: self.slot_address(*slot), length, lkey }).collect();
        let mut chain = vec![sys::ibv_recv_wr::default(); slots.len()];
        let parts = parts.as_mut_ptr();
        let first = chain.as_mut_ptr();
        // SAFETY: both vectors have an element for each slot and outlive the call, and a slot is
        // posted only when nothing reads it.
        unsafe {
            for (at, slot) in slots.iter().enumerate() {
                let next = if at + 1 < slots.len() { first.add(at + 1) } else { ptr::null_mut() };
                first.add(at).write(sys::ibv_recv_wr {
                    wr_id: RECEIVE | slot,
                    next,
                    sg_list: parts.add(at),
                    num_sge: 1,
                });
            }
            let post = operations(self.domain.context()).post_srq_recv.ok_or(io::ErrorKind::Unsupported)?;
            check(post(self.receive_queue.as_ptr(), first, &mut ptr::null_mut()))
        }
    }

    /// Adds some of what has completed to `completions`, without waiting. What was received is
    /// copied out, so a slow consumer holds none of the buffers that all connections share.
    pub fn poll(&self, completions: &mut Vec<Completion>) -> io::Result<()> {
        let mut entries = [MaybeUninit::<sys::ibv_wc>::uninit(); POLL_BATCH];
        let mut emptied = Vec::new();
        // SAFETY: the domain keeps the context open.
        let poll = unsafe { operations(self.domain.context()) }.poll_cq.ok_or(io::ErrorKind::Unsupported)?;
        for queue in self.completion_queues.lock().iter() {
            // SAFETY: the queue is alive, and there is room for as many entries as are asked for.
            let count = unsafe {
                poll(
                    queue.as_ptr(),
                    POLL_BATCH.try_into().expect("a small constant"),
                    entries.as_mut_ptr().cast(),
                )
            };
            let count =
                usize::try_from(count).map_err(|_| io::Error::other(format!("{} has failed", self.name)))?;
            for entry in entries[..count].iter().map(MaybeUninit::as_ptr) {
                // SAFETY: every completion has these three fields set.
                let (id, status, queue_pair) = unsafe { ((*entry).wr_id, (*entry).status, (*entry).qp_num) };
                let work = if id & RECEIVE == 0 {
                    Finished::Sent { id }
                } else {
                    emptied.push(id & !RECEIVE);
                    // SAFETY: it is the completion of a receive, whose slot is not yet posted again.
                    unsafe { self.received(entry) }
                };
                completions.push(Completion { queue_pair, status, work });
            }
        }
        self.post_receives(&emptied)
    }

    /// # Safety
    /// `entry` is a receive's completion, and its slot has not been posted since.
    unsafe fn received(&self, entry: *const sys::ibv_wc) -> Finished {
        // SAFETY: the other fields are set if the status is success, and the NIC is done with the slot.
        unsafe {
            if (*entry).status != sys::IBV_WC_SUCCESS {
                return Finished::Received { data: Vec::new(), closed_window: None };
            }
            self.domain.counters.receives.fetch_add(1, Relaxed);
            let start = self.slot_address((*entry).wr_id & !RECEIVE).try_into().expect("an address");
            let len = FRAGMENT.min((*entry).byte_len as usize);
            let closes = (*entry).wc_flags & self.closing_flags() != 0;
            Finished::Received {
                data: std::slice::from_raw_parts(ptr::with_exposed_provenance(start), len).to_vec(),
                closed_window: closes.then(|| (*entry).__bindgen_anon_1.invalidated_rkey),
            }
        }
    }

    /// The flags by which a completion says that its message closed a window. SoftRoCE passes on the
    /// kernel's own bit, which rdma-core's headers give to checksums of datagrams.
    fn closing_flags(&self) -> u32 {
        let soft = self.domain.limits.vendor_id == SOFT_ROCE_VENDOR;
        sys::IBV_WC_WITH_INV | if soft { sys::IBV_WC_IP_CSUM_OK } else { 0 }
    }

    fn request_wakeup(&self, queue: &Owned<sys::ibv_cq>) -> io::Result<()> {
        // SAFETY: the context and the queue are alive.
        unsafe {
            let request =
                operations(self.domain.context()).req_notify_cq.ok_or(io::ErrorKind::Unsupported)?;
            check(request(queue.as_ptr(), 0))
        }
    }

    /// Makes the next completion end [`Nic::sleep`]. One that came before does not, so poll in between.
    pub fn arm(&self) -> io::Result<()> {
        self.completion_queues.lock().iter().try_for_each(|queue| self.request_wakeup(queue))
    }

    /// Waits until there may be a completion.
    pub async fn sleep(&self) -> io::Result<()> {
        let take = |_: &RawFd| {
            let mut queue = ptr::null_mut();
            // SAFETY: the channel is open, and its queues live as long as it does.
            unsafe {
                check(library().ibv_get_cq_event(self.channel.as_ptr(), &mut queue, &mut ptr::null_mut()))?;
                library().ibv_ack_cq_events(queue, 1);
            }
            Ok(())
        };
        self.wakeups.async_io(Interest::READABLE, take).await
    }
}
