//! Particular faults, and what must hold after each.

use std::cell::RefCell;
use std::time::Duration;

use futures_util::future::join_all;
use sheen_client::gateway::FileExt;
use sheen_client::{Error, OpenOptions};
use sheen_proto::mds::LEASE_TIME;
use tokio::time::{Instant, sleep, timeout};

use super::{MDS, MDT, OSTS, simulate, writing};
use crate::noise;

#[test]
fn all_that_was_synced_survives_a_power_cut_of_everything() {
    let mut verified = 0;
    for seed in 0..25 {
        simulate(seed, async |world| {
            let synced: RefCell<Vec<(String, Vec<u8>)>> = RefCell::default();
            for round in 0..3 {
                let host = world.host().await;
                host.client.metadata("/").await.unwrap();
                let write = async |writer| {
                    for number in 0..3 {
                        let name = format!("{round}.{writer}.{number}");
                        let file = host.client.open(&name, &writing()).await.unwrap();
                        let mut data = Vec::new();
                        let slot = synced.borrow().len();
                        synced.borrow_mut().push((name, Vec::new()));
                        for _ in 0..4 {
                            let more = noise(world.env.random(), 1 + world.below(400_000));
                            file.write_at(&more, data.len() as u64).await.unwrap();
                            data.extend(more);
                            file.sync().await.unwrap();
                            synced.borrow_mut()[slot].1.clone_from(&data);
                        }
                    }
                };
                let _ =
                    timeout(Duration::from_millis(world.env.below(80)), join_all((0..3).map(write))).await;
                host.process.kill();
                world.all().for_each(|server| world.cut_power(server));
                world.all().for_each(|server| world.start(server));
            }
            let host = world.host().await;
            for (name, data) in synced.take() {
                assert!(host.read(&name).await.unwrap().starts_with(&data), "seed {seed}: {name}");
                verified += data.len();
            }
            host.assert_nothing_leaks().await;
        });
    }
    assert!(verified > 50 << 20, "only {verified} bytes were ever synced");
}

#[test]
fn a_client_that_was_cut_off_cannot_overwrite_what_came_after() {
    simulate(1, async |world| {
        let frozen = world.host().await;
        let other = world.host().await;
        let stale = frozen.client.open("f", &writing()).await.unwrap();
        stale.write_at(b"old old old", 0).await.unwrap();
        world.isolate(&frozen, &[0, 1, 2, 3]);

        let began = Instant::now();
        let file = other.client.open("f", &writing()).await.unwrap();
        assert!(began.elapsed() < LEASE_TIME + Duration::from_secs(1));
        file.write_at(b"new", 0).await.unwrap();
        file.close().await.unwrap();

        // It reaches the OSTs again, but has not heard from the MDS that it has been overtaken.
        world.isolate(&frozen, &[MDS]);
        assert!(timeout(LEASE_TIME, stale.sync()).await.is_err());
        assert_eq!(other.read("f").await.unwrap(), b"new");
        world.isolate(&frozen, &[]);
        assert_eq!(stale.sync().await, Err(Error::Evicted));
        assert_eq!(frozen.read("f").await.unwrap(), b"new", "the file can be opened anew");
    });
}

#[test]
fn a_reader_that_was_cut_off_stops_using_its_cache() {
    simulate(1, async |world| {
        let reader = world.host().await;
        let writer = world.host().await;
        let rewrite = async |data: &[u8]| {
            let file = writer.client.open("f", &writing()).await.unwrap();
            file.write_at(data, 0).await.unwrap();
            file.close().await.unwrap();
        };
        rewrite(b"old").await;
        let cached = reader.client.open("f", &OpenOptions::new()).await.unwrap();
        let mut found = [0; 3];
        cached.read_at(&mut found, 0).await.unwrap();
        world.isolate(&reader, &[0, 1, 2, 3]);
        assert_eq!((cached.read_at(&mut found, 0).await, &found), (Ok(3), b"old"), "served from the cache");
        world.isolate(&reader, &[MDS]);
        rewrite(b"new").await;
        assert!(timeout(LEASE_TIME, cached.read_at(&mut found, 0)).await.is_err());
        world.isolate(&reader, &[]);
        assert_eq!((cached.read_at(&mut found, 0).await, &found), (Ok(3), b"new"));
    });
}

#[test]
fn a_lease_is_still_recalled_after_the_mds_restarts() {
    simulate(1, async |world| {
        let first = world.host().await;
        let second = world.host().await;
        let file = first.client.open("f", &writing()).await.unwrap();
        file.write_at(b"early", 0).await.unwrap();
        world.cut_power(MDS);
        world.start(MDS);
        let began = Instant::now();
        assert_eq!(second.read("f").await.unwrap(), b"early");
        assert!(
            began.elapsed() < Duration::from_millis(450),
            "before the write-behind timer, and not after a lease"
        );
    });
}

#[test]
fn a_change_of_names_whose_reply_was_lost_is_not_made_twice() {
    for seed in 0..20 {
        simulate(seed, async |world| {
            let client = world.host().await.client;
            // Made a second time, each of these would fail.
            let change = async |worker: usize| {
                let first = format!("first{worker}");
                let second = format!("second{worker}");
                for _ in 0..10 {
                    client.create_dir(&first).await?;
                    client.rename(&first, &second).await?;
                    client.remove_dir(&second).await?;
                }
                Ok::<_, Error>(())
            };
            client.metadata("/").await.unwrap();
            let interrupt = async {
                sleep(Duration::from_millis(world.env.below(20))).await;
                if seed % 2 == 0 {
                    world.network.sever(|| true);
                } else {
                    world.cut_power(MDS);
                    world.start(MDS);
                }
            };
            let (outcomes, ()) = tokio::join!(biased; join_all((0..8).map(change)), interrupt);
            assert!(outcomes.iter().all(Result::is_ok), "seed {seed}: {outcomes:?}");
        });
    }
}

#[test]
fn a_truncate_and_a_delete_finish_after_the_mds_crashes_in_them() {
    simulate(1, async |world| {
        let host = world.host().await;
        let data = noise(1, 4 << 20);
        for name in ["cut", "gone"] {
            let file = host.client.open(name, &writing()).await.unwrap();
            file.write_at(&data, 0).await.unwrap();
            file.close().await.unwrap();
        }
        world.kill(3);
        host.client.remove_file("gone").await.unwrap();
        let truncating = writing().truncate(true);
        assert!(
            timeout(Duration::from_secs(1), host.client.open("cut", &truncating)).await.is_err(),
            "an OST is away"
        );
        host.process.kill();
        world.cut_power(MDS);
        [3, MDS].into_iter().for_each(|server| world.start(server));
        sleep(2 * LEASE_TIME).await;
        let host = world.host().await;
        for ost in OSTS {
            assert_eq!(host.health(ost).await.used_bytes, 0);
        }
        assert_eq!(host.read("cut").await.unwrap(), b"");
    });
}

#[test]
fn a_full_cluster_reports_it_and_recovers_by_deleting() {
    simulate(1, async |world| {
        let host = world.host().await;
        let block = noise(1, 300_000);
        let file = host.client.open("f", &writing()).await.unwrap();
        let mut accepted = 0;
        let refusal = loop {
            match file.write_at(&block, accepted as u64).await {
                Ok(()) => accepted += block.len(),
                Err(error) => break error,
            }
        };
        assert_eq!((refusal, file.close().await), (Error::NoSpace, Ok(())));
        // The grants kept their promise: no write that had returned was lost.
        assert!(host.read("f").await.unwrap().starts_with(&block.repeat(accepted / block.len())));
        assert!(accepted as u64 > host.health(OSTS[0]).await.total_bytes * 3 * 9 / 10);
        host.assert_nothing_leaks().await;
    });
}

#[test]
fn a_full_mdt_reports_it_and_recovers_by_deleting() {
    simulate(1, async |world| {
        let host = world.host().await;
        let name = |number: usize| format!("{number:0200}");
        let mut made = 0;
        loop {
            let outcomes =
                join_all((made..made + 50).map(|number| host.client.create_dir(name(number)))).await;
            if let Some(Err(refusal)) = outcomes.into_iter().find(Result::is_err) {
                break assert_eq!(refusal, Error::NoSpace);
            }
            made += 50;
        }
        let health = host.health(MDT).await;
        assert!(health.used_bytes >= health.total_bytes);
        assert!(
            join_all((0..made).map(|number| host.client.remove_dir(name(number))))
                .await
                .iter()
                .all(Result::is_ok)
        );
        host.client.create_dir("again").await.unwrap();
    });
}

#[test]
fn a_write_lost_behind_the_callers_back_is_reported() {
    simulate(1, async |world| {
        let host = world.host().await;
        let file = host.client.open("f", &writing()).await.unwrap();
        file.write_at(b"lost", 0).await.unwrap();
        world.servers[2..]
            .iter()
            .flat_map(|server| server.drives())
            .for_each(|drive| drive.borrow().disk.fail_next_flush());
        sleep(Duration::from_secs(2)).await;
        assert!(matches!(file.close_descriptor(0).await, Err(Error::Io(_))));
        assert!(matches!(file.close().await, Err(Error::Io(_))));
        host.client.remove_file("f").await.unwrap();
    });
}
