//! Sheen's network layer: authenticated connections that carry pipelined requests and bulk data.
//! It knows nothing of files.
//!
//! A client names a buffer in its request, and the server moves the data when it has memory for
//! it. A server may have several NIDs, among which each call chooses. [`driver`] holds the transports.

mod admission;
mod client;
mod connection;
pub mod driver;
mod error;
mod handshake;
mod key;
mod nid;
mod packet;
mod path;
mod query;
mod rails;
mod server;

pub use admission::{Caller, ConnectionLimits, ConnectionState};
pub use client::{Lane, Net, Networks};
pub use error::{Error, Failure};
pub use key::Keyring;
pub use nid::{Network, Nid, NidError, Nids, nid_texts};
pub use query::test_pattern;
pub use rails::{PathReport, PathState, Route};
pub use server::{BulkPermit, Request, Server};
pub use sheen_hw::Bulk;

/// The largest request. With the credits, it bounds what a connection can make a server hold.
const MAX_REQUEST: usize = 96 << 10;
/// The largest reply.
pub const MAX_REPLY: usize = 2 << 20;
/// The largest bulk transfer.
pub const MAX_BULK: usize = sheen_hw::MAX_BUFFER;
/// How many requests one connection may have unanswered.
const CREDITS: usize = 128;

#[cfg(test)]
mod tests;
