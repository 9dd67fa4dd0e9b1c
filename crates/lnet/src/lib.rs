//! Sheen's network layer: authenticated connections that carry pipelined requests and bulk data.
//! It knows nothing of files.
//!
//! A client names a buffer in its request, and the server moves the data when it has memory for
//! it. [`driver`] holds the transports.

mod client;
mod connection;
pub mod driver;
mod error;
mod handshake;
mod key;
mod nid;
mod packet;
mod server;

pub use client::{Lane, Net};
pub use driver::Bulk;
pub use error::Error;
pub use key::{Key, Role};
pub use nid::{Nid, NidError};
pub use server::{BulkPermit, Request, Server};

/// The largest request. With the credits, it bounds what a connection can make a server hold.
pub const MAX_REQUEST: usize = 64 << 10;
/// The largest reply.
pub const MAX_REPLY: usize = 2 << 20;
/// The largest bulk transfer.
pub const MAX_BULK: usize = sheen_hw::MAX_BUFFER;
/// How many requests one connection may have unanswered.
const CREDITS: usize = 128;

#[cfg(test)]
mod tests;
