//! The FUSE gateway: a thin translation of the kernel's requests onto the client library.
//!
//! The kernel caches no names or attributes, and reads and writes bypass its page cache. All that
//! caching is the client's, under its leases, so a recall never waits for the kernel. Only mappings
//! and `splice` use pages, which are dropped when another client syncs or closes the file.

pub mod control;
mod convert;
mod directory;
mod file;
mod filesystem;
mod gateway;
mod locks;
mod mount;
mod rollback;

pub use mount::{Mount, check_host, clear_stale, mount_points};
