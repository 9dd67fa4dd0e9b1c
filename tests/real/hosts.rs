//! Hosts that lack something, or offer something else. What a test changes, it changes in a mount
//! namespace of its own.

use super::{Lab, SMALL, available, can_mount, is_root};

/// Runs `script` with a fresh `/tmp` that holds `sheen`, and a `/dev/fuse` of `mode`. `user` runs a
/// command as an ordinary user with the usual memlock limit.
fn in_private_host(lab: &Lab, mode: &str, script: &str) -> String {
    let setup = format!(
        r#"exec 3< "$(command -v sheen)"; mount -t tmpfs tmpfs /tmp; cd /tmp; cat <&3 > sheen; chmod 755 sheen; PATH=/tmp:/usr/bin:/bin
        mknod -m {mode} fuse c 10 229; mount --bind fuse /dev/fuse; ulimit -l 8192
        user="setpriv --reuid 65534 --regid 65534 --groups 4242""#
    );
    std::fs::write(lab.path("script"), format!("{setup}\n{script}")).unwrap();
    format!(
        "unshare --mount --pid --fork --kill-child --mount-proc bash -euo pipefail < {}",
        lab.path("script").display()
    )
}

#[test]
fn an_ordinary_user_runs_a_cluster_and_clears_its_stale_mount() {
    if !is_root() {
        return;
    }
    let lab = Lab::new();
    let script = format!(
        r#"start() {{ : > log; $user sheen up c {SMALL} &> log & until grep -q Ctrl-C log; do kill -0 $!; sleep 0.02; done; }}
        start; $user sh -c 'sheen setstripe -c 2 c/mnt/f; echo mine > c/mnt/f; chgrp 4242 c/mnt/f'
        kill -9 $!; wait $! || true
        start; $user sh -c 'cat c/mnt/f; stat -c %u:%g c/mnt/f; sheen status c/mnt | grep -c io_uring'
        kill -TERM $!; wait $!; grep -c /tmp/c/mnt /proc/mounts || true"#
    );
    assert_eq!(lab.run(&in_private_host(&lab, "666", &script)), "mine\n65534:4242\n6\n0\n");
}

#[test]
fn a_host_without_fuse_is_told_the_remedy() {
    if !is_root() {
        return;
    }
    let lab = Lab::new();
    for (mode, script, remedy) in [
        ("600", "$user sheen up c", "chmod 666 /dev/fuse"),
        ("666", "$user env PATH=/tmp sheen up c", "install the fuse3 package"),
        ("666", "mount -t tmpfs tmpfs /dev; sheen up c", "modprobe fuse"),
    ] {
        let script = format!("trap 'test ! -e c || exit 9' EXIT; {script}");
        lab.refuses(&in_private_host(&lab, mode, &script), remedy);
    }
}

#[test]
fn roots_mount_holds_other_users_to_their_permissions() {
    if !is_root() {
        return;
    }
    let lab = Lab::new();
    let script = format!(
        r#"sheen up c {SMALL} &> log & until grep -q Ctrl-C log; do kill -0 $!; sleep 0.02; done; cd c/mnt
        echo group > g; chgrp 4242 g; chmod 4670 g; echo secret > s; chmod 600 s; cp /bin/true x; chmod 744 x; mkfifo -m 600 p
        $user sh -c 'cat g; echo more >> g; cat s; touch new; ./x; true 3<> p; sheen setstripe -c 1 .' 2>&1 | grep -c -e ^group -e denied -e 'not permitted' || true
        stat -c %a g; kill $!; wait $!"#
    );
    assert_eq!(lab.run(&in_private_host(&lab, "666", &script)), "6\n670\n");
}

#[test]
fn everything_works_where_io_uring_is_forbidden() {
    let lab = Lab::new();
    if !can_mount() || !available("strace", lab.attempt("strace -o /dev/null true").0 == Some(0)) {
        return;
    }
    let forbid = "strace -D -f --seccomp-bpf -o /dev/null -e trace=io_uring_setup -e inject=io_uring_setup:error=EPERM";
    let up = lab.start(&format!("{forbid} sheen up c {SMALL}"), "Ctrl-C stops it");
    lab.run("head -c 9M /dev/urandom > source; cp source c/mnt/f; cmp source c/mnt/f");
    assert_eq!(lab.status("ost", "/engine"), ["blocking threads"; 4]);
    assert!(up.log().contains("io_uring is not available"));
    up.stop();
}

/// A loop device, detached when this is dropped.
pub(super) struct Loop<'a>(&'a Lab, pub(super) String);

impl<'a> Loop<'a> {
    pub(super) fn attach(lab: &'a Lab, file: &str, sector: u32) -> Self {
        Self(
            lab,
            lab.run(&format!("truncate -s 64M {file}; losetup -f --show -b {sector} {file}")).trim().into(),
        )
    }
}

impl Drop for Loop<'_> {
    fn drop(&mut self) {
        self.0.attempt(&format!("losetup -d {}", self.1));
    }
}

#[test]
fn one_process_serves_every_role_on_block_devices() {
    let lab = Lab::new();
    if !is_root() || !available("loop devices", lab.attempt("losetup -f").0 == Some(0)) {
        return;
    }
    let devices = [Loop::attach(&lab, "small", 512), Loop::attach(&lab, "large", 4096)];
    // `up` is only borrowed for its keys and a free port.
    lab.up(&format!("{SMALL} --no-mount")).stop();
    let osts: String = devices
        .iter()
        .enumerate()
        .map(|(index, device)| format!("[[ost]]\nindex = {index}\npath = '{}'\n", device.1))
        .collect();
    lab.run(&format!(
        "rm c/*.img; (cat c/mgs0.toml; echo \"[[mdt]]\npath = 'm.img'\nsize = '32M'\n{osts}\") > c/node.toml"
    ));

    lab.run(&format!("mkswap -q {}", devices[1].1));
    lab.refuses("sheen format c/node.toml", "holds data that is not a Sheen target");
    lab.run(&format!(
        "blkid -p {0} | grep -q swap; dd if=/dev/zero of={0} bs=4k count=1 conv=fsync",
        devices[1].1
    ));
    lab.run("sheen format c/node.toml c/mgt0.img c/m.img");
    lab.refuses("sheen serve c/node.toml", "never been formatted");
    lab.run("sheen format c/node.toml");

    let server = lab.start("sheen serve c/node.toml", "serving");
    lab.wait_for_targets(4);
    let mount = lab.mount();
    lab.run("head -c 5000001 /dev/urandom > source; cp source m/f; cmp source m/f");
    assert_eq!(lab.status("ost", "/sector_size"), [512, 4096]);
    [mount, server].into_iter().for_each(super::Running::stop);
}

#[test]
fn a_first_cluster_takes_at_most_half_of_a_small_disk_and_says_so() {
    if !is_root() {
        return;
    }
    let lab = Lab::new();
    let script = "mkdir disk; mount -t tmpfs -o size=1G tmpfs disk; exec sheen up disk/c --no-mount";
    let up = lab.start(&format!("unshare --mount sh -ec '{script}'"), "Ctrl-C stops it");
    let said = "It takes 352.0M of the 1.0G that were free: 64M for each OST, and 64M for each MDT.";
    assert!(up.log().contains(said), "{}", up.log());
    up.stop();
}
