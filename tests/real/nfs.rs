//! NFS. The client is Linux's own, in the guest of `tests/guest`.

use super::{Lab, PROGRAMS, Running, SMALL, is_root, wait_until};

#[test]
fn a_gateway_is_off_unless_configured_and_refuses_a_bad_configuration() {
    if !is_root() {
        return;
    }
    let lab = Lab::new();
    let net = lab.start("unshare --net sh -c 'ip link set lo up; echo made; exec sleep infinity'", "made");
    let inside = |command: &str| format!("nsenter -t {} -n sheen {command}", net.child.id());
    let up = lab.start(&inside(&format!("up c {SMALL} --no-mount --nfs 2049")), "Ctrl-C");
    assert!(up.log().contains("\n  mount -t nfs -o vers=4.1,port=2049 127.0.0.1:/ PATH\n"));
    assert_eq!(lab.json(&inside("bench nfs 127.0.0.1:2049 --size 9000K --json"))["bytes"], 9000 << 10);
    lab.refuses(&inside("serve c/nfs0.toml"), "cannot listen for NFS on 127.0.0.1:2049");
    for (edit, cause) in [
        ("/^.\\[export/,$d", "needs an [[export]]"),
        ("s/2049/0/", "fixed port"),
        ("s,127.0.0.0/8,everyone,", "\"everyone\" is no address"),
        ("s/root_squash/squash/", "unknown field `squash`"),
    ] {
        lab.refuses(&format!("sed '{edit}' c/nfs0.toml > c/bad.toml; sheen serve c/bad.toml"), cause);
    }
    lab.run("sed 's/2049/3000/; /nfs0.pid/d; /root_squash/d' c/nfs0.toml > c/second.toml");
    let second = lab.start(&inside("serve c/second.toml"), "serving NFS on 127.0.0.1:3000");
    lab.refuses(&inside("bench nfs 127.0.0.1:3000"), "may squash root");
    [second, up].into_iter().for_each(Running::stop);
    // A session that outlived a stop would hold the next start up for its lease.
    lab.run(r#"(echo 'nfs = "127.0.0.1:2049"'; cat c/mds0.toml; sed -n '/^.\[export/,$p' c/nfs0.toml) > c/both.toml"#);
    let serve = |name| lab.start(&inside(&format!("serve c/{name}.toml")), "serving");
    let sessions = || lab.attempt(&inside("clients c/client.toml --json")).1;
    let mgs = serve("mgs0");
    let both = serve("both");
    wait_until("the gateway has a session", || sessions().contains("nfs"));
    both.stop();
    let mds = serve("mds0");
    assert_eq!(sessions().trim(), "[]");
    [mds, mgs].into_iter().for_each(Running::stop);
    let _up = lab.start(&inside("up c --no-mount"), "Ctrl-C");
    [2049, 2050]
        .into_iter()
        .for_each(|port| lab.refuses(&inside(&format!("bench nfs 127.0.0.1:{port}")), "cannot reach"));
}

mod guest {
    use std::collections::BTreeSet;

    use super::*;

    /// A cluster with its FUSE mount at `c/mnt` and an NFS mount at `n`, which goes first.
    struct Exported {
        up: Running,
        lab: Lab,
    }

    impl Exported {
        fn new(flags: &str) -> Option<Self> {
            let lab = super::super::guest::lab_on_drive()?;
            lab.run("modprobe -a nfsv4 nfs_layout_nfsv41_files; mount -t tmpfs tmpfs /var/lib/nfs; chmod 755 .; mkdir n");
            let up = lab.start(
                &format!("env SHEEN_LOG=info,sheen_nfs::layouts=debug sheen up c {SMALL} --nfs 4049 {flags}"),
                "Ctrl-C",
            );
            // With no version, it negotiates its way down.
            lab.run("mount -t nfs -o port=4049 127.0.0.1:/ n");
            Some(Self { up, lab })
        }
    }

    impl Drop for Exported {
        fn drop(&mut self) {
            self.lab.attempt("timeout 20 umount n || umount -fl n");
        }
    }

    #[test]
    fn linux_stripes_over_the_data_servers_and_shares_files_and_locks_with_a_mount() {
        let Some(exported) = Exported::new("") else { return };
        let lab = &exported.lab;
        let stats = lab.run("cat /proc/self/mountstats");
        assert!(stats.contains("vers=4.1") && stats.contains("pnfs=LAYOUT_NFSV4_1_FILES"), "{stats}");

        std::fs::write(lab.path("source"), crate::noise(1, 32 << 20)).unwrap();
        lab.run("cp source n/large; sync n/large; echo 1 > /proc/sys/vm/drop_caches; cmp source n/large; cmp source c/mnt/large");
        for direction in ["bytes_received", "bytes_sent"] {
            let carried = [4049, 4050, 4051, 4052, 4053].map(|port| {
                let script = format!(
                    "ss -Htin state established sport = :{port} | grep -o '{direction}:[0-9]*' | cut -d: -f2"
                );
                lab.run(&script).lines().map(|bytes| bytes.parse::<u64>().unwrap()).sum::<u64>()
            });
            // A busy client reads a part twice now and then.
            let quarter = (8 << 20)..(10 << 20);
            assert!(
                carried[0] < 64 << 10 && carried[1..].iter().all(|bytes| quarter.contains(bytes)),
                "{direction}: {carried:?}"
            );
        }
        // Its layout is recalled while the rest goes on.
        let holder = lab.start("bash -c 'exec 3<> n/large; head -c 2M <&3 > /dev/null; echo x >&3; sync n/large; echo held; exec sleep 999'", "held");

        lab.run(
            "for size in 100 3000000 70000 0; do
               for pair in 'n c/mnt' 'c/mnt n'; do
                 read -r writer reader <<< $pair; head -c $size /dev/urandom > data; cat data > $writer/f; cmp data $reader/f
                 for file in data $writer/f; do printf changed | dd of=$file conv=notrunc status=none; done; cmp data $reader/f
               done
             done
             echo small > n/small; sheen getstripe --json c/mnt/small | grep -q '\"mdt\"'
             sheen snapshot create c/mnt s; echo new > n/small; test $(cat n/.snapshots/s/small) = small; cmp n/.snapshots/s/large n/large
             ! touch n/.snapshots/s/small 2> error; grep -q Read-only error
             test $(stat -f -c %b n) -gt 0",
        );
        lab.run(&format!("/usr/bin/python3 -B {PROGRAMS}/two_kinds_of_lock.py n/locked c/mnt/locked"));
        lab.run(&format!(
            "tar -C {PROGRAMS}/.. -cf tree.tar programs simulated; mkdir n/tree; tar -C n/tree -xf tree.tar; tar -C n/tree -df tree.tar; tar -C c/mnt/tree -df tree.tar
             export HOME=$PWD; git config --global user.name test; git config --global user.email test@localhost; git config --global safe.directory '*'
             cd n/tree; git init -q --template=; git add .; git commit -qm first; git gc -q; git fsck --strict; test -z \"$(git status --porcelain)\"
             cd ../..; git clone -q --template= c/mnt/tree n/clone; diff -r -x .git n/clone c/mnt/tree; rm -r n/tree n/clone"
        ));
        // NFSv4.1 can neither allocate nor punch.
        lab.run(&format!(
            "grep -v -e posix_fallocate -e punch_hole {PROGRAMS}/fsx.toml > 0.toml; sed 's/^flen.*/flen = 80000/' 0.toml > 1.toml
             sheen setstripe -c 4 -S 64k c/mnt/0
             for n in 0 1; do fsx -q -N 1000 -P . -f $n.toml -S $n n/$n; cmp n/$n c/mnt/$n; done"
        ));
        // Linux forgets a layout that is idle, and says that it has none.
        let recalled =
            format!("{}, with the answer Some(10060)", lab.run("sheen path2fid c/mnt/large").trim());
        wait_until("the layout is recalled", || exported.up.log().contains(&recalled));
        lab.run("cp source n/large; cmp source c/mnt/large");
        drop(holder);
    }

    #[test]
    fn a_client_recovers_from_the_death_of_a_data_server_and_of_the_gateway() {
        let Some(exported) = Exported::new("--processes") else { return };
        let lab = &exported.lab;
        let mut writer =
            lab.start(&format!("/usr/bin/python3 -B {PROGRAMS}/synced_writer.py n/f c/mnt/f stop"), "synced");
        let advance = |writer: &mut Running| {
            let lines = writer.log().lines().count();
            wait_until("the writer goes on", || {
                assert!(writer.child.try_wait().unwrap().is_none(), "the writer failed");
                writer.log().lines().count() >= lines + 3
            });
        };
        let restart = |name| {
            advance(&mut writer);
            lab.run(&format!("kill -9 $(cat c/{name}.pid); sleep 0.5"));
            lab.start(&format!("sheen serve c/{name}.toml"), "serving")
        };
        let servers = ["oss1", "nfs0"].map(restart);
        advance(&mut writer);
        // Its lock has held throughout, or its writes would have failed.
        assert_eq!(lab.attempt("flock -n c/mnt/f true").0, Some(1));
        lab.run("touch stop");
        wait_until("the writer has checked the file", || writer.child.try_wait().unwrap().is_some());
        assert!(writer.log().ends_with("verified\n"));
        lab.run("umount n");
        drop(servers);
    }

    /// Takes minutes, so it runs only when it is named: `tests/run pjdfstest_over_nfs -- --ignored`.
    #[test]
    #[ignore = "it takes minutes"]
    fn pjdfstest_over_nfs_fails_only_where_it_does_on_the_kernels_server() {
        let Some(exported) = Exported::new("") else { return };
        let lab = &exported.lab;
        lab.run(
            "modprobe nfsd; mount -t nfsd nfsd /proc/fs/nfsd; mkdir -p c/plain k /var/lib/nfs/v4recovery; touch /var/lib/nfs/etab
             exportfs -o rw,no_root_squash,fsid=0,no_subtree_check 127.0.0.1:$PWD/c/plain; rpc.mountd -N 2 -N 3; rpc.nfsd -N 3 -G 10 -L 10 2
             mount -t nfs -o vers=4.1 127.0.0.1:/ k",
        );
        let [kernels, ours] = ["k", "n"].map(|mount| {
            // The kernel's server has the coarse clock of its file system.
            lab.run(&format!(
                "sed '/posix_fallocate/d; s/^naptime.*/naptime = 0.05/' {PROGRAMS}/pjdfstest.toml > pjd.toml"
            ));
            let output = lab
                .command("timeout")
                .args(["500", "pjdfstest", "-c", "pjd.toml", "-p"])
                .arg(lab.path(mount))
                .env("NO_COLOR", "1")
                .output();
            let report = String::from_utf8(output.unwrap().stdout).unwrap();
            assert!(report.contains(" passed") && !report.contains(" 0 passed"), "{report}");
            println!("{mount}: {}", report.lines().last().unwrap());
            let failed = report
                .lines()
                .filter_map(|line| line.strip_suffix(" FAILED"))
                .map(|name| name.trim().to_owned());
            (failed.collect::<BTreeSet<_>>(), report)
        });
        lab.run("umount k; rpc.nfsd 0");
        println!("failed on the kernel's: {:?}", kernels.0);
        assert!(ours.0.is_subset(&kernels.0), "{:?}\n{}", &ours.0 - &kernels.0, ours.1);
    }
}
