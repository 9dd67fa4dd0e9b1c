//! What a mount's client asks of its kernel, which keeps names, attributes and pages.

use sheen_proto::Fid;

/// A mount's kernel. Its methods may block, but for the first.
pub trait Kernel: Send + Sync {
    /// Has the inode's attributes and ACLs dropped. It returns `false` if an answer with them may still be on its way.
    fn drop_attributes(&self, fid: Fid) -> bool;

    /// Has a name dropped. It waits for the directory's lock, which a call that waits for an MDS may hold.
    fn drop_name(&self, directory: Fid, name: &[u8]);

    /// Has the file's pages written back, through [`write_pages`](crate::gateway::PagesExt::write_pages), and dropped.
    fn drop_pages(&self, fid: Fid);

    /// Has the kernel take the file to be at least `size` long.
    fn raise_size(&self, fid: Fid, size: u64);

    /// Has the kernel ask for the size if it takes the file to be longer than `size`.
    fn lower_size(&self, fid: Fid, size: u64);

    /// How much memory the twins of its pages may take.
    fn twin_budget(&self) -> usize;
}
