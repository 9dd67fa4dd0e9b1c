//! Reading configuration files.

pub(crate) mod files;
pub(crate) mod source;
