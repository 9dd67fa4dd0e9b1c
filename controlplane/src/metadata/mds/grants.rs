//! Telling sessions what they may cache, and making them forget it before a change.
//!
//! A session is told nothing that it could cache while another's change of that inode is under way.
//! Its own changes it has set aside itself, and so needs no notice of.

use std::rc::Rc;

use futures_util::future::join_all;
use sheen_proto::inode::{Child, Credentials};
use sheen_proto::loan::{Author, MAX_LENT_NAMES, NameHash};
use sheen_proto::mds::{Demand, Depth, LendNames, MAY_READ, Name};
use sheen_proto::view::CacheGrants;
use sheen_proto::{Error, Fid, Result, SessionId};
use tokio::time::Instant;

use super::service::Service;
use crate::metadata::mdt::effects::Effect;
use crate::metadata::mdt::inode::{Body, Inode, WriteState};

/// An answer takes no more data of small files once it has this much.
pub(crate) const MAX_TOLD_BYTES: usize = 1 << 20;
/// It takes no inode that would bring its ACLs beyond this many entries, of up to 7 bytes each.
const MAX_TOLD_ACL_ENTRIES: usize = 1 << 16;

/// While it lives, only a session that knows of the change is told about the inodes.
pub(crate) struct Changing<'a> {
    service: &'a Service,
    inodes: Vec<(Fid, Option<SessionId>)>,
}

impl Drop for Changing<'_> {
    fn drop(&mut self) {
        let mut watchers = self.service.watchers.borrow_mut();
        self.inodes.iter().for_each(|&(fid, aware)| watchers.end_change(fid, aware));
    }
}

/// Collects what one session may cache. Each inode must have been read since the caller last waited.
pub(crate) struct Grantor<'a> {
    service: &'a Rc<Service>,
    pub(crate) session: SessionId,
    pub(crate) cache_grants: CacheGrants,
    data_bytes: usize,
    acl_entries: usize,
}

impl Grantor<'_> {
    /// Returns whether the session now watches the inode.
    pub(crate) fn inode(&mut self, inode: &Inode) -> bool {
        let service = self.service;
        let session = self.session;
        let acl_entries = self.acl_entries + inode.acls.entries();
        let told = inode.attr.nlink > 0
            && acl_entries <= MAX_TOLD_ACL_ENTRIES
            && inode.write_state() != WriteState::Truncating
            && service.sessions.check(session).is_ok()
            && !service.awaits_reopening(session, inode)
            && service.watch(inode.attr.fid, session);
        let written = || {
            inode.write_state() != WriteState::Clear
                || (inode.small().is_some() && service.leases.borrow().has_writer(inode.attr.fid))
        };
        if told {
            self.cache_grants.views.push(inode.view(written()));
            self.acl_entries = acl_entries;
        }
        told
    }

    /// Tells the inode and, to that depth, a small file's data. Returns whether it has told the data.
    pub(crate) fn inode_to(&mut self, inode: &Inode, who: &Credentials, depth: Depth) -> bool {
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

    pub(crate) fn is_full(&self) -> bool {
        self.data_bytes >= MAX_TOLD_BYTES
    }

    /// The session must have just been told of the directory.
    pub(crate) fn name(&mut self, at: Name, child: Option<Child>) {
        self.cache_grants.names.push((at, child));
    }
}

impl Service {
    pub(crate) fn grantor(self: &Rc<Self>, session: SessionId) -> Grantor<'_> {
        Grantor {
            service: self,
            session,
            cache_grants: CacheGrants::default(),
            data_bytes: 0,
            acl_entries: 0,
        }
    }

    /// Returns whether the session may watch the inode, which it then does.
    fn watch(self: &Rc<Self>, fid: Fid, session: SessionId) -> bool {
        let watches = self.delegations.borrow().holder(fid).is_none_or(|holder| holder == session)
            && self.watchers.borrow_mut().add(fid, session, Instant::now());
        self.limit_watches(session);
        watches
    }

    pub(crate) fn limit_watches(self: &Rc<Self>, session: SessionId) {
        let Some((session, inodes)) = self.watchers.borrow_mut().begin_eviction(session) else { return };
        let notices = Vec::from_iter(inodes.iter().map(|fid| self.notify(session, *fid, Demand::Forget)));
        let service = self.clone();
        self.node.env.spawn_local(async move {
            for notice in notices {
                let _ = notice.await;
            }
            service.watchers.borrow_mut().end_eviction(session, &inodes);
        });
    }

    pub(crate) fn note_lent(&self, LendNames { session, shard, names }: LendNames) -> Result<()> {
        self.sessions.check(session)?;
        if names.len() > MAX_LENT_NAMES {
            return Err(Error::invalid("that is too many names for one request"));
        }
        let mut lent = self.lent_names.borrow_mut();
        names.into_iter().for_each(|name| lent.add(shard, name, session, self.node.env.lease_clock()));
        Ok(())
    }

    /// Has kernels drop the entries that `effects` replace or remove. All who watched their shards must have forgotten those.
    pub(crate) async fn recall_names(&self, effects: impl Iterator<Item = &Effect>, author: Author) {
        let mut notices = Vec::new();
        for effect in effects {
            let mut lent = self.lent_names.borrow_mut();
            if let Effect::Enter(at, _) | Effect::Erase(at) = effect
                && lent.has_any(at.parent, self.node.env.lease_clock())
                && self.tables().entry(at) != Ok(None)
            {
                let name = NameHash::of(&at.name);
                let recall = |session| self.notify(session, at.parent, Demand::RecallName(name, author));
                notices.extend(lent.lenders(at.parent, name).into_iter().map(recall));
            }
        }
        join_all(notices).await;
    }

    /// Has each inode forgotten by all who watch it, but the session named with it.
    pub(crate) async fn before_change(&self, inodes: Vec<(Fid, Option<SessionId>)>) -> Changing<'_> {
        let mut notices = Vec::new();
        for &(fid, aware) in &inodes {
            let mut watchers = self.watchers.borrow_mut();
            let unaware = watchers.begin_change(fid, aware);
            if !unaware.is_empty()
                && matches!(self.tables().inode(fid), Ok(Inode { body: Body::Directory(_), .. }))
            {
                watchers.rest(fid, Instant::now());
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
