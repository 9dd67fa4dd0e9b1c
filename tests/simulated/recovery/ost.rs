//! An OST that has lost every replica that was in sync.

use super::*;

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
            resync_for(world, flushes, || OSSS.into_iter().for_each(|server| world.cut_power(server))).await;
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
