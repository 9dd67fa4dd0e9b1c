//! What the MDS knows and does not store. Each part owns its fields, does no I/O, and is tested alone.
//!
//! No part knows the service, or waits for anything but a keyed lock. A part whose methods take `&self` keeps its own cells,
//! and no borrow of those outlives a call.

pub(super) mod absences;
pub(super) mod allocator;
pub(super) mod cuts;
pub(super) mod delegations;
pub(super) mod fences;
pub(super) mod holder;
pub(super) mod keyed_locks;
pub(super) mod leases;
pub(super) mod lent_names;
pub(super) mod locks;
pub(super) mod placer;
pub(super) mod reaper;
pub(super) mod recheck;
mod rests;
pub(super) mod sessions;
pub(super) mod transactions;
mod waits;
mod walks;
pub(super) mod watchers;
