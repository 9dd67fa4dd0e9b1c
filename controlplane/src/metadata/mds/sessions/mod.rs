//! Clients' sessions: what each may do, and what follows when one begins, lapses, returns or ends.

pub(super) mod access;
mod fences;
mod lifecycle;
pub(super) mod resume;
