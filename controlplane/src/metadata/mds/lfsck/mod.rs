//! One step of LFSCK.
//!
//! A check is a decision, whose effects are the repair. It is first drafted, with no locks. Only what then looks wrong is
//! decided again under locks on every MDT concerned, so that a change in progress is never taken for damage.

mod inodes;
mod names;
mod objects;
mod snapshots;

use std::rc::Rc;

use futures_util::{StreamExt, stream};
use sheen_proto::inode::{Attr, FileKind};
use sheen_proto::layout::StripeSpec;
use sheen_proto::lfsck::{Damage, Finding, Order, Pass, Step};
use sheen_proto::mds::Name;
use sheen_proto::{Epoch, Error, Fid, Result};
use sheen_volume::Key;

use super::Service;
use super::transactions::Terms;
use crate::metadata::mdt::effects::Effect;
use crate::metadata::mdt::inode::{Body, Directory, Inode, Small};
use crate::metadata::mdt::tables::{CONTENTS, Entry, INODES, LINKS, LISTING, NAMES, name_in};
use crate::metadata::plan::Planner;

/// Rows in a step, and how many of them are looked at at once.
const PAGE: usize = 512;
const AT_ONCE: usize = 32;
/// A step ends once it has this many findings.
const MAX_FINDINGS: usize = 16;
/// The most repairs for one row in one step.
const MAX_REPAIRS: usize = 8;

/// What a check comes to.
type Verdict = Result<Option<Finding>>;

fn found(damage: Damage, fid: Fid, detail: String) -> Verdict {
    Ok(Some(Finding { damage, fid, detail, repaired: false }))
}

/// An inode for what has lost its own. Only root may use it, since nothing says who else may.
fn stand_in(plan: &Planner<'_>, fid: Fid, kind: FileKind) -> Option<Inode> {
    let (mode, body) = match kind {
        FileKind::File => (0o600, Body::Small(Small { spec: StripeSpec::default(), stamp: plan.now })),
        FileKind::Directory => (
            0o700,
            Body::Directory(Directory { last_cursor: later_cursor(plan), ..Directory::under(Fid::ROOT) }),
        ),
        FileKind::Fifo | FileKind::Socket => (0o600, Body::Special),
        FileKind::Symlink | FileKind::CharDevice | FileKind::BlockDevice => return None,
    };
    Some(Inode::new(Attr::new(fid, kind, mode, (0, 0), plan.now), body))
}

/// A cursor above all that a lost directory can have given out.
fn later_cursor(plan: &Planner<'_>) -> u64 {
    plan.now.secs.clamp(1 << 30, (1 << 33) - 1).cast_unsigned() << 14
}

/// The check of the row at `key`, in `snapshot` or with epoch 0 as it is.
fn check_row(plan: &Planner<'_>, pass: Pass, key: &Key, snapshot: Epoch) -> Verdict {
    let mut fields = key.fields();
    let fid = key.fields().fid()?;
    let name_in = |fields| name_in(fields).map(|at| Name { parent: at.parent.at(snapshot), ..at });
    if fid.is_read_only() {
        return Ok(None);
    }
    if pass == Pass::Entries {
        return names::entry(plan, &name_in(fields)?);
    }
    let fid = fields.fid()?.at(snapshot);
    match pass {
        Pass::Listings => names::listed(plan, fid, fields.u64()?),
        Pass::Links => names::link(plan, fid, &name_in(fields)?),
        Pass::Layouts => inodes::small_size(plan, fid),
        Pass::Contents => inodes::contents(plan, fid),
        Pass::Shards => inodes::shards(plan, fid),
        _ => inodes::links(plan, fid),
    }
}

impl Service {
    pub(super) async fn check(self: &Rc<Self>, Order { pass, from, repair }: Order) -> Result<Step> {
        let _one = self.checking.lock().await;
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
                        count =
                            count.saturating_add(is_directory(sheen_proto::decode::<Entry>(row)?.child.kind));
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
