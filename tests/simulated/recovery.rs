//! What `sheen recover` does, with a crash at each step: a lost majority, a lost MGT, and a lost chain.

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

#[test]
fn the_last_member_of_an_mdt_goes_on_alone_and_grows_again() {
    for seed in seeds("0..3") {
        simulate_shape(SHAPE, seed, async |world| {
            let host = filled(world).await;
            change(&host).await;
            let picture = host.picture("").await;
            let before = host.picture("/.snapshots/before").await;
            let mut servers = MDSS;
            servers.rotate_left(world.below(3));
            let [survivor, lost @ ..] = servers;
            refused(world, survivor, MDT, "has a majority").await;
            lost.into_iter().for_each(|server| world.cut_power(server));

            recover(world, survivor, MDT).await;
            refused(world, survivor, MDT, "nothing to recover").await;
            world.start(survivor);
            assert!(host.picture("").await == picture);
            assert_retired(world, &lost).await;
            let operator = Operator::new(world).await;
            operator.add(MDT, 3).await;
            operator.add(MDT, 4).await;
            world.kill(survivor);
            assert!(host.picture("").await == picture && host.picture("/.snapshots/before").await == before);
            world.start(survivor);
            assert_sound(&host).await;
        });
    }
}

#[test]
fn a_member_that_was_behind_misreads_no_file_and_reuses_no_fid() {
    for seed in seeds("0..3") {
        simulate_shape(SHAPE, seed, async |world| {
            let host = filled(world).await;
            // Nothing says that its objects have been made, since the first has not.
            let sparse = host.client.open("sparse", &super::writing().stripe(wide())).await.unwrap();
            sparse.write_at(b"data", 70_000).await.and(sparse.close().await).unwrap();
            let before = host.picture("/.snapshots/before").await;
            // The last that it hears of is the start of a truncate.
            let cut = host.client.open("open", &OpenOptions::new().write(true)).await.unwrap();
            hang_osts(world, 2 * SECOND);
            let leave = async {
                sleep(SECOND).await;
                world.kill(MDSS[2]);
            };
            tokio::join!(biased; cut.set_len(100_000), leave).0.and(cut.close().await).unwrap();
            change(&host).await;
            for name in ["sparse", "open"] {
                host.client.remove_file(name).await.unwrap();
            }
            let mut picture = host.picture("").await;
            let forgotten = host.client.metadata("new").await.unwrap().fid;
            host.process.kill();
            sleep(TOMBSTONE_LIFE).await;
            MDSS.into_iter().for_each(|server| world.cut_power(server));

            // It must not have compared its files in between.
            for steps in 1.. {
                if attempt(world, MDSS[2], MDT, steps).await != Ok(None) {
                    break;
                }
            }
            let operator = world.node(99);
            operator.cluster.current_map().await;
            world.start(MDSS[2]);
            let early = operator.cluster.take_snapshot(b"early").await.unwrap_err();
            assert!(early.to_string().contains("comparing its files"), "{early}");
            let host = world.host().await;
            picture.remove("/new");
            assert_eq!(unreadable(&host, "", &picture).await, [""; 0]);
            for name in ["deleted", "sparse", "open"] {
                let read = host.read(name).await.map(|data| data.len());
                assert!(matches!(read, Err(Error::Io(_))), "{name}: {read:?}");
            }
            write(&host, "shortened", OpenOptions::new().truncate(true), b"again", 0).await;
            assert_eq!(host.read("shortened").await.unwrap(), b"again");
            host.put("newer", wide(), b"newer").await.unwrap();
            assert!(host.client.metadata("newer").await.unwrap().fid > forgotten);
            assert_eq!(unreadable(&host, "/.snapshots/before", &before).await, [""; 0]);

            let damage: Vec<_> = host.lfsck(true).await.into_iter().map(|finding| finding.damage).collect();
            assert_eq!(damage.iter().filter(|damage| **damage == Damage::MissingObject).count(), 3);
            for name in ["deleted", "sparse", "open"] {
                host.client.remove_file(name).await.unwrap();
            }
            host.lfsck(true).await;
            let found = host.picture("").await;
            assert!(found.values().any(|(_, _, data)| *data == noise(13, LEN)), "`new` is not in lost+found");
            assert_sound(&host).await;
        });
    }
}

/// Makes a pool and a revoked key, and takes the snapshot `last`.
async fn manage(world: &World, host: &Host) -> Keyring {
    Order::Pool("fast".into(), PoolChange::New([OstIndex(1)].into())).give(&host.client).await.unwrap();
    let key = change_key(host, "node", KeyChange::Issue(NODE)).await.unwrap().unwrap();
    change_key(host, "node", KeyChange::Revoke { unknown: false }).await.unwrap();
    // The targets then copy the MGT while the snapshot is being taken.
    for member in 0..world.shape.members {
        world.find(MDT, member).1.borrow().hangs_until.set(tokio::time::Instant::now() + SECOND / 2);
    }
    host.take("last").await;
    sleep(SECOND).await;
    key
}

async fn assert_managed(world: &World, key: &Keyring, picture: &Picture) {
    let host = world.host().await;
    assert_eq!(host.snapshots().await, ["before", "last"]);
    assert!(host.picture("").await == *picture && host.picture("/.snapshots/last").await == *picture);
    assert!(host.client.cluster().map().pools.contains_key("fast"));
    assert_eq!(connect(world, key.clone()).await.err(), Some(Error::Revoked));
    let keys = host.client.cluster().order(|_| mgs::Keys { after: String::new() });
    assert!(keys.await.unwrap().iter().any(|record| record.claim.name == "node"));
}

#[test]
fn the_last_member_of_the_mgt_goes_on_with_all_that_the_targets_know() {
    for seed in seeds("0..4") {
        simulate_shape(SHAPE, seed, async |world| {
            let host = filled(world).await;
            refused(world, 2, Target::Mgt, "has a majority").await;
            // In every other seed it has missed all this.
            if seed % 2 == 0 {
                world.start(2);
            }
            let picture = host.picture("").await;
            let key = manage(world, &host).await;
            MGSS.into_iter().for_each(|server| world.cut_power(server));

            recover(world, 2, Target::Mgt).await;
            refused(world, 2, Target::Mgt, "nothing to recover").await;
            world.start(2);
            assert_managed(world, &key, &picture).await;
            assert_retired(world, &[0, 1]).await;
            let operator = Operator::new(world).await;
            operator.add(Target::Mgt, 3).await;
            operator.add(Target::Mgt, 4).await;
            operator.remove(Target::Mgt, 2).await;
            assert_managed(world, &key, &picture).await;
            host.take("after").await;
            assert_sound(&host).await;
        });
    }
}

#[test]
fn an_mgt_of_which_nothing_is_left_is_rebuilt_from_the_targets() {
    for seed in seeds("0..4") {
        simulate_shape(Shape { members: [1, 3][usize::from(seed > 1)], ..SHAPE }, seed, async |world| {
            let host = filled(world).await;
            let picture = host.picture("").await;
            let key = manage(world, &host).await;
            world.all().for_each(|server| world.cut_power(server));
            let members = usize::from(world.shape.members);
            let drive = world.find(Target::Mgt, 0).1;
            let id = DeviceId { replicas: 1, ..drive.borrow().id() };
            drive.replace(Drive::blank(&world.env, SHAPE.disk_size, id));
            refused(world, 0, Target::Mgt, "no copy of the MGT was found").await;
            (members..world.servers.len()).for_each(|server| world.start(server));
            if seed % 2 == 0 {
                // As if it had been formatted anew. No target may take it for the real one.
                world.start(0);
                sleep(10 * SECOND).await;
                let operator = world.node(99);
                assert_eq!(operator.cluster.current_map().await.targets.len(), 1);
                operator.env.kill();
            }

            recover(world, 0, Target::Mgt).await;
            // The snapshot must outlast an MGS that starts long before the targets.
            (members..world.servers.len()).for_each(|server| world.kill(server));
            world.start(0);
            sleep(60 * SECOND).await;
            (members..world.servers.len()).for_each(|server| world.start(server));
            assert_managed(world, &key, &picture).await;
            assert_retired(world, &MGSS[1..members]).await;
            assert_sound(&host).await;
        });
    }
}

#[test]
fn a_target_that_stops_takes_the_last_change_of_the_mgt_with_it() {
    simulate_shape(Shape::PLAIN, 1, async |world| {
        let host = filled(world).await;
        let key = change_key(&host, "node", KeyChange::Issue(NODE)).await.unwrap().unwrap();
        change_key(&host, "node", KeyChange::Revoke { unknown: false }).await.unwrap();
        world.stop(super::MDS).await;
        world.all().for_each(|server| world.kill(server));
        let drive = world.find(Target::Mgt, 0).1;
        let id = drive.borrow().id();
        drive.replace(Drive::blank(&world.env, SHAPE.disk_size, id));
        (1..world.servers.len()).for_each(|server| world.start(server));
        attempt(world, 0, Target::Mgt, usize::MAX).await.unwrap();
        world.start(0);
        sleep(5 * SECOND).await;
        assert_eq!(connect(world, key).await.err(), Some(Error::Revoked));
    });
}

#[test]
fn a_recovery_that_did_not_hear_of_newer_copies_is_made_again_from_them() {
    simulate_shape(SHAPE, 1, async |world| {
        let host = filled(world).await;
        world.kill(2);
        let picture = host.picture("").await;
        let key = manage(world, &host).await;
        world.all().for_each(|server| world.cut_power(server));
        recover(world, 2, Target::Mgt).await;
        (2..world.servers.len()).for_each(|server| world.start(server));
        assert!(
            timeout(30 * SECOND, host.read("kept")).await.is_err(),
            "a target serves under the older MGT"
        );

        recover(world, 2, Target::Mgt).await;
        world.start(2);
        assert_managed(world, &key, &picture).await;
        assert_sound(&host).await;
    });
}

#[test]
fn an_ost_whose_replica_went_on_alone_unheard_never_serves_older_data() {
    for returns in [true, false] {
        simulate_shape(SHAPE, 1, async |world| {
            let host = filled(world).await;
            world.kill(MGSS[2]);
            OSSS[1..].iter().for_each(|server| world.kill(*server));
            change(&host).await;
            let picture = host.picture("").await;
            host.process.kill();
            world.all().for_each(|server| world.cut_power(server));
            // Only devices that have missed it all are heard.
            OSSS[1..].iter().for_each(|server| world.start(*server));
            recover_and_diverge(world).await;
            let host = world.host().await;
            assert!(timeout(60 * SECOND, host.read("overwritten")).await.is_err());
            assert_eq!(host.client.targets().await.unconfirmed, OSTS);
            let remove = |nonce| mgs::Remove { nonce, target: OSTS[0], replica: ReplicaIndex(0) };
            let refusal = host.client.cluster().order(remove).await.unwrap_err();
            assert!(refusal.to_string().contains("may be the only complete copy"), "{refusal}");

            let mut lost = Vec::new();
            if returns {
                world.start(OSSS[0]);
                recover_again(world).await;
            } else {
                for ost in OSTS {
                    recover(world, OSSS[2], ost).await;
                }
                world.start(OSSS[2]);
                lost = vec!["appended", "new", "overwritten", "shortened"];
            }
            assert_eq!(unreadable(&host, "", &picture).await, lost);
            host.until_in_sync().await;
            sleep(3 * SECOND).await;
            assert_eq!(host.client.targets().await.unconfirmed, []);
        });
    }
}

#[test]
fn the_last_server_of_each_kind_goes_on_with_all_data() {
    simulate_shape(SHAPE, 1, async |world| {
        let host = filled(world).await;
        let picture = host.picture("").await;
        sleep(SECOND).await;
        host.process.kill();
        world.all().for_each(|server| world.cut_power(server));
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

/// Recovers the MGT from its last member, which hears only of the servers that run, and changes the cluster.
async fn recover_and_diverge(world: &World) {
    recover(world, MGSS[2], Target::Mgt).await;
    world.start(MGSS[2]);
    let operator = world.node(99);
    operator.cluster.current_map().await;
    let pool = |nonce| mgs::Pool { nonce, name: "p".into(), change: PoolChange::New([].into()) };
    operator.cluster.order(pool).await.unwrap();
    operator.env.kill();
    MDSS.into_iter().for_each(|server| world.start(server));
}

/// Checks that nothing is read until the MGT has been recovered again, with the copies that the running servers now offer.
async fn recover_again(world: &World) {
    assert!(timeout(60 * SECOND, world.host().await.read("overwritten")).await.is_err());
    recover(world, MGSS[2], Target::Mgt).await;
    world.start(MGSS[2]);
}

#[test]
fn no_replica_is_promoted_over_one_that_went_on_unheard() {
    simulate_shape(SHAPE, 1, async |world| {
        let host = filled(world).await;
        [MGSS[2], OSSS[2]].into_iter().for_each(|server| world.kill(server));
        change(&host).await;
        let picture = host.picture("").await;
        host.process.kill();
        world.all().for_each(|server| world.cut_power(server));
        recover_and_diverge(world).await;
        world.start(OSSS[1]);
        sleep(5 * SECOND).await;
        refused(world, OSSS[2], OSTS[0], "a running replica of OST0000 has a newer copy").await;
        refused(world, OSSS[0], OSTS[0], "OST0000.0 has a newer copy").await;
        world.start(OSSS[0]);
        world.start(OSSS[2]);
        recover_again(world).await;
        assert_eq!(unreadable(&world.host().await, "", &picture).await, [""; 0]);
    });
}

#[test]
fn a_stale_replica_that_came_back_and_went_on_unheard_is_not_overwritten() {
    for keeps_running in [false, true] {
        simulate_shape(SHAPE, 1, async |world| {
            let host = filled(world).await;
            OSSS[1..].iter().for_each(|server| world.kill(*server));
            sleep(10 * SECOND).await;
            world.kill(MGSS[2]);
            OSSS[1..].iter().for_each(|server| world.start(*server));
            host.until_all(|target, health| {
                let is_in_sync = health.is_some_and(|health| health.condition == Condition::InSync);
                (target != Target::Mgt && !is_in_sync).then(|| "not in sync".into())
            })
            .await;
            sleep(SECOND).await;
            world.partition(&[OSSS[0]], world.all().chain([99]).filter(|other| *other != OSSS[0]));
            world.isolate(&host, &OSSS[..1]);
            change(&host).await;
            let picture = host.picture("").await;
            host.process.kill();
            let stops = |server: &usize| !keeps_running || *server != OSSS[0];
            world.all().filter(stops).for_each(|server| world.cut_power(server));
            recover_and_diverge(world).await;
            world.servers[OSSS[0]]
                .drives()
                .iter()
                .for_each(|drive| drive.borrow_mut().doomed = keeps_running);
            world.network.heal();
            if keeps_running {
                assert!(timeout(60 * SECOND, world.host().await.read("overwritten")).await.is_err());
            }
            let remove = |nonce| mgs::Remove { nonce, target: OSTS[0], replica: ReplicaIndex(1) };
            let refusal = world.host().await.client.cluster().order(remove).await.unwrap_err();
            assert!(refusal.to_string().contains("may be the only complete copy"), "{refusal}");

            OSSS.into_iter().for_each(|server| world.start(server));
            recover_again(world).await;
            assert_eq!(unreadable(&world.host().await, "", &picture).await, [""; 0]);
        });
    }
}

/// Has the last OSS miss changes, with the snapshot `during` after them. Returns what that and `before` hold.
async fn fall_behind(world: &World, host: &Host) -> [Picture; 2] {
    world.kill(OSSS[2]);
    change(host).await;
    host.take("during").await;
    sleep(5 * SECOND).await;
    [host.picture("/.snapshots/before").await, host.picture("/.snapshots/during").await]
}

#[test]
fn a_stale_replica_is_promoted_and_what_it_lacks_never_reads() {
    for seed in seeds("0..3") {
        simulate_shape(SHAPE, seed, async |world| {
            let host = filled(world).await;
            let open = host.client.open("open", &OpenOptions::new().write(true)).await.unwrap();
            let [before, during] = fall_behind(world, &host).await;
            open.write_at(&noise(14, LEN), 0).await.and(open.sync().await).unwrap();
            let picture = host.picture("").await;
            refused(world, OSSS[2], OSTS[0], "is in sync and running").await;
            host.process.kill();
            OSSS.into_iter().for_each(|server| world.cut_power(server));

            let named = attempt(world, OSSS[2], OSTS[0], usize::MAX).await.unwrap().unwrap();
            for ost in &OSTS[1..] {
                recover(world, OSSS[2], *ost).await;
            }
            refused(world, OSSS[2], OSTS[0], "nothing to recover").await;
            world.start(OSSS[2]);
            let host = world.host().await;
            let lost = ["appended", "new", "open", "overwritten", "shortened"];
            assert_eq!(unreadable(&host, "", &picture).await, lost);
            assert_eq!(unreadable(&host, "/.snapshots/during", &during).await, lost);
            let found: BTreeSet<_> = host.lfsck(true).await.into_iter().map(|finding| finding.fid).collect();
            assert_eq!((named.len(), &named), (lost.len(), &found));
            assert_retired(world, &OSSS[..2]).await;

            // A copy of the promoted replica knows as much.
            Operator::new(world).await.add(OSTS[0], 3).await;
            Operator::new(world).await.remove(OSTS[0], 2).await;
            assert_eq!(unreadable(&host, "", &picture).await, lost);
            write(&host, "overwritten", OpenOptions::new().truncate(true), b"restored", 0).await;
            assert_eq!(host.read("overwritten").await.unwrap(), b"restored");
            for name in ["appended", "new", "open", "shortened"] {
                host.client.remove_file(name).await.unwrap();
            }
            sleep(TOMBSTONE_LIFE).await;
            assert_eq!(unreadable(&host, "/.snapshots/before", &before).await, [""; 0]);
            assert_eq!(unreadable(&host, "/.snapshots/during", &during).await, lost);
            host.delete("during").await;
            assert_sound(&host).await;
        });
    }
}

#[test]
fn a_replica_that_is_promoted_at_any_step_of_its_resync_misreads_no_snapshot() {
    let mut torn = 0;
    for flushes in 1..12 {
        simulate_shape(SHAPE, flushes.into(), async |world| {
            let host = filled(world).await;
            let [before, during] = fall_behind(world, &host).await;
            let drives = world.servers[OSSS[2]].drives();
            drives.iter().for_each(|drive| drive.borrow().hangs_after.set(Some(flushes)));
            world.start(OSSS[2]);
            sleep(3 * SECOND).await;
            OSSS.into_iter().for_each(|server| world.cut_power(server));
            for drive in drives {
                drive.borrow().hangs_after.set(None);
                drive.borrow().hangs_until.set(tokio::time::Instant::now());
            }
            sleep(5 * SECOND).await;
            for ost in OSTS {
                if let Err(refusal) = attempt(world, OSSS[2], ost, usize::MAX).await {
                    assert!(refusal.to_string().contains("nothing to recover"), "{refusal}");
                }
            }
            world.start(OSSS[2]);
            unreadable(&host, "", &during).await;
            for _ in 0..2 {
                let lost = unreadable(&host, "/.snapshots/before", &before).await;
                assert!(!lost.contains(&"kept".into()));
                torn += lost.len();
                unreadable(&host, "/.snapshots/during", &during).await;
                host.empty("").await;
                sleep(TOMBSTONE_LIFE).await;
            }
        });
    }
    assert!(torn > 0, "no resync was cut short");
}

#[test]
fn an_mdt_that_was_behind_vouches_for_no_stale_replica() {
    simulate_shape(SHAPE, 1, async |world| {
        let host = filled(world).await;
        host.client.remove_file("kept").await.unwrap();
        sleep(TOMBSTONE_LIFE).await;
        world.kill(MDSS[2]);
        let [before, mut during] = fall_behind(world, &host).await;
        host.process.kill();
        MDSS.into_iter().chain(OSSS).for_each(|server| world.cut_power(server));
        refused(world, OSSS[2], OSTS[0], "MDT0000 does not answer").await;
        assert_eq!(Operator::new(world).await.replicas(OSTS[0]).await, [0, 1, 2]);
        recover(world, MDSS[2], MDT).await;
        world.start(MDSS[2]);
        for ost in OSTS {
            attempt(world, OSSS[2], ost, usize::MAX).await.unwrap();
        }
        world.start(OSSS[2]);
        let host = world.host().await;
        during.remove("/new");
        assert!(unreadable(&host, "", &during).await.contains(&"overwritten".into()));
        assert_eq!(unreadable(&host, "/.snapshots/before", &before).await.len(), 0);
    });
}

#[test]
fn the_replica_that_left_last_is_the_one_to_promote() {
    simulate_shape(SHAPE, 1, async |world| {
        let host = filled(world).await;
        for server in [OSSS[2], OSSS[1]] {
            world.kill(server);
            host.put(&server.to_string(), on(0), b"data").await.unwrap();
        }
        world.kill(OSSS[0]);
        sleep(5 * SECOND).await;
        let node = world.node(OSSS[2]);
        let drive = world.find(OSTS[0], 2).1;
        let superblock = drive.borrow().superblock.clone();
        let device = drive.borrow().disk.attach();
        let plan =
            Promotion::plan(&node, &superblock, Rc::new(ThreadedDisk::new(node.env.clone(), device))).await;
        assert_eq!(plan.unwrap().better, [ReplicaIndex(1)]);
        node.env.kill();
        world.start(OSSS[1]);
        sleep(SECOND).await;
        refused(world, OSSS[2], OSTS[0], "OST0000.1 was in sync for longer").await;
    });
}

#[test]
fn with_min_replicas_a_write_waits_for_a_second_copy_and_a_read_does_not() {
    simulate_shape(Shape::TRIPLE, 1, async |world| {
        world.limits.set(Limits { min_replicas: 2, ..Limits::default() });
        world.all().for_each(|server| world.start(server));
        let host = filled(world).await;
        host.put("single", on(0), b"read").await.unwrap();
        Operator::new(world).await.remove(OSTS[1], 0).await;
        host.until_in_sync().await;
        let refusal = host.client.cluster().remove_replica(OSTS[1], ReplicaIndex(1)).await.unwrap_err();
        assert!(refusal.to_string().contains("`min_replicas` is 2"), "{refusal}");
        for server in [OSSS[2], OSSS[1]] {
            world.kill(server);
            sleep(5 * SECOND).await;
        }
        assert_eq!(host.read("single").await.unwrap(), b"read");
        let mut put = pin!(host.put("new", on(0), b"data"));
        assert!(timeout(60 * SECOND, &mut put).await.is_err(), "a write was acknowledged with one copy");
        world.start(OSSS[1]);
        put.await.unwrap();
        assert_eq!(host.read("new").await.unwrap(), b"data");
    });
}
