//! The FUSE gateway: a thin translation of the kernel's requests onto the client library.
//!
//! The kernel caches no names or attributes, and reads and writes bypass its page cache. All that
//! caching is the client's, under its leases, so a recall never waits for the kernel. Only mappings
//! and `splice` use pages, which are dropped when another client syncs or closes the file.

mod appends;
mod calls;
pub mod control;
mod convert;
mod directory;
mod file;
mod filesystem;
mod gateway;
mod handover;
mod inodes;
mod interrupts;
mod jobs;
mod locks;
mod mount;
mod readers;
mod rollback;
mod subtree;

pub use mount::{Flags, Mount, Options, check_host, clear_stale, mount_points};
