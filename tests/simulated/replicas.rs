//! Particular faults in a replicated cluster, and what must hold after each.

use std::time::Duration;

use futures_util::future::join_all;
use sheen_client::admin::{ClientAdmin, NamespaceAdmin};
use sheen_client::{Condition, Error, OstIndex, Role, StripeCount, StripeSpec, Striping, Target};
use sheen_fuse::control::Order;
use sheen_proto::mgs;
use sheen_proto::pool::PoolChange;
use tokio::time::{Instant, sleep, timeout};

use super::{Host, MDT, OSTS, Shape, World, simulate, simulate_shape, writing};
use crate::noise;

const SECOND: Duration = Duration::from_secs(1);

pub(super) fn triple(seed: u64, test: impl AsyncFnOnce(&World, Host)) {
    simulate_shape(Shape::TRIPLE, seed, async |world| {
        let host = world.host().await;
        host.until_in_sync().await;
        test(world, host).await;
    });
}

pub(super) fn on(ost: u16) -> StripeSpec {
    let mut stripe = StripeSpec::default();
    stripe.first_ost = Some(OstIndex(ost));
    stripe.count = Some(StripeCount::Exactly(1));
    stripe
}

impl Host {
    pub(super) async fn put(&self, name: &str, stripe: StripeSpec, data: &[u8]) -> sheen_client::Result<()> {
        let file = self.client.open(name, &writing().stripe(stripe)).await?;
        file.write_at(data, 0).await?;
        file.close().await
    }

    async fn counters(&self, target: Target, name: &str) -> Vec<u64> {
        self.replicas(target).await.iter().map(|health| health.as_ref().unwrap().counters[name]).collect()
    }

    pub(super) async fn with_role(&self, target: Target, role: Role) -> u8 {
        let mut all = self.client.cluster().replicas(target).zip(self.replicas(target).await);
        all.find(|(_, health)| health.as_ref().is_some_and(|health| health.role == role)).unwrap().0.0
    }
}

#[test]
fn losing_any_server_is_a_pause_of_under_five_seconds() {
    for seed in 0..4 {
        triple(seed, async |world, host| {
            let other = world.host().await;
            let data = noise(seed, 3 << 20);
            let open = host.client.open("open", &writing()).await.unwrap();
            for (server, stops) in world.all().flat_map(|server| [(server, false), (server, true)]) {
                if stops {
                    world.servers[server].process.borrow().freeze(8 * SECOND)
                } else {
                    world.kill(server)
                }
                let lost = Instant::now();
                while lost.elapsed() < 6 * SECOND {
                    let began = Instant::now();
                    open.write_at(&data[..100], 0).await.and(open.sync().await).unwrap();
                    host.put("f", StripeSpec::default(), &data).await.unwrap();
                    assert!(other.read("f").await.unwrap() == data);
                    assert!(
                        began.elapsed() < 5 * SECOND,
                        "seed {seed}, server {server}: {:?}",
                        began.elapsed()
                    );
                    sleep(SECOND).await;
                }
                if !stops {
                    world.start(server);
                }
                host.until_in_sync().await;
            }
        });
    }
}

#[test]
fn reads_are_spread_over_the_replicas() {
    triple(1, async |_, host| {
        host.put("f", on(0), &noise(1, 9 << 20)).await.unwrap();
        sleep(SECOND).await;
        host.read("f").await.unwrap();
        assert_eq!(host.counters(OSTS[0], "data_read_bytes").await, [3 << 20; 3]);
    });
}

#[test]
fn a_replica_that_missed_one_percent_copies_that_and_no_more() {
    simulate_shape(Shape { disk_size: 96 << 20, ..Shape::TRIPLE }, 1, async |world| {
        let host = world.host().await;
        let mut model = vec![noise(1, 6400 << 10); 10];
        for (number, data) in model.iter().enumerate() {
            host.put(&number.to_string(), on(0), data).await.unwrap();
        }
        host.put("gone", on(0), b"deleted meanwhile").await.unwrap();
        host.until_in_sync().await;
        let [first, second, third] = [0, 1, 2].map(|replica| world.find(OSTS[0], replica).0);
        world.cut_power(first);
        host.client.remove_file("gone").await.unwrap();
        for (number, data) in model.iter_mut().enumerate() {
            let file = host.client.open(number.to_string(), &writing()).await.unwrap();
            let at = world.below(6000 << 10);
            data[at..][..64 << 10].copy_from_slice(&noise(2, 64 << 10));
            file.write_at(&data[at..][..64 << 10], at as u64).await.and(file.close().await).unwrap();
        }
        sleep(5 * SECOND).await;
        world.start(first);
        host.until_in_sync().await;
        assert_eq!(host.counters(OSTS[0], "restored_bytes").await[0], 10 * (64 << 10));
        [second, third].into_iter().for_each(|server| world.kill(server));
        assert_eq!(host.health(OSTS[0]).await.inodes, 10);
        for (number, data) in model.iter().enumerate() {
            assert!(host.read(&number.to_string()).await.unwrap() == *data);
        }
    });
}

#[test]
fn a_minority_accepts_nothing() {
    triple(1, async |world, host| {
        let other = world.host().await;
        let files = join_all(
            [&host, &other].map(async |host| host.client.open("f", &writing().stripe(on(0))).await.unwrap()),
        )
        .await;
        files[0].write_at(b"before", 0).await.unwrap();
        let leaders = [
            (Target::Mgt, host.with_role(Target::Mgt, Role::Leader).await),
            (MDT, host.with_role(MDT, Role::Leader).await),
            (OSTS[0], 0),
        ];
        let island: Vec<_> = leaders
            .map(|(target, replica)| world.find(target, replica).0)
            .into_iter()
            .chain([host.id])
            .collect();
        world.partition(&island, world.all());
        world.partition(&[other.id], island.clone());
        let pool = Order::Pool("p".into(), PoolChange::New([].into()));
        let patience = 6 * SECOND;
        let outcomes = tokio::join!(
            biased;
            timeout(patience, host.client.create_dir("d")),
            timeout(patience, files[0].write_at(b"island", 0)),
            timeout(patience, pool.give(&host.client)),
        );
        assert!(matches!(outcomes, (Err(_), Err(_), Err(_))));
        files[1].write_at(b"main", 100).await.unwrap();
        let mut found = [0; 6];
        assert!(
            timeout(SECOND, files[0].read_at(&mut found, 100)).await.is_err(),
            "the old head has no lease"
        );
        files[1].read_at(&mut found, 0).await.unwrap();
        assert_eq!(&found, b"before");
    });
}

#[test]
fn the_last_replica_in_sync_is_waited_for() {
    triple(1, async |world, host| {
        let servers = [0, 1, 2].map(|replica| world.find(OSTS[0], replica).0);
        host.put("f", on(0), b"old").await.unwrap();
        servers[..2].iter().for_each(|server| world.cut_power(*server));
        host.put("f", on(0), b"new").await.unwrap();
        world.cut_power(servers[2]);
        servers[..2].iter().for_each(|server| world.start(*server));
        assert!(timeout(20 * SECOND, host.read("f")).await.is_err());
        assert!(matches!(host.replicas(OSTS[0]).await[0].as_ref().unwrap().condition, Condition::Waiting(_)));
        world.start(servers[2]);
        assert_eq!(host.read("f").await.unwrap(), b"new");
    });
}

#[test]
fn a_stale_copy_of_a_device_is_refused_by_name() {
    for (shape, target) in [
        (Shape::PLAIN, OSTS[2]),
        (Shape::PLAIN, MDT),
        (Shape::TRIPLE, OSTS[2]),
        (Shape::TRIPLE, MDT),
        (Shape::TRIPLE, Target::Mgt),
    ] {
        simulate_shape(shape, 1, async |world| {
            let host = world.host().await;
            let (server, drive) = world.find(target, 0);
            host.until_in_sync().await;
            let stale = drive.borrow().disk.copy();
            host.put("f", on(2), b"newer").await.unwrap();
            Order::Pool("p".into(), PoolChange::New([].into())).give(&host.client).await.unwrap();
            sleep(6 * SECOND).await;
            world.all().for_each(|server| world.cut_power(server));
            drive.borrow_mut().disk = stale;
            drive.borrow_mut().doomed = true;
            world.all().filter(|other| *other != server).for_each(|other| world.start(other));
            sleep(4 * SECOND).await;
            world.start(server);
            sleep(4 * SECOND).await;
            let refusal = drive.borrow().ended.clone().expect("it serves").to_string();
            assert!(refusal.starts_with(&format!("{} is a stale copy", drive.borrow().id())), "{refusal}");
        });
    }
}

#[test]
fn a_copy_too_recent_for_the_mgs_to_know_is_caught_by_the_other_replicas() {
    for replica in 0..3 {
        triple(1, async |world, host| {
            let (server, drive) = world.find(OSTS[0], replica);
            let data = noise(1, 3 << 20);
            host.put("f", on(0), &vec![0; data.len()]).await.unwrap();
            sleep(3 * SECOND).await;
            let stale = drive.borrow().disk.copy();
            world.partition(&[server], 0..3);
            host.put("f", on(0), &data).await.unwrap();
            sleep(SECOND / 10).await;
            world.kill(server);
            world.network.sever(|| true);
            world.network.heal();
            drive.borrow_mut().disk = stale;
            world.start(server);
            host.until_in_sync().await;
            assert!(host.read("f").await.unwrap() == data);
            assert_eq!(host.counters(OSTS[0], "restored_bytes").await[usize::from(replica)], 3 << 20);
        });
    }
}

#[test]
fn the_log_is_compacted_and_a_member_far_behind_catches_up_and_can_lead() {
    simulate_shape(Shape { disk_size: 128 << 20, ..Shape::TRIPLE }, 1, async |world| {
        let host = world.host().await;
        let name = |number: usize| format!("{number:0100}");
        host.until_in_sync().await;
        let behind = host.with_role(MDT, Role::Follower).await;
        world.cut_power(world.find(MDT, behind).0);
        for first in (0..11_000).step_by(100) {
            assert!(
                join_all((first..first + 100).map(|number| host.client.create_dir(name(number))))
                    .await
                    .iter()
                    .all(Result::is_ok)
            );
        }
        sleep(SECOND).await;
        assert!(host.health(MDT).await.counters["log_entries"] < 1000);
        // The first attempts break off.
        for millis in [20, 60, 120] {
            world.start(world.find(MDT, behind).0);
            sleep(Duration::from_millis(200 + millis)).await;
            world.cut_power(world.find(MDT, behind).0);
        }
        world.start(world.find(MDT, behind).0);
        host.until_in_sync().await;
        // Once the others are blank in turn, all that they have has come through the one that was behind.
        for other in (0..3).filter(|other| *other != behind) {
            world.replace(MDT, other).await;
            host.until_in_sync().await;
            assert_eq!(host.counters(MDT, "snapshots_installed").await[usize::from(other)], 1);
        }
        world.all().for_each(|server| world.cut_power(server));
        world.all().for_each(|server| world.start(server));
        assert_eq!(host.client.read_dir("/").await.unwrap().len(), 11_000);
        host.until_all(|target, health| {
            (target == MDT && health?.inodes != 11_001).then(|| "it lacks inodes".into())
        })
        .await;
    });
}

#[test]
fn a_scrub_pieces_a_file_together_and_names_what_no_replica_has() {
    triple(1, async |world, host| {
        let data = noise(1, 2 << 20);
        host.put("patchy", on(0), &data).await.unwrap();
        host.put("lost", on(1), &data).await.unwrap();
        for replica in 0..3 {
            let drive = world.find(OSTS[0], replica).1;
            let start = drive.borrow().superblock.geometry.data.start;
            (0..512)
                .filter(|block| block % 3 == u64::from(replica) && *block < 30)
                .for_each(|block| drive.borrow().disk.flip_bit(start + block * 4096, 0));
            world.rot(OSTS[1], replica, 1);
        }
        assert!(matches!(host.read("lost").await, Err(Error::Corrupt(_))));
        let findings = host.scrub().await;
        let lost = host.client.metadata("lost").await.unwrap().fid;
        assert_eq!((findings.repaired_bytes, findings.lost), (30 * 4096, [lost].into()));
        assert!(host.read("patchy").await.unwrap() == data);
        assert_eq!(host.client.namespace().hard_links(lost, None).await.unwrap()[0].path, b"lost");

        // A resync must not turn damage into data.
        world.replace(OSTS[1], 0).await;
        host.until_in_sync().await;
        assert!(matches!(host.read("lost").await, Err(Error::Corrupt(_))));
        host.put("lost", on(1), &data).await.unwrap();
        let findings = host.scrub().await;
        assert!(
            findings.repaired_bytes == 0 && findings.lost.is_empty() && findings.faults.is_empty(),
            "{findings:?}"
        );
    });
}

#[test]
fn a_resync_takes_from_the_second_replica_what_has_rotted_on_the_head() {
    triple(1, async |world, host| {
        host.put("f", on(0), &noise(1, 2 << 20)).await.unwrap();
        world.rot(OSTS[0], 0, 2);
        world.replace(OSTS[0], 2).await;
        host.until_in_sync().await;
        [0, 1].into_iter().for_each(|replica| world.kill(world.find(OSTS[0], replica).0));
        assert!(host.read("f").await.unwrap() == noise(1, 2 << 20));
    });
}

#[test]
fn the_mgs_scrubs_on_its_schedule() {
    triple(1, async |world, host| {
        host.put("f", on(0), &noise(1, 1 << 20)).await.unwrap();
        world.rot(OSTS[0], 1, 1);
        Order::ScrubEvery(Some(60 * SECOND)).give(&host.client).await.unwrap();
        world.kill(world.find(Target::Mgt, host.with_role(Target::Mgt, Role::Leader).await).0);
        let last = async || host.client.cluster().order(|_| mgs::Schedule).await.unwrap().last;
        sleep(50 * SECOND).await;
        assert!(last().await.is_none());
        sleep(15 * SECOND).await;
        let (_, findings) = last().await.unwrap();
        assert_eq!((findings.repaired_bytes, findings.faults.len()), (1 << 20, 1), "{findings:?}");
    });
}

#[test]
fn files_go_to_their_pool_and_else_to_the_osts_with_most_replicas() {
    simulate_shape(Shape { copies: [3, 3, 1], ..Shape::TRIPLE }, 1, async |world| {
        let host = world.host().await;
        let mut scratch = StripeSpec::default();
        let change = async |change| Order::Pool("scratch".into(), change).give(&host.client).await;
        let osts = async |name: &str, stripe| {
            host.put(name, stripe, &[1; 70_000]).await?;
            let Striping::File(layout) =
                host.client.namespace().striping(host.client.metadata(name).await?.fid).await?
            else {
                panic!()
            };
            Ok::<_, Error>(layout.osts().iter().map(|ost| ost.0).collect::<std::collections::BTreeSet<_>>())
        };
        scratch.pool = Some("scratch".into());
        assert!(matches!(osts("a", scratch.clone()).await, Err(Error::Invalid(_))));
        change(PoolChange::New([OstIndex(2)].into())).await.unwrap();
        assert_eq!(
            (osts("a", scratch.clone()).await, osts("b", StripeSpec::default()).await),
            (Ok([2].into()), Ok([0, 1].into()))
        );
        host.client.namespace().set_default_stripe(sheen_client::Fid::ROOT, scratch).await.unwrap();
        assert_eq!(osts("c", StripeSpec::default()).await, Ok([2].into()));
        change(PoolChange::Destroy).await.unwrap();
        sleep(SECOND).await;
        assert_eq!(osts("d", StripeSpec::default()).await, Ok([0, 1].into()));
    });
}

#[test]
fn while_an_only_copy_is_away_other_files_work_and_new_ones_avoid_it() {
    super::simulate_on_disks(2 << 30, 1, async |world| {
        let host = world.host().await;
        let data = noise(1, 80 << 20);
        let stuck = host.client.open("stuck", &writing().stripe(on(2))).await.unwrap();
        stuck.write_at(&data[..1], 0).await.unwrap();
        world.kill(3);
        let waiting = stuck.write_at(&data, 0);
        let others = async {
            sleep(5 * SECOND).await;
            let began = Instant::now();
            host.put("other", StripeSpec::default(), &data[..8 << 20]).await.unwrap();
            assert!(host.read("other").await.unwrap() == data[..8 << 20] && began.elapsed() < SECOND);
            world.start(3);
        };
        tokio::join!(biased; waiting, others).0.and(stuck.close().await).unwrap();
        assert!(host.read("stuck").await.unwrap() == data);
    });
}

#[test]
fn a_damaged_journal_is_never_taken_for_an_empty_one() {
    simulate(1, async |world| {
        let host = world.host().await;
        let (server, drive) = world.find(OSTS[2], 0);
        host.put("f", on(2), b"only in the journal").await.unwrap();
        sleep(SECOND / 10).await;
        world.kill(server);
        drive.borrow().disk.attach().flush().unwrap();
        drive.borrow().disk.flip_bit(drive.borrow().superblock.geometry.journal.start + 40, 0);
        world.start(server);
        assert!(
            matches!(host.read("f").await, Err(Error::Io(cause)) if cause.contains("of the journal was committed but is damaged"))
        );
    });
}

#[test]
fn a_hung_disk_is_a_pause_of_under_fifteen_seconds_for_its_target_and_its_neighbours() {
    let replicas = [OSTS[0], MDT, Target::Mgt]
        .into_iter()
        .flat_map(|target| (0..3).map(move |replica| (target, replica)));
    for (target, replica) in replicas {
        triple(1, async |world, host| {
            let data = noise(1, 9 << 20);
            let (_, drive) = world.find(target, replica);
            host.put("f", StripeSpec::default(), &data).await.unwrap();
            drive.borrow().hangs_until.set(Instant::now() + 40 * SECOND);
            while Instant::now() < drive.borrow().hangs_until.get() {
                let began = Instant::now();
                host.put("f", StripeSpec::default(), &data).await.unwrap();
                assert!(host.read("f").await.unwrap() == data);
                assert!(began.elapsed() < 15 * SECOND, "{target}.{replica}: {:?}", began.elapsed());
                sleep(4 * SECOND).await;
            }
            host.until_in_sync().await;
        });
    }
}

#[test]
fn a_nearly_full_replica_frees_what_was_deleted_before_it_copies_what_is_new() {
    triple(1, async |world, host| {
        let data = noise(1, 13 << 20);
        let server = world.find(OSTS[0], 2).0;
        host.put("first", on(0), b"").await.unwrap();
        host.put("second", on(0), &data).await.unwrap();
        world.kill(server);
        let second = host.client.open("second", &writing()).await.unwrap();
        second.punch_hole(0..13 << 20).await.unwrap();
        host.put("first", on(0), &data).await.unwrap();
        world.start(server);
        host.until_in_sync().await;
        assert!(host.read("first").await.unwrap() == data);
    });
}

#[test]
fn objects_of_many_chunks_are_cut_and_resynced_through_crashes() {
    for seed in 0..6 {
        triple(seed, async |world, host| {
            let file = host.client.open("f", &writing().stripe(on(0))).await.unwrap();
            let mib = 1 << 20;
            let [victim, other] =
                [seed % 3, (seed + 1) % 3].map(|replica| world.find(OSTS[0], replica.try_into().unwrap()).0);
            world.kill(victim);
            for number in 0..900 {
                file.write_at(b"x", number * 2 * mib).await.unwrap();
            }
            file.sync().await.unwrap();
            world.start(victim);
            host.until_in_sync().await;
            let crash = async {
                sleep(Duration::from_millis(world.env.below(400))).await;
                world.cut_power(other);
                world.start(other);
            };
            let cuts = async { file.set_len(1200 * mib).await.and(file.punch_hole(1..1198 * mib).await) };
            tokio::join!(biased; cuts, crash).0.unwrap();
            host.until_in_sync().await;
            assert!(
                host.replicas(OSTS[0]).await.iter().flatten().all(|health| health.used_bytes == 2 * 4096)
            );
            drop(file);
            host.assert_nothing_leaks().await;
        });
    }
}

#[test]
fn a_dead_disk_under_the_last_replica_is_waited_for_and_not_taken_for_lost_data() {
    for resyncs in [false, true] {
        triple(1, async |world, host| {
            let [first, second, third] = [0, 1, 2].map(|replica| world.find(OSTS[0], replica));
            let data = noise(1, 2 << 20);
            [second.0, third.0].into_iter().for_each(|server| world.kill(server));
            host.put("f", on(0), &data).await.unwrap();
            sleep(10 * SECOND).await;
            first.1.borrow_mut().doomed = true;
            first.1.borrow().disk.cut_power();
            if resyncs {
                world.start(second.0);
                sleep(5 * SECOND).await;
            }
            assert!(timeout(10 * SECOND, host.read("f")).await.is_err());
            [first.0, second.0, third.0].into_iter().for_each(|server| world.start(server));
            host.until_in_sync().await;
            assert!(host.read("f").await.unwrap() == data);
        });
    }
}

#[test]
fn a_stall_of_every_disk_at_once_causes_no_failover() {
    triple(1, async |world, host| {
        let changes = async || {
            let mgt = host.health(Target::Mgt).await.counters;
            let mdt = host.health(MDT).await.counters;
            [mgt["map_version"], mgt["term"], mdt["term"]]
        };
        let before = changes().await;
        let data = noise(1, 3 << 20);
        let open = host.client.open("open", &writing()).await.unwrap();
        let drives = world.servers.iter().flat_map(|server| server.drives());
        drives.for_each(|drive| drive.borrow().hangs_until.set(Instant::now() + 15 * SECOND));
        let write = async { open.write_at(&data, 0).await.and(open.sync().await) };
        assert_eq!(tokio::join!(biased; write, host.client.create_dir("d")).0, Ok(()));
        sleep(5 * SECOND).await;
        assert_eq!(changes().await, before);
    });
}
