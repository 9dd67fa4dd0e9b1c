//! The FUSE gateway: a thin translation of the kernel's requests onto the client library.
//!
//! File data bypasses the page cache, and the kernel caches no names or attributes. All caching is
//! the client's, under its leases, so there is nothing in the kernel to invalidate.

pub mod control;
mod convert;
mod directory;
mod filesystem;
mod gateway;
mod mount;
mod rollback;

pub use mount::{Mount, check_host, clear_stale, mount_points};
