//! Checks of layouts against objects, in both directions. Every repair ends in a truncate to the file's whole size,
//! which makes each object, and labels it, and cuts nothing.

use std::ops::Range;
use std::rc::Rc;

use futures_util::future::try_join_all;
use sheen_lnet::Lane;
use sheen_proto::inode::FileKind;
use sheen_proto::layout::Layout;
use sheen_proto::lfsck::{Damage, Finding, Step};
use sheen_proto::mds::Lease;
use sheen_proto::oss::{List, Object, ObjectListing, ObjectStat, Parent};
use sheen_proto::{Error, Fid, FidSequences, MdtIndex, OstIndex, Result, Target, decode, encode};
use sheen_volume::Key;

use super::findings::{MAX_FINDINGS, PAGE, Verdict, found, stand_in};
use crate::metadata::mds::service::Service;
use crate::metadata::mds::transactions::coordinator::Terms;
use crate::metadata::mdt::effects::Effect;
use crate::metadata::mdt::inode::{Body, File, WriteState};
use crate::metadata::mdt::rows::Spare;
use crate::metadata::mdt::tables::SPARES;
use crate::metadata::plan::{Item, Planner};

/// What is wrong with a file's objects.
pub(super) struct Mismatch {
    pub(super) finding: Finding,
    /// The size and the generation that a truncate would mend it with.
    remedy: Option<(u64, u32)>,
}

fn alone(object: Fid) -> Range<Fid> {
    object..Fid { ver: object.ver.saturating_add(1), ..object }
}

fn names(layout: &Layout, ost: OstIndex, object: Fid) -> bool {
    let stripe = object.oid.checked_sub(layout.object(0).1.oid).and_then(|stripe| u16::try_from(stripe).ok());
    stripe.is_some_and(|stripe| stripe < layout.stripe_count() && layout.object(stripe) == (ost, object))
}

/// The size that `objects` give their file, and a generation that none of them has had.
fn summary(layout: &Layout, objects: &[Option<Object>]) -> (u64, u32) {
    let stats: Vec<_> =
        objects.iter().map(|object| object.map(|object| object.stat).unwrap_or_default()).collect();
    let newest = objects.iter().flatten().map(|object| object.generation).fold(layout.generation(), u32::max);
    (ObjectStat::of_file(layout, &stats).size, newest.saturating_add(1))
}

impl Service {
    async fn object_listing(
        &self,
        ost: OstIndex,
        objects: Range<Fid>,
        limit: usize,
    ) -> Result<ObjectListing> {
        let request = List { objects, limit: limit.try_into().unwrap_or(u16::MAX) };
        self.node.cluster.call(Target::Ost(ost), Lane::Normal, &request).await
    }

    /// For each stripe, what its OST has of the object.
    pub(in crate::metadata::mds) async fn list_objects(&self, layout: &Layout) -> Result<Vec<ObjectListing>> {
        let ask = |stripe| self.object_listing(layout.object(stripe).0, alone(layout.object(stripe).1), 1);
        try_join_all((0..layout.stripe_count()).map(ask)).await
    }

    /// Whether the file that an object is labelled with has it, or may be about to.
    fn is_claimed(&self, ost: OstIndex, object: &Object) -> Result<bool> {
        if self
            .tables()
            .find(object.parent.file)?
            .is_some_and(|inode| inode.layout().is_some_and(|layout| names(layout, ost, object.fid)))
        {
            return Ok(true);
        }
        let spares = self.tables().0.scan::<Spare>(Key::new(SPARES).and_extensions(), usize::MAX)?;
        Ok(spares.iter().any(|(_, spare)| names(&spare.layout, ost, object.fid)))
    }

    /// The result is certain only if the caller has the file's lock.
    pub(super) async fn compare_layout(&self, fid: Fid) -> Result<Option<Mismatch>> {
        let Some(inode) = self.tables().find(fid)? else { return Ok(None) };
        let Body::File(File { layout, write_state, has_objects: true, made, .. }) = &inode.body else {
            return Ok(None);
        };
        let answers = self.list_objects(layout).await?;
        // The objects of a file that has lost its last name may be going.
        if self.tables().find(fid)?.is_none_or(|inode| inode.attr.nlink == 0) {
            return Ok(None);
        }
        let objects: Vec<_> =
            answers.iter().map(|object_listing| object_listing.objects.first().copied()).collect();
        let (size, generation) = summary(layout, &objects);
        let mismatch = |damage, detail, mendable: bool| {
            let remedy = (mendable && *write_state == WriteState::Clear)
                .then_some((size.max(inode.attr.size), generation));
            Ok(Some(Mismatch { finding: Finding { damage, fid, detail, repaired: false }, remedy }))
        };
        for (stripe, object) in (0..).zip(&objects) {
            let ost = layout.object(stripe).0;
            let place = format!("stripe {stripe} on {}", Target::Ost(layout.object(stripe).0));
            match object {
                Some(object) if object.parent != layout.parent(fid, stripe) => {
                    let disputed = object.parent.file != fid
                        && (object.parent.file.mdt() != fid.mdt() || self.is_claimed(ost, object)?);
                    return mismatch(
                        Damage::MislabelledObject,
                        format!("its {place} is labelled as part of {}", object.parent.file),
                        !disputed,
                    );
                }
                _ if answers[usize::from(stripe)].lost => {
                    return mismatch(
                        Damage::MissingObject,
                        format!(
                            "its {place} was lost with an earlier device, or lacks writes that were; delete the file, and restore it"
                        ),
                        false,
                    );
                }
                _ => {}
            }
        }
        if let Some(stripe) =
            (0..*made).find(|stripe| objects.get(usize::from(*stripe)).is_some_and(Option::is_none))
        {
            let ost = Target::Ost(layout.object(stripe).0);
            return mismatch(
                Damage::MissingObject,
                format!("its stripe {stripe} on {ost} is gone; delete the file, and restore it"),
                false,
            );
        }
        match write_state {
            WriteState::Clear if size != inode.attr.size => mismatch(
                Damage::WrongSize,
                format!("its size is {}, and that of its objects {size}", inode.attr.size),
                true,
            ),
            _ => Ok(None),
        }
    }

    pub(super) async fn check_layout(self: &Rc<Self>, fid: Fid, repair: bool) -> Verdict {
        let locked = match self.lock(fid).await {
            Err(Error::Stale) => return Ok(None),
            locked => locked?,
        };
        let Some(Mismatch { mut finding, remedy }) = self.compare_layout(fid).await? else { return Ok(None) };
        if let Some((size, generation)) = remedy.filter(|_| repair) {
            let holders = self.leases.borrow().holders(fid, |lease| lease != Lease::None);
            self.recall(&locked, holders).await;
            let truncate = |plan: &Planner<'_>| {
                let mut inode = plan.inode(fid)?;
                let file = inode.file()?;
                file.write_state = WriteState::Truncating;
                file.layout = file.layout.clone().in_generation(generation);
                inode.attr.size = size;
                plan.rewrite(inode);
                Ok(())
            };
            self.hold(Terms::default(), truncate).await?.commit(None).await??;
            self.finish_truncate(&locked).await?;
            finding.repaired = self.compare_layout(fid).await?.is_none();
        }
        Ok(Some(finding))
    }

    /// A step through the objects that this MDT has given out, on one OST after another.
    pub(super) async fn check_objects(self: &Rc<Self>, from: &[u8], repair: bool) -> Result<Step> {
        let all = Fid::first_object(self.fids.mdt)..Fid::first_object(MdtIndex(self.fids.mdt.0 + 1));
        let (ost, start): (OstIndex, Fid) =
            if from.is_empty() { (OstIndex(0), all.start) } else { decode(from)? };
        let map = self.node.cluster.refresh().await;
        let mut step = Step::default();
        let Some(ost) = map.osts().find(|known| *known >= ost) else { return Ok(step) };
        let ObjectListing { objects, mut next, .. } =
            self.object_listing(ost, start.max(all.start)..all.end, PAGE).await?;
        for object in objects {
            step.checked += 1;
            if !self.is_claimed(ost, &object)? {
                step.findings.extend(self.check_orphan(ost, object.fid, repair).await?);
            }
            if step.findings.len() >= MAX_FINDINGS {
                next = Some(Fid { oid: object.fid.oid.saturating_add(1), ..object.fid });
                break;
            }
        }
        step.next = Some(encode(&next.map_or((OstIndex(ost.0 + 1), all.start), |next| (ost, next))));
        Ok(step)
    }

    async fn check_orphan(self: &Rc<Self>, ost: OstIndex, fid: Fid, repair: bool) -> Verdict {
        // An inode or a spare goes only after its objects, so one that is still there now is an orphan.
        let Some(object) = self.object_listing(ost, alone(fid), 1).await?.objects.pop() else {
            return Ok(None);
        };
        let Parent { file, stripe, stripe_count, stripe_size } = object.parent;
        if self.is_claimed(ost, &object)? {
            return Ok(None);
        }
        let mut finding = found(
            Damage::OrphanObject,
            file,
            format!("no layout names its stripe {stripe}, {fid} on {}", Target::Ost(ost)),
        )?;
        let (true, Some(oid)) = (repair && stripe < stripe_count, fid.oid.checked_sub(stripe.into())) else {
            return Ok(finding);
        };

        let first = Fid { oid, ..fid };
        let osts = self.node.cluster.map().osts().collect::<Vec<_>>();
        let range = first..Fid { oid: oid.saturating_add(stripe_count.into()), ..fid };
        let count = usize::from(stripe_count);
        let answers =
            try_join_all(osts.iter().map(|ost| self.object_listing(*ost, range.clone(), count))).await?;
        // A stripe that was never written can be anywhere.
        let mut places = vec![ost; count];
        let mut objects = vec![None; count];
        for (ost, sibling) in osts.iter().zip(answers).flat_map(|(ost, object_listing)| {
            object_listing.objects.into_iter().map(move |sibling| (*ost, sibling))
        }) {
            let stripe = u16::try_from(sibling.fid.oid.wrapping_sub(oid)).unwrap_or(u16::MAX);
            if stripe >= stripe_count || sibling.parent != (Parent { stripe, ..object.parent }) {
                return Ok(finding);
            }
            places[usize::from(stripe)] = ost;
            objects[usize::from(stripe)] = Some(sibling);
        }
        let Ok(layout) = Layout::new(stripe_size, places, first) else { return Ok(finding) };
        let (size, generation) = summary(&layout, &objects);
        let rebuild = |plan: &Planner<'_>| {
            let free =
                file.mdt() == self.fids.mdt && plan.holds(Item::Issued(file))? && plan.find(file)?.is_none();
            let home = if free { file } else { plan.fresh(self.fids.mdt)? };
            let mut inode = Box::new(stand_in(plan, home, FileKind::File).expect("a file has a stand-in"));
            let layout = layout.clone().in_generation(generation);
            inode.body = Body::File(File {
                layout,
                write_state: WriteState::Truncating,
                stamp: plan.now,
                has_objects: true,
                made: 0,
            });
            inode.attr.size = size;
            plan.add(if free { Effect::Restore(inode) } else { Effect::Make(inode) });
            Ok(home)
        };
        self.lock(self.hold(Terms::default(), rebuild).await?.commit(None).await??).await?;
        finding.iter_mut().for_each(|finding| finding.repaired = true);
        Ok(finding)
    }
}
