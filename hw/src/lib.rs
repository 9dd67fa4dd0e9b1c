//! Everything that touches the machine: memory for I/O, disks, io_uring, RDMA, and the [`Env`] through
//! which all other code gets time, randomness and threads. All of Sheen's `unsafe` is in this crate.

mod arena;
mod buffer;
pub mod cores;
mod crc;
pub mod disk;
mod env;
pub mod fuse;
pub mod heap;
mod memory;
mod pattern;
pub mod rdma;
pub mod topology;

pub use arena::{Arena, MAX_BUFFER};
pub use buffer::{BLOCK, Bulk, IoBuf};
pub use crc::crc_of_blocks;
pub use env::{Env, Task};
pub use memory::{Memory, WeakMemory};
pub use pattern::fits_pattern;
