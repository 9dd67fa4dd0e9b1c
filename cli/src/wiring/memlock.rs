//! How much memory Sheen pins, and whether this process may.

use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};

use crate::config::size::Size;

/// One user's receive buffers and queues on one RDMA device, with a few dozen connections.
const QUEUE_BYTES: u64 = 8 << 20;

pub(crate) fn queues(rails: usize) -> u64 {
    rails as u64 * QUEUE_BYTES
}

/// The kernel counts an arena once for the ring, and once more for each RDMA device.
pub(crate) fn oss_core(rails: usize, replicated: bool) -> u64 {
    (rails as u64 + 1) * sheen_dataplane::Buffers::arena_bytes(replicated) as u64 + queues(rails)
}

pub(crate) fn client(rails: usize) -> u64 {
    rails as u64 * sheen_client::BUFFER_BYTES as u64 + queues(rails)
}

/// The limit in bytes, if there is one that binds this process.
pub(crate) fn limit() -> Option<u64> {
    let exempt = capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK));
    getrlimit(Resource::Memlock).current.filter(|_| !exempt)
}

/// What to do, if `needed` bytes cannot be pinned.
pub(crate) fn shortage(needed: u64) -> Option<String> {
    let limit = limit().filter(|limit| *limit < needed)?;
    Some(format!(
        "the memlock limit is {}, and {} is needed; raise it with `ulimit -l unlimited`, in \
         /etc/security/limits.conf, or with LimitMEMLOCK=infinity under systemd",
        Size(limit).rounded(),
        Size(needed).rounded()
    ))
}
