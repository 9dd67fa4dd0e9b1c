//! How much data of small files a lookup may bring along. No I/O.

use std::sync::atomic::{AtomicI64, Ordering};

use sheen_proto::inode::FileKind;
use sheen_proto::mds::Depth;

use crate::Attr;

/// How much data of small files lookups may bring before one is opened, and what a file counts for at least.
const PREFETCH_BYTES: i64 = 128 << 10;
const LEAST_BITE: u64 = 4096;

/// Whether lookups have lately been followed by reading. A kernel does not say what it looks a name up for, and bringing
/// the data along saves the open a request.
#[derive(Default)]
pub(crate) struct PrefetchBudget {
    unread_bytes: AtomicI64,
}

impl PrefetchBudget {
    pub(crate) fn depth(&self) -> Depth {
        if self.unread_bytes.load(Ordering::Relaxed) < PREFETCH_BYTES {
            Depth::Contents
        } else {
            Depth::Inode
        }
    }

    pub(crate) fn note_lookup(&self, attr: &Attr) {
        if attr.kind == FileKind::File && self.depth() == Depth::Contents {
            self.unread_bytes
                .fetch_add(attr.size.clamp(LEAST_BITE, 16 * LEAST_BITE).cast_signed(), Ordering::Relaxed);
        }
    }

    pub(crate) fn note_open(&self) {
        self.unread_bytes.store(0, Ordering::Relaxed);
    }
}
