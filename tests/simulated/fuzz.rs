//! Seeded fuzzing of running code. Real messages and stored bytes are changed a little, with any checksum made right
//! again, so that they get past the decoders to what uses them. Nothing may panic. `SHEEN_SEEDS` runs more.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::{BoxFuture, join_all};
use sheen_client::admin::ClientAdmin;
use sheen_client::gateway::{ClientExt, ConfigExt, Credentials, FileExt};
use sheen_client::{
    Client, Config, Fid, Lock, LockMode, LockOwner, Node, Result, Seek, ShardSpec, XattrMode,
};
use sheen_cluster::keys::{Claim, Power};
use sheen_hw::disk::ThreadedDisk;
use sheen_hw::{BLOCK, Env, IoBuf};
use sheen_lnet::driver::{Connected, Driver, Inbox, Listener};
use sheen_lnet::{Net, Networks, Nid};
use sheen_volume::{Key, Order, Superblock, Volume};
use tokio::time::{sleep, timeout};

use super::damage::Editor;
use super::world::{Drive, Shape, World, server_key};
use super::{seeds, simulate_shape, small, writing};
use crate::noise;

const SHAPE: Shape = Shape { mdts: 2, copies: [2, 1, 1], ..Shape::PLAIN };
const PATIENCE: Duration = Duration::from_secs(20);

/// Changes `bytes` in a few places, after the first `spared`. Numbers are varints, so it also makes those extreme.
pub(super) fn mangle(env: &Env, bytes: &mut Vec<u8>, spared: usize) {
    let below = |bound: usize| usize::try_from(env.below(bound as u64)).unwrap();
    for _ in 0..=below(2) {
        let Some(len) = bytes.len().checked_sub(spared).filter(|len| *len > 0) else { return };
        // Data comes last, and is of no interest.
        let at = spared + below(if below(4) == 0 { len } else { len.min(256) });
        let end = bytes[at..].iter().position(|byte| *byte < 0x80).map_or(bytes.len(), |last| at + last + 1);
        match below(8) {
            0 => bytes[at] ^= 1 << below(8),
            1 => bytes[at] = env.random(),
            2 => bytes[at] = bytes[at].wrapping_add([1, 255][below(2)]),
            3 => bytes[at] = env.random::<u8>() % 4,
            4 if below(4) == 0 => bytes.truncate(at),
            _ => {
                let edge = [0, 1 << 12, 1 << 16, 1 << 20, 1 << 32, 1 << 63][below(6)];
                drop(bytes.splice(at..end, sheen_proto::encode(&u64::wrapping_sub(edge, env.below(2)))));
            }
        }
    }
}

/// Sends most kinds of request, and goes on after any failure. Returns how many steps worked.
async fn work(client: &Client, top: &str) -> usize {
    let names = client.namespace();
    let path = |name: &str| format!("{top}/{name}");
    let mut worked = 0;
    macro_rules! step {
        ($work:expr) => {
            let step = Box::pin(async { Result::<_>::Ok($work) });
            worked += usize::from(matches!(timeout(PATIENCE, step).await, Ok(Ok(_))));
        };
    }
    step!(
        names.make(Fid::ROOT, top.as_bytes(), 0o777, Node::PlacedDirectory(ShardSpec::new(2, None))).await?
    );
    for (name, options, len) in
        [("small", small(), 900), ("grown", small(), 70_000), ("large", writing(), 9000)]
    {
        step!({
            let file = client.open(path(name), &options).await?;
            let lock = Lock::new(LockOwner::Record(1), LockMode::Shared);
            file.write_durably(&noise(1, len), 100).await?;
            file.lock(lock, async {}).await?;
            file.append(b"more").await?;
            file.punch_hole(200..5000).await?;
            file.seek(0, Seek::Hole).await?;
            file.set_len(len as u64).await?;
            file.close().await?
        });
        step!({
            let file = client.open(path(name), &Default::default()).await?;
            file.read_at(&mut vec![0; len], 50).await?;
            names.set_xattr(file.fid(), b"user.a", b"value", XattrMode::Any).await?;
            (names.xattr_names(file.fid()).await?, names.striping(file.fid()).await?)
        });
    }
    step!(client.cluster().take_snapshot(top.as_bytes()).await?);
    step!({
        let directory = client.metadata(top).await?.fid;
        names.link(names.lookup(directory, b"large").await?.fid, directory, b"link").await?;
        names.make(directory, b"symlink", 0o777, Node::Symlink(b"small".into())).await?;
        names.read_many(directory, &["small", "grown", "symlink"]).await?
    });
    step!(client.open(path("large"), &writing()).await?.write_durably(&noise(2, 5000), 10).await?);
    step!(
        client
            .open(format!(".snapshots/{top}/{top}/large"), &Default::default())
            .await?
            .read_at(&mut [0; 9000], 0)
            .await?
    );
    step!((client.create_dir(path("d")).await?, client.rename(path("grown"), path("d/moved")).await?));
    step!((client.read_dir(top).await?, client.remove_file(path("link")).await?));
    worked
}

const STEPS: usize = 13;

#[test]
fn servers_outlive_mangled_requests_of_clients() {
    for seed in seeds("0..12") {
        simulate_shape(SHAPE, seed, async |world| {
            // Under the host's own name, so that its session can be used.
            let user = Power::User(Default::default());
            let powers = [Power::Node { squash: false }, Power::Node { squash: true }, user];
            let power = powers[usize::try_from(seed % 3).unwrap()].clone();
            let host = world.host().await;
            let key = server_key().issue(Claim::new("admin", 0, power));
            let net = Net::new(world.env.clone(), world.network.driver(&world.env, 99), key, Networks::Any);
            *world.echo.manglers.lock().unwrap() = std::iter::repeat_n(Arc::new(net), 600).collect();
            work(&host.client, "a").await;
            world.echo.manglers.lock().unwrap().clear();
            host.process.kill();
            sleep(Duration::from_secs(80)).await;
            let host = world.host().await;
            // A mangled write may have been a good one, which the size that the client gave at its close leaves out.
            // Only the last write has no truncate after it, and it can only have made its file longer.
            for found in host.lfsck(true).await {
                let size = host.client.namespace().attr(found.fid).await.unwrap().size;
                let left_out = format!("its size is 9000, and that of its objects {size}");
                assert!(found.detail == left_out && size > 9000, "seed {seed}: {found:?}");
            }
            // Another may have changed the root.
            if host.client.metadata("/").await.unwrap().mode == 0o755 {
                assert_eq!(work(&host.client, "fresh").await, STEPS, "seed {seed}");
            }
            assert_eq!(host.lfsck(false).await, [], "seed {seed}");
        });
    }
}

/// A server is trusted, so these may destroy data and stop targets. Raft is left out: `openraft` panics at some lies
/// about the log that only the log's true history could refute.
#[test]
fn servers_outlive_mangled_requests_of_servers() {
    for seed in seeds("0..4") {
        simulate_shape(SHAPE, seed, async |world| {
            let host = world.host().await;
            world
                .servers
                .iter()
                .flat_map(|server| server.drives())
                .for_each(|drive| drive.borrow_mut().doomed = true);
            let net = Net::new(
                world.env.clone(),
                world.network.driver(&world.env, 99),
                server_key(),
                Networks::Any,
            );
            *world.echo.manglers.lock().unwrap() = std::iter::repeat_n(Arc::new(net), 600).collect();
            let _ = timeout(PATIENCE / 4, work(&host.client, "a")).await;
            world.echo.manglers.lock().unwrap().clear();
            sleep(PATIENCE / 4).await;
        });
    }
}

struct Liar(Env, Arc<dyn Driver>);
struct Lies(Env, Box<dyn Inbox>);

impl Driver for Liar {
    fn connect(&self, nid: Nid) -> BoxFuture<'_, Result<Connected, sheen_lnet::Error>> {
        Box::pin(async move {
            let (link, inbox) = self.1.connect(nid).await?;
            Ok((link, Box::new(Lies(self.0.clone(), inbox)) as _))
        })
    }

    fn listen(&self, nid: Nid) -> Result<Box<dyn Listener>, sheen_lnet::Error> {
        self.1.listen(nid)
    }

    fn counters(&self) -> Vec<(&'static str, u64)> {
        Vec::new()
    }
}

impl Inbox for Lies {
    fn receive(&mut self, limit: usize) -> BoxFuture<'_, Result<Bytes, sheen_lnet::Error>> {
        Box::pin(async move {
            let mut message = self.1.receive(limit).await?.to_vec();
            // It takes time, so that a client that asks again at once still meets its deadline.
            sleep(Duration::from_millis(1)).await;
            if self.0.below(8) == 0 {
                mangle(&self.0, &mut message, if self.0.below(16) == 0 { 0 } else { 30 });
                if let Some((sum, rest)) = message.split_first_chunk_mut() {
                    *sum = sheen_proto::checksum_block::crc(rest).to_le_bytes();
                }
            }
            Ok(message.into())
        })
    }
}

#[test]
fn a_client_outlives_mangled_replies() {
    let mut worked = 0;
    for seed in seeds("0..12") {
        simulate_shape(SHAPE, seed, async |world| {
            world.host().await;
            for round in 0..4 {
                let process = world.env.simulated_process();
                let config = Config::new(world.mgs(), server_key());
                let driver = Arc::new(Liar(process.clone(), world.network.driver(&process, 99)));
                if let Ok(client) =
                    Client::connect_through(process.clone(), driver, &config, Credentials::default()).await
                {
                    worked += work(&client, &format!("d{round}")).await;
                }
                process.kill();
            }
        });
    }
    assert!(worked > 0);
}

/// Mangles one frame that starts with `magic`, and seals it again as `docs/internals/formats.md` says.
fn mangle_frame(env: &Env, Drive { superblock, disk, .. }: &Drive, magic: &[u8; 8]) {
    let mut frames = Vec::new();
    disk.visit(0..superblock.geometry.journal.end, |offset, block| {
        let len = u32::from_le_bytes(block[12..16].try_into().unwrap()) as usize;
        frames.extend(
            (block.starts_with(magic) && len < BLOCK - 64).then(|| (offset, block[..20 + len].to_vec())),
        );
    });
    // The journal's last batches are the ones that are replayed.
    let back = usize::try_from(env.below(frames.len().clamp(1, 12) as u64)).unwrap();
    let Some((offset, frame)) = frames.iter().nth_back(back) else { return };
    let mut payload = frame[20..].to_vec();
    let salt = if magic == b"SHEENVOL" { 0 } else { superblock.label.salt };
    mangle(env, &mut payload, if salt == 0 { 0 } else { 8 });
    let covered = [&salt.to_le_bytes()[..], &offset.to_le_bytes(), &frame[..12], &payload].concat();
    let crc = crc_fast::checksum(crc_fast::CrcAlgorithm::Crc32Iscsi, &covered).to_le_bytes();
    let sealed = [&frame[..12], &payload.len().to_le_bytes()[..4], &crc[..4], &payload].concat();
    let device = disk.attach();
    device.write_at(&IoBuf::padded(&sealed), *offset).and_then(|()| device.flush()).unwrap();
}

async fn mangle_rows(env: &Env, superblock: Superblock, disk: ThreadedDisk) {
    let Volume { index, mut committer, .. } =
        Volume::open(env, Rc::new(disk), &superblock, 1 << 20).await.unwrap();
    let mut rows = index.scan(&Key::all(), Order::Ascending, usize::MAX).unwrap();
    rows.retain(|_| env.below(8) == 0);
    rows.iter_mut().for_each(|(_, value)| mangle(env, value, 0));
    committer
        .checkpoint(&Editor(rows.into_iter().map(|(key, value)| (key, Some(value))).collect()))
        .await
        .unwrap();
}

async fn restart_mangled(world: &World, seed: u64) {
    let in_rows = seed.is_multiple_of(2);
    if in_rows {
        // An idle target checkpoints.
        sleep(Duration::from_secs(9)).await;
    }
    world.all().for_each(|server| world.kill(server));
    sleep(Duration::from_millis(10)).await;
    let drives: Vec<_> = world.servers.iter().flat_map(|server| server.drives()).collect();
    drives.iter().for_each(|drive| drive.borrow_mut().doomed = true);
    let env = &world.env;
    let drive = &drives[world.below(drives.len())];
    let superblock = drive.borrow().superblock.clone();
    let device = drive.borrow().disk.attach();
    if in_rows {
        mangle_rows(env, superblock, ThreadedDisk::new(env.clone(), device)).await;
    } else {
        mangle_frame(env, &drive.borrow(), if seed % 8 == 1 { b"SHEENVOL" } else { b"SHEENJNL" });
        let read = Superblock::read(&*drive.borrow().disk.attach()).unwrap_or_else(|_| superblock.clone());
        // `sheen serve` refuses a device that is not the one that it was told of.
        drive.borrow_mut().superblock = Superblock { label: superblock.label, ..read };
    }
    world.all().for_each(|server| world.start(server));
}

#[test]
fn servers_outlive_mangled_disks() {
    let mut stopped = 0;
    for seed in seeds("0..24") {
        simulate_shape(SHAPE, seed, async |world| {
            let host = world.host().await;
            assert_eq!(work(&host.client, "a").await, STEPS);
            restart_mangled(world, seed).await;
            let again = work(&host.client, "a");
            let fresh = work(&host.client, "b");
            let _ = timeout(3 * PATIENCE, join_all([again, fresh])).await;
            let _ = timeout(PATIENCE, host.scrub()).await;
            let drives = world.servers.iter().flat_map(|server| server.drives());
            stopped += drives.filter(|drive| drive.borrow().ended.is_some()).count();
        });
    }
    assert!(stopped > 0 || seeds("0..24").count() < 24, "no server has noticed anything");
}
