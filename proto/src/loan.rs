//! Names that a client has lent to its kernel.
//!
//! A kernel cannot be made to drop all of a directory's names: that would detach what is mounted on them. So when a session stops
//! watching a directory, it tells the MDS which names it has lent lately. Until those loans end, the MDS recalls each by itself.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::SessionId;

/// How long a kernel may use a name. A recall that cannot get the directory's lock in the kernel waits this out.
pub const NAME_TIME: Duration = Duration::from_millis(800);
/// How long a loan can be recalled. It is far longer, since a kernel starts counting only when the caller next runs.
pub const RECALL_TIME: Duration = Duration::from_secs(3);
/// The most names in one request. A session that has lent more gives [`NameHash::EVERY`].
pub const MAX_LENT_NAMES: usize = 1024;

/// Stands for a name within its shard. Two names that share one only cost a needless recall.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct NameHash(u64);

impl NameHash {
    /// Stands for every name.
    pub const EVERY: Self = Self(0);
    /// The highest.
    pub const LAST: Self = Self(u64::MAX);

    /// That of `name`.
    pub fn of(name: &[u8]) -> Self {
        Self(digest(name).max(1))
    }
}

/// Lets a client know its own change in a notice, and tells others nothing of its session. The default is nobody's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Author(u64);

impl Author {
    /// Whoever has `session`.
    pub fn of(session: SessionId) -> Self {
        Self(digest(&session.0.to_le_bytes()).max(1))
    }
}

fn digest(bytes: &[u8]) -> u64 {
    u64::from_le_bytes(*blake3::hash(bytes).as_bytes().first_chunk().expect("a hash has 32 bytes"))
}
