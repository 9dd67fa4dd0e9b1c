//! The OSTs' chains after a recovery of the MGT that did not hear of every copy.

use sheen_proto::recovery::{Backup, BackupArea, BackupStamp, MAX_BACKUP};
use sheen_volume::Backups;

use super::*;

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
fn an_ost_whose_replica_went_on_alone_unheard_never_serves_older_data() {
    for returns in [true, false] {
        simulate_shape(SHAPE, 1, async |world| {
            let host = filled(world).await;
            world.kill(MGSS[2]);
            OSSS[1..].iter().for_each(|server| world.kill(*server));
            change(&host).await;
            let picture = host.picture("").await;
            stop_all(world, &host);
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
fn no_replica_is_promoted_over_one_that_went_on_unheard() {
    simulate_shape(SHAPE, 1, async |world| {
        let host = filled(world).await;
        [MGSS[2], OSSS[2]].into_iter().for_each(|server| world.kill(server));
        change(&host).await;
        let picture = host.picture("").await;
        stop_all(world, &host);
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

#[test]
fn no_replica_is_promoted_over_one_that_went_on_without_a_newer_copy() {
    simulate_shape(SHAPE, 1, async |world| {
        let host = filled(world).await;
        [MGSS[2], OSSS[2]].into_iter().for_each(|server| world.kill(server));
        change(&host).await;
        stop_all(world, &host);
        recover_and_diverge(world).await;
        // As if its copies had fallen behind. One this long takes both slots.
        let drive = world.find(OSTS[0], 1).1;
        let area = Backups::new(drive.borrow().disk.attach(), &drive.borrow().superblock);
        let stamp = BackupStamp { version: 1, regrouped: 0 };
        area.write(&Backup { stamp, rows: vec![0; MAX_BACKUP].into(), ..area.read().unwrap() }).unwrap();
        world.start(OSSS[1]);
        sleep(5 * SECOND).await;
        refused(world, OSSS[2], OSTS[0], "OST0000.1 was in sync for longer").await;
    });
}

#[test]
fn a_half_resynced_replica_does_not_pass_for_one_in_sync() {
    for flushes in [2, 5, 8] {
        simulate_shape(SHAPE, flushes.into(), async |world| {
            let host = filled(world).await;
            world.kill(MGSS[2]);
            fall_behind(world, &host).await;
            let picture = host.picture("").await;
            resync_for(world, flushes, || stop_all(world, &host)).await;
            recover_and_diverge(world).await;
            OSSS.into_iter().for_each(|server| world.start(server));
            recover_again(world).await;
            assert_eq!(unreadable(&world.host().await, "", &picture).await, [""; 0]);
        });
    }
}

#[test]
fn a_replica_that_joined_and_went_on_unheard_is_not_overwritten() {
    for copies in [[3; 3], [1; 3]] {
        simulate_shape(Shape { copies, ..SHAPE }, 1, async |world| {
            let host = filled(world).await;
            world.kill(MGSS[2]);
            let operator = Operator::new(world).await;
            let joiner = operator.order_join(OSTS[0], 3, (copies[0] > 1).then_some(0)).await.unwrap();
            drop(operator);
            world.start(joiner);
            sleep(30 * SECOND).await;
            OSSS.into_iter().filter(|server| *server != joiner).for_each(|server| world.kill(server));
            host.put("late", on(0), b"data").await.unwrap();
            stop_all(world, &host);
            recover_and_diverge(world).await;
            OSSS.into_iter().chain([joiner]).for_each(|server| world.start(server));
            recover_again(world).await;
            assert_eq!(world.host().await.read("late").await.unwrap(), b"data");
        });
    }
}

#[test]
fn replicas_that_were_given_up_unheard_do_not_serve_again() {
    simulate_shape(SHAPE, 1, async |world| {
        let host = filled(world).await;
        world.kill(OSSS[2]);
        sleep(10 * SECOND).await;
        world.kill(MGSS[2]);
        OSSS.into_iter().for_each(|server| world.cut_power(server));
        for ost in OSTS {
            recover(world, OSSS[2], ost).await;
        }
        world.start(OSSS[2]);
        change(&host).await;
        let picture = host.picture("").await;
        stop_all(world, &host);
        OSSS[..2].iter().for_each(|server| world.start(*server));
        recover_and_diverge(world).await;
        world.start(OSSS[2]);
        // The older chains go on without this one too.
        sleep(10 * SECOND).await;
        world.kill(OSSS[1]);
        recover_again(world).await;
        assert_eq!(unreadable(&world.host().await, "", &picture).await, [""; 0]);
    });
}

#[test]
fn going_back_to_an_overlooked_copy_keeps_the_chains_that_have_served_since() {
    // The last OST has no replica on the second OSS, and a replica on each of the others.
    simulate_shape(Shape { copies: [3, 1, 2], ..SHAPE }, 1, async |world| {
        let host = filled(world).await;
        world.kill(OSSS[0]);
        sleep(10 * SECOND).await;
        world.kill(MGSS[2]);
        world.partition(&[OSSS[2]], MGSS);
        let remove = |nonce| mgs::Remove { nonce, target: OSTS[2], replica: ReplicaIndex(1) };
        host.client.cluster().order(remove).await.unwrap();
        sleep(20 * SECOND).await;
        assert_eq!(Operator::new(world).await.replicas(OSTS[2]).await, [0]);
        // Only the second OSS and the MDTs have that change.
        stop_all(world, &host);
        world.network.heal();
        [OSSS[0], OSSS[2]].into_iter().for_each(|server| world.start(server));
        recover_and_diverge(world).await;
        sleep(60 * SECOND).await;
        world.kill(OSSS[2]);
        let host = world.host().await;
        host.put("late", on(2), b"data").await.unwrap();
        world.kill(OSSS[0]);
        [OSSS[1], OSSS[2]].into_iter().for_each(|server| world.start(server));
        recover_again(world).await;
        sleep(30 * SECOND).await;
        world.start(OSSS[0]);
        assert_eq!(world.host().await.read("late").await.unwrap(), b"data");
    });
}

#[test]
fn an_mgt_that_is_rebuilt_while_an_ost_waits_still_knows_what_was_not_heard() {
    simulate_shape(SHAPE, 1, async |world| {
        let host = filled(world).await;
        world.kill(MGSS[2]);
        OSSS[1..].iter().for_each(|server| world.kill(*server));
        change(&host).await;
        let picture = host.picture("").await;
        stop_all(world, &host);
        OSSS[1..].iter().for_each(|server| world.start(*server));
        recover_and_diverge(world).await;
        sleep(5 * SECOND).await;
        world.cut_power(MGSS[2]);
        let drive = world.find(Target::Mgt, 2).1;
        let id = drive.borrow().id();
        drive.replace(Drive::blank(&world.env, SHAPE.disk_size, id));
        attempt(world, MGSS[2], Target::Mgt, usize::MAX).await.unwrap();
        [MGSS[2], OSSS[0]].into_iter().for_each(|server| world.start(server));
        recover_again(world).await;
        assert_eq!(unreadable(&world.host().await, "", &picture).await, [""; 0]);
    });
}
