//! Replicated clusters under injected faults. Several workloads run at once, and each checks every result.

use std::cell::Cell;
use std::time::Duration;

use futures_util::future::join_all;
use sheen_client::admin::NamespaceAdmin;
use sheen_client::{Error, Fid, File, Lock, LockMode, LockOwner, Node, OstIndex, StripeCount, StripeSpec};
use sheen_proto::Timestamp;
use sheen_proto::copy::{Likeness, NewFile};
use sheen_proto::small::Contents;
use tokio::time::{Instant, sleep};

use super::chains::{Chain, keep_snapshots};
use super::logged::Worker;
use super::model::Run;
use super::tree::Tree;
use super::{
    Host, MDT, OSTS, Shape, World, fault_injector, growing, lending, pauses, races, seeds, simulate_shape,
    writing,
};
use crate::noise;

/// About a minute's worth.
const USUAL: &str = "0..100";
const STRIPE: usize = 64 << 10;

pub(super) async fn rest(world: &World, up_to_millis: u64) {
    sleep(Duration::from_millis(world.env.below(up_to_millis))).await;
}

/// Opens `name` on every host, with a stripe on each of `count` OSTs.
pub(super) async fn open_everywhere(hosts: &[Host], name: &str, first: u16, count: u16) -> Vec<File> {
    let mut stripe = StripeSpec::default();
    let mut files = Vec::new();
    stripe.size = Some(STRIPE as u64);
    stripe.count = Some(StripeCount::Exactly(count));
    stripe.first_ost = Some(OstIndex(first));
    for host in hosts {
        files.push(host.client.open(name, &writing().stripe(stripe.clone())).await.unwrap());
    }
    files
}

/// A record that one host at a time counts up and all read, past every cache. A read must show a
/// whole value, none older than one that was acknowledged or seen before it began, and none unwritten.
pub(super) async fn register(world: &World, files: &[File], slot: usize, done: &Cell<bool>) {
    let len = [8, 5000][world.below(2)];
    let at = (slot * STRIPE + world.below(9000)) as u64;
    let record = |value: u64| value.to_le_bytes().repeat(len / 8);
    let attempted = Cell::new(0);
    let least = Cell::new(0);
    files[0].write_at(&record(0), at).await.unwrap();
    let write = async {
        while !done.get() {
            attempted.update(|value| value + 1);
            files[world.below(files.len())].write_at(&record(attempted.get()), at).await.unwrap();
            least.set(attempted.get());
            rest(world, 300).await;
        }
    };
    let read = async |file: &File| {
        while !done.get() {
            let mut found = vec![0; len];
            let before = least.get();
            assert_eq!(file.read_at(&mut found, at).await, Ok(len));
            let value = u64::from_le_bytes(found[..8].try_into().unwrap());
            assert!(
                found == record(value) && (before..=attempted.get()).contains(&value),
                "read {value} after {before}"
            );
            least.update(|least| least.max(value));
            rest(world, 400).await;
        }
    };
    tokio::join!(biased; write, join_all(files.iter().map(read)));
}

/// Copies that are made in one request appear once, whole, and with their originals' attributes.
async fn copy_files(maker: &Host, reader: &Host) {
    let time = Timestamp::default();
    let like =
        Likeness { uid: 7, gid: 8, atime: time, mtime: time, relaxed: None, xattrs: Default::default() };
    let name = |number| format!("copy{number}");
    let copy = |number| NewFile {
        name: name(number).into(),
        mode: 0o640,
        contents: Contents::new(noise(number, 900).into()),
        like: like.clone(),
    };
    // The root's default layout may keep files out of their inodes.
    let mut small = StripeSpec::default();
    small.small_limit = Some(900);
    let node = Node::File(small);
    let made = maker.client.namespace().make_copies(Fid::ROOT, &node, &[0, 1].map(copy)).await.unwrap();
    for (number, made) in (0..).zip(made) {
        let fid = made.unwrap().fid;
        let found = reader.client.metadata(name(number)).await.unwrap();
        assert_eq!((found.fid, found.uid, found.mtime), (fid, 7, time));
        assert!(reader.read(&name(number)).await.unwrap() == noise(number, 900));
        reader.client.remove_file(name(number)).await.unwrap();
    }
}

/// Made a second time, each of these changes would fail.
pub(super) async fn names(world: &World, hosts: &[Host], done: &Cell<bool>) {
    while !done.get() {
        let client = || &hosts[world.below(hosts.len())].client;
        client().create_dir("first").await.unwrap();
        client().rename("first", "second").await.unwrap();
        assert_eq!(client().metadata("first").await.err(), Some(Error::NotFound));
        client().remove_dir("second").await.unwrap();
        if world.below(4) == 0 {
            copy_files(&hosts[world.below(hosts.len())], &hosts[world.below(hosts.len())]).await;
        }
        // Enough for the log to be compacted past a member that is away.
        let one = client();
        let burst = if world.below(12) == 0 { 60 } else { 0 };
        let churn = async |number: u32| {
            one.create_dir(number.to_string()).await.and(one.remove_dir(number.to_string()).await)
        };
        assert!(join_all((0..burst).map(churn)).await.iter().all(Result::is_ok));
        rest(world, 1000).await;
    }
}

/// Locks outlast failovers: two hosts are never inside at once.
pub(super) async fn locks(world: &World, files: &[File], done: &Cell<bool>) {
    let owner = LockOwner::Record(1);
    let inside = Cell::new(false);
    let contend = async |file: &File| {
        while !done.get() {
            file.lock(Lock::new(owner, LockMode::Exclusive), std::future::pending()).await.unwrap();
            assert!(!inside.replace(true), "two hosts hold the lock");
            rest(world, 1200).await;
            inside.set(false);
            file.unlock(owner).await.unwrap();
        }
    };
    join_all(files[..2].iter().map(contend)).await;
}

/// Fills an OST. All that was synced is there, and deleting makes room.
async fn fill(hosts: &[Host]) {
    let file = open_everywhere(&hosts[..1], "full", 0, 1).await.remove(0);
    let block = noise(1, 700_000);
    let mut synced = 0;
    let refusal = loop {
        match file.write_at(&block, (synced * block.len()) as u64).await.and(file.sync().await) {
            Ok(()) => synced += 1,
            Err(error) => break error,
        }
    };
    assert!(refusal == Error::NoSpace && synced > 5, "{refusal} after {synced} blocks");
    assert!(hosts[1].read("full").await.unwrap().starts_with(&block.repeat(synced)));
    drop(file);
    hosts[0].client.remove_file("full").await.unwrap();
}

/// A digest of the run, and how often its rare paths ran.
fn run(seed: u64) -> (blake3::Hash, [u64; 4]) {
    let pick = |count: usize, salt: u64| usize::from(noise(seed + (salt << 40), 1)[0]) % count;
    let members = [3, 3, 3, 3, 3, 3, 5, 1][pick(8, 1)];
    let copies = [[3; 3], [3; 3], [2; 3], [3, 2, 1]][pick(4, 2)];
    let mdts = if members < 5 && pick(4, 5) == 0 { 4 } else { 1 };
    let spares = if pick(4, 8) == 0 { 3 } else { 0 };
    simulate_shape(
        Shape { members, mdts, copies, spares, drift: true, ..Shape::PLAIN },
        seed,
        async |world| {
            let host = |salt| {
                world.host_with(move |config| if pick(3, salt) == 0 { config } else { config.log_names() })
            };
            let hosts = [host(13).await, host(14).await, host(15).await];
            let files = open_everywhere(&hosts, "shared", 2, 3).await;
            let done = Cell::new(false);
            let began = Instant::now();
            hosts[0].place(Fid::ROOT, "files", mdts - 1, mdts).await;
            let max_size =
                [40_000, 40_000, 300_000, 300_000, 300_000, 300_000, 300_000, 1_300_000][pick(8, 3)];
            let mut tree = Tree::new(world, &hosts).await;
            let mut model = Run::new(world, &hosts, "files/f", max_size);
            let mut trace = blake3::Hasher::new();
            let mut repaired = 0;
            // An injected fault may close the sleeper's connection, and after a minute it would be taken for dead.
            let pause = Duration::from_secs([15, 15, 20, 40][pick(4, 10)]);
            let sleeper = match pick(6, 9) {
                0 => Some(pauses::Sleeper::new(world, &hosts[0]).await),
                _ => None,
            };
            let paused = async {
                if let Some(sleeper) = sleeper {
                    sleeper.pause(world, &hosts[2], pause).await;
                }
            };
            let everyday = async {
                match pick(3, 11) {
                    0 => growing::follow(world, &hosts, "log", &done).await,
                    1 => races::make_and_remove(world, &hosts, &done).await,
                    _ => races::store_to_one_page(world, &hosts, &done).await,
                }
            };
            let cached = async {
                if pick(3, 12) == 0 {
                    lending::change_and_look(world, &hosts[1], &done).await;
                }
            };
            let alone = async {
                if pick(2, 16) == 0 {
                    Worker::new(world, "alone", &[0, mdts - 1], [5000, 70_000][world.below(2)])
                        .await
                        .work_and_compare(&hosts[2], &done)
                        .await;
                }
            };
            let changes = async {
                while !done.get() {
                    tree.step().await;
                    rest(world, [1, 50, 600][world.below(3)]).await;
                }
            };
            let checks = async {
                while !done.get() && pick(4, 6) == 0 {
                    assert_eq!(hosts[1].lfsck(false).await, []);
                    rest(world, 1000).await;
                }
            };
            let calls = async {
                for step in (0..).take_while(|_| !done.get()) {
                    model.step(&format!("step {step}")).await;
                    trace.update(&began.elapsed().as_nanos().to_le_bytes());
                    rest(world, [1, 2, 50, 400][world.below(4)]).await;
                }
            };
            let spells = async {
                for _ in 0..3 {
                    rest(world, 200).await;
                    repaired += fault_injector::spell(world, &hosts).await;
                }
                done.set(true);
            };
            let snapshots = async {
                if pick(2, 7) == 0 {
                    let chains = [Chain::new(world, &hosts, "chain").await];
                    tokio::join!(biased; chains[0].run(&done), keep_snapshots(world, &hosts, &chains, &done));
                }
            };
            let registers = join_all((0..3).map(|slot| register(world, &files, slot, &done)));
            let work = async {
                tokio::join!(biased; calls, changes, checks, Box::pin(snapshots), Box::pin(paused), Box::pin(everyday), Box::pin(cached), Box::pin(alone), registers, names(world, &hosts, &done), locks(world, &files, &done), spells)
            };
            tokio::time::timeout(Duration::from_secs(400) + pause, work)
                .await
                .expect("no progress after healing");
            if pick(32, 4) == 0 {
                tokio::join!(biased; fill(&hosts), fault_injector::spell(world, &hosts));
            }
            *world.echo.percent.lock().unwrap() = 0;
            hosts[0].until_in_sync().await;
            model.finish().await;
            tree.finish().await;
            drop(files);

            let count = async |targets: &[_], name: &str| {
                let healths = join_all(targets.iter().map(|target| hosts[0].replicas(*target))).await;
                healths.into_iter().flatten().flatten().map(|health| health.counters[name]).sum::<u64>()
            };
            let elections = hosts[0].health(MDT).await.counters["term"] - 1;
            let rare = [
                repaired,
                count(&OSTS, "restored_bytes").await,
                count(&[MDT], "snapshots_installed").await,
                elections,
            ];
            hosts[0].assert_nothing_leaks().await;
            trace.update(&began.elapsed().as_nanos().to_le_bytes());
            (trace.finalize(), rare)
        },
    )
}

#[test]
fn no_call_fails_and_nothing_is_lost_under_injected_faults() {
    let mut rare = [0; 4];
    let mut failed = Vec::new();
    for seed in seeds(USUAL) {
        match std::panic::catch_unwind(|| run(seed)) {
            Ok((_, counts)) => rare = std::array::from_fn(|path| rare[path] + u64::from(counts[path] > 0)),
            Err(_) => {
                eprintln!("that was seed {seed}");
                failed.push(seed);
            }
        }
    }
    assert!(failed.is_empty(), "these seeds failed: {failed:?}");
    eprintln!("seeds with a repair, a resync, a Raft snapshot and an election: {rare:?}");
    assert!(seeds(USUAL).count() < 100 || rare.iter().all(|seeds| *seeds > 0));
}

/// In this seed a replica has a size that a failover takes back, until the writer repeats it.
#[test]
fn a_read_does_not_rest_on_a_size_that_a_failover_may_lose() {
    run(1240);
}

/// In this seed a client that wakes asks for a capability while the MDS is reopening the file.
#[test]
fn a_buffered_write_gets_no_capability_for_reading_after_a_pause() {
    run(502);
}

#[test]
fn a_stormy_seed_replays_identically() {
    let digests = [1, 2, 3, 1, 2, 3].map(|seed| run(seed).0);
    assert_eq!(digests[..3], digests[3..]);
    assert_ne!(digests[0], digests[1]);
}
