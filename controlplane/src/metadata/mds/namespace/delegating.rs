//! Delegating a directory to a session, with FIDs to make inodes in it, or with inodes to remove.

use std::rc::Rc;
use std::time::Duration;

use sheen_proto::inode::{Child, FileKind, check_name};
use sheen_proto::layout::StripeRules;
use sheen_proto::mds::log::{Granted, MAX_OPEN, MAX_VICTIMS, Purpose, Rights};
use sheen_proto::mds::{Delegate, MAY_EXECUTE, MAY_READ, MAY_WRITE, Name};
use sheen_proto::snapshot::QUIESCE_TIME;
use sheen_proto::{Fid, Result, SessionId};
use tokio::time::{Instant, timeout};

use crate::metadata::mds::grants::Grantor;
use crate::metadata::mds::service::Service;
use crate::metadata::mdt::Command;
use crate::metadata::mdt::rows::Presence;
use crate::metadata::plan::Item;

/// A directory that other changes keep locked for longer is not delegated.
const PATIENCE: Duration = Duration::from_millis(20);
/// A directory with up to this many names comes with them all.
const MAX_NAMES: usize = 1024;
/// A session gets a FID for each this many bytes that the MDT's rows may take, within these bounds.
const BYTES_PER_FID: u64 = 64 << 10;
const FIDS: [u16; 2] = [32, 4096];

impl Service {
    /// Whether the session's log can be sure to be committed, and may go on.
    pub(crate) fn may_log(&self, session: SessionId) -> Result<bool> {
        let tables = self.tables();
        let is_quiesced = tables
            .quiescence()?
            .is_some_and(|rest| self.node.cluster.epoch() <= rest.epoch && self.node.now() < rest.until);
        Ok(!is_quiesced
            && tables.0.most_used() < tables.0.limit_and_used().0 / 4 * 3
            && tables.suspensions(session)?.presence == Presence::Present
            && self.leases.borrow().files_of(session) + 2 * MAX_OPEN <= self.node.limits.open_files
            && !self.delegations.borrow().is_recalled(session))
    }

    pub(crate) async fn quiesce(self: &Rc<Self>) -> Result<()> {
        // Clients send their logs before they reclaim.
        self.after_grace().await;
        self.propose(Command::Quiesce(self.node.now().plus(2 * QUIESCE_TIME))).await?;
        self.recall_delegations().await;
        Ok(())
    }

    pub(crate) async fn delegate(
        self: &Rc<Self>,
        grantor: &mut Grantor<'_>,
        asked: &Delegate,
    ) -> Result<Option<Granted>> {
        let Delegate { session, ref at, purpose, .. } = *asked;
        if at.parent.is_read_only() || check_name(&at.name).is_err() || !self.may_delegate(asked)? {
            return Ok(None);
        }
        if let Purpose::Make { spent: Some(spent) } = purpose {
            self.reserve_fids(session, spent).await?;
        }
        let lock = timeout(PATIENCE, self.busy.items.take(Item::Inode(at.parent))).await;
        if lock.is_err() || !self.may_delegate(asked)? {
            return Ok(None);
        }
        let victims = match purpose {
            Purpose::Remove { others } => self.choose_victims(session, at, others)?,
            Purpose::Make { .. } => Vec::new(),
        };
        let inodes: Vec<_> = victims.iter().map(|(_, child)| child.fid).chain([at.parent]).collect();
        let ended = self.delegations.borrow_mut().add(session, &inodes, Instant::now());
        drop(lock);
        drop(self.before_change(inodes.iter().map(|fid| (*fid, Some(session))).collect()).await);
        if ended.is_cancelled() || self.delegations.borrow().is_recalled(session) {
            return Ok(None);
        }
        inodes.iter().for_each(|fid| self.watchers.borrow_mut().end_rest(*fid));
        self.grant_directory(grantor, asked, victims)
    }

    fn may_delegate(&self, Delegate { session, credentials, at, .. }: &Delegate) -> Result<bool> {
        let Some(directory) = self.at_hand_for(Some(*session), at.parent)? else { return Ok(false) };
        Ok(directory.directory().is_ok()
            && directory.shards().len() == 1
            && directory.check(credentials, MAY_READ | MAY_WRITE | MAY_EXECUTE).is_ok()
            && self.delegations.borrow_mut().is_free(at.parent, *session, Instant::now())
            && self.sessions.check(*session).is_ok()
            && self.may_log(*session)?)
    }

    /// They are stored, so that no later MDS gives them to anybody else.
    async fn reserve_fids(&self, session: SessionId, spent: Fid) -> Result<()> {
        if self.tables().fid_range(session)?.is_some_and(|fids| fids.end != spent) {
            return Ok(());
        }
        let share = self.tables().0.limit_and_used().0 / BYTES_PER_FID;
        let fids = self.fids.range(u16::try_from(share).unwrap_or(u16::MAX).clamp(FIDS[0], FIDS[1]));
        self.propose(Command::Reserve { session, spent, fids }).await
    }

    /// The entry `at` and some that follow it, unless they are in use.
    fn choose_victims(&self, session: SessionId, at: &Name, others: u16) -> Result<Vec<(Vec<u8>, Child)>> {
        let Some(first) = self.tables().entry(at)?.filter(|_| !at.is_snapshots()) else {
            return Ok(Vec::new());
        };
        let count = usize::from(others.min(MAX_VICTIMS)) + 1;
        let mut entries = self.tables().listing(at.parent, first.cursor.saturating_sub(1), count)?;
        if entries.len() < count {
            let earlier = self.tables().listing(at.parent, 0, count - entries.len())?;
            entries.extend(earlier.into_iter().take_while(|entry| entry.cursor < first.cursor));
        }
        let is_unused = |fid: Fid| {
            fid.mdt() == self.fids.mdt
                && !self.is_open_elsewhere(session, fid)
                && !self.busy.files.is_taken(&fid)
                && !self.busy.items.is_taken(&Item::Inode(fid))
                && self.delegations.borrow_mut().is_free(fid, session, Instant::now())
        };
        entries.retain(|entry| is_unused(entry.fid));
        Ok(entries.into_iter().map(|entry| (entry.name.clone(), entry.child())).collect())
    }

    fn is_open_elsewhere(&self, session: SessionId, fid: Fid) -> bool {
        !self.leases.borrow().others(session, fid, |_| true).is_empty() || self.absences.borrow().keeps(fid)
    }

    /// Nobody else watches the directory or the victims any more.
    fn grant_directory(
        &self,
        grantor: &mut Grantor<'_>,
        &Delegate { session, ref at, all_names, .. }: &Delegate,
        candidates: Vec<(Vec<u8>, Child)>,
    ) -> Result<Option<Granted>> {
        let tables = self.tables();
        let directory = tables.inode(at.parent)?;
        let Some(spec) = self.inherited_now(at.parent)?.filter(|_| grantor.inode(&directory)) else {
            return Ok(None);
        };
        let rights = Rights {
            small_up_to: if self.takes_data() { spec.small_up_to() } else { 0 },
            directories: at.parent != Fid::ROOT && directory.directory()?.shard_default.is_none(),
        };
        grantor.name(at.clone(), tables.entry(at)?.map(|entry| entry.child));
        if all_names
            && let entries = tables.listing(at.parent, 0, MAX_NAMES + 1)?
            && entries.len() <= MAX_NAMES
        {
            self.tell_names(grantor, at.parent, entries)?;
        }
        let mut victims = Vec::new();
        for (name, child) in candidates {
            let at = Name { parent: at.parent, name };
            // The session itself may have changed the name, and another may have had the file open from its cache.
            let is_kept = tables.entry(&at)?.is_some_and(|entry| entry.child == child)
                && !self.is_open_elsewhere(session, child.fid);
            let inode = tables.find(child.fid)?.filter(|inode| is_kept && inode.shards().len() == 1);
            if inode.is_some_and(|inode| grantor.inode(&inode)) {
                grantor.name(at, Some(child));
                victims.push(child.fid);
                if child.kind == FileKind::Directory && tables.is_empty(child.fid)? {
                    grantor.cache_grants.complete.push(child.fid);
                }
            }
        }
        let fids = tables.fid_range(session)?;
        fids.iter().for_each(|fids| self.delegations.borrow_mut().set_fids(session, fids.clone()));
        Ok(Some(Granted { rights, fids: fids.unwrap_or(Fid::ROOT..Fid::ROOT), victims }))
    }
}
