//! Requests about the namespace: queries, which commit nothing, and changes, which the MDT applies.

use sheen_proto::capability::Access;
use sheen_proto::inode::{Attr, Credentials, Listing, MAX_NAME};
use sheen_proto::layout::StripeSpec;
use sheen_proto::mds::{Change, Intent, Lease, MAY_EXECUTE, MAY_READ, Name, Node, Opened, Striping};
use sheen_proto::{Error, Fid, RequestId, Result};

use super::Service;
use super::files::Right;
use crate::mdt::tables::{Body, Mark};
use crate::mdt::{self, Command, Prepared, permission};

/// Entries in one answer to a listing.
const LISTING_PAGE: usize = 1024;

impl Service {
    pub(super) async fn lookup(&self, who: &Credentials, at: &Name) -> Result<Attr> {
        let mut directory = self.tables().inode(at.parent)?;
        let above = directory.directory()?.parent;
        permission::check(who, &directory.attr, MAY_EXECUTE)?;
        let fid = match &at.name[..] {
            b"." => at.parent,
            b".." => above,
            name if name.len() > MAX_NAME => return Err(Error::NameTooLong),
            _ => self.tables().entry(at)?.ok_or(Error::NotFound)?.fid,
        };
        match self.attr(fid).await {
            // It was replaced or removed while its objects were being asked.
            Err(Error::Stale) => Err(Error::NotReady),
            // A file on a failed OST must keep its name, or it could not even be deleted.
            Err(Error::Io(_)) => Ok(self.tables().inode(fid)?.attr),
            answer => answer,
        }
    }

    pub(super) async fn get_attr(&self, who: &Credentials, fid: Fid, check: u16) -> Result<Attr> {
        permission::check(who, &self.tables().inode(fid)?.attr, check)?;
        self.attr(fid).await
    }

    pub(super) fn read_dir(&self, who: &Credentials, fid: Fid, cursor: u64) -> Result<Listing> {
        let (mut directory, mut listing) = (self.tables().inode(fid)?, Listing::default());
        listing.newest = directory.directory()?.last_cursor;
        permission::check(who, &directory.attr, MAY_READ)?;
        listing.entries = self.tables().listing(fid, cursor, LISTING_PAGE)?;
        Ok(listing)
    }

    pub(super) fn read_link(&self, fid: Fid) -> Result<Vec<u8>> {
        if let Body::Symlink(target) = self.tables().inode(fid)?.body {
            Ok(target)
        } else {
            Err(Error::invalid("not a symbolic link"))
        }
    }

    pub(super) fn striping(&self, fid: Fid) -> Result<Striping> {
        match self.tables().inode(fid)?.file() {
            Err(Error::IsDirectory) => self.tables().inherited(fid).map(Striping::Directory),
            file => Ok(Striping::File(file?.layout.clone())),
        }
    }

    pub(super) async fn change(&self, id: RequestId, who: &Credentials, change: Change) -> Result<Attr> {
        let mut prepared = Prepared::default();
        match &change {
            Change::SetAttr { fid, set, through_handle } => {
                let locked = self.lock(*fid).await?;
                let inode = self.tables().inode(*fid)?;
                let opener = self.leases.borrow().opener(*fid, id.session).filter(|_| *through_handle);
                prepared.open_for_write = opener.is_some_and(|opener| opener.access == Access::Write);
                if set.size.is_some() {
                    let holders = self.leases.borrow().holders(*fid, |lease| lease != Lease::None);
                    self.recall(&locked, holders).await;
                } else if inode.mark() != Mark::Clear {
                    prepared.written = Some(self.written(&inode).await?);
                }
                let attr = self.commit(id, who, change, prepared).await?;
                return self.finish_truncate(&locked).await.map(|()| attr);
            }
            Change::Make { at, node: Node::File(spec), .. } => {
                prepared.placement = Some(self.place(at, spec).await?)
            }
            Change::SetDefault { stripe, .. } => self.validate(stripe).await?,
            _ => {}
        }
        let links = matches!(change, Change::Link { .. });
        let removes = matches!(change, Change::Unlink(_) | Change::Rename { .. });

        let attr = self.commit(id, who, change, prepared).await?;
        if removes {
            self.wake_reaper.notify_one();
        }
        // The link is made, so a failure to learn the newest size must not be reported as its failure.
        Ok(if links { self.attr(attr.fid).await.unwrap_or(attr) } else { attr })
    }

    pub(super) async fn create(
        &self,
        id: RequestId,
        who: &Credentials,
        (at, mode, spec): (Name, u16, StripeSpec),
        intent: Intent,
    ) -> Result<Opened> {
        let placement = Some(self.place(&at, &spec).await?);
        let prepared = Prepared { placement, open_for_write: intent != Intent::Read, ..Prepared::default() };
        let attr = self.commit(id, who, Change::Make { at, mode, node: Node::File(spec) }, prepared).await?;
        self.open(id, attr.fid, intent, Right::Creator).await
    }

    async fn commit(
        &self,
        id: RequestId,
        who: &Credentials,
        change: Change,
        mut prepared: Prepared,
    ) -> Result<Attr> {
        let adds = !matches!(change, Change::Unlink(_) | Change::RemoveDir(_) | Change::SetAttr { .. });
        prepared.has_room = (adds || mdt::is_far_ahead(id)) && self.group.has_room().await;
        self.group
            .propose::<Result<Attr>>(&Command::Change {
                id,
                who: who.clone(),
                change,
                prepared,
                now: self.node.now(),
            })
            .await?
    }
}
