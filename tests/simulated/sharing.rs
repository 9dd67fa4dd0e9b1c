//! Several clients in one file: relaxed writes, and locks.

use std::cell::Cell;
use std::future::pending;
use std::time::Duration;

use futures_util::future::join_all;
use sheen_client::admin::ClientAdmin;
use sheen_client::gateway::{FileExt, PagesExt};
use sheen_client::{Error, File, Lock, LockMode, LockOwner, SetAttr};
use sheen_lnet::Lane;
use sheen_proto::mds::LEASE_TIME;
use tokio::time::{Instant, sleep};

use super::model::misbehave;
use super::{Host, MDS, OSTS, seeds, simulate, simulate_on_disks, writing};
use crate::noise;

const OWNER: LockOwner = LockOwner::Record(1);

fn exclusive() -> Lock {
    Lock::new(OWNER, LockMode::Exclusive)
}

async fn relax(host: &Host, path: &str, relaxed: bool) {
    let mut set = SetAttr::default();
    set.relaxed = Some(relaxed);
    host.client.namespace().set_attr(host.client.metadata(path).await.unwrap().fid, set, None).await.unwrap();
}

async fn open_all(hosts: &[Host]) -> Vec<File> {
    let mut files = Vec::new();
    for host in hosts {
        files.push(host.client.open("f", &writing()).await.unwrap());
    }
    files
}

#[test]
fn interleaved_relaxed_writes_keep_every_byte_and_travel_together() {
    for seed in 0..8 {
        // The smallest OST would grant three writers too little space to buffer in.
        simulate_on_disks(128 << 20, seed, async |world| {
            let hosts = [world.host().await, world.host().await, world.host().await];
            relax(&hosts[0], "/", true).await;
            let files = open_all(&hosts).await;
            let record = [47_008, 4096, 1001, 300_000][world.below(4)];
            // The first to open lost its lease to the second, and asks for another after a pause.
            sleep(Duration::from_millis(50)).await;
            let data = noise(seed, 3 << 20);
            let done = Cell::new(seed < 4);
            let write = async |(rank, file): (usize, &File)| {
                for (at, record) in (0..).step_by(record).zip(data.chunks(record)).skip(rank).step_by(3) {
                    file.write_at(record, at).await.unwrap();
                }
                file.sync().await.unwrap();
            };
            let work = async {
                join_all(files.iter().enumerate().map(write)).await;
                done.set(true);
            };
            tokio::join!(biased; work, misbehave(world, &done));
            assert!(hosts[0].read("f").await.unwrap() == data, "seed {seed}");
            if seed < 4 {
                let writes = join_all(OSTS.map(|ost| hosts[0].health(ost))).await;
                let commits: u64 = writes.iter().map(|health| health.counters["commits"]).sum();
                assert!(commits < 40, "seed {seed}: {commits}");
            }
        });
    }
}

#[test]
fn a_relaxed_write_shows_to_its_writer_at_once_and_to_others_when_the_mark_goes() {
    simulate(1, async |world| {
        let hosts = [world.host().await, world.host().await];
        relax(&hosts[0], "/", true).await;
        let files = open_all(&hosts).await;
        files[1].write_at(b"buffered", 0).await.unwrap();
        assert_eq!(
            [files[1].metadata().await.unwrap().size, files[0].metadata().await.unwrap().size],
            [8, 0]
        );
        relax(&hosts[0], "f", false).await;
        files[1].write_at(b" and not", 8).await.unwrap();
        assert_eq!(hosts[0].read("f").await.unwrap(), b"buffered and not");
    });
}

#[test]
fn a_relaxed_writer_that_was_cut_off_overwrites_nothing_afterwards() {
    simulate(1, async |world| {
        let hosts = [world.host().await, world.host().await];
        relax(&hosts[0], "/", true).await;
        let files = open_all(&hosts).await;
        files[1].write_at(b"old", 0).await.unwrap();
        world.isolate(&hosts[1], &[0, 1, 2, 3]);
        sleep(LEASE_TIME + Duration::from_secs(3)).await;
        files[0].write_at(b"new", 0).await.unwrap();
        files[0].sync().await.unwrap();
        world.isolate(&hosts[1], &[]);
        assert_eq!(files[1].sync().await, Err(Error::Evicted));
        assert_eq!(hosts[0].read("f").await.unwrap(), b"new");
    });
}

#[test]
fn a_late_close_leaves_the_lock_that_its_owner_took_through_a_newer_handle() {
    simulate(1, async |world| {
        let hosts = [world.host().await, world.host().await];
        let mut files = open_all(&hosts).await;
        let newer = open_all(&hosts[..1]).await.remove(0);
        for file in [&files[0], &newer] {
            file.lock(exclusive(), async {}).await.unwrap();
        }
        files.remove(0).close().await.unwrap();
        assert_eq!(files[0].lock(exclusive(), async {}).await, Err(Error::WouldBlock));
        newer.close().await.unwrap();
        assert_eq!(files[0].lock(exclusive(), async {}).await, Ok(()));
    });
}

#[test]
fn a_late_close_frees_the_bytes_that_no_newer_handle_has_locked() {
    simulate(1, async |world| {
        let hosts = [world.host().await, world.host().await];
        let mut files = open_all(&hosts).await;
        let newer = open_all(&hosts[..1]).await.remove(0);
        let bytes = |first, last| {
            let mut lock = exclusive();
            lock.first = first;
            lock.last = last;
            lock
        };
        files[0].lock(bytes(5, 99), async {}).await.unwrap();
        newer.lock(bytes(0, 9), async {}).await.unwrap();
        files.remove(0).close().await.unwrap();
        assert_eq!(files[0].lock(bytes(9, 9), async {}).await, Err(Error::WouldBlock));
        assert_eq!(files[0].lock(bytes(10, 99), async {}).await, Ok(()));
    });
}

#[test]
fn a_gateways_shared_writes_go_on_while_the_mds_is_away() {
    simulate(1, async |world| {
        let hosts = [world.host().await, world.host().await];
        let files = open_all(&hosts).await;
        let write = async || {
            files[0].drop_privileges(|| Some(Default::default())).await.unwrap();
            files[0].write_at(b"x", 0).await.unwrap();
        };
        write().await;
        sleep(Duration::from_millis(1)).await;
        write().await;
        world.isolate(&hosts[0], &[MDS]);
        for _ in 0..40 {
            sleep(Duration::from_millis(100)).await;
            tokio::time::timeout(Duration::from_secs(1), write()).await.unwrap();
        }
    });
}

#[test]
fn mapped_pages_never_extend_a_file() {
    simulate(1, async |world| {
        let hosts = [world.host().await, world.host().await];
        let files = open_all(&hosts).await;
        files[0].set_len(3).await.unwrap();
        for offset in [0, 4096] {
            files[1].write_pages(&[7; 4096], offset).await.unwrap();
        }
        assert_eq!(hosts[0].read("f").await.unwrap(), [7; 3]);
    });
}

#[test]
fn a_late_copy_of_an_unlock_frees_no_lock_that_has_been_reclaimed() {
    simulate(1, async |world| {
        let owner = LockOwner::Record(1);
        let lock = Lock::new(owner, LockMode::Exclusive);
        let host = world.host().await;
        let file = host.client.open("f", &writing()).await.unwrap();
        file.lock(lock, async {}).await.unwrap();
        let sessions = sheen_proto::mds::Sessions { after: None };
        let session =
            world.node(99).cluster.call(super::MDT, Lane::Normal, &sessions).await.unwrap()[0].session;
        world.kill(MDS);
        world.start(MDS);
        let other = world.host().await;
        let rival = other.client.open("f", &writing()).await.unwrap();

        let id = sheen_proto::RequestId { session, number: 1, floor: 0 };
        let unlock = Lock::new(owner, LockMode::Unlocked);
        let late = sheen_proto::mds::SetLock { id, fid: file.fid(), lock: unlock, waits: false };
        let refusal = host.client.cluster().call(super::MDT, Lane::Normal, &late).await.unwrap_err();
        assert!(refusal.to_string().contains("answered before the MDS restarted"), "{refusal}");
        assert_eq!(rival.lock(lock, async {}).await, Err(Error::WouldBlock));
    });
}

#[test]
fn a_lock_guards_a_counter_through_crashes_of_every_server() {
    for seed in seeds("0..40") {
        simulate(seed, async |world| {
            let hosts = [world.host().await, world.host().await, world.host().await];
            relax(&hosts[0], "/", seed % 2 == 0).await;
            let files = open_all(&hosts).await;
            let done = Cell::new(false);
            let count = async |file: &File| {
                for _ in 0..30 {
                    let mut counter = [0];
                    file.lock(exclusive(), pending()).await.unwrap();
                    file.read_at(&mut counter, 0).await.unwrap();
                    sleep(Duration::from_millis(world.env.below(60))).await;
                    file.write_at(&[counter[0] + 1], 0).await.unwrap();
                    file.unlock(OWNER).await.unwrap();
                }
            };
            let work = async {
                join_all(files.iter().map(count)).await;
                done.set(true);
            };
            tokio::join!(biased; work, misbehave(world, &done));
            assert_eq!(hosts[0].read("f").await.unwrap(), [90], "seed {seed}");
            drop(files);
            hosts[0].assert_nothing_leaks().await;
        });
    }
}

#[test]
fn a_lock_passes_on_at_once_when_freed_and_within_a_lease_when_its_holder_is_lost() {
    simulate(1, async |world| {
        let hosts = [world.host().await, world.host().await];
        let files = open_all(&hosts).await;
        files[0].lock(exclusive(), async {}).await.unwrap();
        assert_eq!(files[1].lock(exclusive(), sleep(Duration::from_secs(99))).await, Err(Error::WouldBlock));

        let began = Instant::now();
        let free = async {
            sleep(Duration::from_millis(10)).await;
            files[0].unlock(OWNER).await
        };
        assert_eq!(tokio::join!(files[1].lock(exclusive(), pending()), free), (Ok(()), Ok(())));
        assert!(began.elapsed() < Duration::from_millis(50), "{:?}", began.elapsed());

        world.isolate(&hosts[1], &[MDS]);
        files[0].lock(exclusive(), sleep(LEASE_TIME + Duration::from_secs(1))).await.unwrap();
        world.isolate(&hosts[1], &[]);
        assert_eq!(files[1].write_at(b"under a lock that is gone", 0).await, Err(Error::Evicted));
    });
}

#[test]
fn a_hole_may_span_any_number_of_chunks() {
    simulate(1, async |world| {
        use sheen_client::Seek;
        let host = world.host().await;
        let mib = 1 << 20;
        let file = host.client.open("f", &writing()).await.unwrap();
        for number in 0..1000 {
            file.write_at(b"x", number * mib).await.unwrap();
        }
        file.punch_hole(1..999 * mib).await.unwrap();
        assert_eq!(file.seek(4096, Seek::Data).await, Ok(Some(999 * mib)));
        assert_eq!(file.metadata().await.map(|attr| (attr.size, attr.allocated)), Ok((999 * mib + 1, 8192)));
        assert_eq!(file.grow(1 << 63).await, Err(Error::TooLarge));
        file.grow((1 << 63) - 1).await.unwrap();
        assert_eq!(file.seek(1000 * mib, Seek::Data).await, Ok(None));
        assert_eq!(file.append(b"x").await, Err(Error::TooLarge));
    });
}

#[test]
fn writes_in_any_order_travel_together_and_the_highest_sets_the_size() {
    simulate_on_disks(128 << 20, 1, async |world| {
        let hosts = [world.host().await, world.host().await];
        let data = noise(1, 40_000);
        let file = hosts[0].client.open("f", &writing()).await.unwrap();
        file.write_at(&data[..10_000], 0).await.unwrap();
        for start in (10_000..40_000).step_by(10_000).rev() {
            file.write_at(&data[start..][..10_000], start as u64).await.unwrap();
        }
        let commits = async || {
            let healths = join_all(OSTS.map(|ost| hosts[0].health(ost))).await;
            healths.iter().map(|health| health.counters["commits"]).sum::<u64>()
        };
        assert_eq!(commits().await, 0);
        assert!(hosts[1].read("f").await.unwrap() == data);
        assert_eq!(commits().await, 1);
    });
}
