//! The memory that one connection has opened to its peer: exactly one buffer for each request, in
//! one direction.
//!
//! Where both devices can, that is a type 2 memory window, which only this connection can use and
//! which the peer's reply closes. Otherwise it is a region registered for that request alone.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use super::domain::{Domain, Keys, Region, addresses};
use super::{Owned, Remote, sys};
use crate::Bulk;

pub(super) struct Windows {
    /// By key.
    exposed: BTreeMap<u32, Exposed>,
    spare: Vec<Owned<sys::ibv_mw>>,
    domain: Arc<Domain>,
}

/// The way in is declared before the buffer, so that it is shut first.
struct Exposed {
    way: Way,
    bulk: Bulk,
}

enum Way {
    Window(Owned<sys::ibv_mw>, Keys),
    Region(#[expect(dead_code, reason = "dropping it shuts the peer out")] Region),
    Closed,
}

fn access(bulk: &Bulk) -> u32 {
    match bulk {
        Bulk::Source(_) => sys::IBV_ACCESS_REMOTE_READ,
        Bulk::Sink(_) => sys::IBV_ACCESS_REMOTE_WRITE,
    }
}

impl Windows {
    pub(super) fn new(domain: Arc<Domain>) -> Self {
        Self { exposed: BTreeMap::new(), spare: Vec::new(), domain }
    }

    /// Takes `bulk`, unless that fails. A closable result opens only once its binding is posted.
    pub(super) fn expose(&mut self, bulk: &mut Option<Bulk>, peer_closes: bool) -> io::Result<Remote> {
        let (addresses, access) = match bulk {
            Some(Bulk::Sink(buffer)) => {
                let start = buffer.as_mut_ptr().expose_provenance();
                (start..start + buffer.len(), sys::IBV_ACCESS_REMOTE_WRITE | sys::IBV_ACCESS_LOCAL_WRITE)
            }
            Some(source) => (addresses(source), access(source)),
            None => return Err(io::ErrorKind::InvalidInput.into()),
        };
        let (key, way) = match self.domain.find(&addresses).filter(|_| peer_closes && self.domain.has_windows)
        {
            Some(keys) => {
                // SAFETY: the domain is declared after all that hold windows.
                let window = self.spare.pop().map_or_else(|| unsafe { self.domain.window() }, Ok)?;
                // SAFETY: the window is alive.
                let last = unsafe { (*window.as_ptr()).rkey };
                // The low byte is ours to choose. A new one makes the previous request's key useless.
                (last & !0xff | last.wrapping_add(1) & 0xff, Way::Window(window, keys))
            }
            None => {
                // SAFETY: `Exposed` owns the buffer, and drops the region first.
                let region = unsafe { self.domain.region(addresses.clone(), access)? };
                (region.keys.remote, Way::Region(region))
            }
        };
        // A closed window is spare at once, and only a peer that closes it 256 times gets here.
        if self.exposed.contains_key(&key) {
            return Err(io::Error::other("the peer closes memory windows without answering"));
        }
        let closable = matches!(way, Way::Window(..));
        self.exposed.insert(key, Exposed { way, bulk: bulk.take().expect("matched above") });
        Ok(Remote { address: addresses.start as u64, key, closable })
    }

    /// The part of a work request that opens the window `key`.
    pub(super) fn binding(&self, key: u32) -> Option<sys::ibv_send_wr__bindgen_ty_4__bindgen_ty_1> {
        let Exposed { way: Way::Window(window, keys), bulk } = self.exposed.get(&key)? else { return None };
        let addr = bulk.as_ptr().addr() as u64;
        let length = bulk.len() as u64;
        let bind_info =
            sys::ibv_mw_bind_info { mr: keys.region(), addr, length, mw_access_flags: access(bulk) };
        Some(sys::ibv_send_wr__bindgen_ty_4__bindgen_ty_1 { mw: window.as_ptr(), rkey: key, bind_info })
    }

    /// Notes that the NIC has closed the window `key` for the peer.
    pub(super) fn closed(&mut self, key: u32) {
        if let Some(Exposed { way: way @ Way::Window(..), .. }) = self.exposed.get_mut(&key)
            && let Way::Window(window, _) = std::mem::replace(way, Way::Closed)
        {
            self.spare.push(window);
        }
    }

    /// Gives the buffer back, unless its window is still open.
    pub(super) fn retract(&mut self, key: u32) -> Option<Bulk> {
        if let Way::Window(..) = self.exposed.get(&key)?.way {
            return None;
        }
        let Exposed { way, bulk } = self.exposed.remove(&key)?;
        drop(way);
        Some(bulk)
    }

    /// Destroys every window, which some devices need before they destroy a queue pair.
    pub(super) fn close_all(&mut self) {
        self.exposed.values_mut().for_each(|exposed| exposed.way = Way::Closed);
        self.spare.clear();
    }
}
