//! Which sessions may have cached which inodes and names, and making them forget before a change.
//!
//! A session is told nothing that it could cache while another's change of that inode is under way.
//! Its own changes it has set aside itself, and so needs no notice of.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::rc::Rc;
use std::time::Duration;

use futures_util::future::join_all;
use sheen_proto::inode::{Child, Credentials};
use sheen_proto::mds::{Demand, Depth, MAY_READ, Name};
use sheen_proto::view::CacheGrants;
use sheen_proto::{Fid, SessionId};
use tokio::time::Instant;

use super::Service;
use crate::metadata::mdt::inode::{Body, Inode, WriteState};

/// A session that watches more inodes, or more than its share of them all, must forget everything.
const MAX_PER_SESSION: usize = 1 << 17;
const MAX_WATCHES: usize = 1 << 20;
/// An answer takes no more data of small files once it has this much.
pub(super) const MAX_TOLD_BYTES: usize = 1 << 20;
/// It takes no inode that would bring its ACLs beyond this many entries, of up to 7 bytes each.
const MAX_TOLD_ACL_ENTRIES: usize = 1 << 16;
/// A directory that was changed under a watcher is not watched for this long, so that clients who
/// all make files in it do not pay a notice for each.
const REST: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(super) struct Watchers {
    by_inode: BTreeSet<(Fid, SessionId)>,
    by_session: BTreeMap<SessionId, BTreeSet<Fid>>,
    /// For each change under way, the session that needs no notice of it.
    changing: BTreeMap<Fid, Vec<Option<SessionId>>>,
    /// Sessions that are forgetting everything.
    emptying: BTreeSet<SessionId>,
    resting: BTreeSet<Fid>,
    rest_ends: VecDeque<(Instant, Fid)>,
}

/// While it lives, only a session that knows of the change is told about the inodes.
pub(super) struct Changing<'a> {
    service: &'a Service,
    inodes: Vec<(Fid, Option<SessionId>)>,
}

impl Watchers {
    pub(super) fn count(&self) -> usize {
        self.by_inode.len()
    }

    pub(super) fn watches(&self, fid: Fid, session: SessionId) -> bool {
        self.by_inode.contains(&(fid, session))
    }

    fn of(&self, fid: Fid) -> Vec<SessionId> {
        self.by_inode
            .range((fid, SessionId(0))..=(fid, SessionId(u128::MAX)))
            .map(|(_, session)| *session)
            .collect()
    }

    fn add(&mut self, fid: Fid, session: SessionId) -> bool {
        while let Some((_, rested)) = self.rest_ends.pop_front_if(|(end, _)| *end <= Instant::now()) {
            self.resting.remove(&rested);
        }
        let allowed = self.changing.get(&fid).into_iter().flatten().all(|aware| *aware == Some(session))
            && !self.resting.contains(&fid)
            && !self.emptying.contains(&session);
        if allowed && self.by_inode.insert((fid, session)) {
            self.by_session.entry(session).or_default().insert(fid);
        }
        allowed
    }

    fn remove(&mut self, fid: Fid, session: SessionId) {
        self.by_inode.remove(&(fid, session));
        self.by_session.get_mut(&session).map(|fids| fids.remove(&fid));
    }

    /// Whether the session has just become due to forget everything.
    fn overflows(&mut self, session: SessionId) -> bool {
        let share = MAX_PER_SESSION.min(MAX_WATCHES / self.by_session.len().max(1));
        self.by_session.get(&session).is_some_and(|fids| fids.len() > share) && self.emptying.insert(session)
    }

    pub(super) fn drop_session(&mut self, session: SessionId) {
        for fid in self.by_session.remove(&session).into_iter().flatten() {
            self.by_inode.remove(&(fid, session));
        }
        self.emptying.remove(&session);
    }

    /// The inode has lost its last name, and everyone has forgotten it.
    pub(super) fn drop_inode(&mut self, fid: Fid) {
        self.of(fid).into_iter().for_each(|session| self.remove(fid, session));
    }
}

impl Drop for Changing<'_> {
    fn drop(&mut self) {
        let changing = &mut self.service.watchers.borrow_mut().changing;
        for (fid, aware) in &self.inodes {
            let changes = changing.get_mut(fid).expect("noted when this was made");
            changes.iter().position(|other| other == aware).map(|at| changes.swap_remove(at));
            if changes.is_empty() {
                changing.remove(fid);
            }
        }
    }
}

/// Collects what one session may cache. Each inode must have been read since the caller last waited.
pub(super) struct Grantor<'a> {
    service: &'a Rc<Service>,
    pub(super) session: SessionId,
    pub(super) cache_grants: CacheGrants,
    data_bytes: usize,
    acl_entries: usize,
}

impl Grantor<'_> {
    /// Returns whether the session now watches the inode.
    pub(super) fn inode(&mut self, inode: &Inode) -> bool {
        let service = self.service;
        let session = self.session;
        let mut watchers = service.watchers.borrow_mut();
        let acl_entries = self.acl_entries + inode.acls.entries();
        let told = inode.attr.nlink > 0
            && acl_entries <= MAX_TOLD_ACL_ENTRIES
            && inode.write_state() != WriteState::Truncating
            && service.check_session(session).is_ok()
            && !service.awaits_reopening(session, inode)
            && watchers.add(inode.attr.fid, session);
        let written = || {
            inode.write_state() != WriteState::Clear
                || (inode.small().is_some() && service.leases.borrow().has_writer(inode.attr.fid))
        };
        if told {
            self.cache_grants.views.push(inode.view(written()));
            self.acl_entries = acl_entries;
        }
        if watchers.overflows(session) {
            let service = service.clone();
            self.service.node.env.spawn_local(async move {
                service.demand(session, Fid::ROOT, Demand::ForgetAll).await;
                service.watchers.borrow_mut().drop_session(session);
            });
        }
        told
    }

    /// Tells the inode and, to that depth, a small file's data. Returns whether it has told the data.
    pub(super) fn inode_to(&mut self, inode: &Inode, who: &Credentials, depth: Depth) -> bool {
        let due = self.inode(inode)
            && depth == Depth::Contents
            && inode.small().is_some()
            && !self.service.leases.borrow().has_writer(inode.attr.fid)
            && inode.check(who, MAY_READ).is_ok();
        // Whoever opens the file learns of damage.
        let Some(Ok(contents)) = due.then(|| self.service.tables().contents(inode)) else { return false };
        self.data_bytes += contents.data().len();
        self.cache_grants.contents.push((inode.attr.fid, contents));
        true
    }

    pub(super) fn is_full(&self) -> bool {
        self.data_bytes >= MAX_TOLD_BYTES
    }

    /// The session must have just been told of the directory.
    pub(super) fn name(&mut self, at: Name, child: Option<Child>) {
        self.cache_grants.names.push((at, child));
    }
}

impl Service {
    pub(super) fn grantor(self: &Rc<Self>, session: SessionId) -> Grantor<'_> {
        Grantor {
            service: self,
            session,
            cache_grants: CacheGrants::default(),
            data_bytes: 0,
            acl_entries: 0,
        }
    }

    /// Has each inode forgotten by all who watch it, but the session named with it.
    pub(super) async fn before_change(&self, inodes: Vec<(Fid, Option<SessionId>)>) -> Changing<'_> {
        let mut notices = Vec::new();
        for &(fid, aware) in &inodes {
            let mut watchers = self.watchers.borrow_mut();
            watchers.changing.entry(fid).or_default().push(aware);
            let unaware: Vec<_> =
                watchers.of(fid).into_iter().filter(|session| Some(*session) != aware).collect();
            if !unaware.is_empty()
                && matches!(self.tables().inode(fid), Ok(Inode { body: Body::Directory(_), .. }))
                && watchers.resting.insert(fid)
            {
                watchers.rest_ends.push_back((Instant::now() + REST, fid));
            }
            notices.extend(unaware.into_iter().map(|session| (fid, session)));
        }
        let changing = Changing { service: self, inodes };
        self.counters.forgets.update(|count| count + notices.len() as u64);
        let forget = async |(fid, session)| {
            self.demand(session, fid, Demand::Forget).await;
            self.watchers.borrow_mut().remove(fid, session);
        };
        join_all(notices.into_iter().map(forget)).await;
        changing
    }
}
