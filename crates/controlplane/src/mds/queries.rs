//! Requests that read the namespace. They commit nothing.

use sheen_proto::inode::{Attr, Credentials, Listing, MAX_NAME};
use sheen_proto::mds::{MAY_EXECUTE, MAY_READ, Name, Striping};
use sheen_proto::{Error, Fid, Result, xattr};

use super::Service;
use super::watchers::Teller;
use crate::mdt::tables::{Body, Inode, Mark};

/// Entries in one answer to a listing.
const LISTING_PAGE: usize = 1024;
/// A listing leaves out longer ACLs, so that it fits in a reply.
const LISTED_ACL_ENTRIES: usize = 64;

impl Service {
    fn tell(&self, teller: &mut Teller<'_>, fid: Fid) -> Result<Inode> {
        self.tables().inode(fid).inspect(|inode| _ = teller.inode(inode))
    }

    pub(super) async fn lookup(
        &self,
        teller: &mut Teller<'_>,
        who: &Credentials,
        at: Name,
    ) -> Result<Option<Attr>> {
        let mut directory = self.tables().inode(at.parent)?;
        let above = directory.directory()?.parent;
        directory.check(who, MAY_EXECUTE)?;
        let watched = teller.inode(&directory);
        let found = match &at.name[..] {
            b"." => Some(at.parent),
            b".." => Some(above),
            name if name.len() > MAX_NAME => return Err(Error::NameTooLong),
            _ => {
                let found = self.tables().entry(&at)?.map(|entry| entry.fid);
                if watched {
                    teller.name(at, found);
                }
                found
            }
        };
        let Some(fid) = found else { return Ok(None) };
        let stored = self.tell(teller, fid)?;
        match self.attr(stored.clone()).await {
            // It was replaced or removed while its objects were being asked.
            Err(Error::Stale) => Err(Error::NotReady),
            // A file on a failed OST must keep its name, or it could not even be deleted.
            Err(Error::Io(_)) => Ok(Some(stored.attr)),
            answer => answer.map(Some),
        }
    }

    pub(super) async fn get_attr(
        &self,
        teller: &mut Teller<'_>,
        who: &Credentials,
        fid: Fid,
        check: u16,
    ) -> Result<Attr> {
        let inode = self.tell(teller, fid)?;
        inode.check(who, check)?;
        self.attr(inode).await
    }

    pub(super) fn read_dir(
        &self,
        teller: &mut Teller<'_>,
        who: &Credentials,
        fid: Fid,
        cursor: u64,
    ) -> Result<Listing> {
        let (mut directory, mut listing) = (self.tables().inode(fid)?, Listing::default());
        listing.newest = directory.directory()?.last_cursor;
        directory.check(who, MAY_READ)?;
        listing.entries = self.tables().listing(fid, cursor, LISTING_PAGE)?;
        if directory.check(who, MAY_EXECUTE).is_err() {
            return Ok(listing);
        }
        let watched = teller.inode(&directory);
        for entry in &mut listing.entries {
            let inode = self.tables().inode(entry.fid)?;
            if watched && inode.acls.entries() <= LISTED_ACL_ENTRIES {
                teller.name(Name { parent: fid, name: entry.name.clone() }, Some(entry.fid));
                teller.inode(&inode);
            }
            entry.attr = (inode.mark() == Mark::Clear).then_some(inode.attr);
        }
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

    pub(super) fn get_xattr(
        &self,
        teller: &mut Teller<'_>,
        who: &Credentials,
        fid: Fid,
        name: &[u8],
    ) -> Result<Option<Vec<u8>>> {
        let inode = self.tell(teller, fid)?;
        match inode.view().xattr(who, name) {
            Ok(None) => self.tables().xattr(&inode, name),
            Err(Error::NoXattr) => Ok(None),
            answer => answer,
        }
    }

    pub(super) fn list_xattrs(
        &self,
        teller: &mut Teller<'_>,
        who: &Credentials,
        fid: Fid,
    ) -> Result<Vec<Vec<u8>>> {
        let inode = self.tell(teller, fid)?;
        let plain = self.tables().xattr_names(&inode)?.into_iter().filter(|name| xattr::is_listed(name, who));
        Ok(plain.chain(inode.view().acl_names()).collect())
    }
}
