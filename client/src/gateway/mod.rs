//! For a program that serves other programs: the mount, the NFS server and the Python package.
//!
//! Each trait adds calls to one of the library's types. Unlike the rest of the library, this module may change in any release.

mod client;
pub mod fork;
mod lending;
mod namespace;
pub mod posix;
mod values;

pub use client::ClientExt;
pub use lending::{LendingExt, Withheld};
pub use namespace::NamespaceExt;
pub use sheen_proto::inode::Credentials;
pub use sheen_proto::layout::StripeRules;
pub use values::{AttrExt, BufferExt, ConfigExt, LayoutExt, OpenOptionsExt, SetAttrExt};

pub use crate::file::gateway::{FileExt, PagesExt};
pub use crate::kernel::Kernel;
pub use crate::meters::Meters;
pub use crate::mount_point::{CONFIG_XATTR, FID_XATTR, MountPoint};
