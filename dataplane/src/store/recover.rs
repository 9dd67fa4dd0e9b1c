//! Opening a store: the last checkpoint, then the journal.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use sheen_hw::Env;
use sheen_hw::disk::Disk;
use sheen_proto::checksum_block::CHECKSUM_BLOCK;
use sheen_proto::{Error, Result, decode};
use sheen_volume::{Batch, Committer, Key, Order, Superblock, Volume, device_error};

use super::Store;
use super::commit::{Effects, Entry, Record};
use super::rows::{OBJECT_COUNT, SESSIONS, TAIL, TALLIES};
use super::sessions::Sessions;
use super::space::Space;
use super::table::{Backing, Table};

const PAGE_CACHE_BYTES: usize = 8 << 20;
const OBJECT_CACHE_BYTES: usize = 4 << 20;
const CHUNK_CACHE_BYTES: usize = 16 << 20;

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
        let store = Self {
            disk,
            data_offset: data.start,
            lost_below: superblock.label.lost_below.clone(),
            objects: Table::new(backing.clone(), OBJECT_CACHE_BYTES),
            chunks: Table::new(backing.clone(), CHUNK_CACHE_BYTES),
            object_count: Cell::new(all(OBJECT_COUNT).await?.first().map_or(Ok(0), |(_, row)| decode(row))?),
            space: Space::open(&backing).await?,
            sessions: RefCell::new(Sessions::from_rows(all(SESSIONS).await?)?),
            tail: RefCell::new(
                all(TAIL).await?.first().map_or(Ok(Default::default()), |(_, row)| decode(row))?,
            ),
            tallies: RefCell::new(
                all(TALLIES).await?.first().map_or(Ok(Default::default()), |(_, row)| decode(row))?,
            ),
            mark: Cell::new(last_batch),
            usable: Cell::new((backing.block_count, backing.index.limit_bytes())),
            backing,
            failed: Default::default(),
            grants: Default::default(),
            queue: Default::default(),
            wake_committer: Default::default(),
            checkpoints_begun: Default::default(),
            checkpoints_wanted: Default::default(),
            checkpoint_done: Default::default(),
            admission: Default::default(),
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
            entries.iter().flat_map(|(record, ..)| match record {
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
                self.mark.set(batch.number - 1);
                entries.iter().flat_map(|(.., note)| note).for_each(|note| self.tail.borrow_mut().lose(note));
                return Ok(());
            }
        }
        extents().for_each(|extent| self.space.reclaim(&extent.blocks()));
        let mut effects = Effects::default();
        for entry in entries {
            self.apply(self.load(entry).await?, batch.number, &mut effects);
        }
        let freed: Vec<_> = self.account(effects).await?.into_iter().map(|freed| freed.blocks).collect();
        self.space.release(&freed);
        Ok(())
    }
}
