//! The real client, MGS, MDS and OSS on one thread: in-memory network, fake disks, paused time.

mod faults;
mod model;
mod names;
mod rules;
mod sharing;

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::future::BoxFuture;
use sheen_client::{Client, Config, Credentials, Health, MdtIndex, OpenOptions, OstIndex, Target};
use sheen_cluster::{Identity, Node};
use sheen_controlplane::{Mds, Mgs};
use sheen_dataplane::Oss;
use sheen_hw::disk::{Disk, FakeDisk, ThreadedDisk};
use sheen_hw::{Arena, Env};
use sheen_lnet::driver::{Connected, Driver, Listener, MemoryNetwork};
use sheen_lnet::{Key, Networks, Nid, Role};
use sheen_volume::{Label, MIN_SIZE, Superblock};
use tokio::runtime::{Builder, RngSeed};
use tokio::time::{sleep, timeout};

const MDT: Target = Target::Mdt(MdtIndex(0));
const OSTS: [Target; 3] = [Target::Ost(OstIndex(0)), Target::Ost(OstIndex(1)), Target::Ost(OstIndex(2))];
/// The targets of each server.
const SERVERS: [&[Target]; 4] = [&[Target::Mgt], &[MDT], &[OSTS[0], OSTS[1]], &[OSTS[2]]];
const MDS: usize = 1;

struct World {
    env: Env,
    network: MemoryNetwork,
    servers: Vec<Server>,
}

struct Server {
    disks: Vec<(Superblock, FakeDisk)>,
    process: RefCell<Env>,
}

/// A client's machine.
struct Host {
    client: Client,
    process: Env,
    link: Arc<Uplink>,
}

/// A driver that can be told to reach only some servers.
struct Uplink {
    driver: Arc<dyn Driver>,
    blocked: Mutex<Vec<Nid>>,
}

impl Driver for Uplink {
    fn connect(&self, nid: Nid) -> BoxFuture<'_, Result<Connected, sheen_lnet::Error>> {
        match self.blocked.lock().unwrap().contains(&nid) {
            true => Box::pin(async { Err(sheen_lnet::Error::TimedOut) }),
            false => self.driver.connect(nid),
        }
    }

    fn listen(&self, nid: Nid) -> Result<Box<dyn Listener>, sheen_lnet::Error> {
        self.driver.listen(nid)
    }

    fn counters(&self) -> Vec<(&'static str, u64)> {
        self.driver.counters()
    }
}

fn nid(server: usize) -> Nid {
    Nid::tcp(([127, 0, 0, 1], 1000 + u16::try_from(server).unwrap()))
}

fn server_key() -> Key {
    Key::new([1; 32])
}

/// `SHEEN_SEEDS=100..2000` runs other seeds.
fn seeds() -> std::ops::Range<u64> {
    let seeds = std::env::var("SHEEN_SEEDS").unwrap_or("0..40".into());
    let (first, end) = seeds.split_once("..").expect("SHEEN_SEEDS is FIRST..END");
    first.parse().unwrap()..end.parse().unwrap()
}

fn writing() -> OpenOptions {
    OpenOptions::new().write(true).create(true)
}

fn simulate<T>(seed: u64, test: impl AsyncFnOnce(&World) -> T) -> T {
    simulate_on_disks(MIN_SIZE, seed, test)
}

fn simulate_on_disks<T>(disk_size: u64, seed: u64, test: impl AsyncFnOnce(&World) -> T) -> T {
    let mut builder = Builder::new_current_thread();
    builder.enable_time().start_paused(true).rng_seed(RngSeed::from_bytes(&seed.to_le_bytes()));
    builder.build_local(Default::default()).unwrap().block_on(async {
        let world = World::new(disk_size, seed);
        timeout(Duration::from_secs(3600), test(&world)).await.unwrap_or_else(|_| panic!("seed {seed} hung"))
    })
}

impl World {
    fn new(disk_size: u64, seed: u64) -> Self {
        let env = Env::simulated(seed);
        let format = |target: &Target| {
            let disk = FakeDisk::new(&env, disk_size);
            let label = Label {
                cluster: 1,
                name: "sim".into(),
                target: *target,
                volume: env.random(),
                salt: env.random(),
            };
            (sheen_volume::format(&disk.attach(), label).unwrap(), disk)
        };
        let server = |targets: &[Target]| Server {
            disks: targets.iter().map(format).collect(),
            process: RefCell::new(env.simulated_process()),
        };
        let world = Self { servers: SERVERS.map(server).into(), network: MemoryNetwork::default(), env };
        (0..SERVERS.len()).for_each(|server| world.start(server));
        world
    }

    fn below(&self, bound: usize) -> usize {
        self.env.random::<u32>() as usize % bound
    }

    fn start(&self, server: usize) {
        let process = self.env.simulated_process();
        self.servers[server].process.replace(process.clone());
        let identity = Identity { name: "sim".into(), id: 1 };
        let node = Node::new(
            process.clone(),
            self.network.driver(&process),
            identity,
            server_key(),
            (nid(0).into(), Networks::Any),
        );
        let attach = |(superblock, disk): &(Superblock, FakeDisk)| {
            (superblock.clone(), Rc::new(ThreadedDisk::new(process.clone(), disk.attach())) as Rc<dyn Disk>)
        };
        let mut disks: Vec<_> = self.servers[server].disks.iter().map(attach).collect();
        process.spawn_local(async move {
            // The killed predecessor's listener goes when its task is next polled.
            sleep(Duration::from_millis(1)).await;
            let (never, (superblock, disk)) = (std::future::pending(), disks[0].clone());
            let ended = match superblock.label.target {
                Target::Mgt => {
                    Mgs::bind(node, &nid(server).into()).unwrap().run(superblock, disk, never).await
                }
                Target::Mdt(_) => {
                    Mds::bind(node, &nid(server).into(), (0, 0)).unwrap().run(superblock, disk, never).await
                }
                Target::Ost(_) => {
                    Oss::bind(node, &nid(server).into(), Arena::new(4 << 20).unwrap())
                        .unwrap()
                        .run(std::mem::take(&mut disks), never)
                        .await
                }
            };
            panic!("server {server} ended: {ended:?}");
        });
    }

    /// Kills a server's process, and leaves its disks' caches as they are.
    fn kill(&self, server: usize) {
        self.servers[server].process.borrow().kill();
    }

    fn cut_power(&self, server: usize) {
        self.kill(server);
        self.servers[server].disks.iter().for_each(|(_, disk)| disk.cut_power());
    }

    /// Connects a new client as root, once all the OSTs are in the map.
    async fn host(&self) -> Host {
        let process = self.env.simulated_process();
        let link = Arc::new(Uplink { driver: self.network.driver(&process), blocked: Mutex::default() });
        let config = Config::new(nid(0).into(), server_key().for_role(Role::Client));
        let client = Client::connect_through(process.clone(), link.clone(), &config, Credentials::default())
            .await
            .unwrap();
        while client.targets().await.targets.len() < 2 + OSTS.len() {
            sleep(Duration::from_millis(10)).await;
        }
        Host { client, process, link }
    }

    /// Cuts `host` off from `servers`, and from no others.
    fn isolate(&self, host: &Host, servers: &[usize]) {
        *host.link.blocked.lock().unwrap() = servers.iter().copied().map(nid).collect();
        self.network.sever(|| true);
    }
}

impl Host {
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

    /// Deletes every file in the root, and checks that all space, objects, buffers and leases come back.
    async fn assert_nothing_leaks(&self) {
        for entry in self.client.read_dir("/").await.unwrap() {
            self.client.remove_file(String::from_utf8(entry.name).unwrap()).await.unwrap();
        }
        sleep(Duration::from_secs(90)).await;
        for ost in OSTS {
            let Health { used_bytes, inodes, counters, .. } = self.health(ost).await;
            assert_eq!(
                [used_bytes, inodes, counters["held_bytes"], counters["buffer_bytes"]],
                [0; 4],
                "{ost}"
            );
        }
        let Health { inodes, counters, .. } = self.health(MDT).await;
        assert_eq!([inodes, counters["open_files"], counters["locks"]], [1, 0, 0]);
    }
}
