//! Requests that read the namespace. They commit nothing.

use std::rc::Rc;

use sheen_proto::capability::Access;
use sheen_proto::inode::{Attr, Child, Credentials, FileKind, MAX_NAME};
use sheen_proto::layout::StripeRules;
use sheen_proto::mds::{
    Depth, Found, Gathered, Links, MAX_AT_ONCE, MAY_EXECUTE, MAY_READ, Name, Query, Storage, Striping, query,
};
use sheen_proto::shards::Sharding;
use sheen_proto::{Call, Error, Fid, Result, SessionId, encode, xattr};

use crate::metadata::mds::grants::{Grantor, MAX_TOLD_BYTES};
use crate::metadata::mds::service::Service;
use crate::metadata::mdt::inode::{Body, File, Inode, WriteState};
use crate::metadata::mdt::rows::Entry;
use crate::metadata::plan::Item;

impl Service {
    pub(crate) async fn query(
        self: &Rc<Self>,
        session: SessionId,
        who: &Credentials,
        query: Query,
    ) -> Result<Vec<u8>> {
        let grantor = &mut self.grantor(session);
        let answer = match query {
            Query::Lookup(query::Lookup { at, depth }) => {
                self.lookup(grantor, who, &at, depth).await.map(query::Lookup::ok)
            }
            Query::Inode(query::Inode { fid, depth }) => {
                let inode = self.sure_inode(fid).await?;
                if depth == Depth::Contents {
                    self.follow_link(grantor, who, fid)?;
                }
                self.describe(grantor, who, inode, depth).await.map(query::Inode::ok)
            }
            Query::Many(query::Many { names, depth }) => {
                Ok(query::Many::ok(self.many(session, who, &names, depth).await))
            }
            Query::GetAttr(query::GetAttr { fid, check }) => {
                let inode = self.tell(grantor, fid).await?;
                inode.check(who, check)?;
                self.attr_for(session, inode).await.map(query::GetAttr::ok)
            }
            Query::ReadDir(query::ReadDir { fid, cursor }) => {
                self.read_dir(grantor, who, fid, cursor).await.map(query::ReadDir::ok)
            }
            Query::Find(query::Find { fid, cursor, filter, depth }) => {
                self.find(session, who, fid, cursor, &filter, depth).await.map(query::Find::ok)
            }
            Query::Sharding(query::Sharding { fid }) => {
                let inode = self.sure_inode(fid).await?;
                let sharding = Sharding::new(inode.shards().to_vec(), inode.directory()?.shard_default);
                Ok(query::Sharding::ok(sharding))
            }
            Query::ReadLink(query::ReadLink { fid }) => match self.inode_or_lingering(fid)?.body {
                Body::Symlink(target) => Ok(query::ReadLink::ok(target)),
                _ => Err(Error::invalid("not a symbolic link")),
            },
            Query::Links(_) if who.uid != 0 => Err(Error::NotPermitted),
            Query::Links(query::Links { fid, after }) => {
                let of = self.sure_inode(fid).await?.whole();
                let names = self.tables().links(fid, after.as_ref(), MAX_AT_ONCE)?;
                Ok(query::Links::ok(Links { of, names }))
            }
            Query::Striping(query::Striping { fid }) => self.striping(fid).await.map(query::Striping::ok),
            Query::OwnDefault(query::OwnDefault { fid }) => {
                Ok(query::OwnDefault::ok(self.sure_inode(fid).await?.directory()?.default.clone()))
            }
            Query::GetXattr(query::GetXattr { fid, name }) => {
                let inode = self.tell(grantor, fid).await?;
                match inode.view(false).xattr(who, &name) {
                    Ok(None) => self.tables().xattr(&inode, &name),
                    Err(Error::NoXattr) => Ok(None),
                    answer => answer,
                }
                .map(query::GetXattr::ok)
            }
            Query::ListXattrs(query::ListXattrs { fid }) => {
                let inode = self.tell(grantor, fid).await?;
                let plain =
                    self.tables().xattr_names(&inode)?.into_iter().filter(|name| xattr::is_listed(name, who));
                Ok(query::ListXattrs::ok(plain.chain(inode.view(false).acl_names()).collect()))
            }
        };
        // A pair is encoded as its halves in turn.
        Ok([answer?, encode(&grantor.cache_grants)].concat())
    }

    async fn tell(&self, grantor: &mut Grantor<'_>, fid: Fid) -> Result<Inode> {
        self.sure_inode(fid).await.inspect(|inode| _ = grantor.inode(inode))
    }

    fn entry_in(&self, shard: &Inode, at: &Name) -> Result<Option<Entry>> {
        match at.name.len() {
            ..=MAX_NAME if shard.shard_for(&at.name) == at.parent => self.tables().entry(at),
            ..=MAX_NAME => Err(Error::WrongShard),
            _ => Err(Error::NameTooLong),
        }
    }

    /// What a name stands for. If the session is walking the directory, it is also told the next names to `depth`.
    pub(crate) async fn resolve_name(
        &self,
        grantor: &mut Grantor<'_>,
        who: &Credentials,
        at: &Name,
        depth: Depth,
    ) -> Result<Option<Child>> {
        self.until_sure(|item| {
            matches!(item, Item::Name(name) if name == at) || *item == Item::Inode(at.parent)
        })
        .await;
        let shard = self.tables().inode(at.parent)?;
        let above = shard.directory()?.parent;
        shard.check(who, MAY_EXECUTE)?;
        let watched = grantor.inode(&shard);
        let kind = FileKind::Directory;
        let entry = match &at.name[..] {
            b"." => return Ok(Some(Child { fid: at.parent, kind })),
            b".." => return Ok(Some(Child { fid: above, kind })),
            _ => self.entry_in(&shard, at)?,
        };
        if watched {
            grantor.name(at.clone(), entry.map(|entry| entry.child));
            match entry {
                Some(entry) => self.tell_ahead(grantor, who, &shard, entry.cursor, depth)?,
                None => self.tell_all(grantor, who, &shard)?,
            }
        }
        Ok(entry.map(|entry| entry.child))
    }

    /// The inode, if it is here, no transaction is about to change it, and no log may have.
    pub(crate) fn at_hand(&self, fid: Fid) -> Result<Option<Inode>> {
        self.at_hand_for(None, fid)
    }

    /// As [`Service::at_hand`], for a request that its session sends only once its own log is committed.
    pub(crate) fn at_hand_for(&self, session: Option<SessionId>, fid: Fid) -> Result<Option<Inode>> {
        if self.delegations.borrow().holder(fid).is_some_and(|holder| Some(holder) != session) {
            return Ok(None);
        }
        let sure =
            fid.mdt() == self.fids.mdt && !self.transactions.is_in_doubt(|item| *item == Item::Inode(fid));
        if sure { self.tables().find(fid) } else { Ok(None) }
    }

    async fn lookup(
        &self,
        grantor: &mut Grantor<'_>,
        who: &Credentials,
        at: &Name,
        depth: Depth,
    ) -> Result<Option<Found>> {
        let Some(child) = self.resolve_name(grantor, who, at, depth).await? else { return Ok(None) };
        let inode = if depth == Depth::Entry { None } else { self.at_hand(child.fid)? };
        let Some(inode) = inode else { return Ok(Some(Found { child, attr: None })) };
        match self.describe(grantor, who, inode, depth).await {
            // It was replaced or removed while its objects were being asked.
            Err(Error::Stale) => Err(Error::NotReady),
            attr => Ok(Some(Found { child, attr: Some(attr?) })),
        }
    }

    async fn describe(
        &self,
        grantor: &mut Grantor<'_>,
        who: &Credentials,
        inode: Inode,
        depth: Depth,
    ) -> Result<Attr> {
        grantor.inode_to(&inode, who, depth);
        let stored = inode.attr.clone();
        match self.attr_for(grantor.session, inode).await {
            // A file on a failed OST must keep its name, or it could not even be deleted.
            Err(Error::Io(_)) => Ok(stored),
            answer => answer,
        }
    }

    async fn many(&self, session: SessionId, who: &Credentials, names: &[Name], depth: Depth) -> Gathered {
        let mut gathered = Gathered::new();
        let mut bytes = 0;
        for siblings in names[..names.len().min(MAX_AT_ONCE)].chunk_by(|one, next| one.parent == next.parent)
        {
            let shard = self.sure_inode(siblings[0].parent).await.and_then(|shard| {
                shard.directory()?;
                shard.check(who, MAY_EXECUTE).map(|()| shard)
            });
            for at in siblings {
                let found = shard
                    .as_ref()
                    .map_err(Error::clone)
                    .and_then(|shard| self.one_of_many(session, who, shard, at, depth));
                bytes += match &found {
                    Ok(Some((_, Some(Storage::Inode { contents, .. })))) => contents.data().len(),
                    Ok(Some((_, Some(Storage::Objects(layout, _))))) => 4 * layout.osts().len(),
                    _ => 0,
                };
                gathered.push(found.transpose());
                if bytes >= MAX_TOLD_BYTES {
                    return gathered;
                }
            }
        }
        gathered
    }

    fn one_of_many(
        &self,
        session: SessionId,
        who: &Credentials,
        shard: &Inode,
        at: &Name,
        depth: Depth,
    ) -> Result<Option<(Attr, Option<Storage>)>> {
        if matches!(&at.name[..], b"." | b"..")
            || self.transactions.is_in_doubt(|item| matches!(item, Item::Name(name) if name == at))
        {
            return Ok(None);
        }
        let child = self.entry_in(shard, at)?.ok_or(Error::NotFound)?.child;
        if self.absences.borrow().may_have(session, child.fid) {
            return Ok(None);
        }
        let Some(inode) = self.at_hand_for(Some(session), child.fid)?.filter(|inode| self.is_whole(inode))
        else {
            return Ok(None);
        };
        if depth < Depth::Contents {
            return Ok(Some((inode.attr, None)));
        }
        let storage = match &inode.body {
            Body::Small(small) => {
                Storage::Inode { contents: self.tables().contents(&inode)?, limit: small.spec.small_up_to() }
            }
            Body::File(File { layout, write_state: WriteState::Clear, .. })
                if !self.recheck.doubts(child.fid) =>
            {
                Storage::Objects(
                    layout.clone(),
                    self.node.signer.issue(
                        self.sessions.identity(session)?,
                        child.fid,
                        layout,
                        inode.made(),
                        Access::Read,
                        self.node.now(),
                    ),
                )
            }
            _ => return Ok(None),
        };
        inode.check(who, MAY_READ)?;
        Ok(Some((inode.attr, Some(storage))))
    }

    /// Whether the inode's own attributes are all there is to know.
    pub(crate) fn is_whole(&self, inode: &Inode) -> bool {
        inode.attr.shards == 1 && !self.is_unsettled(inode)
    }

    async fn striping(&self, fid: Fid) -> Result<Striping> {
        let inode = self.sure_inode(fid).await?;
        match &inode.body {
            Body::Directory(_) => self.inherited(fid).await.map(Striping::Directory),
            Body::File(file) => Ok(Striping::File(file.layout.clone())),
            Body::Small(small) => Ok(Striping::Small(small.spec.clone())),
            _ => Err(Error::invalid("not a regular file")),
        }
    }
}
