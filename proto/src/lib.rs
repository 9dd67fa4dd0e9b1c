//! What Sheen's parts say to each other: identifiers, layouts, the cluster map and the messages.
//! Nothing here does I/O.
//!
//! Messages are `postcard`, so the order of fields and variants is the wire format. Types that a
//! target stores are part of the disk format too. See `docs/internals/formats.md`.

pub mod acl;
pub mod activity;
mod call;
pub mod capability;
pub mod checksum_block;
pub mod copy;
pub mod diff;
mod error;
mod fid;
pub mod find;
mod ids;
pub mod inode;
pub mod key;
pub mod layout;
pub mod lfsck;
pub mod loan;
pub mod lock;
pub mod map;
pub mod mds;
pub mod mgs;
pub mod oss;
pub mod pool;
pub mod recovery;
pub mod replica;
pub mod rules;
pub mod scrub;
pub mod shards;
pub mod small;
pub mod snapshot;
pub mod status;
pub mod view;
pub mod xattr;

pub use call::{Call, Carrier};
pub use error::{Error, Result};
pub use fid::{Fid, FidSequences};
pub use ids::{Epoch, MdtIndex, OstIndex, ReplicaIndex, RequestId, SessionId, Target, Timestamp};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// What every request carries.
#[derive(Debug, Serialize, Deserialize)]
pub struct Envelope<R> {
    /// The sender's snapshot epoch.
    pub epoch: snapshot::Proven,
    /// The target that the sender means. An address may outlive the server that had it.
    pub target: Target,
    /// Which kind of request follows.
    pub addressee: Addressee,
    /// Whom it is charged to.
    pub sender: activity::Sender,
    /// The request itself. Its answer is a [`Result`] of its [`Call::Reply`].
    pub request: R,
}

/// Who is to answer a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Addressee {
    /// The target as a whole: a request of [`mgs`], [`mds`] or [`oss`].
    Target,
    /// The one device that this server has of it: a [`replica::Request`].
    Replica,
}

/// Encodes a message or a stored value.
pub fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_extend(value, Vec::with_capacity(encoded_len(value))).expect("plain data always encodes")
}

/// How many bytes [`encode`] would make.
pub fn encoded_len(value: &impl Serialize) -> usize {
    postcard::serialize_with_flavor(value, postcard::ser_flavors::Size::default())
        .expect("plain data always encodes")
}

/// Decodes what [`encode`] made.
pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    postcard::from_bytes(bytes).map_err(|error| Error::Io(format!("undecodable bytes: {error}")))
}
