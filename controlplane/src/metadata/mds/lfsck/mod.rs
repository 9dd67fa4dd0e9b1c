//! One step of LFSCK.
//!
//! A check is a decision, whose effects are the repair. It is first drafted, with no locks. Only what then looks wrong is
//! decided again under locks on every MDT concerned, so that a change in progress is never taken for damage.

mod findings;
mod inodes;
mod names;
mod objects;
mod rows;
mod snapshots;

use std::rc::Rc;

use futures_util::{StreamExt, stream};
use sheen_proto::inode::FileKind;
use sheen_proto::lfsck::{Damage, Finding, Order, Pass, Step};
use sheen_proto::{Epoch, Error, Fid, Result};
use sheen_volume::Key;

use self::findings::{MAX_FINDINGS, PAGE, Verdict};
use self::rows::check_row;
use crate::metadata::mds::service::Service;
use crate::metadata::mds::transactions::coordinator::Terms;
use crate::metadata::mdt::effects::Effect;
use crate::metadata::mdt::rows::Entry;
use crate::metadata::mdt::tables::{CONTENTS, INODES, LINKS, LISTING, NAMES};
use crate::metadata::plan::Planner;

/// How many rows are looked at at once.
const AT_ONCE: usize = 32;
/// The most repairs for one row in one step.
const MAX_REPAIRS: usize = 8;

impl Service {
    pub(super) async fn check(self: &Rc<Self>, Order { pass, from, repair }: Order) -> Result<Step> {
        let _one = self.busy.checking.lock().await;
        self.after_grace().await;
        let table = match pass {
            Pass::Objects => return self.check_objects(&from, repair).await,
            Pass::Snapshots => return self.check_snapshots(&from).await,
            Pass::Layouts | Pass::Shards | Pass::Counts => INODES,
            Pass::Contents => CONTENTS,
            Pass::Entries => NAMES,
            Pass::Listings => LISTING,
            Pass::Links => LINKS,
        };
        // Whatever reads small files' data takes fewer rows, to hold up other requests no longer.
        let limit = if matches!(pass, Pass::Layouts | Pass::Contents) { PAGE / 4 } else { PAGE };
        let range = Key::new(table).bytes(&from)..Key::new(table).and_extensions().end;
        let keys: Vec<_> =
            self.tables().0.scan::<()>(range, limit)?.into_iter().map(|(key, ())| key).collect();
        let screen = async |key| self.is_suspect(pass, key).await;
        let suspects: Vec<_> = stream::iter(&keys).map(screen).buffered(AT_ONCE).collect().await;
        let mut step = Step::default();
        for (key, suspect) in keys.iter().zip(suspects) {
            let suspect = suspect?;
            let fid = key.fields().fid()?;
            if suspect {
                self.examine(repair, |plan| check_row(plan, pass, key, Epoch(0)), &mut step.findings).await?;
            }
            match pass {
                Pass::Layouts if suspect => step.findings.extend(self.check_layout(fid, repair).await?),
                Pass::Counts => step.findings.extend(self.check_subdirectories(fid, repair).await?),
                _ => {}
            }
            step.checked += 1;
            if step.checked == limit as u64 || step.findings.len() >= MAX_FINDINGS {
                step.next = Some([key.suffix(), &[0]].concat());
                break;
            }
        }
        Ok(step)
    }

    async fn is_suspect(&self, pass: Pass, key: &Key) -> Result<bool> {
        if !matches!(self.draft(|plan| check_row(plan, pass, key, Epoch(0))).await?.0.outcome, Ok(None)) {
            return Ok(true);
        }
        Ok(pass == Pass::Layouts && self.compare_layout(key.fields().fid()?).await?.is_some())
    }

    /// Runs `check` under locks and, with `repair`, until it is content.
    async fn examine(
        self: &Rc<Self>,
        repair: bool,
        check: impl Fn(&Planner<'_>) -> Verdict,
        findings: &mut Vec<Finding>,
    ) -> Result<()> {
        let first = findings.len();
        loop {
            let held = self.hold(Terms { silent: !repair, ..Terms::default() }, &check).await?;
            let Some(finding) = held.outcome.clone()? else { return Ok(()) };
            if let Some(again) = findings[first..].iter_mut().find(|earlier| earlier.detail == finding.detail)
            {
                again.repaired = false;
                return Ok(());
            }
            let repaired = repair && findings.len() < first + MAX_REPAIRS;
            findings.push(Finding { repaired, ..finding });
            if !repaired {
                return Ok(());
            }
            held.commit(None).await??;
        }
    }

    /// A directory may be of any size, so this counts in rows that are frozen, and not under locks.
    async fn check_subdirectories(self: &Rc<Self>, fid: Fid, repair: bool) -> Verdict {
        let Some(inode) = self.tables().find(fid)?.filter(|inode| inode.directory().is_ok()) else {
            return Ok(None);
        };
        let all = Key::new(NAMES).fid(fid).and_extensions();
        let is_directory = |kind| u32::from(kind == FileKind::Directory);
        let few = self.tables().0.scan::<Entry>(all.clone(), 8 * PAGE)?;
        let subdirectories = if few.len() < 8 * PAGE {
            few.iter().map(|(_, entry)| is_directory(entry.child.kind)).sum()
        } else {
            let frozen = self.tables().0.freeze()?;
            let count = move || {
                let mut count = 0u32;
                let mut next = Some(all.start);
                while let Some(from) = next.take().filter(|from| *from < all.end) {
                    let rows;
                    (rows, next) = frozen.page(from, 1 << 20)?;
                    for (_, row) in rows.iter().take_while(|(key, _)| *key < all.end) {
                        count = count.saturating_add(is_directory(
                            sheen_volume::stored::decode::<Entry>(row)?.child.kind,
                        ));
                    }
                }
                Result::<_, Error>::Ok(count)
            };
            self.node.env.blocking(count).await?
        };
        let stored = inode.attr.nlink;
        let counted = subdirectories.saturating_add(2);
        if stored == counted {
            return Ok(None);
        }
        if repair {
            // Later changes have moved both numbers alike.
            let by = i64::from(counted) - i64::from(stored);
            let recount = |plan: &Planner<'_>| {
                Ok(plan.find(fid)?.map(|_| plan.add(Effect::Count { fid, by, lingers: false })))
            };
            self.hold(Terms::default(), recount).await?.commit(None).await??;
        }
        Ok(Some(Finding {
            damage: Damage::WrongCount,
            fid,
            detail: format!("its link count is {stored}, and should be {counted}"),
            repaired: repair,
        }))
    }
}
