//! Where a file's data is.

use serde::{Deserialize, Serialize};
use sheen_proto::layout::{self, StripeSpec};
use sheen_proto::{Fid, OstIndex, mds};

/// A file's layout: RAID0 over objects on some OSTs.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Layout(pub(crate) layout::Layout);

impl Layout {
    /// The pool that the OSTs were taken from.
    pub fn pool(&self) -> Option<&str> {
        self.0.pool()
    }

    /// Bytes that go to one object before the next.
    pub fn stripe_size(&self) -> u32 {
        self.0.stripe_size()
    }

    /// The number of objects.
    pub fn stripe_count(&self) -> u16 {
        self.0.stripe_count()
    }

    /// The OST of each stripe.
    pub fn osts(&self) -> &[OstIndex] {
        self.0.osts()
    }

    /// The OST and the object of `stripe`, which must be below the count.
    pub fn object(&self, stripe: u16) -> (OstIndex, Fid) {
        self.0.object(stripe)
    }
}

/// How a file is striped, or how a directory's new files will be.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Striping {
    /// A file's layout.
    File(Layout),
    /// A file that lives in its inode, and the layout that it will ask for when it leaves that.
    Small(StripeSpec),
    /// A directory's default, completed from the root's.
    Directory(StripeSpec),
}

impl From<mds::Striping> for Striping {
    fn from(sent: mds::Striping) -> Self {
        match sent {
            mds::Striping::File(layout) => Self::File(Layout(layout)),
            mds::Striping::Small(spec) => Self::Small(spec),
            mds::Striping::Directory(spec) => Self::Directory(spec),
        }
    }
}
