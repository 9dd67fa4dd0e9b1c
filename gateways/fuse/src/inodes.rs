//! Inode numbers. A live file's follows from its FID. With a snapshot, or for a [copy](crate::dentries) of a directory, that would
//! take too many bits. So this process numbers each such series when it first meets it.

use std::collections::BTreeMap;

use fuser::{Generation, INodeNo};
use rustix_futex_sync::RwLock;
use sheen_client::Fid;

/// No live file's number has this bit.
const IN_SERIES: u64 = 1 << 62;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Series {
    seq: u64,
    ver: u32,
    copy: u32,
}

static SERIES: RwLock<(Vec<Series>, BTreeMap<Series, u64>)> = RwLock::new((Vec::new(), BTreeMap::new()));

pub(crate) fn number(fid: Fid) -> INodeNo {
    if fid.ver == 0 { INodeNo(fid.inode_number()) } else { copy(fid, 0) }
}

/// A further node for an inode, from `serial` 1 on.
pub(crate) fn copy(fid: Fid, serial: u32) -> INodeNo {
    let series = Series { seq: fid.seq, ver: fid.ver, copy: serial };
    let (all, places) = &mut *SERIES.write();
    let place = places.entry(series).or_insert_with(|| {
        all.push(series);
        all.len() as u64 - 1
    });
    INodeNo(IN_SERIES | *place << 32 | u64::from(fid.oid))
}

/// What the kernel calls the inode in requests and notices.
pub(crate) fn node(fid: Fid) -> INodeNo {
    if fid == crate::subtree::top() { INodeNo::ROOT } else { number(fid) }
}

/// FIDs are never reused. But a file handle may outlive this process, and with it the number of a series.
pub(crate) fn generation(node: INodeNo) -> Generation {
    if node.0 < IN_SERIES {
        return Generation(0);
    }
    let Fid { seq, ver, .. } = fid(node);
    // The kernel keeps 32 bits.
    Generation((seq ^ u64::from(ver).rotate_left(32)).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32)
}

pub(crate) fn fid(INodeNo(number): INodeNo) -> Fid {
    if number == INodeNo::ROOT.0 {
        return crate::subtree::top();
    }
    let live = Fid::from_inode_number(number);
    let place = number.checked_sub(IN_SERIES).and_then(|rest| usize::try_from(rest >> 32).ok());
    let series = place.and_then(|place| SERIES.read().0.get(place).copied());
    series.map_or(live, |Series { seq, ver, .. }| Fid { seq, ver, ..live })
}
