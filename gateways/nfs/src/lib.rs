//! The NFS gateway: NFSv4.1 (RFC 8881) with the pNFS files layout, as a translation onto the client library.
//!
//! A [`Server`] is either a metadata gateway or a data server. They share no state and exchange no messages: what a
//! data server needs to know is sealed into the handles and stateids that the gateway gives out. Every write is
//! durable when it is answered, so no restart loses one.

mod attributes;
mod back_channel;
mod compound;
mod connection;
mod devices;
mod exports;
mod io;
mod layouts;
mod listing;
mod lock_recovery;
mod locks;
mod metering;
mod names;
mod opens;
mod peers;
pub mod probe;
pub mod protocol;
mod reply_size;
mod rpc;
mod seals;
mod server;
mod sessions;
mod shares;
mod slots;
mod transient;
pub mod xdr;

pub use exports::Export;
pub use server::{Role, Server, Settings};
