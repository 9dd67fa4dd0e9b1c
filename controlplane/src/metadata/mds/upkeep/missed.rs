//! Which objects change while a replica of their OST is out of its chain. If the others are then lost, `sheen recover`
//! learns from this what that replica lacks. While all replicas are in sync, nothing is stored.
//!
//! An object is listed before its file's write state is cleared or its inode goes. Every answer of a server carries the version
//! of its map, so whoever reports a write has heard of the map that it was made under.

use std::rc::Rc;
use std::time::Duration;

use sheen_proto::layout::Layout;
use sheen_proto::map::{Chain, ClusterMap};
use sheen_proto::mds::BATCH;
use sheen_proto::recovery::{Missed, OwnedObject};
use sheen_proto::{Fid, OstIndex, Result, Target};
use sheen_volume::Key;
use tokio::time::{sleep, timeout};

use crate::metadata::mds::service::Service;
use crate::metadata::mdt::Command;
use crate::metadata::mdt::inode::{Body, File, Inode, WriteState};
use crate::metadata::mdt::tables::{INODES, MISSED, missed_of};

/// A client's word counts for no more versions beyond this server's map.
const MAX_AHEAD: u64 = 1 << 16;
const LOOK_AGAIN: Duration = Duration::from_secs(5);
const REST: Duration = Duration::from_millis(10);

/// What has been done to a file's objects.
#[derive(Clone, Copy)]
pub(crate) struct Touched<'a> {
    pub(crate) file: Fid,
    pub(crate) layout: &'a Layout,
    pub(crate) written: bool,
    pub(crate) destroyed: bool,
}

impl Service {
    /// `reported` is the version of the newest map that a client may have written under.
    pub(crate) async fn note_touched(&self, files: &[Touched<'_>], reported: u64) -> Result<()> {
        let map = self.node.cluster.map();
        let version = reported.min(map.version + MAX_AHEAD).max(self.node.cluster.newest_map_version());
        let may_lack =
            |chain: &Chain| !chain.is_whole() || (version > map.version && chain.replicas.len() > 1);
        let mut objects = Vec::new();
        for &Touched { file, layout, written, destroyed } in files {
            let missed = Missed {
                file,
                written: version * u64::from(written),
                destroyed: version * u64::from(destroyed),
            };
            let stripes = (0..layout.stripe_count()).map(|stripe| layout.object(stripe));
            let doubtful =
                stripes.filter(|(ost, _)| map.targets.get(&Target::Ost(*ost)).is_some_and(may_lack));
            objects.extend(doubtful.map(|(ost, object)| (ost, object, missed)));
        }
        if !objects.is_empty() && !self.takes_data() {
            for (_, object, missed) in &mut objects {
                *object = Missed::EVERY_OBJECT;
                missed.written = version;
            }
        }
        for some in objects.chunks(BATCH) {
            self.propose(Command::Miss(some.to_vec())).await?;
        }
        Ok(())
    }

    pub(crate) fn owned_objects(
        &self,
        ost: OstIndex,
        after: Option<Fid>,
    ) -> Result<(Vec<OwnedObject>, Option<Fid>)> {
        let mut owned = Vec::new();
        let files = self.tables().fids(INODES, after, BATCH)?;
        for &file in &files {
            if let Some(Inode {
                body: Body::File(File { layout, write_state, has_objects: true, .. }), ..
            }) = self.tables().find(file)?
            {
                let stripes = (0..layout.stripe_count()).map(|stripe| layout.object(stripe));
                let here = stripes.filter(|(own, _)| *own == ost);
                owned.extend(here.map(|(_, object)| OwnedObject {
                    object,
                    file,
                    unsettled: write_state != WriteState::Clear,
                }));
            }
            if owned.len() >= BATCH {
                return Ok((owned, Some(file)));
            }
        }
        Ok((owned, files.get(BATCH - 1).copied()))
    }

    /// Drops the rows of the OSTs whose replicas are all in sync in `map`.
    async fn forget_missed(&self, map: &ClusterMap) -> Result<()> {
        let mut rest = Key::new(MISSED).and_extensions();
        while let Some((key, ())) = self.tables().0.scan(rest.clone(), 1)?.pop() {
            let ost = OstIndex(key.fields().u64()?.try_into().unwrap_or(u16::MAX));
            rest.start = missed_of(ost).and_extensions().end.max(key.bytes(&[0]));
            let mut after = None;
            while map.targets.get(&Target::Ost(ost)).is_some_and(Chain::is_whole)
                && let page = self.tables().missed(ost, after, BATCH)?
                && let Some((last, _)) = page.last()
            {
                after = Some(*last);
                let objects = page.into_iter().map(|(object, _)| object).collect();
                self.propose(Command::ForgetMissed(ost, objects, map.version)).await?;
                sleep(REST).await;
            }
        }
        Ok(())
    }

    pub(crate) async fn tidy_missed(self: Rc<Self>) {
        loop {
            let map = self.node.cluster.map();
            if let Err(error) = self.forget_missed(&map).await {
                tracing::warn!("cannot drop the list of what replicas have missed: {error}");
            }
            let _ =
                timeout(LOOK_AGAIN, self.node.cluster.map_where(|newer| newer.version > map.version)).await;
        }
    }
}
