//! Reaching a target, for servers and clients alike: finding it in the map, following it when it
//! moves, and retrying until it answers.

mod files;
mod numbers;
mod route;
mod service;

pub use files::{read_config, read_key};
pub use numbers::{Numbers, Ticket};
pub use route::{Cluster, Unreachable};
pub use service::{Identity, Node, reply, unpack};
