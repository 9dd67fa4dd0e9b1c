//! Regular files: opening under a lease, closing, their size, and truncating them.
//!
//! A file's mark is set durably before anyone may write, and cleared with the true size once
//! nobody can. While it is set, the size comes from the exclusive holder or from the objects.

use futures_util::future::{join_all, try_join_all};
use sheen_lnet::Lane;
use sheen_proto::capability::{Access, Capability};
use sheen_proto::inode::{Attr, Credentials};
use sheen_proto::layout::Layout;
use sheen_proto::mds::{Demand, Intent, Lease, MAY_EXECUTE, MAY_READ, MAY_WRITE, Opened};
use sheen_proto::oss::{self, ObjectStat};
use sheen_proto::{Error, Fid, RequestId, Result, SessionId, Target};

use super::Service;
use super::leases::Opener;
use super::turns::Locked;
use crate::mdt::Command;
use crate::mdt::tables::{Inode, Mark};

/// What entitles a session to open a file.
pub(super) enum Right<'a> {
    /// These credentials have these permission bits.
    Permission(&'a Credentials, u16),
    /// It has just made the file.
    Creator,
}

impl Service {
    pub(super) async fn open(
        &self,
        id: RequestId,
        fid: Fid,
        intent: Intent,
        right: Right<'_>,
    ) -> Result<Opened> {
        let (locked, session) = (self.lock(fid).await?, id.session);
        self.check_order(id)?;
        let (mut inode, before) = (self.tables().inode(fid)?, self.leases.borrow().opener(fid, session));
        inode.file()?;
        if inode.attr.nlink == 0 && !self.is_in_use(fid) {
            return Err(Error::Stale);
        }
        if let Right::Permission(who, bits) = right {
            inode.check(who, bits)?;
            let needed = if intent == Intent::Read { MAY_READ | MAY_WRITE | MAY_EXECUTE } else { MAY_WRITE };
            if bits & needed == 0 && before.is_none_or(|before| before.access < intent.access()) {
                return Err(Error::Access);
            }
        }
        let untouched =
            matches!(right, Right::Creator) && before.is_none() && inode.mark() == Mark::Creator(session);
        // Counted as open before the first wait, so that the reaper leaves the file alone.
        let opener = before.unwrap_or(Opener::NEW);
        self.leases.borrow_mut().set(
            fid,
            session,
            Some(Opener {
                access: opener.access.max(intent.access()),
                latest: opener.latest.max(id.number),
                ..opener
            }),
        );
        // The session's other open may be closing, so a create's answer only tells it to ask again.
        let void = matches!(right, Right::Creator) && before.is_some();
        let aware = intent != Intent::Read && matches!(right, Right::Permission(..));
        let granted = self
            .grant(&locked, session, (intent, aware), untouched)
            .await
            .map(|opened| if void { Opened { serial: 0, ..opened } } else { opened });
        granted
            .inspect_err(|_| self.leases.borrow_mut().close(fid, session, before.map(|before| before.access)))
    }

    async fn grant(
        &self,
        locked: &Locked<'_>,
        session: SessionId,
        (intent, aware): (Intent, bool),
        untouched: bool,
    ) -> Result<Opened> {
        let fid = locked.key;
        let relaxed = self.tables().inode(fid)?.attr.relaxed;
        let (lease, recalled) = self.leases.borrow().plan(fid, session, intent, relaxed);
        self.recall(locked, recalled).await;
        let mut inode = self.tables().inode(fid)?;
        let mark = inode.mark();
        if mark != Mark::Clear && !untouched {
            self.fenced(inode.file()?.layout.osts()).await?;
            if lease.caches() {
                inode.absorb(self.written(&inode).await?);
            }
        }
        let access = self.leases.borrow().opener(fid, session).ok_or(Error::Evicted)?.access;
        if access == Access::Write && mark != Mark::Open && mark != Mark::Creator(session) {
            // A watcher trusts the size only while the mark is clear.
            let trusted = (mark == Mark::Clear).then_some((fid, aware.then_some(session)));
            let _changing = self.before_change(trusted.into_iter().collect()).await;
            self.group.propose::<()>(&Command::MarkOpen(fid)).await?;
        }
        self.check_session(session)?;
        self.leases.borrow_mut().set_lease(fid, session, lease);
        let (layout, stamp) = (inode.file()?.layout.clone(), inode.file()?.stamp);
        let capability = self.node.signer.issue(session, fid, &layout, access, self.node.now());
        Ok(Opened { attr: inode.attr, layout, stamp, capability, lease, serial: self.next_serial() })
    }

    pub(super) async fn recall(&self, locked: &Locked<'_>, holders: Vec<SessionId>) {
        self.counters.recalls.update(|count| count + holders.len() as u64);
        let recall = async |holder| {
            self.demand(holder, locked.key, Demand::Recall).await;
            self.leases.borrow_mut().set_lease(locked.key, holder, Lease::None);
        };
        join_all(holders.into_iter().map(recall)).await;
    }

    /// It takes no lock, since a client may need it to answer a recall.
    pub(super) fn capability(&self, session: SessionId, fid: Fid) -> Result<Capability> {
        self.check_session(session)?;
        let absent = if self.in_grace.get() { Error::NotReady } else { Error::BadHandle };
        let (opener, mut inode) =
            (self.leases.borrow().opener(fid, session).ok_or(absent)?, self.tables().inode(fid)?);
        let access = match inode.mark() {
            Mark::Truncating => return Err(Error::NotReady),
            // An open for writing may be under way, and has not set the mark yet.
            Mark::Clear => Access::Read,
            Mark::Creator(_) | Mark::Open => opener.access,
        };
        Ok(self.node.signer.issue(session, fid, &inode.file()?.layout, access, self.node.now()))
    }

    pub(super) async fn close(
        &self,
        id: RequestId,
        fid: Fid,
        keep: Option<Access>,
        written: Option<ObjectStat>,
    ) -> Result<()> {
        let locked = self.busy_files.take(fid).await;
        self.check_order(id)?;
        let opener = self.leases.borrow().opener(fid, id.session).unwrap_or(Opener::NEW);
        if id.number < opener.latest {
            return Ok(());
        }
        self.leases.borrow_mut().close(fid, id.session, keep);
        if keep.is_none() {
            self.drop_locks(id.session, fid);
        }
        if self.tables().inode(fid)?.attr.nlink == 0 {
            self.wake_reaper.notify_one();
            return Ok(());
        }
        self.settle(&locked, written.filter(|_| opener.lease == Lease::Exclusive)).await
    }

    /// Clears the mark if nobody can write. `known` saves asking the objects.
    async fn settle(&self, locked: &Locked<'_>, known: Option<ObjectStat>) -> Result<()> {
        let inode = self.tables().inode(locked.key)?;
        if matches!(inode.mark(), Mark::Clear | Mark::Truncating)
            || self.leases.borrow().has_writer(locked.key)
        {
            return Ok(());
        }
        let written = if let Some(known) = known { known } else { self.written(&inode).await? };
        self.group.propose(&Command::Settle { fid: locked.key, written, mark: Mark::Clear }).await
    }

    /// The true size and stamp of a marked file.
    pub(super) async fn written(&self, inode: &Inode) -> Result<ObjectStat> {
        let fid = inode.attr.fid;
        let holder = self.leases.borrow().holders(fid, |lease| lease == Lease::Exclusive).pop();
        if let Some(holder) = holder
            && let Some(written) = self.demand(holder, fid, Demand::Glimpse).await
        {
            return Ok(written);
        }
        let layout = inode.clone().file()?.layout.clone();
        self.fenced(layout.osts()).await?;
        self.ask_objects(&layout, |stripe| oss::Request::Inspect { object: layout.object(stripe).1 }).await
    }

    async fn ask_objects(
        &self,
        layout: &Layout,
        request: impl Fn(u16) -> oss::Request,
    ) -> Result<ObjectStat> {
        let ask = async |stripe| {
            self.node.cluster.call(Target::Ost(layout.object(stripe).0), Lane::Normal, &request(stripe)).await
        };
        Ok(ObjectStat::of_file(layout, &try_join_all((0..layout.stripe_count()).map(ask)).await?))
    }

    /// An inode's attributes as they are now, writes included.
    pub(super) async fn attr(&self, mut inode: Inode) -> Result<Attr> {
        let fid = inode.attr.fid;
        if matches!(inode.mark(), Mark::Clear | Mark::Truncating) {
            return Ok(inode.attr);
        }
        inode.absorb(self.written(&inode).await?);
        if !self.leases.borrow().has_writer(fid) {
            // Its writer crashed. Settling spares later calls the trip to the OSTs.
            self.settle(&self.busy_files.take(fid).await, None).await?;
        }
        Ok(inode.attr)
    }

    /// Locks a file, with any truncate finished.
    pub(super) async fn lock(&self, fid: Fid) -> Result<Locked<'_>> {
        let locked = self.busy_files.take(fid).await;
        self.finish_truncate(&locked).await?;
        Ok(locked)
    }

    /// Cuts every object. No capability of the new generation exists until this is done, and each
    /// object refuses older ones from when it is cut, so afterwards the size is exact.
    pub(super) async fn finish_truncate(&self, locked: &Locked<'_>) -> Result<()> {
        let (file, mut inode) = (locked.key, self.tables().inode(locked.key)?);
        if inode.mark() != Mark::Truncating {
            return Ok(());
        }
        let (size, layout) = (inode.attr.size, &inode.file()?.layout);
        let cut = |stripe| oss::Request::Truncate {
            object: layout.object(stripe).1,
            file,
            stripe,
            size: layout.object_size(stripe, size),
            generation: layout.generation(),
        };
        let objects = self.ask_objects(layout, cut).await.inspect_err(|_| self.wake_reaper.notify_one())?;
        let mark = if self.leases.borrow().has_writer(file) { Mark::Open } else { Mark::Clear };
        self.group
            .propose(&Command::Settle { fid: file, written: ObjectStat { size, ..objects }, mark })
            .await
    }
}
