//! A protection domain and the memory registered in it.
//!
//! Long-lived memory is registered without remote access, so no key to it is of use to a peer.

use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;
use std::ops::Range;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use rustix_futex_sync::Mutex;

use super::{Counters, Id, Owned, check, library, operations, sys};
use crate::Memory;

pub(super) struct Domain {
    /// The long-lived regions by their first address.
    regions: Mutex<BTreeMap<usize, Keys>>,
    pub(super) counters: Arc<Counters>,
    pub(super) limits: sys::ibv_device_attr,
    /// Whether the device has type 2 memory windows, and can close a peer's with a SEND.
    pub(super) has_windows: bool,
    pd: Owned<sys::ibv_pd>,
    /// rdma_cm keeps a device's context open only while some id uses it.
    _anchor: Id,
}

/// How work requests name a region. They hold for as long as the region's memory lives.
#[derive(Clone, Copy)]
pub(super) struct Keys {
    end: usize,
    region: usize,
    pub(super) local: u32,
    pub(super) remote: u32,
}

/// Registered memory.
pub(super) struct Region {
    _mr: Owned<sys::ibv_mr>,
    pub(super) keys: Keys,
    domain: Arc<Domain>,
}

/// A long-lived region, which leaves the domain's list when dropped.
struct Listed(Region, usize);

pub(super) fn addresses(bytes: &[u8]) -> Range<usize> {
    let start = bytes.as_ptr().expose_provenance();
    start..start + bytes.len()
}

impl Keys {
    pub(super) fn region(&self) -> *mut sys::ibv_mr {
        ptr::with_exposed_provenance_mut(self.region)
    }
}

impl Domain {
    /// A domain on the device of `id`.
    pub(super) fn new(id: &Id, counters: Arc<Counters>) -> io::Result<Arc<Self>> {
        let context = id.context()?;
        let anchor = Id::new()?;
        let local = id.local_address().ok_or(io::ErrorKind::AddrNotAvailable)?;
        anchor.bind(SocketAddr::new(local.ip(), 0))?;
        if anchor.context()? != context {
            return Err(io::Error::other(format!("{} belongs to two RDMA devices", local.ip())));
        }
        let mut limits = sys::ibv_device_attr::default();
        // SAFETY: the anchor keeps the context open, and is declared after the domain.
        let pd = unsafe {
            check(library().ibv_query_device(context.as_ptr(), &mut limits))?;
            Owned::new(
                "make a protection domain",
                library().ibv_alloc_pd(context.as_ptr()),
                library().ibv_dealloc_pd,
            )?
        };
        let mut domain =
            Self { regions: Mutex::default(), counters, limits, has_windows: false, pd, _anchor: anchor };
        // Broadcom's kernel driver claims windows that its library lacks, so one is made to be sure.
        let claims = sys::IBV_DEVICE_MEM_WINDOW_TYPE_2A | sys::IBV_DEVICE_MEM_WINDOW_TYPE_2B;
        // SAFETY: the window is dropped at once.
        domain.has_windows = limits.device_cap_flags & claims != 0 && unsafe { domain.window() }.is_ok();
        Ok(Arc::new(domain))
    }

    pub(super) fn pd(&self) -> *mut sys::ibv_pd {
        self.pd.as_ptr()
    }

    pub(super) fn context(&self) -> *mut sys::ibv_context {
        // SAFETY: the domain is alive.
        unsafe { (*self.pd()).context }
    }

    /// # Safety
    /// The window is dropped before the domain.
    pub(super) unsafe fn window(&self) -> io::Result<Owned<sys::ibv_mw>> {
        // SAFETY: the window is new, and the rest is the caller's promise.
        unsafe {
            let operations = operations(self.context());
            let (allocate, free) =
                operations.alloc_mw.zip(operations.dealloc_mw).ok_or(io::ErrorKind::Unsupported)?;
            Owned::new("make a memory window", allocate(self.pd(), sys::IBV_MW_TYPE_2), free)
        }
    }

    /// # Safety
    /// The memory stays allocated until the region is dropped. If `access` lets a peer write,
    /// nothing else uses the memory until then.
    pub(super) unsafe fn region(
        self: &Arc<Self>,
        addresses: Range<usize>,
        access: u32,
    ) -> io::Result<Region> {
        let start = ptr::with_exposed_provenance_mut(addresses.start);
        let len = addresses.len();
        let what = format!("register {} KiB for RDMA", len.div_ceil(1024));
        self.counters.registrations.fetch_add(1, Relaxed);
        // SAFETY: the caller's promise; the region holds the domain, which is declared after it.
        unsafe {
            let mr = Owned::new(
                &what,
                library().ibv_reg_mr(self.pd(), start, len, access.cast_signed()),
                library().ibv_dereg_mr,
            )?;
            let local = (*mr.as_ptr()).lkey;
            let remote = (*mr.as_ptr()).rkey;
            let keys = Keys { end: addresses.end, region: mr.as_ptr().expose_provenance(), local, remote };
            Ok(Region { _mr: mr, keys, domain: self.clone() })
        }
    }

    /// Registers each of `memories` for as long as it lives, or after an error none of them.
    pub(super) fn register(self: &Arc<Self>, memories: &[Memory]) -> io::Result<()> {
        let access = sys::IBV_ACCESS_LOCAL_WRITE | if self.has_windows { sys::IBV_ACCESS_MW_BIND } else { 0 };
        let mut regions = BTreeMap::new();
        for memory in memories {
            let addresses = memory.addresses();
            if !addresses.is_empty() && self.find(&addresses).is_none() {
                // SAFETY: the memory drops the region before it is freed, and peers get no access.
                regions.insert(addresses.start, (memory, unsafe { self.region(addresses, access)? }));
            }
        }
        for (start, (memory, region)) in regions {
            self.regions.lock().insert(start, region.keys);
            memory.keep(Listed(region, start));
        }
        Ok(())
    }

    /// The long-lived region that holds `addresses`.
    pub(super) fn find(&self, addresses: &Range<usize>) -> Option<Keys> {
        let regions = self.regions.lock();
        regions
            .range(..=addresses.start)
            .next_back()
            .map(|(_, keys)| *keys)
            .filter(|keys| addresses.end <= keys.end)
    }
}

impl Drop for Listed {
    fn drop(&mut self) {
        self.0.domain.regions.lock().remove(&self.1);
    }
}
