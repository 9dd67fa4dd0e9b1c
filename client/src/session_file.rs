//! What a session asks of the files that are open under it. It knows no more of them than this.

use std::sync::Arc;

use sheen_proto::lock::Lock;
use sheen_proto::mds::{Demand, HeldFile, Response};
use sheen_proto::{Fid, Result};

/// Dropping a file takes its session's state lock, so the session never lets go of one under that lock.
pub(crate) trait SessionFile: Send + Sync + 'static {
    /// Carries out a notice with this `serial`, and returns what its acknowledgement says of the file.
    fn obey(self: &Arc<Self>, demand: Demand, serial: u64) -> impl Future<Output = Response> + Send;

    /// Makes sure that the MDS knows the file to be open, if it is.
    fn adopt(&self) -> impl Future<Output = ()> + Send;

    /// The session has changed the file's inode.
    fn note_inode_change(&self);

    /// What an MDS that has restarted is told of the file.
    fn reclaim(&self) -> Option<HeldFile>;

    /// The advisory locks to reclaim with it.
    fn held_locks(&self) -> Vec<(Fid, Lock)>;

    /// The session has been suspended, and its state is locked. Returns whether the file has to be resumed.
    fn suspend(&self, lost_locks: u64) -> bool;

    /// Gets the file back, or loses it.
    fn resume(self: &Arc<Self>, suspensions: u32) -> impl Future<Output = ()> + Send;

    /// Waits until the MDS has the file open again, or it is lost.
    fn until_reopened(&self) -> impl Future<Output = ()> + Send;

    /// The MDS has refused to make the file.
    fn lose(self: &Arc<Self>);

    /// The session has been evicted, and the file's locks are gone.
    fn note_lost_locks(&self);

    /// Whether the kernel may have pages of it, and no program can store to them.
    fn has_clean_pages(&self) -> bool;

    /// Has the kernel write back and drop the file's pages.
    fn drop_pages(self: &Arc<Self>) -> impl Future<Output = ()> + Send;

    /// The session is ending. Reports a write that is lost meanwhile.
    fn finish(self: &Arc<Self>) -> impl Future<Output = Result<()>> + Send;
}
