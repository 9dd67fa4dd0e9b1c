//! Sending a request to a target, wherever it is now.

pub(crate) mod epochs;
pub(crate) mod groups;
pub(crate) mod numbers;
pub(crate) mod route;
pub(crate) mod validity;
pub(crate) mod view;
