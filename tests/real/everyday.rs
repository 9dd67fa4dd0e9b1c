//! What users do with a mount.

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixDatagram;

use serde_json::json;

use super::{Lab, SMALL, can_mount, wait_until};

const MIB: u64 = 1 << 20;

#[test]
fn a_striped_file_is_spread_evenly_and_bypasses_the_mds() {
    if !can_mount() {
        return;
    }
    let lab = Lab::new();
    let up = lab.up(SMALL);
    assert!(
        up.log().contains(&format!("mounted at {}", lab.mounts()[0].display()))
            && up.log().contains("sheen setstripe -c 4 c/mnt/demo")
    );
    lab.run("head -c 100M /dev/urandom > source; sheen setstripe -c 4 -i 2 c/mnt/demo; dd if=source of=c/mnt/demo bs=1M; cmp source c/mnt/demo");
    let rows: String = [2, 3, 0, 1]
        .iter()
        .zip(1..)
        .map(|(ost, id)| format!("\t     {ost}\t             {id}\t          0x{id}\t   0x400000000\n"))
        .collect();
    let head = "c/mnt/demo\nlmm_stripe_count:  4\nlmm_stripe_size:   1048576\nlmm_pattern:       raid0\nlmm_layout_gen:    0\nlmm_stripe_offset: 2\n";
    assert_eq!(
        lab.run("sheen getstripe c/mnt/demo"),
        format!("{head}\tobdidx\t\t objid\t\t objid\t\t group\n{rows}\n")
    );

    let df = lab.run("sheen df c/mnt");
    let df: Vec<Vec<_>> = df.lines().map(|line| line.split_whitespace().collect()).collect();
    assert_eq!(df[0], ["UUID", "1K-blocks", "Used", "Available", "Use%", "Mounted", "on"]);
    for (ost, row) in df[2..6].iter().enumerate() {
        assert_eq!((row[0], row[2]), (&*format!("sheen-OST000{ost}_UUID"), "25600"));
        assert!(row[5].ends_with(&format!("/c/mnt[OST:{ost}]")));
    }
    assert_eq!((df[7][0], df[7][2]), ("filesystem_summary:", "102400"));
    assert_eq!(lab.run("df --output=used -k c/mnt | tail -n 1").trim(), "102400");
    assert!(lab.run("sheen osts c/mnt").ends_with("\n3: sheen-OST0003_UUID ACTIVE\n"));

    assert_eq!(lab.status("ost", "/counters/data_written_bytes"), [25 * MIB; 4]);
    assert_eq!(
        [
            lab.status("ost", "/counters/data_copied_bytes"),
            lab.status("ost", "/counters/network_copied_bytes")
        ]
        .concat(),
        [0; 8]
    );
    let through_mds = ["received", "sent"]
        .map(|way| lab.status("mdt", &format!("/counters/{way}_bytes"))[0].as_u64().unwrap());
    assert!(through_mds.iter().all(|bytes| (1..20_000).contains(bytes)), "{through_mds:?}");

    lab.run("rm c/mnt/demo");
    wait_until("the objects are freed", || {
        [lab.status("ost", "/used_bytes"), lab.status("ost", "/inodes")].concat() == [0; 8]
    });
    up.stop();
    assert!(lab.mounts().is_empty());
}

#[test]
fn layouts_inherit_from_the_directory() {
    if !can_mount() {
        return;
    }
    let lab = Lab::new();
    let _up = lab.up(SMALL);
    lab.run(
        "cd c/mnt; mkdir e; sheen setstripe -E 0 -L mdt e; sheen getstripe -d e | grep 'small_limit: *0'",
    );
    let script = r#"cd c/mnt
        show() { echo "$(sheen getstripe -d -c "$1")x$(sheen getstripe -d -S "$1")"; }
        head -c 65537 /dev/zero > plain; show plain
        mkdir early d; sheen setstripe -c 2 -S 128k d; mkdir d/sub; touch d/f d/sub/f; show d/f; show d/sub/f
        sheen setstripe -c -1 d/wide; show d/wide
        sheen setstripe -d d; cp plain d/g; touch d/sub/g; show d/g; show d/sub/g
        sheen setstripe -c 3 -S 64 .; touch early/f; show early/f
        sheen getstripe -d d/sub; sheen getstripe -d -F ."#;
    let directory = "stripe_count:  2 stripe_size:   131072 pattern:       raid0 stripe_offset: -1";
    let expected = format!(
        "4x1048576\n2x131072\n2x131072\n4x131072\n4x1048576\n2x131072\n3x65536\n{directory}\n\n[0x200000007:0x1:0x0]\n"
    );
    assert_eq!(lab.run(script), expected);
    let odd = lab.json(
        r"mkdir c/mnt/odd; sheen setstripe -c 1 c/mnt/odd/$'\xff\n\\é'; sheen getstripe --json c/mnt/odd",
    );
    assert_eq!((&odd[1]["path"], &odd[1]["stripe_count"]), (&json!(r"c/mnt/odd/\xff\x0a\\é"), &json!(1)));
}

#[test]
fn a_reader_that_leaves_early_is_told_from_a_failure() {
    if !can_mount() {
        return;
    }
    let lab = Lab::new();
    let _up = lab.up(SMALL);
    lab.run("echo small > c/mnt/f");
    // Each write is a datagram. `grep -q` could leave between two.
    let (ours, theirs) = UnixDatagram::pair().unwrap();
    let mut first = [0; 4096];
    let arguments = ["20", "sheen", "getstripe", "--json", "c/mnt/f"];
    assert!(lab.command("timeout").args(arguments).stdout(OwnedFd::from(theirs)).status().unwrap().success());
    let len = ours.set_nonblocking(true).and_then(|()| ours.recv(&mut first)).unwrap();
    assert_eq!(first[..len], *lab.run("sheen getstripe --json c/mnt/f").as_bytes());

    for command in
        ["getstripe --json c/mnt/f", "path2fid c/mnt/f c/mnt/f", "find c/mnt", "df c/mnt", "status c/mnt"]
    {
        // Bash's `wait` fails if it has just reaped that process.
        let (code, _, errors) = lab.attempt(&format!("exec > >(:); wait $! || :; sheen {command}"));
        assert_eq!((code, &*errors), (Some(141), ""), "{command}");
    }
}

#[test]
fn everyday_tools_work_and_a_restart_keeps_every_byte() {
    if !can_mount() {
        return;
    }
    let lab = Lab::new();
    let up = lab.up(SMALL);
    lab.run(
        r#"mkdir -p tree/{a/b,empty,many}; cd tree
        head -c 9000001 /dev/urandom > a/big; : > a/none; echo hi > $'a/odd \xff\n name'; cp /bin/true a/b/program
        for n in $(seq 1200); do echo "$n" > "many/$n"; done
        ln a/big hard; ln -s a/b soft; ln -s nowhere dangling; mkfifo fifo; truncate -s 50M sparse; echo end >> sparse
        chmod 640 a/big; chmod 2750 a/b; touch -d '1960-02-03 04:05:06.789' a/none; cd ..
        cp -a tree c/mnt/cp; rsync -aH tree/ c/mnt/rsync; mkdir c/mnt/tar; tar -C tree --format=posix -c . | tar -C c/mnt/tar -xp
        cd c/mnt; mv cp moved; moved/a/b/program
        cp moved/a/big t; truncate -s 70000 t; truncate -s 3M t; cmp t <(head -c 70000 moved/a/big; head -c $((3145728 - 70000)) /dev/zero)
        exec 3< t; echo new > u; mv u t; test "$(wc -c <&3)" = 3145728; rm t"#,
    );
    up.stop();
    let _up = lab.up("");
    let _second = lab.mount();
    lab.run(
        r#"list() { (cd "$1"; find . ! -type d -printf '%p %y %m %n %s %T@ %l\n' -o -printf '%p %m %T@\n' | sort); }
        for copy in moved rsync tar; do diff -r --no-dereference -x fifo tree "m/$copy"; diff -a <(list tree) <(list "m/$copy"); done
        rm -r m/*; test -z "$(ls -A c/mnt)""#,
    );
    wait_until("the objects are freed", || lab.status("ost", "/used_bytes") == [0; 4]);
}

#[test]
fn two_mounts_see_each_others_writes_at_once() {
    if !can_mount() {
        return;
    }
    let lab = Lab::new();
    let _up = lab.up(SMALL);
    let second = lab.mount();
    lab.run(
        r#"exec 3> c/mnt/f; printf one >&3; test "$(stat -c %s m/f)" = 3
        exec 4< m/f; read -rn 3 word <&4; test "$word" = one; printf two >&3; read -rn 3 word <&4; test "$word" = two
        for view in m c/mnt; do (exec >> "$view/log"; for n in $(seq 200); do echo "$view $n"; done) & done; wait
        test "$(sort -u m/log | wc -l)" = 400"#,
    );
    second.stop();
    assert_eq!(lab.mounts().len(), 1);
}

#[test]
fn bench_io_counts_what_the_osts_count() {
    if !can_mount() {
        return;
    }
    let lab = Lab::new();
    let _up = lab.up(SMALL);
    let total = |counter: &str| {
        lab.status("ost", &format!("/counters/data_{counter}_bytes"))
            .iter()
            .map(|bytes| bytes.as_u64().unwrap())
            .sum::<u64>()
    };
    let written = lab.json("sheen bench io c/mnt --op write --size 8M --jobs 2 --depth 2 --json");
    assert_eq!(
        (&written["through"], &written["bytes"], total("written")),
        (&json!("mount"), &json!(16 * MIB), 16 * MIB)
    );
    let read =
        lab.json("sheen bench io c/client.toml --pattern random --block-size 4k --size 4M --depth 4 --json");
    assert_eq!((&read["through"], &read["bytes"]), (&json!("library"), &json!(4 * MIB)));
    assert!(total("read") > 0 && read["latency_us"]["p50"].as_f64() <= read["latency_us"]["p99"].as_f64());
    assert_eq!(lab.run("ls -A c/mnt"), "");
}

#[test]
fn a_listing_ends_although_its_reader_replaces_and_adds_names() {
    if !can_mount() {
        return;
    }
    let lab = Lab::new();
    let _up = lab.up(SMALL);
    lab.run("cd c/mnt; seq 1500 | xargs mkfifo");
    let mut seen = Vec::new();
    let mount = lab.path("c/mnt");
    for entry in std::fs::read_dir(&mount).unwrap().take(2000) {
        seen.push(entry.unwrap().file_name());
        // One that is still to come is replaced, and one is added.
        if seen.len() % 100 == 1 {
            lab.run(&format!("cd c/mnt; mkfifo new more{}; mv new 1400", seen.len()));
        }
    }
    assert!(seen.iter().map(|name| name.to_str().unwrap().parse::<u32>().unwrap()).eq(1..=1500));
}
