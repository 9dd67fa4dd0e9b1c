//! What programs are given in place of the types that are sent, so that the protocol can change under them.

mod attr;
mod layout;

pub use attr::{Attr, DirEntry, SetAttr};
pub use layout::{Layout, Striping};
