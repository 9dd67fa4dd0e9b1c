//! Requests to one replica of a target, of whichever kind.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::key::Rank;
use crate::map::{Chain, DeviceId};
use crate::recovery::Backup;
use crate::{activity, requests, status};

requests! {
    /// A request to a replica. `P` is what the replicas of that kind of target say to each other.
    #[derive(Clone, Debug, Serialize, Deserialize)]
    pub enum Request<P = ()> {
        /// Asks how it is.
        Health -> status::Health;
        /// Waits a while for this member of a Raft group to lead in a term above `known`. The reply is the term.
        AwaitLead { known: u64 } -> u64;
        /// Verifies the device's superblocks and index.
        Check -> ();
        /// Watches its requests for this long. The reply names clients and jobs.
        Activity { window: Duration } -> activity::Activity;
        /// Asks for the MGT's members, as far as this member, or former member, knows them.
        Members -> Chain;
        /// Servers only: offers part of a backup to a `sheen recover` that listens in the MGS's place. The reply is the
        /// offset of the part that is wanted next, if any is.
        Offer {
            /// Whose it is.
            device: DeviceId,
            /// The backup, with only this part of its rows.
            part: Backup,
            /// Where the part starts.
            offset: usize,
            /// The length of all the rows.
            len: usize,
        } -> Option<usize>;
    }
    carrying {
        /// Servers only.
        Peer(P),
    }
}

impl<P> Request<P> {
    /// The least key that may ask for it.
    pub fn needs(&self) -> Rank {
        match self {
            Self::Health(_) | Self::AwaitLead(_) | Self::Members(_) => Rank::User,
            Self::Check(_) | Self::Activity(_) => Rank::Admin,
            Self::Peer(_) | Self::Offer(_) => Rank::Server,
        }
    }
}
