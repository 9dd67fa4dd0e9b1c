//! Clients that are frozen or cut off for longer than their lease. Only a file that another has changed or locked fails.

use std::cell::Cell;
use std::time::Duration;

use futures_util::future::join_all;
use sheen_client::{AppendTurn, Error, Fid, File, Lock, LockMode, LockOwner, OpenOptions, SetAttr};
use sheen_proto::mds::LEASE_TIME;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::storms::{open_everywhere, rest};
use super::{Host, MDS, MDT, Shape, World, seeds, simulate, simulate_shape, small, writing};
use crate::noise;

const OWNER: LockOwner = LockOwner::Record(1);

/// What the sleeper is doing with a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Use {
    Reads,
    /// It has writes that it has not sent.
    Writes,
    Locks,
    /// It writes to a file that it has unlinked.
    Scratch,
}

/// What another client does with it meanwhile.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Visit {
    None,
    Read,
    /// It opens the file for writing, and writes nothing.
    Open,
    Write,
    Truncate,
    Lock,
}

struct Held {
    path: String,
    file: File,
    purpose: Use,
    /// What the file must hold in the end.
    data: Vec<u8>,
}

/// A client with files open in each way.
pub(super) struct Sleeper {
    host: Host,
    files: Vec<Held>,
}

fn exclusive() -> Lock {
    Lock::new(OWNER, LockMode::Exclusive)
}

impl Held {
    async fn visit(&mut self, host: &Host, visit: Visit) {
        if visit == Visit::None {
            return;
        }
        let options = OpenOptions::new().write(matches!(visit, Visit::Open | Visit::Write | Visit::Truncate));
        let file = host.client.open(&self.path, &options).await.unwrap();
        match visit {
            Visit::Write => file.write_at(b"later", 0).await.unwrap(),
            Visit::Truncate => file.set_len(3).await.unwrap(),
            Visit::Lock => file.lock(exclusive(), std::future::pending()).await.unwrap(),
            _ => drop(file.read_at(&mut [0; 9], 0).await.unwrap()),
        }
        file.close().await.unwrap();
        if matches!(visit, Visit::Write | Visit::Truncate) {
            self.data = host.read(&self.path).await.unwrap();
        }
    }

    /// Returns whether the file has been lost.
    async fn check(self, other: &Host, visit: Visit) -> bool {
        let Self { path, file, purpose, data } = self;
        let what = format!("{path}, which it {purpose:?}, after {visit:?}");
        let lost = matches!(
            (purpose, visit),
            (Use::Writes, Visit::Write | Visit::Truncate) | (Use::Locks, Visit::Lock)
        );
        let mut found = vec![0; data.len() + 1];
        let outcome = file.sync().await.and(file.read_at(&mut found, 0).await);
        if lost {
            assert_eq!(outcome, Err(Error::Evicted), "{what}");
        } else {
            assert!(outcome == Ok(data.len()) && found.starts_with(&data), "{what}: {outcome:?}");
        }
        if purpose == Use::Locks {
            let rival = other.client.open(&path, &OpenOptions::new()).await.unwrap();
            assert_eq!(rival.conflicting_lock(exclusive()).await.unwrap().is_none(), lost, "{what}");
        }
        assert_eq!(file.close().await.is_err(), lost && purpose == Use::Writes, "{what}");
        assert!(purpose == Use::Scratch || other.read(&path).await.unwrap() == data, "{what}");
        lost
    }
}

impl Sleeper {
    pub(super) async fn new(world: &World, maker: &Host) -> Self {
        let host = world.host().await;
        let mut files = Vec::new();
        let home = format!("sleeper{}", host.id);
        maker.client.create_dir(&home).await.unwrap();
        for number in 0..8 {
            let purpose = [Use::Reads, Use::Writes, Use::Writes, Use::Locks, Use::Scratch][world.below(5)];
            let path = format!("{home}/{number}");
            let data = noise(number, [100, 150_000][world.below(2)]);
            maker.put_small(&path, &data).await;
            let options = OpenOptions::new().write(matches!(purpose, Use::Writes | Use::Scratch));
            let file = host.client.open(&path, &options).await.unwrap();
            file.read_at(&mut [0; 9], 0).await.unwrap();
            match purpose {
                Use::Locks => file.lock(exclusive(), async {}).await.unwrap(),
                Use::Scratch => host.client.remove_file(&path).await.unwrap(),
                Use::Reads | Use::Writes => {}
            }
            files.push(Held { path, file, purpose, data });
        }
        sleep(Duration::from_millis(200)).await;
        Self { host, files }
    }

    /// Buffers writes, stops for `length` while `other` visits its files, and checks each. Returns how many were lost.
    pub(super) async fn pause(mut self, world: &World, other: &Host, length: Duration) -> usize {
        for Held { file, data, .. } in self.files.iter_mut().filter(|held| held.file.is_writable()) {
            let more = noise(world.env.random(), 1 + world.below(3000));
            file.write_at(&more, data.len() as u64).await.and(file.write_at(b"early", 0).await).unwrap();
            data.extend(more);
            data[..5].copy_from_slice(b"early");
        }
        // An injected fault may hold the visits up, and the pause then lasts longer.
        let end = Instant::now() + length;
        let visited = Cell::new(false);
        let freeze = async {
            while !visited.get() || Instant::now() < end {
                self.host.process.freeze(Duration::from_secs(2));
                sleep(Duration::from_secs(1)).await;
            }
        };
        let all =
            [Visit::None, Visit::None, Visit::Read, Visit::Open, Visit::Write, Visit::Truncate, Visit::Lock];
        let visit = async |held: &mut Held| {
            let visit = if held.purpose == Use::Scratch { Visit::None } else { all[world.below(all.len())] };
            sleep_until(end - length.mul_f32(world.env.random())).await;
            held.visit(other, visit).await;
            visit
        };
        // The sleeper's own calls are the first to arrive when it wakes.
        let paths: Vec<_> =
            self.files.iter().map(|held| (held.purpose == Use::Writes).then(|| held.path.clone())).collect();
        let own_sizes: Vec<_> = self.files.iter().map(|held| held.data.len() as u64).collect();
        let look = async |path: Option<String>| {
            let client = &self.host.client;
            let path = path?;
            sleep(Duration::from_secs(1)).await;
            if world.below(2) == 0 {
                return Some(client.metadata(path).await.unwrap().size);
            }
            let file = client.open(path, &OpenOptions::new()).await.ok()?;
            Some(file.metadata().await.unwrap().size)
        };
        let visits = async {
            let visits = join_all(self.files.iter_mut().map(visit)).await;
            visited.set(true);
            visits
        };
        let ((), visits, sizes) = tokio::join!(biased; freeze, visits, join_all(paths.into_iter().map(look)));
        for ((held, own), size) in self.files.iter().zip(own_sizes).zip(sizes) {
            assert!(
                size.is_none_or(|size| size == own || size == held.data.len() as u64),
                "{} has {size:?} bytes",
                held.path
            );
        }
        sleep(Duration::from_millis(1000 + world.env.below(2) * 500)).await;
        let checks = self.files.into_iter().zip(visits).map(|(held, visit)| held.check(other, visit));
        let lost = join_all(checks).await.into_iter().filter(|lost| *lost).count();
        self.host.client.shutdown().await.unwrap();
        lost
    }
}

#[test]
fn a_frozen_client_loses_only_the_files_that_another_has_changed_or_locked() {
    let mut lost = 0;
    for seed in seeds("0..20") {
        simulate_shape(Shape { drift: true, ..Shape::PLAIN }, seed, async |world| {
            let other = world.host().await;
            let sleeper = Sleeper::new(world, &other).await;
            let length = Duration::from_secs(15 + world.env.below([1, 60, 286][world.below(3)]));
            let restarts = async {
                for _ in 0..world.below(4) {
                    rest(world, 1000 + u64::try_from(length.as_millis()).unwrap() / 2).await;
                    world.cut_power(MDS);
                    world.start(MDS);
                }
            };
            lost += tokio::join!(biased; sleeper.pause(world, &other, length), restarts).0;
            other.assert_nothing_leaks().await;
        });
    }
    assert!(lost > 0 || seeds("0..20").count() < 20);
}

#[test]
fn a_snapshot_outlasts_a_restart_of_the_mds_that_waits_for_a_frozen_client() {
    simulate(1, async |world| {
        let sleeper = world.host().await;
        let other = world.host().await;
        sleeper.client.create_dir("d").await.unwrap();
        sleeper.process.freeze(Duration::from_secs(60));
        world.kill(MDS);
        let restart = async {
            sleep(Duration::from_secs(8)).await;
            world.start(MDS);
        };
        tokio::join!(biased; other.take("s"), restart);
        assert_eq!(other.snapshots().await, ["s"]);
    });
}

#[test]
fn calls_that_are_under_way_when_a_client_is_cut_off_end_once_it_is_back() {
    for seed in seeds("0..20") {
        simulate(seed, async |world| {
            let host = world.host().await;
            let other = world.host().await;
            let done = Cell::new(false);
            let work = async |number: u64| {
                let path = number.to_string();
                let options = [small(), writing()][world.below(2)].clone();
                let mut data = Vec::new();
                let mut file = host.client.open(&path, &options).await.unwrap();
                while !done.get() {
                    let more = noise(world.env.random(), 1 + world.below([300, 9000][world.below(2)]));
                    match world.below(9) {
                        0 => host
                            .client
                            .rename(&path, "moved".to_owned() + &path)
                            .await
                            .and(host.client.rename("moved".to_owned() + &path, &path).await),
                        1 => file.lock(exclusive(), async {}).await.and(file.unlock(OWNER).await),
                        2 => {
                            file.set_len(data.len() as u64 / 2).await.map(|()| data.truncate(data.len() / 2))
                        }
                        3 => file.sync().await,
                        4 => {
                            let next = host.client.open(&path, &options).await.unwrap();
                            std::mem::replace(&mut file, next).close().await
                        }
                        5 => file.append(&more).await.map(|_| data.extend(more)),
                        _ => file.write_at(&more, data.len() as u64).await.map(|()| data.extend(more)),
                    }
                    .unwrap_or_else(|error| panic!("seed {seed}: {error}"));
                    rest(world, 20).await;
                }
                file.close().await.unwrap();
                assert!(other.read(&path).await.unwrap() == data, "seed {seed}");
            };
            let outages = async {
                for round in 0..2 {
                    rest(world, 300).await;
                    world.partition(&[host.id], world.all());
                    // It watches the root, so it is in the way.
                    other.client.create_dir(format!("unrelated{round}")).await.unwrap();
                    rest(world, 80_000).await;
                    world.network.heal();
                }
                sleep(LEASE_TIME / 4).await;
                done.set(true);
            };
            tokio::join!(biased; join_all((0..4).map(work)), outages);
            assert!(other.health(MDT).await.counters["evictions"] > 0 || seed > 0);
            other.assert_nothing_leaks().await;
        });
    }
}

#[test]
fn writers_of_one_file_all_go_on_after_a_pause_unless_a_write_was_unfinished() {
    simulate(1, async |world| {
        let hosts = [world.host().await, world.host().await, world.host().await];
        let files = open_everywhere(&hosts, "f", 0, 1).await;
        let mut set = SetAttr::default();
        set.relaxed = Some(true);
        hosts[0].client.namespace().set_attr(files[0].fid(), set, None).await.unwrap();
        for file in &files {
            sleep(Duration::from_secs(3)).await;
            file.write_at(b"...", 0).await.and(file.sync().await).unwrap();
        }
        sleep(Duration::from_millis(50)).await;
        files[2].write_at(b"old", 0).await.unwrap();
        hosts[1..].iter().for_each(|host| host.process.freeze(3 * LEASE_TIME));
        sleep(2 * LEASE_TIME).await;
        files[0].write_at(b"new", 0).await.and(files[0].sync().await).unwrap();
        assert_eq!(files[1].write_at(b"er", 3).await.and(files[1].sync().await), Ok(()));
        assert_eq!(files[2].sync().await, Err(Error::Evicted));
        assert_eq!(hosts[0].read("f").await.unwrap(), b"newer");
    });
}

#[test]
fn a_writer_whose_close_comes_late_costs_a_frozen_one_its_file_only_by_a_change() {
    for changes in [false, true] {
        simulate(1, async |world| {
            let hosts = [world.host().await, world.host().await];
            let earlier = hosts[0].client.open("f", &writing()).await.unwrap();
            let mut set = SetAttr::default();
            set.relaxed = Some(true);
            hosts[0].client.namespace().set_attr(earlier.fid(), set, None).await.unwrap();
            earlier.write_at(b"first", 0).await.and(earlier.sync().await).unwrap();
            let job = hosts[1].client.open("f", &writing()).await.unwrap();
            job.write_at(b"job", 0).await.unwrap();
            hosts[1].process.freeze(3 * LEASE_TIME);
            if changes {
                earlier.write_at(b"later", 0).await.unwrap();
            }
            earlier.close().await.unwrap();
            sleep(3 * LEASE_TIME).await;
            assert_eq!(job.sync().await.is_err(), changes);
            assert_eq!(hosts[0].read("f").await.unwrap(), if changes { b"later" } else { b"jobst" });
        });
    }
}

#[test]
fn a_lost_lock_takes_the_shared_files_that_it_may_guard_with_it() {
    for (seed, taken) in [(1, true), (2, true), (3, false)] {
        simulate_shape(Shape::FOUR_MDTS, seed, async |world| {
            let hosts = [world.host().await, world.host().await];
            hosts[0].place(Fid::ROOT, "locks", u16::from(seed > 1), 1).await;
            let guards = open_everywhere(&hosts, "locks/guard", 0, 1).await;
            let logs = open_everywhere(&hosts, "log", 0, 1).await;
            guards[1].lock(exclusive(), async {}).await.unwrap();
            hosts[1].process.freeze(3 * LEASE_TIME);
            sleep(2 * LEASE_TIME).await;
            if taken {
                guards[0].lock(exclusive(), async {}).await.unwrap();
            }
            logs[0].write_at(b"later", 0).await.unwrap();
            assert_eq!(logs[1].write_at(b"stale", 0).await.is_err(), taken);
            assert_eq!(hosts[0].read("log").await.unwrap(), if taken { b"later" } else { b"stale" });
        });
    }
}

#[test]
fn a_pause_between_the_parts_of_an_append_splits_it_only_with_an_error() {
    for between in ["", "other"] {
        simulate(1, async |world| {
            let hosts = [world.host().await, world.host().await];
            let logs = open_everywhere(&hosts, "log", 0, 1).await;
            let mut turn = AppendTurn::default();
            logs[1].append_part(&mut turn, b"first ").await.unwrap();
            hosts[1].process.freeze(3 * LEASE_TIME);
            sleep(2 * LEASE_TIME).await;
            logs[0].append(between.as_bytes()).await.unwrap();
            assert_eq!(logs[1].append_part(&mut turn, b"half").await.is_ok(), between.is_empty());
            let end = if between.is_empty() { "half" } else { between };
            assert_eq!(hosts[0].read("log").await.unwrap(), format!("first {end}").as_bytes());
        });
    }
}

#[test]
fn an_idle_buffer_is_durable_within_20_ms() {
    simulate(1, async |world| {
        let host = world.host().await;
        let other = world.host().await;
        let data = noise(1, 1_500_000);
        let files = [("small", small(), 100), ("large", writing(), data.len())];
        let mut open = Vec::new();
        for (path, options, _) in &files {
            open.push(host.client.open(path, options).await.unwrap());
        }
        for (file, (.., len)) in open.iter().zip(&files) {
            file.write_at(&data[..*len], 0).await.unwrap();
        }
        sleep(Duration::from_millis(20)).await;
        // What has been sent by now still has to be committed.
        host.process.freeze(Duration::from_secs(3600));
        for (path, _, len) in files {
            let found = timeout(2 * LEASE_TIME, other.read(path)).await.unwrap().unwrap();
            assert!(found == data[..len], "{path} has {} bytes", found.len());
        }
    });
}
