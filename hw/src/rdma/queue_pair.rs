//! One reliable connection. It owns every buffer that its NIC or its peer may touch, and lets go of
//! one only on a completion, or once the queue pair has been destroyed.

use std::ffi::CStr;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use tokio::sync::oneshot;

use super::domain::addresses;
use super::nic::Finished;
use super::send_queue::{Local, SendQueue, Work};
use super::windows::Windows;
use super::{Completion, FRAGMENT, Id, Nic, Owned, check, creation_failed, library, sys};
use crate::{Bulk, IoBuf};

/// A device does not say how much it can send inline, so these are tried in turn.
const INLINE_BYTES: [u32; 4] = [256, 96, 32, 0];
/// How long a sender waits when all receive buffers are taken: 0.64 ms. The default, 0, is 655 ms.
const RECEIVER_PAUSE: u8 = 12;

/// Names memory that one end has opened to the other.
#[derive(Clone, Copy, Debug)]
pub struct Remote {
    /// Its first byte.
    pub address: u64,
    /// The key to it.
    pub key: u32,
    /// Whether the reply must close it.
    pub closable: bool,
}

/// Part of a message.
pub struct Fragment {
    /// The bytes.
    pub data: Vec<u8>,
    /// Whether the message ends with them.
    pub last: bool,
}

/// A connection's queue pair. Work is queued, and starts at the next [`QueuePair::post`].
pub struct QueuePair {
    /// Gone once destroyed.
    live: Option<Live>,
    windows: Windows,
    phase: Phase,
    number: u32,
    nic: Arc<Nic>,
}

struct Live {
    sends: SendQueue,
    id: Arc<Id>,
    _completions: Arc<Owned<sys::ibv_cq>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Connecting,
    Open { peer_closes: bool },
    Stopped,
    Drained,
}

impl Live {
    fn raw(&self) -> *mut sys::ibv_qp {
        // SAFETY: the id is alive and locked.
        unsafe { (*self.id.lock().as_ptr()).qp }
    }

    fn modify(&self, mut attributes: sys::ibv_qp_attr, mask: sys::ibv_qp_attr_mask) -> io::Result<()> {
        // SAFETY: the queue pair exists for as long as this does.
        check(unsafe { library().ibv_modify_qp(self.raw(), &mut attributes, mask.cast_signed()) })
    }
}

fn failure(status: sys::ibv_wc_status) -> io::Error {
    // SAFETY: it returns a static string for any number.
    let words = unsafe { CStr::from_ptr(library().ibv_wc_status_str(status)) }.to_string_lossy();
    match status {
        sys::IBV_WC_WR_FLUSH_ERR => io::ErrorKind::ConnectionReset.into(),
        sys::IBV_WC_RETRY_EXC_ERR | sys::IBV_WC_LOC_QP_OP_ERR => {
            io::Error::other(format!("the RDMA link is down ({words})"))
        }
        _ => io::Error::other(format!("an RDMA request failed ({words})")),
    }
}

impl QueuePair {
    /// Makes the queue pair of `id`, which must be on the device of `nic` and have none yet.
    pub fn new(nic: &Arc<Nic>, id: Arc<Id>) -> io::Result<Self> {
        let completions = nic.completion_queue()?;
        let depth = nic.send_depth();
        let mut sends = SendQueue::new(nic.domain.clone(), depth)?;
        id.set_ack_timeout();
        let locked = id.lock();
        // SAFETY: the id is alive and locked.
        assert!(unsafe { (*locked.as_ptr()).qp.is_null() }, "an id has only one queue pair");
        let create = |max_inline_data| {
            let mut wanted = sys::ibv_qp_init_attr {
                send_cq: completions.as_ptr(),
                recv_cq: completions.as_ptr(),
                srq: nic.receive_queue.as_ptr(),
                cap: sys::ibv_qp_cap {
                    max_send_wr: depth,
                    max_send_sge: 1,
                    max_inline_data,
                    ..Default::default()
                },
                qp_type: sys::IBV_QPT_RC,
                ..Default::default()
            };
            // SAFETY: the id is alive and locked, and `Self` keeps the queues until it has destroyed the pair.
            (unsafe { library().rdma_create_qp(locked.as_ptr(), nic.domain.pd(), &mut wanted) } == 0)
                .then_some(max_inline_data)
        };
        sends.allow_inline(
            INLINE_BYTES.into_iter().find_map(create).ok_or_else(|| creation_failed("make a queue pair"))?,
        );
        // SAFETY: the queue pair has just been made.
        let number = unsafe { (*(*locked.as_ptr()).qp).qp_num };
        drop(locked);
        let live = Some(Live { sends, id, _completions: completions });
        let windows = Windows::new(nic.domain.clone());
        Ok(Self { live, windows, phase: Phase::Connecting, number, nic: nic.clone() })
    }

    /// The number that its completions carry.
    pub fn number(&self) -> u32 {
        self.number
    }

    /// Lets work start, now that the connection is established. `peer_closes` says whether the
    /// peer's device can close memory windows.
    pub fn open(&mut self, peer_closes: bool) -> io::Result<()> {
        let Some(live) = self.live.as_ref().filter(|_| self.phase == Phase::Connecting) else {
            return Ok(());
        };
        // Only speed depends on it.
        let _ = live.modify(
            sys::ibv_qp_attr { min_rnr_timer: RECEIVER_PAUSE, ..Default::default() },
            sys::IBV_QP_MIN_RNR_TIMER,
        );
        self.phase = Phase::Open { peer_closes };
        self.post()
    }

    fn push(&mut self, work: Work) {
        if let Some(live) = &mut self.live {
            live.sends.push(work);
        }
    }

    /// Queues a message of any length. It closes the peer's window `close`, if that needs closing.
    pub fn send(&mut self, message: Bytes, close: Option<Remote>) {
        self.push(Work::Send(message, close.filter(|remote| remote.closable).map(|remote| remote.key)));
    }

    /// Queues an RDMA WRITE of `data`, which is not empty.
    pub fn write(&mut self, data: Bytes, to: Remote) -> io::Result<()> {
        // SAFETY: the work drops its first field before its second.
        let local = unsafe { Local::new(&self.nic.domain, addresses(&data), 0)? };
        self.push(Work::Write(local, data, to));
        Ok(())
    }

    /// Queues an RDMA READ into `range` of `into`, which is not empty. The buffer comes back when it is filled.
    pub fn read(
        &mut self,
        mut into: IoBuf,
        range: Range<usize>,
        from: Remote,
    ) -> io::Result<oneshot::Receiver<IoBuf>> {
        let start = into[range.clone()].as_mut_ptr().expose_provenance();
        let (done, filled) = oneshot::channel();
        // SAFETY: the work drops its first field before its second.
        let local =
            unsafe { Local::new(&self.nic.domain, start..start + range.len(), sys::IBV_ACCESS_LOCAL_WRITE)? };
        self.push(Work::Read(local, into, from, done));
        Ok(filled)
    }

    /// Queues an empty request, which fails if the peer's host has gone.
    pub fn probe(&mut self) {
        self.push(Work::Probe);
    }

    /// Takes `bulk`, which is not empty, and opens it to the peer ahead of the next message. After
    /// an error it is still in place.
    pub fn expose(&mut self, bulk: &mut Option<Bulk>) -> io::Result<Remote> {
        let Phase::Open { peer_closes } = self.phase else {
            return Err(io::ErrorKind::ConnectionReset.into());
        };
        let remote = self.windows.expose(bulk, peer_closes)?;
        if remote.closable {
            self.push(Work::Bind(remote.key));
        }
        Ok(remote)
    }

    /// Takes exposed memory back, unless the peer can still reach it.
    pub fn retract(&mut self, key: u32) -> Option<Bulk> {
        if matches!(self.phase, Phase::Stopped | Phase::Drained) && self.live.is_some() {
            return None;
        }
        self.windows.retract(key)
    }

    /// Starts as much of the queued work as fits. After an error, stop the queue pair.
    pub fn post(&mut self) -> io::Result<()> {
        match (&mut self.live, self.phase) {
            // SAFETY: `destroy` runs before the send queue or the windows are dropped.
            (Some(live), Phase::Open { .. }) => unsafe { live.sends.post(live.raw(), &self.windows) },
            _ => Ok(()),
        }
    }

    /// How many messages and transfers wait for room.
    pub fn backlog(&self) -> usize {
        self.live.as_ref().map_or(0, |live| live.sends.waiting())
    }

    /// Stands for the oldest work that the peer has not acknowledged, if any is waited for.
    pub fn awaited(&self) -> Option<u64> {
        self.live.as_ref()?.sends.awaited()
    }

    /// Takes one of this queue pair's completions. After an error, stop the queue pair.
    pub fn complete(&mut self, completion: Completion) -> io::Result<Option<Fragment>> {
        let Some(live) = self.live.as_mut().filter(|_| completion.queue_pair == self.number) else {
            return Ok(None);
        };
        match completion.work {
            Finished::Sent { id } if id == live.sends.last_id() => self.phase = Phase::Drained,
            _ if completion.status != sys::IBV_WC_SUCCESS => return Err(failure(completion.status)),
            Finished::Sent { id } => live.sends.complete(id),
            Finished::Received { data, closed_window } => {
                closed_window.into_iter().for_each(|key| self.windows.closed(key));
                return Ok(Some(Fragment { last: data.len() < FRAGMENT, data }));
            }
        }
        Ok(None)
    }

    /// Has the NIC abandon all work.
    pub fn stop(&mut self) {
        if let (Some(live), Phase::Connecting | Phase::Open { .. }) = (&self.live, self.phase) {
            self.phase = Phase::Stopped;
            // A device that refuses has been removed.
            let _ = live.modify(
                sys::ibv_qp_attr { qp_state: sys::IBV_QPS_ERR, ..Default::default() },
                sys::IBV_QP_STATE,
            );
        }
    }

    /// Has [`QueuePair::is_drained`] turn true once a stopped queue pair has no completion left.
    /// Destroying it earlier could lose shared receive buffers with its completions.
    pub fn drain(&mut self) -> io::Result<()> {
        match &self.live {
            // SAFETY: the queue pair exists for as long as `live` does.
            Some(live) if self.phase == Phase::Stopped => unsafe { live.sends.post_last(live.raw()) },
            _ => Ok(()),
        }
    }

    /// See [`QueuePair::drain`].
    pub fn is_drained(&self) -> bool {
        self.phase == Phase::Drained
    }

    /// Destroys the queue pair and frees its transfers' buffers. All that is exposed can then be retracted.
    pub fn destroy(&mut self) {
        self.stop();
        if let Some(live) = self.live.take() {
            self.windows.close_all();
            // SAFETY: the id is alive and locked, and has its queue pair. The call returns only once
            // the NIC has let go of it, and only then does `live` free the buffers.
            unsafe { library().rdma_destroy_qp(live.id.lock().as_ptr()) };
        }
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        self.destroy();
    }
}
