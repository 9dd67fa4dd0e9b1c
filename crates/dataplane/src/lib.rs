//! The data plane: the object store of one OST, and the OSS core that serves several of them.

mod oss;
mod store;

pub use oss::{ARENA_BYTES, Oss};
