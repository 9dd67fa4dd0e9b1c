//! Requests about a regular file that is open, or being opened.

mod locks;
pub(super) mod open;
mod pages;
mod small;
pub(super) mod truncate;
