//! What `find`, `du`, `cp` and `rm` ask the MDTs about a directory.

use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

use crate::copy::Original;
use crate::inode::{Attr, Child, FileKind};
use crate::layout::Layout;
use crate::{MdtIndex, OstIndex};

/// Something that is true of a file or not.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[expect(missing_docs, reason = "these are the options of `lfs find`")]
pub enum Test {
    /// A shell pattern.
    Name(Vec<u8>),
    Kind(FileKind),
    Size(RangeInclusive<u64>),
    /// In seconds since 1970.
    Modified(RangeInclusive<i64>),
    Uid(RangeInclusive<u64>),
    Gid(RangeInclusive<u64>),
    Mdt(Vec<MdtIndex>),
    Ost(Vec<OstIndex>),
    Pool(String),
    /// A file in its inode has no stripes, and they have the size 0.
    StripeCount(RangeInclusive<u64>),
    StripeSize(RangeInclusive<u64>),
}

/// Tests, each with the outcome that it must have.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Filter(pub Vec<(Test, bool)>);

/// An entry that passes a filter, may pass it, or is a directory.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Hit {
    /// Its name.
    pub name: Vec<u8>,
    /// What that stands for.
    pub child: Child,
    /// `None` if the name passes, and the MDT cannot judge the inode alone.
    pub passes: Option<bool>,
    /// Its attributes, if they were asked for and the MDT has them whole.
    pub attr: Option<Attr>,
    /// The rest, if the contents were asked for, and it is readable and small enough.
    pub original: Option<Original>,
}

/// What a filter left of part of a shard. It fits in 64 KiB.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Sifted {
    /// In the order of a listing.
    pub hits: Vec<Hit>,
    /// The cursor to go on from, unless the shard is done.
    pub next: Option<u64>,
    /// The highest cursor that the shard has given out.
    pub newest: u64,
}

impl Filter {
    /// Whether an entry passes the tests that need no inode. `fits` takes a pattern and a name.
    pub fn passes_entry(&self, name: &[u8], child: Child, fits: impl Fn(&[u8], &[u8]) -> bool) -> bool {
        self.0.iter().all(|(test, wanted)| match test {
            Test::Name(pattern) => fits(pattern, name) == *wanted,
            Test::Kind(kind) => (child.kind == *kind) == *wanted,
            Test::Mdt(mdts) => mdts.contains(&child.fid.mdt()) == *wanted,
            _ => true,
        })
    }

    /// Whether there are other tests.
    pub fn needs_inode(&self) -> bool {
        self.0.iter().any(|(test, _)| !matches!(test, Test::Name(_) | Test::Kind(_) | Test::Mdt(_)))
    }

    /// Whether an inode passes those. Only a regular file passes a test of its layout, negated or not.
    pub fn passes_inode(&self, attr: &Attr, layout: Option<&Layout>) -> bool {
        let (osts, size) = layout.map_or((&[][..], 0), |layout| (layout.osts(), layout.stripe_size()));
        self.0.iter().all(|(test, wanted)| {
            let outcome = match test {
                Test::Name(_) | Test::Kind(_) | Test::Mdt(_) => return true,
                Test::Size(sizes) => sizes.contains(&attr.size),
                Test::Modified(times) => times.contains(&attr.mtime.secs),
                Test::Uid(uid) => uid.contains(&attr.uid.into()),
                Test::Gid(gid) => gid.contains(&attr.gid.into()),
                _ if attr.kind != FileKind::File => return false,
                Test::Ost(any) => osts.iter().any(|ost| any.contains(ost)),
                Test::Pool(pool) => layout.and_then(Layout::pool).unwrap_or_default() == pool,
                Test::StripeCount(counts) => counts.contains(&(osts.len() as u64)),
                Test::StripeSize(sizes) => sizes.contains(&size.into()),
            };
            outcome == *wanted
        })
    }
}
