//! The machines of a simulation: servers with their disks, and clients.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::{Arc, Mutex, Once};
use std::time::Duration;

use futures_util::future::{BoxFuture, LocalBoxFuture, join_all};
use sheen_client::admin::ClientAdmin;
use sheen_client::gateway::{ClientExt, ConfigExt, Credentials};
use sheen_client::{Client, Config, Target};
use sheen_cluster::{Identity, Limits, MgsList, ServerContext};
use sheen_controlplane::{Mds, Mgs};
use sheen_dataplane::{Buffers, Oss};
use sheen_hw::disk::{Device, Disk, FakeDisk, Segment, ThreadedDisk};
use sheen_hw::{Arena, Env, IoBuf};
use sheen_lnet::driver::{Connected, Driver, HostId, Listener, MemoryNetwork};
use sheen_lnet::{Bulk, Keyring, Lane, Net, Networks, Nid};
use sheen_proto::ReplicaIndex;
use sheen_proto::key::{Claim, Power};
use sheen_proto::map::DeviceId;
use sheen_volume::{Label, MIN_SIZE, Superblock};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::prelude::*;

use super::{OSTS, mdt};

#[derive(Clone, Copy, Debug)]
pub(super) struct Shape {
    /// The replicas of the MGT, and of each MDT.
    pub(super) members: u8,
    pub(super) mdts: u16,
    /// The replicas of each OST.
    pub(super) copies: [u8; 3],
    pub(super) disk_size: u64,
    /// Whether each machine's clock is set differently, and runs at its own rate.
    pub(super) drift: bool,
    /// Further servers, which have no device until a test gives them one.
    pub(super) spares: usize,
}

impl Shape {
    pub(super) const PLAIN: Self =
        Self { members: 1, mdts: 1, copies: [1; 3], disk_size: MIN_SIZE, drift: false, spares: 0 };
    pub(super) const TRIPLE: Self = Self { members: 3, copies: [3; 3], ..Self::PLAIN };

    pub(super) const FOUR_MDTS: Self = Self { mdts: 4, ..Self::PLAIN };

    pub(super) fn mdts(self) -> impl Iterator<Item = Target> {
        (0..self.mdts).map(mdt)
    }

    /// The devices of each server: the MGSs, the MDSs and the OSSs.
    fn servers(self) -> Vec<Vec<DeviceId>> {
        let device = |target, replica, replicas| DeviceId {
            target,
            replica: ReplicaIndex(replica),
            replicas,
            volume: 0,
        };
        let group =
            |target| (0..self.members).map(move |replica| vec![device(target, replica, self.members)]);
        let plain = self.copies == [1; 3];
        let mut osses = vec![Vec::new(); 3];
        for (ost, (target, copies)) in OSTS.into_iter().zip(self.copies).enumerate() {
            for replica in 0..copies {
                osses[if plain { ost / 2 } else { (ost + usize::from(replica)) % 3 }]
                    .push(device(target, replica, copies));
            }
        }
        group(Target::Mgt)
            .chain(self.mdts().flat_map(group))
            .chain(osses)
            .filter(|devices| !devices.is_empty())
            .chain(vec![Vec::new(); self.spares])
            .collect()
    }
}

pub(super) struct World {
    pub(super) env: Env,
    pub(super) shape: Shape,
    pub(super) network: MemoryNetwork,
    pub(super) servers: Vec<Server>,
    pub(super) echo: Arc<Echo>,
    /// What a server gets when it starts.
    pub(super) key: RefCell<Keyring>,
    pub(super) limits: Cell<Limits>,
    machines: Cell<HostId>,
}

pub(super) struct Server {
    drives: RefCell<Vec<Rc<RefCell<Drive>>>>,
    pub(super) process: RefCell<Env>,
    /// Tells the process to stop. It keeps a receiver until it has.
    stop: watch::Sender<()>,
}

impl Server {
    pub(super) fn drives(&self) -> Vec<Rc<RefCell<Drive>>> {
        self.drives.borrow().clone()
    }
}

pub(super) struct Drive {
    pub(super) superblock: Superblock,
    pub(super) disk: FakeDisk,
    /// Whether the test has done something that ends the device's service.
    pub(super) doomed: bool,
    pub(super) ended: Option<sheen_client::Error>,
    /// Until then, the disk answers nothing.
    pub(super) hangs_until: Rc<Cell<Instant>>,
    /// After so many more flushes, it hangs for an hour.
    pub(super) hangs_after: Rc<Cell<Option<u32>>>,
}

struct Hanging(ThreadedDisk, Rc<Cell<Instant>>, Rc<Cell<Option<u32>>>);

impl Hanging {
    fn after<'a, T: 'a>(&'a self, io: impl FnOnce() -> LocalBoxFuture<'a, T> + 'a) -> LocalBoxFuture<'a, T> {
        Box::pin(async move {
            if self.1.get() > Instant::now() {
                tokio::time::sleep_until(self.1.get()).await;
            }
            io().await
        })
    }
}

impl Disk for Hanging {
    fn read(&self, buffer: IoBuf, segments: Vec<Segment>) -> LocalBoxFuture<'_, std::io::Result<IoBuf>> {
        self.after(|| self.0.read(buffer, segments))
    }

    fn write(&self, data: bytes::Bytes, segments: Vec<Segment>) -> LocalBoxFuture<'_, std::io::Result<()>> {
        self.after(|| self.0.write(data, segments))
    }

    fn flush(&self) -> LocalBoxFuture<'_, std::io::Result<()>> {
        self.after(|| {
            self.2.update(|left| left?.checked_sub(1));
            if self.2.get() == Some(0) {
                self.1.set(Instant::now() + Duration::from_secs(3600));
            }
            self.0.flush()
        })
    }

    fn device(&self) -> Arc<dyn Device> {
        self.0.device()
    }

    fn engine(&self) -> &'static str {
        self.0.engine()
    }
}

/// A client's machine.
pub(super) struct Host {
    pub(super) id: HostId,
    pub(super) client: Client,
    pub(super) process: Env,
    link: Arc<Uplink>,
}

/// Sends copies of requests, up to a few seconds late.
pub(super) struct Echo {
    env: Env,
    /// With the servers' key and with the clients', since a session belongs to the key that opens it.
    nets: [Net; 2],
    pub(super) percent: Mutex<u64>,
    /// Each of these sends mangled copies of one request. The copies cause further requests, so there must be an end.
    pub(super) manglers: Mutex<Vec<Arc<Net>>>,
}

impl Echo {
    fn mangle(&self, nids: &[Nid], body: &[u8], bulk: Option<&Bulk>) {
        let Some(net) = self.manglers.lock().unwrap().pop() else { return };
        for _ in 0..8 {
            let net = net.clone();
            let nids = nids.to_vec();
            let mut body = body.to_vec();
            super::fuzz::mangle(&self.env, &mut body, 0);
            let mut bulk = bulk.map(|bulk| match bulk {
                Bulk::Sink(_) => Bulk::Sink(IoBuf::zeroed(bulk.len())),
                _ => Bulk::Source(bulk.to_vec().into()),
            });
            self.env.spawn(async move {
                let _ =
                    timeout(Duration::from_secs(1), net.call(&nids, Lane::Normal, &body, &mut bulk)).await;
            });
        }
    }
}

/// A driver that can be told to reach only some servers.
struct Uplink {
    driver: Arc<dyn Driver>,
    blocked: Mutex<Vec<Nid>>,
    echo: Arc<Echo>,
    is_client: bool,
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

    fn overhear(&self, nids: &[Nid], body: &[u8], bulk: Option<&Bulk>) {
        self.echo.mangle(nids, body, bulk);
        let echo = self.echo.clone();
        let percent = *self.echo.percent.lock().unwrap();
        if percent > 0 && !matches!(bulk, Some(Bulk::Sink(_))) && echo.env.below(100) < percent {
            let nids = nids.to_vec();
            let body = body.to_vec();
            let mut bulk = bulk.map(|data| Bulk::Source(data.to_vec().into()));
            let sender = usize::from(self.is_client);
            self.echo.env.spawn(async move {
                sleep(Duration::from_millis(echo.env.below(1 << echo.env.below(13)))).await;
                let _ = timeout(
                    Duration::from_secs(1),
                    echo.nets[sender].call(&nids, Lane::Normal, &body, &mut bulk),
                )
                .await;
            });
        }
    }
}

thread_local!(static PANICKED: Cell<bool> = const { Cell::new(false) });

/// Panics when it is dropped if anything on this thread has since it was made. With `SHEEN_LOG`, the log is printed.
pub(super) struct PanicWatch;

impl PanicWatch {
    pub(super) fn begin() -> Self {
        static HOOK: Once = Once::new();
        HOOK.call_once(|| {
            if let Ok(filter) = std::env::var("SHEEN_LOG") {
                let filter: tracing_subscriber::filter::Targets =
                    format!("openraft=off,{filter}").parse().unwrap();
                let clock: fn(&mut Writer<'_>) -> std::fmt::Result =
                    |line| write!(line, "{:?}", Instant::now());
                tracing_subscriber::registry()
                    .with(tracing_subscriber::fmt::layer().with_timer(clock))
                    .with(filter)
                    .init();
            }
            let usual = std::panic::take_hook();
            std::panic::set_hook(Box::new(move |panic| {
                PANICKED.set(true);
                usual(panic);
            }));
        });
        PANICKED.set(false);
        Self
    }
}

impl Drop for PanicWatch {
    fn drop(&mut self) {
        assert!(std::thread::panicking() || !PANICKED.get(), "a task panicked");
    }
}

/// What each OST says of its NFS data server.
pub(super) const DATA_PORTS: [u16; 3] = [2050, 2051, 2052];

pub(super) fn nid(server: usize) -> Nid {
    Nid::tcp(([127, 0, 0, 1], 1000 + u16::try_from(server).unwrap()))
}

pub(super) fn server_key() -> Keyring {
    Keyring::generate([1; 32])
}

fn client_key() -> Keyring {
    server_key().issue(Claim::new("admin", 0, Power::Admin))
}

impl Drive {
    pub(super) fn blank(env: &Env, size: u64, device: DeviceId) -> Self {
        let disk = FakeDisk::new(env, size);
        let device = DeviceId { volume: env.random(), ..device };
        let superblock = sheen_volume::format(
            &disk.attach(),
            Label { cluster: 1, lost_below: Vec::new(), name: "sim".into(), device, salt: env.random() },
        );
        Self {
            superblock: superblock.unwrap(),
            disk,
            doomed: false,
            ended: None,
            hangs_until: Rc::new(Instant::now().into()),
            hangs_after: Rc::default(),
        }
    }

    pub(super) fn id(&self) -> DeviceId {
        self.superblock.label.device
    }
}

impl World {
    pub(super) fn new(shape: Shape, seed: u64) -> Self {
        let env = Env::simulated(seed);
        let network = MemoryNetwork::default();
        let server = |devices: Vec<DeviceId>| Server {
            drives: RefCell::new(
                devices
                    .into_iter()
                    .map(|device| Rc::new(Drive::blank(&env, shape.disk_size, device).into()))
                    .collect(),
            ),
            stop: watch::Sender::new(()),
            process: RefCell::new(env.simulated_process()),
        };
        let servers: Vec<_> = shape.servers().into_iter().map(server).collect();
        let nets = [server_key(), client_key()]
            .map(|key| Net::new(env.clone(), network.driver(&env, HostId::MAX), key, Networks::Any));
        let echo =
            Arc::new(Echo { env: env.clone(), nets, percent: Mutex::new(0), manglers: Mutex::default() });
        let key = server_key().into();
        let limits = Cell::default();
        let world =
            Self { key, limits, machines: Cell::new(servers.len()), servers, shape, network, echo, env };
        world.all().for_each(|server| world.start(server));
        world
    }

    pub(super) fn all(&self) -> std::ops::Range<usize> {
        0..self.servers.len()
    }

    pub(super) fn below(&self, bound: usize) -> usize {
        self.env.random::<u32>() as usize % bound
    }

    /// The server and the drive of a replica.
    pub(super) fn find(&self, target: Target, replica: u8) -> (usize, Rc<RefCell<Drive>>) {
        let mut drives = self
            .all()
            .flat_map(|server| self.servers[server].drives().into_iter().map(move |drive| (server, drive)));
        drives
            .rfind(|(_, drive)| {
                (drive.borrow().id().target, drive.borrow().id().replica.0) == (target, replica)
            })
            .unwrap()
    }

    pub(super) fn mgs(&self) -> MgsList {
        MgsList::new((0..self.shape.members.into()).map(|server| nid(server).into()).collect()).unwrap()
    }

    fn boot(&self, id: HostId) -> (Env, Arc<Uplink>) {
        let process = match self.shape.drift {
            true => self.env.drifting_process(
                Duration::from_millis(self.env.below(10_000)),
                0.96 + 0.08 * self.env.random::<f64>(),
            ),
            false => self.env.simulated_process(),
        };
        let link = Uplink {
            driver: self.network.driver(&process, id),
            blocked: Mutex::default(),
            echo: self.echo.clone(),
            is_client: (self.servers.len()..HostId::MAX).contains(&id),
        };
        (process, Arc::new(link))
    }

    pub(super) fn node(&self, id: HostId) -> ServerContext {
        let (process, link) = self.boot(id);
        let identity = Identity { name: "sim".into(), id: 1 };
        let mut node =
            ServerContext::new(process, link, identity, self.key.borrow().clone(), self.mgs(), Networks::Any);
        node.limits = self.limits.get();
        node.data_servers = Arc::new(
            OSTS.into_iter()
                .zip(DATA_PORTS)
                .map(|(ost, port)| (ost, ([192, 0, 2, 1], port).into()))
                .collect(),
        );
        node
    }

    pub(super) fn start(&self, server: usize) {
        let node = self.node(server);
        let drives = self.servers[server].drives();
        let stop = self.servers[server].stop.subscribe();
        let process = node.env.clone();
        let replicated = self.shape.copies != [1; 3];
        self.servers[server].process.replace(process.clone()).kill();
        if drives.is_empty() {
            return;
        }
        process.clone().spawn_local(async move {
            // The killed predecessor's listener goes when its task is next polled.
            sleep(Duration::from_millis(1)).await;
            let nids = nid(server).into();
            let stopped = || {
                let mut stop = stop.clone();
                Box::pin(async move { drop(stop.changed().await) })
            };
            let buffers =
                || Buffers::new(Arena::new(if replicated { 12 << 20 } else { 7 << 20 }).unwrap(), replicated);
            let oss = matches!(drives[0].borrow().id().target, Target::Ost(_))
                .then(|| Oss::bind(node.clone(), &nids, buffers()).unwrap());
            let serve = async |drive: &Rc<RefCell<Drive>>| {
                let superblock = drive.borrow().superblock.clone();
                let device = drive.borrow().disk.attach();
                let disk: Rc<dyn Disk> = Rc::new(Hanging(
                    ThreadedDisk::new(process.clone(), device),
                    drive.borrow().hangs_until.clone(),
                    drive.borrow().hangs_after.clone(),
                ));
                let ended = match (&oss, superblock.label.device.target) {
                    (Some(oss), _) => oss.serve(&superblock, disk, stopped()).await,
                    (_, Target::Mgt) => {
                        Mgs::bind(node.clone(), &nids).unwrap().run(&superblock, disk, stopped()).await
                    }
                    _ => {
                        Mds::bind(node.clone(), &nids, (0, 0))
                            .unwrap()
                            .run(&superblock, disk, stopped())
                            .await
                    }
                };
                let retired = ended == Err(sheen_client::Error::Retired);
                let asked = ended.is_ok() && stop.has_changed().unwrap();
                assert!(
                    drive.borrow().doomed || retired || asked,
                    "{} ended: {ended:?}",
                    superblock.label.device
                );
                drive.borrow_mut().ended = ended.err();
                if retired && superblock.label.device.target == Target::Mgt {
                    sleep(Duration::from_millis(1)).await;
                    tokio::select! {
                        biased;
                        () = stopped() => {}
                        () = Mgs::bind(node.clone(), &nids).unwrap().redirect() => {}
                    }
                }
            };
            join_all(drives.iter().map(serve)).await;
            stopped().await;
        });
    }

    /// Stops a server as SIGTERM does.
    pub(super) async fn stop(&self, server: usize) {
        self.servers[server].stop.send_replace(());
        self.servers[server].stop.closed().await;
        self.kill(server);
    }

    /// Puts `drive` in the first spare server, and returns that, without starting it.
    pub(super) fn equip(&self, drive: Drive) -> usize {
        let server =
            self.all().find(|server| self.servers[*server].drives().is_empty()).expect("a spare server");
        self.servers[server].drives.borrow_mut().push(Rc::new(drive.into()));
        server
    }

    /// Takes a server's drives to another, in place of that one's.
    pub(super) fn rehouse(&self, from: usize, to: usize) {
        [from, to].into_iter().for_each(|server| self.kill(server));
        self.servers[to].drives.replace(self.servers[from].drives.take());
    }

    /// Kills a server's process, and leaves its disks' caches as they are.
    pub(super) fn kill(&self, server: usize) {
        self.servers[server].process.borrow().kill();
    }

    pub(super) fn cut_power(&self, server: usize) {
        self.kill(server);
        self.servers[server].drives().iter().for_each(|drive| drive.borrow().disk.cut_power());
    }

    /// Restarts the replica's server with a blank disk for it, as after `sheen replace`.
    pub(super) async fn replace(&self, target: Target, replica: u8) {
        let (server, drive) = self.find(target, replica);
        self.kill(server);
        let blank = Drive::blank(&self.env, self.shape.disk_size, drive.borrow().id());
        let device = blank.id();
        let operator = self.node(HostId::MAX);
        drive.replace(blank);
        operator.cluster.order(|nonce| sheen_proto::mgs::Replace { nonce, device }).await.unwrap();
        operator.env.kill();
        self.start(server);
    }

    /// Connects a new client as root, once all the OSTs are in the map.
    pub(super) async fn host(&self) -> Host {
        self.host_with(|config| config).await
    }

    pub(super) async fn logging_host(&self) -> Host {
        self.host_with(Config::log_names).await
    }

    pub(super) async fn host_as(&self, user: Credentials) -> Host {
        self.connect(|config| config, user).await
    }

    pub(super) async fn host_with(&self, adjust: impl FnOnce(Config) -> Config) -> Host {
        self.connect(adjust, Credentials::default()).await
    }

    async fn connect(&self, adjust: impl FnOnce(Config) -> Config, user: Credentials) -> Host {
        let id = self.machines.replace(self.machines.get() + 1);
        let (process, link) = self.boot(id);
        let config = adjust(Config::new(self.mgs(), client_key()));
        let client = Client::connect_through(process.clone(), link.clone(), &config, user).await.unwrap();
        while client.targets().await.targets.len() < 1 + usize::from(self.shape.mdts) + OSTS.len() {
            sleep(Duration::from_millis(10)).await;
        }
        Host { id, client, process, link }
    }

    /// Cuts `host` off from `servers`, and from no others.
    pub(super) fn isolate(&self, host: &Host, servers: &[usize]) {
        *host.link.blocked.lock().unwrap() = servers.iter().copied().map(nid).collect();
        self.network.sever(|| true);
    }

    /// Holds all traffic between `ours` and `theirs` until the network heals.
    pub(super) fn partition(&self, ours: &[HostId], theirs: impl IntoIterator<Item = HostId>) {
        for (a, b) in
            theirs.into_iter().filter(|b| !ours.contains(b)).flat_map(|b| ours.iter().map(move |a| (*a, b)))
        {
            self.network.hinder(a, b, sheen_lnet::driver::Hindrance::Cut);
            self.network.hinder(b, a, sheen_lnet::driver::Hindrance::Cut);
        }
    }

    /// Flips a bit in about one of `rarity` data blocks of a replica.
    pub(super) fn rot(&self, target: Target, replica: u8, rarity: u64) {
        let drive = self.find(target, replica).1;
        let mut blocks = Vec::new();
        let Drive { superblock, disk, .. } = &*drive.borrow();
        disk.visit(superblock.geometry.data.clone(), |offset, _| blocks.push(offset));
        for block in blocks.into_iter().filter(|_| self.env.below(rarity) == 0) {
            disk.flip_bit(block + self.env.below(4096), 3);
        }
    }
}

impl Host {
    pub(super) async fn scrub(&self) -> sheen_proto::scrub::Findings {
        let mut findings = sheen_proto::scrub::Findings::default();
        for target in self.client.targets().await.targets {
            let mut from = None;
            loop {
                let step = self.client.cluster().scrub(target, from).await;
                findings.absorb(step.findings);
                from = step.next;
                if from.is_none() {
                    break;
                }
            }
        }
        findings
    }
}
