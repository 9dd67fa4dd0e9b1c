//! What differs between two snapshots.

use serde::{Deserialize, Serialize};

use crate::inode::Child;
use crate::mds::Name;
use crate::{Epoch, Fid};

/// Which of an MDT's differences are asked for.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Between {
    /// The earlier snapshot.
    pub old: Epoch,
    /// The later one.
    pub new: Epoch,
    /// Empty, or the last page's [`Page::next`].
    pub from: Vec<u8>,
}

/// One difference. Its FIDs are the live ones.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[expect(missing_docs, reason = "each variant explains its fields")]
pub enum Difference {
    /// What the name `at` stands for in each snapshot.
    Entry { at: Name, old: Option<Child>, new: Option<Child> },
    /// An inode of both snapshots has other attributes or data, or is being written in the later one. It comes with its
    /// `name` there, if it has just one.
    Inode { fid: Fid, name: Option<Name> },
}

/// Some differences, which may repeat earlier ones. It fits in 64 KiB.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Page {
    /// In no order.
    pub differences: Vec<Difference>,
    /// Where the next page starts, unless this is the last.
    pub next: Option<Vec<u8>>,
}
