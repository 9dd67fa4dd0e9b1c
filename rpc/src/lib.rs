//! Reaching a target, for servers and clients alike: finding it in the map, following it when it
//! moves, and retrying until it answers.

mod backups;
mod epochs;
mod files;
mod groups;
pub mod job;
mod meter;
/// Keys, and what they allow.
pub mod keys {
    pub use sheen_lnet::Keyring;
    pub use sheen_proto::key::*;
}
mod numbers;
mod orders;
mod route;
mod scrub;
mod seat;
mod service;
mod snapshots;
mod source;
mod station;
mod survey;
mod validity;
mod view;

pub use backups::Collection;
pub use files::read_config;
pub use meter::{Meter, Timer};
pub use numbers::{Numbers, Ticket};
pub use route::{Cluster, Spread, Unreachable};
pub use seat::Seat;
pub use service::{Identity, Limits, Node, excuse, reply, unpack};
pub use source::Source;
pub use station::{Station, Visit};
pub use validity::Validity;
pub use view::MgsList;
