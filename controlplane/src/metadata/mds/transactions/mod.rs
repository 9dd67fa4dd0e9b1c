//! Committing a decision, on this MDT alone or with others.

pub(super) mod coordinator;
mod participant;
pub(super) mod peers;
