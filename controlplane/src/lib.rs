//! The control plane: the management server and the metadata server. Neither carries file data.
//!
//! Each is a deterministic state machine (`mgt`, `mdt`) under a Raft group (`raft`), and a service
//! on its leader (`mgs`, `mds`) that holds all that is not stored, such as sessions and leases.
//! The MDS decides on each change in `plan`, and the MDT only applies its effects.

mod management;
mod metadata;
mod raft;
mod stored_as;

pub use management::mgs::Mgs;
pub use management::recovery::MgtRecovery;
pub use metadata::mds::Mds;
pub use metadata::recovery::MdtRecovery;
