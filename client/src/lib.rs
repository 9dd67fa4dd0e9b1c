//! The client of the Sheen parallel file system.
//!
//! A [`Client`] asks the metadata server about names, and moves file data straight to and from the
//! object servers, all the stripes of a call at once. Under a lease it reads ahead and writes
//! behind. It needs a tokio runtime, and neither FUSE nor io_uring.
//!
//! ```no_run
#![doc = include_str!("../examples/striped.rs")]
//! ```

pub mod admin;
mod base;
mod batches;
mod buffer;
mod cache;
mod client;
mod config;
mod contention;
mod file;
mod file_changes;
pub mod gateway;
mod kernel;
mod listing;
mod loans;
mod log;
mod lookup;
mod meters;
mod mount_point;
mod namespace;
mod open;
mod options;
mod ost_account;
mod path_names;
mod paths;
mod prefetch;
mod progress;
mod public;
mod reads;
mod recalls;
mod session;
mod session_file;
mod shard_lists;
mod shards;
mod space;
mod writes;

pub use base::BUFFER_BYTES;
pub use buffer::Buffer;
pub use bytes::Bytes;
pub use client::{Client, Targets};
pub use config::Config;
pub use file::{AppendTurn, File};
pub use listing::ReadDir;
pub use namespace::Namespace;
pub use options::OpenOptions;
pub use progress::Progress;
pub use public::{Attr, DirEntry, Layout, SetAttr, Striping};
pub use reads::{Got, Portion};
pub use sheen_proto::inode::{FileKind, RenameMode, SetTime};
pub use sheen_proto::key::Rank;
pub use sheen_proto::layout::{StripeCount, StripeSpec};
pub use sheen_proto::lock::{Lock, LockMode, LockOwner};
pub use sheen_proto::mds::Node;
pub use sheen_proto::oss::Seek;
pub use sheen_proto::pool::Pools;
pub use sheen_proto::shards::{ShardSpec, Sharding};
pub use sheen_proto::status::{Condition, Health, Role};
pub use sheen_proto::xattr::XattrMode;
pub use sheen_proto::{Epoch, Error, Fid, MdtIndex, OstIndex, ReplicaIndex, Result, Target, Timestamp};
pub use space::{Space, Usable};
