use std::rc::Rc;
use std::time::Duration;

use sheen_hw::Env;
use sheen_hw::disk::{FakeDisk, ThreadedDisk};
use sheen_proto::checksum_block::Checksums;
use sheen_proto::map::DeviceId;
use sheen_proto::{FidSequences, MdtIndex, OstIndex, ReplicaIndex, RequestId, SessionId, Target};
use sheen_volume::{Label, Volume};

use super::*;
use crate::store::op::Origin;
use crate::store::runs::{Run, Tag};

/// Each write covers this many blocks from the start of the object.
const BLOCKS: usize = 4;
const BYTES: u64 = (BLOCKS * CHECKSUM_BLOCK) as u64;

/// Runs `test` over an empty index, with no journal and no space map.
fn simulate(test: impl AsyncFnOnce(Objects)) {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .start_paused(true)
        .build_local(Default::default());
    runtime.unwrap().block_on(async {
        let env = Env::simulated(1);
        let disk = FakeDisk::new(&env, 32 << 20);
        let device =
            DeviceId { target: Target::Ost(OstIndex(0)), replica: ReplicaIndex(0), replicas: 1, volume: 2 };
        let label = Label { cluster: 1, lost_below: Vec::new(), name: "test".into(), device, salt: 3 };
        let superblock = sheen_volume::format(&disk.attach(), label).unwrap();
        let attached = Rc::new(ThreadedDisk::new(env.clone(), disk.attach()));
        let volume = Volume::open(&env, attached, &superblock, 1 << 20).await.unwrap();
        let backing = Backing {
            env: env.clone(),
            index: volume.index.clone(),
            block_count: 100,
            watchdog: Default::default(),
        };
        test(Objects::new(&backing, 0, Tallies::default())).await;
    });
}

fn fid() -> Fid {
    Fid::first_object(MdtIndex(0))
}

fn write(first_block: u64, epoch: Epoch) -> Record {
    let run = Run { bytes: 0..BLOCKS * CHECKSUM_BLOCK, tag: Tag::new(first_block + 1), epoch };
    let mut room = std::iter::once(first_block..first_block + BLOCKS as u64).collect();
    let extents = Extent::of_write(&run, &Checksums(vec![[0; 4]; BLOCKS]), &mut room);
    let origin = Origin {
        id: RequestId { session: SessionId(1), number: first_block, floor: 0 },
        parent: Parent { file: Fid::ROOT, stripe: 0, stripe_count: 1, stripe_size: 1 << 20 },
        generation: 0,
        stamp: Timestamp::default(),
    };
    Record::Write { object: fid(), chunk: 0, extents, holes: Vec::new(), source: Source::Extending(origin) }
}

/// Applies `record` just after `snapshot`, where 0 is none, and returns the blocks that it frees.
async fn apply(objects: &Objects, record: Record, snapshot: Epoch) -> Vec<u64> {
    let rows = objects.load_for(&record, snapshot).await.unwrap();
    let mut effects = Effects::default();
    objects.apply(record, &rows, 1, EpochStamp { epoch: snapshot, newest: snapshot }, &mut effects);
    let mut freed: Vec<_> = effects.references.dropped.into_iter().flat_map(|freed| freed.blocks).collect();
    freed.sort_unstable();
    freed
}

#[test]
fn an_overwrite_frees_what_it_replaces() {
    simulate(async |objects| {
        assert!(apply(&objects, write(0, Epoch(0)), Epoch(0)).await.is_empty());
        assert_eq!(apply(&objects, write(4, Epoch(0)), Epoch(0)).await, [0, 1, 2, 3]);
        let stat = objects.view_of_object(fid()).await.unwrap().stat;
        assert_eq!(stat.size, BYTES);
        assert_eq!(stat.allocated, BYTES);
        assert_eq!(objects.count(), 1);
    });
}

#[test]
fn a_tombstone_is_forgotten_only_once_it_has_ended_and_its_data_is_gone() {
    simulate(async |objects| {
        let until = Timestamp::default();
        let later = until.plus(Duration::from_secs(1));
        apply(&objects, write(0, Epoch(0)), Epoch(0)).await;
        apply(&objects, Record::Destroy { object: fid(), until }, Epoch(0)).await;
        assert_eq!(objects.count(), 0);
        let object = objects.load(fid()).await.unwrap();
        assert!(!objects.forget_if_spent(&object, later));

        let cut = Record::Cut { object: fid(), size: 0, chunks: vec![0], completes: None };
        assert_eq!(apply(&objects, cut, Epoch(0)).await, [0, 1, 2, 3]);
        assert!(!objects.forget_if_spent(&object, until));
        assert!(objects.forget_if_spent(&object, later));
        assert_eq!(*object.row(), Object::default());
    });
}

#[test]
fn a_snapshot_keeps_what_is_overwritten_until_it_is_pruned() {
    simulate(async |objects| {
        let snapshot = Epoch(1);
        apply(&objects, write(0, Epoch(0)), Epoch(0)).await;
        assert!(apply(&objects, write(4, snapshot), snapshot).await.is_empty());
        let view = objects.view_of_chunk(fid().at(snapshot), 0, &(0..CHUNK)).await.unwrap();
        assert_eq!(view.extents().iter().flat_map(Extent::blocks).collect::<Vec<_>>(), [0, 1, 2, 3]);
        assert_eq!(objects.versions().retained(), [(snapshot, BYTES)].into());

        let prune = Record::Prune { snapshot_versions: objects.unstored_versions(snapshot), heir: Epoch(0) };
        assert_eq!(apply(&objects, prune, Epoch(0)).await, [0, 1, 2, 3]);
        assert_eq!(objects.versions().count(), 0);
        assert_eq!(objects.versions().pruned_bytes(), BYTES);
    });
}
