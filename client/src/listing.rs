//! Listing a directory, one shard after another.

use std::sync::Arc;

use sheen_cluster::job;
use sheen_hw::Task;
use sheen_proto::inode::Listing;
use sheen_proto::mds::{MAY_EXECUTE, MAY_READ, query};
use sheen_proto::shards::CURSOR_BITS;
use sheen_proto::{Error, Fid, Result};
use tokio::sync::oneshot;

use crate::{DirEntry, Namespace};

/// A listing in progress. It returns each name that stays exactly once, and ends although names are added.
pub struct ReadDir {
    namespace: Namespace,
    shards: Arc<[Fid]>,
    /// For each shard that has been begun, the highest cursor that it had then.
    ends: Vec<Option<u64>>,
    /// The request for what comes after this cursor.
    ahead: Option<(u64, Task, oneshot::Receiver<Result<Listing>>)>,
}

/// A shard's index, and a cursor of that shard.
fn split(cursor: u64) -> (usize, u64) {
    ((cursor >> CURSOR_BITS).try_into().unwrap_or(usize::MAX), cursor & ((1 << CURSOR_BITS) - 1))
}

impl Namespace {
    /// Starts a listing.
    pub async fn read_dir(&self, directory: Fid) -> Result<ReadDir> {
        let shards = match self.shards(directory).await {
            Err(Error::Stale) => Err(self.explain_stale(&[directory]).await),
            shards => shards,
        }?;
        Ok(ReadDir { namespace: self.clone(), ends: vec![None; shards.len()], shards, ahead: None })
    }

    /// Part of one shard, from the cache if that has it.
    async fn list_shard(&self, fid: Fid, cursor: u64) -> Result<Listing> {
        let session = self.client.session(fid).await?;
        let watched_since = {
            let cache = session.cache.lock();
            // Snapshots come and go without a notice.
            let shard = cache.view(fid).filter(|_| !fid.is_read_only());
            if shard.is_some_and(|shard| shard.check(&self.credentials, MAY_READ | MAY_EXECUTE).is_ok())
                && let Some(listing) = cache.listing(fid, cursor)
            {
                return Ok(listing);
            }
            shard.map(|_| cache.now())
        };
        let listing = self.query(fid, query::ReadDir { fid, cursor }).await?;
        if let Some(sent) = watched_since {
            session.cache.lock().learn_listing(fid, cursor, &listing, sent);
        }
        Ok(listing)
    }
}

impl ReadDir {
    fn request(&self, cursor: u64) -> impl Future<Output = Result<Listing>> + use<> {
        let namespace = self.namespace.clone();
        let (shard, cursor) = split(cursor);
        let fid = self.shards[shard];
        async move {
            match namespace.list_shard(fid, cursor).await {
                Err(Error::Stale) => Err(namespace.explain_stale(&[fid]).await),
                listing => listing,
            }
        }
    }

    /// Some entries after `cursor`, which is 0 or an entry's, and none at the end. They exclude `.` and `..`.
    pub async fn after(&mut self, mut cursor: u64) -> Result<Vec<DirEntry>> {
        while let (shard, within) = split(cursor)
            && let Some(&end) = self.ends.get(shard)
        {
            if end.is_none_or(|end| within < end) {
                let listing = match self.ahead.take() {
                    Some((at, _task, answer)) if at == cursor => answer.await.unwrap_or(Err(Error::NotReady)),
                    _ => self.request(cursor).await,
                };
                let Listing { mut entries, newest } = listing?;
                let end = *self.ends[shard].get_or_insert(newest);
                let base = cursor - within;
                entries.retain(|entry| entry.cursor <= end);
                entries.iter_mut().for_each(|entry| entry.cursor += base);
                if let Some(last) = entries.last().map(|last| last.cursor) {
                    if last - base < end {
                        let request = self.request(last);
                        let (done, answer) = oneshot::channel();
                        let task = self
                            .namespace
                            .client
                            .base()
                            .env
                            .task(job::carry(async move { drop(done.send(request.await)) }));
                        self.ahead = Some((last, task, answer));
                    }
                    return Ok(entries.into_iter().map(Into::into).collect());
                }
            }
            cursor = (shard as u64 + 1) << CURSOR_BITS;
        }
        Ok(Vec::new())
    }
}
