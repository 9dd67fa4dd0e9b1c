//! What a target reports about itself.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// The request that every target answers with its [`Health`]: the first variant of each `Request`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Probe {
    /// The only request.
    Health,
}

/// A running target's space and counters.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Health {
    /// Bytes that users can fill.
    pub total_bytes: u64,
    /// Bytes in use.
    pub used_bytes: u64,
    /// Bytes that can still be written.
    pub available_bytes: u64,
    /// Inodes on an MDT, objects on an OST.
    pub inodes: u64,
    /// An estimate of how many more fit.
    pub free_inodes: u64,
    /// How I/O reaches the device.
    pub engine: String,
    /// The device's sector size in bytes.
    pub sector_size: u32,
    /// Counters since the server started, and current levels, by name.
    pub counters: BTreeMap<String, u64>,
}
