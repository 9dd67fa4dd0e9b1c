//! Which check each row of a pass gets.

use sheen_proto::Epoch;
use sheen_proto::lfsck::Pass;
use sheen_proto::mds::Name;
use sheen_volume::Key;

use super::findings::Verdict;
use super::inodes::{contents, links, shards, small_size};
use super::names::{entry, link, listed};
use crate::metadata::mdt::tables::name_in;
use crate::metadata::plan::Planner;

/// The check of the row at `key`, in `snapshot` or with epoch 0 as it is.
pub(super) fn check_row(plan: &Planner<'_>, pass: Pass, key: &Key, snapshot: Epoch) -> Verdict {
    let mut fields = key.fields();
    let fid = key.fields().fid()?;
    let name_in = |fields| name_in(fields).map(|at| Name { parent: at.parent.at(snapshot), ..at });
    if fid.is_read_only() {
        return Ok(None);
    }
    if pass == Pass::Entries {
        return entry(plan, &name_in(fields)?);
    }
    let fid = fields.fid()?.at(snapshot);
    match pass {
        Pass::Listings => listed(plan, fid, fields.u64()?),
        Pass::Links => link(plan, fid, &name_in(fields)?),
        Pass::Layouts => small_size(plan, fid),
        Pass::Contents => contents(plan, fid),
        Pass::Shards => shards(plan, fid),
        _ => links(plan, fid),
    }
}
