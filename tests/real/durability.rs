//! Never losing or misreading a byte.

use std::fs::{self, File, OpenOptions};
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use rustix::io::Errno;
use rustix::process::{Pid, Signal, kill_process};

use super::{Lab, SMALL, can_mount, wait_until};
use crate::noise;

const RECORD: usize = 300_007;
const RECORDS_PER_FILE: usize = 12;

#[test]
fn all_that_was_fsynced_survives_fifty_kills_of_every_process() {
    if !can_mount() {
        return;
    }
    let lab = Lab::new();
    let mut rng = StdRng::seed_from_u64(1);
    // Record n of a writer goes to slot n % RECORDS_PER_FILE of its file, over the one before.
    let synced = [const { AtomicUsize::new(0) }; 3];
    let record = |writer: usize, number: usize| noise((writer << 32 | number) as u64, RECORD);
    let place = |number: usize| (number % RECORDS_PER_FILE * RECORD) as u64;
    let mut named: Vec<String> = Vec::new();

    for round in 0..=50 {
        let mut up = lab.up(&format!("{SMALL} --processes"));
        for (writer, synced) in synced.iter().enumerate() {
            let count = synced.load(Ordering::SeqCst);
            let mut found = vec![0; RECORD];
            // The slot of the write that was under way is in doubt; all the others are not.
            for number in count.saturating_sub(RECORDS_PER_FILE - 1)..count {
                File::open(lab.path(&format!("c/mnt/w{writer}")))
                    .unwrap()
                    .read_exact_at(&mut found, place(number))
                    .unwrap();
                assert!(
                    found == record(writer, number),
                    "round {round}: writer {writer} lost record {number}"
                );
            }
        }
        for name in &named {
            assert_eq!(&fs::read_to_string(lab.path(name)).unwrap(), name);
        }
        if round == 50 {
            return up.stop();
        }

        let write = |writer: usize| -> std::io::Result<()> {
            let file = OpenOptions::new()
                .write(true)
                .create(true)
                .truncate(false)
                .open(lab.path(&format!("c/mnt/w{writer}")))?;
            loop {
                let number = synced[writer].load(Ordering::SeqCst);
                file.write_all_at(&record(writer, number), place(number)).and_then(|()| file.sync_data())?;
                synced[writer].store(number + 1, Ordering::SeqCst);
            }
        };
        let before = synced[0].load(Ordering::SeqCst);
        named.clear();
        std::thread::scope(|scope| {
            (0..synced.len()).for_each(|writer| drop(scope.spawn(move || write(writer))));
            scope.spawn(|| {
                let publish = |name: &String| {
                    let file = File::create(lab.path("c/mnt/new"))?;
                    file.write_all_at(name.as_bytes(), 0).and_then(|()| file.sync_all())?;
                    fs::rename(lab.path("c/mnt/new"), lab.path(name))
                };
                named.extend(
                    (0..)
                        .map(|number| format!("c/mnt/{round}.{number}"))
                        .take_while(|name| publish(name).is_ok()),
                );
            });
            wait_until("the writers are under way", || synced[0].load(Ordering::SeqCst) > before);
            std::thread::sleep(Duration::from_millis(rng.random_range(0..300)));
            for name in ["oss0", "oss1", "oss2", "oss3", "mds0", "mgs0"] {
                let pid =
                    fs::read_to_string(lab.path(&format!("c/{name}.pid"))).unwrap().trim().parse().unwrap();
                kill_process(Pid::from_raw(pid).unwrap(), Signal::KILL).unwrap();
            }
            up.signal(Signal::KILL);
        });
        assert_eq!(lab.mounts().len(), 1, "the stale mount that the next start must clear");
    }
}

#[test]
fn a_killed_server_is_waited_for_and_comes_back_by_serve() {
    if !can_mount() {
        return;
    }
    let lab = Lab::new();
    let _up = lab.up(&format!("{SMALL} --processes"));
    lab.run("head -c 5M /dev/urandom > source; cp source c/mnt/f");
    let _returned = ["oss1", "mds0", "mgs0"].map(|name| {
        lab.run(&format!("kill -9 $(cat c/{name}.pid)"));
        lab.refuses("sheen status c/mnt", "1 of 6 targets are down");
        std::thread::scope(|scope| {
            scope.spawn(|| lab.run("cmp source c/mnt/f"));
            let server = lab.start(&format!("sheen serve c/{name}.toml"), "serving");
            wait_until("all targets are up", || lab.attempt("sheen status c/mnt").0 == Some(0));
            server
        })
    });
}

#[test]
fn a_flipped_bit_gives_eio_for_its_block_and_no_other() {
    if !can_mount() {
        return;
    }
    let lab = Lab::new();
    let data = noise(1, 3 << 20);
    let bad = 1_500_000;
    let up = lab.up(&format!("{SMALL} --osts 1"));
    fs::write(lab.path("c/mnt/f"), &data).unwrap();
    up.stop();
    let at = fs::read(lab.path("c/ost0.img"))
        .unwrap()
        .windows(32)
        .position(|bytes| *bytes == data[bad..bad + 32])
        .unwrap();
    OpenOptions::new()
        .write(true)
        .open(lab.path("c/ost0.img"))
        .unwrap()
        .write_all_at(&[data[bad] ^ 0x10], at as u64)
        .unwrap();

    let up = lab.up("");
    lab.refuses("cat c/mnt/f > /dev/null", "Input/output error");
    let file = File::open(lab.path("c/mnt/f")).unwrap();
    let mut found = [0; 4096];
    for (number, expected) in data.chunks(4096).enumerate() {
        let read = file
            .read_exact_at(&mut found, number as u64 * 4096)
            .map_err(|error| Errno::from_io_error(&error));
        assert_eq!(
            read.map(|()| found == expected),
            if number == bad / 4096 { Err(Some(Errno::IO)) } else { Ok(true) }
        );
    }
    assert!(up.log().contains("checksum mismatch") && up.log().contains("OST0000"));
}

#[test]
fn overwriting_a_cluster_85_percent_full_ten_times_never_runs_out_of_space() {
    if !can_mount() {
        return;
    }
    let lab = Lab::new();
    let mut rng = StdRng::seed_from_u64(1);
    let source = noise(2, 2 << 20);
    let _up = lab.up("--ost-size 48M --mdt-size 32M");
    let capacity: usize = lab
        .status("ost", "/total_bytes")
        .iter()
        .map(|bytes| usize::try_from(bytes.as_u64().unwrap()).unwrap())
        .sum();
    let mut model = noise(1, capacity * 85 / 100);
    fs::write(lab.path("c/mnt/f"), &model).unwrap();

    let file = OpenOptions::new().write(true).open(lab.path("c/mnt/f")).unwrap();
    let mut total = 0;
    while total < 10 * capacity {
        // Every order of magnitude is as likely, so most writes waste most of their blocks.
        let longest = 1 << rng.random_range(0..=20);
        let data = &source[rng.random_range(0..1 << 20)..][..rng.random_range(1..=longest)];
        let offset = rng.random_range(0..model.len() - data.len());
        file.write_all_at(data, offset as u64).unwrap();
        model[offset..][..data.len()].copy_from_slice(data);
        total += data.len();
    }
    file.sync_all().unwrap();
    let _second = lab.mount();
    assert!(fs::read(lab.path("m/f")).unwrap() == model);
}

#[test]
fn a_failed_asynchronous_write_does_not_cut_off_another_clients_data() {
    if !can_mount() {
        return;
    }
    let lab = Lab::new();
    let _up = lab.up("--osts 1 --ost-size 32M --mdt-size 32M");
    let _second = lab.mount();
    // fio opens the empty file, and waits while the other mount fills the OST.
    lab.run("touch m/f; printf 'fio version 2 iolog\\nc/mnt/f add\\nc/mnt/f open\\nc/mnt/f wait 3000 0\\nc/mnt/f write 0 1048576\\n' > steps");
    std::thread::scope(|scope| {
        let late = scope
            .spawn(|| lab.attempt("fio --name=late --read_iolog=steps --ioengine=libaio --direct=1 --bs=1m"));
        wait_until("fio has the file open", || lab.status("mdt", "/counters/open_files") == [1]);
        lab.refuses("dd if=/dev/zero of=m/f bs=64k conv=notrunc", "No space left");
        let (code, _, errors) = late.join().unwrap();
        assert!(code != Some(0) && errors.contains("No space left"), "{errors}");
    });
    assert!(fs::metadata(lab.path("m/f")).unwrap().len() > 10 << 20);
}
