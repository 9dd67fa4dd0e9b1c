//! What one MDT says to another.

use std::collections::BTreeSet;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use sheen_lnet::Lane;
use sheen_proto::inode::Credentials;
use sheen_proto::layout::StripeSpec;
use sheen_proto::loan::Author;
use sheen_proto::mds::Request;
use sheen_proto::{Call, Carrier, Epoch, Fid, MdtIndex, Result, Target, encode, requests};

use crate::metadata::mds::service::Service;
use crate::metadata::mdt::TransactionIntent;
use crate::metadata::plan::{Item, Value};

/// Each item that a decision has read, with the digest of its value.
pub(crate) type Seen = Vec<(Item, [u8; 16])>;

/// An inode on the way up to the root.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Step {
    pub(crate) fid: Fid,
    /// Whether the way leads through it, and does not just end at it.
    pub(crate) searched: bool,
}

requests! {
    #[derive(Serialize, Deserialize)]
    pub(crate) enum Peer {
        /// It waits for no lock.
        Read { item: Item } -> Value;
        /// With `adds`, it needs room. The reply is the serial of the intent, or `None` if the decision has to be made again.
        Prepare {
            intent: TransactionIntent,
            seen: Seen,
            adds: bool,
            author: Author,
            patience: Duration,
        } -> Option<u64>;
        /// Asks, with a short wait, whether the intents that changed these items have ended.
        Sure { items: BTreeSet<Item> } -> bool;
        /// With the epoch of the decision, it commits.
        Resolve { serial: u64, commit: Option<Epoch> } -> ();
        /// Asks for the `commit` of [`Resolve`]. The reply is `None` while that is open.
        Verdict { transaction: u64, intent: (MdtIndex, u64) } -> Option<Option<Epoch>>;
        /// Asks for the steps that lead to this one for the user.
        Above { who: Credentials, step: Step } -> Option<Vec<Step>>;
        /// Asks for a version, and the root's default layout.
        RootDefault -> (u64, StripeSpec);
        SetRootDefault { version: u64, spec: StripeSpec } -> ();
    }
}

impl Service {
    /// Whatever frees a lock has a lane that no request waits in.
    pub(crate) async fn call_peer<C: Call + Into<Peer>>(
        &self,
        mdt: MdtIndex,
        request: C,
    ) -> Result<C::Reply> {
        let peer = request.into();
        let lane = if let Peer::Prepare(_) | Peer::Sure(_) | Peer::Above(_) = peer {
            Lane::Normal
        } else {
            Lane::Urgent
        };
        let request = Carrier::new(Request::Peer(encode(&peer).into()));
        Box::pin(self.node.cluster.call(Target::Mdt(mdt), lane, &request)).await
    }
}
