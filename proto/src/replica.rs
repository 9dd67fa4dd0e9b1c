//! Requests to one replica of a target, of whichever kind.

use serde::{Deserialize, Serialize};

use crate::key::Rank;
use crate::recovery::Offer;

/// A request to a replica. `P` is what the replicas of that kind of target say to each other.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Request<P = ()> {
    /// Answered by a [`Health`](crate::status::Health).
    Health,
    /// Waits a while for this member of a Raft group to lead in a term above this one. Answered by the term.
    AwaitLead(u64),
    /// Verifies the device's superblocks and index. Answered by `()`.
    Check,
    /// Watches its requests for this long. Answered by the [`Activity`](crate::activity::Activity), which names clients and jobs.
    Activity(std::time::Duration),
    /// Answered by the MGT's [`Chain`](crate::map::Chain), as far as this member, or former member, knows it.
    Members,
    /// Servers only.
    Peer(P),
    /// Servers only: answered by the offset of the part that is wanted next, if any is.
    Offer(Offer),
}

impl<P> Request<P> {
    /// The least key that may ask for it.
    pub fn needs(&self) -> Rank {
        match self {
            Self::Health | Self::AwaitLead(_) | Self::Members => Rank::User,
            Self::Check | Self::Activity(_) => Rank::Admin,
            Self::Peer(_) | Self::Offer(_) => Rank::Server,
        }
    }
}
