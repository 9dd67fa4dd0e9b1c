//! Regular files: opening under a lease, closing, and their size.
//!
//! A file's write state is set durably before anyone may write, and cleared with the true size once
//! nobody can. While it is set, the size comes from the exclusive holder or from the objects. A small
//! file needs no write state, since only the exclusive holder writes to it.

use std::time::Duration;

use futures_util::future::{join_all, try_join_all};
use sheen_lnet::Lane;
use sheen_proto::capability::Access;
use sheen_proto::inode::{Attr, Credentials, FileKind};
use sheen_proto::layout::{Layout, StripeRules};
use sheen_proto::mds::{
    Demand, Depth, Lease, MAY_EXECUTE, MAY_READ, MAY_WRITE, Name, OpenIntent, Opened, Reached, Response,
    Storage,
};
use sheen_proto::oss::{self, ObjectStat};
use sheen_proto::{Call, Error, Fid, RequestId, Result, SessionId, Target, Timestamp};
use tokio::time::timeout;

use crate::metadata::mds::grants::Grantor;
use crate::metadata::mds::service::Service;
use crate::metadata::mds::state::keyed_locks::Locked;
use crate::metadata::mds::state::leases::Opener;
use crate::metadata::mds::upkeep::missed::Touched;
use crate::metadata::mdt::Command;
use crate::metadata::mdt::inode::{Inode, WriteState};
use crate::metadata::mdt::rows::{Exposure, Forfeit};
use crate::metadata::plan::Item;

/// A reader that takes longer to stand aside may be frozen, and the writer goes on without the exclusive lease.
const READER_PATIENCE: Duration = Duration::from_millis(20);

/// What entitles a session to open a file.
pub(crate) enum Right<'a> {
    /// These credentials have these permission bits.
    Permission(&'a Credentials, u16),
    /// The same, and the session does not know yet which file it is.
    Name(&'a Credentials, u16),
    /// It has just made the file.
    Creator,
}

/// How a session comes to be granted a lease.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Arrival {
    /// It has just made the file, and nobody has written to it.
    Created,
    Opened {
        /// It has stopped using what it knows of the inode.
        aware: bool,
        /// Nobody had the file open for writing, itself included.
        first_writer: bool,
    },
    Reopened,
}

/// What a writer that leaves knows.
#[derive(Clone, Copy, Default)]
pub(crate) struct Report {
    /// The size and the stamp, which saves asking the objects.
    pub(crate) written: Option<ObjectStat>,
    /// How many of the first objects it has written to.
    pub(crate) made: u16,
    /// The version of the newest map that it may have written under.
    pub(crate) map: u64,
    /// Whether it has published each change that it made without the exclusive lease.
    pub(crate) published: bool,
}

/// A file according to its objects.
pub(super) struct Inspected {
    pub(super) written: ObjectStat,
    /// Whether they have staged data past its end.
    pub(super) staged: bool,
    /// How many of the first ones are there.
    made: u16,
}

impl Service {
    pub(crate) async fn open_at(
        &self,
        grantor: &mut Grantor<'_>,
        id: RequestId,
        who: &Credentials,
        at: &Name,
        intent: OpenIntent,
        check: u16,
    ) -> Result<Reached> {
        let _guard = self.lock_request(id).await;
        self.sessions.check_order(id)?;
        // A copy of the request must not open what the name has come to stand for since, or nobody would close that.
        let earlier = self.sessions.note_opened(id, None)?;
        if let Some(Some(fid)) = earlier {
            return Ok(Reached::Repeated(fid));
        }
        let depth = if intent == OpenIntent::Read { Depth::Contents } else { Depth::Entry };
        let child = self.resolve_name(grantor, who, at, depth).await?;
        let file = child.filter(|child| child.kind == FileKind::File && earlier.is_none());
        let Some(inode) = file.map_or(Ok(None), |file| self.at_hand(file.fid))? else {
            return Ok(Reached::Named(child));
        };
        if depth == Depth::Contents && inode.small().is_some() && grantor.inode_to(&inode, who, depth) {
            return Ok(Reached::Named(child));
        }
        self.sessions.note_opened(id, Some(inode.attr.fid))?;
        let opened = self.open(id, inode.attr.fid, intent, Right::Name(who, check)).await?;
        self.tables().inode(inode.attr.fid).iter().for_each(|inode| _ = grantor.inode(inode));
        Ok(Reached::Opened(Box::new(opened)))
    }

    pub(crate) async fn open(
        &self,
        id: RequestId,
        fid: Fid,
        intent: OpenIntent,
        right: Right<'_>,
    ) -> Result<Opened> {
        self.until_sure(|item| *item == Item::Inode(fid)).await;
        if intent == OpenIntent::Append {
            self.cuts.borrow_mut().note_setbacks(fid, 1);
        }
        let locked = self.lock(fid).await?;
        let session = id.session;
        self.sessions.check(session)?;
        // It would come between the file's buffered writes and their lease.
        if self.absences.borrow().may_have(session, fid) {
            return Err(Error::Suspended);
        }
        self.sessions.check_order(id)?;
        let inode = self.tables().inode(fid)?;
        let before = self.leases.borrow().opener(fid, session);
        inode.check_regular()?;
        if intent != OpenIntent::Read && fid.is_read_only() {
            return Err(Error::ReadOnly);
        }
        if inode.attr.nlink == 0 && !self.is_in_use(fid) {
            return Err(Error::Stale);
        }
        if let Right::Permission(who, bits) | Right::Name(who, bits) = right {
            inode.check(who, bits)?;
            let needed =
                if intent == OpenIntent::Read { MAY_READ | MAY_WRITE | MAY_EXECUTE } else { MAY_WRITE };
            if bits & needed == 0 && before.is_none_or(|before| before.access < intent.access()) {
                return Err(Error::Access);
            }
        }
        self.check_opener(session, &inode, intent.access(), before)?;
        // Nobody would close what a late copy opens. A request by name cannot be one, and a creator asks again.
        if !matches!(right, Right::Name(..)) && self.sessions.is_closed_since(id, fid)? {
            let storage = Storage::Inode { contents: Default::default(), limit: 0 };
            let stamp = inode.stat().stamp;
            let access = intent.access();
            let lease = Lease::None;
            return Ok(Opened {
                attr: inode.attr,
                storage,
                stamp,
                access,
                lease,
                shared: false,
                has_idle_readers: false,
                serial: 0,
            });
        }
        let arrival = match right {
            Right::Creator if before.is_none() && inode.write_state() == WriteState::Creator(session) => {
                Arrival::Created
            }
            _ => Arrival::Opened {
                aware: intent != OpenIntent::Read && matches!(right, Right::Permission(..)),
                first_writer: intent != OpenIntent::Read && !self.leases.borrow().has_writer(fid),
            },
        };
        // Counted as open before the first wait, so that the reaper leaves the file alone.
        self.leases.borrow_mut().open(id, fid, intent.access());
        let granted = self.grant(&locked, session, intent, arrival).await.map(|opened| {
            // The session's other open, or an adoption meanwhile, may be closing. So this only tells it to ask again.
            let alone =
                before.is_none() && self.leases.borrow().opener(fid, session).is_some_and(|now| !now.adopted);
            if alone || matches!(right, Right::Permission(..)) {
                opened
            } else {
                Opened { serial: 0, ..opened }
            }
        });
        let opened = granted.inspect_err(|_| {
            self.leases.borrow_mut().close(fid, session, before.map(|before| before.access))
        })?;
        drop(locked);
        // A writer that asks again may be in a write, whose pages a former holder could be waiting for.
        let may_wait = intent == OpenIntent::Read || before.is_none_or(|before| !before.writes());
        if may_wait && opened.lease != Lease::Exclusive {
            Box::pin(self.flush_former_holders(session, fid)).await;
        }
        Ok(opened)
    }

    pub(crate) async fn grant(
        &self,
        locked: &Locked<'_>,
        session: SessionId,
        intent: OpenIntent,
        arrival: Arrival,
    ) -> Result<Opened> {
        let fid = locked.key;
        let aware = matches!(arrival, Arrival::Opened { aware: true, .. });
        let inode = self.tables().inode(fid)?;
        if intent != OpenIntent::Read && inode.small().is_some() {
            // Watchers may have its data, and may have opened it from their caches. Forgetting makes those holders.
            self.before_change(vec![(fid, aware.then_some(session))]).await;
        }
        self.ask_readers_aside(locked, session).await;
        let (lease, recalled) = self.leases.borrow().plan(fid, session, intent, inode.attr.relaxed);
        self.recall(locked, recalled).await;
        let mut least_stamp = Timestamp::default();
        if intent != OpenIntent::Read {
            least_stamp = self.admit_writer(locked, session, arrival).await?;
        }
        let mut inode = self.tables().inode(fid)?;
        let write_state = inode.write_state();
        let in_objects = inode.layout().is_some();
        if self.is_unsettled(&inode) && arrival != Arrival::Created {
            self.fenced(inode.layout().map_or(&[], Layout::osts)).await?;
            if lease.caches() {
                inode.absorb(self.written(&inode).await?);
            }
        }
        self.sessions.check(session)?;
        let Opener { access, shared, .. } =
            self.leases.borrow().opener(fid, session).ok_or(Error::Suspended)?;
        let is_open_for_writing = || {
            Result::<_>::Ok(
                write_state == WriteState::Creator(session)
                    || (write_state == WriteState::Open && self.tables().is_listed_as_unsettled(fid)?),
            )
        };
        if in_objects && access == Access::Write && !is_open_for_writing()? {
            self.check_room_for_history().await?;
            // A watcher trusts the size only while the write state is clear.
            let trusted = (write_state == WriteState::Clear).then_some((fid, aware.then_some(session)));
            let _changing = self.before_change(trusted.into_iter().collect()).await;
            self.propose(Command::OpenForWriting(fid)).await?;
        }
        let storage = self.storage(session, fid)?;
        let stamp = inode.stat().stamp.max(least_stamp);
        self.leases.borrow_mut().set_lease(fid, session, lease);
        let has_idle_readers =
            lease == Lease::Exclusive && !self.leases.borrow().others(session, fid, |_| true).is_empty();
        let serial = self.next_serial();
        Ok(Opened { attr: inode.attr, storage, stamp, access, lease, shared, has_idle_readers, serial })
    }

    /// Gets a lone writer the exclusive lease, if no reader is using the file.
    async fn ask_readers_aside(&self, locked: &Locked<'_>, writer: SessionId) {
        let fid = locked.key;
        let readers = self.leases.borrow().readers_to_ask_aside(fid, writer);
        let ask = async |reader| {
            if self.demand(reader, fid, Demand::StandAside).await == Response::StoodAside {
                self.leases.borrow_mut().set_lease(fid, reader, Lease::Idle);
            }
        };
        if !readers.is_empty() {
            let _ = Box::pin(timeout(READER_PATIENCE, join_all(readers.into_iter().map(ask)))).await;
        }
    }

    /// Notes whom a writer overtakes, and returns a stamp that its writes must exceed for that to show.
    async fn admit_writer(
        &self,
        locked: &Locked<'_>,
        writer: SessionId,
        arrival: Arrival,
    ) -> Result<Timestamp> {
        let fid = locked.key;
        self.leases.borrow_mut().note_sharing(fid, writer);
        let absent = self.absences.borrow().writers(fid);
        let returns = absent.contains(&writer);
        let mut stamp = Timestamp::default();
        if absent.len() > usize::from(returns) {
            let version = Box::pin(self.current(fid)).await?.data_version();
            let forfeit = Forfeit { data: Exposure::Since(version), locks: false };
            Box::pin(self.forfeit(fid, writer, absent, forfeit)).await?;
            stamp = version.stamp;
        }
        if matches!(arrival, Arrival::Opened { first_writer: true, .. }) && !returns {
            Box::pin(self.cut_staged(locked)).await?;
        }
        Ok(stamp)
    }

    pub(crate) async fn recall(&self, locked: &Locked<'_>, holders: Vec<SessionId>) {
        self.counters.recalls.update(|count| count + holders.len() as u64);
        let recall = async |holder| {
            self.demand(holder, locked.key, Demand::Recall).await;
            self.leases.borrow_mut().set_lease(locked.key, holder, Lease::None);
        };
        join_all(holders.into_iter().map(recall)).await;
    }

    /// It takes no lock, since a client may need it to answer a recall.
    pub(crate) fn storage(&self, session: SessionId, fid: Fid) -> Result<Storage> {
        let identity = self.sessions.identity(session)?;
        let absent = if self.sessions.in_grace() { Error::NotReady } else { Error::BadHandle };
        let opener = self.leases.borrow().opener(fid, session).ok_or(absent)?;
        let inode = self.tables().inode(fid)?;
        let Some(layout) = inode.layout() else {
            let limit = inode.small().map_or(0, |small| small.spec.small_up_to());
            return Ok(Storage::Inode { contents: self.tables().contents(&inode)?, limit });
        };
        let access = match inode.write_state() {
            WriteState::Truncating => return Err(Error::NotReady),
            // An open for writing may be under way, and has not set the write state yet.
            WriteState::Clear => Access::Read,
            WriteState::Creator(_) | WriteState::Open => opener.access,
        };
        Ok(Storage::Objects(
            layout.clone(),
            self.node.signer.issue(identity, fid, layout, inode.made(), access, self.node.now()),
        ))
    }

    pub(crate) async fn close(
        &self,
        id: RequestId,
        fid: Fid,
        keep: Option<Access>,
        report: Report,
    ) -> Result<()> {
        let locked = self.busy.files.take(fid).await;
        self.sessions.check_order(id)?;
        let opener = self.leases.borrow().opener(fid, id.session).unwrap_or(Opener::NEW);
        if id.number < opener.latest {
            return Ok(());
        }
        self.sessions.note_closed(id, fid)?;
        if opener.writes() && !report.published {
            self.leases.borrow_mut().note_change(fid, id.session);
        }
        self.leases.borrow_mut().close(fid, id.session, keep);
        self.leases.borrow_mut().end_sharing(fid);
        if keep.is_none() {
            self.drop_locks(id.session, fid);
        }
        if self.tables().inode(fid)?.attr.nlink == 0 {
            self.reaper.wake();
            return Ok(());
        }
        let written = report.written.filter(|_| opener.lease == Lease::Exclusive);
        self.settle(&locked, Report { written, ..report }).await
    }

    /// Clears the write state if nobody can write.
    async fn settle(&self, locked: &Locked<'_>, report: Report) -> Result<()> {
        let Report { written: known, made, map, .. } = report;
        let inode = self.tables().inode(locked.key)?;
        // The log of a creator that is away goes by the times that it knew.
        let is_awaited = |creator| self.absences.borrow().writers(locked.key).contains(&creator);
        if matches!(inode.write_state(), WriteState::Clear | WriteState::Truncating)
            || matches!(inode.write_state(), WriteState::Creator(creator) if is_awaited(creator))
            || locked.key.is_read_only()
            || self.leases.borrow().has_writer(locked.key)
        {
            return Ok(());
        }
        let Inspected { written, staged, made } = match (known, inode.layout()) {
            (None, Some(layout)) => self.inspect(layout, inode.made()).await?,
            _ => Inspected { written: known.unwrap_or(inode.stat()), staged: false, made },
        };
        if staged {
            // Its writer may come back to finish.
            let awaited = !self.absences.borrow().writers(locked.key).is_empty();
            return if awaited { Ok(()) } else { Box::pin(self.cut_staged(locked)).await };
        }
        let touched = |layout| Touched { file: locked.key, layout, written: true, destroyed: false };
        self.note_touched(inode.layout().map(touched).as_slice(), map).await?;
        self.propose(Command::Settle { fid: locked.key, written, write_state: WriteState::Clear, made }).await
    }

    /// Whether someone else may know its size better.
    pub(crate) fn is_unsettled(&self, inode: &Inode) -> bool {
        match inode.small() {
            Some(_) => {
                !self.leases.borrow().holders(inode.attr.fid, |lease| lease == Lease::Exclusive).is_empty()
            }
            None => matches!(inode.write_state(), WriteState::Creator(_) | WriteState::Open),
        }
    }

    /// The true size and stamp of such a file.
    pub(crate) async fn written(&self, inode: &Inode) -> Result<ObjectStat> {
        let fid = inode.attr.fid;
        let holder = self.leases.borrow().holders(fid, |lease| lease == Lease::Exclusive).pop();
        if let Some(holder) = holder
            && let Response::Written(written) = self.demand(holder, fid, Demand::Glimpse).await
        {
            return Ok(written);
        }
        // The holder has written back instead, and a small file may have moved.
        let inode = if inode.small().is_some() { &self.tables().inode(fid)? } else { inode };
        let Some(layout) = inode.layout() else { return Ok(inode.stat()) };
        Ok(self.inspect(layout, inode.made()).await?.written)
    }

    /// The inode, with all that has been written.
    pub(crate) async fn current(&self, fid: Fid) -> Result<Inode> {
        let before = self.tables().inode(fid)?;
        if !self.is_unsettled(&before) {
            return Ok(before);
        }
        let written = self.written(&before).await?;
        let mut inode = self.tables().inode(fid)?;
        inode.absorb(written);
        Ok(inode)
    }

    pub(super) async fn inspect(&self, layout: &Layout, made: u16) -> Result<Inspected> {
        self.fenced(layout.osts()).await?;
        let inspect = |stripe| oss::Inspect { object: layout.object(stripe).1, made: stripe < made };
        let (objects, ends): (Vec<_>, Vec<u64>) =
            self.ask_objects(layout, inspect).await?.into_iter().unzip();
        let written = ObjectStat::of_file(layout, &objects);
        let staged = (0..).zip(ends).any(|(stripe, end)| layout.file_size(stripe, end) > written.size);
        let unmade = (0..).zip(&objects).find(|(_, object)| **object == ObjectStat::default());
        Ok(Inspected { written, staged, made: unmade.map_or(layout.stripe_count(), |(stripe, _)| stripe) })
    }

    pub(super) async fn ask_objects<C: Call<Family = oss::Request>>(
        &self,
        layout: &Layout,
        request: impl Fn(u16) -> C,
    ) -> Result<Vec<C::Reply>> {
        let ask = async |stripe| {
            self.node.cluster.call(Target::Ost(layout.object(stripe).0), Lane::Normal, &request(stripe)).await
        };
        try_join_all((0..layout.stripe_count()).map(ask)).await
    }

    /// An inode's attributes as they are now, with all writes, also those that `session` has buffered.
    pub(crate) async fn attr_for(&self, session: SessionId, mut inode: Inode) -> Result<Attr> {
        let fid = inode.attr.fid;
        self.check_reopened(session, &inode)?;
        if !self.is_unsettled(&inode) {
            return Ok(inode.attr);
        }
        inode.absorb(Box::pin(self.written(&inode)).await?);
        self.check_reopened(session, &inode)?;
        inode.attr.being_written = true;
        if !self.leases.borrow().has_writer(fid) {
            // Its writer crashed. Settling spares later calls the trip to the OSTs.
            Box::pin(self.settle(&self.busy.files.take(fid).await, Report::default())).await?;
        }
        Ok(inode.attr)
    }

    /// Locks a file, with any truncate finished.
    pub(crate) async fn lock(&self, fid: Fid) -> Result<Locked<'_>> {
        let locked = self.busy.files.take(fid).await;
        if self.recheck.doubts(fid) {
            Box::pin(self.recheck(&locked)).await?;
        }
        self.finish_truncate(&locked).await?;
        Ok(locked)
    }
}
