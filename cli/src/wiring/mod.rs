//! Turning a configuration into a running process: devices, threads, servers, metrics and signals.

pub(crate) mod devices;
pub(crate) mod memlock;
pub(crate) mod metrics;
pub(crate) mod nfs;
pub(crate) mod servers;
pub(crate) mod signals;
pub(crate) mod systemd;
