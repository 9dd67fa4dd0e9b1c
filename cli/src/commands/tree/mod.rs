//! The commands that go through whole trees: `cp`, `rm` and `du`, and the walker that they share with `find`.
//!
//! They work through a mount, with the user's own permissions, and ask it about many files at once.

pub(crate) mod cp;
pub(crate) mod du;
pub(crate) mod handle;
pub(crate) mod rm;
pub(crate) mod walk;
