//! What one MDT says to another.

use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use sheen_lnet::Lane;
use sheen_proto::inode::Credentials;
use sheen_proto::layout::StripeSpec;
use sheen_proto::mds::Request;
use sheen_proto::{Epoch, MdtIndex, Result, Target, encode};
use tokio::time::{Instant, timeout};

use super::Service;
use super::access::Step;
use super::transactions::LOCK_PATIENCE;
use crate::metadata::mdt::{Command, TransactionIntent};
use crate::metadata::plan::Item;
use crate::ok;

/// Each item that a decision has read, with the digest of its value.
pub(super) type Seen = Vec<(Item, [u8; 16])>;

#[derive(Serialize, Deserialize)]
pub(super) enum Peer {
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
    pub(super) async fn call_peer<T: DeserializeOwned>(&self, mdt: MdtIndex, peer: &Peer) -> Result<T> {
        let lane = if let Peer::Prepare { .. } | Peer::Sure(_) | Peer::Above(..) = peer {
            Lane::Normal
        } else {
            Lane::Urgent
        };
        Box::pin(self.node.cluster.call(Target::Mdt(mdt), lane, &Request::Peer(encode(peer).into()))).await
    }

    pub(super) async fn answer_peer(self: &Rc<Self>, peer: Peer) -> Result<Vec<u8>> {
        match peer {
            Peer::Read(item) => item.read(self.tables(), &self.fids).map(ok),
            Peer::Prepare { intent, seen, adds, patience } => {
                self.prepare(intent, (seen, Instant::now() + patience), adds).await.map(ok)
            }
            Peer::Sure(items) => {
                Ok(ok(timeout(LOCK_PATIENCE, self.until_sure(|item| items.contains(item))).await.is_ok()))
            }
            Peer::Resolve { serial, commit } => self.resolve(serial, commit).await.map(ok),
            Peer::Verdict { transaction, intent } => self.verdict(transaction, intent).map(ok),
            Peer::Above(who, step) => self.above(&who, step).await.map(ok),
            Peer::RootDefault => self.versioned_root_default().map(ok),
            Peer::SetRootDefault(version, spec) => {
                self.propose(&Command::RootDefault(version, spec)).await.map(ok)
            }
        }
    }
}
