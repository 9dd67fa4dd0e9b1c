use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;

use sheen_hw::disk::{Device, FakeDisk, ThreadedDisk};
use sheen_hw::{BLOCK, Env, IoBuf};
use sheen_proto::{Error, Result, Target};

use crate::frame::{self, Place};
use crate::*;

fn simulate(seed: u64, test: impl AsyncFnOnce(Env, FakeDisk, Superblock)) {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .start_paused(true)
        .build_local(Default::default());
    runtime.unwrap().block_on(async {
        let env = Env::simulated(seed);
        let disk = FakeDisk::new(&env, MIN_SIZE);
        let label = Label {
            cluster: 1,
            lost_below: Vec::new(),
            name: "test".into(),
            device: sheen_proto::map::DeviceId {
                target: Target::Mgt,
                replica: Default::default(),
                replicas: 1,
                volume: 1,
            },
            salt: env.random(),
        };
        let superblock = format(&disk.attach(), label).unwrap();
        test(env, disk, superblock).await;
    });
}

async fn open(env: &Env, disk: &FakeDisk, superblock: &Superblock) -> Result<Volume> {
    Volume::open(env, Rc::new(ThreadedDisk::new(env.clone(), disk.attach())), superblock, 0).await
}

fn row(number: u64) -> Change {
    (Key::new(b'n').u64(number), Some(number.to_le_bytes().repeat(40)))
}

/// Journals one number a batch, up to `last`, and keeps a row for each.
#[derive(Default)]
struct Counter {
    committed: Cell<u64>,
    last: u64,
    dirty: RefCell<Vec<u64>>,
}

impl Owner for Counter {
    type Pending = u64;

    async fn changed(&self) {
        std::future::pending().await
    }
    fn take_batch(&self) -> Option<(Vec<u8>, u64)> {
        let next = self.committed.get() + 1;
        (next <= self.last).then(|| (next.to_le_bytes().repeat(4000), next))
    }
    async fn committed(&self, number: u64, _: Flushed) -> Result<()> {
        self.committed.set(number);
        self.dirty.borrow_mut().push(number);
        Ok(())
    }
    fn dirty_pages(&self) -> usize {
        self.dirty.borrow().len()
    }
    fn wants_checkpoint(&self) -> bool {
        false
    }
    fn capture(&self) -> Arc<Changes> {
        Arc::new(self.dirty.take().into_iter().map(row).collect())
    }
    fn checkpointed(&self) {}
}

fn rows(index: &Index) -> Result<Vec<Change>> {
    let rows = index.scan(&Key::new(b'n').and_extensions(), Order::Ascending, usize::MAX)?;
    Ok(rows.into_iter().map(|(key, value)| (key, Some(value))).collect())
}

/// Opens the volume, checks that it counts from 1 without a gap, and replays it.
async fn resume(
    env: &Env,
    disk: &FakeDisk,
    superblock: &Superblock,
    more: u64,
) -> Result<(Counter, Committer)> {
    let Volume { index, batches, mut committer, .. } = open(env, disk, superblock).await?;
    let stored = rows(&index)?;
    let mut count = stored.len() as u64;
    assert!(stored.into_iter().eq((1..=count).map(row)));
    let dirty = RefCell::new(Vec::new());
    for batch in batches {
        count += 1;
        assert!(batch.records == count.to_le_bytes().repeat(4000));
        dirty.borrow_mut().push(count);
    }
    let counter = Counter { committed: Cell::new(count), last: count + more, dirty };
    committer.checkpoint(&counter).await?;
    Ok((counter, committer))
}

#[test]
fn a_power_cut_at_any_write_or_flush_keeps_every_committed_batch() {
    for seed in 0..12 {
        simulate(seed, async |env, disk, superblock| {
            let mut acknowledged = 0;
            for round in 0..25 {
                // Short fuses burn out during recovery itself.
                disk.cut_power_after(env.below(if round % 2 == 0 { 40 } else { 400 }));
                match resume(&env, &disk, &superblock, u64::from(u32::MAX)).await {
                    Ok((counter, committer)) => {
                        assert!(counter.committed.get() >= acknowledged, "seed {seed} lost a batch");
                        committer.run(&counter, std::future::pending()).await.unwrap_err();
                        acknowledged = counter.committed.get();
                    }
                    Err(error) => assert!(error.to_string().contains("lost power"), "seed {seed}: {error}"),
                }
            }
            let (counter, _) = resume(&env, &disk, &superblock, 0).await.unwrap();
            assert!(counter.committed.get() >= acknowledged && acknowledged > 200);
        });
    }
}

#[test]
fn a_damaged_batch_is_not_taken_for_the_end_of_the_journal() {
    for damaged in 0..3 {
        simulate(1, async |env, disk, superblock| {
            let (counter, committer) = resume(&env, &disk, &superblock, 3).await.unwrap();
            let running = committer.run(&counter, std::future::pending());
            tokio::time::timeout(std::time::Duration::from_millis(500), running).await.unwrap_err();
            disk.flip_bit(superblock.geometry.journal.start + damaged * 8 * BLOCK as u64 + 100, 0);
            assert!(matches!(open(&env, &disk, &superblock).await, Err(Error::Corrupt(_))));
        });
    }
}

#[test]
fn a_flipped_bit_anywhere_gives_an_error_or_the_right_rows() {
    let errors = Cell::new(0);
    let survived = Cell::new(0);
    for seed in 0..150 {
        simulate(seed, async |env, disk, superblock| {
            let volume = open(&env, &disk, &superblock).await.unwrap();
            volume.index.commit(&(1..=100).map(row).collect(), 1).unwrap();
            drop(volume);
            let mut written = Vec::new();
            disk.visit(0..MIN_SIZE, |offset, block| {
                written.extend((offset..).zip(block).filter(|(_, byte)| **byte != 0).map(|(at, _)| at));
            });
            // The first three seeds hit the superblock and each copy of the index's root.
            let chosen =
                [30, (128 << 10) + 30, (192 << 10) + 30].get(usize::try_from(seed).unwrap()).copied();
            disk.flip_bit(chosen.unwrap_or_else(|| written[env.random::<u32>() as usize % written.len()]), 3);
            assert_eq!(Superblock::read(&*disk.attach()).unwrap(), superblock);
            match open(&env, &disk, &superblock).await.and_then(|volume| rows(&volume.index)) {
                Ok(found) => {
                    assert!(found.into_iter().eq((1..=100).map(row)), "seed {seed}");
                    survived.set(survived.get() + 1);
                }
                Err(error) => {
                    assert!(
                        chosen.is_none() && error.to_string().contains("checksum"),
                        "seed {seed}: {error}"
                    );
                    errors.set(errors.get() + 1);
                }
            }
        });
    }
    assert!(errors.get() > 10 && survived.get() > 10);
}

#[test]
fn an_index_at_its_limit_can_rewrite_every_row() {
    for value_len in [0, 100, 1400, 2100, 4200] {
        simulate(1, async |env, disk, superblock| {
            let index = open(&env, &disk, &superblock).await.unwrap().index;
            let row = |number| (Key::new(b'n').u64(number), Some(vec![1; value_len]));
            let mut count = 0;
            while index.used_bytes() < index.limit_bytes() {
                let step = 50_000 / (value_len as u64 + 17);
                index.commit(&(count..count + step).map(row).collect(), 1).unwrap();
                count += step;
            }
            for _ in 0..4 {
                index.commit(&(0..count).map(row).collect(), 1).unwrap();
            }
        });
    }
}

#[test]
fn a_device_that_is_not_ours_or_is_newer_is_named() {
    simulate(1, async |env, disk, _| {
        let refusal = |device: &dyn Device| Superblock::read(device).unwrap_err();
        let other = FakeDisk::new(&env, MIN_SIZE).attach();
        assert!(matches!(refusal(&*other), Refusal::Blank));
        other.write_at(&IoBuf::padded(b"theirs"), MIN_SIZE - BLOCK as u64).unwrap();
        assert!(matches!(refusal(&*other), Refusal::Foreign));
        other
            .write_at(&frame::seal_version(superblock::MAGIC, 3, Place { salt: 0, offset: 0 }, b"new"), 0)
            .unwrap();
        assert!(matches!(refusal(&*other), Refusal::Version(3)));
        superblock::COPIES.into_iter().for_each(|offset| disk.flip_bit(offset + 30, 0));
        assert!(matches!(refusal(&*disk.attach()), Refusal::Damaged));
    });
}

#[test]
fn a_format_that_loses_power_is_whole_or_can_be_done_again() {
    let mut unfinished = 0;
    let mut whole = false;
    let mut operations = 0;
    while !whole {
        simulate(operations, async |env, _, superblock| {
            let disk = FakeDisk::new(&env, MIN_SIZE);
            disk.cut_power_after(operations);
            whole = format(&disk.attach(), superblock.label).is_ok();
            match Superblock::read(&*disk.attach()) {
                Ok(found) if !whole => drop(open(&env, &disk, &found).await.unwrap()),
                Ok(_) | Err(Refusal::Blank) => {}
                Err(Refusal::Unfinished) => {
                    unfinished += 1;
                    // Where RAID would sign it.
                    disk.flip_bit(BLOCK as u64, 0);
                    assert!(!matches!(Superblock::read(&*disk.attach()), Err(Refusal::Unfinished)));
                }
                Err(refusal) => panic!("after {operations} operations: {refusal}"),
            }
        });
        operations += 1;
    }
    assert!(unfinished > 10);
}

#[test]
fn small_rows_beside_a_large_one_share_their_pages() {
    simulate(1, async |env, disk, superblock| {
        let index = open(&env, &disk, &superblock).await.unwrap().index;
        let large = Key::new(b'z');
        for (batch, len) in (1..).zip([9000, 10, 70_000, 3900]) {
            let small = (0..4000).map(|number| (Key::new(b'a').u64(batch).u64(number), Some(Vec::new())));
            index
                .commit(&[(large.clone(), Some(vec![7; len]))].into_iter().chain(small).collect(), batch)
                .unwrap();
            assert_eq!(index.get(&large), Ok(Some(vec![7; len])));
        }
        let all = index.scan(&Key::all(), Order::Descending, usize::MAX).unwrap();
        assert_eq!((all.len(), all[0].1.len()), (16_001, 3900));
        index.commit(&all.into_iter().map(|(key, _)| (key, None)).collect(), 5).unwrap();
        assert_eq!(index.used_bytes(), 0);
    });
}
