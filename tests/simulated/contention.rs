//! A writer keeps its pace beside another client that only reads now and then, or that keeps truncating.

use std::cell::Cell;
use std::time::Duration;

use sheen_client::{File, OpenOptions, SetAttr};
use tokio::time::{Instant, sleep};

use super::storms::{open_everywhere, rest};
use super::{MDT, OSTS, simulate, simulate_on_disks, small};

const LINE: [u8; 100] = [b'x'; 100];

async fn read_all(file: &File) -> usize {
    let mut data = vec![0; 1 << 20];
    let len = file.read_at(&mut data, 0).await.unwrap();
    assert!(data[..len].iter().all(|byte| *byte == LINE[0]));
    len
}

#[test]
fn a_log_is_written_behind_beside_an_idle_reader_who_sees_every_line() {
    // The smallest OST would grant too little space to buffer in.
    simulate_on_disks(128 << 20, 1, async |world| {
        let [writer, reader] = [world.host().await, world.host().await];
        writer.put_small("log", b"").await;
        let follower = reader.client.open("log", &OpenOptions::new()).await.unwrap();
        let log = writer.client.open("log", &small()).await.unwrap();
        let commits = async || writer.count(OSTS.into_iter().chain([MDT]), "commits").await;
        let before = commits().await;
        for round in 1..=4 {
            for _ in 0..500 {
                log.append(&LINE).await.unwrap();
                sleep(Duration::from_millis(1)).await;
            }
            log.append(&LINE).await.unwrap();
            match round % 2 {
                0 => assert_eq!(follower.size().await, Ok(round as u64 * 501 * 100)),
                _ => assert_eq!(read_all(&follower).await, round * 501 * 100),
            }
        }
        let commits = commits().await - before;
        assert!(commits < 200, "{commits}");
    });
}

#[test]
fn an_idle_reader_sees_writes_that_a_truncate_or_a_restart_has_found_buffered() {
    simulate(1, async |world| {
        let [writer, reader] = [world.host().await, world.host().await];
        writer.put_small("log", b"").await;
        let follower = reader.client.open("log", &OpenOptions::new()).await.unwrap();
        let log = writer.client.open("log", &small()).await.unwrap();
        log.set_len(0).await.unwrap();
        log.append(&LINE).await.unwrap();
        world.kill(super::MDS);
        world.start(super::MDS);
        writer.client.metadata("log").await.unwrap();
        log.append(&LINE).await.unwrap();
        assert_eq!(read_all(&follower).await, 200);
    });
}

#[test]
fn a_reader_that_is_cut_off_holds_up_no_writer() {
    simulate(1, async |world| {
        let hosts = [world.host().await, world.host().await];
        let log = open_everywhere(&hosts[..1], "log", 0, 1).await.remove(0);
        let follower = hosts[1].client.open("log", &OpenOptions::new()).await.unwrap();
        assert_eq!(read_all(&follower).await, 0);
        world.isolate(&hosts[1], &[0, 1, 2, 3]);
        let began = Instant::now();
        for _ in 0..10 {
            log.append(&LINE).await.unwrap();
            sleep(Duration::from_millis(50)).await;
        }
        log.close().await.unwrap();
        assert!(began.elapsed() < Duration::from_secs(2), "{:?}", began.elapsed());
        world.isolate(&hosts[1], &[]);
        assert_eq!(read_all(&follower).await, 1000);
    });
}

#[test]
fn truncates_starve_no_writer() {
    for (len, appends) in [(100, false), (100, true), (200_000, false), (3 << 20, false)] {
        simulate(len as u64, async |world| {
            let hosts = [world.host().await, world.host().await, world.host().await];
            let file = open_everywhere(&hosts[..1], "f", 0, 3).await.remove(0);
            let done = Cell::new(false);
            let truncates = Cell::new(0);
            let truncate = async |host: &super::Host| {
                while !done.get() {
                    let mut set = SetAttr::default();
                    set.size = Some(0);
                    host.client.namespace().set_attr(file.fid(), set, None).await.unwrap();
                    truncates.update(|count| count + 1);
                }
            };
            let write = async {
                let data = vec![1; len];
                for _ in 0..10 {
                    rest(world, 10).await;
                    let before = truncates.get();
                    match appends {
                        true => drop(file.append(&data).await.unwrap()),
                        false => file.write_at(&data, 0).await.unwrap(),
                    }
                    let overtakes = truncates.get() - before;
                    assert!(
                        overtakes <= 8 * (1 + (len >> 20)),
                        "{overtakes} truncates during a write of {len} bytes"
                    );
                }
                done.set(true);
            };
            tokio::join!(biased; truncate(&hosts[1]), truncate(&hosts[2]), write);
            assert!(truncates.get() > 2);
        });
    }
}
