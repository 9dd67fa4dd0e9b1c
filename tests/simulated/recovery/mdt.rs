//! An MDT that has lost its majority.

use super::*;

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
            let sparse =
                host.client.open("sparse", &crate::simulated::writing().stripe(wide())).await.unwrap();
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
