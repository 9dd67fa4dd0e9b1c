//! A Raft group of one to five members, each over a volume.
//!
//! The leader runs a [`Service`] for its *tenure*. When that ends, so do all the service's tasks, and
//! the next leader starts a new one from the rows.

mod group;
mod host;
mod members;
mod network;
mod peers;
mod reach;
mod rows;
mod runtime;
mod server;
mod snapshot;
mod storage;
mod stored;
mod survivor;
mod types;

pub(crate) use group::Group;
pub(crate) use rows::Rows;
pub(crate) use server::{Service, run};
pub(crate) use survivor::{Survivor, check_needed, nothing_to_recover};
pub(crate) use types::Apply;
