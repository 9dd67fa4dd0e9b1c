//! What Sheen's parts say to each other: identifiers, layouts, the cluster map and the messages.
//! Nothing here does I/O.
//!
//! Messages are `postcard`, so the order of fields and variants is the wire format. Types that a
//! target stores are part of the disk format too. See `docs/format.md`.

pub mod acl;
pub mod capability;
pub mod cell;
mod error;
mod fid;
mod ids;
pub mod inode;
pub mod layout;
pub mod lock;
pub mod map;
pub mod mds;
pub mod mgs;
pub mod oss;
pub mod status;
pub mod view;
pub mod xattr;

pub use error::{Error, Result};
pub use fid::Fid;
pub use ids::{Epoch, MdtIndex, OstIndex, RequestId, SessionId, Target, Timestamp};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// What every request carries.
#[derive(Debug, Serialize, Deserialize)]
pub struct Envelope<R> {
    /// The sender's snapshot epoch.
    pub epoch: Epoch,
    /// The target that the sender means. An address may outlive the server that had it.
    pub target: Target,
    /// The request itself. Its answer is a [`Result`] of the type that its documentation names.
    pub request: R,
}

/// Encodes a message or a stored value.
pub fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(value).expect("plain data always encodes")
}

/// Decodes what [`encode`] made.
pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    postcard::from_bytes(bytes).map_err(|error| Error::Io(format!("undecodable bytes: {error}")))
}
