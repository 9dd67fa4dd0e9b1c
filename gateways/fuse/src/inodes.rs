//! Inode numbers. A live file's follows from its FID. With a snapshot a FID has too many bits for that, so this process
//! numbers each pair of a snapshot and a sequence when it first meets it.

use std::collections::BTreeMap;

use fuser::{Generation, INodeNo};
use rustix_futex_sync::RwLock;
use sheen_client::Fid;

/// No live file's number has this bit.
const IN_SNAPSHOT: u64 = 1 << 62;

/// A sequence and a snapshot.
type Pair = (u64, u32);

static PAIRS: RwLock<(Vec<Pair>, BTreeMap<Pair, u64>)> = RwLock::new((Vec::new(), BTreeMap::new()));

pub(crate) fn number(fid: Fid) -> INodeNo {
    if fid.ver == 0 {
        return INodeNo(fid.inode_number());
    }
    let pair = (fid.seq, fid.ver);
    let (pairs, places) = &mut *PAIRS.write();
    let place = places.entry(pair).or_insert_with(|| {
        pairs.push(pair);
        pairs.len() as u64 - 1
    });
    INodeNo(IN_SNAPSHOT | *place << 32 | u64::from(fid.oid))
}

/// What the kernel calls the inode in requests and notices.
pub(crate) fn node(fid: Fid) -> INodeNo {
    if fid == crate::subtree::top() { INodeNo::ROOT } else { number(fid) }
}

/// FIDs are never reused. But a file handle may outlive this process, and with it the number of an inode in a snapshot.
pub(crate) fn generation(fid: Fid) -> Generation {
    if fid.ver == 0 || fid == crate::subtree::top() {
        return Generation(0);
    }
    // The kernel keeps 32 bits.
    Generation((fid.seq ^ u64::from(fid.ver).rotate_left(32)).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32)
}

pub(crate) fn fid(INodeNo(number): INodeNo) -> Fid {
    if number == INodeNo::ROOT.0 {
        return crate::subtree::top();
    }
    let live = Fid::from_inode_number(number);
    let place = number.checked_sub(IN_SNAPSHOT).and_then(|rest| usize::try_from(rest >> 32).ok());
    place.and_then(|place| PAIRS.read().0.get(place).copied()).map_or(live, |(seq, ver)| Fid {
        seq,
        ver,
        ..live
    })
}
