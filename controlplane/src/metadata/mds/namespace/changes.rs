//! Requests that change the namespace: what must happen before and after one is decided on and committed.

use std::collections::BTreeSet;
use std::rc::Rc;

use sheen_proto::capability::Access;
use sheen_proto::inode::{Attr, Credentials, SetAttr};
use sheen_proto::loan::Author;
use sheen_proto::mds::{Attempt, Change, Lease, MAX_AT_ONCE, MAY_WRITE, Name, Node, Outcomes};
use sheen_proto::{Error, Fid, RequestId, Result, SessionId};
use tokio::time::timeout;

use crate::metadata::mds::grants::Grantor;
use crate::metadata::mds::service::Service;
use crate::metadata::mds::state::keyed_locks::{KeyGuard, Locked};
use crate::metadata::mds::transactions::coordinator::{Held, PATIENCE, Terms};
use crate::metadata::mdt::rows::{Exposure, Forfeit};
use crate::metadata::plan::{Call, Item, Planner, Prepared};

/// A full MDT remembers no more answers than this for one session.
const MAX_AHEAD: u64 = 4096;

/// A request for a change.
#[derive(Clone, Copy)]
pub(crate) struct Asked<'a> {
    pub(crate) attempt: Attempt,
    pub(crate) who: &'a Credentials,
    /// The inodes that the sender has set aside.
    pub(crate) aware: &'a [Fid],
    /// The sender is about to open the file that it makes, for writing.
    pub(crate) will_write: bool,
}

impl<'a> Asked<'a> {
    fn session(self) -> SessionId {
        self.attempt.id.session
    }

    fn terms(self) -> Terms<'a> {
        let session = self.session();
        Terms { aware: Some((session, self.aware)), author: Author::of(session), ..Terms::default() }
    }
}

/// The outcome of a request that has only one.
pub(crate) fn only(mut outcomes: Outcomes) -> Result<Attr> {
    outcomes.pop().flatten().unwrap_or(Err(Error::Outgrown))
}

fn adds(change: &Change) -> bool {
    !matches!(
        change,
        Change::Unlink(_)
            | Change::RemoveDir(_)
            | Change::SetAttr { .. }
            | Change::SetXattr { value: None, .. }
    )
}

/// To make `/.snapshots` is refused as for any name that exists.
fn touches_snapshots(change: &Change) -> bool {
    change.inodes().into_iter().any(Fid::is_read_only)
        || (!matches!(change, Change::Make { .. } | Change::Link { .. })
            && change.names().into_iter().any(Name::is_snapshots))
}

impl Service {
    /// Keeps copies of a request from running at once.
    pub(crate) async fn lock_request(&self, id: RequestId) -> KeyGuard<'_, (SessionId, u64)> {
        self.busy.requests.take((id.session, id.number)).await
    }

    /// The answer that the request has had, or else the one that `decision` comes to. The caller has the request's lock.
    pub(crate) async fn once<'a>(
        &'a self,
        Attempt { id, incarnation }: Attempt,
        decision: impl Future<Output = Result<Held<'a, Outcomes>>>,
    ) -> Result<Outcomes> {
        if let (_, Some(answer)) = self.tables().answer(id)? {
            return Ok(answer);
        }
        if incarnation != self.incarnation {
            // As after a suspension, the client polls and then sends it again.
            return Err(Error::Suspended);
        }
        if let Some(refusal) = self.sessions.refusal(id)? {
            return Ok(vec![Some(Err(refusal))]);
        }
        if id.number.saturating_sub(id.floor) > MAX_AHEAD && !self.group.has_room().await {
            return Err(Error::NoSpace);
        }
        let decided = async {
            self.check_room_for_history().await?;
            let held = decision.await?;
            Ok((held.outcome.clone()?, held))
        };
        match decided.await {
            Ok((answer, held)) => held.commit(Some((id, answer.clone()))).await.map(|_| answer),
            // That may be this member's own fault, and then another is about to take over.
            Err(fault @ (Error::Io(_) | Error::Suspended)) => Err(fault),
            Err(refusal) => {
                self.sessions.note_refusal(id, refusal.clone()).map(|()| vec![Some(Err(refusal))])
            }
        }
    }

    pub(crate) async fn change(self: &Rc<Self>, asked: Asked<'_>, changes: &[Change]) -> Result<Outcomes> {
        let first = |change: &Change| change.inodes().first().copied();
        if changes.iter().filter_map(first).any(|fid| fid.mdt() != self.fids.mdt) {
            return Err(Error::invalid("the request is for another MDT"));
        }
        if changes.iter().any(touches_snapshots) {
            return Err(Error::ReadOnly);
        }
        // Another MDT may already show the name of a directory that an intent makes here.
        let is_first = |fid| changes.iter().any(|change| first(change) == Some(fid));
        self.until_sure(|item| matches!(item, Item::Inode(fid) if is_first(*fid))).await;
        let _guard = self.lock_request(asked.attempt.id).await;
        let [change] = changes else {
            let outcomes = self.once(asked.attempt, Box::pin(self.hold_batch(asked, changes))).await?;
            // What refuses the whole batch refuses each change.
            return Ok(outcomes.into_iter().cycle().take(changes.len()).collect());
        };
        let truncates = matches!(change, Change::SetAttr { set, .. } if set.size.is_some());
        let mut cutting = None;
        let locked = match (change, change.subject()) {
            (Change::SetAttr { fid, .. }, _) => {
                self.tables()
                    .find(*fid)?
                    .map_or(Ok(()), |inode| self.check_reopened(asked.session(), &inode))?;
                if truncates {
                    cutting = Some(Box::pin(self.begin_cut(*fid)).await);
                    self.flush_before_cut(asked.session(), *fid).await;
                }
                Some(self.lock(*fid).await?)
            }
            (_, Some(fid)) => Some(self.busy.files.take(fid).await),
            (_, None) => None,
        };
        // Those who have opened a small file from their caches hold leases to recall only once they have forgotten it.
        let small = locked
            .as_ref()
            .map(|locked| locked.key)
            .filter(|fid| truncates && self.tables().inode(*fid).is_ok_and(|inode| inode.small().is_some()));
        let aware = |fid| (fid, asked.aware.contains(&fid).then_some(asked.session()));
        let unwatched = self.before_change(small.map(aware).into_iter().collect()).await;
        let mut outcomes = self.once(asked.attempt, self.hold_one(asked, change, locked.as_ref())).await?;
        drop(unwatched);
        match (change, &mut outcomes[..], locked) {
            (_, [Some(Ok(attr))], Some(locked)) if truncates => {
                Box::pin(self.finish_truncate(&locked)).await?;
                self.tables().inode(attr.fid).into_iter().for_each(|inode| *attr = inode.attr);
                self.leases.borrow_mut().forget_announcement(attr.fid);
                drop(locked);
                cutting.into_iter().for_each(|guard| self.end_cut(guard));
                Box::pin(self.announce_cut(asked.session(), attr.fid, attr.size)).await;
            }
            (Change::SetDefault { fid: Fid::ROOT, .. }, [Some(Ok(_))], locked) => {
                drop(locked);
                Box::pin(self.recall_delegations()).await;
                Box::pin(self.spread_root_default()).await?;
            }
            _ => {}
        }
        Ok(outcomes)
    }

    async fn hold_batch<'a>(
        self: &'a Rc<Self>,
        asked: Asked<'_>,
        changes: &[Change],
    ) -> Result<Held<'a, Outcomes>> {
        let mut prepared = self.prepare_room(changes.iter().any(adds)).await;
        let alike = |change: &Change| match (change, &changes[0]) {
            (Change::Unlink(_), Change::Unlink(_)) => true,
            (
                Change::Make { at, node: node @ Node::File(_), .. },
                Change::Make { at: first, node: model, .. },
            ) => at.parent == first.parent && node == model,
            _ => false,
        };
        if changes.len() > MAX_AT_ONCE || !changes.iter().all(alike) {
            return Err(Error::invalid("these changes cannot be made at once"));
        }
        if let Some(Change::Make { at, node: Node::File(spec), .. }) = changes.first() {
            prepared.home = self.small_home(&self.layout_for(at, spec).await?);
            if prepared.home.is_none() {
                return self.hold(Terms::default(), |_| Ok(vec![None; changes.len()])).await;
            }
        }
        let terms = asked.terms();
        self.hold(terms, |plan| Call { plan, who: asked.who, prepared: &prepared }.batch(changes)).await
    }

    async fn prepare_room(&self, adds: bool) -> Prepared {
        Prepared {
            has_room: adds && self.group.has_room().await,
            takes_data: self.takes_data(),
            ..Prepared::default()
        }
    }

    async fn hold_one<'a>(
        self: &'a Rc<Self>,
        asked: Asked<'_>,
        change: &Change,
        locked: Option<&Locked<'_>>,
    ) -> Result<Held<'a, Outcomes>> {
        let session = asked.session();
        let grows = matches!(change, Change::Make { .. } | Change::MakeUnnamed { .. } | Change::Link { .. });
        let terms = Terms { adds: grows, ..asked.terms() };
        let mut patience = PATIENCE;
        loop {
            let mut prepared = self.prepare_room(adds(change)).await;
            prepared.writer = asked.will_write.then_some(session);
            match (change, locked) {
                (Change::SetAttr { fid, set, through_handle }, Some(locked)) => {
                    let opener = self.leases.borrow().opener(*fid, session).filter(|_| *through_handle);
                    prepared.writer = opener.filter(|opener| opener.access == Access::Write).map(|_| session);
                    // The file has been lost in a suspension, and may hold another session's data by now.
                    if set.size.is_some() && *through_handle && prepared.writer.is_none() {
                        return Err(Error::BadHandle);
                    }
                    // A truncate that will be refused takes nobody's lease.
                    if set.size.is_some() && prepared.writer.is_none() {
                        let inode = self.tables().inode(*fid)?;
                        inode.check_regular().and_then(|()| inode.check(asked.who, MAY_WRITE))?;
                    }
                    Box::pin(self.prepare_set_attr(locked, session, set, &mut prepared)).await?;
                }
                (Change::Make { at, node: Node::File(spec), .. }, _) => {
                    prepared.home = Some(self.place_file(at, spec).await?)
                }
                // Otherwise its objects may be going.
                (Change::Link { fid, unnamed: true, .. }, _)
                    if fid.mdt() == self.fids.mdt && self.leases.borrow().opener(*fid, session).is_none() =>
                {
                    self.check_reopened(session, &self.tables().inode(*fid)?)?;
                    return Err(Error::NotFound);
                }
                (Change::MakeUnnamed { parent, stripe, .. }, _) => {
                    let at = Name { parent: *parent, name: Vec::new() };
                    prepared.home = Some(self.place_file(&at, stripe).await?)
                }
                (Change::Make { at, node: Node::Directory, .. }, _) => {
                    prepared.mdts = self.place_directory(at, None).await?
                }
                (Change::Make { at, node: Node::PlacedDirectory(spec), .. }, _) => {
                    prepared.mdts = self.place_directory(at, Some(*spec)).await?
                }
                (Change::SetDefault { stripe, .. }, _) => self.validate(stripe).await?,
                (Change::SetShardDefault { spec: Some(spec), .. }, _) => self.validate_shards(*spec).await?,
                _ => {}
            }
            let decide = |plan: &Planner<'_>| {
                Call { plan, who: asked.who, prepared: &prepared }
                    .change(change)
                    .map(|attr| vec![attr.map(Ok)])
            };
            let holding = self.hold(terms, decide);
            // A new directory goes elsewhere if the MDT that was chosen for it turns out to be away.
            let held =
                if prepared.mdts.is_empty() { Ok(holding.await) } else { timeout(patience, holding).await };
            patience = patience.saturating_mul(2);
            let Some(held) = held.ok().transpose()? else { continue };
            let (Err(Error::Outgrown), Some(fid)) = (&held.outcome, change.subject()) else {
                return Ok(held);
            };
            drop(held);
            Box::pin(self.hold_spill(fid, terms)).await?.commit(None).await??;
        }
    }

    async fn prepare_set_attr(
        &self,
        locked: &Locked<'_>,
        session: SessionId,
        set: &SetAttr,
        prepared: &mut Prepared,
    ) -> Result<()> {
        let in_the_way = |lease| match (set.size, set.relaxed) {
            (Some(_), _) => !matches!(lease, Lease::None | Lease::Idle),
            (_, relaxed) => lease == Lease::Relaxed && relaxed == Some(false),
        };
        let holders = self.leases.borrow().holders(locked.key, in_the_way);
        self.recall(locked, holders).await;
        if set.size.is_some() {
            let absent = self.absences.borrow().writers(locked.key);
            self.forfeit(locked.key, session, absent, Forfeit { data: Exposure::Changed, locks: false })
                .await?;
            // Emptying it also works when an object is lost.
            if set.size != Some(0) && !self.leases.borrow().has_writer(locked.key) {
                self.cut_staged(locked).await?;
            }
        }
        let inode = self.tables().inode(locked.key)?;
        if set.size.is_none() && self.is_unsettled(&inode) {
            prepared.written = Some(self.written(&inode).await?);
        }
        // The session may have been suspended with its own writes unsent.
        self.check_reopened(session, &inode)
    }

    /// Tells a session how its own changes have left the inodes and names of this MDT.
    pub(crate) fn tell_changed(&self, grantor: &mut Grantor<'_>, changes: &[Change], outcomes: &Outcomes) {
        let names: Vec<&Name> = changes.iter().flat_map(Change::names).collect();
        let mut inodes: BTreeSet<_> = changes.iter().flat_map(Change::inodes).collect();
        if let [Some(Ok(attr))] = &outcomes[..] {
            inodes.insert(attr.fid);
        }
        for inode in inodes
            .into_iter()
            .filter(|fid| fid.mdt() == self.fids.mdt)
            .flat_map(|fid| self.tables().inode(fid))
        {
            let watched = grantor.inode(&inode);
            for at in names.iter().filter(|at| watched && changes.len() == 1 && at.parent == inode.attr.fid) {
                if let (Ok(entry), true) = (self.tables().entry(at), inode.shard_for(&at.name) == at.parent) {
                    grantor.name((*at).clone(), entry.map(|entry| entry.child));
                }
            }
        }
    }
}
