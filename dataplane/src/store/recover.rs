//! Opening a store: the last checkpoint, then the journal.

use std::cell::RefCell;
use std::rc::Rc;

use sheen_hw::Env;
use sheen_hw::disk::Disk;
use sheen_proto::checksum_block::CHECKSUM_BLOCK;
use sheen_proto::{Error, Result};
use sheen_volume::stored::decode;
use sheen_volume::{Batch, Committer, Key, Order, Superblock, Volume, device_error};

use super::Store;
use super::admission::Admission;
use super::chunk::Effects;
use super::objects::Objects;
use super::queue::Queue;
use super::record::{Entry, Record};
use super::rows::{OBJECT_COUNT, SESSIONS, TAIL, TALLIES};
use super::sessions::Sessions;
use super::space::Space;
use super::table::Backing;

const PAGE_CACHE_BYTES: usize = 8 << 20;

impl Store {
    pub(crate) async fn open(
        env: &Env,
        disk: Rc<dyn Disk>,
        superblock: &Superblock,
    ) -> Result<(Self, Committer)> {
        let Volume { index, batches, last_batch, mut committer } =
            Volume::open(env, disk.clone(), superblock, PAGE_CACHE_BYTES).await?;
        let data = &superblock.geometry.data;
        let backing = Backing {
            env: env.clone(),
            index,
            block_count: (data.end - data.start) / CHECKSUM_BLOCK as u64,
            watchdog: Rc::default(),
        };
        let all =
            async |table| backing.scan(Key::new(table).and_extensions(), Order::Ascending, usize::MAX).await;
        let object_count = all(OBJECT_COUNT).await?.first().map_or(Ok(0), |(_, row)| decode(row))?;
        let space = Space::open(&backing).await?;
        let sessions = Sessions::from_rows(all(SESSIONS).await?)?;
        let tail = all(TAIL).await?.first().map_or(Ok(Default::default()), |(_, row)| decode(row))?;
        let tallies = all(TALLIES).await?.first().map_or(Ok(Default::default()), |(_, row)| decode(row))?;
        let store = Self {
            disk,
            data_offset: data.start,
            lost_below: superblock.label.lost_below.clone(),
            objects: Objects::new(&backing, object_count, tallies),
            space,
            admission: Admission::new(backing.block_count, backing.index.limit_bytes()),
            sessions: RefCell::new(sessions),
            tail: RefCell::new(tail),
            queue: Queue::after(last_batch),
            backing,
            checkpoints: Default::default(),
            reclaimer: Default::default(),
            pruner: Default::default(),
            snapshots: Default::default(),
            failure: Default::default(),
            counters: Default::default(),
        };
        for batch in batches {
            store.replay(batch).await?;
        }
        committer.checkpoint(&store).await?;
        Ok((store, committer))
    }

    async fn replay(&self, batch: Batch) -> Result<()> {
        let entries: Vec<Entry> = batch.decode()?;
        let extents = || {
            entries.iter().flat_map(|entry| match &entry.record {
                Record::Write { extents, .. } => &extents[..],
                _ => &[],
            })
        };
        if !extents().all(|extent| extent.is_sound(self.backing.block_count)) {
            return Err(Error::Io(format!(
                "batch {} of the journal holds an impossible extent",
                batch.number
            )));
        }
        // One flush covers a batch and its data, so the batch may have reached the disk without it.
        for extent in extents().filter(|_| !batch.known_flushed) {
            let read = self
                .disk
                .read_at(
                    self.disk_offset(extent.first_block),
                    extent.checksum_blocks().len() * CHECKSUM_BLOCK,
                )
                .await;
            let start = extent.stored.start;
            if !extent
                .checksums
                .verify(start, &read.map_err(device_error)?[start % CHECKSUM_BLOCK..][..extent.stored.len()])
            {
                tracing::info!(
                    "dropping the last batch of the journal, whose data was not written before the crash"
                );
                self.queue.note_dropped(batch.number);
                entries
                    .iter()
                    .flat_map(|entry| &entry.note)
                    .for_each(|note| self.tail.borrow_mut().lose(note));
                return Ok(());
            }
        }
        extents().try_for_each(|extent| self.space.reclaim(&extent.blocks()))?;
        let mut effects = Effects::default();
        for entry in entries {
            self.apply(self.load(entry).await?, batch.number, &mut effects);
        }
        let freed: Vec<_> =
            self.space.account(effects).await?.into_iter().map(|freed| freed.blocks).collect();
        self.space.release(&freed);
        Ok(())
    }
}
