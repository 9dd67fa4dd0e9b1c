use std::rc::Rc;
use std::time::Duration;

use futures_util::future::join_all;
use sheen_hw::disk::{FakeDisk, ThreadedDisk};
use sheen_hw::{Env, IoBuf};
use sheen_proto::checksum_block::{CHECKSUM_BLOCK, CHUNK, Checksums, Span, checksum_blocks};
use sheen_proto::map::DeviceId;
use sheen_proto::oss::Parent;
use sheen_proto::{
    Epoch, Error, Fid, FidSequences, MdtIndex, OstIndex, ReplicaIndex, RequestId, Result, SessionId, Target,
    Timestamp,
};
use sheen_volume::{Label, Superblock};
use tokio::time::{sleep, timeout};

use super::*;

const DEVICE: DeviceId =
    DeviceId { target: Target::Ost(OstIndex(0)), replica: ReplicaIndex(0), replicas: 1, volume: 2 };
const SESSION: SessionId = SessionId(1);
const PARENT: Parent = Parent { file: Fid::ROOT, stripe: 0, stripe_count: 1, stripe_size: 1 << 20 };

struct Rig {
    env: Env,
    process: Env,
    disk: FakeDisk,
    superblock: Superblock,
    store: Rc<Store>,
    last_number: Cell<u64>,
}

fn simulate(seed: u64, mib: u64, test: impl AsyncFnOnce(Rig)) {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .start_paused(true)
        .build_local(Default::default());
    runtime.unwrap().block_on(async {
        let env = Env::simulated(seed);
        let disk = FakeDisk::new(&env, mib << 20);
        let label =
            Label { cluster: 1, lost_below: Vec::new(), name: "test".into(), device: DEVICE, salt: 3 };
        let superblock = sheen_volume::format(&disk.attach(), label).unwrap();
        let (process, store) = start(&env, &disk, &superblock).await;
        let rig = Rig { env, process, disk, superblock, store, last_number: Cell::new(0) };
        timeout(Duration::from_secs(36_000), test(rig)).await.unwrap_or_else(|_| panic!("seed {seed} hung"));
    });
}

async fn start(env: &Env, disk: &FakeDisk, superblock: &Superblock) -> (Env, Rc<Store>) {
    let process = env.simulated_process();
    let disk = Rc::new(ThreadedDisk::new(process.clone(), disk.attach()));
    let (store, committer) = Store::open(&process, disk, superblock).await.unwrap();
    let store = Rc::new(store);
    let running = store.clone();
    process.spawn_local(async move { drop(running.run(committer, std::future::pending()).await) });
    (process, store)
}

fn object(number: u32) -> Fid {
    Fid { oid: number, ..Fid::first_object(MdtIndex(0)) }
}

impl Rig {
    async fn crash(&mut self) {
        self.process.kill();
        self.disk.cut_power();
        (self.process, self.store) = start(&self.env, &self.disk, &self.superblock).await;
    }

    fn below(&self, bound: usize) -> usize {
        self.env.random::<u32>() as usize % bound
    }

    fn noise(&self, len: usize) -> Vec<u8> {
        self.env.random::<[u8; 31]>().into_iter().cycle().take(len).collect()
    }

    fn origin(&self) -> Origin {
        self.last_number.update(|number| number + 1);
        let number = self.last_number.get();
        let id = RequestId { session: SESSION, number, floor: number.saturating_sub(500) };
        Origin { id, parent: PARENT, generation: u32::MAX, stamp: Timestamp::default() }
    }

    async fn write_as(&self, origin: Origin, fid: Fid, offset: usize, data: &[u8]) -> Result<()> {
        let span = Span::starting_at(offset as u64, data.len() as u64);
        let mut buffer = IoBuf::zeroed(checksum_blocks(&span.bytes).len() * CHECKSUM_BLOCK);
        buffer[offset % CHECKSUM_BLOCK..][..data.len()].copy_from_slice(data);
        let run = runs::Run { bytes: span.bytes, tag: runs::Tag::new(self.env.random()), epoch: Epoch(0) };
        let pieces = vec![(run, Checksums::of(offset, data))];
        let op = Op::Write {
            object: fid,
            chunk: span.chunk,
            pieces,
            holes: Vec::new(),
            source: Source::Extending(origin),
        };
        self.submit(op, buffer).await
    }

    /// Does as the head of a chain of one.
    async fn submit(&self, op: Op, buffer: IoBuf) -> Result<()> {
        if !self.store.is_due(&op, EpochStamp::default()).await? {
            return Ok(());
        }
        let room = self.store.make_room(&op, Taker::Client(SESSION)).await?;
        self.store.perform(&op, EpochStamp::default(), None, buffer.freeze(), room).await
    }

    async fn truncate(
        &self,
        object: Fid,
        size: u64,
        generation: u32,
    ) -> Result<sheen_proto::oss::ObjectStat> {
        self.submit(Op::Truncate { object, parent: PARENT, size, generation }, IoBuf::zeroed(0)).await?;
        self.store.stat(None, object).await
    }

    async fn destroy(&self, object: Fid, until: Timestamp) -> Result<()> {
        self.submit(Op::Destroy { object, until }, IoBuf::zeroed(0)).await?;
        self.submit(Op::Cut { object, size: 0, generation: None }, IoBuf::zeroed(0)).await
    }

    async fn write(&self, fid: Fid, offset: usize, data: &[u8]) -> Result<()> {
        self.write_as(self.origin(), fid, offset, data).await
    }

    /// Reads and verifies as a client does.
    async fn read(&self, fid: Fid, offset: usize, len: usize) -> Result<Vec<u8>> {
        let span = Span::starting_at(offset as u64, len as u64);
        let mut dirty = IoBuf::zeroed(checksum_blocks(&span.bytes).len() * CHECKSUM_BLOCK);
        dirty.fill(0xee);
        let (buffer, answer, _) = self.store.read(SessionId(2), fid, &span, dirty).await?;
        let mut data = buffer[offset % CHECKSUM_BLOCK..][..answer.len].to_vec();
        if !answer.checksums.verify(offset, &data) {
            return Err(Error::Corrupt("seen by the client".into()));
        }
        data.resize(len, 0);
        Ok(data)
    }

    async fn assert_empty(&self) {
        sleep(Duration::from_secs(1)).await;
        assert_eq!((self.store.space.used_blocks(), self.store.space.held_blocks()), (0, 0), "space leaked");
    }
}

#[test]
fn power_cuts_keep_every_acknowledged_write_and_tear_none() {
    const LANE: usize = 50_000;
    /// What was acknowledged, and what was attempted.
    type Lane = RefCell<(Vec<u8>, Vec<u8>)>;
    for seed in 0..40 {
        simulate(seed, 32, async |mut rig| {
            // Each lane has a writer of its own, so at a crash it has at most one write in doubt.
            let lanes: Vec<_> = (0..6).map(|_| RefCell::new((vec![0; LANE], vec![0; LANE]))).collect();
            for _ in 0..6 {
                rig.disk.cut_power_after(rig.env.below(700));
                let write = async |(number, lane): (usize, &Lane)| loop {
                    let start = rig.below(LANE);
                    let data = rig.noise(1 + rig.below(LANE - start) / [1, 300][rig.below(2)]);
                    lane.borrow_mut().1[start..][..data.len()].copy_from_slice(&data);
                    if rig.write(object(1), number * LANE + start, &data).await.is_err() {
                        break;
                    }
                    let (acknowledged, attempted) = &mut *lane.borrow_mut();
                    acknowledged.clone_from(attempted);
                };
                join_all(lanes.iter().enumerate().map(write)).await;
                rig.crash().await;
                for (number, lane) in lanes.iter().enumerate() {
                    let found = rig.read(object(1), number * LANE, LANE).await.unwrap();
                    let (acknowledged, attempted) = lane.replace((found.clone(), found.clone()));
                    assert!(found == acknowledged || found == attempted, "seed {seed}, lane {number}");
                }
            }
            rig.destroy(object(1), Timestamp::default()).await.unwrap();
            rig.assert_empty().await;
        });
    }
}

#[test]
fn blocks_freed_by_the_batch_that_wrote_them_outlast_it() {
    // Otherwise recovery finds them reused, and drops a batch that was acknowledged.
    for seed in 0..150 {
        simulate(seed, 32, async |mut rig| {
            let versions = [1, 2, 3, 4].map(|byte| [byte; CHECKSUM_BLOCK]);
            join_all(versions.iter().map(|data| rig.write(object(1), 0, data))).await;
            let before = rig.read(object(1), 0, CHECKSUM_BLOCK).await.unwrap();
            rig.disk.cut_power_after(rig.env.below(4));
            join_all((1..5).map(|checksum_block| {
                rig.write(object(1), checksum_block * CHECKSUM_BLOCK, &[9; CHECKSUM_BLOCK])
            }))
            .await;
            rig.crash().await;
            assert!(rig.read(object(1), 0, CHECKSUM_BLOCK).await.unwrap() == before, "seed {seed}");
        });
    }
}

#[test]
fn a_read_never_sees_reused_blocks() {
    simulate(1, 32, async |rig| {
        rig.write(object(1), 0, &[0; 2 * CHECKSUM_BLOCK]).await.unwrap();
        let done = Cell::new(false);
        let write = async {
            for byte in (0..=255).cycle().take(3000) {
                rig.write(object(1), 0, &[byte; 2 * CHECKSUM_BLOCK]).await.unwrap();
            }
            done.set(true);
        };
        let read = async |_| {
            while !done.get() {
                rig.read(object(1), 0, 2 * CHECKSUM_BLOCK).await.unwrap();
            }
        };
        tokio::join!(biased; write, join_all((0..4).map(read)));
    });
}

#[test]
fn a_retry_never_undoes_a_newer_write_or_truncate_even_after_a_crash() {
    simulate(1, 32, async |mut rig| {
        let first = rig.origin();
        rig.write_as(first, object(1), 0, b"old").await.unwrap();
        rig.write(object(1), 0, b"new").await.unwrap();
        rig.truncate(object(2), 0, 1).await.unwrap();
        rig.write(object(2), 0, b"kept").await.unwrap();
        for _ in 0..2 {
            rig.crash().await;
            rig.write_as(first, object(1), 0, b"old").await.unwrap();
            assert_eq!(rig.read(object(1), 0, 3).await.unwrap(), b"new");
            assert_eq!(rig.truncate(object(2), 0, 1).await.unwrap().size, 4);
        }
        let before_truncate = Origin { generation: 0, ..rig.origin() };
        assert_eq!(rig.write_as(before_truncate, object(2), 0, b"late").await, Err(Error::StaleCapability));
        rig.last_number.set(1000);
        rig.write(object(1), 3, b"!").await.unwrap();
        assert!(matches!(rig.write_as(first, object(1), 0, b"old").await, Err(Error::Invalid(_))));
    });
}

#[test]
fn fences_and_tombstones_survive_a_crash_and_then_expire() {
    simulate(1, 32, async |mut rig| {
        rig.write(object(1), 0, b"data").await.unwrap();
        rig.destroy(object(1), rig.store.now().plus(sheen_proto::capability::LIFETIME)).await.unwrap();
        rig.crash().await;
        assert_eq!(rig.write(object(1), 0, b"back").await, Err(Error::Stale));
        rig.submit(Op::Fence { session: SESSION }, IoBuf::zeroed(0)).await.unwrap();
        rig.crash().await;
        assert_eq!(rig.write(object(2), 0, b"late").await, Err(Error::Evicted));
        sleep(Duration::from_secs(600)).await;
        rig.crash().await;
        sleep(Duration::from_secs(600)).await;
        assert_eq!(rig.store.health().unwrap().inodes, 0);
        assert!(rig.store.backing.index.used_bytes() < 100);
    });
}

#[test]
fn truncate_drops_any_number_of_chunks_and_growth_reads_zeros() {
    simulate(1, 32, async |mut rig| {
        for chunk in 0..700 {
            rig.write(object(1), chunk * 3 * CHUNK, b"0123456789").await.unwrap();
            if chunk == 400 {
                rig.crash().await;
            }
        }
        rig.truncate(object(1), 3 * CHUNK as u64 + 4, 1).await.unwrap();
        rig.truncate(object(1), 1 << 40, 2).await.unwrap();
        rig.crash().await;
        assert_eq!(rig.read(object(1), 3 * CHUNK, 6).await.unwrap(), b"0123\0\0");
        assert_eq!(rig.read(object(1), 900 * CHUNK, 2).await.unwrap(), b"\0\0");
        assert_eq!(rig.store.space.used_blocks(), 2);
    });
}

#[test]
fn tiny_overwrites_of_a_nearly_full_store_are_never_refused() {
    simulate(1, 32, async |rig| {
        let len =
            usize::try_from(rig.store.health().unwrap().total_bytes).unwrap() * 95 / 100 / CHUNK * CHUNK;
        let mut model = rig.noise(len);
        for (number, data) in model.chunks(CHUNK).enumerate() {
            rig.write(object(1), number * CHUNK, data).await.unwrap();
        }
        for _ in 0..12_000 {
            let start = rig.below(len);
            let data = rig.noise((1 + rig.below(200)).min(CHUNK - start % CHUNK));
            rig.write(object(1), start, &data).await.unwrap();
            model[start..][..data.len()].copy_from_slice(&data);
        }
        for (number, data) in model.chunks(CHUNK).enumerate() {
            assert!(rig.read(object(1), number * CHUNK, CHUNK).await.unwrap() == data);
        }
        assert!(rig.store.counters.relocated_bytes.get() > 0);
    });
}

#[test]
fn a_full_store_refuses_writes_but_reads_and_deletes() {
    // Large writes fill the data region, and one-byte objects fill the index.
    for len in [CHUNK, 1] {
        simulate(1, if len == 1 { 128 } else { 32 }, async |rig| {
            let mut count = 0;
            while rig
                .write(object(count), 0, &vec![7; len])
                .await
                .inspect_err(|e| assert_eq!(*e, Error::NoSpace))
                .is_ok()
            {
                count += 1;
            }
            assert_eq!(rig.read(object(0), 0, 1).await.unwrap(), [7]);
            for number in 0..count {
                rig.destroy(object(number), Timestamp::default()).await.unwrap();
            }
            rig.assert_empty().await;
            rig.write(object(count), 0, &vec![7; len]).await.unwrap();
        });
    }
}

#[test]
fn a_flipped_bit_is_an_error_in_every_shape_of_read() {
    simulate(1, 32, async |rig| {
        rig.write(object(1), 0, &[1; 2 * CHECKSUM_BLOCK]).await.unwrap();
        rig.write(object(1), CHECKSUM_BLOCK + 100, &[2; 10]).await.unwrap();
        rig.disk.flip_bit(rig.store.disk_offset(0) + 7, 0);
        assert_eq!(rig.read(object(1), CHECKSUM_BLOCK, 1).await.unwrap(), [1]);
        rig.disk.flip_bit(rig.store.disk_offset(1) + 7, 0);
        for (offset, len) in
            [(0, CHECKSUM_BLOCK), (5, 10), (CHECKSUM_BLOCK, CHECKSUM_BLOCK), (CHECKSUM_BLOCK + 5, 100)]
        {
            assert!(
                matches!(rig.read(object(1), offset, len).await, Err(Error::Corrupt(_))),
                "{offset}+{len}"
            );
        }
        assert!(matches!(rig.store.rewrite(object(1), 0).await, Err(Error::Corrupt(_))));
    });
}

#[test]
fn after_a_failed_flush_the_store_stays_failed() {
    simulate(1, 32, async |rig| {
        rig.disk.fail_next_flush();
        for _ in 0..2 {
            assert!(matches!(rig.write(object(1), 0, b"lost").await, Err(Error::Io(_))));
        }
        assert!(rig.store.health().is_err());
    });
}

#[test]
fn tombstones_of_objects_that_were_never_written_leave_room_for_writers() {
    simulate(1, 32, async |rig| {
        let until = rig.store.now().plus(sheen_proto::capability::LIFETIME);
        let mut next = 0;
        while join_all((next..next + 500).map(|number| rig.destroy(object(number), until)))
            .await
            .iter()
            .all(Result::is_ok)
        {
            next += 500;
        }
        rig.write(object(next + 500), 0, b"room").await.unwrap();
        assert_eq!(
            rig.destroy(object(next + 501), Timestamp::default()).await,
            Ok(()),
            "it needs no tombstone"
        );
    });
}

#[test]
fn a_journal_whose_extents_overlap_is_an_error() {
    simulate(1, 64, async |rig| {
        assert_eq!(rig.store.space.reclaim(&(0..2)), Ok(()));
        assert!(matches!(rig.store.space.reclaim(&(1..3)), Err(Error::Io(_))));
    });
}
