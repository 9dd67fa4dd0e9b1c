//! Files that live in their inodes: storing their data, and moving it to objects.
//!
//! A client may need any of this to answer a recall, so none of it takes the file's lock.

use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use sheen_lnet::{Bulk, Lane};
use sheen_proto::capability::Access;
use sheen_proto::checksum_block::Checksums;
use sheen_proto::inode::Attr;
use sheen_proto::layout::{Layout, StripeRules};
use sheen_proto::mds::{Attempt, Lease, Outcomes, Storage, Store};
use sheen_proto::oss::{INLINE_BELOW, ObjectStat, Part, Write, WriteMode};
use sheen_proto::small::Contents;
use sheen_proto::{Error, Fid, RequestId, Result, SessionId, Target, Timestamp};
use tokio::time::timeout;

use crate::metadata::mds::namespace::changes::only;
use crate::metadata::mds::service::Service;
use crate::metadata::mds::transactions::coordinator::{Held, Terms};
use crate::metadata::mdt::Command;
use crate::metadata::mdt::effects::Effect;
use crate::metadata::mdt::inode::{Body, File, Inode, WriteState};
use crate::metadata::plan::Planner;

/// A copy to an OST that takes longer is begun again, on other objects and with twice the time.
const COPY_PATIENCE: Duration = Duration::from_secs(4);

/// While a file has a writer, no watcher trusts its size or its times, and none has its data.
fn writers_terms(id: RequestId, inodes: &[Fid]) -> Terms<'_> {
    Terms { aware: Some((id.session, inodes)), silent: true, ..Terms::default() }
}

impl Service {
    /// Small files' data may fill half of the MDT. The rest is for names, which can go nowhere else.
    pub(crate) fn takes_data(&self) -> bool {
        self.tables().0.most_used() < self.tables().0.limit_and_used().0 / 2
    }

    /// It is valid because the session still watches the file: nobody has been let write to it.
    pub(crate) fn adopt(&self, id: RequestId, fid: Fid) -> Result<u64> {
        if self.sessions.in_grace() {
            return Err(Error::NotReady);
        }
        self.sessions.check(id.session)?;
        self.sessions.check_order(id)?;
        if self.sessions.is_closed_since(id, fid)? {
            return Err(Error::BadHandle);
        }
        self.check_adopter(id.session, fid)?;
        let watches = self.watchers.borrow().watches(fid, id.session);
        self.leases.borrow_mut().adopt(id, fid, watches)?;
        Ok(self.next_serial())
    }

    pub(crate) async fn store(self: &Rc<Self>, store: Store) -> Result<()> {
        let Store { attempt, fid, contents, stamp } = store;
        let id = attempt.id;
        let _guard = self.lock_request(id).await;
        let inodes = [fid];
        let holding = self.hold(writers_terms(id, &inodes), |plan| {
            self.sessions.check(id.session)?;
            self.sessions.check_order(id)?;
            self.check_exclusive(id.session, fid)?;
            Ok(vec![Some(Ok(self.plan_store(plan, fid, &contents, stamp)?))])
        });
        only(self.once(attempt, holding).await?).map(drop)
    }

    pub(crate) fn check_exclusive(&self, session: SessionId, fid: Fid) -> Result<()> {
        let opener = self.leases.borrow().opener(fid, session);
        opener.filter(|opener| opener.lease == Lease::Exclusive).map(drop).ok_or(Error::BadHandle)
    }

    pub(crate) fn plan_store(
        &self,
        plan: &Planner<'_>,
        fid: Fid,
        contents: &Contents,
        stamp: Timestamp,
    ) -> Result<Attr> {
        let mut inode = plan.inode(fid)?;
        let size = contents.data().len() as u64;
        let limit = inode.small().ok_or(Error::Outgrown)?.spec.small_up_to();
        // A snapshot may keep the old data.
        let takes_room = || Result::<_>::Ok(size > inode.attr.size || self.tables().clock()?.bytes > 0);
        if size > limit.into() || (!self.takes_data() && takes_room()?) {
            return Err(Error::Outgrown);
        }
        inode.absorb(ObjectStat { size, allocated: u64::MAX, stamp });
        plan.add(Effect::Contents(fid, contents.clone()));
        plan.rewrite(inode.clone());
        Ok(inode.attr)
    }

    pub(crate) async fn spill(self: &Rc<Self>, attempt: Attempt, fid: Fid) -> Result<Storage> {
        let id = attempt.id;
        let _guard = self.lock_request(id).await;
        let holding = async {
            let opener = self.leases.borrow().opener(fid, id.session);
            opener.filter(|opener| opener.access == Access::Write).ok_or(Error::BadHandle)?;
            self.hold_spill(fid, writers_terms(id, &[fid])).await
        };
        only(self.once(attempt, holding).await?)?;
        self.storage(id.session, fid)
    }

    /// Copies a small file's data to fresh objects. Committing the result switches the file to them. Until then they are a
    /// *spare*, which the reaper destroys if it finds one that nobody is working on.
    pub(crate) async fn hold_spill<'a>(
        self: &'a Rc<Self>,
        fid: Fid,
        terms: Terms<'_>,
    ) -> Result<Held<'a, Outcomes>> {
        let mut patience = COPY_PATIENCE;
        loop {
            let inode = self.tables().inode(fid)?;
            let Some(small) = inode.small() else {
                return self.hold(terms, |_| Ok(vec![Some(Ok(inode.attr.clone()))])).await;
            };
            let layout = self.fids.layout(self.place_objects(small.spec.clone(), None).await?)?;
            let held = self
                .hold(terms, |plan| {
                    let mut inode = plan.inode(fid)?;
                    if inode.small().is_some() {
                        let write_state = if self.leases.borrow().has_writer(fid) {
                            WriteState::Open
                        } else {
                            WriteState::Clear
                        };
                        let stamp = inode.stat().stamp;
                        let made = u16::from(inode.attr.size > 0);
                        inode.body = Body::File(File {
                            layout: layout.clone(),
                            write_state,
                            stamp,
                            has_objects: true,
                            made,
                        });
                        plan.add(Effect::Contents(fid, Contents::default()));
                        plan.rewrite(inode.clone());
                    }
                    Ok(vec![Some(Ok(inode.attr))])
                })
                .await?;
            let inode = self.tables().inode(fid)?;
            if inode.small().is_none() || inode.attr.size == 0 {
                return Ok(held);
            }
            let data = self.tables().contents(&inode)?.data().clone();
            self.propose(Command::Spare(fid, layout.clone())).await?;
            self.reaper.wake();
            if let Ok(copied) = timeout(patience, self.copy(&inode, &layout, data)).await {
                return copied.map(|()| held);
            }
            patience = patience.saturating_mul(2);
        }
    }

    /// No inode holds more than a first stripe does.
    async fn copy(&self, inode: &Inode, layout: &Layout, data: Bytes) -> Result<()> {
        let ticket = self.copies.take();
        let id = ticket.id();
        let parts = vec![Part { bytes: 0..data.len(), checksums: Checksums::of(0, &data) }];
        let capability =
            self.node.signer.issue(id.session, inode.attr.fid, layout, 0, Access::Write, self.node.now());
        let (inline, mut bulk) =
            if data.len() < INLINE_BELOW { (data, None) } else { (Bytes::new(), Some(Bulk::Source(data))) };
        let write = Write {
            id,
            capability,
            stripe: 0,
            chunk: 0,
            parts,
            mode: WriteMode::Extending,
            stamp: inode.stat().stamp,
            buffered_bytes: 0,
            inline,
        };
        let target = Target::Ost(layout.object(0).0);
        self.node.cluster.call_with(target, Lane::Bulk, &write, &mut bulk).await.map(drop)
    }
}
