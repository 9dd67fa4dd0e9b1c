//! What a client counts, for the metrics of the gateway that it serves.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use sheen_cluster::Meter;

use crate::Client;

#[doc(hidden)]
#[derive(Default)]
pub struct Meters {
    /// The gateway keeps these three.
    pub calls: Arc<Meter>,
    pub read_bytes: AtomicU64,
    pub written_bytes: AtomicU64,
    pub recalls: AtomicU64,
    pub evictions: AtomicU64,
}

impl Client {
    #[doc(hidden)]
    pub fn meters(&self) -> &Arc<Meters> {
        &self.base().meters
    }

    /// The bytes of the buffers that are being read into, or hold cached data.
    #[doc(hidden)]
    pub fn cached_bytes(&self) -> u64 {
        self.base().read_memory.used_bytes() as u64
    }

    #[doc(hidden)]
    pub fn open_files(&self) -> u64 {
        self.base().open_files.load(Ordering::Relaxed) as u64
    }
}
