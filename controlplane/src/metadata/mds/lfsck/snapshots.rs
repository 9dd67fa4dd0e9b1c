//! Checks of the rows that snapshots have as they are no longer. The other passes cover all the rest.

use sheen_proto::lfsck::{Damage, Finding, Pass, Step};
use sheen_proto::{Epoch, Fid, Result};
use sheen_volume::Key;

use super::findings::{MAX_FINDINGS, PAGE, Verdict};
use super::rows::check_row;
use crate::metadata::mds::service::Service;
use crate::metadata::mdt::tables::{CONTENTS, INODES, LINKS, LISTING, NAMES};

impl Service {
    /// Whether the snapshot has been taken in full, and not deleted. Nothing in it changes meanwhile, so no check needs locks.
    async fn is_shown(&self, snapshot: Epoch) -> Result<bool> {
        Ok(self.draft(|plan| plan.links(Fid::ROOT.at(snapshot))).await?.0.outcome?.is_some())
    }

    async fn check_saved(&self, snapshot: Epoch, row: &Key) -> Verdict {
        let pass = match row.table() {
            INODES => Pass::Layouts,
            CONTENTS => Pass::Contents,
            NAMES => Pass::Entries,
            LISTING => Pass::Listings,
            LINKS => Pass::Links,
            _ => return Ok(None),
        };
        match self.draft(|plan| check_row(plan, pass, row, snapshot)).await?.0.outcome? {
            None if pass == Pass::Layouts => Ok(self
                .compare_layout(row.fields().fid()?.at(snapshot))
                .await?
                .map(|mismatch| mismatch.finding)),
            found => Ok(found),
        }
    }

    pub(super) async fn check_snapshots(&self, from: &[u8]) -> Result<Step> {
        let mut step = Step::default();
        let mut known = None;
        for (snapshot, row, next) in self.tables().saved_rows(from, PAGE / 4)? {
            let shown = match known {
                Some((asked, shown)) if asked == snapshot => shown,
                _ => known.insert((snapshot, self.is_shown(snapshot).await?)).1,
            };
            let verdict = if shown { self.check_saved(snapshot, &row).await } else { Ok(None) };
            if verdict != Ok(None) && !self.node.cluster.current_map().await.snapshots.is_deleted(snapshot) {
                step.findings.extend(verdict?.map(|Finding { fid, detail, .. }| Finding {
                    damage: Damage::DamagedSnapshot,
                    fid,
                    detail: format!("{detail}; a snapshot cannot be repaired, only deleted"),
                    repaired: false,
                }));
            }
            step.checked += 1;
            step.next = Some(next);
            if step.findings.len() >= MAX_FINDINGS {
                break;
            }
        }
        Ok(step)
    }
}
