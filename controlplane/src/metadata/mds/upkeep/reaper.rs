//! Work that the MDT has recorded and the OSTs must carry out: freeing the objects of deleted
//! files and of copies that were given up, and truncates that a crash or an error interrupted. It is retried until it is done.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use sheen_lnet::Lane;
use sheen_proto::layout::Layout;
use sheen_proto::{Error, Fid, OstIndex, Result, Target, Timestamp, capability, oss};
use sheen_volume::Key;
use tokio::time::{Instant, sleep, timeout};

use super::missed::Touched;
use crate::metadata::mds::service::Service;
use crate::metadata::mds::state::reaper::AFTERLIFE;
use crate::metadata::mdt::Command;
use crate::metadata::mdt::inode::{Body, File, Inode, WriteState};
use crate::metadata::mdt::rows::Spare;
use crate::metadata::mdt::tables::{ORPHANS, SPARES, TRUNCATES};
use crate::metadata::plan::Item;

/// How many files one commit reaps, and how many are destroyed at once.
const PAGE: usize = 512;
const AT_ONCE: usize = 64;
/// An OST that takes longer is left out for the rest of the pass. It goes on freeing meanwhile.
const PATIENCE: Duration = Duration::from_secs(5);
/// Lets a burst of deletes share the OSTs' commits, instead of each competing with the next.
const GATHER: Duration = Duration::from_millis(20);
/// Each pass goes over all that linger, so the more there are, the fewer passes.
const PAUSE_PER_LINGERING: Duration = Duration::from_micros(40);
const RETRY: Duration = Duration::from_secs(1);

/// The first objects of layouts for which an OST had no room for a tombstone, and when their last capability expires.
/// After that they need none.
type Refused = RefCell<BTreeMap<Fid, Timestamp>>;

impl Service {
    pub(crate) fn let_linger(&self, fid: Fid) {
        self.reaper.let_linger(fid, self.tables().inode(fid).ok(), Instant::now());
    }

    pub(crate) fn inode_or_lingering(&self, fid: Fid) -> Result<Inode> {
        let link = || self.reaper.lingering_link(fid);
        self.tables().find(fid)?.or_else(link).ok_or(Error::Stale)
    }

    /// Whether an orphan may still be opened. Once it may not, that stays so.
    pub(crate) fn is_in_use(&self, fid: Fid) -> bool {
        self.leases.borrow().is_open(fid) || self.reaper.lingers(fid) || self.absences.borrow().keeps(fid)
    }

    pub(crate) async fn reap(self: Rc<Self>) {
        self.after_grace().await;
        let refused = Refused::default();
        loop {
            let outcome = async {
                Result::<_>::Ok(
                    self.reap_orphans(&refused).await?
                        & self.reap_spares(&refused).await?
                        & self.resume_truncates()?,
                )
            };
            let outcome =
                outcome.await.inspect_err(|error| tracing::warn!("cannot free deleted files: {error}"));
            if outcome != Ok(true) {
                sleep(RETRY).await;
            } else if self.reaper.lingering() == 0 {
                self.reaper.woken().await;
                sleep(GATHER).await;
            } else {
                let _ = timeout(AFTERLIFE, self.reaper.woken()).await;
                sleep((GATHER * 5 + PAUSE_PER_LINGERING * self.reaper.lingering()).min(AFTERLIFE)).await;
            }
        }
    }

    /// Returns whether none was left to resume.
    fn resume_truncates(self: &Rc<Self>) -> Result<bool> {
        let fids = self.tables().fids(TRUNCATES, None, PAGE)?;
        for &fid in fids.iter().filter(|fid| !self.busy.files.is_taken(fid)) {
            let service = self.clone();
            self.node.env.spawn_local(async move { drop(service.lock(fid).await) });
        }
        Ok(fids.is_empty())
    }

    /// Returns whether none is left.
    async fn reap_spares(&self, refused: &Refused) -> Result<bool> {
        let spares = self.tables().0.scan::<Spare>(Key::new(SPARES).and_extensions(), usize::MAX)?;
        let absent = RefCell::default();
        // A copy holds the file's lock from before its spare is stored until that has become the layout.
        let given_up: Vec<_> = spares
            .iter()
            .filter(|(_, Spare { file, .. })| !self.busy.items.is_taken(&Item::Inode(*file)))
            .collect();
        for (_, Spare { file, layout }) in given_up {
            if self.destroy(layout, &absent, refused).await {
                self.note_touched(&[Touched { file: *file, layout, written: false, destroyed: true }], 0)
                    .await?;
                self.propose(Command::DropSpare(layout.object(0).1)).await?;
            }
        }
        Ok(spares.is_empty())
    }

    /// Returns whether every orphan that is closed is gone.
    async fn reap_orphans(&self, refused: &Refused) -> Result<bool> {
        self.reaper.expire(Instant::now(), !self.takes_data());
        let mut after = None;
        let absent = RefCell::new(BTreeSet::new());
        let mut all_gone = true;
        while let page = self.tables().fids(ORPHANS, after, PAGE)?
            && !page.is_empty()
        {
            after = page.last().copied();
            self.note_open_orphans(&page).await?;
            let closed: Vec<_> = page.into_iter().filter(|fid| !self.is_in_use(*fid)).collect();
            let reap = async |fid: &Fid| match self.tables().find(*fid)? {
                // An unnamed file has been linked, and closed, since the page was read.
                Some(inode) if inode.attr.nlink > 0 => Ok(None),
                Some(Inode { body: Body::File(File { layout, has_objects: true, .. }), .. }) => {
                    Ok(self.destroy(&layout, &absent, refused).await.then_some(*fid))
                }
                _ => Ok(Some(*fid)),
            };
            let outcomes = stream::iter(&closed).map(reap).buffered(AT_ONCE);
            let gone = outcomes
                .collect::<Vec<_>>()
                .await
                .into_iter()
                .filter_map(Result::transpose)
                .collect::<Result<Vec<_>>>()?;
            all_gone &= gone.len() == closed.len();
            if !gone.is_empty() {
                self.note_destroyed(&gone).await?;
                self.propose(Command::Reap(gone)).await?;
            }
        }
        Ok(all_gone)
    }

    async fn note_destroyed(&self, files: &[Fid]) -> Result<()> {
        let inodes = files.iter().map(|fid| self.tables().find(*fid)).collect::<Result<Vec<_>>>()?;
        let mut touched = Vec::new();
        for Inode { attr, body, .. } in inodes.iter().flatten() {
            if let Body::File(File { layout, write_state, has_objects: true, .. }) = body {
                // Snapshots may hold what a writer has added since the file was last settled.
                touched.push(Touched {
                    file: attr.fid,
                    layout,
                    written: *write_state != WriteState::Clear,
                    destroyed: true,
                });
            }
        }
        self.note_touched(&touched, 0).await
    }

    async fn note_open_orphans(&self, orphans: &[Fid]) -> Result<()> {
        let mut news = Vec::new();
        for &fid in orphans {
            let is_open = self.leases.borrow().is_open(fid) || self.absences.borrow().keeps(fid);
            if is_open && !self.tables().is_open_orphan(fid)? {
                news.push(fid);
            }
        }
        if news.is_empty() { Ok(()) } else { self.propose(Command::KeepOrphans(news)).await }
    }

    /// Returns whether all of the objects are gone.
    async fn destroy(
        &self,
        layout: &Layout,
        absent: &RefCell<BTreeSet<OstIndex>>,
        refused: &Refused,
    ) -> bool {
        let fid = layout.object(0).1;
        let until =
            refused.borrow_mut().remove(&fid).unwrap_or_else(|| self.node.now().plus(capability::LIFETIME));
        let destroy = async |stripe| {
            let (ost, object) = layout.object(stripe);
            if absent.borrow().contains(&ost) {
                return false;
            }
            let request = oss::Destroy { object, until };
            match timeout(PATIENCE, self.node.cluster.call(Target::Ost(ost), Lane::Bulk, &request)).await {
                Ok(Ok(())) => return true,
                Ok(Err(Error::NoSpace)) => drop(refused.borrow_mut().insert(fid, until)),
                _ => drop(absent.borrow_mut().insert(ost)),
            }
            false
        };
        join_all((0..layout.stripe_count()).map(destroy)).await.into_iter().all(|done| done)
    }
}
