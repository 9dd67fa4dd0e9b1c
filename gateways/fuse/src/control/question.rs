//! Questions about the whole file system.

use serde::{Deserialize, Serialize};
use sheen_client::admin::{HardLink, Route};
use sheen_client::{Attr, Fid, MdtIndex, Result, Target};
use sheen_proto::mds::{self, Name};
use sheen_proto::snapshot::{self, Snapshot};
use sheen_proto::{Epoch, ReplicaIndex, diff, lfsck, requests, scrub, status};

use super::Order;

/// A health or else its error, and the route to where that came from.
pub type Heard = (Result<status::Health>, Route);

requests! {
    /// One of them. A failure at a server is part of the reply, since an errno could not name its cause.
    #[derive(Clone, Serialize, Deserialize)]
    pub enum Question {
        /// Lists the targets.
        Targets -> sheen_client::Targets;
        /// Asks a target's head or leader how it is.
        Health { target: Target } -> Heard;
        /// Asks each of its replicas.
        Replicas { target: Target } -> Vec<(ReplicaIndex, Heard)>;
        /// Asks for the schedule of scrubs.
        Schedule -> Result<scrub::Schedule>;
        /// Asks for the root's attributes.
        Root -> Result<Attr>;
        /// Lists some snapshots that are newer than this one.
        Snapshots { after: Epoch } -> Result<Vec<Snapshot>>;
        /// Asks for the bytes that each snapshot holds, and how many targets that leaves out.
        Retained -> (snapshot::Retained, usize);
        /// Asks for the schedule of snapshots.
        Retention -> Result<Option<snapshot::Retention>>;
        /// Asks for the bytes that the client holds in write-behind.
        Dirty -> u64;
        /// Asks which OSTs can take new files.
        Usable -> sheen_client::Usable;
        /// Takes one step of a scrub. It is for root and the mount's owner, as are those below.
        Scrub { target: Target, from: Option<scrub::Cursor> } -> scrub::Step;
        /// Lists the next of an inode's hard links.
        HardLinks { fid: Fid, after: Option<Name> } -> Result<Vec<HardLink>>;
        /// Takes one step of LFSCK.
        Check { mdt: MdtIndex, order: lfsck::Order } -> Result<lfsck::Step>;
        /// Reads part of an inode's linkEA.
        Links { fid: Fid, after: Option<Name> } -> Result<mds::Links>;
        /// Lists some of what differs between two snapshots.
        Diff { mdt: MdtIndex, range: diff::Between } -> Result<diff::Page>;
        /// Lists the subdirectories, and the files with several names, after `cursor` in one shard of a directory.
        Shared { directory: Fid, shard: u16, cursor: u64 } -> Result<super::Shared>;
        /// Has the MGS carry out an order.
        Give { order: Order } -> Result<()>;
    }
}
