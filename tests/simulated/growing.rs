//! Files that grow: nobody reads a byte that was not written.

use std::cell::Cell;
use std::time::Duration;

use sheen_client::gateway::BufferExt;
use sheen_client::{Buffer, File, OpenOptions, Seek, SetAttr};
use sheen_lnet::driver::Hindrance;
use sheen_proto::mds::LEASE_TIME;
use tokio::time::{sleep, timeout};

use super::storms::{open_everywhere, rest};
use super::{Host, OSTS, World, seeds, simulate};

const MAX_LOG: u64 = 3 << 20;

/// What a log holds there. It has no zeros.
fn log_bytes(offset: u64, len: usize) -> Vec<u8> {
    (offset..).take(len).map(|at| u8::try_from(at % 251).unwrap() + 1).collect()
}

/// Reads on from `offset`, in either way, and returns how far the log has been seen.
async fn read_on(world: &World, file: &File, offset: u64) -> u64 {
    let len = 1 + world.below(400_000);
    let mut buffer = Buffer::unregistered(vec![0; len]);
    let read = match world.below(2) {
        0 => file.read_at(&mut buffer, offset).await,
        _ => file.read_into(&mut buffer, 0..len, offset).await,
    };
    let read = read.unwrap();
    assert!(buffer[..read] == log_bytes(offset, read), "wrong bytes within {read} from {offset}");
    offset + read as u64
}

/// One host adds records that cross stripes, while another reads at the end.
pub(super) async fn follow(world: &World, hosts: &[Host], name: &str, done: &Cell<bool>) {
    // A follower that only reads may stand aside.
    let mut files = open_everywhere(&hosts[..1 + usize::from(world.below(3) == 0)], name, 0, 3).await;
    if files.len() == 1 {
        files.push(hosts[1].client.open(name, &OpenOptions::new()).await.unwrap());
    }
    let relaxed = world.below(3) == 0;
    let appends = world.below(2) == 0;
    let mut set = SetAttr::default();
    set.relaxed = Some(relaxed);
    hosts[0].client.namespace().set_attr(files[0].fid(), set, None).await.unwrap();
    let returned = Cell::new(0);
    let ended = Cell::new(false);
    let write = async {
        while !done.get() && returned.get() < MAX_LOG {
            let record = log_bytes(returned.get(), 1 + world.below(200_000));
            match appends {
                true => assert_eq!(files[0].append(&record).await, Ok(returned.get())),
                false => files[0].write_at(&record, returned.get()).await.unwrap(),
            }
            returned.update(|end| end + record.len() as u64);
            rest(world, [1, 5, 400][world.below(3)]).await;
        }
        files[0].sync().await.unwrap();
        ended.set(true);
    };
    let read = async {
        let mut seen = 0;
        while !ended.get() || seen < returned.get() {
            let before = seen;
            let due = if relaxed { 0 } else { returned.get() };
            seen = read_on(world, &files[1], seen).await;
            assert!(seen > before || due <= before, "the log ends at {seen}, and {due} bytes have returned");
            if world.below(8) == 0 && seen > 0 {
                let hole = files[1].seek(seen - 1, Seek::Hole).await.unwrap().unwrap();
                assert!(hole >= seen && read_on(world, &files[1], hole - 1).await >= hole);
            }
            rest(world, [2, 2, 20, 300][world.below(4)]).await;
        }
    };
    tokio::join!(biased; write, read);
}

/// Has one OSS answer `host` later than the other.
fn slow_down(world: &World, host: &Host) {
    world.network.hinder(host.id, 2 + world.below(2), Hindrance::Delay(1 << (1 + world.below(4))));
}

#[test]
fn a_reader_at_the_tail_sees_only_written_bytes() {
    for seed in seeds("0..12") {
        simulate(seed, async |world| {
            let hosts = [world.host().await, world.host().await];
            slow_down(world, &hosts[0]);
            follow(world, &hosts, "log", &Cell::new(false)).await;
        });
    }
}

#[test]
fn a_snapshot_and_a_dead_writer_leave_a_log_with_no_gap_and_nothing_behind_its_end() {
    let mut cut_short = 0;
    for seed in seeds("0..12") {
        simulate(seed, async |world| {
            let hosts = [world.host().await, world.host().await];
            let file = open_everywhere(&hosts[..1], "log", 0, 3).await.remove(0);
            file.write_at(&log_bytes(0, 1000), 0).await.and(file.sync().await).unwrap();
            slow_down(world, &hosts[0]);
            let write = async {
                for offset in (1000..8 << 20).step_by(300_000) {
                    file.write_at(&log_bytes(offset, 300_000), offset).await.unwrap();
                    if world.below(3) == 0 {
                        file.sync().await.unwrap();
                    }
                }
            };
            let snapshot = async {
                rest(world, 40).await;
                let snapshot = hosts[1].take("s").await;
                rest(world, 40).await;
                snapshot
            };
            let snapshot = tokio::select! {
                biased;
                snapshot = snapshot => snapshot,
                never = async { write.await; std::future::pending().await } => never,
            };
            hosts[0].process.kill();
            for path in [format!("{snapshot}/log"), "log".into()] {
                let data = hosts[1].read(&path).await.unwrap();
                assert!(data.len() >= 1000 && data == log_bytes(0, data.len()), "seed {seed}: {path}");
            }

            let size = hosts[1].client.metadata("log").await.unwrap().size;
            let mut stored = 0;
            for ost in OSTS {
                stored += hosts[1].health(ost).await.used_bytes;
            }
            cut_short += u64::from(stored > size + (200 << 10));
            sleep([Duration::ZERO, 8 * LEASE_TIME][world.below(2)]).await;
            let heir = open_everywhere(&hosts[1..], "log", 0, 3).await.remove(0);
            timeout(LEASE_TIME, heir.grow(9 << 20)).await.unwrap().unwrap();
            let grown = hosts[1].read("log").await.unwrap();
            assert!(grown[size.try_into().unwrap()..].iter().all(|byte| *byte == 0), "seed {seed}");
        });
    }
    assert!(cut_short > 0 || seeds("0..12").count() < 12, "no writer died with staged data");
}
