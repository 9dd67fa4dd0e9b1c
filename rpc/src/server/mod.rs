//! What every kind of server needs around its target.

pub(crate) mod backups;
pub(crate) mod registration;
pub(crate) mod service;
pub(crate) mod target_stats;
