//! rdma_cm: from an IP address to a device, a GID, an MTU and a connection, on any kind of fabric.

use std::ffi::CStr;
use std::io;
use std::net::SocketAddr;
use std::os::fd::RawFd;
use std::ptr::{self, NonNull};
use std::time::Duration;

use rustix_futex_sync::{Mutex, MutexGuard};
use socket2::{SockAddr, SockAddrStorage};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::{Owned, check, check_library, library, sys, watch};

/// A lost packet is sent again after 4.096 µs times two to this power: about half a second.
const ACK_TIMEOUT: u8 = 17;
/// SoftRoCE takes 7, the highest count, to mean for ever.
const RETRIES: u8 = 6;
/// Wait for ever for a receiver that has no buffer. The caller has a deadline of its own.
const RECEIVER_RETRIES: u8 = 7;
const BACKLOG: i32 = 1024;

/// One end of a connection, or a listener, with an event channel of its own.
pub struct Id {
    /// Reading an event can change the id and its queue pair, so every use takes the lock.
    id: Mutex<Owned<sys::rdma_cm_id>>,
    events: Channel,
}

struct Channel {
    readable: AsyncFd<RawFd>,
    channel: Owned<sys::rdma_event_channel>,
}

/// What one side proposes for a connection.
#[derive(Clone, Debug)]
pub struct Offer {
    /// Bytes for the other side's eyes, at most 56. They arrive padded with zeros.
    pub note: Vec<u8>,
    /// How many RDMA READs may be under way in each direction.
    pub reads: u8,
}

/// News of an [`Id`].
pub enum Event {
    /// The address, or the route, has been found.
    Resolved,
    /// A peer calls this listener.
    Request(Id, Offer),
    /// The connection is made. The calling side learns what was accepted.
    Established(Offer),
    /// The peer has closed the connection.
    Disconnected,
}

impl Channel {
    fn new() -> io::Result<Self> {
        unsafe extern "C" fn destroy(channel: *mut sys::rdma_event_channel) -> i32 {
            // SAFETY: `Owned` passes the channel that it was given, once.
            unsafe { library().rdma_destroy_event_channel(channel) };
            0
        }
        check_library()?;
        // SAFETY: the channel is new, and `readable` is declared first and so dropped first.
        unsafe {
            let channel = Owned::new("open rdma_cm", library().rdma_create_event_channel(), destroy)?;
            Ok(Self { readable: watch((*channel.as_ptr()).fd)?, channel })
        }
    }
}

/// # Safety
/// `address` points to a `sockaddr_storage`.
unsafe fn socket_address(address: *const libc::sockaddr_storage) -> Option<SocketAddr> {
    let mut storage = SockAddrStorage::zeroed();
    // SAFETY: both are whole `sockaddr_storage`s, whose family says how much of them counts.
    unsafe {
        *storage.view_as() = address.read();
        let len = storage.size_of();
        SockAddr::new(storage, len).as_socket()
    }
}

fn millis(patience: Duration) -> i32 {
    patience.as_millis().try_into().unwrap_or(i32::MAX)
}

impl Id {
    /// A new id, whose events the current runtime watches.
    pub fn new() -> io::Result<Self> {
        let events = Channel::new()?;
        let mut id = ptr::null_mut();
        // SAFETY: the channel is open, and is declared after the id and so outlives it.
        let id = unsafe {
            check(library().rdma_create_id(
                events.channel.as_ptr(),
                &mut id,
                ptr::null_mut(),
                sys::RDMA_PS_TCP,
            ))?;
            Owned::new("make an rdma_cm id", id, library().rdma_destroy_id)?
        };
        Ok(Self { id: Mutex::new(id), events })
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, Owned<sys::rdma_cm_id>> {
        self.id.lock()
    }

    /// Takes a local address, and with it that address's device.
    pub fn bind(&self, address: SocketAddr) -> io::Result<()> {
        // SAFETY: the id is alive and locked, and the address is only read.
        check(unsafe {
            library().rdma_bind_addr(self.lock().as_ptr(), SockAddr::from(address).as_ptr().cast_mut().cast())
        })
    }

    /// Starts taking calls.
    pub fn listen(&self) -> io::Result<()> {
        // SAFETY: the id is alive and locked.
        check(unsafe { library().rdma_listen(self.lock().as_ptr(), BACKLOG) })
    }

    /// Starts looking for the device that reaches `peer`.
    pub fn resolve_address(&self, peer: SocketAddr, patience: Duration) -> io::Result<()> {
        let peer = SockAddr::from(peer);
        // SAFETY: the id is alive and locked, and the address is only read.
        check(unsafe {
            library().rdma_resolve_addr(
                self.lock().as_ptr(),
                ptr::null_mut(),
                peer.as_ptr().cast_mut().cast(),
                millis(patience),
            )
        })
    }

    /// Starts looking for the path, which settles the GIDs and the MTU.
    pub fn resolve_route(&self, patience: Duration) -> io::Result<()> {
        // SAFETY: the id is alive and locked.
        check(unsafe { library().rdma_resolve_route(self.lock().as_ptr(), millis(patience)) })
    }

    /// Shortens the wait for a lost packet. Before Linux 5.1 the fabric's own setting stays.
    pub(super) fn set_ack_timeout(&self) {
        let level = sys::RDMA_OPTION_ID.cast_signed();
        let option = sys::RDMA_OPTION_ID_ACK_TIMEOUT.cast_signed();
        let mut value = ACK_TIMEOUT;
        // SAFETY: the id is alive and locked, and the option is one byte.
        unsafe { library().rdma_set_option(self.lock().as_ptr(), level, option, (&raw mut value).cast(), 1) };
    }

    /// Calls the peer. The id must have a queue pair.
    pub fn connect(&self, offer: &Offer) -> io::Result<()> {
        // SAFETY: the id is alive and locked, and the note outlives the call.
        check(unsafe { library().rdma_connect(self.lock().as_ptr(), &mut offer.parameters()) })
    }

    /// Answers a call. The id must have a queue pair.
    pub fn accept(&self, offer: &Offer) -> io::Result<()> {
        // SAFETY: the id is alive and locked, and the note outlives the call.
        check(unsafe { library().rdma_accept(self.lock().as_ptr(), &mut offer.parameters()) })
    }

    /// Turns a call away, with a note as in an [`Offer`].
    pub fn reject(&self, note: &[u8]) {
        let len = note.len().try_into().expect("a short note");
        // SAFETY: the id is alive and locked, and the note outlives the call.
        unsafe { library().rdma_reject(self.lock().as_ptr(), note.as_ptr().cast(), len) };
    }

    pub(super) fn context(&self) -> io::Result<NonNull<sys::ibv_context>> {
        // SAFETY: the id is alive and locked.
        NonNull::new(unsafe { (*self.lock().as_ptr()).verbs })
            .ok_or(io::Error::from_raw_os_error(libc::ENODEV))
    }

    /// Tells devices apart, once the id has one. A device that is removed and added counts as new.
    pub fn device(&self) -> io::Result<usize> {
        self.context().map(|context| context.addr().get())
    }

    /// The name of the id's device, and the number of its port.
    pub fn port(&self) -> io::Result<(String, u16)> {
        let context = self.context()?;
        // SAFETY: the id is alive and locked, and keeps the context, and so the device and its name.
        unsafe {
            let name = CStr::from_ptr(library().ibv_get_device_name((*context.as_ptr()).device));
            Ok((name.to_string_lossy().into_owned(), (*self.lock().as_ptr()).port_num.into()))
        }
    }

    /// Tells the peer that the connection is over. Dropping the id does so too.
    pub fn disconnect(&self) {
        // SAFETY: the id is alive and locked.
        unsafe { library().rdma_disconnect(self.lock().as_ptr()) };
    }

    /// This end's address and port.
    pub fn local_address(&self) -> Option<SocketAddr> {
        // SAFETY: the id is alive and locked, and the field is a union with a `sockaddr_storage`.
        unsafe { socket_address((&raw const (*self.lock().as_ptr()).route.addr.__bindgen_anon_1).cast()) }
    }

    /// The other end's.
    pub fn peer_address(&self) -> Option<SocketAddr> {
        // SAFETY: as in `local_address`.
        unsafe { socket_address((&raw const (*self.lock().as_ptr()).route.addr.__bindgen_anon_2).cast()) }
    }

    /// The next event. One that means failure is returned as an error.
    pub async fn event(&self) -> io::Result<Event> {
        loop {
            if let Some(event) =
                self.events.readable.async_io(Interest::READABLE, |_| self.take_event()).await?
            {
                return Ok(event);
            }
        }
    }

    fn take_event(&self) -> io::Result<Option<Event>> {
        let _locked = self.lock();
        let mut event = ptr::null_mut();
        // SAFETY: the channel is open. All that is needed is copied out before the event is freed.
        let (kind, status, id, offer) = unsafe {
            check(library().rdma_get_cm_event(self.events.channel.as_ptr(), &mut event))?;
            let taken = ((*event).event, (*event).status, (*event).id, Offer::from(&(*event).param.conn));
            library().rdma_ack_cm_event(event);
            taken
        };
        let failed = |what: &str| match status {
            ..0 => io::Error::other(format!(
                "{what} ({})",
                io::Error::from_raw_os_error(status.saturating_neg())
            )),
            _ => io::Error::other(what.to_owned()),
        };
        Ok(Some(match kind {
            sys::RDMA_CM_EVENT_ADDR_RESOLVED | sys::RDMA_CM_EVENT_ROUTE_RESOLVED => Event::Resolved,
            sys::RDMA_CM_EVENT_CONNECT_REQUEST => {
                // SAFETY: a request brings a new id, on this channel, which outlives this function.
                match unsafe { Self::adopt(id) } {
                    Ok(id) => Event::Request(id, offer),
                    Err(error) => {
                        tracing::warn!("cannot take an RDMA connection: {error}");
                        return Ok(None);
                    }
                }
            }
            sys::RDMA_CM_EVENT_ESTABLISHED => Event::Established(offer),
            sys::RDMA_CM_EVENT_DISCONNECTED => Event::Disconnected,
            sys::RDMA_CM_EVENT_TIMEWAIT_EXIT => return Ok(None),
            sys::RDMA_CM_EVENT_REJECTED => {
                let note = String::from_utf8_lossy(&offer.note);
                let cause = match note.trim_end_matches('\0') {
                    "" => "connection refused".into(),
                    note => format!("connection refused: {}", note.escape_debug()),
                };
                return Err(io::Error::new(io::ErrorKind::ConnectionRefused, cause));
            }
            sys::RDMA_CM_EVENT_ADDR_ERROR => {
                return Err(failed("no RDMA port of this host reaches that address"));
            }
            sys::RDMA_CM_EVENT_ROUTE_ERROR => return Err(failed("the fabric has no route to that address")),
            sys::RDMA_CM_EVENT_UNREACHABLE => return Err(failed("the peer does not answer over RDMA")),
            sys::RDMA_CM_EVENT_DEVICE_REMOVAL => return Err(failed("the RDMA device was removed")),
            sys::RDMA_CM_EVENT_ADDR_CHANGE => return Err(failed("the address moved to another RDMA port")),
            _ => return Err(failed("the RDMA connection failed")),
        }))
    }

    /// Moves a caller's id to a channel of its own.
    ///
    /// # Safety
    /// `id` is new, has no unacknowledged event, and its channel is open during the call.
    unsafe fn adopt(id: *mut sys::rdma_cm_id) -> io::Result<Self> {
        // SAFETY: the caller's promise; once moved, the id is dropped before its new channel.
        unsafe {
            let id = Owned::new("take an rdma_cm id", id, library().rdma_destroy_id)?;
            let adopted = Self { events: Channel::new()?, id: Mutex::new(id) };
            check(library().rdma_migrate_id(adopted.lock().as_ptr(), adopted.events.channel.as_ptr()))?;
            Ok(adopted)
        }
    }
}

impl Offer {
    /// # Safety
    /// The private data of `parameters` is null, or as long as they say.
    unsafe fn from(parameters: &sys::rdma_conn_param) -> Self {
        let note = match parameters.private_data.is_null() {
            true => Vec::new(),
            // SAFETY: the caller's promise.
            false => unsafe {
                std::slice::from_raw_parts(parameters.private_data.cast(), parameters.private_data_len.into())
            }
            .to_vec(),
        };
        Self { note, reads: parameters.initiator_depth.min(parameters.responder_resources) }
    }

    fn parameters(&self) -> sys::rdma_conn_param {
        sys::rdma_conn_param {
            private_data: self.note.as_ptr().cast(),
            private_data_len: self.note.len().try_into().expect("a short note"),
            responder_resources: self.reads,
            initiator_depth: self.reads,
            retry_count: RETRIES,
            rnr_retry_count: RECEIVER_RETRIES,
            ..Default::default()
        }
    }
}
