//! After a recovery, files may have been written, truncated or deleted without this member's knowing. Each is compared
//! with its objects before it is used, so that none reads with a wrong size, or as zeros where its objects have gone.

use std::rc::Rc;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use sheen_proto::mds::BATCH;
use sheen_proto::{Error, Fid, Result};
use tokio::time::sleep;

use crate::metadata::mds::service::Service;
use crate::metadata::mds::state::keyed_locks::Locked;
use crate::metadata::mds::state::recheck::{Comparison, compare};
use crate::metadata::mdt::effects::Effect;
use crate::metadata::mdt::inode::{Body, WriteState};
use crate::metadata::mdt::tables::INODES;
use crate::metadata::mdt::{Command, survivor};

const AT_ONCE: usize = 64;
const RETRY: Duration = Duration::from_secs(5);

impl Service {
    /// Makes the inode agree with its objects.
    pub(crate) async fn recheck(&self, locked: &Locked<'_>) -> Result<()> {
        let fid = locked.key;
        let Some(layout) = self.tables().inode(fid)?.layout().cloned() else { return Ok(()) };
        if fid.is_read_only() {
            return Err(Error::Io("this snapshot's part of the MDT was lost with its other members".into()));
        }
        let answers = self.list_objects(&layout).await?;
        let objects: Vec<_> = answers.iter().map(|object_listing| object_listing.objects.first()).collect();
        let mut inode = self.tables().inode(fid)?;
        let Body::File(file) = &inode.body else { return Ok(()) };
        if inode.attr.nlink == 0 || answers.iter().any(|object_listing| object_listing.lost) {
            return Ok(());
        }
        let (found, generation) = match compare(&layout, file, inode.attr.size, &objects) {
            Comparison::Agrees => return Ok(()),
            Comparison::Deleted if self.leases.borrow().has_writer(fid) => return Ok(()),
            Comparison::Deleted => {
                // An object that is known to have been made gives EIO, and not zeros.
                let made = layout.stripe_count();
                let write_state = WriteState::Clear;
                return self.propose(Command::Settle { fid, written: inode.stat(), write_state, made }).await;
            }
            Comparison::Truncating => {
                self.finish_truncate(locked).await?;
                return Box::pin(self.recheck(locked)).await;
            }
            Comparison::Differs { found, generation } => (found, generation),
        };
        let _changing = self.before_change(vec![(fid, None)]).await;
        inode = self.tables().inode(fid)?;
        inode.absorb(found);
        let file = inode.file()?;
        file.write_state = WriteState::Truncating;
        file.has_objects = true;
        file.layout = layout.in_generation(generation.saturating_add(1));
        let effects = vec![Effect::Rewrite { inode: Box::new(inode), sets_mtime: false }];
        self.propose(Command::Change { effects, answer: None, decision: None, now: self.node.now() }).await?;
        self.finish_truncate(locked).await
    }

    async fn recheck_page(&self, after: Option<Fid>) -> Result<Option<Fid>> {
        let mut files = self.tables().fids(INODES, after, BATCH)?;
        files.retain(|fid| self.recheck.doubts(*fid));
        let lock = async |fid| match self.lock(fid).await {
            Ok(_) | Err(Error::Stale) => Ok(()),
            Err(error) => Err(error),
        };
        stream::iter(files.iter().copied()).map(Ok).try_for_each_concurrent(AT_ONCE, lock).await?;
        if files.is_empty() {
            self.propose(Command::Rechecked).await?;
            self.recheck.reload(survivor::doubts(self.group.rows())?);
            tracing::info!("every file has been compared with its objects");
        }
        Ok(files.pop())
    }

    pub(crate) async fn recheck_all(self: Rc<Self>) {
        let mut after = None;
        while self.recheck.is_under_way() {
            match self.recheck_page(after).await {
                Ok(last) => after = last,
                Err(error) => {
                    tracing::warn!("cannot compare the files with their objects: {error}");
                    sleep(RETRY).await;
                }
            }
        }
    }
}
