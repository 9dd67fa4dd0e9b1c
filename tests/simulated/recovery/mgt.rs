//! An MGT that has lost its majority, or every member.

use super::*;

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
        world.stop(crate::simulated::MDS).await;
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
