//! The namespace log: changes that the client answers by itself, in directories that are delegated to it, and sends behind.
//!
//! The cache has the delegated inodes as the log leaves them, so it shares a lock with the [`queue`] and the [`delegation`].
//! A request waits for the records that concern its inodes. Whatever cannot be logged is a request.

pub(crate) mod decisions;
pub(crate) mod delegation;
pub(crate) mod losses;
mod names;
pub(crate) mod queue;
pub(crate) mod sender;
