//! Work in the background, and the requests that go with it.

pub(super) mod missed;
mod reaper;
mod recheck;
mod snapshots;
