//! Clusters on SoftRoCE and emulated NVMe, in the guest of `tests/guest`. They show correctness and
//! counts, and say nothing of speed.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::fs::OFlags;
use rustix::process::{Pid, Signal, kill_process};
use sheen_client::gateway::ClientExt;
use sheen_client::{Client, Config, OstIndex, Target};

use super::failover::Load;
use super::{Lab, PROGRAMS, Running, available, in_guest, wait_until};
use crate::noise;

const MIB: usize = 1 << 20;

/// Blank drives and working rails, whatever an earlier test left.
fn lab() -> Option<Lab> {
    let lab = available("the QEMU guest; use tests/run", in_guest()).then(Lab::new)?;
    for n in 0..2 {
        let drive = format!("/dev/nvme{n}n1");
        lab.attempt(&format!("umount -l {drive}"));
        // The servers of a killed `sheen up` take a while to stop, and a ring's files outlive its process.
        let claim =
            || File::options().read(true).custom_flags(OFlags::EXCL.bits().cast_signed()).open(&drive);
        wait_until(&format!("{drive} is free"), || claim().is_ok());
        lab.run(&format!(
            "blkdiscard -f {drive}; ip link set rail{n} up; rdma link delete rxe{n}; rdma link add rxe{n} type rxe netdev rail{n}"
        ));
    }
    Some(lab)
}

/// The same, with a drive's file system at `c`.
pub(super) fn lab_on_drive() -> Option<Lab> {
    lab().inspect(|lab| {
        lab.run("mkdir c; modprobe ext4; mkfs.ext4 -q -E lazy_itable_init=1,nodiscard /dev/nvme0n1; mount /dev/nvme0n1 c");
    })
}

fn read_number(path: &str) -> u64 {
    std::fs::read_to_string(path).unwrap().trim().parse().unwrap()
}

fn device_counter(name: &str) -> [u64; 2] {
    [0, 1].map(|rail| read_number(&format!("/sys/class/infiniband/rxe{rail}/ports/1/hw_counters/{name}")))
}

/// One process on both rails and TCP, with the OSTs on the raw drives.
fn serve_raw_drives(lab: &Lab) -> Running {
    // This kernel's tmpfs has no O_DIRECT.
    let loops = lab
        .run("mkdir c; modprobe loop; for t in mgt mdt; do truncate -s 32M $t; losetup -f --show $t; done");
    let (mgt, mdt) = loops.trim().split_once('\n').unwrap();
    let node = format!(
        "name = 'raw'\nid = '{:032x}'\nmgs = '192.0.2.1@o2ib'\nkey_file = 'server.key'\n\
         listen = ['192.0.2.1@o2ib', '198.51.100.1@o2ib1', '127.0.0.1@tcp']\nmgt = {{ path = '{mgt}' }}\nmdt = [{{ path = '{mdt}' }}]\n\
         ost = [{{ index = 0, path = '/dev/nvme0n1' }}, {{ index = 1, path = '/dev/nvme1n1' }}]\n",
        1
    );
    let client = "mgs = '192.0.2.1@o2ib'\nkey_file = 'server.key'\nrdma_only = true\n".to_owned();
    std::fs::write(lab.path("c/node.toml"), node).unwrap();
    std::fs::write(lab.path("c/client.toml"), client).unwrap();
    lab.run("sheen key server new c/server.key");
    lab.run("sheen format c/node.toml");
    let server = lab.start("sheen serve c/node.toml", "serving");
    lab.wait_for_targets(4);
    server
}

/// Counts what 1 MiB reads into a caller's own buffer cost OST 0 and the client.
async fn count_direct_reads(lab: &Lab, data: &[u8]) {
    const READS: u64 = 6;
    let env = sheen_hw::Env::real();
    let config = Config::load(lab.path("c/client.toml")).unwrap();
    let driver = sheen_lnet::driver::host(&env);
    let client = Client::connect_through(env, driver.clone(), &config, Default::default()).await.unwrap();
    let file = client.open("f", &Default::default()).await.unwrap();
    let mut buffer = client.register(vec![0; data.len() + 9]).unwrap();
    assert_eq!(file.read_into(&mut buffer, 7..data.len() + 9, 0).await.unwrap(), data.len());
    assert!(buffer[7..data.len() + 7] == *data);

    let counters = async || {
        let mut counters = client.health(Target::Ost(OstIndex(0))).await.unwrap().counters;
        counters.extend(driver.counters().into_iter().map(|(name, count)| (format!("client_{name}"), count)));
        counters
    };
    let mut cost = BTreeMap::new();
    // The cheapest pass counts. The first ones open the connections of both rails, and the MDS asks now and then too.
    for _ in 0..6 {
        let before = counters().await;
        for offset in (0..READS).map(|read| 2 * read * MIB as u64) {
            assert_eq!(file.read_into(&mut buffer, 0..MIB, offset).await.unwrap(), MIB);
            assert!(buffer[..MIB] == data[usize::try_from(offset).unwrap()..][..MIB]);
        }
        for (name, count) in counters().await {
            let spent = count.saturating_sub(before[&name]);
            cost.entry(name).and_modify(|least: &mut u64| *least = spent.min(*least)).or_insert(spent);
        }
    }
    // Asking for the counters is one more request and reply.
    let names = [
        "rdma_receives",
        "rdma_writes",
        "rdma_sends",
        "rdma_posts",
        "rdma_registrations",
        "client_rdma_registrations",
    ];
    assert_eq!(names.map(|name| cost[name]), [READS + 1, READS, READS + 1, READS + 1, 0, 0], "{cost:?}");
    client.shutdown().await.unwrap();
}

#[test]
fn data_goes_between_raw_drives_and_clients_by_rdma_with_no_copy() {
    let Some(lab) = lab() else { return };
    let server = serve_raw_drives(&lab);
    let data = noise(1, 16 * MIB);
    let traffic = || {
        let [packets, messages] =
            ["sent_pkts", "rdma_sends"].map(|name| device_counter(name).iter().sum::<u64>());
        [packets, messages, read_number("/sys/class/net/lo/statistics/tx_bytes")]
    };
    std::fs::write(lab.path("source"), &data).unwrap();
    let before = traffic();
    for script in ["sheen setstripe -c 2 -i 0 m/f; dd if=source of=m/f bs=1M", "cmp source m/f"] {
        let mount = lab.mount();
        lab.run(script);
        mount.stop();
    }
    let [packets, messages, loopback] = std::array::from_fn(|at| traffic()[at] - before[at]);
    // A packet holds 4 KiB and a SEND at most 8, so the data was in packets that were no SENDs.
    let payload = 2 * data.len() as u64;
    assert!(
        packets * 4096 >= payload && messages * 8192 < payload / 4 && loopback < payload / 100,
        "{packets} {messages} {loopback}"
    );
    for counter in ["data_copied_bytes", "network_copied_bytes"] {
        assert_eq!(lab.status("ost", &format!("/counters/{counter}")), [0, 0]);
    }
    assert_eq!(lab.status("ost", "/engine"), ["io_uring, fixed buffers"; 2]);

    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime
        .block_on(async { tokio::time::timeout(super::DEADLINE, count_direct_reads(&lab, &data)).await })
        .unwrap();
    drop(runtime);
    // `tests/run` has put the package on the path, and this `client.toml` forbids TCP.
    lab.run(&format!("/usr/bin/python3 -B {PROGRAMS}/forked_readers.py c/client.toml f source"));

    let second = lab.mount();
    for clusters in ["c/client.toml", "c/client.toml --relaxed", "m"] {
        assert_eq!(lab.json(&format!("sheen bench shared {clusters} --size 8M --json"))["verified"], true);
    }
    second.stop();

    // A client that freezes, and then dies, with transfers under way.
    let busy = || {
        lab.status("ost", "/counters/rdma_bulk_bytes")
            .iter()
            .map(|bytes| bytes.as_u64().unwrap())
            .sum::<u64>()
    };
    let idle = busy();
    let mut doomed = lab
        .start("sh -c 'echo go; exec sheen bench io c/client.toml --op write --size 2G --seconds 99'", "go");
    wait_until("it writes", || busy() > idle + 4 * MIB as u64);
    kill_process(Pid::from_child(&doomed.child), Signal::STOP).unwrap();
    let mount = lab.mount();
    lab.run("cmp source m/f");
    doomed.signal(Signal::KILL);
    wait_until("the buffers are back", || lab.status("ost", "/counters/buffer_bytes") == [0, 0]);
    [mount, server].into_iter().for_each(Running::stop);
}

#[test]
fn a_write_outlives_one_rail_and_then_both_and_returns_to_rdma() {
    let Some(lab) = lab_on_drive() else { return };
    let up = lab.up("--net o2ib --osts 2 --ost-size 1G --mdt-size 32M");
    let done = AtomicBool::new(false);
    let path = lab.path("c/mnt/f");
    let block = |number: u64| noise(number, MIB);
    let carries = |wanted: [bool; 3]| {
        wait_until(&format!("the rails in use are {wanted:?}"), || {
            let before = lab.rail_bytes::<3>("c/mnt");
            std::thread::sleep(std::time::Duration::from_secs(1));
            lab.rail_bytes::<3>("c/mnt").into_iter().zip(before).map(|(now, before)| now > before).eq(wanted)
        });
    };
    let fallbacks = || lab.run("sheen status c/mnt | grep OST").matches("fallback to TCP").count();
    let blocks = std::thread::scope(|scope| {
        let writer = scope.spawn(|| {
            let file = File::create(&path).unwrap();
            let mut blocks = 0;
            // The file's space is used again and again, so that checking it is quick.
            while !done.load(Ordering::Relaxed) {
                std::os::unix::fs::FileExt::write_all_at(&file, &block(blocks), blocks % 24 * MIB as u64)
                    .unwrap();
                blocks += 1;
                if blocks % 4 == 0 {
                    file.sync_all().unwrap();
                }
            }
            file.sync_all().map(|()| blocks).unwrap()
        });
        let faults = scope.spawn(|| {
            let before = device_counter("sent_pkts");
            carries([true, true, false]);
            assert!(
                device_counter("sent_pkts").into_iter().zip(before).all(|(now, before)| now > before + 256)
            );
            lab.run("ip link set rail0 down");
            carries([false, true, false]);
            lab.run("ip link set rail1 down");
            carries([false, false, true]);
            assert!(fallbacks() == 2 && up.log().contains("falling back to TCP"));
            lab.run("ip link set rail0 up; ip link set rail1 up");
            carries([true, true, false]);
            assert_eq!(fallbacks(), 0);
        });
        let faults = faults.join();
        done.store(true, Ordering::Relaxed);
        faults.and(writer.join()).unwrap()
    });
    let last_round = |at| block((blocks - 1 - at) / 24 * 24 + at);
    std::fs::write(lab.path("expected"), (0..blocks.min(24)).flat_map(last_round).collect::<Vec<_>>())
        .unwrap();
    lab.run("cmp expected c/mnt/f");
    up.stop();
    // The same folder, moved to TCP.
    let up = lab.up("--net tcp");
    lab.run("cmp expected c/mnt/f; ! grep -q o2ib c/*.toml");
    up.stop();
}

/// This kernel cannot map a file that bypasses the page cache, so its mounts use that cache.
#[test]
fn two_mounts_agree_on_a_kernel_before_6_6() {
    let Some(lab) = lab_on_drive() else { return };
    let up = lab.up("--osts 2 --ost-size 64M --mdt-size 32M");
    let second = lab.mount();
    let run = |program, cases: &str| {
        lab.run(&format!("/usr/bin/python3 -B {PROGRAMS}/{program}.py c/mnt m {cases}"))
    };
    let cases = "weights_map_shared_and_private a_write_is_seen_through_an_open_descriptor a_range_lock_guards_a_counter";
    assert_eq!(run("two_mounts", cases), "3 passed, 0 failed\n");
    assert_eq!(run("system_calls", "mappings_see_each_other_at_msync_and_close"), "1 passed, 0 failed\n");
    let cases =
        "a_mapping_reaches_what_another_mount_added_and_synced ranks_fill_their_own_rows_of_one_mapping
        the_offset_after_an_append_is_its_end an_asynchronous_read_sees_what_was_added";
    assert_eq!(run("wrong_answers", &cases.replace('\n', "")), "4 passed, 0 failed\n");
    let cases = "sendfile_and_libaio_reach_the_new_end_after_a_sync_or_a_lock a_store_and_a_write_to_one_page_both_stay
        an_idle_appender_does_not_hold_the_next_one_up a_small_mapped_file_is_shared_memory";
    assert_eq!(run("coherence", &cases.replace('\n', "")), "4 passed, 0 failed\n");
    [second, up].into_iter().for_each(Running::stop);
}

#[test]
fn a_port_that_is_down_and_a_low_memlock_limit_are_named() {
    let Some(lab) = lab() else { return };
    let listener = lab.start("sheen net selftest --listen 192.0.2.1@o2ib", "Listening");
    let report = lab.json("sheen net selftest 192.0.2.1@o2ib --rdma-only --seconds 1 --json");
    assert_eq!(report[0]["tests"][1]["paths"][0]["nid"], "192.0.2.1:9880@o2ib");
    assert_eq!(lab.json("sheen net show --json")["rdma"][1]["nid"], "198.51.100.1:9880@o2ib1");

    let limited = "ulimit -l 1024; setpriv --bounding-set -ipc_lock sheen";
    lab.refuses(&format!("{limited} net ping 192.0.2.1@o2ib"), "ulimit -l unlimited");
    lab.refuses(&format!("{limited} up c --net o2ib"), "ulimit -l unlimited");
    assert!(lab.attempt(&format!("{limited} doctor")).1.contains("problem  memlock"));
    listener.stop();

    lab.run("ip link set rail0 down");
    lab.refuses("sheen net selftest --listen 192.0.2.1@o2ib", "ip link set rail0 up");
    lab.refuses("sheen net selftest --listen 127.0.0.1@o2ib", "no RDMA port has the address");
    lab.run("ip link set rail1 down");
    lab.refuses("sheen up c --net o2ib", "port 1 of rxe1 is down");
}

#[test]
fn no_call_fails_while_each_server_is_killed_and_stopped_in_turn_with_tcp_forbidden() {
    let Some(lab) = lab_on_drive() else { return };
    let up = lab.up("--net o2ib --rdma-only --osts 1 --replicas 3 --ost-size 96M --mdt-size 32M --processes");
    let second = lab.mount();
    let mut load = Load::start(&lab);
    // Under emulation each takes half a minute. These start as the leaders and as the head and tail.
    let returned = load.lose_each(&lab, &["mgs0", "mds0", "oss0", "oss2"]);
    load.finish();
    assert_eq!(lab.status("ost", "/network"), ["o2ib"; 3]);
    drop((second, up, returned));
}
