//! What an operator's commands ask of the servers.

pub(crate) mod orders;
pub(crate) mod scrub;
pub(crate) mod snapshots;
pub(crate) mod survey;
