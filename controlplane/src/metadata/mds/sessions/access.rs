//! Holding a session to its key, and to its limits.
//!
//! An honest client checks much by itself: it follows paths, reads only what it has opened for
//! reading, and reclaims only what it had. The holder of a user key or of a squashed node key need
//! not be honest, so for those the MDS checks that too. It checks paths only for a user key, since a
//! process on a node may be inside a directory that it entered as another user.

use std::collections::BTreeSet;
use std::rc::Rc;

use sheen_lnet::Caller;
use sheen_proto::capability::Access;
use sheen_proto::inode::Credentials;
use sheen_proto::key::Power;
use sheen_proto::lock::Lock;
use sheen_proto::mds::log::Record;
use sheen_proto::mds::{Create, HeldFile, MAY_EXECUTE, Modify, Request};
use sheen_proto::{Error, Fid, Result, SessionId, Target};
use tokio::time::Instant;

use crate::metadata::mds::service::Service;
use crate::metadata::mds::state::holder::may_hold;
use crate::metadata::mds::state::leases::Opener;
use crate::metadata::mds::transactions::peers::{Above, Step};
use crate::metadata::mdt::inode::Inode;

/// Whether a session may learn about the inodes that its request names.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Paths {
    Allowed,
    Unchecked,
}

impl Service {
    /// Checks that the request's session is the caller's, and makes its user one that the caller may speak for.
    pub(crate) fn authorise(&self, request: &mut Request, caller: &Rc<Caller>) -> Result<()> {
        if let Some(id) = request.session() {
            self.sessions.hear(id, caller)?;
        }
        if let Request::Log(log) = request {
            log.records
                .iter_mut()
                .filter_map(Record::credentials)
                .try_for_each(|who| caller.claim.power.vouch(who))?;
        }
        request.credentials().map_or(Ok(()), |who| caller.claim.power.vouch(who))
    }

    /// The session's caller, if its key is confined.
    fn confined(&self, session: SessionId) -> Result<Option<Rc<Caller>>> {
        self.sessions.with_holder(session, |holder| holder.confined())
    }

    /// Checks an open that would give the session more than it had `before`.
    pub(crate) fn check_opener(
        &self,
        session: SessionId,
        inode: &Inode,
        access: Access,
        before: Option<Opener>,
    ) -> Result<()> {
        if before.is_none() && self.leases.borrow().files_of(session) >= self.node.limits.open_files {
            return Err(Error::TooManyFiles);
        }
        let widens = before.is_none_or(|before| before.access < access);
        match self.confined(session)? {
            Some(caller) if widens && !may_hold(&caller.claim.power, inode, access) => Err(Error::Access),
            _ => Ok(()),
        }
    }

    /// A session watches more inodes than it may read. It has the file open already, so it may go beyond its limit.
    pub(crate) fn check_adopter(&self, session: SessionId, fid: Fid) -> Result<()> {
        let is_new = self.leases.borrow().opener(fid, session).is_none();
        if is_new && self.leases.borrow().files_of(session) >= 2 * self.node.limits.open_files {
            return Err(Error::TooManyFiles);
        }
        match self.confined(session)?.filter(|_| is_new) {
            Some(caller) if !may_hold(&caller.claim.power, &self.tables().inode(fid)?, Access::Read) => {
                Err(Error::BadHandle)
            }
            _ => Ok(()),
        }
    }

    /// Evicts a confined session that reclaims what it could not open now. To drop only that claim would leave its cache in use.
    pub(crate) async fn check_claims(
        self: &Rc<Self>,
        session: SessionId,
        claims: &mut Vec<HeldFile>,
        locks: &[(Fid, Lock)],
    ) -> Result<()> {
        let Some(caller) = self.confined(session)? else { return Ok(()) };
        let power = &caller.claim.power;
        let limits = self.node.limits;
        // Twice the limits, since a repeated request counts again.
        let mut fits = self.leases.borrow().files_of(session) + claims.len() <= 2 * limits.open_files
            && self.sessions.locks(session)? + locks.len() <= 2 * limits.locks;
        // A file or a snapshot that does not exist yet would be open as soon as it does.
        claims.retain(|claim| !matches!(self.tables().find(claim.fid), Ok(None)));
        for HeldFile { fid, access, lease, .. } in &*claims {
            let Some(inode) = self.tables().find(*fid)? else { continue };
            fits = fits
                && may_hold(power, &inode, *access)
                && (*access == Access::Write || !lease.writes_behind());
            if let Power::User(user) = power
                && fits
                && user.uid != inode.attr.uid
                && inode.attr.nlink > 0
            {
                fits = self.check_path(session, user, *fid).await.is_ok();
            }
        }
        if !fits {
            self.expel(session, "which reclaims a file that its key may not open");
            return Err(Error::Evicted);
        }
        Ok(())
    }

    /// Checks a file that a suspended session claims, and that is not known to have been open.
    pub(crate) async fn check_reopener(
        &self,
        session: SessionId,
        inode: &Inode,
        access: Access,
    ) -> Result<()> {
        self.check_opener(session, inode, access, None)?;
        // An orphan has no path, so it is taken on trust after a failover, as in a reclaim.
        let trusted = inode.attr.nlink == 0 && self.absences.borrow().is_unknown(session);
        match self.confined(session)?.as_ref().map(|caller| &caller.claim.power) {
            Some(Power::User(user)) if user.uid != inode.attr.uid && !trusted => {
                self.check_path(session, user, inode.attr.fid).await
            }
            _ => Ok(()),
        }
    }

    /// FIDs are easily guessed, so a user key may name only those that its user can reach by some path.
    /// A request that has had its answer gets that again, but learns nothing of what it names now.
    pub(crate) async fn check_paths(&self, request: &Request, user: &Credentials) -> Result<Paths> {
        let Some(session) = request.session() else { return Ok(Paths::Allowed) };
        if let Request::Modify(Modify { attempt, .. }) | Request::Create(Create { attempt, .. }) = request
            && self.tables().answer(attempt.id)?.1.is_some()
        {
            return Ok(Paths::Unchecked);
        }
        for fid in BTreeSet::from_iter(request.inodes()) {
            if self.leases.borrow().opener(fid, session).is_none() {
                self.check_path(session, user, fid).await?;
            }
        }
        Ok(Paths::Allowed)
    }

    /// Whether the session may be told, unasked, what is in a directory.
    pub(crate) fn may_look_into(&self, session: SessionId, shard: Fid) -> Result<bool> {
        self.sessions.with_holder(session, |holder| holder.may_look_into(shard, Instant::now()))
    }

    async fn check_path(&self, session: SessionId, user: &Credentials, fid: Fid) -> Result<()> {
        let first = Step { fid, searched: false };
        let is_reached = |step: &Step| {
            self.sessions.with_holder(session, |holder| holder.reaches(step.fid, Instant::now()))
        };
        // Each step comes with how many lie below it on its way.
        let mut open = vec![(first, 0)];
        let mut seen = BTreeSet::new();
        let mut way = Vec::new();
        let mut refusal = Error::Stale;
        while let Some((step, depth)) = open.pop() {
            way.truncate(depth);
            let above = match step.fid.mdt() {
                _ if is_reached(&step)? => Ok(None),
                _ if !seen.insert(step) => continue,
                mdt if mdt == self.fids.mdt => self.above(user, step).await,
                mdt if self.node.cluster.has(Target::Mdt(mdt)).await => {
                    self.call_peer(mdt, Above { who: user.clone(), step }).await
                }
                _ => Err(Error::Stale),
            };
            match above {
                Ok(None) => {
                    let searched = way.into_iter().chain([step]).filter(|step: &Step| step.searched);
                    return self.sessions.with_holder(session, |holder| {
                        holder.note_reached(searched.map(|step| step.fid), Instant::now())
                    });
                }
                Ok(Some(above)) => {
                    way.push(step);
                    open.extend(above.into_iter().map(|step| (step, depth + 1)));
                }
                Err(cause) => refusal = cause,
            }
        }
        Err(refusal)
    }

    /// The steps that lead to this one, or `None` at the root.
    pub(crate) async fn above(
        &self,
        who: &Credentials,
        Step { fid, searched }: Step,
    ) -> Result<Option<Vec<Step>>> {
        let inode = self.sure_inode(fid).await?;
        if searched {
            inode.check(who, MAY_EXECUTE)?;
        }
        let parents: BTreeSet<_> = match inode.directory() {
            _ if fid == Fid::ROOT => return Ok(None),
            _ if inode.whole() != fid => return Ok(Some(vec![Step { fid: inode.whole(), searched: false }])),
            Ok(directory) => [directory.parent].into(),
            Err(_) => self.tables().links(fid, None, usize::MAX)?.into_iter().map(|at| at.parent).collect(),
        };
        Ok(Some(parents.into_iter().map(|fid| Step { fid, searched: true }).collect()))
    }
}
