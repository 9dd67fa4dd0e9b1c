//! What `sheen recover` does, with a crash at each step: a lost majority, a lost MGT, and a lost chain.

mod mdt;
mod mgt;
mod ost;
mod unheard;

use std::collections::BTreeSet;
use std::future::poll_fn;
use std::pin::pin;
use std::rc::Rc;
use std::task::Poll;
use std::time::Duration;

use sheen_client::admin::ClientAdmin;
use sheen_client::{Condition, Error, Fid, OpenOptions, OstIndex, Result, StripeCount, StripeSpec, Target};
use sheen_cluster::keys::{KeyChange, Keyring};
use sheen_cluster::{Collection, Limits, ServerContext};
use sheen_controlplane::{MdtRecovery, MgtRecovery};
use sheen_dataplane::Promotion;
use sheen_fuse::control::Order;
use sheen_hw::disk::{Disk, ThreadedDisk};
use sheen_proto::lfsck::Damage;
use sheen_proto::map::DeviceId;
use sheen_proto::pool::PoolChange;
use sheen_proto::{ReplicaIndex, mgs};
use tokio::time::{sleep, timeout};

use super::access::{NODE, change_key, connect};
use super::growth::Operator;
use super::replicas::on;
use super::world::{Drive, nid};
use super::{Host, MDT, OSTS, Picture, Shape, World, seeds, simulate_shape};
use crate::noise;

const SECOND: Duration = Duration::from_secs(1);
/// After this, the OSTs have forgotten an object that has been destroyed.
const TOMBSTONE_LIFE: Duration = sheen_proto::capability::LIFETIME.saturating_mul(9).checked_div(4).unwrap();
const SHAPE: Shape = Shape { spares: 2, ..Shape::TRIPLE };
/// The servers of each kind.
const MGSS: [usize; 3] = [0, 1, 2];
const MDSS: [usize; 3] = [3, 4, 5];
const OSSS: [usize; 3] = [6, 7, 8];

/// Runs `work` until it has waited `steps` times.
async fn at_most<T>(mut steps: usize, work: impl Future<Output = Result<T>>) -> Result<Option<T>> {
    let mut work = pin!(work);
    poll_fn(|context| match steps.checked_sub(1) {
        Some(left) => {
            steps = left;
            work.as_mut().poll(context).map_ok(Some)
        }
        None => Poll::Ready(Ok(None)),
    })
    .await
}

/// One run of the command on `server`, which crashes after `steps`. It returns the files that it names, unless it crashed.
async fn attempt(
    world: &World,
    server: usize,
    target: Target,
    steps: usize,
) -> Result<Option<BTreeSet<Fid>>> {
    world.cut_power(server);
    sleep(Duration::from_millis(2)).await;
    let drive = world.servers[server].drives().into_iter().find(|drive| drive.borrow().id().target == target);
    let (superblock, device) =
        drive.map(|drive| (drive.borrow().superblock.clone(), drive.borrow().disk.attach())).unwrap();
    let node: ServerContext = world.node(server);
    let disk: Rc<dyn Disk> = Rc::new(ThreadedDisk::new(node.env.clone(), device));
    let run = async {
        Ok(match target {
            Target::Mgt => {
                let place = (superblock.label.device, &nid(server).into());
                let plan =
                    MgtRecovery::plan(&node, place, Some((&superblock, disk)), Collection::default()).await?;
                at_most(steps, plan.carry_out()).await?.map(|()| BTreeSet::new())
            }
            Target::Mdt(_) => {
                let plan = MdtRecovery::plan(&node, &superblock, disk).await?;
                at_most(steps, plan.carry_out()).await?.map(|()| BTreeSet::new())
            }
            Target::Ost(_) => {
                let plan = Promotion::plan(&node, &superblock, disk).await?;
                at_most(steps, plan.carry_out()).await?.map(|gap| gap.files())
            }
        })
    };
    let outcome = Box::pin(run).await;
    node.env.kill();
    world.cut_power(server);
    outcome
}

/// Has the command crash after one more step each time, until it is done. Now and then the server runs in between.
async fn recover(world: &World, server: usize, target: Target) {
    for steps in 1.. {
        match attempt(world, server, target, steps).await {
            Ok(None) if world.below(4) == 0 => {
                world.start(server);
                sleep(SECOND).await;
            }
            Ok(None) => {}
            Ok(Some(_)) => return,
            Err(refusal) => {
                return assert!(steps > 1 && refusal.to_string().contains("nothing to recover"), "{refusal}");
            }
        }
    }
}

async fn refused(world: &World, server: usize, target: Target, cause: &str) {
    let refusal = attempt(world, server, target, usize::MAX).await.unwrap_err();
    assert!(refusal.to_string().contains(cause), "{refusal}");
}

/// Starts servers that have been given up, and checks that they are refused.
async fn assert_retired(world: &World, servers: &[usize]) {
    servers.iter().for_each(|server| world.start(*server));
    sleep(20 * SECOND).await;
    for drive in servers.iter().flat_map(|server| world.servers[*server].drives()) {
        assert_eq!(drive.borrow().ended, Some(Error::Retired), "{}", drive.borrow().id());
    }
}

fn hang_osts(world: &World, time: Duration) {
    let drives = OSSS.into_iter().flat_map(|server| world.servers[server].drives());
    drives.for_each(|drive| drive.borrow().hangs_until.set(tokio::time::Instant::now() + time));
}

fn wide() -> StripeSpec {
    let mut stripe = StripeSpec::default();
    stripe.size = Some(64 << 10);
    stripe.count = Some(StripeCount::Exactly(3));
    stripe
}

const LEN: usize = 200_000;
const FILES: [&str; 6] = ["kept", "overwritten", "shortened", "appended", "deleted", "open"];

/// A host on a cluster with those files, and with the snapshot `before`.
async fn filled(world: &World) -> Host {
    let host = world.host().await;
    host.until_in_sync().await;
    for (seed, name) in (0..).zip(FILES) {
        host.put(name, wide(), &noise(seed, LEN)).await.unwrap();
    }
    host.put_small("small", b"in its inode").await;
    host.take("before").await;
    host
}

async fn write(host: &Host, name: &str, options: OpenOptions, data: &[u8], at: usize) {
    let file = host.client.open(name, &options.write(true)).await.unwrap();
    file.write_at(data, at as u64).await.and(file.close().await).unwrap();
}

/// Does to each file what its name says, and makes `new`.
async fn change(host: &Host) {
    write(host, "overwritten", OpenOptions::new(), &noise(10, LEN), 0).await;
    write(host, "shortened", OpenOptions::new().truncate(true), &noise(11, 70_000), 0).await;
    write(host, "appended", OpenOptions::new(), &noise(12, LEN), LEN).await;
    host.client.remove_file("deleted").await.unwrap();
    host.put("new", wide(), &noise(13, LEN)).await.unwrap();
}

/// The files of `picture` that give EIO below `top`. All the others must read as they are there.
async fn unreadable(host: &Host, top: &str, picture: &Picture) -> Vec<String> {
    let mut names = Vec::new();
    for (path, (_, _, expected)) in picture {
        match host.read(&format!("{top}{path}")).await {
            Ok(data) => assert!(data == *expected, "{top}{path} reads wrongly"),
            Err(Error::Io(_)) => names.push(path[1..].into()),
            Err(error) => panic!("{top}{path}: {error}"),
        }
    }
    names
}

async fn assert_sound(host: &Host) {
    host.until_in_sync().await;
    let findings = host.scrub().await;
    assert!(findings.lost.is_empty() && findings.faults.is_empty() && findings.repaired_bytes == 0);
    host.assert_nothing_leaks().await;
}

/// Lets the last OSS resync for that many flushes, and then calls `stop`.
async fn resync_for(world: &World, flushes: u32, stop: impl FnOnce()) {
    let drives = world.servers[OSSS[2]].drives();
    drives.iter().for_each(|drive| drive.borrow().hangs_after.set(Some(flushes)));
    world.start(OSSS[2]);
    sleep(3 * SECOND).await;
    stop();
    for drive in drives {
        drive.borrow().hangs_after.set(None);
        drive.borrow().hangs_until.set(tokio::time::Instant::now());
    }
    sleep(5 * SECOND).await;
}

fn stop_all(world: &World, host: &Host) {
    host.process.kill();
    world.all().for_each(|server| world.cut_power(server));
}

#[test]
fn the_last_server_of_each_kind_goes_on_with_all_data() {
    simulate_shape(SHAPE, 1, async |world| {
        let host = filled(world).await;
        let picture = host.picture("").await;
        sleep(SECOND).await;
        stop_all(world, &host);
        world.start(OSSS[2]);
        for (server, target) in [(MGSS[2], Target::Mgt), (MDSS[2], MDT)] {
            recover(world, server, target).await;
            world.start(server);
        }
        for ost in OSTS {
            recover(world, OSSS[2], ost).await;
        }
        world.start(OSSS[2]);
        assert_eq!(unreadable(&world.host().await, "", &picture).await, [""; 0]);
    });
}

/// Has the last OSS miss changes, with the snapshot `during` after them. Returns what that and `before` hold.
async fn fall_behind(world: &World, host: &Host) -> [Picture; 2] {
    world.kill(OSSS[2]);
    change(host).await;
    host.take("during").await;
    sleep(5 * SECOND).await;
    [host.picture("/.snapshots/before").await, host.picture("/.snapshots/during").await]
}
