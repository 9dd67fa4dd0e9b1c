//! Adding, moving and removing replicas and targets, and restarting servers, under a load that checks every result.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::time::Duration;

use futures_util::future::join_all;
use sheen_client::admin::ClientAdmin;
use sheen_client::{Error, Fid, OstIndex, Role, StripeCount, StripeSpec, Striping, Target};
use sheen_cluster::ServerContext;
use sheen_fuse::control::Order;
use sheen_lnet::driver::HostId;
use sheen_proto::map::{Chain, DeviceId, Phase};
use sheen_proto::pool::PoolChange;
use sheen_proto::{ReplicaIndex, mgs};
use tokio::time::{Instant, sleep, timeout};

use super::model::Run;
use super::replicas::on;
use super::storms::{locks, names, open_everywhere, register};
use super::world::Drive;
use super::{Host, MDT, OSTS, Shape, World, mdt, seeds, simulate_shape};
use crate::noise;

const SECOND: Duration = Duration::from_secs(1);

/// Does what `sheen replica` does.
pub(super) struct Operator<'a> {
    world: &'a World,
    node: ServerContext,
}

impl Drop for Operator<'_> {
    fn drop(&mut self) {
        self.node.env.kill();
    }
}

impl<'a> Operator<'a> {
    pub(super) async fn new(world: &'a World) -> Self {
        let node = world.node(HostId::MAX);
        node.cluster.current_map().await;
        Self { world, node }
    }

    pub(super) async fn replicas(&self, target: Target) -> Vec<u8> {
        self.node.cluster.current_map().await.targets[&target].iter().map(|(replica, _)| replica.0).collect()
    }

    async fn until(&self, target: Target, done: impl Fn(&Chain) -> bool) {
        let wait = self.node.cluster.map_where(|map| done(&map.targets[&target]));
        let late = timeout(120 * SECOND, wait).await.is_err();
        assert!(!late, "{target} is stuck: {:?}", self.node.cluster.map().targets[&target]);
    }

    /// Returns the new replica's server, which is not running yet.
    pub(super) async fn order_join(
        &self,
        target: Target,
        new: u8,
        succeeds: Option<u8>,
    ) -> sheen_client::Result<usize> {
        let id = DeviceId { target, replica: ReplicaIndex(new), replicas: DeviceId::LATECOMER, volume: 0 };
        let drive = Drive::blank(&self.world.env, self.world.shape.disk_size, id);
        let device = drive.id();
        let succeeds = succeeds.map(ReplicaIndex);
        self.node.cluster.order(|nonce| mgs::Join { nonce, device, succeeds }).await?;
        self.node.cluster.current_map().await;
        Ok(self.world.equip(drive))
    }

    pub(super) async fn add(&self, target: Target, new: u8) {
        self.world.start(self.order_join(target, new, None).await.unwrap());
        self.until(target, |chain| chain.get(ReplicaIndex(new)).unwrap().phase == Phase::Settled).await;
    }

    pub(super) async fn shift(&self, target: Target, old: u8, new: u8) {
        self.world.start(self.order_join(target, new, Some(old)).await.unwrap());
        self.until(target, |chain| chain.get(ReplicaIndex(old)).is_none()).await;
    }

    /// It tries again while the others are not in sync.
    pub(super) async fn remove(&self, target: Target, old: u8) {
        while let Err(refusal) = self.node.cluster.remove_replica(target, ReplicaIndex(old)).await {
            assert!(refusal.to_string().contains("up and in sync"), "{refusal}");
            sleep(SECOND / 4).await;
        }
        self.until(target, |chain| chain.get(ReplicaIndex(old)).is_none()).await;
    }
}

/// Makes `change` while two clients work, and returns the longest that a write or a change of names took meanwhile.
async fn under_load(world: &World, change: impl AsyncFnOnce(&Operator<'_>, &Host)) -> Duration {
    let hosts = [world.host().await, world.host().await];
    hosts[0].until_in_sync().await;
    let files = open_everywhere(&hosts, "shared", 0, 3).await;
    let done = Cell::new(false);
    let mut longest = Duration::ZERO;
    let probe = open_everywhere(&hosts, "probe", 0, 3).await;
    let old = noise(7, 3 << 20);
    hosts[0].put("old", StripeSpec::default(), &old).await.unwrap();
    let snapshot = hosts[0].take("before").await;
    let mut model = Run::new(world, &hosts, "f", 100_000);
    hosts[0].put("old", StripeSpec::default(), &old[1 << 20..]).await.unwrap();
    let calls = async {
        for step in (0..).take_while(|_| !done.get()) {
            model.step(&format!("step {step}")).await;
            sleep(Duration::from_millis(world.env.below(200))).await;
        }
    };
    let timed = async {
        while !done.get() {
            let began = Instant::now();
            join_all((0..3).map(|stripe| probe[0].write_at(b"probe", stripe << 16)))
                .await
                .into_iter()
                .for_each(Result::unwrap);
            hosts[0].client.create_dir("d").await.and(hosts[0].client.remove_dir("d").await).unwrap();
            longest = longest.max(began.elapsed());
            sleep(SECOND / 20).await;
        }
    };
    let change = async {
        change(&Operator::new(world).await, &hosts[1]).await;
        sleep(SECOND).await;
        done.set(true);
    };
    let registers = join_all((0..3).map(|slot| register(world, &files, slot, &done)));
    tokio::join!(biased; calls, timed, registers, names(world, &hosts, &done), locks(world, &files, &done), Box::pin(change));

    // What has been acknowledged is on the devices that are left.
    world.all().for_each(|server| world.cut_power(server));
    world.all().for_each(|server| world.start(server));
    hosts[0].until_in_sync().await;
    model.finish().await;
    assert!(hosts[1].read(&format!("{snapshot}/old")).await.unwrap() == old);
    assert!(hosts[1].read("old").await.unwrap()[..2 << 20] == old[1 << 20..]);
    drop((files, probe));
    hosts[0].assert_nothing_leaks().await;
    longest
}

#[test]
fn a_replica_of_an_ost_moves_under_load_and_never_leaves_fewer_copies() {
    for (copies, old) in [(1, 0), (2, 0), (3, 0), (3, 1), (3, 2)] {
        let shape = Shape { copies: [copies; 3], spares: 2, ..Shape::PLAIN };
        let pause = simulate_shape(shape, 1, async |world| {
            let pause = under_load(world, async |operator, _| {
                let in_sync = |map: &sheen_proto::map::ClusterMap| map.targets[&OSTS[0]].in_sync().count();
                let there_and_back = async {
                    operator.shift(OSTS[0], old, 7).await;
                    operator.shift(OSTS[0], 7, old).await;
                };
                tokio::select! {
                    biased;
                    map = operator.node.cluster.map_where(|map| in_sync(map) != usize::from(copies)) => panic!("{map:?}"),
                    () = there_and_back => {}
                }
            });
            let pause = pause.await;
            // Its old server has been restarted since, and has served its other targets.
            let drives = world.servers.iter().flat_map(|server| server.drives());
            assert_eq!(drives.filter(|drive| drive.borrow().ended == Some(Error::Retired)).count(), 2);
            pause
        });
        assert!(pause < SECOND, "{copies} copies: {pause:?}");
    }
}

#[test]
fn an_ost_that_is_alone_again_needs_no_mgs() {
    simulate_shape(Shape { spares: 2, ..Shape::PLAIN }, 1, async |world| {
        under_load(world, async |operator, host| {
            operator.add(OSTS[2], 1).await;
            operator.add(OSTS[2], 2).await;
            operator.remove(OSTS[2], 0).await;
            operator.remove(OSTS[2], 2).await;
            sleep(SECOND).await;
            world.kill(0);
            sleep(5 * SECOND).await;
            timeout(5 * SECOND, host.put("alone", on(2), b"data")).await.unwrap().unwrap();
            world.start(0);
        })
        .await;
    });
}

/// The old copy goes on serving a client that has not heard of the move, for as long as its lease lasts.
#[test]
fn the_old_copy_of_a_moved_ost_serves_nothing_stale_from_behind_a_partition() {
    for seed in 0..4 {
        simulate_shape(Shape { spares: 1, ..Shape::PLAIN }, seed, async |world| {
            let hosts = [world.host().await, world.host().await];
            let operator = Operator::new(world).await;
            let files = open_everywhere(&hosts, "f", 2, 1).await;
            let old = world.find(OSTS[2], 0).0;
            files[0].write_at(b"old", 0).await.unwrap();
            world.start(operator.order_join(OSTS[2], 1, Some(0)).await.unwrap());
            // The MGS still hears the old copy ask for the promotion, and no longer answers it.
            operator.until(OSTS[2], |chain| !chain.get(ReplicaIndex(1)).unwrap().nids.is_empty()).await;
            world.network.hinder(0, old, sheen_lnet::driver::Hindrance::Delay(300));
            world.partition(&[hosts[1].id], [0]);
            operator.until(OSTS[2], |chain| chain.get(ReplicaIndex(1)).unwrap().in_sync).await;
            world.partition(&[old], [0]);
            files[0].write_at(b"new", 0).await.unwrap();
            let mut found = [0; 3];
            assert!(timeout(SECOND, files[1].read_at(&mut found, 0)).await.is_err(), "it read {found:?}");
            world.network.heal();
            files[1].read_at(&mut found, 0).await.unwrap();
            assert_eq!(&found, b"new");
        });
    }
}

#[test]
fn a_move_survives_a_power_cut_at_any_moment() {
    for seed in seeds("0..12") {
        let (target, shape) = [OSTS[2], MDT, Target::Mgt]
            .into_iter()
            .flat_map(|target| [Shape::PLAIN, Shape::TRIPLE].map(|shape| (target, shape)))
            .nth(usize::try_from(seed % 6).unwrap())
            .unwrap();
        simulate_shape(Shape { spares: 1, ..shape }, seed, async |world| {
            under_load(world, async |operator, _| {
                let old = world.find(target, 0).0;
                let new = operator.order_join(target, 5, Some(0)).await.unwrap();
                world.start(new);
                // Each step of the move, and the resync between two of them, gets its share of the cuts.
                let version = operator.node.cluster.map().targets[&target].version;
                let steps = 1 + world.env.below(2);
                operator.until(target, |chain| chain.version >= version + steps).await;
                sleep(Duration::from_millis(world.env.below(1 << world.below(9)))).await;
                let struck = [vec![old], vec![new], vec![old, new], world.all().collect()];
                let struck = &struck[world.below(4)];
                struck.iter().for_each(|server| world.cut_power(*server));
                sleep(Duration::from_millis(world.env.below(3000))).await;
                struck.iter().for_each(|server| world.start(*server));
                operator.until(target, |chain| chain.get(ReplicaIndex(0)).is_none()).await;
            })
            .await;
        });
    }
}

#[test]
fn a_successor_that_has_died_since_its_resync_does_not_cost_the_only_copy() {
    simulate_shape(Shape { spares: 1, ..Shape::PLAIN }, 1, async |world| {
        let host = world.host().await;
        let operator = Operator::new(world).await;
        host.put("f", on(2), b"kept").await.unwrap();
        let old = world.find(OSTS[2], 0).0;
        let new = operator.order_join(OSTS[2], 1, Some(0)).await.unwrap();
        // The head learns of the successor at once, and its promotion is slow to reach the MGS.
        sleep(SECOND).await;
        world.network.hinder(old, new, sheen_lnet::driver::Hindrance::Delay(200));
        world.start(new);
        operator.until(OSTS[2], |chain| !chain.get(ReplicaIndex(1)).unwrap().nids.is_empty()).await;
        sleep(SECOND / 2).await;
        world.kill(0);
        sleep(20 * SECOND).await;
        world.kill(new);
        world.start(0);
        sleep(20 * SECOND).await;
        assert_eq!(operator.replicas(OSTS[2]).await, [0, 1]);
        assert_eq!(world.host().await.read("f").await.unwrap(), b"kept");
        world.start(new);
        operator.until(OSTS[2], |chain| chain.get(ReplicaIndex(0)).is_none()).await;
    });
}

#[test]
fn a_replica_that_registers_while_its_removal_is_being_committed_retires() {
    simulate_shape(Shape { spares: 1, ..Shape::PLAIN }, 1, async |world| {
        let operator = Operator::new(world).await;
        world.host().await.until_in_sync().await;
        operator.add(OSTS[2], 1).await;
        let (server, drive) = world.find(OSTS[2], 1);
        sleep(SECOND).await;
        world.kill(server);
        operator.node.cluster.remove_replica(OSTS[2], ReplicaIndex(1)).await.unwrap();
        // The MGS forgets it when its lease ends, and that entry waits for the device.
        world.find(Target::Mgt, 0).1.borrow().hangs_until.set(Instant::now() + 8 * SECOND);
        sleep(6 * SECOND).await;
        world.start(server);
        sleep(SECOND).await;
        assert_eq!((operator.replicas(OSTS[2]).await, &drive.borrow().ended), (vec![0, 1], &None));
        sleep(3 * SECOND).await;
        assert_eq!(drive.borrow().ended, Some(Error::Retired));
    });
}

#[test]
fn an_idle_client_of_single_copies_follows_the_mgs() {
    simulate_shape(Shape { spares: 2, ..Shape::PLAIN }, 1, async |world| {
        let host = world.host().await;
        let operator = Operator::new(world).await;
        operator.shift(Target::Mgt, 0, 1).await;
        operator.shift(OSTS[2], 0, 1).await;
        world.kill(0);
        timeout(10 * SECOND, host.put("f", on(2), b"data")).await.unwrap().unwrap();
    });
}

#[test]
fn a_group_grows_from_one_member_to_five_and_back_without_its_leaders() {
    for target in [Target::Mgt, MDT] {
        let pause = simulate_shape(Shape { copies: [2; 3], spares: 4, ..Shape::PLAIN }, 1, async |world| {
            under_load(world, async |operator, host| {
                for new in 1..5 {
                    operator.add(target, new).await;
                }
                let refusal = operator.order_join(target, 5, None).await.unwrap_err().to_string();
                assert!(refusal.contains("5 replicas, which is the limit"), "{refusal}");
                for _ in 1..5 {
                    host.until_in_sync().await;
                    operator.remove(target, host.with_role(target, Role::Leader).await).await;
                }
                let [last] = operator.replicas(target).await[..] else { panic!() };
                let refusal =
                    operator.node.cluster.remove_replica(target, ReplicaIndex(last)).await.unwrap_err();
                assert!(refusal.to_string().contains("the only complete copy"), "{refusal}");
                // Its setting `mgs` names only the first member.
                world.host().await.client.metadata("old").await.unwrap();
            })
            .await
        });
        assert!(pause < 3 * SECOND, "{target}: {pause:?}");
    }
}

#[test]
fn running_clients_and_servers_follow_the_mgs_to_hosts_that_their_files_do_not_name() {
    simulate_shape(Shape { spares: 3, ..Shape::TRIPLE }, 1, async |world| {
        under_load(world, async |operator, host| {
            for old in 0..3 {
                operator.shift(Target::Mgt, old, old + 3).await;
                world.kill(old.into());
            }
            world.kill(world.find(Target::Mgt, host.with_role(Target::Mgt, Role::Leader).await).0);
            // The chains need their leases renewed, and this one needs a new version.
            world.kill(world.find(OSTS[0], 0).0);
            sleep(10 * SECOND).await;
            timeout(SECOND, host.put("later", on(0), b"data")).await.unwrap().unwrap();
        })
        .await;
    });
}

#[test]
fn members_that_have_been_renumbered_find_each_other_at_new_addresses() {
    simulate_shape(Shape { spares: 3, ..Shape::TRIPLE }, 1, async |world| {
        let host = world.host().await;
        let operator = Operator::new(world).await;
        host.until_in_sync().await;
        for old in 0..3 {
            operator.shift(Target::Mgt, old, old + 3).await;
        }
        (0..3).for_each(|member| world.rehouse(world.find(Target::Mgt, member + 3).0, member.into()));
        world.all().for_each(|server| world.start(server));
        timeout(30 * SECOND, host.put("f", on(0), b"data")).await.unwrap().unwrap();
    });
}

#[test]
fn a_vote_is_taken_away_only_when_the_others_can_do_without_it() {
    simulate_shape(Shape::TRIPLE, 1, async |world| {
        under_load(world, async |operator, host| {
            let leader = host.with_role(MDT, Role::Leader).await;
            let [dead, replica] = [1, 2].map(|step| ReplicaIndex((leader + step) % 3));
            world.kill(world.find(MDT, dead.0).0);
            let refusal = operator.node.cluster.remove_replica(MDT, replica).await.unwrap_err();
            assert!(refusal.to_string().contains("takes 2 of the other replicas"), "{refusal}");
            // As if the member had died just after that check.
            let order = |nonce| mgs::Remove { nonce, target: MDT, replica };
            operator.node.cluster.order(order).await.unwrap();
            sleep(12 * SECOND).await;
            timeout(SECOND, host.client.create_dir("meanwhile")).await.unwrap().unwrap();
            assert_eq!(operator.replicas(MDT).await.len(), 3);
            operator.remove(MDT, dead.0).await;
            operator.until(MDT, |chain| chain.replicas.len() == 1).await;
        })
        .await;
    });
}

#[test]
fn a_change_that_was_interrupted_can_be_ordered_again_or_cancelled() {
    for target in [OSTS[2], MDT, Target::Mgt] {
        simulate_shape(Shape { spares: 4, ..Shape::PLAIN }, 1, async |world| {
            under_load(world, async |operator, _| {
                let cancelled = operator.order_join(target, 1, Some(0)).await.unwrap();
                let refusal = operator.order_join(target, 2, Some(0)).await.unwrap_err().to_string();
                assert!(refusal.contains("moved or removed already"), "{refusal}");
                operator.remove(target, 1).await;
                world.start(cancelled);
                sleep(3 * SECOND).await;
                assert_eq!(world.find(target, 1).1.borrow().ended, Some(Error::Retired));

                let unformatted = operator.order_join(target, 1, Some(0)).await.unwrap();
                world.servers[unformatted].drives()[0].borrow_mut().doomed = true;
                operator.shift(target, 0, 1).await;
                let refusal = operator.order_join(target, 1, None).await.unwrap_err().to_string();
                assert!(refusal.contains("already; choose another"), "{refusal}");
            })
            .await;
        });
    }
}

#[test]
fn restarting_each_server_in_turn_pauses_calls_for_about_a_second() {
    for seed in 0..2 {
        let pause = simulate_shape(Shape::TRIPLE, seed, async |world| {
            under_load(world, async |_, host| {
                for server in world.all() {
                    world.stop(server).await;
                    sleep(3 * SECOND).await;
                    world.start(server);
                    host.until_in_sync().await;
                }
            })
            .await
        });
        assert!(pause < SECOND * 3 / 2, "seed {seed}: {pause:?}");
    }
}

#[test]
fn servers_that_stop_together_all_stay_in_sync() {
    simulate_shape(Shape::TRIPLE, 1, async |world| {
        let host = world.host().await;
        host.until_in_sync().await;
        join_all((0..3).map(|replica| world.stop(world.find(OSTS[0], replica).0))).await;
        sleep(10 * SECOND).await;
        let map = host.client.cluster().current_map().await;
        assert!(OSTS.iter().all(|ost| map.targets[ost].in_sync().count() == 3));
    });
}

impl Host {
    /// Makes a file, and returns its OSTs and its stripe size.
    async fn landing(&self, name: &str, stripe: StripeSpec) -> sheen_client::Result<(BTreeSet<u16>, u32)> {
        self.put(name, stripe, &[1; 70_000]).await?;
        let Striping::File(layout) =
            self.client.namespace().striping(self.client.metadata(name).await?.fid).await?
        else {
            panic!("{name} has no objects")
        };
        Ok((layout.osts().iter().map(|ost| ost.0).collect(), layout.stripe_size()))
    }
}

#[test]
fn a_new_ost_and_a_new_mdt_serve_running_clients_with_snapshots_defaults_and_pools() {
    simulate_shape(Shape { spares: 2, ..Shape::PLAIN }, 1, async |world| {
        under_load(world, async |operator, host| {
            let mut wide = StripeSpec::default();
            let mut pooled = StripeSpec::default();
            wide.count = Some(StripeCount::All);
            wide.size = Some(128 << 10);
            pooled.pool = Some("new".into());
            host.client.namespace().set_default_stripe(Fid::ROOT, wide).await.unwrap();
            for target in [Target::Ost(OstIndex(3)), mdt(1)] {
                let id = DeviceId { target, replica: ReplicaIndex(0), replicas: 1, volume: 0 };
                world.start(world.equip(Drive::blank(&world.env, world.shape.disk_size, id)));
                operator.node.cluster.map_where(|map| map.targets.contains_key(&target)).await;
            }
            sleep(2 * SECOND).await;
            host.place(Fid::ROOT, "new", 1, 1).await;
            assert_eq!(
                host.landing("new/wide", StripeSpec::default()).await,
                Ok(([0, 1, 2, 3].into(), 128 << 10))
            );
            Order::Pool("new".into(), PoolChange::New([OstIndex(3)].into()))
                .give(&host.client)
                .await
                .unwrap();
            assert_eq!(host.landing("new/pooled", pooled).await.unwrap().0, [3].into());

            let after = host.take("after").await;
            host.put("new/pooled", StripeSpec::default(), b"overwritten").await.unwrap();
            host.client.remove_file("new/wide").await.unwrap();
            for name in ["wide", "pooled"] {
                assert!(host.read(&format!("{after}/new/{name}")).await.unwrap() == [1; 70_000]);
            }
            assert_eq!(host.client.metadata("/.snapshots/before/new").await.err(), Some(Error::NotFound));
        })
        .await;
    });
}

#[test]
fn no_new_file_lands_on_a_closed_ost_until_it_is_opened() {
    simulate_shape(Shape::PLAIN, 1, async |world| {
        let host = world.host().await;
        let mut listed = StripeSpec::default();
        let set = async |osts: &[u16], closed| {
            let outcome =
                Order::Close(osts.iter().copied().map(OstIndex).collect(), closed).give(&host.client).await;
            sleep(SECOND / 10).await;
            outcome
        };
        let osts = async |name, stripe| host.landing(name, stripe).await.map(|(osts, _)| osts);
        listed.osts = vec![OstIndex(1), OstIndex(2)];
        assert_eq!(osts("there", on(1)).await, Ok([1].into()));
        assert!(set(&[1, 9], true).await.is_err() && host.client.targets().await.closed.is_empty());
        set(&[1], true).await.unwrap();
        assert_eq!(host.client.targets().await.closed, [OSTS[1]]);
        assert_eq!(osts("a", StripeSpec::default()).await, Ok([0, 2].into()));
        assert!(!osts("b", on(1)).await.unwrap().contains(&1));
        assert_eq!(osts("c", listed).await, Ok([2].into()));
        host.put("there", StripeSpec::default(), &noise(1, 1 << 20)).await.unwrap();
        set(&[0, 2], true).await.unwrap();
        assert_eq!(osts("d", StripeSpec::default()).await, Err(Error::NoSpace));
        set(&[0, 1, 2], false).await.unwrap();
        assert_eq!(osts("d", StripeSpec::default()).await, Ok([0, 1, 2].into()));
    });
}
