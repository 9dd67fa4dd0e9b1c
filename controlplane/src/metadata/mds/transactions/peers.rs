//! What one MDT says to another.

use std::collections::BTreeSet;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use sheen_lnet::Lane;
use sheen_proto::inode::Credentials;
use sheen_proto::layout::StripeSpec;
use sheen_proto::mds::Request;
use sheen_proto::{Epoch, Fid, MdtIndex, Result, Target, encode};

use crate::metadata::mds::service::Service;
use crate::metadata::mdt::TransactionIntent;
use crate::metadata::plan::Item;

/// Each item that a decision has read, with the digest of its value.
pub(crate) type Seen = Vec<(Item, [u8; 16])>;

/// An inode on the way up to the root.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Step {
    pub(crate) fid: Fid,
    /// Whether the way leads through it, and does not just end at it.
    pub(crate) searched: bool,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Peer {
    /// Answered by the value. It waits for no lock.
    Read(Item),
    /// Answered by the serial of the intent, or `None` if the decision has to be made again. With `adds`, it needs room.
    Prepare { intent: TransactionIntent, seen: Seen, adds: bool, patience: Duration },
    /// Answered, after a short wait, by whether the intents that changed these items have ended.
    Sure(BTreeSet<Item>),
    /// With the epoch of the decision, it commits. Answered by `()`.
    Resolve { serial: u64, commit: Option<Epoch> },
    /// Answered by the `commit` of [`Peer::Resolve`], or `None` while that is open.
    Verdict { transaction: u64, intent: (MdtIndex, u64) },
    /// Answered by the [`Step`]s that lead to this one for the user.
    Above(Credentials, Step),
    /// Answered by a version, and the root's default layout.
    RootDefault,
    /// Answered by `()`.
    SetRootDefault(u64, StripeSpec),
}

impl Service {
    /// Whatever frees a lock has a lane that no request waits in.
    pub(crate) async fn call_peer<T: DeserializeOwned>(&self, mdt: MdtIndex, peer: &Peer) -> Result<T> {
        let lane = if let Peer::Prepare { .. } | Peer::Sure(_) | Peer::Above(..) = peer {
            Lane::Normal
        } else {
            Lane::Urgent
        };
        Box::pin(self.node.cluster.call(Target::Mdt(mdt), lane, &Request::Peer(encode(peer).into()))).await
    }
}
