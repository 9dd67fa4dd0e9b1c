//! Recalling delegations, before another session sees or changes an inode that a client's log may have changed.
//!
//! The holder answers once its log is committed. That takes the locks of items, so nobody waits for a recall with any.

use std::rc::Rc;

use futures_util::future::join_all;
use sheen_proto::mds::Demand;
use sheen_proto::{Fid, SessionId};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::service::Service;
use super::state::keyed_locks::KeyGuard;
use super::transactions::coordinator::Terms;
use crate::metadata::plan::{Item, Locks, Mode};

impl Service {
    /// Returns the delegation's end, if the session has one.
    pub(crate) fn begin_recall(self: &Rc<Self>, holder: SessionId) -> Option<CancellationToken> {
        let (ended, is_news) = self.delegations.borrow_mut().recall(holder)?;
        if is_news {
            self.counters.recalls.update(|count| count + 1);
            let answered = self.notify(holder, Fid::ROOT, Demand::ReturnDelegation);
            let service = self.clone();
            let ended = ended.clone();
            self.node.env.spawn_local(async move {
                let _ = answered.await;
                // Otherwise the session may have a new one by now.
                if !ended.is_cancelled() {
                    service.delegations.borrow_mut().end(holder);
                }
            });
        }
        Some(ended)
    }

    pub(crate) async fn recall_delegations(self: &Rc<Self>) {
        let holders = self.delegations.borrow().sessions();
        let endings = holders.into_iter().filter_map(|holder| self.begin_recall(holder));
        join_all(endings.map(CancellationToken::cancelled_owned)).await;
    }

    async fn recall_for(self: &Rc<Self>, fid: Fid, holder: SessionId, asker: Option<SessionId>) {
        if asker != Some(holder) && self.delegations.borrow().is_young(holder, Instant::now()) {
            self.delegations.borrow_mut().rest(fid, Instant::now());
        }
        if let Some(ended) = self.begin_recall(holder) {
            Box::pin(ended.cancelled()).await;
        }
    }

    /// Waits until the rows have all that other sessions than `asker` have done to these inodes.
    pub(crate) async fn recall_inodes(self: &Rc<Self>, asker: Option<SessionId>, inodes: &[Fid]) {
        for &fid in inodes {
            let holder = {
                let delegations = self.delegations.borrow();
                let is_unmade = |_: &SessionId| matches!(self.tables().find(fid), Ok(None));
                delegations.holder(fid).or_else(|| delegations.maker(fid).filter(is_unmade))
            };
            if let Some(holder) = holder.filter(|holder| Some(*holder) != asker) {
                self.recall_for(fid, holder, asker).await;
            }
        }
    }

    /// Takes `locks`, at a moment when no other session's log can change those items.
    pub(crate) async fn lock_items(
        self: &Rc<Self>,
        locks: &Locks,
        terms: Terms<'_>,
    ) -> Vec<KeyGuard<'_, Item>> {
        let (asker, aware) = terms.aware.unzip();
        let in_the_way = |(item, mode): (&Item, &Mode)| {
            let fid = item.inode()?;
            let holder = self.delegations.borrow().holder(fid)?;
            // The asker's own client may need its log to be committed before it can forget the inode.
            let is_surprise = || {
                (item, *mode) == (&Item::Inode(fid), Mode::Sole)
                    && !terms.silent
                    && !aware.unwrap_or_default().contains(&fid)
            };
            (Some(holder) != asker || is_surprise()).then_some((fid, holder))
        };
        let mut has_waited = false;
        loop {
            let guards = tokio::task::unconstrained(self.busy.items.take_all(locks)).await;
            let Some((fid, holder)) = locks.iter().find_map(in_the_way) else { return guards };
            drop(guards);
            // Otherwise two holders could take turns at being in the way.
            if std::mem::replace(&mut has_waited, true) && asker != Some(holder) {
                self.delegations.borrow_mut().rest(fid, Instant::now());
            }
            self.recall_for(fid, holder, asker).await;
        }
    }
}
