//! Requests that read or change names and attributes.

pub(super) mod changes;
mod defaults;
mod delegating;
mod listings;
mod log;
mod log_objects;
mod placement;
mod queries;
