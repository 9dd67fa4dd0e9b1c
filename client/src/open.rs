//! Opening regular files, by FID and by name.

use sheen_proto::inode::{Child, FileKind};
use sheen_proto::mds::{Depth, OpenIntent, query};
use sheen_proto::{Error, Fid, Result};

use crate::{Attr, File, Namespace, OpenOptions, SetAttr};

/// How often an open may lose its name to other clients. In a damaged directory it could seem to for ever.
const RACES: usize = 1000;

impl Namespace {
    /// Opens a regular file. The options about creating do not apply.
    pub async fn open(&self, fid: Fid, options: &OpenOptions) -> Result<(Attr, File)> {
        if let Some(opened) = File::log_reopen(self, fid, options).await {
            return Ok(opened);
        }
        if options.truncate {
            // A truncate that could not be followed by the open would destroy data for nothing.
            if options.read {
                match self.access(fid, options.permission_bits()).await {
                    // The size of a damaged file may be unknown.
                    Ok(_) | Err(Error::Io(_)) => {}
                    Err(refusal) => return Err(refusal),
                }
            }
            let set = SetAttr { size: Some(0), ..SetAttr::default() };
            Box::pin(self.set_attr(fid, set, None)).await?;
        }
        let session = self.client.session(fid).await?;
        let small =
            || session.cache.lock().view(fid).is_some_and(|view| view.small && view.unsettled.is_none());
        if options.intent() == OpenIntent::Read && small() {
            self.client.base().prefetch_budget.note_open();
            if session.cache.lock().data(fid).is_none() {
                self.query(fid, query::Inode { fid, depth: Depth::Contents }).await?;
            }
            if let Some(opened) = File::open_cached(self, &session, fid, options).await? {
                return Ok(opened);
            }
        }
        File::open(self.clone(), session, fid, options).await
    }

    /// Opens `name`, making it as `options` say. A symbolic link is not followed.
    pub async fn open_at(&self, parent: Fid, name: &[u8], options: &OpenOptions) -> Result<(Attr, File)> {
        let mut gone = None;
        for _ in 0..RACES {
            if options.create || options.create_new {
                let create = || async {
                    let at = self.route(parent, name).0;
                    if let Some(made) = File::log_create(self, &at, options).await? {
                        return Ok(made);
                    }
                    let session = self.client.session(at.parent).await?;
                    File::create(self.clone(), session, at.parent, Some(at.name), options).await
                };
                match self.routed(&[parent], create).await {
                    Err(Error::Exists) if !options.create_new => {}
                    outcome => return outcome,
                }
            }
            let child = match self.routed(&[parent], || self.reach(parent, name, options)).await {
                Ok(Ok(opened)) => return Ok(opened),
                Ok(Err(child)) if child.kind == FileKind::Symlink => return Err(Error::SymlinkLoop),
                Ok(Err(child)) => child,
                Err(Error::NotFound) if options.create => continue,
                // The file was replaced before it was open, or else the directory is gone.
                Err(Error::Stale) => match self.resolve(parent, name).await {
                    Err(Error::NotFound) if options.create => continue,
                    child => child?,
                },
                Err(error) => return Err(error),
            };
            match self.open(child.fid, options).await {
                // Another client replaced it in between, unless the name still stands for it.
                Err(Error::Stale) if gone.replace(child.fid) != Some(child.fid) => {}
                outcome => return outcome,
            }
        }
        Err(Error::Stale)
    }

    /// Makes a file with no name, as `O_TMPFILE` does. It goes at its last close, unless [`Namespace::link_unnamed`] names it.
    pub async fn open_unnamed(&self, directory: Fid, options: &OpenOptions) -> Result<(Attr, File)> {
        loop {
            let session = self.client.session(directory).await?;
            match File::create(self.clone(), session, directory, None, options).await {
                // A failover has taken it for an orphan before it was open.
                Err(Error::Stale) => _ = self.attr(directory).await?,
                outcome => return outcome,
            }
        }
    }

    /// Opens a name in the request that looks it up, or else says what it stands for.
    async fn reach(
        &self,
        parent: Fid,
        name: &[u8],
        options: &OpenOptions,
    ) -> Result<Result<(Attr, File), Child>> {
        let (at, hashed) = self.route(parent, name);
        let session = self.client.session(at.parent).await?;
        match self.cached_name(&session, &at, hashed) {
            Some(child) => child.map(Err),
            None if options.truncate => self.resolve(parent, name).await.map(Err),
            None => File::open_by_name(self.clone(), session, at, options).await,
        }
    }
}
