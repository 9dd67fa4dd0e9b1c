//! Reaching a target, for servers and clients alike: finding it in the map, following it when it
//! moves, and retrying until it answers.

mod admin;
mod config;
pub mod job;
mod meter;
mod routing;
mod server;
/// Keys, and what they allow.
pub mod keys {
    pub use sheen_lnet::Keyring;
    pub use sheen_proto::key::*;
}

pub use config::files::read_config;
pub use config::source::Source;
pub use meter::{Meter, Timer};
pub use routing::numbers::{Numbers, Ticket};
pub use routing::route::{Cluster, Spread, Unreachable};
pub use routing::validity::Validity;
pub use routing::view::MgsList;
pub use server::backups::Collection;
pub use server::registration::Registration;
pub use server::service::{Identity, Limits, ServerContext, excuse, refuse, reply, unpack};
pub use server::target_stats::{RequestSpan, TargetStats};
