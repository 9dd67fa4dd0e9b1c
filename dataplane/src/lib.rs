//! The data plane: the object store of one OST (`store`), its replication (`chain`), and the OSS core
//! that serves several of them.

mod chain;
mod engine;
mod oss;
mod promotion;
mod store;
mod transfer;

pub use engine::Engine;
pub use oss::Oss;
pub use promotion::{Gap, Promotion};
pub use transfer::Buffers;
