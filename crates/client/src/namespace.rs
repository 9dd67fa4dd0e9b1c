//! The namespace, by FID.

use std::sync::Weak;

use serde::de::DeserializeOwned;
use sheen_lnet::Lane;
use sheen_proto::inode::{Attr, Credentials, FileKind, Listing, RenameMode, SetAttr};
use sheen_proto::layout::StripeSpec;
use sheen_proto::mds::{Change, Name, Node, Query, Request, Striping};
use sheen_proto::{Error, Fid, Result};

use crate::{Client, File, OpenOptions};

/// Operations on inodes and names, checked against one user's credentials. Start from [`Fid::ROOT`].
#[derive(Clone)]
pub struct Namespace {
    pub(crate) client: Client,
    pub(crate) credentials: Credentials,
}

fn at(parent: Fid, name: &[u8]) -> Name {
    Name { parent, name: name.to_vec() }
}

impl Namespace {
    async fn query<T: DeserializeOwned>(&self, query: Query) -> Result<T> {
        loop {
            let session = self.client.session().await?;
            let request = Request::Query {
                session: session.id,
                credentials: self.credentials.clone(),
                query: query.clone(),
            };
            match session.call(Lane::Normal, &request).await {
                Err(Error::Evicted) => {}
                answer => return answer,
            }
        }
    }

    async fn change(&self, change: Change) -> Result<Attr> {
        let session = self.client.session().await?;
        let ticket = session.numbers.take();
        session
            .call(
                Lane::Normal,
                &Request::Change { id: ticket.id(), credentials: self.credentials.clone(), change },
            )
            .await
    }

    /// What `name` in the directory `parent` is. The name may be `.` or `..`.
    pub async fn lookup(&self, parent: Fid, name: &[u8]) -> Result<Attr> {
        self.query(Query::Lookup(at(parent, name))).await
    }

    /// An inode's attributes, with every write that has returned on any client.
    pub async fn attr(&self, fid: Fid) -> Result<Attr> {
        self.access(fid, 0).await
    }

    /// As [`Namespace::attr`], if the user has the permissions `mask`, as in `access(2)`.
    pub async fn access(&self, fid: Fid, mask: u16) -> Result<Attr> {
        self.query(Query::GetAttr { fid, check: mask }).await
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
        self.change(Change::Make { at: at(parent, name), mode, node }).await
    }

    /// Gives `fid` a further name.
    pub async fn link(&self, fid: Fid, parent: Fid, name: &[u8]) -> Result<Attr> {
        self.change(Change::Link { fid, at: at(parent, name) }).await
    }

    /// Removes a name that is not a directory's. A file's objects are freed once nobody has it open.
    pub async fn unlink(&self, parent: Fid, name: &[u8]) -> Result<()> {
        self.change(Change::Unlink(at(parent, name))).await.map(drop)
    }

    /// Removes an empty directory.
    pub async fn remove_dir(&self, parent: Fid, name: &[u8]) -> Result<()> {
        self.change(Change::RemoveDir(at(parent, name))).await.map(drop)
    }

    /// Moves a name, given as a directory and a name in it.
    pub async fn rename(&self, from: (Fid, &[u8]), to: (Fid, &[u8]), mode: RenameMode) -> Result<()> {
        self.change(Change::Rename { from: at(from.0, from.1), to: at(to.0, to.1), mode }).await.map(drop)
    }

    /// Changes an inode. If `through` is that file, open for writing, it stands in for write permission.
    pub async fn set_attr(&self, fid: Fid, set: SetAttr, through: Option<&File>) -> Result<Attr> {
        let (truncates, through_handle) =
            (set.size.is_some(), through.is_some_and(|file| file.fid() == fid && file.is_writable()));
        through.map_or(Ok(()), File::check_session)?;
        let attr = self.change(Change::SetAttr { fid, set, through_handle }).await?;
        if truncates {
            // The truncate took this client's lease too.
            let open = self.client.session().await?.state.lock().files.get(&fid).and_then(Weak::upgrade);
            if let Some(file) = open {
                file.ask_again().await;
            }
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
