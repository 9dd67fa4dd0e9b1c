//! What a mount's client asks of its kernel, which keeps pages and a size of each file.

use sheen_proto::Fid;

/// A mount's kernel. Its methods may block.
pub trait Kernel: Send + Sync {
    /// Has the file's pages written back, through [`write_pages`](crate::gateway::PagesExt::write_pages), and dropped.
    fn drop_pages(&self, fid: Fid);

    /// Has the kernel take the file to be at least `size` long.
    fn raise_size(&self, fid: Fid, size: u64);

    /// Has the kernel ask for the size if it takes the file to be longer than `size`.
    fn lower_size(&self, fid: Fid, size: u64);

    /// How much memory the twins of its pages may take.
    fn twin_budget(&self) -> usize;
}
