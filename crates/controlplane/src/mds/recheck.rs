//! After a recovery, files may have been written, truncated or deleted without this member's knowing. Each is compared
//! with its objects before it is used, so that none reads with a wrong size, or as zeros where its objects have gone.

use std::rc::Rc;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use sheen_proto::mds::BATCH;
use sheen_proto::oss::{Object, ObjectStat};
use sheen_proto::{Error, Fid, Result};
use tokio::time::sleep;

use super::Service;
use super::turns::Locked;
use crate::mdt::Command;
use crate::mdt::effects::Effect;
use crate::mdt::inode::{Body, Mark};
use crate::mdt::tables::INODES;

const AT_ONCE: usize = 64;
const RETRY: Duration = Duration::from_secs(5);

impl Service {
    /// Whether the inode of `fid` may not describe its objects.
    pub(super) fn needs_recheck(&self, fid: Fid) -> bool {
        let doubts = self.doubts.borrow();
        match fid.snapshot() {
            Some(snapshot) => doubts.snapshots.iter().any(|missed| missed.contains(&snapshot)),
            None => doubts.files_below.is_some_and(|end| fid < end),
        }
    }

    /// Makes the inode agree with its objects. Any truncate has been finished.
    pub(super) async fn recheck(&self, locked: &Locked<'_>) -> Result<()> {
        let fid = locked.key;
        let Some(layout) = self.tables().inode(fid)?.layout().cloned() else { return Ok(()) };
        if fid.is_read_only() {
            return Err(Error::Io("this snapshot's part of the MDT was lost with its other members".into()));
        }
        let answers = self.list_objects(&layout).await?;
        let objects: Vec<_> = answers.iter().map(|census| census.objects.first()).collect();
        let mut inode = self.tables().inode(fid)?;
        let Body::File(file) = &inode.body else { return Ok(()) };
        if inode.attr.nlink == 0 || answers.iter().any(|census| census.lost) {
            return Ok(());
        }
        let (mark, size) = (file.mark, inode.attr.size);
        let must_exist = |stripe: u16| {
            stripe < file.made
                || (size > 0 && layout.file_size(stripe, layout.object_size(stripe, size)) == size)
        };
        if (0..).zip(&objects).any(|(stripe, object)| object.is_none() && must_exist(stripe)) {
            // It has been deleted. An object that is known to have been made gives EIO, and not zeros.
            let made = layout.stripe_count();
            let is_known = file.made == made;
            let settle = Command::Settle { fid, written: inode.stat(), mark, made };
            return if is_known { Ok(()) } else { self.propose(&settle).await };
        }
        let generation =
            objects.iter().flatten().map(|object| object.generation).fold(layout.generation(), u32::max);
        let was_truncated = generation > layout.generation();
        // A truncate that was cut short has reached only some.
        let stat = |object: &Option<&Object>| {
            let current = object.filter(|object| !was_truncated || object.generation == generation);
            current.map(|object| object.stat).unwrap_or_default()
        };
        let found = ObjectStat::of_file(&layout, &objects.iter().map(stat).collect::<Vec<_>>());
        if !was_truncated && (mark != Mark::Clear || found.size == size) {
            return Ok(());
        }
        let _changing = self.before_change(vec![(fid, None)]).await;
        inode = self.tables().inode(fid)?;
        inode.absorb(found);
        let file = inode.file()?;
        (file.mark, file.has_objects) = (Mark::Truncating, true);
        file.layout = layout.in_generation(generation.saturating_add(1));
        let effects = vec![Effect::Rewrite { inode: Box::new(inode), sets_mtime: false }];
        self.propose(&Command::Change { effects, answer: None, decision: None, now: self.node.now() })
            .await?;
        self.finish_truncate(locked).await
    }

    async fn recheck_page(&self, after: Option<Fid>) -> Result<Option<Fid>> {
        let mut files = self.tables().fids(INODES, after, BATCH)?;
        files.retain(|fid| self.needs_recheck(*fid));
        let lock = async |fid| match self.lock(fid).await {
            Ok(_) | Err(Error::Stale) => Ok(()),
            Err(error) => Err(error),
        };
        stream::iter(files.iter().copied()).map(Ok).try_for_each_concurrent(AT_ONCE, lock).await?;
        if files.is_empty() {
            self.propose(&Command::Rechecked).await?;
            self.doubts.borrow_mut().files_below = None;
            tracing::info!("every file has been compared with its objects");
        }
        Ok(files.pop())
    }

    pub(super) async fn recheck_all(self: Rc<Self>) {
        let mut after = None;
        while self.doubts.borrow().files_below.is_some() {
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
