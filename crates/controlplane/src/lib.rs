//! The control plane: the management server and the metadata server. Neither carries file data.
//!
//! Each is a deterministic state machine under a Raft group (`raft`). For the MDS that machine is
//! `mdt`, and `mds` holds all that is not stored: sessions, leases, and the dealings with the OSTs.

mod mds;
mod mdt;
mod mgs;
mod raft;

pub use mds::Mds;
pub use mgs::Mgs;
