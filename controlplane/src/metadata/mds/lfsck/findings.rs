//! What all checks share: the size of a step, their verdict, and stand-ins for lost inodes.

use sheen_proto::inode::{Attr, FileKind};
use sheen_proto::layout::StripeSpec;
use sheen_proto::lfsck::{Damage, Finding};
use sheen_proto::{Fid, Result};

use crate::metadata::mdt::inode::{Body, Directory, Inode, Small};
use crate::metadata::plan::Planner;

/// Rows in a step.
pub(super) const PAGE: usize = 512;
/// A step ends once it has this many findings.
pub(super) const MAX_FINDINGS: usize = 16;

/// What a check comes to.
pub(super) type Verdict = Result<Option<Finding>>;

pub(super) fn found(damage: Damage, fid: Fid, detail: String) -> Verdict {
    Ok(Some(Finding { damage, fid, detail, repaired: false }))
}

/// An inode for what has lost its own. Only root may use it, since nothing says who else may.
pub(super) fn stand_in(plan: &Planner<'_>, fid: Fid, kind: FileKind) -> Option<Inode> {
    let (mode, body) = match kind {
        FileKind::File => (0o600, Body::Small(Small { spec: StripeSpec::default(), stamp: plan.now })),
        FileKind::Directory => (
            0o700,
            Body::Directory(Directory { last_cursor: later_cursor(plan), ..Directory::under(Fid::ROOT) }),
        ),
        FileKind::Fifo | FileKind::Socket => (0o600, Body::Special),
        FileKind::Symlink | FileKind::CharDevice | FileKind::BlockDevice => return None,
    };
    Some(Inode::new(Attr::new(fid, kind, mode, 0, 0, plan.now), body))
}

/// A cursor above all that a lost directory can have given out.
pub(super) fn later_cursor(plan: &Planner<'_>) -> u64 {
    plan.now.secs.clamp(1 << 30, (1 << 33) - 1).cast_unsigned() << 14
}
