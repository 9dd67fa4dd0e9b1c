//! The FUSE gateway: a thin translation of the kernel's requests onto the client library.
//!
//! The kernel borrows names and attributes from the client, which recalls them. Reads and writes bypass its page cache, so a
//! recall never waits for a page. Only mappings and `splice` use pages. Those, and the size that the kernel remembers, are
//! refreshed when another client syncs, closes or unlocks, and when a lock is taken here.

mod appends;
mod attach;
mod busy_poll;
mod calls;
pub mod control;
mod convert;
mod dentries;
mod directory;
mod file;
mod filesystem;
mod gateway;
mod handover;
mod held;
mod inodes;
mod interrupts;
mod jobs;
mod kernel;
mod lender;
mod locks;
mod mount;
mod names;
mod pieces;
mod readers;
mod removed;
mod replies;
mod rollback;
mod subtree;
mod uptake;
mod users;
mod xattrs;

pub use mount::{Flags, Mount, Options, check_host, clear_stale, is_stale, mount_points};
