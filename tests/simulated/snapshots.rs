//! Snapshots: what they hold, what they cost, and what they outlast.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::time::Duration;

use sheen_client::admin::{ClientAdmin, NamespaceAdmin};
use sheen_client::gateway::{ClientExt, Credentials};
use sheen_client::{
    Error, Fid, Node, OpenOptions, OstIndex, Seek, SetAttr, StripeCount, StripeSpec, Target, XattrMode,
};
use sheen_fuse::control::Order;
use sheen_proto::snapshot::{MAX_SNAPSHOTS, Retention};
use tokio::time::{Instant, sleep};

use super::model::{Run, misbehave};
use super::tree::Tree;
use super::{Host, MDT, OSTS, Shape, seeds, simulate, simulate_on_disks, simulate_shape, small, writing};
use crate::noise;

const SECOND: Duration = Duration::from_secs(1);
const MIB: usize = 1 << 20;

impl Host {
    /// Opens a file with one stripe, on OST 0.
    async fn on_first_ost(&self, path: &str) -> sheen_client::File {
        let mut stripe = StripeSpec::default();
        stripe.count = Some(StripeCount::Exactly(1));
        stripe.first_ost = Some(OstIndex(0));
        self.client.open(path, &writing().stripe(stripe)).await.unwrap()
    }

    async fn overwrite(&self, path: &str, data: &[u8], offset: usize) {
        let file = self.on_first_ost(path).await;
        file.write_at(data, offset as u64).await.and(file.close().await).unwrap();
    }
}

#[test]
fn every_snapshot_keeps_what_the_model_had_through_crashes() {
    for seed in seeds("0..16") {
        let shape = Shape { disk_size: 64 << 20, ..Shape::FOUR_MDTS };
        simulate_shape(shape, seed, async |world| {
            let hosts = [world.host().await, world.host().await];
            let done = Cell::new(seed % 4 == 0);
            let mut run = Run::new(world, &hosts, "f", [40_000, 2_500_000][world.below(2)]);
            let mut tree = Tree::new(world, &hosts).await;
            let work = async {
                let mut kept = Vec::new();
                for number in 0..20 {
                    for _ in 0..world.below(30) {
                        run.step(&format!("seed {seed}")).await;
                        tree.step().await;
                    }
                    let files = run.settle().await;
                    let names = hosts[0].picture("/tree").await;
                    kept.push((hosts[0].take(&number.to_string()).await, files, names));
                    let (root, files, names) = &kept[world.below(kept.len())];
                    assert!(hosts[1].picture(&format!("{root}/tree")).await == *names, "seed {seed}: {root}");
                    assert_eq!(hosts[1].client.read_dir(root).await.unwrap().len(), files.len() + 1);
                    for (name, data) in files {
                        let path = format!("{root}/{name}");
                        assert!(hosts[1].read(&path).await.unwrap() == *data, "seed {seed}: {path}");
                        let file = hosts[1].client.open(&path, &OpenOptions::new()).await.unwrap();
                        let from = world.below(data.len() + 1);
                        let found = file
                            .seek(from as u64, Seek::Data)
                            .await
                            .unwrap()
                            .map_or(data.len(), |at| at.try_into().unwrap());
                        assert!(data[from..found].iter().all(|byte| *byte == 0), "seed {seed}: {path}");
                    }
                    if world.below(8) < kept.len() {
                        hosts[0]
                            .delete(kept.swap_remove(world.below(kept.len())).0.rsplit('/').next().unwrap())
                            .await;
                    }
                }
                done.set(true);
            };
            tokio::join!(biased; work, misbehave(world, &done));
            run.finish().await;
            hosts[0].assert_nothing_leaks().await;
        });
    }
}

#[test]
fn tiny_overwrites_and_holes_are_tidied_and_leave_snapshots_alone() {
    for (seed, shape) in [(1, Shape::PLAIN), (2, Shape::TRIPLE)] {
        simulate_shape(Shape { disk_size: 128 << 20, ..shape }, seed, async |world| {
            let host = world.host().await;
            let mut data = noise(seed, 200_000);
            let mut kept = BTreeMap::new();
            let file = host.on_first_ost("f").await;
            file.write_at(&data, 0).await.and(file.sync().await).unwrap();
            for step in 0..6000 {
                if step < 1500 && step % 300 == 0 {
                    kept.insert(step.to_string(), data.clone());
                    host.take(&step.to_string()).await;
                }
                if step == 1300 {
                    host.delete("600").await;
                    kept.remove("600");
                }
                let at = world.below(data.len() - 40);
                let piece = noise(world.env.random(), 1 + world.below(40));
                if world.below(8) == 0 {
                    file.punch_hole(at as u64..(at + piece.len()) as u64).await.unwrap();
                    data[at..][..piece.len()].fill(0);
                } else {
                    file.write_at(&piece, at as u64).await.and(file.sync().await).unwrap();
                    data[at..][..piece.len()].copy_from_slice(&piece);
                }
            }
            drop(file);
            assert!(host.count([OSTS[0]], "relocated_bytes").await > 0);
            let reader = world.host().await;
            assert!(reader.read("f").await.unwrap() == data);
            for (name, data) in kept {
                assert!(reader.read(&format!(".snapshots/{name}/f")).await.unwrap() == data, "{name}");
            }
            host.assert_nothing_leaks().await;
        });
    }
}

#[test]
fn an_overwrite_after_a_snapshot_copies_nothing_and_flushes_as_often() {
    let cost = |snapshot: bool| {
        simulate(1, async |world| {
            let host = world.host().await;
            let file = host.on_first_ost("f").await;
            file.write_at(&noise(1, 2 * MIB), 0).await.and(file.sync().await).unwrap();
            if snapshot {
                host.take("s").await;
            }
            sleep(10 * SECOND).await;
            let disk = world.find(OSTS[0], 0).1.borrow().disk.clone();
            let before = host.health(OSTS[0]).await.counters;
            let start = disk.tally();
            for (len, at) in [(4096, 0), (100, 5000), (MIB, MIB as u64), (30_000, 70_001)] {
                file.write_at(&noise(2, len), at).await.and(file.sync().await).unwrap();
            }
            let end = disk.tally();
            let after = host.health(OSTS[0]).await.counters;
            assert_eq!(after["snapshot_bytes"] > 0, snapshot);
            let [read, written, flushes] = std::array::from_fn(|kind| end[kind] - start[kind]);
            // 266 blocks of data and 4 of the journal. Its mark is one more whenever the commits pause.
            assert!((270..=274).contains(&(written >> 12)), "{written} bytes");
            (read, flushes, after["commits"] - before["commits"])
        })
    };
    assert_eq!([cost(false), cost(true)], [(0, 4, 4); 2]);
}

#[test]
fn snapshots_are_read_only_and_keep_permissions_and_names_are_checked() {
    simulate_shape(Shape::FOUR_MDTS, 1, async |world| {
        let host = world.host().await;
        let other = world.host().await;
        let client = &host.client;
        let names = host.client.namespace();
        let cluster = host.client.cluster();
        let directory = host.place(Fid::ROOT, "d", 1, 4).await;
        host.put_small("d/small", b"old").await;
        host.overwrite("d/large", &noise(1, MIB), 0).await;
        let chmod = async |fid, mode| {
            let mut set = SetAttr::default();
            set.mode = Some(mode);
            names.set_attr(fid, set, None).await.map(drop)
        };
        let small_fid = client.metadata("d/small").await.unwrap().fid;
        chmod(small_fid, 0o600).await.unwrap();
        assert_eq!(other.client.metadata(".snapshots/s").await.err(), Some(Error::NotFound));
        host.take("s").await;
        chmod(small_fid, 0o644).await.unwrap();
        host.put_small("d/small", b"new").await;

        for name in ["", ".", "..", "a/b", &"n".repeat(256)] {
            assert!(matches!(cluster.take_snapshot(name.as_bytes()).await, Err(Error::Invalid(_))), "{name}");
        }
        assert_eq!(cluster.take_snapshot(b"s").await, Err(Error::Exists));
        assert_eq!(cluster.delete_snapshot(b"t").await, Err(Error::NotFound));
        assert_eq!(client.read_dir("/").await.unwrap().len(), 1);
        assert_eq!(client.create_dir(".snapshots").await.err(), Some(Error::Exists));
        assert_eq!(client.metadata(".snapshots/s/.snapshots").await.err(), Some(Error::NotFound));
        assert_eq!(client.metadata(".snapshots/s/d/../../..").await.unwrap().fid, Fid::ROOT);

        let old = other.client.metadata(".snapshots/s/d/small").await.unwrap();
        assert!(old.fid != small_fid && old.fid.live() == small_fid);
        assert_eq!(names.hard_links(old.fid, None).await.unwrap()[0].path, b".snapshots/s/d/small");
        let stranger = client.namespace_for(Credentials { uid: 7, gid: 7, groups: Vec::new() });
        assert!(stranger.open(small_fid, &OpenOptions::new()).await.is_ok());
        assert_eq!(stranger.open(old.fid, &OpenOptions::new()).await.err(), Some(Error::Access));
        let refusals = [
            client.open(".snapshots/s/d/small", &OpenOptions::new().write(true)).await.map(drop),
            client
                .open(".snapshots/s/d/large", &OpenOptions::new().write(true).truncate(true))
                .await
                .map(drop),
            client.open(".snapshots/s/d/new", &small()).await.map(drop),
            client.create_dir(".snapshots/t").await.map(drop),
            client.remove_dir(".snapshots/s").await,
            client.remove_dir(".snapshots").await,
            client.remove_file(".snapshots/s/d/small").await,
            client.rename(".snapshots/s/d/small", "x").await,
            client.rename("d", ".snapshots").await,
            client.rename(".snapshots", "x").await,
            names.link(old.fid, directory, b"x").await.map(drop),
            names.make(Fid::SNAPSHOTS, b"x", 0o777, Node::Fifo).await.map(drop),
            names.set_xattr(old.fid, b"user.a", b"", XattrMode::Any).await,
            names.access(old.fid, 2).await.map(drop),
            chmod(old.fid, 0o777).await,
        ];
        assert!(refusals.iter().all(|refusal| *refusal == Err(Error::ReadOnly)), "{refusals:?}");

        let mut files = Vec::new();
        for name in ["small", "large"] {
            files.push(
                other.client.open(format!(".snapshots/s/d/{name}"), &OpenOptions::new()).await.unwrap(),
            );
            assert_eq!(files[files.len() - 1].read_at(&mut [0; 3], 0).await, Ok(3));
        }
        // A client that does not hear of the deletion is refused by the OST.
        world.isolate(&other, &[0]);
        sleep(SECOND).await;
        host.delete("s").await;
        host.overwrite("d/large", &noise(2, MIB), 0).await;
        host.take("s").await;
        let mut buffer = other.client.register(vec![0; 9]).unwrap();
        assert_eq!(files[1].read_into(&mut buffer, 0..9, 0).await, Err(Error::Stale));
        assert_eq!(other.read(".snapshots/s/d/small").await.unwrap(), b"new");
        world.isolate(&other, &[]);
        sleep(SECOND).await;
        for file in files {
            assert_eq!(
                (file.read_at(&mut [0; 3], 0).await, file.metadata().await),
                (Err(Error::Stale), Err(Error::Stale))
            );
        }
        host.assert_nothing_leaks().await;
    });
}

#[test]
fn deleting_a_snapshot_makes_room_on_a_full_cluster_at_once() {
    simulate(1, async |world| {
        let host = world.host().await;
        let block = noise(1, MIB);
        let file = host.on_first_ost("f").await;
        let mut count = 0;
        while file.write_at(&block, (count * MIB) as u64).await.and(file.sync().await).is_ok() {
            count += 1;
        }
        drop(file);
        let names = host.client.namespace();
        let mut made = Vec::new();
        for batch in 0.. {
            let files: Vec<_> =
                (0..256).map(|number| (format!("{batch}.{number}{}", "n".repeat(200)), b"")).collect();
            let outcomes = names.create_many(Fid::ROOT, 0o644, &files).await.unwrap();
            made.extend(
                files.into_iter().zip(&outcomes).filter(|(_, made)| made.is_ok()).map(|((name, _), _)| name),
            );
            if outcomes.contains(&Err(Error::NoSpace)) {
                break;
            }
        }
        host.take("s").await;
        host.client.remove_file("f").await.unwrap();
        sleep(5 * SECOND).await;
        let health = host.health(OSTS[0]).await;
        assert_eq!(health.counters["snapshot_bytes"], health.used_bytes);
        assert!(host.client.cluster().retained().await.0.values().sum::<u64>() > health.used_bytes);
        // Deleting takes rows too, and is refused before there is no room to prune in.
        assert!(names.unlink_many(Fid::ROOT, &made).await.unwrap().contains(&Err(Error::NoSpace)));
        assert_eq!(
            host.read(".snapshots/s/f").await.map(|data| data.starts_with(&block.repeat(count))),
            Ok(true)
        );
        host.delete("s").await;
        sleep(5 * SECOND).await;
        host.empty("").await;

        // A writer never waits for the background to get to it.
        let file = host.on_first_ost("g").await;
        for round in 0..4 {
            file.write_at(&block.repeat(count / 2 - 1), 0).await.and(file.sync().await).unwrap();
            if round > 0 {
                host.delete("s").await;
            }
            host.take("s").await;
        }
        drop(file);
        host.assert_nothing_leaks().await;
    });
}

#[test]
fn a_returning_and_a_new_replica_get_the_snapshots_and_scrub_repairs_them() {
    simulate_shape(Shape::TRIPLE, 1, async |world| {
        let host = world.host().await;
        let mut data = noise(0, 3 * MIB / 2);
        let mut kept = Vec::new();
        host.overwrite("f", &data, 0).await;
        host.overwrite("gone", &data, 0).await;
        host.until_in_sync().await;
        let away = world.find(OSTS[0], 1).0;
        for number in 0..6 {
            kept.push((host.take(&number.to_string()).await, host.picture("").await));
            let at = world.below(MIB);
            let piece = noise(number, 1 + world.below(MIB / 2));
            host.overwrite("f", &piece, at).await;
            data[at..][..piece.len()].copy_from_slice(&piece);
            host.put_small("small", &piece[..1]).await;
            match number {
                1 => world.cut_power(away),
                2 => host.client.remove_file("gone").await.unwrap(),
                3 => host.delete(kept.remove(1).0.rsplit('/').next().unwrap()).await,
                _ => {}
            }
        }
        world.start(away);
        host.until_in_sync().await;
        for (target, replica) in [(OSTS[0], 2), (MDT, 0), (MDT, 1), (MDT, 2), (Target::Mgt, 0)] {
            world.replace(target, replica).await;
            host.until_in_sync().await;
        }
        host.client.remove_file("f").await.unwrap();
        sleep(SECOND).await;
        for survivor in [1, 2, 0] {
            world.rot(OSTS[0], survivor, 4);
            let findings = host.scrub().await;
            assert!(findings.repaired_bytes > 0 && findings.lost.is_empty(), "{findings:?}");
            let others: Vec<_> = (0..3)
                .filter(|replica| *replica != survivor)
                .map(|replica| world.find(OSTS[0], replica).0)
                .collect();
            others.iter().for_each(|server| world.kill(*server));
            for (root, picture) in &kept {
                assert!(host.picture(root).await == *picture, "{root} on replica {survivor}");
            }
            others.iter().for_each(|server| world.start(*server));
            host.until_in_sync().await;
        }
        (0..3).for_each(|replica| world.rot(OSTS[0], replica, 1));
        let lost = host.scrub().await.lost;
        assert!(!lost.is_empty() && lost.iter().all(|file| file.is_read_only()), "{lost:?}");
        assert!(matches!(host.read(".snapshots/0/f").await, Err(Error::Corrupt(_))));
        host.assert_nothing_leaks().await;
    });
}

#[test]
fn the_schedule_outlasts_failovers_and_spares_what_was_made_by_hand() {
    simulate_shape(Shape::TRIPLE, 1, async |world| {
        let host = world.host().await;
        let retention = Retention { every: 10 * SECOND, last: 3, hourly: 0, daily: 0, weekly: 0 };
        let order = async |retention| Order::Retention(retention).give(&host.client).await;
        for wrong in [
            Retention { last: 0, ..retention },
            Retention { every: SECOND / 2, ..retention },
            Retention { daily: u32::MAX, ..retention },
        ] {
            assert!(matches!(order(Some(wrong)).await, Err(Error::Invalid(_))));
        }
        host.take("auto-mine").await;
        order(Some(retention)).await.unwrap();
        for server in 0..3 {
            let before = host.snapshots().await;
            world.cut_power(server);
            sleep(45 * SECOND).await;
            world.start(server);
            sleep(3 * SECOND).await;
            let now = host.snapshots().await;
            assert!(
                now.len() == 4 && now[0] == "auto-mine" && !before.contains(&now[1]),
                "{before:?}, then {now:?}"
            );
        }
        // One that fails is tried again within its period.
        let down: Vec<_> = (0..3)
            .map(|replica| world.find(OSTS[0], replica).0)
            .inspect(|server| world.kill(*server))
            .collect();
        sleep(30 * SECOND).await;
        let before = host.snapshots().await;
        order(Some(Retention { every: 1000 * SECOND, ..retention })).await.unwrap();
        sleep(1010 * SECOND).await;
        down.into_iter().for_each(|server| world.start(server));
        sleep(90 * SECOND).await;
        assert_ne!(host.snapshots().await, before);
        order(None).await.unwrap();
        let last = host.snapshots().await;
        sleep(60 * SECOND).await;
        assert_eq!(host.snapshots().await, last);
    });
}

#[test]
fn a_snapshot_that_a_target_cannot_join_is_refused_and_holds_up_nobody() {
    simulate(1, async |world| {
        let host = world.host().await;
        let away = world.find(OSTS[2], 0).0;
        host.overwrite("f", b"first", 0).await;
        world.kill(away);
        let write = async {
            sleep(SECOND).await;
            let began = Instant::now();
            host.overwrite("f", b"later", 0).await;
            assert!(began.elapsed() < SECOND);
        };
        let (refusal, ()) = tokio::join!(biased; host.client.cluster().take_snapshot(b"s"), write);
        assert_eq!(refusal, Err(Error::invalid("no snapshot was taken, since OST0002 is not ready")));
        assert!(host.snapshots().await.is_empty());
        world.start(away);
        assert_eq!(host.read(&(host.take("s").await + "/f")).await.unwrap(), b"later");
        host.assert_nothing_leaks().await;
    });
}

#[test]
fn all_snapshots_up_to_the_limit_keep_their_own_data() {
    simulate_on_disks(128 << 20, 1, async |world| {
        let host = world.host().await;
        let file = host.on_first_ost("log").await;
        let mut data = Vec::new();
        for number in 0..MAX_SNAPSHOTS {
            file.append(&number.to_le_bytes()).await.and(file.sync().await).unwrap();
            data.extend(number.to_le_bytes());
            host.put_small("small", &number.to_le_bytes()).await;
            host.take(&number.to_string()).await;
        }
        let refusal = host.client.cluster().take_snapshot(b"more").await.unwrap_err();
        assert!(refusal.to_string().contains("4096 snapshots, which is the limit"));
        for number in (0..MAX_SNAPSHOTS).step_by(273) {
            assert!(
                host.read(&format!(".snapshots/{number}/log")).await.unwrap() == data[..8 * (number + 1)]
            );
            assert_eq!(host.read(&format!(".snapshots/{number}/small")).await.unwrap(), number.to_le_bytes());
        }
        drop(file);
        host.assert_nothing_leaks().await;
    });
}

#[test]
fn names_that_come_and_go_leave_nothing_under_an_older_snapshot() {
    simulate(1, async |world| {
        let host = world.host().await;
        host.take("old").await;
        let mut held = Vec::new();
        for round in 0..6 {
            host.put_small(&round.to_string(), b"data").await;
            host.take("new").await;
            host.client.remove_file(round.to_string()).await.unwrap();
            sleep(SECOND).await;
            host.delete("new").await;
            sleep(SECOND).await;
            held.push(host.count([MDT], "snapshot_bytes").await);
        }
        assert!(held[0] > 0 && held.iter().all(|bytes| *bytes == held[0]), "{held:?}");
    });
}
