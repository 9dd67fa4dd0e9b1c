//! Snapshots through mounts and the command.

use super::{Lab, SMALL, can_mount, wait_until};

#[test]
fn ordinary_tools_restore_from_a_snapshot_and_cannot_change_it() {
    if !can_mount() {
        return;
    }
    let lab = Lab::new();
    let cluster = lab.up(&format!("{SMALL} --mdts 2"));
    let second = lab.mount();
    lab.run(
        r#"mkdir -p src/sub; head -c 5000000 /dev/urandom >src/large; echo small >src/sub/small; ln src/sub/small src/link
        ln -s sub/small src/symlink; truncate -s 1G src/sparse; chmod 640 src/large; printf x >src/$'odd\xff\n'
        sheen mkdir -c 2 c/mnt/d; cp -a src/. c/mnt/d
        sheen snapshot create c/mnt monday
        dd if=/dev/zero of=c/mnt/d/large bs=1M count=2 conv=notrunc; echo changed >c/mnt/d/link; rm -r c/mnt/d/sub
        sheen snapshot create c/client.toml $'tues day\xff'
        test "$(ls -A m)" = d; test "$(find m | grep -c snapshots || true)" = 0
        test "$(stat -c %i m/d/large m/.snapshots/*/d/large | sort -u | wc -l)" = 3
        test "$(du -k m/.snapshots/monday/d/sparse | cut -f1)" = 0
        test "$(sheen fid2path m "$(sheen path2fid m/.snapshots/monday/d/large)")" = "$PWD/m/.snapshots/monday/d/large"
        test "$(sheen find m/.snapshots/monday -name small)" = m/.snapshots/monday/d/sub/small
        cp -a m/.snapshots/monday/d m/copy; rsync -aHS --delete --checksum m/.snapshots/monday/d/ m/d/
        for tree in copy d; do test -z "$(rsync -aHOnic --delete src/ c/mnt/$tree/)"; done
        sheen lfsck m; sheen scrub m"#,
    );
    for change in [
        "touch @/d/large",
        "dd if=/dev/zero count=1 of=@/d/link",
        "rm @/d/link",
        "mkdir @/x",
        "rmdir @",
        "chmod 777 @",
        "mv @/d m/x",
    ] {
        lab.refuses(&change.replace('@', "m/.snapshots/monday"), "Read-only file system");
    }
    lab.refuses("sheen snapshot create m monday", "already a snapshot named monday");
    for name in ["''", "a/b", "$(printf %0256d 0)"] {
        lab.refuses(&format!("sheen snapshot create m {name}"), "1 to 255 bytes and no `/`");
    }
    lab.refuses("sheen snapshot delete m friday", "no snapshot named friday");

    if rustix::process::geteuid().is_root() {
        lab.refuses(
            "mkdir ro; unshare -m sh -c 'mount -o bind,ro m ro && sheen snapshot delete ro monday'",
            "Read-only file system",
        );
    }

    let listed = lab.json("sheen snapshot list --json m");
    assert_eq!([&listed[0]["name"], &listed[1]["name"]], ["monday", "tues day\\xff"]);
    assert!((2 << 20..3 << 20).contains(&listed[0]["held_bytes"].as_u64().unwrap()), "{listed}");
    for report in ["df", "status"] {
        assert!(lab.run(&format!("sheen {report} m")).contains("Snapshots hold"));
    }
    second.stop();
    cluster.stop();

    let _cluster = lab.up("");
    lab.refuses(
        "cmp src/large c/mnt/.snapshots/monday/d/large; exec <c/mnt/.snapshots/monday/d/large; head -c1 >/dev/null
        sheen snapshot delete c/mnt monday; head -c1",
        "Stale file handle",
    );
    lab.run(r"sheen snapshot delete c/mnt $'tues day\xff'; rm -r c/mnt/*; test -z $(ls -A c/mnt/.snapshots)");
    wait_until("the space is back", || {
        let status = lab.json("sheen status --json c/mnt");
        status["snapshot_bytes"] == 0 && lab.status("ost", "/used_bytes").iter().all(|used| used == 0)
    });
}

#[test]
fn the_schedule_and_the_benchmark_run_from_the_command_line() {
    if !can_mount() {
        return;
    }
    let lab = Lab::new();
    let _cluster = lab.up(SMALL);
    lab.refuses("sheen snapshot schedule c/mnt --every 1h", "say how many to keep");
    lab.refuses("sheen snapshot schedule c/mnt --every 5ms --daily 1", "from a second to a year");
    lab.run("sheen snapshot schedule c/mnt --every 1day --hourly 24 --daily 7 --weekly 4");
    assert_eq!(lab.json("sheen snapshot schedule --json c/client.toml")["daily"], 7);
    wait_until("the first is taken", || lab.run("sheen snapshot list c/mnt").contains("auto-20"));
    let scheduled =
        lab.run("sheen snapshot schedule c/mnt --every never; mkdir c/mnt/d; ls c/mnt/.snapshots");

    for (cluster, flags, windows) in
        [("c/mnt/d", "--workloads write", 4), ("c/client.toml", "--workloads read --windows backup", 1)]
    {
        let table = lab.run(&format!(
            "sheen bench snapshot {cluster} {flags} --seconds 1 --every 200ms --size 4M --output run --force"
        ));
        let report = lab.json("cat run.json");
        let backup = &report["windows"][windows - 1];
        assert!(
            backup["window"] == "backup"
                && backup["backup_bytes"].as_u64() > Some(0)
                && table.contains("backup"),
            "{backup}"
        );
        assert_eq!(report["timeline"].as_array().unwrap().len(), 4 * windows);
        assert!(lab.run("cat run.svg").contains("held by snapshots"));
        assert_eq!(lab.run("ls c/mnt/.snapshots; find c/mnt -mindepth 1 ! -name d"), scheduled);
    }
}
