//! Requests that change the namespace: what must happen before and after the MDT applies one.

use std::collections::BTreeSet;
use std::time::Duration;

use sheen_proto::capability::Access;
use sheen_proto::inode::{Attr, Credentials, SetAttr};
use sheen_proto::mds::{Change, Lease, Name, Node};
use sheen_proto::{Error, Fid, RequestId, Result};
use tokio::time::timeout;

use super::Service;
use super::turns::Locked;
use super::watchers::Teller;
use crate::mdt::tables::Mark;
use crate::mdt::{self, Command, Prepared};

/// How long a truncate waits for other kernels to write out their mapped pages, so that they are cut
/// too. It cannot wait for good, since those kernels may be in a truncate of their own.
const DIRTY_PAGES_TIME: Duration = Duration::from_secs(1);

/// A request for a change.
pub(super) struct Asked<'a> {
    pub(super) id: RequestId,
    pub(super) who: &'a Credentials,
    /// The inodes that the sender has set aside.
    pub(super) aware: &'a [Fid],
    /// The sender is about to open the file that it makes, for writing.
    pub(super) will_write: bool,
}

impl Service {
    pub(super) async fn change(
        &self,
        teller: &mut Teller<'_>,
        asked: Asked<'_>,
        change: Change,
    ) -> Result<Attr> {
        let (session, mut locked) = (asked.id.session, None);
        let mut prepared = Prepared { open_for_write: asked.will_write, ..Prepared::default() };
        match &change {
            Change::SetAttr { fid, set, through_handle } => {
                if set.size.is_some() {
                    let _ = timeout(DIRTY_PAGES_TIME, self.publish(session, *fid)).await;
                }
                let locked = locked.insert(self.lock(*fid).await?);
                let opener = self.leases.borrow().opener(*fid, session).filter(|_| *through_handle);
                prepared.open_for_write = opener.is_some_and(|opener| opener.access == Access::Write);
                self.prepare_set_attr(locked, set, &mut prepared).await?;
            }
            Change::Make { at, node: Node::File(spec), .. } => {
                prepared.placement = Some(self.place(at, spec).await?)
            }
            Change::SetDefault { stripe, .. } => self.validate(stripe).await?,
            _ => {}
        }
        let links = matches!(change, Change::Link { .. });
        let removes = matches!(change, Change::Unlink(_) | Change::Rename { .. });
        let truncates = matches!(&change, Change::SetAttr { set, .. } if set.size.is_some());

        // While the names are held they stand for the same inodes, so those are the ones that change.
        let names: BTreeSet<Name> = change.names().into_iter().cloned().collect();
        let (mut held, mut inodes) = (Vec::new(), BTreeSet::from_iter(change.inodes()));
        for at in &names {
            held.push(self.busy_names.take(at.clone()).await);
            inodes.extend(self.tables().entry(at)?.map(|entry| entry.fid));
        }
        let aware = |fid: &Fid| (*fid, asked.aware.contains(fid).then_some(session));
        let changing = self.before_change(inodes.iter().map(aware).collect()).await;
        if let Change::Rename { to, .. } = &change
            && let Some(replaced) = self.tables().entry(to)?
        {
            self.note_replaced(replaced.fid);
        }
        let mut attr = self.commit(&asked, change, prepared).await?;
        if let Some(locked) = locked.filter(|_| truncates) {
            self.finish_truncate(&locked).await?;
            attr = self.tables().inode(attr.fid).map_or(attr, |inode| inode.attr);
            drop(self.publish(session, attr.fid));
        }
        drop((changing, held));
        if removes {
            self.wake_reaper.notify_one();
        }

        inodes.insert(attr.fid);
        self.tell_changed(teller, &inodes, &names);
        match self.tables().inode(attr.fid) {
            // The link is made, so a failure to learn the newest size must not be reported as its failure.
            Ok(inode) if links => Ok(self.attr(inode).await.unwrap_or(attr)),
            _ => Ok(attr),
        }
    }

    async fn prepare_set_attr(
        &self,
        locked: &Locked<'_>,
        set: &SetAttr,
        prepared: &mut Prepared,
    ) -> Result<()> {
        let in_the_way = |lease| match (set.size, set.relaxed) {
            (Some(_), _) => lease != Lease::None,
            (_, relaxed) => lease == Lease::Relaxed && relaxed == Some(false),
        };
        let holders = self.leases.borrow().holders(locked.key, in_the_way);
        self.recall(locked, holders).await;
        let inode = self.tables().inode(locked.key)?;
        if set.size.is_none() && inode.mark() != Mark::Clear {
            prepared.written = Some(self.written(&inode).await?);
        }
        Ok(())
    }

    fn tell_changed(&self, teller: &mut Teller<'_>, inodes: &BTreeSet<Fid>, names: &BTreeSet<Name>) {
        for &fid in inodes {
            match self.tables().inode(fid) {
                Ok(inode) if inode.attr.nlink > 0 => {
                    let watched = teller.inode(&inode);
                    for at in names.iter().filter(|at| watched && at.parent == fid) {
                        if let Ok(entry) = self.tables().entry(at) {
                            teller.name(at.clone(), entry.map(|entry| entry.fid));
                        }
                    }
                }
                Ok(_) | Err(Error::Stale) => self.watchers.borrow_mut().drop_inode(fid),
                Err(_) => {}
            }
        }
    }

    async fn commit(&self, asked: &Asked<'_>, change: Change, mut prepared: Prepared) -> Result<Attr> {
        let (id, who) = (asked.id, asked.who.clone());
        let adds = !matches!(
            change,
            Change::Unlink(_)
                | Change::RemoveDir(_)
                | Change::SetAttr { .. }
                | Change::SetXattr { value: None, .. }
        );
        prepared.has_room = (adds || mdt::is_far_ahead(id)) && self.group.has_room().await;
        self.group
            .propose::<Result<Attr>>(&Command::Change { id, who, change, prepared, now: self.node.now() })
            .await?
    }
}
