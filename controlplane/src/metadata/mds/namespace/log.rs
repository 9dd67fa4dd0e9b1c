//! Committing a session's log. Each record is decided on again, against the rows as the records before it leave them.
//!
//! While the session has its delegation, that gives what its client has answered. After a suspension, a record is refused
//! if another session has overtaken it.

use std::collections::BTreeSet;
use std::ops::Range;
use std::rc::Rc;

use sheen_proto::capability::Access;
use sheen_proto::inode::{Credentials, FileKind, RenameMode};
use sheen_proto::layout::{StripeRules, StripeSpec};
use sheen_proto::loan::Author;
use sheen_proto::mds::log::{Logged, Record, Times};
use sheen_proto::mds::{Change, Lease, Log, MAX_AT_ONCE, Node, Outcomes, Storage};
use sheen_proto::rules::require;
use sheen_proto::small::{Contents, MAX_SMALL};
use sheen_proto::{Error, Fid, RequestId, Result, SessionId, Timestamp};
use sheen_volume::MAX_RECORD;
use tokio::time::Instant;

use crate::metadata::mds::service::Service;
use crate::metadata::mds::state::leases::Opener;
use crate::metadata::mds::state::transactions::removals;
use crate::metadata::mds::transactions::coordinator::Terms;
use crate::metadata::mdt::Command;
use crate::metadata::mdt::effects::Effect;
use crate::metadata::mdt::inode::{Inode, WriteState};
use crate::metadata::mdt::rows::Presence;
use crate::metadata::plan::{Call, Home, Item, Locks, Mode, Planner, Prepared, Reads};

/// More than a record's time and its refusal take in a command.
const RECORD_BYTES: usize = 128;

/// What the records so far have come to.
struct Batch {
    session: SessionId,
    /// The FIDs that the session has left.
    fids: Option<Range<Fid>>,
    refusals: Vec<Option<Error>>,
    effects: Vec<(Timestamp, Vec<Effect>)>,
    made: Vec<Fid>,
    opened: BTreeSet<Fid>,
}

fn overtaken() -> Error {
    Error::invalid("another client has changed it meanwhile")
}

fn locks_of(records: &[Record]) -> Locks {
    let mut locks = Locks::new();
    for record in records {
        for at in record.names() {
            locks.insert(Item::Name(at.clone()), Mode::Sole);
            locks.entry(Item::Inode(at.parent)).or_insert(Mode::Shared);
        }
        if !record.is_bare_close() {
            locks.insert(Item::Inode(record.fid()), Mode::Sole);
        }
    }
    locks
}

impl Service {
    pub(crate) async fn commit_log(self: &Rc<Self>, Log { id, records }: Log) -> Result<Logged> {
        let refusals = self.commit_records(id, &records).await?;
        let spilled =
            records[..refusals.len().min(records.len())].iter().filter_map(|record| match *record {
                Record::Spill(fid) => Some((fid, self.storage(id.session, fid).ok()?)),
                _ => None,
            });
        let spilled = spilled.filter(|(_, storage)| matches!(storage, Storage::Objects(..))).collect();
        Ok(Logged { refusals, spilled })
    }

    async fn commit_records(
        self: &Rc<Self>,
        id: RequestId,
        records: &[Record],
    ) -> Result<Vec<Option<Error>>> {
        let session = id.session;
        let inodes = Vec::from_iter(records.iter().flat_map(Record::inodes));
        if records.len() > MAX_AT_ONCE
            || inodes.iter().any(|fid| fid.mdt() != self.fids.mdt || fid.is_read_only())
        {
            return Err(Error::invalid("these records cannot be committed here"));
        }
        // After a restart the log comes before the reclaim, unless others may have overtaken it.
        if self.tables().suspensions(session)?.presence < Presence::Present {
            self.after_grace().await;
        }
        let _guard = self.lock_request(id).await;
        if let (_, Some(answer)) = self.tables().answer(id)? {
            return Ok(answer.into_iter().map(|outcome| outcome.and_then(Result::err)).collect());
        }
        self.sessions.check_order(id)?;
        let _files = self.prepare_objects(session, records).await?;
        let terms =
            Terms { aware: Some((session, &inodes)), author: Author::of(session), ..Terms::default() };
        let _locks = self.lock_items(&locks_of(records), terms).await;
        let identity = self.sessions.identity(session)?;
        let Batch { fids, refusals, effects, made, opened, .. } =
            self.tables().rehearse(|| self.plan_log(session, records))?;
        let all = || effects.iter().flat_map(|(_, effects)| effects);
        let _changing = self.before_effects(all(), terms).await;
        if self.sessions.identity(session)? != identity {
            return Err(Error::Suspended);
        }
        self.take_in(session, &made, &opened)?;
        // Those do no harm twice.
        if !records.iter().all(Record::is_bare_close) {
            let answer: Outcomes = refusals.iter().map(|refusal| refusal.clone().map(Err)).collect();
            let fids = fids.filter(|_| !made.is_empty());
            self.apply(removals(all()), Command::Log { id, answer, records: effects, fids }).await?;
        }
        for record in &records[..refusals.len()] {
            if let Record::Close(fid, _) = record {
                self.close_logged(session, *fid)?;
            }
        }
        if !self.may_log(session)? || refusals.iter().any(Option::is_some) {
            self.begin_recall(session);
        }
        Ok(refusals)
    }

    /// Decides on as many records as one command has room for, and applies their effects.
    fn plan_log(&self, session: SessionId, records: &[Record]) -> Result<Batch> {
        let tables = self.tables();
        let mut batch = Batch {
            session,
            fids: tables.fid_range(session)?,
            refusals: Vec::new(),
            effects: Vec::new(),
            made: Vec::new(),
            opened: BTreeSet::new(),
        };
        let mut room = MAX_RECORD - 1024;
        for record in records {
            let now = record.time().unwrap_or_default();
            let decide = |plan: &Planner<'_>| self.plan_record(plan, &batch, record);
            let (outcome, effects) = match Planner::run(tables, &self.fids, now, &Reads::new(), decide) {
                Ok(plan) => (plan.outcome, plan.effects),
                Err(_on_another_mdt) => (Err(overtaken()), Vec::new()),
            };
            let weight = RECORD_BYTES + effects.iter().map(Effect::weight).sum::<usize>();
            match (room.checked_sub(weight), outcome) {
                (_, Err(fault @ Error::Io(_))) => return Err(fault),
                (None, _) if batch.refusals.is_empty() => return Err(Error::TooLarge),
                (None, _) => break,
                (Some(left), outcome) => {
                    room = left;
                    if outcome.is_ok() {
                        effects.iter().try_for_each(|effect| tables.apply(effect.clone(), now))?;
                        batch.add(record, now, effects);
                    }
                    batch.refusals.push(outcome.err());
                }
            }
        }
        Ok(batch)
    }

    fn plan_record(&self, plan: &Planner<'_>, batch: &Batch, record: &Record) -> Result<()> {
        if plan.now.nanos >= 1_000_000_000 {
            return Err(Error::invalid("too many nanoseconds"));
        }
        // The session's FIDs were its grant of room.
        let prepared = Prepared { has_room: true, ..Prepared::default() };
        let without_grant = || {
            let rows = self.tables().0;
            Prepared { has_room: rows.most_used() < rows.limit_and_used().0, ..Prepared::default() }
        };
        let make = |who: &Credentials, prepared: Prepared, change: Change| {
            Call { plan, who, prepared: &prepared }.change(&change).map(drop)
        };
        match *record {
            Record::Make { ref who, ref at, fid, mode, umask, ref node, small_up_to, .. } => {
                let is_reserved = batch.fids.as_ref().is_some_and(|fids| fids.contains(&fid) && fid.ver == 0);
                let home = match node {
                    _ if !is_reserved => return Err(Error::invalid("that FID is not the session's")),
                    Node::File(_) => Some(self.logged_home(batch, at.parent, small_up_to)?),
                    Node::Directory | Node::Symlink(_) => None,
                    _ => return Err(Error::invalid("that cannot be made in a log")),
                };
                let contents = Contents::default();
                let at = at.clone();
                let node = node.clone();
                let change = Change::Make { at, mode, umask, node, contents, atime_nanos: None, like: None };
                make(who, Prepared { fid: Some(fid), home, ..prepared }, change)
            }
            Record::Remove { ref who, ref at, victim, times, .. } => {
                if plan.entry(at)?.ok_or(Error::NotFound)?.child != victim {
                    return Err(overtaken());
                }
                if victim.kind == FileKind::Directory {
                    return make(who, prepared, Change::RemoveDir(at.clone()));
                }
                self.check_not_overtaken(batch, &plan.inode(victim.fid)?, times)?;
                make(who, prepared, Change::Unlink(at.clone()))
            }
            Record::SetAttr { ref who, fid, times, ref set, written, .. } => {
                let inode = plan.inode(fid)?;
                require(who.owns(&inode.attr) && set.size.is_none() && set.relaxed.is_none())?;
                if inode.small().is_none() && inode.write_state() != WriteState::Creator(batch.session) {
                    return Err(overtaken());
                }
                self.check_not_overtaken(batch, &inode, times)?;
                let change = Change::SetAttr { fid, set: set.clone(), through_handle: false };
                make(who, Prepared { written: Some(written), ..prepared }, change)
            }
            Record::Link { ref who, ref at, fid, .. } => {
                make(who, without_grant(), Change::Link { fid, at: at.clone(), unnamed: false })
            }
            Record::Rename { ref who, ref from, ref to, fid, .. } => {
                let child = plan.entry(from)?.ok_or(Error::NotFound)?.child;
                if child.fid != fid || child.kind == FileKind::Directory {
                    return Err(overtaken());
                }
                let mode = RenameMode::NoReplace;
                make(
                    who,
                    without_grant(),
                    Change::Rename { from: from.clone(), to: to.clone(), mode, whiteout: false },
                )
            }
            Record::Store { fid, ref contents, stamp } => {
                self.check_writer(batch, fid)?;
                self.plan_store(plan, fid, contents, stamp).map(drop)
            }
            Record::Spill(fid) => {
                self.check_writer(batch, fid)?;
                self.plan_first_objects(plan, batch.session, fid)
            }
            Record::Close(fid, Some(settlement)) => {
                self.plan_settlement(plan, batch.session, fid, settlement)
            }
            Record::Close(_, None) => Ok(()),
        }
    }

    fn check_writer(&self, batch: &Batch, fid: Fid) -> Result<()> {
        if batch.opened.contains(&fid) { Ok(()) } else { self.check_exclusive(batch.session, fid) }
    }

    /// The file has the limit that its client has gone by, even if the default has changed since.
    fn logged_home(&self, batch: &Batch, directory: Fid, small_up_to: u32) -> Result<Home> {
        if self.leases.borrow().files_of(batch.session) >= self.node.limits.open_files.saturating_mul(2) {
            return Err(Error::TooManyFiles);
        }
        let mut spec = StripeSpec::default().or(&self.inherited_now(directory)?.unwrap_or_default());
        if spec.small_up_to() != small_up_to {
            spec.small_limit = Some(small_up_to.clamp(1, MAX_SMALL));
        }
        Ok(Home::Inode(spec))
    }

    fn check_not_overtaken(&self, batch: &Batch, inode: &Inode, times: Times) -> Result<()> {
        let fid = inode.attr.fid;
        let is_delegated = self.delegations.borrow().holder(fid) == Some(batch.session);
        let is_as_it_was = || {
            Times::of(&inode.attr) == times
                && [WriteState::Clear, WriteState::Creator(batch.session)].contains(&inode.write_state())
                && !self.leases.borrow().has_other_writer(fid, batch.session)
        };
        if is_delegated || is_as_it_was() { Ok(()) } else { Err(overtaken()) }
    }

    /// Has the session hold what its records make, before anybody else can find that.
    fn take_in(self: &Rc<Self>, session: SessionId, made: &[Fid], opened: &BTreeSet<Fid>) -> Result<()> {
        self.delegations.borrow_mut().add(session, made, Instant::now());
        made.iter().for_each(|fid| self.watchers.borrow_mut().add_new(*fid, session));
        self.limit_watches(session);
        let is_present = self.tables().suspensions(session)?.presence == Presence::Present;
        let mut opener = Opener::NEW;
        opener.access = Access::Write;
        opener.lease = Lease::Exclusive;
        opener.was_exclusive = true;
        for &fid in opened {
            match is_present {
                true => self.leases.borrow_mut().set(fid, session, Some(opener)),
                // Its client is about to reopen it.
                false => self.absences.borrow_mut().park(session, fid, opener, Vec::new()),
            }
        }
        Ok(())
    }

    fn close_logged(&self, session: SessionId, fid: Fid) -> Result<()> {
        // Otherwise a request has opened it since, and this is a late copy.
        if self.leases.borrow().opener(fid, session).is_some_and(|opener| opener.latest == 0) {
            self.leases.borrow_mut().close(fid, session, None);
            self.drop_locks(session, fid);
            if self.tables().find(fid)?.is_some_and(|inode| inode.attr.nlink == 0) {
                self.reaper.wake();
            }
        }
        Ok(())
    }
}

impl Batch {
    fn add(&mut self, record: &Record, now: Timestamp, effects: Vec<Effect>) {
        if let (&Record::Make { fid, .. }, Some(fids)) = (record, &mut self.fids) {
            fids.start = Fid { oid: fid.oid + 1, ..fid };
            self.made.push(fid);
            self.opened.extend(record.opens().then_some(fid));
        }
        if !effects.is_empty() {
            self.effects.push((now, effects));
        }
    }
}
