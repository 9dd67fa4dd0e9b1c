//! The records of a log that concern a new file's objects: getting them, and settling the size at the last close.
//!
//! In between, the file's write state is [`WriteState::Creator`]. That ends if any other session gets to write.

use std::collections::BTreeSet;

use sheen_proto::layout::StripeRules;
use sheen_proto::mds::log::{Record, Settlement};
use sheen_proto::{Error, Fid, Result, SessionId};

use crate::metadata::mds::service::Service;
use crate::metadata::mds::state::keyed_locks::Locked;
use crate::metadata::mds::state::placer::Surveyed;
use crate::metadata::mds::upkeep::missed::Touched;
use crate::metadata::mdt::inode::{Body, File, WriteState};
use crate::metadata::plan::Planner;

impl Service {
    /// Does the waiting that such records need. It locks the files that the session no longer has to itself, and so has no lease on.
    pub(super) async fn prepare_objects(
        &self,
        session: SessionId,
        records: &[Record],
    ) -> Result<Vec<Locked<'_>>> {
        if records.iter().any(|record| matches!(record, Record::Spill(_))) {
            self.consult(Surveyed::Osts).await;
        }
        let mut exposed = BTreeSet::new();
        for record in records {
            let (Record::SetAttr { fid, .. } | Record::Close(fid, Some(_))) = *record else { continue };
            let inode = self.tables().find(fid)?;
            let Some(layout) = inode.as_ref().and_then(|inode| inode.layout()) else { continue };
            if let Record::Close(_, Some(Settlement { map, .. })) = *record {
                self.note_touched(&[Touched { file: fid, layout, written: true, destroyed: false }], map)
                    .await?;
            }
            exposed.insert(fid);
        }
        exposed.retain(|fid| self.delegations.borrow().holder(*fid) != Some(session));
        let mut locks = Vec::new();
        for fid in exposed {
            locks.push(self.busy.files.take(fid).await);
        }
        Ok(locks)
    }

    /// The session holds the exclusive lease. With data in the inode, a request has to copy that.
    pub(super) fn plan_first_objects(&self, plan: &Planner<'_>, session: SessionId, fid: Fid) -> Result<()> {
        let mut inode = plan.inode(fid)?;
        let small = inode.small().filter(|_| inode.attr.size == 0).ok_or(Error::Outgrown)?;
        let map = self.node.cluster.map();
        small.spec.validate(&map.osts().collect::<Vec<_>>(), &map.pools)?;
        let layout = self.fids.layout(self.placer.place(&small.spec, &map)?)?;
        let write_state = WriteState::Creator(session);
        inode.body = Body::File(File { layout, write_state, stamp: small.stamp, has_objects: true, made: 0 });
        plan.rewrite(inode);
        Ok(())
    }

    /// Where it cannot, the size is settled when it is next asked for.
    pub(super) fn plan_settlement(
        &self,
        plan: &Planner<'_>,
        session: SessionId,
        fid: Fid,
        settlement: Settlement,
    ) -> Result<()> {
        let leases = self.leases.borrow();
        let is_last = leases.opener(fid, session).is_none_or(|opener| opener.latest == 0)
            && !leases.has_other_writer(fid, session);
        let inode =
            self.tables().find(fid)?.filter(|inode| inode.write_state() == WriteState::Creator(session));
        if let Some(mut inode) = inode.filter(|inode| is_last && inode.attr.nlink > 0) {
            let file = inode.file()?;
            file.write_state = WriteState::Clear;
            file.made = settlement.stripes.min(file.layout.stripe_count());
            inode.absorb(settlement.written);
            plan.rewrite(inode);
        }
        Ok(())
    }
}
