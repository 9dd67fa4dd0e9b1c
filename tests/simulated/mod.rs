//! The real client, MGS, MDS and OSS on one thread: in-memory network, fake disks, paused time.

mod access;
mod activity;
mod chains;
mod contention;
mod damage;
mod distributed;
mod fault_injector;
mod faults;
mod fuzz;
mod growing;
mod growth;
mod leaders;
mod lending;
mod logged;
mod model;
mod names;
mod nfs;
mod pauses;
mod races;
mod raw;
mod recovery;
mod refusals;
mod replicas;
mod rules;
mod sharing;
mod small;
mod snapshots;
mod storms;
mod tree;
mod world;

use std::collections::BTreeMap;
use std::time::Duration;

use sheen_client::admin::{ClientAdmin, NamespaceAdmin};
use sheen_client::gateway::NamespaceExt;
use sheen_client::{
    Fid, FileKind, Health, MdtIndex, Node, OpenOptions, OstIndex, ShardSpec, StripeSpec, Target,
};
use sheen_proto::lfsck::{Finding, Order, Pass};
use sheen_volume::MIN_SIZE;
use tokio::runtime::{Builder, RngSeed};
use tokio::time::{Instant, sleep, timeout};

use self::world::{Host, Shape, World};

const MDT: Target = Target::Mdt(MdtIndex(0));
const OSTS: [Target; 3] = [Target::Ost(OstIndex(0)), Target::Ost(OstIndex(1)), Target::Ost(OstIndex(2))];
/// In a world without replicas, the servers are the MGS, the MDS, the OSS of OSTs 0 and 1, and that of OST 2.
const MDS: usize = 1;

/// `SHEEN_SEEDS=100..2000` runs other seeds.
fn seeds(usual: &str) -> std::ops::Range<u64> {
    let seeds = std::env::var("SHEEN_SEEDS").unwrap_or(usual.into());
    let (first, end) = seeds.split_once("..").expect("SHEEN_SEEDS is FIRST..END");
    first.parse().unwrap()..end.parse().unwrap()
}

fn mdt(index: u16) -> Target {
    Target::Mdt(MdtIndex(index))
}

/// A new file starts in its inode.
fn small() -> OpenOptions {
    OpenOptions::new().write(true).create(true)
}

/// A new file is in objects from the start.
fn writing() -> OpenOptions {
    let mut stripe = StripeSpec::default();
    stripe.small_limit = Some(0);
    small().stripe(stripe)
}

fn simulate<T>(seed: u64, test: impl AsyncFnOnce(&World) -> T) -> T {
    simulate_on_disks(MIN_SIZE, seed, test)
}

fn simulate_on_disks<T>(disk_size: u64, seed: u64, test: impl AsyncFnOnce(&World) -> T) -> T {
    simulate_shape(Shape { disk_size, ..Shape::PLAIN }, seed, test)
}

fn simulate_shape<T>(shape: Shape, seed: u64, test: impl AsyncFnOnce(&World) -> T) -> T {
    let mut builder = Builder::new_current_thread();
    builder.enable_time().start_paused(true).rng_seed(RngSeed::from_bytes(&seed.to_le_bytes()));
    // A panic in a server's task must fail the test, and not pass for a crash.
    let _tasks = world::PanicWatch::begin();
    builder.build_local(Default::default()).unwrap().block_on(async {
        let world = World::new(shape, seed);
        timeout(Duration::from_secs(3600), test(&world)).await.unwrap_or_else(|_| panic!("seed {seed} hung"))
    })
}

/// Each path's kind, link count and data.
type Picture = BTreeMap<String, (FileKind, u32, Vec<u8>)>;

impl Host {
    /// What is below `top`.
    async fn picture(&self, top: &str) -> Picture {
        let mut all = Picture::new();
        let mut directories = vec![String::new()];
        while let Some(directory) = directories.pop() {
            let fid = self.client.metadata(format!("{top}{directory}")).await.unwrap().fid;
            for entry in self.client.read_dir(format!("{top}{directory}")).await.unwrap() {
                let path = format!("{directory}/{}", String::from_utf8(entry.name.clone()).unwrap());
                let attr = self.client.namespace().lookup(fid, &entry.name).await.unwrap();
                let mut data = Vec::new();
                if attr.kind == FileKind::File {
                    data = self.read(&format!("{top}{path}")).await.unwrap();
                } else if attr.kind == FileKind::Directory {
                    assert_eq!(self.client.namespace().parent(attr.fid).await, Ok(fid));
                    directories.push(path.clone());
                }
                all.insert(path, (attr.kind, attr.nlink, data));
            }
        }
        all
    }

    /// Takes a snapshot, and returns its path.
    async fn take(&self, name: &str) -> String {
        self.client.cluster().take_snapshot(name.as_bytes()).await.unwrap();
        format!("/.snapshots/{name}")
    }

    async fn delete(&self, name: &str) {
        self.client.cluster().delete_snapshot(name.as_bytes()).await.unwrap();
    }

    async fn snapshots(&self) -> Vec<String> {
        let entries = self.client.read_dir(".snapshots").await.unwrap();
        entries.into_iter().map(|entry| String::from_utf8(entry.name).unwrap()).collect()
    }

    async fn health(&self, target: Target) -> Health {
        self.client.health(target).await.unwrap()
    }

    async fn read(&self, path: &str) -> sheen_client::Result<Vec<u8>> {
        let file = self.client.open(path, &Default::default()).await?;
        let mut data = vec![0; usize::try_from(file.metadata().await?.size).unwrap() + 1];
        let len = file.read_at(&mut data, 0).await?;
        data.truncate(len);
        file.close().await.map(|()| data)
    }

    /// The health of every replica of `target` that answers.
    async fn replicas(&self, target: Target) -> Vec<Option<Health>> {
        let cluster = self.client.cluster();
        let all =
            cluster.replicas(target).map(async |replica| cluster.replica_health(target, replica).await.ok());
        futures_util::future::join_all(all).await
    }

    /// Waits until `fault` has nothing to say of any replica.
    async fn until_all(&self, fault: impl Fn(Target, Option<&Health>) -> Option<String>) {
        let deadline = Instant::now() + Duration::from_secs(150);
        let mut pause = Duration::from_millis(50);
        'again: loop {
            for target in self.client.targets().await.targets {
                if let Some(fault) =
                    self.replicas(target).await.iter().find_map(|health| fault(target, health.as_ref()))
                {
                    assert!(Instant::now() < deadline, "{target}: {fault}");
                    sleep(pause).await;
                    pause = (pause * 2).min(Duration::from_secs(1));
                    continue 'again;
                }
            }
            return;
        }
    }

    async fn until_in_sync(&self) {
        self.until_all(|_, health| match health.map(|health| &health.condition) {
            Some(sheen_client::Condition::InSync) => None,
            other => Some(format!("not in sync: {other:?}")),
        })
        .await;
    }

    /// Makes a directory of `count` shards from MDT `first` on.
    async fn place(&self, parent: Fid, name: &str, first: u16, count: u16) -> Fid {
        let node = Node::PlacedDirectory(ShardSpec::new(count, Some(MdtIndex(first))));
        self.client.namespace().make(parent, name.as_bytes(), 0o755, node).await.unwrap().fid
    }

    async fn put_small(&self, path: &str, data: &[u8]) {
        let file = self.client.open(path, &small()).await.unwrap();
        file.write_at(data, 0).await.unwrap();
        file.close().await.unwrap();
    }

    /// The sum of one counter over `targets`.
    async fn count(&self, targets: impl IntoIterator<Item = Target>, name: &str) -> u64 {
        let healths =
            futures_util::future::join_all(targets.into_iter().map(|target| self.health(target))).await;
        healths.iter().map(|health| health.counters[name]).sum()
    }

    /// One round of LFSCK.
    async fn lfsck(&self, repair: bool) -> Vec<Finding> {
        let mdts = self.client.cluster().map().mdts().collect::<Vec<_>>();
        let mut findings = Vec::new();
        for (pass, mdt) in Pass::ALL.into_iter().flat_map(|pass| mdts.iter().map(move |mdt| (pass, *mdt))) {
            let mut next = Some(Vec::new());
            while let Some(from) = next {
                let step = self.client.namespace().check(mdt, Order { pass, from, repair }).await.unwrap();
                findings.extend(step.findings);
                next = step.next;
            }
        }
        findings
    }

    async fn empty(&self, directory: &str) {
        for entry in self.client.read_dir(directory).await.unwrap() {
            let path = format!("{directory}/{}", String::from_utf8(entry.name).unwrap());
            if entry.kind == FileKind::Directory {
                Box::pin(self.empty(&path)).await;
                self.client.remove_dir(path).await.unwrap();
            } else {
                self.client.remove_file(path).await.unwrap();
            }
        }
    }

    /// Checks the file system, deletes everything, and checks that all space, objects, buffers, leases and locks come back.
    async fn assert_nothing_leaks(&self) {
        assert_eq!(self.lfsck(false).await, []);
        self.empty("/").await;
        for name in self.snapshots().await {
            // The name of one that has been deleted may take a moment to go.
            let _ = self.client.cluster().delete_snapshot(name.as_bytes()).await;
        }
        self.until_all(|target, health| {
            let Some(Health { used_bytes, inodes, counters, .. }) = health else {
                return Some("it is down".into());
            };
            let count = |name: &str| counters.get(name).copied().unwrap_or(0);
            let left = match target {
                Target::Mgt => [0; 4],
                Target::Mdt(_) => [
                    inodes.abs_diff((target == MDT).into()),
                    count("open_files") + count("locks"),
                    count("intents") + count("decisions"),
                    count("spares") + count("snapshot_bytes"),
                ],
                Target::Ost(_) => [
                    *used_bytes,
                    *inodes + count("shadows"),
                    counters["held_bytes"],
                    counters["buffer_bytes"],
                ],
            };
            (left != [0; 4]).then(|| format!("{left:?} have leaked"))
        })
        .await;
    }
}
