//! Striped directories: sending a name to its shard, and adding up what the shards know.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use sheen_cluster::job;
use sheen_proto::inode::Attr;
use sheen_proto::mds::{Name, query};
use sheen_proto::shards::{Sharding, shard_of};
use sheen_proto::{Error, Fid, Result};
use tokio::sync::oneshot;
use tokio::time::timeout;

use crate::Namespace;

/// A directory's attributes wait this long for a shard: longer than a failover and its grace period.
const PATIENCE: Duration = Duration::from_secs(13);

impl Namespace {
    fn known_shards(&self, directory: Fid) -> Option<Arc<[Fid]>> {
        self.client.base().shards.lock().get(directory)
    }

    fn with_known_shards(&self, directories: &[Fid]) -> Vec<Fid> {
        let shards =
            |directory: &Fid| self.known_shards(*directory).map_or(vec![*directory], |all| all.to_vec());
        directories.iter().flat_map(shards).collect()
    }

    /// Where `name` is, as far as is known, and whether that is because the directory is known to be striped.
    pub(crate) fn route(&self, directory: Fid, name: &[u8]) -> (Name, bool) {
        let shards = self.known_shards(directory);
        let hashed = shards
            .as_deref()
            .filter(|_| !matches!(name, b"." | b".."))
            .and_then(|shards| shard_of(shards, name));
        (Name { parent: hashed.unwrap_or(directory), name: name.to_vec() }, shards.is_some())
    }

    /// How a directory is spread over the MDTs.
    pub async fn sharding(&self, directory: Fid) -> Result<Sharding> {
        let sharding: Sharding = self.query(directory, query::Sharding { fid: directory }).await?;
        if sharding.shards.first() != Some(&directory) {
            return Err(Error::Stale);
        }
        if sharding.shards.len() > 1 {
            self.client.base().shards.lock().learn(directory, &sharding.shards);
        }
        Ok(sharding)
    }

    pub(crate) async fn shards(&self, directory: Fid) -> Result<Arc<[Fid]>> {
        match self.known_shards(directory) {
            Some(shards) => Ok(shards),
            None if self.cached(directory).await?.is_some_and(|view| view.attr.shards == 1) => {
                Ok([directory].into())
            }
            None => Ok(Box::pin(self.sharding(directory)).await?.shards.into()),
        }
    }

    /// Runs `attempt`, and again if it fails for not knowing that one of `directories` is striped.
    pub(crate) async fn routed<T, F: Future<Output = Result<T>>>(
        &self,
        directories: &[Fid],
        attempt: impl Fn() -> F,
    ) -> Result<T> {
        // Once is enough, unless the lists are dropped just then. Damaged shards may disown a name for ever.
        for _ in 0..3 {
            match attempt().await {
                Err(Error::WrongShard) => {}
                Err(Error::Stale) => {
                    // A further shard may go a moment before the first.
                    return Err(Box::pin(self.explain_stale(&self.with_known_shards(directories))).await);
                }
                outcome => return outcome,
            }
            let mut striped = false;
            for directory in directories {
                match Box::pin(self.sharding(*directory)).await {
                    Err(Error::Stale) => return Err(Box::pin(self.explain_stale(directories)).await),
                    sharding => striped |= sharding?.shards.len() > 1,
                }
            }
            striped.then_some(()).ok_or(Error::WrongShard)?;
        }
        Err(Error::WrongShard)
    }

    /// The error for a call on names in `directories` that has met an inode that is gone. As on Linux, a removed
    /// directory has no names. A gateway's protocol may say otherwise.
    pub(crate) async fn explain_stale(&self, directories: &[Fid]) -> Error {
        for &fid in directories.iter().filter(|fid| !self.is_gateway && !fid.is_read_only()) {
            if self.query(fid, query::GetAttr { fid, check: 0 }).await == Err(Error::Stale) {
                return Error::NotFound;
            }
        }
        Error::Stale
    }

    /// Completes the attributes of a directory's first shard. A shard that is away is left out, or no path through the
    /// others would work. The link count is then 1, which programs take for unknown.
    pub(crate) async fn whole(&self, mut attr: crate::Attr) -> Result<crate::Attr> {
        if attr.shards < 2 || attr.nlink == 0 {
            return Ok(attr);
        }
        let shards = self.shards(attr.fid).await?;
        let others =
            Box::pin(join_all(shards[1..].iter().map(|shard| self.shard_attr(*shard)).collect::<Vec<_>>()))
                .await;
        for shard in others.iter().flatten() {
            attr.nlink = attr.nlink.saturating_add(shard.nlink.saturating_sub(2));
            attr.shard_times = attr.shard_times.wrapping_add(shard.ctime.wrapping_nanos());
            attr.mtime = attr.mtime.max(shard.mtime);
            attr.ctime = attr.ctime.max(shard.ctime);
        }
        if others.contains(&None) {
            attr.nlink = 1;
        }
        Ok(attr)
    }

    async fn shard_attr(&self, shard: Fid) -> Option<Attr> {
        if let Some(attr) = self
            .client
            .valid_session(shard)
            .and_then(|session| Some(session.cache.lock().view(shard)?.attr.clone()))
        {
            return Some(attr);
        }
        if self.client.base().shards.lock().is_absent(shard.mdt()) {
            return None;
        }
        let namespace = self.clone();
        let (done, answer) = oneshot::channel();
        self.client.base().env.spawn(job::carry(async move {
            let mut ask = std::pin::pin!(namespace.query(shard, query::GetAttr { fid: shard, check: 0 }));
            let early = timeout(PATIENCE, &mut ask).await;
            let shards = &namespace.client.base().shards;
            let first_to_miss = early.is_err() && shards.lock().note_absent(shard.mdt());
            let early = early.unwrap_or(Err(Error::NotReady));
            let _ = done.send(
                early.inspect_err(|error| tracing::debug!("leaving out the shard {shard}: {error}")).ok(),
            );
            if first_to_miss {
                let _ = ask.await;
                shards.lock().note_back(shard.mdt());
            }
        }));
        answer.await.ok().flatten()
    }
}
