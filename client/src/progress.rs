//! How a long call shows that it is not stuck.

/// Called whenever a long call has got further.
pub type Progress<'a> = &'a (dyn Fn() + Sync);
