//! The metadata service. The server (`mds`) has `plan` decide on a change, and commits it to the target's state machine (`mdt`).

pub(crate) mod mds;
pub(crate) mod mdt;
pub(crate) mod plan;
pub(crate) mod recovery;
