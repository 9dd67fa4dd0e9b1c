//! Bringing a replica back into the chain while writes go on.
//!
//! It first takes every live operation. Then the head compares digests with it, without a range lock: a
//! byte that a live operation touches becomes the same on both, and any other stays as it was seen.
//! What differs is looked at again under a range lock, and copied. The snapshot versions come last: only once the live rows
//! are the same does a live operation add the same to them.

use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::join_all;
use sheen_proto::checksum_block::CHUNK;
use sheen_proto::map::{Phase, Replica};
use sheen_proto::mgs::Reshape;
use sheen_proto::scrub::{Cursor, START};
use sheen_proto::{Error, ReplicaIndex, Result};
use tokio::time::Instant;

use super::Term;
use super::link::Link;
use super::peer::{Digests, Runs};
use crate::store::runs::select;
use crate::store::{Capacity, Footprint, Image, Listed, Op, Page};

const RETRY: Duration = Duration::from_millis(500);
/// A replica that leaves again within this time waits longer and longer, up to this, before it is
/// brought back. Each departure is a pause for the clients.
const FLAPPING: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Pass {
    /// Frees what was deleted meanwhile, so that there is room for the rest.
    Holes,
    Objects,
    Data,
}

/// How much of the data has been compared.
struct Progress {
    done_bytes: u64,
    total_bytes: u64,
}

impl Progress {
    fn percent(&self) -> Option<u8> {
        u8::try_from((self.done_bytes * 100).checked_div(self.total_bytes).unwrap_or(0).min(99)).ok()
    }
}

impl Term {
    /// Resyncs one of the replicas that are out of the chain, as soon as one answers.
    pub(super) async fn bring_back(self: &Rc<Self>) -> Result<()> {
        let is_due =
            |place: &Replica| !place.in_sync && !place.nids.is_empty() && place.phase != Phase::Leaving;
        let absent = self.chain.iter().filter(|(_, place)| is_due(place));
        let began = Instant::now();
        while absent.clone().next().is_some() {
            for (replica, _) in absent.clone() {
                let recent = self
                    .site
                    .rejoined
                    .borrow()
                    .get(&replica)
                    .copied()
                    .filter(|(when, _)| *when + FLAPPING > began);
                let wait = recent.map_or(Duration::ZERO, |(_, waited)| (2 * waited).clamp(RETRY, FLAPPING));
                if recent.map_or(began, |(when, _)| when.max(began)).elapsed() >= wait {
                    self.attempt(replica, wait).await;
                }
            }
            self.pause(RETRY).await?;
        }
        Ok(())
    }

    async fn attempt(self: &Rc<Self>, replica: ReplicaIndex, waited: Duration) {
        let link = Link::new(replica, &self.ended);
        let name = format!("{}.{}", self.site.device.target, replica.0);
        link.binding.set(false);
        self.watch(&link);
        // With the floor past them, operations that an earlier attempt gave up on cannot land late.
        if let Ok(standing) = async { self.drain().await.and(self.standing_of(Some(&link)).await) }.await {
            self.progress.set(Some(0));
            match self.resync(&link, standing.capacity).await {
                Ok(()) if !link.over.is_cancelled() => {
                    link.binding.set(true);
                    self.site.rejoined.borrow_mut().insert(replica, (Instant::now(), waited));
                    tracing::info!("{name} is in sync");
                    self.reshape(replica, Reshape::Promote).await;
                    return self.ended.cancelled().await;
                }
                _ if self.ended.is_cancelled() => {}
                Ok(()) | Err(Error::NotReady) => {
                    tracing::warn!("the resync of {name} was broken off: {}", link.fault())
                }
                Err(cause) => tracing::warn!("cannot resync {name}: {cause}"),
            }
            self.site.rejoined.borrow_mut().insert(replica, (Instant::now(), waited));
        }
        link.over.cancel();
        self.joiner.take();
        self.progress.set(None);
    }

    async fn resync(&self, link: &Rc<Link>, capacity: Capacity) -> Result<()> {
        let store = &self.site.store;
        let used_bytes = store.health()?.used_bytes;
        if !store.fits_in(capacity) {
            return Err(Error::invalid("its device is too small for the data"));
        }
        self.repair(Some(link), Op::ClearSessions, Bytes::new()).await?;
        let mut progress = Progress { done_bytes: 0, total_bytes: used_bytes };
        self.compare(link, Pass::Holes, Listed::Chunks, &mut progress).await?;
        self.joiner.replace(Some(link.clone()));
        self.drain().await?;
        for op in store.export_sessions() {
            self.repair(Some(link), op, Bytes::new()).await?;
        }
        self.compare(link, Pass::Objects, Listed::Objects, &mut progress).await?;
        self.compare(link, Pass::Data, Listed::Chunks, &mut progress).await?;
        self.drain().await?;
        self.compare(link, Pass::Objects, Listed::ObjectVersions, &mut progress).await?;
        self.compare(link, Pass::Data, Listed::ChunkVersions, &mut progress).await?;
        // What was compared or exported may show operations that are still on their way.
        self.drain().await
    }

    async fn compare(&self, link: &Link, pass: Pass, listed: Listed, progress: &mut Progress) -> Result<()> {
        let mut next = Some(START);
        let at_once = if pass == Pass::Data { 8 } else { 64 };
        let order = |(object, chunk): &Cursor| (object.live(), *chunk, object.ver);
        while let Some(from) = next {
            let (ours, theirs) = tokio::join!(biased; self.site.store.page(listed, from), self.call(link, Digests { listed, from }));
            let pages: [Page; 2] = [ours.map_err(|cause| self.site.unreadable(cause))?, theirs?];
            next = pages.iter().filter_map(|page| page.next).min_by_key(order);
            let mut rows: BTreeMap<Cursor, [Option<(u64, u64)>; 2]> = BTreeMap::new();
            for (side, page) in pages.into_iter().enumerate() {
                let covered =
                    page.rows.into_iter().filter(|(at, _)| next.is_none_or(|next| order(at) < order(&next)));
                covered.for_each(|(at, seen)| rows.entry(at).or_default()[side] = Some(seen));
            }
            let bytes =
                |(_, [ours, _]): &(Cursor, [Option<(u64, u64)>; 2])| ours.map_or(0, |(_, bytes)| bytes);
            let (same, different): (Vec<_>, Vec<_>) = rows
                .into_iter()
                .partition(|(_, [ours, theirs])| ours == theirs || (pass == Pass::Holes && theirs.is_none()));
            for group in [&same[..0]].into_iter().chain(different.chunks(at_once)) {
                let mends = join_all(group.iter().map(|(at, _)| self.align(link, pass, *at)));
                self.paced(async { mends.await.into_iter().collect::<Result<()>>() }).await?;
                if pass == Pass::Data {
                    progress.done_bytes +=
                        if group.is_empty() { &same } else { group }.iter().map(bytes).sum::<u64>();
                }
                self.progress.set(progress.percent());
            }
        }
        Ok(())
    }

    async fn align(&self, link: &Link, pass: Pass, at: Cursor) -> Result<()> {
        let (object, chunk) = at;
        let store = &self.site.store;
        let blame = |cause| self.site.unreadable(cause);
        if pass == Pass::Objects {
            let _range_lock = self.lock_range(Footprint::whole(object)).await;
            return self
                .repair(
                    Some(link),
                    Op::Restore { object, row: store.row(object).await.map_err(blame)? },
                    Bytes::new(),
                )
                .await;
        }
        let _range_lock = self.lock_range(Footprint::in_chunk(object, chunk, Some(0..CHUNK))).await;
        let theirs = self.call(link, Runs { chunk: at }).await?;
        let edges = theirs.iter().flat_map(|run| [run.bytes.start, run.bytes.end]);
        if !edges.chain([CHUNK]).is_sorted() {
            return Err(Error::Io("it sent impossible runs".into()));
        }
        let ranges = select(&store.runs(at).await.map_err(blame)?, &theirs, |ours, theirs| {
            ours != theirs && (pass == Pass::Data || ours.is_none())
        });
        let Some(hull) = ranges.iter().cloned().reduce(|first, last: Range<usize>| first.start..last.end)
        else {
            return Ok(());
        };
        let image = match pass {
            Pass::Holes => Image::default(),
            _ => self.best_image(self.members(), at, &hull).await?,
        };
        if image.is_damaged() {
            let target = self.site.device.target;
            tracing::warn!(
                "no replica of {target} can read all of chunk {chunk} of {object}; `sheen scrub` names its file"
            );
        }
        self.copy(Some(link), at, &image, &ranges).await
    }
}
