//! Requests that read or change names and attributes.

pub(super) mod changes;
mod defaults;
mod listings;
mod placement;
mod queries;
