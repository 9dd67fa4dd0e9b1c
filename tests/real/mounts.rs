//! Read-only and subdirectory mounts, and `mount.sheen`.

use super::monitoring::{free_ports, scrape};
use super::{Lab, SMALL, can_mount, is_root, wait_until};

#[test]
fn a_subdirectory_mount_shows_nothing_above_it_now_or_in_a_snapshot() {
    if !can_mount() {
        return;
    }
    let lab = Lab::new();
    let _up = lab.up(&format!("{SMALL} --mdts 2"));
    lab.run(
        "sheen snapshot create c/mnt before; mkdir m c/mnt/p; sheen mkdir -c 2 c/mnt/p/a; cd c/mnt
        echo secret > other; echo old > p/a/f; ln p/a/f link; sheen snapshot create . during; echo new > p/a/f",
    );
    for (subdir, cause) in [("/none", "/none: no such file"), ("other", "other is not a directory")] {
        lab.refuses(&format!("sheen mount c/client.toml m --subdir {subdir}"), cause);
    }
    let mount = lab.start("sheen mount c/client.toml m --subdir /p/a", "is mounted at");
    lab.run("mv c/mnt/p/a c/mnt/p/b; test $(stat -c %i m) = $(stat -c %i c/mnt/p/b); sheen setstripe -c 3 m; head -c 1M /dev/zero > m/g");
    assert_eq!(
        lab.run("sheen getstripe -c c/mnt/p/b/g; sheen find m -type f | sort; cd m; ls .snapshots .snapshots/*; cat f .snapshots/during/f"),
        "3\nm/f\nm/g\n.snapshots:\nduring\n\n.snapshots/during:\nf\nnew\nold\n"
    );
    lab.refuses("ls m/.snapshots/before", "No such file");
    lab.refuses("touch m/.snapshots/during/f", "Read-only");

    let named = |path| format!("sheen fid2path m $(sheen path2fid {path})");
    let here = lab.run("realpath m");
    for (path, shown) in [("c/mnt/link", "f"), ("m", ""), ("m/.snapshots/during/f", ".snapshots/during/f")] {
        assert_eq!(lab.run(&named(path)), format!("{}/{shown}\n", here.trim()));
    }
    for outside in ["c/mnt/other", "c/mnt", "c/mnt/.snapshots/during/other", "c/mnt/.snapshots/before"] {
        lab.refuses(&named(outside), "outside the directory that is mounted");
    }
    mount.stop();

    let mount = lab.start("sheen mount c/client.toml m --subdir /.snapshots/during/p", "is mounted at");
    assert_eq!(lab.run(&format!("cat $({})", named("m/a/f"))), "old\n");
    mount.stop();
}

#[test]
fn a_read_only_mount_refuses_every_change_and_answers_every_question() {
    if !can_mount() {
        return;
    }
    let lab = Lab::new();
    let _up = lab.up(SMALL);
    lab.run("mkdir m; echo kept > c/mnt/f; sheen snapshot create c/mnt s");
    let mount = lab.start("sheen mount c/client.toml m --read-only", "is mounted at");
    for change in [
        "echo more >> m/f",
        "rm m/f",
        "chmod 600 m/f",
        "sheen setstripe -c 2 m/new",
        "sheen setstripe -c 2 m",
        "sheen mkdir m/d",
        "sheen relaxed on m/f",
        "sheen snapshot delete m s",
        "sheen pool new m fast 0",
    ] {
        lab.refuses(change, "Read-only");
    }
    lab.refuses("sheen lfsck --repair m", "mounted read-only");
    lab.run("sheen getstripe m/f; sheen df m; sheen status m; sheen snapshot list m; sheen find m; echo more >> c/mnt/f");
    assert_eq!(lab.run("cat m/f m/.snapshots/s/f"), "kept\nmore\nkept\n");
    mount.stop();
}

#[test]
fn the_mount_helper_waits_for_servers_and_returns_once_mounted() {
    if !is_root() {
        return;
    }
    let lab = Lab::new();
    let up = lab.up(SMALL);
    lab.run("mkdir m c/mnt/d; cp /bin/true c/mnt/d/x; ln -s $(command -v sheen) mount.sheen");
    up.stop();
    let helper = |options: &str| format!("./mount.sheen c/client.toml m -o {options}");
    let fails = |options: &str, cause: &str| {
        let (code, _, errors) = lab.attempt(&helper(options));
        assert!(code == Some(32) && errors.contains(cause), "{options}: {code:?}, {errors}");
    };
    fails("ro,sudbir=/d", "unknown option sudbir=/d");
    fails("subdir", "needs a value");
    fails("timeout=soon", "is not a time");
    fails("metrics=9890", "is not an ADDRESS:PORT");
    fails("timeout=0", "Connection refused");
    fails("remount", "is not mounted");
    let _up = std::thread::scope(|scope| {
        // Its output ends, so the daemon has let go of the pipes.
        let early = scope.spawn(|| {
            lab.run(&helper("ro,nosuid,nodev,noexec,noatime,_netdev,nofail,x-systemd.automount,subdir=/d"))
        });
        let up = lab.up("--no-mount");
        early.join().map(|_| up).unwrap()
    });
    let listed = || lab.run("findmnt -no SOURCE,FSTYPE,VFS-OPTIONS m | xargs").replace("fuseblk.", "fuse.");
    assert_eq!(listed(), "c/client.toml fuse.sheen ro,nosuid,nodev,noexec,noatime\n");
    fails("ro", "already mounted");
    lab.run(&format!("{}; m/x; touch m/y", helper("remount,rw")));
    assert_eq!(listed(), "c/client.toml fuse.sheen rw,noatime\n");

    lab.run("umount m");
    fails("subdir=/none", "no such file");
    let stranger =
        "sheen key server new other.key; sed s,client.key,../other.key, c/client.toml > c/other.toml";
    let (_, _, errors) = lab.attempt(&format!("{stranger}; timeout 50 ./mount.sheen c/other.toml m"));
    assert!(errors.contains("wrong key"), "{errors}");
    let port = free_ports(1).start;
    lab.run(&format!("{}; test -e m/d", helper(&format!("metrics=127.0.0.1:{port}"))));
    assert!(scrape(port).contains(r#"gateway="mount",op="lookup""#));
    lab.run("umount m");
    let daemon = format!("{} -o subdir=/d", lab.path("m").display());
    lab.run(&format!("./mount.sheen c/client.toml {daemon}; test -e m/y; pgrep -f '^mount.sheen.* {daemon}' > pid; umount m"));
    wait_until("the daemon ends", || {
        lab.attempt("grep -q mount.sheen /proc/$(cat pid)/cmdline").0 != Some(0)
    });
}
