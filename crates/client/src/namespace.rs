//! The namespace, by FID.

use serde::de::DeserializeOwned;
use sheen_proto::inode::{Attr, Credentials, FileKind, Listing, RenameMode, SetAttr};
use sheen_proto::layout::StripeSpec;
use sheen_proto::mds::{Change, MAY_EXECUTE, Name, Node, Query, Request, Striping};
use sheen_proto::view::View;
use sheen_proto::xattr::{self, XattrMode};
use sheen_proto::{Error, Fid, Result};

use crate::session::Session;
use crate::{Client, File, OpenOptions};

/// Operations on inodes and names, checked against one user's credentials. Start from [`Fid::ROOT`].
#[derive(Clone)]
pub struct Namespace {
    pub(crate) client: Client,
    pub(crate) credentials: Credentials,
    pub(crate) umask: u16,
}

fn at(parent: Fid, name: &[u8]) -> Name {
    Name { parent, name: name.to_vec() }
}

/// The attributes of a cached inode, unless somebody else may be writing to it.
fn known_attr(session: &Session, View { mut attr, unsettled, .. }: View) -> Option<Attr> {
    if let Some(counted) = unsettled {
        attr.absorb(session.open_file(attr.fid)?.written()?, counted);
    }
    Some(attr)
}

impl Namespace {
    /// Clears these permission bits in new inodes, unless their directory has a default ACL.
    #[must_use]
    pub fn with_umask(self, umask: u16) -> Self {
        Self { umask, ..self }
    }

    async fn cached(&self, fid: Fid) -> Result<Option<View>> {
        Ok(self.client.session().await?.cache.lock().view(fid).cloned())
    }

    async fn query<T: DeserializeOwned>(&self, query: Query) -> Result<T> {
        loop {
            let session = self.client.session().await?;
            let request = Request::Query {
                session: session.id,
                credentials: self.credentials.clone(),
                query: query.clone(),
            };
            match Box::pin(session.ask(&request)).await {
                Err(Error::Evicted) => {}
                answer => return answer,
            }
        }
    }

    async fn change(&self, change: Change) -> Result<Attr> {
        let (session, credentials) = (self.client.session().await?, self.credentials.clone());
        let own = session.clone();
        let work = async move {
            let (mut aware, ticket) = (change.inodes(), own.numbers.take());
            aware.extend(change.names().iter().filter_map(|at| own.cache.lock().name(at.parent, &at.name)?));
            let request = Request::Change {
                id: ticket.id(),
                credentials,
                change: change.clone(),
                aware: aware.clone(),
            };
            own.change(&request, &aware, &change.names()).await
        };
        Ok(session.with_own_writes(session.to_the_end(work).await?))
    }

    /// What `name` in the directory `parent` is. The name may be `.` or `..`.
    pub async fn lookup(&self, parent: Fid, name: &[u8]) -> Result<Attr> {
        let session = self.client.session().await?;
        let cached = || {
            let cache = session.cache.lock();
            let directory = cache.view(parent)?;
            let found = match (name, directory.parent?) {
                (b".", _) => Some(parent),
                (b"..", above) => Some(above),
                _ => cache.name(parent, name)?,
            };
            match directory.check(&self.credentials, MAY_EXECUTE).and(found.ok_or(Error::NotFound)) {
                Ok(fid) => cache.view(fid).cloned().map(Ok),
                Err(error) => Some(Err(error)),
            }
        };
        if let Some(attr) = cached().transpose()?.and_then(|view| known_attr(&session, view)) {
            return Ok(attr);
        }
        let found: Option<Attr> = self.query(Query::Lookup(at(parent, name))).await?;
        found.map(|attr| session.with_own_writes(attr)).ok_or(Error::NotFound)
    }

    /// An inode's attributes, with every write that has returned on any client.
    pub async fn attr(&self, fid: Fid) -> Result<Attr> {
        self.access(fid, 0).await
    }

    /// As [`Namespace::attr`], if the user has the permissions `mask`, as in `access(2)`.
    pub async fn access(&self, fid: Fid, mask: u16) -> Result<Attr> {
        let session = self.client.session().await?;
        let cached = session.cache.lock().view(fid).cloned();
        cached.as_ref().map_or(Ok(()), |view| view.check(&self.credentials, mask))?;
        match cached.and_then(|view| known_attr(&session, view)) {
            Some(attr) => Ok(attr),
            None => Ok(session.with_own_writes(self.query(Query::GetAttr { fid, check: mask }).await?)),
        }
    }

    /// The value of an extended attribute. ACLs have the names and the encoding that they have on Linux.
    pub async fn xattr(&self, fid: Fid, name: &[u8]) -> Result<Vec<u8>> {
        if let Some(view) = self.cached(fid).await?
            && let Some(value) = view.xattr(&self.credentials, name)?
        {
            return Ok(value);
        }
        self.query::<Option<_>>(Query::GetXattr { fid, name: name.to_vec() }).await?.ok_or(Error::NoXattr)
    }

    /// The names of an inode's extended attributes.
    pub async fn xattr_names(&self, fid: Fid) -> Result<Vec<Vec<u8>>> {
        match self.cached(fid).await? {
            Some(view) if !view.has_xattrs => Ok(view.acl_names()),
            _ => self.query(Query::ListXattrs(fid)).await,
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

    /// Lists what comes after `cursor`, which starts at 0.
    pub async fn read_dir(&self, fid: Fid, cursor: u64) -> Result<Listing> {
        self.query(Query::ReadDir { fid, cursor }).await
    }

    /// The target of a symbolic link.
    pub async fn read_link(&self, fid: Fid) -> Result<Vec<u8>> {
        self.query(Query::ReadLink(fid)).await
    }

    /// A file's layout, or a directory's default.
    pub async fn striping(&self, fid: Fid) -> Result<Striping> {
        self.query(Query::Striping(fid)).await
    }

    /// Sets the layout of a directory's future files. An empty `stripe` drops the default.
    pub async fn set_default_stripe(&self, fid: Fid, stripe: StripeSpec) -> Result<()> {
        self.change(Change::SetDefault { fid, stripe }).await.map(drop)
    }

    /// Makes an inode with the permission bits `mode`.
    pub async fn make(&self, parent: Fid, name: &[u8], mode: u16, node: Node) -> Result<Attr> {
        self.change(Change::Make { at: at(parent, name), mode, umask: self.umask, node }).await
    }

    /// Gives `fid` a further name.
    pub async fn link(&self, fid: Fid, parent: Fid, name: &[u8]) -> Result<Attr> {
        self.change(Change::Link { fid, at: at(parent, name) }).await
    }

    /// Removes a name that is not a directory's. A file's objects are freed once nobody has it open.
    pub async fn unlink(&self, parent: Fid, name: &[u8]) -> Result<Attr> {
        self.change(Change::Unlink(at(parent, name))).await
    }

    /// Removes an empty directory.
    pub async fn remove_dir(&self, parent: Fid, name: &[u8]) -> Result<Attr> {
        self.change(Change::RemoveDir(at(parent, name))).await
    }

    /// Moves a name, given as a directory and a name in it.
    pub async fn rename(&self, from: (Fid, &[u8]), to: (Fid, &[u8]), mode: RenameMode) -> Result<()> {
        self.change(Change::Rename { from: at(from.0, from.1), to: at(to.0, to.1), mode }).await.map(drop)
    }

    /// Changes an inode. If `through` is that file, open for writing, it stands in for write permission.
    pub async fn set_attr(&self, fid: Fid, set: SetAttr, through: Option<&File>) -> Result<Attr> {
        let (truncates, takes_lease) = (set.size.is_some(), set.size.is_some() || set.relaxed.is_some());
        let through_handle = through.is_some_and(|file| file.fid() == fid && file.is_writable());
        through.map_or(Ok(()), File::check_session)?;
        let open = self.client.session().await?.open_file(fid);
        if let Some(file) = &open {
            file.send_relaxed().await;
        }
        let attr = self.change(Change::SetAttr { fid, set, through_handle }).await?;
        if let Some(file) = open.filter(|_| takes_lease) {
            if truncates {
                file.note_truncate();
            }
            let session = file.session.clone();
            let ask = async move {
                file.ask_again().await;
                Ok(())
            };
            session.to_the_end(ask).await?;
        }
        Ok(attr)
    }

    /// Opens a regular file. The options about creating do not apply.
    pub async fn open(&self, fid: Fid, options: &OpenOptions) -> Result<(Attr, File)> {
        if options.truncate {
            // A truncate that could not be followed by the open would destroy data for nothing.
            if options.read {
                self.access(fid, options.permission_bits()).await?;
            }
            let mut set = SetAttr::default();
            (set.size, set.drop_privileges) = (Some(0), self.credentials.uid != 0);
            self.set_attr(fid, set, None).await?;
        }
        File::open(self.clone(), self.client.session().await?, fid, options).await
    }

    /// Opens `name`, making it as `options` say. A symbolic link is not followed.
    pub async fn open_at(&self, parent: Fid, name: &[u8], options: &OpenOptions) -> Result<(Attr, File)> {
        loop {
            if options.create || options.create_new {
                match File::create(self.clone(), self.client.session().await?, at(parent, name), options)
                    .await
                {
                    Err(Error::Exists) if !options.create_new => {}
                    outcome => return outcome,
                }
            }
            let fid = match self.lookup(parent, name).await {
                Ok(attr) if attr.kind == FileKind::Symlink => return Err(Error::SymlinkLoop),
                Err(Error::NotFound) if options.create => continue,
                found => found?.fid,
            };
            match self.open(fid, options).await {
                // Another client replaced it in between.
                Err(Error::Stale) => {}
                outcome => return outcome,
            }
        }
    }
}
