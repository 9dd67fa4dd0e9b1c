//! From a name to its inode, which may be on another MDT.

use sheen_proto::inode::{Attr, Child, FileKind, MAX_NAME};
use sheen_proto::mds::{Depth, Found, MAY_EXECUTE, Name, Query, query};
use sheen_proto::view::View;
use sheen_proto::{Call, Error, Fid, Result};

use crate::Namespace;
use crate::file::OpenFile;
use crate::session::Session;

/// The attributes of a cached inode, unless somebody else may be writing to it.
pub(crate) fn known_attr(
    session: &Session<OpenFile>,
    View { mut attr, unsettled, .. }: View,
) -> Option<Attr> {
    if let Some(counted) = unsettled {
        attr.absorb(session.open_file(attr.fid)?.written()?, counted);
        attr.being_written = true;
    }
    Some(attr)
}

impl Namespace {
    /// What the cache says of a name. `hashed` says that it has been sent to its shard.
    pub(crate) fn cached_name(
        &self,
        session: &Session<OpenFile>,
        at: &Name,
        hashed: bool,
    ) -> Option<Result<Child>> {
        let cache = session.cache.lock();
        let kind = FileKind::Directory;
        let shard = cache
            .view(at.parent)
            .filter(|shard| (hashed || shard.attr.shards == 1) && at.name.len() <= MAX_NAME)?;
        let found = match (&at.name[..], shard.parent?) {
            (b".", _) => Some(Child { fid: at.parent, kind }),
            (b"..", above) => Some(Child { fid: above, kind }),
            _ => cache.name(at)?,
        };
        Some(shard.check(&self.credentials, MAY_EXECUTE).and(found.ok_or(Error::NotFound)))
    }

    async fn find_name(&self, parent: Fid, name: &[u8], depth: Depth) -> Result<Found> {
        let attempt = || async {
            let (at, hashed) = self.route(parent, name);
            let session = self.client.session(at.parent).await?;
            if let Some(child) = self.cached_name(&session, &at, hashed).transpose()? {
                let here = child.fid.mdt() == at.parent.mdt();
                let view = session.cache.lock().view(child.fid).filter(|_| depth > Depth::Entry).cloned();
                let attr = view.and_then(|view| known_attr(&session, view));
                // An inode of this MDT is asked for by its name, so that the MDS can tell a walk.
                if attr.is_some() || !here || depth == Depth::Entry {
                    return Ok(Found { child, attr });
                }
            }
            let found: Option<Found> = self.query(at.parent, query::Lookup { at, depth }).await?;
            let found = found.ok_or(Error::NotFound)?;
            Ok(Found { attr: found.attr.map(|attr| session.with_own_writes(attr)), ..found })
        };
        self.routed(&[parent], attempt).await
    }

    /// What a name stands for. It needs only the MDT of the name.
    pub(crate) async fn resolve(&self, parent: Fid, name: &[u8]) -> Result<Child> {
        Ok(self.find_name(parent, name, Depth::Entry).await?.child)
    }

    /// What `name` in the directory `parent` is. The name may be `.` or `..`.
    pub async fn lookup(&self, parent: Fid, name: &[u8]) -> Result<crate::Attr> {
        self.lookup_to(parent, name, Depth::Inode).await
    }

    pub(crate) async fn lookup_to(&self, parent: Fid, name: &[u8], depth: Depth) -> Result<crate::Attr> {
        let mut gone = None;
        loop {
            let Found { child: Child { fid, .. }, attr } = self.find_name(parent, name, depth).await?;
            let whole = async {
                match attr {
                    Some(attr) => self.whole(attr.into()).await,
                    None => self.whole(self.inode(fid, query::Inode { fid, depth }, 0).await?.into()).await,
                }
            };
            match whole.await {
                // It was removed in between, unless the name still stands for it.
                Err(Error::Stale) if gone.replace(fid) != Some(fid) => {}
                outcome => return outcome,
            }
        }
    }

    /// An inode's own attributes, from the cache if the user has the permissions `mask`, or else by `query`.
    pub(crate) async fn inode(
        &self,
        fid: Fid,
        query: impl Call<Reply = Attr> + Into<Query> + Clone,
        mask: u16,
    ) -> Result<Attr> {
        let session = self.client.session(fid).await?;
        let cached = session.cache.lock().view(fid).cloned();
        cached.as_ref().map_or(Ok(()), |view| view.check(&self.credentials, mask))?;
        match cached.and_then(|view| known_attr(&session, view)) {
            Some(attr) => Ok(attr),
            None => Ok(session.with_own_writes(self.query(fid, query).await?)),
        }
    }
}
