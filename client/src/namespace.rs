//! The namespace, by FID.

use sheen_proto::inode::{Credentials, FileKind, RenameMode};
use sheen_proto::layout::StripeSpec;
use sheen_proto::mds::{Change, Node, Outcomes, Query, Request, query};
use sheen_proto::shards::ShardSpec;
use sheen_proto::small::Contents;
use sheen_proto::view::View;
use sheen_proto::xattr::{self, XattrMode};
use sheen_proto::{Call, Error, Fid, Result, mds};

use crate::{Attr, Client, Striping};

/// Operations on inodes and names, checked against one user's credentials. Start from [`Fid::ROOT`].
#[derive(Clone)]
pub struct Namespace {
    pub(crate) client: Client,
    pub(crate) credentials: Credentials,
    pub(crate) umask: u16,
    /// Whether the files that it opens serve other users too.
    pub(crate) is_gateway: bool,
    /// Whether the kernel knows of the names that it makes and removes.
    pub(crate) is_kernels: bool,
}

impl Client {
    /// The namespace by FID, as the connecting user.
    pub fn namespace(&self) -> Namespace {
        Namespace { is_gateway: false, ..self.on_behalf_of(self.credentials().clone()) }
    }

    pub(crate) fn on_behalf_of(&self, mut credentials: Credentials) -> Namespace {
        // So that the cache decides as the MDS does. That refuses a user whom the key does not speak for.
        let _ = self.config().key.claim().power.vouch(&mut credentials);
        Namespace { client: self.clone(), credentials, umask: 0, is_gateway: true, is_kernels: false }
    }
}

impl Namespace {
    /// Clears these permission bits in new inodes, unless their directory has a default ACL.
    #[must_use]
    pub fn with_umask(self, umask: u16) -> Self {
        Self { umask, ..self }
    }

    pub(crate) async fn cached(&self, fid: Fid) -> Result<Option<View>> {
        Ok(self.client.session(fid).await?.cache.lock().view(fid).cloned())
    }

    /// Asks the MDT of `fid`.
    pub(crate) async fn query<Q: Call + Into<Query> + Clone>(&self, fid: Fid, query: Q) -> Result<Q::Reply> {
        loop {
            let session = self.client.session(fid).await?;
            let suspensions = session.suspensions();
            match query.clone().into() {
                // These tell of all kinds of inodes.
                Query::Many(_) | Query::Find(_) => session.drain_log().await,
                query => session.until_logged(&query.inodes()).await,
            }
            let request = Request::query(session.id, self.credentials.clone(), query.clone());
            match Box::pin(session.ask(&request)).await {
                Err(Error::Evicted) => {}
                // The MDS no longer knew which inodes the log concerns.
                _ if session.base.logs_names && session.suspensions() != suspensions => {}
                answer => return answer,
            }
        }
    }

    /// Sends `changes` to the MDT of `fid`.
    pub(crate) async fn changes(&self, fid: Fid, changes: Vec<Change>) -> Result<Outcomes> {
        let session = self.client.session(fid).await?;
        let credentials = self.credentials.clone();
        let own = session.clone();
        let work = async move {
            own.registry.backlog().drain().await;
            let names: Vec<_> = changes.iter().flat_map(Change::names).collect();
            let mut aware: Vec<_> = changes.iter().flat_map(Change::inodes).collect();
            aware.extend(names.iter().filter_map(|at| Some(own.cache.lock().name(at)??.fid)));
            aware.sort_unstable();
            aware.dedup();
            let request = |attempt| mds::Modify {
                attempt,
                credentials: credentials.clone(),
                changes: changes.clone(),
                aware: aware.clone(),
            };
            let outcomes = own.change(request, &aware, &names).await;
            // What may be made in a directory depends on its defaults.
            changes
                .iter()
                .filter_map(Change::subject)
                .for_each(|fid| own.cache.lock().delegation.give_up(fid));
            outcomes
        };
        session.to_the_end(work).await
    }

    pub(crate) async fn change(&self, change: Change) -> Result<Attr> {
        let first = change.names().first().map(|at| at.parent).or(change.subject()).unwrap_or(Fid::ROOT);
        let attr =
            self.changes(first, vec![change]).await?.pop().flatten().unwrap_or(Err(Error::Outgrown))?;
        Ok(match self.client.valid_session(attr.fid) {
            Some(session) => session.with_own_writes(attr).into(),
            None => attr.into(),
        })
    }

    /// An inode's attributes, with every write that has returned on any client.
    pub async fn attr(&self, fid: Fid) -> Result<Attr> {
        self.access(fid, 0).await
    }

    /// As [`Namespace::attr`], if the user has the permissions `mask`, as in `access(2)`.
    pub async fn access(&self, fid: Fid, mask: u16) -> Result<Attr> {
        self.whole(self.inode(fid, query::GetAttr { fid, check: mask }, mask).await?.into()).await
    }

    /// The value of an extended attribute. ACLs have the names and the encoding that they have on Linux.
    pub async fn xattr(&self, fid: Fid, name: &[u8]) -> Result<Vec<u8>> {
        if let Some(view) = self.cached(fid).await?
            && let Some(value) = view.xattr(&self.credentials, name)?
        {
            return Ok(value);
        }
        self.query(fid, query::GetXattr { fid, name: name.to_vec() }).await?.ok_or(Error::NoXattr)
    }

    /// The names of an inode's extended attributes.
    pub async fn xattr_names(&self, fid: Fid) -> Result<Vec<Vec<u8>>> {
        match self.cached(fid).await? {
            Some(view) if !view.has_xattrs => Ok(view.acl_names()),
            _ => self.query(fid, query::ListXattrs { fid }).await,
        }
    }

    /// Sets an extended attribute.
    pub async fn set_xattr(&self, fid: Fid, name: &[u8], value: &[u8], mode: XattrMode) -> Result<()> {
        if value.len() > xattr::MAX_VALUE {
            return Err(Error::XattrTooLarge);
        }
        self.change(Change::SetXattr { fid, name: name.to_vec(), value: Some(value.to_vec()), mode })
            .await
            .map(drop)
    }

    /// Removes an extended attribute.
    pub async fn remove_xattr(&self, fid: Fid, name: &[u8]) -> Result<()> {
        self.change(Change::SetXattr { fid, name: name.to_vec(), value: None, mode: XattrMode::Replace })
            .await
            .map(drop)
    }

    /// The target of a symbolic link.
    pub async fn read_link(&self, fid: Fid) -> Result<Vec<u8>> {
        self.query(fid, query::ReadLink { fid }).await
    }

    /// A file's layout, or a directory's default.
    pub async fn striping(&self, fid: Fid) -> Result<Striping> {
        self.query(fid, query::Striping { fid }).await.map(Into::into)
    }

    /// Sets the layout of a directory's future files. An empty `stripe` drops the default.
    pub async fn set_default_stripe(&self, fid: Fid, stripe: StripeSpec) -> Result<()> {
        self.change(Change::SetDefault { fid, stripe }).await.map(drop)
    }

    /// Sets or drops where a directory's future subdirectories go. They inherit that.
    pub async fn set_default_shards(&self, fid: Fid, spec: Option<ShardSpec>) -> Result<()> {
        self.change(Change::SetShardDefault { fid, spec }).await.map(drop)
    }

    /// Makes an inode with the permission bits `mode`.
    pub async fn make(&self, parent: Fid, name: &[u8], mode: u16, node: Node) -> Result<Attr> {
        if let Some(attr) = self.log_make(&self.route(parent, name).0, mode, &node).await? {
            return Ok(attr.into());
        }
        let make = |at| Change::Make {
            at,
            mode,
            umask: self.umask,
            node: node.clone(),
            contents: Contents::default(),
            atime_nanos: None,
            like: None,
        };
        self.routed(&[parent], || self.change(make(self.route(parent, name).0))).await
    }

    /// Gives `fid` a further name.
    pub async fn link(&self, fid: Fid, parent: Fid, name: &[u8]) -> Result<Attr> {
        self.add_link(fid, parent, name, false).await
    }

    pub(crate) async fn add_link(&self, fid: Fid, parent: Fid, name: &[u8], unnamed: bool) -> Result<Attr> {
        self.finish_lazy_close(fid).await?;
        let link = || self.change(Change::Link { fid, at: self.route(parent, name).0, unnamed });
        let linked = match self.log_link(fid, &self.route(parent, name).0).await? {
            Some(attr) => attr.into(),
            None => self.routed(&[parent], link).await?,
        };
        // The link is made, so a failure to learn the newest size must not be reported as its failure.
        Ok(self.attr(fid).await.unwrap_or(linked))
    }

    /// Removes a name that is not a directory's. A file's data is freed once nobody has it open.
    pub async fn unlink(&self, parent: Fid, name: &[u8]) -> Result<Attr> {
        if let Some(attr) = self.log_remove(&self.route(parent, name).0, FileKind::File).await? {
            return Ok(attr.into());
        }
        self.routed(&[parent], || self.change(Change::Unlink(self.route(parent, name).0))).await
    }

    /// Removes an empty directory.
    pub async fn remove_dir(&self, parent: Fid, name: &[u8]) -> Result<Attr> {
        if let Some(attr) = self.log_remove(&self.route(parent, name).0, FileKind::Directory).await? {
            return Ok(attr.into());
        }
        self.routed(&[parent], || self.change(Change::RemoveDir(self.route(parent, name).0))).await
    }

    /// Moves a name, given as a directory and a name in it.
    pub async fn rename(&self, from: (Fid, &[u8]), to: (Fid, &[u8]), mode: RenameMode) -> Result<()> {
        self.move_name(from, to, mode, false).await
    }

    pub(crate) async fn move_name(
        &self,
        from: (Fid, &[u8]),
        to: (Fid, &[u8]),
        mode: RenameMode,
        whiteout: bool,
    ) -> Result<()> {
        let moved = [Some(from), (mode == RenameMode::Exchange).then_some(to)];
        for (directory, name) in moved.into_iter().flatten().filter(|_| self.client.base().lazy_close) {
            if let Ok(moved) = self.resolve(directory, name).await {
                self.finish_lazy_close(moved.fid).await?;
            }
        }
        if mode != RenameMode::Exchange && !whiteout {
            let [from, to] = [from, to].map(|(directory, name)| self.route(directory, name).0);
            if self.log_rename(&from, &to).await?.is_some() {
                return Ok(());
            }
        }
        let rename = || {
            self.change(Change::Rename {
                from: self.route(from.0, from.1).0,
                to: self.route(to.0, to.1).0,
                mode,
                whiteout,
            })
        };
        self.routed(&[from.0, to.0], rename).await.map(drop)
    }
}
