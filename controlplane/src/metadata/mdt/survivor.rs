//! What changes in the rows of a member that goes on alone. It may lack changes that the OSTs have seen.

use std::ops::{Range, RangeInclusive};

use serde::{Deserialize, Serialize};
use sheen_proto::map::ClusterMap;
use sheen_proto::recovery::Missed;
use sheen_proto::{Epoch, Fid, Result, Target};
use sheen_volume::{Key, Stored};

use super::rows::{MissedRow, SessionRow};
use super::tables::{DOUBTS, SESSIONS, Tables, missed_of};
use crate::raft::Rows;

/// It has not seen the FIDs and the incarnations that the others have given out, but those are within this many
/// sequences and starts.
const SEQUENCE_MARGIN: u64 = 16;
const INCARNATION_MARGIN: u64 = 4096;

/// The files whose inodes may not describe their objects.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Doubts {
    /// The live ones are those below this FID, until all have been compared with their objects.
    pub(crate) files_below: Option<Fid>,
    /// These snapshots were taken without it.
    pub(crate) snapshots: Vec<RangeInclusive<Epoch>>,
    /// The lost members may have given out these FIDs, so the count of inodes lacks them.
    pub(super) skipped: Vec<Range<Fid>>,
}

impl Stored for Doubts {}

pub(crate) fn doubts(rows: &Rows) -> Result<Doubts> {
    Ok(rows.get(&Key::new(DOUBTS))?.unwrap_or_default())
}

/// A snapshot that was begun by `epoch` holds inodes from before they were corrected.
pub(super) fn end_doubt(rows: &Rows, epoch: Epoch) -> Result<()> {
    let mut doubts = Doubts { files_below: None, ..doubts(rows)? };
    if let Some(missed) = doubts.snapshots.last_mut() {
        *missed = *missed.start()..=epoch.max(*missed.end());
    }
    rows.put(Key::new(DOUBTS), &doubts);
    Ok(())
}

/// No FID is given out twice, and no client keeps what it has open.
pub(crate) fn go_on_alone(rows: &Rows, map: &ClusterMap) -> Result<()> {
    let tables = Tables(rows);
    for (key, ()) in rows.scan(Key::new(SESSIONS).and_extensions(), usize::MAX)? {
        rows.put(key, &SessionRow::EVICTED);
    }
    // It does not know all that was written while these had stale replicas.
    for ost in map.osts().filter(|ost| map.targets[&Target::Ost(*ost)].has_stale()) {
        let missed = Missed { file: Fid::ROOT, written: map.version, destroyed: 0 };
        rows.put(missed_of(ost).fid(Missed::EVERY_OBJECT), &MissedRow(missed));
    }
    let skipped = tables.count(|counters| {
        let first = counters.next_file;
        counters.incarnation += INCARNATION_MARGIN;
        for next in [&mut counters.next_file, &mut counters.next_object] {
            *next = Fid { seq: next.seq + SEQUENCE_MARGIN, oid: 1, ver: 0 };
        }
        first..counters.next_file
    })?;
    let mut doubts = doubts(rows)?;
    doubts.snapshots.push(Epoch(tables.clock()?.epoch.0.saturating_add(1))..=map.snapshots.epoch);
    doubts.files_below = Some(skipped.end);
    doubts.skipped.push(skipped);
    rows.put(Key::new(DOUBTS), &doubts);
    Ok(())
}
