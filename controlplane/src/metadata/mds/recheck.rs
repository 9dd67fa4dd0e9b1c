//! After a recovery, files may have been written, truncated or deleted without this member's knowing. Each is compared
//! with its objects before it is used, so that none reads with a wrong size, or as zeros where its objects have gone.

use std::rc::Rc;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use sheen_proto::layout::Layout;
use sheen_proto::mds::BATCH;
use sheen_proto::oss::{Object, ObjectStat};
use sheen_proto::{Error, Fid, Result};
use tokio::time::sleep;

use super::Service;
use super::keyed_locks::Locked;
use crate::metadata::mdt::Command;
use crate::metadata::mdt::effects::Effect;
use crate::metadata::mdt::inode::{Body, WriteState};
use crate::metadata::mdt::survivor;
use crate::metadata::mdt::tables::INODES;

const AT_ONCE: usize = 64;
const RETRY: Duration = Duration::from_secs(5);

/// The file that `objects` make up, and their newest generation.
fn according_to(layout: &Layout, objects: &[Option<&Object>]) -> (ObjectStat, u32) {
    let generations = || objects.iter().map(|object| object.map_or(0, |object| object.generation));
    let newest = generations().fold(layout.generation(), u32::max);
    let stats: Vec<_> =
        objects.iter().map(|object| object.map(|object| object.stat).unwrap_or_default()).collect();
    let mut file = ObjectStat::of_file(layout, &stats);
    if newest > layout.generation() && generations().any(|generation| generation < newest) {
        // A truncate has reached only some. All is kept up to the first byte that it has cut.
        let cut = (0..).zip(&stats).zip(generations()).filter(|(_, generation)| *generation == newest);
        let ends = cut.map(|((stripe, stat), _)| layout.file_size(stripe, stat.size + 1) - 1);
        file.size = ends.fold(file.size, u64::min);
    }
    (file, newest)
}

impl Service {
    /// Whether the inode of `fid` may not describe its objects.
    pub(super) fn needs_recheck(&self, fid: Fid) -> bool {
        let doubts = self.doubts.borrow();
        match fid.snapshot() {
            Some(snapshot) => doubts.snapshots.iter().any(|missed| missed.contains(&snapshot)),
            None => doubts.files_below.is_some_and(|end| fid < end),
        }
    }

    /// Makes the inode agree with its objects.
    pub(super) async fn recheck(&self, locked: &Locked<'_>) -> Result<()> {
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
        let write_state = file.write_state;
        let size = inode.attr.size;
        let has_last_byte = |stripe| layout.file_size(stripe, layout.object_size(stripe, size)) == size;
        let must_exist = |stripe| {
            stripe < file.made || (write_state != WriteState::Truncating && size > 0 && has_last_byte(stripe))
        };
        let is_emptied = write_state == WriteState::Truncating && size == 0;
        if !is_emptied && (0..).zip(&objects).any(|(stripe, object)| object.is_none() && must_exist(stripe)) {
            // It has been deleted. An object that is known to have been made gives EIO, and not zeros.
            let made = layout.stripe_count();
            let is_known = file.made == made && write_state == WriteState::Clear;
            let settle = Command::Settle { fid, written: inode.stat(), write_state: WriteState::Clear, made };
            return if is_known || self.leases.borrow().has_writer(fid) {
                Ok(())
            } else {
                self.propose(&settle).await
            };
        }
        if write_state == WriteState::Truncating {
            self.finish_truncate(locked).await?;
            return Box::pin(self.recheck(locked)).await;
        }
        let (found, generation) = according_to(&layout, &objects);
        let was_truncated = generation > layout.generation();
        if !was_truncated && (write_state != WriteState::Clear || found.size == size) {
            return Ok(());
        }
        let _changing = self.before_change(vec![(fid, None)]).await;
        inode = self.tables().inode(fid)?;
        inode.absorb(found);
        let file = inode.file()?;
        file.write_state = WriteState::Truncating;
        file.has_objects = true;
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
            self.doubts.replace(survivor::doubts(self.group.rows())?);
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

#[cfg(test)]
mod tests {
    use sheen_proto::OstIndex;

    use super::*;

    #[test]
    fn a_truncate_that_reached_some_objects_costs_nothing_that_it_was_to_keep() {
        const STRIPE: u64 = 1 << 20;
        let layout = Layout::new(1 << 20, (0..4).map(OstIndex).collect(), Fid::ROOT).unwrap();
        let sizes = [0, 1, STRIPE, 5 * STRIPE / 2, 9 * STRIPE + 7, 100 * STRIPE];
        for (old, new) in sizes.into_iter().flat_map(|old| sizes.map(|new| (old, new))) {
            for reached in 1..16 {
                let object = |stripe: u16| {
                    let is_cut = reached >> stripe & 1 == 1;
                    let size = layout.object_size(stripe, if is_cut { new } else { old });
                    Object {
                        fid: layout.object(stripe).1,
                        parent: layout.parent(Fid::ROOT, stripe),
                        stat: ObjectStat { size, ..ObjectStat::default() },
                        generation: layout.generation() + u32::from(is_cut),
                    }
                };
                let objects = [0, 1, 2, 3].map(object);
                let size = according_to(&layout, &objects.each_ref().map(Some)).0.size;
                assert!(
                    (old.min(new)..=old.max(new)).contains(&size),
                    "{old} to {new} on {reached:b}: {size}"
                );
                let is_whole =
                    |stripe: u16| layout.object_size(stripe, size) <= objects[usize::from(stripe)].stat.size;
                assert!(new > old || (0..4).all(is_whole), "{old} to {new} on {reached:b} leaves a hole");
            }
        }
    }
}
