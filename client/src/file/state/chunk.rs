//! The unit in which a file's data is buffered and cached.

/// A stripe, and a chunk of its object.
pub(crate) type ChunkId = (u16, u64);
